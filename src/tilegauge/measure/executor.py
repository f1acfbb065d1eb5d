"""Where work is done. Workflows ask an executor, and so are the same on this machine and on a cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias, TypeVar

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import Compiler, Limit
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.verifier import LocalVerifier, Verifier
from tilegauge.records.result import Row
from tilegauge.runtime import hostlock
from tilegauge.runtime.device import Device

T = TypeVar("T")
Locate: TypeAlias = Callable[[Path], Path]  # from a file's path here to its path beside the device


def no_listener() -> None:
    pass


class Executor(Protocol):
    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Callable[[], None] = no_listener,
    ) -> dict[Build, Binary | Failure]:
        """As `Compiler.compile`. The binaries end up in our cache."""
        ...

    def verifier(self, scenario: Scenario) -> Verifier: ...

    def on_device(self, action: Callable[[Locate], T], files: Sequence[Path]) -> T | Failure:
        """Calls it on the device's host, with the device to itself. It fails only by killing that host."""
        ...

    def provenance(self) -> Row:
        """What a row that was just measured says of its machine."""
        ...


@dataclass(frozen=True)
class LocalExecutor:
    compiler: Compiler
    device: Device
    settings: Settings

    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Callable[[], None] = no_listener,
    ) -> dict[Build, Binary | Failure]:
        with hostlock.busy():
            return self.compiler.compile(builds, timeout_s, deadline, on_poll)

    def verifier(self, scenario: Scenario) -> Verifier:
        return LocalVerifier(scenario, self.device, self.settings)

    def on_device(self, action: Callable[[Locate], T], files: Sequence[Path]) -> T | Failure:
        return action(lambda path: path)

    def provenance(self) -> Row:
        return {}

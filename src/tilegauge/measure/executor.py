"""Where work is done. The verbs ask an executor, and so are the same on this machine and on a cluster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import Compiler, Limit
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import framework_answers
from tilegauge.measure.verifier import LocalVerifier, Verifier
from tilegauge.records.schema import DeviceFields
from tilegauge.runtime import hostlock
from tilegauge.runtime.runner import Runner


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

    def provenance(self) -> DeviceFields:
        """What a row that was just measured says of its machine."""
        ...


@dataclass(frozen=True)
class LocalExecutor:
    compiler: Compiler
    runner: Runner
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
        answers = framework_answers(scenario, self.settings.threads, self.settings.timeout_s)
        return LocalVerifier(scenario, self.runner, self.settings, answers)

    def provenance(self) -> DeviceFields:
        return {}

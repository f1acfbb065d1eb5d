"""Synaptics' Torq NPU. Its compiler takes no tile sizes, so its space is the default alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Build
from tilegauge.compiler.install import Toolchain
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.ir.program import Program
from tilegauge.records.schema import MachineRecord
from tilegauge.targets.target import TargetKind


@dataclass(frozen=True)
class Torq:
    flags: tuple[str, ...]
    name: str  # of the chip
    simulated: bool
    speed: float = 0.05

    @property
    def identity(self) -> str:
        return self.name

    def facts(self) -> MachineRecord:
        return {"arch": self.name, "simulated": self.simulated}


def detect_torq(settings: Settings, runtime: Mapping[str, Any]) -> tuple[Toolchain, Torq]:
    """The compiler is that of the environment that will run its modules, as the worker there described it."""
    program = (settings.bin_dir or Path(runtime["scripts"])) / "torq-compile"
    if not program.exists():
        raise TilegaugeError(f"{program} is missing; install torq-compiler there")
    toolchain = Toolchain(str(program), runtime["version"], digest(str(program), program.stat().st_mtime_ns))
    # The simulator runs a model's CPU parts on this machine, not on the board's ARM cores.
    flags = ["--torq-target-host-triple=native"] if runtime["simulated"] else []
    if settings.arch:
        flags.append(f"--torq-hw={settings.arch}")
    distinct = tuple(dict.fromkeys([*flags, *settings.compile_flags]))
    return toolchain, Torq(distinct, settings.arch or "default", runtime["simulated"])


@dataclass(frozen=True)
class _Default:
    layout: str = "default"

    def knobs(self) -> dict[str, Any]:
        return {"form": self.layout}

    def __str__(self) -> str:
        return self.layout


@dataclass(frozen=True)
class TorqSpace:
    torq: Torq
    program: Program

    def stock(self) -> Sequence[_Default]:
        return [_Default()]

    def seeds(self) -> Sequence[_Default]:
        return []

    def neighbours(self, config: _Default) -> Sequence[_Default]:
        return []

    def build(self, config: _Default) -> Build:
        return Build(self.program.source, self.torq.flags, function=self.program.function)

    def restore(self, knobs: Mapping[str, Any]) -> _Default:
        return _Default()


TORQ = TargetKind(
    lambda settings, host: detect_torq(settings, host.runtime),
    TorqSpace,
    "python3.12 -m venv ~/torq && ~/torq/bin/pip install torq-compiler torq-runtime"
    " && tilegauge doctor --python ~/torq/bin/python",
    takes_tiles=False,
    native_dtype="i8",
)

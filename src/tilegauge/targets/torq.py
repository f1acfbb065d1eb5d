"""Synaptics' Torq NPU. Its compiler takes no tile sizes, so its space is the default alone."""

from __future__ import annotations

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


@dataclass(frozen=True)
class Torq:
    flags: tuple[str, ...]
    name: str  # of the chip


def detect_torq(settings: Settings, runtime: Mapping[str, Any]) -> tuple[Toolchain, Torq]:
    """The compiler is that of the environment that will run its modules, as the worker there described it."""
    program = (settings.bin_dir or Path(runtime["scripts"])) / "torq-compile"
    if not program.exists():
        raise TilegaugeError(f"{program} is missing; install torq-compiler there")
    toolchain = Toolchain(str(program), runtime["version"], digest(str(program), program.stat().st_mtime_ns))
    # The simulator runs a model's CPU parts on this machine, not on the board's ARM cores.
    flags = ["--torq-target-host-triple=native"] * runtime["simulated"]
    flags += [f"--torq-hw={settings.arch}"] * bool(settings.arch)
    return toolchain, Torq(tuple(dict.fromkeys([*flags, *settings.compile_flags])), settings.arch or "default")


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

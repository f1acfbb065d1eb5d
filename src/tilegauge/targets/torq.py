"""Synaptics' Torq NPU. Its compiler takes no tile sizes, so its space is the default alone."""

from dataclasses import dataclass
from pathlib import Path

from tilegauge.compiler.install import Toolchain
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.records.schema import MachineRecord
from tilegauge.targets.target import Host, Target


@dataclass(frozen=True)
class Torq(Target):
    simulated: bool

    def facts(self) -> MachineRecord:
        return {"arch": self.name, "simulated": self.simulated}


def detect_torq(settings: Settings, host: Host) -> tuple[Toolchain, Torq]:
    """The compiler is that of the environment that will run its modules, as the worker there described it."""
    runtime = host.runtime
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

"""The CPU's entry in the registry of targets."""

from tilegauge.compiler.install import INSTALL, Toolchain, find_toolchain
from tilegauge.core.settings import Settings
from tilegauge.targets.cpu.cross_flags import board_flags, spelled_out
from tilegauge.targets.cpu.space import CpuSpace, plan_space
from tilegauge.targets.cpu.target import Cpu, detect_cpu
from tilegauge.targets.target import Host, TargetKind


def _detect(settings: Settings, host: Host) -> tuple[Toolchain, Cpu]:
    board = () if host.cpuinfo is None else board_flags(host.machine.system, host.cpuinfo, settings.arch)
    toolchain = find_toolchain(settings.bin_dir)
    return toolchain, detect_cpu(toolchain, settings, host.machine, board)


CPU = TargetKind(_detect, CpuSpace, INSTALL, "LLVM_CPU", with_cross_flags=spelled_out, plan_space=plan_space)

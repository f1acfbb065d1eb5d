"""What the compiler and the system say about the CPU that we compile for."""

import re
from dataclasses import dataclass, replace
from typing import Self

from tilegauge.compiler.install import Toolchain, compile_failure, find_toolchain, try_flags
from tilegauge.core.cpu_features import offers_amx
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import cores_sharing_l3
from tilegauge.core.settings import Settings
from tilegauge.records.schema import MachineRecord
from tilegauge.targets.cpu.chips import USUAL_CHIP, Chip, named_chip
from tilegauge.targets.cpu.cross_flags import CPU_FLAG, board_flags, foreign_flags, named_flags
from tilegauge.targets.target import Host, Target

_DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class Cpu(Target):
    """A CPU, under LLVM's name for it."""

    triple: str
    features: frozenset[str]
    vector_bytes: int
    chip: Chip
    threads: int
    lacks: frozenset[str] = frozenset()  # features that were found missing
    may_use_amx: bool = False  # the machine that checks its modules can run AMX

    def facts(self) -> MachineRecord:
        features = digest(self.name, self.triple, sorted(self.features))[:8]
        return {"arch": self.name, "arch_features": features, "vector_bytes": self.vector_bytes}

    @property
    def architecture(self) -> str:
        """As `uname -m` names it."""
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def l1_bytes(self) -> int:
        return self.chip.l1_bytes

    @property
    def l2_bytes(self) -> int:
        return self.chip.l2_bytes

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and "avx512f" not in self.features else 32

    @property
    def vector_registers(self) -> list[str]:
        """Their names in inline assembly, on the architectures for which we know those."""
        prefix = {"x86_64": "xmm", "aarch64": "v"}.get(self.architecture)
        return [f"{prefix}{number}" for number in range(self.registers)] if prefix else []

    @property
    def is_neon(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64")) and self.vector_bytes == 16

    @property
    def multiplies_bf16(self) -> bool:
        return "bf16" in self.features if self.is_neon else "avx512bf16" in self.features

    def unchecked(self) -> Self:
        return replace(self, may_use_amx=False)

    def with_cross_flags(self) -> Self:
        """Returns the CPU with flags that say what `host` stood for where it was detected."""
        # A virtual machine may hide features that the name implies.
        signed = [*(f"+{name}" for name in sorted(self.features)), *(f"-{name}" for name in sorted(self.lacks))]
        flags: list[str] = []
        for flag in self.flags:
            flags += named_flags(self.triple, self.name, signed) if flag == f"{CPU_FLAG}=host" else [flag]
        return replace(self, flags=tuple(flags))


def detect_cpu(settings: Settings, host: Host) -> tuple[Toolchain, Cpu]:
    """Asks the compiler, which alone knows what `host` or a CPU's name stands for."""
    cpu_flags = [f"{CPU_FLAG}={settings.arch or 'host'}"]
    system, given = host.machine.system, {flag.partition("=")[0] for flag in settings.compile_flags}
    if host.cpuinfo is None:
        named = foreign_flags(system, settings.arch)
    else:
        named = board_flags(system, host.cpuinfo, settings.arch)
    if named:
        cpu_flags = [flag for flag in named if flag.partition("=")[0] not in given]
    toolchain = find_toolchain(settings.bin_dir)
    flags = (*_DEVICE_FLAGS, *cpu_flags, *settings.compile_flags)
    child = try_flags(toolchain, flags)
    if failure := compile_failure(child):
        culprit = "--arch or a compiler flag" if settings.arch or settings.compile_flags else "the host's CPU"
        raise TilegaugeError(f"IREE does not take {culprit}: {failure.reason}")
    # The bindings do not open a target attribute, and the compiler may be of another release than they are.
    found = dict(re.findall(r'\b(cpu|cpu_features|native_vector_size|target_triple) = "?([^" ]*)', child.output))
    # A later word on a feature overrides an earlier one.
    signs = {word[1:]: word[0] for word in found.get("cpu_features", "").split(",") if word}
    has, lacks = (frozenset(name for name in signs if signs[name] == sign) for sign in "+-")
    name, triple = found.get("cpu", ""), found.get("target_triple", "")
    vector_bytes, chip = int(found.get("native_vector_size", 16)), _chip(name, settings, host)
    has_amx = offers_amx() if host.cpuinfo is None else "amx_tile" in host.cpuinfo.split()
    return toolchain, Cpu(flags, name, triple, has, vector_bytes, chip, settings.threads, lacks, has_amx)


def _chip(name: str, settings: Settings, host: Host) -> Chip:
    """The caches are those that the system gives, unless `--arch` names a family that this machine need not be of."""
    chip, machine, is_local = named_chip(name), host.machine, host.cpuinfo is None
    if chip and is_local and settings.arch not in (None, "host"):
        return chip
    chip = replace(chip or USUAL_CHIP, l1_bytes=machine.l1_bytes, l2_bytes=machine.l2_bytes, l3_bytes=machine.l3_bytes)
    # A virtual machine shows only its own cores of a cluster, which says nothing of a build for more.
    cores = cores_sharing_l3() if is_local else 0
    return chip.with_cluster_of(cores) if cores and settings.threads <= machine.cores else chip

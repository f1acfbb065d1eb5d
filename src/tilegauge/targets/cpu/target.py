"""What the compiler and the system say about the CPU that we compile for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.compiler.install import Toolchain, compile_failure, try_flags
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import Machine
from tilegauge.core.settings import Settings
from tilegauge.records.schema import MachineRecord

CPU_FLAG = "--iree-llvmcpu-target-cpu"
_DEVICE_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class Cpu:
    flags: tuple[str, ...]
    name: str  # LLVM's
    triple: str
    features: frozenset[str]
    vector_bytes: int
    l1_bytes: int
    l2_bytes: int
    threads: int
    lacks: frozenset[str] = frozenset()  # features that were found missing
    speed: float = 0.05

    @property
    def identity(self) -> str:
        return digest(self.name, self.triple, sorted(self.features))

    def facts(self) -> MachineRecord:
        return {"arch": self.name, "arch_features": self.identity[:8], "vector_bytes": self.vector_bytes}

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32


def detect_cpu(toolchain: Toolchain, settings: Settings, machine: Machine, board: Sequence[str] = ()) -> Cpu:
    """Asks the compiler, which alone knows what `host` or a CPU's name stands for. `board` has another's flags."""
    given = {flag.partition("=")[0] for flag in settings.compile_flags}
    if board:
        cpu_flags = [flag for flag in board if flag.partition("=")[0] not in given]
    else:
        cpu_flags = [f"{CPU_FLAG}={settings.arch or 'host'}"]
    flags = (*_DEVICE_FLAGS, *cpu_flags, *settings.compile_flags)
    (child,) = try_flags(toolchain, flags)
    if failure := compile_failure(child):
        culprit = "--arch or a compiler flag" if settings.arch or settings.compile_flags else "the host's CPU"
        raise TilegaugeError(f"IREE does not take {culprit}: {failure.reason}")
    # The bindings do not open a target attribute, and the compiler may be of another release than they are.
    found = dict(re.findall(r'\b(cpu|cpu_features|native_vector_size|target_triple) = "?([^" ]*)', child.output))
    # A later word on a feature overrides an earlier one.
    features = {word[1:]: word[0] for word in found.get("cpu_features", "").split(",") if word}
    return Cpu(
        flags,
        found.get("cpu", ""),
        found.get("target_triple", ""),
        frozenset(name for name, sign in features.items() if sign == "+"),
        int(found.get("native_vector_size", 16)),
        machine.l1_bytes,
        machine.l2_bytes,
        settings.threads,
        frozenset(name for name, sign in features.items() if sign == "-"),
    )

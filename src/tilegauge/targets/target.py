"""What the rest of tilegauge knows of a target. The registry has one `TargetKind` for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from tilegauge.compiler.install import Toolchain
from tilegauge.core.machine import Machine
from tilegauge.core.settings import Settings
from tilegauge.ir.ops import Op
from tilegauge.ir.program import Program
from tilegauge.records.schema import MachineRecord
from tilegauge.targets.plans import PlanSpace
from tilegauge.targets.space import Space

_MOST_LAUNCHES = 100
# What a fast card does in about two milliseconds, next to which a call's tens of microseconds are small.
_ENOUGH_FLOPS, _ENOUGH_BYTES = 200e9, 2e9


@dataclass(frozen=True)
class Target:
    """One architecture, as the compiler and the device describe it."""

    flags: tuple[str, ...]  # the compiler's flags for it, with the user's own
    name: str

    def facts(self) -> MachineRecord:
        """Returns what a result says of it. Its `arch_features` stand for what flags such as `host` leave unsaid."""
        return {"arch": self.name}

    @property
    def arch(self) -> str:
        """The `--arch` that gives this target again."""
        return self.name

    @property
    def records_captures(self) -> bool:
        """Whether IREE's runtime can time each dispatch of a model as it runs."""
        return True

    @property
    def multiplies_bf16(self) -> bool:
        """Whether rounding f32 operands to bf16 can gain anything on it."""
        return False

    def unchecked(self) -> Self:
        """Returns the target of a build that nothing will run, which takes no code that must be checked first."""
        return self

    def with_cross_flags(self) -> Self:
        """Returns the same target, with flags that mean the same on any machine."""
        return self

    def failure_note(self, program: Program) -> str | None:
        """Returns a known cause of the program's failure on this target."""
        return None

    def launches(self, program: Program) -> int:
        """Returns how often a call must launch a kernel for its time to stand out from the call's cost; 0 for a CPU."""
        return 0


T = TypeVar("T", bound=Target)


@dataclass(frozen=True)
class Host:
    """The machine that will run the modules."""

    machine: Machine
    runtime: Mapping[str, Any]  # what the runtime there says of itself and its device, if it was asked
    cpuinfo: str | None = None  # of a machine other than this one


@dataclass(frozen=True)
class TargetKind(Generic[T]):
    """All that one value of `--target` stands for. Its driver is named in `core.settings.DRIVERS`."""

    detect: Callable[[Settings, Host], tuple[Toolchain, T]]
    space: Callable[[T, Program], Space]
    install_hint: str  # the command that `doctor` gives when nothing runs
    cmake_backend: str = ""  # its name in IREE's build options; without one, it has a compiler of its own
    # Whether `detect` wants to hear from the device even when nothing will be run.
    asks_device: Callable[[Settings], bool] = lambda settings: False
    # The builds of a file, given its IR in linalg; and of one that is a single kernel, if those are others.
    # A target without the first takes no tiles, and has nothing to tune.
    plan_space: Callable[[T, Program, Op | None], PlanSpace] | None = None
    file_space: Callable[[T, Program, Op | None], Space] | None = None
    native_dtype: str = "f32"  # a type that the device itself computes with

    @property
    def has_own_compiler(self) -> bool:
        """Whether its compiler comes with its runtime, and prints IR that our bindings cannot read."""
        return not self.cmake_backend


def launches_for(program: Program, speed: float = 1.0) -> int:
    """Returns how many launches make a call long enough to time. `speed` is the device's share of a fast card's."""
    share = max((program.flops or 0) / _ENOUGH_FLOPS, program.size_bytes / _ENOUGH_BYTES)
    return max(1, min(_MOST_LAUNCHES, int(speed / share)))

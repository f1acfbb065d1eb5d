"""What goes into the compiler, and what comes out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

from tilegauge.ir.dispatch import Dispatch, Pattern, read_dispatches
from tilegauge.ir.ops import Op, parse
from tilegauge.ir.origins import Origin, read_origins, read_rewritten
from tilegauge.ir.usage import Usage
from tilegauge.records.schema import Status

Phase: TypeAlias = Literal["abi", "flow", "executable-configurations"]
REPEAT_FLAG = "--iree-hal-benchmark-dispatch-repeat-count"


@dataclass(frozen=True)
class SpecEntry:
    """One entry of a tuning spec: the tile sizes for one op, which then has `step` as its `tilegauge.step` attribute.

    The op is found by `match` or by `patterns`. Without either, the source has given it that attribute.
    """

    step: str
    lowering_config: str
    translation_info: str | None = None  # only the root op of a dispatch has one
    match: str | None = None  # a `transform.structured.match` clause, for an op in the user's own source
    patterns: tuple[Pattern, ...] = ()  # all the ops of a model's dispatch
    root: int = 0  # the op's position among those
    other_configs: tuple[tuple[int, str], ...] = ()  # the others' lowering configurations, by position


@dataclass(frozen=True)
class Build:
    source: str | Path  # MLIR that we generated, or the user's file
    flags: tuple[str, ...]
    rules: tuple[SpecEntry, ...] = ()
    function: str = "main"
    launches: int = 1  # of each dispatch in one call, so that a GPU's launch is a small part of what is timed
    rewrites: str = ""  # a spec that acts on a model before its dispatches are formed
    stop_at: Phase | None = None  # the module is then the IR of that phase, as bytecode
    delivery: bool = False  # it is built afresh in a folder of its own, by the command that the user will run
    weights: Path | None = None  # the source's parameters, which only a delivery holds
    recipe: Path | None = None  # for a delivery: an earlier one's folder, whose flags and specs are taken as they are

    @property
    def all_flags(self) -> list[str]:
        """Its flags, with the one that repeats the launches."""
        return [*self.flags, f"{REPEAT_FLAG}={self.launches}"] if self.launches > 1 else list(self.flags)

    @property
    def can_batch(self) -> bool:
        """Whether it may share a module with other builds. Only a build that cannot keeps its IR."""
        return isinstance(self.source, str) and not (self.rewrites or self.stop_at or self.delivery)


@dataclass(frozen=True)
class GpuKernel:
    """What one GPU kernel's generated code asks of the device."""

    name: str
    workgroup_threads: int
    shared_bytes: int
    matrix_instructions: int  # mma.sync, MFMA or WMMA, as often as they stand in the code
    registers: int | None = None  # of one thread; PTX has none until it is assembled
    spill_bytes: int | None = None


@dataclass(frozen=True)
class Binary:
    path: Path
    function: str
    fingerprint: str  # equal for builds that came out as the same code
    launches: int = 1
    kernels: tuple[GpuKernel, ...] = ()  # for CUDA and ROCm
    phases: Mapping[Phase, Path] = field(default_factory=dict, compare=False)  # files of IR without the weights
    dropped: tuple[str, ...] = ()  # the steps of the spec entries that are not in force
    compile_s: float = field(default=0.0, compare=False)  # what the compile took, even if that was in an earlier run
    folder: Path | None = None  # of a delivery; it lasts until the binary is discarded or the run ends
    claim: Path | None = field(default=None, compare=False)  # see `BuildCache.claim`

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.phases.values()]

    def moved(self, places: Mapping[Path, Path]) -> Binary:
        """Returns the binary as it is once each of its files has gone to its new place."""
        return replace(self, path=places[self.path], phases={name: places[path] for name, path in self.phases.items()})

    def ir(self, phase: Phase) -> Op:
        return parse(self.phases[phase])

    @cached_property
    def dispatches(self) -> dict[str, Dispatch]:
        return read_dispatches(self.ir("executable-configurations"))

    @cached_property
    def rewritten(self) -> dict[str, Counter[str]]:
        """For each rewrite that took effect, how often it calls each dispatch."""
        return read_rewritten(self.ir("flow"))

    def origins(self, nodes: Collection[str] | None, usage: Usage | None) -> dict[str, Origin]:
        """The origin of each dispatch: among `nodes` for an ONNX model, and otherwise in lines of the source."""
        return read_origins(self.ir("flow"), nodes, usage.dilutions if usage else {})


@dataclass(frozen=True)
class Failure:
    status: Status
    reason: str  # one line
    log: str = field(default="", compare=False, repr=False)  # all that the compiler said
    reproducer: Path | None = None


def repeats_dispatches(flags: Sequence[str]) -> bool:
    """A kernel that adds to its output gives another answer when it is run twice, however right it is."""
    return any(flag.startswith(REPEAT_FLAG) and not flag.endswith("=1") for flag in flags)

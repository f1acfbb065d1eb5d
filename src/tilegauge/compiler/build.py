"""What goes into the compiler, and what comes out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

from tilegauge.ir.ops import Op, Place
from tilegauge.ir.reading.dispatch import Dispatch, Pattern, read_dispatches
from tilegauge.ir.reading.dumps import parse_dump
from tilegauge.ir.reading.origins import Origin, read_origins, read_rewritten
from tilegauge.ir.reading.usage import Usage
from tilegauge.ir.writing.external import TritonKernel
from tilegauge.records.schema import Status

Phase: TypeAlias = Literal["abi", "flow", "executable-configurations"]
PACK_AT_LOAD_FLAG = "--iree-opt-const-eval=false"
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
    rounded_weights: Path | None = None  # the parameters that `rewrites` brings, which every module holds
    guarded_rewrites: str = ""  # a delivery's, which also make sure that the source has the weights that were rounded
    is_narrow: bool = False  # some layer gives up precision
    recipe: Path | None = None  # for a delivery: an earlier one's folder, whose flags and specs are taken as they are
    triton_kernels: tuple[TritonKernel, ...] = ()  # whose PTX has yet to go into `source` or `rewrites`
    overhead_launches: int = 0  # of a second binary, whose time tells that of the device from the cost of a call
    times_dispatches: bool = False  # each dispatch gets a module of its own, for a device that records no capture
    alone: bool = False  # it shares no module, so that its compile time and its size are exactly its own
    is_only_run: bool = False  # nobody reads its IR or its fingerprint, so the compiler need not print them

    @property
    def all_flags(self) -> list[str]:
        """The build's flags, with the one that repeats the launches."""
        return [*self.flags, f"{REPEAT_FLAG}={self.launches}"] if self.launches > 1 else list(self.flags)

    def for_delivery(self) -> Build:
        """Returns the build as the user will make it, with each kernel launched once."""
        return replace(
            self, launches=1, overhead_launches=0, delivery=True, rewrites=self.guarded_rewrites or self.rewrites
        )

    @property
    def can_batch(self) -> bool:
        """Whether the build may share a module with other builds. Only a build that cannot keeps its IR."""
        return isinstance(self.source, str) and not (self.rewrites or self.stop_at or self.delivery or self.alone)


@dataclass(frozen=True)
class GpuKernel:
    """What one GPU kernel's generated code asks of the device."""

    name: str
    workgroup_threads: int
    shared_bytes: int
    matrix_instructions: int  # mma.sync, wgmma, MFMA or WMMA, as often as they stand in the code
    registers: int | None = None  # of one thread; PTX has none until it is assembled
    spill_bytes: int | None = None


@dataclass(frozen=True)
class DispatchBenchmark:
    """One of a model's dispatches alone. Its function launches it as often as its argument says."""

    name: str
    calls: int  # in one call of the model
    binary: Binary | None  # IREE makes none for a dispatch with open sizes


@dataclass(frozen=True)
class Binary:
    path: Path
    function: str
    fingerprint: str  # equal for builds that came out as the same code
    launches: int = 1
    kernels: tuple[GpuKernel, ...] = ()  # for CUDA and ROCm
    phases: Mapping[Phase, Path] = field(default_factory=dict, compare=False)  # files of IR without the weights
    dropped: tuple[str, ...] = ()  # the steps of the spec entries that are not in force
    compile_s: float = field(default=0.0, compare=False)  # what its batch took, even if that was in an earlier run
    # From the source on, even if that was in an earlier run. A batch's time and size are shared out by size of code.
    compile_ns: int | None = field(default=None, compare=False)
    module_bytes: int | None = field(default=None, compare=False)
    dispatch_count: int | None = field(default=None, compare=False)  # a dispatch counts wherever it is called
    folder: Path | None = None  # of a delivery; it lasts until the binary is discarded or the run ends
    claim: Path | None = field(default=None, compare=False)  # see `BuildCache.claim`
    overhead_binary: Binary | None = None  # the same kernels, launched another number of times
    benchmark_sources: tuple[Path, ...] = field(default=(), compare=False)  # see `Build.times_dispatches`
    benchmarks: tuple[DispatchBenchmark, ...] = field(default=(), compare=False)

    @property
    def files(self) -> list[Path]:
        """The files that the binary's own compile wrote."""
        return [self.path, *self.phases.values(), *self.benchmark_sources]

    @property
    def modules(self) -> list[Path]:
        """The modules that are loaded to time the binary."""
        return [self.path, self.overhead_binary.path] if self.overhead_binary else [self.path]

    def moved(self, places: Mapping[Path, Path]) -> Binary:
        """Returns the binary as it is once each of its files has gone to its new place."""
        phases, sources = {name: places[path] for name, path in self.phases.items()}, self.benchmark_sources
        return replace(
            self, path=places[self.path], phases=phases, benchmark_sources=tuple(map(places.__getitem__, sources))
        )

    def calling(self, function: str) -> Binary:
        """Returns the binary for another function of the same module."""
        overhead_binary = self.overhead_binary and self.overhead_binary.calling(function)
        return replace(self, function=function, overhead_binary=overhead_binary)

    def ir(self, phase: Phase) -> Op:
        return parse_dump(self.phases[phase])

    @cached_property
    def dispatches(self) -> dict[str, Dispatch]:
        return read_dispatches(self.ir("executable-configurations"))

    @cached_property
    def rewritten(self) -> dict[str, Counter[str]]:
        """For each rewrite that took effect, how often it calls each dispatch."""
        return read_rewritten(self.ir("flow"))

    def origins(self, nodes: Collection[str] | None, usage: Usage | None) -> dict[str, Origin]:
        """The origin of each dispatch: among `nodes` for an imported model, and otherwise in lines of the source."""
        linalg = self.ir("abi") if self.rewritten and "abi" in self.phases else None
        return read_origins(self.ir("flow"), nodes, usage.dilutions if usage else {}, linalg)


@dataclass(frozen=True)
class Failure:
    status: Status
    reason: str  # one line
    log: str = field(default="", compare=False, repr=False)  # all that the compiler said
    reproducer: Path | None = None
    build: Build | None = field(default=None, compare=False, repr=False)  # that does not compile
    dispatch: str = ""  # the one that does not compile
    places: tuple[Place, ...] = ()  # in the source: of the op at fault if that is known, and then of that dispatch


Outcomes: TypeAlias = dict[Build, Binary | Failure]
Limit: TypeAlias = float | Callable[[Sequence[Build]], float]  # seconds for one run of the compiler on these builds
Poll: TypeAlias = Callable[[], None]


def seconds_for(limit: Limit, builds: Sequence[Build]) -> float:
    return limit(builds) if callable(limit) else limit


def repeats_dispatches(flags: Sequence[str]) -> bool:
    """A kernel that adds to its output gives another answer when it is run twice, however right it is."""
    return any(flag.startswith(REPEAT_FLAG) and not flag.endswith("=1") for flag in flags)

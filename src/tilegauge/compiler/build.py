"""What goes into the compiler, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tilegauge.compiler.gpu_kernel import GpuKernel
from tilegauge.ir.dispatch import Pattern
from tilegauge.records.result import Status


@dataclass(frozen=True)
class SpecEntry:
    """One entry of a tuning spec: the tile sizes for one op."""

    step: str  # the op's `tilegauge.step` attribute; with `match`, the spec sets that attribute itself
    lowering_config: str
    translation_info: str | None = None  # only the root op of a kernel has one
    match: str | None = None  # a `transform.structured.match` clause, for an op in the user's own source


@dataclass(frozen=True)
class DispatchEntry:
    """One entry of a model's spec: the tiles for a kernel whose ops are just these."""

    step: str  # the spec gives the root op this `tilegauge.step` attribute
    lowering_config: str
    translation_info: str
    patterns: tuple[Pattern, ...]
    root: int
    other_configs: tuple[tuple[int, str], ...]  # lowering configurations, by the op's position
    lifted: bool = False  # only for a kernel that has that attribute itself


@dataclass(frozen=True)
class Build:
    source: str | Path  # MLIR that we generated, or the user's file
    flags: tuple[str, ...]
    rules: tuple[SpecEntry | DispatchEntry, ...] = ()
    function: str = "main"
    launches: int = 1  # of each kernel in one call, so that a GPU's launch is a small part of what is timed
    rewrites: str = ""  # a spec that acts on a model before its kernels are formed


@dataclass(frozen=True)
class Binary:
    path: Path
    function: str
    fingerprint: str  # equal for builds that came out as the same code
    launches: int = 1
    kernels: tuple[GpuKernel, ...] = ()  # for CUDA and ROCm


@dataclass(frozen=True)
class Failure:
    status: Status
    reason: str  # one line

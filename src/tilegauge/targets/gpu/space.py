"""A GPU's builds: of a kernel, with IREE's own tiles or as Triton's kernel, and of a whole model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle

from tilegauge.compiler.build import Build, SpecEntry
from tilegauge.compiler.rewrites import rewrites_text
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.ops import Op, parse
from tilegauge.ir.program import Program
from tilegauge.ir.reading.dispatch import Dispatch
from tilegauge.ir.sizes import typical
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.entry import product_entry
from tilegauge.targets.gpu.layouts import write_source
from tilegauge.targets.gpu.target import Gpu
from tilegauge.targets.gpu.tiles import TileSpace
from tilegauge.targets.gpu.triton.space import TritonSpace
from tilegauge.targets.matches import matches_of
from tilegauge.targets.plans import REWRITTEN, PlanSpace
from tilegauge.targets.space import Knobs
from tilegauge.targets.stock import with_stock_flags
from tilegauge.targets.target import Target

_IS_TRITON_SEED = (True, False, True, False, False, True, False, False)  # in the order of the seeds


def _default_build(target: Target, program: Program) -> Build:
    build = Build(program.source, target.flags, (), program.function, program.launches)
    return replace(build, overhead_launches=program.overhead_launches)


class DefaultSpace:
    """The compiler's own configuration alone, for a target that takes no tile sizes."""

    def __init__(self, target: Target, program: Program) -> None:
        self._build = _default_build(target, program)

    def stock(self) -> list[GpuConfig]:
        return [GpuConfig("default")]

    def seeds(self) -> list[GpuConfig]:
        return []

    def neighbours(self, config: GpuConfig) -> list[GpuConfig]:
        return []

    def restore(self, knobs: Knobs) -> GpuConfig:
        return GpuConfig(**knobs)

    def build(self, config: GpuConfig) -> Build:
        return self._build


class GpuSpace(TileSpace):
    """The builds of a generated kernel, or of a file's largest contraction. `module` is the file's IR in linalg."""

    def __init__(self, gpu: Gpu, program: Program, module: Op | None = None) -> None:
        super().__init__(gpu, None if program.weights else program.loops, in_place=program.match is not None)
        self._program, self._module = program, module

    @cached_property
    def triton(self) -> TritonSpace | None:
        gpu, program = self._gpu, self._program
        if not gpu.triton or (program.loops and program.loops.lhs.spread > 1):
            return None
        if isinstance(program.source, str):
            matches = find_matches(parse(program.source))
        else:
            matches = matches_of(program, self._module, gpu.flags)
        return TritonSpace(gpu, max(matches, key=lambda match: match.count * typical(match.flops))) if matches else None

    def stock(self) -> list[GpuConfig]:
        return [GpuConfig("default")]

    @cached_property
    def _seeds(self) -> list[GpuConfig]:
        """The two cost models do not compare, so their seeds are interleaved."""
        waiting = {True: list(self.triton.seeds() if self.triton else ()), False: list(super().seeds())}
        is_triton: Iterator[bool] = cycle(_IS_TRITON_SEED)
        seeds = []
        while all(waiting.values()):
            seeds.append(waiting[next(is_triton)].pop(0))
        return [*seeds, *waiting[True], *waiting[False]]

    def seeds(self) -> list[GpuConfig]:
        return self._seeds

    def neighbours(self, config: GpuConfig) -> list[GpuConfig]:
        return self.triton.neighbours(config) if self.triton and config.warps else super().neighbours(config)

    def build(self, config: GpuConfig) -> Build:
        program, build = self._program, _default_build(self._gpu, self._program)
        if config.form == "default":
            return build
        if self.triton and config.warps:
            return self._with_triton(self.triton, config, build)
        tiling, source = self.tiling(config), program.source
        if not self._in_place:
            extents = tiling.padded if self._gpu.is_spirv else tiling.loops.extents
            source = write_source(program, config.windows, config.slices, tiling.accumulator, extents)
        return replace(build, source=source, rules=(product_entry(tiling, program.match),))

    def _with_triton(self, triton: TritonSpace, config: GpuConfig, default: Build) -> Build:
        if not isinstance(default.source, str):
            swap = triton.swap(config, "rewrite_0")
            return replace(default, rewrites=rewrites_text([swap]), triton_kernels=swap.triton_kernels)
        own = triton.in_place_of(self._program, config)
        flags = with_stock_flags(default.flags, [REWRITTEN] if self._program.weights else [])
        return replace(default, source=own.source, flags=flags, triton_kernels=own.triton_kernels)


class DispatchTiles(TileSpace):
    """The tiles of a dispatch that IREE formed around one contraction."""

    def __init__(self, gpu: Gpu, dispatch: Dispatch, root: int) -> None:
        loops = dispatch.ops[root].loops
        assert loops
        after = tuple(op.pattern.name for op in dispatch.ops[root + 1 :])
        super().__init__(gpu, replace(loops, epilogue=after), in_place=True)
        self.dispatch, self._root = dispatch, root

    def entry(self, config: GpuConfig, step: str) -> SpecEntry:
        entry = product_entry(self.tiling(config), None)
        return replace(entry, step=step, patterns=self.dispatch.patterns, root=self._root)


def _tiles_of(gpu: Gpu, dispatch: Dispatch) -> DispatchTiles | None:
    roots = [at for at, op in enumerate(dispatch.ops) if op.is_contraction]
    return DispatchTiles(gpu, dispatch, roots[0]) if len(roots) == 1 and dispatch.ops[roots[0]].loops else None


def gpu_plan_space(gpu: Gpu, program: Program, module: Op | None) -> PlanSpace:
    """Returns the builds of a model. `module` is its IR in linalg, unless it does not compile that far."""
    rewrites = [TritonSpace(gpu, match) for match in matches_of(program, module if gpu.triton else None, gpu.flags)]
    has_convolutions = module and any(op.name.startswith("linalg.conv_") for op in module.walk())
    stock = [("default",), *([("im2col",), ("channels_last",)] if has_convolutions else [("o3",)])]
    return PlanSpace(program, gpu.flags, stock, rewrites, partial(_tiles_of, gpu), not gpu.records_captures)

"""Cuts a long reduction into slices that run in parallel, for a result too small to keep the threads busy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import known_multiple, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.microkernels.fma import Packed, Plain
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.rewrites.stencil import Stencil
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated

SLICE = "slice"  # the loop over the slices of K

_MOST_SLICES = 32
_SHORTEST_SLICE = 128
_CROSSINGS = 3  # the slices' sums are fetched to be written, written back, and read by another core
_TILE_RESULTS = 256  # about what a register tile holds


class SplitK(Rewrite):
    name = "split_k"

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        loops = match.loops
        self._slices = 0
        if match.rhs and len(loops.reductions) == 1 and not loops.windowed and loops.parallel and cpu.threads > 1:
            counts = range(2, min(_MOST_SLICES, typical(loops.depth) // _SHORTEST_SLICE) + 1)
            even = [count for count in counts if known_multiple(loops.depth, count)]
            wanted = cpu.threads * _TILE_RESULTS / max(_TILE_RESULTS, typical(match.result_type.elements))
            self._slices = next((count for count in even if count >= wanted), max(even, default=0))
        if self._slices:
            sliced = self._sliced()
            in_place = Product(cpu, sliced, Plain)
            self._products = in_place if in_place.kernels else Product(cpu, sliced, Packed)

    def _sliced(self) -> Match:
        """Returns the contraction with the slices as one more parallel loop, and without its epilogue."""
        match, loops = self.match, self.match.loops
        (summed,) = loops.reductions
        length = loops.depth // self._slices
        extents = {SLICE: self._slices, **loops.extents, summed: length}
        partial = Operand.over(self.dtype, extents, [SLICE, *loops.parallel])

        def cut(operand: Input) -> Input:
            strides = {**operand.access.strides, SLICE: length * operand.access.stride(summed)}
            return replace(operand, access=replace(operand.access, strides=strides))

        assert match.rhs
        sliced = replace(match, loops=replace(loops, extents=extents, result=partial), epilogue=())
        return replace(
            sliced, lhs=cut(match.lhs), rhs=cut(match.rhs), result=Access.of(partial), result_type=partial.type
        )

    def seeds(self) -> list[Rated]:
        if not self._slices:
            return []
        ((adding, _),) = self._total.seeds()
        sums_bytes, threads = typical(self._products.match.result_type.size_bytes), self.cpu.threads
        adding += _CROSSINGS * sums_bytes / threads / self.cpu.chip.cache_share(threads, sums_bytes)
        seeds = self._products.seeds()
        return [(cycles + adding, replace(seed, form=self.name, slices=self._slices)) for cycles, seed in seeds]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._products.neighbours(config)

    @cached_property
    def _total(self) -> Stencil:
        """Adds the slices' sums up, and finishes them."""
        match, sliced = self.match, self._products.match.loops
        extents = {loop: sliced.extents[loop] for loop in sliced.parallel}
        loops = Loops(extents, sliced.result, Operand.over(self.dtype, extents, [SLICE]), match.loops.result)
        partial = Input(len(match.arguments), self.dtype, Access.of(sliced.result))
        return Stencil(self.cpu, replace(match, loops=loops, lhs=partial, rhs=None, stated_flops=0))

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        values = [*arguments, self._products.emit(fn, arguments, config)]
        return self._total.emit(fn, values, self._total.seeds()[0][1])

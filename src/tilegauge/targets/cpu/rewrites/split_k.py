"""Cuts a long reduction into slices that run in parallel, for a result too small to keep the threads busy."""

from collections.abc import Sequence
from dataclasses import replace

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
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE, Rated

SLICE = "slice"  # the loop over the slices of K

_MOST_SLICES = 32
_SHORTEST_SLICE = 128
_SECOND_DISPATCH_CYCLES = 10_000


class SplitK(Rewrite):
    name = "split_k"

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        loops = match.loops
        self._slices = 0
        if match.rhs and len(loops.reductions) == 1 and not loops.windowed and loops.parallel and cpu.threads > 1:
            counts = range(
                min(cpu.threads, _MOST_SLICES), min(_MOST_SLICES, typical(loops.depth) // _SHORTEST_SLICE) + 1
            )
            self._slices = next((count for count in counts if known_multiple(loops.depth, count)), 0)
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
        adding = (
            2 * typical(self._products.match.result_type.size_bytes) / COPIED_BYTES_PER_CYCLE + _SECOND_DISPATCH_CYCLES
        )
        seeds = self._products.seeds()
        return [(cycles + adding, replace(seed, form=self.name, slices=self._slices)) for cycles, seed in seeds]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._products.neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, sliced = self.match, self._products.match.loops
        values = list(arguments)
        values[match.lhs.argument] = self._products.emit(fn, arguments, config)
        extents = {loop: sliced.extents[loop] for loop in sliced.parallel}
        loops = Loops(extents, sliced.result, Operand.over(self.dtype, extents, [SLICE]), match.loops.result)
        partial = Input(match.lhs.argument, self.dtype, Access.of(sliced.result))
        total = Stencil(self.cpu, replace(match, loops=loops, lhs=partial, rhs=None))
        return total.emit(fn, values, total.seeds()[0][1])

"""A transposed convolution, without the products of the zeros between its input's elements.

With a stride of s, every s-th output meets the same taps. So each of the s phases is a plain convolution of the input
with those taps alone. One contraction computes all the phases, and a second dispatch cuts off the ends and finishes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Axis, Loops, Operand
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import ceil_div, known_multiple, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, Vector, counters_of, position_of
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.direct import Counters, DirectSums
from tilegauge.targets.cpu.microkernels.fma import Packed
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.rewrites.stencil import Stencil
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated

_ONCE = "once"  # a loop of one iteration


class Polyphase(Rewrite):
    """On an axis with padding p, output s * j + v - late reads input j + i - p // s at tap s * i + s - 1 - v.

    There v is the phase, and `late` is s - 1 - p % s.
    """

    name = "polyphase"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.is_transposed and match.rhs is not None

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        parallel = match.loops.parallel
        # For each axis that is spread out: its loop over the outputs, and its loop over the taps.
        self._windows = {
            axis: sorted((loop for loop, _ in axis.terms), key=lambda loop: loop not in parallel)
            for axis in match.loops.lhs.axes
            if axis.spread > 1
        }
        self._products = Product(cpu, self._phases(), Packed)

    def _phases(self) -> Match:
        """Returns the contraction that has the phases as further parallel loops, and no epilogue."""
        match, loops = self.match, self.match.loops
        assert match.rhs
        extents, order = dict(loops.extents), list(loops.parallel)
        for axis, (pixel, tap) in self._windows.items():
            extents[pixel] = ceil_div(extents[pixel] + _late(axis), axis.spread)
            extents[tap], extents[_phase(pixel)] = ceil_div(extents[tap], axis.spread), axis.spread
            order.insert(order.index(pixel) + 1, _phase(pixel))
        axes = tuple(replace(axis, pad=axis.pad // axis.spread, spread=1) for axis in loops.lhs.axes)
        columns = [loop for loop in order if loop in loops.rhs.loops or loop not in loops.extents]
        weights = Operand.over(self.dtype, extents, [*columns[:-1], *loops.reductions, *columns[-1:]])
        sums = Operand.over(self.dtype, extents, order)
        phases = replace(match, loops=Loops(extents, replace(loops.lhs, axes=axes), weights, sums), epilogue=())
        rhs = Input(match.rhs.argument, self.dtype, Access.of(weights))
        return replace(phases, rhs=rhs, result=Access.of(sums), result_type=sums.type, stated_flops=match.flops)

    def seeds(self) -> list[Rated]:
        return [(cycles, replace(seed, form=self.name)) for cycles, seed in self._products.seeds()]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._products.neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, sums, values = self.match, self._products.match.loops.result, list(arguments)
        assert match.rhs
        values[match.rhs.argument] = self._weights(fn, arguments[match.rhs.argument])
        values = [*arguments, self._products.emit(fn, values, config)]
        sizes = dict(zip(sums.loops, sums.type.shape, strict=True))
        lates = {pixel: _late(axis) for axis, (pixel, _) in self._windows.items()}
        axes = [
            Axis(sizes[loop] * sizes.get(_phase(loop), 1), ((loop, 1),), -lates.get(loop, 0), holds_all=True)
            for loop in match.loops.parallel
        ]
        extents = {loop: match.loops.extents[loop] for loop in match.loops.parallel} | {_ONCE: 1}
        loops = Loops(
            extents, Operand(self.dtype, tuple(axes)), Operand.over(self.dtype, extents, [_ONCE]), match.loops.result
        )
        lhs = Input(len(match.arguments), self.dtype, Access.of(loops.lhs))
        cut = replace(match, loops=loops, lhs=lhs, rhs=None, outside=None, stated_flops=0)
        taps = [(match.loops.extents[tap], axis.spread) for axis, (_, tap) in self._windows.items()]
        if self.dtype.is_float and not all(known_multiple(*pair) for pair in taps):
            finish: Stencil = _MendingStencil(self.cpu, cut, match, arguments)
        else:
            finish = Stencil(self.cpu, cut)
        return finish.emit(fn, values, finish.seeds()[0][1])

    def _weights(self, fn: Function, weights: Value) -> Value:
        """Sorts the taps by their phases. A phase that has one tap fewer than others gets a zero."""
        sorted_taps = self._products.match.loops.rhs
        *outer, (along, columns) = zip(sorted_taps.loops, sorted_taps.type.shape, strict=True)
        rows = sorted_taps.type.elements // columns
        _, each = share(self.cpu, rows, typical(columns))
        code = Executable([weights.type], [sorted_taps.type], ceil_div(rows, each))
        assert self.match.rhs
        access = self.match.rhs.access
        with code.loop(code.workgroup * each, code.least(code.workgroup * each + each, rows)) as row:
            counters = counters_of(dict(outer), row)
            exists: bool | str = True
            for axis, (pixel, tap) in self._windows.items():
                counters[tap] = counters[tap] * axis.spread + (axis.spread - 1) - counters[_phase(pixel)]
                exists = code.both(exists, code.below(counters[tap], self.match.loops.extents[tap]))

            def copy(is_tap: bool, at: Index, count: Length) -> None:
                vector, stride = code.zeros(self.lanes, self.dtype), access.stride(along)
                if is_tap:
                    source = position_of(counters, access) + access.offset + at * stride
                    vector = code.load(code.inputs[0], source, self.lanes, count, stride)
                code.store(vector, code.outputs[0], row * columns + at, count)

            code.branch(
                exists,
                *(partial(code.in_vectors, columns, self.lanes, partial(copy, is_tap)) for is_tap in (True, False)),
            )
        return fn.dispatch(f"phases_{sorted_taps.type.name}", code, [weights], of_weights=True)[0]


class _MendingStencil(Stencil):
    """Finishes the sums of phases that have zeros for taps, where an infinity or a NaN would reach too far."""

    def __init__(self, cpu: Cpu, cut: Match, whole: Match, arguments: Sequence[Value]) -> None:
        super().__init__(cpu, cut)
        assert whole.rhs
        self._whole, self.rarely_read = whole, [arguments[whole.lhs.argument], arguments[whole.rhs.argument]]

    def checked(
        self, code: Executable, totals: Sequence[Vector], places: Sequence[Counters], count: Length
    ) -> Sequence[Vector]:
        return DirectSums(code, self._whole, code.inputs[1], code.inputs[2]).mended(totals, places, count)


def _phase(pixel: str) -> str:
    return f"{pixel}_phase"


def _late(axis: Axis) -> int:
    return axis.spread - 1 - axis.pad % axis.spread

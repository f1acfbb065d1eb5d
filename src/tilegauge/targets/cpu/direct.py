"""Computes a convolution's sums again, tap by tap, where a faster way has given some that are not finite.

Winograd's transforms subtract one infinity from another, and overflow before the sums do. The phases of a transposed
convolution multiply an infinity by the zero of a tap that is not there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.matching.match import Match
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, counters_of, position_of

Counters = Mapping[str, Index]


@dataclass(frozen=True)
class DirectSums:
    """`image` and `weights` are the match's own operands. Vectors lie along its last parallel loop."""

    code: Executable
    match: Match
    image: Buffer
    weights: Buffer

    def mended(self, sums: Sequence[Vector], places: Sequence[Counters], count: Length) -> list[Vector]:
        """Returns the sums at those places of the result. While all are finite, it costs an addition for each."""
        code = self.code
        total = reduce(partial(code.apply, "arith.addf"), sums)
        # Lanes past the end may hold anything.
        total = code.first_lanes(total, count, code.zeros(total.lanes, total.dtype))
        is_not_finite = code.any_nan(code.apply("arith.subf", total, total))
        return code.branch(code.rarely(is_not_finite), partial(self._again, sums, places, count), lambda: list(sums))

    def _again(self, sums: Sequence[Vector], places: Sequence[Counters], count: Length) -> list[Vector]:
        code, loops, like = self.code, self.match.loops, sums[0]
        reductions = {loop: loops.extents[loop] for loop in loops.reductions}

        def add_tap(step: Index, totals: Sequence[Vector]) -> list[Vector]:
            taps = counters_of(reductions, step)
            weight = self._weight({**places[0], **taps}, like, count)
            return [
                self._add({**place, **taps}, weight, total, count) for place, total in zip(places, totals, strict=True)
            ]

        return code.fold((0, loops.depth, 1), [code.zeros(like.lanes, like.dtype)] * len(places), add_tap)

    def _weight(self, counters: Counters, like: Vector, count: Length) -> Vector:
        assert self.match.rhs
        access = self.match.rhs.access
        at, stride = position_of(counters, access) + access.offset, access.stride(self.match.loops.parallel[-1])
        return self.code.convert(self.code.load(self.weights, at, like.lanes, count, stride), like.dtype)

    def _add(self, counters: Counters, weight: Vector, total: Vector, count: Length) -> Vector:
        code, match, image = self.code, self.match, self.match.loops.lhs
        at: Index = 0
        inside: bool | str = True
        for axis, distance in zip(image.axes, row_major(image.type.shape), strict=True):
            position = position_of(counters, Access(dict(axis.terms))) - axis.pad
            at += position // axis.spread * distance
            if axis.loop is None:
                is_element = code.both(
                    code.below(position % axis.spread, 1), code.below(position // axis.spread, axis.extent)
                )
                inside = code.both(inside, is_element)

        def added(element: Vector) -> list[Vector]:
            return [code.multiply_add(code.convert(element, total.dtype), weight, total)]

        def within() -> list[Vector]:
            stride = Access.of(image).stride(match.loops.parallel[-1])
            return added(code.load(self.image, at, total.lanes, count, stride))

        def beyond() -> list[Vector]:
            """A transposed convolution's zeros are no part of its sums."""
            if match.is_transposed:
                return [total]
            return added(code.constant(match.outside or "0.0", total.lanes, image.dtype))

        return code.branch(inside, within, beyond)[0]

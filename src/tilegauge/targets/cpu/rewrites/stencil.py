"""A depthwise convolution or a pooling, in vectors along the channels, a row of taps at a time.

There is no padded copy. The ends of a row have code of their own, which knows the taps in the padding.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis
from tilegauge.ir.matching.epilogue import Encoding, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, fixed, is_open, known_le, least, most, product, truncated_div, typical
from tilegauge.ir.types import F32, I8
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, Vector, counters_of, position_of
from tilegauge.targets.cpu import functions
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction, constant_panels
from tilegauge.targets.cpu.copies import share
from tilegauge.targets.cpu.direct import Counters
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, even_tile

_MOST_TAPS = 32  # along a row; they are unrolled
_MOST_PIXELS = 8
_MOST_EXACT_TAPS = 2**F32.precision_bits // 255**2  # products of bytes whose sum an f32 holds


class Stencil(Rewrite):
    """A tile is `vector_rows` neighbouring pixels, which share their loads. A workgroup takes whole rows of pixels."""

    name = "stencil"
    rarely_read: Sequence[Value] = ()  # operands of `checked`, which come after the image and any weights

    @classmethod
    def takes(cls, match: Match) -> bool:
        return (match.is_encoded and not match.blocks) or super().takes(match)

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        loops = match.loops
        if match.rhs and match.lhs.dtype == match.rhs.dtype == I8 and known_le(loops.depth, _MOST_EXACT_TAPS):
            # Few CPUs multiply and add 32-bit integers as fast as floats.
            self.dtype, self.lanes = F32, cpu.vector_bytes // F32.size_bytes
        *outer, self._across, self._along = ("", "", *loops.parallel)
        self._rows = {loop: loops.extents[loop] for loop in outer if loop}
        self._width, self._channels = loops.extents.get(self._across, 1), loops.extents.get(self._along, 1)
        # The image's axis along a row, if it has one, and the taps on it and on the other axes.
        self._axis = next((axis for axis in loops.lhs.axes if self._across in dict(axis.terms)), Axis(1, ()))
        self._taps = {loop: loops.extents[loop] for loop in loops.reductions if loop in dict(self._axis.terms)}
        self._tap_rows = {loop: loops.extents[loop] for loop in loops.reductions if loop not in self._taps}

    @property
    def _tap_count(self) -> int:
        """The taps along a row, of a match that the rewrite applies to."""
        return fixed(product(self._taps.values()))

    def seeds(self) -> list[Rated]:
        match, loops = self.match, self.match.loops
        is_channel = bool(loops.lhs.axes) and loops.lhs.axes[-1].loop == self._along
        if (
            not is_channel
            or not loops.reductions
            or len(self._taps) > 1
            or not known_le(loops.size(self._taps), _MOST_TAPS)
        ):
            return []
        if match.rhs and is_open(*loops.rhs.type.shape):
            return []
        if match.rhs and not (loops.windowed and set(loops.rhs.loops) == {self._along, *loops.reductions}):
            return []
        count, width, channels = map(typical, (product(self._rows.values()), self._width, self._channels))
        cycles = count * width * math.ceil(channels / self.lanes) * (typical(loops.depth) + 2) / self.cpu.threads
        pixels = math.ceil(width / math.ceil(width / _MOST_PIXELS))
        return [(cycles, CpuConfig(self.name, "c", pixels, self.lanes, 1, share(count, self.cpu), channels))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        count, rows = typical(product(self._rows.values())), config.workgroup_rows
        moves = [replace(config, vector_rows=min(pixels, typical(self._width))) for pixels in (4, 14, 2)]
        shared = [replace(config, workgroup_rows=even_tile(count, size, 1)) for size in (4 * rows, rows // 2)]
        return [moves[0], *shared, *moves[1:]]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, count = self.match, product(self._rows.values())
        operands = [arguments[match.lhs.argument]]
        if match.rhs:
            depth = {**self._tap_rows, **self._taps}
            weights = Contraction(match, match.lhs, match.rhs, self._along, batch={}, rows={}, depth=depth)
            operands.append(
                constant_panels(fn, self.cpu, weights, self.lanes, arguments[match.rhs.argument], self.dtype)
            )
        operands += [*self.rarely_read, *epilogue_values(match, arguments)]
        (code, first, end), pixels = self.executable(operands, count, config), config.vector_rows

        with code.loop(first, end) as row:
            (self._open_row if is_open(self._width, self._axis.extent) else self._fixed_row)(code, row, pixels)
        return fn.dispatch(
            f"stencil_{match.loops.result.type.name}", code, operands, match.flops, rarely_read=self.rarely_read
        )[0]

    def checked(
        self, code: Executable, totals: Sequence[Vector], places: Sequence[Counters], count: Length
    ) -> Sequence[Vector]:
        """Returns what goes into the epilogue, of a tile's totals at those places."""
        return totals

    def _pixels(self, code: Executable, row: Index, first: Index, pixels: int, is_at_edge: bool = False) -> None:
        code.in_vectors(self._channels, self.lanes, partial(self._tile, code, row, first, pixels, is_at_edge))

    def _fixed_row(self, code: Executable, row: Index, pixels: int) -> None:
        inner, width = self._inner_tiles(pixels), fixed(self._width)
        for start in range(0, width, pixels):
            if start not in inner:
                self._pixels(code, row, start, min(pixels, width - start), is_at_edge=True)
            elif start == inner[0]:
                with code.loop(start, inner[-1] + 1, pixels) as pixel:
                    self._pixels(code, row, pixel, pixels)

    def _open_row(self, code: Executable, row: Index, pixels: int) -> None:
        """The pixels before and after the whole tiles go one by one, and test each tap."""
        stride, last_tap = dict(self._axis.terms).get(self._across, 1), self._tap_count - 1
        start = least(max(0, math.ceil(self._axis.pad / stride)), self._width)
        room = self._axis.extent - self._column(0, 0, last_tap) + stride - 1
        assert isinstance(room, Size)
        inner = most(least(truncated_div(room, stride), self._width) - start, 0) // pixels * pixels
        with code.loop(start, start + inner, pixels) as pixel:
            self._pixels(code, row, pixel, pixels)
        with code.loop(0, self._width - inner) as number:
            is_after = code.least(code.most(number - start + 1, 0), 1)
            self._pixels(code, row, number + is_after * inner, 1, is_at_edge=True)

    def _inner_tiles(self, pixels: int) -> range:
        """Returns the first pixel of each whole tile of a row that reads no padding beside it."""
        starts, extent = range(0, fixed(self._width) - pixels + 1, pixels), fixed(self._axis.extent)
        stride, left = dict(self._axis.terms).get(self._across, 0), -self._axis.pad
        right = self._column(0, pixels - 1, self._tap_count - 1)
        assert isinstance(right, int)
        first = bisect_left(starts, 0, key=lambda at: at * stride + left)
        return starts[first : bisect_left(starts, extent, key=lambda at: at * stride + right)]

    def _column(self, first: Index, pixel: int, tap: int) -> Index:
        """Returns the column that a tile's pixel reads at a tap. Equal ones are spelled alike, and so load once."""
        steps = dict(self._axis.terms)
        stride, dilation = steps.get(self._across, 0), sum(steps[loop] for loop in self._taps)
        return first * stride + (pixel * stride + tap * dilation - self._axis.pad)

    def _image_row(self, code: Executable, counters: Mapping[str, Index]) -> tuple[Index, bool | str]:
        """Returns where a row of taps starts in the image, and the condition that it is not in the padding."""
        image, extents = self.match.loops.lhs, self.match.loops.extents
        at: Index = 0
        inside: bool | str = True
        for axis, distance in zip(image.axes, row_major(image.type.shape), strict=True):
            if axis is not self._axis:
                position = position_of(counters, Access(dict(axis.terms))) - axis.pad
                at += position * distance
                if axis.reads_padding(extents):
                    inside = code.both(inside, code.below(position, axis.extent))
        return at, inside

    def _tile(
        self, code: Executable, row: Index, first: Index, pixels: int, is_at_edge: bool, channel: Index, count: Length
    ) -> None:
        match, lanes, image = self.match, self.lanes, self.match.loops.lhs
        taps = self._tap_count
        distance = dict(zip(image.axes, row_major(image.type.shape), strict=True)).get(self._axis, 0)
        counters = {**counters_of(self._rows, row), self._along: channel}
        finisher = Finisher(code, match, self._along)

        def decoded(vector: Vector, operand: Input, pixel: int = 0) -> Vector:
            encoding = operand.encoding or Encoding()
            vector = code.convert(vector, self.dtype, encoding.is_signed)
            position = partial(position_of, {**counters, self._across: first + pixel})
            if encoding.zero_point:
                zero_point = code.convert(finisher.parameter(encoding.zero_point, lanes, position, count), self.dtype)
                vector = code.apply("arith.subf" if self.dtype.is_float else "arith.subi", vector, zero_point)
            if encoding.scale and not match.rhs:
                vector = code.apply("arith.mulf", vector, finisher.parameter(encoding.scale, lanes, position, count))
            return vector

        outside = code.zeros(lanes, self.dtype)
        if match.outside and match.lhs.encoding and not match.rhs:
            outside = code.constant(match.outside, lanes, self.dtype)  # the padding came after the decoding
        elif match.outside:
            outside = decoded(code.constant(match.outside, lanes, image.dtype), match.lhs)

        def read(start: Index, pixel: int, column: Index) -> Vector:
            def inside() -> list[Vector]:
                return [decoded(code.load(code.inputs[0], start + column * distance, lanes, count), match.lhs, pixel)]

            return code.branch(not is_at_edge or code.below(column, self._axis.extent), inside, lambda: [outside])[0]

        def add_row(tap_row: Index, totals: Sequence[Vector], start: Index | None) -> list[Vector]:
            """`start` is None for a row in the padding."""
            totals = list(totals)
            for tap, pixel in itertools.product(range(taps), range(pixels)):
                term = outside if start is None else read(start, pixel, self._column(first, pixel, tap))
                if match.rhs:
                    at = channel * match.loops.depth + (tap_row * taps + tap) * lanes
                    weight = decoded(code.load(code.inputs[1], at, lanes), match.rhs)
                    totals[pixel] = code.multiply_add(term, weight, totals[pixel])
                else:
                    totals[pixel] = functions.apply(code, match.combiner, totals[pixel], term)
            return totals

        def step(tap_row: Index, totals: Sequence[Vector]) -> list[Vector]:
            start, inside = self._image_row(code, {**counters, **counters_of(self._tap_rows, tap_row)})
            return code.branch(inside, *(partial(add_row, tap_row, totals, at) for at in (start, None)))

        empty = code.zeros(lanes, self.dtype)
        if match.combiner == "arith.maximumf":
            empty = code.constant(self.dtype.minus_infinity, lanes, self.dtype)
        elif match.combiner == "arith.maxsi":
            empty = code.constant(str(-(2**self.dtype.precision_bits)), lanes, self.dtype)
        totals = code.fold((0, match.loops.size(self._tap_rows), 1), [empty] * pixels, step)
        places = [{**counters, self._across: first + pixel} for pixel in range(pixels)]
        for total, place in zip(self.checked(code, totals, places, count), places, strict=True):
            finisher.finish(total, partial(position_of, place), count)

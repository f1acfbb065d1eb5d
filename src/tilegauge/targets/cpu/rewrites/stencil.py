"""A depthwise convolution, one of small groups, or a pooling, in vectors along the channels, a row of taps at a time.

There is no padded copy. The ends of a row have code of their own, which knows the taps in the padding.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis
from tilegauge.ir.matching.epilogue import Count, Encoding, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import (
    Size,
    ceil_div,
    fixed,
    is_open,
    known_le,
    least,
    most,
    product,
    round_up,
    truncated_div,
    typical,
)
from tilegauge.ir.types import F32, I8
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, counters_of, most_of, position_of
from tilegauge.targets.cpu import functions
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.direct import Counters
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.sharing import share, vectors_of_piece
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, even_tile

_MOST_TAPS = 32  # along a row; they are unrolled
_MOST_PIXELS = 8
_TAP_CYCLES, _VECTOR_CYCLES = 0.75, 4  # for each vector of the result
_MOST_EXACT_TAPS = 2**F32.precision_bits // 255**2  # products of bytes whose sum an f32 holds

Tile = Callable[[Index, int, bool], None]  # writes so many pixels from the first on, and whether they are at an edge


@dataclass(frozen=True)
class StencilBuffers:
    image: Buffer
    weights: Buffer | None
    finisher: Finisher
    ring: int = 0  # if not 0, `image` holds only so many rows, each in the place of the one so far above it


@dataclass(frozen=True)
class _Groups:
    """A convolution's groups, of which several fill a vector. Their loop and that over the filters then walk as one."""

    loop: str
    hidden: str  # of those two, the one whose counter stays at 0
    channels: int  # of the image, in each group
    filters: int

    @classmethod
    def of(cls, match: Match, lanes: int) -> "_Groups | None":
        loops = match.loops
        if not (match.rhs and loops.windowed) or len(loops.parallel) < 3 or is_open(*loops.rhs.type.shape):
            return None
        group, own = loops.parallel[-2:]
        axes = [axis.loop for axis in loops.lhs.axes]
        inner = loops.lhs.axes[axes.index(group) + 1 :] if group in axes else None
        if inner is None or not {group, own} <= set(loops.rhs.loops) or own in loops.lhs.loops:
            return None
        channels, filters = product(axis.extent for axis in inner), fixed(loops.extents[own])
        if any(axis.loop is None for axis in inner) or not known_le(channels, 2 * filters):
            return None
        steps = [step.access for step in match.epilogue if isinstance(step, Input | Count)]
        both = {group: loops.extents[group], own: filters}
        are_as_one = all(len(access.runs(both)) <= 1 for access in (match.rhs.access, match.result, *steps))
        if not are_as_one or filters == lanes or lanes % filters:
            return None
        return cls(group, own if filters == 1 else group, fixed(channels), filters)

    def load(self, code: Executable, image: Buffer, at: Index, lanes: int, count: Length) -> Vector:
        """Reads one channel of each group of the image, into the lanes of all that group's filters."""
        places = [min(lane, most_of(count) - 1) // self.filters * self.channels for lane in range(lanes)]
        read = code.load(image, at, round_up(places[-1] + 1, lanes), places[-1] + 1)
        return code.shuffle(read, read, places)


class Stencil(Rewrite):
    """A tile is `vector_rows` neighbouring pixels, which share their loads. A workgroup's rows are tiles."""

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
        self._groups = _Groups.of(match, self.lanes)
        parallel = [loop for loop in loops.parallel if not (self._groups and loop == self._groups.hidden)]
        *outer, self._across, self.along = ("", "", *parallel)
        self._rows = {loop: loops.extents[loop] for loop in outer if loop}
        self._width = loops.extents.get(self._across, 1)
        self._channels = loops.size(loops.parallel[-2:] if self._groups else loops.parallel[-1:])
        # The image's axis along a row, if it has one, and the taps on it and on the other axes.
        self._axis = next((axis for axis in loops.lhs.axes if self._across in dict(axis.terms)), Axis(1, ()))
        self._taps = {loop: loops.extents[loop] for loop in loops.reductions if loop in dict(self._axis.terms)}
        self._tap_rows = {loop: loops.extents[loop] for loop in loops.reductions if loop not in self._taps}

    @property
    def _tap_count(self) -> int:
        """The taps along a row, of a match that the rewrite applies to."""
        return fixed(product(self._taps.values()))

    def _applies(self) -> bool:
        match, loops = self.match, self.match.loops
        if not loops.reductions or len(self._taps) > 1 or not known_le(loops.size(self._taps), _MOST_TAPS):
            return False
        if self._groups:
            return set(loops.rhs.loops) == {*loops.parallel[-2:], *loops.reductions}
        if not loops.lhs.axes or loops.lhs.axes[-1].loop != self.along:
            return False
        has_own_filters = loops.windowed and set(loops.rhs.loops) == {self.along, *loops.reductions}
        return not match.rhs or (has_own_filters and not is_open(*loops.rhs.type.shape))

    def seeds(self) -> list[Rated]:
        if not self._applies():
            return []
        width = typical(self._width)
        return [self._shared_out(math.ceil(width / math.ceil(width / _MOST_PIXELS)))]

    @property
    def _vector_cycles(self) -> float:
        return typical(self.match.loops.depth) * _TAP_CYCLES + _VECTOR_CYCLES

    @property
    def row_cycles(self) -> float:
        return typical(self._width) * math.ceil(typical(self._channels) / self.lanes) * self._vector_cycles

    def _shared_out(self, pixels: int) -> Rated:
        """A workgroup takes all channels, unless there are fewer tiles than workgroups."""
        tiles, vectors = typical(self._tiles(pixels)), math.ceil(typical(self._channels) / self.lanes)
        cycles, each = share(self.cpu, tiles * vectors, pixels * self._vector_cycles)
        columns = even_tile(vectors, each, 1) * self.lanes
        return cycles, CpuConfig(self.name, "c", pixels, self.lanes, 1, math.ceil(each / vectors), columns)

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        others = [self._shared_out(min(pixels, typical(self._width)))[1] for pixels in (4, 14)]
        tiles, each = self._tiles(config.vector_rows), config.workgroup_rows
        sizes = (even_tile(max(1, typical(tiles)), size, 1) for size in (2 * each, each // 2))
        return [*(replace(config, workgroup_rows=size) for size in sizes), *others]

    def packed_weights(self, fn: Function, arguments: Sequence[Value]) -> Value:
        match, loops = self.match, self.match.loops
        assert match.rhs
        merged = replace(match, loops=replace(loops, extents={**loops.extents, self.along: self._channels}))
        weights = Contraction(merged, match.lhs, match.rhs, {}, {}, self.along, {**self._tap_rows, **self._taps})
        return Panels(weights, self.dtype, self.lanes, self.lanes, [weights.k]).packed(fn, arguments)

    def write_row(self, code: Executable, buffers: StencilBuffers, row: Index, pixels: int) -> None:
        """Writes all of one row, whose length must be fixed."""

        def tile(pixel: Index, count: int, is_at_edge: bool) -> None:
            body = partial(self._tile, code, buffers, row, pixel, count, is_at_edge)
            code.in_vectors(self._channels, self.lanes, body)

        self._fixed_row(code, (0, self._tiles_in_row(pixels)), pixels, tile)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, pixels, loops = self.match, config.vector_rows, self.match.loops
        operands = [arguments[match.lhs.argument]]
        if match.rhs:
            operands.append(self.packed_weights(fn, arguments))
        operands += [*self.rarely_read, *epilogue_values(match, arguments)]
        tiles, in_row, each = self._tiles(pixels), self._tiles_in_row(pixels), config.workgroup_rows
        span = round_up(config.workgroup_columns or typical(self._channels), self.lanes)
        pieces = ceil_div(self._channels, span)
        code = Executable([value.type for value in operands], [match.result_type], ceil_div(tiles, each) * pieces)
        first = code.workgroup // pieces * each
        end = code.least(first + each, tiles)
        finisher = Finisher(code, match, self.along)
        buffers = StencilBuffers(code.inputs[0], code.inputs[1] if match.rhs else None, finisher)

        def tile(row: Index, pixel: Index, count: int, is_at_edge: bool) -> None:
            body = partial(self._tile, code, buffers, row, pixel, count, is_at_edge)
            vectors_of_piece(code, self._channels, code.workgroup % pieces * span, span, self.lanes, body)

        write_row = self._open_row if is_open(self._width, self._axis.extent) else self._fixed_row
        with code.loop(first // in_row, (end - 1) // in_row + 1) as row:
            own = code.most(first - row * in_row, 0), code.least(end - row * in_row, in_row)
            write_row(code, own, pixels, partial(tile, row))
        return fn.dispatch(
            f"stencil_{loops.result.type.name}", code, operands, match.flops, rarely_read=self.rarely_read
        )[0]

    def checked(
        self, code: Executable, totals: Sequence[Vector], places: Sequence[Counters], count: Length
    ) -> Sequence[Vector]:
        """Returns what goes into the epilogue, of a tile's totals at those places."""
        return totals

    @property
    def _inner_pixels(self) -> tuple[Size, Size]:
        """The first pixel of a row that reads no padding beside it, and the end of those."""
        stride = dict(self._axis.terms).get(self._across, 1)
        start = least(max(0, math.ceil(self._axis.pad / stride)), self._width)
        room = self._axis.extent - self._column(0, 0, self._tap_count - 1) + stride - 1
        assert isinstance(room, Size)
        return start, most(least(truncated_div(room, stride), self._width), start)

    def _tiles(self, pixels: int) -> Size:
        return product(self._rows.values()) * self._tiles_in_row(pixels)

    def _tiles_in_row(self, pixels: int) -> Size:
        """In a row of open size, all the pixels before and after the whole tiles count as its first tile."""
        start, end = self._inner_pixels
        return (end - start) // pixels + 1 if is_open(self._width, self._axis.extent) else ceil_div(self._width, pixels)

    def _fixed_row(self, code: Executable, own: tuple[Index, Index], pixels: int, tile: Tile) -> None:
        """Writes the row's tiles within the bounds `own`."""
        (first, end), width = own, fixed(self._width)
        inner_start, inner_end = map(fixed, self._inner_pixels)
        inner = range(math.ceil(inner_start / pixels), inner_end // pixels)
        for number, start in enumerate(range(0, width, pixels)):
            if number not in inner:
                is_own = code.below(number - first, end - first)
                code.branch(is_own, partial(tile, start, min(pixels, width - start), True))
            elif number == inner.start:
                with code.loop(code.most(first, inner.start), code.least(end, inner.stop)) as counter:
                    tile(counter * pixels, pixels, False)

    def _open_row(self, code: Executable, own: tuple[Index, Index], pixels: int, tile: Tile) -> None:
        """Writes the row's tiles within the bounds `own`. The pixels at its ends go one by one, and test each tap."""
        (first, end), (start, _) = own, self._inner_pixels
        inner = (self._tiles_in_row(pixels) - 1) * pixels

        def ends() -> None:
            with code.loop(0, self._width - inner) as number:
                is_after = code.least(code.most(number - start + 1, 0), 1)
                tile(number + is_after * inner, 1, True)

        code.branch(code.below(first, 1), ends)
        with code.loop(code.most(first, 1), end) as number:
            tile((number - 1) * pixels + start, pixels, False)

    def _column(self, first: Index, pixel: int, tap: int) -> Index:
        """Returns the column that a tile's pixel reads at a tap. Equal ones are spelled alike, and so load once."""
        steps = dict(self._axis.terms)
        stride, dilation = steps.get(self._across, 0), sum(steps[loop] for loop in self._taps)
        return first * stride + (pixel * stride + tap * dilation - self._axis.pad)

    def _image_row(self, code: Executable, counters: Mapping[str, Index], ring: int) -> tuple[Index, bool | str]:
        """Returns where a row of taps starts in the image, and the condition that it is not in the padding."""
        image, extents = self.match.loops.lhs, self.match.loops.extents
        at: Index = 0
        inside: bool | str = True
        for axis, distance in zip(image.axes, row_major(image.type.shape), strict=True):
            if axis is not self._axis and not (ring and axis is image.axes[0]):
                position = position_of(counters, Access(dict(axis.terms))) - axis.pad
                at += (position % ring if ring and axis is image.axes[1] else position) * distance
                if axis.reads_padding(extents):
                    inside = code.both(inside, code.below(position, axis.extent))
        return at, inside

    def _tile(
        self,
        code: Executable,
        buffers: StencilBuffers,
        row: Index,
        first: Index,
        pixels: int,
        is_at_edge: bool,
        channel: Index,
        count: Length,
    ) -> None:
        match, lanes, image = self.match, self.lanes, self.match.loops.lhs
        taps = self._tap_count
        distance = dict(zip(image.axes, row_major(image.type.shape), strict=True)).get(self._axis, 0)
        counters = {**counters_of(self._rows, row), self.along: channel}
        in_image = {**counters, self._groups.loop: channel // self._groups.filters} if self._groups else counters
        load, finisher = partial(self._groups.load, code) if self._groups else code.load, buffers.finisher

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

        @cache
        def loaded(at: Index) -> Vector:
            return load(buffers.image, at, lanes, count)

        def read(start: Index, pixel: int, column: Index) -> Vector:
            def inside() -> list[Vector]:
                return [decoded(loaded(start + column * distance), match.lhs, pixel)]

            return code.branch(not is_at_edge or code.below(column, self._axis.extent), inside, lambda: [outside])[0]

        def add_row(tap_row: Index, totals: Sequence[Vector], start: Index | None) -> list[Vector]:
            """`start` is None for a row in the padding."""
            totals = list(totals)
            for tap, pixel in itertools.product(range(taps), range(pixels)):
                term = outside if start is None else read(start, pixel, self._column(first, pixel, tap))
                if match.rhs and buffers.weights:
                    at = channel * match.loops.depth + (tap_row * taps + tap) * lanes
                    weight = decoded(code.load(buffers.weights, at, lanes), match.rhs)
                    totals[pixel] = code.multiply_add(term, weight, totals[pixel])
                else:
                    totals[pixel] = functions.apply(code, match.combiner, totals[pixel], term)
            return totals

        def step(tap_row: Index, totals: Sequence[Vector]) -> list[Vector]:
            start, inside = self._image_row(code, {**in_image, **counters_of(self._tap_rows, tap_row)}, buffers.ring)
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

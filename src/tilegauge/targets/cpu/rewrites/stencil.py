"""A depthwise convolution or a pooling: each output comes from its taps in one step, in vectors along the channels.

There is no padded copy. The ends of a row have code of their own, which leaves out the taps in the padding.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.executable import Executable, Index, Vector, offset, position_of
from tilegauge.ir.loops import Axis
from tilegauge.ir.matching import Match
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import in_vectors, share
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, even_tile

_MOST_TAPS = 64
_MOST_UNROLLED_TAPS = 72  # over the pixels of one tile


class Stencil(Rewrite):
    """A tile is `vector_rows` neighbouring pixels, which share their loads. A workgroup takes whole rows of pixels."""

    name = "stencil"

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        loops = match.loops
        *outer, self._across, self._along = ("", "", *loops.parallel)
        self._rows = {loop: loops.extents[loop] for loop in outer if loop}
        self._width, self._channels = loops.extents.get(self._across, 1), loops.extents.get(self._along, 1)

    def seeds(self) -> list[Rated]:
        match, loops = self.match, self.match.loops
        is_channel = bool(loops.lhs.axes) and loops.lhs.axes[-1].loop == self._along
        if not is_channel or not loops.reductions or loops.depth > _MOST_TAPS or (match.rhs and not loops.windowed):
            return []
        count = math.prod(self._rows.values())
        cycles = count * self._width * math.ceil(self._channels / self.lanes) * (loops.depth + 2) / self.cpu.threads
        pixels = max(1, min(4, self._width, _MOST_UNROLLED_TAPS // loops.depth))
        config = CpuConfig(self.name, "c", pixels, self.lanes, 1, share(count, self.cpu), self._channels)
        return [(cycles, config)]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        count, rows = math.prod(self._rows.values()), config.workgroup_rows
        most = min(self._width, _MOST_UNROLLED_TAPS // self.match.loops.depth)
        moves = [replace(config, vector_rows=pixels) for pixels in (7, 2, 4, 8, 1) if pixels <= most]
        moves[1:1] = [replace(config, workgroup_rows=even_tile(count, size, 1)) for size in (4 * rows, rows // 2)]
        return [near for near in dict.fromkeys(moves) if near != config]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, count = self.match, math.prod(self._rows.values())
        operands = [arguments[operand.argument] for operand in (match.lhs, match.rhs) if operand]
        operands += epilogue_values(match, arguments)
        code = Executable([value.type for value in operands], [match.result_type], -(-count // config.workgroup_rows))
        first, pixels = code.workgroup * config.workgroup_rows, config.vector_rows
        inner = self._inner_tiles(pixels)

        def tile(row: Index, pixel: Index, pixels: int) -> None:
            in_vectors(code, self._channels, self.lanes, partial(self._tile, code, row, pixel, pixels))

        with code.loop(first, code.least(first + config.workgroup_rows, count)) as row:
            for start in range(0, self._width, pixels):
                if start not in inner:
                    tile(row, start, min(pixels, self._width - start))
                elif start == inner[0]:
                    with code.loop(start, inner[-1] + 1, pixels) as pixel:
                        tile(row, pixel, pixels)
        flops = match.loops.flops if match.rhs else match.loops.flops // 2
        return fn.dispatch(f"stencil_{match.loops.result.type.spelling}", code, operands, flops)[0]

    def _inner_tiles(self, pixels: int) -> list[int]:
        """Returns the first pixel of each whole tile of a row that reads no padding beside it."""
        starts = range(0, self._width - pixels + 1, pixels)
        axes = [axis for axis in self.match.loops.lhs.axes if self._across in dict(axis.terms)]

        def is_inside(axis: Axis, start: int) -> bool:
            end = axis.reach({**self.match.loops.extents, self._across: start + pixels})
            return start * dict(axis.terms)[self._across] >= axis.pad and end - axis.pad <= axis.extent

        return [start for start in starts if all(is_inside(axis, start) for axis in axes)]

    def _tile(self, code: Executable, row: Index, first: Index, pixels: int, channel: Index, count: int) -> None:
        match, loops = self.match, self.match.loops
        finisher = Finisher(code, match, self._along)
        outer = {loop: offset(Access({loop: 1}), self._rows, row) for loop in self._rows}
        for number in range(pixels):
            counters = {**outer, self._across: first + number, self._along: channel}
            total: Vector | None = None
            for taps in itertools.product(*(range(loops.extents[loop]) for loop in loops.reductions)):
                tap = dict(zip(loops.reductions, taps, strict=True))
                term = self._pixel(code, {**counters, self._across: first}, {self._across: number, **tap}, count)
                if match.rhs:
                    access = match.rhs.access
                    at = position_of({**counters, **tap}, access) + access.offset
                    weight = code.load(code.inputs[1], at, self.lanes, count, access.stride(self._along))
                    start = total or code.zeros(self.lanes, self.dtype)
                    total = code.multiply_add(term, code.convert(weight, self.dtype), start)
                else:
                    total = code.apply(match.combiner, total, term) if total else term
            assert total
            finisher.finish(total, partial(position_of, counters), count)

    def _pixel(self, code: Executable, counters: Mapping[str, Index], steps: Mapping[str, int], count: int) -> Vector:
        """Loads the image at `steps` on from `counters`. Equal places are spelled alike, and so are loaded once."""
        image, extents = self.match.loops.lhs, self.match.loops.extents
        at: Index = 0
        inside: bool | str = True
        for axis, distance in zip(image.axes, row_major(image.type.shape), strict=True):
            shift = sum(step * steps.get(loop, 0) for loop, step in axis.terms) - axis.pad
            position = position_of(counters, Access(dict(axis.terms))) + shift
            furthest = shift + sum(step * (extents[loop] - 1) for loop, step in axis.terms if loop in counters)
            is_inner_tile = self._across in dict(axis.terms) and not isinstance(position, int)
            if not is_inner_tile and (shift < 0 or furthest >= axis.extent):
                inside = code.both(inside, code.below(position, axis.extent))
                position = code.least(position, axis.extent - 1)
            at += position * distance
        if inside is True:
            return code.convert(code.load(code.inputs[0], at, self.lanes, count), self.dtype)
        outside = code.constant(self.match.outside or "0", self.lanes, image.dtype)
        pixel = (
            outside
            if inside is False
            else code.select(inside, code.load(code.inputs[0], at, self.lanes, count), outside)
        )
        return code.convert(pixel, self.dtype)

"""Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 tile of output, where the plain convolution takes 36.

Its transforms only add, subtract and halve, so small integers still come out exact. The larger variants, which
divide by 3, would not pass the exact check. A workgroup transforms a block of tiles, multiplies and transforms back
while the block is in its cache. Its rows are tiles. One that does not come out finite is computed again directly.

Bytes are transformed in 16 bits, with filters that are doubled along each axis and not halved. Their sums are exact.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.matching.epilogue import Encoding, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import (
    Size,
    ceil_div,
    fixed,
    is_open,
    known_le,
    known_multiple,
    name_of,
    product,
    round_up,
    typical,
)
from tilegauge.ir.types import I8, I16, I32, DType, TensorType
from tilegauge.ir.writing.any_sizes import AnySizes
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Ragged, Vector, most_of, position_of
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import BLOCK_ROW, Block, Contraction
from tilegauge.targets.cpu.direct import DirectSums
from tilegauge.targets.cpu.driver import multiply
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.instructions import byte_instruction
from tilegauge.targets.cpu.microkernels.base import LINE_BYTES
from tilegauge.targets.cpu.microkernels.fma import Packed
from tilegauge.targets.cpu.microkernels.words import Int16
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, Tiler, even_tile

_POINTS = 16
_FEWEST_CHANNELS = 16
_TRANSFORM_CYCLES = 40  # for one vector of a tile
_MOST_BYTE_PRODUCTS = 2**31 // (4 * 255**2)  # of whose sum an i32 holds four times
Line = Callable[[Executable, Sequence[Vector]], list[Vector]]  # a transform along one dimension


def _sum_and_difference(code: Executable, dtype: DType) -> tuple[Callable[..., Vector], Callable[..., Vector]]:
    kind = "f" if dtype.is_float else "i"
    return partial(code.apply, f"arith.add{kind}"), partial(code.apply, f"arith.sub{kind}")


def _is_signed(operand: Input) -> bool:
    return (operand.encoding or Encoding()).is_signed


def _image_line(code: Executable, x: Sequence[Vector]) -> list[Vector]:
    add, subtract = _sum_and_difference(code, x[0].dtype)
    return [subtract(x[0], x[2]), add(x[1], x[2]), subtract(x[2], x[1]), subtract(x[1], x[3])]


def _filter_line(code: Executable, x: Sequence[Vector]) -> list[Vector]:
    add, subtract = _sum_and_difference(code, x[0].dtype)
    middle = [combine(add(x[0], x[2]), x[1]) for combine in (add, subtract)]
    if not x[0].dtype.is_float:
        return [add(x[0], x[0]), *middle, add(x[2], x[2])]
    half = code.constant("0.5", x[0].lanes, x[0].dtype)
    return [x[0], *(code.apply("arith.mulf", one, half) for one in middle), x[2]]


def _result_line(code: Executable, x: Sequence[Vector]) -> list[Vector]:
    add, subtract = _sum_and_difference(code, x[0].dtype)
    return [add(x[0], add(x[1], x[2])), subtract(x[1], add(x[2], x[3]))]


def _transformed(code: Executable, line: Line, square: Sequence[Sequence[Vector]]) -> list[Vector]:
    """Applies the transform along both dimensions, and returns the elements row by row."""
    columns = [line(code, column) for column in zip(*(line(code, row) for row in square), strict=True)]
    return [element for row in zip(*columns, strict=True) for element in row]


class _Words(Int16):
    """Its sums go to the planes as they are."""

    finishes_in_registers = True


class Winograd(Rewrite):
    name = "winograd"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return (match.is_encoded and not match.blocks) or match.is_plain

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        self.transformed = self.dtype if self.dtype.is_float else I16
        self.group = self.dtype.bits // self.transformed.bits  # of channels, which one instruction multiplies

    def _takes_bytes(self) -> bool:
        """Only a CPU that has no instruction for bytes is faster with fewer products of 16 bits."""
        match, loops = self.match, self.match.loops
        assert match.rhs
        if not (loops.lhs.dtype == loops.rhs.dtype == I8 and self.dtype == I32 and match.constant_weights):
            return False
        fits = known_le(loops.depth, _MOST_BYTE_PRODUCTS) and known_multiple(loops.lhs.type.shape[-1], self.group)
        has_zero_point = match.rhs.encoding and match.rhs.encoding.zero_point
        return fits and not has_zero_point and byte_instruction(self.cpu, is_signed=False).name == "vpmaddwd"

    def _applies(self) -> bool:
        """Winograd takes dense 2-D convolutions with 3x3 filters and neither stride nor dilation."""
        loops = self.match.loops
        if [len(axis.terms) for axis in loops.lhs.axes] != [1, 2, 2, 1] or not self.match.rhs:
            return False
        windows = [[(loops.extents[loop], step) for loop, step in axis.terms] for axis in loops.lhs.axes[1:3]]
        is_3x3 = all(pixels[1] == 1 and taps == (3, 1) for pixels, taps in windows)
        is_dense = (
            len(loops.parallel) == 4 and len(loops.reductions) == 3 and typical(loops.depth) >= 9 * _FEWEST_CHANNELS
        )
        is_ordered = tuple(axis.terms[0][0] for axis in loops.lhs.axes[:3]) == loops.parallel[:3]
        is_fixed = not is_open(*loops.rhs.type.shape, loops.lhs.type.shape[-1], loops.result.type.shape[-1])
        has_its_types = not self.match.is_encoded if self.dtype.is_float else self._takes_bytes()
        return is_3x3 and is_dense and is_ordered and is_fixed and has_its_types

    @cached_property
    def _grid(self) -> tuple[Size, Size, Size]:
        """The numbers of images, and of tiles down and across each."""
        images, height, width, _ = self.match.loops.result.type.shape
        return images, ceil_div(height, 2), ceil_div(width, 2)

    @cached_property
    def _sizes(self) -> tuple[Size, int, int]:
        """The numbers of tiles, of filters and of channels."""
        loops = self.match.loops
        return product(self._grid), fixed(loops.result.type.shape[-1]), fixed(loops.lhs.type.shape[-1])

    @cached_property
    def _tiler(self) -> Tiler:
        tiles, filters, channels = self._sizes
        steps = channels // self.group
        tiler = Tiler(self.cpu, (1, tiles, filters, _POINTS * steps), self.dtype.size_bytes, steps, most_rows=8)
        if not self.dtype.is_float:
            instruction = byte_instruction(self.cpu, is_signed=False)
            tiler = replace(tiler, spare_registers=instruction.spare_registers, cost=instruction.cost)
        transforms = typical(tiles) * steps / self.lanes * _TRANSFORM_CYCLES
        return replace(tiler, rhs_is_constant=self.match.constant_weights, lhs_copy_cycles=transforms)

    def _blocked(self, config: CpuConfig, rows: int) -> CpuConfig:
        return replace(config, cache_rows=even_tile(config.workgroup_rows, rows, config.vector_rows))

    def seeds(self) -> list[Rated]:
        if not self._applies():
            return []
        tiler = self._tiler
        vectors = tiler.rows * tiler.columns / self.lanes
        if not self.match.constant_weights:
            vectors += 4 * tiler.depth / _POINTS * tiler.columns / self.lanes
        seeds = []
        for cycles, config in tiler.seeds(CpuConfig(self.name, "n")):
            # Each block reads all of the workgroup's weights, so one that must fetch them takes more tiles.
            row_bytes = (tiler.depth + _POINTS * config.vector_columns) * self.dtype.size_bytes
            weights_stay = tiler.depth * config.workgroup_columns * self.dtype.size_bytes <= self.cpu.l2_bytes // 2
            rows = self.cpu.l2_bytes // 4 // row_bytes if weights_stay else max(48, self.cpu.l2_bytes // 2 // row_bytes)
            seeds.append((cycles + vectors * _TRANSFORM_CYCLES / self.cpu.threads, self._blocked(config, rows)))
        return seeds

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = [self._blocked(near, config.cache_rows) for near in self._tiler.neighbours(config)]
        blocks = [self._blocked(config, rows) for rows in (config.cache_rows * 2, config.cache_rows // 2)]
        return [*moves[:1], *blocks, *moves[1:]]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, (_, columns, _), width = self.match, self._sizes, config.vector_columns
        assert match.rhs
        filters = self._filter_panels(fn, arguments[match.rhs.argument], width)
        as_they_were = [arguments[match.rhs.argument]] if self.dtype.is_float else []
        operands = [arguments[match.lhs.argument], filters, *as_they_were, *epilogue_values(match, arguments)]
        types = [value.type for value in operands]
        over_tiles = replace(self.at_a_point(columns), match=match, n_loop=match.loops.parallel[-1])
        whole = Block.of_workgroup(over_tiles, config, types)
        code = whole.code
        with whole.strips(config.cache_rows) as strip:
            tiles = _Tiles(self, config, strip)
            tiles.transform_image()
            with code.loop(whole.first_column, whole.end_column, width) as column:
                code.piece(column, columns, width, partial(tiles.panel, column))
        name = f"winograd_{name_of(self._sizes)}"
        return fn.dispatch(name, code, operands, match.flops, not self.dtype.is_float, as_they_were)[0]

    def at_a_point(self, columns: int, width: int = 0) -> Contraction:
        """Returns the product of a block's transformed tiles and so many filters, whose rows lie `width` apart."""
        tiles, _, channels = self._sizes
        extents = {"m": tiles, "n": columns, "k": channels}
        over = partial(Operand.over, self.transformed, extents)
        loops = Loops(extents, over("mk"), over("kn"), Operand.over(self.dtype, extents, "mn"))
        match = replace(self.match, loops=loops, epilogue=(), result=Access({BLOCK_ROW: width, "n": 1}))
        lhs = Input(0, self.transformed, Access({BLOCK_ROW: channels, "k": 1}))
        rhs = Input(1, self.transformed, Access.of(loops.rhs))
        return Contraction(match, lhs, rhs, {}, {"m": tiles}, "n", {"k": channels})

    def _filter_panels(self, fn: Function, filters: Value, width: int) -> Value:
        """Transforms the filters into a panel for each point and group of columns."""
        loops, (_, columns, channels) = self.match.loops, self._sizes
        assert self.match.rhs
        access, count, sizes = self.match.rhs.access, math.ceil(columns / width), AnySizes()
        result = TensorType((count, _POINTS, channels, width), self.transformed)
        is_constant = self.match.constant_weights
        if is_constant:  # the compiler runs the dispatch, so the shortest code is best
            code, lanes, size = sizes.executable([filters.type], result, count), 1, sizes.of
        else:
            code, lanes, size = Executable([filters.type], [result], count), self.lanes, lambda size: size
        down, right, deep = (size(access.stride(axis.terms[-1][0])) for axis in loops.lhs.axes[1:])
        across, depth, row_length = size(access.stride(loops.parallel[-1])), size(channels), size(width)
        with code.loop(0, depth) as channel, code.loop(0, row_length, lanes) as within:
            column = code.workgroup * row_length + within
            length: Length = lanes
            if columns % width:
                length = Ragged(lanes, code.least(code.most(size(columns) - column, 0), lanes))
            start = channel * deep + column * across + size(access.offset)
            load = partial(code.load, code.inputs[0], lanes=lanes, count=length, stride=across)
            widened = partial(code.convert, dtype=self.transformed, is_signed=_is_signed(self.match.rhs))
            taps = [[widened(load(start + y * down + x * right)) for x in range(3)] for y in range(3)]
            member = channel % self.group
            for point, vector in enumerate(_transformed(code, _filter_line, taps)):
                row = (code.workgroup * _POINTS + point) * depth + channel - member
                code.store(vector, code.outputs[0], row * row_length + within * self.group + member)
        if is_constant:
            return fn.shared_dispatch("winograd_filters", code, [filters], result, sizes)
        return fn.dispatch(f"winograd_filters_{channels}x{columns}", code, [filters])[0]


class _Tiles:
    """A block of tiles, which goes through two planes for each point: the transformed image's, and the products'."""

    def __init__(self, rewrite: Winograd, config: CpuConfig, block: Block) -> None:
        self._rewrite, self._match, self._lanes = rewrite, rewrite.match, rewrite.lanes
        self._code, self._config, self._block = block.code, config, block
        self._channels = rewrite._sizes[2]

    def _corner(self, tile: Index) -> tuple[Index, Index, Index]:
        """Returns the tile's image, and its first row and column of output."""
        _, down, across = self._rewrite._grid
        return tile // (down * across), tile // across % down * 2, tile % across * 2

    def _plane(self, name: str, length: int, dtype: DType, point: Index, tile: Index) -> Buffer:
        # One more line keeps the planes in different sets of the cache.
        size = self._block.most_rows * length + LINE_BYTES // dtype.size_bytes
        planes = self._code.workgroup_memory(name, _POINTS * size, dtype)
        return planes.moved(self._block.row_offset(tile, length)).moved(point * size)

    def _image(self, point: Index, tile: Index) -> Buffer:
        return self._plane("image", self._channels, self._rewrite.transformed, point, tile)

    def _products(self, point: Index, tile: Index) -> Buffer:
        return self._plane("products", self._config.vector_columns, self._rewrite.dtype, point, tile)

    def transform_image(self) -> None:
        code, match = self._code, self._match
        _, rows, columns, _ = match.loops.lhs.axes
        dtype, lanes = self._rewrite.transformed, self._lanes * self._rewrite.group

        def decoded(vector: Vector) -> Vector:
            vector = code.convert(vector, dtype, _is_signed(match.lhs))
            if not (match.lhs.encoding and match.lhs.encoding.zero_point):
                return vector
            zero_point = self._block.finisher.parameter(match.lhs.encoding.zero_point, lanes, lambda _: 0, lanes)
            return code.apply("arith.subi", vector, code.convert(zero_point, dtype))

        outside = code.zeros(lanes, dtype)
        if match.outside:
            outside = decoded(code.constant(match.outside, lanes, match.lhs.dtype))
        with code.loop(self._block.first_row, self._block.end_row) as tile:
            image, top, left = self._corner(tile)

            def pixel(y: Index, x: Index, channel: Index, count: Length) -> Vector:
                """In the padding it reads the nearest pixel, and drops that."""
                inside = code.both(code.below(y, rows.extent), code.below(x, columns.extent))
                row = image * rows.extent + code.least(y, rows.extent - 1)
                at = (row * columns.extent + code.least(x, columns.extent - 1)) * self._channels + channel
                return code.select(inside, decoded(code.load(code.inputs[0], at, lanes, count)), outside)

            def transform(read: Callable[..., Vector], channel: Index, count: Length) -> None:
                ys, xs = [top + y - rows.pad for y in range(4)], [left + x - columns.pad for x in range(4)]
                square = [[read(y, x, channel, count) for x in xs] for y in ys]
                for point, vector in enumerate(_transformed(code, _image_line, square)):
                    code.store(vector, self._image(point, tile), channel, count)

            # An open image may be empty, and still have a result that is made of its padding.
            code.branch(
                code.below(0, rows.extent * columns.extent),
                partial(code.in_vectors, self._channels, lanes, partial(transform, pixel)),
                partial(code.in_vectors, self._channels, lanes, partial(transform, lambda *_: outside)),
            )

    def panel(self, column: Index, columns: Length) -> None:
        """Multiplies the block by one panel at each point, and transforms the products into the result."""
        code, block, width = self._code, self._block, self._config.vector_columns
        contraction = self._rewrite.at_a_point(round_up(most_of(columns), self._lanes), width)
        kind = Packed if self._rewrite.dtype.is_float else _Words
        kernel = kind(self._rewrite.cpu, contraction, replace(self._config, cache_depth=0))
        with code.loop(0, _POINTS) as point:
            panel = code.inputs[1].moved((column // width * _POINTS + point) * kernel.panels.length)
            finisher = Finisher(code, contraction.match, "n", result=self._products(point, block.first_row))
            operands = self._image(point, block.first_row), panel
            product = replace(block, contraction=contraction, operands=operands, finisher=finisher)
            multiply(kernel, replace(product, first_column=0, end_column=contraction.n), is_packed=True)
        with code.loop(block.first_row, block.end_row) as tile:
            code.in_vectors(columns, self._lanes, partial(self._transform_result, tile, column))

    def _transform_result(self, tile: Index, column: Index, within: Index, count: Length) -> None:
        code, loops = self._code, self._match.loops
        _, height, width, _ = loops.result.type.shape
        points = [code.load(self._products(at, tile), within, self._lanes) for at in range(_POINTS)]
        pixels = _transformed(code, _result_line, [points[row : row + 4] for row in range(0, _POINTS, 4)])
        image, top, left = self._corner(tile)
        corners = list(itertools.product(range(2), range(2)))
        places = [
            dict(zip(loops.parallel, (image, top + y, left + x, column + within), strict=True)) for y, x in corners
        ]
        if self._rewrite.dtype.is_float:
            pixels = DirectSums(code, self._match, code.inputs[0], code.inputs[2]).mended(pixels, places, count)
        else:
            pixels = [code.apply("arith.shrsi", one, code.constant("2", self._lanes, I32)) for one in pixels]
        for vector, (y, x), counters in zip(pixels, corners, places, strict=True):
            # An odd size leaves half of the last tile outside the result.
            fits_down = not y or known_multiple(height, 2) or code.below(top + y, height)
            fits_across = not x or known_multiple(width, 2) or code.below(left + x, width)
            finish = partial(self._block.finisher.finish, vector, partial(position_of, counters), count)
            code.branch(code.both(fits_down, fits_across), finish)

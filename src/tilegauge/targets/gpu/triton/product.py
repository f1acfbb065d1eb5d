"""A matmul or a convolution as one Triton kernel, which gathers a convolution's windows tile by tile."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, is_open, name_of, product, typical
from tilegauge.ir.types import F32, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.external import MOST_ELEMENTS
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import TritonCard
from tilegauge.targets.gpu.triton.epilogue import Values, held, number_of, spelled
from tilegauge.targets.gpu.triton.tiles import LEAST_TILE, cycles, one_step_from, tiles_up_to, with_warps
from tilegauge.targets.gpu.triton.writer import Span, Writer, type_of

Extents = Mapping[str, Size]

_DTYPES = ("f16", "bf16", "f32", "i8")
_FEWEST_CHANNELS = 8  # of a convolution's group; with fewer, as in a depthwise one, most of a tile would be idle
_GROUP_ROWS = 8  # tiles of rows that go across the columns together, so that both operands stay in the cache
_SLICES = (2, 4, 8, 16, 32)
_FEWEST_STEPS = 4  # in a slice
_TOTAL_ROWS = 16  # of a tile of the kernel that adds the slices up
_STEP_BYTES = 128  # of a row, in one step along the sums


def _outermost_first(extents: Extents, access: Access) -> Extents:
    order = sorted(extents, key=lambda loop: typical(access.stride(loop)), reverse=True)
    return {loop: extents[loop] for loop in order}


class Product:
    """A contraction, whose loops fall into the batch, the rows, the columns and the terms."""

    def __init__(self, card: TritonCard, match: Match) -> None:
        assert match.rhs
        self._card, self._match, self._lhs, self._rhs, loops = card, match, match.lhs, match.rhs, match.loops
        left, right = self._lhs.access.moves, self._rhs.access.moves
        self._batch = {loop: loops.extents[loop] for loop in loops.parallel if left(loop) and right(loop)}
        self._rows = {loop: loops.extents[loop] for loop in loops.parallel if not right(loop)}
        self._columns = {loop: loops.extents[loop] for loop in loops.parallel if right(loop) and not left(loop)}
        self._terms = _outermost_first({loop: loops.extents[loop] for loop in loops.reductions}, self._lhs.access)
        self._sizes = [product(own.values()) for own in (self._batch, self._rows, self._columns, self._terms)]
        self._sum_dtype = F32 if self._lhs.dtype.is_float else I32

    @classmethod
    def takes(cls, match: Match) -> bool:
        if not match.rhs or match.stages or match.blocks or match.is_transposed:
            return False
        loops, dtype = match.loops, match.lhs.dtype
        columns = loops.size(loop for loop in loops.parallel if not match.lhs.access.moves(loop))
        is_wide = typical(columns) >= _FEWEST_CHANNELS or not loops.windowed
        return is_wide and dtype == match.rhs.dtype and dtype.name in _DTYPES and loops.result.dtype.bits <= 32

    def _choices(self) -> dict[str, Sequence[int]]:
        (_, rows, columns, depth), size = self._sizes, self._lhs.dtype.size_bytes
        may_split = not is_open(*self._sizes) and not self._match.is_encoded
        return {
            "stages": (2, 3, 4, 5, 6),
            "warps": (2, 4, 8, 16),
            "tile_m": tiles_up_to(rows, LEAST_TILE, 256),
            "tile_n": tiles_up_to(columns, LEAST_TILE, 256),
            "tile_k": tiles_up_to(depth, max(LEAST_TILE, 32 // size), 2 * _STEP_BYTES // size),
            "slices": [0, *_SLICES] if may_split else [0],
        }

    def misfit(self, config: GpuConfig) -> str | None:
        size = self._lhs.dtype.size_bytes
        shared_bytes = config.stages * (config.tile_m + config.tile_n) * config.tile_k * size
        if shared_bytes > self._card.shared_bytes:
            return f"it needs {shared_bytes} bytes of shared memory, and the card has {self._card.shared_bytes}"
        if not 2 <= (sums := config.tile_m * config.tile_n // (32 * config.warps)) <= 128:
            return f"each thread would hold {sums} sums in registers"
        if config.slices and self._slice_depth(config) * (config.slices - 1) >= fixed(self._sizes[3]):
            return "its last slice would be empty"
        if config.slices and config.slices * fixed(self._match.result_type.elements) >= MOST_ELEMENTS:
            return "the sums of its slices would lie beyond 32-bit offsets"
        return None

    def _slice_depth(self, config: GpuConfig) -> int:
        return ceil_div(fixed(self._sizes[3]), config.slices * config.tile_k) * config.tile_k

    def _cycles(self, config: GpuConfig) -> float:
        return cycles(self._card, config, self._lhs.dtype, *map(typical, self._sizes))

    def seeds(self) -> list[tuple[float, GpuConfig]]:
        """Returns the best configuration for each size of tile, with its estimated cycles."""
        choices, dtype, seeds = self._choices(), self._lhs.dtype, []
        # Plain threads, which multiply f32, keep a step's operands in registers.
        step = max(
            k for k in choices["tile_k"] if k <= (LEAST_TILE if dtype == F32 else _STEP_BYTES // dtype.size_bytes)
        )
        slices = [count for count in choices["slices"] if count * step * _FEWEST_STEPS <= typical(self._sizes[3])]
        for m, n in itertools.product(choices["tile_m"], choices["tile_n"]):
            plain = with_warps(GpuConfig("triton", tile_m=m, tile_n=n, tile_k=step), dtype)
            configs = (replace(plain, slices=count, stages=stages) for count in slices for stages in (3, 2))
            if fitting := [(self._cycles(config), config) for config in configs if not self.misfit(config)]:
                seeds.append(min(fitting, key=lambda seed: seed[0]))
        return seeds

    def neighbours(self, config: GpuConfig) -> Iterator[GpuConfig]:
        for moved in one_step_from(config, self._choices()):
            is_resized = (moved.tile_m, moved.tile_n) != (config.tile_m, config.tile_n)
            yield with_warps(moved, self._lhs.dtype) if is_resized else moved

    def emit(self, fn: Function, arguments: Sequence[Value], config: GpuConfig) -> Value:
        match, arguments = self._match, list(arguments)
        arguments[self._rhs.argument], rhs = self._laid_out(fn, arguments[self._rhs.argument])
        code = Writer(arguments, self._match.misaligned)
        stem = f"triton_{'conv' if match.loops.windowed else 'matmul'}_{name_of(self._sizes)}"
        programs, outer, tile = self._tile(code, config, config.slices or 1)
        start, end = "0", code.size(self._sizes[3])
        if config.slices:
            depth = self._slice_depth(config)
            slice_ = Span(code.let("part", f"{outer} // {self._sizes[0]}"), {"slice": config.slices})
            start, end = f"{slice_.index} * {depth}", f"tl.minimum(({slice_.index} + 1) * {depth}, {end})"
        sums = self._sums(code, config, rhs, tile, start, end)
        if not config.slices:
            self._finish(code, sums, tile)
            return code.launch(fn, stem, self._card, config, programs, match.result_type, match.flops)

        extents = {**slice_.extents, **self._batch, **self._rows, **self._columns}
        code.store(sums, self._sum_dtype, Access.dense(extents), [slice_, *tile])
        type = TensorType(tuple(extents.values()), self._sum_dtype)
        partial = code.launch(fn, stem, self._card, config, programs, type, match.flops)
        return self._added_up(fn, [*arguments, partial], extents, config)

    def _laid_out(self, fn: Function, weights: Value) -> tuple[Value, Input]:
        """Puts each column's terms in a row, where loads would be narrow otherwise. IREE folds this for constants."""
        rhs, extents = self._rhs, {**self._batch, **self._columns, **self._terms}
        extents = {loop: extent for loop, extent in extents.items() if extent != 1}
        last = [rhs.access.runs(own)[-1:] for own in (self._terms, self._columns)]
        by_term, by_column = (bool(runs) and runs[0][1] == 1 for runs in last)
        # The matrix instructions for bytes take nothing else.
        wants_terms = not by_column or (self._match.constant_weights and rhs.dtype.bits == 8)
        given = _outermost_first(extents, rhs.access)
        is_whole = rhs.access.runs(given) == [(weights.type.elements, 1)] and not is_open(*given.values())
        if by_term or not wants_terms or not is_whole:
            return weights, rhs
        moved = fn.transpose(fn.flattened(weights, list(given.values())), [list(given).index(loop) for loop in extents])
        return moved, replace(rhs, access=Access.dense(extents))

    def _tile(self, code: Writer, config: GpuConfig, slices: int) -> tuple[Size, str, list[Span]]:
        """Returns the number of programs, a program's count of batches and slices, and its batch, rows and columns."""
        batches, rows, columns, _ = self._sizes
        down, across = ceil_div(rows, config.tile_m), ceil_div(columns, config.tile_n)
        outer = code.let("outer", f"{code.program} // {code.size(down * across)}")
        tile = code.let("tile", f"{code.program} % {code.size(down * across)}")
        row, column = f"{tile} // {code.size(across)}", f"{tile} % {code.size(across)}"
        if min(typical(down), typical(across)) > _GROUP_ROWS:
            group = code.size(_GROUP_ROWS * across)
            top = code.let("top", f"{tile} // {group} * {_GROUP_ROWS}")
            height = code.let("height", f"tl.minimum({code.size(down)} - {top}, {_GROUP_ROWS})")
            row, column = f"{top} + {tile} % {group} % {height}", f"{tile} % {group} // {height}"
        spans = [
            Span(code.let("batch", f"{outer} % {code.size(batches)}"), self._batch),
            code.span("rows", self._rows, f"({row}) * {config.tile_m}", config.tile_m, 0),
            code.span("columns", self._columns, f"({column}) * {config.tile_n}", config.tile_n, 1),
        ]
        return slices * batches * down * across, outer, spans

    def _sums(self, code: Writer, config: GpuConfig, rhs: Input, tile: Sequence[Span], start: str, end: str) -> str:
        """Zero points are taken out afterwards: the sum of (a - y)(b - z) is that of ab - za - yb + yz."""
        (batch, rows, columns), type = tile, type_of(self._sum_dtype)
        left_zero, right_zero = (self._zero_point(code, operand, tile) for operand in (self._lhs, rhs))
        sums = code.let("sums", f"tl.zeros(({config.tile_m}, {config.tile_n}), {type})")
        left_sums = right_zero and code.let("left_sums", f"tl.zeros(({config.tile_m}, 1), {type})")
        right_sums = left_zero and code.let("right_sums", f"tl.zeros((1, {config.tile_n}), {type})")
        with code.loop(start, end, config.tile_k) as first:
            across, down = (code.span("terms", self._terms, first, config.tile_k, axis) for axis in (1, 0))
            left = self._left(code, [batch, rows, across], left_zero)
            right = self._signed(code, "right", rhs, [batch, down, columns], rhs.access)
            code.write(f'{sums} = tl.dot({left}, {right}, {sums}, input_precision="ieee", out_dtype={type})')
            for total, operand, axis in ((left_sums, left, 1), (right_sums, right, 0)):
                if total:
                    code.write(f"{total} += tl.sum({operand}.to({type}), {axis}, keep_dims=True)")
        if left_zero:
            code.write(f"{sums} -= {left_zero} * {right_sums}")
        if right_zero:
            centred = f"({left_sums} - {left_zero} * {code.size(self._sizes[3])})" if left_zero else left_sums
            code.write(f"{sums} -= {right_zero} * {centred}")
        return sums

    def _zero_point(self, code: Writer, operand: Input, tile: Sequence[Span]) -> str:
        """Returns the byte that stands for 0 once the operand has been made signed, or nothing if that is 0."""
        encoding = operand.encoding
        if not encoding or (encoding.is_signed and not encoding.zero_point):
            return ""
        own = "tl.zeros((1, 1), tl.int32)"
        if encoding.zero_point:
            own = Values(code, self._match.epilogue, tile, "", I32).at(encoding.zero_point)
        return own if encoding.is_signed else code.let("zero_point", f"{own} - 128")

    def _signed(
        self, code: Writer, stem: str, operand: Input, spans: Sequence[Span], access: Access, masks: Sequence[str] = ()
    ) -> str:
        """Reads a tile, with 0 outside the operand. Unsigned bytes come out 128 lower."""
        if not operand.encoding or operand.encoding.is_signed:
            return code.let(stem, code.load(operand.argument, access, spans, True, masks))
        loaded = code.load(operand.argument, access, spans, True, masks, "-128")
        return code.let(stem, f"{loaded} ^ tl.full((1, 1), -128, tl.int8)")

    def _left(self, code: Writer, spans: Sequence[Span], zero_point: str) -> str:
        lhs, loops = self._lhs, self._match.loops
        masks, offset = [], lhs.access.offset
        for axis, distance in zip(loops.lhs.axes, row_major(loops.lhs.type.shape), strict=True):
            if loops.lhs.windowed and axis.reads_padding(loops.extents):
                index = code.let("index", code.position(Access(dict(axis.terms), -axis.pad), spans, True))
                masks.append(f"({index} >= 0) & ({index} < {code.size(axis.extent)})")
                offset -= axis.pad * distance
        left = self._signed(code, "left", lhs, spans, replace(lhs.access, offset=offset), masks)
        if not masks or not (padding := self._padding(zero_point)):
            return left
        # Terms past the end stay 0.
        is_padding = " & ".join(filter(None, [f"(({' & '.join(masks)}) == 0)", spans[-1].mask]))
        return code.let("left", f"tl.where({is_padding}, {padding}.to({type_of(lhs.dtype)}), {left})")

    def _padding(self, zero_point: str) -> str:
        """Returns what an image is padded with, or nothing if that is 0."""
        lhs, literal = self._lhs, self._match.outside
        if literal is None:
            return zero_point
        number = number_of(literal, lhs.dtype)
        if lhs.encoding and not lhs.encoding.is_signed:
            number = number % 256 - 128
        return f"tl.full((1, 1), {spelled(number)}, {type_of(self._sum_dtype)})" if number else ""

    def _finish(self, code: Writer, sums: str, tile: Sequence[Span]) -> None:
        match, dtype = self._match, self._match.loops.result.dtype
        own = code.let("value", held(sums, dtype) if dtype.is_float else f"{sums}.to({type_of(dtype)})")
        value = Values(code, match.epilogue, tile, own, dtype).at(len(match.epilogue))
        code.store(value, match.result_type.dtype, match.result, tile)

    def _added_up(self, fn: Function, arguments: Sequence[Value], extents: Extents, config: GpuConfig) -> Value:
        """The last argument has the sums of the slices, and those extents."""
        code, access = Writer(arguments, self._match.misaligned), Access.dense(extents)
        config = replace(config, tile_m=_TOTAL_ROWS, tile_n=min(64, config.tile_n), warps=4, stages=1)
        programs, _, tile = self._tile(code, config, 1)
        sums = code.let("sums", f"tl.zeros(({config.tile_m}, {config.tile_n}), {type_of(self._sum_dtype)})")
        for number in range(config.slices):
            own = replace(access, offset=number * access.stride("slice"))
            code.write(f"{sums} += {code.load(len(arguments) - 1, own, tile, True)}")
        self._finish(code, sums, tile)
        return code.launch(fn, "triton_total", self._card, config, programs, self._match.result_type, 0)

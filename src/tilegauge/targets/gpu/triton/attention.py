"""Attention as one Triton kernel, with an online softmax: the scores of a block of keys never leave the registers.

Whatever the source does to the scores before its softmax, such as a scale, a mask or a bias, is done as it was written.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.ir.matching.epilogue import Epilogue, RowReduction, Step, first_read
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, known_le, name_of, product, typical
from tilegauge.ir.types import F32
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import TritonCard
from tilegauge.targets.gpu.triton.epilogue import Values, held, number_of, spelled
from tilegauge.targets.gpu.triton.tiles import LEAST_TILE, cycles, one_step_from, tiles_up_to
from tilegauge.targets.gpu.triton.writer import Span, Writer, type_of

_MOST_FEATURES = 256
_MINUS_INFINITY = spelled(-math.inf)


@dataclass(frozen=True)
class _Softmax:
    """Where the parts of a softmax are in the epilogue along the rows."""

    scores: int
    least_peak: float  # from which the search for a row's maximum starts
    total: int
    divisor: int  # the total, or something made of it alone


def _softmax(epilogue: Epilogue) -> _Softmax | None:
    """Returns None unless the epilogue is exp(scores - their maximum), over something made of that row's total."""

    first_of = partial(first_read, epilogue)

    def operands(position: int, *names: str) -> tuple[int, ...]:
        step = epilogue[position - 1] if position else None
        return tuple(map(first_of, step.operands)) if isinstance(step, Step) and step.name in names else (0, 0)

    def unrounded(position: int) -> int:
        source = operands(position, "arith.extf", "arith.truncf")
        return position if source[1:] else unrounded(source[0])

    def is_made_of(position: int, total: int) -> bool:
        step = epilogue[position - 1] if position else None
        is_plain = isinstance(step, Step) and not isinstance(step, RowReduction) and step.name != "linalg.index"
        return position == total or (is_plain and all(is_made_of(one, total) for one in getattr(step, "operands", ())))

    reductions = {at: step for at, step in enumerate(epilogue, 1) if isinstance(step, RowReduction)}
    if [step.name for step in reductions.values()] not in (
        ["arith.maximumf", "arith.addf"],
        ["arith.maxnumf", "arith.addf"],
    ):
        return None
    (peak, maximum), (total, sum_) = reductions.items()
    terms, divisor = operands(unrounded(len(epilogue)), "arith.divf")
    shifted = operands(operands(unrounded(terms), "math.exp")[0], "arith.subf")
    is_softmax = shifted == (first_of(maximum.operands[0]), peak) and unrounded(sum_.operands[0]) == unrounded(terms)
    if not is_softmax or not is_made_of(divisor, total) or number_of(sum_.attributes["start"], sum_.dtype):
        return None
    return _Softmax(maximum.operands[0], number_of(maximum.attributes["start"], maximum.dtype), total, divisor)


def _sides(match: Match) -> list[Mapping[str, Size]]:
    """Returns a contraction's loops over the batch, over the queries, along its result's rows, and along its sums."""
    assert match.rhs
    *outer, last = match.loops.parallel
    batch = [loop for loop in outer if match.rhs.access.moves(loop)]
    sides = batch, [loop for loop in outer if loop not in batch], [last], match.loops.reductions
    return [{loop: match.loops.extents[loop] for loop in side} for side in sides]


class Attention:
    """A program takes `tile_m` queries of one head, and goes through the keys `tile_n` at a time."""

    def __init__(self, card: TritonCard, match: Match) -> None:
        self._card, self._mix, (self._scores, self._rows) = card, match, match.stages
        self._sizes = [product(side.values()) for side in _sides(self._scores)]
        widths = self._sizes[3], product(_sides(match)[2].values())
        self._depth, self._width = (tiles_up_to(size, LEAST_TILE, _MOST_FEATURES)[-1] for size in widths)

    @classmethod
    def takes(cls, match: Match) -> bool:
        if not match.stages or not _softmax(match.stages[1].epilogue):
            return False
        scores = match.stages[0]
        features = scores.loops.depth, match.loops.extents[match.loops.parallel[-1]]
        are_alike = scores.rhs and scores.lhs.dtype == scores.rhs.dtype
        return bool(are_alike) and all(known_le(size, _MOST_FEATURES) for size in features)

    def _choices(self) -> dict[str, Sequence[int]]:
        _, queries, keys, _ = self._sizes
        sides = {"tile_m": tiles_up_to(queries, LEAST_TILE, 128), "tile_n": tiles_up_to(keys, LEAST_TILE, 128)}
        return {"stages": (2, 3, 4), "warps": (4, 8), **sides}

    def misfit(self, config: GpuConfig) -> str | None:
        in_flight = config.stages * config.tile_n * (self._depth + self._width)
        shared_bytes = (config.tile_m * (self._depth + config.tile_n) + in_flight) * self._scores.lhs.dtype.size_bytes
        if shared_bytes > self._card.shared_bytes:
            return f"it needs {shared_bytes} bytes of shared memory, and the card has {self._card.shared_bytes}"
        sums = config.tile_m * (config.tile_n + self._width) // (32 * config.warps)
        is_too_many = sums > (32 if self._scores.lhs.dtype == F32 else 128) and config.tile_m > LEAST_TILE
        return f"each thread would hold {sums} sums in registers" if is_too_many else None

    def seeds(self) -> list[tuple[float, GpuConfig]]:
        (batches, queries, keys, _), choices, seeds = map(typical, self._sizes), self._choices(), []
        for m, n in itertools.product(choices["tile_m"], choices["tile_n"]):
            plain = GpuConfig("triton", tile_m=m, tile_n=n, tile_k=self._depth)
            configs = (replace(plain, warps=warps, stages=stages) for warps in (4, 8) for stages in (3, 2))
            if config := next((config for config in configs if not self.misfit(config)), None):
                # It does the work of a matmul whose terms are the keys.
                width = self._depth + self._width
                alike = replace(config, tile_n=width, tile_k=n)
                seeds.append((cycles(self._card, alike, self._scores.lhs.dtype, batches, queries, width, keys), config))
        return seeds

    def neighbours(self, config: GpuConfig) -> Iterator[GpuConfig]:
        return one_step_from(config, self._choices())

    def emit(self, fn: Function, arguments: Sequence[Value], config: GpuConfig) -> Value:
        code = Writer(arguments, self._mix.misaligned)
        scores = self._scores
        mix = self._mix
        batches, queries, keys, _ = self._sizes
        softmax, own, mixed = _softmax(self._rows.epilogue), _sides(scores), _sides(mix)
        assert softmax and scores.rhs and mix.rhs
        tiles, height = ceil_div(queries, config.tile_m), config.tile_m
        batch = Span(code.let("batch", f"{code.program} // {code.size(tiles)}"), own[0])
        rows = code.span("rows", own[1], f"{code.program} % {code.size(tiles)} * {height}", height, 0)
        terms_across, terms_down = (code.span("terms", own[3], "0", self._depth, axis) for axis in (1, 0))
        features = code.span("features", mixed[2], "0", self._width, 1)
        left = code.let("queries", code.load(scores.lhs.argument, scores.lhs.access, [batch, rows, terms_across], True))
        peak = code.let("peak", f"tl.full(({height}, 1), {spelled(softmax.least_peak)}, tl.float32)")
        total = code.let("total", f"tl.zeros(({height}, 1), tl.float32)")
        sums = code.let("sums", f"tl.zeros(({height}, {self._width}), tl.float32)")

        with code.loop("0", code.size(keys), config.tile_n) as first:
            across = code.span("keys", own[2], first, config.tile_n, 1)
            down = code.span("keys", mixed[3], first, config.tile_n, 0)
            right = code.let(
                "right", code.load(scores.rhs.argument, scores.rhs.access, [batch, terms_down, across], True)
            )
            block = self._block(
                code, softmax, f'tl.dot({left}, {right}, input_precision="ieee")', [batch, rows, across]
            )
            higher = code.let("higher", f"tl.maximum({peak}, tl.max({block}, 1, keep_dims=True))")
            shift = code.let("shift", f"tl.where({higher} == {_MINUS_INFINITY}, 0.0, {higher})")
            weights = code.let("weights", f"tl.exp({block} - {shift})")
            decay = code.let("decay", f"tl.exp({peak} - {shift})")
            spans = [batch.over(mixed[0]), down, features]
            values = code.let("values", code.load(mix.rhs.argument, mix.rhs.access, spans, True))
            narrow = f"{weights}.to({type_of(mix.rhs.dtype)})"
            code.write(f"{total} = {total} * {decay} + tl.sum({weights}, 1, keep_dims=True)")
            code.write(f'{sums} = tl.dot({narrow}, {values}, {sums} * {decay}, input_precision="ieee")')
            code.write(f"{peak} = {higher}")

        along_rows = Values(code, self._rows.epilogue, [], "", F32)
        along_rows.known[softmax.total] = total
        tile, dtype = [batch.over(mixed[0]), rows.over(mixed[1]), features], mix.loops.result.dtype
        mean = code.let("value", held(f"{sums} / {along_rows.at(softmax.divisor)}", dtype))
        value = Values(code, mix.epilogue, tile, mean, dtype).at(len(mix.epilogue))
        code.store(value, mix.result_type.dtype, mix.result, tile)
        stem = f"triton_attention_{name_of(self._sizes)}"
        return code.launch(fn, stem, self._card, config, batches * tiles, mix.result_type, mix.flops)

    def _block(self, code: Writer, softmax: _Softmax, dot: str, tile: Sequence[Span]) -> str:
        """Returns the scores of a block as the softmax takes them, with minus infinity past the last key."""
        scores, (batch, rows, keys), dtype = self._scores, tile, self._scores.loops.result.dtype
        own = code.let("scores", held(dot, dtype))
        passed_on = Values(code, scores.epilogue, tile, own, dtype).at(len(scores.epilogue))
        *outer, along = self._rows.loops.extents.items()
        row = Span(
            code.let("row", f"{batch.index} * {code.size(self._sizes[1])} + {rows.index}"), dict(outer), rows.mask
        )
        along_rows = Values(code, self._rows.epilogue, [row, keys.over(dict([along]))], passed_on, self._rows.lhs.dtype)
        block = along_rows.at(softmax.scores)
        return code.let("scores", f"tl.where({keys.mask}, {block}, {_MINUS_INFINITY})") if keys.mask else block

"""The two products of attention for a few queries, as in a decoder's step.

Keys and values are read once, where they lie. Packing them would cost more than the products do.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

from tilegauge.ir.sizes import ceil_div, fixed, is_open, known_multiple
from tilegauge.ir.types import F32
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, count_of
from tilegauge.targets.cpu.contraction import Block, Contraction
from tilegauge.targets.cpu.microkernels.base import LINE_BYTES

MOST_QUERIES = 16  # of one head of keys
_MOST_FEATURES = 512
_AHEAD_BYTES = 8192
_KEYS_AT_ONCE = 32  # whose values stay in the L1 cache from one query to the next
_MOST_ROWS = 4


def suits(scores: Contraction, mix: Contraction) -> bool:
    """Says whether the features of a query, a key and a value each lie in one run of a fixed length."""
    if is_open(scores.k, mix.n) or max(fixed(scores.k), fixed(mix.n)) > _MOST_FEATURES or len(mix.k_loops) != 1:
        return False
    runs = [operand.access.runs(scores.k_loops) for operand in (scores.lhs, scores.rhs)]
    return runs == [[(scores.k, 1)]] * 2 and mix.rhs.access.stride(mix.n_loop) == 1


def _rows_at_once(contraction: Contraction) -> int:
    """The queries of a group of heads share each load. Their number is a multiple of the result."""
    return max(rows for rows in range(1, _MOST_ROWS + 1) if known_multiple(contraction.m, rows))


def write_scores(block: Block, lanes: int) -> None:
    """Takes a vector of keys at a time. Each gives a vector of products, whose lanes are added up with the others'."""
    code, contraction, (queries, keys) = block.code, block.contraction, block.operands
    depth, pitch = fixed(contraction.k), contraction.rhs.access.stride(contraction.n_loop)
    height = _rows_at_once(contraction)

    def products(row: Index, key: Buffer) -> list[Vector]:
        sums = [code.zeros(lanes, F32)] * height
        for start, width in code.spans(depth, lanes):
            features = _load_and_prefetch(code, key, start, lanes, width, _rows_ahead(key, depth) * pitch)
            for number in range(height):
                query = code.convert(code.load(queries, block.lhs_start(row + number) + start, lanes, width), F32)
                sums[number] = code.multiply_add(query, features, sums[number])
        return sums

    def totals(row: Index, column: Index, count: Length, first: int, many: int) -> list[Vector]:
        """Returns each query's sums for `many` keys from `first` on, in every so many lanes."""
        if many > 1:
            lefts, rights = (totals(row, column, count, start, many // 2) for start in (first, first + many // 2))
            return [_interleaved_sums(code, left, right, many // 2) for left, right in zip(lefts, rights, strict=True)]
        number = code.least(first, count_of(count) - 1) if count != lanes else first
        return products(row, keys.moved(contraction.rhs_start(block.batch, column + number)))

    def some_keys(column: Index, count: Length) -> None:
        with code.loop(0, contraction.m, height) as row:
            for number, sums in enumerate(totals(row, column, count, 0, lanes)):
                block.finisher.finish(sums, block.position(row + number, column), count)

    code.in_vectors(contraction.n, lanes, some_keys)


def _interleaved_sums(code: Executable, left: Vector, right: Vector, distance: int) -> Vector:
    """Adds the lanes that are `distance` apart. Those of `right` go to the second of each two."""
    lanes = range(left.lanes)
    own = [lane + left.lanes * bool(lane & distance) for lane in lanes]
    across = [(lane ^ distance) + left.lanes * bool(lane & distance) for lane in lanes]
    return code.apply("arith.addf", code.shuffle(left, right, own), code.shuffle(left, right, across))


def write_mix(block: Block, lanes: int, registers: int) -> None:
    """The sums wait on the stack, while other queries or features take the same few keys."""
    code, contraction, (weights, values) = block.code, block.contraction, block.operands
    features, (key_loop,), height = fixed(contraction.n), contraction.k_loops, _rows_at_once(contraction)
    spans, pitch = code.spans(features, lanes), contraction.rhs.access.stride(key_loop)
    row_length, at_once = len(spans) * lanes, registers // 2 // height
    waiting = code.stack_memory("mixed", MOST_QUERIES * row_length, F32)
    with code.loop(0, contraction.m * row_length, lanes) as at:
        code.store(code.zeros(lanes, F32), waiting, at)

    def add(row: Index, own: Sequence[tuple[int, Length]], key: Index, sums: Sequence[Vector]) -> list[Vector]:
        value, ahead = values.moved(contraction.rhs_start(block.batch, 0, key)), _rows_ahead(values, features) * pitch
        loaded = [_load_and_prefetch(code, value, start, lanes, width, ahead) for start, width in own]
        shares = [code.load(weights, block.lhs_start(row + number) + key, lanes, stride=0) for number in range(height)]
        pairs = zip(product(shares, loaded), sums, strict=True)
        return [code.multiply_add(code.convert(share, F32), vector, total) for (share, vector), total in pairs]

    with code.loop(0, contraction.k, _KEYS_AT_ONCE) as first, code.loop(0, contraction.m, height) as row:
        keys = first, code.least(first + _KEYS_AT_ONCE, contraction.k), 1
        for own in (spans[at : at + at_once] for at in range(0, len(spans), at_once)):
            places = [(row + number) * row_length + start for number, (start, _) in product(range(height), own)]
            sums = code.fold(keys, [code.load(waiting, at, lanes) for at in places], partial(add, row, own))
            for at, vector in zip(places, sums, strict=True):
                code.store(vector, waiting, at)
    with code.loop(0, contraction.m) as row:

        def finish(start: Index, width: Length) -> None:
            sums = code.load(waiting, row * row_length + start, lanes)
            block.finisher.finish(sums, block.position(row, start), width)

        code.in_vectors(features, lanes, finish)


def _rows_ahead(buffer: Buffer, row_length: int) -> int:
    return ceil_div(_AHEAD_BYTES, row_length * buffer.dtype.size_bytes)


def _load_and_prefetch(code: Executable, row: Buffer, start: int, lanes: int, width: Length, ahead: Index) -> Vector:
    """One prefetch beside each load keeps the memory busy while the products are made."""
    if start * row.dtype.size_bytes % LINE_BYTES == 0:
        code.prefetch(row, start + ahead, level=1)
    return code.convert(code.load(row, start, lanes, width), F32)

"""The two products of attention for a few queries, as in a decoder's step.

Keys and values are read once, where they lie. Packing them would cost more than the products do, and a prefetch only
disturbs the CPU's own.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product

from tilegauge.ir.sizes import Size, fixed, is_open, known_multiple, round_up
from tilegauge.ir.types import F32
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, count_of
from tilegauge.targets.cpu.contraction import Block, Contraction
from tilegauge.targets.cpu.sharing import vectors_of_piece

MOST_QUERIES = 16  # of one head of keys
_MOST_FEATURES = 512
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


def write_scores(block: Block, lanes: int, first_key: Index, span: Size) -> None:
    """Takes a vector of keys at a time. Each gives a vector of products, whose lanes are added up with the others'."""
    code, contraction, (queries, keys) = block.code, block.contraction, block.operands
    depth, height = fixed(contraction.k), _rows_at_once(contraction)

    def products(row: Index, key: Buffer) -> list[Vector]:
        sums = [code.zeros(lanes, F32)] * height
        for start, width in code.spans(depth, lanes):
            features = code.convert(code.load(key, start, lanes, width), F32)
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

    vectors_of_piece(code, contraction.n, first_key, span, lanes, some_keys)


def _interleaved_sums(code: Executable, left: Vector, right: Vector, distance: int) -> Vector:
    """Adds the lanes that are `distance` apart. Those of `right` go to the second of each two."""
    lanes = range(left.lanes)
    own = [lane + left.lanes * bool(lane & distance) for lane in lanes]
    across = [(lane ^ distance) + left.lanes * bool(lane & distance) for lane in lanes]
    return code.apply("arith.addf", code.shuffle(left, right, own), code.shuffle(left, right, across))


def sums_length(mix: Contraction, lanes: int) -> int:
    """Returns the elements of the buffer that `write_mix` fills."""
    return MOST_QUERIES * round_up(fixed(mix.n), lanes)


def write_mix(block: Block, lanes: int, registers: int, sums: Buffer, first_key: Index, span: Size) -> None:
    """Adds up the weighted values of so many keys. The sums wait in memory while other queries take the same few."""
    code, contraction, (weights, values) = block.code, block.contraction, block.operands
    spans, height = code.spans(fixed(contraction.n), lanes), _rows_at_once(contraction)
    row_length, at_once = len(spans) * lanes, registers // 2 // height
    with code.loop(0, contraction.m * row_length, lanes) as at:
        code.store(code.zeros(lanes, F32), sums, at)

    def add(row: Index, own: Sequence[tuple[int, Length]], key: Index, totals: Sequence[Vector]) -> list[Vector]:
        value = values.moved(contraction.rhs_start(block.batch, 0, key))
        loaded = [code.convert(code.load(value, start, lanes, width), F32) for start, width in own]
        shares = [code.load(weights, block.lhs_start(row + number) + key, lanes, stride=0) for number in range(height)]
        pairs = zip(product(shares, loaded), totals, strict=True)
        return [code.multiply_add(code.convert(share, F32), vector, total) for (share, vector), total in pairs]

    end = code.least(first_key + span, contraction.k)
    with code.loop(first_key, end, _KEYS_AT_ONCE) as first, code.loop(0, contraction.m, height) as row:
        keys = first, code.least(first + _KEYS_AT_ONCE, end), 1
        for own in (spans[at : at + at_once] for at in range(0, len(spans), at_once)):
            places = [(row + number) * row_length + start for number, (start, _) in product(range(height), own)]
            totals = code.fold(keys, [code.load(sums, at, lanes) for at in places], partial(add, row, own))
            for at, vector in zip(places, totals, strict=True):
                code.store(vector, sums, at)


def finish_mix(block: Block, lanes: int, sums: Buffer, parts: int) -> None:
    """Joins what `write_mix` has left for so many parts of the keys, one after another, and finishes that."""
    code, mix = block.code, block.contraction
    with code.loop(0, mix.m) as row:

        def finish(start: Index, width: Length) -> None:
            at = row * round_up(fixed(mix.n), lanes) + start
            vectors = (code.load(sums, part * sums_length(mix, lanes) + at, lanes) for part in range(parts))
            block.finisher.finish(reduce(partial(code.apply, "arith.addf"), vectors), block.position(row, start), width)

        code.in_vectors(fixed(mix.n), lanes, finish)

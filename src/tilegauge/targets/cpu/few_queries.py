"""The two products of attention for a few queries, as in a decoder's step.

Keys and values are read once, where they lie. Packing them would cost more than the products do.
"""

from collections.abc import Sequence
from functools import partial

from tilegauge.ir.sizes import fixed, is_open
from tilegauge.ir.types import F32
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Ragged, Vector, most_of
from tilegauge.targets.cpu.contraction import Block, Contraction

MOST_QUERIES = 16  # of one head of keys
_MOST_FEATURES = 512
_LINE_BYTES, _AHEAD_BYTES = 64, 4096
_KEYS_AT_ONCE = 16  # whose values stay in the L1 cache from one query to the next
_SUMS = 8  # vectors, so that no product waits for the one before


def suits(scores: Contraction, mix: Contraction) -> bool:
    """Says whether the features of a query, a key and a value each lie in one run of a fixed length."""
    if is_open(scores.k, mix.n) or max(fixed(scores.k), fixed(mix.n)) > _MOST_FEATURES or len(mix.k_loops) != 1:
        return False
    runs = [operand.access.runs(scores.k_loops) for operand in (scores.lhs, scores.rhs)]
    return runs == [[(scores.k, 1)]] * 2 and mix.rhs.access.stride(mix.n_loop) == 1


def write_scores(block: Block, lanes: int) -> None:
    """Takes a vector of keys at a time. Each gives a vector of products, and those are summed up all at once."""
    code, contraction, (queries, keys) = block.code, block.contraction, block.operands
    depth, pitch = fixed(contraction.k), contraction.rhs.access.stride(contraction.n_loop)

    def some_keys(column: Index, count: Length) -> None:
        first = keys.moved(contraction.rhs_start(block.batch, column))
        _prefetch(code, first, lanes, pitch, depth)
        with code.loop(block.first_row, block.end_row) as row:
            sums = [code.zeros(lanes, F32)] * lanes
            for start, width in code.spans(depth, lanes):
                query = code.convert(code.load(queries, block.lhs_start(row) + start, lanes, width), F32)
                for number in range(most_of(count)):
                    key = code.least(number, count.count - 1) if isinstance(count, Ragged) else number
                    features = code.convert(code.load(first, key * pitch + start, lanes, width), F32)
                    sums[number] = code.multiply_add(query, features, sums[number])
            block.finisher.finish(_totals(code, sums), block.position(row, column), count)

    code.in_vectors(contraction.n, lanes, some_keys)


def _totals(code: Executable, vectors: Sequence[Vector]) -> Vector:
    """Returns the sum of each vector's lanes, in the lane of its number. Each round halves the vectors."""
    lanes, distance = vectors[0].lanes, 1
    while len(vectors) > 1:
        own = [lane if lane & distance == 0 else lanes + lane for lane in range(lanes)]
        across = [lane ^ distance if lane & distance == 0 else lanes + (lane ^ distance) for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.apply("arith.addf", code.shuffle(*pair, own), code.shuffle(*pair, across)) for pair in pairs]
        distance *= 2
    return vectors[0]


def write_mix(block: Block, lanes: int) -> None:
    """The sums of each query wait on the stack, while the others take the same few values."""
    code, contraction, (weights, values) = block.code, block.contraction, block.operands
    features, (key_loop,) = fixed(contraction.n), contraction.k_loops
    spans, pitch = code.spans(features, lanes), contraction.rhs.access.stride(key_loop)
    row_length = len(spans) * lanes
    waiting = code.stack_memory("mixed", MOST_QUERIES * row_length, F32)
    code.fill(waiting, MOST_QUERIES * row_length, code.zeros(lanes, F32))
    values = values.moved(contraction.rhs_start(block.batch, 0))

    def add(row: Index, own: Sequence[tuple[int, Length]], key: Index, sums: Sequence[Vector]) -> list[Vector]:
        weight = code.convert(code.load(weights, block.lhs_start(row) + key, lanes, stride=0), F32)
        loaded = (code.convert(code.load(values, key * pitch + start, lanes, width), F32) for start, width in own)
        return [code.multiply_add(weight, value, total) for value, total in zip(loaded, sums, strict=True)]

    with code.loop(0, contraction.k, _KEYS_AT_ONCE) as first:
        _prefetch(code, values.moved(first * pitch), _KEYS_AT_ONCE, pitch, features)
        keys = first, code.least(first + _KEYS_AT_ONCE, contraction.k), 1
        with code.loop(block.first_row, block.end_row) as row:
            totals = waiting.moved(block.row_offset(row, row_length))
            for own in (spans[at : at + _SUMS] for at in range(0, len(spans), _SUMS)):
                sums = code.fold(keys, [code.zeros(lanes, F32)] * len(own), partial(add, row, own))
                for (start, _), vector in zip(own, sums, strict=True):
                    code.store(code.apply("arith.addf", code.load(totals, start, lanes), vector), totals, start)
    with code.loop(block.first_row, block.end_row) as row:

        def finish(start: Index, width: Length) -> None:
            sums = code.load(waiting, block.row_offset(row, row_length) + start, lanes)
            block.finisher.finish(sums, block.position(row, start), width)

        code.in_vectors(features, lanes, finish)


def _prefetch(code: Executable, first: Buffer, rows: int, pitch: Index, length: int) -> None:
    """Asks for as many rows further on. The queries after the first read no memory, which would stand idle."""
    ahead = max(rows, _AHEAD_BYTES // (length * first.dtype.size_bytes))
    with code.loop(ahead, ahead + rows) as row:
        for start in range(0, length, _LINE_BYTES // first.dtype.size_bytes):
            code.prefetch(first, row * pitch + start)

"""What each op in linalg demands of its sizes. Where a demand fails, the op may read or write outside its buffers."""

from collections.abc import Iterator, Sequence

from tilegauge.ir.ops import Index, Op, Value
from tilegauge.ir.reading.size_reader import DIVISIONS, EQ, SLE, SizeReader, as_signed, reassociation
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import Demand, Size, is_never_negative, known_le, least, most, product

ASSERT, CHECK = "cf.assert", "util.status.check_ok"
_RESHAPES = ("tensor.reshape", "flow.tensor.reshape")
_NEW_SHAPES = ("tensor.empty", "tensor.splat", "tensor.generate", "tensor.expand_shape")
SCATTER, GATHER = "iree_linalg_ext.scatter", "iree_linalg_ext.gather"


def is_guard(op: Op) -> bool:
    """Says whether the op is a guard on sizes: a branch that does nothing, or else fails the call."""
    return op.name == "scf.if" and [inner.name for inner in op.body] == ["scf.yield", CHECK, "scf.yield"]


def demands_of(op: Op, sizes: SizeReader) -> Iterator[Demand]:
    """Yields the demands of an op of a function, among which some may hold for all sizes."""
    name, operands = op.name, op.operands
    if name == ASSERT or is_guard(op):
        yield from _of_condition(operands[0], sizes)
    elif as_signed(name) in DIVISIONS and not operands[1].type.shape:
        divisor = sizes.number(operands[1])
        yield Demand(1, "<=", most(divisor, -divisor))
    elif name in ("tensor.extract", "tensor.insert"):
        tensor, *indices = operands[name == "tensor.insert" :]
        for index, size in zip(map(sizes.number, indices), sizes.shape(tensor), strict=True):
            yield from (Demand(0, "<=", index), Demand(index + 1, "<=", size))
    elif name in ("tensor.extract_slice", "tensor.insert_slice"):
        yield from _of_slice(op, sizes)
    elif any(None in value.type.shape for value in (*operands, *op.results)):
        yield from _of_shapes(op, sizes)


def extents_of(op: Op, sizes: SizeReader) -> dict[int, Size]:
    """Returns how often each loop of a structured op runs, by the first operand that has it as an axis."""
    extents: dict[int, Size] = {}
    for value, indexing in zip(op.operands, op.indexing_maps, strict=False):
        for loop, size in zip(indexing.loops, sizes.shape(value), strict=False):
            if loop is not None:
                extents.setdefault(loop, size)
    return extents


def within(first: Size, count: Size, step: Size, size: Size) -> Iterator[Demand]:
    """Yields what it takes for `count` indices, from `first` on and `step` apart, to lie in an axis of this size."""
    last = first + (count - 1) * step
    any_at_all = 1 if first == 0 and known_le(1, step) else least(count, 1)
    lows, highs = ([first], [last]) if is_never_negative(step) else ([first, last], [first, last])
    yield from (Demand(0, "<=", any_at_all * low) for low in lows if not is_never_negative(low))
    yield from (Demand(any_at_all * (high + 1), "<=", size) for high in highs if not known_le(high + 1, size))


def _equal(ours: Sequence[Size], theirs: Sequence[Size]) -> Iterator[Demand]:
    return (Demand(left, "==", right) for left, right in zip(ours, theirs, strict=True))


def _of_condition(condition: Value, sizes: SizeReader) -> Iterator[Demand]:
    op = condition.producer
    comparison = sizes.comparison(op) if op and op.name == "arith.cmpi" else None
    if op and op.name == "arith.andi":
        for operand in op.operands:
            yield from _of_condition(operand, sizes)
    elif comparison and comparison[1] in (EQ, SLE):
        yield Demand(comparison[0], "==" if comparison[1] == EQ else "<=", comparison[2])
    else:
        yield Demand(1, "<=", sizes.number(condition))


def _of_slice(op: Op, sizes: SizeReader) -> Iterator[Demand]:
    inserts = op.name == "tensor.insert_slice"
    offsets, counts, strides = sizes.slice_of(op)
    for offset, count, stride, size in zip(offsets, counts, strides, sizes.shape(op.operands[inserts]), strict=True):
        yield Demand(0, "<=", count)
        yield from within(offset, count, stride, size)
    if inserts:
        # The piece has an open size wherever the slice has one, and may lack axes of 1.
        piece, static = op.operands[0], op.integers("static_sizes")
        own = [size for size, declared in zip(sizes.shape(piece), piece.type.shape, strict=True) if declared is None]
        yield from _equal(own, [count for count, stated in zip(counts, static, strict=True) if stated < 0])


def _of_shapes(op: Op, sizes: SizeReader) -> Iterator[Demand]:
    name, results = op.name, [sizes.shape(value) for value in op.results]
    shapes = [sizes.shape(value) for value in op.operands]
    if name in (*_NEW_SHAPES, *_RESHAPES):
        yield from (Demand(0, "<=", size) for size in results[0])
    if layer := Recurrence.of(op):
        for shape, type in zip(shapes, layer.arguments(*shapes[0][:2]).values(), strict=True):
            yield from _equal(type.shape, shape)
    elif name == "tensor.cast":
        yield from _equal(shapes[0], results[0])
    elif name in _RESHAPES:
        yield Demand(product(shapes[0]), "==", product(results[0]))
    elif name == "tensor.expand_shape" and shapes[0]:
        yield from _equal(shapes[0], [product(results[0][axis] for axis in group) for group in reassociation(op)])
    elif name == "tensor.collapse_shape" and results[0]:
        yield from _equal([product(shapes[0][axis] for axis in group) for group in reassociation(op)], results[0])
    elif name == "tensor.pad":
        low, high = sizes.padding_of(op)
        yield from (Demand(0, "<=", size) for size in (*low, *high))
        yield from _equal([sum(own) for own in zip(shapes[0], low, high, strict=True)], results[0])
    elif name == "tensor.concat":
        for axis, own in enumerate(zip(*shapes, strict=True)):
            for size in [sum(own)] if axis == op.integer("dim") else own:
                yield Demand(results[0][axis], "==", size)
    elif name in (SCATTER, GATHER):
        table, pieces = (shapes[-1], shapes[0]) if name == SCATTER else (shapes[0], shapes[-1])
        batch = len(pieces) - len(table) + len(op.integers("dimension_map"))
        yield from _equal(pieces[:batch], shapes[1][:batch])
        yield from (Demand(own, "<=", size) for own, size in zip(pieces[batch:][::-1], table[::-1], strict=False))
    else:
        extents = extents_of(op, sizes)
        for indexing, shape in zip(op.indexing_maps, shapes, strict=False):
            for index, size in zip(indexing.indices, shape, strict=False):
                yield from _of_index(index, extents, size) if index else ()


def _of_index(index: Index, extents: dict[int, Size], size: Size) -> Iterator[Demand]:
    if index.loop is not None:
        yield Demand(extents[index.loop], "==", size)
    elif len(index.terms) > 1:
        # A window must fit once, even where the sizes leave no room for any result.
        reach = sum(step * (most(extents[loop], 1) - 1) for loop, step in index.terms if step > 0)
        yield Demand(index.constant + reach + 1, "<=", size)
    elif index.terms:
        ((loop, step),) = index.terms
        yield from within(index.constant, extents[loop], step, size)
    else:
        yield from within(index.constant, product(extents.values()), 0, size)

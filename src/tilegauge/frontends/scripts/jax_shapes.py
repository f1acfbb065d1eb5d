"""Writes StableHLO's ops of open sizes in MLIR's own, whose sizes are numbers on the host.

IREE lowers few of them. Most take their sizes from a tensor, through which neither a guard nor a match can follow one.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, product
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": arith.addi,
    "subtract": arith.subi,
    "multiply": arith.muli,
    "divide": arith.divsi,
    "remainder": arith.remsi,
    "minimum": arith.minsi,
    "maximum": arith.maxsi,
    "and": arith.andi,
    "or": arith.ori,
    "select": arith.select,
    "negate": lambda x: arith.subi(_index(0), x),
    "sign": lambda x: arith.maxsi(_index(-1), arith.minsi(x, _index(1))),
}
_PREDICATES = {"EQ": "eq", "NE": "ne", "LT": "slt", "LE": "sle", "GT": "sgt", "GE": "sge"}
_SIZE_TYPES = ("i1", "i32", "i64")


def with_sizes_on_host(ops: Iterable[Any]) -> None:
    """Replaces those among the ops of a module whose functions have been inlined."""
    sizes = _Sizes()
    for op in list(ops):
        if (rule := _RULES.get(op.operation.name.removeprefix("stablehlo."))) and _suits(rule, op):
            with op.location, ir.InsertionPoint(op):
                op.result.replace_all_uses_with(rule(op, sizes))
            op.operation.erase()


def _suits(rule: Callable[..., Any], op: Any) -> bool:
    """IREE takes the sign off integers only in StableHLO's own ops, and in a reshape."""
    types = [value.type for value in (*op.operands, op.result)]
    if rule in (_update, _gather, _product) and all(type.has_static_shape for type in types):
        return str(op.operation.name) == "stablehlo.dynamic_gather"
    if rule is _product:
        return all(isinstance(type.element_type, ir.FloatType) for type in types)
    return rule is _reshape or not any(str(type.element_type).startswith("ui") for type in types)


def _index(number: int) -> Any:
    return arith.constant(ir.IndexType.get(), number)


def _place(loop: int) -> Any:
    return linalg.IndexOp(loop).result


def _element(value: Any, indices: Sequence[Any]) -> Any:
    """Returns an element of a tensor of integers as an index, or else as a condition."""
    element = tensor.extract(value, indices)
    return element if str(element.type) == "i1" else arith.index_cast(ir.IndexType.get(), element)


class _Sizes:
    """Gives the elements of a small tensor of integers. Those that follow from sizes are worked out on the host."""

    def __init__(self) -> None:
        self._known: dict[Any, list[Any]] = {}

    def __call__(self, value: Any) -> list[Any]:
        if value not in self._known:
            op = getattr(value.owner, "operation", None)
            with ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(value.owner):
                places = product(*map(range, value.type.shape))
                worked_out = self._worked_out(op) if op else None
                self._known[value] = worked_out or [_element(value, list(map(_index, place))) for place in places]
        return self._known[value]

    def _worked_out(self, op: Any) -> list[Any] | None:
        name = op.name.removeprefix("stablehlo.")
        if name == "get_dimension_size":
            return [tensor.dim(op.operands[0], _index(op.attributes["dimension"].value))]
        types = [value.type for value in (*op.operands, *op.results)]
        if not all(str(type.element_type) in _SIZE_TYPES and type.has_static_shape and type.rank < 2 for type in types):
            return None
        is_condition = [str(type.element_type) == "i1" for type in types]
        if name == "constant" and not is_condition[0]:
            return [_index(int(number)) for number in op.attributes["value"]]
        if name in ("reshape", "concatenate", "convert") and len(set(is_condition)) == 1:
            return [element for operand in op.operands for element in self(operand)]
        if len({tuple(type.shape) for type in types}) > 1:
            return None
        if name == "compare" and not is_condition[0]:
            predicate = arith.CmpIPredicate[_PREDICATES[str(op.attributes["comparison_direction"])[-3:-1]]]
            return [arith.cmpi(predicate, *pair) for pair in zip(*map(self, op.operands), strict=True)]
        if name in _ARITHMETIC and is_condition[-1] == (name in ("and", "or")):
            return [_ARITHMETIC[name](*elements) for elements in zip(*map(self, op.operands), strict=True)]
        return None


def _open(type: Any, sizes: Sequence[Any]) -> list[Any]:
    return [size for axis, size in enumerate(sizes) if type.is_dynamic_dim(axis)]


def _empty(type: Any, sizes: Sequence[Any]) -> Any:
    return ir.Operation.create("tensor.empty", [type], _open(type, sizes)).result


def _generic(operands: Sequence[tuple[Any, Any]], element: Callable[..., Any]) -> Any:
    """Each operand comes with its affine map, and gives `element` one value. The last is the result's start."""
    (*inputs, start), maps = zip(*operands, strict=True)
    kinds = [linalg.IteratorType.parallel] * start.type.rank
    kinds += [linalg.IteratorType.reduction] * (maps[-1].n_dims - start.type.rank)
    op = linalg.GenericOp([start.type], inputs, [start], list(maps), kinds)
    block = op.regions[0].blocks.append(*(value.type.element_type for value in op.operands))
    with ir.InsertionPoint(block):
        linalg.yield_([element(*block.arguments)])
    return op.result


def _generated(type: Any, sizes: Sequence[Any], element: Callable[..., Any], *read: tuple[Any, Any]) -> Any:
    """Returns an elementwise op."""
    result = _empty(type, sizes), ir.AffineMap.get_identity(type.rank)
    return _generic([*read, result], lambda *elements: element(*elements[:-1]))


def _listed(op: Any, attribute: str, name: str) -> list[int]:
    """Returns the axes of that name in an attribute of dimension numbers, for which the bindings have no class."""
    listed = re.search(rf"\b{name} = (\[.*?\]|\d+)", str(op.attributes[attribute]))
    return list(map(int, re.findall(r"\d+", listed[1]))) if listed else []


def _product(op: Any, _: _Sizes) -> Any:
    """IREE would reshape the operands of a `dot_general`, with an op that it cannot lower."""
    type, axes = op.result.type, partial(_listed, op, "dot_dimension_numbers")
    depth, free = len(axes("lhs_contracting_dimensions")), count(len(axes("lhs_batching_dimensions")))
    operands, extents = [], dict[int, Any]()
    for side, value in zip(("lhs", "rhs"), op.operands, strict=True):
        shared = {axis: loop for loop, axis in enumerate(axes(f"{side}_batching_dimensions"))}
        shared |= {axis: loop for loop, axis in enumerate(axes(f"{side}_contracting_dimensions"), type.rank)}
        loops = [shared[axis] if axis in shared else next(free) for axis in range(value.type.rank)]
        extents |= {loop: tensor.dim(value, _index(axis)) for axis, loop in enumerate(loops)}
        operands.append((value, ir.AffineMap.get(type.rank + depth, 0, list(map(ir.AffineDimExpr.get, loops)))))
    # Sums of 16-bit floats are taken in f32, as XLA takes them.
    wide = type.element_type if type.element_type.width >= 32 else ir.F32Type.get()
    sizes, sums = [extents[loop] for loop in range(type.rank)], ir.RankedTensorType.get(type.shape, wide)
    zeros = linalg.fill(arith.constant(wide, 0.0), outs=[_empty(sums, sizes)])
    result = zeros, ir.AffineMap.get(type.rank + depth, 0, list(map(ir.AffineDimExpr.get, range(type.rank))))

    def element(left: Any, right: Any, total: Any) -> Any:
        return arith.addf(total, arith.mulf(_as_float(wide, left), _as_float(wide, right)))

    total = _generic([*operands, result], element)
    if sums == type:
        return total
    return _generated(type, sizes, partial(_as_float, type.element_type), (total, ir.AffineMap.get_identity(type.rank)))


def _as_float(type: Any, number: Any) -> Any:
    if number.type == type:
        return number
    return (arith.extf if type.width > number.type.width else arith.truncf)(type, number)


def _reshape(op: Any, sizes: _Sizes) -> Any:
    own = sizes(op.operands[1])
    listed = tensor.from_elements(ir.RankedTensorType.get([len(own)], ir.IndexType.get()), own)
    return tensor.reshape(op.result.type, op.operands[0], listed)


def _broadcast(op: Any, sizes: _Sizes) -> Any:
    """JAX spreads only an axis whose size is fixed at 1."""
    source, type = op.operands[0], op.result.type
    loops = zip(op.attributes["broadcast_dimensions"], source.type.shape, strict=True)
    indices = [ir.AffineConstantExpr.get(0) if size == 1 else ir.AffineDimExpr.get(loop) for loop, size in loops]
    return _generated(type, sizes(op.operands[1]), lambda x: x, (source, ir.AffineMap.get(type.rank, 0, indices)))


def _iota(op: Any, sizes: _Sizes) -> Any:
    def element() -> Any:
        place, wanted = _place(op.attributes["iota_dimension"].value), op.result.type.element_type
        if isinstance(wanted, ir.IntegerType):
            return arith.index_cast(wanted, place)
        return arith.sitofp(wanted, arith.index_cast(ir.IntegerType.get_signless(64), place))

    return _generated(op.result.type, sizes(op.operands[0]), element)


def _slice(op: Any, sizes: _Sizes) -> Any:
    source, (starts, ends, steps) = op.operands[0], map(sizes, list(op.operands)[1:])
    counts = [
        arith.ceildivsi(arith.subi(end, start), step) for start, end, step in zip(starts, ends, steps, strict=True)
    ]
    type, given = op.result.type, [ir.ShapedType.get_dynamic_size()] * len(starts)
    return tensor.extract_slice(type, source, starts, _open(type, counts), steps, given, type.shape, given)


def _update(op: Any, sizes: _Sizes) -> Any:
    whole, piece, *starts = op.operands
    counts = [tensor.dim(piece, _index(axis)) for axis in range(len(starts))]
    rooms = [arith.subi(tensor.dim(whole, _index(axis)), count) for axis, count in enumerate(counts)]
    offsets = [_clamped(sizes(start)[0], room) for start, room in zip(starts, rooms, strict=True)]
    given, steps = [ir.ShapedType.get_dynamic_size()] * len(starts), [1] * len(starts)
    return tensor.insert_slice(piece, whole, offsets, _open(piece.type, counts), [], given, piece.type.shape, steps)


def _pad(op: Any, sizes: _Sizes) -> Any:
    """Looks each element up, since an amount may be negative, and may lie between the elements."""
    source, filler, (lows, highs, gaps) = op.operands[0], op.operands[1], map(sizes, list(op.operands)[2:])
    steps = [arith.addi(gap, _index(1)) for gap in gaps]
    lasts = [arith.subi(tensor.dim(source, _index(axis)), _index(1)) for axis in range(source.type.rank)]
    spans = [arith.addi(arith.muli(last, step), _index(1)) for last, step in zip(lasts, steps, strict=True)]

    def element(fill: Any) -> Any:
        indices, is_inside = [], arith.constant(ir.IntegerType.get_signless(1), 1)
        for axis, (low, step, last) in enumerate(zip(lows, steps, lasts, strict=True)):
            place = arith.subi(_place(axis), low)
            indices.append(_clamped(arith.divsi(place, step), last))
            is_own = arith.cmpi(arith.CmpIPredicate.eq, arith.muli(indices[-1], step), place)
            is_inside = arith.andi(is_inside, is_own)
        return arith.select(is_inside, tensor.extract(source, indices), fill)

    totals = [arith.addi(arith.addi(low, span), high) for low, span, high in zip(lows, spans, highs, strict=True)]
    return _generated(op.result.type, totals, element, (filler, ir.AffineMap.get(op.result.type.rank, 0, [])))


def _clamped(index: Any, last: Any) -> Any:
    return arith.maxsi(_index(0), arith.minsi(index, last))


def _gather(op: Any, sizes: _Sizes) -> Any:
    """Each slice starts where its indices say, or as near as it fits."""
    (source, indices, *given), type, axes = op.operands, op.result.type, partial(_listed, op, "dimension_numbers")
    counts = sizes(given[0]) if given else list(map(_index, op.attributes["slice_sizes"]))
    (vector_axis,), batched = axes("index_vector_dim") or [0], axes("operand_batching_dims")
    index_axes = [axis for axis in range(indices.type.rank) if axis != vector_axis]
    sliced = [axis for axis in range(source.type.rank) if axis not in (*axes("collapsed_slice_dims"), *batched)]
    offset_loops = dict(zip(sliced, axes("offset_dims"), strict=True))
    others = [loop for loop in range(type.rank) if loop not in offset_loops.values()]
    index_loops = dict(zip(index_axes, others, strict=True))
    loops = offset_loops | {
        own: index_loops[axis] for own, axis in zip(batched, axes("start_indices_batching_dims"), strict=True)
    }
    extents = {loop: counts[axis] for axis, loop in offset_loops.items()}
    extents |= {loop: tensor.dim(indices, _index(axis)) for axis, loop in index_loops.items()}
    lasts = [arith.subi(tensor.dim(source, _index(axis)), count) for axis, count in enumerate(counts)]

    def start_map(number: int) -> Any:
        own = (index_loops.get(axis) for axis in range(indices.type.rank))
        places = [ir.AffineConstantExpr.get(number) if loop is None else ir.AffineDimExpr.get(loop) for loop in own]
        return ir.AffineMap.get(type.rank, 0, places)

    def element(*starts: Any) -> Any:
        places = [_place(loops[axis]) if axis in loops else _index(0) for axis in range(source.type.rank)]
        for axis, start in zip(axes("start_index_map"), starts, strict=True):
            places[axis] = arith.addi(places[axis], _clamped(arith.index_cast(ir.IndexType.get(), start), lasts[axis]))
        return tensor.extract(source, places)

    read = [(indices, start_map(number)) for number in range(len(axes("start_index_map")))]
    return _generated(type, [extents[loop] for loop in range(type.rank)], element, *read)


_RULES: dict[str, Callable[[Any, _Sizes], Any]] = {
    "dot_general": _product,
    "dynamic_broadcast_in_dim": _broadcast,
    "dynamic_gather": _gather,
    "dynamic_iota": _iota,
    "dynamic_pad": _pad,
    "dynamic_reshape": _reshape,
    "dynamic_update_slice": _update,
    "gather": _gather,
    "real_dynamic_slice": _slice,
}

"""Writes the dispatch that looks for an element at which a condition, from the body of a `linalg.generic`, fails."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.ir.guards.building import Builder, set_operand
from tilegauge.ir.ops import Op, Value, bindings

NO_FAULT = 2**31 - 1  # a status is otherwise the number of the first guard that failed
_MOST_FUSED = 6  # searches in one dispatch; IREE would join them all, and a dispatch takes only 64 constants


@dataclass(frozen=True)
class BodySlice:
    """The part of a `linalg.generic` that one value of its body is worked out by."""

    ops: Sequence[Op]  # in order
    operands: Sequence[int]  # the positions of those whose elements it reads
    loops: Sequence[int]  # along which the value may change
    outer: Sequence[Value]  # that it takes from outside the op


def slice_of(generic: Op, value: Value) -> BodySlice:
    wanted, ops = {value}, list[Op]()
    for op in reversed(generic.body):
        if wanted.intersection(op.results):
            ops.insert(0, op)
            wanted.update(operand for inner in (op, *op.walk()) for operand in inner.operands)
    operands = [at for at, argument in enumerate(generic.arguments) if argument in wanted]
    maps, inner_ops = generic.indexing_maps, [inner for op in ops for inner in (op, *op.walk())]
    loops = {op.integer("dim") or 0 for op in inner_ops if op.name == "linalg.index"}
    for index in (index for at in operands for index in maps[at].indices):
        loops.update((loop for loop, _ in index.terms) if index else range(maps[0].loop_count))
    own = {*generic.arguments, *(value for op in inner_ops for value in (*op.results, *op.block_arguments))}
    outer = dict.fromkeys(operand for op in inner_ops for operand in op.operands if operand not in own)
    return BodySlice(ops, operands, sorted(loops), [*outer, *{value} - own])


def write_search(generic: Op, condition: Value, status: Value | None, number: int) -> Value:
    """Returns the status, a `tensor<i32>`, which is lowered to `number` if the condition fails anywhere.

    The search is plain loops in an op that has none of its own. IREE would fuse a reduction with the producers of its
    operands, and then cannot compile it at open sizes.
    """
    sliced, outside = slice_of(generic, condition), Builder(generic)
    status = status or outside.value("tensor.splat", [outside.constant(NO_FAULT, "i32")], "tensor<i32>")
    if number and number % _MOST_FUSED == 0:
        status = outside.value("flow.tensor.clone", [status], status.type)
    search = outside.generic([status, outside.empty([], "i32")])
    end, so_far, places = search.body[-1], search.arguments[0], dict[int, Value]()
    for loop in sliced.loops:
        bounds = Builder(search, generic)
        steps = bounds.constant(0, "index"), bounds.dim(*_axis_of(generic, loop)), bounds.constant(1, "index")
        inner = Builder(end, generic).loop(*steps, so_far)
        set_operand(end, 0, inner.results[0])
        end, (places[loop], so_far) = inner.body[-1], inner.arguments

    builder, maps = Builder(end, generic), bindings("dialects.linalg").get_indexing_maps(generic.raw)
    loops, values = ", ".join(f"d{loop}" for loop in places), dict[Value, Value]()
    for at in sliced.operands:
        operand, element = generic.operands[at], generic.arguments[at]
        indices = [
            builder.value("affine.apply", list(places.values()), "index", map=f"affine_map<({loops}) -> ({index})>")
            for index in maps[at].value.results
        ]
        if operand.type != element.type:
            operand = builder.value("tensor.extract", [_apart(operand, search), *indices], element.type)
        values[element] = operand
    for op in sliced.ops:
        copies = [places[op.integer("dim") or 0]] if op.name == "linalg.index" else builder.copy(op, values).results
        values.update(zip(op.results, copies, strict=True))
    lowered = builder.value("arith.minsi", [so_far, builder.constant(number, "i32")], "i32")
    set_operand(end, 0, builder.select(values.get(condition, condition), so_far, lowered))
    return search.results[0]


def _apart(tensor: Value, search: Op) -> Value:
    """Keeps IREE from copying the tensor's producer into the search, on whose stack it would not fit. No data moves."""
    builder = Builder(search)
    sizes = [builder.dim(tensor, axis) for axis, size in enumerate(tensor.type.shape) if size is None]
    return builder.value("flow.tensor.clone", [tensor, *sizes], tensor.type)


def _axis_of(generic: Op, loop: int) -> tuple[Value, int]:
    """Returns an operand, and its axis that is this loop."""
    pairs = zip(generic.operands, generic.indexing_maps, strict=True)
    return next((value, indexing.loops.index(loop)) for value, indexing in pairs if loop in indexing.loops)

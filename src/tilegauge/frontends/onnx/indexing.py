"""Mends the ops that pick and move elements. An index that is out of range stays so, for a guard to refuse it."""

from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import SIGNLESS, Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    Declined,
    attributes_of,
    constant_of,
    dtype_of,
    first_input,
    is_float,
    optional_inputs,
    required_inputs,
)
from tilegauge.frontends.onnx.open_ops import over
from tilegauge.frontends.onnx.shapes import Sizes, Unknown, cuts_of, pads_of
from tilegauge.ir import loops
from tilegauge.ir.sizes import Size, ceil_div, fixed, is_open, product
from tilegauge.ir.types import I64
from tilegauge.ir.writing.emit import Function, Value


def taken_along(editor: Editor, x: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """Writes a GatherElements with indices that are broadcast along the other axes, and never negative."""
    sizes = list(editor.sizes(x))
    sizes[axis] = editor.sizes(indices)[axis]
    kept = [at for at, count in enumerate(editor.sizes(indices)) if count != 1]
    for at in kept:
        editor.demands.require_equal(sizes[at], editor.sizes(indices)[at])
    indices = editor.reshape(editor.cast(indices, "int64"), *(editor.sizes(indices)[at] for at in kept))
    result = over(SIGNLESS[dtype_of(x)], list(map(editor.demands.resolved, sizes)))

    def body(fn: Function) -> Value:
        table, read = fn.arguments[0], loops.Operand(I64, tuple(result.axes[at] for at in kept))

        def element(index: str, _: str) -> str:
            ops = [f"linalg.index {at} : index" for at in range(len(sizes))]
            ops[axis] = f"arith.index_cast {index} : i64 to index"
            place = ", ".join(fn.scalar("at", op) for op in ops)
            return fn.scalar("element", f"tensor.extract {table.name}[{place}] : {table.type}")

        operands = [(fn.cast(fn.arguments[1], read.type.shape), read), (fn.empty(result.type), result)]
        return fn.generic("taken", result.loops, operands, element)

    return editor.add_function([x, indices], result.type.shape, dtype_of(x), body)


def _require_inside(indices: ir.Value, sizes: Sizes) -> None:
    """Holds constant indices to their axis, or tuples of them to theirs. Guards watch only those that vary."""
    if (constant := constant_of(indices)) is None or not constant.size:
        return
    for column, size in zip(constant.reshape(-1, len(sizes)).T, sizes, strict=True):
        if isinstance(size, int) and not -size <= column.min() <= column.max() < size:
            raise Declined(f"has an index outside an axis of size {size}")


def _taken_from_one(editor: Editor, data: ir.Value, indices: ir.Value, axis: int) -> ir.Value | None:
    """Gathers one index from an axis of one element. IREE would return the data, and never look at the index."""
    shape, counts = editor.sizes(data), editor.sizes(indices)
    if (shape[axis], product(counts)) != (1, 1) or constant_of(indices) is not None:
        return None
    index = editor.reshape(editor.cast(indices, "int64"), *[1] * len(shape))
    index = editor.add("Where", editor.add("Equal", index, np.int64(-1)), np.int64(0), index)
    return editor.reshape(taken_along(editor, data, index, axis), *shape[:axis], *counts, *shape[axis + 1 :])


def _gather(editor: Editor, node: ir.Node) -> Outputs:
    data, indices = required_inputs(node, 0, 1)
    axis = node.attributes.get_int("axis", 0) % len(editor.sizes(data))
    _require_inside(indices, (editor.sizes(data)[axis],))
    taken = _taken_from_one(editor, data, indices, axis) if node.op_type == "Gather" else None
    return [taken] if taken else None


def _flat_indices(editor: Editor, indices: ir.Value, sizes: Sizes, start: Operand | None, total: Size) -> ir.Value:
    """Returns the place of each tuple of indices among axes of these sizes, counted from `start`.

    That is `total` if any index is outside its own axis. IREE would take an element of another row.
    """
    _require_inside(indices, sizes)
    limits = editor.value(integers(*sizes))
    own = editor.add("Where", editor.add("Less", indices, np.int64(0)), editor.add("Add", indices, limits), indices)
    is_outside = editor.add("Or", editor.add("Less", own, np.int64(0)), editor.add("GreaterOrEqual", own, limits))
    strides = integers(*(product(sizes[axis + 1 :]) for axis in range(len(sizes))))
    flat, faults = (
        editor.reduce("ReduceSum", terms, keepdims=0)
        for terms in (editor.add("Mul", own, strides), editor.cast(is_outside, "int64"))
    )
    flat = flat if start is None else editor.add("Add", flat, start)
    return editor.add("Where", editor.add("Equal", faults, np.int64(0)), flat, editor.integer(total))


def _gather_nd(editor: Editor, node: ir.Node) -> Outputs:
    (data, indices), batch = required_inputs(node), node.attributes.get_int("batch_dims", 0)
    *outer, depth = editor.sizes(indices)
    for size, count in zip(editor.sizes(data)[:batch], outer, strict=False):
        editor.demands.require_equal(size, count)
    shape, end, start = editor.sizes(data), batch + fixed(depth), None
    if batch:
        numbers = editor.reshape(editor.count(product(shape[:batch])), *shape[:batch], *[1] * (len(outer) - batch))
        start = editor.add("Mul", numbers, editor.integer(product(shape[batch:end])))
    flat = _flat_indices(editor, indices, shape[batch:end], start, product(shape[:end]))
    rows = editor.reshape(data, product(shape[:end]), *shape[end:])
    return [_taken_from_one(editor, rows, flat, 0) or editor.add("Gather", rows, flat)]


def _scatter_nd(editor: Editor, node: ir.Node) -> Outputs:
    data, indices, updates = required_inputs(node)
    shape, (*outer, depth) = editor.sizes(data), editor.sizes(indices)
    indexed, rest = shape[: fixed(depth)], shape[fixed(depth) :]
    for size, wanted in zip(editor.sizes(updates), (*outer, *rest), strict=True):
        editor.demands.require_equal(size, wanted)
    flat = _flat_indices(editor, editor.cast(indices, "int64"), indexed, None, product(indexed))
    rows, updates = editor.reshape(data, product(indexed), *rest), editor.reshape(updates, product(outer), *rest)
    y = editor.add("ScatterND", rows, editor.reshape(flat, product(outer), 1), updates, **attributes_of(node))
    return [editor.reshape(y, *shape)]


def _scatter_elements(editor: Editor, node: ir.Node) -> Outputs:
    """IREE keeps an index's low 32 bits. One that is far out of range is first brought to just out of range."""
    data, indices, updates = required_inputs(node)
    if node.attributes.get_string("reduction", "none") == "mean" and not is_float(data):
        raise Declined("takes the mean of integers, which is not supported")
    for size, wanted in zip(editor.sizes(updates), editor.sizes(indices), strict=True):
        editor.demands.require_equal(size, wanted)
    size, dtype = editor.sizes(data)[node.attributes.get_int("axis", 0)], dtype_of(indices)
    _require_inside(indices, (size,))
    near = editor.add("Max", editor.add("Min", indices, editor.integer(size, dtype)), editor.integer(-size - 1, dtype))
    return [editor.add("ScatterElements", data, editor.cast(near, "int64"), updates, **attributes_of(node))]


def _slice(editor: Editor, node: ir.Node) -> Outputs:
    """IREE misplaces the bounds of a slice that goes backwards."""
    x, steps = first_input(node), constant_of(optional_inputs(node, 4)[0])
    if steps is None or steps.min(initial=1) > 0:
        return None
    try:
        cuts = cuts_of(editor.call(node))
    except Unknown:
        raise Declined("has a negative step, which is not supported with bounds that follow from the data") from None
    for axis, cut in enumerate(cuts):
        if cut.step != 1 or cut.size != editor.sizes(x)[axis]:
            offsets = editor.add("Mul", editor.count(cut.size), np.int64(cut.step))
            x = editor.add("Gather", x, editor.add("Add", offsets, editor.integer(cut.start)), axis=axis)
    return [x]


def _pad(editor: Editor, node: ir.Node) -> Outputs:
    """IREE fails on some padding that repeats the tensor's own elements, and on a negative amount."""
    x, mode = first_input(node), node.attributes.get_string("mode", "constant")
    if mode == "constant":
        return _pad_and_cut(editor, node)
    call = editor.call(node)
    for axis, (before, after) in enumerate(pads_of(call)):
        if (before, after) == (0, 0):
            continue
        low, high = call.most(before, 0), call.most(after, 0)
        x = _trimmed(editor, x, axis, low - before, high - after)  # a negative amount cuts first
        size = editor.sizes(x)[axis]
        editor.demands.require_le(
            call.most(low, high) + 1 if mode == "reflect" and is_open(size, low, high) else 1, size
        )
        ends = (_repeated(editor, x, axis, mode, start, count) for start, count in ((-low, low), (size, high)))
        x = editor.add("Concat", *next(ends), x, *next(ends), axis=axis)
    return [x]


def _pad_and_cut(editor: Editor, node: ir.Node) -> Outputs:
    pads, (fill,) = pads_of(call := editor.call(node)), optional_inputs(node, 2)
    amounts = [amount for pair in pads for amount in pair]
    if is_open(*amounts) or all(fixed(amount) >= 0 for amount in amounts):
        return None
    grown = {axis: (call.most(before, 0), call.most(after, 0)) for axis, (before, after) in enumerate(pads)}
    x = editor.pad(first_input(node), grown, fill)
    for axis, (before, after) in enumerate(pads):
        low, high = grown[axis]
        x = _trimmed(editor, x, axis, low - before, high - after)
    return [x]


def _trimmed(editor: Editor, x: ir.Value, axis: int, first: Size, last: Size) -> ir.Value:
    """Leaves out so many of the first and of the last elements along the axis."""
    return x if first == last == 0 else editor.slice(x, axis, first, editor.sizes(x)[axis] - last)


def _repeated(editor: Editor, x: ir.Value, axis: int, mode: str, start: Size, count: Size) -> list[ir.Value]:
    """Returns the padding at so many places from `start` on, which lie outside the axis, unless there is none."""
    size = editor.sizes(x)[axis]
    if count == 0:
        return []
    if isinstance(size, int) and isinstance(start, int) and isinstance(count, int):
        padded = np.pad(np.arange(size), count, mode)  # type: ignore[call-overload]
        return [editor.add("Gather", x, padded[count + start : 2 * count + start], axis=axis)]
    places, last = editor.add("Add", editor.count(count), editor.integer(start)), editor.integer(size - 1)
    if mode == "edge":
        sources = editor.add("Min", editor.add("Max", places, np.int64(0)), last)
    elif mode == "wrap":
        sources = editor.add("Mod", places, editor.integer(size))
    else:
        sources = editor.add("Sub", last, editor.add("Abs", editor.add("Sub", last, editor.add("Abs", places))))
    return [editor.add("Gather", x, sources, axis=axis)]


def _squeeze(editor: Editor, node: ir.Node) -> Outputs:
    if not any(optional_inputs(node, 1)) and not editor.are_static(first_input(node)):
        raise Declined("names no axes, so the rank of its output would depend on an open size")
    return None


def _reverse_sequence(editor: Editor, node: ir.Node) -> Outputs:
    """IREE leaves a batch of open size as it is, and clamps the lengths."""
    (x, lengths), time = required_inputs(node), node.attributes.get_int("time_axis", 0)
    shape = editor.sizes(x)
    editor.demands.require_equal(shape[1 - time], editor.sizes(lengths)[0])

    def along(axis: int, vector: Operand) -> ir.Value:
        return editor.reshape(vector, *(shape[axis] if at == axis else 1 for at in range(len(shape))))

    steps, ends = along(time, editor.count(shape[time])), along(1 - time, editor.below(lengths, shape[time] + 1))
    mirrored = editor.add("Sub", editor.add("Sub", ends, np.int64(1)), steps)
    sources = editor.add("Where", editor.add("Less", steps, ends), mirrored, steps)
    return [taken_along(editor, x, sources, time)]


def _split(editor: Editor, node: ir.Node) -> Outputs:
    """Takes a split whose sizes are open, or whose elements are sizes, so that they are followed."""
    x, axis, count = first_input(node), node.attributes.get_int("axis", 0), len(node.outputs)
    size = editor.sizes(x)[axis]
    each = ceil_div(size, count) if "num_outputs" in node.attributes else size // count
    last = size - each * (count - 1) if "num_outputs" in node.attributes else each
    sizes = editor.call(node).listed(1, [*[each] * (count - 1), last])
    if not is_open(size, *sizes) and editor.elements(x) is None:
        return None
    editor.demands.require_equal(size, sum(sizes))
    for part in sizes:
        editor.demands.require_le(0, part)
    return [editor.slice(x, axis, start, end) for start, end in pairwise(accumulate([0, *sizes]))]


INDEXING = {
    **dict.fromkeys(("Gather", "GatherElements"), Expansion(_gather, "data indices", "axis")),
    "GatherND": Expansion(_gather_nd, "data indices", "batch_dims"),
    "ScatterND": Expansion(_scatter_nd, "data indices updates", "reduction"),
    "ScatterElements": Expansion(_scatter_elements, "data indices updates", "axis reduction"),
    "Slice": Expansion(_slice, "data starts ends axes steps"),
    "Pad": Expansion(_pad, "data pads constant_value axes", "mode"),
    "Squeeze": Expansion(_squeeze, "data axes"),
    "ReverseSequence": Expansion(_reverse_sequence, "input sequence_lens", "batch_axis time_axis"),
}
SPLITS = {"Split": Expansion(_split, "input split", "axis num_outputs", "outputs ...", is_optional=True)}

"""Writes the ops whose outputs have as many elements as the data decides: NonZero, Compress and Unique."""

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import dtype_of, first_input, is_float, number, required_inputs
from tilegauge.ir.sizes import product

_ONE = np.int64(1)


def _first_of(editor: Editor, numbers: ir.Value, places: ir.Value, count: ir.Value) -> ir.Value:
    """Puts each of a vector's numbers in its place, and returns the first `count` places."""
    room = editor.add("Expand", np.int64(0), integers(*editor.sizes(numbers)))
    moved = editor.add("ScatterElements", room, places, numbers)
    return editor.add("Slice", moved, integers(0), editor.reshape(count, 1), integers(0))


def _places_of_set(editor: Editor, flags: ir.Value) -> ir.Value:
    """Returns where a vector of booleans is true."""
    (size,), ones = editor.sizes(flags), editor.cast(flags, "int64")
    numbers, count = editor.value(editor.count(size)), editor.reduce("ReduceSum", ones)
    so_far = editor.add("CumSum", ones, np.int64(0))
    others = editor.add("Add", count, editor.add("Sub", numbers, so_far))
    return _first_of(editor, numbers, editor.add("Where", flags, editor.add("Sub", so_far, _ONE), others), count)


def _non_zero(editor: Editor, node: ir.Node) -> Outputs:
    x = first_input(node)
    shape = editor.sizes(x) or (1,)
    flags = x if dtype_of(x) == "bool" else editor.add("Not", editor.add("Equal", x, number(0, x)))
    flat = _places_of_set(editor, editor.reshape(flags, product(shape)))
    rest, rows = editor.add("Unsqueeze", flat, integers(0)), list[ir.Value]()
    for size in shape[:0:-1]:
        divisor = editor.add("Max", editor.integer(size), _ONE)
        rows.insert(0, editor.add("Mod", rest, divisor))
        rest = editor.add("Div", rest, divisor)
    return [editor.add("Concat", rest, *rows, axis=0)]


def _compress(editor: Editor, node: ir.Node) -> Outputs:
    (x, flags), axis = required_inputs(node), node.attributes.get_int("axis")
    if axis is None:
        x, axis = editor.reshape(x, product(editor.sizes(x))), 0
    flags = editor.slice(flags, 0, 0, editor.sizes(x)[axis])
    return [editor.add("Gather", x, _places_of_set(editor, flags), axis=axis)]


def _precedence(editor: Editor, rows: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Compares each row with each. Returns where the two are equal, and where the second comes first.

    A NaN is equal to its like, and comes last.
    """
    count, width = editor.sizes(rows)
    own, other = editor.reshape(rows, count, 1, width), editor.reshape(rows, 1, count, width)

    def first_smaller(left: ir.Value, right: ir.Value) -> ir.Value:
        is_less = editor.add("Less", left, right)
        if is_float(rows):
            only_right = editor.add("And", editor.add("IsNaN", right), editor.add("Not", editor.add("IsNaN", left)))
            is_less = editor.add("Or", is_less, only_right)
        columns = editor.add("Where", is_less, editor.count(width), editor.integer(width))
        return editor.reduce("ReduceMin", columns, keepdims=0)

    less, greater = first_smaller(own, other), first_smaller(other, own)
    return editor.add("Equal", less, greater), editor.add("Less", greater, less)


def _unique(editor: Editor, node: ir.Node) -> Outputs:
    """Takes time in the square of the count, as IREE's sort does."""
    x, axis = first_input(node), node.attributes.get_int("axis")
    if axis is None:
        x, axis = editor.reshape(x, product(editor.sizes(x))), 0
    shape, axis = editor.sizes(x), axis % len(editor.sizes(x))
    size, others = shape[axis], [at for at in range(len(shape)) if at != axis]
    rows = editor.reshape(editor.add("Transpose", x, perm=[axis, *others]), size, product(shape[at] for at in others))
    is_equal, is_after = _precedence(editor, editor.cast(rows, "int32") if dtype_of(x) == "bool" else rows)

    def counted(flags: ir.Value) -> ir.Value:
        return editor.reduce("ReduceSum", editor.cast(flags, "int64"), keepdims=0)

    numbers = editor.value(editor.count(size))
    firsts = editor.reduce("ReduceMin", editor.add("Where", is_equal, numbers, editor.integer(size)), keepdims=0)
    is_first = editor.add("Equal", firsts, numbers)
    if not node.attributes.get_int("sorted", 1):
        is_after = editor.add("Less", numbers, editor.column(firsts))
    ranks = counted(editor.add("And", is_after, is_first))
    indices = _first_of(editor, firsts, ranks, counted(is_first))
    return [
        editor.add("Gather", x, indices, axis=axis),
        indices,
        ranks,
        editor.add("Gather", counted(is_equal), indices),
    ]


SELECTIONS = {
    "NonZero": Expansion(_non_zero, "X"),
    "Compress": Expansion(_compress, "input condition", "axis"),
    "Unique": Expansion(_unique, "X", "axis sorted", "Y indices inverse_indices counts"),
}

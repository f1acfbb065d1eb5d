"""Writes the ops that make or change open shapes as functions in MLIR, which take the sizes straight from tensors.

IREE's own lowering reads shapes as data, tests each size for 0 and 1, and leaves nothing that a match can follow.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import numpy_helper

from tilegauge.frontends.onnx.editor import EVERY_OP, Editor, Expansion, Operand
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.frontends.onnx.shapes import ELEMENT_RULES, SHAPE_RULES, Unknown, window_of
from tilegauge.ir import loops
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.sizes import Size, is_open, size_of, symbols_of, tells
from tilegauge.ir.types import DTYPES, DType, TensorType

FUNCTION_NAME = "function"  # until it has its place in a module
SIGNLESS = {dtype.numpy_name: DTYPES[name.removeprefix("u")] for name, dtype in DTYPES.items()}


def add_function(
    editor: Editor, inputs: Sequence[Operand], sizes: Sequence[Size], dtype: str, body: Callable[[Function], Value]
) -> list[Operand] | None:
    """The function takes the inputs, and then any further tensors that it needs to work `sizes` out."""
    names = list(map(editor.named, inputs))
    if not editor.are_known(*names) or any(name not in SIGNLESS for name in (dtype, *map(editor.dtype, names))):
        return None
    shapes = [editor.sizes(name) for name in names]
    for symbol in symbols_of(*sizes):
        if not any(tells(size, symbol) for shape in shapes for size in shape):
            origin, axis = editor.origins[symbol]
            if editor.dtype(origin) not in SIGNLESS:
                return None
            names.append(origin)
            shapes.append(tuple(size_of(symbol) if at == axis else n for at, n in enumerate(editor.sizes(origin))))
    types = [TensorType(shape, SIGNLESS[editor.dtype(name)]) for name, shape in zip(names, shapes, strict=True)]
    result = body(fn := Function(types, FUNCTION_NAME))
    return [editor.add_function(fn.text(result), names, result.type.shape, dtype)]


def _open_shape(editor: Editor, node: Any) -> tuple[Size, ...] | None:
    """Returns the shape that the node gives, if its inputs tell it, and it or that of the first input is open."""
    with suppress(Unknown):
        shape = SHAPE_RULES[node.op_type](editor.call(node))
        return shape if is_open(*shape, *editor.sizes(node.input[0])) else None
    return None


def _over(dtype: DType, shape: Sequence[Size]) -> loops.Operand:
    extents = {f"d{axis}": size for axis, size in enumerate(shape)}
    return loops.Operand.over(dtype, extents, extents)


def _reshape(editor: Editor, node: Any) -> list[Operand] | None:
    x = node.input[0]
    if not (shape := _open_shape(editor, node)) or not editor.sizes(x):
        return None
    return add_function(editor, [x], shape, editor.dtype(x), lambda fn: fn.flattened(fn.arguments[0], shape))


def _slice(editor: Editor, node: Any) -> list[Operand] | None:
    if not _open_shape(editor, node):
        return _shape_as_data(editor, node)
    x, window = node.input[0], window_of(editor.call(node))

    def body(fn: Function) -> Value:
        return fn.slice(fn.arguments[0], window.sizes, window.starts, window.steps)

    return add_function(editor, [x], (*window.sizes, *window.starts), editor.dtype(x), body)


def _broadcast(editor: Editor, x: Operand, shape: Sequence[Size]) -> list[Operand] | None:
    def body(fn: Function) -> Value:
        source = fn.arguments[0]
        result, sizes = _over(source.type.dtype, shape), source.type.shape
        kept = tuple(
            axis for axis, size in zip(result.axes[len(shape) - len(sizes) :], sizes, strict=True) if size != 1
        )
        if len(kept) == len(shape):
            return fn.cast(source, shape)
        source, read = fn.regroup(source, [size for size in sizes if size != 1]), loops.Operand(result.dtype, kept)
        operands = [(fn.cast(source, read.type.shape), read), (fn.empty(result.type), result)]
        return fn.generic("spread", result.loops, operands, lambda element, _: element)

    name = editor.named(x)
    return add_function(editor, [name], shape, editor.dtype(name), body)


def _expand(editor: Editor, node: Any) -> list[Operand] | None:
    shape = _open_shape(editor, node)
    return _broadcast(editor, node.input[0], shape) if shape else _shape_as_data(editor, node)


def _fill(editor: Editor, node: Any) -> list[Operand] | None:
    value, shape = attributes_of(node).get("value"), _open_shape(editor, node)
    element = numpy_helper.to_array(value).reshape(()) if value else np.float32(0)
    return _broadcast(editor, element, shape) if shape else None


def _range(editor: Editor, node: Any) -> list[Operand] | None:
    if not (shape := _open_shape(editor, node)):
        return None
    call, dtype = editor.call(node), editor.dtype(node.input[0])
    (start,), (step,), result = call.listed(0), call.listed(2), _over(SIGNLESS[dtype], shape)

    def body(fn: Function) -> Value:
        def counted(_: str) -> str:
            return fn.scalar(
                "number", f"arith.index_cast {fn.scalar('at', 'linalg.index 0 : index')} : index to {result.dtype}"
            )

        return fn.generic("numbers", result.loops, [(fn.empty(result.type), result)], counted)

    if not (outputs := add_function(editor, [], shape, dtype, body)):
        return None
    numbers = outputs[0] if step == 1 else editor.add("Mul", outputs[0], node.input[2])
    return [numbers if start == 0 else editor.add("Add", numbers, node.input[0])]


def _shape_as_data(editor: Editor, node: Any) -> list[Operand] | None:
    """Takes a node whose elements are open sizes. Most such nodes end up unused."""
    output = node.output[0]
    if node.op_type not in ELEMENT_RULES or (
        node.op_type not in ("Shape", "Size") and not editor.are_static(*node.input)
    ):
        return None
    editor.learn(node, always_runs=False)
    elements = editor.elements(output)
    if elements is None or not is_open(*elements.flat):
        return None
    sizes, type = list(elements.flat), TensorType(elements.shape, SIGNLESS[editor.dtype(output)])
    outputs = add_function(editor, [], sizes, editor.dtype(output), lambda fn: fn.from_sizes(sizes, type))
    if outputs:
        editor.note_elements(str(outputs[0]), elements)
    return outputs


OPEN_OPS: dict[str, Expansion] = {
    "Reshape": lambda editor, node: _reshape(editor, node) or _shape_as_data(editor, node),
    "Flatten": _reshape,
    "Slice": _slice,
    "Expand": _expand,
    "ConstantOfShape": _fill,
    "Range": _range,
    EVERY_OP: _shape_as_data,
}

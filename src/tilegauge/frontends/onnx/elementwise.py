"""Writes elementwise ops in MLIR's own arithmetic, where IREE lacks them or leaves some of their values undefined."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from tilegauge.frontends.onnx.editor import SIGNLESS, Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import Declined, dtype_named_by, dtype_of, first_input, number, required_inputs
from tilegauge.frontends.onnx.open_ops import over
from tilegauge.ir.writing.emit import Function, Value

_NEAR_ZERO = 2.0**-10  # four terms of a series are good to 2e-13 there, and so is a sum with 1 beyond


def mapped(
    editor: Editor, node: ir.Node, inputs: Sequence[ir.Value], dtype: str, write: Callable[..., str]
) -> ir.Value:
    """Returns a tensor of the node's shape. `write` takes the function and an element of each input, broadcast."""
    if dtype not in SIGNLESS:
        raise Declined(f"gives the type {dtype}, which is not supported there")
    shape = editor.sizes(node.outputs[0])
    inputs = [x if editor.sizes(x) == shape else editor.add("Expand", x, integers(*shape)) for x in inputs]

    def body(fn: Function) -> Value:
        result = over(SIGNLESS[dtype], shape)
        operands = [(x, over(x.type.dtype, shape)) for x in fn.arguments[: len(inputs)]]
        operands.append((fn.empty(result.type), result))
        return fn.generic("mapped", result.loops, operands, lambda *elements: write(fn, *elements[:-1]))

    return editor.add_function(inputs, shape, dtype, body)


def _bit_cast(editor: Editor, node: ir.Node) -> Outputs:
    x, dtype = first_input(node), dtype_named_by(node, "to")
    old, new = SIGNLESS.get(dtype_of(x)), SIGNLESS.get(dtype)
    if not old or not new or old.size_bytes != new.size_bytes:
        raise Declined(f"takes {dtype_of(x)} for {dtype}, which is not supported")
    if "bool" in (dtype_of(x), dtype):
        return [editor.cast(x, dtype)]

    def write(fn: Function, element: str) -> str:
        return fn.scalar("bits", f"arith.bitcast {element} : {old} to {new}")

    return [mapped(editor, node, [x], dtype, write)]


def _math(op: str, series: Sequence[float], editor: Editor, node: ir.Node) -> Outputs:
    """In f64, IREE loses a small argument to a sum with 1. There the `series` in x, x**2 and so on stands in."""
    x = widened(editor, first_input(node))

    def write(fn: Function, element: str) -> str:
        return fn.scalar("value", f"math.{op} {element} : {SIGNLESS[dtype_of(x)]}")

    y = mapped(editor, node, [x], dtype_of(x), write)
    if dtype_of(x) != "float64":
        return [editor.cast(y, dtype_of(first_input(node)))]
    near = editor.add("Mul", x, number(series[-1], x))
    for coefficient in series[-2::-1]:
        near = editor.add("Mul", x, editor.add("Add", near, number(coefficient, x)))
    return [editor.add("Where", editor.add("Less", editor.add("Abs", x), number(_NEAR_ZERO, x)), near, y)]


def _bit_shift(editor: Editor, node: ir.Node) -> Outputs:
    """A count that is negative, or at least the number of bits, leaves only the sign."""
    dtype, is_left = dtype_of(first_input(node)), node.attributes["direction"].as_string() == "LEFT"
    type = SIGNLESS[dtype]

    def write(fn: Function, x: str, count: str) -> str:
        last = fn.constant(type.bits - 1, type)
        bounded = fn.scalar("bounded", f"arith.minui {count}, {last} : {type}")
        if dtype.startswith("int") and not is_left:
            return fn.scalar("shifted", f"arith.shrsi {x}, {bounded} : {type}")
        shifted = fn.scalar("shifted", f"arith.{'shli' if is_left else 'shrui'} {x}, {bounded} : {type}")
        fits = fn.scalar("fits", f"arith.cmpi ule, {count}, {last} : {type}")
        return fn.scalar("kept", f"arith.select {fits}, {shifted}, {fn.constant(0, type)} : {type}")

    return [mapped(editor, node, required_inputs(node), dtype, write)]


ELEMENTWISE = {
    "BitCast": Expansion(_bit_cast, "input", "to"),
    "BitShift": Expansion(_bit_shift, "X Y", "direction"),
    "Log1p": Expansion(partial(_math, "log1p", (1, -1 / 2, 1 / 3, -1 / 4)), "input"),
    "Expm1": Expansion(partial(_math, "expm1", (1, 1 / 2, 1 / 6, 1 / 24)), "input"),
}

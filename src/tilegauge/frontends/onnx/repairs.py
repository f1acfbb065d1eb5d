"""Writes the arithmetic that IREE gets wrong, or lowers only in part, in terms of what it gets right."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import SIGNLESS, Editor
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    attributes_of,
    constant_of,
    dtype_named_by,
    dtype_of,
    first_input,
    is_float,
    largest,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.frontends.onnx.open_ops import over
from tilegauge.ir.sizes import is_open, known_le, known_multiple
from tilegauge.ir.types import F32
from tilegauge.ir.writing.emit import Function, Value

_SIGNED = {"uint8": "int32", "uint16": "int32", "uint32": "int64"}  # the type that holds all its values
_WIDE_UNSIGNED = {"uint16", "uint32", "uint64"}
_LONGEST_CHAIN = 2**16  # terms; a sum of so many squares in f32 is off by about 1e-5 of itself
_PIECES = range(1024, 255, -1)  # the lengths that a longer one may be cut into
# A turn in three parts. The first two have eight bits, so that their products with up to 2**16 turns are exact.
_TURN = (201 / 2**5, 253 / 2**17, math.tau - 201 / 2**5 - 253 / 2**17)


def _in_a_signed_type(editor: Editor, node: ir.Node) -> Outputs:
    """IREE takes unsigned integers for signed ones."""
    dtype = dtype_of(first_input(node))
    if dtype not in _SIGNED:
        return None
    inputs = [
        editor.cast(value, _SIGNED[dtype]) if value and dtype_of(value) == dtype else value for value in node.inputs
    ]
    outputs = editor.add_with_outputs(node.op_type, len(node.outputs), *inputs, **attributes_of(node))
    return [editor.cast(outputs[0], dtype_of(node.outputs[0])), *outputs[1:]]


def _by_type(for_floats: Callable[[Editor, ir.Node], Outputs], editor: Editor, node: ir.Node) -> Outputs:
    return for_floats(editor, node) if is_float(first_input(node)) else _in_a_signed_type(editor, node)


def _mean(editor: Editor, node: ir.Node) -> Outputs:
    x = first_input(node)
    named, rank = node.attributes.get_ints("axes") or editor.call(node).numbers(1, []), len(editor.sizes(x))
    if dtype_of(x) != "float32" or [axis % rank for axis in named] != [rank - 1]:
        return None
    in_pieces = _row_mean(editor, x, node.attributes.get_int("keepdims", 1))
    return [in_pieces] if in_pieces else None


def _row_mean(editor: Editor, x: ir.Value, keepdims: int) -> ir.Value | None:
    """IREE adds a row up in one chain, which loses the late terms of a very long one. That is cut into pieces.

    And it divides by an open length in a way that no match can follow. Returns None for a row that is neither.
    """
    *outer, length = editor.sizes(x)
    piece = next((size for size in _PIECES if known_multiple(length, size)), None)
    if piece and not known_le(length, _LONGEST_CHAIN):
        means = editor.reduce("ReduceMean", editor.reshape(x, *outer, length // piece, piece), keepdims=0)
        return editor.reduce("ReduceMean", means, keepdims=keepdims)
    if not is_open(length):
        return None
    count = editor.cast(editor.integer(length), "float32")
    return editor.add("Div", editor.reduce("ReduceSum", x, keepdims=keepdims), count)


def _extreme(editor: Editor, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """IREE's Min and Max keep a NaN only in their second operand."""
    for bound, other in ((left, right), (right, left)):
        if (
            editor.sizes(bound) in ((), (1,))
            and (constant := constant_of(bound)) is not None
            and not np.isnan(constant)
        ):
            return editor.add(op, bound, other)
    return editor.add("Where", editor.add("IsNaN", left), left, editor.add(op, left, right))


def _min_or_max(editor: Editor, node: ir.Node) -> Outputs:
    return [reduce(partial(_extreme, editor, node.op_type), required_inputs(node))]


def _clamped(editor: Editor, x: ir.Value, low: Operand, high: Operand) -> ir.Value:
    return editor.add("Min", high, editor.add("Max", low, x))


def _clip(editor: Editor, node: ir.Node) -> Outputs:
    """IREE turns a NaN into a bound. A bound that is left out is the type's last finite number."""
    x, (low, high) = first_input(node), optional_inputs(node, 1, 2)
    limit = largest(dtype_of(x))
    return [_clamped(editor, x, low or number(-limit, x), high or number(limit, x))]


def _sign(editor: Editor, node: ir.Node) -> Outputs:
    x = first_input(node)
    return [editor.add("Where", editor.add("IsNaN", x), x, editor.add("Sign", x))]


def _wave(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's sine and cosine are off by 3e-8 of the angle, and a phase grows large. Whole turns come off it first."""
    x = first_input(node)
    if dtype_of(x) != "float32":
        return None
    result = over(F32, editor.sizes(x))

    def body(fn: Function) -> Value:
        def apply(op: str, *operands: str | float) -> str:
            names = (one if isinstance(one, str) else apply("arith.constant", f"{one:.9e}") for one in operands)
            return fn.scalar("number", f"{op} {', '.join(names)} : f32")

        def wave(angle: str, _: str) -> str:
            turns = apply("math.floor", apply("arith.addf", apply("arith.mulf", angle, 1 / math.tau), 0.5))
            for part in _TURN:
                angle = apply("arith.subf", angle, apply("arith.mulf", turns, part))
            return apply(f"math.{node.op_type.lower()}", angle)

        return fn.generic("wave", result.loops, [(fn.arguments[0], result), (fn.empty(result.type), result)], wave)

    return [editor.add_function([x], editor.sizes(x), "float32", body)]


def _top_k(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's sort moves no element past a NaN. Here a NaN ranks with infinity."""
    x, count = required_inputs(node)
    keys = editor.add("Where", editor.add("IsNaN", x), number(math.inf, x), x)
    ranked, places = editor.add_with_outputs("TopK", 2, keys, count, **attributes_of(node))
    own = editor.add("GatherElements", x, places, axis=node.attributes.get_int("axis", -1))
    # A sort of open size does not compile unless both of its results are used.
    return [editor.add("Where", editor.add("IsNaN", own), own, ranked), places]


def _softplus(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's overflows from 89 on."""
    x = first_input(node)
    return [editor.add("Add", editor.add("Relu", x), editor.add("Softplus", editor.add("Neg", editor.add("Abs", x))))]


def _log_sum_exp(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's overflows, since it does not take the largest term out."""
    x, (axes,), attributes = first_input(node), optional_inputs(node, 1), attributes_of(node)
    if not is_float(x):
        return None
    top = editor.add("ReduceMax", x, axes, **attributes_of(node, "keepdims"))
    shift = editor.add("Where", editor.add("Less", editor.add("Abs", top), number(math.inf, x)), top, number(0, x))
    total = editor.add("ReduceLogSumExp", editor.add("Sub", x, shift), axes, **attributes)
    return [editor.add("Add", total, editor.add("ReduceMax", shift, axes, **attributes))]


def _normalized(editor: Editor, node: ir.Node) -> Outputs:
    """A row of zeros stays one, where IREE divides by its norm. Squares of halves would leave their range."""
    dtype, axis = dtype_of(first_input(node)), node.attributes.get_int("axis", -1)
    x = editor.cast(first_input(node), "float32" if dtype == "float16" else dtype)
    if node.attributes.get_int("p", 2) == 1:
        norm = editor.reduce("ReduceSum", editor.add("Abs", x), axis)
    else:
        norm = editor.add("Sqrt", editor.reduce("ReduceSum", editor.add("Mul", x, x), axis))
    y = editor.add("Where", editor.add("Equal", norm, number(0, x)), number(0, x), editor.add("Div", x, norm))
    return [editor.cast(y, dtype)]


def gemm_as_matmul(editor: Editor, node: ir.Node) -> ir.Value:
    def operand(position: int, attribute: str) -> ir.Value:
        (x,) = required_inputs(node, position)
        rank = len(editor.sizes(x))
        if rank == 1 or node.attributes.get_int(attribute, 0) == 0:
            return x
        return editor.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])

    def scaled(x: ir.Value, attribute: str) -> ir.Value:
        factor = node.attributes.get_float(attribute, 1.0)
        return x if factor == 1 else editor.add("Mul", x, number(factor, x))

    y = scaled(editor.add("MatMul", operand(0, "transA"), operand(1, "transB")), "alpha")
    (bias,), beta = optional_inputs(node, 2), node.attributes.get_float("beta", 1.0)
    return editor.add("Add", y, scaled(bias, "beta")) if bias and beta else y


def _gemm(editor: Editor, node: ir.Node) -> Outputs:
    """IREE takes only matrices, and ignores `alpha` where there is nothing to add."""
    if len(editor.sizes(first_input(node))) != 2:
        return [gemm_as_matmul(editor, node)]
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha == 1 or any(optional_inputs(node, 2)):
        return None
    y = editor.add("Gemm", *node.inputs, **attributes_of(node, "alpha"))
    return [editor.add("Mul", y, number(alpha, y))]


def _cast(editor: Editor, node: ir.Node) -> Outputs:
    """IREE converts a float to a signed integer of the same width, and to 8-bit floats only by a bare CastLike."""
    x, dtype = first_input(node), dtype_named_by(node, "to")
    if is_float(x) and dtype == "uint8":
        return [editor.cast(editor.cast(x, "int32"), dtype)]
    if not dtype.startswith("float8"):
        return None
    x, limit = editor.cast(x, "float32"), np.float32(largest(dtype))
    x = _clamped(editor, x, -limit, limit) if node.attributes.get_int("saturate", 1) else x
    return [editor.add("CastLike", x, np.zeros(1, dtype))]


def _unsigned_cast(editor: Editor, node: ir.Node) -> Outputs:
    """IREE has no cast to an unsigned integer of over 8 bits."""
    x, dtype = first_input(node), dtype_named_by(node, "to")
    if _WIDE_UNSIGNED.isdisjoint((dtype_of(x), dtype)) or not SIGNLESS.keys() >= {dtype_of(x), dtype}:
        return None
    old, new, shape = SIGNLESS[dtype_of(x)], SIGNLESS[dtype], editor.sizes(x)

    def body(fn: Function) -> Value:
        def converted(element: str, _: str) -> str:
            if dtype == "bool":
                return fn.scalar("is_set", f"arith.cmpi ne, {element}, {fn.constant(0, old)} : {old}")
            if old.is_float and dtype in _SIGNED:
                signed = SIGNLESS[_SIGNED[dtype]]
                return fn.convert(fn.scalar("whole", f"arith.fptosi {element} : {old} to {signed}"), signed, new)
            if old.is_float or new.is_float:
                return fn.scalar("number", f"arith.{'fptoui' if old.is_float else 'uitofp'} {element} : {old} to {new}")
            if old.bits < new.bits and not dtype_of(x).startswith("int"):
                return fn.scalar("wide", f"arith.extui {element} : {old} to {new}")
            return fn.convert(element, old, new)

        result = over(new, shape)
        operands = [(fn.arguments[0], over(old, shape)), (fn.empty(result.type), result)]
        return fn.generic("cast", result.loops, operands, converted)

    return [editor.add_function([x], shape, dtype, body)]


def _range(editor: Editor, node: ir.Node) -> Outputs:
    """IREE works out an open length in floats, and then fails on convolutions of that length."""
    start, limit, step = required_inputs(node)
    is_counted = all(editor.elements(value) is not None for value in node.inputs) and constant_of(step) is not None
    if editor.are_static(*node.outputs) or is_counted:  # `open_ops` takes the second kind
        return None
    span, stride = (editor.cast(value, "float32") for value in (editor.add("Sub", limit, start), step))
    count = editor.cast(editor.add("Relu", editor.add("Ceil", editor.add("Div", span, stride))), "int64")
    ones = editor.add("Expand", np.int32(1), editor.reshape(count, 1))
    numbers = editor.cast(editor.add("Sub", editor.add("CumSum", ones, np.int64(0)), np.int32(1)), dtype_of(start))
    return [editor.add("Add", editor.add("Mul", numbers, step), start)]


_REDUCING = "axes keepdims noop_with_empty_axes"
ARITHMETIC = {
    **dict.fromkeys(("Div", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), Expansion(_in_a_signed_type, "A B")),
    **dict.fromkeys(("ReduceMin", "ReduceMax"), Expansion(_in_a_signed_type, "data axes", _REDUCING)),
    "ReduceMean": Expansion(partial(_by_type, _mean), "data axes", _REDUCING),
    **dict.fromkeys(("ArgMin", "ArgMax"), Expansion(_in_a_signed_type, "data", "axis keepdims select_last_index")),
    **dict.fromkeys(("Min", "Max"), Expansion(partial(_by_type, _min_or_max), "data ...")),
    "Abs": Expansion(_in_a_signed_type, "X"),
    "Mod": Expansion(_in_a_signed_type, "A B", "fmod"),
    "TopK": Expansion(partial(_by_type, _top_k), "X K", "axis largest sorted", "Values Indices"),
    "Clip": Expansion(partial(_by_type, _clip), "input min max"),
    "Sign": Expansion(partial(_by_type, _sign), "input"),
    **dict.fromkeys(("Sin", "Cos"), Expansion(_wave, "input")),
    "Softplus": Expansion(_softplus, "X"),
    "ReduceLogSumExp": Expansion(_log_sum_exp, "data axes", _REDUCING),
    "LpNormalization": Expansion(_normalized, "input", "axis p"),
    "Gemm": Expansion(_gemm, "A B C", "alpha beta transA transB"),
    "Cast": Expansion(_cast, "input", "to saturate"),
    "Range": Expansion(_range, "start limit delta"),
}
UNSIGNED_CASTS = {"Cast": Expansion(_unsigned_cast, "input", "to saturate")}

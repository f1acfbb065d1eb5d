"""Writes ONNX's and Microsoft's quantized operators as float ops between DequantizeLinear and QuantizeLinear."""

from functools import partial
from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import Editor, Expansion, Operand, inputs_of
from tilegauge.frontends.onnx.inference import attributes_of

# Each takes an operand, its scale and its zero point, and then the result's scale and zero point.
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool")


def _real(editor: Editor, operand: str, scale: str, zero_point: str = "", axis: int = 1) -> str:
    return editor.add("DequantizeLinear", operand, scale, *filter(None, [zero_point]), axis=axis)


def _quantized(editor: Editor, value: str, scale: str, zero_point: str, like: str) -> list[Operand]:
    """Without a zero point, the result has the type of the value `like`."""
    zero = np.zeros((), editor.dtype(like) or "uint8")
    return [editor.add("QuantizeLinear", value, scale, zero_point or zero)]


def _bias(editor: Editor, bias: str, scale: str, weight_scale: str) -> str:
    scales = editor.constant(scale), editor.constant(weight_scale)
    if scales[0] is None or scales[1] is None:
        return editor.add("Mul", editor.cast(bias, "float32"), editor.add("Mul", scale, weight_scale))
    return _real(editor, bias, editor.named(scales[0] * scales[1]), axis=-1)


def _unary(op: str, editor: Editor, node: Any) -> list[Operand] | None:
    x, scale, zero_point, *result = inputs_of(node, 5)
    attributes = attributes_of(node)
    if attributes.pop("channels_last", 0):
        return None
    value = _real(editor, x, scale, zero_point)
    if attributes.pop("opset", 13) < 13:
        # Before opset 13, a softmax ran over all the axes from its own on.
        rows = editor.add("Flatten", value, axis=attributes.get("axis", 1))
        value = editor.add("Reshape", editor.add(op, rows, axis=-1), editor.add("Shape", value))
    else:
        value = editor.add(op, value, **attributes)
    return _quantized(editor, value, result[0], result[1], zero_point or x)


def _binary(op: str, editor: Editor, node: Any) -> list[Operand]:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs_of(node, 8)
    value = editor.add(op, _real(editor, a, a_scale, a_zero), _real(editor, b, b_scale, b_zero))
    return _quantized(editor, value, scale, zero_point, a_zero or a)


def _conv(editor: Editor, node: Any) -> list[Operand]:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, bias = inputs_of(node, 9)
    operands = [_real(editor, x, x_scale, x_zero), _real(editor, w, w_scale, w_zero, axis=0)]
    operands += [_bias(editor, bias, x_scale, w_scale)] if bias else []
    return _quantized(editor, editor.add("Conv", *operands, **attributes_of(node)), scale, zero_point, x)


def _matmul(editor: Editor, node: Any) -> list[Operand] | None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs_of(node, 8)
    if any(len(editor.shape(name) or ()) > 1 for name in (a_scale, b_scale, scale)):
        return None
    value = editor.add("MatMul", _real(editor, a, a_scale, a_zero, axis=-2), _real(editor, b, b_scale, b_zero, axis=-1))
    return _quantized(editor, value, scale, zero_point, a)


def _gemm(editor: Editor, node: Any) -> list[Operand]:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = inputs_of(node, 9)
    attributes = attributes_of(node)
    columns = 0 if attributes.get("transB") else 1
    operands = [_real(editor, a, a_scale, a_zero), _real(editor, b, b_scale, b_zero, axis=columns)]
    operands += [_bias(editor, bias, a_scale, b_scale)] if bias else []
    value = editor.add("Gemm", *operands, beta=attributes.get("alpha", 1.0), **attributes)
    return _quantized(editor, value, scale, zero_point, a) if scale else [value]


def _concat(editor: Editor, node: Any) -> list[Operand]:
    scale, zero_point, *rest = node.input
    parts = [_real(editor, rest[at], rest[at + 1], rest[at + 2]) for at in range(0, len(rest), 3)]
    return _quantized(editor, editor.add("Concat", *parts, **attributes_of(node)), scale, zero_point, rest[0])


def _where(editor: Editor, node: Any) -> list[Operand]:
    condition, x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = inputs_of(node, 9)
    value = editor.add("Where", condition, _real(editor, x, x_scale, x_zero), _real(editor, y, y_scale, y_zero))
    return _quantized(editor, value, scale, zero_point, x)


def _scaled_product(editor: Editor, operands: list[str], scales: tuple[str, str], bias: str) -> list[Operand]:
    sums = editor.cast(editor.add("MatMulInteger", *operands), "float32")
    value = editor.add("Mul", sums, editor.add("Mul", *scales))
    return [editor.add("Add", value, bias) if bias else value]


def _dynamic_matmul(editor: Editor, node: Any) -> list[Operand]:
    a, b, b_scale, b_zero, bias = inputs_of(node, 5)
    a, a_scale, a_zero = editor.add_with_outputs("DynamicQuantizeLinear", 3, a)
    return _scaled_product(editor, [a, b, a_zero, b_zero], (a_scale, b_scale), bias)


def _matmul_to_float(editor: Editor, node: Any) -> list[Operand]:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs_of(node, 7)
    return _scaled_product(editor, [a, b, a_zero, b_zero], (a_scale, b_scale), bias)


QOPERATORS: dict[str, Expansion] = {
    **{f"QLinear{op}": partial(_unary, op) for op in _UNARY},
    **{f"QLinear{op}": partial(_binary, op) for op in ("Add", "Mul")},
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
}

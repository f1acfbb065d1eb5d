"""Writes ONNX's and Microsoft's quantized operators as float ops between DequantizeLinear and QuantizeLinear.

Among a node's inputs, each quantized operand is followed by its scale and its zero point.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    MICROSOFT,
    Declined,
    attributes_of,
    constant_of,
    dtype_of,
    first_input,
    optional_inputs,
    required_inputs,
)
from tilegauge.ir.sizes import product


def _typed(editor: Editor, value: ir.Value, dtype: str, like: ir.Value) -> ir.Value:
    """Microsoft's ops take types that ONNX's own infer nothing for, at the model's opset."""
    editor.state(value, dtype, editor.sizes(like))
    return value


def _dequantized(editor: Editor, x: ir.Value, scale: Operand, zero_point: ir.Value | None, axis: int) -> ir.Value:
    scale = editor.value(scale)
    return _typed(editor, editor.add("DequantizeLinear", x, scale, zero_point, axis=axis), dtype_of(scale), x)


def _real(editor: Editor, node: ir.Node, at: int, axis: int = 1) -> ir.Value:
    """Returns the operand at that position among the inputs, in floats."""
    x, scale = required_inputs(node, at, at + 1)
    return _dequantized(editor, x, scale, optional_inputs(node, at + 2)[0], axis)


def _quantized(editor: Editor, node: ir.Node, value: ir.Value, at: int, like: int = 0) -> ir.Value:
    """The result's scale is the input at that position. Without a zero point, it has the type of the input `like`."""
    (scale, operand), (zero_point,) = required_inputs(node, at, like), optional_inputs(node, at + 1)
    return editor.add("QuantizeLinear", value, scale, zero_point or np.zeros((), dtype_of(operand)))


def _bias(editor: Editor, node: ir.Node, at: int) -> ir.Value | None:
    """The bias' scale is the product of those of the first two operands."""
    (bias,), scales = optional_inputs(node, at), required_inputs(node, 1, 4)
    if not bias:
        return None
    first, second = map(constant_of, scales)
    if first is None or second is None:
        return editor.add("Mul", editor.cast(bias, "float32"), editor.add("Mul", *scales))
    return _dequantized(editor, bias, first * second, None, axis=-1)


def _on_image(editor: Editor, node: ir.Node, op: str, others: list[ir.Value | None], result: int) -> Outputs:
    """Applies an op that has the channels first. The bytes are what is transposed, if the node has them last."""
    (x, scale), (zero_point,) = required_inputs(node, 0, 1), optional_inputs(node, 2)
    rank, is_last = len(editor.sizes(x)), node.attributes.get_int("channels_last", 0)
    x = editor.add("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]) if is_last else x
    y = editor.add(op, _dequantized(editor, x, scale, zero_point, 1), *others, **attributes_of(node, "channels_last"))
    y = _quantized(editor, node, y, result)
    return [editor.add("Transpose", y, perm=[0, *range(2, rank), 1]) if is_last else y]


def _unary(op: str, editor: Editor, node: ir.Node) -> Outputs:
    return _on_image(editor, node, op, [], 3)


def _conv(editor: Editor, node: ir.Node) -> Outputs:
    return _on_image(editor, node, "Conv", [_real(editor, node, 3, axis=0), _bias(editor, node, 8)], 6)


def _softmax(editor: Editor, node: ir.Node) -> Outputs:
    x, axis = _real(editor, node, 0), node.attributes.get_int("axis", -1)
    shape = editor.sizes(x)
    if node.attributes.get_int("opset", 13) < 13:  # a softmax then ran over all the axes from its own on
        x, axis = editor.reshape(x, *shape[:axis], product(shape[axis:])), -1
    weights = editor.reshape(editor.add("Softmax", x, axis=axis), *shape)
    # ONNX Runtime rounds the inverse of the result's scale down.
    (scale,), (zero_point,) = required_inputs(node, 3), optional_inputs(node, 4)
    steps = editor.add("Mul", weights, editor.add("Floor", editor.add("Div", np.float32(1), scale)))
    return [editor.add("QuantizeLinear", steps, np.float32(1), zero_point or np.zeros((), dtype_of(first_input(node))))]


def _binary(op: str, editor: Editor, node: ir.Node) -> Outputs:
    return [_quantized(editor, node, editor.add(op, _real(editor, node, 0), _real(editor, node, 3)), 6)]


def _matmul(editor: Editor, node: ir.Node) -> Outputs:
    if any(len(editor.sizes(scale)) > 1 for scale in required_inputs(node, 1, 4, 6)):
        raise Declined("has a scale of several axes, which is not supported")
    y = editor.add("MatMul", _real(editor, node, 0, axis=-2), _real(editor, node, 3, axis=-1))
    return [_quantized(editor, node, y, 6)]


def _gemm(editor: Editor, node: ir.Node) -> Outputs:
    columns, alpha = 0 if node.attributes.get_int("transB", 0) else 1, node.attributes.get_float("alpha", 1.0)
    operands = _real(editor, node, 0), _real(editor, node, 3, axis=columns), _bias(editor, node, 6)
    y = editor.add("Gemm", *operands, beta=alpha, **attributes_of(node))
    return [_quantized(editor, node, y, 7) if any(optional_inputs(node, 7)) else y]


def _concat(editor: Editor, node: ir.Node) -> Outputs:
    parts = [_real(editor, node, at) for at in range(2, len(node.inputs), 3)]
    return [_quantized(editor, node, editor.add("Concat", *parts, **attributes_of(node)), 0, like=2)]


def _where(editor: Editor, node: ir.Node) -> Outputs:
    y = editor.add("Where", first_input(node), _real(editor, node, 1), _real(editor, node, 4))
    return [_quantized(editor, node, y, 7, like=1)]


def _quantize(editor: Editor, node: ir.Node) -> Outputs:
    y = editor.add("QuantizeLinear", *node.inputs, **attributes_of(node))
    return [_typed(editor, y, dtype_of(optional_inputs(node, 2)[0]) or "uint8", first_input(node))]


def _dequantize(editor: Editor, node: ir.Node) -> Outputs:
    return [_real(editor, node, 0, node.attributes.get_int("axis", 1))]


def _scaled_product(
    editor: Editor, operands: list[ir.Value | None], scales: list[ir.Value], bias: ir.Value | None
) -> Outputs:
    sums = editor.cast(editor.add("MatMulInteger", *operands), "float32")
    y = editor.add("Mul", sums, editor.cast(editor.add("Mul", *scales), "float32"))
    y = editor.cast(y, dtype_of(scales[1]))
    return [editor.add("Add", y, bias) if bias else y]


def _dynamic_matmul(editor: Editor, node: ir.Node) -> Outputs:
    (a, b, b_scale), (b_zero, bias) = required_inputs(node, 0, 1, 2), optional_inputs(node, 3, 4)
    a, a_scale, a_zero = editor.add_with_outputs("DynamicQuantizeLinear", 3, a)
    return _scaled_product(editor, [a, b, a_zero, b_zero], [a_scale, b_scale], bias)


def _matmul_to_float(editor: Editor, node: ir.Node) -> Outputs:
    return _scaled_product(
        editor, optional_inputs(node, 0, 1, 4, 5), required_inputs(node, 2, 3), *optional_inputs(node, 6)
    )


_X, _A, _B = (f"{name} {name}_scale {name}_zero_point" for name in "XAB")
_Y = "Y_scale Y_zero_point"
_SLIDING = "auto_pad pads kernel_shape strides"
_MICROSOFTS = {
    "QLinearConv": Expansion(_conv, f"{_X} {_B} {_Y} bias", f"{_SLIDING} dilations group channels_last"),
    "QLinearSigmoid": Expansion(partial(_unary, "Sigmoid"), f"{_X} {_Y}"),
    "QLinearLeakyRelu": Expansion(partial(_unary, "LeakyRelu"), f"{_X} {_Y}", "alpha"),
    "QLinearGlobalAveragePool": Expansion(partial(_unary, "GlobalAveragePool"), f"{_X} {_Y}", "channels_last"),
    "QLinearAveragePool": Expansion(
        partial(_unary, "AveragePool"), f"{_X} {_Y}", f"{_SLIDING} ceil_mode count_include_pad channels_last"
    ),
    "QLinearSoftmax": Expansion(_softmax, f"{_X} {_Y}", "axis opset"),
    "QLinearAdd": Expansion(partial(_binary, "Add"), f"{_A} {_B} {_Y}"),
    "QLinearMul": Expansion(partial(_binary, "Mul"), f"{_A} {_B} {_Y}"),
    "QGemm": Expansion(_gemm, f"{_A} {_B} C {_Y}", "alpha transA transB"),
    "QLinearConcat": Expansion(_concat, f"{_Y} ...", "axis"),
    "QLinearWhere": Expansion(_where, f"condition {_A} {_B} {_Y}"),
    "QuantizeLinear": Expansion(_quantize, f"X {_Y}", "axis"),
    "DequantizeLinear": Expansion(_dequantize, _X, "axis"),
    "DynamicQuantizeMatMul": Expansion(_dynamic_matmul, f"A {_B} bias"),
    "MatMulIntegerToFloat": Expansion(_matmul_to_float, "A B a_scale b_scale a_zero_point b_zero_point bias"),
}
QOPERATORS = {
    "QLinearConv": Expansion(_conv, f"{_X} {_B} {_Y} bias", f"{_SLIDING} dilations group"),
    "QLinearMatMul": Expansion(_matmul, f"{_A} {_B} {_Y}"),
    **{f"{MICROSOFT}.{op}": expansion for op, expansion in _MICROSOFTS.items()},
}

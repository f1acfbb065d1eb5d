"""Writes ONNX's quantization to 8 and 16 bits in plain arithmetic. `ir/matching/quantized.py` finds the first.

IREE's own lowering of these ops reads scales back to the host, or leaves ops that no rewrite can look into. Here scales
and zero points stay tensors, so that layers which differ only in those share a rewrite.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    Declined,
    attributes_of,
    constant_of,
    dtype_named_by,
    dtype_of,
    first_input,
    largest,
    number,
    optional_inputs,
    producer_of,
    required_inputs,
)
from tilegauge.frontends.onnx.windows import evenly_padded, image_and_windows
from tilegauge.ir.sizes import fixed_shape, is_open, product

_BYTES = ("uint8", "int8")
_INTEGERS = (*_BYTES, "uint16", "int16")
_NIBBLES = ("uint4", "int4")
_ZERO, _ONE, _LEVELS = np.float32(0), np.float32(1), np.float32(255)
# Among a value's metadata: that it comes from a DequantizeLinear, however indirectly; for signed bytes, those plus 128.
_IS_DEQUANTIZED, _UNSIGNED = "tilegauge.is_dequantized", "tilegauge.unsigned"


def quantization_of(model: ir.Model) -> dict[str, Expansion]:
    """Returns the expansions, once it has marked the values that they need to tell apart."""
    for node in model.graph.all_nodes():
        if node.op_type == "DequantizeLinear" or any(value and _IS_DEQUANTIZED in value.meta for value in node.inputs):
            for value in node.outputs:
                value.meta[_IS_DEQUANTIZED] = True
    return _QUANTIZATION


def _is_plain(editor: Editor, node: ir.Node, floats: ir.Value) -> bool:
    """Says whether a QuantizeLinear or its inverse has scales in f32, for the whole tensor or along one axis."""
    (scale,) = required_inputs(node, 1)
    is_in_f32 = {dtype_of(floats), dtype_of(scale), dtype_named_by(node, "precision")} <= {"float32", ""}
    return len(editor.sizes(scale)) <= 1 and is_in_f32 and not node.attributes.get_int("block_size", 0)


def _left_to_iree(node: ir.Node) -> Outputs:
    for name, default in {"block_size": 0, "precision": 0, "saturate": 1}.items():
        if node.attributes.get_int(name, default) != default:
            raise Declined(f"has the attribute {name}, which is not supported with its inputs")
    return None


def _along(editor: Editor, value: ir.Value, trailing: int) -> Operand:
    """Returns a scale or a zero point as a scalar, or else shaped for an axis that so many others follow."""
    wanted = () if editor.sizes(value) in ((), (1,)) else (-1, *[1] * trailing)
    constant = constant_of(value)
    return editor.reshape(value, *wanted) if constant is None else constant.reshape(wanted)


def _parameters(editor: Editor, node: ir.Node) -> tuple[Operand, Operand | None]:
    """Returns the scale and the zero point."""
    (x, scale), (zero_point,) = required_inputs(node, 0, 1), optional_inputs(node, 2)
    rank = len(editor.sizes(x)) or 1
    trailing = rank - 1 - node.attributes.get_int("axis", 1) % rank
    return _along(editor, scale, trailing), _along(editor, zero_point, trailing) if zero_point else None


def _centred(editor: Editor, quantized: ir.Value, zero_point: Operand | None, dtype: str) -> ir.Value:
    value = editor.cast(quantized, dtype)
    if zero_point is None or _is_zero(zero_point):
        return value
    return editor.add("Sub", value, editor.cast(zero_point, dtype))


def _saturated(editor: Editor, value: ir.Value, dtype: str) -> ir.Value:
    """IREE converts a float to a signed integer, whatever the type, so the way to a byte leads through int32."""
    limits = np.iinfo(dtype)
    clipped = editor.add("Clip", value, np.float32(limits.min), np.float32(limits.max))
    return editor.cast(editor.cast(clipped, "int32"), dtype)


def _quantize_to_float(editor: Editor, node: ir.Node) -> Outputs:
    """Holds what is quantized to a float of eight bits within that type's range. IREE lets it overflow."""
    _left_to_iree(node)
    x, (scale, _) = first_input(node), _parameters(editor, node)
    limit = number(largest(dtype_of(node.outputs[0])), x)
    high = editor.add("Mul", editor.add("Abs", editor.cast(scale, dtype_of(x))), limit)
    within = editor.add("Min", high, editor.add("Max", editor.add("Neg", high), x))
    return [editor.add("QuantizeLinear", within, *node.inputs[1:], **attributes_of(node))]


def _quantize(editor: Editor, node: ir.Node) -> Outputs:
    value, dtype = first_input(node), dtype_of(node.outputs[0])
    if dtype.startswith("float8"):
        return _quantize_to_float(editor, node)
    if dtype not in _INTEGERS or not _is_plain(editor, node, value):
        return _left_to_iree(node)
    scale, zero_point = _parameters(editor, node)
    if dtype != "int8" or zero_point is None or isinstance(zero_point, ir.Value):
        return [_rounded(editor, value, scale, zero_point, dtype)]
    # Most CPUs multiply unsigned activations. The signed ones are dropped unless something else reads them.
    unsigned = node.outputs[0].meta[_UNSIGNED] = _rounded(editor, value, scale, _plus_128(zero_point), "uint8")
    return [editor.cast(editor.add("Sub", editor.cast(unsigned, "int32"), np.int32(128)), dtype)]


def _rounded(editor: Editor, value: ir.Value, scale: Operand, zero_point: Operand | None, dtype: str) -> ir.Value:
    if (joining := producer_of(value, "Concat")) and not isinstance(scale, ir.Value) and scale.ndim == 0:
        # Each part is then quantized by the dispatch that makes it, and only bytes are copied.
        parts = [_rounded(editor, part, scale, zero_point, dtype) for part in required_inputs(joining)]
        return editor.add("Concat", *parts, **attributes_of(joining))
    if _IS_DEQUANTIZED in value.meta and not isinstance(scale, ir.Value):
        value = editor.add("Mul", value, np.reciprocal(scale))  # as the integer kernels of other runtimes do
    else:
        value = editor.add("Div", value, scale)
    value = editor.add("Round", value)
    if zero_point is not None and not _is_zero(zero_point):
        value = editor.add("Add", value, editor.cast(zero_point, "float32"))
    return _saturated(editor, value, dtype)


def _dequantize(editor: Editor, node: ir.Node) -> Outputs:
    quantized = first_input(node)
    dtype = dtype_of(quantized)
    if dtype in _NIBBLES or (dtype in _BYTES and node.attributes.get_int("block_size")):
        return _dequantize_blocks(editor, node)
    if dtype not in (*_INTEGERS, "int32") or not _is_plain(editor, node, node.outputs[0]):
        return _left_to_iree(node)
    scale, zero_point = _parameters(editor, node)
    bias = constant_of(quantized) if dtype == "int32" else None
    if bias is not None and not isinstance(scale, ir.Value) and (zero_point is None or _is_zero(zero_point)):
        return [bias.astype(np.float32) * np.asarray(scale)]
    if _UNSIGNED in quantized.meta and zero_point is not None and not isinstance(zero_point, ir.Value):
        quantized, zero_point = quantized.meta[_UNSIGNED], _plus_128(zero_point)
    return [editor.add("Mul", _centred(editor, quantized, zero_point, "float32"), scale)]


def _dequantize_blocks(editor: Editor, node: ir.Node) -> Outputs:
    """Takes weights of four bits, which become bytes, and weights that have a scale for each block."""
    (codes, scale), (zeros,) = required_inputs(node, 0, 1), optional_inputs(node, 2)
    weights, zero_point = constant_of(codes), constant_of(zeros)
    if weights is None or (zeros and zero_point is None):
        return _left_to_iree(node)
    axis, size = node.attributes.get_int("axis", 1) % max(1, weights.ndim), node.attributes.get_int("block_size", 0)
    centred = weights.astype(np.int16)
    if zero_point is not None:
        spread = zero_point.repeat(size, axis).take(range(weights.shape[axis]), axis) if size else zero_point
        centred -= spread.astype(np.int16).reshape(spread.shape if size else (-1, *[1] * (weights.ndim - 1 - axis)))
    values = editor.cast(centred.astype(np.int8) if weights.dtype.name in _NIBBLES else centred, dtype_of(scale))
    scales: Operand
    if size:
        scales = editor.add("Gather", scale, np.arange(weights.shape[axis]) // size, axis=axis)
    else:
        scales = _along(editor, scale, weights.ndim - 1 - axis)
    return [editor.cast(editor.add("Mul", values, scales), dtype_of(node.outputs[0]))]


def _quantize_dynamically(editor: Editor, node: ir.Node) -> Outputs:
    value = first_input(node)
    least, most = _extreme(editor, "Min", value), _extreme(editor, "Max", value)
    step = editor.add("Div", editor.add("Sub", most, least), _LEVELS)
    scale = editor.add("Where", editor.add("Equal", most, least), _ONE, step)
    zero_point = _saturated(editor, editor.add("Round", editor.add("Div", editor.add("Neg", least), scale)), "uint8")
    return [_rounded(editor, value, scale, zero_point, "uint8"), scale, zero_point]


def _extreme(editor: Editor, op: str, value: ir.Value) -> ir.Value:
    """Returns the least or the greatest of the elements and 0. Each row is reduced first, which threads share."""
    rows = editor.reduce(f"Reduce{op}", value, keepdims=0)
    return editor.add(f"Reduce{op}", editor.add(op, rows, _ZERO), keepdims=0)


def _matmul(editor: Editor, node: ir.Node) -> Outputs:
    """IREE multiplies integers of open shape only in one batch, so several become one."""
    left, right = _factors(editor, node, trailing=(1, 0))
    shape = editor.sizes(node.outputs[0])
    if len(shape) <= 3 or editor.are_static(left, right) or min(len(editor.sizes(one)) for one in (left, right)) < 2:
        return [editor.add("MatMul", left, right)]

    def in_one_batch(factor: ir.Value) -> ir.Value:
        *batch, rows, columns = editor.sizes(factor)
        if not batch:
            return factor
        spread = editor.add("Expand", factor, integers(*shape[:-2], rows, columns))
        return editor.reshape(spread, product(shape[:-2]), rows, columns)

    return [editor.reshape(editor.add("MatMul", in_one_batch(left), in_one_batch(right)), *shape)]


def _conv(editor: Editor, node: ir.Node) -> Outputs:
    """ONNX has no Conv of integers, but IREE has."""
    image, kernel = map(editor.sizes, required_inputs(node, 0, 1))
    x, filters = _factors(editor, node, trailing=(0, len(kernel) - 1))
    x, windows = image_and_windows(editor, node, x, fixed_shape(kernel[2:]))
    x, pads = evenly_padded(editor, x, windows)
    y = editor.add("Conv", x, filters, **attributes_of(node, "auto_pad", "pads"), pads=pads)
    counts = (window.count for window in windows)
    editor.state(y, "int32", [image[0], kernel[0], *(None if is_open(count) else count for count in counts)])
    return [y]


def _factors(editor: Editor, node: ir.Node, trailing: tuple[int, int]) -> list[ir.Value]:
    """Returns an integer op's operands in int32, less their zero points. `trailing` is as for `_along`."""
    factors = []
    for operand, zeros, axes in zip(required_inputs(node, 0, 1), optional_inputs(node, 2, 3), trailing, strict=True):
        zero_point = _along(editor, zeros, axes) if zeros and len(editor.sizes(zeros)) <= 1 else zeros
        factors.append(_centred(editor, operand, zero_point, "int32"))
    return factors


def _pool(editor: Editor, node: ir.Node) -> Outputs:
    """IREE would compare unsigned bytes as signed ones."""
    x = first_input(node)
    if dtype_of(x) not in _BYTES:
        return None
    return [_saturated(editor, editor.add("MaxPool", editor.cast(x, "float32"), **attributes_of(node)), dtype_of(x))]


def _is_zero(zero_point: Operand) -> bool:
    return not isinstance(zero_point, ir.Value) and not np.any(zero_point)


def _plus_128(zero_point: Array | np.generic) -> Array:
    return (np.asarray(zero_point, np.int32) + 128).astype(np.uint8)


_SLIDING = "auto_pad pads kernel_shape strides dilations"
_QUANTIZATION = {
    "QuantizeLinear": Expansion(_quantize, "x y_scale y_zero_point", "axis block_size output_dtype precision saturate"),
    "DequantizeLinear": Expansion(_dequantize, "x x_scale x_zero_point", "axis block_size output_dtype"),
    "DynamicQuantizeLinear": Expansion(_quantize_dynamically, "x", outputs="y y_scale y_zero_point"),
    "MatMulInteger": Expansion(_matmul, "A B a_zero_point b_zero_point"),
    "ConvInteger": Expansion(_conv, "x w x_zero_point w_zero_point", f"{_SLIDING} group"),
    "MaxPool": Expansion(_pool, "X", f"{_SLIDING} ceil_mode storage_order"),
}

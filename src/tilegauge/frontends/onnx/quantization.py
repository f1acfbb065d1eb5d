"""Writes ONNX's 8-bit quantization in plain arithmetic, which `ir/quantized.py` recognises in linalg.

IREE's own lowering of these ops reads scales back to the host, or leaves ops that no rewrite can look into. Here scales
and zero points stay tensors, so that layers which differ only in those share a rewrite.
"""

from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import Editor, Operand, inputs_of
from tilegauge.frontends.onnx.inference import attributes_of

_BYTES = ("uint8", "int8")
_NIBBLES = ("uint4", "int4")
_ZERO, _ONE, _LEVELS = np.float32(0), np.float32(1), np.float32(255)


def expand_quantization(model: Any) -> None:
    """The model's types must have been inferred."""
    expander = _Expander(Editor(model))
    methods = {
        "QuantizeLinear": expander.quantize,
        "DequantizeLinear": expander.dequantize,
        "DynamicQuantizeLinear": expander.quantize_dynamically,
        "MatMulInteger": expander.matmul,
        "ConvInteger": expander.conv,
        "MaxPool": expander.pool,
    }
    expander.editor.expand({op: lambda _, node: methods[node.op_type](node) for op in methods})


class _Expander:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._dequantized: set[str] = set()  # the values that come from a DequantizeLinear, however indirectly
        for node in editor.nodes:
            if node.op_type == "DequantizeLinear" or self._dequantized.intersection(node.input):
                self._dequantized.update(node.output)
        self._unsigned: dict[str, str] = {}  # for signed bytes, the same plus 128

    def _is_taken(self, node: Any, quantized: str) -> bool:
        """Says whether a QuantizeLinear or its inverse has scales in f32, for the whole tensor or along one axis."""
        editor, attributes = self.editor, attributes_of(node)
        scale, has_rank = editor.shape(node.input[1]), editor.shape(quantized) is not None
        types = {editor.dtype(name) for name in (node.input[0], node.input[1], node.output[0]) if name != quantized}
        is_laid_out = scale is not None and (scale in ((), (1,)) or (len(scale) == 1 and has_rank))
        return is_laid_out and types <= {"float32", ""} and not attributes.get("block_size")

    def _along(self, name: str, trailing: int) -> Operand:
        """Returns a scale or a zero point as a scalar, or else shaped for an axis that so many others follow."""
        constant, shape = self.editor.constant(name), self.editor.shape(name)
        wanted = () if shape in ((), (1,)) else (-1, *[1] * trailing)
        if constant is not None:
            return constant.reshape(wanted)
        return (
            name
            if shape == () or (wanted and not trailing)
            else self.editor.add("Reshape", name, np.array(wanted, np.int64))
        )

    def _parameters(self, node: Any, quantized: str) -> tuple[Operand, Operand]:
        """Returns the scale and the zero point, which is an empty name if there is none."""
        _, scale, zero_point = inputs_of(node, 3)
        rank = len(self.editor.shape(quantized) or ()) or 1
        trailing = rank - 1 - attributes_of(node).get("axis", 1) % rank
        return self._along(scale, trailing), zero_point and self._along(zero_point, trailing)

    def _centred(self, quantized: str, zero_point: Operand, dtype: str) -> str:
        value = self.editor.cast(quantized, dtype)
        return value if _is_zero(zero_point) else self.editor.add("Sub", value, self.editor.cast(zero_point, dtype))

    def _saturated(self, value: str, dtype: str) -> str:
        """IREE converts a float to a signed integer, whatever the type, so the way to a byte leads through int32."""
        editor, limits = self.editor, np.iinfo(dtype)
        clipped = editor.add("Clip", value, np.float32(limits.min), np.float32(limits.max))
        return editor.cast(editor.cast(clipped, "int32"), dtype)

    def quantize(self, node: Any) -> list[Operand] | None:
        editor, (value, _, zero_name), (output,) = self.editor, inputs_of(node, 3), node.output
        dtype = editor.dtype(zero_name or output) or "uint8"
        if dtype not in _BYTES or not self._is_taken(node, output):
            return None
        scale, zero_point = self._parameters(node, output)
        if dtype == "uint8" or isinstance(zero_point, str):
            return [self._bytes(value, scale, zero_point, dtype)]
        # Most CPUs multiply unsigned activations. The signed ones are dropped unless something else reads them.
        self._unsigned[output] = self._bytes(value, scale, _plus_128(zero_point), "uint8")
        return [editor.cast(editor.add("Sub", editor.cast(self._unsigned[output], "int32"), np.int32(128)), dtype)]

    def _bytes(self, value: str, scale: Operand, zero_point: Operand, dtype: str) -> str:
        editor, producer = self.editor, self.editor.producers.get(value)
        if producer and producer.op_type == "Concat" and np.ndim(scale) == 0 and not isinstance(scale, str):
            # Each part is then quantized by the dispatch that makes it, and only bytes are copied.
            parts = [self._bytes(part, scale, zero_point, dtype) for part in producer.input]
            return editor.add("Concat", *parts, **attributes_of(producer))
        if value in self._dequantized and not isinstance(scale, str):
            value = editor.add("Mul", value, np.reciprocal(scale))  # as the integer kernels of other runtimes do
        else:
            value = editor.add("Div", value, scale)
        value = editor.add("Round", value)
        if not _is_zero(zero_point):
            value = editor.add("Add", value, editor.cast(zero_point, "float32"))
        return self._saturated(value, dtype)

    def dequantize(self, node: Any) -> list[Operand] | None:
        editor, quantized = self.editor, node.input[0]
        dtype = editor.dtype(quantized) or editor.dtype(inputs_of(node, 3)[2])
        if dtype in _NIBBLES or (dtype in _BYTES and attributes_of(node).get("block_size")):
            return self._dequantize_blocks(node)
        if dtype not in (*_BYTES, "int32") or not self._is_taken(node, quantized):
            return None
        scale, zero_point = self._parameters(node, quantized)
        bias = editor.constant(quantized) if dtype == "int32" else None
        if bias is not None and not isinstance(scale, str) and _is_zero(zero_point):
            return [bias.astype(np.float32) * np.asarray(scale)]
        if quantized in self._unsigned and not isinstance(zero_point, str):
            quantized, zero_point = self._unsigned[quantized], _plus_128(zero_point)
        return [editor.add("Mul", self._centred(quantized, zero_point, "float32"), scale)]

    def _dequantize_blocks(self, node: Any) -> list[Operand] | None:
        """Takes weights of four bits, which become bytes, and weights that have a scale for each block."""
        editor, attributes, (name, scale, zero_name) = self.editor, attributes_of(node), inputs_of(node, 3)
        weights, zero_point = editor.constant(name), editor.constant(zero_name)
        if weights is None or (zero_name and zero_point is None) or not editor.are_static(scale):
            return None
        axis, size = attributes.get("axis", 1) % max(1, weights.ndim), attributes.get("block_size")
        centred = weights.astype(np.int16)
        if zero_point is not None:
            spread = zero_point.repeat(size, axis).take(range(weights.shape[axis]), axis) if size else zero_point
            centred -= spread.astype(np.int16).reshape(spread.shape if size else (-1, *[1] * (weights.ndim - 1 - axis)))
        values = editor.cast(
            centred.astype(np.int8) if weights.dtype.name in _NIBBLES else centred, editor.dtype(scale)
        )
        if not size:
            return [editor.add("Mul", values, self._along(scale, weights.ndim - 1 - axis))]
        return [
            editor.add("Mul", values, editor.add("Gather", scale, np.arange(weights.shape[axis]) // size, axis=axis))
        ]

    def quantize_dynamically(self, node: Any) -> list[Operand]:
        editor, (value,) = self.editor, node.input
        least, most = self._extreme("Min", value), self._extreme("Max", value)
        step = editor.add("Div", editor.add("Sub", most, least), _LEVELS)
        scale = editor.add("Where", editor.add("Equal", most, least), _ONE, step)
        zero_point = self._saturated(editor.add("Round", editor.add("Div", editor.add("Neg", least), scale)), "uint8")
        return [self._bytes(value, scale, zero_point, "uint8"), scale, zero_point]

    def _extreme(self, op: str, value: str) -> str:
        """Returns the least or the greatest of the elements and 0. Each row is reduced first, which threads share."""
        editor = self.editor
        rows = editor.reduce_rows(f"Reduce{op}", value, keepdims=0)
        return editor.add(f"Reduce{op}", editor.add(op, rows, _ZERO), keepdims=0)

    def matmul(self, node: Any) -> list[Operand]:
        return [self.editor.add("MatMul", *self._factors(node, trailing=(1, 0)))]

    def conv(self, node: Any) -> list[Operand]:
        """ONNX has no Conv of integers, but IREE has."""
        filter_axes = len(self.editor.shape(node.input[1]) or ())
        return [self.editor.add("Conv", *self._factors(node, trailing=(0, filter_axes - 1)), **attributes_of(node))]

    def _factors(self, node: Any, trailing: tuple[int, int]) -> list[str]:
        """Returns an integer op's operands in int32, less their zero points. `trailing` is as for `_along`."""
        factors = []
        for at, name in enumerate(inputs_of(node, 4)[2:]):
            is_vector = name and len(self.editor.shape(name) or ()) <= 1
            factors.append(
                self._centred(node.input[at], self._along(name, trailing[at]) if is_vector else name, "int32")
            )
        return factors

    def pool(self, node: Any) -> list[Operand] | None:
        """IREE would compare unsigned bytes as signed ones."""
        editor, dtype = self.editor, self.editor.dtype(node.input[0])
        if dtype not in _BYTES or len(node.output) > 1:
            return None
        return [
            self._saturated(editor.add("MaxPool", editor.cast(node.input[0], "float32"), **attributes_of(node)), dtype)
        ]


def _is_zero(zero_point: Operand) -> bool:
    return not zero_point if isinstance(zero_point, str) else not np.any(zero_point)


def _plus_128(zero_point: Any) -> Any:
    return (np.asarray(zero_point, np.int32) + 128).astype(np.uint8)

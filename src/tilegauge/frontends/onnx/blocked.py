"""Writes a product with weights of a few bits, which have a scale for each block, as `ir/quantized.py` recognises it.

The weights stay packed as MatMulNBits has them. A blocked DequantizeLinear before a product is brought into that form.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor, Expansion, Operand, inputs_of, integers
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.frontends.onnx.open_ops import add_function
from tilegauge.ir import loops
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.marks import MAY_ROUND_ATTRIBUTE
from tilegauge.ir.sizes import ceil_div
from tilegauge.ir.types import ELEMENT_TYPES, F32

_IN_BYTES = 4  # the `accuracy_level` that lets activations be rounded to int8
_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_WHOLE_ROW_BLOCK = 128  # for weights that have one scale for each column


@dataclass(frozen=True)
class _Weights:
    """`codes` has the axes column, block and byte. The other two have a number for each column and block."""

    bits: int
    codes: str
    scales: str
    zero_points: Operand  # or one for all


def _product(editor: Editor, x: str, weights: _Weights, may_round: bool = False) -> Operand | None:
    columns, blocks, block_bytes = editor.sizes(weights.codes)
    *outer, depth = editor.sizes(x)
    dtype, size = editor.dtype(x), block_bytes * 8 // weights.bits
    x, scales = (one if editor.dtype(one) == "float32" else editor.cast(one, "float32") for one in (x, weights.scales))
    if depth != blocks * size:
        x = editor.add("Pad", x, integers(*[0] * (2 * len(outer) + 1), blocks * size - depth))
    rows = {f"row{axis}": extent for axis, extent in enumerate(outer)}
    extents = {**rows, "column": columns, "block": blocks, "member": size}

    def over(value: Value, *names: str) -> tuple[Value, loops.Operand]:
        return value, loops.Operand.over(value.type.dtype, extents, names[: len(value.type.shape)])

    def body(fn: Function) -> Value:
        activations, codes, scales, zero_points = fn.arguments
        codes, own = fn.bitcast(codes, ELEMENT_TYPES[f"i{weights.bits}"]), ("column", "block", "member")

        def decoded(code: str, scale: str, zero_point: str, _: str) -> str:
            if not zero_points.type.dtype.is_float:
                zero_point = fn.scalar("zero_point", f"arith.uitofp {zero_point} : i8 to f32")
            number = fn.scalar("number", f"arith.uitofp {code} : {codes.type.dtype} to f32")
            return fn.arithmetic("mul", fn.arithmetic("sub", number, zero_point, F32), scale, F32)

        def summed(left: str, right: str, total: str) -> str:
            return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, F32), F32)

        wide = fn.empty(loops.Operand.over(F32, extents, own).type)
        wide = fn.generic("weights", own, [over(one, *own) for one in (codes, scales, zero_points, wide)], decoded)
        start = fn.zeros(loops.Operand.over(F32, extents, [*rows, "column"]).type)
        tall = over(fn.regroup(activations, [*outer, blocks, size]), *rows, "block", "member")
        operands = [tall, over(wide, *own), over(start, *rows, "column")]
        return fn.generic("product", list(extents), operands, summed, MAY_ROUND_ATTRIBUTE if may_round else "")

    outputs = add_function(editor, [x, weights.codes, scales, weights.zero_points], (), "float32", body)
    if not outputs:
        return None
    return outputs[0] if dtype == "float32" else editor.cast(outputs[0], dtype)


def _shaped(editor: Editor, name: str, *shape: int) -> str:
    return name if editor.sizes(name) == shape else editor.reshape(name, *shape)


def _unpacked(editor: Editor, name: str, bits: int, columns: int, blocks: int) -> str:
    """Returns a byte for each zero point. Those of a column fill whole bytes."""
    packed = editor.cast(editor.reshape(name, columns, -1, 1), "int32")
    places = editor.add("Div", packed, (1 << np.arange(0, 8, bits)).astype(np.int32))
    numbers = editor.reshape(editor.add("Mod", places, np.int32(1 << bits)), columns, -1)
    return editor.cast(editor.slice(numbers, 1, 0, blocks), "uint8")


def _n_bits(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, (x, codes, scales, zeros, order, bias) = attributes_of(node), inputs_of(node, 6)
    bits, size, columns = attributes.get("bits", 4), attributes["block_size"], attributes["N"]
    if order or bits not in (2, 4, 8) or not editor.are_known(x) or not editor.are_static(codes, scales, zeros):
        return None
    blocks = ceil_div(attributes["K"], size)
    zero_points: Operand = np.uint8(1 << bits - 1)
    if zeros and editor.dtype(zeros) == "uint8":
        zero_points = _unpacked(editor, zeros, bits, columns, blocks)
    elif zeros:
        zero_points = editor.cast(_shaped(editor, zeros, columns, blocks), "float32")
    codes, scales = _shaped(editor, codes, columns, blocks, size * bits // 8), _shaped(editor, scales, columns, blocks)
    y = _product(editor, x, _Weights(bits, codes, scales, zero_points), attributes.get("accuracy_level") == _IN_BYTES)
    return None if y is None else [editor.add("Add", y, bias) if bias else y]


def _repacked(editor: Editor, name: str, is_transposed: bool) -> _Weights | None:
    """Takes the right operand of a product, if it is a constant that is dequantized in blocks along the sum."""
    node = editor.producers.get(name)
    if node and node.op_type == "Transpose" and attributes_of(node).get("perm", [1, 0]) == [1, 0]:
        return _repacked(editor, node.input[0], not is_transposed)
    if node and node.op_type == "Identity":
        return _repacked(editor, node.input[0], is_transposed)
    if not node or node.op_type != "DequantizeLinear" or editor.dtype(node.input[0]) not in _BITS:
        return None
    attributes, dtype = attributes_of(node), editor.dtype(node.input[0])
    bits, size, (codes, scales, zeros) = (
        _BITS[dtype],
        attributes.get("block_size"),
        map(editor.constant, inputs_of(node, 3)),
    )
    if codes is None or codes.ndim != 2 or scales is None or (zeros is None and any(node.input[2:])):
        return None
    is_along_sum = attributes.get("axis", 1) % 2 == is_transposed
    if not (is_along_sum and size % 8 == 0 if size else bits == 4 and (scales.size == 1 or not is_along_sum)):
        return None
    codes, size = codes if is_transposed else codes.T, size or _WHOLE_ROW_BLOCK
    shape, middle = (len(codes), ceil_div(codes.shape[1], size)), 0 if dtype.startswith("u") else 1 << bits - 1

    def by_block(table: Array) -> Array:
        return np.broadcast_to(table.reshape(-1, 1) if table.ndim < 2 else table if is_transposed else table.T, shape)

    def unsigned(table: Array) -> Array:
        return (table.astype(np.int16) + middle).astype(np.uint8)

    packed = np.pad(unsigned(codes), [(0, 0), (0, -codes.shape[1] % size)]).reshape(*shape, size)
    packed = packed[..., ::2] | packed[..., 1::2] << 4 if bits == 4 else packed
    zero_points = np.uint8(middle) if zeros is None or not zeros.astype(np.int16).any() else unsigned(by_block(zeros))
    return _Weights(bits, editor.named(packed), editor.named(by_block(scales).astype(np.float32)), zero_points)


def _matmul(editor: Editor, node: Any) -> list[Operand] | None:
    """Takes a Gemm too, unless that scales or transposes its left operand."""
    attributes, (x, name, bias) = attributes_of(node), inputs_of(node, 3)
    is_plain = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
    weights = _repacked(editor, name, bool(attributes.get("transB"))) if is_plain and editor.are_known(x) else None
    y = _product(editor, x, weights) if weights else None
    return None if y is None else [editor.add("Add", y, bias) if bias else y]


N_BITS: dict[str, Expansion] = {"MatMulNBits": _n_bits}
DEQUANTIZED_PRODUCTS: dict[str, Expansion] = dict.fromkeys(("MatMul", "Gemm"), _matmul)

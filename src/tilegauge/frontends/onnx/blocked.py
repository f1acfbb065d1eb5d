"""Writes a product with weights of a few bits and a scale for each block, as `ir/matching/quantized.py` finds it.

The weights stay packed as MatMulNBits has them. A blocked DequantizeLinear before a product is brought into that form.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    MICROSOFT,
    Declined,
    constant_of,
    dtype_of,
    first_input,
    optional_inputs,
    producer_of,
    required_inputs,
)
from tilegauge.ir import loops
from tilegauge.ir.marks import MAY_ROUND_ATTRIBUTE
from tilegauge.ir.sizes import Size, ceil_div, fixed, fixed_shape, product
from tilegauge.ir.types import ELEMENT_TYPES, F32
from tilegauge.ir.writing.emit import Function, Value

_IN_BYTES = 4  # the `accuracy_level` that lets activations be rounded to int8
_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_WHOLE_ROW_BLOCK = 128  # for weights that have one scale for each column


@dataclass(frozen=True)
class _Weights:
    """`codes` has the axes column, block and byte. The other two have a number for each column and block."""

    bits: int
    depth: int  # of the sum, which the last block may reach past
    codes: ir.Value
    scales: ir.Value
    zero_points: Operand  # or one for all


def _product(editor: Editor, x: ir.Value, weights: _Weights, bias: ir.Value | None, may_round: bool = False) -> Outputs:
    columns, blocks, block_bytes = fixed_shape(editor.sizes(weights.codes))
    *outer, _ = editor.sizes(x)
    dtype, size = dtype_of(x), block_bytes * 8 // weights.bits
    editor.demands.require_equal(editor.sizes(x)[-1], weights.depth)
    x, scales = (editor.cast(one, "float32") for one in (x, weights.scales))
    x = editor.pad(x, {len(outer): (0, blocks * size - weights.depth)})
    rows = {f"row{axis}": extent for axis, extent in enumerate(outer)}
    extents = {**rows, "column": columns, "block": blocks, "member": size}

    def over(value: Value, *names: str) -> tuple[Value, loops.Operand]:
        return value, loops.Operand.over(value.type.dtype, extents, names[: len(value.type.shape)])

    def body(fn: Function) -> Value:
        activations, codes, scales, zero_points = fn.arguments[:4]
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
        whole_blocks = fn.regroup(fn.cast(activations, [*outer, blocks * size]), [*outer, blocks, size])
        operands = [over(whole_blocks, *rows, "block", "member"), over(wide, *own), over(start, *rows, "column")]
        return fn.generic("product", list(extents), operands, summed, MAY_ROUND_ATTRIBUTE if may_round else "")

    y = editor.add_function([x, weights.codes, scales, weights.zero_points], (*outer, columns), "float32", body)
    y = editor.cast(y, dtype)
    return [editor.add("Add", y, bias) if bias else y]


def _unpacked(editor: Editor, zeros: ir.Value, bits: int, columns: Size, blocks: int) -> ir.Value:
    """Returns a byte for each zero point, or each code. Those of a column fill whole bytes."""
    packed = editor.cast(editor.reshape(zeros, columns, -1, 1), "int32")
    places = editor.add("Div", packed, (1 << np.arange(0, 8, bits)).astype(np.int32))
    numbers = editor.reshape(editor.add("Mod", places, np.int32(1 << bits)), columns, -1)
    return editor.cast(editor.slice(numbers, 1, 0, blocks), "uint8")


def _n_bits(editor: Editor, node: ir.Node) -> Outputs:
    (x, codes, scales), (zeros, bias) = required_inputs(node, 0, 1, 2), optional_inputs(node, 3, 5)
    depth, columns, size = (node.attributes[name].as_int() for name in ("K", "N", "block_size"))
    bits, blocks = node.attributes.get_int("bits", 4), ceil_div(depth, size)
    if bits not in (2, 4, 8):
        raise Declined(f"has the attribute bits={bits}, which is not supported")
    zero_points: Operand = np.uint8(1 << bits - 1)
    if zeros and dtype_of(zeros) == "uint8":
        zero_points = _unpacked(editor, zeros, bits, columns, blocks)
    elif zeros:
        zero_points = editor.cast(editor.reshape(zeros, columns, blocks), "float32")
    codes, scales = editor.reshape(codes, columns, blocks, size * bits // 8), editor.reshape(scales, columns, blocks)
    may_round = node.attributes.get_int("accuracy_level") == _IN_BYTES
    return _product(editor, x, _Weights(bits, depth, codes, scales, zero_points), bias, may_round)


def _gather_blocks(editor: Editor, node: ir.Node) -> Outputs:
    """Takes a table of rows, of which only those that are looked up are decoded. An id outside it is refused."""
    (table, ids, scales), (zeros,), attributes = (
        required_inputs(node, 0, 1, 2),
        optional_inputs(node, 3),
        node.attributes,
    )
    dtype, size = dtype_of(table), attributes.get_int("block_size", 128)
    axes = attributes.get_int("gather_axis", 0), attributes.get_int("quantize_axis", 1)
    if len(editor.sizes(table)) != 2 or [axis % 2 for axis in axes] != [0, 1]:
        raise Declined("gathers other than the rows of a table with blocks along them, which is not supported")
    if dtype not in ("uint8", "int4", "uint4") or (bits := attributes.get_int("bits", 4)) not in (2, 4, 8):
        raise Declined(f"has a table of {dtype}, or a number of bits, that is not supported")
    width, blocks = editor.sizes(table)[1], fixed(editor.sizes(scales)[1])
    count, middle = product(editor.sizes(ids)), 0 if dtype == "uint4" else 1 << bits - 1
    width = fixed(width * 8 // bits if dtype == "uint8" else width)
    editor.demands.require_equal(blocks, ceil_div(width, size))

    def looked_up(value: ir.Value, columns: int) -> ir.Value:
        rows = editor.add("Gather", value if dtype == "uint8" else _in_bytes(editor, value), editor.reshape(ids, count))
        return editor.cast(_unpacked(editor, rows, bits, count, columns), "float32")

    codes = editor.pad(looked_up(table, width), {1: (0, blocks * size - width)})
    zero_points = editor.reshape(looked_up(zeros, blocks), count, blocks, 1) if zeros else np.float32(middle)
    own_scales = editor.reshape(editor.cast(editor.add("Gather", scales, ids), "float32"), count, blocks, 1)
    rows = editor.add("Mul", editor.add("Sub", editor.reshape(codes, count, blocks, size), zero_points), own_scales)
    rows = editor.slice(editor.reshape(rows, count, blocks * size), 1, 0, width)
    return [editor.cast(editor.reshape(rows, *editor.sizes(ids), width), dtype_of(scales))]


def _in_bytes(editor: Editor, value: ir.Value) -> ir.Value:
    """Returns a constant of 4-bit integers two to a byte, with 8 added to signed ones."""
    if (codes := constant_of(value)) is None:
        raise Declined(f"has {value.name} in 4 bits and not as a constant, which is not supported")
    codes = (codes.astype(np.int8) + 8 * (dtype_of(value) == "int4")).astype(np.uint8)
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return editor.value(codes[:, ::2] | codes[:, 1::2] << 4)


def _repacked(editor: Editor, value: ir.Value, is_transposed: bool) -> _Weights | None:
    """Takes the right operand of a product, if it is a constant that is dequantized in blocks along the sum."""
    if (node := producer_of(value, "Transpose")) and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]:
        return _repacked(editor, first_input(node), not is_transposed)
    if node := producer_of(value, "Identity"):
        return _repacked(editor, first_input(node), is_transposed)
    if not (node := producer_of(value, "DequantizeLinear")) or (dtype := dtype_of(first_input(node))) not in _BITS:
        return None
    bits, size = _BITS[dtype], node.attributes.get_int("block_size", 0)
    if bits == 8 and not size:
        return None
    codes, scales, zeros = map(constant_of, optional_inputs(node, 0, 1, 2))
    if codes is None or codes.ndim != 2 or scales is None or (zeros is None and any(node.inputs[2:])):
        return None
    is_along_sum = node.attributes.get_int("axis", 1) % 2 == is_transposed
    if not (is_along_sum and size % 8 == 0 if size else scales.size == 1 or not is_along_sum):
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
    table = editor.value(by_block(scales).astype(np.float32))
    return _Weights(bits, codes.shape[1], editor.value(packed), table, zero_points)


def _matmul(editor: Editor, node: ir.Node) -> Outputs:
    """Takes a Gemm too, unless that scales or transposes its left operand."""
    attributes, (x, right), (bias,) = node.attributes, required_inputs(node, 0, 1), optional_inputs(node, 2)
    if any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")) or attributes.get_int("transA"):
        return None
    weights = _repacked(editor, right, bool(attributes.get_int("transB", 0)))
    return _product(editor, x, weights, bias) if weights else None


N_BITS = {
    f"{MICROSOFT}.MatMulNBits": Expansion(
        _n_bits, "A B scales zero_points - bias", "K N bits block_size accuracy_level", defaults={"weight_prepacked": 0}
    ),
    f"{MICROSOFT}.GatherBlockQuantized": Expansion(
        _gather_blocks, "data indices scales zero_points", "bits block_size gather_axis quantize_axis"
    ),
}
DEQUANTIZED_PRODUCTS = {
    "MatMul": Expansion(_matmul, "A B"),
    "Gemm": Expansion(_matmul, "A B C", "alpha beta transA transB"),
}

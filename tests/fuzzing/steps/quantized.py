"""Quantized ops: QDQ, QOperator, dynamic, and weights of a few bits."""

import math

import ml_dtypes
import numpy as np

from fuzzing.graph import fixed, require
from fuzzing.steps.products import filters, image, window


def _byte_type(g):
    return (
        g.last.dtype if g.last and g.last.dtype in (np.uint8, np.int8) else np.dtype(g.pick("uint8", "uint8", "int8"))
    )


def _encoding(g, dtype, scale=0.03, count=None):
    """Returns a scale near this one, and a zero point: for the tensor, or for `count` channels."""
    middle, shape = 128 if dtype == np.uint8 else 0, [count] if count else []
    zero = middle + g.pick(0, 0, g.between(-20, 20), -128)
    return g.constant(scale * g.rng.uniform(0.7, 1.4, shape), np.float32), g.constant(np.full(shape, zero), dtype)


def _weights(g, shape, depth, channels, dtype=None):
    """Returns bytes, their scale and their zero point. They have seven bits, so that no CPU's sums saturate."""
    dtype, count = np.dtype(dtype or g.pick("int8", "int8", "uint8")), g.pick(None, channels)
    middle = 64 if dtype == np.uint8 else 0
    codes = g.constant(middle + g.rng.integers(-63, 64, tuple(map(fixed, shape))), dtype)
    scales = g.rng.uniform(0.7, 1.4, [count] if count else []) / (36 * math.sqrt(depth))
    zero = np.full(scales.shape, middle + g.pick(0, 0, 0, 3))
    return codes, g.constant(scales, np.float32), g.constant(zero, dtype)


def _rounded(g, x, dtype=None):
    encoding = _encoding(g, dtype or _byte_type(g))
    return g.add("DequantizeLinear", g.add("QuantizeLinear", x, *encoding), *encoding)


def quantize(g):
    x, dtype = g.tensor(dtype=np.float32), _byte_type(g)
    axis = g.axis(x)
    attributes = g.some(0.3, axis=axis)
    scale, zero = _encoding(g, dtype, count=fixed(x.shape[axis]) if attributes else None)
    operands = (scale,) if g.chance(0.1) else (scale, zero)
    codes = g.add("QuantizeLinear", x, *operands, **attributes)
    return g.add("DequantizeLinear", codes, *operands, **attributes) if g.chance(0.6) else codes


def dequantize(g):
    dtype = _byte_type(g)
    return g.add("DequantizeLinear", g.tensor(kinds="iu", dtype=dtype), *_encoding(g, dtype))


def qdq_layer(g):
    dtype = _byte_type(g)
    if g.chance():
        x, columns = g.tensor(dtype=np.float32), g.width()
        weights = _weights(g, [x.shape[-1], columns], fixed(x.shape[-1]), columns)
        y = g.add("MatMul", _rounded(g, x, dtype), g.add("DequantizeLinear", *weights, axis=1))
    else:
        x = image(g, dtype=np.float32)
        attributes = window(g, x)
        shape, groups = filters(g, x, attributes["kernel_shape"])
        weights = g.add("DequantizeLinear", *_weights(g, shape, math.prod(shape[1:]), shape[0]), axis=0)
        bias = g.optional(g.add, "DequantizeLinear", g.weights(shape[0], dtype=np.int32), np.float32(1e-3))
        y = g.add("Conv", _rounded(g, x, dtype), weights, bias, group=groups, **attributes)
    return _rounded(g, g.add("Relu", y) if g.chance(0.3) else y, dtype)


def qlinear_conv(g):
    dtype = _byte_type(g)
    x = image(g, dtype=dtype)
    attributes = window(g, x)
    shape, attributes["group"] = filters(g, x, attributes["kernel_shape"])
    weights = _weights(g, shape, math.prod(shape[1:]), shape[0])
    operands = (
        *_encoding(g, dtype),
        *weights,
        *_encoding(g, dtype, 0.06),
        g.optional(g.weights, shape[0], dtype=np.int32),
    )
    if g.chance(0.25):
        return g.add("ms.QLinearConv", _channels_last(g, x), *operands, channels_last=1, **attributes)
    return g.add("QLinearConv", x, *operands, **attributes)


def _channels_last(g, x):
    return g.add("Transpose", x, perm=[0, *range(2, x.rank), 1])


def qlinear_matmul(g):
    dtype, columns = _byte_type(g), g.width()
    if g.chance():
        x = g.tensor(2, "iu", dtype)
        weights = _weights(g, [x.shape[-1], columns], fixed(x.shape[-1]), columns)
        return g.add("QLinearMatMul", x, *_encoding(g, dtype), *weights, *_encoding(g, dtype, 0.06))
    x, attributes = g.operand(g.size(), g.width(), dtype=dtype), g.some(transB=1, alpha=0.5) | g.some(0.15, transA=1)
    depth = fixed(x.shape[0 if "transA" in attributes else 1])
    weights = _weights(g, [depth, columns][:: -1 if "transB" in attributes else 1], depth, columns)
    bias, result = g.optional(g.weights, columns, dtype=np.int32), g.optional(_encoding, g, dtype, 0.06, share=0.7)
    return g.add("ms.QGemm", x, *_encoding(g, dtype), *weights, bias, *(result or ()), **attributes)


def qlinear_elementwise(g):
    dtype, op = _byte_type(g), g.pick("Add", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where")
    x = g.tensor(kinds="iu", dtype=dtype)
    first, result = (x, *_encoding(g, dtype)), _encoding(g, dtype, 0.05)
    if op in ("Sigmoid", "Softmax"):
        result = np.float32(1 / 256), g.constant(np.iinfo(dtype).min, dtype)
    if op in ("Sigmoid", "LeakyRelu", "Softmax"):
        attributes = {"LeakyRelu": {"alpha": 0.2}, "Softmax": {"opset": g.pick(11, 13), **g.some(0.6, axis=g.axis(x))}}
        return g.add(f"ms.QLinear{op}", *first, *result, **attributes.get(op, {}))
    second = g.input(x.shape if op == "Concat" else x.shape[g.between(0, x.rank) :], dtype), *_encoding(g, dtype)
    if op == "Concat":
        return g.add("ms.QLinearConcat", *result, *first, *second, axis=g.axis(x))
    condition = [g.input(x.shape, bool)] if op == "Where" else []
    return g.add(f"ms.QLinear{op}", *condition, *first, *second, *result)


def qlinear_pool(g):
    dtype = _byte_type(g)
    x, op, attributes = image(g, dtype=dtype), g.pick("AveragePool", "GlobalAveragePool"), g.some(0.3, channels_last=1)
    if op == "AveragePool":
        attributes |= window(g, x, may_dilate=False) | g.some(0.3, count_include_pad=1, ceil_mode=1)
    x = _channels_last(g, x) if "channels_last" in attributes else x
    return g.add(f"ms.QLinear{op}", x, *_encoding(g, dtype), *_encoding(g, dtype), **attributes)


def integer_product(g):
    x_zero = g.optional(g.constant, g.between(0, 255), np.uint8, share=0.8)
    if g.chance():
        x, columns = g.tensor(2, "u", np.uint8), g.width()
        codes, scale, zero = _weights(g, [x.shape[-1], columns], fixed(x.shape[-1]), columns)
        if g.chance():
            return g.add("MatMulInteger", x, codes, x_zero, g.pick(zero, None))
        bias = g.optional(g.weights, columns, dtype=np.float32)
        return g.add("ms.MatMulIntegerToFloat", x, codes, np.float32(0.02), scale, x_zero, g.pick(zero, None), bias)
    x = image(g, dtype=np.uint8)
    attributes = window(g, x)
    shape, groups = filters(g, x, attributes["kernel_shape"])
    codes, _, zero = _weights(g, shape, 1, None)
    return g.add("ConvInteger", x, codes, x_zero, g.pick(zero, None), group=groups, **attributes)


def dynamic_matmul(g):
    x, columns = g.tensor(2, dtype=np.float32), g.width()
    codes, scale, zero = _weights(g, [x.shape[-1], columns], fixed(x.shape[-1]), columns)
    if g.chance():
        bias = g.optional(g.weights, columns, dtype=np.float32)
        return g.add("ms.DynamicQuantizeMatMul", x, codes, scale, g.pick(zero, None), bias)
    quantized, own_scale, own_zero = g.add_with_outputs("DynamicQuantizeLinear", [True] * 3, x)
    sums = g.add("Cast", g.add("MatMulInteger", quantized, codes, own_zero, zero), to=1)
    return g.add("Mul", sums, g.add("Mul", own_scale, scale))


def _long_rows(g):
    x = g.operand(*[g.size(most=3)] * g.chance(), g.size(), g.pick(16, 32, 40, 64, 96, 130))
    return x, fixed(x.shape[-1]), g.width()


def few_bits(g):
    (x, depth, columns), bits, size = _long_rows(g), g.pick(2, 4, 4, 4, 8), g.pick(16, 32, 32, 64, 128)
    blocks = math.ceil(depth / size)
    codes = g.weights(columns, blocks, size * bits // 8, dtype=np.uint8)
    scales = g.rng.uniform(-1, 1, g.pick([columns, blocks], [columns * blocks])) / 2**bits
    zeros = g.pick(None, None, "packed", "packed", "floats")
    if zeros == "packed":
        zeros = g.weights(columns, math.ceil(blocks * bits / 8), dtype=np.uint8)
    elif zeros:
        zeros = g.constant(g.rng.uniform(0, 2**bits, scales.shape), x.dtype)
    operands = codes, g.constant(scales, x.dtype), zeros, None, g.optional(g.weights, columns, share=0.3)
    attributes = g.some(accuracy_level=g.pick(1, 4, 4))
    return g.add("ms.MatMulNBits", x, *operands, K=depth, N=columns, bits=bits, block_size=size, **attributes)


def blocked_weights(g):
    require(g.opset >= 21)
    (x, depth, columns), size = _long_rows(g), g.pick(8, 16, 32)
    dtype = g.pick(ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)
    limits, is_transposed = ml_dtypes.iinfo(dtype), g.chance(0.3)
    order = -1 if is_transposed else 1
    shape, blocks = [depth, columns][::order], [math.ceil(depth / size), columns][::order]

    def codes(shape):
        return g.constant(g.rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype))

    scales = g.constant(g.rng.uniform(0.2, 1, blocks) / limits.max, x.dtype)
    operands = codes(shape), scales, g.optional(codes, blocks)
    weights = g.add("DequantizeLinear", *operands, axis=int(is_transposed), block_size=size)
    if x.rank == 2 and g.chance():
        return g.add("Gemm", x, weights, g.optional(g.weights, columns), transB=int(is_transposed))
    return g.add("MatMul", x, g.add("Transpose", weights) if is_transposed else weights)

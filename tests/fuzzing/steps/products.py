"""Matmuls, convolutions and pools."""

import math

import numpy as np

from fuzzing.graph import fixed, require


def _right_operand(g, *shape, depth):
    if all(isinstance(size, int) for size in shape) and g.chance(0.7):
        return g.weights(*shape, depth=fixed(depth))
    return g.viewed_input(shape)


def matmul(g):
    x = g.tensor(dtype=g.floats)
    depth = g.total(x.shape[-1]) if g.chance(0.2) else x.shape[-1]
    batch = [g.pick(size, size, 1) for size in x.shape[:-2]] if g.chance(0.3) else []
    columns = [] if not batch and g.chance(0.1) else [g.size() if g.chance(0.3) else g.width()]
    return g.add("MatMul", x, _right_operand(g, *batch, depth, *columns, depth=depth))


def long_matmul(g):
    """A few results with long sums."""
    depth = g.size(200, 700)
    x = g.operand(g.size(most=3), depth)
    return g.add("MatMul", x, _right_operand(g, x.shape[1], g.pick(1, 2, 7, 16), depth=x.shape[1]))


def gemm(g):
    attributes = g.some(transA=1, transB=1, alpha=0.5, beta=-2.0)
    x = g.operand(*[g.size(), g.width()][:: -1 if "transA" in attributes else 1])
    (rows, depth), columns = x.shape[:: -1 if "transA" in attributes else 1], g.width()
    weights = _right_operand(g, *[depth, columns][:: -1 if "transB" in attributes else 1], depth=depth)
    bias = g.pick([columns], [columns], [], [1, columns], [rows, 1], [rows, columns])
    return g.add("Gemm", x, weights, g.optional(_right_operand, g, *bias, depth=1, share=0.8), **attributes)


def fused_matmul(g):
    attributes = g.some(transA=1, transB=1, alpha=0.25) | g.some(0.2, transBatchA=1, transBatchB=1)
    x = g.operand(g.size(most=4), g.size(), g.width())
    batch, *matrix = [x.shape[at] for at in ((1, 0, 2) if "transBatchA" in attributes else (0, 1, 2))]
    shape = [batch, *[matrix[0 if "transA" in attributes else 1], g.width()][:: -1 if "transB" in attributes else 1]]
    shape = [shape[at] for at in ((1, 0, 2) if "transBatchB" in attributes else (0, 1, 2))]
    return g.add("ms.FusedMatMul", x, g.input(shape), **attributes)


def einsum(g):
    x = g.operand(g.size(most=3), g.size(), g.width())
    sizes = dict(zip("bik", x.shape, strict=True)) | {"j": g.width()}
    right, result = g.pick(("kj", "bij"), ("bjk", "bij"), ("bkj", "bji"), ("bik", "bi"), ("ij", "bkj"))
    return g.add("Einsum", x, g.input([sizes[letter] for letter in right]), equation=f"bik,{right}->{result}")


def image(g, channels=None, dtype=None, spatial=None):
    spatial = spatial or (g.last.rank - 2 if g.last else g.pick(1, 2, 2, 2, 2, 3))
    require(1 <= spatial <= 3)
    sizes = [g.size(3, (20, 10, 5)[spatial - 1]) for _ in range(spatial)]
    return g.operand(g.size(most=2), channels or g.pick(1, 3, 4, 8, 16, 18), *sizes, dtype=dtype)


def window(g, x, may_dilate=True):
    """Returns the attributes that convolutions and pools share."""
    spatial = x.rank - 2

    def for_each_axis(*choices):
        return [g.pick(*choices)] * spatial if g.chance(0.6) else [g.pick(*choices) for _ in range(spatial)]

    kernel = for_each_axis(1, 2, 3, 3, 3, 5)
    attributes = {"kernel_shape": kernel} | g.some(0.5, strides=for_each_axis(1, 2, 2, 3))
    if g.chance(0.25):
        return attributes | {"auto_pad": g.pick("SAME_UPPER", "SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = [size // 2 for size in kernel] * 2 if g.chance(0.6) else [g.between(0, size - 1) for size in kernel * 2]
    return attributes | g.some(0.7, pads=pads) | g.some(0.2 * may_dilate, dilations=for_each_axis(1, 2, 2))


def filters(g, x, kernel):
    """Returns the shape of a convolution's weights, and its groups."""
    channels = fixed(x.shape[1])
    groups = g.pick(1, 1, 1, channels, channels, 2 if channels % 2 == 0 else 1)
    each = g.pick(1, 1, 2) if groups == channels > 1 else g.pick(1, 3, 8, 16, 20)
    return (groups * each, channels // groups, *kernel), groups


def conv(g):
    x = image(g)
    attributes = window(g, x)
    shape, groups = filters(g, x, attributes["kernel_shape"])
    weights = g.input(shape) if g.chance(0.1) else g.weights(*shape, depth=math.prod(shape[1:]))
    return g.add("Conv", x, weights, g.optional(g.weights, shape[0]), group=groups, **attributes)


def dense_conv(g):
    """A 3x3 layer with enough channels for Winograd's method."""
    x, count = image(g, g.pick(32, 48, 64), spatial=2), g.pick(32, 40, 64)
    weights = g.weights(count, x.shape[1], 3, 3, depth=9 * fixed(x.shape[1]))
    return g.add("Conv", x, weights, g.optional(g.weights, count), **g.some(0.8, pads=[1] * 4))


def conv_transpose(g):
    x = image(g)
    attributes = window(g, x)
    (count, each, *kernel), groups = filters(g, x, attributes["kernel_shape"])
    if "strides" in attributes and "auto_pad" not in attributes:
        attributes |= g.some(output_padding=[g.between(0, stride - 1) for stride in attributes["strides"]])
    weights = g.weights(x.shape[1], count // groups, *kernel, depth=each)
    return g.add("ConvTranspose", x, weights, g.optional(g.weights, count), group=groups, **attributes)


def max_pool(g):
    x = image(g, dtype=g.pick(np.uint8, np.int8) if g.chance(0.15) else None)
    return g.add("MaxPool", x, **window(g, x), **g.some(0.3, ceil_mode=1))


def average_pool(g):
    x = image(g)
    return g.add("AveragePool", x, **window(g, x, g.opset >= 19), **g.some(0.35, ceil_mode=1, count_include_pad=1))


def global_pool(g):
    return g.add(g.pick("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), image(g))

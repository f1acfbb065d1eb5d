"""Softmaxes, norms and other reductions."""

import numpy as np

from fuzzing.graph import fixed, require
from fuzzing.steps.products import image


def _mostly_last_axis(g, x):
    return -1 if g.chance(0.6) else g.axis(x)


def softmax(g):
    x = g.tensor()
    return g.add(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=_mostly_last_axis(g, x))


def _epsilon(g):
    return g.some(epsilon=g.pick(1e-6, 1e-2))


def layer_norm(g):
    x, op = g.tensor(), g.pick("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
    axis = _mostly_last_axis(g, x)
    shift = g.optional(g.weights, *x.shape[axis:], dtype=x.dtype) if op == "LayerNormalization" else None
    gain = g.weights(*x.shape[axis:], dtype=x.dtype)
    return g.add(op, x, gain, shift, axis=axis, **_epsilon(g), **g.some(0.2, stash_type=1))


def written_out_norm(g):
    x = g.tensor()
    if g.chance():
        x = g.add("Sub", x, reduced(g, "ReduceMean", x, [-1]))
    squares = g.add("Pow", x, g.constant(2, x.dtype)) if g.chance() else g.add("Mul", x, x)
    variance = g.add("Add", reduced(g, "ReduceMean", squares, [-1]), g.constant(1e-3, x.dtype))
    return g.add("Div", x, g.add("Sqrt", variance))


def skip_norm(g):
    x = g.operand(g.size(most=3), g.size(), g.width())
    skip = g.input(g.pick(x.shape, x.shape, (1, *x.shape[1:]), x.shape[1:]))
    op = g.pick("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")
    optional = [g.optional(g.weights, x.shape[2]) for _ in range(1 if "Simplified" in op else 2)]
    wanted = [True, False, False, g.chance()]
    y, *sums = g.add_with_outputs(op, wanted, x, skip, g.weights(x.shape[2]), *optional, **_epsilon(g))
    g.outputs += sums
    return y


def embedding_norm(g):
    require(not g.last)
    shape, width, words = (g.size(most=3), g.size()), g.width(), g.between(2, 30)
    places = g.table_length(shape[1])
    segments = g.optional(g.indices, shape, 2, np.int32)
    tables = g.weights(words, width), g.weights(places, width), segments and g.weights(2, width)
    mask = g.optional(padding_mask, g, shape)
    positions = g.optional(g.indices, g.pick(shape, (1, shape[1])), places, np.int32, share=0.3)
    operands = g.indices(shape, words, np.int32), segments, *tables, g.weights(width), g.weights(width), mask, positions
    y, *others = g.add_with_outputs("ms.EmbedLayerNormalization", [True, True, g.chance(0.3)], *operands, **_epsilon(g))
    g.outputs += others
    return y


def padding_mask(g, shape):
    """Returns an input whose rows have ones, and then zeros."""

    def draw(rng, shape, _):
        return np.arange(shape[-1]) <= rng.integers(0, max(1, shape[-1]), (*shape[:-1], 1))

    return g.input(shape, np.int32, draw)


def channel_norm(g):
    x, op = image(g), g.pick("InstanceNormalization", "GroupNormalization", "BatchNormalization")
    channels = fixed(x.shape[1])
    operands, attributes = [g.weights(channels), g.weights(channels)], _epsilon(g)
    if op == "BatchNormalization":
        operands += [g.weights(channels), g.constant(g.rng.uniform(0.5, 2, channels), x.dtype)]
    if op == "GroupNormalization":
        require(g.opset >= 21)
        attributes["num_groups"] = g.pick(1, 2, channels)
    return g.add(op, x, *operands, **attributes)


def lp_norm(g):
    x = g.tensor()
    return g.add("LpNormalization", x, axis=_mostly_last_axis(g, x), **g.some(p=1))


def reduced(g, op, x, axes, **attributes):
    if g.opset >= 18 or op == "ReduceSum":
        return g.add(op, x, axes, **attributes)
    return g.add(op, x, **attributes, **({"axes": axes} if axes else {}))


def _numbers(g):
    return g.tensor(kinds="fiu", dtype=g.pick("uint8", "int8", "int32") if not g.last and g.chance(0.2) else None)


def reduction(g):
    x = _numbers(g)
    ops = ["Max", "Min", "Sum"] + ["Sum", "Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp"] * (x.dtype.kind == "f")
    axes = g.pick([-1], [-1], [g.axis(x)], g.rng.permutation(x.rank)[:2].tolist(), None)
    return reduced(g, f"Reduce{g.pick(*ops)}", x, axes, **g.some(keepdims=0))


def arg_extreme(g):
    x = _numbers(g)
    attributes = g.some(keepdims=0, select_last_index=1)
    return g.add(g.pick("ArgMax", "ArgMin"), x, axis=_mostly_last_axis(g, x), **attributes)


def top_k(g):
    x = _numbers(g)
    attributes = {"axis": _mostly_last_axis(g, x)} | g.some(largest=0)
    values, places = g.add_with_outputs("TopK", [True, True], x, [g.between(1, 3)], **attributes)
    g.outputs += [places] * g.chance()
    return values


def running_sum(g):
    x = g.tensor()
    return g.add("CumSum", x, _mostly_last_axis(g, x), **g.some(0.3, exclusive=1, reverse=1))

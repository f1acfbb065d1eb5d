"""Elementwise ops, which become the epilogues of what precedes them."""

import numpy as np
from onnx import helper

from fuzzing.graph import DERIVED, require


def activation(g):
    x = g.tensor()
    op = g.pick("Relu", "Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Softplus", "HardSwish", "Mish", "Sqrt", "Abs", "Neg")
    return g.add(op, g.add("Abs", x) if op == "Sqrt" and g.chance(0.8) else x)


def sloped_activation(g):
    op = g.pick("LeakyRelu", "Elu", "HardSigmoid", "Selu", "PRelu")
    x = g.tensor()
    return g.add(op, x, g.weights(x.shape[-1])) if op == "PRelu" else g.add(op, x, **g.some(alpha=0.3))


def fused_activation(g):
    x, op = g.tensor(), g.pick("Gelu", "ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu", "Swish", "Softsign")
    if op == "ms.BiasGelu" or (op == "ms.FastGelu" and g.chance()):
        return g.add(op, x, g.weights(x.shape[-1]))
    attributes = {"Gelu": {"approximate": "tanh"}, "ms.QuickGelu": {"alpha": 1.3}, "Swish": {"alpha": 0.7}}
    return g.add(op, x, **g.some(**attributes.get(op, {})))


def stepped(g):
    return g.add(g.pick("Floor", "Ceil", "Round", "Sign"), g.tensor())


def clip(g):
    x = g.tensor()
    low, high = g.pick((0, 6), (-1, 1), (None, 0.5), (-0.5, None))
    return g.add("Clip", x, *(None if bound is None else g.constant(bound, x.dtype) for bound in (low, high)))


def partner(g, x, dtype=None):
    """Returns a value that broadcasts with `x`: an earlier one, a constant, or an input."""
    dtype = dtype or x.dtype
    earlier = [one for one in g.values if (one.shape, one.dtype) == (x.shape, dtype) and one != x]
    if earlier and g.chance(0.3):
        return g.pick(*earlier)
    shape = [1 if size == DERIVED or g.chance(0.3) else size for size in x.shape[g.between(0, x.rank) :]]
    if g.chance():
        return g.weights(*(size if isinstance(size, int) else 1 for size in shape), dtype=dtype)
    return g.input([g.total(size) if g.chance(0.3) else size for size in shape], dtype)


def binary(g):
    x = g.tensor()
    operands = [x, partner(g, x)]
    return g.add(g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"), *operands[:: g.pick(1, 1, -1)])


def power(g):
    x = g.tensor()
    return g.add("Pow", x, g.constant(g.pick(2, 2, 0.5, -1), x.dtype))


def where(g):
    x = g.tensor()
    if g.chance():
        condition = g.add(g.pick("Greater", "Less", "GreaterOrEqual", "LessOrEqual"), x, partner(g, x))
    else:
        condition = partner(g, x, np.dtype(bool))
    return g.add("Where", condition, *[x, partner(g, x)][:: g.pick(1, -1)])


def cast(g):
    x = g.tensor(kinds="fiub")
    dtype = np.dtype(g.pick("float32", "float32", "float16", "int32", "int64", "uint8", "int8", "uint16", "bool"))
    require(dtype != x.dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        low, high = max(np.iinfo(dtype).min, -60000), min(np.iinfo(dtype).max, 60000)
        x = g.add("Mul", x, g.constant(high / 2, x.dtype))
        x = g.add("Clip", x, g.constant(low, x.dtype), g.constant(high, x.dtype))
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def integer_arithmetic(g):
    dtype = None if g.last else g.pick("uint8", "uint8", "uint16", "uint32", "int8", "int32", "int64")
    x = g.tensor(kinds="iu", dtype=dtype)
    op = g.pick("Div", "Mod", "Abs", "Sign", "Clip", "Min", "Max", "Add", "Mul", "Greater", "LessOrEqual", "Equal")
    if op in ("Abs", "Sign"):
        return g.add(op, x)
    if op == "Clip":
        return g.add(op, x, g.constant(3, x.dtype), g.constant(np.iinfo(x.dtype).max // 4 * 3, x.dtype))
    if op in ("Div", "Mod"):
        divisor = g.constant(g.pick(2, 7, 100, -3 if x.dtype.kind == "i" else 200), x.dtype)
        return g.add(op, x, divisor, **(g.some(fmod=1) if op == "Mod" else {}))
    return g.add(op, x, partner(g, x))

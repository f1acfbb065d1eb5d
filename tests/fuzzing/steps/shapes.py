"""Views, copies, and arithmetic on shapes."""

import numpy as np
from onnx import helper, numpy_helper

from fuzzing.graph import DERIVED, fixed, require

_END = 2**63 - 1


def transpose(g):
    x = g.tensor(2, "fiub")
    return g.add("Transpose", x, perm=g.rng.permutation(x.rank))


def slices(g):
    x = g.tensor(kinds="fiub")
    forwards = [(1, _END, 1), (0, -1, 1), (0, _END, 2), (1, -1, 3), (-2, _END, 1), (0, 3, 1), (2, 3, 1), (-3, -1, 1)]
    axes = g.rng.permutation(x.rank)[: g.pick(1, 1, 2)] - g.pick(0, x.rank)
    starts, ends, steps = np.array([g.pick(*forwards, (-1, -_END, -1), (-2, 0, -2), (5, -9, -1)) for _ in axes]).T
    return g.add("Slice", x, starts, ends, axes, None if (steps == 1).all() and g.chance() else steps)


def computed_slice(g):
    """The bounds follow from the axis's own size."""
    x = g.tensor(kinds="fiub")
    axis = g.axis(x)
    bound = g.length(x, axis)
    for _ in range(g.between(1, 3)):
        op, operand = g.pick(
            ("Sub", 2), ("Sub", 4), ("Add", 1), ("Div", 2), ("Mod", 3), ("Min", 4), ("Max", 0), ("Mul", -1)
        )
        bound = g.add(op, bound, [operand])
    return g.add("Slice", x, *g.pick(([0], bound), (bound, [_END])), [axis])


def reshape(g):
    """Joins two axes, or splits one."""
    x = g.tensor(2, "fiub")
    at, uses_zeros = g.between(0, x.rank - 2), g.chance(0.3)

    def sizes(axes, may_copy=False):
        known = {axis: x.shape[axis] for axis in axes if isinstance(x.shape[axis], int)}
        return [[known.get(axis, 0)] if axis in known or may_copy else g.length(x, axis) for axis in axes]

    if g.chance():
        joined = [-1] if g.chance() else g.add("Mul", *sizes([at, at + 1]))
        pieces = [*sizes(range(at), uses_zeros), joined, *sizes(range(at + 2, x.rank))]
    else:
        require(x.rank < 5)
        pieces = [*sizes(range(at + 1), uses_zeros), *g.pick(([2], [-1]), ([-1], [2]), ([-1], [4]))]
        pieces += sizes(range(at + 2, x.rank))
    is_constant = all(isinstance(piece, list) for piece in pieces)
    return g.add("Reshape", x, np.concatenate(pieces) if is_constant else g.add("Concat", *pieces, axis=0))


def regroup(g):
    x = g.tensor(kinds="fiub")
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if ones and g.chance():
        return g.add("Squeeze", x, [g.pick(*ones)])
    return g.add("Flatten", x, axis=g.axis(x)) if g.chance() or x.rank > 4 else g.add("Unsqueeze", x, [g.axis(x)])


def expand(g):
    x = g.tensor(kinds="fiub")
    require(x.rank < 5)
    axis = g.between(0, x.rank - 1)
    count = g.pick([2], [3], g.length(x, g.axis(x)))
    rest = [g.length(x, at) if g.chance(0.3) else [1] for at in range(axis, x.rank)]
    return g.add("Expand", g.add("Unsqueeze", x, [axis]), g.add("Concat", count, *rest, axis=0))


def tile(g):
    x = g.tensor(kinds="fiub")
    return g.add("Tile", x, [g.pick(1, 1, 2, 3) for _ in x.shape])


def concat(g):
    x = g.tensor(kinds="fiub")
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.size(most=5)
    other = x if DERIVED in shape or g.chance(0.2) else g.input(shape, x.dtype)
    return g.add("Concat", *g.pick((x, other), (other, x), (x, other, x)), axis=axis)


def split(g):
    x = g.tensor()
    axis = g.axis(x)
    if g.chance():
        first = g.between(1, max(1, fixed(x.shape[axis]) - 1))
        left, right = g.add_with_outputs("Split", [True] * 2, x, [first, x.shape[axis] - first], axis=axis)
    else:
        left, right = g.add_with_outputs(
            "Split", [True] * 2, x, axis=axis, **({"num_outputs": 2} if g.opset > 17 else {})
        )
    if left.shape == right.shape and g.chance():
        return g.add("Mul", left, g.add("Sigmoid", right))
    g.outputs.append(left)
    return right


def pad(g):
    x, mode = g.tensor(), g.pick("constant", "constant", "reflect", "edge", "wrap")
    axes = g.rng.permutation(x.rank)[: g.pick(1, 2)]
    pads = g.rng.integers(-1 if mode == "constant" and g.chance(0.3) else 0, 3, (2, len(axes)))
    value = g.optional(g.weights, dtype=x.dtype) if mode == "constant" else None
    if g.opset >= 18 and g.chance(0.3):
        return g.add("Pad", x, pads.ravel(), value, axes, mode=mode)
    for_all = np.zeros((2, x.rank), np.int64)
    for_all[:, axes] = pads
    return g.add("Pad", x, for_all.ravel(), value, mode=mode)


def resize(g):
    spatial = g.pick(1, 2, 2)
    x = g.operand(g.size(most=2), g.between(1, 4), *(g.size(2) for _ in range(spatial)), dtype=np.float32)
    mode = g.pick("nearest", "nearest", "linear", "linear", "cubic")
    transformation = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attributes = g.some(0.7, coordinate_transformation_mode=transformation)
    if mode == "nearest":
        attributes |= g.some(0.6, nearest_mode=g.pick("floor", "floor", "ceil", "round_prefer_ceil"))
    else:
        attributes |= g.some(0.25, antialias=1)
    if mode == "cubic":
        attributes |= g.some(0.25, cubic_coeff_a=-0.5, exclude_outside=1)
    if g.chance(0.6):
        scales = np.float32([1, 1, *(g.pick(2, 2, 3, 0.5, 1.5) for _ in range(spatial))])
        return g.add("Resize", x, None, scales, mode=mode, **attributes)
    sizes = g.add("Concat", g.length(x, 0), g.length(x, 1), g.rng.integers(1, 13, spatial), axis=0)
    return g.add("Resize", x, None, None, sizes, mode=mode, **attributes)


def triangle(g):
    return g.add("Trilu", g.tensor(2), g.optional(g.constant, g.between(-2, 2)), **g.some(upper=0))


def rearrange_depth(g):
    x = g.operand(g.size(most=2), g.pick(4, 8), g.size(2, 6), g.size(2, 6))
    if g.chance():
        return g.add("DepthToSpace", x, blocksize=2, **g.some(mode="CRD"))
    return g.add("SpaceToDepth", x, blocksize=2)


def positions(g):
    """Adds a table's first rows, or the positions themselves, as a transformer does."""
    x = g.tensor(2)
    count, way = g.length(x, -2), g.pick("slice", "gather", "count")
    if way == "slice":
        return g.add("Add", x, g.add("Slice", g.weights(g.table_length(x.shape[-2]), x.shape[-1]), [0], count, [0]))
    count = g.add("Squeeze", count, [0])
    if way == "gather":
        table = g.weights(g.table_length(x.shape[-2]), x.shape[-1])
        return g.add("Add", x, g.add("Gather", table, g.add("Range", 0, count, 1)))
    bounds = g.pick((0, count, 1), (count, 0, -1), (2, g.add("Add", count, 2), 1), (0, g.add("Mul", count, 2), 2))
    numbers = g.add("Cast", g.add("Range", *bounds), to=helper.np_dtype_to_tensor_dtype(x.dtype))
    return g.add("Mul", x, g.add("Unsqueeze", numbers, [1]))


def filled(g):
    x = g.tensor()
    same = g.add("ConstantOfShape", g.add("Shape", x), value=numpy_helper.from_array(np.array([1.5], x.dtype)))
    return g.add("Concat", x, same, axis=g.axis(x)) if g.chance() else g.add("Sub", same, x)


def scaled_by_size(g):
    x = g.tensor()
    count = g.add("Size", x) if g.chance(0.3) else g.length(x, g.axis(x))
    return g.add("Div", x, g.add("Sqrt", g.add("Cast", count, to=helper.np_dtype_to_tensor_dtype(x.dtype))))

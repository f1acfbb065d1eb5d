"""Writes out standard ops whose lowering in IREE is wrong or missing for open sizes, some ranks or some attributes."""

import math
import operator
import string
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.indexing import taken_along
from tilegauge.frontends.onnx.nodes import (
    Declined,
    attributes_of,
    constant_of,
    dtype_of,
    first_input,
    has_used_output,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.frontends.onnx.repairs import gemm_as_matmul
from tilegauge.frontends.onnx.windows import padded_conv_transpose
from tilegauge.ir.sizes import Size, fixed_shape, is_open, product

_LARGEST_DETERMINANT = 64  # its steps are unrolled


def _group_norm(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's is NaN for an image of open size. Before opset 21, GroupNormalization has a gain for each group."""
    x, gain, shift = required_inputs(node)
    batch, channels, *image = editor.sizes(x)
    groups = node.attributes.get_int("num_groups") or channels
    rows = editor.reshape(widened(editor, x), batch, groups, channels // groups * product(image))
    centred = editor.add("Sub", rows, editor.reduce("ReduceMean", rows))
    variance = editor.reduce("ReduceMean", editor.add("Mul", centred, centred))
    epsilon = number(node.attributes.get_float("epsilon", 1e-5), rows)
    rows = editor.add("Div", centred, editor.add("Sqrt", editor.add("Add", variance, epsilon)))
    (count,) = editor.sizes(gain)
    rows = editor.reshape(rows, batch, count, channels // count * product(image))
    gain, shift = (editor.reshape(editor.cast(value, dtype_of(rows)), count, 1) for value in (gain, shift))
    y = editor.add("Add", editor.add("Mul", rows, gain), shift)
    return [editor.reshape(editor.cast(y, dtype_of(x)), batch, channels, *image)]


def _quotient(editor: Editor, size: Size, divisor: int) -> Size:
    editor.demands.require_equal(size, size // divisor * divisor)
    return size // divisor


def _depth_to_space(editor: Editor, node: ir.Node) -> Outputs:
    """IREE takes the mode CRD for DCR."""
    x, block = first_input(node), node.attributes["blocksize"].as_int()
    batch, channels, height, width = editor.sizes(x)
    depth = _quotient(editor, channels, block * block)
    if node.attributes.get_string("mode", "DCR") == "DCR":
        parts, order = [block, block, depth], [0, 3, 4, 1, 5, 2]
    else:
        parts, order = [depth, block, block], [0, 1, 4, 2, 5, 3]
    blocks = editor.add("Transpose", editor.reshape(x, batch, *parts, height, width), perm=order)
    return [editor.reshape(blocks, batch, depth, height * block, width * block)]


def _space_to_depth(editor: Editor, node: ir.Node) -> Outputs:
    x, block = first_input(node), node.attributes["blocksize"].as_int()
    batch, channels, *image = editor.sizes(x)
    height, width = (_quotient(editor, size, block) for size in image)
    blocks = editor.reshape(x, batch, channels, height, block, width, block)
    is_depth_first = node.attributes.get_string("mode", "DCR") == "DCR"
    blocks = editor.add("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4] if is_depth_first else [0, 1, 3, 5, 2, 4])
    return [editor.reshape(blocks, batch, channels * block * block, height, width)]


def _running_sum(editor: Editor, node: ir.Node) -> Outputs:
    """IREE adds f16 in f16. It leaves each element out by subtracting it, which loses the sum before a huge one."""
    x, axis_value = required_inputs(node)
    is_exclusive, is_narrow = node.attributes.get_int("exclusive", 0), dtype_of(x) in ("float16", "bfloat16")
    if not is_exclusive and not is_narrow:
        return None
    terms = widened(editor, x) if is_narrow else x
    if is_exclusive:
        axis = editor.call(node).numbers(1)[0] % len(editor.sizes(x))
        start = node.attributes.get_int("reverse", 0)
        padded = editor.pad(terms, {axis: (1 - start, start)})
        terms = editor.slice(padded, axis, start, start + editor.sizes(x)[axis])
    return [editor.cast(editor.add("CumSum", terms, axis_value, **attributes_of(node, "exclusive")), dtype_of(x))]


def _last_extreme(editor: Editor, node: ir.Node) -> Outputs:
    """IREE cannot count from the end of an axis of open size."""
    x, axis = first_input(node), node.attributes.get_int("axis", 0)
    size = editor.sizes(x)[axis]
    if is_open(size):
        editor.demands.require_le(1, size)
    if not is_open(size) or not node.attributes.get_int("select_last_index", 0):
        return None
    last = editor.integer(size - 1)
    backwards = editor.add("Gather", x, editor.add("Sub", last, editor.count(size)), axis=axis)
    return [editor.add("Sub", last, editor.add(node.op_type, backwards, **attributes_of(node, "select_last_index")))]


def _extreme_scatter(editor: Editor, node: ir.Node) -> Outputs:
    """IREE has the reductions `min` and `max` only for ScatterND."""
    (data, indices, updates), reduction = required_inputs(node), node.attributes.get_string("reduction", "none")
    if reduction not in ("min", "max"):
        return None
    shape, rank = editor.sizes(indices), len(editor.sizes(indices))
    coordinates = [
        editor.add("Expand", editor.reshape(editor.count(size), size, *[1] * (rank - axis)), integers(*shape, 1))
        for axis, size in enumerate(shape)
    ]
    coordinates[node.attributes.get_int("axis", 0)] = editor.reshape(editor.cast(indices, "int64"), *shape, 1)
    return [editor.add("ScatterND", data, editor.add("Concat", *coordinates, axis=-1), updates, reduction=reduction)]


def _expand(editor: Editor, node: ir.Node) -> Outputs:
    """IREE wants a size for every axis."""
    x, shape = required_inputs(node)
    (count,) = editor.sizes(shape)
    if not isinstance(count, int) or count >= (rank := len(editor.sizes(x))):
        return None
    return [editor.add("Expand", x, editor.add("Concat", integers(*[1] * (rank - count)), shape, axis=0))]


def _with_batch_of(editor: Editor, x: ir.Value, other: ir.Value) -> ir.Value:
    """Broadcasts a batch of matrices along the other's open axes."""
    pairs = list(zip_longest(editor.sizes(x)[-3::-1], editor.sizes(other)[-3::-1], fillvalue=1))[::-1]
    if not any(own == 1 and is_open(theirs) for own, theirs in pairs):
        return x
    batch = (theirs if own == 1 and is_open(theirs) else own for own, theirs in pairs)
    return editor.add("Expand", x, integers(*batch, *editor.sizes(x)[-2:]))


def _matmul(editor: Editor, node: ir.Node) -> Outputs:
    """IREE does not multiply a batch of matrices and a vector. It broadcasts an open batch of 0 and a 1 to 1."""
    left, right = required_inputs(node)
    ranks = len(editor.sizes(left)), len(editor.sizes(right))
    if editor.sizes(left)[-1] == 0 and editor.are_static(*node.outputs):
        return _zeros(editor, node)
    if min(ranks) > 2:
        operands = [_with_batch_of(editor, left, right), _with_batch_of(editor, right, left)]
        return None if operands == [left, right] else [editor.add("MatMul", *operands)]
    if min(ranks) > 1 or max(ranks) < 3:
        return None
    if ranks[0] == 1:
        y = editor.add("MatMul", editor.add("Unsqueeze", left, integers(0)), right)
        return [editor.add("Squeeze", y, integers(-2))]
    y = editor.add("MatMul", left, editor.add("Unsqueeze", right, integers(1)))
    return [editor.add("Squeeze", y, integers(-1))]


def _spread(editor: Editor, x: ir.Value, strides: Sequence[int]) -> ir.Value:
    """Puts `stride - 1` zeros after each pixel, along each axis of the image."""
    batch, channels, *image = editor.sizes(x)
    pixels = editor.reshape(x, batch, channels, *(own for size in image for own in (size, 1)))
    padded = editor.pad(pixels, {3 + 2 * axis: (0, stride - 1) for axis, stride in enumerate(strides)})
    return editor.reshape(padded, batch, channels, *map(operator.mul, image, strides))


def _grouped_conv_transpose(editor: Editor, node: ir.Node) -> Outputs:
    """IREE lacks groups on an image of open size, and groups of one channel. This convolves the spread image."""
    (x, filters, *bias), attributes = required_inputs(node), node.attributes
    if not editor.are_static(filters):
        return None
    groups, (channels, each, *kernel) = attributes.get_int("group", 1), fixed_shape(editor.sizes(filters))
    if groups == 1 or (editor.are_static(x) and channels > groups):
        return None
    if "SAME" in attributes.get_string("auto_pad", "") or "output_shape" in attributes:
        return padded_conv_transpose(editor, node)  # the next round takes that one
    rank = len(kernel)
    strides, dilations = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    cuts, extras = attributes.get_ints("pads", [0] * 2 * rank), attributes.get_ints("output_padding", [0] * rank)
    filters = editor.reshape(filters, groups, channels // groups, each, product(kernel))
    filters = editor.add("Gather", filters, np.arange(math.prod(kernel))[::-1].copy(), axis=3)
    filters = editor.add("Transpose", filters, perm=[0, 2, 1, 3])
    filters = editor.reshape(filters, groups * each, channels // groups, *kernel)
    margins = [step * (size - 1) for step, size in zip(dilations, kernel, strict=True)]
    befores = [margins[axis] - cuts[axis] for axis in range(rank)]
    afters = [margins[axis] - cuts[rank + axis] + extras[axis] - (strides[axis] - 1) for axis in range(rank)]
    pads = [max(amount, 0) for amount in (*befores, *afters)]
    y = editor.add("Conv", _spread(editor, x, strides), filters, *bias, group=groups, dilations=dilations, pads=pads)
    for axis, (before, after) in enumerate(zip(befores, afters, strict=True), 2):
        start, end = max(-before, 0), editor.sizes(y)[axis] - max(-after, 0)
        editor.demands.require_le(start + 1, end)
        if min(before, after) < 0:
            y = editor.slice(y, axis, start, end)
    return [y]


def _cast_like(editor: Editor, node: ir.Node) -> Outputs:
    """IREE gets the same conversions wrong as in a Cast, which is where those are mended."""
    x, like = required_inputs(node)
    return [editor.add("Cast", x, to=like.dtype, **attributes_of(node))] if like.dtype else None


def _dropout(editor: Editor, node: ir.Node) -> Outputs:
    x, (ratio, training) = first_input(node), optional_inputs(node, 1, 2)
    if training and constant_of(training) is None:
        return None
    if training and constant_of(training) and constant_of(ratio) != 0:
        raise Declined("is in training mode, whose random choices are not supported")
    return [x, editor.add("Expand", np.True_, integers(*editor.sizes(x))) if has_used_output(node, 1) else None]


def _tensor_scatter(editor: Editor, node: ir.Node) -> Outputs:
    """Each place along the axis takes the row of the update that falls on it, if one does."""
    (past, update), (starts,), add = required_inputs(node, 0, 1), optional_inputs(node, 2), editor.add
    shape = editor.sizes(past)
    axis = node.attributes.get_int("axis", -2) % len(shape)
    room, length, zero = shape[axis], editor.sizes(update)[axis], np.int64(0)
    editor.demands.require_le(length, room)
    rows = editor.reshape(editor.count(room), *(room if at == axis else 1 for at in range(len(shape))))
    is_circular = node.attributes.get_string("mode", "linear") == "circular"
    if starts:
        starts = starts if is_circular else editor.below(starts, room - length + 1)
        rows = add("Sub", rows, editor.reshape(starts, shape[0], *[1] * (len(shape) - 1)))
    if is_circular:
        rows = add("Mod", rows, editor.integer(room))
    is_new = add("And", add("GreaterOrEqual", rows, zero), add("Less", rows, editor.integer(length)))
    return [add("Where", is_new, taken_along(editor, update, add("Where", is_new, rows, zero), axis), past)]


def _empty_reshape(editor: Editor, node: ir.Node) -> Outputs:
    (output,) = node.outputs
    return _zeros(editor, node) if editor.are_static(output) and 0 in editor.sizes(output) else None


def _empty_gemm(editor: Editor, node: ir.Node) -> Outputs:
    return [gemm_as_matmul(editor, node)] if 0 in editor.sizes(first_input(node)) else None


def _zeros(editor: Editor, node: ir.Node) -> Outputs:
    """Stands for an op with a size of 0, which IREE's compiler would divide by."""
    (output,) = node.outputs
    return [editor.add("Expand", number(0, output), integers(*editor.sizes(output)))]


def _determinant(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's swaps no rows. Each step here moves the largest pivot to the top, and leaves a smaller matrix."""
    x, add = first_input(node), editor.add
    *batch, _, order = editor.sizes(x)
    if not isinstance(order, int) or not 0 < order <= _LARGEST_DETERMINANT:
        raise Declined(f"is supported only for matrices of a fixed size, from 1 to {_LARGEST_DETERMINANT} rows")
    rest = editor.reshape(widened(editor, x), product(batch), order, order)
    zero, one, factors = number(0, rest), number(1, rest), []
    for size in range(order, 1, -1):
        best = add("ArgMax", add("Abs", editor.slice(rest, 2, 0, 1)), axis=1)
        rows = np.arange(1, size).reshape(-1, 1)
        top = taken_along(editor, rest, best, 1)
        others = taken_along(editor, rest, add("Where", add("Equal", rows, best), np.int64(0), rows), 1)
        pivot = editor.slice(top, 2, 0, 1)
        factors.append(add("Where", add("Equal", best, np.int64(0)), pivot, add("Neg", pivot)))
        ratios = add("Div", editor.slice(others, 2, 0, 1), add("Where", add("Equal", pivot, zero), one, pivot))
        rest = editor.slice(add("Sub", others, add("Mul", ratios, top)), 2, 1, size)
    return [editor.reshape(editor.cast(reduce(partial(add, "Mul"), factors, rest), dtype_of(x)), *batch)]


def _einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Returns a letter for each axis of each operand, and of the result. An ellipsis gets unused ones."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    operands = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return operands, result.replace("...", spare)


def _grouped(editor: Editor, x: ir.Value, labels: str, sizes: Mapping[str, Size], groups: Sequence[str]) -> ir.Value:
    """Returns the operand with one axis for each group of labels, and summed over its other labels."""
    for label in (label for label in labels if label not in "".join(groups)):
        x, labels = editor.reduce("ReduceSum", x, labels.index(label), keepdims=0), labels.replace(label, "")
    x = _transposed(editor, x, labels, "".join(groups))
    return editor.reshape(x, *(product(sizes[label] for label in group) for group in groups))


def _transposed(editor: Editor, x: ir.Value, labels: str, wanted: str) -> ir.Value:
    return x if labels == wanted else editor.add("Transpose", x, perm=[labels.index(label) for label in wanted])


def _einsum(editor: Editor, node: ir.Node) -> Outputs:
    """Takes a product of two operands of open size, some of whose sizes IREE takes for 1."""
    operands = required_inputs(node)
    if len(operands) != 2 or editor.are_static(*operands):
        return None
    shapes = list(map(editor.sizes, operands))
    terms, result = _einsum_labels(node.attributes["equation"].as_string(), list(map(len, shapes)))
    if any(len(set(term)) < len(term) for term in terms):
        return None
    sizes: dict[str, Size] = {}
    for at, shape in enumerate(shapes):  # a fixed 1 is broadcast, so its operand does without that axis
        terms[at] = "".join(label for label, size in zip(terms[at], shape, strict=True) if size != 1)
        operands[at] = editor.reshape(operands[at], *(size for size in shape if size != 1))
        for label, size in zip(terms[at], editor.sizes(operands[at]), strict=True):
            editor.demands.require_equal(sizes.setdefault(label, size), size)
    left, right = terms
    batch = "".join(label for label in result if label in left and label in right)
    rows, columns = ("".join(label for label in result if label in term and label not in batch) for term in terms)
    summed = "".join(label for label in left if label in right and label not in result)
    y = editor.add(
        "MatMul",
        _grouped(editor, operands[0], left, sizes, [*batch, rows, summed]),
        _grouped(editor, operands[1], right, sizes, [*batch, summed, columns]),
    )
    labels = batch + rows + columns
    y = editor.reshape(y, *(sizes[label] for label in labels))
    y = _transposed(editor, y, labels, "".join(label for label in result if label in labels))
    return [editor.reshape(y, *(sizes.get(label, 1) for label in result))]


LOWERINGS = {
    "InstanceNormalization": Expansion(_group_norm, "input scale B", "epsilon"),
    "GroupNormalization": Expansion(_group_norm, "X scale bias", "epsilon num_groups"),
    "DepthToSpace": Expansion(_depth_to_space, "input", "blocksize mode"),
    "SpaceToDepth": Expansion(_space_to_depth, "input", "blocksize mode"),
    "CumSum": Expansion(_running_sum, "x axis", "exclusive reverse", is_optional=True),
    **dict.fromkeys(
        ("ArgMin", "ArgMax"), Expansion(_last_extreme, "data", "axis keepdims select_last_index", is_optional=True)
    ),
    "ScatterElements": Expansion(_extreme_scatter, "data indices updates", "axis reduction", is_optional=True),
    "ConvTranspose": Expansion(
        _grouped_conv_transpose,
        "X W B",
        "auto_pad pads kernel_shape strides dilations group output_padding output_shape",
        is_optional=True,
    ),
    "CastLike": Expansion(_cast_like, "input target_type", "saturate", is_optional=True),
    "Dropout": Expansion(_dropout, "data ratio training_mode", "seed", "output mask", is_optional=True),
    "TensorScatter": Expansion(_tensor_scatter, "past_cache update write_indices", "axis mode"),
    "Reshape": Expansion(_empty_reshape, "data shape", "allowzero", is_optional=True),
    "Det": Expansion(_determinant, "X"),
    "Expand": Expansion(_expand, "input shape", is_optional=True),
    "MatMul": Expansion(_matmul, "A B", is_optional=True),
    "Gemm": Expansion(_empty_gemm, "A B C", "alpha beta transA transB", is_optional=True),
    "Einsum": Expansion(_einsum, "Inputs ...", "equation", is_optional=True),
}

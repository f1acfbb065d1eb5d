"""Writes the ops that move the pixels of windows about: Col2Im, DeformConv, MaxUnpool and MaxPool's indices."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.indexing import taken_along
from tilegauge.frontends.onnx.nodes import (
    Declined,
    attributes_of,
    dtype_of,
    first_input,
    has_used_output,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.frontends.onnx.shapes import Sizes, Unknown, Window, windows_of
from tilegauge.ir.sizes import Size, fixed_shape, product

_ZERO = np.int64(0)


def _pixels(editor: Editor, window: Window, taps: int) -> ir.Value:
    """Returns where along an axis each tap of each window lies, in a row for each tap. Some lie in the padding."""
    offsets = np.arange(taps) * ((window.reach - 1) // max(taps - 1, 1))
    starts = editor.add("Mul", editor.count(window.count), np.int64(window.stride))
    return editor.add("Add", editor.add("Sub", starts, editor.integer(window.before)), offsets.reshape(-1, 1))


def _shape_in(editor: Editor, node: ir.Node, position: int) -> Sizes:
    try:
        return editor.call(node).sizes(position)
    except Unknown:
        raise Declined(f"takes a shape from the data, as input {position}, which is not supported") from None


def _col_to_image(editor: Editor, node: ir.Node) -> Outputs:
    """Takes one axis at a time. For each tap, a pixel is gathered from the one window that has it there, if any."""
    x, image, kernel = first_input(node), _shape_in(editor, node, 1), editor.call(node).numbers(2)
    windows, rank = windows_of(node, image, kernel), len(kernel)
    batch, channels, counts = editor.sizes(x)[0], editor.sizes(x)[1] // math.prod(kernel), [w.count for w in windows]
    y = editor.reshape(x, batch * channels, *kernel, *counts)
    y = editor.add("Transpose", y, perm=[0, *(at for axis in range(1, rank + 1) for at in (axis, rank + axis))])
    for axis, (window, taps) in enumerate(zip(windows, kernel, strict=True)):
        before, after = batch * channels * product(image[:axis]), product([*kernel[axis + 1 :], *counts[axis + 1 :]])
        tap, stride = np.arange(taps).reshape(-1, 1), np.int64(window.stride)
        pixels = editor.add("Add", editor.count(window.size), editor.integer(window.before))
        starts = editor.add("Sub", pixels, tap * ((window.reach - 1) // max(taps - 1, 1)))
        nearest = editor.add(
            "Min", editor.add("Div", editor.add("Max", starts, _ZERO), stride), editor.integer(window.count - 1)
        )
        sources = editor.add("Add", nearest, editor.add("Mul", tap, editor.integer(window.count)))
        is_met = editor.add("Equal", editor.add("Mul", nearest, stride), starts)
        terms = editor.add("Gather", editor.reshape(y, before, taps * window.count, after), sources, axis=1)
        terms = editor.add("Where", editor.reshape(is_met, taps, window.size, 1), terms, number(0, x))
        y = editor.reduce("ReduceSum", terms, 1, keepdims=0)
    return [editor.reshape(y, batch, channels, *image)]


def _deformable_conv(editor: Editor, node: ir.Node) -> Outputs:
    """Samples the image at every tap, between its pixels, and multiplies the filters with those samples."""
    (x, filters, offsets), (bias, mask), add = required_inputs(node, 0, 1, 2), optional_inputs(node, 3, 4), editor.add
    (batch, channels, *image), (count, _, *kernel) = editor.sizes(x), editor.sizes(filters)
    groups, grids = node.attributes.get_int("group", 1), node.attributes.get_int("offset_group", 1)
    windows, rank = windows_of(node, tuple(image), fixed_shape(kernel)), len(kernel)
    counts = [window.count for window in windows]
    maps = editor.reshape(widened(editor, x), batch * grids, channels // grids, product(image))
    points = batch * grids, 1, product([*kernel, *counts])
    offsets = editor.reshape(
        editor.cast(offsets, dtype_of(maps)), batch * grids, product(kernel), rank, product(counts)
    )
    neighbours = []
    for axis, (window, taps) in enumerate(zip(windows, fixed_shape(kernel), strict=True)):
        shape = [size if at % rank == axis else 1 for at, size in enumerate([*kernel, *counts])]
        regular = add("Expand", editor.reshape(_pixels(editor, window, taps), *shape), integers(*kernel, *counts))
        moved = editor.reshape(add("Gather", offsets, np.int64(axis), axis=2), *points)
        places = add("Add", editor.cast(editor.reshape(regular, points[2]), dtype_of(maps)), moved)
        neighbours.append(_neighbours(editor, places, image[axis:]))
    terms = []
    for corner in itertools.product(*neighbours):
        indices, insides, weights = zip(*corner, strict=True)
        taken = taken_along(editor, maps, reduce(partial(add, "Add"), indices), axis=2)
        weighted = reduce(partial(add, "Mul"), weights, taken)
        terms.append(add("Where", reduce(partial(add, "And"), insides), weighted, number(0, maps)))
    samples = reduce(partial(add, "Add"), terms)
    if mask:
        samples = add("Mul", samples, editor.reshape(editor.cast(mask, dtype_of(maps)), *points))
    depth = channels // groups * product(kernel)
    filters = editor.reshape(editor.cast(filters, dtype_of(maps)), groups, count // groups, depth)
    y = add("MatMul", filters, editor.reshape(samples, batch, groups, depth, product(counts)))
    y = editor.cast(editor.reshape(y, batch, count, *counts), dtype_of(x))
    return [add("Add", y, editor.reshape(bias, count, *[1] * rank)) if bias else y]


def _neighbours(editor: Editor, places: ir.Value, sizes: Sequence[Size]) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """Returns the two pixels around each place on the first of these axes: an offset, if it is inside, and a weight."""
    add, one = editor.add, number(1, places)
    below, last = add("Floor", places), editor.cast(editor.integer(sizes[0] - 1), dtype_of(places))
    fraction, found = add("Sub", places, below), []
    for pixel, weight in ((below, add("Sub", one, fraction)), (add("Add", below, one), fraction)):
        is_inside = add("And", add("GreaterOrEqual", pixel, number(0, places)), add("LessOrEqual", pixel, last))
        index = editor.cast(add("Where", is_inside, pixel, number(0, places)), "int64")
        found.append((add("Mul", index, editor.integer(product(sizes[1:]))), is_inside, weight))
    return found


def _max_pool_with_indices(editor: Editor, node: ir.Node) -> Outputs:
    """Finds the first pixel of each window that none exceeds. IREE would count the indices within each channel."""
    if not has_used_output(node, 1):
        return None
    x, kernel, add = first_input(node), node.attributes["kernel_shape"].as_ints(), editor.add
    (batch, channels, *image), rank = editor.sizes(x), len(kernel)
    windows, y = windows_of(node, tuple(image), kernel), add("MaxPool", x, **attributes_of(node, "storage_order"))
    counts, area = [window.count for window in windows], editor.integer(product(image))
    places = editor.value(_ZERO)  # among the image's pixels, or past all of them for the padding
    for axis, (window, taps) in enumerate(zip(windows, kernel, strict=True)):
        shape = [size if at % rank == axis else 1 for at, size in enumerate([*kernel, *counts])]
        pixels = editor.reshape(_pixels(editor, window, taps), *shape)
        is_inside = add("And", add("GreaterOrEqual", pixels, _ZERO), add("Less", pixels, editor.integer(window.size)))
        offsets = add("Mul", pixels, editor.integer(product(image[axis + 1 :])))
        places = add("Add", places, add("Where", is_inside, offsets, area))
    places = editor.reshape(places, math.prod(kernel), product(counts))
    inside = add("Min", places, editor.integer(product(image) - 1))
    values = add("Gather", editor.reshape(x, batch * channels, product(image)), inside, axis=1)
    is_less = add("Less", values, editor.reshape(y, batch * channels, 1, product(counts)))
    firsts = editor.reduce("ReduceMin", add("Where", is_less, area, places), 1, keepdims=0)
    if node.attributes.get_int("storage_order", 0):
        columns = editor.reshape(editor.count(product(image)), *image[::-1])
        columns = editor.reshape(add("Transpose", columns, perm=list(range(rank))[::-1]), product(image))
        firsts = add("Gather", columns, firsts)
    starts = add("Mul", editor.column(editor.count(batch * channels)), area)
    return [y, editor.reshape(add("Add", firsts, starts), batch, channels, *counts)]


def _max_unpool(editor: Editor, node: ir.Node) -> Outputs:
    (x, indices), kernel = required_inputs(node, 0, 1), node.attributes["kernel_shape"].as_ints()
    if any(optional_inputs(node, 2)):
        shape = _shape_in(editor, node, 2)
    else:
        windows = windows_of(node, editor.sizes(x)[2:], kernel)
        sizes = ((one.size - 1) * one.stride + one.reach - one.before - one.after for one in windows)
        shape = (*editor.sizes(x)[:2], *sizes)
    count, zeros = product(editor.sizes(x)), editor.add("Expand", number(0, x), integers(product(shape)))
    y = editor.add("ScatterElements", zeros, editor.reshape(indices, count), editor.reshape(x, count))
    return [editor.reshape(y, *shape)]


PATCHES = {
    "Col2Im": Expansion(_col_to_image, "input image_shape block_shape", "dilations pads strides"),
    "DeformConv": Expansion(
        _deformable_conv, "X W offset B mask", "dilations group kernel_shape offset_group pads strides"
    ),
    "MaxPool": Expansion(
        _max_pool_with_indices,
        "X",
        "auto_pad pads kernel_shape strides dilations ceil_mode storage_order",
        "Y Indices",
        is_optional=True,
    ),
    "MaxUnpool": Expansion(_max_unpool, "X I output_shape", "kernel_shape pads strides"),
}

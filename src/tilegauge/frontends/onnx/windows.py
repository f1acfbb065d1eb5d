"""Spells out the padding of convolutions and poolings, which IREE gets wrong on open sizes and in rarer forms."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import (
    Declined,
    attributes_of,
    dtype_of,
    first_input,
    is_float,
    number,
    required_inputs,
)
from tilegauge.frontends.onnx.shapes import Window, windows_of
from tilegauge.ir.sizes import fixed_shape, is_open, known_lt, least

_PADDING = ("auto_pad", "pads", "ceil_mode", "count_include_pad")


def _pads(windows: list[Window]) -> list[int]:
    return list(fixed_shape([*(window.before for window in windows), *(window.overhang for window in windows)]))


def _padded(editor: Editor, x: ir.Value, windows: list[Window], fill: float = 0) -> ir.Value:
    pads = {axis: (window.before, window.overhang) for axis, window in enumerate(windows, 2)}
    return editor.pad(x, pads, number(fill, x) if fill else None)


def image_and_windows(
    editor: Editor, node: ir.Node, x: ir.Value, kernel: Sequence[int]
) -> tuple[ir.Value, list[Window]]:
    """Cuts off what a single window leaves unread of an axis, on which IREE fails."""
    windows = windows_of(node, editor.sizes(x)[2:], kernel)
    for axis, window in enumerate(windows):
        needed = window.reach - window.before
        if window.count == 1 and known_lt(0, needed) and known_lt(needed, window.size + window.overhang):
            kept = least(window.size, needed)
            x = x if kept == window.size else editor.slice(x, 2 + axis, 0, kept)
            windows[axis] = replace(window, size=kept, after=needed - kept, rounds_up=False)
    return x, windows


def _pooled_image(editor: Editor, node: ir.Node) -> tuple[ir.Value, list[Window]]:
    x, windows = image_and_windows(editor, node, first_input(node), node.attributes["kernel_shape"].as_ints())
    for window in windows:
        slack = window.stride - 1 if window.rounds_up else 0
        editor.demands.require_le(window.reach, window.before + window.size + window.after + slack)
    return x, windows


def _is_even(windows: list[Window]) -> bool:
    return all(not is_open(window.before) and window.before == window.overhang for window in windows)


def evenly_padded(editor: Editor, x: ir.Value, windows: list[Window]) -> tuple[ir.Value, list[int]]:
    """Returns the image and the `pads` for its op. Any padding but the same at both ends is applied beforehand."""
    return (x, _pads(windows)) if _is_even(windows) else (_padded(editor, x, windows), [0] * 2 * len(windows))


def _max_pool(editor: Editor, node: ir.Node) -> Outputs:
    x, windows = _pooled_image(editor, node)
    attributes = attributes_of(node, *_PADDING, "storage_order")
    if _is_even(windows):
        return [editor.add("MaxPool", x, **attributes, pads=_pads(windows))]
    lowest = -math.inf if is_float(x) else np.iinfo(dtype_of(x)).min
    return [editor.add("MaxPool", _padded(editor, x, windows, lowest), **attributes)]


def _average_pool(editor: Editor, node: ir.Node) -> Outputs:
    """With `ceil_mode`, the last window may hang over the padding. That part is padded too, and counts for nothing."""
    (x, windows), attributes = _pooled_image(editor, node), attributes_of(node, *_PADDING)
    counts_pads = node.attributes.get_int("count_include_pad", 0)
    is_dilated = any(step != 1 for step in node.attributes.get_ints("dilations", ()))
    if _is_even(windows) and all(window.overhang == window.after for window in windows) and not is_dilated:
        return [editor.add("AveragePool", x, **attributes, pads=_pads(windows), count_include_pad=counts_pads)]
    # The same pooling of ones tells what share of each window counts.
    afters = [least(window.after, window.overhang) for window in windows]
    sizes = [
        one.before + one.size + after if counts_pads else one.size for one, after in zip(windows, afters, strict=True)
    ]
    ones = editor.add("Expand", number(1, x), integers(1, 1, *sizes))
    if counts_pads:
        ones = editor.pad(ones, {2 + at: (0, one.overhang - afters[at]) for at, one in enumerate(windows)})
    padded = _padded(editor, x, windows), ones if counts_pads else _padded(editor, ones, windows)
    means, shares = (editor.add("AveragePool", value, **attributes, count_include_pad=1) for value in padded)
    return [editor.add("Div", means, shares)]


def _norm_pool(editor: Editor, node: ir.Node) -> Outputs:
    (x, windows), power = _pooled_image(editor, node), node.attributes.get_int("p", 2)
    terms = _padded(editor, editor.add("Pow", editor.add("Abs", x), number(power, x)), windows)
    means = editor.add("AveragePool", terms, **attributes_of(node, *_PADDING, "p"), count_include_pad=1)
    sums = editor.add("Mul", means, number(math.prod(node.attributes["kernel_shape"].as_ints()), x))
    return [editor.add("Pow", sums, number(1 / power, x))]


def _conv(editor: Editor, node: ir.Node) -> Outputs:
    x, filters, *bias = required_inputs(node)
    sizes, kernel = editor.sizes(x)[2:], editor.sizes(filters)[2:]
    if is_open(*kernel):
        return None
    x, windows = image_and_windows(editor, node, x, fixed_shape(kernel))
    is_cut = windows != windows_of(node, sizes, fixed_shape(kernel))
    if not is_cut and not (is_open(*sizes) and "SAME" in node.attributes.get_string("auto_pad", "")):
        return None
    x, pads = evenly_padded(editor, x, windows)
    return [editor.add("Conv", x, filters, *bias, **attributes_of(node, *_PADDING), pads=pads)]


def padded_conv_transpose(editor: Editor, node: ir.Node) -> Outputs:
    """Cuts the pads off the result. IREE cuts only the same from both ends, and no more than the filter reaches."""
    (x, filters, *bias), attributes = required_inputs(node), node.attributes
    sizes, kernel, mode = editor.sizes(x)[2:], editor.sizes(filters)[2:], attributes.get_string("auto_pad", "NOTSET")
    rank, wanted = len(sizes), attributes.get_ints("output_shape")
    if wanted and is_open(*sizes):
        raise Declined("has the attribute output_shape, which is not supported on an image of open size")
    strides, dilations = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    reaches = [step * (size - 1) + 1 for step, size in zip(dilations, fixed_shape(kernel), strict=True)]
    extras = list(attributes.get_ints("output_padding", [0] * rank))
    pads = list(attributes.get_ints("pads", [0] * 2 * rank)) if mode == "NOTSET" else [0] * 2 * rank
    for axis in range(rank) if wanted or "SAME" in mode else ():
        total = extras[axis] + reaches[axis] - strides[axis]
        if wanted:
            total += strides[axis] * fixed_shape(sizes)[axis] - wanted[axis - rank]
            extras[axis] += max(-total, 0)
        smaller, larger = max(total, 0) // 2, (max(total, 0) + 1) // 2
        pads[axis], pads[rank + axis] = (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)
    even = [min(pads[axis], pads[rank + axis], reaches[axis] - 1) for axis in range(rank)]
    others = attributes_of(node, *_PADDING, "output_shape", "output_padding")
    y = editor.add("ConvTranspose", x, filters, *bias, **others, pads=even * 2, output_padding=extras)
    for axis, size in enumerate(editor.sizes(y)[2:]):
        before, after = pads[axis] - even[axis], pads[rank + axis] - even[axis]
        editor.demands.require_le(before + after + 1, size)
        if before or after:
            y = editor.slice(y, axis + 2, before, size - after)
    return [y]


_SLIDING = "auto_pad pads kernel_shape strides dilations"
WINDOWS = {
    "MaxPool": Expansion(_max_pool, "X", f"{_SLIDING} ceil_mode storage_order", "Y -"),
    "AveragePool": Expansion(_average_pool, "X", f"{_SLIDING} ceil_mode count_include_pad"),
    "LpPool": Expansion(_norm_pool, "X", f"{_SLIDING} ceil_mode p"),
    "Conv": Expansion(_conv, "X W B", f"{_SLIDING} group"),
    "ConvTranspose": Expansion(padded_conv_transpose, "X W B", f"{_SLIDING} group output_padding output_shape"),
}

"""Writes the ops that IREE gets wrong, or lowers only in part, in terms of those that it gets right."""

import math
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor, Expansion, Operand, inputs_of, integers
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.ir.sizes import typical

_SIGNED = {"uint8": "int32", "uint16": "int32", "uint32": "int64"}  # the type that holds all its values
_SIGN_MATTERS = "Div Mod Abs Sign Clip Min Max ReduceMin ReduceMax ReduceMean ArgMin ArgMax TopK"
_COMPARISONS = "Greater GreaterOrEqual Less LessOrEqual"


def _in_a_signed_type(editor: Editor, node: Any) -> list[Operand] | None:
    """IREE takes unsigned integers for signed ones."""
    dtype = editor.dtype(node.input[0])
    if dtype not in _SIGNED:
        return None
    inputs = [editor.cast(name, _SIGNED[dtype]) if editor.dtype(name) == dtype else name for name in node.input]
    outputs = editor.add_with_outputs(node.op_type, len(node.output), *inputs, **attributes_of(node))
    keeps_type = not node.op_type.startswith(("Arg", "Greater", "Less"))
    return [editor.cast(outputs[0], dtype) if keeps_type else outputs[0], *outputs[1:]]


def _cast(editor: Editor, node: Any) -> list[Operand] | None:
    """IREE converts a float to a signed integer of the same width, for which the upper half has no value."""
    dtype = helper.tensor_dtype_to_np_dtype(attributes_of(node)["to"]).name
    is_from_float = "float" in editor.dtype(node.input[0])
    return (
        [editor.cast(editor.cast(node.input[0], _SIGNED[dtype]), dtype)] if is_from_float and dtype in _SIGNED else None
    )


def _pool(editor: Editor, node: Any) -> list[Operand] | None:
    """With `ceil_mode`, the last window may hang over the padding. That part is padded too, and counts for nothing."""
    attributes, (x,) = attributes_of(node), node.input
    is_explicit = attributes.pop("auto_pad", "NOTSET") == "NOTSET"
    if not attributes.pop("ceil_mode", 0) or not is_explicit or not editor.are_static(x) or any(node.output[1:]):
        return None
    sizes, kernel = editor.sizes(x)[2:], attributes["kernel_shape"]
    pads, ones = attributes.get("pads", [0] * 2 * len(sizes)), [1] * len(sizes)
    counts_pads, ends, shares = attributes.pop("count_include_pad", 0), [], []
    for axis, (size, stride, dilation) in enumerate(
        zip(map(typical, sizes), attributes.get("strides", ones), attributes.get("dilations", ones), strict=True)
    ):
        before, after, reach = pads[axis], pads[axis + len(sizes)], dilation * (kernel[axis] - 1) + 1
        # A window must start inside the image, or in the padding before it.
        windows = min(math.ceil((before + size + after - reach) / stride) + 1, math.ceil((before + size) / stride))
        taps = np.arange(windows)[:, None] * stride + np.arange(kernel[axis]) * dilation - before
        ends.append(max(0, int(taps.max()) + 1 - size))
        shares.append(((taps < size + after) if counts_pads else (taps >= 0) & (taps < size)).mean(axis=1))
    starts = pads[: len(sizes)]
    if node.op_type == "MaxPool":
        return [editor.add("MaxPool", x, **attributes | {"pads": [*starts, *ends]})]
    padded = editor.add("Pad", x, integers(0, 0, *starts, 0, 0, *ends))
    means = editor.add("AveragePool", padded, **attributes | {"pads": [0] * 2 * len(sizes)})
    return [editor.add("Mul", means, (1 / reduce(np.multiply.outer, shares)).astype(editor.dtype(x)))]


def _pad(editor: Editor, node: Any) -> list[Operand] | None:
    """IREE fails on some padding that repeats the tensor's own elements."""
    (x, pads_name, _, axes_name), mode = inputs_of(node, 4), attributes_of(node).get("mode", "constant")
    pads, axes = (
        editor.constant(pads_name),
        editor.constant(axes_name) if axes_name else np.arange(len(editor.sizes(x))),
    )
    if mode == "constant" or pads is None or axes is None or not editor.are_static(x) or pads.min(initial=0) < 0:
        return None
    for axis, before, after in zip(axes.tolist(), *pads.reshape(2, -1).tolist(), strict=True):
        size = editor.sizes(x)[axis]
        sources = np.pad(np.arange(size), (before, after), mode)
        first, last = (
            [editor.add("Gather", x, at, axis=axis)] if at.size else []
            for at in (sources[:before], sources[before + size :])
        )
        x = editor.add("Concat", *first, x, *last, axis=axis) if before or after else x
    return [x]


def _range(editor: Editor, node: Any) -> list[Operand] | None:
    """IREE works out an open length in floats, and then fails on convolutions of that length."""
    (start, limit, step), dtype = node.input, editor.dtype(node.input[0])
    is_counted = all(editor.elements(name) is not None for name in node.input)  # `open_ops` takes it
    if editor.are_static(*node.output) or is_counted or not dtype:
        return None
    span, stride = (editor.cast(value, "float32") for value in (editor.add("Sub", limit, start), step))
    count = editor.cast(editor.add("Relu", editor.add("Ceil", editor.add("Div", span, stride))), "int64")
    ones = editor.add("Expand", np.int32(1), editor.reshape(count, 1))
    numbers = editor.cast(editor.add("Sub", editor.add("CumSum", ones, np.int64(0)), np.int32(1)), dtype)
    return [editor.add("Add", editor.add("Mul", numbers, step), start)]


def _resize(editor: Editor, node: Any) -> list[Operand] | None:
    """With antialiasing, each axis is multiplied by a matrix of weights."""
    attributes, (x, _, scales_name, sizes_name) = attributes_of(node), inputs_of(node, 4)
    if not attributes.get("antialias") or not editor.are_static(x, *node.output) or "float" not in editor.dtype(x):
        return None
    old, new, scales = editor.sizes(x), editor.sizes(node.output[0]), editor.constant(scales_name)
    is_stretched = attributes.pop("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or not is_stretched or (scales is None and not sizes_name):
        return None
    axes = [axis % len(old) for axis in attributes.pop("axes", range(len(old)))]
    for at, axis in enumerate(axes):
        scale = None if sizes_name or scales is None else scales[at]
        if old[axis] != new[axis] or scale not in (None, 1):
            order = [*range(len(old))]
            order[axis], order[-1] = order[-1], order[axis]
            weights = _resizing_matrix(old[axis], new[axis], scale, attributes).astype(editor.dtype(x))
            x = editor.add(
                "Transpose", editor.add("MatMul", editor.add("Transpose", x, perm=order), weights), perm=order
            )
    return [x]


def _resizing_matrix(old: int, new: int, scale: float | None, attributes: dict[str, Any]) -> Array:
    """Returns what ONNX's reference makes of the rows of an identity matrix."""
    from onnx.reference import ReferenceEvaluator

    given = {"sizes": integers(old, new)} if scale is None else {"scales": np.array([1, scale], np.float32)}
    node = helper.make_node("Resize", ["x", "", *(["", "sizes"] if scale is None else ["scales"])], ["y"], **attributes)
    outputs: Any = ReferenceEvaluator(node).run(None, {"x": np.eye(old, dtype=np.float32), **given})
    return np.asarray(outputs[0])


REPAIRS: dict[str, Expansion] = {
    **dict.fromkeys([*_SIGN_MATTERS.split(), *_COMPARISONS.split()], _in_a_signed_type),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
    "Cast": _cast,
    "Pad": _pad,
    "Range": _range,
    "Resize": _resize,
}

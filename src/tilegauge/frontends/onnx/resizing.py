"""Writes Resize as gathers along one axis after another. IREE lacks some forms, and never finishes compiling others."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import (
    Declined,
    constant_of,
    dtype_of,
    first_input,
    is_float,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.ir.sizes import Size, is_open, known_le

_EXACT_DENOMINATOR = 256  # with a scale of so few bits, a product in f32 is exact for any usual length
_CUBIC_COEFFICIENT = -0.75
_CROPPING = "tf_crop_and_resize"
# With a whole scale, these ways to place and to round only repeat each element.
_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
_MANY_CHANNELS = 16
_MERGING, _MOST_OPS_BETWEEN = ("Add", "Sum", "Mul", "Concat", "Relu", "Sigmoid", "Identity", "Pad"), 4
_SUPPORT = {"linear": 1, "cubic": 2}  # how far each filter reaches
_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Less": np.less,
    "Equal": np.equal,
    "Where": np.where,
    "Gather": np.take,
    "Or": np.logical_or,
}


@dataclass(frozen=True)
class _Axis:
    """An axis that is resized. Its positions are worked out in f32 and in ONNX Runtime's order, which decides ties."""

    number: int
    old: Size
    new: Size
    scale: Operand
    region: tuple[Operand, Operand] | None = None  # that it is cropped to, from 0 to 1


def _computed(editor: Editor, op: str, *operands: Operand) -> Operand:
    """Works an op of constants out at once. So a fixed axis gets constant indices, which need no guard."""
    is_constant = not any(isinstance(operand, ir.Value) for operand in operands)
    return _IN_NUMPY[op](*operands) if is_constant else editor.add(op, *operands)


def _cast(editor: Editor, operand: Operand, dtype: str) -> Operand:
    return editor.cast(operand, dtype) if isinstance(operand, ir.Value) else operand.astype(dtype)


def _float(editor: Editor, size: Size) -> Operand:
    return np.float32(size) if isinstance(size, int) else editor.cast(editor.integer(size), "float32")


def _operand(value: ir.Value) -> Operand:
    constant = constant_of(value)
    return value if constant is None else constant


def _scaled_size(editor: Editor, old: Size, scale: Operand) -> Size:
    exact = None if isinstance(scale, ir.Value) else Fraction(float(scale))
    if exact and is_open(old) and exact.denominator <= _EXACT_DENOMINATOR:
        return old * exact.numerator // exact.denominator
    return _size(editor, _computed(editor, "Mul", _float(editor, old), scale))


def _size(editor: Editor, length: Operand) -> Size:
    """Rounds a float down."""
    return editor.sizes_in(_cast(editor, length, "int64"))[0]


def _resized_axes(editor: Editor, node: ir.Node) -> list[_Axis]:
    """Leaves out the axes that are known to stay as they are."""
    shape, (roi, sizes) = editor.sizes(first_input(node)), optional_inputs(node, 1, 3)
    add, attributes = partial(_computed, editor), node.attributes
    numbers = [axis % len(shape) for axis in attributes.get_ints("axes", range(len(shape)))]
    olds = [shape[at] for at in numbers]
    if sizes:
        news = editor.sizes_in(sizes)
        factors = [add("Div", _float(editor, new), _float(editor, old)) for new, old in zip(news, olds, strict=True)]
        if (policy := attributes.get_string("keep_aspect_ratio_policy", "stretch")) != "stretch":
            common = reduce(partial(add, {"not_larger": "Min", "not_smaller": "Max"}[policy]), factors)
            news = [_size(editor, add("Add", add("Mul", common, _float(editor, old)), np.float32(0.5))) for old in olds]
            factors = [common] * len(olds)
    else:
        factors = [add("Gather", _operand(required_inputs(node, 2)[0]), np.int64(at)) for at in range(len(olds))]
        news = [_scaled_size(editor, old, factor) for old, factor in zip(olds, factors, strict=True)]
    axes = [_Axis(*fields) for fields in zip(numbers, olds, news, factors, strict=True)]
    if roi and attributes.get_string("coordinate_transformation_mode") == _CROPPING:
        ends = [add("Gather", _cast(editor, _operand(roi), "float32"), np.int64(at)) for at in range(2 * len(axes))]
        return [replace(axis, region=(ends[at], ends[len(axes) + at])) for at, axis in enumerate(axes)]
    return [axis for axis in axes if axis.new != axis.old or not (sizes or _whole(axis.scale) == 1)]


def _whole(scale: Operand) -> int | None:
    return None if isinstance(scale, ir.Value) or float(scale) % 1 else int(scale)


def _sources(editor: Editor, node: ir.Node, axis: _Axis) -> Operand:
    """Returns where each new element lies among the old ones."""
    add, places = partial(_computed, editor), _cast(editor, editor.count(axis.new), "float32")
    half, one = np.float32(0.5), np.float32(1)
    old, new, scale = _float(editor, axis.old), _float(editor, axis.new), axis.scale
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    if axis.region:
        (start, end), last = axis.region, add("Sub", old, one)
        spread = add("Div", add("Mul", add("Mul", places, add("Sub", end, start)), last), add("Sub", new, one))
        middle = add("Mul", add("Mul", add("Add", start, end), half), last)
        return add("Where", add("Less", one, new), add("Add", add("Mul", start, last), spread), middle)
    if mode == "asymmetric":
        return add("Div", places, scale)
    if mode == "align_corners":
        return add("Div", add("Mul", places, add("Sub", old, one)), add("Max", add("Sub", new, one), one))
    centres = add("Div", add("Add", places, half), scale)
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "half_pixel":
        return add("Sub", centres, half)
    if mode == "pytorch_half_pixel":
        return add("Where", add("Less", one, new), add("Sub", centres, half), np.float32(0))
    if mode == "half_pixel_symmetric":
        margin = add("Mul", add("Sub", old, add("Div", new, scale)), half)
        return add("Sub", add("Add", margin, centres), half)
    raise Declined(f"has the attribute coordinate_transformation_mode={mode}, which is not supported")


def _inside(editor: Editor, axis: _Axis, places: Operand) -> Operand:
    return _computed(editor, "Min", _computed(editor, "Max", places, np.float32(0)), _float(editor, axis.old - 1))


def _taken(editor: Editor, x: ir.Value, axis: _Axis, places: Operand) -> ir.Value:
    return editor.add("Gather", x, _cast(editor, _inside(editor, axis, places), "int64"), axis=axis.number)


def _along(editor: Editor, x: ir.Value, axis: _Axis, operand: Operand) -> ir.Value:
    """Shapes a vector, or a row for each new element, so that it meets the axis of `x`."""
    value = editor.value(operand)
    return editor.reshape(value, *editor.sizes(value), *[1] * (len(editor.sizes(x)) - 1 - axis.number))


def _nearest(editor: Editor, node: ir.Node, x: ir.Value, axis: _Axis) -> ir.Value:
    mode = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    placing, times = node.attributes.get_string("coordinate_transformation_mode", "half_pixel"), _whole(axis.scale)
    if times and axis.new == axis.old * times and (placing, mode) in _REPEATING:
        before, after = editor.sizes(x)[: axis.number], editor.sizes(x)[axis.number + 1 :]
        single = editor.reshape(x, *before, axis.old, 1, *after)
        repeated = editor.add("Expand", single, integers(*before, axis.old, times, *after))
        return editor.reshape(repeated, *before, axis.new, *after)
    rounding, shift = {
        "floor": ("Floor", 0),
        "ceil": ("Ceil", 0),
        "round_prefer_floor": ("Ceil", -0.5),
        "round_prefer_ceil": ("Floor", 0.5),
    }[mode]
    shifted = _computed(editor, "Add", _sources(editor, node, axis), np.float32(shift))
    return _taken(editor, x, axis, _computed(editor, rounding, shifted))


def cubic_filter(editor: Editor, distances: Operand, a: float = _CUBIC_COEFFICIENT, dtype: str = "float32") -> Operand:
    """Returns the weights of elements at these distances, by Keys' filter."""
    add = partial(_computed, editor)

    def within(reach: int, coefficients: Sequence[float], beyond: Operand) -> Operand:
        total: Operand = np.array(coefficients[0], dtype)
        for coefficient in coefficients[1:]:
            total = add("Add", add("Mul", total, distances), np.array(coefficient, dtype))
        return add("Where", add("Less", distances, np.array(reach, dtype)), total, beyond)

    return within(1, (a + 2, -a - 3, 0, 1), within(2, (a, -5 * a, 8 * a, -4 * a), np.zeros((), dtype)))


def _weights(editor: Editor, node: ir.Node, axis: _Axis, taps: Operand, distances: Operand) -> Operand:
    add, zero = partial(_computed, editor), np.float32(0)
    if node.attributes.get_string("mode") == "linear":
        weights = add("Max", add("Sub", np.float32(1), distances), zero)
    else:
        weights = cubic_filter(editor, distances, node.attributes.get_float("cubic_coeff_a", _CUBIC_COEFFICIENT))
    if node.attributes.get_int("exclude_outside", 0):
        return add("Where", add("Equal", taps, _inside(editor, axis, taps)), weights, zero)
    return weights


def _weighted(editor: Editor, x: ir.Value, axis: _Axis, taps: Operand, weights: Operand) -> ir.Value:
    return editor.add(
        "Mul", _taken(editor, x, axis, taps), _along(editor, x, axis, _cast(editor, weights, dtype_of(x)))
    )


def _interpolated(editor: Editor, node: ir.Node, x: ir.Value, axis: _Axis) -> ir.Value:
    add, sources = partial(_computed, editor), _sources(editor, node, axis)
    reach = _SUPPORT[node.attributes.get_string("mode", "")]
    taps = [add("Add", add("Floor", sources), np.float32(offset)) for offset in range(1 - reach, 1 + reach)]
    weights = [_weights(editor, node, axis, tap, add("Abs", add("Sub", tap, sources))) for tap in taps]
    if node.attributes.get_int("exclude_outside", 0):
        total = reduce(partial(add, "Add"), weights)
        weights = [add("Div", weight, total) for weight in weights]
    return reduce(partial(editor.add, "Add"), map(partial(_weighted, editor, x, axis), taps, weights))


def _antialiased(editor: Editor, node: ir.Node, x: ir.Value, axis: _Axis) -> ir.Value:
    """Stretches the filter of an axis that shrinks. Its many taps lie along an axis of their own."""
    add, sources = partial(_computed, editor), editor.column(_sources(editor, node, axis))
    squeeze, support = add("Min", axis.scale, np.float32(1)), _SUPPORT[node.attributes.get_string("mode", "")]
    reach = _size(editor, add("Ceil", add("Div", np.float32(support), squeeze)))
    offsets = add("Sub", _cast(editor, editor.count(2 * reach), "float32"), _float(editor, reach - 1))
    taps = add("Add", add("Floor", sources), offsets)
    weights = editor.value(
        _weights(editor, node, axis, taps, add("Mul", add("Abs", add("Sub", taps, sources)), squeeze))
    )
    weights = editor.add("Div", weights, editor.reduce("ReduceSum", weights))
    return editor.reduce("ReduceSum", _weighted(editor, x, axis, taps, weights), axis.number + 1, keepdims=0)


def _extrapolated(editor: Editor, node: ir.Node, y: ir.Value, axis: _Axis) -> ir.Value:
    add, sources = partial(_computed, editor), _sources(editor, node, axis)
    is_outside = add("Or", add("Less", sources, np.float32(0)), add("Less", _float(editor, axis.old - 1), sources))
    filler = number(node.attributes.get_float("extrapolation_value", 0.0), y)
    return editor.add("Where", _along(editor, y, axis, is_outside), filler, y)


def _keeps_many_channels(editor: Editor, x: ir.Value, axes: Sequence[_Axis]) -> bool:
    shape = editor.sizes(x)
    return len(shape) == 4 and known_le(_MANY_CHANNELS, shape[1]) and all(axis.number > 1 for axis in axes)


def _is_convolved(image: ir.Value, most_ops: int) -> bool:
    """Says whether a convolution reads the image, after no more than so many ops that merge it with others."""
    users = image.consumers()
    merged = (user.outputs[0] for user in users if most_ops and user.op_type in _MERGING)
    return any("Conv" in user.op_type for user in users) or any(_is_convolved(one, most_ops - 1) for one in merged)


def _resize(editor: Editor, node: ir.Node) -> Outputs:
    x, is_nearest = first_input(node), node.attributes.get_string("mode", "nearest") == "nearest"
    if not (is_nearest or is_float(x)):
        return None
    resized = _nearest if is_nearest else _antialiased if node.attributes.get_int("antialias", 0) else _interpolated
    y = x if is_nearest else widened(editor, x)
    with np.errstate(divide="ignore", invalid="ignore"):  # in what is worked out for an axis of one element, or none
        axes = _resized_axes(editor, node)
        # A convolution runs with its channels last. There a pixel is whole vectors, and the transpositions cancel.
        if moves := _keeps_many_channels(editor, x, axes) and _is_convolved(node.outputs[0], _MOST_OPS_BETWEEN):
            y = editor.add("Transpose", y, perm=[0, 2, 3, 1])
            axes = [replace(axis, number=axis.number - 1) for axis in axes]
        # The slowest axis to gather along comes while the tensor is small. That is the last, or for pixels the first.
        for axis in sorted(axes, key=lambda axis: axis.number, reverse=not moves):
            y = resized(editor, node, y, axis)
        for axis in (axis for axis in axes if axis.region):
            y = _extrapolated(editor, node, y, axis)
    return [editor.cast(editor.add("Transpose", y, perm=[0, 3, 1, 2]) if moves else y, dtype_of(x))]


RESIZES = {
    "Resize": Expansion(
        _resize,
        inputs="X roi scales sizes",
        attributes="antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value"
        " keep_aspect_ratio_policy mode nearest_mode",
        is_optional=True,
    )
}

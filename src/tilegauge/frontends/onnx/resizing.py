"""Writes Resize as gathers along one axis after another. IREE lacks some forms, and never finishes compiling others."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import Declined, constant_of, dtype_of, first_input, is_float, optional_inputs
from tilegauge.ir.sizes import Size

_EXACT_DENOMINATOR = 256  # with a scale of so few bits, a product in f32 is exact for any usual length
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
}


@dataclass(frozen=True)
class _Axis:
    """An axis that is resized. Its positions are worked out in f32 and in ONNX Runtime's order, which decides ties."""

    number: int
    old: Size
    places: Operand  # the numbers of the new elements
    scale: float | None  # unless it depends on an open size

    def count(self, editor: Editor) -> Size:
        return editor.sizes(self.places)[0] if isinstance(self.places, ir.Value) else self.places.size


def _computed(editor: Editor, op: str, *operands: Operand) -> Operand:
    """Works an op of constants out at once. So a fixed axis gets constant indices, which need no guard."""
    is_constant = not any(isinstance(operand, ir.Value) for operand in operands)
    return _IN_NUMPY[op](*operands) if is_constant else editor.add(op, *operands)


def _cast(editor: Editor, operand: Operand, dtype: str) -> Operand:
    return editor.cast(operand, dtype) if isinstance(operand, ir.Value) else operand.astype(dtype)


def _float(editor: Editor, size: Size) -> Operand:
    return np.float32(size) if isinstance(size, int) else editor.cast(editor.integer(size), "float32")


def _scaled_axis(editor: Editor, number: int, old: Size, scale: float) -> _Axis:
    if isinstance(old, int):
        return _Axis(number, old, editor.count(int(np.float32(scale) * np.float32(old))), scale)
    if (exact := Fraction(scale)).denominator <= _EXACT_DENOMINATOR:
        return _Axis(number, old, editor.count(old * exact.numerator // exact.denominator), scale)
    new = editor.cast(editor.add("Mul", _float(editor, old), np.float32(scale)), "int64")
    return _Axis(number, old, editor.add("Range", np.int64(0), new, np.int64(1)), scale)


def _resized_axes(editor: Editor, node: ir.Node) -> list[_Axis] | None:
    """Returns None if the scales or the sizes follow from the data."""
    shape, (scales, sizes) = editor.sizes(first_input(node)), optional_inputs(node, 2, 3)
    numbers = [axis % len(shape) for axis in node.attributes.get_ints("axes", range(len(shape)))]
    if sizes:
        axes = []
        for at, new in zip(numbers, editor.call(node).sizes(3), strict=True):
            if new != (old := shape[at]):
                scale = new / old if isinstance(new, int) and isinstance(old, int) else None
                axes.append(_Axis(at, old, editor.count(new), scale))
        return axes
    if (factors := constant_of(scales)) is None:
        return None
    pairs = zip(numbers, factors.tolist(), strict=True)
    return [_scaled_axis(editor, at, shape[at], scale) for at, scale in pairs if scale != 1]


def _sources(editor: Editor, node: ir.Node, axis: _Axis) -> Operand:
    """Returns where each new element lies among the old ones."""
    add, places = partial(_computed, editor), _cast(editor, axis.places, "float32")
    half, one = np.float32(0.5), np.float32(1)
    old, new = _float(editor, axis.old), _float(editor, axis.count(editor))
    scale = add("Div", new, old) if axis.scale is None else np.float32(axis.scale)
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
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


def _nearest(editor: Editor, node: ir.Node, x: ir.Value, axis: _Axis) -> ir.Value:
    mode, sources = node.attributes.get_string("nearest_mode", "round_prefer_floor"), _sources(editor, node, axis)
    rounding, shift = {
        "floor": ("Floor", 0),
        "ceil": ("Ceil", 0),
        "round_prefer_floor": ("Ceil", -0.5),
        "round_prefer_ceil": ("Floor", 0.5),
    }[mode]
    return _taken(editor, x, axis, _computed(editor, rounding, _computed(editor, "Add", sources, np.float32(shift))))


def _filter(editor: Editor, node: ir.Node, distances: Operand) -> Operand:
    """Returns the weights of elements at these distances."""

    def polynomial(*coefficients: float) -> Operand:
        total: Operand = np.float32(coefficients[0])
        for coefficient in coefficients[1:]:
            total = _computed(editor, "Add", _computed(editor, "Mul", total, distances), np.float32(coefficient))
        return total

    def within(reach: int, near: Operand, far: Operand) -> Operand:
        return _computed(editor, "Where", _computed(editor, "Less", distances, np.float32(reach)), near, far)

    if node.attributes.get_string("mode") == "linear":
        return within(1, polynomial(-1, 1), np.float32(0))
    a = node.attributes.get_float("cubic_coeff_a", -0.75)
    return within(1, polynomial(a + 2, -a - 3, 0, 1), within(2, polynomial(a, -5 * a, 8 * a, -4 * a), np.float32(0)))


def _interpolated(editor: Editor, node: ir.Node, x: ir.Value, axis: _Axis) -> ir.Value:
    """Antialiasing stretches the filter of an axis that shrinks."""
    add, attributes, sources, squeeze = partial(_computed, editor), node.attributes, _sources(editor, node, axis), 1.0
    if attributes.get_int("antialias", 0):
        if axis.scale is None:
            raise Declined("has the attribute antialias, which is not supported where an open size decides the scale")
        squeeze = min(axis.scale, 1.0)
    reach = math.ceil(_SUPPORT[attributes.get_string("mode", "")] / squeeze)
    taps = [add("Add", add("Floor", sources), np.float32(offset)) for offset in range(1 - reach, 1 + reach)]
    distances = (add("Mul", add("Abs", add("Sub", tap, sources)), np.float32(squeeze)) for tap in taps)
    weights = [_filter(editor, node, own) for own in distances]
    excludes_outside = attributes.get_int("exclude_outside", 0)
    if excludes_outside:
        are_inside = (add("Equal", tap, _inside(editor, axis, tap)) for tap in taps)
        weights = [add("Where", *pair, np.float32(0)) for pair in zip(are_inside, weights, strict=True)]
    if squeeze < 1 or excludes_outside:
        total = reduce(partial(add, "Add"), weights)
        weights = [add("Div", weight, total) for weight in weights]
    shape = axis.count(editor), *[1] * (len(editor.sizes(x)) - 1 - axis.number)
    terms = (
        editor.add("Mul", _taken(editor, x, axis, tap), editor.reshape(_cast(editor, weight, dtype_of(x)), *shape))
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(partial(editor.add, "Add"), terms)


def _resize(editor: Editor, node: ir.Node) -> Outputs:
    x, is_nearest = first_input(node), node.attributes.get_string("mode", "nearest") == "nearest"
    is_cropped = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or not (is_nearest or is_float(x)) or (axes := _resized_axes(editor, node)) is None:
        return None
    y = x if is_nearest else widened(editor, x)
    # The last axis is the slowest to gather along, so it comes while the tensor is small.
    for axis in sorted(axes, key=lambda axis: -axis.number):
        y = (_nearest if is_nearest else _interpolated)(editor, node, y, axis)
    return [editor.cast(y, dtype_of(x))]


RESIZES = {
    "Resize": Expansion(
        _resize,
        inputs="X roi scales sizes",
        attributes="antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value"
        " mode nearest_mode",
        is_optional=True,
    )
}

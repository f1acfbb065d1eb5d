"""Follows open sizes through an ONNX graph: the shape of each value, and the elements of those that hold shapes.

ONNX's own inference passes a size's name on, but does no arithmetic with it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.ir.sizes import Size, fixed_shape, is_never_negative, is_open, least, most, product

Sizes: TypeAlias = tuple[Size, ...]

BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Where", "PRelu", "And", "Or"}
BROADCASTING |= {"Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_TO_THE_END = 2**31 - 1  # or more, as the end of a slice


@dataclass(frozen=True)
class Call:
    """What is known of a node's inputs. The elements are Python's integers, or open sizes."""

    attributes: Mapping[str, Any]
    shapes: Sequence[Sizes | None]
    elements: Sequence[Array | None]
    is_given: Sequence[bool]

    @property
    def shape(self) -> Sizes:
        """That of the first input."""
        if self.shapes[0] is None:
            raise Unknown
        return self.shapes[0]

    def array(self, at: int) -> Array:
        if (elements := self.elements[at]) is None:
            raise Unknown
        return elements

    @property
    def arrays(self) -> list[Array]:
        return [self.array(at) for at in range(len(self.elements))]

    def listed(self, at: int, default: Sequence[Size] = ()) -> list[Size]:
        """Returns the elements of an input, or the default for one that is left out."""
        return list(self.array(at).flat if any(self.is_given[at : at + 1]) else default)


class Unknown(Exception):
    """A rule needs what is known only at run time."""


@dataclass(frozen=True)
class Window:
    """What a Slice takes of each axis."""

    starts: Sizes
    sizes: Sizes
    steps: Sizes


def _place(bound: Size, size: Size) -> Size:
    """Returns where a slice's bound lies on an axis. An open axis that is sliced has at least one element."""
    if not isinstance(bound, int):
        if is_never_negative(bound, floor=1):
            return least(bound, size)
        if is_never_negative(-bound - 1, floor=1):
            return most(bound + size, 0)
        raise Unknown
    if is_open(size) and abs(bound) in (0, 1):
        return bound if bound >= 0 else size - 1
    if abs(bound) >= _TO_THE_END:
        return size if bound > 0 else 0
    return least(bound, size) if bound >= 0 else most(bound + size, 0)


def window_of(call: Call) -> Window:
    shape, bounds = call.shape, call.listed(1)
    starts: list[Size] = [0] * len(shape)
    sizes, steps = list(shape), [1] * len(shape)
    axes = fixed_shape(call.listed(3, range(len(bounds))))
    for axis, start, end, step in zip(axes, bounds, call.listed(2), call.listed(4, [1] * len(bounds)), strict=True):
        if not isinstance(step, int) or step < 1:
            raise Unknown
        starts[axis], steps[axis] = _place(start, shape[axis]), step
        span = _place(end, shape[axis]) - starts[axis]
        sizes[axis] = (span if is_never_negative(span, floor=1) else most(span, 0)) + step - 1
        sizes[axis] //= step
    return Window(tuple(starts), tuple(sizes), tuple(steps))


def _reshaped(call: Call) -> Sizes:
    """An open size is taken as it is, although a 0 stands for the input's size."""
    wanted, copies = call.listed(1), not call.attributes.get("allowzero")
    sizes = [call.shape[axis] if size == 0 and copies else size for axis, size in enumerate(wanted)]
    if -1 not in sizes:
        return tuple(sizes)
    if (others := product(size for size in sizes if size != -1)) == 0:
        raise Unknown
    return tuple(product(call.shape) // others if size == -1 else size for size in sizes)


def _expanded(call: Call) -> Sizes:
    shape, wanted = call.shape, call.listed(1)
    rank = max(len(shape), len(wanted))
    pairs = zip(*([*[1] * (rank - len(sizes)), *sizes] for sizes in (shape, wanted)), strict=True)
    return tuple(own if other == 1 or (own != 1 and not is_open(own)) else other for own, other in pairs)


def _joined(call: Call) -> Sizes:
    shapes, axis = [shape for shape in call.shapes if shape], call.attributes["axis"] % len(call.shape)
    if len(shapes) < len(call.shapes):
        raise Unknown
    return tuple(
        sum(sizes) if at == axis else min(sizes, key=is_open) for at, sizes in enumerate(zip(*shapes, strict=True))
    )


def _flattened(call: Call) -> Sizes:
    axis = call.attributes.get("axis", 1)
    return product(call.shape[:axis]), product(call.shape[axis:])


def _counted(call: Call) -> Sizes:
    (start,), (limit,), (step,) = (call.listed(at) for at in range(3))
    if not isinstance(step, int) or step < 1:
        raise Unknown
    return ((most(limit - start, 0) + step - 1) // step,)


def _padded(call: Call) -> Sizes:
    shape, pads = list(call.shape), call.listed(1)
    for axis, before, after in zip(
        fixed_shape(call.listed(3, range(len(shape)))), pads, pads[len(pads) // 2 :], strict=False
    ):
        shape[axis] += before + after
    return tuple(shape)


SHAPE_RULES: dict[str, Callable[[Call], Sizes]] = {
    "Reshape": _reshaped,
    "Expand": _expanded,
    "Concat": _joined,
    "Flatten": _flattened,
    "Range": _counted,
    "Pad": _padded,
    "Slice": lambda call: window_of(call).sizes,
    "ConstantOfShape": lambda call: tuple(call.listed(0)),
    "Tile": lambda call: tuple(map(operator.mul, call.shape, call.listed(1))),
}


def _elementwise(function: Callable[[Size, Size], Size]) -> Callable[[Call, Sizes], Any]:
    return lambda call, _: reduce(np.frompyfunc(function, 2, 1), call.arrays)


def _equal(left: Size, right: Size) -> Size:
    are_apart = is_never_negative(left - right - 1) or is_never_negative(right - left - 1)
    if left != right and not are_apart:
        raise Unknown
    return int(left == right)


def _divided(left: Size, right: Size) -> Size:
    if right == 0 or not (is_never_negative(left, floor=1) and is_never_negative(right, floor=1)):
        raise Unknown
    return left // right


def _sliced(call: Call, _: Sizes) -> Any:
    window = window_of(call)
    if is_open(*window.starts):
        raise Unknown
    places = zip(window.starts, window.sizes, window.steps, strict=True)
    return call.array(0)[tuple(slice(start, start + size * step, step) for start, size, step in places)]


def _gathered(call: Call, _: Sizes) -> Any:
    if is_open(*call.listed(1)):
        raise Unknown
    return np.take(call.array(0), call.array(1).astype(int), call.attributes.get("axis", 0))


def _filled(call: Call, shape: Sizes) -> Any:
    from onnx import numpy_helper

    return np.full(fixed_shape(shape), int(numpy_helper.to_array(call.attributes["value"]).item()), object)


# Each takes the result's shape too. Only small tensors of wide integers and of booleans are followed.
ELEMENT_RULES: dict[str, Callable[[Call, Sizes], Any]] = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze"), lambda call, _: call.array(0)),
    "Shape": lambda call, _: call.shape[call.attributes.get("start") : call.attributes.get("end")],
    "Size": lambda call, _: product(call.shape),
    "Concat": lambda call, _: np.concatenate(call.arrays, call.attributes["axis"]),
    "Where": lambda call, _: np.where(call.array(0).astype(bool), call.array(1), call.array(2)),
    "Expand": lambda call, shape: np.broadcast_to(call.array(0), fixed_shape(shape)),
    "Transpose": lambda call, _: call.array(0).transpose(call.attributes.get("perm")),
    "Neg": lambda call, _: -call.array(0),
    "Gather": _gathered,
    "Slice": _sliced,
    "ConstantOfShape": _filled,
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Div": _elementwise(_divided),
    "Mod": _elementwise(lambda left, right: left - _divided(left, right) * right),
    "Min": _elementwise(least),
    "Max": _elementwise(most),
    "Equal": _elementwise(_equal),
}


def demands(op: str, call: Call) -> list[tuple[Size, Size]]:
    """Returns pairs of sizes that must be equal. An open size is never broadcast, as IREE has it too."""
    shapes = [shape for shape in call.shapes if shape is not None]
    if op == "Expand" and call.elements[1] is not None:
        shapes = [*shapes[:1], tuple(call.listed(1))] if call.shapes[0] is not None else []
    elif op == "MatMul" and len(shapes) == 2 and min(map(len, shapes)) > 1:
        shapes = [(*shapes[0][:-2], shapes[0][-1]), shapes[1][:-1]]
    elif op == "Concat":
        shapes = [tuple(np.delete(np.array(shape, object), call.attributes["axis"])) for shape in shapes]
    elif op not in BROADCASTING:
        return []
    pairs = (
        pair
        for at, shape in enumerate(shapes)
        for other in shapes[:at]
        for pair in zip(other[::-1], shape[::-1], strict=False)
    )
    return [(left, right) for left, right in pairs if is_open(left) and is_open(right)]

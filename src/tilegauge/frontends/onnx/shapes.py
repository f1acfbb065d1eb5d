"""Follows open sizes through an ONNX graph: each value's shape, the elements of those that hold shapes, and demands.

ONNX's own inference passes a size's name on, but does no arithmetic with it. Every rule here holds for all sizes, 0 and
1 among them, or else records what it needs in `Call.demands`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.ir.sizes import (
    Demands,
    Derived,
    Size,
    ceil_div,
    factors_of,
    fixed_shape,
    is_open,
    known_multiple,
    least,
    most,
    product,
    size_of,
    truncated_div,
)

Sizes: TypeAlias = tuple[Size, ...]

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Where", "PRelu", "And", "Or"}
_BROADCASTING |= {"Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_BROADCASTING |= {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
_PRODUCTS = ("MatMul", "MatMulInteger")
_TO_THE_END = 2**31 - 1  # or more, as a bound of a slice


class Unknown(Exception):
    """A rule needs what is known only at run time."""


@dataclass(frozen=True)
class Call:
    """A node, and what is known of its inputs. The elements are sizes."""

    node: ir.Node
    shapes: Sequence[Sizes | None]
    elements: Sequence[Array | None]
    demands: Demands

    def shape(self, at: int = 0) -> Sizes:
        if (shape := self.shapes[at]) is None:
            raise Unknown
        return shape

    def array(self, at: int) -> Array:
        if (elements := self.elements[at]) is None:
            raise Unknown
        return elements

    @property
    def arrays(self) -> list[Array]:
        return [self.array(at) for at in range(len(self.elements))]

    def listed(self, at: int, default: Sequence[Size] = ()) -> list[Size]:
        """Returns the elements of an input, or the default for one that is left out."""
        return list(self.array(at).flat if any(self.node.inputs[at : at + 1]) else default)

    def numbers(self, at: int, default: Sequence[int] = ()) -> list[int]:
        """Is `listed`, for elements that must be fixed."""
        sizes = self.listed(at, default)
        if is_open(*sizes):
            raise Unknown
        return [size for size in sizes if isinstance(size, int)]

    def sizes(self, at: int) -> Sizes:
        """Is `listed`, for elements that become the sizes of a tensor."""
        for size in filter(is_open, sizes := self.listed(at)):
            self.demands.require_le(0, size)
        return tuple(sizes)

    def least(self, left: Size, right: Size) -> Size:
        """Drops a clamp that the demands so far make idle, as `most` does."""
        if self.demands.known_le(left, right):
            return left
        return right if self.demands.known_le(right, left) else least(left, right)

    def most(self, left: Size, right: Size) -> Size:
        if self.demands.known_le(right, left):
            return left
        return right if self.demands.known_le(left, right) else most(left, right)


@dataclass(frozen=True)
class Cut:
    """What a Slice takes of one axis."""

    start: Size
    size: Size
    step: int = 1


def cuts_of(call: Call) -> list[Cut]:
    shape, starts = call.shape(), call.listed(1)
    cuts = [Cut(0, size) for size in shape]
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, call.listed(2), steps, strict=True):
        size = shape[axis]
        if step > 0:
            first, span = _place(call, start, size, 0, size), _span(call, start, end, size)
        else:
            first = _place(call, start, size, 0, size - 1)
            span = call.most(first - _place(call, end, size, -1, size - 1), 0)
        cuts[axis] = Cut(first, ceil_div(span, abs(step)), step)
    return cuts


def _place(call: Call, bound: Size, size: Size, lowest: int, highest: Size) -> Size:
    """Returns where a slice's bound lies on an axis. A negative one counts from the end."""
    if isinstance(bound, int) and abs(bound) >= _TO_THE_END:
        return highest if bound > 0 else call.least(lowest, highest)
    is_negative = call.least(call.most(-bound, 0), 1)
    return call.least(call.most(bound + is_negative * size, lowest), highest)


def _span(call: Call, start: Size, end: Size, size: Size) -> Size:
    """Returns the length of a slice with a step of 1. The usual ones are spelled so that their bound shows."""
    known_le, is_to_the_end = call.demands.known_le, isinstance(end, int) and end >= _TO_THE_END
    if known_le(0, start) and known_le(0, end):
        rest = call.most(size - start, 0)
        return rest if is_to_the_end else call.least(rest, call.most(end - start, 0))
    if known_le(-_TO_THE_END, start) and known_le(start, -1) and is_to_the_end:
        return call.least(size, -start)
    if known_le(-_TO_THE_END, start) and known_le(start, -1) and known_le(end, -1):
        return call.least(call.most(size + end, 0), call.most(end - start, 0))
    return call.most(_place(call, end, size, 0, size) - _place(call, start, size, 0, size), 0)


@dataclass(frozen=True)
class Window:
    """How a convolution or a pooling slides along one axis."""

    size: Size
    reach: int
    stride: int
    before: Size
    after: Size
    rounds_up: bool

    @property
    def count(self) -> Size:
        room = self.before + self.size + self.after - self.reach
        if not self.rounds_up:
            return room // self.stride + 1
        # A window must start inside the image, or in the padding before it.
        return least(ceil_div(room, self.stride) + 1, ceil_div(self.before + self.size, self.stride))

    @property
    def overhang(self) -> Size:
        """The padding after the image that the windows need."""
        if not self.rounds_up:
            return self.after
        return most((self.count - 1) * self.stride + self.reach - self.before - self.size, 0)


def windows_of(node: ir.Node, sizes: Sizes, kernel: Sequence[int]) -> list[Window]:
    """`sizes` are those of the image's spatial axes."""
    attributes, rank, windows = node.attributes, len(sizes), []
    mode, pads = attributes.get_string("auto_pad", "NOTSET"), attributes.get_ints("pads", [0] * 2 * rank)
    strides, dilations = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        reach = dilation * (kernel[axis] - 1) + 1
        if mode.startswith("SAME"):
            total = most((ceil_div(size, stride) - 1) * stride + reach - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            windows.append(Window(size, reach, stride, before, total - before, rounds_up=False))
        else:
            low, high = (0, 0) if mode == "VALID" else (pads[axis], pads[rank + axis])
            windows.append(Window(size, reach, stride, low, high, bool(attributes.get_int("ceil_mode", 0))))
    return windows


def _pooled(call: Call) -> Sequence[Size | None]:
    """ONNX's own inference counts a last window that starts in the padding, which no runtime does."""
    windows = windows_of(call.node, call.shape()[2:], call.node.attributes["kernel_shape"].as_ints())
    return (*call.shape()[:2], *(None if is_open(window.size) else window.count for window in windows))


def _convolved(call: Call) -> Sequence[Size | None]:
    """An open size is followed only where no rounding enters, since proofs about nested quotients are slow."""
    (batch, _, *image), (filters, _, *kernel) = call.shape(0), call.shape(1)
    if is_open(*kernel):
        raise Unknown
    counts = [window.count for window in windows_of(call.node, tuple(image), fixed_shape(kernel))]
    return (batch, filters, *(None if any(isinstance(one, Derived) for one in factors_of(n)) else n for n in counts))


def _spread(call: Call) -> Sizes:
    """Returns the shape of a ConvTranspose."""
    (batch, _, *image), (_, each, *kernel), attributes = call.shape(0), call.shape(1), call.node.attributes
    if "output_shape" in attributes or attributes.get_string("auto_pad", "NOTSET") != "NOTSET" or is_open(*kernel):
        raise Unknown
    windows = windows_of(call.node, tuple(image), fixed_shape(kernel))
    pairs = zip(windows, attributes.get_ints("output_padding", [0] * len(image)), strict=True)
    sizes = ((one.size - 1) * one.stride + one.reach + extra - one.before - one.after for one, extra in pairs)
    return (batch, each * attributes.get_int("group", 1), *sizes)


def _reshaped(call: Call) -> Sizes:
    shape, sizes, demands = call.shape(), list(call.sizes(1)), call.demands
    if not call.node.attributes.get_int("allowzero", 0):
        # A 0 stands for the input's size, so an open size may be 0 only where that is 0 too.
        for axis, size in enumerate(sizes):
            own = shape[axis] if axis < len(shape) else 1
            if size == 0:
                sizes[axis] = own
            elif is_open(size) and not known_multiple(own, size) and not demands.known_le(1, size):
                demands.require_le(*((own, own * size) if is_open(own) else (1, size)))
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        for size in filter(is_open, sizes):
            factors = [size_of(factor) for factor in factors_of(size)]
            is_product = known_multiple(size, product(factors))
            for factor in factors if is_product else [size]:
                demands.require_le(1, factor)
        sizes[sizes.index(-1)] = product(shape) // others
    if is_open(*shape, *sizes):
        demands.require_equal(product(shape), product(sizes))
    return tuple(sizes)


def _expanded(call: Call) -> Sizes:
    pairs = list(itertools.zip_longest(call.shape()[::-1], call.sizes(1)[::-1], fillvalue=1))[::-1]
    return tuple(own if wanted == 1 or (own != 1 and not is_open(own)) else wanted for own, wanted in pairs)


def _joined(call: Call) -> Sizes:
    axis, shape = call.node.attributes["axis"].as_int() % len(call.shape()), []
    for at, sizes in enumerate(zip(*map(call.shape, range(len(call.shapes))), strict=True)):
        if at != axis and is_open(*sizes):
            for size in sizes[1:]:
                call.demands.require_equal(sizes[0], size)
        shape.append(sum(sizes) if at == axis else min(sizes, key=is_open))
    return tuple(shape)


def _flattened(call: Call) -> Sizes:
    axis = call.node.attributes.get_int("axis", 1)
    return product(call.shape()[:axis]), product(call.shape()[axis:])


def _counted(call: Call) -> Sizes:
    (start,), (limit,), (step,) = call.listed(0), call.listed(1), call.numbers(2)
    return (ceil_div(call.most(limit - start if step > 0 else start - limit, 0), abs(step)),)


def pads_of(call: Call) -> list[tuple[Size, Size]]:
    """Returns what a Pad puts before and after each axis."""
    rank, listed = len(call.shape()), call.listed(1)
    pads: list[tuple[Size, Size]] = [(0, 0)] * rank
    for axis, before, after in zip(call.numbers(3, range(rank)), listed, listed[len(listed) // 2 :], strict=False):
        pads[axis] = before, after
    return pads


def _padded(call: Call) -> Sizes:
    return tuple(before + size + after for size, (before, after) in zip(call.shape(), pads_of(call), strict=True))


def _resized(call: Call) -> Sizes:
    sizes, shape = call.listed(3), list(call.shape())
    if not sizes or call.node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    for axis, size in zip(call.node.attributes.get_ints("axes", range(len(shape))), sizes, strict=True):
        shape[axis] = size
    return tuple(shape)


# Each gives the shape of a node's first output. A size that is None becomes a symbol of its own.
SHAPE_RULES: dict[str, Callable[[Call], Sequence[Size | None]]] = {
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), _pooled),
    "Conv": _convolved,
    "ConvTranspose": _spread,
    "Reshape": _reshaped,
    "Expand": _expanded,
    "Concat": _joined,
    "Flatten": _flattened,
    "Range": _counted,
    "Pad": _padded,
    "Resize": _resized,
    "Slice": lambda call: [cut.size for cut in cuts_of(call)],
    "ConstantOfShape": lambda call: call.sizes(0),
    "Tile": lambda call: list(map(operator.mul, call.shape(), call.sizes(1))),
}

ElementRule: TypeAlias = Callable[[Call, tuple[int, ...]], npt.ArrayLike]


def _elementwise(function: Callable[[Call, Size, Size], Size]) -> ElementRule:
    return lambda call, _: reduce(np.frompyfunc(lambda left, right: function(call, left, right), 2, 1), call.arrays)


def _equal(call: Call, left: Size, right: Size) -> int:
    if left != right and not (call.demands.known_le(left + 1, right) or call.demands.known_le(right + 1, left)):
        raise Unknown
    return int(left == right)


def _divisor(call: Call, size: Size) -> Size:
    if size == 0:
        raise Unknown
    if is_open(size):
        call.demands.require_le(1, call.most(size, -size))
    return size


def _remainder(call: Call, left: Size, right: Size) -> Size:
    right = _divisor(call, right)
    return left - truncated_div(left, right) * right if call.node.attributes.get_int("fmod", 0) else left % right


def _cast(call: Call, _: tuple[int, ...]) -> Array:
    if call.node.attributes.get_int("to") == ir.DataType.BOOL:
        raise Unknown
    return call.array(0)


def _sliced(call: Call, _: tuple[int, ...]) -> Array:
    elements = call.array(0)
    for axis, cut in enumerate(cuts_of(call)):
        if not isinstance(cut.start, int) or not isinstance(cut.size, int):
            raise Unknown
        elements = elements.take(cut.start + cut.step * np.arange(cut.size), axis)
    return elements


def _gathered(call: Call, _: tuple[int, ...]) -> npt.ArrayLike:
    indices = np.array(call.numbers(1), int).reshape(call.array(1).shape)
    return np.take(call.array(0), indices, call.node.attributes.get_int("axis", 0))


def _shape(call: Call, _: tuple[int, ...]) -> Array:
    attributes = call.node.attributes
    return np.array(call.shape()[attributes.get_int("start") : attributes.get_int("end")], object)


def _filled(call: Call, shape: tuple[int, ...]) -> Array:
    return np.full(shape, int(call.node.attributes["value"].as_tensor().numpy().item()), object)


# Each takes the result's shape too. Only small tensors of wide integers and of booleans are followed.
ELEMENT_RULES: dict[str, ElementRule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda call, _: call.array(0)),
    "Size": lambda call, _: np.array(product(call.shape()), object),
    "Concat": lambda call, _: np.concatenate(call.arrays, call.node.attributes["axis"].as_int()),
    "Where": lambda call, _: np.where(call.array(0).astype(bool), call.array(1), call.array(2)),
    "Expand": lambda call, shape: np.broadcast_to(call.array(0), shape),
    "Transpose": lambda call, _: call.array(0).transpose(call.node.attributes.get_ints("perm")),
    "Neg": lambda call, _: -call.array(0),
    "Shape": _shape,
    "Cast": _cast,
    "Gather": _gathered,
    "Slice": _sliced,
    "ConstantOfShape": _filled,
    "Add": _elementwise(lambda _, left, right: left + right),
    "Sub": _elementwise(lambda _, left, right: left - right),
    "Mul": _elementwise(lambda _, left, right: left * right),
    "Div": _elementwise(lambda call, left, right: truncated_div(left, _divisor(call, right))),
    "Mod": _elementwise(_remainder),
    "Min": _elementwise(Call.least),
    "Max": _elementwise(Call.most),
    "Equal": _elementwise(_equal),
}


@dataclass(frozen=True)
class Meeting:
    """An open size of an input, which is broadcast against another size."""

    input: int
    axis: int
    size: Size
    other: Size


def meetings_of(call: Call) -> Iterator[Meeting]:
    """Yields those where the two sizes are not known to be equal, and neither is a fixed 1."""
    op, shapes = call.node.op_type, [shape or () for shape in call.shapes]
    if op in _PRODUCTS:
        shapes = [shape[:-2] for shape in shapes[:2]]
    elif op == "Expand" and call.elements[1] is not None:
        shapes = [shapes[0], tuple(call.listed(1))]
    elif op not in _BROADCASTING:
        return
    for at, others in ((at, others) for at in range(len(shapes)) for others in shapes):
        for back, (size, other) in enumerate(zip(shapes[at][::-1], others[::-1], strict=False), 1):
            if is_open(size) and other not in (1, size):
                yield Meeting(at, len(shapes[at]) - back, size, other)


def require_fitting_inputs(call: Call) -> None:
    """Records what an op demands of its inputs' open sizes. Two that meet must be equal, as IREE has it too."""
    op, demands = call.node.op_type, call.demands
    for meeting in meetings_of(call):
        demands.require_equal(meeting.size, meeting.other)
    if op in _PRODUCTS and is_open(*(depths := (call.shape(0)[-1], call.shape(1)[-2:][0]))):
        demands.require_equal(*depths)
    elif op == "Squeeze":
        for size in filter(is_open, (call.shape()[axis] for axis in call.numbers(1))):
            demands.require_equal(size, 1)
    elif op.removeprefix("Global") in ("AveragePool", "MaxPool", "LpPool"):  # only the batch may be empty
        for size in filter(is_open, call.shape()[1:]):
            demands.require_le(least(call.shape()[0], 1), size)
    elif op == "ReduceMean" and not call.node.attributes.get_int("keepdims", 1):
        # The mean of no values is undefined. One that keeps its axes is mostly a norm's, which then never uses it.
        shape, attributes = call.shape(), call.node.attributes
        named = [axis % len(shape) for axis in attributes.get_ints("axes") or call.numbers(1, [])]
        axes = named or range(0 if attributes.get_int("noop_with_empty_axes", 0) else len(shape))
        if is_open(count := product(shape[axis] for axis in axes)):
            demands.require_le(least(product(size for axis, size in enumerate(shape) if axis not in axes), 1), count)
    elif op == "TopK":  # IREE would clamp k
        demands.require_le(call.listed(1)[0], call.shape()[call.node.attributes.get_int("axis", -1)])
    elif op in ("GatherElements", "ScatterElements"):
        along = call.node.attributes.get_int("axis", 0) % len(call.shape())
        for axis, (size, count) in enumerate(zip(call.shape(0), call.shape(1), strict=True)):
            if axis != along:
                demands.require_le(count, size)

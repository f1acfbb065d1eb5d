"""Finds a convolution's or a pooling's image, behind its padding and behind the zeros that spread it out."""

from dataclasses import dataclass, replace

from tilegauge.ir.access import Access, View, row_major
from tilegauge.ir.loops import Axis, Operand
from tilegauge.ir.matching.reads import RESHAPES, Read, constant_of, has_fixed_places, shape_of, view_of
from tilegauge.ir.matching.roots import fill_of
from tilegauge.ir.ops import Op
from tilegauge.ir.sizes import Size, known_le, product


@dataclass(frozen=True)
class Image:
    read: Read  # by loops of its own: one for each axis of the tensor
    operand: Operand  # its extents leave the padding out
    outside: Op | None = None  # the constant that it is padded with


def image_of(op: Op, operand: Operand) -> Image:
    """`operand` is the op's first, as the op itself sees it."""
    passed, axes = [op], operand.axes
    source = op.operands[0].producer
    if source and _cuts_only_unread_ends(source, axes):
        passed.append(source)
        axes = tuple(replace(axis, extent=size) for axis, size in zip(axes, _source_shape(source), strict=True))
    # A grouped convolution splits its channels after the padding.
    reshape = passed[-1].operands[0].producer
    is_regrouped = bool(reshape and reshape.name in RESHAPES and reshape.operands[0].type.tensor)
    padding = reshape.operands[0].producer if reshape and is_regrouped else reshape
    found = _unpadded(padding, axes) if padding else None
    if not padding or not found:
        return Image(_read(passed), replace(operand, axes=axes))
    axes, outside, more = found
    read = _read([*passed, *([reshape] if reshape and is_regrouped else []), padding])
    return Image(replace(read, passed=(*read.passed, *more)), replace(operand, axes=axes), outside)


def _cuts_only_unread_ends(op: Op, axes: tuple[Axis, ...]) -> bool:
    """Says whether the op is a slice that only shortens axes under a window."""
    if op.name != "tensor.extract_slice" or view_of(op) != View(row_major(_source_shape(op))):
        return False
    return all(axis.loop is None or axis.extent == size for axis, size in zip(axes, _source_shape(op), strict=True))


def _source_shape(op: Op) -> tuple[Size, ...]:
    return shape_of(op.operands[0])


def _read(passed: list[Op]) -> Read:
    extents = {f"axis{at}": extent for at, extent in enumerate(_source_shape(passed[-1]))}
    return Read(passed[-1], 0, Access.dense(extents), extents, tuple(passed[1:]), takes_views=False)


def _unpadded(op: Op, axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], Op, tuple[Op, ...]] | None:
    """If the op pads the windows' axes, returns the axes before it, the constant, and the other ops that it needs."""
    if not op.operands or not op.operands[0].type.tensor or not op.results[0].type.tensor:
        return None
    inner, outer = _source_shape(op), shape_of(op.results[0])
    filled = fill_of(op.operands[1]) if op.name == "tensor.insert_slice" and has_fixed_places(op) else None
    if op.name == "tensor.pad" and len(op.operands) == 1 and min(op.integers("static_high")) >= 0:
        outside, starts, steps = constant_of(op.body[-1].operands[0]), op.integers("static_low"), (1,) * len(inner)
    elif filled and filled[1].number("value") == 0 and len(inner) == len(outer):
        outside, starts, steps = filled[1], op.integers("static_offsets"), op.integers("static_strides")
    else:
        return None
    # An axis is known in either shape by its extent and by the number of elements behind it.
    places = {pair: at for at, pair in enumerate(zip(outer, row_major(outer), strict=True))}
    distances, before = row_major([axis.extent for axis in axes]), list(axes)
    for number, (axis, distance) in enumerate(zip(axes, distances, strict=True)):
        at = places.get((axis.extent, distance)) if axis.loop is None and not known_le(axis.extent, 1) else None
        if at is not None:
            before[number] = Axis(inner[at], axis.terms, starts[at], steps[at])
    is_explained = product(axis.extent for axis in before) == product(inner)
    is_polyphase = all(step == 1 for axis in before if axis.spread > 1 for _, step in axis.terms)
    if outside and is_explained and is_polyphase and min(starts) >= 0:
        return tuple(before), outside, filled or ()
    return None

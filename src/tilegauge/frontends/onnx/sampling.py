"""Writes GridSample as gathers."""

import itertools
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.indexing import taken_along
from tilegauge.frontends.onnx.nodes import (
    MICROSOFT,
    Declined,
    dtype_of,
    number,
    required_inputs,
)
from tilegauge.frontends.onnx.resizing import cubic_filter
from tilegauge.ir.sizes import Size, product

_FARTHEST = 2.0**62  # ONNX Runtime takes a coordinate past this, or a NaN, for the map's lower edge


@dataclass(frozen=True)
class _Tap:
    """A neighbour of each point of a grid, along one axis of the map."""

    offset: ir.Value  # among the map's elements, and always inside it
    is_inside: ir.Value
    weight: ir.Value | None


def _taps(editor: Editor, node: ir.Node, coordinates: ir.Value, size: Size, stride: Size) -> list[_Tap]:
    """The coordinates run from -1 to 1 across the map."""
    add, attributes, constant = editor.add, node.attributes, partial(number, like=coordinates)
    is_aligned, padding = attributes.get_int("align_corners", 0), attributes.get_string("padding_mode", "zeros")
    last, span = (editor.cast(editor.integer(n), dtype_of(coordinates)) for n in (size - 1, size - is_aligned))
    edge = constant(0 if is_aligned else -0.5)
    places = add("Add", add("Mul", add("Mul", add("Add", coordinates, constant(1)), span), constant(0.5)), edge)
    places = add("Where", add("Less", add("Abs", places), constant(_FARTHEST)), places, edge)

    def padded(place: ir.Value) -> ir.Value:
        """Returns the place whose value the padding repeats."""
        if padding == "reflection":
            period = add("Max", span, constant(1))
            wrapped = add("Mod", add("Abs", add("Sub", place, edge)), add("Add", period, period), fmod=1)
            place = add("Add", add("Sub", period, add("Abs", add("Sub", wrapped, period))), edge)
        return place if padding == "zeros" else add("Clip", place, constant(0), last)

    def tap(place: ir.Value, weight: ir.Value | None) -> _Tap:
        nearest = add("Clip", place, constant(0), last)
        offset = add("Mul", editor.cast(nearest, "int64"), editor.integer(stride))
        return _Tap(offset, add("Equal", nearest, place), weight)

    mode = attributes.get_string("mode", "linear").removeprefix("bi")
    if mode == "nearest":
        return [tap(padded(add("Round", places)), None)]
    if mode == "cubic":
        neighbours = [add("Add", add("Floor", places), constant(offset)) for offset in range(-1, 3)]
        distances = [add("Abs", add("Sub", neighbour, places)) for neighbour in neighbours]
        weights = [editor.value(cubic_filter(editor, distance, dtype=dtype_of(places))) for distance in distances]
        return list(map(tap, map(padded, neighbours), weights))
    if mode != "linear":
        raise Declined(f"has the attribute mode={mode}, which is not supported")
    places = padded(places)
    below = add("Floor", places)
    fraction = add("Sub", places, below)
    return [tap(below, add("Sub", constant(1), fraction)), tap(add("Add", below, constant(1)), fraction)]


def _grid_sample(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's own is wrong for points outside the map."""
    x, grid = required_inputs(node)
    editor.demands.require_equal(editor.sizes(x)[0], editor.sizes(grid)[0])
    (batch, channels, *sizes), (_, *points, _) = editor.sizes(x), editor.sizes(grid)
    maps = editor.reshape(widened(editor, x), batch, channels, product(sizes))
    grid = editor.reshape(editor.cast(grid, dtype_of(maps)), batch, 1, product(points), len(sizes))
    taps = [
        _taps(editor, node, editor.add("Gather", grid, np.int64(-1 - axis), axis=3), size, product(sizes[axis + 1 :]))
        for axis, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*taps):
        offsets = reduce(partial(editor.add, "Add"), (tap.offset for tap in corner))
        is_inside = reduce(partial(editor.add, "And"), (tap.is_inside for tap in corner))
        term = editor.add("Where", is_inside, taken_along(editor, maps, offsets, axis=2), number(0, maps))
        terms.append(reduce(partial(editor.add, "Mul"), (tap.weight for tap in corner if tap.weight), term))
    total = reduce(partial(editor.add, "Add"), terms)
    return [editor.reshape(editor.cast(total, dtype_of(x)), batch, channels, *points)]


GRID_SAMPLES = dict.fromkeys(
    ("GridSample", f"{MICROSOFT}.GridSample"), Expansion(_grid_sample, "X grid", "align_corners mode padding_mode")
)

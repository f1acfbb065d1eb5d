"""Writes rotary embeddings as elementwise ops on the two halves of each head, of which IREE makes one pass."""

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import MICROSOFT, first_input, optional_inputs, producer_of, required_inputs
from tilegauge.frontends.onnx.shapes import Cut, cuts_of
from tilegauge.ir.sizes import fixed, product


def _quarter_turned(editor: Editor, pairs: ir.Value, axis: int) -> ir.Value:
    """`axis` counts from the end, and has the two numbers (a, b) of a pair. Returns (-b, a)."""
    first, second = (editor.slice(pairs, axis, at, at + 1) for at in range(2))
    is_first = np.array([True, False]).reshape(2, *[1] * (-1 - axis))
    return editor.add("Where", is_first, editor.add("Neg", second), first)


def rotated(editor: Editor, x: ir.Value, cosines: ir.Value, sines: ir.Value, is_interleaved: bool) -> ir.Value:
    """Turns the leading pairs of each row of `x`. The tables have a number for each pair, and broadcast over `x`."""
    *outer, size = editor.sizes(x)
    half, axis = editor.sizes(cosines)[-1], -1 if is_interleaved else -2
    editor.demands.require_le(2 * half, size)
    turned = x if 2 * half == size else editor.slice(x, -1, 0, 2 * half)
    pairs = editor.reshape(turned, *outer, *((half, 2) if is_interleaved else (2, half)))
    cosines, sines = (editor.add("Unsqueeze", table, integers(axis)) for table in (cosines, sines))
    across = editor.add("Mul", _quarter_turned(editor, pairs, axis), sines)
    turned = editor.reshape(editor.add("Add", editor.add("Mul", pairs, cosines), across), *outer, 2 * half)
    return turned if 2 * half == size else editor.add("Concat", turned, editor.slice(x, -1, 2 * half, size), axis=-1)


def _embedded(editor: Editor, node: ir.Node, tables: list[ir.Value], positions: ir.Value | None) -> Outputs:
    x, attributes = first_input(node), node.attributes
    shape, width = editor.sizes(x), editor.sizes(tables[0])[-1]
    half = attributes.get_int("rotary_embedding_dim", 0) // 2 or fixed(width)
    editor.demands.require_le(half, width)
    if half != width:  # ONNX Runtime reads a table that is wider than it needs as one of narrower rows
        rows = editor.sizes(tables[0])[:-1]
        flat = (editor.slice(editor.reshape(table, -1), 0, 0, product(rows) * half) for table in tables)
        tables = [editor.reshape(table, *rows, half) for table in flat]
    tables = [editor.look_up(table, positions) if positions else table for table in tables]
    cosines, sines = (editor.add("Unsqueeze", table, integers(1 if len(shape) == 4 else 2)) for table in tables)
    if len(shape) == 3:
        heads = attributes.get_int("num_heads", 0) or fixed(shape[2] // (2 * width))
        x = editor.reshape(x, *shape[:2], heads, shape[2] // heads)
    return [editor.reshape(rotated(editor, x, cosines, sines, bool(attributes.get_int("interleaved", 0))), *shape)]


def _rotary_embedding(editor: Editor, node: ir.Node) -> Outputs:
    return _embedded(editor, node, required_inputs(node, 1, 2), optional_inputs(node, 3)[0])


def _microsofts(editor: Editor, node: ir.Node) -> Outputs:
    x, positions, *tables = required_inputs(node, 0, 1, 2, 3)
    if len(editor.sizes(positions)) < 2:  # it is the first token's
        positions = editor.add(
            "Add", editor.reshape(positions), editor.reshape(editor.count(editor.sizes(x)[-2]), 1, -1)
        )
    return _embedded(editor, node, tables, positions)


def _rotate_half(editor: Editor, node: ir.Node) -> Outputs:
    """Takes `Concat(-x[..., half:], x[..., :half])`, as exporters write it. IREE would copy both halves."""
    values = required_inputs(node)
    if len(values) != 2 or not (negation := producer_of(values[0], "Neg")):
        return None
    high, low = (producer_of(value, "Slice") for value in (first_input(negation), values[1]))
    if not high or not low or (x := first_input(low)) is not first_input(high):
        return None
    *outer, size = editor.sizes(x)
    if not isinstance(size, int) or size % 2 or node.attributes["axis"].as_int() not in (-1, len(outer)):
        return None
    for part, start in ((high, size // 2), (low, 0)):
        if cuts_of(editor.call(part)) != [*(Cut(0, whole) for whole in outer), Cut(start, size // 2)]:
            return None
    return [editor.reshape(_quarter_turned(editor, editor.reshape(x, *outer, 2, size // 2), -2), *outer, size)]


_ATTRIBUTES = "interleaved num_heads rotary_embedding_dim"
ROTARY = {
    "RotaryEmbedding": Expansion(_rotary_embedding, "X cos_cache sin_cache position_ids", _ATTRIBUTES),
    f"{MICROSOFT}.RotaryEmbedding": Expansion(
        _microsofts,
        "input position_ids cos_cache sin_cache",
        _ATTRIBUTES,
        defaults={"is_packed_batching": 0, "scale": 1},
    ),
    "Concat": Expansion(_rotate_half, "inputs ...", "axis", is_optional=True),
}

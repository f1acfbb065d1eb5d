"""Writes rotary embeddings as elementwise ops on the two halves of each head, of which IREE makes one pass."""

from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import MICROSOFT, Editor, Expansion, Operand, inputs_of
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.ir.sizes import typical


def _quarter_turned(editor: Editor, pairs: str, axis: int) -> str:
    """`axis` counts from the end, and has the two numbers (a, b) of a pair. Returns (-b, a)."""
    first, second = (editor.slice(pairs, axis, at, at + 1) for at in range(2))
    is_first = np.array([True, False]).reshape(2, *[1] * (-1 - axis))
    return editor.add("Where", is_first, editor.add("Neg", second), first)


def rotated(editor: Editor, x: str, cosines: str, sines: str, is_interleaved: bool) -> str:
    """Turns the leading pairs of each row of `x`. The tables have a number for each pair, and broadcast over `x`."""
    *outer, size = editor.sizes(x)
    half, axis = editor.sizes(cosines)[-1], -1 if is_interleaved else -2
    turned = editor.slice(x, -1, 0, 2 * half) if typical(2 * half) < typical(size) else x
    pairs = editor.reshape(turned, *outer, *((half, 2) if is_interleaved else (2, half)))
    cosines, sines = (editor.add("Unsqueeze", table, np.array([axis])) for table in (cosines, sines))
    across = editor.add("Mul", _quarter_turned(editor, pairs, axis), sines)
    turned = editor.reshape(editor.add("Add", editor.add("Mul", pairs, cosines), across), *outer, 2 * half)
    return (
        editor.add("Concat", turned, editor.slice(x, -1, 2 * half, size), axis=-1)
        if typical(2 * half) < typical(size)
        else turned
    )


def _rotary_embedding(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, (x, *rest) = attributes_of(node), inputs_of(node, 4)
    positions, cosines, sines = rest if node.domain == MICROSOFT else (rest[2], *rest[:2])
    if not editor.are_known(*node.input) or attributes.get("is_packed_batching"):
        return None
    shape, half = editor.sizes(x), editor.sizes(cosines)[-1]
    has_heads = len(shape) == 4
    if node.domain == MICROSOFT and editor.sizes(positions) in ((), (1,)):
        positions = editor.add(
            "Add", positions, editor.reshape(editor.count(shape[-2]), 1, -1)
        )  # it was the first one's
    tables = [editor.add("Gather", table, positions) if positions else table for table in (cosines, sines)]
    cosines, sines = (editor.add("Unsqueeze", table, np.array([1 if has_heads else 2])) for table in tables)
    if not has_heads:
        x = editor.reshape(x, *shape[:2], attributes.get("num_heads") or shape[2] // (2 * half), -1)
    return [editor.reshape(rotated(editor, x, cosines, sines, bool(attributes.get("interleaved"))), *shape)]


def _rotate_half(editor: Editor, node: Any) -> list[Operand] | None:
    """Takes `Concat(-x[..., half:], x[..., :half])`, as exporters write it. IREE would copy both halves."""
    negation, *others = (editor.producers.get(name) for name in node.input)
    if len(others) != 1 or not negation or negation.op_type != "Neg" or not editor.are_known(*node.input):
        return None
    slices, (*outer, half) = (editor.producers.get(negation.input[0]), others[0]), editor.sizes(node.input[0])
    size = 2 * half
    if any(not one or one.op_type != "Slice" for one in slices) or attributes_of(node)["axis"] not in (-1, len(outer)):
        return None
    (x, *same), starts = (
        {one.input[0] for one in slices if one},
        [editor.constant(one.input[1]) for one in slices if one],
    )
    steps = [editor.constant(name) for one in slices if one for name in one.input[4:] if name]
    are_halves = all(editor.shape(name) == (*outer, half) for name in node.input)
    if same or not are_halves or editor.shape(x) != (*outer, size) or not all(np.all(step == 1) for step in steps):
        return None
    if [None if start is None else start.tolist() for start in starts] != [[size // 2], [0]]:
        return None
    return [editor.reshape(_quarter_turned(editor, editor.reshape(x, *outer, 2, size // 2), -2), *outer, size)]


ROTARY: dict[str, Expansion] = {"RotaryEmbedding": _rotary_embedding, "Concat": _rotate_half}

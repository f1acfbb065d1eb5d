"""Writes ONNX's and Microsoft's attention ops as a matmul, a softmax and a matmul, which `ir/attention.py` fuses.

Masks that follow from positions are comparisons of two vectors, so that no rewrite has to store them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import MICROSOFT, Editor, Expansion, Operand, inputs_of, integers
from tilegauge.frontends.onnx.inference import attributes_of
from tilegauge.frontends.onnx.rotary import rotated
from tilegauge.ir.sizes import Size, fixed

_FILTER = -10000.0  # what Microsoft's ops add to the score of a padded key


@dataclass(frozen=True)
class _Heads:
    """Each has the axes batch, head, token and feature. The keys and values may have fewer heads than the queries."""

    queries: str
    keys: str
    values: str


def _split(editor: Editor, x: str, heads: int) -> str:
    shape = editor.sizes(x)
    return (
        x if len(shape) == 4 else editor.add("Transpose", editor.reshape(x, *shape[:2], heads, -1), perm=[0, 2, 1, 3])
    )


def _joined(editor: Editor, x: str) -> str:
    batch, _, tokens, _ = editor.sizes(x)
    return editor.reshape(editor.add("Transpose", x, perm=[0, 2, 1, 3]), batch, tokens, -1)


def _after(editor: Editor, past: str, x: str) -> str:
    return editor.add("Concat", past, x, axis=2) if past and editor.sizes(past)[2] != 0 else x


def _for_each_head(editor: Editor, x: str, heads: Size) -> str:
    batch, groups, *rest = editor.sizes(x)
    if groups == heads:
        return x
    shared = editor.add(
        "Expand", editor.reshape(x, batch, groups, 1, *rest), integers(batch, groups, heads // groups, *rest)
    )
    return editor.reshape(shared, batch, heads, *rest)


def _causal(editor: Editor, heads: _Heads, first: Size) -> str:
    """Returns which keys each query sees, where the first query has the position `first`."""
    queries, keys = (editor.count(editor.sizes(x)[2], "int32") for x in (heads.queries, heads.keys))
    positions = editor.add("Add", editor.column(queries), editor.integer(first, "int32"))
    return editor.add("GreaterOrEqual", positions, keys)


def _attend(
    editor: Editor, heads: _Heads, attributes: dict[str, Any], masks: Sequence[str], may_hide_all: bool = False
) -> str:
    """A mask of booleans hides the keys where it is false. Any other is added to the scores."""
    _, count, _, size = editor.sizes(heads.queries)
    keys, values = (_for_each_head(editor, x, count) for x in (heads.keys, heads.values))
    scores = editor.add("MatMul", heads.queries, editor.add("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = editor.add("Mul", scores, editor.number(attributes.get("scale") or 1 / math.sqrt(fixed(size)), scores))
    if cap := attributes.get("softcap"):
        capped = editor.add("Tanh", editor.add("Mul", scores, editor.number(1 / cap, scores)))
        scores = editor.add("Mul", capped, editor.number(cap, scores))
    for mask in filter(None, masks):
        if editor.dtype(mask) == "bool":
            scores = editor.add("Where", mask, scores, editor.number(-math.inf, scores))
        else:
            scores = editor.add("Add", scores, mask)
    weights = editor.add("Softmax", scores, axis=-1)
    if may_hide_all:  # such a row gives zeros
        weights = editor.add("Where", editor.add("IsNaN", weights), editor.number(0, scores), weights)
    return editor.add("MatMul", weights, values)


def _padding(editor: Editor, mask: str, heads: _Heads, attributes: dict[str, Any]) -> str:
    """Returns what Microsoft's ops add for a mask of ones and zeros, or for one that has each row's length."""
    shape, keys = editor.sizes(mask), editor.sizes(heads.keys)[2]
    if len(shape) == 1:
        is_key = editor.add("Less", editor.count(keys, "int32"), editor.reshape(mask, -1, 1, 1, 1))
    else:
        is_key = editor.add("Greater", editor.reshape(mask, shape[0], 1, -1, shape[-1]), np.int32(0))
    hidden = editor.number(attributes.get("mask_filter_value", _FILTER), heads.queries)
    return editor.add("Where", is_key, editor.number(0, heads.queries), hidden)


def _is_known_mask(editor: Editor, mask: str, batch: Size) -> bool:
    return not mask or editor.sizes(mask) == (batch,) or len(editor.sizes(mask)) in (2, 3)


def _attention(editor: Editor, node: Any) -> list[Operand] | None:
    if not editor.are_known(*node.input):
        return None
    if node.domain == MICROSOFT:
        return _projecting_attention(editor, node)
    attributes, (q, k, v, mask, past_keys, past_values, lengths) = attributes_of(node), inputs_of(node, 7)
    if any(node.output[3:]) or (lengths and attributes.get("is_causal")):
        return None
    k, v = (_split(editor, x, attributes.get("kv_num_heads", 0)) for x in (k, v))
    queries = _split(editor, q, attributes.get("q_num_heads", 0))
    heads = _Heads(queries, _after(editor, past_keys, k), _after(editor, past_values, v))
    keys = editor.sizes(heads.keys)[2]
    if mask and isinstance(short := editor.sizes(mask)[-1], int) and isinstance(keys, int) and 1 < short < keys:
        hidden = editor.number(0 if editor.dtype(mask) == "bool" else -math.inf, mask)
        rest = editor.add("Expand", hidden, integers(*editor.sizes(mask)[:-1], keys - short))
        mask = editor.add("Concat", mask, rest, axis=-1)
    masks = [mask, _causal(editor, heads, keys - editor.sizes(k)[2]) if attributes.get("is_causal") else ""]
    masks += [editor.add("Less", editor.count(keys), editor.reshape(lengths, -1, 1, 1, 1))] if lengths else []
    mixed = _attend(editor, heads, attributes, masks, may_hide_all=bool(mask or lengths))
    return [mixed if len(editor.sizes(q)) == 4 else _joined(editor, mixed), heads.keys, heads.values]


def _microsofts(editor: Editor, heads: _Heads, attributes: dict[str, Any], mask: str, bias: str) -> str:
    first = editor.sizes(heads.keys)[2] - editor.sizes(heads.queries)[2]
    masks = [bias, mask and _padding(editor, mask, heads, attributes)]
    masks += [_causal(editor, heads, first)] if attributes.get("unidirectional") else []
    return _joined(editor, _attend(editor, heads, attributes, masks))


def _projecting_attention(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, (x, weights, bias, mask, past, added) = attributes_of(node), inputs_of(node, 6)
    is_unknown = attributes.get("do_rotary") or attributes.get("past_present_share_buffer")
    if is_unknown or not _is_known_mask(editor, mask, editor.sizes(x)[0]):
        return None
    joined = editor.add("MatMul", x, weights)
    joined = editor.add("Add", joined, bias) if bias else joined
    ends = np.cumsum([0, *attributes.get("qkv_hidden_sizes", [editor.sizes(weights)[1] // 3] * 3)]).tolist()
    q, k, v = (_split(editor, editor.slice(joined, 2, *ends[at : at + 2]), attributes["num_heads"]) for at in range(3))
    pasts = [past and editor.add("Gather", past, np.int64(at)) for at in range(2)]
    heads = _Heads(q, _after(editor, pasts[0], k), _after(editor, pasts[1], v))
    outputs: list[Operand] = [_microsofts(editor, heads, attributes, mask, added)]
    if any(node.output[1:]):
        stacked = (editor.add("Unsqueeze", one, np.array([0])) for one in (heads.keys, heads.values))
        outputs.append(editor.add("Concat", *stacked, axis=0))
    return outputs


def _multi_head_attention(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, (*parts, bias, mask, added, past_keys, past_values) = attributes_of(node), inputs_of(node, 8)
    if not (all(parts) and editor.are_known(*node.input)) or any(node.input[8:]) or any(node.output[3:]):
        return None
    if not _is_known_mask(editor, mask, editor.sizes(parts[0])[0]):
        return None
    start: Size = 0
    for at, part in enumerate(parts):
        if bias and len(shape := editor.sizes(part)) == 3:
            parts[at] = editor.add("Add", part, editor.slice(bias, 0, start, start + shape[2]))
            start += shape[2]
    q, k, v = (_split(editor, part, attributes["num_heads"]) for part in parts)
    heads = _Heads(q, _after(editor, past_keys, k), _after(editor, past_values, v))
    return [_microsofts(editor, heads, attributes, mask, added), heads.keys, heads.values]


def _group_query_attention(editor: Editor, node: Any) -> list[Operand] | None:
    """The new keys go to their positions in the cache. That grows by them, unless the model says otherwise."""
    attributes, (q, k, v, past_keys, past_values, last, _, cosines, sines) = attributes_of(node), inputs_of(node, 9)
    if not editor.are_known(*node.input) or any(node.input[9:]) or attributes.get("smooth_softmax", 0) > 0:
        return None
    counts = attributes["num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]
    if not k:
        ends = (np.cumsum([0, *counts]) * (editor.sizes(q)[2] // sum(counts))).tolist()
        q, k, v = (editor.slice(q, 2, *ends[at : at + 2]) for at in range(3))
    q, k, v = (_split(editor, x, count) for x, count in zip((q, k, v), counts, strict=True))
    tokens, held = editor.sizes(q)[2], editor.sizes(past_keys)[2] if past_keys else 0
    # A prompt starts at 0, and may be padded at its end.
    first = editor.add("Sub", editor.reshape(last, -1, 1, 1, 1), editor.integer(tokens - 1, "int32"))
    first = editor.add("Max", first, np.int32(0))
    positions = editor.add("Add", first, editor.column(editor.count(tokens, "int32")))
    if attributes.get("do_rotary"):
        tables = [editor.add("Gather", table, editor.reshape(positions, -1, 1, tokens)) for table in (cosines, sines)]
        q, k = (rotated(editor, x, tables[0], tables[1], bool(attributes.get("rotary_interleaved"))) for x in (q, k))
    keeps_size = held != 0 and len(node.output) > 1 and editor.shape(node.output[1]) == editor.shape(past_keys)
    places = editor.named(editor.count(held if keeps_size else held + tokens, "int32"))
    keys, values = (_cached(editor, past, new, first, places) for past, new in ((past_keys, k), (past_values, v)))
    masks = [editor.add("GreaterOrEqual", positions, places)]
    if (window := attributes.get("local_window_size", -1)) > 0:
        masks.append(editor.add("Less", editor.add("Sub", positions, np.int32(window)), places))
    return [_joined(editor, _attend(editor, _Heads(q, keys, values), attributes, masks)), keys, values]


def _cached(editor: Editor, past: str, new: str, first: str, places: str) -> str:
    """Returns the cache with the new tokens from the position `first` on."""
    tokens, held = editor.sizes(new)[2], editor.sizes(past)[2] if past else 0
    if held == 0:
        return new
    if editor.sizes(places) != (held,):
        past = editor.add(
            "Concat", past, editor.add("Expand", editor.number(0, new), integers(*editor.sizes(new))), axis=2
        )
    numbers = editor.add("Sub", editor.column(places), first)
    within = editor.add("Min", editor.add("Max", numbers, np.int32(0)), editor.integer(tokens - 1, "int32"))
    if tokens != 1:
        spread = editor.add("Expand", editor.cast(within, "int64"), integers(*editor.sizes(past)))
        new = editor.add("GatherElements", new, spread, axis=2)
    return editor.add("Where", editor.add("Equal", numbers, within), new, past)


ATTENTION: dict[str, Expansion] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}

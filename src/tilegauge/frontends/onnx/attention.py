"""Writes ONNX's and Microsoft's attention ops as a matmul, a softmax and a matmul, which a match joins again.

Masks that follow from positions are comparisons of two vectors, so that no rewrite has to store them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.indexing import taken_along
from tilegauge.frontends.onnx.nodes import (
    MICROSOFT,
    Declined,
    dtype_named_by,
    dtype_of,
    first_input,
    has_used_output,
    largest,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.frontends.onnx.rotary import rotated
from tilegauge.ir.sizes import Size, fixed, is_open
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.moved_rows import moved_rows

_FILTER = -10000.0  # what Microsoft's ops add to the score of a padded key


@dataclass(frozen=True)
class _Heads:
    """Each has the axes batch, head, token and feature. The keys and values may have fewer heads than the queries."""

    queries: ir.Value
    keys: ir.Value
    values: ir.Value


def _split(editor: Editor, x: ir.Value, heads: int) -> ir.Value:
    shape = editor.sizes(x)
    if len(shape) == 4:
        return x
    batch, tokens, width = shape
    return editor.add("Transpose", editor.reshape(x, batch, tokens, heads, width // heads), perm=[0, 2, 1, 3])


def _joined(editor: Editor, x: ir.Value) -> ir.Value:
    batch, heads, tokens, size = editor.sizes(x)
    return editor.reshape(editor.add("Transpose", x, perm=[0, 2, 1, 3]), batch, tokens, heads * size)


def _parts(editor: Editor, x: ir.Value, widths: Sequence[Size]) -> list[ir.Value]:
    """Returns the queries, keys and values that lie side by side in the last axis."""
    return [editor.slice(x, 2, start, end) for start, end in pairwise(accumulate([0, *widths]))]


def _after(editor: Editor, past: ir.Value | None, x: ir.Value, axis: int = 2) -> ir.Value:
    return editor.add("Concat", past, x, axis=axis) if past and editor.sizes(past)[axis] != 0 else x


def _for_each_head(editor: Editor, x: ir.Value, heads: Size) -> ir.Value:
    batch, groups, *rest = editor.sizes(x)
    if groups == heads:
        return x
    shared = editor.add(
        "Expand", editor.reshape(x, batch, groups, 1, *rest), integers(batch, groups, heads // groups, *rest)
    )
    return editor.reshape(shared, batch, heads, *rest)


def _places(editor: Editor, x: ir.Value) -> Operand:
    """Returns the numbers of the tokens."""
    return editor.count(editor.sizes(x)[2], "int32")


def _scores(editor: Editor, node: ir.Node, heads: _Heads) -> ir.Value:
    """Returns the scores scaled, and in f32 or wider, since those of 16-bit floats may overflow."""
    _, count, _, size = editor.sizes(heads.queries)
    keys = _for_each_head(editor, widened(editor, heads.keys), count)
    scores = editor.add("MatMul", widened(editor, heads.queries), editor.add("Transpose", keys, perm=[0, 1, 3, 2]))
    if (scale := node.attributes.get_float("scale")) or not is_open(size):
        return editor.add("Mul", scores, number(scale or 1 / math.sqrt(fixed(size)), scores))
    return editor.add("Div", scores, editor.add("Sqrt", editor.cast(editor.integer(size), dtype_of(scores))))


def _capped(editor: Editor, node: ir.Node, scores: ir.Value) -> ir.Value:
    if (cap := node.attributes.get_float("softcap", 0.0)) <= 0:
        return scores
    return editor.add(
        "Mul", editor.add("Tanh", editor.add("Mul", scores, number(1 / cap, scores))), number(cap, scores)
    )


def _masked(editor: Editor, scores: ir.Value, masks: Sequence[ir.Value | None]) -> ir.Value:
    """A mask of booleans adds minus infinity where it is false, so a NaN stays one. Any other mask is added itself."""
    for mask in filter(None, masks):
        if dtype_of(mask) == "bool":
            scores = editor.add("Where", mask, scores, editor.add("Add", scores, number(-math.inf, scores)))
        else:
            scores = editor.add("Add", scores, editor.cast(mask, dtype_of(scores)))
    return scores


def _mixed(editor: Editor, weights: ir.Value, heads: _Heads) -> ir.Value:
    values = _for_each_head(editor, widened(editor, heads.values), editor.sizes(heads.queries)[1])
    return editor.cast(editor.add("MatMul", weights, values), dtype_of(heads.queries))


def _attention(editor: Editor, node: ir.Node) -> Outputs:
    attributes, (q, k, v) = node.attributes, required_inputs(node, 0, 1, 2)
    mask, past_keys, past_values, lengths = optional_inputs(node, 3, 4, 5, 6)
    k, v = (_split(editor, x, attributes.get_int("kv_num_heads", 0)) for x in (k, v))
    queries = _split(editor, q, attributes.get_int("q_num_heads", 0))
    heads = _Heads(queries, _after(editor, past_keys, k), _after(editor, past_values, v))
    keys, dtype = editor.sizes(heads.keys)[2], dtype_of(q)
    if mask:  # it may be short of keys, and hides those that it lacks
        *outer, short = editor.sizes(mask)
        editor.demands.require_le(short, keys)
        hidden = number(0 if dtype_of(mask) == "bool" else -math.inf, mask)
        mask = editor.pad(mask, {len(outer): (0, keys - short)}, hidden)
    seen = _seen_by_position(editor, node, heads, keys - editor.sizes(k)[2], lengths)
    scores = _scores(editor, node, heads)
    capped = _capped(editor, node, scores)
    masked = _masked(editor, capped, [mask, *seen])
    softmax = editor.add("Softmax", widened(editor, masked, dtype_named_by(node, "softmax_precision")), axis=-1)
    weights = editor.cast(softmax, dtype_of(masked))
    if mask:  # as in ONNX Runtime, the lowest finite number hides a key too
        is_bool = dtype_of(mask) == "bool"
        lowest = None if is_bool else editor.add("LessOrEqual", mask, number(-largest(dtype), mask))
        seen.append(editor.add("Not", lowest) if lowest else mask)
    if mask or lengths or attributes.get_int("left_window_size", -1) >= 0:  # a query that sees no key gives zeros
        count = editor.reduce("ReduceSum", editor.cast(reduce(partial(editor.add, "And"), seen), "float32"))
        weights = editor.add("Where", editor.add("Greater", count, np.float32(0)), weights, number(0, weights))
    mixed, shown = _mixed(editor, weights, heads), None
    if has_used_output(node, 3):
        mode = attributes.get_int("qk_matmul_output_mode", 0)
        shown = editor.cast([scores, capped, masked, weights][mode], dtype)
        if mode == 2:  # ONNX Runtime shows a key that is hidden with the lowest finite number
            for visible in seen[: -1 if mask and dtype_of(mask) != "bool" else None]:
                shown = editor.add("Where", visible, shown, number(-largest(dtype), shown))
    return [mixed if len(editor.sizes(q)) == 4 else _joined(editor, mixed), heads.keys, heads.values, shown]


def _seen_by_position(
    editor: Editor, node: ir.Node, heads: _Heads, past: Size, lengths: ir.Value | None
) -> list[ir.Value]:
    """Returns a mask for each limit that ONNX's op sets on the keys that a query sees."""
    attributes, places, masks = node.attributes, editor.value(_places(editor, heads.keys)), []
    first = editor.integer(past, "int32")
    if lengths:
        lengths = editor.below(lengths, editor.sizes(heads.keys)[2] + 1)
        lengths = editor.reshape(editor.cast(lengths, "int32"), -1, 1, 1, 1)
        first = editor.add("Sub", lengths, editor.integer(editor.sizes(heads.queries)[2], "int32"))
        masks.append(editor.add("Less", places, lengths))
    positions = editor.add("Add", editor.column(_places(editor, heads.queries)), first)
    left, right = (min(attributes.get_int(f"{side}_window_size", -1), 2**30) for side in ("left", "right"))
    if attributes.get_int("is_causal", 0):
        masks.append(editor.add("GreaterOrEqual", positions, places))
    elif right >= 0:
        masks.append(editor.add("GreaterOrEqual", editor.add("Add", positions, np.int32(right)), places))
    if left >= 0:
        masks.append(editor.add("LessOrEqual", editor.add("Sub", positions, np.int32(left)), places))
    return masks


def _padding(editor: Editor, node: ir.Node, mask: ir.Value, heads: _Heads) -> ir.Value:
    """Returns what Microsoft's ops add for a mask of ones and zeros, or for one that has each row's length."""
    shape = editor.sizes(mask)
    if len(shape) == 1:
        editor.demands.require_equal(shape[0], editor.sizes(heads.queries)[0])
        is_key = editor.add("Less", _places(editor, heads.keys), editor.reshape(mask, -1, 1, 1, 1))
    elif len(shape) in (2, 3):
        rows = shape[1] if len(shape) == 3 else 1
        is_key = editor.add("Greater", editor.reshape(mask, shape[0], 1, rows, shape[-1]), np.int32(0))
    else:
        raise Declined(f"has a mask of {len(shape)} axes, which is not supported")
    return editor.add(
        "Where", is_key, np.float32(0), np.float32(node.attributes.get_float("mask_filter_value", _FILTER))
    )


def _microsofts(
    editor: Editor, node: ir.Node, heads: _Heads, past: Size, mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    masks = [bias, mask and _padding(editor, node, mask, heads)]
    if node.attributes.get_int("unidirectional", 0):
        queries, keys = (editor.sizes(x)[2] for x in (heads.queries, heads.keys))
        numbers = editor.column(_places(editor, heads.queries))
        positions = editor.add("Add", numbers, editor.integer(past, "int32"))
        if past + queries != keys:  # ONNX Runtime hides nothing from the last query
            is_last = editor.add("Equal", numbers, editor.integer(queries - 1, "int32"))
            positions = editor.add("Where", is_last, editor.integer(keys, "int32"), positions)
        masks.append(editor.add("GreaterOrEqual", positions, _places(editor, heads.keys)))
    weights = editor.add("Softmax", _masked(editor, _scores(editor, node, heads), masks), axis=-1)
    return _joined(editor, _mixed(editor, weights, heads))


def _projecting_attention(editor: Editor, node: ir.Node) -> Outputs:
    (x, weights), (bias, mask, past, added) = required_inputs(node, 0, 1), optional_inputs(node, 2, 3, 4, 5)
    joined = editor.add("MatMul", x, weights)
    joined = editor.add("Add", joined, bias) if bias else joined
    widths = node.attributes.get_ints("qkv_hidden_sizes", [fixed(editor.sizes(weights)[1]) // 3] * 3)
    q, k, v = (_split(editor, part, node.attributes["num_heads"].as_int()) for part in _parts(editor, joined, widths))
    if not past and not has_used_output(node, 1):
        return [_microsofts(editor, node, _Heads(q, k, v), 0, mask, added)]
    stacked = editor.add("Concat", *(editor.add("Unsqueeze", one, integers(0)) for one in (k, v)), axis=0)
    present = _after(editor, past, stacked, axis=3)
    k, v = (editor.reshape(editor.slice(present, 0, at, at + 1), *editor.sizes(present)[1:]) for at in range(2))
    return [_microsofts(editor, node, _Heads(q, k, v), editor.sizes(past)[3] if past else 0, mask, added), present]


def _multi_head_attention(editor: Editor, node: ir.Node) -> Outputs:
    if not all(optional_inputs(node, 1, 2)):
        raise Declined("has its keys and values packed in one input, which is not supported")
    parts = required_inputs(node, 0, 1, 2)
    bias, mask, added, past_keys, past_values = optional_inputs(node, *range(3, 8))
    start: Size = 0
    for at, part in enumerate(parts):
        if bias and len(shape := editor.sizes(part)) == 3:
            parts[at] = editor.add("Add", part, editor.slice(bias, 0, start, start + shape[2]))
            start += shape[2]
    q, k, v = (_split(editor, part, node.attributes["num_heads"].as_int()) for part in parts)
    heads = _Heads(q, _after(editor, past_keys, k), _after(editor, past_values, v))
    past = editor.sizes(past_keys)[2] if past_keys else 0
    return [_microsofts(editor, node, heads, past, mask, added), heads.keys, heads.values]


def _group_query_attention(editor: Editor, node: ir.Node) -> Outputs:
    """The new keys go to their positions in the cache. Past them it holds zeros, as in ONNX Runtime."""
    attributes = node.attributes
    q = first_input(node)
    k, v, past_keys, past_values = optional_inputs(node, 1, 2, 3, 4)
    counts = [attributes[name].as_int() for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    parts = [q, k, v] if k and v else _parts(editor, q, [n * (editor.sizes(q)[2] // sum(counts)) for n in counts])
    q, k, v = (_split(editor, x, count) for x, count in zip(parts, counts, strict=True))
    tokens = editor.sizes(q)[2]
    editor.demands.require_equal(tokens, editor.sizes(k)[2])
    room = _cache_size(editor, node, tokens, past_keys)
    last = editor.reshape(editor.below(required_inputs(node, 5)[0], room), -1, 1, 1, 1)
    # A prompt starts at 0, and may be padded at its end.
    first = editor.add("Max", editor.add("Sub", last, editor.integer(tokens - 1, "int32")), np.int32(0))
    positions = editor.add("Add", first, editor.column(editor.count(tokens, "int32")))
    if attributes.get_int("do_rotary", 0):
        rows = editor.reshape(positions, editor.sizes(positions)[0], 1, tokens)
        cosines, sines = (editor.add("Gather", table, rows) for table in required_inputs(node, 7, 8))
        q, k = (rotated(editor, x, cosines, sines, bool(attributes.get_int("rotary_interleaved", 0))) for x in (q, k))
    places = editor.value(editor.count(room, "int32"))
    held = editor.sizes(past_keys)[2] if past_keys else 0
    if held == room:
        heads = _Heads(q, _overwritten(editor, past_keys, k, first), _overwritten(editor, past_values, v, first))
        presents = [heads.keys, heads.values]
    else:
        # Attention reads the new tokens at the cache's end, so that a step can write them there and harm nothing.
        heads = _Heads(q, _after(editor, past_keys, k), _after(editor, past_values, v))
        presents = [_moved(editor, x, first, held) if held != 0 else x for x in (heads.keys, heads.values)]
        places = _positions_of_rows(editor, places, first, held) if held != 0 else places
    newest = editor.add("Min", positions, last) if attributes.get_int("causal", 1) else last
    masks = [editor.add("GreaterOrEqual", newest, places)]
    if (window := attributes.get_int("local_window_size", -1)) > 0:
        masks.append(editor.add("Less", editor.add("Sub", newest, np.int32(window)), places))
    scores = _capped(editor, node, _scores(editor, node, heads))
    for mask in masks:
        scores = editor.add("Where", mask, scores, number(-math.inf, scores))
    return [_joined(editor, _mixed(editor, _smoothed(editor, node, scores), heads)), *presents]


def _smoothed(editor: Editor, node: ir.Node, scores: ir.Value) -> ir.Value:
    """Returns the softmax, whose sum may have one more term: a sink for each head, or else a score of 0."""
    (sinks,) = optional_inputs(node, 11)
    if not sinks and node.attributes.get_int("smooth_softmax", 0) <= 0:
        return editor.add("Softmax", scores, axis=-1)
    sink = editor.reshape(editor.cast(sinks, dtype_of(scores)), -1, 1, 1) if sinks else number(0, scores)
    peak = editor.add("Max", editor.reduce("ReduceMax", scores), sink)
    terms, last_term = (editor.add("Exp", editor.add("Sub", x, peak)) for x in (scores, sink))
    return editor.add("Div", terms, editor.add("Add", editor.reduce("ReduceSum", terms), last_term))


def _positions_of_rows(editor: Editor, rows: ir.Value, first: ir.Value, held: Size) -> ir.Value:
    """The `held` rows from `first` on are padding, and get a position that no query reaches. The new ones follow."""
    number = editor.add("Sub", rows, editor.integer(held, "int32"))
    old = editor.add("Where", editor.add("Less", rows, first), rows, np.int32(2**31 - 1))
    return editor.add("Where", editor.add("Less", number, np.int32(0)), old, editor.add("Add", first, number))


def _moved(editor: Editor, cache: ir.Value, first: ir.Value, held: Size) -> ir.Value:
    """Returns the cache with the rows after the `held` ones moved to the position `first`."""
    shape = editor.sizes(cache)
    editor.demands.require_equal(editor.sizes(first)[0], shape[0])

    def body(fn: Function) -> Value:
        rows, first_rows = fn.arguments[:2]
        operands = rows.name, first_rows.name, fn.empty(rows.type).name
        return Value(
            fn.scalar("moved", moved_rows(*operands, str(rows.type), *map(fn.size, (held, shape[2] - held)))), rows.type
        )

    return editor.add_function([cache, editor.reshape(first, -1)], shape, dtype_of(cache), body, [held])


def _cache_size(editor: Editor, node: ir.Node, tokens: Size, past: ir.Value | None) -> Size:
    """The cache grows by the new tokens, unless the model's fixed sizes say that it has room for them already."""
    held, totals = editor.sizes(past)[2] if past else 0, editor.elements(required_inputs(node, 6)[0])
    if past and held != 0 and len(node.outputs) > 1 and editor.shape(node.outputs[1]) == editor.shape(past):
        return held
    if totals is None:
        return held + tokens
    (total,) = totals.flat
    if not is_open(total, held) and total <= held:
        return held
    editor.demands.require_equal(held + tokens, total)
    return editor.demands.resolved(held + tokens)


def _overwritten(editor: Editor, past: ir.Value | None, new: ir.Value, first: ir.Value) -> ir.Value:
    """Returns a cache of fixed size, with the new tokens from the position `first` on."""
    if not past:
        return new
    tokens, places = editor.sizes(new)[2], editor.count(editor.sizes(past)[2], "int32")
    numbers = editor.add("Sub", editor.column(places), first)
    within = editor.add("Min", editor.add("Max", numbers, np.int32(0)), editor.integer(tokens - 1, "int32"))
    if tokens != 1:
        new = taken_along(editor, new, within, axis=2)
    earlier = editor.add("Where", editor.add("Less", numbers, np.int32(0)), past, number(0, new))
    return editor.add("Where", editor.add("Equal", numbers, within), new, earlier)


ATTENTION = {
    "Attention": Expansion(
        _attention,
        inputs="Q K V attn_mask past_key past_value nonpad_kv_seqlen",
        attributes="is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
        " left_window_size right_window_size",
        outputs="Y present_key present_value qk_matmul_output",
    ),
    f"{MICROSOFT}.Attention": Expansion(
        _projecting_attention,
        inputs="input weights bias mask_index past attention_bias",
        attributes="num_heads scale mask_filter_value qkv_hidden_sizes unidirectional",
        outputs="output present",
        defaults={"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0},
    ),
    f"{MICROSOFT}.MultiHeadAttention": Expansion(
        _multi_head_attention,
        inputs="query key value bias key_padding_mask attention_bias past_key past_value",
        attributes="num_heads scale mask_filter_value unidirectional",
        outputs="output present_key present_value",
    ),
    f"{MICROSOFT}.GroupQueryAttention": Expansion(
        _group_query_attention,
        inputs="query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache - - head_sink",
        # The epsilons matter only to inputs that are declined.
        attributes="num_heads kv_num_heads scale softcap causal local_window_size do_rotary rotary_interleaved"
        " smooth_softmax qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
        outputs="output present_key present_value",
        defaults={"sliding_window_cache": 0, "qk_output": 0, "kv_cache_bit_width": 0}
        | {"k_quant_type": "NONE", "v_quant_type": "NONE"},
    ),
}

"""Attention and rotary embeddings: ONNX's ops, Microsoft's, and as exporters write them out."""

import numpy as np
from onnx import TensorProto

from fuzzing.graph import fixed, require
from fuzzing.steps.rows import padding_mask


def _head_size(g):
    return g.pick(4, 8, 8, 16, 20)


def _queries(g, heads, size):
    """Returns queries with the axes batch, token and feature, and the size of a head."""
    q = g.operand(g.size(most=3), g.size(), heads * size)
    require(fixed(q.shape[2]) % heads == 0)
    return q, q.shape[2] // heads


def _lengths(g, batch, most, dtype):
    """Returns an input that has a length from 1 to `most` for each sequence."""

    def draw(rng, shape, sizes):
        return rng.integers(1, max(1, sizes.get(most, most)), shape, endpoint=True)

    g.given(most)
    return g.input([batch], dtype, draw)


def _bias_shape(g, batch, heads, tokens, keys):
    return [g.pick(batch, 1), g.pick(heads, 1), tokens, keys]


def onnx_attention(g):
    require(g.opset >= 23)
    groups, size = g.pick(1, 2), _head_size(g)
    heads, attributes = groups * g.pick(1, 1, 2), g.some(0.3, is_causal=1, scale=0.3, softcap=2.0)
    if g.chance(0.6):
        q = g.operand(g.size(most=3), heads, g.size(), size)
        batch, heads, tokens, size = q.shape
    else:
        q, size = _queries(g, heads, size)
        batch, tokens, _ = q.shape
        attributes |= {"q_num_heads": heads, "kv_num_heads": groups}
    new, sizes = g.pick(tokens, g.size()), (fixed(size), g.pick(size, size, 12))
    k, v = (g.input([batch, groups, new, own] if q.rank == 4 else [batch, new, groups * own]) for own in sizes)
    past = g.optional(g.size, share=0.35)
    pasts = [past and g.input([batch, groups, past, own]) for own in sizes]
    mask = None
    if g.chance():
        keys = g.total(past, new) if past else new
        keys = keys - 1 if isinstance(keys, int) and keys > 2 and g.chance(0.15) else keys
        shape = _bias_shape(g, batch, heads, tokens, keys)[g.pick(0, 0, 1, 2) :]
        mask = g.input(shape, g.pick(bool, g.floats))
    lengths = g.optional(_lengths, g, batch, new, np.int64, share=0.25) if g.opset >= 24 and not past else None
    attributes |= g.some(0.15, softmax_precision=TensorProto.FLOAT)
    if g.opset >= 25:
        attributes |= g.some(left_window_size=g.between(0, 3), right_window_size=g.between(0, 2))
    wanted = [True, bool(past), bool(past), g.chance(0.1)]
    attributes |= {"qk_matmul_output_mode": g.between(0, 3)} if wanted[3] else {}
    y, *others = g.add_with_outputs("Attention", wanted, q, k, v, mask, *pasts, lengths, **attributes)
    g.outputs += others
    return y


def _key_mask(g, batch, tokens, keys):
    if g.chance(0.3):
        return _lengths(g, batch, keys, np.int32)
    return padding_mask(g, g.pick([batch, keys], [batch, keys], [batch, tokens, keys]))


def multi_head_attention(g):
    heads = g.pick(1, 2, 4)
    q, size = _queries(g, heads, _head_size(g))
    (batch, tokens, width), value_size = q.shape, g.pick(size, size, 12)
    new, past = g.pick(tokens, tokens, g.size()), g.optional(g.size, share=0.3)
    has_heads = not past and g.chance(0.15)
    k, v = (g.input([batch, heads, new, own] if has_heads else [batch, new, heads * own]) for own in (size, value_size))
    keys = g.total(past, new) if past else new
    operands = [
        g.optional(g.weights, 2 * width + heads * value_size, share=0.4),
        g.optional(_key_mask, g, batch, tokens, keys, share=0.4),
        g.optional(g.input, _bias_shape(g, batch, heads, tokens, keys), share=0.3),
        *(past and g.input([batch, heads, past, own]) for own in (size, value_size)),
    ]
    attributes = g.some(0.3, unidirectional=1, scale=0.3, mask_filter_value=-100.0)
    wanted = [True, *[bool(past) or g.chance(0.2)] * 2]
    y, *others = g.add_with_outputs("ms.MultiHeadAttention", wanted, q, k, v, *operands, num_heads=heads, **attributes)
    g.outputs += others
    return y


def projecting_attention(g):
    x, heads, size = g.operand(g.size(most=3), g.size(), g.width()), g.pick(1, 2), _head_size(g)
    (batch, tokens, depth), past = x.shape, g.optional(g.size, share=0.3)
    attributes = g.some(0.3, unidirectional=1, scale=0.3, mask_filter_value=-100.0)
    widths = [heads * size] * 3
    if not past and g.chance(0.3):
        attributes["qkv_hidden_sizes"] = widths = [*widths[:2], heads * 12]
    keys = g.total(past, tokens) if past else tokens
    operands = [
        g.weights(depth, sum(widths), depth=fixed(depth)),
        g.weights(sum(widths)),
        g.optional(_key_mask, g, batch, tokens, keys),
        past and g.input([2, batch, heads, past, size]),
        None if past else g.optional(g.input, _bias_shape(g, batch, heads, tokens, keys), share=0.3),
    ]
    y, *others = g.add_with_outputs("ms.Attention", [True, bool(past)], x, *operands, num_heads=heads, **attributes)
    g.outputs += others
    return y


def _tables(g, *shape):
    angles = g.rng.uniform(0, 2 * np.pi, shape)
    return g.constant(np.cos(angles), g.floats), g.constant(np.sin(angles), g.floats)


def group_query_attention(g):
    """The lengths follow from the sizes, as a decoder works them out from its mask."""
    require(not g.last)
    groups, size, past = g.pick(1, 2), g.pick(8, 16, 16, 32), g.optional(g.size, share=0.6)
    heads = groups * g.pick(1, 2)
    batch, tokens = g.pick((1, g.size()), (g.size(most=3), 1)) if past else (g.size(most=3), g.size())
    widths = [heads * size, groups * size, groups * size]
    parts = [g.input([batch, tokens, width]) for width in ([sum(widths)] if g.chance(0.25) else widths)]
    pasts = [past and g.input([batch, groups, past, size]) for _ in range(2)]
    terms = (past, tokens) if past else (tokens,)

    def total(less):
        return lambda _, shape, sizes: np.full(shape, sum(sizes.get(term, term) for term in terms) - less)

    last = g.input([batch], np.int32, total(1))
    count = g.add("Add", g.length(parts[0], 1), g.length(pasts[0], 2)) if past else g.length(parts[0], 1)
    count = g.add("Cast", g.add("Squeeze", count, [0]), to=TensorProto.INT32)
    attributes = g.some(0.25, scale=0.3, softcap=2.0, local_window_size=g.between(1, 4)) | g.some(0.1, causal=0)
    tables = ()
    if size >= 16 and g.chance(0.6):
        tables = _tables(g, g.table_length(*terms), g.pick(size // 2, 8))
        attributes |= {"do_rotary": 1} | g.some(rotary_interleaved=1)
    operands = [*parts, *[None] * (3 - len(parts)), *pasts, last, count, *tables]
    attributes |= {"num_heads": heads, "kv_num_heads": groups}
    y, *others = g.add_with_outputs("ms.GroupQueryAttention", [True] * 3, *operands, **attributes)
    g.outputs += others * bool(past or g.chance())
    return y


def written_out_attention(g):
    q = g.operand(g.size(most=3), g.pick(1, 2, 3), g.size(), _head_size(g))
    (batch, heads, tokens, size), keys = q.shape, g.pick(q.shape[2], g.size(most=20))
    k = g.add("Transpose", g.input([batch, heads, keys, size]), perm=[0, 1, 3, 2])
    scores = g.add(g.pick("Mul", "Div"), g.add("MatMul", q, k), g.constant(g.pick(0.25, 3), g.floats))
    shape, mask = [g.pick(batch, 1), 1, g.pick(tokens, 1), keys], g.pick(None, "Add", "Where")
    if mask == "Add":
        scores = g.add("Add", scores, g.input(shape))
    if mask == "Where":
        scores = g.add("Where", g.input(shape, bool), scores, g.constant(g.pick(-np.inf, -1e4), g.floats))
    return g.add("MatMul", g.add("Softmax", scores, axis=-1), g.input([batch, heads, keys, g.pick(size, 12)]))


def rotary_embedding(g):
    heads, size, attributes = g.pick(1, 2, 3), g.pick(4, 8, 16), g.some(interleaved=1)
    if g.chance():
        x = g.operand(g.size(most=3), heads, g.size(), size)
        batch, heads, tokens, size = x.shape
    else:
        x, size = _queries(g, heads, size)
        batch, tokens, _ = x.shape
    turned = g.pick(fixed(size), size, size // 2)
    require(turned % 2 == 0 and turned)
    if turned < size or x.rank == 3:
        attributes["num_heads"] = fixed(heads)
    attributes |= {"rotary_embedding_dim": turned} if turned < size else {}
    length = g.table_length(tokens)
    if g.opset >= 23 and g.chance(0.8):
        if g.chance(0.3):
            return g.add("RotaryEmbedding", x, *(g.input([batch, tokens, turned // 2]) for _ in range(2)), **attributes)
        positions = g.indices([batch, tokens], length)
        return g.add("RotaryEmbedding", x, *_tables(g, length, turned // 2), positions, **attributes)
    if g.chance(0.3):
        positions = g.input([1], np.int64, lambda _, shape, __: np.zeros(shape), length)
    else:
        positions = g.indices([batch, tokens], length)
    return g.add("ms.RotaryEmbedding", x, positions, *_tables(g, length, g.pick(turned, size) // 2), **attributes)


def rotate_half(g):
    x = g.operand(g.size(most=3), g.pick(1, 2), g.size(), g.pick(4, 8, 16))
    half = fixed(x.shape[3]) // 2
    first, second = g.add("Slice", x, [0], [half], [3]), g.add("Slice", x, [half], [2**63 - 1], [-1])
    turned = g.add("Concat", g.add("Neg", second), first, axis=-1)
    cosines, sines = (g.input([1, 1, *x.shape[2:]]) for _ in range(2))
    return g.add("Add", g.add("Mul", x, cosines), g.add("Mul", turned, sines))

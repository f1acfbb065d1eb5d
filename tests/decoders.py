"""A small decoder, with its cache in and out as exporters write it."""

import numpy as np
from graphs import normal, save_onnx

CACHE = "float[batch,2,past,8] past_key_values_0_key, float[batch,2,past,8] past_key_values_0_value"
PRESENT = "float[batch,2,total,8] present_0_key, float[batch,2,total,8] present_0_value"
TEXT = f"""g (int64[batch,tokens] input_ids, int64[batch,total] attention_mask, int64[batch,tokens] position_ids,
    {CACHE}) => (float[batch,1,50] logits, {PRESENT}) {{
    word = Gather(words, input_ids)  place = Gather(places, position_ids)  x = Add(word, place)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0,2,1,3]>(v1)
    present_0_key = Concat<axis=2>(past_key_values_0_key, k)
    present_0_value = Concat<axis=2>(past_key_values_0_value, v)
    cached = Shape(present_0_key)  b = Slice(cached, at0, at1)  t = Slice(cached, at2, at3)
    groups = Concat<axis=0>(b, at2, at2, t, size)  all = Concat<axis=0>(b, at4, t, size)
    k2 = Unsqueeze(present_0_key, at2)  k3 = Expand(k2, groups)  k4 = Reshape(k3, all)
    v2 = Unsqueeze(present_0_value, at2)  v3 = Expand(v2, groups)  v4 = Reshape(v3, all)
    masked = Shape(attention_mask)  length = Gather(masked, one)  keys = Range(zero, length, one)
    queries = Unsqueeze(position_ids, outer)  later = Greater(keys, queries)  hidden = Where(later, lowest, nothing)
    k5 = Transpose<perm=[0,1,3,2]>(k4)  s0 = MatMul(q, k5)  s1 = Add(s0, hidden)  s = Softmax(s1)
    m0 = MatMul(s, v4)  m1 = Transpose<perm=[0,2,1,3]>(m0)  m = Reshape(m1, joined)
    y = Add(x, m)  last = Slice(y, back, end, at1)  logits = MatMul(last, head)
}}"""


def save_decoder(path="decoder.onnx"):
    weights = {"words": normal(50, 32), "places": normal(400, 32), "wq": normal(32, 32) / 8, "head": normal(32, 50)}
    weights |= {
        "wk": normal(32, 16) / 8,
        "wv": normal(33, 16)[1:],
        "lowest": np.float32(-1e30),
        "nothing": np.float32(0),
    }
    numbers = {f"at{n}": [n] for n in range(5)} | {"size": [8], "zero": 0, "one": 1, "outer": [1, 3]}
    numbers |= {"heads": [0, 0, -1, 8], "joined": [0, 0, 32], "back": [-1], "end": [2**63 - 1]}
    return save_onnx(TEXT, path, **weights, **{name: np.int64(value) for name, value in numbers.items()})


def decoder_case(tokens, past):
    return {
        "input_ids": np.arange(tokens)[None] * 7 % 50,
        "attention_mask": np.ones((1, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None],
        "past_key_values_0_key": normal(1, 2, past, 8),
        "past_key_values_0_value": -normal(1, 2, past, 8),
    }

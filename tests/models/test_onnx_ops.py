"""Ops that stock IREE refuses or gets wrong. As we import them, IREE and our rewrites give ONNX Runtime's answer."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, onnx_answers, save_onnx
from tuning.conftest import build, plans, session  # noqa: F401
from tuning.modules import outputs

import tilegauge

RNG = np.random.default_rng(0)
HEADS = "float[2,4,9,8] q, float[2,2,9,8] k, float[2,2,9,8] v"
FLAT = "float[2,9,16] x, float[2,11,16] other"
WAVES = {"cosines": np.cos(normal(16, 4)), "sines": np.sin(normal(16, 4))}
POOL = "kernel_shape=[3,3], strides=[2,2], ceil_mode=1"
# The opset, the inputs, the nodes, and the constants. Each value whose name starts with y is an output.
GRAPHS = {
    "onnx attention": (
        23,
        f"{HEADS}, float[2,2,3,8] past, float[2,1,9,12] added, {FLAT}",
        """y1 = Attention<is_causal=1>(q, k, v)
        y2, y3, y4 = Attention<scale=0.2>(q, k, v, added, past, past)
        y5 = Attention<q_num_heads=4, kv_num_heads=4, softcap=2.0>(x, other, other)
        y6 = Attention(q, v, k, seen)""",
        {"seen": np.tri(9, k=2, dtype=bool)},
    ),
    "microsoft attention": (
        21,
        f"{FLAT}, float[1,2,9,11] added",
        """y1 = com.microsoft.Attention<num_heads=2>(x, joined, bias, lengths)
        y2 = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, joined, bias)
        y3 = com.microsoft.MultiHeadAttention<num_heads=2>(x, other, other, bias, ones, added)""",
        {
            "joined": normal(16, 48) / 4,
            "bias": normal(48),
            "lengths": np.int32([9, 5]),
            "ones": np.tri(2, 11, 7, np.int32),
        },
    ),
    "grouped queries": (
        21,
        "float[1,9,64] q, float[1,9,32] kv, float[1,1,128] packed, float[1,2,7,16] past",
        """y1, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, local_window_size=4,
            softcap=3.0>(q, kv, kv, , , eight, nine)
        y4, y5, y6 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            packed, , , past, past, seven, all, cosines, sines)""",
        {"eight": np.int32([8]), "nine": np.int32(9), "seven": np.int32([7]), "all": np.int32(8)}
        | {"cosines": np.cos(normal(16, 8)), "sines": np.sin(normal(16, 8))},
    ),
    "sinks": (
        21,
        "float[1,9,64] q, float[1,9,32] kv",
        """y1, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, kv, kv, , , eight, nine, , , , , sinks)
        y4, y5, y6 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, smooth_softmax=1>(
            q, kv, kv, , , eight, nine)""",
        {"eight": np.int32([8]), "nine": np.int32(9), "sinks": 2 * normal(4)},
    ),
    "tables in blocks": (
        21,
        "uint8[2,5] bytes",
        """ids = Cast<to=7>(bytes)
        y1 = com.microsoft.GatherBlockQuantized<block_size=16>(packed, ids, scales)
        y2 = com.microsoft.GatherBlockQuantized<block_size=16>(packed, ids, scales, pairs)
        y3 = com.microsoft.GatherBlockQuantized<block_size=16>(signed, ids, scales, zeros)
        y4 = com.microsoft.GatherBlockQuantized<block_size=16>(signed, ids, scales)""",
        {"scales": normal(256, 3), "signed": RNG.integers(-8, 8, (256, 40)).astype(ml_dtypes.int4)}
        | {"packed": RNG.integers(0, 256, (256, 24), np.uint8), "pairs": RNG.integers(0, 256, (256, 2), np.uint8)}
        | {"zeros": RNG.integers(-8, 8, (256, 3)).astype(ml_dtypes.int4)},
    ),
    "rotary": (
        23,
        "float[2,3,5,8] x, float[2,5,16] flat",
        """y1 = RotaryEmbedding(x, cosines, sines, positions)
        y2 = RotaryEmbedding<interleaved=1, num_heads=2>(flat, cosines, sines, positions)
        y3 = com.microsoft.RotaryEmbedding(x, three, cosines, sines)
        low = Slice(x, zero, four, three)  high = Slice(x, four, nine, three)  less = Neg(high)
        y4 = Concat<axis=-1>(less, low)""",
        {**WAVES, "positions": RNG.integers(0, 16, (2, 5))}
        | {name: np.int64([at]) for name, at in (("zero", 0), ("three", 3), ("four", 4), ("nine", 9))},
    ),
    "norms and activations": (
        23,
        "float[2,5,24] x, float[2,5,24] skip",
        """y1 = RMSNormalization(x, gain)  y2 = RMSNormalization<axis=1>(x, table)
        y3, , , y4 = com.microsoft.SkipLayerNormalization(x, skip, gain, gain, gain)
        y5 = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gain)
        y6 = com.microsoft.BiasGelu(x, gain)  y7 = com.microsoft.FastGelu(x, gain)  y8 = com.microsoft.QuickGelu(x)
        y9 = Softsign(x)  y10 = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, skip)
        y11, y12 = com.microsoft.EmbedLayerNormalization(ids, ids, table, table, table, gain, gain, mask)
        y13 = InstanceNormalization(x, five, five)  y14 = GroupNormalization<num_groups=5>(x, five, five)""",
        {"gain": normal(24), "table": normal(5, 24), "five": normal(5)}
        | {"ids": np.int32([[4, 0, 2]]), "mask": np.int32([[1, 1, 0]])},
    ),
    "recurrences": (
        19,
        "float[3,2,5] x, float[2,2,8] start",
        """y1, y2, y3 = LSTM<hidden_size=8, direction="bidirectional">(x, w4, r4, b4, lengths, start, start)
        y4, y5 = GRU<hidden_size=8, direction="reverse", linear_before_reset=1>(x, w3, r3, b3)
        y6 = GRU<hidden_size=8>(x, w3, r3, b3)
        last, y7 = Loop<body = b (int64 i, bool go, float[2,2,8] h) => (bool on, float[2,2,8] n, float[2,2,8] m) {
            on = Identity(go)  n = Tanh(h)  m = Neg(n) }>(three, yes, start)""",
        {"w4": normal(2, 32, 5), "r4": normal(2, 32, 8), "b4": normal(2, 64), "lengths": np.int32([3, 2])}
        | {"w3": normal(1, 24, 5), "r3": normal(1, 24, 8), "b3": normal(1, 48), "three": np.int64(3), "yes": np.True_},
    ),
    "repairs": (
        21,
        "float[1,4,8,8] x, uint8[8,64] u, float[8] row",
        f"""y1 = AveragePool<{POOL}, count_include_pad=1>(x)  y2 = AveragePool<{POOL}, pads=[1,1,1,1]>(x)
        y3 = MaxPool<{POOL}, pads=[1,1,1,1]>(x)
        y4 = Div(u, four)  y5 = Abs(u)  y6 = ReduceMax(u, second)  y7 = ArgMin<axis=1>(u)
        y8 = Pad<mode="edge">(x, pads)  y9 = Pad<mode="reflect">(x, pads)  y10 = Pad<mode="wrap">(x, pads)
        y11 = Resize<mode="linear", antialias=1>(x, , halves)
        weights = DequantizeLinear<axis=0, block_size=16>(nibbles, scales, points)  y12 = Mul(row, weights)""",
        {"four": np.uint8(4), "second": np.int64([1]), "pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1])}
        | {"halves": np.float32([1, 1, 0.5, 0.5]), "scales": abs(normal(4, 8))}
        | {"nibbles": RNG.integers(-8, 8, (64, 8)).astype(ml_dtypes.int4)}
        | {"points": RNG.integers(-8, 8, (4, 8)).astype(ml_dtypes.int4)},
    ),
    "convolutions": (
        19,
        "float[2,6,11] s, float[1,6,5,4] x, float[1,6,3,4,5] volume",
        """up = ConvTranspose<strides=[4], pads=[2,2]>(s, long, bias)  y1 = LeakyRelu(up)
        y2 = ConvTranspose<strides=[2,3], pads=[1,0,1,0], output_padding=[1,0]>(x, square, bias)
        y3 = ConvTranspose<strides=[2,2], group=2>(x, square)
        y4 = ConvTranspose<strides=[2,2], dilations=[2,1]>(x, square)
        y5 = Conv<group=3, pads=[1,1,1,1]>(x, grouped)
        y6 = Conv<pads=[1,0,1,1,0,1]>(volume, cube, bias)  y7 = Conv<pads=[3,3], dilations=[3]>(s, short)""",
        {"long": normal(6, 20, 8), "bias": normal(20), "square": normal(6, 20, 3, 3), "grouped": normal(9, 2, 3, 3)}
        | {"cube": normal(20, 6, 3, 3, 3), "short": normal(7, 6, 3)},
    ),
}
REWRITES = {
    "onnx attention": ["attention"] * 4,
    "microsoft attention": ["attention"] * 3,
    "convolutions": ["polyphase"] * 2,
}


def saved(opset, inputs, nodes, constants, declared=()):
    """Returns the model's path, and inputs for it."""
    text = f"g ({inputs}) => (float unused) {{ {nodes} }}"
    model = onnx.load(path := save_onnx(text, opset=opset, **constants))
    names = [name for node in model.graph.node for name in node.output if name[1:].isdigit() and name[0] == "y"]
    del model.graph.output[:]
    model.graph.output.extend(dict(declared).get(name, onnx.ValueInfoProto(name=name)) for name in names)
    onnx.save(model, path)
    arrays = []
    for number, port in enumerate(model.graph.input):
        shape, rng = [dim.dim_value for dim in port.type.tensor_type.shape.dim], np.random.default_rng(number)
        is_float = port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        arrays.append(rng.standard_normal(shape, np.float32) if is_float else rng.integers(0, 256, shape, np.uint8))
    return path, arrays


def assert_agree(ours, theirs):
    for number, (mine, wanted) in enumerate(zip(ours, theirs, strict=True), 1):
        np.testing.assert_allclose(mine.view(wanted.dtype), wanted, rtol=1e-4, atol=1e-4, err_msg=f"y{number}")


@pytest.mark.parametrize("name", GRAPHS)
def test_the_import_agrees_with_onnx_runtime(plans, build, name):  # noqa: F811
    path, inputs = saved(*GRAPHS[name])
    space, answers = plans(path), onnx_answers(path, inputs)
    for plan in [space.stock()[0], *space.seeds()[:1]]:
        binary = build(space, plan)
        assert space.not_in_force(plan, binary) == []
        assert_agree(outputs(binary.path, inputs), answers)
    layouts = [config.layout for _, config in plan.choices]
    assert all(layouts.count(layout) >= REWRITES[name].count(layout) for layout in REWRITES.get(name, ()))


def test_a_cache_of_fixed_size_gets_the_new_token_at_its_position(plans, build):  # noqa: F811
    nodes = (
        "y1, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, kv, kv, past, past, last, all)"
    )
    caches = [(name, onnx.helper.make_tensor_value_info(name, 1, [1, 2, 8, 16])) for name in ("y2", "y3")]
    ports, constants = (
        "float[1,1,64] q, float[1,1,32] kv, float[1,2,8,16] past",
        {"last": np.int32([5]), "all": np.int32(6)},
    )
    path, inputs = saved(21, ports, nodes, constants, caches)
    space = plans(path)
    (mixed, keys, _), answers = outputs(build(space, space.stock()[0]).path, inputs), onnx_answers(path, inputs)
    assert_agree([mixed, keys], answers[:2])


FUNCTION = """g (float[8,64] x) => (float[8,64] y) { [block] y = local.Block(x, w) }
<domain: "local", opset_import: ["": 17]> Block (a, b) => (c) { m = MatMul(a, b)  c = Relu(m) }"""
BRANCH = """g (float[batch,64,frames] x) => (float[batch,64] y) { s = Shape(x)  n = Gather(s, two)  c = Equal(n, one)
    z = If<then_branch = t () => (float[batch,64] a) { a = Squeeze(x, axes) },
           else_branch = e () => (float[batch,64,frames] b) { b = Identity(x) }>(c)
    [block] y = MatMul(z, w) }"""
LOOP = """g (float[8,64] x) => (float[8,64] y) {
    y = Loop<body = b (int64 i, bool go, float[8,64] h) => (bool again, float[8,64] next) {
        again = Identity(go)  [block] m = MatMul(h, w)  next = Tanh(m) }>(steps, yes, x) }"""
CONTRIB = (
    "g (float[8,64] x) => (float[8,64] y) <float[8,64] m> { [block] m = com.microsoft.FusedMatMul(x, w)  y = Relu(m) }"
)


@pytest.mark.parametrize("text", [FUNCTION, BRANCH, LOOP, CONTRIB], ids=["function", "branch", "loop", "contrib"])
def test_a_matmul_keeps_its_name_and_gets_a_rewrite(quick, plans, build, text):  # noqa: F811
    constants = {
        "w": normal(64, 64) / 8,
        "two": np.int64(2),
        "steps": np.int64(17),  # too many to unroll
        "one": np.int64(1),
        "axes": np.int64([2]),
        "yes": np.True_,
    }
    path, dims = save_onnx(text, **constants), {"batch": 1, "frames": 1} if text == BRANCH else {}
    (row,) = tilegauge.profile(path, peer=True, dims=dims).results
    assert row["status"] == "ok" and any("block" in one["nodes"] and one["has_rewrite"] for one in row["kernels"])
    space, inputs = plans(path, dims=dims), [normal(1, 64, 1) if dims else normal(8, 64)]
    binary = build(space, space.seeds()[0])
    assert list(binary.rewritten) == ["rewrite_0"]
    assert_agree(outputs(binary.path, inputs), onnx_answers(path, inputs))


def test_a_length_that_follows_from_the_data(quick):
    """As in a speech synthesizer: the durations give the length, and convolutions follow."""
    text = """g (float[5] durations) => (float[1,4,n] y) {
        steps = Ceil(durations)  total = ReduceSum<keepdims=0>(steps)  length = Clip(total, one, most)
        times = Range(zero, length, one)  waves = Mul(pitches, times)  signal = Sin(waves)
        c = Conv<pads=[1,1]>(signal, w)  r = LeakyRelu(c)  y = ConvTranspose<strides=[2]>(r, w) }"""
    scalars = {"zero": np.float32(0), "one": np.float32(1), "most": np.float32(100)}
    path = save_onnx(text, **scalars, pitches=normal(1, 4, 1), w=normal(4, 4, 3))
    (row,) = tilegauge.profile(path, peer=True, inputs=["5xf32=1.5,2,3,4,5"]).results
    assert (row["status"], row["reason"]) == ("ok", "")


@pytest.mark.parametrize("verb", ["profile", "tune"])
def test_a_node_that_still_fails_is_named_and_cut_out(cli, verb):
    text = """g (float[4,6] x) => (float[4,6] y) <float[4,6] b> {
        a = Tanh(x)  [odd] b = com.microsoft.Unheard<level=3>(a)  y = Relu(b) }"""
    (row,) = cli(f"{verb} {save_onnx(text)} --format json").rows
    assert row["status"] == "compile_failed" and "the node odd (Unheard, level=3)" in row["reason"]
    folder = Path(row["reproducer"])
    assert "Unheard" in (folder / "compile.log").read_text()
    alone = onnx.load(folder / "node.onnx").graph
    assert [node.name for node in alone.node] == ["odd"] and [port.name for port in alone.input] == ["a"]
    assert "the node odd" in cli(f"profile {folder / 'node.onnx'}").out


def test_a_hot_op_without_a_rewrite_is_pointed_out(quick):
    text = "g (float[512,2048] x) => (float[512,2048] y) { [scan] y = CumSum(x, axis) }"
    (row,) = tilegauge.profile(save_onnx(text, axis=np.int64(1))).results
    assert any(step.startswith("No faster form is known") and "scan" in step for step in row["next_steps"])

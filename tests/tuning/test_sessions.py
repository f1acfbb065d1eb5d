"""A session keeps what is fed back on the device."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import exact_session, normal, save_onnx
from iree import runtime

import tilegauge
from tilegauge.ir.editing import cache_step
from tilegauge.ir.guards.building import Builder, set_operand
from tuning.modules import stock_compile

DELAY = """g (float[n,4] x, float[n,4] last, float[n,4] sum) => (float[n,4] y, float[n,4] next, float[n,4] more) {
    y = Add(last, sum)  next = Identity(x)  more = Add(sum, x)
}"""
# As onnxruntime-genai's builder writes a layer, but with other names.
GROUPED = """g (int64[batch,tokens] ids, int64[batch,total] seen, float[batch,2,past,size] k,
    float[batch,2,past,size] v) => (float[batch,tokens,64] y, float[batch,2,total,size] more_k,
    float[batch,2,total,size] more_v) <float[batch,tokens,64] y> {
    count = ReduceSum<keepdims=0>(seen, axis)  less = Sub(count, axis)  last = Cast<to=6>(less)
    shape = Shape(seen)  length = Gather(shape, one)  all = Cast<to=6>(length)  packed = Gather(words, ids)
    y, more_k, more_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
        packed, , , k, v, last, all, cosines, sines)
}"""
# As that builder writes one without GroupQueryAttention. The mask among the new tokens is spread over the cache.
SPREAD = """g (float[1,tokens,32] x, int64[1,tokens] places, float[1,2,past,size] k, float[1,2,past,size] v)
    => (float[1,tokens,32] y, float[1,2,total,size] more_k, float[1,2,total,size] more_v) <float[1,tokens,32] m> {
    n = SimplifiedLayerNormalization<epsilon=0.00001>(x, gain)
    q = com.microsoft.RotaryEmbedding(n, places, cosines, sines)
    new = Shape<start=1, end=2>(x)  held = Shape<start=2, end=3>(k)  all = Add(new, held)
    square = Concat<axis=0>(new, new)  low = ConstantOfShape<value=float[1] {-1e30}>(square)  later = Trilu(low, one)
    wide = Concat<axis=0>(heads, new, all)  bias = Expand(later, wide)
    m, more_k, more_v = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, n, , , bias, k, v)
    y = com.microsoft.SkipSimplifiedLayerNormalization(m, x, gain)
}"""
CROSS = """g (float[1,1,16] flat, float[1,2,past,8] k, float[1,2,past,8] v, float[1,2,30,8] heard)
    => (float[1,2,1,8] y, float[1,2,total,8] more_k, float[1,2,total,8] more_v, float[1,2,30,8] same) {
    x = Reshape(flat, heads)  t = Tanh(x)  own, more_k, more_v = Attention(x, t, x, , k, v)
    y = Attention(own, heard, heard)  same = Identity(heard)
}"""
FORKS = """
import os, runpy, signal, sys
import numpy as np
import numpy.testing
signal.alarm(60)
session = runpy.run_path("out/model/model.py")["load"]().session()
step = lambda: session(x=np.ones((1, 4), np.float32))["y"][0, 0]
assert [step(), step()] == [0, 2]
if not (child := os.fork()):
    signal.alarm(30)
    np.testing.assert_raises_regex(RuntimeError, "stays in the parent", step)
    session.reset()
    assert [step(), step()] == [0, 2]
    del session
    sys.exit()
assert os.waitpid(child, 0)[1] == 0 and step() == 3
"""


def new_tokens(tokens, past):
    return {name: array for name, array in decoder_case(tokens, past).items() if not name.startswith("past")}


@pytest.mark.parametrize("threads", [2, 3])
def test_a_decoders_cache_starts_empty_grows_to_the_limit_and_is_each_sessions_own(threads):
    """Three threads share out the keys of the two heads."""
    peer, cache = exact_session(save_decoder()), decoder_case(1, 0)
    (row,) = tilegauge.build("decoder.onnx", threads=threads, output="out").results
    assert not row["dropped_rules"]
    assert (b"attention_mix" in Path("out/decoder/tuned.vmfb").read_bytes()) == (threads == 3)
    network = tilegauge.load_model("out/decoder")
    session, other = network.session(), network.session()
    assert [port["name"] for port in (*session.inputs, *session.outputs)] == [*new_tokens(1, 0), "logits"]
    for tokens, past in [(5, 0), *((1, past) for past in range(5, 30)), (369, 30), (1, 399)]:
        logits, cache["past_key_values_0_key"], cache["past_key_values_0_value"] = peer.run(
            None, cache | new_tokens(tokens, past)
        )
        with pytest.raises(ValueError, match="attention_mask"):
            session(**new_tokens(tokens, past) | {"attention_mask": np.ones((1, past + tokens + 1), np.int64)})
        other.reset()
        other(**new_tokens(3, 0))
        np.testing.assert_allclose(session(**new_tokens(tokens, past))["logits"], logits, atol=2e-3)
    with pytest.raises(ValueError, match="position_ids: an index lies outside an axis of size 400"):
        session(**new_tokens(1, 400))
    with pytest.raises(ValueError, match="the inputs are input_ids, attention_mask, position_ids; not"):
        session(**decoder_case(1, 0))
    session.reset()
    np.testing.assert_array_equal(session(**new_tokens(5, 0))["logits"], network(**decoder_case(5, 0))["logits"])


def test_a_step_writes_only_its_new_rows_and_refuses_a_cache_without_room():
    peer, case = exact_session(save_decoder()), decoder_case(2, 5)
    tilegauge.build("decoder.onnx", output="out")
    stock_compile("@flags.txt", "source.mlirbc", "--compile-to=stream", "-o", "stream.mlir", cwd="out/decoder")
    body = Path("out/decoder/stream.mlir").read_text().partition("@step$async(")[2].partition("util.return")[0]
    assert not [line for line in body.splitlines() if "stream.cmd.copy" in line and "<external>" in line]
    module = runtime.load_vm_flatbuffer(Path("out/decoder/tuned.vmfb").read_bytes(), driver="local-task")
    *own, keys, values = case.values()
    rooms = [np.pad(x, [(0, 0), (0, 0), (0, 6), (0, 0)], constant_values=np.nan) for x in (keys, values)]
    given = [runtime.asdevicearray(module._context.config.device, room) for room in rooms]
    logits, *_ = module.step(*own, *given, 5)
    wanted, *presents = peer.run(None, case)
    np.testing.assert_allclose(logits.to_host(), wanted, atol=2e-3)
    for room, present in zip(given, presents, strict=True):
        np.testing.assert_allclose(room.to_host()[:, :, :7], present, atol=1e-4)
        assert np.isnan(room.to_host()[:, :, 7:]).all()
    for past in (10, -1, 2**63 - 1):
        with pytest.raises(ValueError, match="the cache must have room"):
            module.step(*list(decoder_case(2, 10).values())[:3], *given, past)
    with pytest.raises(ValueError, match="shape dimension 2 mismatch"):
        module.step(*own, given[0], rooms[1][:, :, :8], 5)


def test_a_folder_is_profiled_as_a_session_even_on_one_case(quick):
    tilegauge.build(save_decoder(), output="out")
    (row,) = tilegauge.profile("out", cases=[decoder_case(1, 40)]).results
    assert row["generation"]["decoding"] and not [
        kernel for kernel in row["kernels"] if kernel["name"].startswith("main_dispatch")
    ]


def test_a_fault_that_only_a_session_would_meet_is_found(own_cache, monkeypatch):
    write = cache_step._write_in_place

    def write_at_the_end(cache, past, new, total, capacity):
        write(cache, past, new, total, capacity)
        (insert,) = (op for op in cache.imported.results[0].users if op.name == "tensor.insert_slice")
        set_operand(insert, 2, Builder(insert).value("arith.subi", [capacity, new], "index"))

    monkeypatch.setattr(cache_step, "_write_in_place", write_at_the_end)
    monkeypatch.setattr("tilegauge.api.profile.with_wrong_node", lambda row, *_: row)
    (row,) = tilegauge.profile(save_decoder(), repeat=1).results
    assert row["status"] == "wrong"


def test_a_padded_batch_is_right_and_a_refused_call_harms_no_cache():
    waves = {"cosines": np.cos(normal(300, 8)), "sines": np.sin(normal(300, 8))}
    save_onnx(GROUPED, opset=21, words=normal(50, 128), axis=np.int64([1]), one=np.int64(1), **waves)
    dims = {"batch": [1, 2], "tokens": [9, 1], "past": [0, 20]}
    (row,) = tilegauge.build("model.onnx", dims=dims, output="out").results
    assert (row["status"], [rewrite["form"] for rewrite in row["rewrites"]]) == ("ok", ["attention"])
    network, peer = tilegauge.load_model("out/model"), exact_session("model.onnx")
    for lengths in ([6, 6], [6, 3]):
        session, seen, ids = network.session(), np.arange(6) < np.array(lengths)[:, None], np.arange(12).reshape(2, 6)
        cache = dict.fromkeys("kv", np.zeros((2, 2, 0, 16), np.float32))
        for step in range(4):
            inputs = {"ids": ids, "seen": seen.astype(np.int64)}
            for wrong in ({"ids": ids + 50}, {"seen": 0 * inputs["seen"]}):
                with pytest.raises(ValueError, match=next(iter(wrong))):
                    session(**inputs | wrong)
            answers = peer.run(None, inputs | cache)
            for ours, theirs in zip(network(**inputs | cache).values(), answers, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
            np.testing.assert_allclose(session(**inputs)["y"], answers[0], atol=1e-4)
            cache["k"], cache["v"] = answers[1:]
            ids, seen = np.full((2, 1), 20 + step), np.pad(seen, [(0, 0), (0, 1)], constant_values=True)


def test_a_mask_that_is_spread_over_the_cache_takes_a_prompt_and_single_tokens():
    waves = {"cosines": np.cos(normal(300, 8)), "sines": np.sin(normal(300, 8))}
    save_onnx(SPREAD, opset=21, gain=normal(32), heads=np.int64([1, 2]), one=np.int64(1), **waves)
    assert tilegauge.build("model.onnx", output="out").results[0]["status"] == "ok"
    session, peer = tilegauge.load_model("out/model").session(), exact_session("model.onnx")
    cache, xs = dict.fromkeys("kv", np.zeros((1, 2, 0, 16), np.float32)), normal(1, 9, 32)
    for first, end in ((0, 6), (6, 7), (7, 8)):
        inputs = {"x": xs[:, first:end], "places": np.arange(first, end)[None]}
        y, cache["k"], cache["v"] = peer.run(None, inputs | cache)
        np.testing.assert_allclose(session(**inputs)["y"], y, atol=1e-4)
        with pytest.raises(ValueError, match="Expand"):  # as ONNX Runtime does
            session(x=xs[:, :2], places=np.int64([[end, end + 1]]))


def test_a_session_starts_from_a_given_cache_and_keeps_a_cross_cache():
    save_onnx(CROSS, opset=23, heads=np.int64([1, 2, 1, 8]))
    assert tilegauge.build("model.onnx", output="out").results[0]["status"] == "ok"
    network, peer = tilegauge.load_model("out/model"), exact_session("model.onnx")
    first = {"k": normal(1, 2, 254, 8), "v": -normal(1, 2, 254, 8), "heard": normal(1, 2, 30, 8)}
    session = network.session(**first)
    assert [port["name"] for port in (*session.inputs, *session.outputs)] == ["flat", "y"]
    for _ in range(2):
        kept = dict(first)
        for flat in normal(5, 1, 1, 16):
            y, kept["k"], kept["v"], _ = peer.run(None, kept | {"flat": flat})
            np.testing.assert_allclose(session(flat=flat)["y"], y, atol=1e-4)
        session.reset()
    np.testing.assert_array_equal(network.session()(flat=flat, heard=first["heard"])["same"], first["heard"])
    with pytest.raises(ValueError, match=r"v must be float32 of shape \[1, 2, past=254, 8\]"):
        network.session(k=first["k"], v=first["heard"])
    with pytest.raises(ValueError, match="cannot start with other"):
        network.session(other=flat)


def test_a_fed_back_state_starts_as_zeros_of_the_first_calls_size_and_stays_in_the_parent_of_a_fork():
    tilegauge.build(save_onnx(DELAY), dims={"n": [1, 3]}, feed_back=[("next", "last"), ("more", "sum")], output="out")
    session, x, steps = tilegauge.load_model("out/model").session(), np.empty((3, 4), np.float32), normal(20, 3, 4)
    for number, step in enumerate(steps):
        x[...] = step  # the session has its own copy of the last
        wanted = steps[:number].sum(0) + (steps[number - 1] if number else 0)
        np.testing.assert_allclose(session(x=x)["y"], wanted, atol=1e-5)
    with pytest.raises(ValueError, match=r"x must be float32 of shape \[n=3, 4\]"):
        session(x=x[:2])
    session.reset()
    assert not session(x=x[:2])["y"].any()
    subprocess.run([sys.executable, "-c", FORKS], check=True)

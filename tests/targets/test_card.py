"""What only an NVIDIA card can show. Without one, all of these skip."""

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import exact_session, normal, onnx_answers, save_onnx
from kernels.test_rewrites import failures
from targets.test_triton import BLOCK, HALF_ATTENTION, each_problem, sampled

import tilegauge
from tilegauge import Matmul
from tilegauge.core.settings import Settings
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.usefixtures("cuda_card", "triton")


def save_block():
    return save_onnx(BLOCK, w=normal(32, 32) / 8, filters=normal(16, 8, 3, 3), bias=normal(16))


def block_case(length):
    return {"x": normal(2, length, 32), "mask": normal(2, 1, 1, length), "image": normal(1, 8, 6, 6)}


@each_problem
def test_tritons_kernels_are_right(problem):
    with open_session(Settings(target="cuda")) as session:
        assert failures(session, problem, sampled(session.space(problem.scenario()).triton, 6)) == {}


def test_a_model_is_right_at_lengths_that_its_build_never_saw():
    (row,) = tilegauge.build(save_block(), cases=[block_case(9), block_case(40)], target="cuda", output="out").results
    assert row["status"] == "ok" and not row.get("dropped_rules")
    network = tilegauge.load_model("out/model")
    for case in map(block_case, (1, 17, 300)):
        for ours, theirs in zip(network(**case).values(), onnx_answers("model.onnx", case.values()), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_attention_in_halves_passes_its_checks():
    (row,) = tilegauge.build(save_onnx(HALF_ATTENTION, scale=np.float16(0.125)), target="cuda", output="out").results
    assert (row["status"], [one["op"].split()[0] for one in row["rewrites"]]) == ("ok", ["attention"])


def test_a_bad_index_is_refused_and_the_model_goes_on():
    path = save_onnx("g (int64[1,S] ids) => (float[1,S,32] y) { y = Gather(table, ids) }", table=normal(100, 32))
    tilegauge.build(path, cases=[{"ids": np.arange(count)[None]} for count in (8, 32)], target="cuda", output="out")
    network = tilegauge.load_model("out/model")
    for word in (100, 2**32 + 1):
        with pytest.raises(ValueError, match="ids"):
            network(ids=np.full((1, 5), word))
    np.testing.assert_array_equal(network(ids=np.full((1, 1), 99))["y"][0, 0], normal(100, 32)[99])


def test_a_session_keeps_its_cache_on_the_card():
    peer, cache = exact_session(save_decoder()), decoder_case(1, 0)
    tilegauge.build("decoder.onnx", target="cuda", output="out")
    session = tilegauge.load_model("out/decoder").session()
    for tokens, past in [(5, 0), *((1, past) for past in range(5, 30)), (100, 30)]:
        new = {name: array for name, array in decoder_case(tokens, past).items() if not name.startswith("past")}
        logits, cache["past_key_values_0_key"], cache["past_key_values_0_value"] = peer.run(None, cache | new)
        np.testing.assert_allclose(session(**new)["logits"], logits, atol=1e-3)


def test_a_profile_has_kernels_and_the_memory_of_one_call():
    text = "g (float[256,512] x) => (float[256,512] y) { h = MatMul(x, w) y = Softmax(h) }"
    (row,) = tilegauge.profile(save_onnx(text, w=normal(512, 512)), target="cuda").results
    assert row["status"] == "ok" and len(row["kernels"]) >= 2 and all(one["median_ns"] for one in row["kernels"])
    assert 2**19 <= row["device_peak_bytes"] < 2**24


def test_the_peer_runs_on_the_card(torch):
    problem = Matmul(m=512, n=512, k=512, dtype="f16")
    rows = tilegauge.bench(problem, target="cuda", configs=2, peer=True).results
    assert all(row["status"] == "ok" and row["peer"].endswith("(GPU)") and row["peer_median_ns"] for row in rows)

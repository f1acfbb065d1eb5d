"""A session keeps what is fed back on the device."""

import subprocess
import sys

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import exact_session, normal, save_onnx

import tilegauge

DELAY = """g (float[n,4] x, float[n,4] last, float[n,4] sum) => (float[n,4] y, float[n,4] next, float[n,4] more) {
    y = Add(last, sum)  next = Identity(x)  more = Add(sum, x)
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


def test_a_decoders_cache_starts_empty_grows_to_the_limit_and_is_each_sessions_own():
    peer, cache = exact_session(save_decoder()), decoder_case(1, 0)
    tilegauge.build("decoder.onnx", output="out")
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


def test_a_fed_back_state_starts_as_zeros_of_the_first_calls_size_and_stays_in_the_parent_of_a_fork():
    tilegauge.build(save_onnx(DELAY), dims={"n": [1, 3]}, feed_back=[("next", "last"), ("more", "sum")], output="out")
    session, x, steps = tilegauge.load_model("out/model").session(), np.empty((3, 4), np.float32), normal(20, 3, 4)
    for number, step in enumerate(steps):
        x[...] = step  # the session has its own copy of the last
        wanted = steps[:number].sum(0) + (steps[number - 1] if number else 0)
        np.testing.assert_allclose(session(x=x)["y"], wanted, atol=1e-5)
    with pytest.raises(ValueError, match=r"last must be float32 of shape \[n=2, 4\]"):
        session(x=x[:2])
    session.reset()
    assert not session(x=x[:2])["y"].any()
    subprocess.run([sys.executable, "-c", FORKS], check=True)

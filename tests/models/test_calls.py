"""The one path that makes a scenario's calls: refusals, outputs that are fed back, and state."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import normal, save_onnx
from kernels import sources
from kernels.conftest import session  # noqa: F401

import tilegauge
from tilegauge import Mlir
from tilegauge.compiler.build import Build

LOOKUP = "g (int64[n] ids) => (float[n,4] y) { y = Gather(table, ids) }"
# On inputs below 1, a cap of 2 first matters once the output has been fed back.
CAPPED = """!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {{
  %step = arith.constant dense<1.0> : !t
  %cap = arith.constant dense<{}> : !t
  %sum = arith.addf %x, %step : !t
  %y = arith.minimumf %sum, %cap : !t
  return %y : !t
}}"""
# It gives its input plus what the last call kept.
KEEPING = """!t = tensor<4xf32>
util.global private mutable @kept = dense<0.0> : !t
func.func @main(%x: !t) -> !t {{
  %kept = util.global.load @kept : !t
  %y = arith.addf %x, %kept : !t
  %next = arith.{} %x, %y : !t
  util.global.store %next, @kept : !t
  return %y : !t
}}"""
# Its guard refuses the large values that we make up.
GUARDED = """!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {{
  %first = arith.constant 0 : index
  %value = tensor.extract %x[%first] : !t
  %limit = arith.constant {} : f32
  %size = math.absf %value : f32
  %is_small = arith.cmpf olt, %size, %limit : f32
  %fine = arith.constant 0 : i32
  %invalid = arith.constant 3 : i32
  %status = arith.select %is_small, %fine, %invalid : i32
  util.status.check_ok %status, "guard: x must be small"
  %y = arith.negf %x : !t
  return %y : !t
}}"""
SMALL = {"inputs": ["4xf32=0.1,0.2,0.3,0.4"], "threads": 1, "budget": 0.01, "threshold": "10000%"}


@pytest.mark.fast
def test_the_loader_names_the_input_and_its_limit_and_then_goes_on():
    model = save_onnx(LOOKUP, table=normal(10, 4))
    assert tilegauge.build(model, dims={"n": [2, 5]}, output="out").results[0]["status"] == "ok"
    network = runpy.run_path("out/model/model.py")["load"]()
    with pytest.raises(ValueError, match=r"^ids: .* size 10[^;\n]*; the shapes are ids \[3\]$"):
        network(ids=np.array([1, 10, 2]))
    np.testing.assert_array_equal(network(ids=np.array([9, -1]))["y"], normal(10, 4)[[9, 9]])


@pytest.mark.parametrize("verb", ["build", "profile"])
def test_a_given_case_that_a_guard_refuses_is_a_short_failure(cli, verb):
    np.savez("far.npz", ids=np.array([1, 10]))
    outcome = cli(f"{verb} {save_onnx(LOOKUP, table=normal(10, 4))} --case far.npz --format json")
    (row,) = outcome.rows
    assert (outcome.status, row["status"]) == (1, "refused") and "folder" not in row
    assert "ids: an index lies outside an axis of size 10" in row["reason"] and len(row["reason"]) < 100


def test_a_made_up_case_is_left_out_only_if_a_stock_build_refuses_it(session):  # noqa: F811
    def built(limit, **fields):
        source = Path(sources.write(f"below_{limit}.mlir", GUARDED.format(limit))).absolute()
        return Build(source, session.target.flags, **fields), session.compile(Build(source, session.target.flags))

    (stock, strict), (ours, lenient) = built("1.5"), built("1.0e9", rewrites="module {}")
    scenario = session.scenario(Mlir(stock.source))
    worker = session.executor.runner._worker()
    verifier = session.executor.verifier(scenario)
    assert verifier.judge(stock, strict, 60, is_default=True).binary
    assert 0 < len(verifier.cases) < len(scenario.cases()) and verifier.judge(ours, strict, 60).status == "ok"

    verifier = session.executor.verifier(scenario)
    assert verifier.judge(stock, lenient, 60, is_default=True).binary
    refused = verifier.judge(ours, strict, 60)
    assert (refused.status, refused.reason) == ("refused", "on large random inputs, x must be small")
    assert not worker.is_closed


def test_a_fault_that_shows_only_once_an_output_is_fed_back_is_found():
    right, capped = (sources.write(f"{cap}.mlir", CAPPED.format(cap)) for cap in ("100.0", "2.0"))
    (row,) = tilegauge.compare(right, capped, feed_back=[(0, 0)], **SMALL).results
    assert row["status"] == "wrong" and row["reason"].startswith("on call 2 of a sequence that starts with given")


@pytest.mark.fast
def test_a_fault_in_what_a_call_keeps_is_found_and_reruns_start_afresh():
    adding, multiplying = (sources.write(f"{op}.mlir", KEEPING.format(op)) for op in ("addf", "mulf"))
    (row,) = tilegauge.compare(adding, multiplying, **SMALL).results
    assert row["status"] == "wrong" and row["reason"].startswith("on call 2 of a sequence")
    assert row["error_bound"] < 1e-3


def test_a_decoders_cache_and_a_state_of_open_size_are_fed_back_in_the_framework_too(session):  # noqa: F811
    def later_answers(problem, output):
        verifier = session.executor.verifier(session.scenario(problem))
        return [answers[output].values for answers in verifier.answers.by_source["onnxruntime"][len(verifier.cases) :]]

    keys = later_answers(Mlir(save_decoder(), cases=[decoder_case(3, 0), decoder_case(1, 6)]), 1)
    assert [key.shape[2] for key in keys] == [4, 5] and keys[0].any()
    np.testing.assert_array_equal(keys[1][:, :, :4], keys[0])

    doubling = save_onnx("g (float[n,4] h) => (float[n,4] y) { y = Add(h, h) }")
    cases = [{"h": normal(2, 4)}, {"h": normal(3, 4)}]
    states = later_answers(Mlir(doubling, cases=cases, feed_back=[("y", "h")]), 0)
    np.testing.assert_array_equal(states, [4 * normal(2, 4), 8 * normal(2, 4)])

"""`profile` on ONNX models that are built here."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilegauge

pytestmark = pytest.mark.fast

RNG = np.random.default_rng(0)
TABLE, WEIGHTS = RNG.normal(size=(500, 32)).astype(np.float32), RNG.normal(size=(32, 48)).astype(np.float32)
NAME = 'layer "1"/été'


@pytest.fixture
def model():
    """Opset 11, whose Unsqueeze IREE cannot compile; open sizes; weights in a file of their own; a nameless node."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["embedded"], "lookup"),
        helper.make_node("MatMul", ["embedded", "weights"], ["projected"], NAME),
        helper.make_node("Softmax", ["projected"], ["normal"], axis=1),
        helper.make_node("Unsqueeze", ["normal"], ["scores"], axes=[0]),
    ]
    graph = helper.make_graph(
        nodes,
        "a graph",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["tokens"])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [1, "tokens", 48])],
        [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(WEIGHTS, "weights")],
    )
    Path("models").mkdir()
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7)
    onnx.save(proto, "models/net.onnx", save_as_external_data=True, location="net.weights")
    return "models/net.onnx"


@pytest.mark.own_process
def test_one_step_from_onnx_to_named_kernels_checked_against_onnx_runtime(cli, model):
    outcome = cli(f"profile {model} --dim tokens=16 --peer -r 5 -o out.json")
    (row,) = tilegauge.load("out.json").results
    assert (outcome.status, row["status"], row["checked_against"], row["inputs"]) == (0, "ok", "onnxruntime", "made up")
    assert row["peer_median_ns"] > 0 and "ONNX Runtime takes" in outcome.out
    by_size = sorted(row["kernels"], key=lambda kernel: kernel.get("bytes") or 0)  # a node's guard moves the least
    by_node = {node: kernel for kernel in by_size for node in kernel["nodes"]}
    assert set(by_node) == {"lookup", NAME, "Softmax_2"}
    assert by_node[NAME]["flops"] == 2 * 16 * 32 * 48
    assert by_node["lookup"]["bytes"] == 16 * 8 + 2 * 16 * 32 * 4, "a gather reads only the rows that it picks"
    assert [kernel["share"] for kernel in row["kernels"]] == sorted((k["share"] for k in row["kernels"]), reverse=True)

    # An input fixes the sizes too, and a wrong answer is seen.
    ids = np.arange(16) * 30
    scores = np.exp(TABLE[ids].astype(float) @ WEIGHTS)
    scores = (scores / scores.sum(1, keepdims=True))[None]
    assert tilegauge.profile(model, inputs=[ids], expected_outputs=[scores], repeat=1).results[0]["status"] == "ok"
    (asynchronous,) = tilegauge.profile(
        model, function="main$async", inputs=[ids], expected_outputs=[scores], repeat=1
    ).results
    assert asynchronous["status"] == "ok" and asynchronous["kernels"]
    assert tilegauge.profile(model, inputs=[ids], expected_outputs=[scores * 1.01], repeat=1).failed


def test_mistakes_get_the_cause_and_the_cure(cli, model):
    assert "add --dim tokens=N" in cli(f"profile {model}").err
    assert "no size named 'token'; its open sizes are: tokens" in cli(f"profile {model} --dim token=4").err
    assert "input 0 must be tensor<?xi64>" in cli(f"profile {model} --input 4xf32=1").err
    Path("models/net.weights").unlink()
    assert "net.weights, which is missing" in cli(f"profile {model} --dim tokens=4").err
    Path(model).write_text("not a model")
    assert "is not an ONNX model" in cli(f"profile {model}").err

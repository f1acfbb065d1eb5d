"""The sizes and values at a model's edges, which a user's own cases seldom reach."""

from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_model, save_onnx
from kernels.conftest import session  # noqa: F401

import tilegauge
from tilegauge import Mlir
from tilegauge.frontends.onnx import importer

MASKED = "g (float[4,16] x) => (float[4,16] y) { t = Tanh(x)  s = Mul(t, gain)  y = Where(shown, s, hidden) }"
# Each has a model, and one that is the same on ordinary values.
LOOKALIKES = {
    "zeros": (
        "g (float[4,16] x) => (float[4,16] y) { y = Sign(x) }",
        "g (float[4,16] x) => (float[4,16] y) { a = Abs(x)  y = Div(x, a) }",
    ),
    "values of every size": (
        "g (float[4,16] x) => (float[4,16] y) { y = Sigmoid(x) }",
        "g (float[4,16] x) => (float[4,16] y) { e = Exp(x)  s = Add(e, one)  y = Div(e, s) }",
    ),
    "NaN in input 0": (
        "g (float[4,16] x) => (float[4,16] y) { y = Relu(x) }",
        "g (float[4,16] x) => (float[4,16] y) { m = Greater(x, zero)  y = Where(m, x, zero) }",
    ),
    "coordinates outside the grid": (
        "g (float[1,2,4,4] x, float[1,3,5,2] grid) => (float[1,2,3,5] y) { y = GridSample<align_corners=1>(x, grid) }",
        "g (float[1,2,4,4] x, float[1,3,5,2] grid) => (float[1,2,3,5] y) {"
        "  n = Neg(one)  c = Clip(grid, n, one)  y = GridSample<align_corners=1>(x, c) }",
    ),
    "the ends of each table": (
        "g (int64[4] ids) => (float[4,8] y) { y = Gather(table, ids) }",
        "g (int64[4] ids) => (float[4,8] y) { y = Gather(last_row_lost, ids) }",
    ),
}


@pytest.fixture
def imported_as(own_cache, monkeypatch):
    """Gives a function that makes the import take another model than the framework does."""

    def swap(model):
        Path("other.onnx").write_bytes(model.SerializeToString())
        write_mlir = importer.write_mlir

        def write_other(path, *arguments):
            write_mlir(Path("other.onnx") if path.name == "model.onnx" else path, *arguments)

        monkeypatch.setattr(importer, "write_mlir", write_other)

    return swap


@pytest.mark.parametrize("edge", LOOKALIKES)
def test_a_fault_that_the_given_case_does_not_reach_is_found(imported_as, edge):
    (right, wrong), table = LOOKALIKES[edge], normal(500, 8)
    constants = {"one": np.float32(1), "zero": np.float32(0), "table": table, "last_row_lost": table.copy()}
    constants["last_row_lost"][-1] = 0
    path = save_onnx(right, **constants)
    imported_as(onnx_model(wrong, **constants))
    case = {"ids": np.arange(4)} if "ids" in right else {"x": normal(4, 16)}
    if "grid" in right:
        case = {"x": normal(1, 2, 4, 4), "grid": np.tanh(normal(1, 3, 5, 2))}
    (row,) = tilegauge.build(path, cases=[case], output="out").results
    assert row["status"] == "wrong" and row["reason"].startswith(f"on {edge},"), row["reason"]


@pytest.mark.parametrize(("gain", "status"), [(1, "ok"), (1.1, "wrong")])
@pytest.mark.fast
def test_a_masked_logit_hides_no_fault_in_the_others(imported_as, gain, status):
    constants = {"shown": np.arange(16) != 3, "hidden": np.float32(-1e9)}
    path = save_onnx(MASKED, gain=np.float32(1), **constants)
    imported_as(onnx_model(MASKED, gain=np.float32(gain), **constants))
    assert tilegauge.build(path, output="out").results[0]["status"] == status


def test_a_mask_does_not_pass_for_an_output_that_varies():
    path = save_onnx(MASKED, gain=np.float32(0), shown=np.arange(16) != 3, hidden=np.float32(-1e9))
    (row,) = tilegauge.build(path, output="out").results
    assert row["status"] == "unverified" and "0 wherever it is not -1e+09" in row["reason"]


def test_half_attention_gets_scores_that_overflow_and_keeps_its_mask(session):  # noqa: F811
    text = """g (float16[1,2,4,8] q, float16[1,2,4,8] k, float16[1,2,4,8] v, float16[4,4] mask)
        => (float16[1,2,4,8] y) { y = Attention(q, k, v, mask) }"""
    given = {name: normal(1, 2, 4, 8, dtype=np.float16) for name in "qkv"}
    given["mask"] = np.triu(np.full((4, 4), -1e4, np.float16), 1)
    cases = {case.name: case for case in session.scenario(Mlir(save_onnx(text, opset=23), cases=[given])).cases()}
    q, k, *_ = cases["large scores"].inputs
    assert (q.astype(float) @ k.astype(float).swapaxes(-1, -2)).min() > np.finfo(np.float16).max / 2
    assert all(np.array_equal(case.inputs[3], given["mask"]) for case in cases.values())


def test_open_sizes_are_even_odd_0_and_1_and_apart_where_the_model_allows(session):  # noqa: F811
    text = """g (float[H,W] x, float[N,4] a, float[M,4] b) => (float[H,W] y, float[N,8] z) {
        y = Tanh(x)  z = Concat<axis=1>(a, b) }"""
    problem = Mlir(save_onnx(text), dims={"H": [16, 64], "W": [16, 64], "N": [4, 8], "M": [4, 8]})
    untuned = [dict(case.dims) for case in session.scenario(problem).cases() if case.name.startswith("untuned")]
    for name in "HWN":
        sizes = {dims[name] for dims in untuned}
        assert {0, 1} <= sizes and {size % 2 for size in sizes if size > 1} == {0, 1}
    assert any(dims["H"] == 1 < dims["W"] for dims in untuned) and any(1 < dims["H"] < dims["W"] for dims in untuned)
    assert all(dims["N"] == dims["M"] for dims in untuned)

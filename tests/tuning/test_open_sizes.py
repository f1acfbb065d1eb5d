"""One module for every length, as a user gets it from `tune`, `profile`, `compare` and `check`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import normal, onnx_answers, save_onnx

import tilegauge
from tilegauge import Mlir, TilegaugeError
from tilegauge.core.cases import Case
from tilegauge.frontends.onnx import importer
from tilegauge.ir.writing.executable import Executable
from tilegauge.runtime.backend import Burst, joined
from tuning.modules import outputs, stock_compile

LAYERS = (
    "g (float[batch,tokens,64] x) => (float[batch,tokens,48] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"
)
DYNAMIC = """func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x48xf32>) -> tensor<?x48xf32> {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %first : tensor<?x?xf32>
  ASSUMED
  %empty = tensor.empty(%count) : tensor<?x48xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x48xf32>) -> tensor<?x48xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x48xf32>) outs(%start : tensor<?x48xf32>) -> tensor<?x48xf32>
  return %c : tensor<?x48xf32>
}"""


@pytest.fixture
def layers():
    return save_onnx(LAYERS, w=normal(64, 200), v=normal(200, 48))


def rebuilt(folder):
    stock_compile("@flags.txt", next(Path(folder).glob("source.*")).name, "-o", "again.vmfb", cwd=folder)
    return Path(folder, "again.vmfb")


def test_a_list_of_sizes_gives_one_module_for_all(cli, ours_wins, layers):
    outcome = cli("tune model.onnx --dim batch=1 --dim tokens=16,64 --peer --fresh -o tuned -o page.md")
    assert outcome.status == 0, outcome.err
    (row,) = tilegauge.load("tuned").results
    assert (row["status"], row["dims"], row["open_dims"]) == ("ok", {"batch": 1}, {"tokens": [16, 64]})
    assert len(row["rewrites"]) == 2
    assert [case["dims"] for case in row["cases"]] == [{"tokens": 16}, {"tokens": 64}]
    assert all(case["speedup"] > 0 and case["peer_median_ns"] > 0 for case in row["cases"])
    checked = [dims["tokens"] for dims in row["checked_dims"]]
    assert {0, 1} <= set(checked) and max(checked) > 64 and not {16, 64} & set(checked)
    assert {tokens % 2 for tokens in checked if tokens > 1} == {0, 1}
    assert "tokens=64" in outcome.out and "tokens=64" in Path("page.md").read_text()
    module = rebuilt("tuned/model")
    for tokens in (0, 1, 37, 300):
        inputs = [normal(1, tokens, 64)]
        np.testing.assert_allclose(outputs(module, inputs)[0], onnx_answers(layers, inputs)[0], atol=2e-3)
    assert cli("check tuned/model model.onnx").status == 0


@pytest.mark.fast
def test_a_sample_of_several_sizes_is_the_geometric_mean_of_theirs():
    cases = [Case(str(rows), (normal(rows, 4),), None) for rows in (1, 9)]
    assert joined(cases, [Burst([100, 200], 0), Burst([10_000, 3200], 0)]).samples_ns == [1000, 800]


def test_a_fault_at_untuned_sizes_is_not_delivered(ours_wins, layers, own_cache, monkeypatch):
    def without_tail(self, start, extent, size, body):
        self.branch(self.below(start, extent - extent % size), lambda: body(start, size))

    monkeypatch.setattr(Executable, "tile", without_tail)
    monkeypatch.setattr("tilegauge.targets.cpu.microkernels.base._MANY_ROWS", 2)
    monkeypatch.setattr("tilegauge.tuning.rewrite_check.RewriteCheck.faults", lambda *_: {})  # it would see this first
    (row,) = tilegauge.tune("model.onnx", dims={"batch": 1, "tokens": [16, 64]}).results
    assert (row["status"], row["rewrites"]) == ("ok", [])
    assert any("on untuned sizes (tokens=1)" in dropped["reason"] for dropped in row["dropped_rules"])


def test_sizes_that_differ_between_cases_stay_open_and_others_are_fixed(session, layers):
    cases = [{"x": normal(2, tokens, 64)} for tokens in (5, 9)]
    scenario = session.scenario(Mlir(layers, cases=cases))
    assert (scenario.facts["dims"], scenario.facts["open_dims"]) == ({"batch": 2}, {"tokens": [5, 9]})
    assert "open_dims" not in session.scenario(Mlir(layers, cases=cases[:1])).facts
    # A list adds cases, which are cut from the real one.
    scenario = session.scenario(Mlir(layers, cases=cases[1:], dims={"tokens": [4, 9]}))
    given, cut = scenario.timed(scenario.cases())
    np.testing.assert_array_equal(cut.inputs[0], given.inputs[0][:, :4])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dim batch=1,2 --dim tokens=4,5,6", "batch needs 3 values, or one"),
        ("--dim batch=1 --dim tokens=4,,5", "NAME=N,N"),
        ("--dim batch=1 --dim token=4,5", "no size named 'token'"),
        ("--dim tokens=4,5", "add --dim batch=N"),
        ("--dim batch=1 --dim tokens=4,5 --feed-back y=z", "there is no input z"),
    ],
)
def test_bad_sizes_get_a_short_error(cli, layers, flags, message):
    outcome = cli(f"tune model.onnx {flags}")
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize("assumed", ["<umin = 0>", "<udiv = 4>"])
def test_dynamic_mlir_gets_rewrites_and_the_sizes_that_it_allows(ours_wins, assumed):
    Path("product.mlir").write_text(DYNAMIC.replace("ASSUMED", f"%count = util.assume.int %rows{assumed} : index"))
    (row,) = tilegauge.tune("product.mlir", inputs=[normal(32, 100), normal(100, 48)], output="tuned").results
    assert (row["status"], len(row["rewrites"])) == ("ok", 1)
    assert all(dims["0:1"] == dims["1:0"] for dims in row["checked_dims"])
    assert {dims["0:0"] % 4 for dims in row["checked_dims"]} == ({0} if "div" in assumed else {1, 2, 3})
    for rows, depth in ((4, 1), (52, 77), (8, 0)):
        a, b = normal(rows, depth), normal(depth, 48)
        np.testing.assert_allclose(outputs("tuned/product/tuned.vmfb", [a, b])[0], a @ b, atol=1e-4)


def generated_by_onnx_runtime(path, count):
    case, tokens = decoder_case(5, 0), []
    for past in range(5, 5 + count):
        logits, *cache = onnx_answers(path, case.values())
        tokens.append(int(logits.argmax()))
        case = decoder_case(1, past) | {"input_ids": np.array([tokens[-1:]])}
        case |= dict(zip(list(case)[3:], cache, strict=True))
    return tokens


def test_a_decoder_is_paired_by_its_names_and_generates_the_same_tokens(ours_wins):
    path = save_decoder()
    (row,) = tilegauge.tune(path, cases=[decoder_case(9, 0), decoder_case(1, 40)], output="tuned", peer=True).results
    assert row["status"] == "ok"
    assert "attention" in [rewrite["form"] for rewrite in row["rewrites"]]
    assert {"tokens": 1, "total": 1, "past": 0} in row["checked_dims"]
    own = [kernel for kernel in row["kernels"] if not kernel["name"].startswith("rewrite")]
    assert not any("Expand" in node for kernel in own for node in kernel["nodes"]), "grouped heads are not expanded"
    assert row["generation"]["decoding"][0]["peer_tokens_per_s"] > 0
    wanted, manual = generated_by_onnx_runtime(path, 64), {}
    assert len(set(wanted)) > 3
    exec(
        re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/decoders.md").read_text(), re.S)[1], manual
    )
    Path("tuned/decoder/tuned.vmfb").write_bytes(Path(rebuilt("tuned/decoder")).read_bytes())
    assert manual["generate"](tilegauge.load_model("tuned/decoder"), decoder_case(5, 0)["input_ids"][0], 64) == wanted


@pytest.mark.fast
def test_a_profile_of_a_decoder_needs_no_flags(cli, quick):
    save_decoder()
    outcome = cli("profile decoder.onnx --peer -o run.json")
    (row,) = json.loads(Path("run.json").read_text())["results"]
    assert (row["status"], row["open_dims"]) == ("ok", {"tokens": [32, 1], "total": [32, 257], "past": [0, 256]})
    generation = row["generation"]
    assert generation["prompt_tokens"] == 32 and generation["first_token_ns"] > 0
    lengths = [rate["cache_tokens"] for rate in generation["decoding"]]
    assert lengths == sorted(set(lengths)) and len(lengths) == 4
    weights = 4 * (32 * 32 + 2 * 32 * 16 + 32 * 50)  # the tables are not read whole
    for rate in generation["decoding"]:
        step_bytes = weights + 2 * (2 * rate["cache_tokens"] * 8 * 4)
        assert rate["gbps"] == pytest.approx(step_bytes * rate["tokens_per_s"] / 1e9, abs=0.06)
        assert rate["bandwidth_percent"] == pytest.approx(100 * rate["gbps"] / generation["memory_gbps"], abs=0.1)
    assert "The first token comes after" in outcome.out


def test_one_case_stays_fixed_unless_its_cache_is_fed_back(session):
    problem = Mlir(save_decoder(), cases=[decoder_case(1, 6)])
    assert not session.scenario(problem).open_axes
    pairs = [("present_0_key", "past_key_values_0_key")]
    assert session.scenario(replace(problem, feed_back=pairs)).facts["open_dims"] == {
        "tokens": [1],
        "total": [7],
        "past": [6],
    }


def test_a_state_that_is_fed_back_does_not_disturb_the_checks(ours_wins):
    save_onnx("g (float[8,64] h) => (float[8,64] y) { m = MatMul(h, w)  y = Tanh(m) }", w=normal(64, 64) / 8)
    (row,) = tilegauge.tune("model.onnx", feed_back=[("y", "h")]).results
    assert (row["status"], len(row["rewrites"])) == ("ok", 1)


def test_a_comparison_shows_each_case(cli, quick, layers):
    outcome = cli("compare model.onnx model.onnx --dim batch=1 --dim tokens=4,300 --budget 0.1s -o turns.json")
    (row,) = tilegauge.load("turns.json").results
    assert [(case["dims"]["tokens"], case["ratio"] > 0) for case in row["cases"]] == [(4, True), (300, True)]
    assert "tokens=300" in outcome.out
    for one in (row, *row["cases"]):
        assert one["ratio"] == pytest.approx(one["median_ns"] / one["base_median_ns"], rel=1e-3)
    before = tilegauge.profile(layers, dims={"batch": 1, "tokens": [4, 300]})
    for case in before.results[0]["cases"]:  # the real times are so short that the cost of a call would hide a change
        case |= {"median_ns": 1_000_000, "samples_ns": [990_000, 1_000_000, 1_010_000]}
    Path("after.json").write_text(before.to_json())
    after = tilegauge.load("after.json")
    short = after.results[0]["cases"][0]
    short |= {"median_ns": 9 * short["median_ns"], "samples_ns": [9 * ns for ns in short["samples_ns"]]}
    (row,) = tilegauge.compare(before, after, noise=0.01).results
    assert [case["verdict"] for case in row["cases"]] == ["slower", "same"]
    assert row["regression"]


def test_large_weights_go_to_a_file_and_the_module_holds_them(cli, ours_wins, layers, own_cache, monkeypatch):
    monkeypatch.setattr(importer, "LARGE_BYTES", 1000)
    (row,) = tilegauge.tune(layers, dims={"batch": 1, "tokens": 9}, output="tuned").results
    assert (row["status"], len(row["rewrites"])) == ("ok", 2)
    assert Path("tuned/model/source.mlirbc").stat().st_size < 10_000 < Path("tuned/model/weights.irpa").stat().st_size
    assert cli("check tuned/model").status == cli("check tuned/model model.onnx").status == 0
    Path("tuned").rename("moved")
    inputs = [normal(1, 9, 64)]
    np.testing.assert_allclose(outputs(rebuilt("moved/model"), inputs)[0], onnx_answers(layers, inputs)[0], atol=2e-3)


def test_a_model_past_the_memory_is_refused_with_the_figure(layers, monkeypatch):
    monkeypatch.setattr("tilegauge.frontends.imported.usable_memory_bytes", lambda: 200_000)
    with pytest.raises(TilegaugeError, match=r"has 87\.\d KiB of weights, for which this needs about 43\d KiB"):
        tilegauge.tune(layers, dims={"batch": 1, "tokens": 9})


def test_weights_past_what_a_module_holds_stay_in_their_file(cli, ours_wins, layers, own_cache, monkeypatch):
    monkeypatch.setattr(importer, "LARGE_BYTES", 1000)
    monkeypatch.setattr("tilegauge.compiler.recipe._MOST_EMBEDDED_BYTES", 1000)
    assert "--parameters=model=tuned/model/weights.irpa" in cli("tune model.onnx --dim batch=1 --dim tokens=9").err
    inputs, parameters = [normal(1, 9, 64)], ["model=tuned/model/weights.irpa"]
    answers = onnx_answers(layers, inputs)
    result = tilegauge.profile(rebuilt("tuned/model"), inputs=inputs, expected_outputs=answers, parameters=parameters)
    assert result.results[0]["status"] == "ok"


def test_large_results_get_allocations_of_their_own():
    text = "g (float[1,16,n] x) => (float[1,16,m] y) { a = Conv(x, w) b = Conv(a, w) y = Conv(b, w) }"
    # In the last two, the layers' results together are too large to be pooled.
    for lengths, has_barrier in (
        ([40_000, 50_000], True),
        ([100, 50_000], False),
        ([100, 200_000], True),
        ([300_000], True),
    ):
        (row,) = tilegauge.build(save_onnx(text, w=normal(16, 16, 3)), dims={"n": lengths}, output="out").results
        assert (row["status"], row["dropped_rules"]) == ("ok", [])
        assert ("flow.tensor.barrier" in Path("out/model/rewrites.mlir").read_text()) == has_barrier

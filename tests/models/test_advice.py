"""Advice and summaries follow from evidence."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
from graphs import normal, save_onnx
from kernels import sources
from kernels.conftest import wrap_compiler  # noqa: F401
from tuning.conftest import build, plans, session  # noqa: F401
from tuning.modules import two_layers

import tilegauge
from tilegauge.core.machine import allowed_cpus
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import Series
from tilegauge.measure.verifier import Verifier
from tilegauge.tuning.search import Search

HOST_LOOP = """func.func @main(%x: tensor<16xf32>) -> tensor<16xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %end = stablehlo.constant dense<200> : tensor<i32>
  %r:2 = stablehlo.while(%i = %zero, %h = %x) : tensor<i32>, tensor<16xf32>
  cond {
    %go = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %j = stablehlo.add %i, %one : tensor<i32>
    %t = stablehlo.tanh %h : tensor<16xf32>
    stablehlo.return %j, %t : tensor<i32>, tensor<16xf32>
  }
  return %r#1 : tensor<16xf32>
}"""
LOOKUP = """func.func @main(%table: tensor<8xf32>, %at: tensor<i64>, %divisor: tensor<i32>) -> (tensor<f32>, tensor<i32>) {
  %whole = tensor.extract %at[] : tensor<i64>
  %index = arith.index_cast %whole : i64 to index
  %empty = tensor.empty() : tensor<f32>
  %picked = linalg.generic {indexing_maps = [affine_map<() -> ()>, affine_map<() -> ()>], iterator_types = []}
      ins(%at : tensor<i64>) outs(%empty : tensor<f32>) {
    ^bb0(%position: i64, %out: f32):
      %i = arith.index_cast %position : i64 to index
      %value = tensor.extract %table[%i] : tensor<8xf32>
      linalg.yield %value : f32
  } -> tensor<f32>
  %seven = arith.constant dense<7> : tensor<i32>
  %share = arith.divsi %seven, %divisor : tensor<i32>
  return %picked, %share : tensor<f32>, tensor<i32>
}"""  # noqa: E501


def test_a_model_whose_every_build_fails_alike_is_given_up_at_once(wrap_compiler):  # noqa: F811
    compiles = wrap_compiler(
        "if '-o' in args and not any(arg.startswith('--compile-to') for arg in args): sys.exit('error: no luck')"
    )
    (row,) = tilegauge.tune(two_layers().write("m.mlir"), budget="1h", compile_jobs=2).results
    assert (row["status"], row["reason"], row["candidates"]) == ("compile_failed", "no luck", 2) and compiles
    assert row["stopped"].startswith("Every build failed in the same way")


def test_a_model_that_does_not_even_import_costs_one_compile():
    text = "g (float[1,2,8,8] x) => (float[1,2,4,4] y) { y = com.microsoft.Unheard(x) }"
    (row,) = tilegauge.tune(save_onnx(text), budget="1h").results
    assert (row["status"], row["candidates"]) == ("compile_failed", 0) and "Unheard" in row["reason"]


def test_the_default_build_as_winner_is_as_fast_as_stock_flags(brief, monkeypatch):
    monkeypatch.setattr(Series, "speed_against", lambda *_: Estimate(0.7, 0.6, 1.2))
    monkeypatch.setattr(Series, "undisturbed_speed_against", lambda *_: Estimate(0.7, 0.6, 1.2))
    (row,) = tilegauge.tune(two_layers().write("m.mlir"), budget="1h", fresh=True).results
    assert (row["config"], row["speedup"], row["stock_speedup"]) == ("default", 1, 1)


def test_time_between_dispatches_is_named_and_not_promised_as_a_saving(quick):
    (row,) = tilegauge.profile(sources.write("loop.mlir", HOST_LOOP), repeat=20, threads=2).results
    (step,) = row["next_steps"]
    assert "passes between its" in step


@pytest.mark.parametrize("gain", [0.5, 1.9])
def test_local_task_is_advised_only_where_it_was_faster(quick, monkeypatch, gain):
    monkeypatch.setattr(Series, "speed_against", lambda *_: Estimate(gain, gain - 0.1, gain + 0.1))
    path = sources.write("m.mlir", sources.matmul(768, 768, 768))
    (row,) = tilegauge.profile(path, device="local-sync", threads=2).results
    assert any("local-task" in step for step in row["next_steps"]) == (gain > 1)


@pytest.mark.parametrize(("at", "divisor", "is_blamed"), [(1 << 44, None, True), (3, 0, False)])
def test_a_crash_blames_an_index_only_where_one_is_at_fault(quick, at, divisor, is_blamed):
    text = LOOKUP if divisor == 0 else LOOKUP.replace("%seven, %divisor", "%divisor, %seven")
    inputs = ["8xf32=1", f"i64={at}", "i32=0"]
    (row,) = tilegauge.profile(sources.write("lookup.mlir", text), inputs=inputs).results
    assert row["status"] == "crashed" and ("index" in row["reason"]) == is_blamed


@pytest.mark.parametrize(
    ("node", "weights", "flops"),
    [
        ("ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (16, 32, 4, 4), 2 * 16 * 14 * 14 * 32 * 16),
        ("Conv<pads=[1,1,1,1]>", (32, 16, 3, 3), 2 * 16 * 14 * 14 * 32 * 9),
    ],
    ids=["inserted zeros", "winograd"],
)
def test_flops_are_the_ops_own_work(quick, plans, build, node, weights, flops):  # noqa: F811
    path = save_onnx(f"g (float[1,16,14,14] x) => (float[1,32,h,w] y) {{ y = {node}(x, w) }}", w=normal(*weights))
    (row,) = tilegauge.profile(path).results
    assert sum(kernel.get("flops", 0) for kernel in row["kernels"]) == flops
    space = plans(path)
    for plan in {plan.layout: plan for plan in space.seeds()}.values():
        assert sum(origin.flops for origin in build(space, plan).origins(None, None).values()) == flops


def test_a_threshold_without_a_percent_sign_keeps_its_meaning_and_warns(cli):
    cli("bench matmul --m 8 --n 8 --k 8 -o a.json")
    outcome = cli("compare a.json a.json --threshold 0.5 -o c.json")
    assert tilegauge.load("c.json").settings["threshold"] == 0.5 and "did you mean 0.5%?" in outcome.err
    assert all("did you mean" not in cli(f"compare a.json a.json --threshold {x}").err for x in ("0.5%", "0.05", "5"))


def test_plans_with_equal_counts_of_rewrites_have_ratings_of_their_own(plans):  # noqa: F811
    space = plans(two_layers().write("m.mlir"))
    alike = [plan for plan in space.neighbours(space.seeds()[0]) if plan.layout == space.seeds()[0].layout]
    assert len(set(map(str, alike))) == len(set(alike)) > 2


def test_one_failed_profile_costs_no_other_build(brief, monkeypatch):
    profile, calls, time_ns = Verifier.profile, [], Search.time_ns

    def fails_once(self, verdict, *more):
        calls.append(verdict)
        return [] if len(calls) == 3 else profile(self, verdict, *more)

    monkeypatch.setattr(Verifier, "profile", fails_once)
    monkeypatch.setattr(Search, "time_ns", lambda self, c: time_ns(self, c) * (1000 if c in self.stock else 1))
    monkeypatch.setattr(Series, "speed_against", lambda *_: Estimate(2.0, 1.9, 2.1))
    (row,) = tilegauge.tune(two_layers().write("m.mlir"), budget="1h", fresh=True).results
    assert len(calls) > 3 and len(row["rewrites"]) == 2 and not row["dropped_rules"]


@pytest.mark.idle
def test_every_verb_notices_a_busy_host(cli, short_search):
    path = save_onnx("g (float[512,512] x) => (float[512,512] y) { y = MatMul(x, w) }", w=normal(512, 512))
    kernel = "matmul --m 256 --n 256 --k 256 --peer"
    lines = (
        f"profile {path} --peer",
        f"bench {kernel}",
        f"tune {kernel} --budget 10m",
        f"compare {path} {path} --budget 1s",
    )
    assert cli(lines[2]).status == 0  # a finished search goes straight to its final timing
    with ExitStack() as stack:
        for _ in range(3 * len(allowed_cpus())):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        # In a process of its own, or the loops would be its children, whose time counts as its own.
        command = [sys.executable, "-m", "tilegauge"]
        outcomes = [
            subprocess.run([*command, *line.split(), "--format=json"], capture_output=True, text=True) for line in lines
        ]
    for outcome in outcomes:
        (row,) = json.loads(outcome.stdout)["results"]
        assert row["crowded"] and "busy" in outcome.stderr and row.get("peer_percent") is None
        assert "only one" not in (outcome.stdout + outcome.stderr).lower() and "roof_percent" not in outcome.stdout
    assert not cli(f"bench {kernel} --format json").rows[0]["crowded"]

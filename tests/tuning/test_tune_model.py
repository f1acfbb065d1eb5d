"""`tune` and `check` on whole models that are built here."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilegauge
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import Series
from tilegauge.targets.cpu.schedules import ScheduleSpace
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import InModelSelection
from tuning.modules import ADD, Module, outputs, stock_compile, two_layers

pytestmark = pytest.mark.usefixtures("brief")
NAME = 'layer "1"/été'


def network(path, filters=32, seed=0, batch="batch"):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (filters, 16, 3, 3), "b1": (filters,), "w2": (filters, 40)}
    nodes = [
        helper.make_node("Conv", ["image", "w1", "b1"], ["convolved"], NAME, pads=[1] * 4, kernel_shape=[3, 3]),
        helper.make_node("Relu", ["convolved"], ["active"], "relu"),
        helper.make_node("GlobalAveragePool", ["active"], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "w2"], ["scores"], "classifier"),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch, 16, 10, 10])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [batch, 40])],
        [numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name) for name, shape in shapes.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.fixture
def ours_win(monkeypatch):
    """A model this small is all noise, so the timings are told who is faster. All else is real."""
    time_ns = Search.time_ns
    monkeypatch.setattr(Search, "time_ns", lambda self, c: time_ns(self, c) * (1000 if c in self.stock else 1))
    faster, slower = Estimate(2.0, 1.9, 2.1), Estimate(0.5, 0.4, 0.6)

    def schedules(timing):
        """A delivery beats any other build, and one with more schedules beats one with fewer."""
        folder = getattr(getattr(timing, "executable", None), "folder", None)
        return (folder / "spec.mlir").stat().st_size if folder else -1

    monkeypatch.setattr(Series, "speed_against", lambda a, b: faster if schedules(a) > schedules(b) else slower)
    monkeypatch.setattr(Series, "undisturbed_speed_against", Series.speed_against)

    rule_ns = InModelSelection.rule_ns

    def slow_without_a_schedule(self, rule, config):
        time_ns = rule_ns(self, rule, config)
        return time_ns and time_ns * (1 if config else 1000)

    monkeypatch.setattr(InModelSelection, "rule_ns", slow_without_a_schedule)
    monkeypatch.setattr("tilegauge.tuning.selection._LEAST_SHARE", 0)


@pytest.mark.idle
def test_on_the_real_clock_a_rewrite_is_delivered(cli):
    """IREE's own code for a small channels-first convolution is several times slower, far past any noise."""
    image = np.random.default_rng(0).normal(size=(16, 16, 10, 10)).astype(np.float32)
    np.savez("photos.npz", image=image)
    outcome = cli(f"tune {network('net.onnx', filters=64)} --case photos.npz --budget 10m --verbose -o out")
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["status"], row["inputs"], row["dims"]) == (0, "ok", "given", {"batch": 16})
    assert any(rewrite["op"].startswith("conv_2d") for rewrite in row["rewrites"])
    assert Path("out/net/rewrites.mlir").exists()
    assert row["stopped"].startswith("More search no longer pays") and row["stopped"] in outcome.out
    assert sum(stage["seconds"] for stage in row["time_spent"]) == pytest.approx(row["elapsed_s"], abs=0.1)
    assert "where the tuning time went" in outcome.err and row["first_config"] in {t["config"] for t in row["trials"]}


def test_from_onnx_to_a_folder_that_stock_iree_rebuilds_and_ci_can_check(cli, ours_win, monkeypatch):
    line = f"tune {network('my.onnx')} --dim batch=2 --budget 1h --peer -o out"
    outcome = cli(line)
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["status"], row["checked_against"]) == (0, "ok", "onnxruntime and default build")
    assert row["config"].startswith("rewritten") and row["peer"] == "onnxruntime" and row["stock_median_ns"] > 0
    assert {"default", "o3+data_tiling+im2col"} < {trial["config"] for trial in row["trials"]}
    assert {rewrite["op"].split()[0] for rewrite in row["rewrites"]} >= {"conv_2d_nchw_fchw", "matmul"}
    tuned = [kernel for kernel in row["kernels"] if kernel["rule"]]
    scheduled = [kernel for kernel in tuned if kernel["rule"].startswith("dispatch_")]
    assert scheduled and all(kernel["default_median_ns"] for kernel in scheduled)
    assert all(kernel["config"] != "default" for kernel in tuned)
    assert any(kernel["candidates"] for kernel in row["kernels"])
    assert {NAME, "classifier"} <= {node for kernel in row["kernels"] for node in kernel["nodes"]}
    assert "before" in outcome.out and "The best stock flags" in outcome.out
    assert "cd out/my && iree-compile @flags.txt source.mlirbc -o tuned.vmfb" in outcome.err

    folder = Path("out/my")
    assert {file.name for file in folder.iterdir()} == {
        "manifest.json",
        "model.py",
        "flags.txt",
        "source.mlirbc",
        "spec.mlir",
        "rewrites.mlir",
        "tuned.vmfb",
    }
    assert (folder / "spec.mlir").read_text().count("named_sequence @") == 1, "with more, IREE can deadlock"
    stock_compile("@flags.txt", "source.mlirbc", "-o", Path("again.vmfb").absolute(), cwd=folder)
    assert Path("again.vmfb").read_bytes() == (folder / "tuned.vmfb").read_bytes()

    # New weights keep every rule. Another width loses those that it changes, and they are named.
    retrained = cli(f"check out {network('retrained.onnx', seed=1)}")
    assert retrained.status == 0 and "rules are in force" in retrained.out
    widened = cli(f"check out/my {network('wide.onnx', filters=48)} --format json")
    stale = widened.rows[0]["stale_rules"]
    assert widened.status == 1 and {kernel["rule"] for kernel in scheduled if "reduction" in kernel["name"]} < set(
        stale
    )
    assert any("conv_2d_nchw_fchw 2x16x10x10xf32 32x16x3x3xf32" in rule for rule in stale)

    # A finished search is not done again, and no further profile can sway its choices.
    monkeypatch.delattr(InModelSelection, "_profile")
    (again,) = cli(f"{line} --format json").rows
    assert again["config"] == row["config"] and again["resumed_candidates"] >= len(row["trials"])


@pytest.mark.fast
def test_where_nothing_is_faster_stock_flags_are_delivered(cli, monkeypatch):
    monkeypatch.setattr(Series, "speed_against", lambda *_: Estimate(1.0, 0.9, 1.1))
    m = Module()
    m.results.append(m.elementwise(ADD, m.argument([8, 8]), m.argument([8, 8])))
    source = m.write("sum.mlir")
    outcome = cli(f"tune {source} --budget 1h -o out")
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["config"], row["speedup"], row["status"]) == (0, "default", 1.0, "unverified")
    assert "Nothing was clearly faster than stock flags" in outcome.out
    assert Path("out/sum/source.mlir").read_text() == source.read_text()
    assert cli("check out").status == 0

    Path("out/sum/flags.txt").write_text("--iree-a-flag-that-was-removed\n")
    broken = cli("check out")
    assert broken.status == 1 and "iree-a-flag-that-was-removed" in broken.out


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("arith.cmpf ogt", "arith.cmpf olt"), "wrong: "),
        (("pipeline<Default>", "pipeline<NoSuch>"), "compile_failed: "),
        (("tilegauge.rewrite:", "nobody:"), "IREE did not apply it"),
    ],
    ids=["wrong", "does not compile", "not in force"],
)
def test_a_rewrite_that_fails_is_dropped_alone(cli, monkeypatch, ours_win, fault, reason):
    swap = MatchSpace.swap

    def spoiled(self, config, name):
        made = swap(self, config, name)
        symbols = {symbol: text.replace(*fault) for symbol, text in made.symbols.items()}
        return replace(made, symbols=symbols) if name == "rewrite_0" else made

    monkeypatch.setattr(MatchSpace, "swap", spoiled)
    model = two_layers()
    outcome = cli(f"tune {model.write('m.mlir')} --budget 1h --fresh -o out")
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["status"], [rewrite["rule"] for rewrite in row["rewrites"]]) == (0, "ok", ["rewrite_1"])
    assert {dropped["rule"] for dropped in row["dropped_rules"]} == {"rewrite_0"} and "Dropped rewrite_0" in outcome.out
    assert row["dropped_rules"][0]["reason"].startswith(reason)
    stock_compile(*Path("out/m/flags.txt").read_text().split()[:3], "m.mlir", "-o", "stock.vmfb")
    np.testing.assert_equal(outputs("out/m/tuned.vmfb", model.inputs()), outputs("stock.vmfb", model.inputs()))
    assert cli("check out").status == 0


def with_a_transposition():
    model = two_layers()
    model.results.append(model.transposed(model.argument([64, 48]), [1, 0]))
    return model.write("m.mlir")


def test_a_schedule_that_fails_is_dropped_and_named(monkeypatch, ours_win):
    entry = ScheduleSpace.entry
    monkeypatch.setattr(ScheduleSpace, "entry", lambda *args: replace(entry(*args), translation_info="#no.such"))
    (row,) = tilegauge.tune(with_a_transposition(), budget="1h", fresh=True).results
    assert len(row["rewrites"]) == 2 and row["dropped_rules"]
    for dropped in row["dropped_rules"]:
        assert dropped["rule"].startswith("dispatch_0_transpose") and dropped["reason"].startswith("compile_failed")


def test_a_schedule_that_does_not_help_in_the_model_is_left_out(monkeypatch, ours_win):
    monkeypatch.setattr("tilegauge.tuning.selection.HELPS", 1e9)
    (row,) = tilegauge.tune(with_a_transposition(), budget="1h", fresh=True).results
    (kernel,) = [kernel for kernel in row["kernels"] if "transpose" in kernel["name"]]
    assert kernel["candidates"] and (kernel["rule"], kernel["config"]) == (None, "default")


def test_ctrl_c_delivers_the_best_so_far_and_a_rerun_carries_on(own_cache):
    def interrupt(progress):
        if progress.activity.startswith("compiling") and "so far" in progress.activity and not seen:
            seen.append(progress)
            raise KeyboardInterrupt

    seen, source = [], two_layers().write("m.mlir")
    with pytest.raises(tilegauge.Interrupted):
        tilegauge.tune(source, budget="1h", output="out", on_progress=interrupt)
    stopped = json.loads(Path("out/result.json").read_text())
    assert stopped["interrupted"] and stopped["results"][0]["median_ns"] and Path("out/m/tuned.vmfb").exists()
    (row,) = tilegauge.tune(source, budget="1h", output="out").results
    assert row["candidates"] > row["resumed_candidates"] >= len(stopped["results"][0]["trials"])
    assert not tilegauge.load("out").interrupted and not list((own_cache / "tmp").iterdir())


def test_a_wrong_expected_output_fails_every_build(cli):
    outcome = cli(f"tune {two_layers().write('m.mlir')} --expected-output 24x48xf32=1 --budget 1h --format json")
    (row,) = outcome.rows
    assert (outcome.status, row["status"]) == (1, "wrong") and "folder" not in row


def test_mistakes(cli):
    Path("m.vmfb").write_bytes(b"")
    assert "need its source" in cli("tune m.vmfb").err
    assert "add --dim batch=N" in cli(f"tune {network('m.onnx')}").err
    assert "`tilegauge profile` and `tune` take" in cli("bench m.onnx").err
    assert "--dim is for a framework's model" in cli(f"tune {two_layers().write('m.mlir')} --dim batch=1").err
    assert "not a folder that `tilegauge tune` wrote" in cli("check nowhere").err

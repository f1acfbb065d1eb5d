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
from tilegauge.measure.timing import Turns
from tilegauge.targets.cpu import forms, kernel_space
from tilegauge.tuning.model import in_place, race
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
    time_ns = race.Race.time_ns
    monkeypatch.setattr(race.Race, "time_ns", lambda self, c: time_ns(self, c) * (1 if any(c.plan.forms) else 1000))
    monkeypatch.setattr(Turns, "speed_against", lambda *_: Estimate(2.0, 1.9, 2.1))
    monkeypatch.setattr(in_place, "_HELPS", 0)


def test_from_onnx_to_a_folder_that_stock_iree_rebuilds_and_ci_can_check(cli, ours_win):
    line = f"tune {network('my.onnx')} --dim batch=2 --budget 1h --peer -o out"
    outcome = cli(line)
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["status"], row["checked_against"]) == (0, "ok", "onnxruntime and default build")
    assert row["config"].startswith("rewritten") and row["peer"] == "onnxruntime" and row["stock_median_ns"] > 0
    assert {"default", "data_tiling+im2col"} < {trial["config"] for trial in row["trials"]}
    assert {rewrite["op"].split()[0] for rewrite in row["rewrites"]} == {"conv_2d_nchw_fchw", "matmul"}
    tuned = [kernel for kernel in row["kernels"] if kernel["rule"]]
    assert tuned and all(kernel["default_median_ns"] and kernel["config"] != "default" for kernel in tuned)
    assert any(kernel["candidates"] for kernel in row["kernels"])
    assert {NAME, "classifier"} <= {node for kernel in row["kernels"] for node in kernel["nodes"]}
    assert "before" in outcome.out and "The best stock flags" in outcome.out
    assert "cd out/my && iree-compile @flags.txt source.mlirbc -o tuned.vmfb" in outcome.err

    folder = Path("out/my")
    assert {file.name for file in folder.iterdir()} == {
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
    assert widened.status == 1 and {kernel["rule"] for kernel in tuned if "matmul" in kernel["name"]} <= set(stale)
    assert any("conv_2d_nchw_fchw 2x16x10x10xf32 32x16x3x3xf32" in rule for rule in stale)

    # A finished search is not done again.
    (again,) = cli(f"{line} --format json").rows
    assert again["config"] == row["config"] and again["resumed_candidates"] >= len(row["trials"])


def test_where_nothing_is_faster_stock_flags_are_delivered(cli, monkeypatch):
    monkeypatch.setattr(Turns, "speed_against", lambda *_: Estimate(1.0, 0.9, 1.1))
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


def test_a_rewrite_that_changes_the_answer_is_never_delivered(monkeypatch, ours_win):
    write = forms.FormWriter.write
    monkeypatch.setattr(forms.FormWriter, "write", lambda *args: write(*args).replace("arith.addf", "arith.subf"))
    model = two_layers()
    (row,) = tilegauge.tune(model.write("m.mlir"), budget="1h", output="out", fresh=True).results
    (wrong,) = [trial for trial in row["trials"] if trial["status"] == "wrong"]
    assert wrong["config"].startswith("rewritten") and "against default build" in wrong["reason"]
    assert row["status"] == "ok" and not row["rewrites"]


def test_rules_that_fail_are_dropped_and_named(cli, monkeypatch, ours_win):
    """One fails on its own, and one only in the model."""
    rule = kernel_space.KernelSpace.rule

    def spoiled(self, config, step):
        made = rule(self, config, step)
        first = "tensor<24x16xf32>" in str(made.patterns)
        broken = replace(made, translation_info=made.translation_info.replace("DoubleTiling", "NoSuch"))
        return broken if first or step != "lifted" else made

    monkeypatch.setattr(kernel_space.KernelSpace, "rule", spoiled)
    monkeypatch.setattr("tilegauge.tuning.model.kernels._LEAST_SHARE", 1)
    model = two_layers()
    outcome = cli(f"tune {model.write('m.mlir')} --budget 1h --fresh -o out")
    (row,) = tilegauge.load("out").results
    reasons = {dropped["rule"].split("_")[1]: dropped["reason"] for dropped in row["dropped_rules"]}
    assert reasons["0"].startswith("compile_failed") and reasons["1"].startswith("in the model, compile_failed")
    assert outcome.status == 0 and "Dropped dispatch_0" in outcome.out and row["rewrites"]
    stock_compile(*Path("out/m/flags.txt").read_text().split()[:3], "m.mlir", "-o", "stock.vmfb")
    np.testing.assert_equal(outputs("out/m/tuned.vmfb", model.inputs()), outputs("stock.vmfb", model.inputs()))


def test_a_rule_that_does_not_help_in_the_model_is_dropped(monkeypatch, ours_win):
    monkeypatch.setattr(in_place, "_HELPS", 1000)
    (row,) = tilegauge.tune(two_layers().write("m.mlir"), budget="1h", fresh=True).results
    assert not any(kernel["rule"] for kernel in row["kernels"])
    assert [dropped["reason"].split(":")[0] for dropped in row["dropped_rules"]] == ["it did not help in the model"] * 2


def test_ctrl_c_delivers_the_best_so_far_and_a_rerun_carries_on(own_cache):
    def interrupt(progress):
        if "dispatch_" in progress.activity and "best so far" in progress.activity and not seen:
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
    assert "--dim is for ONNX models" in cli(f"tune {two_layers().write('m.mlir')} --dim batch=1").err
    assert "not a folder that `tilegauge tune` wrote" in cli("check nowhere").err

"""`build` checks what it delivers, and drops the rewrites that fail."""

import platform
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from kernels import sources
from needs import require

import tilegauge
from tilegauge.compiler.compiler import Compiler
from tilegauge.measure.answers import Check
from tilegauge.measure.calls import Checker
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.tuning import run_here
from tilegauge.tuning.rewrite_check import RewriteCheck
from tuning.modules import two_layers
from tuning.test_mutations import model as pooled_convolution
from tuning.test_mutations import pad_with_zeros, swap_two_axes

LAYERS = """g (float[n,16] x) => (float[n,40] y) {
    a = MatMul(x, first)
    b = Relu(a)
    y = MatMul(b, second)
}"""
NEGATION = "g (float[3] x) => (float[3] y) { y = Neg(x) }"
FAULTS = {
    "wrong: ": ("arith.cmpf ogt", "arith.cmpf olt"),
    "compile_failed: ": ("pipeline<Default>", "pipeline<NoSuch>"),
    "IREE did not apply it": ("tilegauge.rewrite:", "nobody:"),
}


def layers():
    return save_onnx(LAYERS, first=normal(16, 24), second=normal(24, 40))


def spoil(monkeypatch, fault, is_spoiled=lambda space, config: True):
    """The first match's rewrites have the fault in the model, and not when they are checked alone."""
    swap = MatchSpace.swap

    def spoiled(self, config, name):
        made = swap(self, config, name)
        symbols = {symbol: text.replace(*fault) for symbol, text in made.symbols.items()}
        return replace(made, symbols=symbols) if name == "rewrite_0" and is_spoiled(self, config) else made

    monkeypatch.setattr(MatchSpace, "swap", spoiled)


@pytest.fixture
def deliveries(monkeypatch):
    """Each build of the whole model that is compiled."""
    seen, compile = [], Compiler.compile

    def watched(self, builds, *arguments, **keywords):
        seen.extend(build for build in builds if isinstance(build.source, Path) and not build.stop_at)
        return compile(self, builds, *arguments, **keywords)

    monkeypatch.setattr(Compiler, "compile", watched)
    return seen


@pytest.mark.fast
def test_a_model_is_compiled_once_and_checked_at_other_sizes_too(cli, deliveries):
    outcome = cli(f"build {layers()} --dim n=4,12")
    (row,) = tilegauge.load("built").results
    assert (outcome.status, row["status"], row["checked_against"], row["median_ns"]) == (0, "ok", "onnxruntime", None)
    assert len(deliveries) == 1 and len(row["rewrites"]) == 2 and row["dropped_rules"] == []
    assert {dims["n"] for dims in row["checked_dims"]} - {4, 12}
    assert "agree with onnxruntime" in outcome.out
    x = normal(6, 16)
    y = runpy.run_path("built/model/model.py")["load"]()(x=x)["y"]
    np.testing.assert_allclose(y, onnx_answers("model.onnx", [x])[0], rtol=1e-4, atol=1e-4)


@pytest.mark.fast
def test_a_wrong_model_is_not_delivered(cli):
    outcome = cli(f"build {two_layers().write('m.mlir')} --expected-output 24x48xf32=1 --format json")
    (row,) = outcome.rows
    assert (outcome.status, row["status"], row["dropped_rules"]) == (1, "wrong", [])
    assert "folder" not in row and not Path("built/m").exists()


def test_a_stock_build_does_not_vouch_for_itself(cli):
    source = sources.write("exp.mlir", sources.SCALED)
    for line in (f"{source} -o first", "first/exp -o second"):
        (row,) = cli(f"build {line} --input 4x2xf32=1,2,3,4,5,6,7,8 --input 2.5 --format json").rows
        assert row["status"] == "unverified" and "--expected-output" in row["reason"] and "folder" in row


@pytest.mark.parametrize("reason", FAULTS)
def test_a_rewrite_that_fails_is_dropped_and_named(cli, monkeypatch, reason):
    spoil(monkeypatch, FAULTS[reason])
    outcome = cli(f"build {two_layers().write('m.mlir')}")
    (row,) = tilegauge.load("built").results
    assert (outcome.status, row["status"], [rewrite["rule"] for rewrite in row["rewrites"]]) == (0, "ok", ["rewrite_1"])
    assert {(one["rule"], one["reason"][: len(reason)]) for one in row["dropped_rules"]} == {("rewrite_0", reason)}
    assert "Dropped rewrite_0" in outcome.out
    assert "@rewrite_0" not in Path("built/m/rewrites.mlir").read_text()


@pytest.mark.fast
def test_tune_delivers_what_build_would_when_it_has_no_time_to_search(monkeypatch, ours_wins):
    spoil(monkeypatch, FAULTS["compile_failed: "])
    (row,) = tilegauge.tune(two_layers().write("m.mlir"), fresh=True).results
    assert (row["status"], [rewrite["rule"] for rewrite in row["rewrites"]]) == ("ok", ["rewrite_1"])
    assert {dropped["rule"] for dropped in row["dropped_rules"]} == {"rewrite_0"}


def test_a_rewrite_that_fails_gives_way_to_the_next_best(monkeypatch):
    spoil(monkeypatch, FAULTS["wrong: "], lambda space, config: config == space.seeds()[0])
    (row,) = tilegauge.build(two_layers().write("m.mlir"), output="out").results
    (dropped,) = row["dropped_rules"]
    assert (row["status"], dropped["rule"], len(row["rewrites"])) == ("ok", "rewrite_0", 2)
    assert str(CpuConfig(**row["knobs"]["choices"]["rewrite_0"])) != dropped["config"]


def test_a_check_that_cannot_tell_keeps_our_build(ours_wins):
    source, options = two_layers().write("m.mlir"), {"inputs": ["24x16xf32=0"]}
    (built,) = tilegauge.build(source, output="built", **options).results
    (tuned,) = tilegauge.tune(source, fresh=True, **options).results
    assert (built["status"], tuned["status"]) == ("unverified", "unverified")
    assert tuned["config"] == built["config"] and len(tuned["rewrites"]) == 2


def test_a_quantized_model_is_judged_by_its_layers_where_the_whole_cannot_tell(monkeypatch, ours_wins):
    text = """g (uint8[1,12,9,9] x) => (uint8[1,21,9,9] y) {
        y = QLinearConv<pads=[1,1,1,1]>(x, scale, zero, filters, scale, even, coarse, zero)
    }"""
    constants = {"scale": np.float32(0.01), "coarse": np.float32(0.1), "zero": np.uint8(120), "even": np.int8(0)}
    model = save_onnx(text, filters=(normal(21, 12, 3, 3) * 20).astype(np.int8), **constants)
    monkeypatch.setattr(Checker, "check", lambda *_: Check("unverified", "right runs differ", is_unstable=True))
    (tuned,) = tilegauge.tune(model, fresh=True).results
    assert (tuned["status"], len(tuned["rewrites"])) == ("ok", 1)
    monkeypatch.setattr(RewriteCheck, "faults", lambda *_: {})
    pad_with_zeros(monkeypatch)
    (built,) = tilegauge.build(model, output="out").results
    assert (built["status"], built["rewrites"]) == ("ok", []) and "the layer" in built["dropped_rules"][0]["reason"]


def test_a_fault_that_only_shows_alone_is_dropped_also_from_a_folder():
    source = pooled_convolution("f32")
    with pytest.MonkeyPatch.context() as patch:
        swap_two_axes(patch)
        (row,) = tilegauge.build(source, output="checked").results
        assert row["rewrites"] == [] and row["dropped_rules"][0]["reason"].startswith("wrong: alone")
        patch.setattr(RewriteCheck, "faults", lambda *_: {})
        assert tilegauge.build(source, output="unchecked").results[0]["rewrites"]
    (row,) = tilegauge.build("unchecked/model", output="again").results
    (dropped,) = row["dropped_rules"]
    assert (dropped["config"], row["status"]) == ("the folder's own", "ok") and row["rewrites"]
    assert dropped["reason"].startswith("wrong: alone") and "were not used" in row["note"]


def test_a_folders_rule_that_no_longer_applies_is_named():
    tilegauge.build(layers(), dims={"n": 4}, output="first")
    wider = save_onnx(LAYERS.replace("40", "48"), "wider.onnx", first=normal(16, 24), second=normal(24, 48))
    (row,) = tilegauge.build("first/model", wider, output="second").results
    assert (row["status"], len(row["rewrites"])) == ("ok", 2)
    assert [(one["rule"], one["reason"]) for one in row["dropped_rules"]] == [("rewrite_1", "IREE did not apply it")]


def test_an_x86_cpu_with_more_than_this_one_has_is_emulated(cli, monkeypatch):
    require(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu-user on x86")
    own = run_here._own_target
    monkeypatch.setattr(run_here, "_own_target", lambda session: replace(own(session), features=frozenset()))
    line = f"build {save_onnx(NEGATION)} --input 3xf32=1,2,3 --expected-output 3xf32=-1,-2,-3 --format json --arch"
    assert cli(line, "x86-64-v3").rows[0]["status"] == "ok"
    (row,) = cli(line, "x86-64-v4").rows
    assert row["status"] == "compiled" and "neither this CPU nor qemu has avx512" in row["reason"]


def test_what_cannot_run_here_is_compiled_and_says_why(cli, monkeypatch):
    model = save_onnx(NEGATION)
    assert cli(f"build {model} --arch x86-64-v2 --format json").rows[0]["status"] == "ok"
    monkeypatch.setenv("PATH", "")
    outcome = cli(f"build {model} --arch cortex-a76 -o arm")
    (row,) = tilegauge.load("arm").results
    assert (outcome.status, row["status"]) == (0, "compiled") and "qemu-aarch64" in row["reason"]
    assert "checked_against" not in row and "tilegauge check arm/model --run" in outcome.err


def test_a_long_row_keeps_its_rewrite():
    text = "g (float[1,512,6399] x) => (float[1,512,6399] y) { y = InstanceNormalization(x, gain, gain) }"
    (row,) = tilegauge.build(
        save_onnx(text, gain=normal(512)), cases=[{"x": normal(1, 512, 6399)}], output="out"
    ).results
    assert (row["status"], row["dropped_rules"], len(row["rewrites"])) == ("ok", [], 1)

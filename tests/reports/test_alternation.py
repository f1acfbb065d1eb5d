"""`compare` on things that it runs itself."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from kernels import sources
from kernels.test_own_mlir import SPOILER

import tilegauge
from tilegauge.compiler.install import find_toolchain

pytestmark = pytest.mark.fast

QUICK = "-j 1 --budget 0.1s --format json"


def other_build(code):
    """A build folder whose compiler is the real one, after `code` has had its way with `source`."""
    script = Path("build", "tools", "iree-compile")
    script.parent.mkdir(parents=True)
    script.write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        "for path in [arg for arg in sys.argv if arg.endswith('.mlir') and arg[0] != '-']:\n"
        f"    source = open(path).read()\n    {code}\n    open(path, 'w').write(source)\n"
        f"os.execv({find_toolchain().compiler!r}, sys.argv)\n"
    )
    script.chmod(0o755)
    return "build"


@pytest.mark.idle
def test_two_modules_give_a_verdict_its_kernel_and_their_memory(cli, modules):
    np.save("identity.npy", np.eye(96, dtype=np.float32))
    np.save("x.npy", np.random.default_rng(0).standard_normal((96, 96), np.float32))
    outcome = cli(f"compare {QUICK} --input @x.npy --input @identity.npy -o c.json", *modules)
    (row,) = outcome.rows
    assert (outcome.status, row["status"], row["verdict"], row["checked_against"]) == (1, "ok", "slower", "each other")
    assert row["ratio_low"] <= row["ratio"] <= row["ratio_high"] and row["rounds"] >= 6
    top = row["kernels"][0]
    assert "matmul" in top["name"] and (top["base_calls"], top["calls"]) == (2, 40)
    assert min(row[key] for key in ("base_peak_rss_bytes", "peak_rss_bytes", "device_peak_bytes")) > 96 * 96 * 4
    assert "The outputs agree" in cli("report c.json").out


def test_modules_whose_outputs_differ_are_not_timed(modules):
    (row,) = tilegauge.compare(*modules, inputs=["96x96xf32=1", "96x96xf32=0.02"], threads=1).regressions
    assert (row["status"], row["verdict"], row["ratio"]) == ("wrong", "stopped verifying", None)
    assert row["reason"].startswith("on given inputs, against A, 9216 of 9216 values are wrong")


def test_modules_that_agree_on_a_wrong_answer_fail(cli, modules):
    outcome = cli(f"compare {QUICK} --expected-output 96x96xf32=7", modules[0], modules[0])
    assert (outcome.status, outcome.rows[0]["status"], outcome.rows[0]["base_status"]) == (1, "wrong", "wrong")


def test_models_that_take_different_inputs_are_refused(cli, modules):
    outcome = cli("compare", modules[0], sources.write("net.mlir", sources.matmul()))
    assert outcome.status == 2 and "take different inputs" in outcome.err


def test_a_list_runs_under_two_builds_and_a_miscompile_is_a_regression(cli):
    Path("list.csv").write_text("name,m,n,k,epilogue\nsound,16,24,32,none\nbiased,16,24,32,bias\n")
    build = other_build("source = source.replace('arith.addf', 'arith.subf')")
    outcome = cli(f"compare list.csv --iree-b {build} {QUICK} --threshold 10000%")
    sound, biased = outcome.rows
    assert (sound["status"], sound["m"], sound["checked_against"]) == ("ok", 16, "reference") and sound["ratio"] > 0
    assert (outcome.status, biased["base_status"], biased["verdict"]) == (1, "ok", "stopped verifying")
    assert biased["reason"].startswith("on exact integers")


def test_flags_reach_their_own_side_alone(cli):
    line = f"compare matmul --m 16 --n 24 --k 32 {QUICK} --threshold 10000%"
    outcome = cli(f"{line} --flags-b", "--iree-opt-data-tiling --iree-hal-dump-executable-sources-to=dumped")
    assert (outcome.status, outcome.rows[0]["status"]) == (0, "ok")
    assert json.loads(outcome.out)["settings"]["a"] == "IREE's defaults"
    assert any("encoding" in file.read_text() for file in Path("dumped").iterdir())
    refused = cli(f"{line} --flags-a=--iree-no-such-flag")
    assert refused.status == 2 and "does not take --flags-a" in refused.err


@pytest.mark.parametrize("work", ["own.mlir", "own.mlir matmul --m 4 --n 4 --k 4 --filter own"])
def test_no_side_is_held_to_a_build_with_the_flags_under_test(cli, work):
    sources.write("own.mlir", sources.matmul())
    spoil = f"--iree-preprocessing-transform-spec-filename={sources.write('spec.mlir', SPOILER)}"
    (mended,) = cli(f"compare {work} {QUICK} --flags-a={spoil}").rows
    assert (mended["base_status"], mended["status"], mended["verdict"]) == ("wrong", "ok", "mended")
    assert mended["checked_against"] == "default build without your flags"
    both = cli(f"compare {work} {QUICK} --flags-a={spoil} --flags-b={spoil}")
    assert (both.status, both.rows[0]["base_status"], both.rows[0]["status"]) == (1, "wrong", "wrong")


def test_each_side_runs_in_its_own_interpreter(cli, modules):
    outcome = cli("compare --python-b /no/such/python", *modules)
    assert outcome.status == 2 and "cannot run /no/such/python" in outcome.err


def test_a_crowded_host_draws_a_warning(cli, monkeypatch):
    readings = iter(range(0, 10**9, 10**4))
    monkeypatch.setattr("tilegauge.measure.host_load._others_busy_s", lambda: next(readings))
    outcome = cli(f"compare matmul --m 16 --n 24 --k 32 --flags-b= {QUICK} --threshold 10000%")
    assert outcome.rows[0]["crowded"] and "other programs kept the cores busy" in outcome.err


def test_a_cluster_is_not_used_and_that_is_said(cli):
    outcome = cli(f"compare matmul --m 16 --n 24 --k 32 --flags-b= {QUICK} --threshold 10000% --cluster local")
    assert outcome.status == 0 and "makes no use of a cluster" in outcome.err


def test_ctrl_c_keeps_the_finished_rows():
    def stop(progress):
        if progress.problems_done >= 1:
            raise KeyboardInterrupt

    problems = [tilegauge.Matmul(m=16, n=24, k=32, name=name) for name in ("first", "second")]
    with pytest.raises(tilegauge.Interrupted) as stopped:
        tilegauge.compare(problems, flags_b=[], budget=0.1, threads=1, on_progress=stop)
    assert [row["name"] for row in stopped.value.result.results] == ["first"]

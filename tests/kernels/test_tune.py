"""`tune`, on the real compiler. Nothing here depends on how fast a kernel turns out."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilegauge
from tilegauge import Matmul
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import Timing
from tilegauge.tuning.ratings import Rating, Ratings

LAYER = "conv2d --in-h 14 --in-c 32 --out-c 48 --kernel-h 3 --pad-h 1 --epilogue bias+relu"


@pytest.fixture
def seeds_win(monkeypatch, short_search):
    """Replaces the clock's verdicts: stock flags lose the search, and the final ratio is the one given."""
    rate = Ratings.update

    def handicapped(self, race):
        rate(self, race)
        self.of = {config: Rating(1e3 if config.along else 1e6, rating.rounds) for config, rating in self.of.items()}

    monkeypatch.setattr(Ratings, "update", handicapped)

    def final_ratio(*ratio, undisturbed=None):
        monkeypatch.setattr(Timing, "speed_against", lambda self, other: Estimate(*ratio))
        monkeypatch.setattr(Timing, "undisturbed_speed_against", lambda self, other: Estimate(*undisturbed or ratio))

    return final_ratio


def test_stock_iree_rebuilds_the_winner(cli, stock_tools, seeds_win):
    seeds_win(2.0, 1.5, 2.5)
    outcome = cli(f"tune {LAYER} --budget 10m --peer -o out --tag build=7 --name", "../a layer")
    saved = json.loads(Path("out/result.json").read_text())
    (row,) = saved["results"]
    assert (outcome.status, saved["kind"], saved["interrupted"], row["status"]) == (0, "tune", False, "ok")
    assert saved["tags"] == {"build": "7"}
    assert row["default_median_ns"] > 0 and row["speedup"] == 2.0 and row["peer"] == "onnxruntime"
    assert row["candidates"] == len(row["trials"]) >= 5 and row["config"] in outcome.out

    folder = Path("out", row["folder"])
    assert folder.resolve().parent == Path("out").resolve()
    names = ["flags.txt", "manifest.json", "model.py", "source.mlir", "spec.mlir", "tuned.vmfb"]
    assert sorted(file.name for file in folder.iterdir()) == names
    assert "flow.dispatch" in (folder / "source.mlir").read_text()
    delivered = (folder / "tuned.vmfb").read_bytes()
    rebuilt = subprocess.run(
        ["iree-compile", "@flags.txt", "source.mlir", "-o", "tuned.vmfb"],
        cwd=folder,
        env=stock_tools,
        capture_output=True,
    )
    assert (rebuilt.returncode, rebuilt.stderr) == (0, b"") and (folder / "tuned.vmfb").read_bytes() == delivered
    inputs = ["--input=1x14x14x32xf32=1", "--input=3x3x32x48xf32=2", "--input=48xf32=-300"]
    subprocess.run(
        ["iree-run-module", "--module=tuned.vmfb", *inputs, "--output=@y.npy"], cwd=folder, env=stock_tools, check=True
    )
    assert np.load(folder / "y.npy")[0, :2, :2, 7].tolist() == [[0, 84], [84, 276]]

    # A finished search is reused, but only under the same settings.
    again = cli(f"tune {LAYER} --budget 10m -o out --format json").rows[0]
    assert again["resumed_candidates"] == again["candidates"] > 0 and again["samples_ns"] != row["samples_ns"]
    for change in ("-j 1", "--fresh"):
        assert cli(f"tune {LAYER} --budget 10m -o out --format json {change}").rows[0]["resumed_candidates"] == 0


@pytest.mark.fast
def test_the_default_wins_unless_it_is_clearly_beaten(seeds_win):
    seeds_win(1.2, 0.98, 1.4)
    problem = Matmul(m=48, n=64, k=32)
    (row,) = tilegauge.tune(problem, budget="10m", output="out", fresh=True).results
    assert (row["config"], row["speedup"], row["default_median_ns"]) == ("default", 1.0, row["median_ns"])
    assert Path("out", row["folder"], "source.mlir").read_text() == problem.scenario().program.source


def test_a_gain_that_stalls_hide_from_the_medians_is_still_delivered(seeds_win):
    seeds_win(1.2, 0.98, 1.4, undisturbed=(1.3, 1.25, 1.35))
    (row,) = tilegauge.tune(Matmul(m=48, n=64, k=32), budget="10m", output="out", fresh=True).results
    assert row["config"] != "default" and row["speedup"] == 1.2


@pytest.mark.fast
def test_failing_candidates_are_routine(cli, wrap_compiler, short_search):
    wrap_compiler(
        "if '--iree-opt-data-tiling' in args: os.kill(os.getpid(), signal.SIGSEGV)\n"
        "if 'stream.executable' in source: open(path, 'w').write(source.replace('dense<0.0>', 'dense<1.0>'))"
    )
    outcome = cli("tune matmul --m 48 --n 64 --k 32 --budget 10m --format json")
    (row,) = outcome.rows
    assert (outcome.status, row["status"], row["config"]) == (0, "ok", "default")
    reasons = {trial["status"]: trial["reason"] for trial in row["trials"]}
    assert reasons["compile_failed"] == "the compiler died on SIGSEGV" and "values are wrong" in reasons["wrong"]


def test_with_nothing_to_deliver_it_exits_1(cli, wrap_compiler, short_search):
    wrap_compiler("if 'func.func' in source: sys.exit('error: no')")
    outcome = cli("tune matmul --m 1 --n 1 --k 1 --budget 10m --format json")
    assert (outcome.status, outcome.rows[0]["status"], outcome.rows[0]["reason"]) == (1, "compile_failed", "no")
    assert [file.name for file in Path("tuned").iterdir()] == ["result.json"]


def test_a_folder_that_is_not_ours_is_left_alone(cli):
    Path("tuned").mkdir()
    Path("tuned/notes.txt").write_text("mine")
    assert "choose one with -o" in cli("tune matmul --m 8 --n 8 --k 8").err


def test_a_winner_that_fails_its_final_check_gives_way(wrap_compiler, seeds_win):
    seeds_win(2.0, 1.5, 2.5)
    wrap_compiler(
        "if '@flags.txt' in args and 'stream.executable' in source:\n"
        "    open(path, 'w').write(source.replace('dense<0.0>', 'dense<1.0>'))"
    )
    (row,) = tilegauge.tune(Matmul(m=48, n=64, k=32), budget="10m", output="out").results
    assert row["status"] == "ok" and row["config"] in ("default", "data_tiling")
    assert [trial["status"] for trial in row["trials"]].count("wrong") == 3


def test_a_compile_that_hangs_does_not_take_the_budget(wrap_compiler, short_search):
    wrap_compiler("if '--iree-opt-data-tiling' in args and '--iree-opt-level=O3' not in args: time.sleep(600)")
    (row,) = tilegauge.tune(Matmul(m=48, n=64, k=32), budget="2m").results
    statuses = {trial["config"]: trial["status"] for trial in row["trials"]}
    assert statuses.pop("data_tiling") == "timed_out"
    assert row["status"] == "ok" and list(statuses.values()) == ["ok"] * 5

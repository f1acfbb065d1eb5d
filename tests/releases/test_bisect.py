"""The first IREE, or the fewest flags, at which something changes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tilegauge
from tilegauge.compiler.install import UnsupportedRelease, find_toolchain
from tilegauge.records.result import Result

SOURCE = """func.func @main(%x: tensor<16xf32>, %y: tensor<16xf32>) -> tensor<16xf32> {
  %sum = arith.addf %x, %y : tensor<16xf32>
  %z = math.exp %sum : tensor<16xf32>
  return %z : tensor<16xf32>
}
"""
QUICK = "-j 1 --budget 0.1s --threshold 10000%"


@pytest.fixture
def model():
    Path("model.mlir").write_text(SOURCE)
    return "model.mlir"


def build(name, op="arith.addf"):
    """A build folder whose compiler takes every addition for that op."""
    script = Path(name, "tools", "iree-compile")
    script.parent.mkdir(parents=True)
    script.write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        "for at, path in enumerate(sys.argv):\n"
        "    if path.endswith('.mlir') and path[0] != '-' and sys.argv[at - 1] != '-o':\n"
        f"        os.write(copy := os.memfd_create('', 0), open(path).read().replace('arith.addf', {op!r}).encode())\n"
        "        sys.argv[at] = f'/dev/fd/{copy}'\n"
        f"os.execv({find_toolchain().compiler!r}, sys.argv)\n"
    )
    script.chmod(0o755)
    return f"--iree {name}"


def test_the_first_build_with_another_answer_gets_a_reproducer(cli, model, stock_tools):
    builds = [build("one"), build("two"), build("three", "arith.subf"), build("four", "arith.subf")]
    outcome = cli(f"bisect {model} {' '.join(builds)} {QUICK} --format json -o bug")
    summary = json.loads(outcome.out)["summary"]
    assert (outcome.status, summary["first_change"], summary["last_unchanged"]) == (0, "three", "two")
    assert [(row["name"], row["change"]) for row in outcome.rows] == [("two", "none"), ("three", "answer")]
    assert "from IREE two to three" in Path("bug/issue.md").read_text()
    assert subprocess.run(["sh", "bug/run.sh"], env=stock_tools, capture_output=True).returncode == 1
    mended = {**stock_tools, "IREE_B": str(Path("two/tools").absolute())}
    assert subprocess.run(["sh", "bug/run.sh"], env=mended, capture_output=True).returncode == 0
    Path("found.json").write_text(outcome.out)
    assert "model first changes with three, where it gives another answer" in cli("report found.json").out


def test_the_fewest_flags_that_break_the_compile(cli, shared):
    model, culprit = shared / "cases" / "second_fails_in_f64.mlir", "--iree-input-demote-f64-to-f32=false"
    outcome = cli(f"bisect {model} {QUICK} --iree-opt-const-eval=false {culprit} --only compile")
    assert outcome.status == 0 and f"stops compiling with {culprit}." in outcome.out


def test_it_exits_1_if_nothing_changes_in_an_op(cli):
    outcome = cli(f"bisect matmul --m 4 --n 8 --k 4 {QUICK} --iree-opt-const-eval=false -o bug")
    assert outcome.status == 1 and "No change in" in outcome.out and not Path("bug").exists()


@pytest.mark.fast
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --iree twice or more"),
        ("--iree . --iree .", "has no iree-compile"),
        ("--iree a --iree b --flags-b=--iree-x", "among IREEs or among --flags-b"),
        ("--iree-x --only size", "one of speed, answer, compile"),
    ],
)
def test_mistakes(cli, model, flags, message):
    outcome = cli(f"bisect {model} {flags}")
    assert outcome.status == 2 and message in outcome.err


def timed(ratio, spread=1.02):
    times = {"base_median_ns": 1000, "median_ns": 1000 * ratio, "samples_ns": [], "regressed_in": []}
    interval = {"ratio": ratio, "ratio_low": ratio / spread, "ratio_high": ratio * spread}
    return {"name": "model", "status": "ok", "base_status": "ok", "reason": "", **times, **interval}


@pytest.fixture
def replay(model, monkeypatch):
    """Searches over times that a function of B gives, in place of a clock. Returns the result, and each B tried."""

    def search(row_of, count=0, **options):
        tried = []

        def compare(_, **options):
            tried.append(options.get("iree_b") or options["flags_b"])
            return Result("compare", {}, {}, [row_of(tried[-1])])

        monkeypatch.setattr("tilegauge.api.bisect.compare", compare)
        names = [build(str(number)).split()[1] for number in range(count)]
        return tilegauge.bisect(model, iree=names, **options), tried

    return search


@pytest.mark.fast
def test_neither_one_slow_spell_nor_a_wide_interval_is_a_change(replay):
    rows = {"1": [timed(1.5), timed(1)], "2": [timed(1.3, 1.4)] * 3, "3": [timed(1.5, 2), timed(2), timed(2)]}
    result, _ = replay(lambda name: rows[name].pop(0), 4)
    assert [row["change"] for row in result.results] == ["none", "cannot tell", "speed"]
    assert (result.summary["first_change"], result.summary["last_unchanged"]) == ("3", "1")


@pytest.mark.fast
@pytest.mark.parametrize("first", [1, 6, 7, 16])
def test_many_are_halved_and_an_unsupported_one_is_left_out(replay, first):
    def row_of(name):
        if name == "8":
            raise UnsupportedRelease("it lacks an op")
        return timed(0.5 if int(name) >= first else 1)

    result, tried = replay(row_of, 17)
    assert result.summary["first_change"] == str(first) and len(set(tried)) <= 6


@pytest.mark.fast
def test_a_change_that_was_undone_is_found(replay):
    result, _ = replay(lambda name: timed(2 if name in ("3", "4") else 1), 9)
    assert result.summary["first_change"] == "3"


@pytest.mark.fast
def test_the_flags_are_those_that_make_most_of_the_change(replay):
    def row_of(flags):
        return timed((1.2 if "--small" in flags else 1) * (7 if {"--this", "--that"} <= set(flags) else 1), 1.1)

    result, _ = replay(row_of, compile_flags=["--small", "--this", "--idle", "--that"])
    assert result.summary["first_change"] == ["--this", "--that"]


@pytest.mark.fast
def test_a_flag_that_makes_a_large_change_is_found_on_a_noisy_host(replay):
    result, _ = replay(lambda flags: timed(0.04 if "--this" in flags else 1, 6), compile_flags=["--idle", "--this"])
    assert result.summary["first_change"] == ["--this"]

"""`bench`, as a user runs it."""

import csv
import io
import itertools
import json
import os
import pty
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tilegauge
from tilegauge import Matmul, TilegaugeError
from tilegauge.report.circumstances import warnings
from tilegauge.targets.cpu.stock import KERNEL_STOCK

SMALL = "bench matmul --m 24 --n 32 --k 40"


@pytest.mark.fast
def test_a_sweep_gives_a_table_and_files(cli):
    outcome = cli("bench matmul --m 16:33:*2 --n 24 --k 32 --dtype f32,i8 --peer -o out.json -o out.csv")
    assert outcome.status == 0
    assert all(title in outcome.out for title in ("verdict", "median", "spread", "GFLOP/s", "GB/s", "of peer"))
    saved = json.loads(Path("out.json").read_text())
    assert (saved["format"], saved["kind"]) == (1, "bench") and saved["machine"]["iree_compiler"]
    rows = saved["results"]
    assert sorted((row["m"], row["dtype"]) for row in rows) == [(16, "f32"), (16, "i8"), (32, "f32"), (32, "i8")]
    for row in rows:
        assert (row["status"], row["reason"], row["config"]) == ("ok", "", "default")
        assert row["flops"] == 2 * row["m"] * 24 * 32 and row["name"] in outcome.out
        assert row["median_ns"] == statistics.median(row["samples_ns"]) and len(row["samples_ns"]) >= 6
        assert row["gflops"] == pytest.approx(row["flops"] / row["median_ns"], rel=1e-3)
        assert row["peer"] == {"f32": "numpy", "i8": "onnxruntime"}[row["dtype"]]
        assert row["peer_percent_low"] <= row["peer_percent"] <= row["peer_percent_high"]
    assert tilegauge.load("out.json").results == rows
    assert [row["name"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == [
        row["name"] for row in rows
    ]
    again = cli("bench out.csv --filter 16x*i8 --compile-only --format json")
    assert [(row["name"], row["status"]) for row in again.rows] == [("matmul_16x24x32_i8_i32", "compiled")]


def test_onnx_runtime_is_the_peer_of_convolutions_and_epilogues_even_cold():
    problems = [
        tilegauge.Conv2d(in_h=9, in_w=7, in_c=4, out_c=6, groups=2, kernel_h=3, pad_h=1, pad_w=0, epilogue="bias+relu"),
        Matmul(m=8, n=12, k=16, trans_b=1, epilogue="bias+gelu"),
    ]
    result = tilegauge.bench(problems, peer=True, cold=True)
    assert result.settings["cold"]
    assert [(row["status"], row["peer"], row["peer_median_ns"] > 0) for row in result.results] == [
        ("ok", "onnxruntime", True)
    ] * 2


def test_configs_are_distinct_binaries(cli):
    rows = cli(f"{SMALL} --configs 7 --format json").rows
    assert len({row["config"] for row in rows}) == 7 and rows[0]["config"] == "default"
    assert all(row["status"] == "ok" and row["speedup_low"] <= row["speedup"] <= row["speedup_high"] for row in rows)


def test_configs_that_come_out_as_the_same_code_count_once(cli, monkeypatch):
    monkeypatch.setitem(KERNEL_STOCK, "im2col_alone", ["im2col"])  # which does nothing to a matmul
    configs = [row["config"] for row in cli(f"{SMALL} --configs 5 --compile-only --format json").rows]
    assert len(configs) == 5 and "im2col_alone" not in configs


@pytest.mark.fast
def test_compiles_are_cached_by_content(cli, wrap_compiler, own_cache):
    compiles = wrap_compiler()
    first = cli(f"{SMALL} --format json").rows[0]
    second = cli(f"{SMALL} --name renamed -j 1 --format json").rows[0]
    assert len(compiles()) == 1 and first["samples_ns"] != second["samples_ns"]

    cli(f"{SMALL} --compile-only --iree-opt-strip-assertions")
    assert len(compiles()) == 2
    for module in own_cache.glob("modules/*"):
        module.write_bytes(module.read_bytes()[:100])
    assert cli(f"{SMALL} --format json").rows[0]["status"] == "ok" and len(compiles()) == 3


def test_a_dry_run_prints_commands_that_work(cli, wrap_compiler, stock_tools):
    compiles = wrap_compiler()
    outcome = cli(f"{SMALL} --configs 4 --dry-run")
    assert outcome.status == 0 and outcome.out.count("iree-compile") == 4 and compiles() == []
    last = subprocess.run(["sh", "-ec", outcome.out.splitlines()[-1]], env=stock_tools, capture_output=True, text=True)
    assert last.returncode == 0 and "BM_main" in last.stdout


def test_names_stay_text(cli):
    name = '=cmd|[bold]"\x1b[2J, $(touch x)'
    table = cli(SMALL, "--name", name).out
    assert "[bold]" in table and "\x1b" not in table
    assert next(csv.DictReader(io.StringIO(cli(f"{SMALL} --format csv", "--name", name).out)))["name"] == f"'{name}"
    assert cli(f"{SMALL} --format json", "--name", name).rows[0]["name"] == name


def test_equal_names_are_told_apart():
    problems = [Matmul(m=24, n=32, k=40, name=name) for name in ("a", "a", "a_2")]
    assert [row["name"] for row in tilegauge.bench(problems, compile_only=True).results] == ["a", "a_3", "a_2"]


def test_a_terminal_gets_a_progress_bar():
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "tilegauge", *SMALL.split(), "--format=json"]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, env={**os.environ, "TERM": "xterm"})
    drawn = os.read(reader, 1 << 16).decode()
    os.close(reader), os.close(writer)
    assert "━" in drawn and "%" in drawn
    assert json.loads(run.stdout)["results"][0]["status"] == "ok"


def test_one_busy_core_draws_a_warning():
    row = {"name": "big", "config": "default", "status": "ok", "median_ns": 5e6}
    assert (
        "kept only one core busy"
        in warnings(tilegauge.Result("bench", {}, {"threads": 2}, [row | {"cores_used": 1.0}]))[0]
    )
    assert not warnings(tilegauge.Result("bench", {}, {"threads": 2}, [row | {"cores_used": 1.9}]))
    assert not warnings(tilegauge.Result("bench", {}, {"threads": 1}, [row | {"cores_used": 1.0}]))


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ("[1]", "damaged"), ('{"format": 2}', "newer tilegauge")]
)
def test_bad_result_files(text, message):
    Path("result.json").write_text(text)
    with pytest.raises(TilegaugeError, match=message):
        tilegauge.load(".")


def test_every_coverage_shape_verifies(shared):
    rows = tilegauge.bench(shared / "shapes" / "coverage.csv").results
    assert len(rows) == 31
    assert {row["name"]: row["reason"] for row in rows if row["status"] != "ok" or not row["median_ns"]} == {}


def test_a_space_with_endless_names_for_one_binary_ends(monkeypatch):
    def endless(self, session, space, name):
        return (replace(space.seeds()[0], workgroup_rows=64 * number) for number in itertools.count(1))

    monkeypatch.setattr("tilegauge.api.bench._MOST_REPEATS", 3)
    monkeypatch.setattr("tilegauge.api.bench._Chosen.among", endless)
    assert len(tilegauge.bench(tilegauge.Matmul(m=4, n=16, k=4), configs=3, compile_only=True).results) == 1

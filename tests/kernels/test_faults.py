"""Hangs, interrupts, kills and other runs on the same host."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

import tilegauge
from kernels import sources
from tilegauge import Matmul, Mlir
from tilegauge.runtime import hostlock

needs_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux's /proc")


def start(line):
    return subprocess.Popen(
        [sys.executable, "-m", "tilegauge", *line.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stored_trials(cache):
    if (cache / "trials.sqlite").exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(cache / "trials.sqlite")) as store:
            return store.execute("SELECT count(*) FROM trials").fetchone()[0]
    return 0


def processes_in(folder):
    """Children inherit the working directory, which is each test's own."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder and process != Path("/proc/self").resolve():
                found.append((process / "cmdline").read_text())
    return found


def test_a_kernel_that_hangs_is_a_row():
    endless = Mlir(sources.write("endless.mlir", sources.ENDLESS), inputs=["4xf32=1"])
    hung, after = tilegauge.bench([endless, Matmul(m=24, n=32, k=40)], timeout="8s").results
    assert (hung["status"], hung["reason"], after["status"]) == ("timed_out", "a call did not return in 8 s", "ok")


@pytest.mark.fast
def test_a_syntax_error_is_a_row(cli):
    outcome = cli("bench --format json", sources.write("typo.mlir", "\n\nfunc.fun @main() {}"))
    assert outcome.status == 1 and outcome.rows[0]["reason"].startswith("line 3: custom op 'func.fun' is unknown")


@pytest.mark.fast
def test_one_bad_build_does_not_sink_its_batch(wrap_compiler):
    wrap_compiler("if '13x' in source: sys.exit('error: unlucky')")
    rows = tilegauge.bench([Matmul(m=m, n=8, k=8) for m in (11, 12, 13, 14)], compile_jobs=1, compile_only=True).results
    assert [row["status"] for row in rows] == ["compiled", "compiled", "compile_failed", "compiled"]


def test_ctrl_c_while_a_folder_is_removed_is_still_ctrl_c(session, monkeypatch):
    def close_and_interrupt(descriptor):
        monkeypatch.setattr(os, "close", close)
        close(descriptor)
        raise KeyboardInterrupt

    close = os.close
    with pytest.raises(KeyboardInterrupt), session.compiler.cache.scratch():
        monkeypatch.setattr(os, "close", close_and_interrupt)


@needs_proc
def test_ctrl_c_keeps_finished_rows_and_the_rerun_resumes(cli, own_cache, tmp_path):
    line = "bench matmul --m 8:18 --n 16 --k 16 --compile-jobs 1 -o out.json"
    run = start(line)
    wait_for(lambda: stored_trials(own_cache) >= 2)
    run.send_signal(signal.SIGINT)
    out, err = run.communicate()
    assert run.returncode == 130 and "Traceback" not in err and "matmul_8x16x16" in out, err
    assert processes_in(tmp_path) == []
    partial = tilegauge.load("out.json")
    assert partial.interrupted and 1 <= len(partial.results) < 10

    assert cli(line).status == 0
    rows = tilegauge.load("out.json").results
    assert len(rows) == 10 and not rows[-1].get("resumed")
    assert [row | {"resumed": True} for row in partial.results] == rows[: len(partial.results)]
    assert stored_trials(own_cache) == 0


@needs_proc
def test_ctrl_c_delivers_the_best_so_far(own_cache, tmp_path):
    run = start("tune matmul --m 96,97 --n 96 --k 96 --budget 10m -o out")
    wait_for(lambda: stored_trials(own_cache) >= 4)
    run.send_signal(signal.SIGINT)
    _, err = run.communicate()
    assert run.returncode == 130 and "Traceback" not in err and processes_in(tmp_path) == []
    saved = json.loads(Path("out/result.json").read_text())
    (row,) = saved["results"]
    assert saved["interrupted"] and row["status"] == "ok" and row["candidates"] >= 3
    assert Path("out", row["folder"], "tuned.vmfb").stat().st_size > 0


@needs_proc
def test_after_a_kill_no_worker_lives_on_and_the_search_resumes(cli, own_cache, tmp_path):
    line = "tune matmul --m 96 --n 96 --k 96 -o out --format json --budget"
    run = start(f"{line} 10m")
    wait_for(lambda: stored_trials(own_cache) >= 4)
    assert any("tilegauge.runtime.worker" in command for command in processes_in(tmp_path))
    run.kill()
    run.communicate()
    wait_for(lambda: processes_in(tmp_path) == [])
    (row,) = cli(f"{line} 1s").rows
    assert row["status"] == "ok" and row["resumed_candidates"] >= 3


def test_trials_belong_to_one_machine_toolchain_and_settings(session):
    scenario = Matmul(m=8, n=8, k=8).scenario()
    others = [
        replace(session, machine=session.machine | {"cpu": "another"}),
        replace(session, machine=session.machine | {"iree_runtime": "9.9"}),
        replace(session, settings=replace(session.settings, threads=1)),
        replace(session, settings=replace(session.settings, cold=True)),
    ]
    assert len({each.scope("tune", scenario) for each in (session, *others)}) == 5
    assert session.scope("tune", Matmul(m=8, n=8, k=8, name="renamed").scenario()) == session.scope("tune", scenario)


def test_a_damaged_store_is_a_clear_error(cli, own_cache):
    own_cache.mkdir()
    (own_cache / "trials.sqlite").write_bytes(b"not a database" * 100)
    outcome = cli("bench matmul --m 8 --n 8 --k 8")
    assert outcome.status == 2 and "trials.sqlite" in outcome.err


def test_nothing_compiles_while_another_process_times(wrap_compiler):
    compiles = wrap_compiler()
    with hostlock.alone():
        run = start("bench matmul --m 8 --n 8 --k 8 --compile-only")
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(3)
        assert compiles() == []
    run.communicate()
    assert run.returncode == 0 and len(compiles()) == 1


def test_timing_waits_for_compiles_which_do_not_wait_for_each_other():
    order = []

    def timer():
        with hostlock.alone():
            order.append("timed")

    with hostlock.busy(), hostlock.busy():
        thread = threading.Thread(target=timer)
        thread.start()
        thread.join(0.3)
        order.append("compiled")
    thread.join()
    assert order == ["compiled", "timed"]

"""The budget, on a clock that only compiles and calls move. Those are real, and their times are made up."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge.compiler.build import Binary, Failure
from tilegauge.compiler.compiler import Compiler
from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeWarning
from tilegauge.runtime.backend import Burst
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import DispatchTime, Recording
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.tuner import Tuner, tune_problem


@dataclass
class Clock:
    """What things take, in seconds. Builds of one call of the compiler run side by side."""

    now: float
    compile_s: float = 10
    stock_compile_s: float = 10
    our_call_s: float = 0.05
    stock_call_s: float = 0.2
    peer_call_s: float = 0.05

    def call_s(self, executable):
        if isinstance(executable, Peer):
            return self.peer_call_s
        if not executable.phases:  # a rewrite that is checked alone
            return 0.001
        return self.our_call_s if executable.rewritten else self.stock_call_s


@pytest.fixture
def clock(monkeypatch):
    clock, run, call = Clock(time.monotonic()), Compiler.run, Runner.call

    def compile(self, builds, timeout_s, deadline=float("inf"), on_poll=lambda: None):
        models = [build for build in builds if not (build.can_batch or build.stop_at)]
        took_s = max((clock.compile_s if build.rewrites else clock.stock_compile_s for build in models), default=0)
        for _ in range(int(4 * took_s)):
            if clock.now >= deadline:
                return {}
            clock.now += 0.25
            on_poll()
        outcomes = run(self, builds, 600).items()
        return {build: replace(one, compile_s=took_s) if isinstance(one, Binary) else one for build, one in outcomes}

    def timed_call(self, callee, case, timeout_s):
        call_s = clock.call_s(callee.executable)
        clock.now += min(call_s, timeout_s)
        if call_s > timeout_s:
            raise WorkerLost(Failure("timed_out", f"a call took over {timeout_s:.0f} s"))
        return call(self, callee, case, 600)[0], Burst([round(1e9 * call_s)], 1)

    def measure(self, callee, cases, burst_ns, limit_s, warm_up=False):
        call_s = clock.call_s(callee.executable)
        clock.now += (1 + warm_up) * call_s
        return Burst([round(1e9 * call_s)], 1)

    def profile(self, callee, cases, calls, timeout_s):
        call_s, names = clock.call_s(callee.executable), list(callee.executable.dispatches)
        clock.now += 0.2 + calls * call_s
        each_ns = 1e9 * call_s / len(names)
        return Recording([DispatchTime(name, 1, each_ns, each_ns, 1 / len(names)) for name in names])

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(Compiler, "run", compile)
    for name, method in {"call": timed_call, "measure": measure, "profile": profile}.items():
        monkeypatch.setattr(Runner, name, method)
    return clock


def model():
    text = "g (float[32,48] x) => (float[32,64] y) { a = MatMul(x, w)  y = Tanh(a) }"
    return save_onnx(text, "m.onnx", w=normal(48, 64) / 7)


def tuned(clock, budget_s, **options):
    """Returns the row, once the run is seen to have held its budget."""
    started = clock.now
    options = {"budget": budget_s, "output": "out", "fresh": True, "compile_jobs": 2} | options
    (row,) = tilegauge.tune(model(), **options).results
    assert clock.now - started <= (budget_s or 300) and row["elapsed_s"] == pytest.approx(clock.now - started, abs=0.01)
    assert row["status"] == "ok" and row["rewrites"] and row["folder"] == "m"
    return row


def test_without_a_budget_a_search_that_gains_nothing_ends_within_ten_compiles(clock):
    row = tuned(clock, None)
    assert row["elapsed_s"] < 10 * clock.stock_compile_s and row["stopped"].startswith("More search seldom pays")
    assert (row["speedup"], row["stock_speedup"], row["first_build_speedup"]) == (4, 4, 1)
    assert sum(not trial["config"].startswith("rewritten") for trial in row["trials"]) == 2

    (again,) = tilegauge.tune(model(), compile_jobs=2).results
    assert again["candidates"] == row["candidates"] and again["stopped"].startswith("An earlier run finished")
    (longer,) = tilegauge.tune(model(), budget="5m", compile_jobs=2).results
    assert longer["candidates"] > row["candidates"]


def test_a_short_budget_says_what_was_not_tried_and_what_would_do(clock):
    row = tuned(clock, 32)
    (enough_s,) = re.findall(r"before most tiles and the stock flags \S+ were tried; --budget (\d+)s", row["stopped"])
    assert int(enough_s) > 32 + clock.compile_s and row["speedup"] == 4 and "stock_speedup" not in row


@pytest.mark.parametrize("slow", [{"stock_compile_s": 100}, {"stock_call_s": 30}], ids=["compile", "call"])
def test_a_default_that_does_not_fit_is_compared_with_nothing(clock, slow):
    vars(clock).update(slow)
    row = tuned(clock, 40)
    assert row["median_ns"] == 5e7 and (row["speedup"], row["default_median_ns"]) == (None, None)
    assert "kernel_changes" not in row and "stock_speedup" not in row


def test_a_peer_that_does_not_fit_is_named_and_not_timed(clock):
    def slow_down(progress):
        clock.peer_call_s = 3 if progress.activity.startswith("timing the winner") else 0.05

    row = tuned(clock, 35, peer=True, on_progress=slow_down)
    assert row["speedup"] == 4 and "peer_percent" not in row and "budget" in row["peer_reason"]


def test_a_winner_whose_build_takes_too_long_gives_way_to_the_first_build(clock, monkeypatch):
    def another_is_faster(self):
        clock.compile_s = 1000
        return self.search.space.neighbours(self.search.first.config)[0]

    monkeypatch.setattr(Tuner, "_leader", another_is_faster)
    started = clock.now
    (row,) = tilegauge.tune(model(), budget=45, fresh=True, compile_jobs=1).results
    assert 40 < clock.now - started <= 45 and (row["status"], row["config"]) == ("ok", row["trials"][0]["config"])


@pytest.mark.fast
def test_where_not_even_the_first_build_fits_it_is_said_early_and_nothing_more_is_done(monkeypatch):
    activities = []
    with pytest.warns(TilegaugeWarning, match="not even the first checked build fits") as warned:
        listen = lambda progress: activities.append((progress.activity, len(warned)))  # noqa: E731
        result = tilegauge.tune(model(), budget=1e-3, output="out", peer=True, on_progress=listen)
    (row,), (built,) = result.results, tilegauge.build(model(), output="built").results
    assert (row["status"], row["config"], row["median_ns"], row["speedup"]) == ("ok", built["config"], None, None)
    assert activities[-1][1] == 1 and not any(name.startswith(("timing", "profiling")) for name, _ in activities)
    assert row["checked_against"] == built["checked_against"] and "peer_percent" not in row and row["candidates"] == 1
    text = subprocess.check_output([sys.executable, "-m", "tilegauge", "report", "out"], text=True)
    assert "m was built" in text and "Nothing was timed" in text and "were timed" not in text


@pytest.mark.fast
def test_the_command_lines_budget_counts_from_the_start_of_its_process(cli, monkeypatch):
    line = "tune matmul --m 8 --n 8 --k 8 --budget 100s --format json"
    monkeypatch.setattr(sys, "argv", ["tilegauge", *line.split()])
    monkeypatch.setattr(time, "process_time", lambda: 100.0)
    outcome = cli(line)
    assert outcome.rows[0]["elapsed_s"] > 100 and outcome.rows[0]["median_ns"] is None
    assert "warning: " in outcome.err and "not even the first checked build fits in 100 s" in outcome.err


@pytest.mark.parametrize("is_faster", [True, False])
def test_a_choice_of_precisions_gets_its_measurements_and_must_beat_the_floats(clock, session, is_faster):
    seen = {}

    class Narrowing:
        def choose(self, measurements, floats):
            seen["plan"] = plan = measurements.space.neighbours(floats.config)[-1]
            seen["rules"] = measurements.rule_times_ns([floats.config, plan])
            seen["whole"] = measurements.times_ns([floats.config, plan])
            assert measurements.improved(plan, clock.now + 30) == plan and plan not in measurements.search.verdicts
            ours, call_s = measurements.delivery.built(plan).verdict.binary, clock.call_s
            clock.call_s = lambda executable: call_s(executable) / (2 if is_faster and executable == ours else 1)
            return plan

        def describe(self, row, delivered, folder):
            seen["delivered"] = delivered

    row = tune_problem(session, tilegauge.Mlir(model()), Budget(clock.now, 150, lambda *_: None), None, Narrowing()).row
    assert seen["rules"] == [{"rewrite_0": pytest.approx(5e7)}] * 2 and seen["whole"] == ([5e7, 5e7], None)
    assert (seen["delivered"] == seen["plan"]) == is_faster and row["speedup"] == (8 if is_faster else 4)

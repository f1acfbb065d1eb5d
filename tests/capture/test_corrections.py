"""Where iree-profile is wrong or misleading, and what the text reports say instead."""

import re

import numpy as np
import pytest
from capture import bundles
from capture.bundles import catalogue, host_span, of
from capture.oracle import JSONL_REPORTS, VERBS, inspect, parse, report, rows, upstream
from hypothesis import given, settings
from hypothesis import strategies as st

from tilegauge.core.units import format_bytes

pytestmark = pytest.mark.fast

WORKERS = of("command_region_events", {"worker_count": 4})


def words(*arguments):
    return " ".join(report(*arguments).split())


@pytest.fixture(scope="module")
def with_spans(saved):
    return lambda *spans: saved(
        bundles.capture(catalogue("small", "big"), WORKERS, of("host_execution_events", *spans))
    )


def test_command_works_on_local_sync(recorded):
    assert upstream("command", recorded["sync"]).status != 0
    summary, *executions = rows("command", recorded["sync"])
    assert summary["undescribed_command_buffers"] > 0
    assert [row["dispatches"] for row in executions] == [2] * 80
    kernels = rows("dispatch", recorded["sync"], kind="host_dispatch_group")
    assert sum(row["total_dispatch_ns"] for row in executions) == sum(row["total_ns"] for row in kernels)
    assert "80 timed executions" in words("command", recorded["sync"])


def test_peak_memory_is_that_of_the_pool(recorded):
    path = recorded["task"]
    snapshot_peak = max(row["pool_bytes_reserved"] for row in rows("memory", path, kind="memory_event"))
    for verb, kind in (("memory", "memory_device"), ("explain", "explain_memory_pressure")):
        (device,) = rows(verb, path, kind=kind)
        assert (device["peak_bytes"], device["peak_basis"]) == (snapshot_peak, "pool_snapshots")
        assert device["pool_reserved_high_water_bytes"] > 2 * snapshot_peak
        assert f"0 {format_bytes(snapshot_peak)} pool snapshots" in words(verb, path)
        assert "inputs and constants are missing" in words(verb, path)


def test_pools_that_peak_apart_are_not_added_up(saved):
    def snapshot(pool, reserved):
        return {"event_type_value": 3, "flags": 24, "pool_id": pool, "pool_bytes_reserved": reserved}

    buffer = {"event_type_value": 9, "length": 7}
    events = [snapshot(1, 100), snapshot(1, 10), snapshot(2, 95), buffer, buffer | {"event_type_value": 10}]
    path = saved(bundles.capture(of("memory_events", *events)))
    assert rows("memory", path, kind="memory_device")[0]["peak_bytes"] == 10 + 95 + 7
    assert "inputs and constants" not in words("memory", path)


def test_memory_without_frees_is_an_upper_bound(recorded):
    assert rows("memory", recorded["sync"], kind="memory_device")[0]["peak_basis"] == "upper_bound"
    assert "recorded no frees" in words("memory", recorded["sync"])
    assert "recorded no frees" not in words("memory", recorded["task"])


def test_dispatches_are_not_counted_twice(recorded):
    path = recorded["sync"]
    outer_ns = sum(
        row["duration_ns"] for row in rows("queue", path, kind="host_execution_event") if row["op"] != "dispatch"
    )
    summary = rows("summary", path)[0]
    assert summary["host_busy_ns"] == rows("statistics", path)[0]["host_busy_ns"] == outer_ns
    assert summary["total_host_execution_duration_ns"] == outer_ns + summary["host_dispatch_ns"]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 15)), min_size=1, max_size=12))
def test_busy_and_idle_time_match_a_count_of_nanoseconds(with_spans, spans):
    busy = {ns for start, length in spans for ns in range(start, start + length)}
    gaps = re.findall("-+", "".join("#" if ns in busy else "-" for ns in range(min(busy), max(busy))))
    path = with_spans(*(host_span(start, start + length) for start, length in spans))
    (queue,) = rows("explain", path, kind="explain_queue")
    expected = (len(busy), len(gaps), len("".join(gaps)), max(map(len, gaps), default=0))
    assert tuple(queue[f"host_{name}"] for name in ("busy_ns", "gaps", "total_gap_ns", "max_gap_ns")) == expected


def test_explain_counts_submissions_on_a_cpu(recorded):
    (queue,) = rows("explain", recorded["task"], kind="explain_queue")
    submitted = len(rows("queue", recorded["task"], kind="queue_event"))
    assert (queue["submissions"], queue["all_submissions"]) == (0, submitted)
    assert queue["host_busy_ns"] > 0
    assert f"host {submitted} " in words(recorded["task"])


def test_a_second_device_is_flagged(shared):
    hint = "1 kernel was loaded but not seen to run. IREE records only a run's first device"
    assert hint in words(shared / "captures/twodev_task_3.14_once.ireeprof")


def test_warm_up_is_flagged_when_calls_repeat(recorded, with_spans):
    for verb in ("explain", "dispatch"):
        assert "at least 80 times. A benchmark's warm-up" in words(verb, recorded["task"])
        assert "warm-up" not in words(verb, with_spans(host_span(1, 5, 0)))


def test_percentiles_and_shares(recorded):
    events = rows("dispatch", recorded["task"], "--dispatch_events", kind="host_dispatch_event")
    for kernel in rows("dispatch", recorded["task"], kind="host_dispatch_group"):
        durations = [event["duration_ns"] for event in events if event["key"] == kernel["key"]]
        found = [kernel[name] for name in ("median_ns", "p90_ns", "p99_ns")]
        assert found == pytest.approx(np.percentile(durations, [50, 90, 99]), abs=0.001)
        assert kernel["share"] == pytest.approx(sum(durations) / sum(e["duration_ns"] for e in events), abs=0.001)


def test_a_large_deviation_is_corrected(with_spans):
    durations = [10**9, 10**11]
    (kernel,) = rows("dispatch", with_spans(*(host_span(0, ns, 0) for ns in durations)), kind="host_dispatch_group")
    assert kernel["stddev_ns"] > 2 * kernel["corrected_stddev_ns"] == pytest.approx(2 * np.std(durations, ddof=1))


def test_kernels_are_ranked_in_readable_units(with_spans):
    big = [host_span(0, ms * 10**6, 1, tile_count=8, tile_duration_sum_ns=3 * ms * 10**6) for ms in (1, 2, 6)]
    assert report("dispatch", with_spans(host_span(0, 10**6, 0), *big)).splitlines()[2:] == [
        "Kernels, timed on the host",
        "  share  calls    total   median      p90      p99      max  tiles   threads  kernel",
        "  90.0%      3  9.00 ms  2.00 ms  5.20 ms  5.92 ms  6.00 ms      8  3.0 of 4  big",
        "  10.0%      1  1.00 ms  1.00 ms  1.00 ms  1.00 ms  1.00 ms      0         -  small",
    ]


def _calls(durations_ns, tiles=8, threads=4, execute_ns=None, period_ns=None):
    spans, at = [], 0
    for ns in durations_ns:
        spans.append(host_span(at, at + ns, 1, tile_count=tiles, tile_duration_sum_ns=threads * ns))
        spans.append(host_span(at, at + (execute_ns or ns)))
        at += period_ns or execute_ns or ns
    return spans


@pytest.mark.parametrize(
    ("spans", "category", "evidence"),
    [
        ([*_calls([90_000]), host_span(90_000, 100_000, 0)], "hot_kernel", "big takes 90.0% of the kernel time"),
        (
            _calls([50_000], tiles=1, threads=1),
            "threads",
            "its 1 workgroup keeps 1.0 of 4 workers busy. That is too few",
        ),
        (_calls([1000] * 19 + [9000]), "tail", "p99 is 7.48 us and its median 1.00 us"),
        (_calls([100] * 2, execute_ns=1000), "overhead", "Kernels fill 10.0% of the 2.00 us"),
        (_calls([1000] * 2, period_ns=9000), "idle", "idle for 80.0% of the time, in 1 gap of up to 8.00 us"),
    ],
)
def test_each_hint_comes_with_its_evidence(with_spans, spans, category, evidence):
    path = with_spans(*spans)
    found = {finding["category"] for finding in rows("explain", path)[0]["findings"]}
    assert found - {"devices", "warm_up"} == {category}
    assert evidence in words(path)


def test_ticks_are_shown_as_ticks_without_a_clock_fit(saved):
    event = of("dispatch_events", {"executable_id": 1, "function_ordinal": 0, "start_tick": 10, "end_tick": 1510})
    clocks = of("clock_correlations", bundles.clock(1, 10, 10), bundles.clock(1001, 2010, 2010))
    assert "1,500 ticks" in words(saved(bundles.capture(catalogue("kernel"), event)))
    assert "100.0% 1 3.00 us" in words(saved(bundles.capture(catalogue("kernel"), event, clocks)))


def test_every_report_warns_of_dropped_records(recorded):
    path = recorded["dropped"]
    assert parse(upstream("summary", "--format=jsonl", path).out)[0]["dropped_records"] > 0
    for verb in VERBS:
        outcome = inspect(verb, path)
        assert "IREE dropped records" in outcome.err and "records dropped" in outcome.out.splitlines()[0]
    for arguments in JSONL_REPORTS:
        outcome = inspect(*arguments, path)
        assert "IREE dropped records" in outcome.err and '"warnings":["IREE dropped records' in outcome.out


def test_drops_are_counted_by_family(saved):
    chunks = [of("memory_events", dropped=1200), of("memory_events", dropped=34), of("queue_events", dropped=0)]
    assert "(1,234 memory events, some queue events)" in inspect(saved(bundles.capture(*chunks))).err


@pytest.mark.parametrize("verb", VERBS)
def test_text_of_every_family_is_printable(saved, verb):
    content = bundles.random_capture(3).replace(b"softmax", b"\x1b[2J\x07\xff\n").replace(b"test", b"\x1b[0m")
    for flags in ([], ["--id=1"], ["--filter=*a*"]) if verb not in ("summary", "statistics", "cat") else [[]]:
        lines = report(verb, saved(content), *flags).split("\n")
        assert len(lines) > 4 and all(line.isprintable() for line in lines)


def test_counter_text(saved):
    counters = {"counter_set_id": 1, "sample_value_count": 2, "block": "SQ", "name": "waves", "unit_value": 1}
    sample = {"counter_set_id": 1, "sample_value_count": 2, "scope_value": 1, "executable_id": 1, "function_ordinal": 0}
    samples = (sample | {"tail": np.array(values, "<u8").tobytes()} for values in ([1, 999], [3000, 0]))
    path = saved(bundles.capture(catalogue("kernel"), of("counters", counters), of("counter_samples", *samples)))
    assert "SQ waves count 2 4,000 2,000 2,800 2,980 3,000 dispatch kernel" in words("counter", path)

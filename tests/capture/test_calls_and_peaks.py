"""The critical path of a call, the buffers at the peak, and kernels that leave workers idle."""

from pathlib import Path

import pytest
from capture import bundles
from capture.bundles import catalogue, host_span, of
from capture.oracle import report, rows

import tilegauge
from tilegauge.capture.overview import capture_result
from tilegauge.capture.workers import idle_workers

NAMES = ("first", "long", "beside", "last", "_initializer_0_dispatch_0", "pack")


def summary(path, *flags):
    return rows("explain", path, *flags)[0]


def with_spans(saved, spans, *more):
    return saved(bundles.capture(catalogue(*NAMES), of("host_execution_events", *spans), *more))


def call(number, long_ns):
    """Two submissions. In the first, `beside` is hidden behind `long`, which starts while `first` still runs."""
    at, sent = 100_000 * (number + 1), {"submission_id": 10 + 2 * number}
    return [
        host_span(at, at + 1000, 0, **sent),
        host_span(at + 900, at + 900 + long_ns, 1, **sent),
        host_span(at + 1000, at + 1500, 2, **sent),
        host_span(at + 1200 + long_ns, at + 1400 + long_ns, 3, submission_id=11 + 2 * number),
    ]


@pytest.mark.fast
def test_the_path_is_that_of_the_median_call_and_adds_up_to_it(saved):
    loading = [host_span(0, 50_000, 4, submission_id=1), host_span(50_000, 60_000, 5, submission_id=2)]
    path = with_spans(saved, [*loading, *call(0, 9000), *call(1, 2000), *call(2, 3000)])
    found = summary(path)["critical_path"]
    steps = [(one["key"], one["wait_ns"], one["path_ns"], one["hidden_ns"]) for one in found["kernels"]]
    assert (found["calls"], found["call_ns"]) == (3, 4400)
    assert steps == [("first", 0, 900, 100), ("long", 0, 3000, 0), ("beside", 0, 0, 500), ("last", 300, 200, 0)]
    title = "Critical path of the median of 3 calls: 4.40 us, of which 300 ns between kernels"
    assert title in report(path) and any(title in step for step in capture_result(path).summary["next_steps"])
    assert summary(path, "--filter=long")["critical_path"] is None


@pytest.mark.fast
def test_a_call_that_was_cut_short_does_not_count_and_unequal_calls_are_one_run(saved):
    spans = [*call(0, 2000), *call(1, 2000), *call(2, 2000)[:2]]
    whole = bundles.capture(catalogue(*NAMES), of("host_execution_events", *spans))
    killed = summary(saved(whole[: bundles.record_ends(whole)[-2]]))["critical_path"]
    assert (killed["calls"], killed["call_ns"]) == (2, 3400)
    run = summary(saved(whole))["critical_path"]
    assert (run["calls"], run["call_ns"]) == (1, 202_900)


@pytest.mark.fast
def test_real_calls_are_counted_and_their_buffers_make_the_peak(recorded):
    for driver in ("task", "sync"):
        path = summary(recorded[driver])["critical_path"]
        assert path["calls"] == 80 and [one["calls"] for one in path["kernels"]] == [1, 1]
        assert sum(one["path_ns"] + one["wait_ns"] for one in path["kernels"]) == path["call_ns"]
    (device,), buffers = (
        rows("memory", recorded["task"], kind="memory_device"),
        summary(recorded["task"])["peak_buffers"],
    )
    assert [(one["role"], one["bytes"]) for one in buffers[:2]] == [("scratch", 32 * 128 * 4), ("result", 32 * 8 * 4)]
    assert sum(one["bytes"] for one in buffers) == device["peak_bytes"] and "dispatch_0" in buffers[0]["next_kernel"]
    assert rows("memory", recorded["task"], kind="memory_summary")[0]["peak_buffers"] == buffers
    assert all("Buffers at the peak" in report(verb, recorded["task"]) for verb in ("explain", "memory"))
    assert summary(recorded["sync"])["peak_buffers"] == [] and summary(recorded["dropped"])["critical_path"] is None


@pytest.mark.fast
def test_only_what_is_held_at_the_peak_is_listed(saved):
    made, freed = 9, 10
    steps = [(made, 1, 500), (freed, 1, 500), (made, 2, 100), (made, 3, 700), (freed, 3, 700), (made, 4, 600)]
    events = [
        {"event_type_value": type, "allocation_id": number, "length": length, "host_time_ns": 10 * at}
        for at, (type, number, length) in enumerate(steps)
    ]
    buffers = summary(with_spans(saved, [host_span(25, 28, 0)], of("memory_events", *events)))["peak_buffers"]
    listed = [(one["allocation_id"], one["share"], one["lifetime_ns"], one["next_kernel"]) for one in buffers]
    assert listed == [(3, 7 / 8, 10, ""), (2, 1 / 8, None, "first")]


@pytest.mark.fast
def test_too_few_workgroups_are_told_from_uneven_ones():
    assert idle_workers(2e6, 1, 1.0, 4) == (0.75 * 0.99, True, "its 1 workgroup keeps 1.0 of 4 workers busy")
    assert idle_workers(2e6, 5, 2.45, 4).is_few and not idle_workers(2e6, 64, 2.45, 4).is_few
    assert not any([idle_workers(2e6, 1, 1.0, 1), idle_workers(2e6, 8, 0, 4), idle_workers(1e4, 1, 1.0, 4)])


@pytest.mark.fast
@pytest.mark.parametrize(("busy", "evidence"), [(3.5, "1.0 of 4 workers"), (1, None)])
def test_without_their_number_the_other_kernels_show_how_many_workers_there_are(saved, busy, evidence):
    alone = host_span(0, 100_000, 0, tile_count=1, tile_duration_sum_ns=100_000)
    shared = host_span(100_000, 200_000, 1, tile_count=64, tile_duration_sum_ns=int(busy * 100_000))
    found = [one["message"] for one in summary(with_spans(saved, [alone, shared]))["findings"]]
    assert [evidence in message for message in found if "workers idle" in message] == [True] * bool(evidence)


HALF_ALONE = """func.func @main(%x: tensor<512x512xf32>) -> tensor<f32> {
  %zero = arith.constant 0.0 : f32
  %tanh = math.tanh %x : tensor<512x512xf32>
  %weights = util.optimization_barrier %tanh : tensor<512x512xf32>
  %room = tensor.empty() : tensor<f32>
  %start = linalg.fill ins(%zero : f32) outs(%room : tensor<f32>) -> tensor<f32>
  %sum = linalg.reduce {arith.addf} ins(%weights : tensor<512x512xf32>) outs(%start : tensor<f32>) dimensions = [0, 1]
  return %sum : tensor<f32>
}"""


def test_a_profiles_capture_has_what_all_three_need(quick):
    Path("sum.mlir").write_text(HALF_ALONE)
    (row,) = tilegauge.profile("sum.mlir", threads=2, capture="run.ireeprof").results
    assert 1 in [kernel["workgroups"] for kernel in row.get("kernels", ())], row["reason"]
    found = summary("run.ireeprof")
    (hint,) = (one["message"] for one in found["findings"] if "too few to share out" in one["message"])
    assert "leaves workers idle: its 1 workgroup keeps 1.0 of 2 workers busy. " in hint
    assert found["critical_path"]["calls"] > 1 and found["peak_buffers"][0]["bytes"] >= 512 * 512 * 4

"""What IREE's own test of iree-profile expects from its two synthetic bundles."""

import pytest
from capture.oracle import parse, report, rows

pytestmark = pytest.mark.fast

HOST_CLOCK = "iree_host_time_ns"


@pytest.fixture
def smoke(shared):
    return shared / "captures/smoke.ireeprof"


def first_of_each(found):
    return {row.get("type", row.get("record_type")): row for row in reversed(found)}


@pytest.mark.parametrize(
    ("verb", "kinds"),
    [
        ("summary", "summary device_summary"),
        ("queue", "queue_event queue_device_event host_execution_event"),
        ("command", "command_operation command_execution command_host_execution"),
        ("executable", "executable_function_host_dispatch_group"),
        ("dispatch", "host_dispatch_group"),
        ("statistics", "statistics_summary statistics_row"),
    ],
)
def test_kinds_of_rows(smoke, verb, kinds):
    assert set(first_of_each(parse(report("--format=jsonl", verb, smoke)))) >= set(kinds.split())


def test_summary_counts_metric_samples(smoke):
    assert rows("summary", smoke)[0]["device_metric_sample_records"] > 0


def test_statistics(smoke):
    summary, *found = rows("statistics", smoke)
    assert (summary["row_count"], summary["dropped_record_count"]) == (len(found), 0)
    by_type = {row["row_type"]: row for row in reversed(found)}
    assert {"queue_device_operation", "queue_host_operation", "host_execution_function", "memory_lifecycle"} <= set(
        by_type
    )
    kernel = by_type["dispatch_function"]
    assert (kernel["function_name"], kernel["total_duration_ns"]) == ("smoke_function", 400)


def test_queue_keeps_the_clocks_apart(smoke):
    found = first_of_each(rows("queue", smoke))
    sent, device, host = found["queue_event"], found["queue_device_event"], found["host_execution_event"]
    assert sent["host_time_domain"] == host["host_time_domain"] == HOST_CLOCK
    assert sent["host_time_ns"] <= sent["ready_host_time_ns"]
    assert {"start_tick", "end_tick", "duration_ns"} <= set(device)
    assert len({(row["submission_id"], row["op"]) for row in (sent, device, host)}) == 1


def test_commands_and_dispatches_share_ids(smoke):
    found = first_of_each(rows("command", smoke) + rows("dispatch", smoke, "--dispatch_events"))
    command, device, host = found["command_operation"], found["dispatch_event"], found["host_dispatch_event"]
    assert command["op"] == "dispatch"
    assert found["command_execution"]["command_buffer_id"] == command["command_buffer_id"]
    assert len({(row["command_buffer_id"], row["command_index"]) for row in (command, device, host)}) == 1
    assert (device["device_tick_domain"], device["duration_time_domain"]) == ("device_tick", "device_tick_duration_ns")
    assert (host["time_domain"], host["duration_time_domain"]) == (HOST_CLOCK, "iree_host_duration_ns")
    assert host["timing_source"] == "host_execution_event"


def test_explain_falls_back_to_host_times(shared):
    found = first_of_each(rows("explain", shared / "captures/smoke_omit_dispatch_events.ireeprof"))
    summary, kernel, dispatch = found["explain_summary"], found["explain_top_function"], found["explain_top_dispatch"]
    assert summary["valid_dispatches"] == 0 < summary["valid_host_dispatches"]
    assert kernel["timing_source"] == dispatch["timing_source"] == "host_execution_event"
    assert min(kernel["total_ns"], kernel["total_tile_count"], dispatch["duration_ns"], dispatch["tile_count"]) > 0


def test_export_to_a_file(smoke, tmp_path):
    output = tmp_path / "smoke.jsonl"
    assert report("--format=ireeperf-jsonl", f"--output={output}", "export", smoke) == ""
    found = first_of_each(parse(output.read_text()))
    assert (found["schema"]["format"], found["schema"]["row_key"]) == ("ireeperf-jsonl", "record_type")
    sent, sample, link = found["queue_event"], found["device_metric_sample"], found["event_relationship"]
    assert sent["host_time_domain"] == sample["host_time_domain"] == HOST_CLOCK
    assert sent["host_time_ns"] <= sent["ready_host_time_ns"]
    assert {"derived_time_available", "duration_ns"} <= set(found["queue_device_event"])
    assert (link["source_type"], link["target_type"]) == ("queue_event", "host_execution_event")
    assert link["kind"] == "queue_event_host_execution_event"
    source = found["device_metric_source"]
    assert (source["device_class"], source["name"]) == ("gpu", "smoke.metrics")
    assert found["device_metric_descriptor"]["unit"] in ("count", "millipercent")
    values = sorted((value["name"], value["value"]) for value in sample["values"])
    assert values == [("activity.compute", 87_500), ("smoke.source_specific", 12_345)]

import numpy as np
import pandas as pd
import polars as pl
import pytest
from capture import bundles
from capture.bundles import catalogue, clock, of
from capture.oracle import EXPORT, parse, rows, upstream

import tilegauge

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("source", ["task", "every family", "nothing"])
def test_data_frames_take_every_table(recorded, saved, source):
    written = {"every family": bundles.random_capture(2), "nothing": bundles.capture()}
    capture = tilegauge.read_capture(recorded.get(source) or saved(written[source]))
    assert isinstance(capture, tilegauge.Capture) and len(capture) == 27
    for name, table in capture.items():
        shape = (len(next(iter(table.values()))), len(table))
        assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == shape, name
        assert pl.Object not in pl.DataFrame(table).dtypes, name
        assert shape[0] > 0 or source != "every family", name


def test_a_query_gives_the_totals_of_iree_profile(recorded):
    capture = tilegauge.read_capture(str(recorded["task"]))
    theirs = parse(upstream("dispatch", "--format=jsonl", recorded["task"]).out)[1:]
    expected = {row["key"]: row["total_ns"] for row in theirs}
    assert len(expected) == 2
    assert pd.DataFrame(capture["dispatches"]).groupby("key").duration_ns.sum().to_dict() == expected
    assert dict(pl.DataFrame(capture["dispatches"]).group_by("key").agg(pl.sum("duration_ns")).rows()) == expected
    kernels = capture["kernels"]
    assert list(zip(kernels["key"], kernels["total_ns"], strict=True)) == sorted(expected.items(), key=lambda k: -k[1])
    assert (capture.complete, capture.dropped_records, capture.warnings) == (True, 0, ())


def test_tables_hold_the_values_of_the_export(saved):
    path = saved(bundles.random_capture(4))
    capture, exported = tilegauge.read_capture(path), parse(upstream(*EXPORT, path).out)
    compared = 0
    for name, table in capture.items():
        theirs = [row for row in exported if row["record_type"] + "s" == name]
        for column in set(table) & set(theirs[0] if theirs else ()) - {"unit"}:
            assert table[column].tolist() == ["" if row[column] is None else row[column] for row in theirs], column
            compared += 1
    assert compared > 250
    grids = [row["workgroup_count"][1] for row in exported if row["record_type"] == "dispatch_event"]
    assert capture["dispatch_events"]["workgroup_count_y"].tolist() == grids
    counted = parse(upstream("counter", "--format=jsonl", "--counter_samples", path).out)
    assert capture["counter_values"]["value"].tolist() == [row["value"] for row in counted if "values" in row]
    metrics = [
        value["value"] for row in exported if row["record_type"] == "device_metric_sample" for value in row["values"]
    ]
    np.testing.assert_array_equal(capture["device_metric_values"]["value"], np.array(metrics, dtype=float))


def test_device_dispatches_are_put_on_the_host_clock(saved):
    far = 2**40  # ticks times nanoseconds needs more than 64 bits
    clocks = of("clock_correlations", clock(100, 7, 5000), clock(100 + far, 7 + 3 * far, 5000 + 3 * far))
    event = {"executable_id": 1, "function_ordinal": 0, "start_tick": 110, "end_tick": 110 + far // 2}
    table = tilegauge.read_capture(saved(bundles.capture(catalogue("k"), clocks, of("dispatch_events", event))))[
        "dispatches"
    ]
    found = [table[name][0] for name in ("key", "timed_on", "start_ns", "duration_ns", "valid")]
    assert found == ["k", "device", 5030, 3 * far // 2, True]


def test_binary_data_is_kept(saved):
    blob = {"tail": b"\x7fELF\0\0", "data_length": 6}
    capture = tilegauge.read_capture(
        saved(bundles.capture(of("executable_code_objects", blob), of("executable_traces", blob)))
    )
    assert capture["executable_code_objects"]["data"][0] == capture["executable_traces"]["data"][0] == blob["tail"]


def test_losses_are_reported(recorded):
    capture = tilegauge.read_capture(recorded["dropped"])
    assert capture.dropped_records == rows("summary", recorded["dropped"])[0]["dropped_records"] > 0
    assert "dropped" in capture.warnings[0]


def test_tables_outlive_the_file(recorded, saved):
    path = saved(recorded["task"].read_bytes())
    capture = tilegauge.read_capture(path)
    path.write_bytes(bytes(path.stat().st_size))
    for name, table in tilegauge.read_capture(recorded["task"]).items():
        assert pd.DataFrame(capture[name]).equals(pd.DataFrame(table))

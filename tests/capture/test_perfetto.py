"""The trace, read back with Perfetto's own message definitions."""

from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from capture import bundles
from capture.bundles import catalogue, clock, host_span, of
from capture.oracle import EXPORT, parse, report, rows, upstream
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

pytestmark = pytest.mark.fast


def timeline(path):
    """Slices and counters by the name of their track, as a viewer would pair them up."""
    output = path.with_suffix(".pftrace")
    report("export", "--format=perfetto", f"--output={output}", path)
    tracks, names, details, events = {}, {}, {}, []
    for packet in Trace.FromString(output.read_bytes()).packet:
        assert packet.trusted_packet_sequence_id == 1
        names |= {entry.iid: entry.name for entry in packet.interned_data.event_names}
        details |= {entry.iid: entry.name for entry in packet.interned_data.debug_annotation_names}
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks and track.parent_uuid in (0, *tracks)
            tracks[track.uuid] = track
        elif packet.HasField("track_event"):
            event = packet.track_event
            arguments = {details[a.name_iid]: getattr(a, a.WhichOneof("value")) for a in event.debug_annotations}
            events.append(
                (packet.timestamp, event, tracks[event.track_uuid], event.name_iid and names[event.name_iid], arguments)
            )
    found, running = defaultdict(list), {}
    for time_ns, event, track, name, arguments in sorted(events, key=lambda entry: entry[0]):
        assert track.HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
        if event.type == TrackEvent.TYPE_COUNTER:
            found[track.name].append((time_ns, event.double_counter_value))
        elif event.type == TrackEvent.TYPE_SLICE_END:
            running.pop(track.uuid).end = time_ns
        else:
            flows = {"flows": list(event.flow_ids), "ending": list(event.terminating_flow_ids)}
            found[track.name].append(
                SimpleNamespace(name=name, start=time_ns, track=track.uuid, **flows, details=arguments)
            )
            if event.type == TrackEvent.TYPE_SLICE_BEGIN:
                assert track.uuid not in running
                running[track.uuid] = found[track.name][-1]
    assert not running
    return dict(found)


def spans(slices):
    return sorted((piece.name, piece.start, piece.end) for piece in slices)


@pytest.mark.parametrize("name", ["task", "sync"])
def test_lanes_and_flows_of_a_real_run(recorded, name):
    lanes, exported = timeline(recorded[name]), parse(upstream(*EXPORT, recorded[name]).out)
    executed = [row for row in exported if row["record_type"] == "host_execution_event"]
    expected = sorted((row["key"] or row["op"], row["start_host_time_ns"], row["end_host_time_ns"]) for row in executed)
    assert spans(lanes["queue 0 kernels"] + lanes["queue 0 execution"]) == expected
    assert len(lanes["queue 0 kernels"]) == 160 and all(
        piece.details["tile_count"] for piece in lanes["queue 0 kernels"]
    )
    kinds = Counter(row["record_type"] for row in exported)
    assert len(lanes.get("queue 0 regions", [])) == kinds["command_region_event"]
    assert len(lanes["memory events"]) == kinds["memory_event"]
    targets = {flow: piece for piece in lanes["queue 0 execution"] for flow in piece.ending}
    assert len(targets) == len(lanes["queue 0 submissions"]) == kinds["queue_event"]
    for sent in lanes["queue 0 submissions"]:
        (target,) = (targets[flow] for flow in sent.flows)
        assert (target.name, target.details["submission_id"]) == (sent.name, sent.details["submission_id"])
        assert target.start >= sent.start


def test_memory_counters_show_the_corrected_figure(recorded):
    peak = rows("memory", recorded["task"], kind="memory_device")[0]["peak_bytes"]
    assert max(value for _, value in timeline(recorded["task"])["memory in use"]) == peak
    assert "memory allocated (no frees recorded)" in timeline(recorded["sync"])


def test_overlapping_kernels_get_rows_of_their_own(saved):
    times = [(0, 10), (5, 15), (10, 10), (10, 20), (6, 7), (20, 20), (20, 21)]
    path = saved(bundles.capture(catalogue("k"), of("host_execution_events", *(host_span(*span, 0) for span in times))))
    kernels = timeline(path)["queue 0 kernels"]
    assert spans(kernels) == sorted(("k", *span) for span in times)
    assert len({piece.track for piece in kernels}) == 3


def test_many_slices(saved):
    times = [(2**n % 7 + 10 * n, 10 * n + 9) for n in range(9000)]
    path = saved(bundles.capture(catalogue("k"), of("host_execution_events", *(host_span(*span, 0) for span in times))))
    assert spans(timeline(path)["queue 0 kernels"]) == [("k", *span) for span in times]


def test_device_times_line_up_with_the_host(saved):
    ticks = {"start_tick": 120, "end_tick": 160}
    chunks = [
        catalogue("k"),
        of("queue_events", {"type_value": 3, "submission_id": 4, "host_time_ns": 5100}),
        of("dispatch_events", {"executable_id": 1, "function_ordinal": 0, "submission_id": 4} | ticks),
        of("counters", {"sample_value_count": 1, "block": "SQ", "name": "waves"}),
        of("counter_samples", {"flags": 4, "sample_value_count": 1, "tail": (9).to_bytes(8, "little")} | ticks),
        of("device_metric_descriptors", {"metric_id": 3, "value_kind_value": 1, "name": "temperature"}),
        of(
            "device_metric_samples",
            {"host_time_begin_ns": 5000, "host_time_end_ns": 5010, "value_count": 1}
            | {"tail": b"".join(value.to_bytes(8, "little", signed=True) for value in (3, -40, 0))},
        ),
    ]
    lanes = timeline(
        saved(bundles.capture(*chunks, of("clock_correlations", clock(100, 1, 5000), clock(200, 1001, 6000))))
    )
    (kernel,), (sent,) = lanes["queue 0 device kernels"], lanes["queue 0 submissions"]
    assert (kernel.start, kernel.end) == (5200, 5600)
    assert kernel.ending == sent.flows != []
    assert (lanes["SQ.waves"], lanes["temperature"]) == ([(5200, 9)], [(5005, -40)])

    lanes = timeline(saved(bundles.capture(*chunks)))
    (name,) = (name for name in lanes if "device kernels" in name)
    assert "no clock fit" in name and spans(lanes[name]) == [("k", 5100, 5140)]


def test_every_valid_span_of_every_family_is_drawn(saved):
    path = saved(bundles.random_capture(5))
    lanes = timeline(path)
    valid = Counter(row["record_type"] for row in parse(upstream(*EXPORT, path).out) if row.get("valid"))
    for kind, lane in (("dispatch_event", "device kernels"), ("queue_device_event", "device execution")):
        assert sum(len(found) for name, found in lanes.items() if lane in name) == valid[kind] > 0
    assert any("dropped records" in warning.name for warning in lanes["warnings"])

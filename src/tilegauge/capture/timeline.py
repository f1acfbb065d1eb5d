"""Lays a capture out on the host's clock, as the lanes and counters of a Perfetto trace."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import balances, layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import fit_clocks, times_ns
from tilegauge.capture.columns import Array, Table, group_by, labels, lookup, objects, row_count, take
from tilegauge.capture.events import DEVICE, FUNCTION, QUEUE, kernel_keys, names_function
from tilegauge.capture.perfetto import Trace
from tilegauge.capture.samples import counter_values, metric_values
from tilegauge.capture.spans import HOST_SPAN, host_spans, tick_spans

_SUBMISSION = f"{QUEUE} submission_id"
_IDS = "event_id submission_id command_buffer_id"
_GRID = "workgroups_x workgroups_y workgroups_z"
_UNFITTED = " (no clock fit: 1 tick drawn as 1 ns, not aligned with the host)"


def _parts(table: Table, keys: str) -> Iterator[tuple[Table, int]]:
    """The rows for each value of the keys, and the device that they belong to."""
    groups, _ = group_by(table, keys)
    for rows in groups.split(np.arange(row_count(table))):
        yield take(table, rows), int(table[DEVICE][rows[0]])


def _read(bundle: Bundle, family: str, fields: str) -> Table:
    """With a `name` for each event: its kernel, or else its operation."""
    events = bundle.columns(family, f"{QUEUE} {fields}")
    if "type_value" in events:
        events["name"] = labels(events["type_value"], layout.QUEUE_OPERATIONS)
    if "executable_id" in events:
        events["name"] = np.where(names_function(events), kernel_keys(bundle, events), events.get("name", "dispatch"))
        events |= zip(_GRID.split(), events.pop("workgroup_count").T, strict=True)
    return events


def _on_host(events: Table) -> Table:
    events = events | host_spans(events)
    return take(events, events["valid"])


def _on_device(bundle: Bundle, events: Table, origin: tuple[int, int]) -> Table:
    """Ticks without a fit to the host's clock are drawn as nanoseconds, with `origin`'s tick at its time."""
    events = events | tick_spans(events)
    events = take(events, events["valid"])
    fits = fit_clocks(bundle, "host")
    (start, has_start), (end, has_end) = (times_ns(fits, events[DEVICE], events[at]) for at in ("start", "end"))
    fitted = has_start & has_end & (start >= 0)
    tick, time_ns = origin
    loose = [
        ((events[at] - np.uint64(tick)).clip(max=2**61) + np.uint64(time_ns)).astype(np.int64)
        for at in ("start", "end")
    ]
    return events | {
        "start": np.where(fitted, start, loose[0]),
        "end": np.where(fitted, end, loose[1]),
        "fitted": fitted,
    }


def _origin(bundle: Bundle, submissions: Table) -> tuple[int, int]:
    """The first tick of any device, and the time of the first submission."""
    families = ("dispatch_events", "queue_device_events", "counter_samples")
    ticks = np.concatenate([bundle.columns(family, "start_tick")["start_tick"] for family in families])
    ticks, times = ticks[ticks != 0], submissions["start"]
    return int(ticks.min()) if len(ticks) else 0, min(int(times.min()), 2**61) if len(times) else 0


def _link(submissions: Table, column: str, first_id: int, *lanes: Table) -> None:
    """Gives each submission a flow to where its execution starts, in the first of the lanes that has it."""
    flows = submissions[column] = np.zeros(row_count(submissions), dtype=np.uint64)
    for lane in lanes:
        order = np.argsort(lane["start"], kind="stable")
        rows = lookup(submissions, {name: lane[name][order] for name in _SUBMISSION.split()}, _SUBMISSION)
        sources = np.flatnonzero((rows >= 0) & (flows == 0) & (submissions["submission_id"] != 0))
        targets = order[rows[sources]]
        lane["ending_flow"] = np.zeros(row_count(lane), dtype=np.uint64)
        lane["ending_flow"][targets] = sources + first_id
        flows[sources] = lane["ending_flow"][targets]


def _lanes(bundle: Bundle) -> tuple[dict[str, tuple[Table, str]], tuple[int, int]]:
    """For each kind of lane, its spans and the details to show with them; and the origin for loose ticks."""
    sent = f"{_IDS} allocation_id payload_length"
    submissions = _read(bundle, "queue_events", f"type_value {sent} wait_count host_time_ns ready_host_time_ns")
    submissions = take(submissions, submissions["host_time_ns"] >= 0)
    submissions["start"] = submissions["host_time_ns"]
    submissions["end"] = np.maximum(submissions["start"], submissions["ready_host_time_ns"])
    origin = _origin(bundle, submissions)
    kernel, tiles = f"{FUNCTION} workgroup_count", "tile_count tile_duration_sum_ns"
    host = _on_host(
        _read(bundle, "host_execution_events", f"type_value {sent} status_code {kernel} {tiles} {HOST_SPAN}")
    )
    is_kernel = host["type_value"] == layout.DISPATCH
    executions, kernels = take(host, ~is_kernel), take(host, is_kernel)
    ticks = "start_tick end_tick"
    device_executions = _on_device(bundle, _read(bundle, "queue_device_events", f"type_value {sent} {ticks}"), origin)
    device_kernels = _on_device(bundle, _read(bundle, "dispatch_events", f"{_IDS} {kernel} {ticks}"), origin)
    _link(submissions, "host_flow", 1, executions, kernels)
    _link(submissions, "device_flow", 1 + row_count(submissions), device_executions, device_kernels)
    region = "submission_id region_index region_dispatch_count region_tile_count worker_count no_work_drain_count"
    regions = _on_host(_read(bundle, "command_region_events", f"{region} {HOST_SPAN}"))
    regions["name"] = objects(["region"]).repeat(row_count(regions))
    lanes = {
        "submissions": (submissions, f"{sent} wait_count"),
        "execution": (executions, f"{sent} status_code"),
        "kernels": (kernels, f"{_IDS} status_code {_GRID} {tiles}"),
        "regions": (regions, region),
        "device execution": (device_executions, sent),
        "device kernels": (device_kernels, f"{_IDS} {_GRID}"),
    }
    return lanes, origin


def _memory(bundle: Bundle, output: Trace) -> Iterator[bytes]:
    details = "allocation_id submission_id length"
    events = balances.classify(
        bundle.columns("memory_events", f"{balances.FIELDS} {details} host_time_ns pool_bytes_committed")
    )
    events["in_use"] = balances.in_use(events, group_by(events, DEVICE)[0])
    events |= {"start": events["host_time_ns"], "name": labels(events["event_type_value"], layout.MEMORY_EVENTS)}
    bases = balances.device_totals(events)
    bounded = set(bases[DEVICE][bases["peak_basis"] == "upper_bound"].tolist())
    events = take(events, events["start"] >= 0)
    for part, device in _parts(events, DEVICE):
        name = "memory allocated (no frees recorded)" if device in bounded else "memory in use"
        yield from output.counter((f"device {device}", name), "bytes", part["start"], part["in_use"])
        yield from output.instants((f"device {device}", "memory events"), part, details)
    for part, device in _parts(take(events, balances.has_snapshot(events)), f"{DEVICE} pool_id"):
        for what in ("reserved", "committed"):
            path = (f"device {device}", f"pool {part['pool_id'][0]:#x} {what}")
            yield from output.counter(path, "bytes", part["start"], part[f"pool_bytes_{what}"])


def _samples(bundle: Bundle, output: Trace, origin: tuple[int, int]) -> Iterator[bytes]:
    metrics = metric_values(bundle)
    metrics |= host_spans(metrics, "host_time_begin_ns host_time_end_ns") | {
        "value": metrics["value"].astype(np.float64)
    }
    for part, device in _parts(
        take(metrics, metrics["valid"] & np.isfinite(metrics["value"])), f"{DEVICE} source_id metric_id"
    ):
        path = (f"device {device}", part["name"][0] or f"metric {part['metric_id'][0]}")
        middle: Array = part["start"] + part["duration"] // 2
        yield from output.counter(path, part["unit"][0], middle, part["value"])
    counters = counter_values(bundle)
    counters = _on_device(bundle, take(counters, counters["device_tick_range_present"]), origin)
    for part, device in _parts(counters, f"{DEVICE} counter_set_id counter_ordinal fitted"):
        name = f"{part['block'][0]}.{part['counter'][0]}" + ("" if part["fitted"][0] else _UNFITTED)
        yield from output.counter((f"device {device}", name), part["unit"][0], part["start"], part["value"])


def trace(bundle: Bundle) -> Iterator[bytes]:
    output = Trace()
    lanes, origin = _lanes(bundle)
    starts = [int(spans["start"].min()) for spans, _ in lanes.values() if row_count(spans)]
    for lane, (spans, details) in lanes.items():
        for part, device in _parts(spans, QUEUE + (" fitted" if "fitted" in spans else "")):
            loose = _UNFITTED if "fitted" in part and not part["fitted"][0] else ""
            yield from output.slices(
                (f"device {device}", f"queue {part['queue_ordinal'][0]} {lane}{loose}"), part, details
            )
    yield from _memory(bundle, output)
    yield from _samples(bundle, output, origin)
    # A trace gets passed around without the terminal output that came with it.
    warnings = {"name": objects(bundle.warnings), "start": np.full(len(bundle.warnings), min(starts, default=0))}
    yield from output.instants(("warnings",), warnings, "")
    yield from output.flush()

"""A capture as a result: a row for each kernel, and its course in time, at a size that does not grow with it."""

import os
from datetime import UTC, datetime

import numpy as np

from tilegauge.capture import balances
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.call_count import one_call
from tilegauge.capture.columns import Array, Table, group_by, row_count, take
from tilegauge.capture.events import DEVICE
from tilegauge.capture.kernel_rows import kernel_rows, timed_spans
from tilegauge.capture.query import Query
from tilegauge.capture.reports.explain import sentences
from tilegauge.capture.tables import Capture, read_capture
from tilegauge.core.errors import TilegaugeError
from tilegauge.records.result import Result
from tilegauge.records.schema import CaptureRow, MemoryFields, SettingsRecord, Summary, Timeline

_LANES = 9  # the hottest kernels; the rest share one more
_BINS = 400
_SPANS_SHOWN = 3000


def capture_result(source: Capture | str | os.PathLike[str], query: Query | None = None) -> Result[CaptureRow]:
    """Returns a row for each kernel, or for those that `query` names."""
    query = query or Query()
    if not isinstance(source, Capture | str | os.PathLike):
        raise TilegaugeError(f"give a result, a capture or the path of one, not {type(source).__name__}")
    capture = source if isinstance(source, Capture) else read_capture(source)
    spans = timed_spans([capture["dispatches"]], query)
    rows, timed_on = kernel_rows(spans), "device" if "device" in spans["timed_on"][:1] else "host"
    summary: Summary = {"timed_on": timed_on, "warnings": list(capture.warnings)}
    starts = [*spans["start_ns"][:1].tolist(), *_times(capture["memory_events"])[:1].tolist()]
    origin = min(starts, default=0)
    if rows:
        lanes = {row["name"]: lane for lane, row in enumerate(rows[:_LANES])}
        lane = np.array([lanes.get(key, _LANES) for key in spans["key"].tolist()])
        names = [*lanes, "other kernels"][: len(rows)]
        start, duration = spans["start_ns"].astype(np.float64) - origin, spans["duration_ns"].astype(np.float64)
        summary["timeline"] = _timeline(names, len(rows), lane, start, duration)
    summary.update(_memory(capture["memory_events"], origin))
    settings: SettingsRecord = {}
    created = ""
    if not isinstance(source, Capture):
        summary["next_steps"] = sentences(Bundle(source), query)
        settings["path"] = os.fspath(source)
        created = datetime.fromtimestamp(os.path.getmtime(source), UTC).isoformat(timespec="seconds")
    if workers := int(capture["command_region_events"]["worker_count"].max(initial=0)):
        settings["threads"] = workers
    return Result("capture", {}, settings, rows, summary=summary | one_call(capture, rows), created=created)


def _timeline(lanes: list[str], kernels: int, lane: Array, start: Array, duration: Array) -> Timeline:
    """Sums the dispatches over equal stretches of time, and keeps single ones from the middle of the run."""
    end = start + duration
    # A stretch that holds less than a few rounds of the kernels would show only their order.
    bins = max(1, min(_BINS, len(start) // (4 * kernels)))
    edges = np.linspace(start[0], max(end.max(), start[0] + 1), bins + 1)

    def elapsed_since(times: Array) -> Array:
        """Returns, for each edge, the time that has passed since each of the earlier `times`, summed."""
        times = np.sort(times)
        passed = np.searchsorted(times, edges)
        total: Array = passed * edges - np.concatenate([[0], np.cumsum(times)])[passed]
        return total

    busy = [
        np.diff(elapsed_since(start[lane == number]) - elapsed_since(end[lane == number])) / np.diff(edges)
        for number in range(len(lanes))
    ]
    first = max(0, (len(start) - _SPANS_SHOWN) // 2)
    shown = slice(first, first + _SPANS_SHOWN)
    return {
        "lanes": lanes,
        "edges": edges.round(1).tolist(),
        "busy": [part.clip(min=0).round(4).tolist() for part in busy],
        "spans": np.column_stack([lane[shown], start[shown], duration[shown]]).astype(np.int64).tolist(),
    }


def _times(events: Table) -> Array:
    times: Array = np.sort(events["host_time_ns"][events["host_time_ns"] >= 0])
    return times


def _memory(events: Table, origin: int) -> MemoryFields:
    """Returns the peaks over time of the first device, which is the only one that IREE records."""
    if not len(_times(events)):
        return {}
    events = take(events, events[DEVICE] == events[DEVICE][0])
    events = balances.classify({name: events[name] for name in (*balances.FIELDS.split(), "host_time_ns")})
    levels = balances.in_use(events, group_by(events, DEVICE)[0])
    timed = events["host_time_ns"] >= 0
    times, levels = events["host_time_ns"][timed] - origin, levels[timed]
    order = np.argsort(times, kind="stable")
    firsts = np.arange(0, len(order), 1 + row_count(events) // (5 * _BINS))
    peaks = np.maximum.reduceat(levels[order], firsts) if len(order) else levels
    totals = balances.device_totals(events)
    fields: MemoryFields = {"memory_series_bytes": np.column_stack([times[order][firsts], peaks]).clip(min=0).tolist()}
    # Where no frees are recorded, the figure grows with the number of calls, and is no peak.
    if totals["peak_basis"][0] != "upper_bound":
        fields["device_peak_bytes"] = fields["pool_peak_bytes"] = int(totals["peak_bytes"][0])
    return fields

"""A capture as a result: a row for each kernel, and its course in time, at a size that does not grow with it."""

from __future__ import annotations

import json
import os

import numpy as np

from tilegauge.capture import balances
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Table, group_by, row_count, take
from tilegauge.capture.events import DEVICE
from tilegauge.capture.query import Query
from tilegauge.capture.reports import explain
from tilegauge.capture.tables import Capture, read_capture
from tilegauge.core.errors import TilegaugeError
from tilegauge.records.result import Result
from tilegauge.records.schema import CaptureRow, MemoryFields, SettingsRecord, Summary, Timeline

_KEPT_SAMPLES = 100
_LANES = 9  # the hottest kernels; the rest share one more
_BINS = 400
_SPANS_SHOWN = 3000
_REASON = "a capture holds no answers"


def capture_result(source: Capture | str | os.PathLike[str], query: Query | None = None) -> Result[CaptureRow]:
    """Returns a row for each kernel, or for those that `query` names."""
    query = query or Query("*", -1, False)
    if not isinstance(source, Capture | str | os.PathLike):
        raise TilegaugeError(f"give a result, a capture or the path of one, not {type(source).__name__}")
    capture = source if isinstance(source, Capture) else read_capture(source)
    spans = {name: capture["dispatches"][name] for name in ("key", "timed_on", "valid", "start_ns", "duration_ns")}
    on_device = spans["valid"] & (spans["timed_on"] == "device")
    spans = take(spans, (on_device if on_device.any() else spans["valid"]) & query.matches(spans["key"]))
    spans = take(spans, np.argsort(spans["start_ns"], kind="stable"))
    numbers: dict[str, int] = {}
    kernel = np.array([numbers.setdefault(key, len(numbers)) for key in spans["key"].tolist()], dtype=np.int64)
    rows = _kernel_rows(list(numbers), kernel, spans["duration_ns"])

    summary: Summary = {"timed_on": "device" if on_device.any() else "host", "warnings": list(capture.warnings)}
    starts = [*spans["start_ns"][:1].tolist(), *_times(capture["memory_events"])[:1].tolist()]
    origin = min(starts, default=0)
    if rows:
        lane_of = np.full(len(rows), _LANES)
        lane_of[[numbers[row["name"]] for row in rows[:_LANES]]] = np.arange(min(_LANES, len(rows)))
        lanes = [row["name"] for row in rows[:_LANES]]
        if len(rows) > _LANES:
            lanes.append("other kernels")
        start = spans["start_ns"].astype(np.float64) - origin
        summary["timeline"] = _timeline(
            lanes, len(rows), lane_of[kernel], start, spans["duration_ns"].astype(np.float64)
        )
    summary.update(_memory(capture["memory_events"], origin))
    settings: SettingsRecord = {}
    if not isinstance(source, Capture):
        head = json.loads(next(iter(explain.jsonl(Bundle(source), query))).partition("\n")[0])
        summary["next_steps"] = [finding["message"] for finding in head["findings"]]
        settings["path"] = os.fspath(source)
    if workers := int(capture["command_region_events"]["worker_count"].max(initial=0)):
        settings["threads"] = workers
    return Result("capture", {}, settings, rows, summary=summary)


def _kernel_rows(names: list[str], kernel: Array, durations: Array) -> list[CaptureRow]:
    order = np.argsort(kernel, kind="stable")
    parts = np.split(durations[order], np.cumsum(np.bincount(kernel))[:-1]) if names else []
    whole_ns = float(durations.sum(dtype=np.float64)) or 1.0
    rows = []
    for name, part in zip(names, parts, strict=True):
        median, p90, p99 = np.quantile(part, (0.5, 0.9, 0.99)).tolist()
        row: CaptureRow = {"name": name, "status": "unverified", "reason": _REASON, "median_ns": median}
        row["calls"] = len(part)
        row |= {"total_ns": int(part.sum()), "share": int(part.sum()) / whole_ns, "p90_ns": p90, "p99_ns": p99}
        # Spread by the golden ratio, since an even stride could meet the same call of each invocation.
        chosen = np.unique((np.arange(_KEPT_SAMPLES) * 0.6180339887 % 1 * len(part)).astype(np.int64))
        samples = part if len(part) <= _KEPT_SAMPLES else part[chosen]
        rows.append(row | {"max_ns": int(part.max()), "samples_ns": samples.tolist()})
    return sorted(rows, key=lambda row: -row["total_ns"])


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

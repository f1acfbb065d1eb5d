"""Selects the runs of kernels, timed on the device or on the host, and sums them up."""

from typing import NamedTuple

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks, fit_columns
from tilegauge.capture.columns import Array, Groups, Table, count, group_by, pick, ratio, row_count, take
from tilegauge.capture.events import DEVICE, KERNEL, kernel_keys
from tilegauge.capture.query import Query
from tilegauge.capture.spans import HOST_SPAN, host_spans, span_totals, spread, tick_spans

_SPREAD_REALS = ("avg", "stddev", "corrected_stddev", "median", "p90", "p99")
_TILES = "tile_count tile_duration_sum_ns"


class Dispatches(NamedTuple):
    """The dispatches of one family that a query chose."""

    bundle: Bundle
    family: str
    total: int  # before choosing
    rows: Array  # among the family's records
    table: Table  # which kernel ran, and its span

    @property
    def on_host(self) -> bool:
        return self.family == "host_execution_events"

    @property
    def place(self) -> str:
        return "host" if self.on_host else "device"

    @property
    def valid(self) -> int:
        return count(self.table["valid"])

    def columns(self, names: str) -> Table:
        return take(self.bundle.columns(self.family, names), self.rows)

    def some(self, names: str, rows: Array) -> Table:
        """Fields of a few of the family's records."""
        records = self.bundle.records(self.family).at(rows)
        return {name: records[name] for name in names.split()}

    def counts(self) -> dict[str, int]:
        noun = "host_dispatches" if self.on_host else "dispatches"
        matched = len(self.rows)
        return {f"matched_{noun}": matched, f"valid_{noun}": self.valid, f"invalid_{noun}": matched - self.valid}


def _select(bundle: Bundle, family: str, query: Query, id_column: str) -> Dispatches:
    on_host = family == "host_execution_events"
    if on_host:
        rows, table = bundle.records(family).of_type(layout.DISPATCH, f"{KERNEL} submission_id {HOST_SPAN} {_TILES}")
    else:
        table = bundle.columns(family, f"{KERNEL} submission_id start_tick end_tick")
        rows = np.arange(row_count(table))
    total, chosen = len(rows), np.ones(len(rows), dtype=bool)
    if query.id >= 0:
        chosen &= query.has_id(bundle.columns(family, id_column), id_column)[rows]
    if query.filters_names:
        chosen &= query.matches(kernel_keys(bundle, table))
    table = take(table | {"row": rows}, chosen)
    rows = table.pop("row")
    return Dispatches(bundle, family, total, rows, table | (host_spans(table) if on_host else tick_spans(table)))


def select(bundle: Bundle, query: Query, id_column: str = "event_id") -> tuple[Dispatches, Dispatches]:
    """Returns the chosen dispatches that were timed on the device, and those timed on the host."""
    device, host = (
        _select(bundle, family, query, id_column) for family in ("dispatch_events", "host_execution_events")
    )
    return device, host


def _tile_totals(groups: Groups, table: Table) -> Table:
    return {f"total_{name}": groups.sum(table[name], table["valid"]) for name in _TILES.split()}


def kernel_totals(dispatches: Dispatches) -> Table:
    """A row for each kernel: counts, and the spread of its times in `*_ns` and, for a device, in `*_ticks`."""
    table, bundle = dispatches.table, dispatches.bundle
    groups, kernels = group_by(table, KERNEL)
    times = spread(groups, table["duration"], table["valid"])
    valid = times.pop("count")
    kernels |= {
        "key": kernel_keys(bundle, kernels),
        "count": groups.sizes,
        "valid": valid,
        "invalid": groups.sizes - valid,
        "last_row": dispatches.rows[groups.last],
    }
    if dispatches.on_host:
        kernels |= {f"{name}_ns": column for name, column in times.items()} | _tile_totals(groups, table)
        kernels["time_ns_available"] = np.ones(len(groups), dtype=bool)
        kernels["busy_threads"] = ratio(kernels["total_tile_duration_sum_ns"], kernels["total_ns"])
    else:
        fits, devices = fit_clocks(bundle), kernels[DEVICE]
        kernels |= {f"{name}_ticks": column for name, column in times.items()} | fit_columns(fits, devices)
        known = kernels["time_ns_available"] = durations_ns(fits, devices, times["total"])[1] & (valid > 0)
        kernels |= {
            f"{name}_ns": durations_ns(fits, devices, times[name])[0] * known for name in ("min", "max", "total")
        }
        kernels |= {f"{name}_ns": times[name] * kernels["ns_per_tick"] * known for name in _SPREAD_REALS}
    # Ticks of different devices cannot be compared, but without a clock fit they are all there is.
    weight = kernels["weight"] = np.where(kernels["time_ns_available"], kernels["total_ns"], times["total"])
    kernels["share"] = ratio(weight, float(weight.sum(dtype=np.float64)))
    return kernels


def hottest_first(kernels: Table) -> Table:
    return take(kernels, np.argsort(-kernels["weight"].astype(np.float64), kind="stable"))


def submission_totals(dispatches: Dispatches, keys: str) -> Table:
    """A row for each value of the keys: how many dispatches, their total time, and the span from first to last."""
    table = dispatches.table | dispatches.columns(keys)
    if "command_buffer_id" in keys:
        table = take(table, table["command_buffer_id"] != 0)
    groups, rows = group_by(table, keys)
    rows |= span_totals(groups, table)
    rows["dispatches"] = rows.pop("count")
    if dispatches.on_host:
        return rows | pick(rows, "span_ns=span total_dispatch_ns=total") | _tile_totals(groups, table)
    fits = fit_clocks(dispatches.bundle)
    rows |= fit_columns(fits, rows[DEVICE])
    total_ns, known = durations_ns(fits, rows[DEVICE], rows["total"])
    return rows | {
        "span_ticks": rows["span"].astype(np.float64),
        "total_dispatch_ticks": rows["total"],
        "total_dispatch_time_ns_available": known & (rows["valid"] > 0),
        "span_ns": rows["span"] * rows["ns_per_tick"],
        "total_dispatch_ns": total_ns,
    }


def slowest(dispatches: Dispatches, places: int = 8) -> Array:
    """The positions of the longest dispatches, longest first.

    A longer dispatch takes the place of the first shortest one so far, which settles ties as iree-profile does.
    """
    valid = np.flatnonzero(dispatches.table["valid"])
    durations = dispatches.table["duration"][valid]
    best = list(range(min(places, len(valid))))
    lengths = durations[:places].tolist()
    at = places
    while at < len(valid):
        for index in (at + np.flatnonzero(durations[at : 2 * at] > min(lengths))).tolist():
            if (length := int(durations[index])) > min(lengths):
                place = lengths.index(min(lengths))
                best[place], lengths[place] = index, length
        at *= 2
    return valid[[best[place] for place in sorted(range(len(best)), key=lambda place: -lengths[place])]]


def worker_count(bundle: Bundle) -> int:
    """The number of worker threads, or 0 if the capture does not say. It is fixed when the device is created."""
    chunks = bundle.chunks("command_region_events")
    regions = bundle.records_in("command_region_events", chunks[bundle.headers["payload_length"][chunks] > 0][:1])
    return int(regions.columns("worker_count")["worker_count"].max(initial=0))

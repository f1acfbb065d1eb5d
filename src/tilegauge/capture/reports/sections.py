"""The tables that several text reports share."""

from collections.abc import Iterable, Iterator

import numpy as np

from tilegauge.capture import layout, text
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks
from tilegauge.capture.columns import Array, Groups, Table, labels, objects, ratio, take
from tilegauge.capture.dispatches import Dispatches
from tilegauge.capture.events import DEVICE
from tilegauge.capture.findings import Finding
from tilegauge.capture.query import Query
from tilegauge.capture.spans import HOST_SPAN, host_spans, spread, tick_spans
from tilegauge.core.terminal import width, wrapped
from tilegauge.core.units import format_bytes, format_ns, plural

_PEAK_BASES = {"pool_snapshots": "pool snapshots", "events": "allocations and frees", "upper_bound": "upper bound"}


def heading(bundle: Bundle, facts: str, query: Query | None = None) -> str:
    chosen = [f"--filter={query.pattern}"] if query and query.filters_names else []
    if query and query.id >= 0:
        chosen.append(f"--id={query.id}")
    marks = ["incomplete"] * (not bundle.complete) + ["records dropped"] * bool(bundle.is_truncated.any()) + chosen
    return wrapped(f"{bundle.path}: {facts}" + (f" ({', '.join(marks)})" if marks else ""), width()) + "\n"


def dispatch_facts(both: Iterable[Dispatches]) -> str:
    facts = []
    for dispatches in both:
        matched = len(dispatches.rows)
        if dispatches.total:
            amount = ("" if matched == dispatches.total else f"{matched:,} of ") + plural(dispatches.total, "dispatch")
            invalid = f", {matched - dispatches.valid:,} without a valid time" if matched > dispatches.valid else ""
            facts.append(f"{amount} timed on the {dispatches.place}{invalid}")
    return "; ".join(facts) or "no dispatches; record host-execution on a CPU, or dispatch-events on a GPU"


def device_column(rows: Table) -> text.Columns:
    """Left out when there is only one device."""
    return {"device": (rows[DEVICE], text.ordinal)} if len(set(rows[DEVICE].tolist())) > 1 else {}


def _from_ticks(bundle: Bundle, devices: Array, ticks: Array) -> tuple[Array, text.Format]:
    duration_ns, known = durations_ns(fit_clocks(bundle, "either"), devices, ticks)
    return (duration_ns, format_ns) if known.all() else (ticks, text.ticks)


def readable_durations(dispatches: Dispatches) -> tuple[Array, text.Format]:
    """In nanoseconds if every device has a clock fit, otherwise in ticks; with the format that says which."""
    durations = dispatches.table["duration"]
    if dispatches.on_host:
        return durations, format_ns
    return _from_ticks(dispatches.bundle, dispatches.table[DEVICE], durations)


def kernel_table(dispatches: Dispatches, kernels: Table, workers: int, limit: int | None = None) -> Iterator[str]:
    """`kernels` is ranked."""
    in_ns = (kernels["time_ns_available"] | (kernels["valid"] == 0)).all()
    columns: text.Columns = {"share": (kernels["share"], text.percent), "calls": (kernels["count"], text.number)}
    columns |= text.spread_columns(kernels, "_ns") if in_ns else text.spread_columns(kernels, "_ticks", text.ticks)
    if dispatches.on_host:
        available = f" of {workers}" if workers else ""
        columns["tiles"] = (ratio(kernels["total_tile_count"], kernels["valid"]), text.number)
        columns["threads"] = (kernels["busy_threads"], lambda busy: f"{busy:.1f}{available}" if busy else "-")
    columns |= device_column(kernels) | {"kernel": (kernels["key"], text.name)}
    unfitted = "" if in_ns else " (in ticks: a device has no clock fit)"
    return text.table(f"Kernels, timed on the {dispatches.place}{unfitted}", columns, limit)


def queue_table(queues: Table) -> Iterator[str]:
    columns: text.Columns = {
        "device": (queues[DEVICE], text.ordinal),
        "queue": (queues["queue_ordinal"], text.ordinal),
        "timed on": (queues["timed_on"], text.name),
        "submissions": (queues["submissions"], text.number),
        "busy": (queues["busy_ns"], format_ns),
        "share": (ratio(queues["busy_ns"], queues["busy_ns"] + queues["total_gap_ns"]), text.percent),
        "idle": (queues["total_gap_ns"], format_ns),
        "gaps": (queues["gaps"], text.number),
        "longest gap": (queues["max_gap_ns"], format_ns),
    }
    return text.table("Queues", columns, text.LIST_ROWS)


def _operation_table(title: str, events: Table, spans: Table, unit: text.Format) -> Iterator[str]:
    groups = Groups(events["type_value"])
    rows = spread(groups, spans["duration"], spans["valid"]) | {
        "op": labels(events["type_value"][groups.first], layout.QUEUE_OPERATIONS),
        "count": groups.sizes,
        "bytes": groups.sum(events["payload_length"]),
    }
    rows = text.largest_first(rows, "total")
    columns: text.Columns = {
        "operation": (rows["op"], text.name),
        "share": (ratio(rows["total"], float(rows["total"].sum())), text.percent),
        "count": (rows["count"], text.number),
    }
    return text.table(title, columns | text.spread_columns(rows, unit=unit) | {"bytes": (rows["bytes"], format_bytes)})


def chosen_operations(events: Table, query: Query) -> Table:
    chosen = query.has_id(events, "submission_id")
    if query.filters_names:
        chosen &= query.matches(labels(events["type_value"], layout.QUEUE_OPERATIONS))
    return take(events, chosen)


def operation_tables(bundle: Bundle, query: Query) -> Iterator[str]:
    def read(family: str, fields: str) -> Table:
        return chosen_operations(bundle.columns(family, f"type_value submission_id payload_length {fields}"), query)

    host = read("host_execution_events", f"command_buffer_id {HOST_SPAN}")
    inside = (host["command_buffer_id"] != 0) & (labels(host["type_value"], layout.QUEUE_OPERATIONS) != "execute")
    titles = {"Operations executed on the host": ~inside, "Commands inside execute (counted there already)": inside}
    for title, chosen in titles.items():
        part = take(host, chosen)
        yield from _operation_table(title, part, host_spans(part), format_ns)
    device = read("queue_device_events", f"{DEVICE} start_tick end_tick")
    spans = tick_spans(device)
    spans["duration"], unit = _from_ticks(bundle, device[DEVICE], spans["duration"])
    yield from _operation_table("Operations executed on the device", device, spans, unit)
    wait = "host_time_ns ready_host_time_ns"
    submitted = read("queue_events", wait)
    yield from _operation_table("Waits from submission until ready", submitted, host_spans(submitted, wait), format_ns)


def memory_table(devices: Table) -> Iterator[str]:
    allocated = devices["queue_inflight_total_open_bytes"] + devices["buffer_total_open_bytes"]
    columns: text.Columns = {
        "device": (devices[DEVICE], text.ordinal),
        "peak": (devices["peak_bytes"], format_bytes),
        "known from": (objects(map(_PEAK_BASES.get, devices["peak_basis"])), text.name),
        "allocations": (devices["queue_allocas"] + devices["buffer_allocates"], text.number),
        "allocated in all": (allocated, format_bytes),
        "frees": (devices["queue_deallocas"] + devices["buffer_frees"], text.number),
        "pool waits": (devices["pool_waits"], text.number),
    }
    if devices["imported_buffer_high_water_bytes"].any():
        columns["imported at most"] = (devices["imported_buffer_high_water_bytes"], format_bytes)
    return text.table("Memory", columns, text.LIST_ROWS)


def peak_table(buffers: Table) -> Iterator[str]:
    columns: text.Columns = {
        "size": (buffers["bytes"], format_bytes),
        "share": (buffers["share"], text.percent),
        "role": (buffers["role"], text.name),
        "allocation": (buffers["allocation_id"], str),
        "lived": (buffers["lifetime_ns"], format_ns),
        "kernel": (buffers["next_kernel"], text.name),
    }
    return text.table("Buffers at the peak, each with the next kernel to run", columns, text.LIST_ROWS // 2)


def memory_event_table(events: Table) -> Iterator[str]:
    groups = Groups(events["event_type_value"])
    types = events["event_type_value"][groups.first]
    rows = take({"type": types, "count": groups.sizes, "bytes": groups.sum(events["length"])}, np.argsort(types))
    columns: text.Columns = {
        "event": (labels(rows["type"], layout.MEMORY_EVENTS), text.name),
        "count": (rows["count"], text.number),
        "bytes": (rows["bytes"], format_bytes),
    }
    return text.table("Memory events (one allocation can appear in several rows)", columns, text.LIST_ROWS)


def notes(findings: Iterable[Finding]) -> Iterator[str]:
    return text.notes("Notes", [finding.message for finding in findings])

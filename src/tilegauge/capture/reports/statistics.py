"""Totals by kernel, command buffer, command, queue operation and memory event."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks
from tilegauge.capture.columns import Array, Table, concatenate, group_by, labels, objects, row_count, take
from tilegauge.capture.dispatches import hottest_first, kernel_totals, select, worker_count
from tilegauge.capture.events import DEVICE, FUNCTION, function_names, names_function
from tilegauge.capture.query import Query
from tilegauge.capture.queues import activity
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block
from tilegauge.capture.spans import HOST_SPAN, coverage, host_spans, span_totals, tick_spans

_UNTIMED, _TICKS, _HOST = range(3)
_KEY_DEFAULTS = {"event_type": 0, "executable_id": 0, "command_buffer_id": 0}
_KEY_DEFAULTS |= {"function_ordinal": layout.ABSENT, "command_index": layout.ABSENT}
_SUMS = ("operation_count", "payload_bytes", "tile_count", "tile_duration_sum_ns")
_BY_OPERATION = "event_type command_buffer_id"
_BY_COMMAND = f"{FUNCTION} command_buffer_id command_index"


class _RowType(NamedTuple):
    value: int
    name: str
    keys: str  # besides device and queue


# An event adds to its family's rows in this order.
_ROW_TYPES = {
    "dispatch_events": [
        _RowType(1, "dispatch_function", FUNCTION),
        _RowType(2, "dispatch_command_buffer", "command_buffer_id"),
        _RowType(3, "dispatch_command_operation", _BY_COMMAND),
    ],
    "queue_device_events": [_RowType(4, "queue_device_operation", _BY_OPERATION)],
    "queue_events": [_RowType(5, "queue_host_operation", _BY_OPERATION)],
    "host_execution_events": [
        _RowType(9, "host_execution_queue_operation", _BY_OPERATION),
        _RowType(6, "host_execution_function", FUNCTION),
        _RowType(7, "host_execution_command_buffer", "command_buffer_id"),
        _RowType(8, "host_execution_command_operation", _BY_COMMAND),
    ],
    "memory_events": [_RowType(10, "memory_lifecycle", "event_type")],
}


def _samples(bundle: Bundle, family: str) -> tuple[Table, int]:
    """The family's events under common column names, and their time domain."""
    names = {"event_type": "type_value", "payload_bytes": "payload_length"}
    if family == "memory_events":
        names = {"event_type": "event_type_value", "payload_bytes": "length"}
    stored = bundle.records(family).names.split()
    times = ("start_tick", "end_tick", *HOST_SPAN.split(), "host_time_ns", "ready_host_time_ns")
    present = {new: old for new in (*_KEY_DEFAULTS, *_SUMS, *times) if (old := names.get(new, new)) in stored}
    columns = bundle.columns(family, " ".join(["source_record_index", DEVICE, "queue_ordinal", *present.values()]))
    events = columns | {new: columns[old] for new, old in present.items()}
    events["row"] = np.arange(row_count(events))
    if "tile_count" in events:
        events["tile_duration_sum_ns"] = events["tile_duration_sum_ns"].clip(min=0) * (events["tile_count"] != 0)
    if "start_tick" in events:
        return events | tick_spans(events), _TICKS
    if family == "memory_events":
        never = np.full(row_count(events), -1)
        return events | host_spans({"start": never, "end": never}, "start end"), _UNTIMED
    return events | host_spans(
        events, "host_time_ns ready_host_time_ns" if family == "queue_events" else HOST_SPAN
    ), _HOST


def _rows(events: Table, domain: int, row_type: _RowType) -> Table:
    if row_type.keys == FUNCTION:
        events = take(events, names_function(events))
    elif "event_type" not in row_type.keys:
        indexed = events["command_index"] != layout.ABSENT if row_type.keys == _BY_COMMAND else True
        events = take(events, (events["command_buffer_id"] != 0) & indexed)
    groups, keys = group_by(events, f"{DEVICE} queue_ordinal {row_type.keys}")
    totals = span_totals(groups, events)
    values = _KEY_DEFAULTS | dict.fromkeys(_SUMS, 0) | keys
    values |= {name: groups.sum(events[name]) for name in _SUMS if name in events} | {
        "row_type_value": row_type.value,
        "time_domain_value": domain,
        "sample_count": totals["count"],
        "invalid_sample_count": totals["invalid"],
        "first_start_time": totals["start"],
        "last_end_time": totals["end"],
        "total_duration": totals["total"],
        "minimum_duration": groups.min(events["duration"], events["valid"]),
        "maximum_duration": groups.max(events["duration"], events["valid"]),
        "source_record_index": events["source_record_index"][groups.first],
        "row": events["row"][groups.first],
    }
    table = {name: np.broadcast_to(value, len(groups)).astype(np.uint64) for name, value in values.items()}
    operations = layout.MEMORY_EVENTS if domain == _UNTIMED else layout.QUEUE_OPERATIONS
    named = labels(keys["event_type"], operations) if "event_type" in keys else objects([None]).repeat(len(groups))
    return table | {"row_type": objects([row_type.name]).repeat(len(groups)), "event_name": named}


def _or_null(values: Array, known: Array) -> Array:
    return np.where(known, values.astype(object), objects([None]))


def _table(bundle: Bundle) -> Table:
    parts = []
    for family, row_types in _ROW_TYPES.items():
        events, domain = _samples(bundle, family)
        parts += [_rows(events, domain, row_type) for row_type in row_types]
    table = concatenate(parts)
    table = take(table, np.lexsort([table["row"], table["source_record_index"]]))
    domains, names = table["time_domain_value"], function_names(bundle, table)
    has = {"has_timing": table["sample_count"] > table["invalid_sample_count"]}
    has |= {f"has_{name}": table[name] > 0 for name in ("payload_bytes", "operation_count")}
    has |= {"has_tile_totals": table["tile_count"] > 0}
    table |= has | {
        "flags": np.sum([flag.astype(np.int64) << bit for bit, flag in enumerate(has.values())], axis=0),
        "time_domain": objects(["none", "device_tick", "iree_host_time_ns"])[domains],
        "duration_unit": objects(["none", "device_tick", "ns"])[domains],
        "function_name": _or_null(names, names != ""),
    }
    fits, on_host = fit_clocks(bundle, "either"), domains == _HOST
    for name in ("total_duration", "minimum_duration", "maximum_duration"):
        scaled, known = durations_ns(fits, table[DEVICE], table[name])
        times = np.where(on_host, table[name], scaled.astype(np.uint64))
        table[f"{name}_ns"] = _or_null(times, has["has_timing"] & (on_host | known))
    return table


def rows(bundle: Bundle, _: Query) -> Iterator[Block]:
    table = _table(bundle)
    dropped = sum(bundle.headers["dropped_record_count"][bundle.is_chunk].tolist())
    busy_ns = coverage(host_spans(bundle.columns("host_execution_events", HOST_SPAN))).busy
    summary = {"type": "statistics_summary", "row_count": row_count(table), "dropped_record_count": dropped}
    yield summary | {"host_busy_ns": busy_ns} | fields.warnings(bundle)
    names = f"""row_type row_type_value time_domain time_domain_value duration_unit flags has_timing has_payload_bytes
        has_operation_count has_tile_totals {DEVICE} queue_ordinal event_type event_name executable_id command_buffer_id
        function_ordinal command_index function_name sample_count invalid_sample_count {" ".join(_SUMS)}
        first_start_time last_end_time total_duration minimum_duration maximum_duration total_duration_ns
        minimum_duration_ns maximum_duration_ns"""
    yield fields.row("statistics_row", table, names)


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    both = select(bundle, query)
    yield sections.heading(bundle, sections.dispatch_facts(both))
    for dispatches in both:
        yield from sections.kernel_table(dispatches, hottest_first(kernel_totals(dispatches)), worker_count(bundle))
    yield from sections.queue_table(activity(bundle))
    yield from sections.operation_tables(bundle, query)
    yield from sections.memory_event_table(bundle.columns("memory_events", "event_type_value length"))

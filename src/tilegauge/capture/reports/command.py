"""The command buffers: what is recorded in them, and what their executions took."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import (
    Table,
    at_or,
    concatenate,
    distinct,
    group_by,
    lookup,
    pick,
    ratio,
    row_count,
    take,
)
from tilegauge.capture.dispatches import Dispatches, select, submission_totals
from tilegauge.capture.events import DEVICE, QUEUE, metadata, read_table
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.reports.dispatch import event_rows
from tilegauge.capture.rows import Block
from tilegauge.capture.spans import spread
from tilegauge.core.units import format_bytes, format_ns, plural

_ID = "command_buffer_id"
_EXECUTION = f"{_ID} submission_id {QUEUE}"


def _chosen(operations: Table, query: Query) -> Table:
    named = query.matches(operations["op"]) | query.matches(operations["key"])
    return take(operations, named & query.has_id(operations, _ID))


def _undescribed(executions: list[Table], buffers: Table) -> int:
    """local-sync runs command buffers that it never describes."""
    executed = distinct(concatenate([pick(table, _ID) for table in executions]), _ID)
    return int((lookup(executed, buffers, _ID) < 0).sum())


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    if query.each_event:
        yield from event_rows(bundle, query, _ID)
        return
    both, buffers = select(bundle, query, _ID), metadata(bundle, "command_buffers")
    device, host = (submission_totals(dispatches, _EXECUTION) for dispatches in both)
    every_operation = read_table(bundle, "command_operations")
    operations = _chosen(every_operation, query)
    counted = {"command_buffers": buffers, "executions": device, "host_executions": host}
    counted |= {"command_operations": every_operation, "matched_command_operations": operations}
    summary = {"type": "command_summary", "filter": query.pattern} | {key: row_count(t) for key, t in counted.items()}
    added = {"undescribed_command_buffers": _undescribed([device, host], buffers)} | fields.warnings(bundle)
    yield summary | both[0].counts() | both[1].counts() | added
    buffers = take(buffers, query.has_id(buffers, _ID))
    yield fields.row("command_buffer", buffers, f"{_ID} {DEVICE} mode command_categories queue_affinity")
    names = f"{_ID} command_index op {fields.OPERATION_BLOCK} key {fields.OPERATION_ARGUMENTS}"
    yield fields.row("command_operation", operations, names)
    yield fields.row("command_execution", device, f"{_ID} {fields.DEVICE_SUBMISSION}")
    names = f"{fields.HOST_TIMED} {_EXECUTION} dispatches valid invalid span_ns total_dispatch_ns {fields.TILE_TOTALS}"
    yield fields.row("command_host_execution", host, names)


def _execution_table(dispatches: Dispatches, executions: Table) -> Iterator[str]:
    in_ns = dispatches.on_host or executions["clock_fit_available"].all()
    groups, buffers = group_by(executions, _ID)
    rows = buffers | spread(groups, executions["span_ns" if in_ns else "span"], executions["valid"] > 0)
    rows |= {"runs": groups.sizes, "dispatches": groups.sum(executions["dispatches"]) / groups.sizes}
    rows["in_kernels"] = ratio(groups.sum(executions["total"]), groups.sum(executions["span"]))
    rows = tx.largest_first(rows, "total")
    columns: tx.Columns = {
        "id": (rows[_ID], str),
        "share": (ratio(rows["total"], float(rows["total"].sum())), tx.percent),
        "runs": (rows["runs"], tx.number),
        **tx.spread_columns(rows, unit=format_ns if in_ns else tx.ticks),
        "dispatches a run": (rows["dispatches"], tx.number),
        "in kernels": (rows["in_kernels"], tx.percent),
    }
    title = f"Command buffers, from first dispatch to last, timed on the {dispatches.place}"
    return tx.table(title, columns, tx.LIST_ROWS)


def _operation_table(operations: Table, both: tuple[Dispatches, Dispatches], limit: int | None) -> Iterator[str]:
    dispatches, keys = both[0] if both[0].valid else both[1], f"{_ID} command_index"
    groups, timed = group_by(dispatches.columns(keys), keys)
    rows = lookup(operations, timed, keys)
    durations, unit = sections.readable_durations(dispatches)
    times = spread(groups, durations, dispatches.table["valid"])
    is_dispatch = operations["op"] == "dispatch"
    columns: tx.Columns = {
        "buffer": (operations[_ID], str),
        "index": (operations["command_index"], tx.ordinal),
        "operation": (operations["op"], tx.name),
        "median": (at_or(times["median"], rows), lambda time: unit(time) if time else "-"),
        "workgroups": (operations["workgroup_count"], lambda sizes: tx.grid(sizes) if any(sizes) else "-"),
        "bytes": (operations["length"], lambda size: format_bytes(size) if size else "-"),
        "kernel": (np.where(is_dispatch, operations["key"], ""), tx.name),
    }
    return tx.table("Recorded commands", columns, limit)


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    both, buffers = select(bundle, query, _ID), metadata(bundle, "command_buffers")
    executions = [submission_totals(dispatches, _EXECUTION) for dispatches in both]
    undescribed = _undescribed(executions, buffers)
    runs = plural(max(map(row_count, executions)), "timed execution")
    known = int(query.has_id(buffers, _ID).sum()) + undescribed
    yield sections.heading(bundle, f"{plural(known, 'command buffer')}, {runs}", query)
    for dispatches, table in zip(both, executions, strict=True):
        yield from _execution_table(dispatches, table)
    operations = _chosen(read_table(bundle, "command_operations"), query)
    yield from _operation_table(operations, both, None if query.id >= 0 else 5 * tx.LIST_ROWS)
    if undescribed:
        note = f"The capture does not say what {plural(undescribed, 'command buffer')} held; local-sync never does."
        yield from tx.notes("Notes", [note])

"""The executables and their functions, with the time that each function took."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Table, at_or, group_by, lookup, ratio, row_count, take
from tilegauge.capture.dispatches import hottest_first, kernel_totals, select, worker_count
from tilegauge.capture.events import DEVICE, FUNCTION, KERNEL, kernel_keys, metadata
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.reports.dispatch import event_rows
from tilegauge.capture.rows import Block, Interleaved
from tilegauge.core.units import plural


def _catalogue(bundle: Bundle, query: Query) -> tuple[Table, Table]:
    """The chosen executables and functions, the functions in the order of their executables."""
    executables, functions = metadata(bundle, "executables"), metadata(bundle, "executable_functions")
    functions["key"] = kernel_keys(bundle, functions | {DEVICE: np.full(row_count(functions), layout.ABSENT)})
    functions = take(functions, query.has_id(functions, "executable_id") & query.matches(functions["key"]))
    executables = take(executables, query.has_id(executables, "executable_id"))
    owners = lookup(functions, executables, "executable_id")
    functions["owner"] = np.where(owners < 0, row_count(executables), owners)
    return executables, take(functions, np.argsort(functions["owner"], kind="stable"))


def _under_functions(kernels: Table, functions: Table) -> tuple[Array, Table]:
    """The kernels in the order of their functions, and those positions. Undescribed functions come last."""
    rows = lookup(kernels, functions, FUNCTION)
    kernels = kernels | {"key": np.where(rows < 0, kernels["key"], at_or(functions["key"], rows))}
    listed = (rows >= 0) | ~kernels["described"]
    positions = np.where(rows < 0, row_count(functions), rows)[listed]
    order = np.argsort(positions, kind="stable")
    return positions[order], take(take(kernels, listed), order)


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    if query.each_event:
        yield from event_rows(bundle, query, "executable_id")
        return
    both, every_function = select(bundle, query, "executable_id"), metadata(bundle, "executable_functions")
    executables, functions = _catalogue(bundle, query)
    (device_at, device), (host_at, host) = (
        _under_functions(kernels | {"described": lookup(kernels, every_function, FUNCTION) >= 0}, functions)
        for kernels in map(kernel_totals, both)
    )
    # This verb alone divides the total by the count, which can round differently from the running mean.
    device["avg_ticks"] = ratio(device["total_ticks"], device["valid"])
    device["avg_ns"] = device["avg_ticks"] * device["ns_per_tick"] * device["time_ns_available"]
    summary = {"type": "executable_summary", "filter": query.pattern}
    sizes = {"executables": row_count(metadata(bundle, "executables")), "functions": row_count(every_function)}
    yield summary | sizes | both[0].counts() | both[1].counts() | fields.warnings(bundle)
    counts = f"{KERNEL} key dispatches=count valid invalid"
    device_names = f"""{counts} min_ticks avg_ticks max_ticks total_ticks clock_fit_available time_ns_available min_ns
        avg_ns max_ns total_ns {fields.ADDED_KERNEL}"""
    host_names = f"""{fields.HOST_TIMED} {counts} min_ns avg_ns stddev_ns max_ns total_ns {fields.TILE_TOTALS}
        {fields.ADDED_KERNEL} busy_threads"""
    yield Interleaved(
        [
            (
                np.searchsorted(functions["owner"], np.arange(row_count(executables))),
                fields.row("executable", executables, fields.EXECUTABLE),
            ),
            (
                np.arange(row_count(functions)),
                fields.row("executable_function", functions, f"{FUNCTION} flags key {fields.FUNCTION_SHAPE}"),
            ),
            (device_at, fields.row("executable_function_dispatch_group", device, device_names)),
            (host_at, fields.row("executable_function_host_dispatch_group", host, host_names)),
        ]
    )


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    both = select(bundle, query, "executable_id")
    executables, functions = _catalogue(bundle, query)
    facts = f"{plural(row_count(executables), 'executable')}, {plural(row_count(functions), 'function')}"
    yield sections.heading(bundle, facts, query)
    columns: tx.Columns = {
        "id": (executables["executable_id"], str),
        "functions": (executables["function_count"], tx.number),
        "code hash": (np.where(executables["code_object_hash_present"], executables["code_object_hash"], ""), tx.name),
    }
    yield from tx.table("Executables", columns)
    ranked = [hottest_first(kernel_totals(dispatches)) for dispatches in both]
    calls = np.zeros(row_count(functions), dtype=np.int64)
    for kernels in ranked:
        groups, ran = group_by(kernels, FUNCTION)
        calls = np.maximum(calls, at_or(groups.sum(kernels["count"]), lookup(functions, ran, FUNCTION)))
    columns = {
        "executable": (functions["executable_id"], str),
        "ordinal": (functions["function_ordinal"], tx.ordinal),
        "calls": (calls, tx.number),
        "constants": (functions["constant_count"], tx.number),
        "bindings": (functions["binding_count"], tx.number),
        "workgroup size": (functions["workgroup_size"], tx.grid),
        "function": (functions["key"], tx.name),
    }
    yield from tx.table("Functions", columns)
    for dispatches, kernels in zip(both, ranked, strict=True):
        yield from sections.kernel_table(dispatches, kernels, worker_count(bundle))

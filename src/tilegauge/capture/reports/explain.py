"""Where the time and the memory went, and what to look at next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegauge.capture import balances, findings, layout
from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle, status_name
from tilegauge.capture.clocks import durations_ns, fit_clocks, fit_columns
from tilegauge.capture.columns import (
    Table,
    as_dicts,
    at_or,
    concatenate,
    count,
    distinct,
    group_by,
    lookup,
    pick,
    ratio,
    row_count,
    take,
    total,
)
from tilegauge.capture.critical_path import CriticalPath, critical_path
from tilegauge.capture.dispatches import (
    Dispatches,
    hottest_first,
    kernel_totals,
    select,
    slowest,
    submission_totals,
    worker_count,
)
from tilegauge.capture.events import DEVICE, FUNCTION, KERNEL, QUEUE, kernel_keys, metadata
from tilegauge.capture.peak import peak_buffers
from tilegauge.capture.query import Query
from tilegauge.capture.queues import activity, submission_counts
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block, Decimals, Fields
from tilegauge.capture.spans import coverages, span_totals
from tilegauge.core.units import format_bytes, format_ns, plural

_TOP_KERNELS = 10
_NAMED = 3  # in a sentence


class _Analysis(NamedTuple):
    bundle: Bundle
    query: Query
    device: Dispatches
    host: Dispatches
    timed: Dispatches  # the device's times where there are any, otherwise the host's
    kernels: Table  # of `timed`, hottest first
    queues: Table
    memory: Table
    path: CriticalPath | None
    buffers: Table  # at the peak


def _analyse(bundle: Bundle, query: Query) -> _Analysis:
    device, host = select(bundle, query)
    timed = host if host.valid and not device.valid else device
    kernels = hottest_first(kernel_totals(timed))
    kernels = take(kernels, kernels["valid"] > 0)
    events = balances.classify(bundle.columns("memory_events", balances.FIELDS))
    path = None if query.chooses else critical_path(timed)
    buffers = peak_buffers(bundle, events, select(bundle, Query())[1] if query.chooses else host)
    memory = balances.device_totals(events)
    return _Analysis(bundle, query, device, host, timed, kernels, activity(bundle), memory, path, buffers)


def _findings(analysis: _Analysis) -> list[findings.Finding]:
    bundle, kernels, queues = analysis.bundle, analysis.kernels, analysis.queues
    # Dropped or filtered dispatches would pass for overhead, idle time and unused kernels.
    whole = not (analysis.query.chooses or bundle.is_truncated.any())
    found = list(findings.about_kernels(kernels))
    if analysis.timed.on_host and "local-sync" not in bundle.header_strings(slice(1))["name"]:
        found += findings.about_workers(kernels, worker_count(bundle))
    unused = 0
    if whole and row_count(kernels):
        queues = take(queues, queues["timed_on"] == analysis.timed.place)
        found += [*findings.about_overhead(kernels, total(queues["busy_ns"])), *findings.about_idle_time(queues)]
        unused = count(lookup(metadata(bundle, "executable_functions"), kernels, FUNCTION) < 0)
    devices = row_count(distinct(bundle.columns("devices", DEVICE), DEVICE))
    found += [*findings.about_memory(analysis.memory), *findings.about_repeats(kernels)]
    return [*found, *findings.about_devices(devices, unused)]


def sentences(bundle: Bundle, query: Query) -> list[str]:
    """Returns the findings, and then the critical path and the peak's buffers in a sentence each."""
    analysis = _analyse(bundle, query)
    found = [finding.message for finding in _findings(analysis)]
    if path := analysis.path:
        steps = as_dicts(tx.largest_first(path.kernels, "path_ns"))[:_NAMED]
        longest = ", ".join(f"{step['key']} ({format_ns(step['path_ns'])})" for step in steps)
        found.append(f"{_path_title(path)}. Its longest steps: {longest}.")
    if buffers := as_dicts(analysis.buffers)[:_NAMED]:
        largest = ", ".join(f"{buffer['role']} ({format_bytes(buffer['bytes'])})" for buffer in buffers)
        found.append(f"The largest buffers at the memory's peak: {largest}.")
    return found


def _hints(analysis: _Analysis) -> Iterator[Fields]:
    """The hints that iree-profile gives, on the same conditions."""

    def hint(severity: str, category: str, message: str) -> Fields:
        return {"type": "explain_hint", "severity": severity, "category": category, "message": message}

    bundle = analysis.bundle
    if unknown := bundle.unknown_records + bundle.unknown_chunks:
        yield hint("warning", "format", f"This analysis leaves out {plural(unknown, 'record')} of unknown type.")
    lossy, dropped = bundle.losses()
    if lossy:
        lost = plural(dropped, "record") if dropped else "an unknown number of records"
        yield hint("error", "format", f"IREE dropped {lost} from {plural(lossy, 'chunk')}, so totals are too low.")
    if len(failed := bundle.failed_sessions):
        message = f"The recording ended with status {status_name(int(failed['session_status_code'][0]))}."
        yield (
            hint("error", "session", message)
            | {"non_ok_session_end_records": len(failed)}
            | fields.first_failure(bundle)
        )
    for dispatches in (analysis.device, analysis.host):
        if invalid := len(dispatches.rows) - dispatches.valid:
            left_out = f"{plural(invalid, 'dispatch')} without a valid time on the {dispatches.place}"
            yield hint("warning", "dispatch", f"The totals leave out {left_out}.")
    if not len(bundle.records("queue_events")):
        yield hint("info", "queue", "Add queue-events to --device_profiling_mode to see what submissions waited for.")
    if waits := total(analysis.memory["pool_waits"]):
        yield hint("warning", "memory", f"Work was held up by {plural(waits, 'wait')} for a pool to free memory.")
    if analysis.timed.on_host:
        yield hint("info", "dispatch", "Kernel times are by the host's clock, as the capture has none from a device.")
    elif not analysis.device.valid:
        yield hint(
            "info", "dispatch", "No timed dispatch was found. Record host-execution (CPU) or dispatch-events (GPU)."
        )


def _summary(analysis: _Analysis) -> Fields:
    bundle, path = analysis.bundle, analysis.path
    counts = analysis.device.counts() | analysis.host.counts()
    return {
        "type": "explain_summary",
        **fields.record_counts(bundle),
        **{name.removeprefix("matched_"): amount for name, amount in counts.items()},
        "queues": row_count(metadata(bundle, "queues")),
        "queue_events": len(bundle.records("queue_events")),
        "command_buffers": row_count(metadata(bundle, "command_buffers")),
        "command_operations": len(bundle.records("command_operations")),
        "memory_events": len(bundle.records("memory_events")),
        **fields.first_failure(bundle),
        "findings": [finding._asdict() for finding in _findings(analysis)],
        "critical_path": path and {"calls": path.calls, "call_ns": path.call_ns, "kernels": as_dicts(path.kernels)},
        "peak_buffers": as_dicts(analysis.buffers),
        **fields.warnings(bundle),
    }


def _device_rows(dispatches: Dispatches) -> Fields:
    bundle, fits = dispatches.bundle, fit_clocks(dispatches.bundle)
    samples = bundle.columns("clock_correlations", DEVICE)
    table = distinct(concatenate([samples, {DEVICE: bundle.headers[DEVICE][bundle.chunks("dispatch_events")]}]), DEVICE)
    (by_sample, sampled), (groups, ran) = group_by(samples, DEVICE), group_by(dispatches.table, DEVICE)
    totals, rows = span_totals(groups, dispatches.table), lookup(table, ran, DEVICE)
    span, active = at_or(totals["span"], rows).astype(np.float64), at_or(totals["total"], rows)
    active_ns, known = durations_ns(fits, table[DEVICE], active)
    fit = fit_columns(fits, table[DEVICE])
    return {"type": "explain_device"} | {
        **table,
        "clock_fit_available": fit["clock_fit_available"],
        "clock_samples": at_or(by_sample.sizes, lookup(table, sampled, DEVICE)),
        "visible_span_ticks": span,
        "active_dispatch_ticks": active,
        "active_over_visible": Decimals(ratio(active, span), 6),
        "tick_frequency_hz": fit["tick_frequency_hz"],
        "visible_span_ns": span * fit["ns_per_tick"],
        "active_dispatch_time_ns_available": known & (active != 0),
        "active_dispatch_ns": active_ns,
    }


def _queue_rows(analysis: _Analysis) -> Fields:
    bundle = analysis.bundle
    table, fits = pick(metadata(bundle, "queues"), QUEUE), fit_clocks(bundle)
    submissions = submission_totals(analysis.device, f"{QUEUE} submission_id")
    groups, found = group_by(submissions, QUEUE)
    timed, rows = submissions["valid"] > 0, lookup(table, found, QUEUE)
    sums = coverages(groups, submissions | {"valid": timed}) | {
        "submissions": groups.sizes,
        "valid_submissions": groups.sum(timed),
        "invalid_submissions": groups.sum(submissions["invalid"] > 0),
        "total_dispatch_ticks": groups.sum(submissions["total"]),
    }
    table |= {name: at_or(column, rows) for name, column in sums.items()} | fit_columns(fits, table[DEVICE])
    has_gaps = len(bundle.records("queue_events")) > 0
    for name, shown in (("busy", True), ("total_gap", has_gaps), ("max_gap", has_gaps)):
        table[f"{name}_ticks"] = table[name].astype(np.float64) * shown
        table[f"{name}_ns"] = table[f"{name}_ticks"] * table["ns_per_tick"]
    table["total_dispatch_ns"], known = durations_ns(fits, table[DEVICE], table["total_dispatch_ticks"])
    table["total_dispatch_time_ns_available"] = known & (table["valid_submissions"] > 0)
    table["gaps"] *= has_gaps
    names = f"""{QUEUE} submissions valid_submissions invalid_submissions busy_ticks total_dispatch_ticks
        clock_fit_available busy_ns total_dispatch_time_ns_available total_dispatch_ns gap_analysis_available gaps
        total_gap_ticks max_gap_ticks total_gap_ns max_gap_ns"""
    host = take(analysis.queues, analysis.queues["timed_on"] == "host")
    rows = lookup(table, host, QUEUE)
    added = {"all_submissions": submission_counts(bundle, table)["submissions"]}
    for name in ("busy_ns", "gaps", "total_gap_ns", "max_gap_ns"):
        added[f"host_{name}"] = at_or(host[name], rows).astype(np.uint64)
    return fields.row("explain_queue", table | {"gap_analysis_available": has_gaps}, names) | added


def _ranked(table: Table, dispatches: Dispatches) -> Fields:
    """Adds ranks, and zeros for the fields that belong to the other source of times."""
    absent = "total_ticks max_ticks duration_ticks tile_count tile_duration_sum_ns " + fields.TILE_TOTALS
    source = "host_execution_event" if dispatches.on_host else "device_dispatch_event"
    return dict.fromkeys(absent.split(), 0) | table | {"rank": np.arange(row_count(table)) + 1, "timing_source": source}


def _slowest(dispatches: Dispatches) -> Table:
    at = slowest(dispatches)
    table, rows = take(dispatches.table, at), dispatches.rows[at]
    table |= dispatches.some("event_id submission_id command_buffer_id command_index", rows)
    table |= take(dispatches.bundle.columns(dispatches.family, QUEUE), rows)
    table["key"] = kernel_keys(dispatches.bundle, table)
    if dispatches.on_host:
        return table | {"duration_ns": table["duration"], "duration_ns_available": table["valid"]}
    duration_ns, known = durations_ns(fit_clocks(dispatches.bundle), table[DEVICE], table["duration"])
    return table | {"duration_ticks": table["duration"], "duration_ns": duration_ns, "duration_ns_available": known}


def _operations(bundle: Bundle) -> Fields:
    events = bundle.columns("queue_events", "type_value dependency_strategy_value payload_length")
    chosen = {name: events["type_value"] == value for value, name in layout.QUEUE_OPERATIONS.items()}
    strategies = layout.DEPENDENCY_STRATEGIES.items()
    counted = pick(
        chosen, "dispatches=dispatch executes=execute allocas=alloca deallocas=dealloca host_calls=host_call"
    )
    moved = pick(chosen, "copy fill update read write")
    return {
        "type": "explain_queue_operations",
        "events": row_count(events),
        **{f"strategy_{name}": count(events["dependency_strategy_value"] == value) for value, name in strategies},
        **{f"{name}_bytes": total(events["payload_length"][mask]) for name, mask in moved.items()},
        **{name: count(mask) for name, mask in counted.items()},
    }


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    analysis = _analyse(bundle, query)
    timed = analysis.timed
    yield _summary(analysis)
    yield _device_rows(analysis.device)
    yield _queue_rows(analysis)
    names = f"""rank {KERNEL} key dispatches=count valid invalid total_ticks max_ticks timing_source
        duration_ns_available=time_ns_available total_ns avg_ns max_ns {fields.TILE_TOTALS} {fields.ADDED_KERNEL}"""
    yield fields.row("explain_top_function", _ranked(take(analysis.kernels, slice(_TOP_KERNELS)), timed), names)
    names = f"""rank event_id submission_id {QUEUE} {"command_buffer_id command_index" if timed.on_host else ""} key
        timing_source duration_ticks duration_ns_available duration_ns tile_count tile_duration_sum_ns"""
    yield fields.row("explain_top_dispatch", _ranked(_slowest(timed), timed), names)
    yield _operations(bundle)
    marks = (
        f"{name}_high_water_bytes"
        for name in ("slab", "pool_reserved", "pool_materialized", "queue_inflight", "buffer")
    )
    names = f"{DEVICE} {' '.join(marks)} pool_waits peak_bytes peak_basis"
    yield fields.row("explain_memory_pressure", analysis.memory, names)
    yield from _hints(analysis)


def _path_title(path: CriticalPath) -> str:
    of = f"the median of {path.calls:,} calls" if path.calls > 1 else "a run that is no series of equal calls"
    waits = f"{format_ns(path.kernels['wait_ns'].sum())} between kernels"
    return f"Critical path of {of}: {format_ns(path.call_ns)}, of which {waits}"


def _path_table(path: CriticalPath) -> Iterator[str]:
    kernels = path.kernels
    steps_ns = kernels["path_ns"] + kernels["wait_ns"]
    shown = np.sort(np.argsort(-steps_ns - kernels["hidden_ns"], kind="stable")[:_TOP_KERNELS])
    columns: tx.Columns = {
        "at": (kernels["start_ns"][shown], format_ns),
        "share": (ratio(kernels["path_ns"], path.call_ns)[shown], tx.percent),
        "calls": (kernels["calls"][shown], tx.number),
        "on the path": (kernels["path_ns"][shown], tx.time_or_dash),
        "wait before": (kernels["wait_ns"][shown], tx.time_or_dash),
        "beside it": (kernels["hidden_ns"][shown], tx.time_or_dash),
        "kernel": (kernels["key"][shown], tx.name),
    }
    yield from tx.table(_path_title(path), columns)
    if shorter := len(steps_ns) - len(shown):
        rest = format_ns(path.call_ns - steps_ns[shown].sum())
        yield f"  ... and {rest} in {shorter:,} more, which --format=jsonl lists\n"


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    analysis = _analyse(bundle, query)
    yield sections.heading(bundle, sections.dispatch_facts([analysis.device, analysis.host]), query)
    yield from sections.kernel_table(analysis.timed, analysis.kernels, worker_count(bundle), _TOP_KERNELS)
    yield from _path_table(analysis.path) if analysis.path else ()
    top = _slowest(analysis.timed)
    in_ns = top["duration_ns_available"].all()
    columns: tx.Columns = {
        "time": (top["duration_ns"], format_ns) if in_ns else (top["duration"], tx.ticks),
        "event": (top["event_id"], str),
        "submission": (top["submission_id"], str),
        "kernel": (top["key"], tx.name),
    }
    yield from tx.table("Slowest dispatches", columns)
    yield from sections.queue_table(analysis.queues)
    yield from sections.memory_table(analysis.memory)
    yield from sections.peak_table(analysis.buffers)
    # On a CPU this hint only repeats the title of the first table.
    obvious = ("info", "dispatch") if analysis.timed.on_host else None
    hints = [hint for hint in _hints(analysis) if (hint["severity"], hint["category"]) != obvious]
    messages = [hint["message"] for hint in hints] + [finding.message for finding in _findings(analysis)]
    yield from tx.notes("Hints", messages)

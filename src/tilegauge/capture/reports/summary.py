"""What a capture holds, whether it is whole, and how its clocks fit."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import findings, layout
from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import HAS_BRACKET, HAS_TICK, UNALIGNED, durations_ns, fit_clocks, fit_columns
from tilegauge.capture.columns import (
    Array,
    Table,
    at_or,
    concatenate,
    count,
    distinct,
    group_by,
    has_flag,
    lookup,
    objects,
    pick,
    ratio,
    row_count,
    take,
    total,
)
from tilegauge.capture.events import DEVICE
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block, Decimals, Fields
from tilegauge.capture.spans import HOST_SPAN, coverage, host_spans, span_totals, tick_spans
from tilegauge.core.units import format_bytes, format_ns, plural

_SAMPLE_SPAN = "host_time_begin_ns host_time_end_ns"
_UNCOUNTED = ("devices", "queues", "clock_correlations", "dispatch_events")  # their records are counted by device


def _devices(bundle: Bundle) -> Table:
    """Every device that a record names, in the order of the file."""
    families = ("devices", "queues", "clock_correlations", "device_metric_samples")
    parts = [bundle.columns(family, f"source_record_index {DEVICE}") for family in families]
    chunks = bundle.chunks("dispatch_events")
    named = concatenate([*parts, {"source_record_index": chunks, DEVICE: bundle.headers[DEVICE][chunks]}])
    return distinct(take(pick(named, DEVICE), np.argsort(named["source_record_index"], kind="stable")), DEVICE)


def _joined(devices: Table, found: Table) -> Table:
    rows = lookup(devices, found, DEVICE)
    return {name: at_or(column, rows) for name, column in found.items() if name != DEVICE}


def _inventory(bundle: Bundle) -> Iterator[Table]:
    described = bundle.columns("devices", f"{DEVICE} queue_count")
    groups, found = group_by(described, DEVICE)
    yield found | {"device_records": groups.sizes, "queues": described["queue_count"][groups.last]}
    groups, found = group_by(bundle.columns("queues", DEVICE), DEVICE)
    yield found | {"queue_records": groups.sizes}
    samples = bundle.columns("device_metric_samples", f"{DEVICE} value_count {_SAMPLE_SPAN}")
    groups, found = group_by(samples, DEVICE)
    yield found | {
        "device_metric_samples": groups.sizes,
        "device_metric_values": groups.sum(samples["value_count"]),
        "invalid_device_metric_samples": groups.sum(~host_spans(samples, _SAMPLE_SPAN)["valid"]),
    }


def _clock_samples(bundle: Bundle) -> Table:
    samples = bundle.columns("clock_correlations", f"{DEVICE} flags device_tick {_SAMPLE_SPAN}")
    groups, found = group_by(samples, DEVICE)
    begin, end = samples["host_time_begin_ns"], samples["host_time_end_ns"]
    bracketed, has_tick = has_flag(samples, HAS_BRACKET) & (end >= begin), has_flag(samples, HAS_TICK)
    unaligned = groups.sum(has_flag(samples, UNALIGNED))
    return found | {
        "clock_samples": groups.sizes,
        "invalid_clock_alignment_samples": unaligned,
        "min_clock_uncertainty_ns": groups.min(end - begin, bracketed),
        "max_clock_uncertainty_ns": groups.max(end - begin, bracketed),
        "has_tick_range": (groups.sizes > 1) & (unaligned == 0) & has_tick[groups.first] & has_tick[groups.last],
        "first_tick": samples["device_tick"][groups.first],
        "last_tick": samples["device_tick"][groups.last],
    }


def _dispatch_ticks(bundle: Bundle) -> Table:
    events = bundle.columns("dispatch_events", f"{DEVICE} start_tick end_tick")
    (groups, found), spans = group_by(events, DEVICE), tick_spans(events)
    totals = span_totals(groups, spans)
    return found | {
        **pick(totals, "dispatches=count valid_dispatches=valid invalid_dispatches=invalid total_dispatch_ticks=total"),
        **pick(totals, "earliest_dispatch_start_tick=start latest_dispatch_end_tick=end"),
        "min_dispatch_ticks": groups.min(spans["duration"], spans["valid"]),
        "avg_dispatch_ticks": ratio(totals["total"], totals["valid"]),
        "max_dispatch_ticks": groups.max(spans["duration"], spans["valid"]),
    }


def _device_table(bundle: Bundle) -> Table:
    table, fits = _devices(bundle), fit_clocks(bundle)
    for found in (*_inventory(bundle), _clock_samples(bundle), _dispatch_ticks(bundle)):
        table |= _joined(table, found)
    table |= fit_columns(fits, table[DEVICE])
    timed = table["valid_dispatches"] > 0
    known = table["dispatch_time_available"] = (
        timed & durations_ns(fits, table[DEVICE], table["total_dispatch_ticks"])[1]
    )
    for name in ("min", "max", "total"):
        table[f"{name}_dispatch_ns"] = durations_ns(fits, table[DEVICE], table[f"{name}_dispatch_ticks"])[0] * known
    inside = table["first_tick"] <= table["earliest_dispatch_start_tick"]
    inside &= table["latest_dispatch_end_tick"] <= table["last_tick"]
    return table | {
        "avg_dispatch_ns": table["avg_dispatch_ticks"] * table["ns_per_tick"] * known,
        "dispatch_ticks_covered_by_clock_samples": timed & table["has_tick_range"] & inside,
    }


def _host_times(bundle: Bundle) -> Fields:
    events = bundle.columns("host_execution_events", f"type_value {HOST_SPAN}")
    spans = host_spans(events)
    covered = coverage(spans)
    return {
        "invalid": len(spans["valid"]) - count(spans["valid"]),
        "total_ns": total(spans["duration"]),
        "host_busy_ns": covered.busy,
        "host_idle_ns": covered.total_gap,
        "host_dispatch_ns": int(spans["duration"].sum(where=events["type_value"] == layout.DISPATCH)),
    }


def _family_counts(bundle: Bundle, host: Fields, devices: Table) -> Fields:
    regions = host_spans(bundle.columns("command_region_events", HOST_SPAN))
    extras = {
        "host_execution_events": pick(
            host, "invalid_host_execution_event_records=invalid total_host_execution_duration_ns=total_ns"
        ),
        "command_region_events": {
            "invalid_command_region_event_records": len(regions["valid"]) - count(regions["valid"]),
            "total_command_region_duration_ns": total(regions["duration"]),
        },
        "device_metric_samples": {
            "device_metric_values": total(devices["device_metric_values"]),
            "invalid_device_metric_sample_records": total(devices["invalid_device_metric_samples"]),
        },
    }
    counts: Fields = {}
    for family in layout.FAMILIES:
        one = family.removesuffix("s")
        counts[f"{one}_chunks"] = len(bundle.chunks(family))
        if family not in _UNCOUNTED:
            counts[f"{one}_records"] = _record_count(bundle, family)
        if "data_length" in layout.TAILS.get(family, ()):
            counts[f"{one}_data_bytes"] = total(bundle.columns(family, "data_length")["data_length"])
        counts |= extras.get(family, {})
    return counts


def _record_count(bundle: Bundle, family: str) -> int:
    records = bundle.records(family)
    if family in layout.TAILS:
        records.tail_starts()  # refuses lengths that do not add up
    return len(records)


def rows(bundle: Bundle, _: Query) -> Iterator[Block]:
    host, devices = _host_times(bundle), _device_table(bundle)
    counts = fields.record_counts(bundle) | {
        "session_begin_records": count(bundle.record_types == layout.SESSION_BEGIN),
        "session_end_records": count(bundle.record_types == layout.SESSION_END),
    }
    first = "file_records session_begin_records chunk_records session_end_records non_ok_session_end_records"
    summary = fields.row("summary", counts, f"{first} unknown_records") | fields.first_failure(bundle)
    summary |= _family_counts(bundle, host, devices) | pick(counts, "unknown_chunks truncated_chunks dropped_records")
    yield summary | pick(host, "host_busy_ns host_idle_ns host_dispatch_ns") | fields.warnings(bundle)
    names = f"""{DEVICE} device_records queue_records queues clock_samples invalid_clock_alignment_samples
        clock_fit_available ns_per_tick tick_frequency_hz min_clock_uncertainty_ns max_clock_uncertainty_ns dispatches
        valid_dispatches invalid_dispatches min_dispatch_ticks avg_dispatch_ticks max_dispatch_ticks
        total_dispatch_ticks earliest_dispatch_start_tick latest_dispatch_end_tick
        dispatch_ticks_covered_by_clock_samples dispatch_time_available min_dispatch_ns avg_dispatch_ns max_dispatch_ns
        total_dispatch_ns device_metric_samples device_metric_values invalid_device_metric_samples"""
    yield fields.row("device_summary", devices, names) | {"ns_per_tick": Decimals(devices["ns_per_tick"], 9)}


def _contents(bundle: Bundle) -> Iterator[str]:
    families = [family for family in layout.FAMILIES if len(bundle.chunks(family))]
    losses = (bundle.losses(family) for family in families)
    columns: tx.Columns = {
        "family": (objects(family.replace("_", " ") for family in families), tx.name),
        "records": (objects(_record_count(bundle, family) for family in families), tx.number),
        "chunks": (objects(len(bundle.chunks(family)) for family in families), tx.number),
        "dropped": (objects(f"{lost:,}" if lost else "some" if chunks else "-" for chunks, lost in losses), str),
    }
    return tx.table("Contents", columns)


def _describe(devices: Table, at: int) -> tuple[str, str]:
    """The device's clock fit, and its kernel time."""
    ticks: Array = devices["total_dispatch_ticks"][at]
    if not devices["clock_fit_available"][at]:
        reason = "ticks not aligned" if devices["invalid_clock_alignment_samples"][at] else ""
        return reason, tx.ticks(int(ticks)) if ticks else "-"
    fit = f"{devices['tick_frequency_hz'][at] / 1e6:,.3f} MHz"
    fit += f", within {format_ns(devices['max_clock_uncertainty_ns'][at])}"
    extrapolated = ticks and not devices["dispatch_ticks_covered_by_clock_samples"][at]
    return fit + (", extrapolated" if extrapolated else ""), format_ns(devices["total_dispatch_ns"][at])


def text(bundle: Bundle, _: Query) -> Iterator[str]:
    host, devices = _host_times(bundle), _device_table(bundle)
    facts = [*bundle.header_strings(slice(1))["name"], "format {}.{}".format(*bundle.framing.version)]
    facts += [format_bytes(len(bundle.data)), plural(len(bundle.headers), "record")]
    yield sections.heading(bundle, ", ".join(filter(None, facts)))
    yield from _contents(bundle)
    if whole_ns := host["host_busy_ns"] + host["host_idle_ns"]:
        times_ns = np.array([whole_ns, host["host_busy_ns"], host["host_dispatch_ns"], host["host_idle_ns"]], float)
        columns: tx.Columns = {
            "part": (objects(["first start to last end", "executing", "  in kernels", "idle"]), tx.name),
            "time": (times_ns, format_ns),
            "share": (times_ns / whole_ns, tx.percent),
        }
        yield from tx.table("Time on the host (nested spans count once)", columns)
    described = [_describe(devices, at) for at in range(row_count(devices))]
    columns = {
        "device": (devices[DEVICE], tx.ordinal),
        "queues": (devices["queues"], tx.number),
        "timed dispatches": (devices["valid_dispatches"], tx.number),
        "their time": (objects(time for _, time in described), str),
        "clock samples": (devices["clock_samples"], tx.number),
        "clock fit": (objects(fit for fit, _ in described), tx.name),
    }
    if not (devices["dispatches"].any() or devices["clock_samples"].any()):
        columns = pick(columns, "device queues")
    yield from tx.table("Devices", columns, tx.LIST_ROWS)
    yield from sections.notes(findings.about_devices(row_count(devices), 0))

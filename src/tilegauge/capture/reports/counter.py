"""Hardware counters, by kernel; and in the text, device metrics."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Groups, Table, at_or, count, group_by, pick, row_count, take
from tilegauge.capture.events import DEVICE, FUNCTION, QUEUE, metadata
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block
from tilegauge.capture.samples import counter_values, metric_values
from tilegauge.capture.spans import spread
from tilegauge.core.units import plural

_COUNTER = "counter_set_id counter_set counter_ordinal counter block unit"


def _chosen(bundle: Bundle, query: Query) -> Table:
    values = counter_values(bundle)
    named = np.logical_or.reduce([query.matches(values[name]) for name in ("key", "counter_set", "block", "counter")])
    return take(values, named & query.has_id(values, "sample_id dispatch_event_id submission_id command_buffer_id"))


def _groups(values: Table) -> Table:
    groups, _ = group_by(values, f"{QUEUE} scope_value counter_set_id counter_ordinal {FUNCTION} command_buffer_id")
    slots = np.fromiter(map(len, values["values"]), dtype=np.int64)
    return take(values, groups.first) | {
        **spread(groups, values["value"]),
        "raw_values": groups.sum(slots),
        "first_sample_id": at_or(values["sample_id"], groups.first_where(values["sample_id"] != 0)),
        "last_sample_id": values["sample_id"][groups.last],
    }


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    values, sets, counters = _chosen(bundle, query), metadata(bundle, "counter_sets"), metadata(bundle, "counters")
    groups, matched = _groups(values), Groups(values["sample_index"]).first
    if query.each_event:
        names = f"sample_id {_COUNTER} {fields.SAMPLE_ORIGIN} key {fields.SAMPLE_TICKS} value values"
        yield fields.row("counter_sample", values, names)
    summary = {
        "type": "counter_summary",
        "filter": query.pattern,
        "id_filter": query.id,
        "mode": "samples" if query.each_event else "aggregate",
        "total_samples": len(bundle.records("counter_samples")),
        "matched_samples": len(matched),
        "truncated_matched_samples": count(bundle.is_truncated[values["source_record_index"][matched]]),
        "counter_sets": row_count(sets),
        "counters": row_count(counters),
        "aggregate_groups": row_count(groups),
    }
    yield summary | fields.warnings(bundle)
    yield fields.row("counter_set", sets, fields.COUNTER_SET)
    names = f"""counter_set_id counter_ordinal {DEVICE} flags unit unit_value sample_value_offset sample_value_count
        block name description"""
    yield fields.row("counter", counters, names)
    names = f"""{QUEUE} scope scope_value {_COUNTER} command_buffer_id {FUNCTION} key samples=count raw_values min avg
        stddev max sum=total first_sample_id last_sample_id median p90 p99 corrected_stddev"""
    yield fields.row("counter_group", groups, names)


def _metric_table(bundle: Bundle, query: Query) -> Iterator[str]:
    values = metric_values(bundle)
    values["value"] = values["value"].astype(np.float64)
    # Larger values could overflow in a variance, and measure nothing real.
    values = take(values, (np.abs(values["value"]) < 1e100) & query.matches(values["name"]))
    groups, _ = group_by(values, "source_id metric_id")
    rows = take(pick(values, f"{DEVICE} name unit"), groups.first) | spread(groups, values["value"])
    columns: tx.Columns = {
        "device": (rows[DEVICE], tx.ordinal),
        "samples": (rows["count"], tx.number),
        **{name: (rows[name], tx.number) for name in ("min", "median", "p90", "p99", "max")},
        "unit": (rows["unit"], tx.name),
        "metric": (rows["name"], tx.name),
    }
    return tx.table("Device metrics", columns)


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    values, counters = _chosen(bundle, query), metadata(bundle, "counters")
    matched, recorded = len(Groups(values["sample_index"])), len(bundle.records("counter_samples"))
    facts = f"{plural(row_count(counters), 'counter')}, {matched:,} of {plural(recorded, 'sample')}"
    absent = not (recorded or row_count(counters))
    yield sections.heading(bundle, "no counters; only some GPU drivers record them" if absent else facts, query)
    groups, _ = group_by(values, f"{DEVICE} scope_value counter_set_id counter_ordinal {FUNCTION}")
    rows = take(values, groups.first) | spread(groups, values["value"])
    rows = take(rows, np.lexsort([-rows["total"], rows["counter_ordinal"], rows["counter_set_id"]]))
    columns: tx.Columns = {
        "block": (rows["block"], tx.name),
        "counter": (rows["counter"], tx.name),
        "unit": (rows["unit"], tx.name),
        "samples": (rows["count"], tx.number),
        **tx.spread_columns(rows, unit=tx.number),
        **sections.device_column(rows),
        "scope": (rows["scope"], tx.name),
        "kernel": (rows["key"], tx.name),
    }
    yield from tx.table("Counters by kernel", columns)
    columns = {name: (counters[name], tx.name) for name in ("block", "name", "unit", "description")}
    yield from tx.table("Counters recorded", {"set": (counters["counter_set_id"], str)} | columns)
    if query.id < 0:
        yield from _metric_table(bundle, query)

"""Memory by device, pool and allocation."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import balances, findings, layout
from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks
from tilegauge.capture.columns import (
    Array,
    Groups,
    Table,
    as_dicts,
    at_or,
    count,
    group_by,
    labels,
    lookup,
    pick,
    row_count,
    take,
    total,
)
from tilegauge.capture.dispatches import select
from tilegauge.capture.events import DEVICE, read_table
from tilegauge.capture.peak import peak_buffers
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block, Fields
from tilegauge.core.units import format_bytes, format_ns, plural


def _chosen(bundle: Bundle, query: Query) -> Table:
    events = read_table(bundle, "memory_events")
    chosen = query.has_id(events, "event_id allocation_id") & query.matches(events["event_type"])
    return balances.classify(take(events, chosen))


def _usage(groups: Groups, events: Table, counted: Array) -> Table:
    types = events["event_type_value"]
    return {
        "buffer_usage": groups.reduce(np.bitwise_or, events["buffer_usage"]),
        "events": groups.sum(counted),
        "waits": groups.sum(counted & (types == balances.WAIT)),
        "materializes": groups.sum(counted & (types == balances.MATERIALIZE)),
    }


def _balances(groups: Groups, events: Table, counted: Array) -> Table:
    table: Table = {}
    for prefix in ("lifecycle", "materialized"):
        table |= balances.balance(groups, events[prefix] * counted, events["bytes"], prefix)
    return table


def _pools(events: Table) -> Table:
    """An event counts for the pool of its own kind, and its snapshot for the pool of reservations."""
    uses = np.flatnonzero(np.stack([events["kind"] != 0, balances.has_snapshot(events)], axis=1))
    events, snapshot = take(events, uses // 2), uses % 2 == 1
    events["kind"] = np.where(snapshot, balances.POOL, events["kind"])
    groups, pools = group_by(events, f"kind {DEVICE} pool_id=owner_pool_id memory_type")
    pools["kind"] = labels(pools["kind"], balances.KINDS)
    pools |= _usage(groups, events, ~snapshot) | _balances(groups, events, ~snapshot)
    last = groups.last_where(snapshot)
    pools |= {"pool_stats_available": last >= 0, "pool_stats_samples": groups.sum(snapshot)}
    extremes = {
        "pool_bytes_reserved": "pool_bytes_reserved_high_water",
        "pool_bytes_free": "pool_bytes_free_low_water",
        "pool_bytes_committed": "pool_bytes_committed_high_water",
        "pool_budget_limit": "",
        "pool_reservation_count": "pool_reservation_high_water_count",
        "pool_slab_count": "pool_slab_high_water_count",
    }
    for name, extreme in extremes.items():
        pools[name] = at_or(events[name], last)
        if extreme:
            pools[extreme] = (groups.min if "low" in extreme else groups.max)(events[name], snapshot)
    return pools


def _device_lifetimes(bundle: Bundle, allocations: Table, queued: Array) -> Table:
    """From the start of an allocation's alloca to the end of its dealloca, by the device's clock."""
    events = read_table(bundle, "queue_device_events")
    events = take(events, np.argsort(events["event_id"], kind="stable"))
    found = []
    for end, operation in (("first", "alloca"), ("last", "dealloca")):
        wanted = pick(allocations, f"{DEVICE} allocation_id submission_id={end}_submission_id")
        wanted["queue_ordinal"] = allocations[f"{end}_queue_ordinal"]
        candidates = take(events, events["op"] == operation)
        known = queued & (wanted["submission_id"] != 0) & (wanted["queue_ordinal"] != layout.ABSENT)
        rows = np.where(known, lookup(wanted, candidates, " ".join(wanted)), -1)
        found.append({name: at_or(candidates[name], rows) for name in ("event_id", "valid", "start_tick", "end_tick")})
    alloca, dealloca = found
    valid = alloca["valid"] & dealloca["valid"] & (dealloca["end_tick"] >= alloca["start_tick"])
    start, end_tick = alloca["start_tick"] * valid, dealloca["end_tick"] * valid
    duration_ns, scaled = durations_ns(fit_clocks(bundle), allocations[DEVICE], end_tick - start)
    return {
        "alloca_device_event_id": alloca["event_id"],
        "dealloca_device_event_id": dealloca["event_id"],
        "device_lifetime_available": valid,
        "device_lifetime_start_tick": start,
        "device_lifetime_end_tick": end_tick,
        "device_lifetime_duration_ticks": end_tick - start,
        "device_lifetime_time_ns_available": valid & scaled,
        "device_lifetime_duration_ns": duration_ns,
    }


def _allocations(bundle: Bundle, events: Table) -> Fields:
    events = take(events, events["is_allocation"])
    groups, table = group_by(events, f"kind {DEVICE} allocation_id pool_id=owner_pool_id")
    every = events["is_allocation"]
    held, queued = _balances(groups, events, every), table["kind"] == balances.QUEUED
    first = groups.first_where(events["event_id"] != 0)
    first, submitted = np.where(first < 0, groups.last, first), events["submission_id"] != 0
    submissions = {"first": groups.first_where(submitted), "last": groups.last_where(submitted)}
    first_ns, last_ns = events["host_time_ns"][first], events["host_time_ns"][groups.last]
    allocations: Fields = table | {
        "kind": labels(table["kind"], balances.KINDS),
        "backing_id": at_or(events["backing_id"], groups.first_where(events["backing_id"] != 0)),
        "externally_owned": groups.reduce(np.logical_or, events["externally_owned"]),
        "memory_type": groups.reduce(np.bitwise_or, events["memory_type"]),
        **_usage(groups, events, every),
        "open_at_end": (held["lifecycle_current_bytes"] != 0) | (held["materialized_current_bytes"] != 0),
        "first_event_id": events["event_id"][first],
        "last_event_id": events["event_id"][groups.last],
        "first_host_time_ns": first_ns,
        "last_host_time_ns": last_ns,
    }
    allocations |= pick(fields.CONSTANTS, "host_time_domain")
    allocations["duration_ns"] = np.where(last_ns >= first_ns, last_ns - first_ns, 0)
    for name, absent in (("submission_id", 0), ("queue_ordinal", layout.ABSENT)):
        allocations |= {f"{end}_{name}": at_or(events[name], rows, absent) for end, rows in submissions.items()}
    return allocations | _device_lifetimes(bundle, allocations, queued) | held


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    events = _chosen(bundle, query)
    devices, pools, allocations = balances.device_totals(events), _pools(events), _allocations(bundle, events)
    yield fields.row("memory_event", events, fields.MEMORY_EVENT)
    partial = allocations["lifecycle_partial_close_count"] + allocations["materialized_partial_close_count"]
    summary = {
        "type": "memory_summary",
        "filter": query.pattern,
        "id_filter": query.id,
        "total_events": len(bundle.records("memory_events")),
        "matched_events": row_count(events),
        **fields.losses(bundle, "memory_events"),
        "truncated_matched_events": count(bundle.is_truncated[events["source_record_index"]]),
        "devices": row_count(devices),
        "pools": row_count(pools),
        "allocation_lifecycles": row_count(allocations),
        "open_allocation_lifecycles": count(allocations["open_at_end"]),
        "partial_lifecycle_closes": total(partial),
    }
    if not query.chooses:
        summary["peak_buffers"] = as_dicts(peak_buffers(bundle, events, select(bundle, query)[1]))
    yield summary | fields.warnings(bundle)
    for kind, table in (("memory_device", devices), ("memory_pool", pools), ("memory_allocation", allocations)):
        yield {"type": kind} | table


def _pool_table(pools: Table) -> Iterator[str]:
    pools = tx.largest_first(take(pools, pools["pool_stats_available"]), "pool_bytes_reserved_high_water")
    columns: tx.Columns = {
        **sections.device_column(pools),
        "pool": (pools["pool_id"], hex),
        "peak reserved": (pools["pool_bytes_reserved_high_water"], format_bytes),
        "at the end": (pools["pool_bytes_reserved"], format_bytes),
        "peak committed": (pools["pool_bytes_committed_high_water"], format_bytes),
        "budget": (pools["pool_budget_limit"], lambda size: format_bytes(size) if size else "-"),
        "peak reservations": (pools["pool_reservation_high_water_count"], tx.number),
        "peak slabs": (pools["pool_slab_high_water_count"], tx.number),
    }
    return tx.table("Pools, by their own snapshots", columns, tx.LIST_ROWS)


def _size_table(events: Table) -> Iterator[str]:
    types = events["event_type_value"]
    made = take(events, (types == balances.ALLOCA) | (types == balances.BUFFER_ALLOCATE))
    groups, sizes = group_by(made, "length")
    sizes = tx.largest_first(sizes | {"count": groups.sizes}, "length")
    columns: tx.Columns = {"size": (sizes["length"], format_bytes), "allocations": (sizes["count"], tx.number)}
    return tx.table("Largest allocations", columns, tx.LIST_ROWS // 2)


def _allocation_table(allocations: Table) -> Iterator[str]:
    columns: tx.Columns = {
        "id": (allocations["allocation_id"], str),
        "kind": (allocations["kind"], tx.name),
        "size": (allocations["lifecycle_high_water_bytes"], format_bytes),
        "events": (allocations["events"], tx.number),
        "first to last": (allocations["duration_ns"], format_ns),
        "release recorded": (allocations["open_at_end"], lambda is_open: "no" if is_open else "yes"),
    }
    return tx.table("Allocations", columns, tx.LIST_ROWS)


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    events, recorded = _chosen(bundle, query), len(bundle.records("memory_events"))
    facts = plural(row_count(events), "memory event") if recorded else "no memory events; record memory-events"
    yield sections.heading(bundle, facts, query)
    if query.chooses:  # a peak over some of the events would mean nothing
        yield from sections.memory_event_table(events)
        yield from _allocation_table(_allocations(bundle, events))
        return
    devices = balances.device_totals(events)
    yield from sections.memory_table(devices)
    yield from sections.peak_table(peak_buffers(bundle, events, select(bundle, query)[1]))
    yield from _pool_table(_pools(events))
    yield from _size_table(events)
    yield from sections.memory_event_table(events)
    yield from sections.notes(findings.about_memory(devices))

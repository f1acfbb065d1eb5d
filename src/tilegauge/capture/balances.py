"""Memory in use over time, from the events that take and return it."""

import numpy as np

from tilegauge.capture.columns import Array, Groups, Table, at_or, check_total, group_by, has_flag, objects, take
from tilegauge.capture.events import DEVICE

SLAB_ACQUIRE, SLAB_RELEASE, RESERVE, MATERIALIZE, RELEASE, WAIT, ALLOCA, DEALLOCA = range(1, 9)
BUFFER_ALLOCATE, BUFFER_FREE, BUFFER_IMPORT, BUFFER_UNIMPORT = range(9, 13)
SLAB, POOL, QUEUED, BUFFER, IMPORTED = range(1, 6)
KINDS = dict(enumerate(("slab", "pool_reservation", "queue_allocation", "buffer_allocation", "imported_buffer"), 1))
RESERVATION_FLAG, SNAPSHOT_FLAG = 8, 16
# All that `classify`, `device_totals` and `in_use` need.
FIELDS = f"event_type_value flags {DEVICE} allocation_id pool_id length pool_bytes_reserved"

# Indexed by event type. The last entry stands for every unknown type.
_KIND = np.array([0, SLAB, SLAB, POOL, POOL, POOL, POOL, QUEUED, QUEUED, BUFFER, BUFFER, IMPORTED, IMPORTED, 0])
_SIGN = np.array([0, 1, -1, 1, 0, -1, 0, 1, -1, 1, -1, 1, -1, 0])


def _level(groups: Groups, changes: Array) -> Array:
    """The running sum in each group, which never goes below zero: what was not seen taken cannot be returned."""
    sums, ordered = groups.running_sum(changes)[groups.order], changes[groups.order]
    # Lowering each group below all that came before lets one running minimum serve every group.
    returned = np.minimum(ordered, 0)
    floor = np.repeat((np.cumsum(returned) - returned)[groups.starts], groups.lengths)
    return groups.restore(sums + floor - np.minimum.accumulate(np.minimum(sums, 0) + floor))


def classify(events: Table) -> Table:
    """Adds each event's `kind` of memory, and whether it opens (1) or closes (-1) a `lifecycle` or `materialized`
    balance. `owner_pool_id` is the pool, also for a queue event that leaves it out."""
    types = events["event_type_value"]
    check_total(events["length"])
    kind, sign = (table[types.clip(max=len(_KIND) - 1)] for table in (_KIND, _SIGN))
    reserved = has_flag(events, RESERVATION_FLAG)
    events = events | {
        "kind": kind,
        "bytes": events["length"].astype(np.int64),
        "lifecycle": np.where((types == RESERVE) & ~reserved, 0, sign),
        "is_allocation": (kind != 0) & ((kind != POOL) | reserved),
    }
    return events | {"owner_pool_id": _owner_pools(events), "materialized": _materializations(events)}


def _owner_pools(events: Table) -> Array:
    pools = events["pool_id"].copy()
    rows = np.flatnonzero(events["kind"] == QUEUED)
    device, allocation, pool = (events[name][rows] for name in (DEVICE, "allocation_id", "pool_id"))
    if pool.any() and not pool.all():
        introduces = np.zeros(len(rows), dtype=bool)
        introduces[Groups(device, allocation, pool).first] = True
        latest = Groups(device, allocation).latest(introduces & (pool != 0))
        pools[rows] = np.where(pool != 0, pool, at_or(pool, latest))
    return pools


def _materializations(events: Table) -> Array:
    """A release ends a materialization only if its own reservation has one."""
    types = events["event_type_value"]
    signs: Array = (types == MATERIALIZE).astype(np.int64)
    rows = np.flatnonzero(events["is_allocation"] & ((types == MATERIALIZE) | (types == RELEASE)))
    groups = Groups(*(events[name][rows] for name in (DEVICE, "allocation_id", "pool_id")))
    step = np.where(signs[rows] > 0, 1, -1)
    held = groups.previous(_level(groups, step) | _level(groups, step * events["bytes"][rows])) > 0
    signs[rows[(step < 0) & held]] = -1
    return signs


def balance(groups: Groups, signs: Array, sizes: Array, prefix: str) -> Table:
    """What each group opened, closed, held at most and still holds. A close of more than is held is partial."""
    steps = {"count": signs, "bytes": signs * sizes}
    levels = {unit: _level(groups, step) for unit, step in steps.items()}
    missing = {unit: levels[unit] - groups.previous(levels[unit]) - step for unit, step in steps.items()}
    partial = {"count": (missing["count"] > 0) | (missing["bytes"] > 0), "bytes": missing["bytes"]}
    table: Table = {}
    for unit, step in steps.items():
        table |= {
            f"{prefix}_current_{unit}": levels[unit][groups.last],
            f"{prefix}_high_water_{unit}": groups.max(levels[unit]),
            f"{prefix}_total_open_{unit}": groups.sum(np.maximum(step, 0)),
            f"{prefix}_total_close_{unit}": groups.sum(np.maximum(-step, 0)),
            f"{prefix}_partial_close_{unit}": groups.sum(partial[unit]),
        }
    return table


def has_snapshot(events: Table) -> Array:
    found: Array = has_flag(events, SNAPSHOT_FLAG) & (events["pool_id"] != 0)
    return found


def in_use(events: Table, devices: Groups) -> Array:
    """The bytes in use on the event's device after each event.

    IREE does not record the release of a call's results, so adding up events overstates a pool more with each
    call. A pool's own snapshots are right. Events count only for memory from no pool that gives snapshots.
    """
    snapshot = has_snapshot(events)
    pools = Groups(events[DEVICE], events["owner_pool_id"])
    check_total(events["pool_bytes_reserved"][snapshot])
    reserved = at_or(events["pool_bytes_reserved"], pools.latest(snapshot)).astype(np.int64)
    pooled = devices.running_sum(reserved - pools.previous(reserved))
    counted = (pools.sum(snapshot) == 0)[pools.ids] & ((events["kind"] == QUEUED) | (events["kind"] == BUFFER))
    level: Array = pooled + _level(devices, events["lifecycle"] * events["bytes"] * counted)
    return level


def device_totals(events: Table) -> Table:
    """A row for each device: its events by type, iree-profile's balances, and `peak_bytes` with its `peak_basis`."""
    groups, devices = group_by(events, DEVICE)
    devices["events"] = groups.sizes
    counted = """slab_acquires slab_releases pool_reserves pool_materializes pool_releases pool_waits queue_allocas
        queue_deallocas buffer_allocates buffer_frees buffer_imports buffer_unimports"""
    for number, name in enumerate(counted.split(), 1):
        devices[name] = groups.sum(events["event_type_value"] == number)
    kinds = {"slab": SLAB, "pool_reserved": POOL, "pool_materialized": 0}
    kinds |= {"queue_inflight": QUEUED, "buffer": BUFFER, "imported_buffer": IMPORTED}
    for prefix, kind in kinds.items():
        signs = events["lifecycle"] * (events["kind"] == kind) if kind else events["materialized"]
        # Each device keeps one row, so that it has a balance even without such events.
        relevant = signs != 0
        relevant[groups.first] = True
        part = take({DEVICE: events[DEVICE], "signs": signs, "bytes": events["bytes"]}, relevant)
        devices |= balance(Groups(part[DEVICE]), part["signs"], part["bytes"], prefix)
    frees = devices["queue_deallocas"] + devices["buffer_frees"]
    basis = np.where(groups.sum(has_snapshot(events)) > 0, 0, np.where(frees > 0, 1, 2))
    return devices | {
        "peak_bytes": groups.max(in_use(events, groups)),
        "peak_basis": objects(["pool_snapshots", "events", "upper_bound"])[basis],
    }

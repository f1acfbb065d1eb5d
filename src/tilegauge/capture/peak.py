"""The buffers that a device held when its memory was at its peak."""

import numpy as np

from tilegauge.capture import balances
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Groups, Table, at_or, objects, row_count, take
from tilegauge.capture.dispatches import Dispatches
from tilegauge.capture.events import DEVICE, kernel_keys

_ROLES = objects(["result", "scratch", "buffer"])


def peak_buffers(bundle: Bundle, events: Table, host: Dispatches) -> Table:
    """Returns a row for each, the largest first. `events` are all the memory events, classified.

    There are none where no frees were recorded. Only the first device is looked at, since IREE records no other.
    """
    events = take(events | {"row": np.arange(row_count(events))}, events[DEVICE] == events[DEVICE][:1])
    levels = balances.in_use(events, Groups(events[DEVICE]))
    peak_row, peak_bytes = (events["row"][levels.argmax()], levels.max()) if len(levels) else (-1, 0)
    is_counted = (events["kind"] >= balances.POOL) & (events["kind"] <= balances.BUFFER)
    has_peak = balances.has_snapshot(events).any() or (is_counted & (events["lifecycle"] < 0)).any()
    events = take(events, is_counted & (events["lifecycle"] != 0) & (events["allocation_id"] != 0) & has_peak)
    allocations = Groups(events["allocation_id"])
    opened = allocations.first_where(events["lifecycle"] > 0)
    freed_row = at_or(events["row"], allocations.last_where(events["lifecycle"] < 0), -1)
    buffers = take(events, opened) | {"freed_row": freed_row}
    buffers = take(buffers, (opened >= 0) & (buffers["row"] <= peak_row) & ((freed_row < 0) | (freed_row > peak_row)))
    # IREE does not record the release of a result. So of those, the newest that fit in the peak were still held.
    buffers = take(buffers, np.lexsort([-buffers["row"], buffers["freed_row"] < 0]))
    buffers = take(buffers, np.cumsum(buffers["bytes"]) <= peak_bytes)
    buffers = take(buffers, np.argsort(-buffers["bytes"], kind="stable"))

    is_freed = buffers["freed_row"] >= 0
    records = bundle.records("memory_events")
    made_ns = records.at(buffers["row"])["host_time_ns"]
    freed_ns = records.at(np.where(is_freed, buffers["freed_row"], buffers["row"]))["host_time_ns"]
    return {
        "allocation_id": buffers["allocation_id"],
        "bytes": buffers["bytes"],
        "share": buffers["bytes"] / max(1, peak_bytes),
        "role": _ROLES[np.where(buffers["kind"] == balances.BUFFER, 2, is_freed)],
        "lifetime_ns": np.where(is_freed, (freed_ns - made_ns).astype(object), objects([None])),
        "next_kernel": _next_kernels(host, made_ns),
    }


def _next_kernels(host: Dispatches, times_ns: Array) -> Array:
    """Returns the name of the first kernel to start after each time, or an empty one."""
    starts = host.table["start"]
    order = np.argsort(starts, kind="stable")
    places = np.searchsorted(starts[order], times_ns)
    is_found = places < len(order)
    names = objects([""]).repeat(len(places))
    names[is_found] = kernel_keys(host.bundle, take(host.table, order[places[is_found]]))
    return names

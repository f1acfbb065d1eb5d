"""The values that follow counter samples and device metric samples, joined to what they measure."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Table, at_or, lookup, objects, pick, ramps, take
from tilegauge.capture.events import metadata, read_table
from tilegauge.capture.framing import damaged, gather, unaligned


def as_lists(values: Sequence[object], counts: Array) -> Array:
    """A column of lists: the first `counts[0]` values, the next `counts[1]`, and so on."""
    return objects(values[low:high] for low, high in pairwise([0, *np.cumsum(counts).tolist()]))


def _item_offsets(starts: Array, counts: Array, item_bytes: int) -> Array:
    offsets: Array = np.repeat(starts, counts) + ramps(counts) * item_bytes
    return offsets


def slot_values(bundle: Bundle, starts: Array, counts: Array) -> Array:
    """For each row, the list of `count` raw counter values from byte `start` on."""
    return as_lists(unaligned(bundle.data, "<u8")[_item_offsets(starts, counts, 8)].tolist(), counts)


def counter_values(bundle: Bundle) -> Table:
    """A row for each counter in each sample. `value` sums the counter's slots, `values` lists them.

    A sample whose set is not described, or is too short for a counter, has no row for it.
    """
    samples, sets = read_table(bundle, "counter_samples"), metadata(bundle, "counter_sets")
    counters = metadata(bundle, "counters")
    counters = take(counters, np.argsort(counters["counter_set_id"], kind="stable"))
    low, high = (
        np.searchsorted(counters["counter_set_id"], samples["counter_set_id"], side) for side in ("left", "right")
    )
    # Counters own separate slots of 8 bytes, so an honest file is far larger than the work that it causes here.
    slots = np.append(0, np.cumsum(counters["sample_value_count"].clip(1, len(bundle.data) // 8), dtype=np.float64))
    if (slots[high] - slots[low]).sum() > len(bundle.data):
        raise damaged(bundle.path, "its counters claim more values than its samples can hold")
    sample = np.repeat(np.arange(len(low)), high - low)
    counter = low[sample] + ramps(high - low)
    first, counts = (counters[name][counter].astype(np.int64) for name in ("sample_value_offset", "sample_value_count"))
    fits = first + counts <= samples["sample_value_count"][sample]
    sample, counter, first, counts = sample[fits], counter[fits], first[fits], counts[fits]
    values = slot_values(bundle, bundle.records("counter_samples").tail_starts()[sample] + 8 * first, counts)
    table = take(samples, sample) | take(pick(counters, "counter_ordinal counter=name block unit"), counter)
    del table["sample_value_count"]
    return table | {
        "sample_index": sample,
        "counter_set": at_or(sets["name"], lookup(table, sets, "counter_set_id"), ""),
        "value": np.array([sum(slot_list, 0.0) for slot_list in values], dtype=np.float64),
        "values": values,
    }


def metric_values(bundle: Bundle) -> Table:
    """A row for each value in each device metric sample. `value` is an int or a float, or None if of no known kind."""
    samples, described = read_table(bundle, "device_metric_samples"), metadata(bundle, "device_metric_descriptors")
    dtype, counts = layout.struct_dtype(layout.METRIC_VALUE), samples["value_count"]
    starts = bundle.records("device_metric_samples").tail_starts()
    stored = gather(bundle.data, dtype, _item_offsets(starts, counts, dtype.itemsize))
    shared = pick(samples, "sample_id source_id physical_device_ordinal host_time_begin_ns host_time_end_ns")
    table = take(shared, np.repeat(np.arange(len(counts)), counts))
    table |= {name: stored[name].copy() for name in ("metric_id", "flags", "value_bits")}
    rows = lookup(table, described, "source_id metric_id")
    table |= {
        name: at_or(described[name], rows, "") for name in ("name", "unit", "value_kind", "semantic", "plot_hint")
    }
    table["value"] = np.full(len(rows), None, dtype=object)
    for kind, number in (("i64", "<i8"), ("u64", "<u8"), ("f64", "<f8")):
        chosen = table["value_kind"] == kind
        table["value"][chosen] = table["value_bits"][chosen].view(number)
    return table

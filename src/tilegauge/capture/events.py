"""Each family as a whole table: its stored fields, with names joined and times derived.

Column names are those of iree-profile's export, where it has the field.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks, fit_columns, times_ns
from tilegauge.capture.columns import (
    Array,
    Table,
    at_or,
    distinct,
    group_by,
    has_flag,
    labels,
    lookup,
    objects,
    pick,
)
from tilegauge.capture.spans import host_spans, tick_spans

DEVICE = "physical_device_ordinal"
QUEUE = f"{DEVICE} queue_ordinal stream_id"
FUNCTION = "executable_id function_ordinal"
KERNEL = f"{DEVICE} {FUNCTION}"

# For each family, the columns of names, with the column of numbers and the names of those.
_LABELS: dict[str, dict[str, tuple[str, dict[int, str]]]] = {
    "command_operations": {"op": ("type_value", layout.COMMAND_OPERATIONS)},
    "queue_events": {
        "op": ("type_value", layout.QUEUE_OPERATIONS),
        "dependency_strategy": ("dependency_strategy_value", layout.DEPENDENCY_STRATEGIES),
    },
    "queue_device_events": {"op": ("type_value", layout.QUEUE_OPERATIONS)},
    "host_execution_events": {"op": ("type_value", layout.QUEUE_OPERATIONS)},
    "memory_events": {"event_type": ("event_type_value", layout.MEMORY_EVENTS)},
    "event_relationships": {
        "kind": ("kind_value", layout.RELATIONSHIPS),
        "source_type": ("source_type_value", layout.ENDPOINTS),
        "target_type": ("target_type_value", layout.ENDPOINTS),
    },
    "counters": {"unit": ("unit_value", layout.COUNTER_UNITS)},
    "counter_samples": {"scope": ("scope_value", layout.COUNTER_SCOPES)},
    "device_metric_sources": {"device_class": ("device_class_value", layout.DEVICE_CLASSES)},
    "device_metric_descriptors": {
        "unit": ("unit_value", layout.METRIC_UNITS),
        "value_kind": ("value_kind_value", layout.METRIC_KINDS),
        "semantic": ("semantic_value", layout.METRIC_SEMANTICS),
        "plot_hint": ("plot_hint_value", layout.METRIC_PLOT_HINTS),
    },
    "executable_traces": {"format": ("format_value", layout.TRACE_FORMATS)},
}
_FLAGS = {
    "command_operations": {"block_structure": 64},
    "memory_events": {"externally_owned": 32, "pool_stats_available": 16},
    "counter_samples": {"device_tick_range_present": 4},
    "device_metric_samples": {"source_timestamp_present": 1},
}
_DIGESTS = {
    "devices": "physical_device_uuid",
    "executables": "code_object_hash",
    "executable_code_objects": "code_object_hash",
    "executable_functions": "function_hash",
}
# Metadata may be repeated. The first record for a key counts.
_METADATA_KEYS = {
    "queues": QUEUE,
    "executables": "executable_id",
    "executable_functions": FUNCTION,
    "command_buffers": "command_buffer_id",
    "counter_sets": "counter_set_id",
    "counters": "counter_set_id counter_ordinal",
    "device_metric_sources": "source_id",
    "device_metric_descriptors": "source_id metric_id",
}


def metadata(bundle: Bundle, family: str) -> Table:
    return distinct(read_table(bundle, family), _METADATA_KEYS[family])


def names_function(table: Mapping[str, Array]) -> Array:
    named: Array = (table["executable_id"] != 0) & (table["function_ordinal"] != layout.ABSENT)
    return named


def function_names(bundle: Bundle, table: Mapping[str, Array]) -> Array:
    """The recorded name of each row's function; empty where there is none."""
    functions = read_table(bundle, "executable_functions")
    return at_or(functions["name"], lookup(table, functions, FUNCTION), "")


def kernel_keys(bundle: Bundle, table: Mapping[str, Array]) -> Array:
    """The name of each row's kernel; its ids, where the capture has no name for it."""
    groups, kernels = group_by(table, KERNEL)
    keys = function_names(bundle, kernels)
    for at in np.flatnonzero(keys == ""):
        device, executable, ordinal = (column[at] for column in kernels.values())
        keys[at] = ("" if device == layout.ABSENT else f"device{device}/") + f"executable{executable}#{ordinal}"
    return keys[groups.ids]


def _host_times(table: Table) -> Table:
    return pick(host_spans(table), "duration_ns=duration valid")


def _device_times(bundle: Bundle, table: Table) -> Table:
    """`duration_ns` is the difference of two rounded times; `scaled_duration_ns` is rounded once."""
    spans, fits = tick_spans(table), fit_clocks(bundle)
    valid = spans["valid"] & table.get("device_tick_range_present", True)
    ticks = np.where(valid, spans["duration"], 0)
    (start_ns, has_start), (end_ns, has_end) = (times_ns(fits, table[DEVICE], spans[at]) for at in ("start", "end"))
    available = valid & has_start & has_end
    fit = fit_columns(fits, table[DEVICE])
    derived = pick(fit, "clock_fit_first_sample_id clock_fit_last_sample_id") | {
        "start_driver_host_cpu_time_ns": start_ns,
        "end_driver_host_cpu_time_ns": end_ns,
        "duration_ns": end_ns - start_ns,
    }
    return {
        "duration_ticks": ticks,
        "valid": valid,
        "clock_fit_available": fit["clock_fit_available"],
        "derived_time_available": available,
        **{name: np.where(available, column, 0) for name, column in derived.items()},
        "scaled_duration_ns": durations_ns(fits, table[DEVICE], ticks)[0],
    }


def _uncertainty(_: Bundle, table: Table) -> Table:
    begin, end = table["host_time_begin_ns"], table["host_time_end_ns"]
    return {"host_time_uncertainty_ns": np.where(end >= begin, end - begin, 0)}


def _keys_or(bundle: Bundle, table: Table, fallback: Array) -> Table:
    return {"key": np.where(names_function(table), kernel_keys(bundle, table), fallback)}


def _operation_keys(bundle: Bundle, table: Table) -> Table:
    buffers = read_table(bundle, "command_buffers")
    devices = at_or(buffers[DEVICE], lookup(table, buffers, "command_buffer_id"), layout.ABSENT)
    keys = _keys_or(bundle, table | {DEVICE: devices}, table["op"])["key"]
    return {"key": np.where(table["type_value"] == layout.DISPATCH, keys, table["op"])}


def _metric_origin(_: Bundle, table: Table) -> Table:
    producer_specific = table["metric_id"] >= 2**63
    return {"builtin": (table["metric_id"] != 0) & ~producer_specific, "producer_specific": producer_specific}


_DERIVED: dict[str, Callable[[Bundle, Table], Table]] = {
    "command_operations": _operation_keys,
    "clock_correlations": _uncertainty,
    "dispatch_events": lambda bundle, table: {"key": kernel_keys(bundle, table)} | _device_times(bundle, table),
    "queue_device_events": _device_times,
    "host_execution_events": lambda bundle, table: _keys_or(bundle, table, objects([None])) | _host_times(table),
    "command_region_events": lambda _, table: _host_times(table),
    "counter_samples": lambda bundle, table: (
        _keys_or(bundle, table, objects(["unattributed"])) | _device_times(bundle, table)
    ),
    "device_metric_descriptors": _metric_origin,
    "device_metric_samples": _uncertainty,
    "executable_traces": lambda bundle, table: _keys_or(bundle, table, objects([None])),
}


def _digest(table: Table, name: str) -> Table:
    present = has_flag(table, 1)
    words = table[name].astype(table[name].dtype.newbyteorder(">"))
    text = objects(row.tobytes().hex() if known else None for row, known in zip(words, present, strict=True))
    return {f"{name}_present": present, name: text}


def read_table(bundle: Bundle, family: str) -> Table:
    records = bundle.records(family)
    inherited = QUEUE if family == "dispatch_events" else ""
    table = bundle.columns(family, f"source_record_index {inherited} {records.names}")
    if family in layout.TAILS:
        starts = records.tail_starts()
        for name in ("block", "name", "description"):
            if (lengths := table.pop(f"{name}_length", None)) is not None:
                table[name] = bundle.strings(starts, lengths)
                starts = starts + lengths
    unknown = "" if family == "device_metric_descriptors" else "unknown"  # as iree-profile has it
    table |= {name: labels(table[source], names, unknown) for name, (source, names) in _LABELS.get(family, {}).items()}
    table |= {name: has_flag(table, flag) for name, flag in _FLAGS.get(family, {}).items()}
    if family in _DIGESTS:
        table |= _digest(table, _DIGESTS[family])
    if family in _DERIVED:
        table |= _DERIVED[family](bundle, table)
    return table

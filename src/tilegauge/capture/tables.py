"""The public view of a capture: flat tables that a data frame takes as they are."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import durations_ns, fit_clocks, times_ns
from tilegauge.capture.columns import Table, concatenate, objects, pick, row_count, take
from tilegauge.capture.dispatches import Dispatches, hottest_first, kernel_totals, select
from tilegauge.capture.events import DEVICE, FUNCTION, KERNEL, QUEUE, kernel_keys, read_table
from tilegauge.capture.query import Query
from tilegauge.capture.samples import counter_values, metric_values
from tilegauge.core.notebook import ShownInNotebooks

_DISPATCH = f"event_id submission_id command_buffer_id command_index {QUEUE} {FUNCTION} workgroup_count workgroup_size"


@dataclass(frozen=True, eq=False)
class Capture(ShownInNotebooks, Mapping[str, Table]):
    """Tables by name. A table is a dictionary of equally long, one-dimensional NumPy arrays.

    `complete` is false if the run was killed or the file cut short. `dropped_records` counts what IREE lost
    while recording. `warnings` says both in words, with anything else that makes the tables partial.
    """

    complete: bool
    dropped_records: int
    warnings: tuple[str, ...]
    _tables: dict[str, Table] = field(repr=False)

    __eq__ = object.__eq__  # arrays have no single answer to ==
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)


def _flat(table: Table) -> Table:
    """Splits vectors into columns, and leaves no None among strings, so that data frames infer plain types."""
    flat: Table = {}
    for name, column in table.items():
        if column.ndim == 2:
            suffixes = "xyz" if column.shape[1] == 3 else "01234567"
            flat |= {f"{name}_{suffix}": part.copy() for suffix, part in zip(suffixes, column.T, strict=True)}
        elif column.dtype == object:
            flat[name] = np.where(column.astype(bool), column, objects([""])) if len(column) else column.astype(str)
        elif name != "scaled_duration_ns":
            flat[name] = column
    return flat


def _source(dispatches: Dispatches, rows: int) -> Table:
    return {"timed_on": objects([dispatches.place]).repeat(rows)}


def dispatch_times(dispatches: Dispatches) -> Table:
    """Returns each dispatch's kernel and its time on the host's clock: the first columns of the table `dispatches`."""
    spans, bundle = dispatches.table, dispatches.bundle
    table = {"key": kernel_keys(bundle, spans)} | _source(dispatches, len(dispatches.rows))
    if dispatches.on_host:
        table |= pick(spans, "start_ns=start duration_ns=duration valid tile_count tile_duration_sum_ns")
    else:
        duration_ns, known = durations_ns(fit_clocks(bundle, "either"), spans[DEVICE], spans["duration"])
        table |= {
            "start_ns": times_ns(fit_clocks(bundle, "host"), spans[DEVICE], spans["start"])[0] * spans["valid"],
            "duration_ns": duration_ns,
            "valid": spans["valid"] & known,
            "tile_count": np.zeros(len(known), dtype=np.uint64),
            "tile_duration_sum_ns": np.zeros(len(known), dtype=np.int64),
        }
    return table


def _kernels(dispatches: Dispatches) -> Table:
    kernels = hottest_first(kernel_totals(dispatches))
    kernels = take(kernels, kernels["time_ns_available"] & (kernels["valid"] > 0))
    rows = row_count(kernels)
    times = "calls=valid share total_ns median_ns p90_ns p99_ns min_ns max_ns avg_ns stddev_ns=corrected_stddev_ns"
    threads = {"busy_threads": kernels.get("busy_threads", np.full(rows, np.nan))}
    return pick(kernels, "key") | _source(dispatches, rows) | pick(kernels, times) | threads | pick(kernels, KERNEL)


def read_capture(path: str | os.PathLike[str]) -> Capture:
    """Reads an .ireeprof capture whole; the file is not needed afterwards.

    Raises TilegaugeError if the file cannot be read, is no capture, or is damaged other than by ending early.
    """
    bundle = Bundle(path)
    tables = {family: read_table(bundle, family) for family in layout.FAMILIES}
    both = select(bundle, Query())
    tables["dispatches"] = concatenate([dispatch_times(own) | own.columns(_DISPATCH) for own in both])
    tables["kernels"] = concatenate([_kernels(dispatches) for dispatches in both])
    counters, metrics = counter_values(bundle), metric_values(bundle)
    names = "sample_id counter_set counter block unit value key scope dispatch_event_id submission_id"
    tables["counter_values"] = pick(counters, f"{names} counter_set_id counter_ordinal {QUEUE}")
    tables["device_metric_values"] = metrics | {"value": metrics["value"].astype(np.float64)}
    flat = {name: _flat(table) for name, table in tables.items()}
    for family in ("executable_code_objects", "executable_traces"):
        spans = zip(bundle.records(family).tail_starts().tolist(), flat[family]["data_length"].tolist(), strict=True)
        data = objects(bundle.data[start : start + length] for start, length in spans)
        flat[family]["data"] = data if len(data) else data.astype(bytes)
    return Capture(bundle.complete, bundle.losses()[1], bundle.warnings, flat)

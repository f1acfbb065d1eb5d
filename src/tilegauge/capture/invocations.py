"""Kernel times for one invocation, out of a record of several whose first was a warm-up."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median, median_low
from typing import Any

import numpy as np

from tilegauge.capture.tables import Capture


def _ranked(
    durations: Mapping[str, Sequence[int]], invocations: int, busy: Mapping[str, Sequence[int]]
) -> list[dict[str, Any]]:
    """Durations are in the order of time. `busy` is the time that all threads spent in each call, where known."""
    kernels: list[dict[str, Any]] = []
    for name, all_ns in durations.items():
        calls = max(1, round(len(all_ns) / invocations))
        kept = slice(min(calls, len(all_ns) - 1), None)
        times_ns = all_ns[kept]
        # One kernel may serve calls of different sizes, so the calls of an invocation are added up first.
        totals = [sum(times_ns[start : start + calls]) for start in range(0, len(times_ns) - calls + 1, calls)]
        kernel: dict[str, Any] = {
            "name": name,
            "calls": calls,
            "median_ns": median(times_ns),
            "total_ns": median(totals or [sum(times_ns)]),
        }
        if busy_ns := sum(busy.get(name, [0])[kept]):
            kernel["threads_used"] = round(busy_ns / max(1, sum(times_ns)), 2)
        kernels.append(kernel)
    whole_ns = sum(kernel["total_ns"] for kernel in kernels) or 1
    return sorted(
        ({**kernel, "share": kernel["total_ns"] / whole_ns} for kernel in kernels), key=lambda k: -k["total_ns"]
    )


def captured_kernels(capture: Capture, invocations: int) -> list[dict[str, Any]]:
    table = capture["dispatches"]
    durations, busy, grids = defaultdict(list), defaultdict(list), defaultdict(list)
    order = np.argsort(table["start_ns"], kind="stable")
    order = order[table["valid"][order]]
    columns = (table[name][order].tolist() for name in ("key", "duration_ns", "tile_duration_sum_ns"))
    workgroups = np.prod([table[f"workgroup_count_{axis}"][order] for axis in "xyz"], axis=0, dtype=np.int64)
    for name, duration_ns, busy_ns, count in zip(*columns, workgroups.tolist(), strict=True):
        grids[name].append(count)
        durations[name].append(duration_ns)
        busy[name].append(busy_ns)
    kernels = _ranked(durations, invocations, busy)
    return [kernel | {"workgroups": median_low(grids[kernel["name"]])} for kernel in kernels]


def pool_peak_bytes(capture: Capture) -> int:
    """The most that the device's pools held, by their own snapshots. The allocator's statistics leave this out."""
    return int(capture["memory_events"]["pool_bytes_reserved"].max(initial=0))


def torq_kernels(trace: Path, invocations: int) -> list[dict[str, Any]]:
    """From the file of `--torq_profile_host`. `npu_share` is the part of a kernel's time spent waiting for the NPU."""
    spans: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    began = {}
    with trace.open(newline="", errors="replace") as stream:
        for row in csv.DictReader(stream):
            event, _, edge = (row.get("event") or "").rpartition("_")
            key = row["dispatch_name"], row["invocation_id"], event
            if edge == "BEGIN":
                began[key] = int(row["timestamp_us"])
            elif edge == "END" and key in began:
                spans[event][row["dispatch_name"]].append(1000 * (int(row["timestamp_us"]) - began.pop(key)))
    kernels = _ranked(spans["DISPATCH"], invocations, {})
    for kernel in kernels:
        name = kernel["name"]
        kernel["npu_share"] = round(sum(spans["NSS_WAIT"][name]) / max(1, sum(spans["DISPATCH"][name])), 3)
        kernel["uses_host_cpu"] = bool(spans["HOST_START"][name])
    return kernels

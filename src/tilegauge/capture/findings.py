"""What stands out in a capture, and what a capture cannot show, each with its evidence."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegauge.capture.columns import Table, count, ratio, row_count, total
from tilegauge.capture.text import percent
from tilegauge.capture.workers import idle_workers
from tilegauge.core.units import format_bytes, format_ns, plural

_NOTABLE_SHARE = 0.1  # of the kernel time: mending a smaller kernel gains little
_IDLE_THREADS = 0.6  # of the workers, busy on average
_TIMING_SLACK = 0.05  # of a worker
_HEAVY_TAIL = 3.0  # p99 over median
_CALLS_FOR_A_TAIL = 20


class Finding(NamedTuple):
    category: str
    message: str


def about_kernels(kernels: Table) -> Iterator[Finding]:
    """`kernels` is ranked, hottest first."""
    if row_count(kernels) > 1 and kernels["share"][0] >= 0.5:
        top = f"{kernels['key'][0]} takes {percent(kernels['share'][0])} of the kernel time"
        yield Finding("hot_kernel", f"{top}; look there first.")
    for at in np.flatnonzero((kernels["share"] >= _NOTABLE_SHARE) & kernels["time_ns_available"]):
        key, calls, median_ns, p99_ns = (kernels[name][at] for name in ("key", "valid", "median_ns", "p99_ns"))
        if calls >= _CALLS_FOR_A_TAIL and p99_ns > _HEAVY_TAIL * median_ns > 0:
            tail = f"{key} is uneven: its p99 is {format_ns(p99_ns)} and its median {format_ns(median_ns)}"
            yield Finding("tail", f"{tail}. Cold caches, other processes or changing shapes can do that.")


def about_workers(kernels: Table, workers: int) -> Iterator[Finding]:
    """`kernels` ran on local-task. `workers` is 0 if the capture does not say, and then the kernels show how many."""
    workgroups = ratio(kernels["total_tile_count"], kernels["valid"])
    is_notable = kernels["share"] >= _NOTABLE_SHARE
    seen = math.ceil(kernels["busy_threads"].max(initial=0) - _TIMING_SLACK)
    assumed = workers or max(seen, 1 if (is_notable & (workgroups > 1)).any() else 2)
    for at in np.flatnonzero(is_notable & (kernels["busy_threads"] < _IDLE_THREADS * assumed)):
        if idle := idle_workers(kernels["median_ns"][at], workgroups[at], kernels["busy_threads"][at], assumed):
            few = "That is too few to share out: smaller tiles or a split reduction would use the rest"
            cause = few if idle.is_few else "They are uneven, or workers came late or were not scheduled"
            guess = "" if workers else " (command-region-events would record their number)"
            kernel = f"{kernels['key'][at]} takes {percent(kernels['share'][at])} of the kernel time"
            yield Finding("threads", f"{kernel} and leaves workers idle: {idle.evidence}{guess}. {cause}.")


def about_repeats(kernels: Table) -> Iterator[Finding]:
    if row_count(kernels) and (fewest := int(kernels["count"].min())) > 1:
        yield Finding(
            "warm_up",
            f"Every kernel here ran at least {fewest:,} times. A benchmark's warm-up and calibration calls are "
            "recorded unmarked, so prefer medians to totals; --benchmark_min_time=100x alone records exactly 100.",
        )


def about_overhead(kernels: Table, busy_ns: int) -> Iterator[Finding]:
    kernel_ns, calls = total(kernels["total_ns"]), total(kernels["valid"])
    if 0 < kernel_ns < busy_ns / 2:
        yield Finding(
            "overhead",
            f"Kernels fill {percent(kernel_ns / busy_ns)} of the {format_ns(busy_ns)} spent executing, at "
            f"{format_ns(kernel_ns / calls)} a dispatch. The rest is scheduling, barriers, copies and allocation; "
            "fewer and larger dispatches would cut it.",
        )


def about_idle_time(queues: Table) -> Iterator[Finding]:
    idle_ns, busy_ns = total(queues["total_gap_ns"]), total(queues["busy_ns"])
    if idle_ns > busy_ns:
        yield Finding(
            "idle",
            f"Queues stood idle for {percent(idle_ns / (idle_ns + busy_ns))} of the time, in "
            f"{plural(total(queues['gaps']), 'gap')} of up to {format_ns(queues['max_gap_ns'].max())}. That is time "
            "in the caller or in waking workers, and includes writing this capture between calls.",
        )


def about_devices(devices: int, unused_functions: int) -> Iterator[Finding]:
    if devices == 1:
        verb = "was" if unused_functions == 1 else "were"
        unused = f"{plural(unused_functions, 'kernel')} {verb} loaded but not seen to run. " if unused_functions else ""
        yield Finding("devices", f"{unused}IREE records only a run's first device: work on any other is missing.")


def about_memory(devices: Table) -> Iterator[Finding]:
    summed = np.maximum(devices["pool_reserved_high_water_bytes"], devices["queue_inflight_high_water_bytes"])
    for at, device in enumerate(devices["physical_device_ordinal"].tolist()):
        peak = int(devices["peak_bytes"][at])
        if devices["peak_basis"][at] == "pool_snapshots" and summed[at] > peak:
            yield Finding(
                "memory_peak",
                f"Device {device} peaked at {format_bytes(peak)}, by its pools' own snapshots. Adding up events, as "
                f"iree-profile does, gives {format_bytes(summed[at])}, because some releases are not recorded.",
            )
        elif devices["peak_basis"][at] == "upper_bound":
            yield Finding(
                "memory_peak",
                f"Device {device} recorded no frees, so {format_bytes(peak)} is all that it ever allocated, and only "
                "an upper bound on its peak. On a CPU, --device=local-task records the real peak.",
            )
    if row_count(devices) and not count(devices["buffer_allocates"] + devices["buffer_imports"]):
        yield Finding(
            "memory_scope",
            "No buffer made outside a queue is recorded, so inputs and constants are missing from the memory figures; "
            "--print_statistics on the run counts them.",
        )

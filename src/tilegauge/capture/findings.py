"""What stands out in a capture, and what a capture cannot show, each with its evidence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilegauge.capture.columns import Table, count, row_count, total
from tilegauge.capture.text import percent
from tilegauge.core.units import format_bytes, format_ns, plural

_NOTABLE_SHARE = 0.1  # of the kernel time: mending a smaller kernel gains little
_IDLE_THREADS = 0.6  # of the workers, busy on average
_LONG_ENOUGH_TO_SHARE_NS = 20_000  # waking a worker takes about this long
_HEAVY_TAIL = 3.0  # p99 over median
_CALLS_FOR_A_TAIL = 20


class Finding(NamedTuple):
    category: str
    message: str


def about_kernels(kernels: Table, workers: int) -> Iterator[Finding]:
    """`kernels` is ranked, hottest first."""
    if row_count(kernels) > 1 and kernels["share"][0] >= 0.5:
        top = f"{kernels['key'][0]} takes {percent(kernels['share'][0])} of the kernel time"
        yield Finding("hot_kernel", f"{top}; look there first.")
    for at in np.flatnonzero((kernels["share"] >= _NOTABLE_SHARE) & kernels["time_ns_available"]):
        key, calls, median_ns, p99_ns = (kernels[name][at] for name in ("key", "valid", "median_ns", "p99_ns"))
        threads = kernels["busy_threads"][at] if "busy_threads" in kernels else 0.0
        if workers > 1 and 0 < threads < _IDLE_THREADS * workers and median_ns >= _LONG_ENOUGH_TO_SHARE_NS:
            tiles = kernels["total_tile_count"][at] / calls
            cause = "too few to share out" if tiles < workers else "so workers came late or were not scheduled"
            usage = f"{key} keeps {threads:.1f} of {workers} threads busy"
            yield Finding("threads", f"{usage}: it has {plural(round(tiles), 'tile')} a call, {cause}.")
        if calls >= _CALLS_FOR_A_TAIL and p99_ns > _HEAVY_TAIL * median_ns > 0:
            tail = f"{key} is uneven: its p99 is {format_ns(p99_ns)} and its median {format_ns(median_ns)}"
            yield Finding("tail", f"{tail}. Cold caches, other processes or changing shapes can do that.")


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

"""What the worker reads of its own process and machine: the device, memory, the NPU's busy time, and the roofs."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tilegauge.runtime.worker.runtime import TORQ_DEVICE, Call, HalDevice, runtime_release

TORQ_BUSY_US = f"{TORQ_DEVICE}/statistics/torq_inference_time"
_KEPT_READINGS = 500


def device_facts(hal: HalDevice, uri: str) -> dict[str, Any]:
    """Returns the fields of `RuntimeFacts`."""
    description = ""
    if hal.is_gpu:
        devices, wanted = hal.driver.query_available_devices(), uri.partition("://")[2]
        chosen = next((d for index, d in enumerate(devices) if wanted in (d["path"], str(index))), devices[0])
        description = f"{chosen['name']}\n{hal.driver.dump_device_info(chosen['device_id'])}"
    is_simulated = [flag for flag in hal.flags if flag.startswith("--torq_hw_type=")][-1:] == ["--torq_hw_type=sim"]
    folders = {"tools": os.path.dirname(hal.rt.__file__), "scripts": os.path.dirname(sys.executable)}
    return {
        "version": runtime_release(),
        **folders,
        "flags": hal.flags,
        "simulated": is_simulated,
        "device": description,
    }


def npu_busy_ns() -> int | None:
    try:
        with open(TORQ_BUSY_US) as counter:
            return 1000 * int(counter.read())
    except (OSError, ValueError):
        return None


def memory_now() -> dict[str, int]:
    """Linux's figures for this process, in bytes: VmRSS, RssAnon, and the high-water mark VmHWM."""
    try:
        with open("/proc/self/status") as status:
            return {name: int(size) << 10 for name, size in re.findall(r"^(\w+):\s+(\d+) kB", status.read(), re.M)}
    except OSError:
        import resource  # Windows has none

        return {"VmHWM": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)}


def forget_memory_peak() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")


def watch_memory(work: Call, interpreter: dict[str, int]) -> dict[str, Any]:
    """The peak is Linux's own mark, which misses nothing. Averages are sampled while `work` runs."""
    peak, readings, stop, start = memory_now(), [], threading.Event(), time.perf_counter_ns()

    def watch() -> None:
        while not stop.wait(0.001):
            readings.append({**memory_now(), "ns": time.perf_counter_ns() - start})

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        stop.set()
        watcher.join()
    series = [[at["ns"], at["VmRSS"], at["RssAnon"]] for at in readings if "RssAnon" in at]
    readings.append(memory_now())
    memory = {"peak_rss_bytes": max(peak["VmHWM"], *(reading.get("VmRSS", 0) for reading in readings))}
    if "RssAnon" in peak:
        for kind, field in (("rss", "VmRSS"), ("anon", "RssAnon")):
            memory[f"avg_{kind}_bytes"] = sum(reading[field] for reading in readings) // len(readings)
            memory[f"interpreter_{kind}_bytes"] = interpreter[field]
        # Anonymous memory has no mark of its own. Mapped files only grow, so the rest of the peak is its.
        mapped = peak["VmRSS"] - peak["RssAnon"]
        memory["peak_anon_bytes"] = max(peak["VmHWM"] - mapped, *(reading["RssAnon"] for reading in readings))
    return {**memory, "memory_series_bytes": series[:: 1 + len(series) // _KEPT_READINGS]}


class DeviceMemory:
    """Follows the counts of IREE's allocator. On CUDA they miss what is freed, so its own peak is a sum over calls."""

    def __init__(self, statistics: Callable[[], Mapping[str, int]]) -> None:
        self._statistics = statistics
        self._resident_bytes = self._load_peak_bytes = self._call_bytes = 0

    def count(self, what: str) -> int:
        """Returns the bytes that have been `allocated` or `freed` so far, or their `peak`."""
        return sum(self._statistics().get(f"{where}_bytes_{what}", 0) for where in ("host", "device"))

    def loaded(self) -> None:
        self._resident_bytes, self._load_peak_bytes = self.count("allocated") - self.count("freed"), self.count("peak")

    @contextmanager
    def one_call(self) -> Iterator[None]:
        before = self.count("allocated")
        yield
        self._call_bytes = max(self._call_bytes, self.count("allocated") - before)

    @property
    def call_peak_bytes(self) -> int:
        """The peak of loading the module and calling it once."""
        return min(self.count("peak"), max(self._load_peak_bytes, self._resident_bytes + self._call_bytes))


def measure_roofs(cache_bytes: int, fastest_ns: Callable[[Call], int]) -> dict[str, float]:
    """The best that BLAS does here: a large matmul, and matrix-vector products in the cache and out of it."""

    def streaming(size_bytes: int) -> tuple[int, Call]:
        matrix = np.ones((size_bytes >> 12, 1024), np.float32)
        return matrix.nbytes, partial(np.matmul, matrix, matrix[0].copy())

    square = np.ones((768, 768), np.float32)
    jobs: dict[str, tuple[int, Call]] = {
        "gflops": (2 * 768**3, partial(np.matmul, square, square.copy(), out=square.copy())),
        "cache_gbps": streaming(min(cache_bytes // 2, 16 << 20)),
        "memory_gbps": streaming(min(max(8 * cache_bytes, 64 << 20), 512 << 20)),
    }
    roofs = dict.fromkeys(jobs, 0.0)
    # In alternation, so that one slow spell of the machine lowers no roof.
    for _ in range(5):
        for name, (work, call) in jobs.items():
            roofs[name] = max(roofs[name], work / fastest_ns(call))
    return {name: float(f"{roof:.3g}") for name, roof in roofs.items()}

"""The job that times one whole model, and watches its memory."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tilegauge.runtime.worker.runtime import (
    NUMPY_NAMES,
    TORQ_DEVICE,
    Call,
    Reply,
    Worker,
    as_array,
    memory_now,
    onnx_session,
    wait_until_idle,
)

TORQ_BUSY_US = f"{TORQ_DEVICE}/statistics/torq_inference_time"


def npu_busy_ns() -> int | None:
    try:
        with open(TORQ_BUSY_US) as counter:
            return 1000 * int(counter.read())
    except (OSError, ValueError):
        return None


class ModelWorker(Worker):
    """Holds one model, so that the process' memory is that model's."""

    def read_module(self, path: str) -> Reply:
        start = time.perf_counter_ns()
        self.module = self.rt.VmModule.mmap(self.instance, path)
        self.read_ns = time.perf_counter_ns() - start
        functions = [
            self.module.lookup_function(name) for name in self.module.function_names if not name.startswith("__")
        ]
        return {"functions": {f.name: {**f.reflection, "repr": repr(f)} for f in functions}}, []

    def set_inputs(
        self, *blobs: bytes, values: list[dict[str, Any]], resident: bool, fed_back: list[list[int]]
    ) -> Reply:
        self.items = list(map(self._upload, values, blobs))
        self.fed_back, self.resident = fed_back, resident
        on_device = {input for _, input in fed_back}
        pairs = enumerate(zip(values, blobs, strict=True))
        self.on_host = {} if resident else {index: pair for index, pair in pairs if index not in on_device}
        return {}, []

    def load_model(self, function: str, parameters: list[list[str]]) -> Reply:
        with suppress(OSError), open("/proc/self/clear_refs", "w") as marks:
            marks.write("5")  # the high-water mark forgets our own copy of the inputs
        start = time.perf_counter_ns()
        indices: dict[str, Any] = {}
        for scope, path in parameters:
            indices.setdefault(scope, self.rt.ParameterIndex()).load(path)
        providers = [index.create_provider(scope=scope) for scope, index in indices.items()]
        modules = [self.rt.create_io_parameters_module(self.instance, *providers)] if providers else []
        context = self.rt.VmContext(self.instance, modules=[*modules, self.hal, self.module])
        load_ns = self.read_ns + time.perf_counter_ns() - start
        self.call = self._caller(context, self.module.lookup_function(function))
        return {"load_ns": load_ns}, []

    def _caller(self, context: Any, entry: Any) -> Call:
        rt, arguments = self.rt, self._list(self.items)

        def bare() -> Any:
            results = rt.VmVariantList(1)
            context.invoke(entry, arguments, results)
            return results

        # The asynchronous twin in a module from ONNX or PyTorch takes fences too, but declares nothing.
        fenced = entry.reflection.get("iree.abi.model") == "coarse-fences" or entry.name.endswith("$async")
        if self.resident and not self.fed_back and not fenced:
            return bare

        def call() -> Any:
            nonlocal arguments
            for index, pair in self.on_host.items():
                self.items[index] = self._upload(*pair)
            done = rt.HalFence.create_at(self.device.create_semaphore(0), 1) if fenced else None
            arguments = self._list([*self.items, rt.HalFence(0), done] if done else self.items)
            results = bare()
            if done:
                done.wait()  # the call itself returns before the work starts
            outputs = self._items(results)
            for output, input in self.fed_back:
                self.items[input] = outputs[output]
            if not self.resident:
                for index in set(range(len(outputs))) - {output for output, _ in self.fed_back}:
                    bytes(self._download(outputs[index])[1])
            return results

        return call

    def load_onnx(
        self, *blobs: bytes, path: str, names: list[str], values: list[dict[str, Any]], threads: int
    ) -> Reply:
        arrays = list(map(as_array, values, blobs))
        self.call = partial(onnx_session(path, threads).run, None, dict(zip(names, arrays, strict=True)))
        return {}, []

    def first_call(self) -> Reply:
        kept: list[Any] = []
        reply = self._timed(lambda: kept.append(self.call()), 0, 1)
        if isinstance(kept[0], list):  # from ONNX Runtime
            names = {name: dtype for dtype, name in NUMPY_NAMES.items()}
            outputs = [({"dtype": names[array.dtype.name], "shape": array.shape}, array.tobytes()) for array in kept[0]]
        else:
            outputs = list(map(self._download, self._items(kept[0])))
        return {**reply, "values": [value for value, _ in outputs]}, [data for _, data in outputs]

    def time_model(self, duration_ns: int, most: int | None) -> Reply:
        return self._timed(self.call, duration_ns, most), []

    def _timed(self, call: Call, duration_ns: int, most: int | None) -> dict[str, Any]:
        samples: list[int] = []
        clock, npu_start, cpu_start = time.perf_counter_ns, npu_busy_ns(), time.process_time_ns()
        end = clock() + duration_ns
        while not samples or (clock() < end and len(samples) != most):
            start = clock()
            call()
            samples.append(clock() - start)
        cpu_ns, npu_end = time.process_time_ns() - cpu_start, npu_busy_ns()
        if not hasattr(self, "rt"):
            wait_until_idle()
        return {
            "samples_ns": samples,
            "cpu_ns": cpu_ns,
            "npu_ns": None if npu_start is None or npu_end is None else npu_end - npu_start,
        }

    def watch_memory(self) -> Reply:
        """The peak is the kernel's mark, which misses nothing. Averages are sampled during a few more calls."""
        peak, readings, stop, start = memory_now(), [], threading.Event(), time.perf_counter_ns()

        def watch() -> None:
            while not stop.wait(0.001):
                readings.append({**memory_now(), "ns": time.perf_counter_ns() - start})

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            self._timed(self.call, 50_000_000, None)
        finally:
            stop.set()
            watcher.join()
        readings.append(memory_now())
        reply = {"peak_rss_bytes": max(peak["VmHWM"], *(reading.get("VmRSS", 0) for reading in readings))}
        if "RssAnon" in peak:
            for kind, field in (("rss", "VmRSS"), ("anon", "RssAnon")):
                reply[f"avg_{kind}_bytes"] = sum(reading[field] for reading in readings) // len(readings)
                reply[f"interpreter_{kind}_bytes"] = self.interpreter[field]
            # Anonymous memory has no mark of its own. Mapped files only grow, so the rest of the peak is its.
            mapped = peak["VmRSS"] - peak["RssAnon"]
            reply["peak_anon_bytes"] = max(peak["VmHWM"] - mapped, *(reading["RssAnon"] for reading in readings))
        allocator = self.device.allocator
        counts = allocator.statistics if allocator.has_statistics else {}
        # Some allocators, such as Torq's dmabuf one, count nothing.
        device_bytes = counts.get("host_bytes_peak", 0) + counts.get("device_bytes_peak", 0)
        series = [[at["ns"], at["VmRSS"], at["RssAnon"]] for at in readings[:-1] if "RssAnon" in at]
        series = series[:: 1 + len(series) // 500]
        return {**reply, "device_peak_bytes": device_bytes or None, "memory_series_bytes": series}, []

    def measure_roofs(self, cache_bytes: int) -> Reply:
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
        # In turns, so that one slow spell of the machine lowers no roof.
        for name, (work, call) in [*jobs.items()] * 5:
            roofs[name] = max(roofs[name], work / min(self._timed(call, 40_000_000, None)["samples_ns"]))
        return roofs, []

"""Loads modules, calls them and times them, in a process of its own.

This file is a script that needs only NumPy and IREE's runtime: it imports nothing of tilegauge, so any interpreter
can run it. A message, in either direction, is one line of JSON followed by the byte strings whose lengths its
`sizes` lists. A request names one of the worker's methods in `op`. A reply that has `error` ends the conversation.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import json
import os
import re
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np

Call = Callable[[], Any]
Reply = tuple[dict[str, Any], list[Any]]

ELEMENT_TYPES = {
    "f64": "FLOAT_64",
    "f32": "FLOAT_32",
    "f16": "FLOAT_16",
    "bf16": "BFLOAT_16",
    "i1": "BOOL_8",
    **{f"i{bits}": f"INT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_OF_ELEMENT = {name: dtype for dtype, name in ELEMENT_TYPES.items()}
NUMPY_NAMES = {dtype: name.lower().replace("_", "") for dtype, name in ELEMENT_TYPES.items()} | {"i1": "bool"}
MAX_COLD_COPIES = 2048
GRACE_S = 3.0  # for an orderly exit, in which Torq writes its trace
GPU_DRIVERS = ("vulkan", "cuda", "hip")
TORQ_DEVICE = "/sys/class/misc/torq"
TORQ_BUSY_US = f"{TORQ_DEVICE}/statistics/torq_inference_time"


def send(stream: IO[bytes], header: dict[str, Any], blobs: Sequence[bytes] = ()) -> None:
    stream.write(json.dumps({**header, "sizes": [len(blob) for blob in blobs]}).encode() + b"\n")
    for blob in blobs:
        stream.write(blob)
    stream.flush()


def wait_until_idle() -> None:
    """OpenBLAS and ONNX Runtime keep their threads spinning after a call, which would slow whatever is timed next."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.0005:
            return


def bindings() -> Any:
    """The native module behind `iree.runtime`. That package also imports ml_dtypes, which can take over a second."""
    try:
        from iree._runtime.libs import _runtime as native
    except ImportError:
        from iree.runtime import _binding as native
    return native


def as_array(value: dict[str, Any], blob: bytes) -> Any:
    return np.frombuffer(blob, NUMPY_NAMES[value["dtype"]]).reshape(value["shape"])


def onnx_session(model: bytes | str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def memory_now() -> dict[str, int]:
    """Linux's figures for this process, in bytes: VmRSS, RssAnon, and the high-water mark VmHWM."""
    try:
        with open("/proc/self/status") as status:
            return {name: int(size) << 10 for name, size in re.findall(r"^(\w+):\s+(\d+) kB", status.read(), re.M)}
    except OSError:
        return {"VmHWM": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)}


def npu_busy_ns() -> int | None:
    try:
        with open(TORQ_BUSY_US) as counter:
            return 1000 * int(counter.read())
    except (OSError, ValueError):
        return None


class Worker:
    """IREE's runtime, and the way of values into it and out."""

    def open_device(self, driver: str, threads: int, flags: list[str], torq_allocator: str) -> Reply:
        folder, drivers = os.path.dirname(bindings().__file__), bindings().HalDriver.query()
        if driver.partition("://")[0] not in drivers:
            raise LookupError(f"no driver of that name; there are {', '.join(drivers)}")
        self.interpreter = memory_now()
        own = [f"--task_topology_group_count={threads}", f"--task_topology_max_group_count={threads}"]
        if driver == "torq":
            # Asked for hardware that is not there, the runtime aborts.
            hardware = "astra_machina" if os.path.exists(TORQ_DEVICE) else "sim"
            own += [f"--torq_hw_type={hardware}", f"--torq_device_allocator={torq_allocator}"]
        else:
            flags = [flag for flag in flags if not flag.startswith("--torq_")]
        self._open(driver, flags := own + flags)
        hardware_types = [flag.partition("=")[2] for flag in flags if flag.startswith("--torq_hw_type=")]
        releases = (
            name for name in os.listdir(f"{folder}/../..") if re.match(r"(iree_base|torq)_runtime-.*-info", name)
        )
        version = next(releases, "unknown").removeprefix("iree_base_runtime-").removesuffix(".dist-info")
        facts = {"version": version, "tools": folder, "scripts": os.path.dirname(sys.executable), "flags": flags}
        return {**facts, "simulated": hardware_types[-1:] == ["sim"], "device": self._description(driver)}, []

    def _open(self, driver: str, flags: Sequence[str]) -> None:
        rt = self.rt = bindings()
        rt.parse_flags(*flags)
        self.instance = rt.VmInstance()
        self.driver = rt.get_cached_hal_driver(driver)
        self.device = self.driver.create_device_by_uri(driver)
        self.hal = rt.create_hal_module(self.instance, self.device)
        self.is_gpu = driver.startswith(GPU_DRIVERS)

    def _description(self, driver: str) -> str:
        """A GPU's name on the first line, and then what its driver says of it."""
        if not self.is_gpu:
            return ""
        devices, wanted = self.driver.query_available_devices(), driver.partition("://")[2]
        chosen = next((d for index, d in enumerate(devices) if wanted in (d["path"], str(index))), devices[0])
        return f"{chosen['name']}\n{self.driver.dump_device_info(chosen['device_id'])}"

    def _staging(self, size_bytes: int) -> Any:
        """Host memory that a GPU can copy to and from. Its own cannot be mapped."""
        kind, usage = self.rt.MemoryType, self.rt.BufferUsage
        return self.device.allocator.allocate_buffer(
            int(kind.HOST_LOCAL) | int(kind.DEVICE_VISIBLE), int(usage.TRANSFER) | int(usage.MAPPING_SCOPED), size_bytes
        )

    def _copy(self, source: Any, target: Any) -> None:
        done = self.rt.HalFence.create_at(self.device.create_semaphore(0), 1)
        self.device.queue_copy(source, target, self.rt.HalFence(0), done)
        done.wait()

    def _clear(self, buffer: Any, size_bytes: int) -> None:
        zeros = self._staging(size_bytes) if self.is_gpu else buffer
        zeros.fill_zero(0, size_bytes)
        if self.is_gpu:
            self._copy(zeros, buffer)

    def _upload(self, value: dict[str, Any], blob: bytes) -> Any:
        if "number" in value:
            return value["number"]
        rt = self.rt
        # Raw bytes, because the bindings know no bf16.
        buffer = self.device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.device, np.frombuffer(blob, np.uint8)
        )
        return rt.HalBufferView(buffer, value["shape"], getattr(rt.HalElementType, ELEMENT_TYPES[value["dtype"]]))

    def _list(self, items: Sequence[Any]) -> Any:
        arguments = self.rt.VmVariantList(len(items) + 2)
        for item in items:
            if isinstance(item, float):
                arguments.push_float(item)
            elif isinstance(item, int):
                arguments.push_int(item)
            else:
                arguments.push_ref(item)
        return arguments

    def _items(self, results: Any) -> list[Any]:
        items = (results.get_variant(index) for index in range(len(results)))
        return [item if isinstance(item, int | float) else item.deref(self.rt.HalBufferView) for item in items]

    def _download(self, item: Any) -> tuple[dict[str, Any], Any]:
        """The bytes are the device's own, and last as long as the item."""
        if isinstance(item, int | float):
            return {"number": item}, b""
        element_type = self.rt.HalElementType(item.element_type).name.replace("SINT", "INT")
        dtype = DTYPE_OF_ELEMENT.get(element_type)
        if dtype is None:
            raise TypeError(f"outputs of type {element_type} are not supported")
        memory = item
        if self.is_gpu and item.byte_length:
            self._copy(item.get_buffer(), memory := self._staging(item.get_buffer().byte_length()))
        data = memory.map().asarray([item.byte_length], np.dtype(np.uint8)) if item.byte_length else b""
        return {"dtype": dtype, "shape": item.shape}, data


class KernelWorker(Worker):
    """Holds many input sets and subjects, under the keys that the client gives them."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[list[dict[str, Any]], list[bytes]]] = {}
        self.arguments: dict[tuple[str, str], list[Any]] = {}  # input sets in a library's own form, with their copies
        self.modules: dict[str, tuple[Any, Any]] = {}
        self.peers: dict[str, Any] = {}
        self.turn = 0
        self.evictor: Any = None

    def start(self, driver: str, threads: int, cache_bytes: int) -> Reply:
        self.threads, self.cache_bytes = threads, cache_bytes
        return self.open_device(driver, threads, [], torq_allocator="dmabuf")

    def put(self, *blobs: bytes, key: str, values: list[dict[str, Any]]) -> Reply:
        self.inputs[key] = values, list(blobs)
        return {}, []

    def load(self, module: bytes, key: str) -> Reply:
        loaded = self.rt.VmModule.copy_buffer(self.instance, module)
        self.modules[key] = self.rt.VmContext(self.instance, modules=[self.hal, loaded]), loaded
        return {}, []

    def load_peer(self, model: bytes, key: str, transposed: list[bool]) -> Reply:
        self.peers[key] = onnx_session(model, self.threads) if model else transposed
        return {}, []

    def drop(self, keys: list[str]) -> Reply:
        for key in keys:
            for table in (self.inputs, self.modules, self.peers):
                table.pop(key, None)
        self.arguments = {pair: copies for pair, copies in self.arguments.items() if not set(pair) & set(keys)}
        return {}, []

    def call(self, key: str, function: str, inputs: str) -> Reply:
        """Runs once, and returns the outputs."""
        # A function may write its result over an argument, so each check gets its own.
        self.arguments.pop(("", inputs), None)
        call = self._calls(key, function, inputs, cold=False)[0]
        start = time.perf_counter_ns()
        results = call()
        elapsed_ns = time.perf_counter_ns() - start
        if key in self.peers:
            outputs = [({"dtype": "f32", "shape": results.shape}, results.tobytes())]
            wait_until_idle()
        else:
            items = self._items(results)
            outputs = [(value, bytes(data)) for value, data in map(self._download, items)]
            # The next call may get this memory. A kernel that skips a tile must not find the right answer there.
            for item, (_, data) in zip(items, outputs, strict=True):
                if data:
                    self._clear(item.get_buffer(), len(data))
            del self.arguments["", inputs]
        return {"elapsed_ns": elapsed_ns, "values": [value for value, _ in outputs]}, [blob for _, blob in outputs]

    def measure(self, key: str, function: str, inputs: str, duration_ns: int, warm_up: bool, cold: bool) -> Reply:
        """Times one call after another, until they add up to `duration_ns` or more.

        A synchronous function returns only once the device has finished, so the clock covers a GPU's work too.
        """
        calls = self._calls(key, function, inputs, cold)
        samples: list[int] = []
        cpu_ns = 0
        clock, cpu_clock = time.perf_counter_ns, time.process_time_ns
        if warm_up:
            self._next(calls, cold)()
        end = clock() + duration_ns
        while not samples or clock() < end:
            call = self._next(calls, cold)
            cpu_start, start = cpu_clock(), clock()
            call()
            samples.append(clock() - start)
            cpu_ns += cpu_clock() - cpu_start
        if key in self.peers:
            wait_until_idle()
        return {"samples_ns": samples, "cpu_ns": cpu_ns}, []

    def _next(self, calls: list[Call], cold: bool) -> Call:
        """For cold operands: each copy is used once, and then the caches are filled with something else."""
        self.turn += 1
        if cold and self.turn % len(calls) == 0:
            if self.evictor is None:
                self.evictor = np.ones(self.cache_bytes // 4, np.int64)
            self.evictor[::8] += 1
        return calls[self.turn % len(calls)]

    def _calls(self, key: str, function: str, inputs: str, cold: bool) -> list[Call]:
        values, blobs = self.inputs[inputs]
        peer = self.peers.get(key)
        prepare: Callable[[], Any]
        count = min(MAX_COLD_COPIES, 1 + 2 * self.cache_bytes // max(1, sum(map(len, blobs)))) if cold else 1
        if peer is None:
            context, module = self.modules[key]
            entry, new_list = module.lookup_function(function), self.rt.VmVariantList

            def run(arguments: Any) -> Any:
                results = new_list(1)
                context.invoke(entry, arguments, results)
                return results

            def prepare() -> Any:
                return self._list(list(map(self._upload, values, blobs)))
        else:
            if not isinstance(peer, list):
                count = 1  # ONNX Runtime keeps its own copy of the weights, which only eviction makes cold

            def run(arguments: Any) -> Any:
                return arguments()

            def prepare() -> Any:
                return self._peer_call(peer, [array.copy() for array in map(as_array, values, blobs)])

        copies = self.arguments.setdefault(("" if peer is None else key, inputs), [])
        copies.extend(prepare() for _ in range(count - len(copies)))
        return [partial(run, copy) for copy in copies[:count]]

    def _peer_call(self, peer: Any, arrays: list[Any]) -> Call:
        if isinstance(peer, list):
            lhs, rhs = (array.swapaxes(-1, -2) if flip else array for array, flip in zip(arrays, peer, strict=True))
            return partial(np.matmul, lhs, rhs, out=np.matmul(lhs, rhs))
        output = peer.run(None, {"input": arrays[0]})[0]
        binding = peer.io_binding()
        binding.bind_cpu_input("input", arrays[0])
        binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)

        def run(keep_alive: Any = arrays) -> Any:
            peer.run_with_iobinding(binding)
            return output

        return run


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


JOBS = {"kernels": KernelWorker, "model": ModelWorker}


def end_with_connection(clean_up: Callable[[], None]) -> None:
    """On another machine we are no child of the driver, and a kernel that hangs would never see its input close."""
    closed = select.poll()
    closed.register(0, getattr(select, "POLLRDHUP", 0))  # a hang-up is reported unasked
    closed.poll()
    time.sleep(GRACE_S)
    clean_up()
    os._exit(1)


def serve(worker: Any, remote: bool = False) -> None:
    clean_up = getattr(worker, "close", lambda: None)
    if sys.platform == "linux" and isinstance(worker, Worker):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    if remote:
        faulthandler.enable()
        threading.Thread(target=end_with_connection, args=[clean_up], daemon=True).start()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    gc.disable()  # a collection would land in some sample
    try:
        while line := requests.readline():
            request = json.loads(line)
            blobs = [requests.read(size) for size in request.pop("sizes")]
            try:
                send(replies, *getattr(worker, request.pop("op"))(*blobs, **request))
                del blobs
            except Exception as error:
                send(replies, {"error": f"{error}" or type(error).__name__})
                break
    finally:
        clean_up()


if __name__ == "__main__":
    serve(JOBS[sys.argv[1]]())

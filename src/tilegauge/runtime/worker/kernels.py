"""The job that checks and times many small modules, and their peers."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilegauge.runtime.worker.runtime import Call, Reply, Worker, as_array, onnx_session, wait_until_idle

MAX_COLD_COPIES = 2048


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

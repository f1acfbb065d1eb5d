"""Loads modules, calls them and times them, in a process of its own.

This file is a script that needs only NumPy and IREE's runtime: it imports nothing of tilegauge, so any interpreter
can run it. A message, in either direction, is one line of JSON followed by the byte strings whose lengths its
`sizes` lists. A request names a method of `Worker` in `op`. A reply that has `error` ends the conversation.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

Call = Callable[[], Any]
Reply = tuple[dict[str, Any], list[bytes]]

ELEMENT_TYPES = {
    "f64": "FLOAT_64",
    "f32": "FLOAT_32",
    "f16": "FLOAT_16",
    "bf16": "BFLOAT_16",
    "i1": "BOOL_8",
    **{f"i{bits}": f"INT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
}
MAX_COLD_COPIES = 2048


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


class Worker:
    """Holds input sets and subjects under the keys that the client gives them."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[list[dict[str, Any]], list[bytes]]] = {}
        self.arguments: dict[tuple[str, str], list[Any]] = {}  # input sets in a library's own form, with their copies
        self.modules: dict[str, tuple[Any, Any]] = {}
        self.peers: dict[str, Any] = {}
        self.turn = 0

    def start(self, threads: int, cache_bytes: int) -> Reply:
        import iree.runtime as rt

        self.rt, self.threads, self.cache_bytes = rt, threads, cache_bytes
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        self.instance = rt.VmInstance()
        self.device = rt.get_device("local-task")
        self.hal = rt.create_hal_module(self.instance, self.device)
        self.evictor: Any = None
        return {}, []

    def put(self, *blobs: bytes, key: str, values: list[dict[str, Any]]) -> Reply:
        self.inputs[key] = values, list(blobs)
        return {}, []

    def load(self, module: bytes, key: str) -> Reply:
        loaded = self.rt.VmModule.copy_buffer(self.instance, module)
        self.modules[key] = self.rt.VmContext(self.instance, modules=[self.hal, loaded]), loaded
        return {}, []

    def load_peer(self, model: bytes, key: str, transposed: list[bool]) -> Reply:
        if not model:
            self.peers[key] = transposed
            return {}, []
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        self.peers[key] = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return {}, []

    def drop(self, keys: list[str]) -> Reply:
        for key in keys:
            for table in (self.inputs, self.modules, self.peers):
                table.pop(key, None)
        self.arguments = {pair: copies for pair, copies in self.arguments.items() if not set(pair) & set(keys)}
        return {}, []

    def call(self, key: str, function: str, inputs: str) -> Reply:
        """Runs once, and returns the outputs."""
        call = self._calls(key, function, inputs, cold=False)[0]
        start = time.perf_counter_ns()
        results = call()
        elapsed_ns = time.perf_counter_ns() - start
        if key in self.peers:
            outputs = [({"dtype": "f32", "shape": results.shape}, results.tobytes())]
            wait_until_idle()
        else:
            outputs = [self._output(results, index) for index in range(len(results))]
        return {"elapsed_ns": elapsed_ns, "values": [value for value, _ in outputs]}, [blob for _, blob in outputs]

    def measure(self, key: str, function: str, inputs: str, duration_ns: int, warm_up: bool, cold: bool) -> Reply:
        """Times one call after another, until they add up to `duration_ns` or more."""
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
                return self._iree_arguments(values, blobs)
        else:
            if not isinstance(peer, list):
                count = 1  # ONNX Runtime keeps its own copy of the weights, which only eviction makes cold

            def run(arguments: Any) -> Any:
                return arguments()

            def prepare() -> Any:
                arrays = [
                    np.frombuffer(blob, np.float32).reshape(value["shape"])
                    for value, blob in zip(values, blobs, strict=True)
                ]
                return self._peer_call(peer, [array.copy() for array in arrays])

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

    def _iree_arguments(self, values: list[dict[str, Any]], blobs: list[bytes]) -> Any:
        rt = self.rt
        arguments = rt.VmVariantList(len(values))
        for value, blob in zip(values, blobs, strict=True):
            if "number" in value:
                (arguments.push_float if isinstance(value["number"], float) else arguments.push_int)(value["number"])
                continue
            # Raw bytes, because the bindings know no bf16.
            buffer = self.device.allocator.allocate_buffer_copy(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.device, np.frombuffer(blob, np.uint8)
            )
            element_type = getattr(rt.HalElementType, ELEMENT_TYPES[value["dtype"]])
            arguments.push_ref(rt.HalBufferView(buffer, value["shape"], element_type))
        return arguments

    def _output(self, results: Any, index: int) -> tuple[dict[str, Any], bytes]:
        item = results.get_variant(index)
        if isinstance(item, int | float):
            return {"number": item}, b""
        view = results.get_as_object(index, self.rt.HalBufferView)
        element_type = self.rt.HalElementType(view.element_type).name.replace("SINT", "INT")
        dtype = {name: dtype for dtype, name in ELEMENT_TYPES.items()}[element_type]
        data = b""
        if view.byte_length:
            data = view.map().asarray([view.byte_length], np.dtype(np.uint8)).tobytes()
            # The next call may get this memory. A kernel that skips a tile must not find the right answer there.
            view.get_buffer().fill_zero(0, view.byte_length)
        return {"dtype": dtype, "shape": view.shape}, data


def serve() -> None:
    if sys.platform == "linux":
        # A kernel that hangs would never see its input close.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    gc.disable()  # a collection would land in some sample
    worker = Worker()
    while line := requests.readline():
        request = json.loads(line)
        blobs = [requests.read(size) for size in request.pop("sizes")]
        try:
            send(replies, *getattr(worker, request.pop("op"))(*blobs, **request))
        except Exception as error:
            send(replies, {"error": f"{error}" or type(error).__name__})
            break
    os._exit(0)  # the bindings report leaks at a normal exit


if __name__ == "__main__":
    serve()

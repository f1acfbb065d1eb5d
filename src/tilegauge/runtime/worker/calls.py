"""The job that loads, calls and times modules and their peers."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from typing import Any, TypedDict

import numpy as np

from tilegauge.core.cache_layout import CACHE_ATTRIBUTE
from tilegauge.runtime.worker.feeding import Feeder
from tilegauge.runtime.worker.frameworks import FRAMEWORKS
from tilegauge.runtime.worker.meters import (
    DeviceMemory,
    device_facts,
    forget_memory_peak,
    measure_roofs,
    memory_now,
    npu_busy_ns,
    watch_memory,
)
from tilegauge.runtime.worker.peers import (
    beside_its_weights,
    gpu_libraries,
    numpy_matmul,
    onnx_model,
    onnx_model_on,
    onnx_node_times,
    onnx_op,
    onnx_session,
)
from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import (
    Call,
    HalDevice,
    Refusal,
    Value,
    as_array,
    as_value,
    bindings,
    mapped,
    parameter_indices,
    wait_until_idle,
)
from tilegauge.runtime.worker.torch_ops import Replayed, downloaded, prepared

_MOST_COLD_COPIES = 2048


class HeldCallee(TypedDict):
    """What a request calls, and how."""

    key: str  # of the module or the peer
    function: str
    cases: list[str]  # the keys of their inputs
    fed_back: Sequence[Sequence[int]]  # pairs of an output and the input that it becomes
    device_io: bool  # otherwise each call copies its inputs to the device, and its outputs back
    changed_inputs: Sequence[int]  # those that a call writes to
    has_state: bool


def time_calls(
    calls: Iterator[Call], duration_ns: int, most: int | None = None, cases: int = 1, reset: Call | None = None
) -> dict[str, Any]:
    """Times one call after another, until `duration_ns` has passed and each of the cases has had as many.

    A call returns only once the device has finished, so the clock covers a GPU's work too. A state can run out, as a
    cache does when it is full. A call that is refused then does not count, and `reset` starts the state again.
    """
    samples: list[int] = []
    is_reset = False
    clock, cpu_clock = time.perf_counter_ns, time.process_time_ns
    cpu_ns, npu_start, end = 0, npu_busy_ns(), clock() + duration_ns
    while len(samples) != most and (not samples or len(samples) % cases or clock() < end):
        call = next(calls)
        cpu_start, start = cpu_clock(), clock()
        try:
            call()
        except Refusal:
            if is_reset or not reset:
                raise
            reset()
            is_reset = True
            continue
        samples.append(clock() - start)
        cpu_ns += cpu_clock() - cpu_start
        is_reset = False
    npu_end = npu_busy_ns()
    npu_ns = None if npu_start is None or npu_end is None else npu_end - npu_start
    return {"samples_ns": samples, "cpu_ns": cpu_ns, "npu_ns": npu_ns}


def _model_call(prepare: Callable[[list[Any]], Call], arrays: list[Any], changed_inputs: Sequence[int]) -> Call:
    """Prepares a framework's call, which gives the inputs that it changes after its outputs."""
    run, changed = prepare(arrays), [arrays[at] for at in changed_inputs]

    def call() -> list[Any]:
        try:
            return [*run(), *changed]
        except Exception as error:  # each framework has its own
            raise Refusal(f"{error}" or type(error).__name__) from error

    return call


class Worker:
    """Holds inputs, modules and peers under the keys that the client gives them. Each public method is a request."""

    def __init__(self, threads: int, cache_bytes: int, cold: bool, dedicated: bool) -> None:
        self._threads, self._cache_bytes, self._cold, self._dedicated = threads, cache_bytes, cold, dedicated
        self._inputs: dict[str, list[Value]] = {}
        self._modules: dict[str, LoadedModule] = {}
        self._peers: dict[str, partial[Call]] = {}
        self._resets: dict[str, Call] = {}  # each gives a module or a peer its first state again
        self._torch_ops: dict[str, Replayed] = {}
        # By the case, each with the copies that cold timing needs. All modules share a case's arguments.
        self._arguments: dict[str, list[list[Any]]] = {}
        self._peer_calls: dict[tuple[str, str], list[Call]] = {}
        self._parameters: dict[object, dict[str, Any]] = {}  # those that were mapped last
        self._cold_calls = 0
        self._evictor: Any = None

    def open_device(self, driver: str, flags: list[str], torq_allocator: str) -> dict[str, Any]:
        bindings()  # their memory counts as the interpreter's
        self._interpreter_memory = memory_now()
        self._device = HalDevice(driver, self._threads, flags, torq_allocator)
        allocator = self._device.device.allocator
        self._device_memory = DeviceMemory(lambda: allocator.statistics if allocator.has_statistics else {})
        return device_facts(self._device, driver)

    def gpu_libraries(self, card: str) -> list[str]:
        return gpu_libraries(card)

    def put(self, key: str, values: list[Value], upload_only: bool) -> None:
        """With `upload_only` the device gets the one copy, so that the process' memory is the model's."""
        if upload_only:
            self._arguments[key] = [list(map(self._device.upload, values))]
        self._inputs[key] = [] if upload_only else values

    def exports(self, path: str) -> dict[str, tuple[str, bool, str]]:
        module = self._device.module(mapped(path))
        functions = [module.lookup_function(name) for name in module.function_names if not name.startswith("__")]
        # The calling convention, which tells of a function without arguments, shows only in the repr.
        return {
            f.name: (
                f.reflection.get("iree.abi.declaration", ""),
                "(0v_" in repr(f),
                f.reflection.get(CACHE_ATTRIBUTE, ""),
            )
            for f in functions
        }

    def load(self, key: str, path: str, parameters: list[list[str]]) -> int:
        """Returns the nanoseconds that it took."""
        forget_memory_peak()  # it holds the inputs as they arrived
        start = time.perf_counter_ns()
        self._modules[key] = self._loaded(path, parameters)
        self._resets[key] = self._modules[key].reset
        self._device_memory.loaded()
        return time.perf_counter_ns() - start

    def _loaded(self, path: str, parameters: list[list[str]], on_trace: Any = None) -> LoadedModule:
        files = tuple((scope, file, os.stat(file).st_mtime_ns) for scope, file in parameters)
        if files and files not in self._parameters:  # the builds of a model share one mapping of them
            self._parameters = {files: parameter_indices(parameters)}
        return LoadedModule(self._device, mapped(path), self._parameters.get(files, {}), on_trace)

    def reset(self, key: str) -> None:
        if key in self._resets:
            self._resets[key]()

    def trace(
        self, path: str, parameters: list[list[str]], function: str, values: list[Value], skipped: list[str]
    ) -> dict[str, Value]:
        """Calls a module once, and returns the first tensor that it traces under each key that is not `skipped`."""
        traced: dict[str, Value] = {}

        def keep(key: str, items: list[Any]) -> None:
            if key not in traced and key not in skipped:
                value = self._device.download(items[0])
                traced[key] = {**value, "data": bytes(value["data"])}

        module = self._loaded(path, parameters, keep)
        module.call(module.route(function), list(map(self._device.upload, values)))
        return traced

    def load_torch_op(self, key: str, name: str, options: dict[str, Any], values: list[Value]) -> None:
        self._torch_ops[key] = Replayed(prepared(name, options, values))

    def load_op(self, key: str, model: bytes | None, transposed: list[bool]) -> None:
        """`model` is one op for ONNX Runtime. Without it, NumPy multiplies."""
        if model:
            self._peers[key] = partial(onnx_op, onnx_session(model, self._threads))
        else:
            self._peers[key] = partial(numpy_matmul, transposed)

    def load_model(
        self,
        key: str,
        path: str,
        weights: dict[str, str],
        inputs: list[str],
        is_optimized: bool,
        has_exact_sums: bool,
        constants: dict[str, Value],
        provider: str,
    ) -> None:
        """`weights` has the path of each file that the ONNX model names. `constants` replace its own."""
        arrays = {name: as_array(value) for name, value in constants.items()}
        with beside_its_weights(path, weights) as arranged:
            session = onnx_session(arranged, self._threads, is_optimized, has_exact_sums, arrays, provider)
        if provider.startswith("CPU"):
            self._peers[key] = partial(onnx_model, session, inputs)
        else:
            self._peers[key] = partial(onnx_model_on, "cuda", session, inputs)

    def node_times(
        self, path: str, weights: dict[str, str], inputs: dict[str, Value], calls: int
    ) -> tuple[bytes, dict[str, float]]:
        arrays = {name: as_array(value) for name, value in inputs.items()}
        with beside_its_weights(path, weights) as arranged:
            return onnx_node_times(arranged, self._threads, arrays, calls)

    def load_in_framework(self, key: str, path: str, framework: str, is_optimized: bool) -> None:
        model = FRAMEWORKS[framework](path, self._threads, is_optimized)
        self._peers[key], self._resets[key] = partial(model.prepare), model.reset

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            for table in (self._inputs, self._arguments, self._modules, self._peers, self._resets, self._torch_ops):
                table.pop(key, None)
        self._peer_calls = {pair: calls for pair, calls in self._peer_calls.items() if not set(pair) & set(keys)}

    def call(self, callee: HeldCallee) -> tuple[list[Value], dict[str, Any]]:
        """Calls it once on its first case, and returns the outputs, with the inputs that it changed, and the time."""
        if op := self._torch_ops.get(callee["key"]):
            return [downloaded(op.call())], op.measure(0)
        case, results = callee["cases"][0], []
        is_peer = callee["key"] in self._peers
        # A shared process must keep each check from what others left, and a function may write over an argument.
        isolated = not (is_peer or self._dedicated or callee["fed_back"])
        if isolated:
            self._arguments.pop(case, None)
        # A module that we did not build may have a state that nobody knows of, so its answers come from one context.
        (call,) = self._calls({**callee, "has_state": True}, case, copies=1)
        with nullcontext() if is_peer else self._device_memory.one_call():
            block = time_calls(iter([lambda: results.append(call())]), 0, most=1)
        if is_peer:
            wait_until_idle()
            return [as_value(x.numpy() if hasattr(x, "numpy") else x) for x in results[0]], block
        items = self._device.items(results[0])
        items += [self._arguments[case][0][at] for at in callee["changed_inputs"]]
        outputs = list(map(self._device.download, items))
        if isolated and not callee["has_state"]:  # an output may be the state itself
            # The next call may get this memory. A dispatch that skips a tile must not find the right answer there.
            arrays = [(item, output) for item, output in zip(items, outputs, strict=True) if isinstance(output, dict)]
            for _, output in arrays:
                output["data"] = bytes(output["data"])
            for item, output in arrays:
                if output["data"]:
                    self._device.clear(item.get_buffer(), len(output["data"]))
            del self._arguments[case]
        return outputs, block

    def measure(self, callee: HeldCallee, duration_ns: int, warm_up: bool, most: int | None) -> dict[str, Any]:
        if op := self._torch_ops.get(callee["key"]):
            return op.measure(duration_ns)
        time_for, is_peer = self._timer(callee), callee["key"] in self._peers
        if warm_up:
            time_for(0, 1)
        block = time_for(duration_ns, most, len(callee["cases"]))
        if is_peer:
            wait_until_idle()
        return {**block, "is_pinned": not is_peer and self._device.is_pinned}

    def generate(self, callee: HeldCallee, steps: list[list[Value | None]]) -> list[int]:
        """Returns the time of each step as a session makes it, with its copies. An input that is None is kept."""
        prepare, samples = self._peers.get(callee["key"]), []
        kept: dict[int, Any] = {}

        def in_peer(given: dict[int, Value]) -> None:
            assert prepare
            kept.update({at: as_array(value) for at, value in given.items()})
            outputs = prepare([kept[at] for at in range(len(kept))])()
            kept.update({input: outputs[output] for output, input in callee["fed_back"]})

        def in_module(feeder: Feeder, given: dict[int, Value]) -> None:
            outputs = feeder.call({at: self._device.upload(value) for at, value in given.items()})
            self._copy_out(outputs, [*callee["fed_back"], *feeder.passed_on])

        call: Callable[[dict[int, Value]], None] = in_peer
        if not prepare:
            module = self._modules[callee["key"]]
            call = partial(in_module, Feeder(module, callee["function"], callee["fed_back"], callee["has_state"]))
        for values in steps:
            start = time.perf_counter_ns()
            call({at: value for at, value in enumerate(values) if value is not None})
            samples.append(time.perf_counter_ns() - start)
        if prepare:
            wait_until_idle()
        return samples

    def memory(self, callee: HeldCallee) -> dict[str, Any]:
        memory = watch_memory(partial(self._timer(callee), 50_000_000), self._interpreter_memory)
        # Some allocators, such as Torq's dmabuf one, count nothing.
        device_bytes = self._device_memory.call_peak_bytes if self._device.is_gpu else self._device_memory.count("peak")
        return {**memory, "device_peak_bytes": device_bytes or None}

    def roofs(self) -> dict[str, float]:
        return measure_roofs(self._cache_bytes, lambda call: min(time_calls(cycle([call]), 40_000_000)["samples_ns"]))

    def _timer(self, callee: HeldCallee) -> Callable[..., dict[str, Any]]:
        """Returns `time_calls` for the callee's calls."""
        reset = partial(self.reset, callee["key"]) if callee["has_state"] else None
        return partial(time_calls, self._rotation(callee), reset=reset)

    def _rotation(self, callee: HeldCallee) -> Iterator[Call]:
        """The calls to time, without end: one case after another."""
        if callee["changed_inputs"] or callee["has_state"]:
            # Each is prepared in its turn, with the case's own inputs and the state as it then is.
            return (self._calls(callee, case, copies=1)[0] for case in cycle(callee["cases"]))
        if not self._cold:
            return cycle([self._calls(callee, case, copies=1)[0] for case in callee["cases"]])
        values = [value for case in callee["cases"] for value in self._inputs[case]]
        size_bytes = sum(len(value["data"]) for value in values if isinstance(value, dict))
        copies = min(_MOST_COLD_COPIES, 1 + 2 * self._cache_bytes // max(1, size_bytes))
        by_case = [self._calls(callee, case, copies) for case in callee["cases"]]
        return self._cold_rotation([call for calls in zip(*by_case, strict=True) for call in calls])

    def _cold_rotation(self, calls: list[Call]) -> Iterator[Call]:
        """Each copy of the operands is used once, and then the caches are filled with something else."""
        while True:
            self._cold_calls += 1
            if self._cold_calls % len(calls) == 0:
                if self._evictor is None:
                    self._evictor = np.ones(self._cache_bytes // 4, np.int64)
                self._evictor[::8] += 1
            yield calls[self._cold_calls % len(calls)]

    def _calls(self, callee: HeldCallee, case: str, copies: int) -> list[Call]:
        """One call for each copy of the case's inputs."""
        values = self._inputs[case]
        if prepare := self._peers.get(callee["key"]):
            if prepare.func is not numpy_matmul:
                copies = 1  # ONNX Runtime keeps its own copy of the weights, which only eviction makes cold
            calls = self._peer_calls.setdefault((callee["key"], case), [])
            if callee["changed_inputs"]:
                calls.clear()
            while len(calls) < copies:
                arrays = [as_array(value).copy() for value in values]
                is_op = prepare.func in (numpy_matmul, onnx_op)
                calls.append(prepare(arrays) if is_op else _model_call(prepare, arrays, callee["changed_inputs"]))
            return calls[:copies]
        arguments = self._arguments.setdefault(case, [])
        for at in set(callee["changed_inputs"]) - {input for _, input in callee["fed_back"]}:
            for items in arguments[:copies]:
                items[at] = self._device.upload(values[at])
        while len(arguments) < copies:
            arguments.append(list(map(self._device.upload, values)))
        return [self._module_call(callee, values, items) for items in arguments[:copies]]

    def _function(self, callee: HeldCallee, items: list[Any]) -> Callable[[list[Any]], Any]:
        module, shapes = self._modules[callee["key"]], [getattr(item, "shape", ()) for item in items]
        return partial(module.call, module.route(callee["function"], shapes, not callee["has_state"]))

    def _copy_out(self, outputs: list[Any], fed_back: Sequence[Sequence[int]]) -> None:
        """Copies the outputs that are not fed back to the host."""
        for index in set(range(len(outputs))) - {output for output, _ in fed_back}:
            if isinstance(output := self._device.download(outputs[index]), dict):
                bytes(output["data"])

    def _module_call(self, callee: HeldCallee, values: list[Value], items: list[Any]) -> Call:
        device, function = self._device, self._function(callee, items)
        if callee["device_io"] and not callee["fed_back"]:
            return partial(function, items)

        fed_inputs = {input for _, input in callee["fed_back"]}
        copied_in = [] if callee["device_io"] else [index for index in range(len(items)) if index not in fed_inputs]

        def call() -> Any:
            for index in copied_in:
                items[index] = device.upload(values[index])
            results = function(items)
            outputs = device.items(results)
            for source, input in callee["fed_back"]:
                items[input] = outputs[source]
            if not callee["device_io"]:
                self._copy_out(outputs, callee["fed_back"])
            return results

        return call

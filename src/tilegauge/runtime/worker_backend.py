"""Runs modules and peers in the worker."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np

from tilegauge.compiler.build import Binary
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.ir.types import numpy_dtype
from tilegauge.records.schema import MemoryFields, Roofs
from tilegauge.runtime.backend import SHADER_COMPILE_S, Burst, Callee, Export, Runtime, RuntimeFacts
from tilegauge.runtime.client import WorkerLost, WorkerProcess
from tilegauge.runtime.worker.calls import HeldCallee
from tilegauge.runtime.worker.frameworks import FRAMEWORKS
from tilegauge.runtime.worker.runtime import Value, as_array, as_value


def _decoded(value: Value) -> Array:
    if not isinstance(value, dict):
        return np.array(value)
    array: Array = as_array(value, numpy_dtype(value["dtype"]))
    return array


def _encoded(case: Case) -> list[Value]:
    return [x.item() if index in case.scalars else as_value(x) for index, x in enumerate(case.inputs)]


def _held_as(item: object) -> object:
    """The builds of one batch are functions of the same module, which is loaded once."""
    return item.path if isinstance(item, Binary) else item


class WorkerBackend(WorkerProcess):
    """Keeps what it has loaded, between requests. A request that fails, and is not refused, closes it."""

    def __init__(self, runtime: Runtime, unset: Sequence[str] = ()) -> None:
        options = {name: getattr(runtime, name) for name in ("threads", "cache_bytes", "cold", "dedicated")}
        super().__init__("calls", runtime.python, unset, **options)
        self._runtime = runtime
        self._device: RuntimeFacts | None = None
        self._keys: dict[object, str] = {}  # of the cases, modules and peers that the worker holds
        self._numbers = count()
        self._called: set[Binary | Peer] = set()

    def describe(self) -> RuntimeFacts:
        runtime = self._runtime
        self._device = self._device or self.request(
            "open_device", driver=runtime.driver, flags=list(runtime.flags), torq_allocator=runtime.torq_allocator
        )
        return self._device

    def exports(self, module: Path) -> dict[str, Export]:
        self.describe()
        exports = self.request("exports", path=self._runtime.placed(module)[0])
        return {name: Export(*fields) for name, fields in exports.items()}

    def _hold(self, op: str, item: object, **arguments: Any) -> Any:
        """Gives the worker a case, a module or a peer, under a new key."""
        key = self._keys[_held_as(item)] = str(next(self._numbers))
        return self.request(op, key=key, **arguments)

    def load(self, callee: Callee, cases: Sequence[Case]) -> int:
        """Returns the nanoseconds that a module took to load, if this loaded one."""
        executable = callee.executable
        if isinstance(executable, Binary):
            self.describe()
        upload_only = self._runtime.dedicated and callee.device_io and isinstance(executable, Binary)
        upload_only = upload_only and not callee.changed_inputs  # each call needs those afresh
        for case in cases:
            if case not in self._keys:
                self._hold("put", case, values=_encoded(case), upload_only=upload_only)
        if _held_as(executable) in self._keys:
            return 0
        if isinstance(executable, Binary):
            path, parameters = callee.placed(self._runtime)
            return int(self._hold("load", executable, path=path, parameters=parameters))
        self._load_peer(executable)
        return 0

    def gpu_libraries(self, card: str) -> list[str]:
        return cast(list[str], self.request("gpu_libraries", card=card))

    def _load_peer(self, peer: Peer) -> None:
        if peer.torch_op and peer.case:
            values = list(map(as_value, peer.case.inputs))
            self._hold("load_torch_op", peer, name=peer.torch_op, options=peer.options, values=values)
            return
        if not isinstance(peer.model, Path):
            self._hold("load_op", peer, model=peer.model, transposed=peer.transposed)
            return
        path, weights = self._placed(peer.model, peer.weights)
        if (framework := peer.label.partition(" ")[0]) in FRAMEWORKS:
            self._hold("load_in_framework", peer, path=path, framework=framework, is_optimized=peer.is_optimized)
            return
        signs = np.random.default_rng(0).choice
        moved = {name: x * (1 + peer.nudge * signs([-1, 1], x.shape)) for name, x in peer.vectors if peer.nudge}
        constants = {name: as_value(x.astype(np.float32)) for name, x in moved.items()}
        options = {"inputs": peer.input_names, "is_optimized": peer.is_optimized, "constants": constants}
        options |= {"has_exact_sums": peer.has_exact_sums, "provider": peer.provider}
        self._hold("load_model", peer, path=path, weights=weights, **options)

    def _placed(self, model: Path, weights: Sequence[tuple[str, Path]]) -> tuple[str, dict[str, str]]:
        path, *files = self._runtime.placed(model, *(file for _, file in weights))
        return path, {name: file for (name, _), file in zip(weights, files, strict=True)}

    def node_times(self, peer: Peer, case: Case, calls: int, timeout_s: float) -> tuple[bytes, dict[str, float]]:
        assert isinstance(peer.model, Path)
        path, weights = self._placed(peer.model, peer.weights)
        inputs = dict(zip(peer.input_names, map(as_value, case.inputs), strict=True))
        graph, times_ns = self.request("node_times", timeout_s, path=path, weights=weights, inputs=inputs, calls=calls)
        return bytes(graph), times_ns

    def _held(self, callee: Callee, cases: Sequence[Case]) -> HeldCallee:
        self.load(callee, cases)
        key, keys = self._keys[_held_as(callee.executable)], [self._keys[case] for case in cases]
        function = callee.executable.function if isinstance(callee.executable, Binary) else ""
        return HeldCallee(
            key=key,
            function=function,
            cases=keys,
            fed_back=callee.fed_back,
            device_io=callee.device_io,
            changed_inputs=callee.changed_inputs,
            has_state=callee.has_state,
        )

    def reset(self, callee: Callee) -> None:
        if key := self._keys.get(_held_as(callee.executable)):
            self.request("reset", key=key)

    def call(self, callee: Callee, case: Case, timeout_s: float) -> tuple[list[Array], Burst]:
        if self._runtime.is_gpu and callee.executable not in self._called:
            timeout_s += SHADER_COMPILE_S
        values, burst = self.request("call", timeout_s, callee=self._held(callee, [case]))
        self._called.add(callee.executable)
        return list(map(_decoded, values)), Burst(**burst)

    def measure(
        self, callee: Callee, cases: Sequence[Case], duration_ns: int, timeout_s: float, warm_up: bool, most: int | None
    ) -> Burst:
        if callee.executable not in self._called:
            self.call(callee, cases[0], timeout_s)  # a first call pages in the weights, and compiles shaders
        timeout_s = timeout_s * len(cases) + duration_ns / 1e9
        held = self._held(callee, cases)
        options = {"warm_up": warm_up, "most": most}
        return Burst(**self.request("measure", timeout_s, callee=held, duration_ns=duration_ns, **options))

    def generate(self, callee: Callee, first: Case, later: Sequence[Case], timeout_s: float) -> list[int]:
        kept = {input for _, input in callee.fed_back}
        kept |= {at for at, x in enumerate(first.inputs) if all(x is case.inputs[at] for case in later)}
        steps = [[None if at in kept else as_value(x) for at, x in enumerate(case.inputs)] for case in later]
        arguments = {"callee": self._held(callee, []), "steps": [list(map(as_value, first.inputs)), *steps]}
        return cast(list[int], self.request("generate", timeout_s * (1 + len(later)), **arguments))

    def trace(self, callee: Callee, case: Case, timeout_s: float, skipped: Sequence[str]) -> dict[str, Array]:
        assert isinstance(callee.executable, Binary)
        self.describe()
        path, parameters = callee.placed(self._runtime)
        call = {"function": callee.executable.function, "values": _encoded(case), "skipped": list(skipped)}
        traced = self.request("trace", timeout_s, path=path, parameters=parameters, **call)
        return {key: _decoded(value) for key, value in traced.items()}

    def memory(self, callee: Callee, cases: Sequence[Case], timeout_s: float) -> MemoryFields:
        return cast(MemoryFields, self.request("memory", timeout_s + 1, callee=self._held(callee, cases)))

    def roofs(self) -> Roofs:
        return cast(Roofs, self.request("roofs"))

    def keep_only(self, items: Collection[object]) -> None:
        items = [*items, *(item.overhead_binary for item in items if isinstance(item, Binary) and item.overhead_binary)]
        stale = [self._keys.pop(item) for item in self._keys.keys() - set(map(_held_as, items))]
        self._called = {executable for executable in self._called if _held_as(executable) in self._keys}
        if stale and not self.is_closed:
            with suppress(WorkerLost):
                self.request("drop", keys=stale)

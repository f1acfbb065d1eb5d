"""Runs modules and peers in the worker, which is restarted and refilled whenever a candidate kills it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np

from tilegauge.compiler.build import Binary
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.ir.types import DTYPES, dtype_of
from tilegauge.records.schema import MemoryFields, Roofs
from tilegauge.runtime.backend import (
    SETUP_TIMEOUT_S,
    SHADER_COMPILE_S,
    Block,
    Callee,
    Export,
    Runtime,
    RuntimeFacts,
)
from tilegauge.runtime.client import WorkerLost, WorkerProcess
from tilegauge.runtime.worker.calls import Target
from tilegauge.runtime.worker.runtime import Value


def _encoded(case: Case) -> list[Value]:
    return [
        {"number": array.item()} if index in case.scalars else {"dtype": dtype_of(array).name, "shape": array.shape}
        for index, array in enumerate(case.inputs)
    ]


def _decoded(value: Value, blob: bytearray) -> Array:
    if "number" in value:
        return np.array(value["number"])
    return np.frombuffer(blob, DTYPES[value["dtype"]].numpy).reshape(value["shape"])


def _held_as(item: object) -> object:
    """The builds of one batch are functions of the same module, which is loaded once."""
    return item.path if isinstance(item, Binary) else item


class WorkerBackend:
    """Keeps what it has loaded, from one request to the next."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._process: WorkerProcess | None = None
        self._configured = False
        self._facts: RuntimeFacts | None = None
        self._keys: dict[object, str] = {}  # of the cases, modules and peers that the worker holds
        self._numbers = count()
        self._called: set[Binary | Peer] = set()

    def launch(self) -> WorkerProcess:
        self._process = self._process or WorkerProcess("calls", self._runtime.threads, self._runtime.python)
        return self._process

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._configured, self._facts = None, False, None
        self._keys, self._called = {}, set()

    def _request(
        self, op: str, timeout_s: float, blobs: Sequence[bytes] = (), **fields: Any
    ) -> tuple[dict[str, Any], list[bytearray]]:
        try:
            if not self._configured:
                options = {
                    name: getattr(self._runtime, name) for name in ("threads", "cache_bytes", "cold", "dedicated")
                }
                self.launch().request("configure", SETUP_TIMEOUT_S, **options)
                self._configured = True
            return self.launch().request(op, timeout_s, blobs, **fields)
        except BaseException:
            self.close()
            raise

    def _set_up(self, op: str, blobs: Sequence[bytes] = (), **fields: Any) -> dict[str, Any]:
        return self._request(op, SETUP_TIMEOUT_S, blobs, **fields)[0]

    def describe(self) -> RuntimeFacts:
        if not self._facts:
            runtime = self._runtime
            reply = self._set_up(
                "open_device", driver=runtime.driver, flags=list(runtime.flags), torq_allocator=runtime.torq_allocator
            )
            self._facts = cast(RuntimeFacts, reply["facts"])
        return self._facts

    def exports(self, module: Path) -> dict[str, Export]:
        self.describe()
        reply = self._set_up("exports", path=self._runtime.placed(module)[0])
        return {name: Export(*fields) for name, fields in reply["exports"].items()}

    def _new_key(self, item: object) -> str:
        key = self._keys[_held_as(item)] = str(next(self._numbers))
        return key

    def load(self, callee: Callee, cases: Sequence[Case]) -> int:
        executable = callee.executable
        if isinstance(executable, Binary):
            self.describe()
        upload_only = self._runtime.dedicated and callee.device_io and isinstance(executable, Binary)
        for case in cases:
            if case not in self._keys:
                blobs = [array.tobytes() for array in case.inputs]
                self._set_up("put", blobs, key=self._new_key(case), values=_encoded(case), upload_only=upload_only)
        if _held_as(executable) in self._keys:
            return 0
        if isinstance(executable, Peer):
            return int(self._load_peer(executable)["load_ns"])
        path, parameters = callee.placed(self._runtime)
        return int(self._set_up("load", key=self._new_key(executable), path=path, parameters=parameters)["load_ns"])

    def _load_peer(self, peer: Peer) -> dict[str, Any]:
        path = self._runtime.placed(peer.model)[0] if isinstance(peer.model, Path) else ""
        blobs = [peer.model if isinstance(peer.model, bytes) else b""]
        key = self._new_key(peer)
        return self._set_up(
            "load_peer", blobs, key=key, path=path, input_names=peer.input_names, transposed=peer.transposed
        )

    def _target(self, callee: Callee, cases: Sequence[Case]) -> Target:
        self.load(callee, cases)
        return {
            "key": self._keys[_held_as(callee.executable)],
            "function": callee.executable.function if isinstance(callee.executable, Binary) else "",
            "cases": [self._keys[case] for case in cases],
            "fed_back": list(map(list, callee.fed_back)),
            "device_io": callee.device_io,
        }

    def call(self, callee: Callee, case: Case, timeout_s: float) -> tuple[list[Array], Block]:
        if self._runtime.is_gpu and callee.executable not in self._called:
            timeout_s += SHADER_COMPILE_S
        reply, blobs = self._request("call", timeout_s, target=self._target(callee, [case]))
        self._called.add(callee.executable)
        return list(map(_decoded, reply["values"], blobs)), Block(**reply["block"])

    def measure(
        self, callee: Callee, cases: Sequence[Case], duration_ns: int, timeout_s: float, warm_up: bool, most: int | None
    ) -> Block:
        if callee.executable not in self._called:
            self.call(callee, cases[0], timeout_s)  # a first call pages in the weights, and compiles shaders
        timeout_s = timeout_s * len(cases) + duration_ns / 1e9
        target = self._target(callee, cases)
        reply, _ = self._request(
            "measure", timeout_s, target=target, duration_ns=duration_ns, warm_up=warm_up, most=most
        )
        return Block(**reply["block"])

    def memory(self, callee: Callee, cases: Sequence[Case], timeout_s: float) -> MemoryFields:
        reply, _ = self._request("memory", timeout_s + 1, target=self._target(callee, cases))
        return cast(MemoryFields, reply["memory"])

    def roofs(self) -> Roofs:
        return cast(Roofs, self._set_up("roofs")["roofs"])

    def keep_only(self, items: Collection[object]) -> None:
        stale = [self._keys.pop(item) for item in self._keys.keys() - set(map(_held_as, items))]
        self._called = {executable for executable in self._called if _held_as(executable) in self._keys}
        if stale:
            with suppress(WorkerLost):
                self._set_up("drop", keys=stale)

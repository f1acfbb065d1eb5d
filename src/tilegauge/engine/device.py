"""The thing that runs binaries: a worker that is restarted, and refilled, whenever a candidate kills it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilegauge.core.build import Binary
from tilegauge.core.dtypes import DTYPES, dtype_of
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.problem import Array, Case, Peer
from tilegauge.engine.client import WorkerLost, WorkerProcess
from tilegauge.toolchain.install import INSTALL_HINT

Subject: TypeAlias = Binary | Peer
_SETUP_TIMEOUT_S = 300


@dataclass(frozen=True)
class Block:
    """Calls timed back to back."""

    samples_ns: list[int]
    cpu_ns: int
    npu_ns: int | None = None


def encode_values(arrays: Sequence[Array], scalars: Collection[int]) -> tuple[list[dict[str, Any]], list[bytes]]:
    values = [
        {"number": array.item()} if index in scalars else {"dtype": dtype_of(array).name, "shape": array.shape}
        for index, array in enumerate(arrays)
    ]
    return values, [array.tobytes() for array in arrays]


def decode_values(values: Sequence[dict[str, Any]], blobs: Sequence[bytearray]) -> list[Array]:
    return [
        np.array(value["number"])
        if "number" in value
        else np.frombuffer(blob, DTYPES[value["dtype"]].numpy).reshape(value["shape"])
        for value, blob in zip(values, blobs, strict=True)
    ]


def _key(item: Subject | Case) -> str:
    if isinstance(item, Case):
        return f"case {item.name}"
    return item.path.as_posix() if isinstance(item, Binary) else "peer"


class Device:
    """`call` and `measure` raise WorkerLost. Cases are known by name, so `keep_only([])` comes between problems."""

    def __init__(self, threads: int, cache_bytes: int, cold: bool) -> None:
        self._threads, self._cache_bytes, self._cold = threads, cache_bytes, cold
        self._worker: WorkerProcess | None = None
        self._started = False
        self._held: set[str] = set()

    def launch(self) -> WorkerProcess:
        """Returns at once, so the worker can import its libraries while something else goes on."""
        self._worker = self._worker or WorkerProcess("kernels", self._threads)
        return self._worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._started = None, False
        self._held.clear()

    def keep_only(self, items: Collection[Subject | Case]) -> None:
        if stale := self._held - set(map(_key, items)):
            self._held -= stale
            with suppress(WorkerLost):
                self._request("drop", _SETUP_TIMEOUT_S, keys=sorted(stale))

    def call(self, subject: Subject, case: Case, timeout_s: float) -> tuple[list[Array], int]:
        """The outputs of one call, and its time in nanoseconds."""
        reply, blobs = self._request("call", timeout_s, **self._prepare(subject, case))
        return decode_values(reply["values"], blobs), reply["elapsed_ns"]

    def measure(self, subject: Subject, case: Case, duration_ns: int, warm_up: bool, timeout_s: float) -> Block:
        fields: dict[str, Any] = {"duration_ns": duration_ns, "warm_up": warm_up, "cold": self._cold}
        reply, _ = self._request("measure", timeout_s + duration_ns / 1e9, **self._prepare(subject, case), **fields)
        return Block(reply["samples_ns"], reply["cpu_ns"])

    def _prepare(self, subject: Subject, case: Case) -> dict[str, Any]:
        if not self._started:
            try:
                self._request("start", _SETUP_TIMEOUT_S, threads=self._threads, cache_bytes=self._cache_bytes)
            except WorkerLost as lost:
                raise TilegaugeError(f"IREE's runtime does not start ({lost}); {INSTALL_HINT}") from lost
            self._started = True
        if _key(case) not in self._held:
            values, blobs = encode_values(case.inputs, case.scalars)
            self._request("put", _SETUP_TIMEOUT_S, blobs, key=_key(case), values=values)
        if _key(subject) not in self._held:
            if isinstance(subject, Binary):
                self._request("load", _SETUP_TIMEOUT_S, [read_whole(subject.path)], key=_key(subject))
            else:
                model = subject.onnx_model or b""
                self._request("load_peer", _SETUP_TIMEOUT_S, [model], key=_key(subject), transposed=subject.transposed)
        self._held |= {_key(case), _key(subject)}
        function = subject.function if isinstance(subject, Binary) else ""
        return {"key": _key(subject), "function": function, "inputs": _key(case)}

    def _request(
        self, op: str, timeout_s: float, blobs: Sequence[bytes] = (), **fields: Any
    ) -> tuple[dict[str, Any], list[bytearray]]:
        try:
            return self.launch().request(op, timeout_s, blobs, **fields)
        except BaseException:
            self.close()
            raise

"""The thing that runs binaries: a worker that is restarted, and refilled, whenever a candidate kills it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilegauge.compiler.build import Binary
from tilegauge.compiler.install import INSTALL_HINT
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import Settings, split_command
from tilegauge.ir.types import DTYPES, dtype_of
from tilegauge.runtime.board import is_remote
from tilegauge.runtime.client import WorkerLost, WorkerProcess
from tilegauge.runtime.tools import Tools
from tilegauge.runtime.worker.runtime import GPU_DRIVERS

Subject: TypeAlias = Binary | Peer
_SETUP_TIMEOUT_S = 300
_SHADER_COMPILE_S = 20  # a GPU's driver compiles a module's kernels during its first call
_TOOL_START_S = 5
_CURES = {
    "vulkan": "install a Vulkan driver (Debian's mesa-vulkan-drivers needs no GPU), or add --compile-only",
    "cuda": "it needs an NVIDIA GPU and its driver; without them, add --compile-only",
    "hip": "it needs an AMD GPU and ROCm; without them, add --compile-only",
    "torq": "give --python the interpreter of an environment that has torq-runtime and torq-compiler",
}


class NoDevice(TilegaugeError):
    """The runtime does not start, or cannot open the device."""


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


def _shader_key(item: Subject | Case) -> str:
    """A module holds several builds, whose shaders are each compiled when first called."""
    return f"{_key(item)} {item.function}" if isinstance(item, Binary) else _key(item)


def _per_launch(subject: Subject, samples_ns: Sequence[int], cpu_ns: int) -> Block:
    launches = subject.launches if isinstance(subject, Binary) else 1
    return Block([max(1, round(sample / launches)) for sample in samples_ns], cpu_ns // launches)


class Device:
    """`call` and `measure` raise WorkerLost. Cases are known by name, so `keep_only([])` comes between problems."""

    def __init__(
        self,
        threads: int,
        cache_bytes: int,
        cold: bool,
        driver: str = "local-task",
        python: Sequence[str] | None = None,
    ) -> None:
        self._threads, self._cache_bytes, self._cold = threads, cache_bytes, cold
        self._driver, self._python = driver, python
        self.is_gpu = driver in GPU_DRIVERS
        self._worker: WorkerProcess | None = None
        self._started: dict[str, Any] = {}
        self._held: set[str] = set()

    def launch(self) -> WorkerProcess:
        """Returns at once, so the worker can import its libraries while something else goes on."""
        self._worker = self._worker or WorkerProcess("kernels", self._threads, self._python)
        return self._worker

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._started = None, {}
        self._held.clear()

    @property
    def is_remote(self) -> bool:
        return is_remote(self._python)

    def describe(self) -> dict[str, Any]:
        """What `Runner.start` gives. Raises NoDevice."""
        return self._start()

    def _start(self) -> dict[str, Any]:
        if not self._started:
            fields: dict[str, Any] = {
                "driver": self._driver,
                "threads": self._threads,
                "cache_bytes": self._cache_bytes,
            }
            try:
                self._started, _ = self._request("start", _SETUP_TIMEOUT_S, **fields)
            except WorkerLost as lost:
                if self._driver in _CURES:
                    raise NoDevice(f"there is no {self._driver} device ({lost}); {_CURES[self._driver]}") from lost
                cure = "check --python" if self._python else INSTALL_HINT
                raise NoDevice(f"IREE's runtime does not start ({lost}); {cure}") from lost
        return self._started

    def keep_only(self, items: Collection[Subject | Case]) -> None:
        if stale := self._held - {key(item) for item in items for key in (_key, _shader_key)}:
            self._held -= stale
            with suppress(WorkerLost):
                self._request("drop", _SETUP_TIMEOUT_S, keys=sorted(stale))

    def call(self, subject: Subject, case: Case, timeout_s: float) -> tuple[list[Array], int]:
        """The outputs of one call, and its time in nanoseconds."""
        timeout_s += _SHADER_COMPILE_S * self._is_new_shader(subject)
        reply, blobs = self._request("call", timeout_s, **self._prepare(subject, case))
        return decode_values(reply["values"], blobs), reply["elapsed_ns"]

    def measure(self, subject: Subject, case: Case, duration_ns: int, warm_up: bool, timeout_s: float) -> Block:
        """Each sample is for one launch of the subject's kernels."""
        if self._is_new_shader(subject):
            self.call(subject, case, timeout_s)
        fields: dict[str, Any] = {"duration_ns": duration_ns, "warm_up": warm_up, "cold": self._cold}
        reply, _ = self._request("measure", timeout_s + duration_ns / 1e9, **self._prepare(subject, case), **fields)
        return _per_launch(subject, reply["samples_ns"], reply["cpu_ns"])

    def _is_new_shader(self, subject: Subject) -> bool:
        return self.is_gpu and isinstance(subject, Binary) and _shader_key(subject) not in self._held

    def _prepare(self, subject: Subject, case: Case) -> dict[str, Any]:
        self._start()
        if _key(case) not in self._held:
            values, blobs = encode_values(case.inputs, case.scalars)
            self._request("put", _SETUP_TIMEOUT_S, blobs, key=_key(case), values=values)
        if _key(subject) not in self._held:
            if isinstance(subject, Binary):
                self._request("load", _SETUP_TIMEOUT_S, [read_whole(subject.path)], key=_key(subject))
            else:
                model = subject.onnx_model or b""
                self._request("load_peer", _SETUP_TIMEOUT_S, [model], key=_key(subject), transposed=subject.transposed)
        self._held |= {_key(case), _key(subject), _shader_key(subject)}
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


class ToolDevice(Device):
    """Runs binaries with the programs in a folder. Only a peer still runs in the worker."""

    def __init__(self, threads: int, cache_bytes: int, driver: str, folder: Path) -> None:
        super().__init__(threads, cache_bytes, cold=False)
        self.is_gpu = driver in GPU_DRIVERS
        self._tools, self._tool_driver = Tools(folder, driver, threads), driver
        self._described: dict[str, Any] = {}

    def close(self) -> None:
        self._tools.close()
        super().close()

    def describe(self) -> dict[str, Any]:
        try:
            self._described = self._described or self._tools.describe()
        except WorkerLost as lost:
            cure = _CURES.get(self._tool_driver, "check --iree-bin-dir")
            raise NoDevice(f"that build opens no {self._tool_driver} device ({lost}); {cure}") from lost
        return self._described

    def keep_only(self, items: Collection[Subject | Case]) -> None:
        if not items:
            self._tools.close()
        super().keep_only(items)

    def _patience_s(self, timeout_s: float) -> float:
        return timeout_s + _TOOL_START_S + _SHADER_COMPILE_S * self.is_gpu

    def call(self, subject: Subject, case: Case, timeout_s: float) -> tuple[list[Array], int]:
        if not isinstance(subject, Binary):
            return super().call(subject, case, timeout_s)
        target, timeout_s = (subject.path, subject.function, case), self._patience_s(timeout_s)
        return self._tools.outputs(*target, timeout_s), self._tools.time(*target, 1, self.is_gpu, timeout_s)[0][0]

    def measure(self, subject: Subject, case: Case, duration_ns: int, warm_up: bool, timeout_s: float) -> Block:
        """Every process starts cold, so there is always a warm-up."""
        if not isinstance(subject, Binary):
            return super().measure(subject, case, duration_ns, warm_up, timeout_s)
        calls = self._tools.calls_in(duration_ns, subject.path, subject.function)
        times = self._tools.time(subject.path, subject.function, case, calls, True, self._patience_s(timeout_s))
        return _per_launch(subject, *times)


def open_device(settings: Settings, cache_bytes: int) -> Device:
    if settings.tools and settings.target != "torq":
        return ToolDevice(settings.threads, cache_bytes, settings.driver, settings.tools)
    return Device(settings.threads, cache_bytes, settings.cold, settings.driver, split_command(settings.python))

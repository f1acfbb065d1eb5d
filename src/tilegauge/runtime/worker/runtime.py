"""IREE's runtime, and the way of values into it and out, for both the worker and the loader."""

import math
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilegauge.core.machine import thread_flags

Call = Callable[[], Any]
Value = Any  # a number, or a dictionary of an array's `dtype`, `shape` and `data`

_SMALL_FLOATS = ("E4M3_FN", "E4M3_FNUZ", "E5M2", "E5M2_FNUZ")
# NumPy's name for each type, and the runtime's.
ELEMENT_TYPES = {
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"float8_{kind.replace('_', '').lower()}": f"FLOAT_8_{kind}" for kind in _SMALL_FLOATS},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
    **{f"{kind}{bits}": f"{kind.upper()}_{bits}" for kind in ("int", "uint") for bits in (4, 8, 16, 32, 64)},
    "bfloat16": "BFLOAT_16",
    "bool": "BOOL_8",
}
GPU_DRIVERS = ("vulkan", "cuda", "hip")
TORQ_DEVICE = "/sys/class/misc/torq"


class Refusal(Exception):
    """A module or a framework does not take a call's inputs. Unlike any other error, it leaves the worker sound."""


def refusal_reason(status: str) -> str:
    """Returns the message of the guard that failed, without IREE's source location and call stack."""
    found = re.search(r"guard: ([^;\n]*)", status) or re.search(r"INVALID_ARGUMENT; ([^;\n]*)", status)
    return found[1] if found else status.strip().partition("\n")[0][:200]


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


def runtime_release() -> str:
    packages = os.listdir(f"{os.path.dirname(bindings().__file__)}/../..")
    found = next(filter(re.compile(r"(iree_base|torq)_runtime-.*-info").match, packages), "unknown")
    return found.removeprefix("iree_base_runtime-").removesuffix(".dist-info")


def mapped(path: str | os.PathLike[str]) -> mmap.mmap:
    """Maps a module into memory. The runtime's own way to do that opens the file for writing."""
    with open(path, "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def parameter_indices(files: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Maps files of parameters, each given as its scope and its path. Returns an index for each scope."""
    indices: dict[str, Any] = {}
    for scope, path in files:
        indices.setdefault(scope, bindings().ParameterIndex()).load(path)
    return indices


def as_array(value: Value, dtype: Any = None) -> Any:
    """The reverse of `as_value`. A type that is not NumPy's own must be given as `dtype`."""
    data = np.frombuffer(value["data"], np.uint8)
    if value["dtype"].endswith("int4"):
        data = np.stack([data & 15, data >> 4], axis=-1).ravel()[: math.prod(value["shape"])]
    return data.view(dtype or value["dtype"]).reshape(value["shape"])


@cache  # NumPy takes microseconds to spell one, which a small model's call would feel
def _name_of(dtype: Any) -> str:
    return str(dtype.name)


def as_value(array: Any) -> Value:
    """Four-bit integers lie two to a byte, the first in its low half. IREE's tools still want a byte for each."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if _name_of(array.dtype).endswith("int4"):
        halves = np.pad(data & 15, (0, len(data)))
        data = halves[0::2] | halves[1::2] << 4
    return {"dtype": _name_of(array.dtype), "shape": array.shape, "data": data.data}


@cache
def element_type(dtype: Any) -> Any:
    """Returns the runtime's type for NumPy's, or for its name."""
    return getattr(bindings().HalElementType, ELEMENT_TYPES[str(dtype)])


@cache
def _dtype_of_element(code: int) -> str:
    wanted = bindings().HalElementType(code).name.replace("SINT", "INT")
    if not (dtypes := [dtype for dtype, name in ELEMENT_TYPES.items() if name == wanted]):
        raise TypeError(f"outputs of type {wanted} are not supported")
    return dtypes[0]


def takes_fences(entry: Any) -> bool:
    """The asynchronous function in a module from ONNX or PyTorch does, but declares nothing."""
    return bool(entry.reflection.get("iree.abi.model") == "coarse-fences" or entry.name.endswith("$async"))


def _thread_ids() -> set[int]:
    """Returns the ids of this process' threads, or none where the system does not list them."""
    return {int(path.name) for path in Path("/proc/self/task").glob("[0-9]*")}


def _schedule_of(thread: int) -> list[str]:
    """Returns a thread's state, and how often it has left its CPU. The list is empty if it has ended."""
    try:
        status = Path(f"/proc/self/task/{thread}/status").read_text(errors="replace")
    except OSError:
        return []
    return re.findall(r"^(?:State|\w+_ctxt_switches):\s*(\w+)", status, re.MULTILINE)


class HalDevice:
    """An open device, with threads of its own. An item is a number, or a buffer view on the device."""

    def __init__(self, driver: str, threads: int, flags: Sequence[str] = (), torq_allocator: str = "dmabuf") -> None:
        rt = self.rt = bindings()
        flags = [*thread_flags(threads, flags), *flags]
        if driver.partition("://")[0] not in rt.HalDriver.query():
            raise LookupError(f"no driver of that name; there are {', '.join(rt.HalDriver.query())}")
        if driver == "torq":
            # Asked for hardware that is not there, the runtime aborts.
            hardware = "astra_machina" if os.path.exists(TORQ_DEVICE) else "sim"
            self.flags = [f"--torq_hw_type={hardware}", f"--torq_device_allocator={torq_allocator}", *flags]
        else:
            self.flags = [flag for flag in flags if not flag.startswith("--torq_")]
        # Flags are the whole process', and last. So their lock lies where every folder's copy of this code finds it.
        with vars(rt).setdefault(f"_flags_lock_{os.getpid()}", threading.Lock()):
            rt.parse_flags("--task_topology_group_count=0", *self.flags)
            earlier_threads = _thread_ids()
            self.instance = rt.VmInstance()
            self.driver = rt.create_hal_driver(driver)
            self.device = self.driver.create_device_by_uri(driver)
            started_threads = _thread_ids() - earlier_threads
        self.is_gpu = driver.startswith(GPU_DRIVERS)
        self.workers = threads if driver.startswith("local-task") else 0
        self.thread_ids = started_threads if self.workers else set()
        self.is_pinned = bool(self.workers) and not any("_topology_group_count=" in flag for flag in flags)
        # After a guard has failed, only the workers' own states tell when they have let go of the caller's memory.
        can_wait = driver.startswith("local-sync") or bool(self.thread_ids)
        self.can_import = can_wait and hasattr(self.device.allocator, "import_host_allocation")  # from IREE 3.12 on
        self._no_fence = rt.HalFence(0)

    @cached_property
    def _inline_device(self) -> Any:
        """Runs dispatches on the caller's thread, in the same memory as a device with workers."""
        return self.rt.create_hal_driver("local-sync").create_default_device()

    def module(self, mapping: mmap.mmap) -> Any:
        return self.rt.VmModule.wrap_buffer(self.instance, mapping)

    def context(self, module: Any, parameters: dict[str, Any], on_trace: Any = None, is_inline: bool = False) -> Any:
        """Runs the module's initializers. `on_trace` gets the key and the items of each `flow.tensor.trace`."""
        providers = [index.create_provider(scope=scope) for scope, index in parameters.items()]
        modules = [self.rt.create_io_parameters_module(self.instance, *providers)] if providers else []
        tracing = {"debug_sink": self.rt.HalModuleDebugSink(on_trace)} if on_trace else {}
        hal = self.rt.create_hal_module(self.instance, self._inline_device if is_inline else self.device, **tracing)
        return self.rt.VmContext(self.instance, modules=[*modules, hal, module])

    def call(
        self,
        context: Any,
        entry: Any,
        items: Sequence[Any],
        has_fences: bool,
        poll: Callable[[Any], None] | None = None,
    ) -> Any:
        """Returns the function's list of results, once the device has finished. `poll` gets the semaphore of that."""
        arguments, results = self.rt.VmVariantList(len(items) + 2), self.rt.VmVariantList(1)
        for item in items:
            if isinstance(item, float):
                arguments.push_float(item)
            elif isinstance(item, int):
                arguments.push_int(item)
            else:
                arguments.push_ref(item)
        semaphore = self.device.create_semaphore(0) if has_fences else None
        if semaphore:
            arguments.push_ref(self._no_fence)
            arguments.push_ref(self.rt.HalFence.create_at(semaphore, 1))
        try:
            context.invoke(entry, arguments, results)
        except BaseException as error:
            if semaphore and len(results):  # an interrupt, which Python raises once the work is queued
                semaphore.wait(1)
            self._wait_for_workers()
            if isinstance(error, ValueError):  # IREE's invalid-argument status
                raise Refusal(f"{error}") from error
            raise
        if semaphore:
            try:
                if poll:
                    poll(semaphore)
            finally:  # even after an interrupt, since the device still reads the arguments
                semaphore.wait(1)
        return results

    def _wait_for_workers(self) -> None:
        """Waits for what a failed call has queued, which still reads its arguments. No fence tells when that ends.

        Nothing is left once all workers have slept at one moment, which two equal readings show.
        """
        threads, earlier = self.thread_ids - {thread.native_id for thread in threading.enumerate()}, None
        while (now := list(map(_schedule_of, threads))) != earlier:
            earlier = now
            if any(schedule and schedule[0] != "S" for schedule in now):
                earlier = None
                time.sleep(0.0002)

    def _staging(self, size_bytes: int) -> Any:
        """Host memory that a GPU can copy to and from. Its own cannot be mapped."""
        kind = int(self.rt.MemoryType.HOST_LOCAL) | int(self.rt.MemoryType.DEVICE_VISIBLE)
        usage = int(self.rt.BufferUsage.TRANSFER) | int(self.rt.BufferUsage.MAPPING_SCOPED)
        return self.device.allocator.allocate_buffer(kind, usage, size_bytes)

    def _copy(self, source: Any, target: Any) -> None:
        done = self.rt.HalFence.create_at(self.device.create_semaphore(0), 1)
        self.device.queue_copy(source, target, self._no_fence, done)
        done.wait()

    def clear(self, buffer: Any, size_bytes: int) -> None:
        zeros = self._staging(size_bytes) if self.is_gpu else buffer
        zeros.fill_zero(0, size_bytes)
        if self.is_gpu:
            self._copy(zeros, buffer)

    def upload(self, value: Value) -> Any:
        if isinstance(value, int | float):
            return value
        rt, data = self.rt, np.frombuffer(value["data"], np.uint8)  # raw bytes, because the bindings know no bf16
        kind, usage = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        buffer = self.device.allocator.allocate_buffer_copy(kind, usage, self.device, data)
        return rt.HalBufferView(buffer, value["shape"], element_type(value["dtype"]))

    def items(self, results: Any) -> list[Any]:
        items = []
        for index in range(len(results)):
            item = results.get_variant(index)
            items.append(item if isinstance(item, (int, float)) else item.deref(self.rt.HalBufferView))
        return items

    def download(self, item: Any) -> Value:
        """Returns the item as a value. Its bytes are the device's own, and last as long as the item."""
        if isinstance(item, int | float):
            return item
        dtype = _dtype_of_element(item.element_type)
        memory = item.get_buffer() if dtype.endswith("int4") else item
        if self.is_gpu and item.byte_length:
            self._copy(item.get_buffer(), memory := self._staging(item.get_buffer().byte_length()))
        size = -(-item.byte_length // 2) if dtype.endswith("int4") else item.byte_length
        data = memory.map().asarray([size], np.dtype(np.uint8)) if size else b""
        return {"dtype": dtype, "shape": item.shape, "data": data}

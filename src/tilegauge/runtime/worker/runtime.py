"""IREE's runtime, and the way of values into it and out."""

import math
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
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
DTYPE_OF_ELEMENT = {name: dtype for dtype, name in ELEMENT_TYPES.items()}
GPU_DRIVERS = ("vulkan", "cuda", "hip")
TORQ_DEVICE = "/sys/class/misc/torq"


class Refusal(Exception):
    """A module or a framework does not take a call's inputs. Unlike any other error, it leaves the worker sound."""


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


def as_array(value: Value, dtype: Any = None) -> Any:
    """The reverse of `as_value`. A type that is not NumPy's own must be given as `dtype`."""
    data = np.frombuffer(value["data"], np.uint8)
    if value["dtype"].endswith("int4"):
        data = np.stack([data & 15, data >> 4], axis=-1).ravel()[: math.prod(value["shape"])]
    return data.view(dtype or value["dtype"]).reshape(value["shape"])


def as_value(array: Any) -> Value:
    """Four-bit integers lie two to a byte, the first in its low half. IREE's tools still want a byte for each."""
    data = array.tobytes()
    if array.dtype.name.endswith("int4"):
        halves = np.frombuffer(data + bytes(len(data) % 2), np.uint8) & 15
        data = (halves[0::2] | halves[1::2] << 4).tobytes().ljust(len(data), b"\0")
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data}


class HalDevice:
    """An open device. An item is a number, or a buffer view on the device."""

    def __init__(self, driver: str, threads: int, flags: list[str], torq_allocator: str) -> None:
        rt = self.rt = bindings()
        folder, drivers = os.path.dirname(rt.__file__), rt.HalDriver.query()
        if driver.partition("://")[0] not in drivers:
            raise LookupError(f"no driver of that name; there are {', '.join(drivers)}")
        own = thread_flags(threads, flags)
        if driver == "torq":
            # Asked for hardware that is not there, the runtime aborts.
            hardware = "astra_machina" if os.path.exists(TORQ_DEVICE) else "sim"
            own += [f"--torq_hw_type={hardware}", f"--torq_device_allocator={torq_allocator}"]
        else:
            flags = [flag for flag in flags if not flag.startswith("--torq_")]
        flags = own + flags
        rt.parse_flags(*flags)
        self.instance = rt.VmInstance()
        self.driver = rt.get_cached_hal_driver(driver)
        self.device = self.driver.create_device_by_uri(driver)
        self.hal = rt.create_hal_module(self.instance, self.device)
        self._parameter_files: list[tuple[str, str, int]] = []
        self._indices: dict[str, Any] = {}
        self.is_gpu = driver.startswith(GPU_DRIVERS)
        hardware_types = [flag.partition("=")[2] for flag in flags if flag.startswith("--torq_hw_type=")]
        releases = filter(re.compile(r"(iree_base|torq)_runtime-.*-info").match, os.listdir(f"{folder}/../.."))
        version = next(releases, "unknown").removeprefix("iree_base_runtime-").removesuffix(".dist-info")
        self.facts: dict[str, Any] = {"version": version, "tools": folder, "scripts": os.path.dirname(sys.executable)}
        self.facts |= {"flags": flags, "simulated": hardware_types[-1:] == ["sim"], "device": self._description(driver)}

    def module(self, path: str) -> Any:
        """Maps a module into memory. The runtime's own way to do that opens the file for writing."""
        with open(path, "rb") as stream:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return self.rt.VmModule.wrap_buffer(self.instance, mapping)

    def context(self, module: Any, parameters: list[list[str]], on_trace: Any = None) -> Any:
        """Runs the module's initializers. `parameters` holds the scope and the path of each file.

        `on_trace` gets the key and the items of each `flow.tensor.trace`.
        """
        files = [(scope, path, os.stat(path).st_mtime_ns) for scope, path in parameters]
        if files and files != self._parameter_files:  # the builds of a model share one mapping of them
            indices: dict[str, Any] = {}
            for scope, path, _ in files:
                indices.setdefault(scope, self.rt.ParameterIndex()).load(path)
            self._parameter_files, self._indices = files, indices
        providers = [index.create_provider(scope=scope) for scope, index in self._indices.items() if files]
        modules = [self.rt.create_io_parameters_module(self.instance, *providers)] if providers else []
        hal = self.hal
        if on_trace:
            hal = self.rt.create_hal_module(self.instance, self.device, debug_sink=self.rt.HalModuleDebugSink(on_trace))
        return self.rt.VmContext(self.instance, modules=[*modules, hal, module])

    def new_fence(self) -> Any:
        return self.rt.HalFence.create_at(self.device.create_semaphore(0), 1)

    def _description(self, driver: str) -> str:
        """A GPU's name on the first line, and then what its driver says of it."""
        if not self.is_gpu:
            return ""
        devices, wanted = self.driver.query_available_devices(), driver.partition("://")[2]
        chosen = next((d for index, d in enumerate(devices) if wanted in (d["path"], str(index))), devices[0])
        return f"{chosen['name']}\n{self.driver.dump_device_info(chosen['device_id'])}"

    def _staging(self, size_bytes: int) -> Any:
        """Host memory that a GPU can copy to and from. Its own cannot be mapped."""
        kind = int(self.rt.MemoryType.HOST_LOCAL) | int(self.rt.MemoryType.DEVICE_VISIBLE)
        usage = int(self.rt.BufferUsage.TRANSFER) | int(self.rt.BufferUsage.MAPPING_SCOPED)
        return self.device.allocator.allocate_buffer(kind, usage, size_bytes)

    def _copy(self, source: Any, target: Any) -> None:
        done = self.new_fence()
        self.device.queue_copy(source, target, self.rt.HalFence(0), done)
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
        return rt.HalBufferView(buffer, value["shape"], getattr(rt.HalElementType, ELEMENT_TYPES[value["dtype"]]))

    def argument_list(self, items: Sequence[Any]) -> Any:
        arguments = self.rt.VmVariantList(len(items) + 2)
        for item in items:
            if isinstance(item, float):
                arguments.push_float(item)
            elif isinstance(item, int):
                arguments.push_int(item)
            else:
                arguments.push_ref(item)
        return arguments

    def items(self, results: Any) -> list[Any]:
        items = (results.get_variant(index) for index in range(len(results)))
        return [item if isinstance(item, int | float) else item.deref(self.rt.HalBufferView) for item in items]

    def download(self, item: Any) -> Value:
        """Returns the item as a value. Its bytes are the device's own, and last as long as the item."""
        if isinstance(item, int | float):
            return item
        element_type = self.rt.HalElementType(item.element_type).name.replace("SINT", "INT")
        dtype = DTYPE_OF_ELEMENT.get(element_type)
        if dtype is None:
            raise TypeError(f"outputs of type {element_type} are not supported")
        memory = item.get_buffer() if dtype.endswith("int4") else item
        if self.is_gpu and item.byte_length:
            self._copy(item.get_buffer(), memory := self._staging(item.get_buffer().byte_length()))
        size = -(-item.byte_length // 2) if dtype.endswith("int4") else item.byte_length
        data = memory.map().asarray([size], np.dtype(np.uint8)) if size else b""
        return {"dtype": dtype, "shape": item.shape, "data": data}

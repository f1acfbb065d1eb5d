"""Calls the module in this folder. It needs NumPy and iree-base-runtime, and reads all else from manifest.json.

import model
outputs = model.load()(name=array, ...)
"""

import ctypes
import json
import mmap
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

FOLDER = Path(__file__).resolve().parent

_LINUX_NAMES = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm"}  # of x86 features, where LLVM has another
# For each Arm feature, the entry of the auxiliary vector that tells of it, and its bit there.
_ARM_BITS = {"fullfp16": (16, 10), "dotprod": (16, 20), "sve": (16, 22), "fp16fml": (16, 23)}
_ARM_BITS |= {"sve2": (26, 1), "i8mm": (26, 13), "bf16": (26, 14), "sme": (26, 23)}


class Unsupported(RuntimeError):
    """This machine, or its release of IREE, cannot run the module."""


def _has(feature: str) -> bool:
    if platform.machine() == "aarch64":
        entry, bit = _ARM_BITS[feature]
        return bool(ctypes.CDLL(None).getauxval(entry) >> bit & 1)
    listed = re.findall(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    return re.sub(r"[-_.]", "", _LINUX_NAMES.get(feature, feature)) in listed.replace("_", "").split()


def _release(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


def _refuse_if_unable(manifest: dict[str, Any], runtime: str) -> None:
    rebuild = "`tilegauge build FOLDER --arch NAME` makes one for it"
    if manifest["architecture"] not in (None, platform.machine()):
        raise Unsupported(f"the module is for {manifest['architecture']}, and this is {platform.machine()}; {rebuild}")
    if missing := [feature for feature in manifest["cpu_features"] if not _has(feature)]:
        raise Unsupported(f"the module needs a CPU with {', '.join(missing)}, which this one lacks; {rebuild}")
    if _release(runtime) < _release(manifest["iree"]):
        raise Unsupported(f"the module is from IREE {manifest['iree']}, and this runtime is {runtime}; upgrade it")
    if any(port["dtype"].endswith("int4") for port in (*manifest["inputs"], *manifest["outputs"])):
        raise Unsupported("the module takes or gives 4-bit integers, which NumPy does not pack")


class Model:
    """Takes NumPy arrays by the names of the inputs, and returns a dictionary of them by the names of the outputs."""

    def __init__(self, manifest: dict[str, Any], threads: int) -> None:
        self.inputs, self.outputs = manifest["inputs"], manifest["outputs"]
        rt.flags.parse_flags(f"--task_topology_max_group_count={threads}")
        if threads > len(os.sched_getaffinity(0)):
            rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        self._driver = rt.get_driver(manifest["driver"])
        self._device, instance = self._driver.create_default_device(), rt.VmInstance()
        with (FOLDER / "tuned.vmfb").open("rb") as stream:
            module = rt.VmModule.wrap_buffer(instance, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        indices: dict[str, Any] = {}
        for scope, path in manifest["parameters"]:
            indices.setdefault(scope, rt.ParameterIndex()).load(str(FOLDER / path))
        providers = [index.create_provider(scope=scope) for scope, index in indices.items()]
        modules = [rt.create_io_parameters_module(instance, *providers)] if providers else []
        self._context = rt.VmContext(instance, modules=[*modules, rt.create_hal_module(instance, self._device), module])
        self._function = module.lookup_function(manifest["function"])

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        if sorted(inputs) != sorted(names := [port["name"] for port in self.inputs]):
            raise ValueError(f"the inputs are {', '.join(names)}; not {', '.join(inputs) or 'none'}")
        arguments, results, sizes = rt.VmVariantList(len(names)), rt.VmVariantList(1), dict[str, int]()
        for port in self.inputs:
            array = _checked(port, inputs[port["name"]], sizes)
            if port["shape"] is None:
                (arguments.push_float if array.dtype.kind == "f" else arguments.push_int)(array.item())
            else:
                arguments.push_ref(self._uploaded(port, array))
        self._context.invoke(self._function, arguments, results)
        return {port["name"]: self._downloaded(port, results.get_variant(at)) for at, port in enumerate(self.outputs)}

    def _uploaded(self, port: dict[str, Any], array: Any) -> Any:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        memory = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        buffer = self._device.allocator.allocate_buffer_copy(*memory, self._device, data)
        return rt.HalBufferView(buffer, array.shape, getattr(rt.HalElementType, port["element_type"]))

    def _downloaded(self, port: dict[str, Any], item: Any) -> Any:
        if isinstance(item, int | float):
            return np.array(item, port["dtype"])
        view = item.deref(rt.HalBufferView)
        if not view.byte_length:
            return np.zeros(view.shape, port["dtype"])
        data = rt.HalBufferView(view.get_buffer(), [view.byte_length], rt.HalElementType.UINT_8)
        return np.array(rt.DeviceArray(self._device, data).to_host()).view(port["dtype"]).reshape(view.shape)


def _checked(port: dict[str, Any], value: Any, sizes: dict[str, int]) -> Any:
    """`sizes` has the value of each open size that an earlier input has set."""
    array, shape = np.asarray(value, port["dtype"] if port["shape"] is None else None), port["shape"] or []
    wanted = [
        sizes.setdefault(size, own) if isinstance(size, str) else size
        for size, own in zip(shape, array.shape, strict=False)
    ]
    if array.dtype != port["dtype"] or array.ndim != len(shape) or list(array.shape) != wanted:
        spelled = ", ".join(f"{size}={sizes[size]}" if size in sizes else str(size) for size in shape)
        given = f"{array.dtype} of shape {list(array.shape)}"
        raise ValueError(f"{port['name']} must be {port['dtype']} of shape [{spelled}], and is {given}")
    return array


def load(threads: int | None = None) -> Model:
    """Loads the module, by default with the threads that it was tuned for. Raises Unsupported if it cannot run here."""
    manifest = json.loads((FOLDER / "manifest.json").read_bytes())
    runtime = metadata.version("iree-base-runtime")
    _refuse_if_unable(manifest, runtime)
    try:
        return Model(manifest, threads or manifest["threads"])
    except (RuntimeError, ValueError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"IREE {runtime} cannot load this module from {manifest['iree']} ({cause})") from error

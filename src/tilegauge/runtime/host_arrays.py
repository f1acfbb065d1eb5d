"""Passes NumPy arrays to a module, and takes its outputs as NumPy arrays."""

import ctypes
import os
from typing import Any

import numpy as np

from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import as_array, as_value, element_type

_ALIGNMENT_BYTES = 64  # what IREE's kernels assume of every buffer
_LARGE_BYTES = 32 << 10  # a smaller array is copied sooner than it is shared


def abandon(owner: object) -> None:
    """Keeps a forked child from freeing its parent's device, which would wait for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


class _Memory:
    """Bytes that NumPy can view, and write to, for as long as their owner lives."""

    def __init__(self, address: int, size_bytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size_bytes,), "data": (address, False)}


class _OutputMemory(_Memory):
    """An output in the device's pool. The device must outlive it."""

    def __init__(self, mapping: Any, size_bytes: int, module: LoadedModule, held: set[int]) -> None:
        super().__init__(_address(mapping), size_bytes, mapping)
        self._module, self._held, self._process = module, held, os.getpid()
        held.add(id(self))

    def __del__(self) -> None:
        self._held.discard(id(self))
        if self._process != os.getpid():
            abandon((self.owner, self._module))
        self.owner = None


class CopiedArrays:
    """Gives every call copies of its own, on any device."""

    def __init__(self, module: LoadedModule) -> None:
        self._module = module

    def item(self, position: int, array: Any) -> Any:
        return self._module.device.upload(as_value(array))

    def array(self, item: Any, dtype: Any) -> Any:
        value = self._module.device.download(item)
        return as_array(value, dtype).copy() if isinstance(value, dict) else np.array(value, dtype)

    def outputs(self, items: list[Any], types: list[tuple[str, Any]], inputs: list[Any]) -> dict[str, Any]:
        return {name: self.array(item, dtype) for (name, dtype), item in zip(types, items, strict=False)}


class SharedArrays(CopiedArrays):
    """Shares memory with a module on the CPU, which must not write to its inputs, or keep any array as its state."""

    def __init__(self, module: LoadedModule) -> None:
        self._staged: dict[int, tuple[Any, Any]] = {}  # by the input's position: its last copy, and that as an item
        self._staging: dict[int, Any] = {}  # the aligned bytes that hold each such copy
        self._held: set[int] = set()  # the outputs in the device's pool that the user still has
        super().__init__(module)

    def item(self, position: int, array: Any) -> Any:
        """Returns a view of a large, aligned array itself, and else of a copy. The array must outlive the call."""
        size_bytes = array.nbytes
        if not size_bytes:
            return super().item(position, array)
        if size_bytes >= _LARGE_BYTES and array.flags.c_contiguous:
            address = array.ctypes.data
            if address % _ALIGNMENT_BYTES == 0:  # the runtime wants a writable array, even to read it
                return self._imported(np.asarray(_Memory(address, size_bytes, array)), array)
        copy, item = self._staged.get(position, (None, None))
        if copy is None or copy.shape != array.shape:
            if len(self._staging.get(position, ())) < size_bytes:
                room = np.empty(size_bytes + _ALIGNMENT_BYTES, np.uint8)
                self._staging[position] = room[-room.ctypes.data % _ALIGNMENT_BYTES :]
            data = self._staging[position][:size_bytes]
            copy, item = np.ndarray(array.shape, array.dtype, data), self._imported(data, array)
            self._staged[position] = copy, item
        copy[...] = array
        return item

    def _imported(self, data: Any, like: Any) -> Any:
        device = self._module.device
        rt = device.rt
        buffer = device.device.allocator.import_host_allocation(
            data, rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        )
        return rt.HalBufferView(buffer, like.shape, element_type(like.dtype))

    def outputs(self, items: list[Any], types: list[tuple[str, Any]], inputs: list[Any]) -> dict[str, Any]:
        """Large outputs stay where they are, unless the user collects them, since the device's pool never shrinks."""
        outputs, may_stay = {}, None
        for at, (name, dtype) in enumerate(types):
            item = items[at]
            size_bytes = getattr(item, "byte_length", 0)
            if size_bytes >= _LARGE_BYTES and may_stay is None:
                # A module may return an input, or one tensor twice.
                may_stay = len(self._held) <= len(items) and not _share_memory(inputs + items)
            if size_bytes >= _LARGE_BYTES and may_stay:
                memory = _OutputMemory(item.map(), size_bytes, self._module, self._held)
                outputs[name] = np.ndarray(item.shape, dtype, np.asarray(memory))
            elif size_bytes:
                outputs[name] = np.ndarray(item.shape, dtype, item.map()).copy()
            else:
                outputs[name] = self.array(item, dtype)
        return outputs


def _address(mapping: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    except TypeError:  # IREE 3.12 maps it read-only, and NumPy takes five times as long
        return int(np.frombuffer(mapping, np.uint8).ctypes.data)


def _share_memory(items: list[Any]) -> bool:
    """Says whether any two of the large items overlap."""
    spans = [
        (_address(item.map()), item.byte_length) for item in items if getattr(item, "byte_length", 0) >= _LARGE_BYTES
    ]
    end = 0
    for start, size_bytes in sorted(spans):
        if start < end:
            return True
        end = start + size_bytes
    return False

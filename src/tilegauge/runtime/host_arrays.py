"""Passes NumPy arrays to a module, and takes its outputs as NumPy arrays."""

import ctypes
import os
from typing import Any

import numpy as np

from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import as_array, as_value, element_type

_ALIGNMENT_BYTES = 64  # what IREE's kernels assume of every buffer
_LARGE_BYTES = 32 << 10  # a smaller array is copied sooner than it is shared

Span = tuple[int, int]  # the address of some bytes, and that of their end


def abandon(owner: object) -> None:
    """Keeps a forked child from freeing its parent's device, which would wait for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


class _Memory:
    """Bytes that NumPy can view, and write to. They are not kept alive."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size_bytes,), "data": (address, False)}


class _OutputMemory(_Memory):
    """An output in the device's pool, which lasts while NumPy views it. The device must outlive it."""

    def __init__(self, address: int, size_bytes: int, mapping: Any, arrays: "SharedArrays") -> None:
        _Memory.__init__(self, address, size_bytes)
        self._mapping, self._arrays = mapping, arrays
        arrays.held.add(id(self))

    def __del__(self) -> None:
        self._arrays.held.discard(id(self))
        if self._arrays.process != os.getpid():
            abandon((self._mapping, self._arrays))
        self._mapping = None


class CopiedArrays:
    """Gives every call copies of its own, on any device."""

    def __init__(self, module: LoadedModule) -> None:
        self._module = module

    def item(self, position: int, array: Any) -> Any:
        return self._module.device.upload(as_value(array))

    def array(self, item: Any, dtype: Any) -> Any:
        value = self._module.device.download(item)
        return as_array(value, dtype).copy() if isinstance(value, dict) else np.array(value, dtype)

    def outputs(self, items: list[Any], types: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: self.array(item, dtype) for (name, dtype), item in zip(types, items, strict=False)}


class SharedArrays(CopiedArrays):
    """Shares memory with a module on the CPU, which must not write to its inputs, or keep any array as its state.

    A tiny model feels every line here.
    """

    def __init__(self, module: LoadedModule) -> None:
        self.process = os.getpid()
        self.held: set[int] = set()  # the outputs in the device's pool that the user still has
        # These are by the input's position.
        self._staging: dict[int, Any] = {}  # the aligned bytes for its copies
        self._staged: dict[int, tuple[Any, Any, Span]] = {}  # its last copy, as an array, an item and a span
        self._spans: dict[int, Span] = {}  # where the module reads it in this call
        self._items: dict[int, tuple[Span, Any, Any]] = {}  # the span, the shape and the item of its last import
        super().__init__(module)

    def item(self, position: int, array: Any) -> Any:
        """Returns a view of a large, aligned array itself, and else of a copy. The array must outlive the call."""
        size_bytes, shape = array.nbytes, array.shape
        if not size_bytes:
            self._spans.pop(position, None)
            return super().item(position, array)
        if size_bytes >= _LARGE_BYTES and array.flags.c_contiguous:
            address = _address(array)
            if address % _ALIGNMENT_BYTES == 0:
                return self._imported(position, (address, address + size_bytes), array)
        staged = self._staged.get(position)
        if staged is None or staged[0].shape != shape:
            staged = self._staged[position] = self._stage(position, array)
        copy, item, self._spans[position] = staged
        copy[...] = array
        return item

    def _stage(self, position: int, array: Any) -> tuple[Any, Any, Span]:
        if len(self._staging.get(position, ())) < array.nbytes:
            room = np.empty(array.nbytes + _ALIGNMENT_BYTES, np.uint8)
            self._staging[position] = room[-_address(room) % _ALIGNMENT_BYTES :]
        data = self._staging[position]
        span = _address(data), _address(data) + array.nbytes
        return np.ndarray(array.shape, array.dtype, data), self._imported(position, span, array), span

    def _imported(self, position: int, span: Span, like: Any) -> Any:
        """An item is only an address and a shape, so it serves for any array that comes to lie there."""
        self._spans[position] = span
        last = self._items.get(position)
        if last and last[0] == span and last[1] == like.shape:
            return last[2]
        device = self._module.device
        rt, data = device.rt, np.asarray(_Memory(span[0], like.nbytes))  # writable, which the runtime insists on
        kind, usage = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        buffer = device.device.allocator.import_host_allocation(data, kind, usage)
        item = rt.HalBufferView(buffer, like.shape, element_type(like.dtype))
        self._items[position] = span, like.shape, item
        return item

    def outputs(self, items: list[Any], types: list[tuple[str, Any]]) -> dict[str, Any]:
        """Large outputs stay where they are, unless the user collects them, since the device's pool never shrinks."""
        outputs, may_stay, spans = {}, len(self.held) <= len(items), []
        for (name, dtype), item in zip(types, items, strict=False):
            size_bytes = getattr(item, "byte_length", 0)
            if size_bytes >= _LARGE_BYTES and may_stay:
                mapping = item.map()
                address = _address(mapping)
                spans.append((address, address + size_bytes))
                memory = _OutputMemory(address, size_bytes, mapping, self)
                outputs[name] = np.ndarray(item.shape, dtype, np.asarray(memory))
            elif size_bytes:
                outputs[name] = np.ndarray(item.shape, dtype, item.map()).copy()
            else:
                outputs[name] = self.array(item, dtype)
        if spans and _overlap([*spans, *self._spans.values()]):  # a module may return an input, or one tensor twice
            return {name: array.copy() for name, array in outputs.items()}
        return outputs


def _address(data: Any) -> int:
    """Returns where a contiguous array or a mapping starts."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(data))
    except (TypeError, ValueError):  # it is read-only, or of a type such as bfloat16; NumPy takes five times as long
        return int((data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)).ctypes.data)


def _overlap(spans: list[Span]) -> bool:
    last_end = 0
    for start, end in sorted(spans):
        if start < last_end:
            return True
        last_end = end
    return False

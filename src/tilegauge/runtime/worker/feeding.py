"""Calls a module again and again, and keeps what is fed back on the device, for both the worker and the loader."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilegauge.core.cache_layout import CACHE_ATTRIBUTE, STEP_FUNCTION, CacheLayout
from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import element_type

_LEAST_CAPACITY = 256  # in tokens
_PAGE_BYTES = 4096


class Feeder:
    """One sequence of calls. A cache is written in place where the module can, and doubles its room when it is full."""

    def __init__(self, module: LoadedModule, function: str, pairs: Iterable[Sequence[int]], has_state: bool) -> None:
        """`pairs` has the positions of each output that is fed back, and of the input that it becomes."""
        self._module, self._may_run_inline = module, not has_state
        self._sources = {input: output for output, input in pairs}
        text = module.reflection(STEP_FUNCTION).get(CACHE_ATTRIBUTE) if function == "main" else None
        layout = CacheLayout.from_json(text) if text else None
        self._layout = layout if layout and all(one.input in self._sources for one in layout.tensors) else None
        self._function = STEP_FUNCTION if self._layout else function
        self.passed_on = layout.passed_on if layout else ()
        self._items: dict[int, Any] = {}  # the inputs that the next call need not be given, by their positions
        self._shapes: dict[int, Sequence[int]] = {}
        self._past = 0  # the tokens in the cache
        self._memory: Any = None  # that the cache lies in, unless the device has allocated that

    @property
    def has_started(self) -> bool:
        return bool(self._items)

    def shape_of(self, input: int) -> list[int]:
        """Returns the shape that an input which is kept has for the model, whatever room there is behind it."""
        shape = list(self._shapes[input])
        for tensor in self._layout.tensors if self._layout else ():
            if tensor.input == input:
                shape[tensor.axis] = self._past
        return shape

    def call(self, given: Mapping[int, Any]) -> list[Any]:
        """Returns all outputs. An input that is not `given` is fed back, or as it was. A refusal changes nothing."""
        layout, past, known = self._layout, self._past, self._items | dict(given)
        by_position = self._shapes | {at: getattr(item, "shape", ()) for at, item in given.items()}
        items, shapes = ([table[at] for at in range(len(known))] for table in (known, by_position))
        memory = self._memory
        if layout:
            capacity = layout.length_of(shapes)
            past = capacity if layout.tensors[0].input in given else past
            items.append(past)
            past += layout.new_of(shapes)
            if past > capacity:
                memory = self._with_room(items, max(_LEAST_CAPACITY, 2 * past))
        # What is fed back grows with the other inputs, or else with the tokens.
        sizes = [[past], *(shape for at, shape in enumerate(shapes) if not layout or at not in self._sources)]
        route = self._module.route(self._function, sizes, self._may_run_inline)
        results: list[Any] = self._module.device.items(self._module.call(route, items))
        fed = {input: results[output] for input, output in self._sources.items()}
        fed_shapes = {at: getattr(item, "shape", ()) for at, item in fed.items()}
        self._items, self._shapes, self._past = known | fed, by_position | fed_shapes, past
        self._memory = memory
        return results

    def _with_room(self, items: list[Any], capacity: int) -> Any:
        """Replaces the cache's tensors with roomier ones, and returns the memory that they need.

        That is one block, which gets large pages and so is read faster.
        """
        assert self._layout
        device, tensors = self._module.device, self._layout.tensors
        rt, allocator = device.rt, device.device.allocator
        values = [device.download(items[tensor.input]) for tensor in tensors]
        shapes = [
            [*value["shape"][:axis], capacity, *value["shape"][axis + 1 :]]
            for value, (_, _, axis) in zip(values, tensors, strict=True)
        ]
        sizes = [math.prod(shape) * _element_bytes(value["dtype"]) for value, shape in zip(values, shapes, strict=True)]
        block = np.zeros(sum(sizes) + _PAGE_BYTES * len(sizes), np.uint8)
        for (_, at, axis), value, shape, size_bytes in zip(tensors, values, shapes, sizes, strict=True):
            block = block[-block.ctypes.data % _PAGE_BYTES :]
            data, block = block[:size_bytes], block[size_bytes:]
            if len(value["data"]):
                old = np.frombuffer(value["data"], np.uint8).reshape(math.prod(shape[:axis]), -1)
                data.reshape(len(old), -1)[:, : old.shape[1]] = old
            if size_bytes and device.can_import:
                buffer = allocator.import_host_allocation(data, rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT)
                items[at] = rt.HalBufferView(buffer, shape, element_type(value["dtype"]))
            else:
                items[at] = device.upload({"dtype": value["dtype"], "shape": shape, "data": data})
        return block if device.can_import else None


def _element_bytes(dtype: str) -> int:
    """NumPy alone does not know all the types."""
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1

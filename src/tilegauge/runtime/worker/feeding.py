"""Calls a module again and again, and keeps what is fed back on the device, for both the worker and the loader."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilegauge.core.cache_layout import CACHE_ATTRIBUTE, STEP_FUNCTION, CacheLayout
from tilegauge.runtime.worker.placement import LoadedModule

_LEAST_CAPACITY = 256  # in tokens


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
        if layout:
            capacity = layout.length_of(shapes)
            past = capacity if layout.tensors[0].input in given else past
            items.append(past)
            past += layout.new_of(shapes)
            for tensor in layout.tensors if past > capacity else ():
                room = self._grown(items[tensor.input], tensor.axis, max(_LEAST_CAPACITY, 2 * past))
                items[tensor.input], shapes[tensor.input] = room, room.shape
        # What is fed back grows with the other inputs, or else with the tokens.
        sizes = [[past], *(shape for at, shape in enumerate(shapes) if not layout or at not in self._sources)]
        route = self._module.route(self._function, sizes, self._may_run_inline)
        results: list[Any] = self._module.device.items(self._module.call(route, items))
        fed = {input: results[output] for input, output in self._sources.items()}
        fed_shapes = {at: getattr(item, "shape", ()) for at, item in fed.items()}
        self._items, self._shapes, self._past = known | fed, by_position | fed_shapes, past
        return results

    def _grown(self, item: Any, axis: int, capacity: int) -> Any:
        device, shape = self._module.device, list(item.shape)
        value, outer, length = device.download(item), math.prod(shape[:axis]), shape[axis]
        shape[axis] = capacity
        row_bytes = math.prod(shape[axis + 1 :]) * np.dtype(value["dtype"].replace("bfloat", "float")).itemsize
        data = np.zeros((outer, capacity, row_bytes), np.uint8)
        data[:, :length] = np.frombuffer(value["data"], np.uint8).reshape(outer, length, row_bytes)
        return device.upload({"dtype": value["dtype"], "shape": shape, "data": data.reshape(-1)})

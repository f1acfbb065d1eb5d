"""A language model that takes its cache of keys and values, and gives it back longer by the new tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegauge.core.cases import Case
from tilegauge.frontends.importer import Graph
from tilegauge.frontends.open_sizes import Axis, Dims, listed, resized, with_values
from tilegauge.ir.editing.cache_step import Growth
from tilegauge.ir.reading.open_shapes import Shapes

Pairs = tuple[tuple[int, int], ...]  # an output and the input that it becomes

_USUAL_TOKENS, _USUAL_CACHE = [32, 1], [0, 256]  # a prompt, and one step
_MASK, _POSITIONS = "attention_mask", ("position_ids", "cache_position")


@dataclass(frozen=True)
class Decoder:
    """A decoder's cache, and the model's names for its three lengths. It may have a fixed number of new tokens."""

    graph: Graph
    cache: Pairs
    past: str
    new: str | int
    total: str | None  # that of the mask, which covers the cache and the new tokens
    token_input: int  # the position of the input that holds the new tokens, or their embeddings

    @classmethod
    def of(cls, graph: Graph, fed_back: Pairs) -> Decoder | None:
        """The cache is what grows among `fed_back`, the graph's own pairs, and such as `present.0` and `past.0`."""
        outputs = {re.sub(r"^present(_key_values)?", "", port.name): at for at, port in enumerate(graph.outputs)}
        stems = {at: re.subn(r"^past(_key_values)?", "", port.name) for at, port in enumerate(graph.inputs)}
        named = [(outputs[stem], at) for at, (stem, is_past) in stems.items() if is_past and stem in outputs]
        pairs = dict.fromkeys([*fed_back, *named, *graph.caches])
        lengths = {pair: name for pair in pairs if (name := _growing_size(graph, *pair))}
        others = [port for at, port in enumerate(graph.inputs) if all(at != input for _, input in lengths)]
        longer = {size for output, _ in lengths for size in graph.outputs[output].sizes}
        longer -= {"", *(size for _, input in lengths for size in graph.inputs[input].sizes)}
        masks = [port for port in others if port.sizes and (port.name == _MASK or port.sizes[-1] in longer)]
        tokens = next((port for port in others if len(port.sizes) > 1 and port not in masks), None)
        if len(set(lengths.values())) != 1 or not tokens or tokens.sizes[1] in ("", *lengths.values()):
            return None
        (past,) = set(lengths.values())
        total = masks[0].sizes[-1] if masks else None
        is_named = isinstance(total, str) and total not in ("", past, tokens.sizes[1])
        return cls(
            graph, tuple(lengths), past, tokens.sizes[1], str(total) if is_named else None, graph.inputs.index(tokens)
        )

    @property
    def lengths(self) -> list[str]:
        return [name for name in (self.past, self.new, self.total) if isinstance(name, str)]

    @property
    def growth(self) -> Growth:
        if isinstance(self.new, int):
            return Growth(self.cache, self.new)
        axis = self._axes(self.new)[0]
        return Growth(self.cache, (axis.argument, axis.number))

    def completed_dims(self, dims: Dims) -> Dims:
        """Adds a batch of 1 and the mask's length. Without any length, the cases are a prompt and one step."""
        firsts = (port.sizes[0] for port in self.graph.inputs if port.sizes)
        full: dict[str, int | Sequence[int]] = {name: 1 for name in firsts if isinstance(name, str) and name}
        if not dims.keys() & self.lengths:
            full |= {self.past: _USUAL_CACHE, **({self.new: _USUAL_TOKENS} if isinstance(self.new, str) else {})}
        full |= dims
        past, new = full.get(self.past), full.get(self.new) if isinstance(self.new, str) else self.new
        if self.total and self.total not in full and past is not None and new is not None:
            is_open = listed(full).keys() & self.lengths
            lengths = [len(np.atleast_1d(sizes)) for sizes in (past, new)]
            if min(lengths) == 1 or lengths[0] == lengths[1]:
                full[self.total] = np.atleast_1d(np.add(past, new)).tolist() if is_open else int(np.add(past, new))
        return full

    def _axes(self, name: str | int | None) -> list[Axis]:
        ports = enumerate(self.graph.inputs)
        return [
            Axis(at, n, size)
            for at, port in ports
            for n, size in enumerate(port.sizes)
            if size == name and isinstance(size, str)
        ]

    def past_of(self, shapes: Shapes) -> int:
        return self._axes(self.past)[0].values([shapes])[0]

    def new_of(self, shapes: Shapes) -> int:
        return self.new if isinstance(self.new, int) else self._axes(self.new)[0].values([shapes])[0]

    def shapes(self, like: Shapes, new: int, past: int) -> Shapes:
        sizes: Mapping[str | int | None, int] = {self.past: past, self.new: new, self.total: past + new}
        return with_values(like, {axis: size for name, size in sizes.items() for axis in self._axes(name)})

    def step(self, cases: Sequence[Case], new: int, first_past: int, number: int) -> Case:
        """Returns one of a run of calls. After the first, the cache is fed back, and here has only its shape."""
        shapes = self.shapes(cases[0].shapes, new, first_past + number * new)
        fed = {at for _, at in self.cache if number}
        case = resized(cases, tuple((0,) * len(shape) if at in fed else shape for at, shape in enumerate(shapes)))
        inputs = (np.broadcast_to(x.dtype.type(), shapes[at]) if at in fed else x for at, x in enumerate(case.inputs))
        return self.in_order(replace(case, inputs=tuple(inputs)))

    def with_constants_of(self, first: Case, later: Case) -> Case:
        """Returns a later call with the first's own arrays for a cross cache, which has none of the three lengths."""
        changing = {axis.argument for name in self.lengths for axis in self._axes(name)}
        pairs = enumerate(zip(first.inputs, later.inputs, strict=True))
        return replace(later, inputs=tuple(y if at in changing or x.ndim < 3 else x for at, (x, y) in pairs))

    def in_order(self, case: Case) -> Case:
        """Returns the case with a mask that hides nothing, and with positions that follow the cache."""
        inputs, past = list(case.inputs), self.past_of(case.shapes)
        for at, (port, array) in enumerate(zip(self.graph.inputs, inputs, strict=True)):
            if array.ndim == 2 and (port.name == _MASK or (port.sizes[1] == self.total and array.dtype.kind in "iub")):
                inputs[at] = np.ones_like(array)
            elif port.name in _POSITIONS and array.ndim:
                inputs[at] = np.zeros_like(array) + np.arange(past, past + array.shape[-1], dtype=array.dtype)
        return replace(case, inputs=tuple(inputs))


def _growing_size(graph: Graph, output: int, input: int) -> str | None:
    """Returns the name of the input's size that the output has another name for."""
    pairs = zip(graph.inputs[input].sizes, graph.outputs[output].sizes, strict=False)
    names = [before for before, after in pairs if isinstance(before, str) and before and before != after]
    return names[-1] if names else None

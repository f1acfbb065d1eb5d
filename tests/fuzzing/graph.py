"""A random ONNX graph under construction. Each node is run as it is added, which gives its type and shape."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from fuzzing.nodes import MICROSOFT, SingleNode, model_of, port

Size = int | str  # an open size goes by its name
DERIVED = "?"  # an open size that no input has
_NAMES = "NMKLPQRSTUVW"
_MOST_FREE_SIZES = 3
_MOST_ELEMENTS = 40_000


class Unfit(Exception):
    """The step does not apply to the graph as it stands."""


def require(condition):
    if not condition:
        raise Unfit


def fixed(size):
    require(isinstance(size, int))
    return size


@dataclass(frozen=True)
class OpenSize:
    given: tuple[int, int]  # in the two cases that the build sees
    terms: tuple[Size, ...] = ()  # it is their sum in those cases, though the graph names it apart
    limit: int | None = None  # the length of a table that it runs along


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple[Size, ...]

    @property
    def rank(self):
        return len(self.shape)


@dataclass(frozen=True)
class Input:
    value: Value
    draw: Callable  # takes a generator, the shape and the open sizes, and returns ordinary values
    limit: Size | None = None  # for indices, the length of the axis that the first of them selects along
    is_data: bool = False  # any value of its type may come

    def shape_at(self, sizes):
        return tuple(sizes.get(size, size) for size in self.value.shape)

    def array(self, rng, sizes):
        return np.asarray(self.draw(rng, self.shape_at(sizes), sizes)).astype(self.value.dtype)


def ordinary(rng, shape, dtype):
    if dtype.kind == "f":
        return rng.standard_normal(shape)
    if dtype.kind == "b":
        return rng.random(shape) < 0.7
    limits = np.iinfo(dtype)
    low, high = (-1000, 1000) if dtype.kind == "i" and dtype.itemsize > 1 else (limits.min, limits.max)
    return rng.integers(low, high, shape, endpoint=True)


class Graph:
    """Steps add nodes after `last`. The first step makes the inputs that suit it."""

    def __init__(self, rng):
        self.rng = rng
        self.opset = self.pick(13, 17, 17, 18, 19, 20, 21, 22, 23, 23, 24, 25)
        self.floats = np.dtype(np.float16 if self.chance(0.12) else np.float32)
        self._open_share = self.pick(0, 0, 0.4, 0.6, 0.9)
        self.nodes, self.values, self.inputs, self.outputs = [], [], [], []
        self.constants, self.sizes, self.last = {}, {}, None
        self.cases = [{}, {}]  # every value of the graph, in each of the given cases

    def copy(self):
        other = object.__new__(Graph)
        other.__dict__ = {key: own.copy() if isinstance(own, list | dict) else own for key, own in vars(self).items()}
        other.cases = [case.copy() for case in self.cases]
        return other

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def some(self, share=0.4, **attributes):
        """Returns each of these attributes with that chance."""
        return {name: value for name, value in attributes.items() if self.chance(share)}

    def axis(self, value):
        require(value.rank)
        return self.between(-value.rank, value.rank - 1)

    def width(self):
        """Returns a fixed size, on either side of a vector's length."""
        return self.pick(1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 35)

    def size(self, least=1, most=9):
        """Returns a size that may be open."""
        free = [name for name, size in self.sizes.items() if not size.terms]
        if self.last or len(free) >= _MOST_FREE_SIZES or not self.chance(self._open_share):
            return self.between(least, most)
        short = self.between(least, max(least, most - 2))
        return self._named(OpenSize((short, self.between(short + 1, most + most // 2))))

    def total(self, *terms):
        """Returns the sum of these sizes, under a name of its own if it is open."""
        require(DERIVED not in terms)
        if all(isinstance(term, int) for term in terms):
            return sum(terms)
        return self._named(OpenSize(tuple(map(sum, zip(*map(self.given, terms), strict=True))), terms))

    def _named(self, size):
        require(len(self.sizes) < len(_NAMES))
        name = _NAMES[len(self.sizes)]
        self.sizes[name] = size
        return name

    def given(self, size):
        require(size != DERIVED)
        return self.sizes[size].given if isinstance(size, str) else (size, size)

    def table_length(self, *sizes):
        """Returns a length for a table along the sum of these sizes, which feeds then reach and pass."""
        longest = max(map(sum, zip(*map(self.given, sizes), strict=True)))
        length = longest + self.between(0, 6)
        if len(sizes) == 1 and isinstance(name := sizes[0], str):
            self.sizes[name] = OpenSize(self.sizes[name].given, self.sizes[name].terms, length)
        return length

    def input(self, shape, dtype=None, draw=None, limit=None):
        require(DERIVED not in (*shape, limit))
        value = Value(f"x{len(self.inputs)}", np.dtype(dtype or self.floats), tuple(shape))
        made = Input(value, draw or (lambda rng, shape, _: ordinary(rng, shape, value.dtype)), limit, not draw)
        self.inputs.append(made)
        for number, case in enumerate(self.cases):
            case[value.name] = made.array(self.rng, {name: size.given[number] for name, size in self.sizes.items()})
        return value

    def indices(self, shape, limit, dtype=np.int64):
        def draw(rng, shape, sizes):
            return rng.integers(0, max(1, sizes.get(limit, limit)), shape)

        return self.input(shape, dtype, draw, limit)

    def operand(self, *shape, dtype=None):
        """Returns `last` if it has this rank and type. The first step gets an input, perhaps through a view."""
        dtype = np.dtype(dtype or self.floats)
        if self.last:
            require(self.last.rank == len(shape) and self.last.dtype == dtype)
            return self.last
        return self.viewed_input(shape, dtype)

    def viewed_input(self, shape, dtype=None):
        if len(shape) > 1 and self.chance(0.15):
            order = self.rng.permutation(len(shape))
            return self.add("Transpose", self.input([shape[at] for at in order], dtype), perm=np.argsort(order))
        if shape and isinstance(shape[-1], int) and self.chance(0.1):
            start, step = self.between(0, 3), self.pick(1, 1, 2)
            end = start + step * shape[-1]
            return self.add("Slice", self.input([*shape[:-1], end + 1], dtype), [start], [end], [-1], [step])
        return self.input(shape, dtype)

    def tensor(self, least_rank=1, kinds="f", dtype=None):
        """Returns `last`, or an input of any shape."""
        if not self.last:
            outer = [self.size(most=6) for _ in range(self.between(max(least_rank, 2), 4) - 1)]
            return self.viewed_input([*outer, self.size() if self.chance(0.3) else self.width()], dtype)
        require(self.last.rank >= least_rank and self.last.dtype.kind in kinds and dtype in (None, self.last.dtype))
        return self.last

    def constant(self, array, dtype=None):
        array, name = np.asarray(array, dtype), f"w{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(array, name)
        for case in self.cases:
            case[name] = array
        return Value(name, array.dtype, array.shape)

    def weights(self, *shape, dtype=None, depth=1):
        """`depth` is the length of the sums that they go into."""
        dtype = np.dtype(dtype or self.floats)
        values = ordinary(self.rng, tuple(map(fixed, shape)), dtype)
        return self.constant(values / np.sqrt(depth) if dtype.kind == "f" else values, dtype)

    def optional(self, make, *arguments, share=0.5, **keywords):
        return make(*arguments, **keywords) if self.chance(share) else None

    def add(self, op, *operands, **attributes):
        return self.add_with_outputs(op, [True], *operands, **attributes)[0]

    def add_with_outputs(self, op, wanted, *operands, **attributes):
        """Adds a node with those of its outputs that are wanted, and returns them. Microsoft's ops start with `ms.`.

        An operand is a value, None for an input that is left out, or what a constant is made of.
        """
        operands = [one if one is None or isinstance(one, Value) else self.constant(one) for one in operands]
        inputs = _without_last_blanks([one.name if one else "" for one in operands])
        outputs = [
            f"v{len(self.values) + sum(wanted[:at])}" if is_wanted else "" for at, is_wanted in enumerate(wanted)
        ]
        attributes = {name: own.tolist() if isinstance(own, np.ndarray) else own for name, own in attributes.items()}
        domain = MICROSOFT if op.startswith("ms.") else None
        node = helper.make_node(
            op.removeprefix("ms."), inputs, _without_last_blanks(outputs), domain=domain, **attributes
        )
        single = SingleNode(node, self.cases[0], self.constants, self.opset)
        for case in self.cases:
            case.update(single.run(case))
        self.nodes.append(node)
        made = list(map(self._measured, single.outputs))
        self.values += made
        return made

    def _measured(self, name):
        first, second = (case[name] for case in self.cases)
        require(first.ndim == second.ndim and all(0 < one.size <= _MOST_ELEMENTS for one in (first, second)))
        require(first.dtype.kind != "f" or (np.isfinite(first).any() and np.isfinite(second).any()))
        names = {size.given: name for name, size in reversed(self.sizes.items())}
        pairs = zip(first.shape, second.shape, strict=True)
        return Value(name, first.dtype, tuple(a if a == b else names.get((a, b), DERIVED) for a, b in pairs))

    def length(self, value, axis):
        """Returns the size of that axis as a vector of one element, in one of the ways that exporters get it."""
        axis %= value.rank
        if self.opset >= 15 and self.chance():
            return self.add("Shape", value, start=axis, end=axis + 1)
        return self.add("Unsqueeze", self.add("Gather", self.add("Shape", value), axis), [0])

    def model(self):
        outputs = list(dict.fromkeys([self.last, *self.outputs]))
        inputs = [port(one.value.name, one.value.dtype, one.value.shape) for one in self.inputs]
        ports = [port(one.name, one.dtype, [None] * one.rank if self.sizes else one.shape) for one in outputs]
        return pruned(model_of(self.nodes, inputs, ports, self.constants.values(), self.opset))


def _without_last_blanks(names):
    while names and not names[-1]:
        names = names[:-1]
    return names


def pruned(model):
    """Returns the model without the nodes, inputs and constants that its outputs do not need."""
    graph, nodes = model.graph, []
    needed = {output.name for output in graph.output}
    given = {value.name for value in graph.input}
    for node in reversed(graph.node):
        if (needed - given).intersection(node.output):
            nodes.insert(0, node)
            needed.update(filter(None, node.input))
    inputs, constants = ([one for one in own if one.name in needed] for own in (graph.input, graph.initializer))
    return model_of(nodes, inputs, graph.output, constants, model.opset_import[0].version)

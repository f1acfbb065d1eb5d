"""Walks an ONNX graph and replaces nodes with others, which keep the name of the node that they stand for.

On the way, arithmetic on shapes is worked out, and each demand on sizes becomes a guard: a function that asserts it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.inference import FUNCTION_OP, OURS, Formula, Inference, formula_of
from tilegauge.frontends.onnx.nodes import Declined, dtype_of, op_of, subgraphs_of
from tilegauge.frontends.onnx.shapes import Sizes, Unknown, meetings_of
from tilegauge.ir.sizes import Demand, Size, Symbol, is_open, product, size_of, symbols_of, tells
from tilegauge.ir.types import DTYPES, I64, TensorType
from tilegauge.ir.writing import emit

Attribute: TypeAlias = int | float | str | Sequence[int] | ir.Attr | ir.Graph
Body: TypeAlias = Callable[[emit.Function], emit.Value]

FUNCTION_NAME = "function"  # until it has its place in a module
SIGNLESS = {dtype.numpy_name: DTYPES[name.removeprefix("u")] for name, dtype in DTYPES.items()}
_AXES_AS_INPUT = 18  # the opset from which reductions other than the sum take their axes so


def integers(*values: Size) -> Array:
    return np.array(values, object if is_open(*values) else np.int64)


def declined(node: ir.Node, reason: object) -> TilegaugeError:
    return TilegaugeError(f"the node {node.name} ({node.op_type}) {reason}")


def remove_unused(model: ir.Model) -> None:
    """Removes the nodes and the weights that neither an output nor a guard needs."""
    guards = [node for node in model.graph.all_nodes() if (formula := formula_of(node)) and formula.demand]
    graphs = [(node.graph, node.outputs[0]) for node in guards if node.graph is not None]
    for graph, result in graphs:
        graph.outputs.append(result)
    RemoveUnusedNodesPass()(model)
    for graph, _ in graphs:
        graph.outputs.pop()


class Editor(Inference):
    """An editor serves for one walk."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._graph = model.graph
        values = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
        self._names = {
            value.name for value in (*values, *(v for node in model.graph.all_nodes() for v in node.outputs))
        }
        self._guarded: list[Demand] = []  # the demands so far that a guard asserts
        self._depth = 0  # in loops and branches
        # The node that new nodes stand for, and what puts one of them into the graph.
        self._node = ir.Node("", "", [], name="")
        self._place: Callable[[ir.Node], None] = model.graph.append

    def expand(self, expansions: Mapping[str, Expansion]) -> bool:
        """Replaces nodes by the names of their ops. Says whether any was."""
        return self._walk(self._graph, expansions)

    def require_named_sizes(self, names: Mapping[ir.Value, Sequence[int | str]]) -> None:
        """Guards that the inputs' open sizes of one name are equal. Later walks learn that from the guards."""
        if len(self._graph):
            self._place = partial(self._graph.insert_before, self._graph[0])
        firsts: dict[int | str, Size] = {}
        for value, own in names.items():
            for name, size in zip(own, self.shape(value) or (), strict=False):
                if is_open(size):
                    self.demands.require_equal(firsts.setdefault(name, size), size)
                    self._guard_demands(f"the model calls both sizes {name}")

    def _walk(self, graph: ir.Graph, expansions: Mapping[str, Expansion]) -> bool:
        is_changed = False
        for node in list(graph):
            if op_of(node) == "Loop":
                self.learn_iteration(node)
            for inner in subgraphs_of(node):
                with self._scope(inner):
                    is_changed |= self._walk(inner, expansions)
            self._node, self._place = node, partial(graph.insert_before, node)
            try:
                outputs = self._learn_and_fold(node)
                if outputs is None and op_of(node) in expansions:
                    outputs = self._expanded(node, expansions[op_of(node)])
                    is_changed |= outputs is not None
                if outputs is not None:
                    self._replace(node, outputs)
                    graph.remove(node, safe=True)
            except Declined as error:
                raise declined(node, error) from None
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise declined(node, f"has shapes or attributes that do not fit its op: {error}") from error
        return is_changed

    @contextmanager
    def _scope(self, graph: ir.Graph) -> Iterator[None]:
        guarded, place = self._guarded, self._place
        self._guarded, self._place, self._depth = list(guarded), graph.append, self._depth + 1
        with self.inside(graph):
            yield
        self._guarded, self._place, self._depth = guarded, place, self._depth - 1

    def _expanded(self, node: ir.Node, expansion: Expansion) -> Outputs:
        expansion.check(node)
        if not self.are_known(*node.inputs) and not subgraphs_of(node):
            return None
        outputs = None
        with suppress(Unknown):
            outputs = expansion.write(self, node)
        self._guard_demands()
        return outputs

    def _replace(self, node: ir.Node, outputs: Sequence[Operand | None]) -> None:
        """An Identity stands between where the old value's type says more than the new one's."""
        for old, operand in zip(node.outputs, outputs, strict=False):
            if operand is None:
                continue
            new = self.value(operand)
            olds, news = (self.shape(value) for value in (old, new))
            if news is None and olds is not None and dtype_of(old):
                self.state(new, dtype_of(old), [size if isinstance(size, int) else None for size in olds])
            pairs = zip(olds or (), news or (), strict=False)
            if old.is_graph_output() or any(is_open(after) and not is_open(before) for before, after in pairs):
                alias = self._new_value()
                alias.type, alias.shape = old.type, old.shape
                self.learn(identity := ir.node("Identity", [new], outputs=[alias], name=node.name))
                self._place(identity)
                new = alias
            new.meta.update(old.meta)
            old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _learn_and_fold(self, node: ir.Node) -> Outputs:
        """Returns what stands for a node whose elements are sizes, fixed or open."""
        formula = formula_of(node)
        if not node.domain and not self.are_static(*node.inputs):
            self._pad_single_rows(node)
        self.learn(node)
        if formula and formula.demand:
            self._guarded += self.demands.recorded[len(self._guarded) :]
        self._guard_demands()
        elements = self.elements(output := node.outputs[0]) if node.outputs else None
        if elements is None or node.op_type == "Constant" or (node.op_type == "Identity" and output.is_graph_output()):
            return None
        if not is_open(*elements.flat):
            return [elements.astype(dtype_of(output))]
        with suppress(Declined):
            return None if formula else [self._sizes_as_data(elements, dtype_of(output))]
        return None

    def _pad_single_rows(self, node: ir.Node) -> None:
        """Lets an open size that is at most 1, such as that of `x[2:3]`, be broadcast: it is padded to a fixed 1."""
        known_le = self.demands.known_le
        while True:
            meetings = (one for one in meetings_of(self.call(node)) if node.op_type != "Expand" or not one.input)
            meeting = next((one for one in meetings if known_le(one.size, 1) and not known_le(one.other, 1)), None)
            if not meeting or not (value := node.inputs[meeting.input]):
                return
            self.demands.require_le(meeting.other, meeting.size * meeting.other)  # an empty axis meets only its like
            node.replace_input_with(meeting.input, self.pad(value, {meeting.axis: (0, 1 - meeting.size)}))

    def _guard_demands(self, text: str = "") -> None:
        """Asserts each demand that has been recorded since the last time."""
        text = text or f"the node {self._node.name} ({self._node.op_type}) needs that"
        for demand in self.demands.recorded[len(self._guarded) :]:
            is_new = demand not in self._guarded
            self._guarded.append(demand)
            if not is_open(demand.left, demand.right) and not self._depth:
                relation = "equal to" if demand.relation == "==" else "at most"
                raise Declined(f"needs a size of {demand.left} to be {relation} {demand.right}")
            if is_new:
                values, shapes = self._arguments([], (demand.left, demand.right))
                source = _source(values, shapes, partial(_assertion, demand, text))
                self._add_formula(values, Formula(source, shapes, "int64", (), demand=demand))

    def _new_value(self) -> ir.Value:
        name = f"{self._node.name}:{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return ir.Value(name=name)

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if operand.dtype == object:
            return self._sizes_as_data(np.asarray(operand), "int64")
        value = self._new_value()
        value.const_value = ir.Tensor(np.asarray(operand), name=value.name)
        self.state(value, operand.dtype.name, operand.shape)
        self._graph.register_initializer(value)
        return value

    def add(self, op: str, *inputs: Operand | None, **attributes: Attribute) -> ir.Value:
        """Adds a node with one output."""
        return self.add_with_outputs(op, 1, *inputs, **attributes)[0]

    def add_with_outputs(self, op: str, count: int, *inputs: Operand | None, **attributes: Attribute) -> list[ir.Value]:
        values = [None if operand is None else self.value(operand) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        outputs = [self._new_value() for _ in range(count)]
        node = ir.node(op, values, attributes, outputs=outputs, name=self._node.name)
        folded = self._learn_and_fold(node)
        self._place(node)
        return [self.value(operand) for operand in folded if operand is not None] if folded else outputs

    def add_function(
        self, inputs: Sequence[Operand], shape: Sequence[Size], dtype: str, body: Body, sizes: Sequence[Size] = ()
    ) -> ir.Value:
        """Adds a call of a function in MLIR, whose result has that shape and type. `body` may also spell `sizes`."""
        values, shapes = self._arguments(list(map(self.value, inputs)), (*shape, *sizes))
        return self._add_formula(values, Formula(_source(values, shapes, body), shapes, dtype, tuple(shape)))

    def _sizes_as_data(self, elements: Array, dtype: str) -> ir.Value:
        sizes, type = tuple(elements.flat), TensorType(elements.shape, SIGNLESS[dtype])
        values, shapes = self._arguments([], sizes)
        source = _source(values, shapes, lambda fn: fn.from_sizes(sizes, type))
        return self._add_formula(values, Formula(source, shapes, dtype, elements.shape, elements=sizes))

    def _arguments(self, inputs: Sequence[ir.Value], sizes: Sequence[Size]) -> tuple[list[ir.Value], list[Sizes]]:
        """Returns the inputs and any further tensors that `sizes` are worked out from, with their shapes."""
        values, shapes = list(inputs), list(map(self.sizes, inputs))
        for symbol in symbols_of(*sizes):
            if not any(tells(size, symbol) for shape in shapes for size in shape):
                origin, axis = self.origins[symbol]
                shape = [size_of(Symbol("unread")) if is_open(size) else size for size in self.sizes(origin)]
                shape[axis] = size_of(symbol)
                values.append(origin)
                shapes.append(tuple(shape))
        for value in (value for value in values if dtype_of(value) not in SIGNLESS):
            raise Declined(f"depends on {value.name}, whose type {dtype_of(value)} is not supported there")
        return values, shapes

    def _add_formula(self, inputs: Sequence[ir.Value], formula: Formula) -> ir.Value:
        result = self._new_value()
        node = ir.node(FUNCTION_OP, inputs, domain=OURS, outputs=[result], name=self._node.name)
        node.meta[FUNCTION_OP] = formula
        self.state(result, formula.dtype, formula.shape)
        if formula.elements is not None:
            self.learn(node)
        self._place(node)
        return result

    def add_loop(
        self, count: Size, carried: Sequence[ir.Value], step: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]]
    ) -> list[ir.Value]:
        """Adds a Loop. `step` takes the iteration's number and the carried values, and gives the next ones."""
        number, goes_on, *held = inputs = [self._new_value() for _ in range(2 + len(carried))]
        self.state(number, "int64", ())
        self.state(goes_on, "bool", ())
        for value, start in zip(held, carried, strict=True):
            self.state(value, dtype_of(start), self.sizes(start))
        body = ir.Graph(inputs, [], nodes=[], name="body")
        with self._scope(body):
            body.outputs.extend([self.add("Identity", value) for value in (goes_on, *step(number, held))])
        return self.add_with_outputs("Loop", len(carried), self.integer(count), None, *carried, body=body)

    def inline(self, body: ir.Graph, inputs: Sequence[Operand]) -> list[ir.Value]:
        """Adds a copy of a subgraph's nodes, which holds no subgraph itself. Returns its outputs."""
        copies = {value: self.value(operand) for value, operand in zip(body.inputs, inputs, strict=True)}
        for value in body.initializers.values():
            assert value.const_value is not None
            copies[value] = self.value(value.const_value.numpy())
        for node in body:
            operands = [value and copies.get(value, value) for value in node.inputs]
            outputs = [self._new_value() for _ in node.outputs]
            for old, new in zip(node.outputs, outputs, strict=True):
                new.type, new.shape, copies[old] = old.type, old.shape, new
            copy = ir.node(node.op_type, operands, node.attributes, domain=node.domain, outputs=outputs, name=node.name)
            copy.meta.update(node.meta)
            self._learn_and_fold(copy)
            self._place(copy)
        return [copies.get(value, value) for value in body.outputs]

    def integer(self, size: Size, dtype: str = "int64") -> Operand:
        """Returns a size as a scalar."""
        return self._sizes_as_data(np.array(size, object), dtype) if is_open(size) else np.array(size, dtype)

    def count(self, size: Size, dtype: str = "int64") -> Operand:
        """Returns the vector of the numbers below `size`."""
        if isinstance(size, int):
            return np.arange(size, dtype=dtype)
        return self.add("Range", np.array(0, dtype), self.integer(size, dtype), np.array(1, dtype))

    def look_up(self, table: ir.Value, ids: ir.Value) -> ir.Value:
        """Gathers for ops that allow no negative index. Such a one is sent past the end, for a guard to refuse."""
        is_negative = self.add("Less", ids, np.array(0, dtype_of(ids)))
        end = self.integer(self.sizes(table)[0], dtype_of(ids))
        return self.add("Gather", table, self.add("Where", is_negative, end, ids))

    def below(self, numbers: ir.Value, limit: Size) -> ir.Value:
        """Returns the numbers by way of a table of those from 0 up to the limit, so that a guard refuses any other."""
        return self.look_up(self.value(self.count(limit, dtype_of(numbers))), numbers)

    def column(self, vector: Operand) -> Operand:
        return self.add("Unsqueeze", vector, integers(1)) if isinstance(vector, ir.Value) else vector.reshape(-1, 1)

    def cast(self, operand: Operand, dtype: str) -> ir.Value:
        value = self.value(operand)
        return (
            value if dtype_of(value) == dtype else self.add("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)))
        )

    def reshape(self, operand: Operand, *shape: Size) -> ir.Value:
        """One size may be -1. A size of 0 stands for itself."""
        value = self.value(operand)
        if -1 in shape:
            rest = product(self.sizes(value)) // product(size for size in shape if size != -1)
            shape = tuple(rest if size == -1 else size for size in shape)
        return value if self.shape(value) == shape else self.add("Reshape", value, integers(*shape), allowzero=1)

    def slice(self, value: ir.Value, axis: int, start: Size, end: Size) -> ir.Value:
        return self.add("Slice", value, integers(start), integers(end), integers(axis))

    def pad(self, value: ir.Value, pads: Mapping[int, tuple[Size, Size]], fill: Operand | None = None) -> ir.Value:
        """`pads` has what goes before and after some axes. That is zeros, unless `fill` is given."""
        befores, afters = zip(*(pads.get(axis, (0, 0)) for axis in range(len(self.sizes(value)))), strict=True)
        return value if {*befores, *afters} == {0} else self.add("Pad", value, integers(*befores, *afters), fill)

    def reduce(self, op: str, value: ir.Value, axis: int = -1, keepdims: int = 1) -> ir.Value:
        """Adds a reduction along one axis, such as ReduceMax."""
        if self.opset < _AXES_AS_INPUT and op != "ReduceSum":
            return self.add(op, value, axes=[axis], keepdims=keepdims)
        return self.add(op, value, integers(axis), keepdims=keepdims)


def _source(values: Sequence[ir.Value], shapes: Sequence[Sizes], body: Body) -> str:
    types = [TensorType(shape, SIGNLESS[dtype_of(value)]) for value, shape in zip(values, shapes, strict=True)]
    fn = emit.Function(types, FUNCTION_NAME)
    return fn.text(body(fn))


def _assertion(demand: Demand, text: str, fn: emit.Function) -> emit.Value:
    """The text holds a user's names. A guard's message ends at a semicolon or with its line."""
    predicate = "eq" if demand.relation == "==" else "sle"
    holds = fn.scalar("holds", f"arith.cmpi {predicate}, {fn.size(demand.left)}, {fn.size(demand.right)} : index")
    plain = re.sub(r"[;\s]", " ", text).encode(errors="replace")
    escaped = re.sub(rb"[^\w ]", lambda byte: b"\\%02X" % byte[0][0], plain).decode()
    fn.write(f'cf.assert {holds}, "{escaped}"')
    return fn.from_sizes([0], TensorType((), I64))

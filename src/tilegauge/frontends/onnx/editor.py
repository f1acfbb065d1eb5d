"""Walks an ONNX graph and replaces nodes with others, which keep the name of the node that they stand for.

On the way, arithmetic on shapes is worked out, and each demand on sizes becomes a guard: a function that asserts it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.inference import FUNCTION_OP, OURS, Formula, Inference, Misfit, formula_of, release
from tilegauge.frontends.onnx.nodes import Declined, dtype_of, op_of, subgraphs_of
from tilegauge.frontends.onnx.shapes import Meeting, Sizes, Unknown, meetings_of
from tilegauge.frontends.unsupported import OpFault, UnsupportedOps
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import Demand, Size, Symbol, fixed, is_open, product, size_of, symbols_of, tells
from tilegauge.ir.types import DTYPES, I8, I64, TensorType
from tilegauge.ir.writing import emit
from tilegauge.ir.writing.recurrence import recurrence_text

Attribute: TypeAlias = int | float | str | Sequence[int] | ir.Attr | ir.Graph
Body: TypeAlias = Callable[[emit.Function], emit.Value]

FUNCTION_NAME = "function"  # until it has its place in a module
SIGNLESS = {dtype.numpy_name: DTYPES[name.removeprefix("u")] for name, dtype in DTYPES.items()}
_FAULT = "tilegauge.fault"  # in the meta of a node that was declined
_AXES_AS_INPUT = 18  # the opset from which reductions other than the sum take their axes so


def integers(*values: Size) -> Array:
    return np.array(values, object if is_open(*values) else np.int64)


def declined(node: ir.Node, reason: object) -> UnsupportedOps:
    return UnsupportedOps([OpFault(node.name or "", node.op_type, str(reason))])


def fault_of(node: ir.Node) -> OpFault | None:
    """Returns why a walk has declined the node, if one has."""
    return OpFault(node.name or "", node.op_type, str(node.meta[_FAULT])) if _FAULT in node.meta else None


def misfit_in(branch: ir.Graph) -> str:
    """Says why a branch fails whenever it is taken, or nothing if it may not."""
    misfits = (node for node in branch if isinstance(node.meta.get(_FAULT), Misfit))
    return next((str(declined(node, node.meta[_FAULT])) for node in misfits), "")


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
        """Replaces nodes by the names of their ops. Says whether any was. A declined one stays, with its fault."""
        return self._walk(self._graph, expansions)

    def require_named_sizes(self, names: Mapping[ir.Value, Sequence[int | str]]) -> None:
        """Guards that the inputs' open sizes of one name are equal. Later walks learn that from the guards."""
        if len(self._graph):
            self._place = partial(self._graph.insert_before, self._graph[0])
        firsts: dict[int | str, Size] = {}
        for value, own in names.items():
            for name, size in zip(own, self.shape(value) or (), strict=False):
                if is_open(size):
                    self.require_equal(firsts.setdefault(name, size), size, f"the model calls both sizes {name}")

    def require_equal(self, left: Size, right: Size, reason: str) -> None:
        """Guards that two sizes are equal, with a reason of its own for the message."""
        self.demands.require_equal(left, right)
        self._guard_demands(reason)

    def _walk(self, nodes: Iterable[ir.Node], expansions: Mapping[str, Expansion]) -> bool:
        is_changed = False
        for node in list(nodes):
            try:
                is_changed |= _FAULT not in node.meta and self._visit(node, expansions)
            except Declined as error:
                node.meta[_FAULT] = error
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                node.meta[_FAULT] = Misfit(f"has shapes or attributes that do not fit its op: {error}")
            del self.demands.recorded[len(self._guarded) :]  # those of a node that was declined
        return is_changed

    def _visit(self, node: ir.Node, expansions: Mapping[str, Expansion]) -> bool:
        graph, is_changed = node.graph, False
        assert graph is not None
        if op_of(node) in ("Loop", "Scan"):
            self.learn_iteration(node)
        for inner in subgraphs_of(node):
            with self._scope(inner):
                is_changed |= self._walk(inner, expansions)
        self._node, self._place = node, partial(graph.insert_before, node)
        outputs = self._learn_and_fold(node)
        if outputs is None and op_of(node) in expansions:
            outputs = self._expanded(node, expansions[op_of(node)])
            is_changed |= outputs is not None
        if outputs is not None:
            self._replace(node, outputs)
            graph.remove(node, safe=True)
            for inner in subgraphs_of(node):
                release(inner)
        return is_changed

    @contextmanager
    def _scope(self, graph: ir.Graph) -> Iterator[None]:
        guarded, place = self._guarded, self._place
        self._guarded, self._place, self._depth = list(guarded), graph.append, self._depth + 1
        try:
            with self.inside(graph):
                yield
        finally:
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
            self._spread_single_rows(node)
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

    def _meetings(self, node: ir.Node) -> list[Meeting]:
        return [one for one in meetings_of(self.call(node)) if node.op_type != "Expand" or not one.input]

    def _spread_single_rows(self, node: ir.Node) -> None:
        """Lets a size n meet n + m where n is 1, and not only where m is 0.

        Some decoders spread the causal mask of their new tokens over the cache so, which works for a single token.
        """
        for meeting in self._meetings(node):
            gap, value = meeting.other - meeting.size, node.inputs[meeting.input]
            is_sum = any(gap == size_of(symbol) for symbol in symbols_of(gap))
            if value and is_sum and self.sizes(value)[meeting.axis] == meeting.size:
                self.demands.require_le(meeting.size * gap, gap)
                rows = self.add("Min", self.count(meeting.other), self.integer(meeting.size - 1))
                node.replace_input_with(meeting.input, self.add("Gather", value, rows, axis=meeting.axis))

    def _pad_single_rows(self, node: ir.Node) -> None:
        """Lets an open size that is at most 1, such as that of `x[2:3]`, be broadcast: it is padded to a fixed 1."""
        known_le = self.demands.known_le
        while True:
            meetings = self._meetings(node)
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
            if not is_open(demand.left, demand.right) and (self.is_in_branch or not self._depth):
                relation = "equal to" if demand.relation == "==" else "at most"
                raise Misfit(f"needs a size of {demand.left} to be {relation} {demand.right}")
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

    def add_recurrence(self, layer: Recurrence, arguments: Sequence[ir.Value]) -> ir.Value:
        """Adds a call of the layer's function."""
        given = self.sizes(arguments[0])[:2]
        steps, batch = (size_of(Symbol(f"n{at}")) if is_open(size) else size for at, size in enumerate(given))
        shapes = [type.shape for type in layer.arguments(steps, batch).values()]
        source, shape = recurrence_text(layer, steps, batch, FUNCTION_NAME), layer.result(steps, batch).shape
        return self._add_formula(arguments, Formula(source, shapes, dtype_of(arguments[0]), shape, recurrence=layer))

    def sizes_in(self, numbers: Operand) -> list[Size]:
        """Returns the elements of a small tensor as sizes, and guards that none is negative.

        One that follows from the data becomes the length of a tensor that nothing reads.
        """
        value = self.cast(numbers, "int64")
        if (elements := self.elements(value)) is not None:
            for size in elements.flat:
                self.demands.require_le(0, size)
            return list(elements.flat)
        vector = self.reshape(value, count := fixed(product(self.sizes(value))))
        text = f"the node {self._node.name} ({self._node.op_type}) takes it for a size"
        sources = (_length_source(count, at, text) for at in range(count))
        lengths = [self._add_formula([vector], Formula(source, [(count,)], "int8", [None])) for source in sources]
        return [self.sizes(length)[0] for length in lengths]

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
        if not formula.recurrence:  # whose sizes are in symbols of its own
            self.state(result, formula.dtype, formula.shape)
        if formula.recurrence or formula.elements is not None:
            self.learn(node)
        self._place(node)
        return result

    def add_loop(
        self,
        limit: Operand | None,
        condition: Operand | None,
        carried: Sequence[tuple[ir.Value, Sequence[Size | None]]],
        step: Callable[[ir.Value, ir.Value, Sequence[ir.Value]], Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """Adds a Loop. Each carried value has its start, and its shape with None for a size that may change.

        `step` takes the iteration's number, the condition and the carried values, and gives all but the number anew.
        """
        number, goes_on, *held = inputs = [self._new_value() for _ in range(2 + len(carried))]
        self.state(number, "int64", ())
        self.state(goes_on, "bool", ())
        for value, (start, shape) in zip(held, carried, strict=True):
            self.state(value, dtype_of(start), shape)
        self._guard_demands()
        body = ir.Graph(inputs, [], nodes=[], name="body")
        with self._scope(body):
            body.outputs.extend([self.add("Identity", value) for value in step(number, goes_on, held)])
        return self.add_with_outputs("Loop", len(carried), limit, condition, *(one for one, _ in carried), body=body)

    def inline(
        self, body: ir.Graph, inputs: Sequence[Operand], expansions: Mapping[str, Expansion] | None = None
    ) -> list[ir.Value]:
        """Adds a copy of a subgraph's nodes, with these ops written out, and returns its outputs."""
        copy, own, place = body.clone(allow_outer_scope_values=True), self._node, self._place
        values = {old: self.value(operand) for old, operand in zip(copy.inputs, inputs, strict=True)}
        for old in copy.initializers.values():
            assert old.const_value is not None
            values[old] = self.value(old.const_value.numpy())
        for graph in (copy, *copy.subgraphs()):
            for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
                value.name = self._new_value().name
        # These stay, whatever becomes of the nodes that they read.
        ends = [ir.node("Identity", [value], outputs=[self._new_value()], name=own.name) for value in copy.outputs]
        copy.outputs.clear()
        for old, new in values.items():
            old.replace_all_uses_with(new)
        self._guard_demands()
        copy.remove(nodes := list(copy))
        for node in (*nodes, *ends):
            place(node)
        self._walk(nodes, expansions or {})
        self._node, self._place = own, place
        for end in ends:
            self.learn(end)
        return [end.outputs[0] for end in ends]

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


def _length_source(count: int, position: int, text: str) -> str:
    """Returns a function that takes so many numbers, and gives a tensor as long as one of them says."""
    fn, type = emit.Function([TensorType((count,), I64)], FUNCTION_NAME), TensorType((size_of(Symbol("n")),), I8)
    (numbers,) = fn.arguments
    number = fn.scalar("number", f"tensor.extract {numbers.name}[{fn.size(position)}] : {numbers.type}")
    length = fn.scalar("length", f"arith.index_cast {number} : i64 to index")
    write_assert(fn, f"sle, {fn.size(0)}, {length}", text)
    return fn.text(emit.Value(fn.scalar("empty", f"tensor.empty({length}) : {type}"), type))


def _assertion(demand: Demand, text: str, fn: emit.Function) -> emit.Value:
    predicate = "eq" if demand.relation == "==" else "sle"
    write_assert(fn, f"{predicate}, {fn.size(demand.left)}, {fn.size(demand.right)}", text)
    return fn.from_sizes([0], TensorType((), I64))


def write_assert(fn: emit.Function, comparison: str, text: str) -> None:
    """The text holds a user's names. A guard's message ends at a semicolon or with its line."""
    holds = fn.scalar("holds", f"arith.cmpi {comparison} : index")
    plain = re.sub(r"[;\s]", " ", text).encode(errors="replace")
    escaped = re.sub(rb"[^\w ]", lambda byte: b"\\%02X" % byte[0][0], plain).decode()
    fn.write(f'cf.assert {holds}, "{escaped}"')

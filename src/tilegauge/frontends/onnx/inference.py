"""What is known of a graph's values: their types, their open sizes, and the elements of constants and of shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.nodes import Declined, dtype_of, op_of, subgraphs_of
from tilegauge.frontends.onnx.shapes import ELEMENT_RULES, SHAPE_RULES, Call, Sizes, Unknown, require_fitting_inputs
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import (
    Demand,
    Demands,
    Factor,
    Size,
    Symbol,
    fixed_shape,
    is_open,
    size_of,
    substituted,
    symbols_of,
    tells,
)

OURS, FUNCTION_OP = "tilegauge", "Function"  # the domain and the op of a node that has a `Formula`
_SMALL = 1024  # elements of a constant that may hold a shape
_FOLLOWED = 64  # elements of a tensor that is worked out
_FOLLOWED_BITS = {"int64": 63, "int32": 31, "bool": 1}  # the types of such tensors
_NO_RULE = (Unknown, ArithmeticError, LookupError, ValueError)  # a malformed node may lie in a branch that is not taken


class Misfit(Declined):
    """A node's inputs have shapes that its op does not take, so that it fails whenever it runs."""


@dataclass(frozen=True)
class Formula:
    """A function in MLIR that a node calls. Its sizes are in symbols that the shapes of its arguments tell."""

    source: str
    arguments: Sequence[Sizes]
    dtype: str
    shape: Sequence[Size | None]  # None for a size that follows from the data
    elements: Sizes | None = None  # of a result that holds sizes
    demand: Demand | None = None  # that a guard asserts
    recurrence: Recurrence | None = None  # the layer, if the function is one; it is then not inlined


def formula_of(node: ir.Node) -> Formula | None:
    """Only we can give a node one, so no model's file brings MLIR of its own."""
    formula = node.meta.get(FUNCTION_OP) if node.domain == OURS else None
    return formula if isinstance(formula, Formula) else None


def release(graph: ir.Graph) -> None:
    """Ends a discarded subgraph's use of the values around it."""
    for node in graph.all_nodes():
        for at in range(len(node.inputs)):
            node.replace_input_with(at, None)


class Inference:
    """Learns the types of each node that it is shown, in order. The graph keeps them, with each open size nameless."""

    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 0)
        self.demands = Demands()
        self.origins: dict[Symbol, tuple[ir.Value, int]] = {}  # for each, a value and the axis that has it
        self.is_in_branch = False  # and in no loop within that
        self._open_shapes: dict[ir.Value, Sizes] = {}
        self._elements: dict[ir.Value, Array] = {}
        for value in model.graph.inputs:
            self._settle(value, None, is_guess=False)
        # A constant that was folded still has what was known of its node's output.
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            if (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())

    def shape(self, value: ir.Value) -> Sizes | None:
        """Returns None if the rank is not known."""
        if value in self._open_shapes:
            return tuple(map(self.demands.resolved, self._open_shapes[value]))
        is_static = isinstance(value.type, ir.TensorType) and value.shape is not None and value.shape.is_static()
        return value.shape.numpy() if is_static and value.shape is not None else None

    def sizes(self, value: ir.Value) -> Sizes:
        """Raises `Unknown` if the rank is not known."""
        if (shape := self.shape(value)) is None:
            raise Unknown
        return shape

    def are_known(self, *values: ir.Value | None) -> bool:
        """Says whether their ranks are. An input that is left out does not count."""
        return all(self.shape(value) is not None for value in values if value)

    def are_static(self, *values: ir.Value | None) -> bool:
        return self._open_shapes.keys().isdisjoint(values) and self.are_known(*values)

    def elements(self, value: ir.Value | None) -> Array | None:
        """Returns the elements of a small tensor of integers, as sizes, if they are known."""
        if value in self._elements:
            return np.asarray(np.frompyfunc(self.demands.resolved, 1, 1)(self._elements[value]), object)
        tensor = value.const_value if value else None
        if tensor is None or tensor.size > _FOLLOWED or dtype_of(value) not in _FOLLOWED_BITS:
            return None
        return tensor.numpy().astype(np.int64).astype(object)

    def call(self, node: ir.Node) -> Call:
        shapes = [self.shape(value) if value else None for value in node.inputs]
        return Call(node, shapes, list(map(self.elements, node.inputs)), self.demands)

    def state(self, value: ir.Value, dtype: str, shape: Sequence[Size | None]) -> None:
        """Gives a value its type. A size that is None becomes a symbol of its own."""
        value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        self._settle(value, shape)

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Enters a loop or a branch. What its nodes demand of sizes need not hold elsewhere."""
        outer, was_in_branch = self.demands, self.is_in_branch
        self.demands, self.is_in_branch = outer.copy(), not graph.inputs
        for value in graph.inputs:
            if value not in self._open_shapes:
                self._settle(value, None)
        try:
            yield
        finally:
            self.demands, self.is_in_branch = outer, was_in_branch

    def learn_iteration(self, node: ir.Node) -> None:
        """Gives the inputs of a Loop's or a Scan's body their types.

        A carried size is its start's, if a trial shows that an iteration which takes that size gives it back.
        """
        (body,), given = subgraphs_of(node), node.inputs[2:] if op_of(node) == "Loop" else node.inputs
        if None in given or not self.are_known(*given):
            return
        types: list[tuple[str, list[Size | None]]] = [(dtype_of(one), list(self.sizes(one))) for one in given if one]
        if op_of(node) == "Loop":
            # The number and the condition come first, and the condition is the first output.
            firsts = zip(("int64", "bool"), body.inputs, strict=False)
            types[:0] = [(dtype, [1] * len(value.shape or ())) for dtype, value in firsts]
            carried = {at: at - 1 for at in range(2, len(types))}
        else:
            count = node.attributes["num_scan_inputs"].as_int()
            carried = {at: at for at in range(len(types) - count)}
            axes = node.attributes.get_ints("scan_input_axes", [0] * count)
            for (_, shape), axis in zip(types[len(carried) :], axes, strict=True):
                del shape[axis]
        while self._drop_changing_sizes(body, types, carried):
            pass
        for value, (dtype, shape) in zip(body.inputs, types, strict=True):
            self.state(value, dtype, shape)

    def _drop_changing_sizes(
        self, body: ir.Graph, types: Sequence[tuple[str, list[Size | None]]], carried: Mapping[int, int]
    ) -> bool:
        """Tries a copy of the body on inputs of these types. `carried` has the output for some inputs' positions."""
        trial, has_dropped = body.clone(allow_outer_scope_values=True), False
        for value, (dtype, shape) in zip(trial.inputs, types, strict=True):
            self.state(value, dtype, shape)
        with self.inside(trial):
            for node in trial:
                with suppress(Declined, *_NO_RULE):
                    self.learn(node)
            for at, output in carried.items():
                shape, ends = types[at][1], dict(enumerate(self.shape(trial.outputs[output]) or ()))
                for axis, size in enumerate(shape):
                    if size is not None and self.demands.resolved(size) != ends.get(axis):
                        shape[axis], has_dropped = None, True
        release(trial)
        return has_dropped

    def learn(self, node: ir.Node) -> None:
        """The nodes of its subgraphs come first."""
        if formula := formula_of(node):
            self._learn_formula(node, formula)
        elif node.domain or subgraphs_of(node):
            self._learn_control_flow(node)
        elif not self.are_static(*node.inputs, *node.outputs) or not self._elements.keys().isdisjoint(node.inputs):
            self._infer(node)
        if not node.domain and node.op_type in ELEMENT_RULES and self.are_static(output := node.outputs[0]):
            shape, bits = fixed_shape(self.sizes(output)), _FOLLOWED_BITS.get(dtype_of(output))
            if bits and math.prod(shape) <= _FOLLOWED:
                with suppress(*_NO_RULE):
                    elements = np.asarray(ELEMENT_RULES[node.op_type](self.call(node), shape), object).reshape(shape)
                    if all(is_open(size) or -(2**bits) <= size < 2**bits for size in elements.flat):
                        self._elements[output] = elements

    def _settle(self, value: ir.Value, shape: Sequence[Size | None] | None, is_guess: bool = True) -> None:
        """Takes the fixed sizes that the value has already, where the shape has none."""
        if not isinstance(value.type, ir.TensorType):
            return
        stated = _fixed_sizes(value)
        shape = stated if shape is None else shape
        if shape is None:
            return
        if stated is None or len(stated) != len(shape):
            stated = shape
        sizes: list[Size] = []
        for axis, (old, new) in enumerate(zip(stated, shape, strict=True)):
            size = old if isinstance(old, int) and not isinstance(new, int) else new
            if size is None:
                symbol = Symbol(f"[{len(self.origins)}]", is_guess=is_guess)
                self.origins[symbol], size = (value, axis), size_of(symbol)
            sizes.append(size)
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
        if is_open(*sizes):
            self._open_shapes[value] = tuple(sizes)

    def _infer(self, node: ir.Node) -> None:
        with suppress(*_NO_RULE):
            require_fitting_inputs(self.call(node))
        shapes = self._by_onnx(node)
        if node.op_type == "Attention":  # ONNX takes an open length for 0. The shapes come when it is written out.
            shapes.clear()
        if node.op_type in SHAPE_RULES:
            with suppress(*_NO_RULE):
                shapes[node.outputs[0]] = SHAPE_RULES[node.op_type](self.call(node))
        for value in node.outputs:
            self._settle(value, shapes.get(value))

    def _by_onnx(self, node: ir.Node) -> dict[ir.Value, Sequence[Size | None]]:
        """Gives the outputs the element types that ONNX infers, and returns their shapes."""
        inputs = {value.name: value for value in node.inputs if value and value.name}
        open_sizes = dict.fromkeys(filter(is_open, (n for value in inputs.values() for n in self.shape(value) or ())))
        names = {size: str(number) for number, size in enumerate(open_sizes)}
        types, constants = {}, {}
        for name, value in inputs.items():
            if value.type is None:
                return {}
            types[name] = ir.serde.serialize_type(value.type)
            shape = self.shape(value)
            dims = value.shape if shape is None else ir.Shape([n if isinstance(n, int) else names[n] for n in shape])
            if dims is not None:
                ir.serde.serialize_shape_into(types[name], dims)
            if value.const_value is not None and value.const_value.size <= _SMALL:
                constants[name] = ir.serde.serialize_tensor(value.const_value)
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, constants)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            _, is_about_shapes, reason = str(error).rpartition("[ShapeInferenceError] ")
            if is_about_shapes and self.is_in_branch and self.are_known(*node.inputs):
                raise Misfit(f"has shapes that do not fit its op: {reason.strip()}") from None
            return {}
        sizes = {name: size for size, name in names.items()}
        shapes: dict[ir.Value, Sequence[Size | None]] = {}
        for value, proto in ((value, inferred[value.name]) for value in node.outputs if value.name in inferred):
            value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
            if (dims := ir.serde.deserialize_type_proto_for_shape(proto)) is None:
                continue
            shapes[value] = [dim if isinstance(dim, int) else sizes.get(str(dim.value)) for dim in dims]
            if not isinstance(value.type, ir.TensorType):  # a sequence has the shape of its tensors
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
        return shapes

    def _learn_formula(self, node: ir.Node, formula: Formula) -> None:
        if not self.are_known(*node.inputs):  # a node before it has since been declined
            return
        told: dict[Factor, Size] = {}
        for value, shape in zip(filter(None, node.inputs), formula.arguments, strict=True):
            for size, actual in zip(shape, self.sizes(value), strict=True):
                for symbol in (symbol for symbol in symbols_of(size) if tells(size, symbol)):
                    told.setdefault(symbol, actual // (size // size_of(symbol)))

        def current(size: Size) -> Size:
            return substituted(size, told.get)

        (output,) = node.outputs
        self.state(output, formula.dtype, [None if size is None else current(size) for size in formula.shape])
        if formula.elements is not None:
            elements = np.array(list(map(current, formula.elements)), object)
            self._elements[output] = elements.reshape(fixed_shape(self.sizes(output)))
        if demand := formula.demand:
            self.demands.require(Demand(current(demand.left), demand.relation, current(demand.right)))

    def _learn_control_flow(self, node: ir.Node) -> None:
        """An output has the sizes that its two sources share. A foreign op's keeps what the model states."""
        sources: list[Sequence[ir.Value | None]] = [graph.outputs for graph in subgraphs_of(node)]
        if node.op_type == "Loop" and sources:
            sources = [node.inputs[2:], sources[0][1:]]
        pairs = dict(zip(node.outputs, zip(*sources, strict=False), strict=False)) if len(sources) == 2 else {}
        for output in node.outputs:
            shape = None
            if output in pairs and all(map(dtype_of, pairs[output])):
                first, second = (self.shape(value) or _fixed_sizes(value) for value in pairs[output] if value)
                output.type = next(value.type for value in pairs[output] if value)
                if first is not None and second is not None and len(first) == len(second):
                    shape = [one if one == other else None for one, other in zip(first, second, strict=True)]
            self._settle(output, shape)


def _fixed_sizes(value: ir.Value) -> Sequence[Size | None] | None:
    """Returns what the graph says of a value's shape."""
    return None if value.shape is None else [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]

"""What is known of a graph's values: their types, their open sizes, and the elements of constants and of shapes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.shapes import ELEMENT_RULES, SHAPE_RULES, Call, Sizes, Unknown, demands
from tilegauge.ir.sizes import Demands, Size, Symbol, fixed_shape, is_open, known_lt, size_of

KEEPS_AXES = "tilegauge_keeps_axes"  # an attribute: so many leading axes of a node's result are its first input's
_SMALL = 1024  # elements of a constant that may hold a shape
_FOLLOWED = 64  # elements of a tensor that is worked out
_FOLLOWED_TYPES = ("int64", "int32", "bool")


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: Any) -> Iterator[Any]:
    """Yields the graph, and those of its loops and branches."""
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from all_graphs(inner)


def attributes_of(node: Any) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


class Inference:
    """Starts from the types that the model states, and learns those of each node that it is shown, in order.

    A constant is known only if its data has been loaded.
    """

    def __init__(self, model: Any) -> None:
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        graphs = list(all_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        self._constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        values = (value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info))
        self._types = {value.name: value.type for value in values if value.type.tensor_type.elem_type}
        self._types |= {name: type_of(tensor) for name, tensor in self._constants.items()}
        self._open_shapes: dict[str, Sizes] = {}
        self._elements: dict[str, Array] = {}
        self._equalities = Demands()
        self.origins: dict[Symbol, tuple[str, int]] = {}  # for each, a value and the axis that has it
        for value in model.graph.input:
            dims = [(axis, dim.dim_param) for axis, dim in enumerate(value.type.tensor_type.shape.dim)]
            if (shape := self.shape(value.name)) and -1 in shape:
                self._open_shapes[value.name] = tuple(
                    self._symbol(name, value.name, axis, is_guess=False) if shape[axis] == -1 else shape[axis]
                    for axis, name in dims
                )

    def _symbol(self, name: str, value: str, axis: int, is_guess: bool = True) -> Size:
        symbol = Symbol(f"[{name or f'{value}:{axis}'}]", is_guess=is_guess)
        self.origins.setdefault(symbol, (value, axis))
        return size_of(symbol)

    def constant(self, name: str) -> "Array | None":
        tensor = self._constants.get(name)
        return numpy_helper.to_array(tensor) if tensor and tensor.data_location != tensor.EXTERNAL else None

    def elements(self, name: str) -> "Array | None":
        """Returns those of a small tensor of integers, as Python's own or as open sizes, if they are known."""
        if name in self._elements:
            return np.asarray(np.frompyfunc(self._equalities.resolved, 1, 1)(self._elements[name]), object)
        is_small = name in self._constants and math.prod(self._constants[name].dims) <= _FOLLOWED
        constant = self.constant(name) if is_small and self.dtype(name) in _FOLLOWED_TYPES else None
        return None if constant is None else constant.astype(np.int64).astype(object)

    def note_elements(self, name: str, elements: Array) -> None:
        self._elements[name] = elements

    def dtype(self, name: str) -> str:
        """Returns NumPy's name of the value's type, or nothing if that is not known."""
        code = self._types[name].tensor_type.elem_type if name in self._types else 0
        return str(helper.tensor_dtype_to_np_dtype(code).name) if code else ""

    def shape(self, name: str) -> Sizes | None:
        """Returns None if the rank is not known. A size is -1 where not even an open size stands for it."""
        if name in self._open_shapes:
            return tuple(map(self._equalities.resolved, self._open_shapes[name]))
        return _sizes(self._types[name], {}) if name in self._types else None

    def sizes(self, name: str) -> Sizes:
        """Returns the shape of a value for which `are_known` holds."""
        return self.shape(name) or ()

    def are_known(self, *names: str) -> bool:
        """Says whether each of their sizes is fixed or open. An empty name, for an input left out, does not count."""
        return all((shape := self.shape(name)) is not None and -1 not in shape for name in names if name)

    def are_static(self, *names: str) -> bool:
        return self.are_known(*names) and not self._open_shapes.keys() & set(names)

    def call(self, node: Any) -> Call:
        shapes = [self.shape(name) if name and self.are_known(name) else None for name in node.input]
        return Call(attributes_of(node), shapes, list(map(self.elements, node.input)), list(map(bool, node.input)))

    def learn(self, node: Any, always_runs: bool) -> None:
        """What a node in a branch demands of sizes need not hold elsewhere."""
        if node.op_type == "Loop":
            self._note_carried_types(node)
        is_standard = node.domain in ("", "ai.onnx")
        if not self.are_static(*node.output) and not self._open_shapes.keys() >= set(node.output):
            if is_standard and always_runs:
                for left, right in demands(node.op_type, self.call(node)):
                    self._equalities.require_equal(left, right)
            self._infer(node, is_standard and not subgraphs(node))
        if is_standard and node.op_type in ELEMENT_RULES and self.are_static(output := node.output[0]):
            shape, dtype = fixed_shape(self.sizes(output)), self.dtype(output)
            is_lossy = node.op_type == "Cast" and dtype == "bool"
            if dtype in _FOLLOWED_TYPES and math.prod(shape) <= _FOLLOWED and not is_lossy:
                with suppress(Unknown):
                    elements = ELEMENT_RULES[node.op_type](self.call(node), shape)
                    self._elements[output] = np.asarray(elements, object).reshape(shape)

    def _infer(self, node: Any, has_schema: bool) -> None:
        """A size that nothing tells becomes a symbol of its own."""
        inputs = [name for name in node.input if name]
        names = {str(size): size for name in inputs for size in self.sizes(name) if is_open(size)}
        inferred = self._by_onnx(node, inputs) if has_schema and self._types.keys() >= set(inputs) else {}
        shapes = {name: _sizes(type, names) for name, type in inferred.items()}
        if has_schema and node.op_type in SHAPE_RULES:
            with suppress(Unknown):
                shapes[node.output[0]] = SHAPE_RULES[node.op_type](self.call(node))
        if keeps := attributes_of(node).get(KEEPS_AXES):
            shapes[node.output[0]] = (*self.sizes(node.input[0])[:keeps], *self.sizes(node.output[0])[keeps:])
        for name in filter(None, node.output):
            known = inferred.get(name) or self._types.get(name)
            stated = _sizes(self._types[name], {}) if name in self._types else None
            if known is None or (shape := stated if shapes.get(name) is None else shapes[name]) is None:
                self._types |= {} if known is None else {name: known}
                continue
            if stated and len(stated) == len(shape):
                shape = tuple(
                    old if old != -1 and (is_open(new) or known_lt(new, 0)) else new
                    for old, new in zip(stated, shape, strict=True)
                )
            shape = tuple(self._symbol("", name, axis) if size == -1 else size for axis, size in enumerate(shape))
            self.state(name, known.tensor_type.elem_type, shape)

    def state(self, name: str, element_type: int, shape: Sizes) -> None:
        self._types[name] = helper.make_tensor_type_proto(
            element_type, [n if isinstance(n, int) else None for n in shape]
        )
        if is_open(*shape):
            self._open_shapes[name] = shape

    def _by_onnx(self, node: Any, inputs: list[str]) -> dict[str, Any]:
        types = {name: self._types[name] for name in inputs}
        for name in self._open_shapes.keys() & types.keys():
            dims = [size if isinstance(size, int) else str(size) for size in self.sizes(name)]
            types[name] = helper.make_tensor_type_proto(types[name].tensor_type.elem_type, dims)
        constants = {name: self._constants[name] for name in inputs if name in self._constants}
        small = {name: tensor for name, tensor in constants.items() if math.prod(tensor.dims) <= _SMALL}
        with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small)
            return {name: type for name, type in inferred.items() if type.tensor_type.elem_type}
        return {}

    def _note_carried_types(self, loop: Any) -> None:
        """ONNX infers no shape for what a loop carries, even where the body says that it stays the same."""
        (body,) = subgraphs(loop)
        for start, end, output in zip(loop.input[2:], body.output[1:], loop.output, strict=False):
            if self.are_static(start) and self.shape(start) == self.shape(end.name):
                self._types[output] = self._types[start]


def _sizes(type: Any, names: dict[str, Size]) -> Sizes | None:
    if not type.tensor_type.HasField("shape"):
        return None
    dims = type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else names.get(dim.dim_param, -1) for dim in dims)


def type_of(tensor: Any) -> Any:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

"""Replaces nodes of an ONNX graph with others, which keep the name of the node that they stand for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegauge.core.cases import Array

Operand: TypeAlias = "str | Array | np.generic"  # a value's name, or a new constant
# Adds nodes and returns what stands for each output of the node, or returns None and adds nothing.
Expansion: TypeAlias = Callable[["Editor", Any], "Sequence[Operand] | None"]

MICROSOFT = "com.microsoft"
_AXES_AS_INPUT = 18  # the opset from which reductions take their axes so
_SMALL = 1024  # elements of a constant that may hold a shape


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


def inputs_of(node: Any, count: int) -> list[str]:
    """Returns so many inputs. One that is left out is an empty name."""
    return [*node.input, *[""] * count][:count]


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


class Editor:
    """Knows the types that the model states, and infers those of each node as it goes.

    A constant is known only if its data has been loaded.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        graphs = list(all_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        values = (value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info))
        self._types = {value.name: value.type for value in values if value.type.tensor_type.elem_type}
        self._types |= {name: _type_of(tensor) for name, tensor in self._constants.items()}
        self._names = {*self._types, *self.producers}
        self._written: list[Any] = []
        self._node_name = ""

    def constant(self, name: str) -> "Array | None":
        tensor = self._constants.get(name)
        return numpy_helper.to_array(tensor) if tensor and tensor.data_location != tensor.EXTERNAL else None

    def dtype(self, name: str) -> str:
        """Returns NumPy's name of the value's type, or nothing if that is not known."""
        code = self._types[name].tensor_type.elem_type if name in self._types else 0
        return str(helper.tensor_dtype_to_np_dtype(code).name) if code else ""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns None if the rank is not known. A size that is not known is -1."""
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return None
        return tuple(
            dim.dim_value if dim.HasField("dim_value") else -1 for dim in self._types[name].tensor_type.shape.dim
        )

    def sizes(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a value for which `are_static` holds."""
        return self.shape(name) or ()

    def are_static(self, *names: str) -> bool:
        """Says whether all their sizes are known. An empty name, for an input that is left out, does not count."""
        return all((shape := self.shape(name)) is not None and -1 not in shape for name in names if name)

    def _fresh(self) -> str:
        name = f"{self._node_name}:{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        initializers = self._model.graph.initializer
        initializers.append(numpy_helper.from_array(np.asarray(operand), name := self._fresh()))
        self._constants[name], self._types[name] = initializers[-1], _type_of(initializers[-1])
        return name

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.add_with_outputs(op, 1, *inputs, **attributes)[0]

    def add_with_outputs(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        outputs = [self._fresh() for _ in range(count)]
        self._write(helper.make_node(op, list(map(self.named, inputs)), outputs, self._node_name, **attributes))
        return outputs

    def number(self, value: float, like: str) -> Array:
        """Returns a scalar of another value's type."""
        return np.array(value, self.dtype(like) or "float32")

    def cast(self, operand: Operand, dtype: str) -> str:
        return self.add("Cast", operand, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, operand: Operand, *shape: int) -> str:
        return self.add("Reshape", operand, integers(*shape))

    def slice(self, value: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", value, integers(start), integers(end), integers(axis))

    def reduce_rows(self, op: str, value: str, keepdims: int) -> str:
        """Adds a reduction along the last axis, such as ReduceMax."""
        if self.opset < _AXES_AS_INPUT:
            return self.add(op, value, axes=[-1], keepdims=keepdims)
        return self.add(op, value, integers(-1), keepdims=keepdims)

    def inline(self, body: Any, inputs: Sequence[Operand]) -> list[str]:
        """Adds a copy of a subgraph's nodes, which holds no subgraph itself. Returns the names of its outputs."""
        names = {value.name: self.named(operand) for value, operand in zip(body.input, inputs, strict=True)}
        names |= {tensor.name: self.named(numpy_helper.to_array(tensor)) for tensor in body.initializer}
        for node in body.node:
            names |= {name: self._fresh() for name in node.output if name}
            copy = _copy(node)
            copy.input[:], copy.output[:] = (
                [names.get(name, name) for name in own] for own in (node.input, node.output)
            )
            self._write(copy)
        return [names.get(value.name, value.name) for value in body.output]

    def _write(self, node: Any) -> None:
        self._written.append(node)
        if node.op_type == "Loop":
            self._note_carried_types(node)
        inputs = [name for name in node.input if name]
        if self.are_static(*node.output) or node.domain not in ("", "ai.onnx") or not self._types.keys() >= set(inputs):
            return
        constants = {name: self._constants[name] for name in inputs if name in self._constants}
        small = {name: tensor for name, tensor in constants.items() if math.prod(tensor.dims) <= _SMALL}
        with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            schema, types = onnx.defs.get_schema(node.op_type, self.opset), {name: self._types[name] for name in inputs}
            inferred = {} if subgraphs(node) else onnx.shape_inference.infer_node_outputs(schema, node, types, small)
            self._types |= {name: type for name, type in inferred.items() if type.tensor_type.HasField("shape")}

    def _alias(self, name: str, value: str) -> None:
        """Gives the value an output's name. If its own type could not be inferred, it is that output's."""
        if name in self._types:
            self._types.setdefault(value, self._types[name])
        self._write(helper.make_node("Identity", [value], [name], self._node_name))

    def _note_carried_types(self, loop: Any) -> None:
        """ONNX infers no shape for what a loop carries, even where the body says that it stays the same."""
        (body,) = subgraphs(loop)
        for start, end, output in zip(loop.input[2:], body.output[1:], loop.output, strict=False):
            if self.are_static(start) and self.shape(start) == self.shape(end.name):
                self._types[output] = self._types[start]

    def expand(self, expansions: Mapping[str, Expansion]) -> bool:
        """Replaces nodes by the names of their ops. Says whether any was."""
        return any(node.op_type in expansions for node in self.nodes) and self._expand(self._model.graph, expansions)

    def _expand(self, graph: Any, expansions: Mapping[str, Expansion]) -> bool:
        written, is_changed = list[Any](), False
        for node in graph.node:
            is_changed |= any([self._expand(inner, expansions) for inner in subgraphs(node)])  # noqa: C419
            self._written, self._node_name, expansion = written, node.name, expansions.get(node.op_type)
            outputs = expansion(self, node) if expansion and node.domain in ("", "ai.onnx", MICROSOFT) else None
            if outputs is None:
                self._write(_copy(node))
                continue
            is_changed = True
            for name, output in zip(node.output, outputs, strict=False):
                if name:
                    self._alias(name, self.named(output))
        ports = {value.name for value in (*graph.input, *graph.output)}
        made = [name for node in written for name in node.output if name in self._types]
        for value in graph.output:
            if value.name in made:
                value.type.CopyFrom(onnx.TypeProto.FromString(self._types[value.name].SerializeToString()))
        infos = [helper.make_value_info(name, self._types[name]) for name in made if name not in ports]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(written)
        graph.value_info.extend(infos)
        return is_changed


def _type_of(tensor: Any) -> Any:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)


def _copy(node: Any) -> Any:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy

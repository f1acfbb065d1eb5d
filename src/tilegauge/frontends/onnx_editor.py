"""Replaces nodes of an ONNX graph with others, which keep the name of the node that they stand for."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegauge.core.cases import Array

Operand: TypeAlias = "str | Array | np.generic"  # a value's name, or a new constant
Expansion: TypeAlias = Callable[[Any], "list[Operand] | None"]  # takes a node


class Editor:
    """Types and shapes are those that the graph states. Constants are known only if their data has been loaded."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        self._types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        self._names = {*self._constants, *self._types, *(name for node in graph.node for name in node.output)}
        self._nodes: list[Any] = []
        self._node_name = ""

    def constant(self, name: str) -> "Array | None":
        tensor = self._constants.get(name)
        return numpy_helper.to_array(tensor) if tensor and tensor.data_location != tensor.EXTERNAL else None

    def dtype(self, name: str) -> str:
        """Returns NumPy's name of the value's type, or nothing if that is not known."""
        known = self._types[name].elem_type if name in self._types else 0
        code = self._constants[name].data_type if name in self._constants else known
        return str(helper.tensor_dtype_to_np_dtype(code).name) if code else ""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns None if the rank is not known. A size that is not known is 0."""
        if name in self._constants:
            return tuple(self._constants[name].dims)
        has_shape = name in self._types and self._types[name].HasField("shape")
        return tuple(dim.dim_value for dim in self._types[name].shape.dim) if has_shape else None

    def _fresh(self) -> str:
        name = f"{self._node_name}:{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name := self._fresh()))
        self._constants[name] = self.graph.initializer[-1]
        return name

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.add_with_outputs(op, 1, *inputs, **attributes)[0]

    def add_with_outputs(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        outputs = [self._fresh() for _ in range(count)]
        self._nodes.append(helper.make_node(op, list(map(self.named, inputs)), outputs, self._node_name, **attributes))
        return outputs

    def cast(self, operand: Operand, dtype: str) -> str:
        return self.add("Cast", operand, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def expand(self, expansions: Mapping[str, Expansion]) -> bool:
        """An expansion adds nodes and returns what stands for each output, or returns None and adds nothing.

        Says whether any node was replaced.
        """
        self._nodes, is_changed = [], False
        for node in self.graph.node:
            self._node_name, expansion = node.name, expansions.get(node.op_type)
            outputs = expansion(node) if expansion and node.domain in ("", "ai.onnx", "com.microsoft") else None
            if outputs is None:
                self._nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
                continue
            is_changed = True
            for name, output in zip(node.output, outputs, strict=False):
                self._nodes.append(helper.make_node("Identity", [self.named(output)], [name], node.name))
        if is_changed:
            del self.graph.node[:]
            self.graph.node.extend(self._nodes)
        return is_changed


def attributes_of(node: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def inputs_of(node: Any, count: int) -> list[str]:
    """Returns so many inputs. One that is left out is an empty name."""
    return [*node.input, *[""] * count][:count]

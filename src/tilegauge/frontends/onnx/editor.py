"""Replaces nodes of an ONNX graph with others, which keep the name of the node that they stand for."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.inference import KEEPS_AXES, Inference, subgraphs, type_of
from tilegauge.ir.sizes import Factor, OpenSize, Size, Symbol, is_open

Operand: TypeAlias = "str | Array | np.generic"  # a value's name, or a new constant
# Adds nodes and returns what stands for each output of the node, or returns None and adds nothing.
Expansion: TypeAlias = Callable[["Editor", Any], "Sequence[Operand] | None"]

MICROSOFT = "com.microsoft"
_AXES_AS_INPUT = 18  # the opset from which reductions take their axes so
OURS, FUNCTION_OP = "tilegauge", "Function"  # the domain and the op of a node that `add_function` adds
EVERY_OP = "*"  # among expansions
_DERIVATIONS = {"divsi": "Div", "minsi": "Min", "maxsi": "Max"}


def inputs_of(node: Any, count: int) -> list[str]:
    """Returns so many inputs. One that is left out is an empty name."""
    return [*node.input, *[""] * count][:count]


def integers(*values: Size) -> Array:
    """Any of them may be an open size."""
    return np.array(values, object if is_open(*values) else np.int64)


class Editor(Inference):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model = model
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._names = {*self._types, *self.producers}
        self._written: list[Any] = []
        self._node_name = ""
        self._depth = 0  # in loops and branches

    def _fresh(self) -> str:
        name = f"{self._node_name}:{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if operand.dtype == object:
            parts = [self.add("Unsqueeze", self.integer(size), integers(0)) for size in np.ravel(operand).tolist()]
            return self.add("Concat", *parts, axis=0)
        initializers = self._model.graph.initializer
        initializers.append(numpy_helper.from_array(np.asarray(operand), name := self._fresh()))
        self._constants[name], self._types[name] = initializers[-1], type_of(initializers[-1])
        return name

    def integer(self, size: Size, dtype: str = "int64") -> Operand:
        """Returns a scalar. An open size is worked out from the shapes that it comes from."""
        if not isinstance(size, OpenSize):
            return np.array(size, dtype)

        def value(factor: Factor) -> Operand:
            if isinstance(factor, Symbol):
                origin, axis = self.origins[factor]
                return self.add("Gather", self.add("Shape", origin), np.int64(axis))
            left, right = self.integer(factor.left), self.integer(factor.right)
            if factor.op == "floordivsi":  # Mod takes the divisor's sign
                return self.add("Div", self.add("Sub", left, self.add("Mod", left, right)), right)
            return self.add(_DERIVATIONS[factor.op], left, right)

        def combined(op: str, operands: Sequence[Operand]) -> Operand:
            return reduce(lambda left, right: self.add(op, left, right), operands)

        terms = [combined("Mul", [np.int64(count), *map(value, product)]) for product, count in size.terms.items()]
        return self.cast(combined("Add", terms), dtype)

    def count(self, size: Size, dtype: str = "int64") -> Operand:
        """Returns the vector of the numbers below `size`."""
        if isinstance(size, int):
            return np.arange(size, dtype=dtype)
        return self.add("Range", np.array(0, dtype), self.integer(size, dtype), np.array(1, dtype))

    def column(self, vector: Operand) -> Operand:
        return self.add("Unsqueeze", vector, integers(1)) if isinstance(vector, str) else np.reshape(vector, (-1, 1))

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Adds a node with one output, and returns that output's name."""
        return self.add_with_outputs(op, 1, *inputs, **attributes)[0]

    def add_with_outputs(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        outputs = [self._fresh() for _ in range(count)]
        self._write(helper.make_node(op, list(map(self.named, inputs)), outputs, self._node_name, **attributes))
        return outputs

    def add_function(self, source: str, inputs: Sequence[Operand], shape: Sequence[Size], dtype: str) -> str:
        """Adds a node that calls a function in MLIR, and returns the name of its result."""
        output, names = self._fresh(), list(map(self.named, inputs))
        self.state(output, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), tuple(shape))
        first = self.sizes(names[0]) if names else ()
        kept = len(list(takewhile(bool, map(operator.eq, first, shape))))
        attributes: dict[str, Any] = {"source": source, KEEPS_AXES: kept}
        self._written.append(helper.make_node(FUNCTION_OP, names, [output], self._node_name, domain=OURS, **attributes))
        return output

    def number(self, value: float, like: str) -> Array:
        """Returns a scalar of another value's type."""
        return np.array(value, self.dtype(like) or "float32")

    def cast(self, operand: Operand, dtype: str) -> str:
        return self.add("Cast", operand, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, operand: Operand, *shape: Size) -> str:
        return self.add("Reshape", operand, integers(*shape))

    def slice(self, value: str, axis: int, start: Size, end: Size) -> str:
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
        """A node whose elements turn out to be fixed becomes a constant."""
        self.learn(node, always_runs=not self._depth)
        output = node.output[0]
        if output in self._elements and not is_open(*self._elements[output].flat):
            tensor = numpy_helper.from_array(self._elements[output].astype(self.dtype(output)), output)
            node = helper.make_node("Constant", [], [output], node.name, value=tensor)
            self._constants[output] = tensor
        self._written.append(node)

    def _alias(self, name: str, value: str) -> None:
        """Gives the value an output's name. If its own type could not be inferred, it is that output's."""
        if name in self._types and self.shape(value) is None:
            self._types[value] = self._types[name]
        self._write(helper.make_node("Identity", [value], [name], self._node_name))

    def expand(self, expansions: Mapping[str, Expansion]) -> bool:
        """Replaces nodes by the names of their ops. Says whether any was."""
        is_wanted = EVERY_OP in expansions or any(node.op_type in expansions for node in self.nodes)
        return is_wanted and self._expand(self._model.graph, expansions)

    def _expand(self, graph: Any, expansions: Mapping[str, Expansion]) -> bool:
        written, is_changed = list[Any](), False
        for node in graph.node:
            self._depth += 1
            is_changed |= any([self._expand(inner, expansions) for inner in subgraphs(node)])  # noqa: C419
            self._depth -= 1
            self._written, self._node_name = written, node.name
            expansion = expansions.get(node.op_type) or expansions.get(EVERY_OP)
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


def _copy(node: Any) -> Any:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy

"""Reads the nodes and values of `onnx_ir`."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array

MICROSOFT = "com.microsoft"


class Declined(Exception):
    """We cannot import a node. The message follows the node's name in a sentence."""


def op_of(node: ir.Node) -> str:
    """Returns the op's name, after its domain unless that is ONNX's own."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def optional_inputs(node: ir.Node, *positions: int) -> list[ir.Value | None]:
    return [node.inputs[at] if at < len(node.inputs) else None for at in positions]


def required_inputs(node: ir.Node, *positions: int) -> list[ir.Value]:
    """Returns the inputs at these positions, or all of them."""
    values = optional_inputs(node, *positions) if positions else node.inputs
    if None in values:
        raise Declined("lacks an input that it needs")
    return [value for value in values if value]


def first_input(node: ir.Node) -> ir.Value:
    return required_inputs(node, 0)[0]


def has_used_output(node: ir.Node, position: int) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[position : position + 1])


def attributes_of(node: ir.Node, *left_out: str) -> dict[str, ir.Attr]:
    """Returns the attributes, to pass them on to another node."""
    return {name: attribute for name, attribute in node.attributes.items() if name not in left_out}


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def producer_of(value: ir.Value, op: str) -> ir.Node | None:
    """Returns the node that gives the value, if it has that op."""
    node = value.producer()
    return node if node and op_of(node) == op else None


def constant_of(value: ir.Value | None) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def dtype_of(value: ir.Value | None) -> str:
    """Returns NumPy's name of a tensor's element type, or nothing if that is not known."""
    return value.type.dtype.numpy().name if value and isinstance(value.type, ir.TensorType) and value.dtype else ""


def dtype_named_by(node: ir.Node, attribute: str) -> str:
    """Returns NumPy's name of the type that an attribute gives, or nothing if the node has none."""
    code = node.attributes.get_int(attribute, 0)
    return ir.DataType(code).numpy().name if code else ""


def is_float(value: ir.Value) -> bool:
    return "float" in dtype_of(value)


def number(value: float, like: ir.Value) -> Array:
    """Returns a scalar of another value's type."""
    return np.array(value, dtype_of(like) or "float32")


def largest(dtype: str) -> float:
    """Returns the largest finite number of a float type."""
    return float(ml_dtypes.finfo(np.dtype(dtype)).max)

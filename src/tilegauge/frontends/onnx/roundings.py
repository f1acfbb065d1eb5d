"""Finds where an ONNX model rounds its activations."""

from collections.abc import Mapping

import onnx
from onnx.numpy_helper import to_array

from tilegauge.frontends.onnx.dataflow import VIEWS, inner_nodes
from tilegauge.frontends.pieces import Dataflow, Rounding

_WHOLE_BYTES = {onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT16, onnx.TensorProto.UINT16}
_ROUNDS_TO_BYTES = 4  # MatMulNBits' `accuracy_level`
_QGEMM_SCALE = 7  # the input without which its result is in floats


def roundings_of(model: onnx.ModelProto, flow: Dataflow) -> dict[str, Rounding]:
    """Returns none at all if one cannot be cut, since that would spread through its layer, and pass for a fault."""
    nodes = [node for node, step in zip(model.graph.node, flow.steps, strict=True) if not flow.is_folded(step)]
    if any(_rounds_unseen(node, model) for node in nodes):
        return {}
    constants = {tensor.name: tensor for tensor in model.graph.initializer if not tensor.external_data}
    producers, roundings = {name: node for node in nodes for name in node.output}, dict[str, Rounding]()
    for node in nodes:
        roundings |= {node.output[0]: Rounding(0)} if _keeps_bytes(node, producers, constants) else _roundings(node)
    return roundings


def _rounds_unseen(node: onnx.NodeProto, model: onnx.ModelProto) -> bool:
    """Says whether a node rounds inside a loop, a branch or a function, or to another type than whole bytes."""
    if node.op_type == "QuantizeLinear":
        zero_points = [tensor.data_type for tensor in model.graph.initializer if tensor.name in node.input[2:]]
        stated = [attribute.i for attribute in node.attribute if attribute.name == "output_dtype" and attribute.i]
        return not _WHOLE_BYTES.issuperset(zero_points + stated)
    called = [inner for function in model.functions if function.name == node.op_type for inner in function.node]
    return node.op_type == "Round" or any(map(_roundings, (*inner_nodes(node), *called)))


def _keeps_bytes(
    node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto], constants: Mapping[str, onnx.TensorProto]
) -> bool:
    """Says whether a node quantizes again what was only moved since it was dequantized, and in the same way."""
    source = producers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
    while source and source.op_type in VIEWS:
        source = producers.get(source.input[0])
    if (
        not source
        or source.op_type != "DequantizeLinear"
        or not constants.keys() >= {*node.input[1:], *source.input[1:]}
    ):
        return False
    ours, theirs = ([to_array(constants[name]).tolist() for name in one.input[1:]] for one in (node, source))
    return ours == theirs


def _roundings(node: onnx.NodeProto) -> dict[str, Rounding]:
    op, integers = node.op_type, {attribute.name: attribute.i for attribute in node.attribute}
    if op == "DynamicQuantizeLinear":
        return {node.output[0]: Rounding(scale=node.output[1], zero_point=node.output[2])}
    if op == "DynamicQuantizeMatMul":
        return {node.input[0]: Rounding(block=0)}
    if op == "MatMulNBits" and integers.get("accuracy_level") == _ROUNDS_TO_BYTES:
        return {node.input[0]: Rounding(block=integers["block_size"])}
    if op == "QLinearSoftmax":
        return {node.output[0]: Rounding(steps=2)}  # ONNX Runtime rounds the inverse of its scale down
    gives_bytes = (
        op == "QuantizeLinear" or op.startswith("QLinear") or (op == "QGemm" and any(node.input[_QGEMM_SCALE:]))
    )
    return {node.output[0]: Rounding()} if gives_bytes else {}

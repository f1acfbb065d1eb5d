"""Finds where an ONNX model rounds its activations, and cuts it there. This module is a `Cutter`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.numpy_helper import to_array

from tilegauge.frontends.importer import Port
from tilegauge.frontends.layers import Operation, QuantizedGraph, Rounding, given_name
from tilegauge.frontends.onnx.dataflow import Dataflow, inner_nodes, values_read
from tilegauge.frontends.onnx.reading import inputs_of_model, read_model
from tilegauge.frontends.onnx.weights import weight_files
from tilegauge.ir.types import IO_TYPES

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad")
_ELEMENTWISE = {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Dropout", "Where"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Erf", "Min", "Max", "Sum"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Elu", "Softplus"),
    *_VIEWS,
    "Concat",
}
_WHOLE_BYTES = {onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT16, onnx.TensorProto.UINT16}
_ROUNDS_TO_BYTES = 4  # MatMulNBits' `accuracy_level`
_QGEMM_SCALE = 7  # the input without which its result is in floats


def read(path: Path, timeout_s: float) -> QuantizedGraph:
    model = read_model(path)
    flow, operations, roundings = Dataflow(model), [], dict[str, Rounding]()
    constants = {tensor.name: tensor for tensor in model.graph.initializer if not tensor.external_data}
    for node in (node for node in flow.nodes if not flow.is_folded(node)):
        inputs = tuple(name for name in values_read(node) if name in flow.varying)
        mixes = node.op_type.removeprefix("QLinear") not in _ELEMENTWISE
        operations.append(Operation(node.name, node.op_type, inputs, tuple(filter(None, node.output)), mixes))
        roundings |= {node.output[0]: Rounding(steps=0)} if _keeps_bytes(node, flow, constants) else _roundings(node)
    # A rounding that cannot be cut would spread through its layer, and pass for a fault.
    is_cut_everywhere = not any(_rounds_unseen(node, model) for node in flow.nodes if not flow.is_folded(node))
    varying = {name: rounding for name, rounding in roundings.items() if name in flow.varying and is_cut_everywhere}
    inputs, outputs = (tuple(port.name for port in ports) for ports in (inputs_of_model(model), model.graph.output))
    return QuantizedGraph(inputs, outputs, tuple(operations), varying)


def _rounds_unseen(node: onnx.NodeProto, model: onnx.ModelProto) -> bool:
    """Says whether a node rounds inside a loop, a branch or a function, or to another type than whole bytes."""
    if node.op_type == "QuantizeLinear":
        zero_points = [tensor.data_type for tensor in model.graph.initializer if tensor.name in node.input[2:]]
        stated = [attribute.i for attribute in node.attribute if attribute.name == "output_dtype" and attribute.i]
        return not _WHOLE_BYTES.issuperset(zero_points + stated)
    called = [inner for function in model.functions if function.name == node.op_type for inner in function.node]
    return node.op_type == "Round" or any(map(_roundings, (*inner_nodes(node), *called)))


def _keeps_bytes(node: onnx.NodeProto, flow: Dataflow, constants: Mapping[str, onnx.TensorProto]) -> bool:
    """Says whether a node quantizes again what was only moved since it was dequantized, and in the same way."""
    source = flow.producer(node.input[0]) if node.op_type == "QuantizeLinear" else None
    while source and source.op_type in _VIEWS:
        source = flow.producer(source.input[0])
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


def write(path: Path, cut: Sequence[Port], exposed: Sequence[str], output: Path, timeout_s: float) -> None:
    original = read_model(path)
    for name, file in weight_files(original, path).items():
        if not (copy := output.parent / name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    model = ir.from_proto(original)
    graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
    for port in cut:
        computed, dtype = values[port.name], ir.DataType.from_numpy(IO_TYPES[port.dtype or ""].numpy)
        given = ir.val(given_name(port.name), dtype, [None if size == "" else size for size in port.sizes])
        graph.inputs.append(given)
        computed.dtype = dtype
        source = _quantized_again(graph, given) if dtype == ir.DataType.INT8 else given
        for use in list(computed.uses()):
            use.node.replace_input_with(use.idx, source)
    graph.outputs.extend(values[name] for name in exposed)
    onnx.save(ir.to_proto(model), output)


def _quantized_again(graph: ir.Graph, given: ir.Value) -> ir.Value:
    """The import computes with signed bytes as unsigned ones if a QuantizeLinear makes them, as in the whole model."""
    one = ir.val(f"{given.name}/scale", const_value=ir.tensor(np.ones((), np.float32)))
    zero = ir.val(f"{given.name}/zero_point", const_value=ir.tensor(np.zeros((), np.int8)))
    real, quantized = ir.Value(name=f"{given.name}/real"), ir.Value(name=f"{given.name}/bytes")
    cast = ir.node("Cast", [given], {"to": int(ir.DataType.FLOAT)}, outputs=[real], name=real.name)
    quantize = ir.node("QuantizeLinear", [real, one, zero], outputs=[quantized], name=quantized.name)
    graph.register_initializer(one)
    graph.register_initializer(zero)
    graph.insert_before(graph[0], [cast, quantize])
    return quantized

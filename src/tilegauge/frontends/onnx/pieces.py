"""The steps of an ONNX model, and some of them as a model of their own."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from tilegauge.frontends.importer import LARGE_BYTES, Port
from tilegauge.frontends.onnx.dataflow import dataflow_of, inner_nodes, values_read
from tilegauge.frontends.onnx.jumps import jumps_of
from tilegauge.frontends.onnx.reading import all_graphs, read_model, subgraphs
from tilegauge.frontends.onnx.roundings import roundings_of
from tilegauge.frontends.onnx.weights import load_weights, weight_files
from tilegauge.frontends.pieces import Dataflow, Excerpt, given_name
from tilegauge.ir.types import IO_TYPES

_UNIT = (
    helper.make_tensor("given/scale", onnx.TensorProto.FLOAT, [], [1]),
    helper.make_tensor("given/zero_point", onnx.TensorProto.INT8, [], [0]),
)


class OnnxExcerpts:
    def __init__(self, path: Path) -> None:
        self._path, self._model = path, read_model(path)

    def dataflow(self) -> Dataflow:
        flow = dataflow_of(self._model)
        return replace(flow, roundings=roundings_of(self._model, flow), jumps=jumps_of(flow))

    def write(self, excerpt: Excerpt, output: Path) -> None:
        whole, nodes = self._model, [deepcopy(self._model.graph.node[at]) for at in excerpt.steps]
        computed = {name for node in nodes for name in node.output}
        given = {port.name: given_name(port.name) for port in excerpt.inputs if port.name in computed}
        declared = {value.name: value for value in (*whole.graph.input, *whole.graph.output)}
        inputs = [_value(given.get(port.name, port.name), port, declared) for port in excerpt.inputs]
        outputs = [_value(port.name, port, declared) for port in excerpt.outputs]
        signed = [port.name for port in excerpt.inputs if port.name in given and port.dtype == "i8"]
        for node in nodes:
            _read_instead(node, given | {name: f"{given[name]}/bytes" for name in signed})
        nodes = [*(node for name in signed for node in _quantized_again(given[name])), *nodes]
        read = {*(name for node in nodes for name in values_read(node)), *(value.name for value in outputs)}
        constants = [tensor for tensor in (*whole.graph.initializer, *_UNIT) if tensor.name in read]
        graph = helper.make_graph(nodes, "excerpt", inputs, outputs, constants)
        versions = {"opset_imports": whole.opset_import, "ir_version": max(whole.ir_version, 4)}
        model = helper.make_model(graph, functions=whole.functions, **versions)
        load_weights(model, weight_files(model, self._path))
        is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGE_BYTES
        onnx.save(model, output, save_as_external_data=is_large, location=f"{output.name}.data")


def _quantized_again(name: str) -> list[onnx.NodeProto]:
    """The import computes with signed bytes as unsigned ones if a QuantizeLinear makes them, as in the whole model."""
    real, quantized = f"{name}/real", f"{name}/bytes"
    return [
        helper.make_node("Cast", [name], [real], real, to=onnx.TensorProto.FLOAT),
        helper.make_node("QuantizeLinear", [real, *(tensor.name for tensor in _UNIT)], [quantized], quantized),
    ]


def _read_instead(node: onnx.NodeProto, given: dict[str, str]) -> None:
    for reader in (node, *inner_nodes(node)):
        reader.input[:] = [given.get(name, name) for name in reader.input]
    for value in (value for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for value in graph.output):
        value.name = given.get(value.name, value.name)


def _value(name: str, port: Port, declared: Mapping[str, onnx.ValueInfoProto]) -> onnx.ValueInfoProto:
    if not port.dtype:
        return declared.get(name, onnx.ValueInfoProto(name=name))
    sizes = [None if size == "" else size for size in port.sizes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(IO_TYPES[port.dtype].numpy), sizes)

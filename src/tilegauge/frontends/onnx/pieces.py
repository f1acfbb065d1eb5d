"""The steps of an ONNX model, and some of them as a model of their own."""

from copy import deepcopy
from pathlib import Path

import onnx
from onnx import helper

from tilegauge.frontends.importer import LARGE_BYTES, Port
from tilegauge.frontends.layers import given_name
from tilegauge.frontends.onnx.dataflow import inner_nodes, values_read
from tilegauge.frontends.onnx.reading import all_graphs, inputs_of_model, read_model, subgraphs
from tilegauge.frontends.onnx.weights import load_weights, weight_files
from tilegauge.frontends.pieces import Dataflow, Excerpt, Step
from tilegauge.ir.types import IO_TYPES

_NO_TENSORS = ("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "SplitToSequence", "Optional")


class OnnxExcerpts:
    def __init__(self, path: Path) -> None:
        self._path, self._model = path, read_model(path)

    def dataflow(self) -> Dataflow:
        graph = self._model.graph
        inputs = tuple(value.name for value in inputs_of_model(self._model))
        return Dataflow(inputs, tuple(value.name for value in graph.output), tuple(map(_step, graph.node)))

    def write(self, excerpt: Excerpt, output: Path) -> None:
        whole, nodes = self._model, [deepcopy(self._model.graph.node[at]) for at in excerpt.steps]
        computed = {name for node in nodes for name in node.output}
        given = {port.name: given_name(port.name) for port in excerpt.inputs if port.name in computed}
        for node in nodes:
            _read_instead(node, given)
        read = {name for node in nodes for name in values_read(node)}
        inputs = [_value(given.get(port.name, port.name), port) for port in excerpt.inputs]
        outputs = [_value(port.name, port) for port in excerpt.outputs]
        constants = [tensor for tensor in whole.graph.initializer if tensor.name in read]
        graph = helper.make_graph(nodes, "excerpt", inputs, outputs, constants)
        versions = {"opset_imports": whole.opset_import, "ir_version": max(whole.ir_version, 4)}
        model = helper.make_model(graph, functions=whole.functions, **versions)
        load_weights(model, weight_files(model, self._path))
        is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGE_BYTES
        onnx.save(model, output, save_as_external_data=is_large, location=f"{output.name}.data")


def _step(node: onnx.NodeProto) -> Step:
    names = tuple(own.name for own in (node, *inner_nodes(node)))
    is_array, reads_elements = node.op_type not in _NO_TENSORS, node.op_type not in ("Shape", "Size")
    return Step(names, tuple(values_read(node)), tuple(filter(None, node.output)), is_array, reads_elements)


def _read_instead(node: onnx.NodeProto, given: dict[str, str]) -> None:
    for reader in (node, *inner_nodes(node)):
        reader.input[:] = [given.get(name, name) for name in reader.input]
    for value in (value for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for value in graph.output):
        value.name = given.get(value.name, value.name)


def _value(name: str, port: Port) -> onnx.ValueInfoProto:
    if not port.dtype:
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(IO_TYPES[port.dtype].numpy), port.sizes)

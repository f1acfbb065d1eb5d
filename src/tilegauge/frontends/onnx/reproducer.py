"""Cuts one node out of an ONNX model. Run as a script, this file does that away from our own process."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from tilegauge.frontends.importer import Sizes
from tilegauge.frontends.onnx.inference import all_graphs, attributes_of
from tilegauge.frontends.onnx.prepare import prepared, read_model

_SHOWN_LENGTH = 40  # of an attribute's value


def _cut(path: Path, shapes: Sequence[Sizes], name: str, output: Path) -> str:
    """Writes the node as a model of its own, and returns its op with its attributes."""
    model = prepared(path, shapes)
    graphs = list(all_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node if node.name == name]
    made = {value for node in nodes for value in node.output}
    inside = [
        inner
        for node in nodes
        for attribute in node.attribute
        for graph in all_graphs(attribute.g)
        for inner in graph.node
    ]
    used = dict.fromkeys(value for node in (*nodes, *inside) for value in node.input if value and value not in made)
    constants = [tensor for graph in graphs for tensor in graph.initializer if tensor.name in used]
    nodes[:0] = [
        node for graph in graphs for node in graph.node if node.op_type == "Constant" and node.output[0] in used
    ]
    known = {*(tensor.name for tensor in constants), *(value for node in (*nodes, *inside) for value in node.output)}
    types = {value.name: value for graph in graphs for value in (*graph.input, *graph.value_info, *graph.output)}
    inputs = [types[value] for value in used if value not in known and value in types]
    outputs = [types.get(value, onnx.ValueInfoProto(name=value)) for value in nodes[-1].output if value]
    graph = helper.make_graph(nodes, "reproducer", inputs, outputs, constants)
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), output)
    original = next(node for graph in all_graphs(read_model(path).graph) for node in graph.node if node.name == name)
    shown = (f"{key}={value}" for key, value in attributes_of(original).items() if len(str(value)) <= _SHOWN_LENGTH)
    return ", ".join([original.op_type, *shown])


if __name__ == "__main__":
    print(_cut(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3], Path(sys.argv[4])))

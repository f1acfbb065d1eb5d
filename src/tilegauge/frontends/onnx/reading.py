"""Reads an ONNX file as it stands, in protobuf. That is quick, and enough for whatever does not edit the graph."""

from collections.abc import Iterator
from pathlib import Path

import onnx


def read_model(path: Path) -> onnx.ModelProto:
    """Reads the model without its external weights. Every node has a name, by which dispatches are traced to it."""
    model = onnx.load(path, load_external_data=False)
    for number, node in enumerate(node for graph in all_graphs(model.graph) for node in graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    return model


def inputs_of_model(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields the graph, and those of its loops and branches."""
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from all_graphs(inner)

"""Which nodes of an ONNX graph feed which."""

from dataclasses import replace

import onnx

from tilegauge.frontends.importer import Node
from tilegauge.frontends.onnx.reading import all_graphs, inputs_of_model, subgraphs
from tilegauge.frontends.pieces import Dataflow, Step

VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad")
_ELEMENTWISE = {
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Dropout", "Where"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Erf", "Min", "Max", "Sum"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Elu", "Softplus"),
    *VIEWS,
    "Concat",
}
_NO_TENSORS = ("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "SplitToSequence", "Optional")


def inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns the nodes inside loops and branches, at any depth."""
    return [inner for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for inner in graph.node]


def values_read(node: onnx.NodeProto) -> list[str]:
    """A loop or a branch also reads what its own nodes and outputs name."""
    returned = (value.name for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for value in graph.output)
    return [name for name in (*(name for own in (node, *inner_nodes(node)) for name in own.input), *returned) if name]


def dataflow_of(model: onnx.ModelProto) -> Dataflow:
    """Returns that of the outermost graph, without its roundings."""
    inputs = tuple(value.name for value in inputs_of_model(model))
    return Dataflow(inputs, tuple(value.name for value in model.graph.output), tuple(map(_step, model.graph.node)))


def _step(node: onnx.NodeProto) -> Step:
    names, op = tuple(own.name for own in (node, *inner_nodes(node))), node.op_type
    step = Step(names, tuple(values_read(node)), tuple(filter(None, node.output)), gives_arrays=op not in _NO_TENSORS)
    mixes = op.removeprefix("QLinear") not in _ELEMENTWISE
    return replace(step, reads_elements=op not in ("Shape", "Size"), op=op, mixes=mixes)


def nodes_of(model: onnx.ModelProto) -> dict[str, Node]:
    """The producer of a node inside a loop or a branch is that loop or branch."""
    flow, nodes = dataflow_of(model), {}
    for node, step in zip(model.graph.node, flow.steps, strict=True):
        producers = tuple(producer.name for producer in map(flow.producer, step.inputs) if producer)
        nodes[node.name] = Node(node.op_type, producers, flow.is_folded(step))
        nodes |= {inner.name: Node(inner.op_type, (node.name,)) for inner in inner_nodes(node)}
    return nodes

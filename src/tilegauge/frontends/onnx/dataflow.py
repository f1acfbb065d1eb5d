"""Which nodes of an ONNX graph feed which."""

from collections.abc import Container, Iterable

import onnx

from tilegauge.frontends.importer import Node
from tilegauge.frontends.onnx.reading import all_graphs, inputs_of_model, subgraphs


def inner_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns those of its loops and branches, at any depth."""
    return [inner for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for inner in graph.node]


def values_read(node: onnx.NodeProto) -> list[str]:
    """A loop or a branch also reads what its own nodes and outputs name."""
    returned = (value.name for subgraph in subgraphs(node) for graph in all_graphs(subgraph) for value in graph.output)
    return [name for name in (*(name for own in (node, *inner_nodes(node)) for name in own.input), *returned) if name]


class Dataflow:
    """The outermost graph of a model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = list(model.graph.node)
        self._places = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        self.varying = {value.name for value in inputs_of_model(model)}  # the values that follow the inputs' elements
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and not self.varying.isdisjoint(values_read(node)):
                self.varying.update(filter(None, node.output))

    def producer(self, value: str) -> onnx.NodeProto | None:
        return self.nodes[self._places[value]] if value in self._places else None

    def is_folded(self, node: onnx.NodeProto) -> bool:
        return self.varying.isdisjoint(node.output)

    def behind(self, values: Iterable[str], known: Container[str]) -> list[onnx.NodeProto]:
        """Returns, in order, the nodes that compute these values from `known` ones, the inputs and the constants."""
        found: set[int] = set()
        waiting = list(values)
        while waiting:
            at = self._places.get(waiting.pop())
            if at is not None and at not in found:
                found.add(at)
                waiting += [name for name in values_read(self.nodes[at]) if name not in known]
        return [self.nodes[at] for at in sorted(found)]


def nodes_of(model: onnx.ModelProto) -> dict[str, Node]:
    """The producer of a node inside a loop or a branch is that loop or branch."""
    flow, nodes = Dataflow(model), {}
    for node in flow.nodes:
        producers = tuple(producer.name for name in values_read(node) if (producer := flow.producer(name)))
        nodes[node.name] = Node(node.op_type, producers, flow.is_folded(node))
        nodes |= {inner.name: Node(inner.op_type, (node.name,)) for inner in inner_nodes(node)}
    return nodes

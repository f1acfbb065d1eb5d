"""Traces the nodes of ONNX Runtime's optimized graph back to those of the model. It fuses them, and renames both."""

import re
from collections.abc import Mapping

import onnx

from tilegauge.frontends.onnx.dataflow import dataflow_of
from tilegauge.frontends.pieces import Dataflow, Step

_MOST_FUSED = 6  # nodes between a convolution or a matmul and the value that ONNX Runtime names it after


def sources_of(optimized: bytes, model: onnx.ModelProto) -> dict[str, list[str]]:
    """Returns the names of the model's nodes that each optimized one stands for.

    One that only changes a layout counts with its neighbour.
    """
    graph, flow = onnx.load_from_string(optimized).graph, dataflow_of(model)
    constants = {tensor.name for tensor in graph.initializer}
    kept = {name for node in graph.node for name in (*node.input, *node.output)}
    original = {*(value.name for value in model.graph.input), *(name for step in flow.steps for name in step.outputs)}
    by_name = {name: step for step in flow.steps for name in step.outputs} | {step.name: step for step in flow.steps}
    sources: dict[str, list[str]] = {}
    for node in graph.node:
        if original.issuperset({*node.input, *node.output} - constants - {""}):
            found = [own for own in flow.behind(node.output, kept).values() if not flow.is_folded(own)]
            found = found or list(flow.behind(node.output, original).values())
        else:
            found = _named_after(node, by_name, flow)
        sources[node.name] = [name for own in found for name in own.nodes]

    producers = {name: node for node in graph.node for name in node.output}
    edges = [(producers[name].name, node.name) for node in graph.node for name in node.input if name in producers]
    for neighbour, name in [*edges, *((consumer, producer) for producer, consumer in reversed(edges))]:
        sources[name] = sources[name] or sources[neighbour][-1:]
    return sources


def _named_after(node: onnx.NodeProto, by_name: Mapping[str, Step], flow: Dataflow) -> list[Step]:
    """A new name is that of a node or a value with a suffix, as in `relu_output_nchwc`."""
    stems = [node.name, *(node.name[: mark.start()] for mark in reversed(list(re.finditer("[_/]", node.name))))]
    chain = [by_name[name] for name in (*stems, *node.output) if name in by_name][:1]
    for _ in range(_MOST_FUSED):
        if not chain or node.op_type.endswith(chain[0].op):
            return chain
        varying = (flow.producer(name) for name in chain[0].inputs if name in flow.varying)
        if not (producer := next(varying, None)):
            break
        chain.insert(0, producer)
    return chain[-1:]

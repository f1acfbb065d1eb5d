"""Cuts one node out of an ONNX model. Run as a script, this file does that away from our own process."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from tilegauge.frontends.importer import Sizes
from tilegauge.frontends.onnx.expansion import Expansion
from tilegauge.frontends.onnx.inference import OURS
from tilegauge.frontends.onnx.nodes import subgraphs_of
from tilegauge.frontends.onnx.prepare import COMPOSITES, simplified
from tilegauge.frontends.onnx.serialization import load_model

_SHOWN_LENGTH = 40  # of an attribute's value


def _cut(path: Path, shapes: Sequence[Sizes], name: str, output: Path) -> str:
    """Writes the node as a model of its own, and returns its op with its attributes."""

    def sparing(expansion: Expansion) -> Expansion:
        return replace(
            expansion, write=lambda editor, node: None if node.name == name else expansion.write(editor, node)
        )

    model = load_model(path)
    original = next(node for node in model.graph.all_nodes() if node.name == name)
    values = {key: str(one.value) for key, one in original.attributes.items()}
    shown = [f"{key}={value}" for key, value in values.items() if len(value) <= _SHOWN_LENGTH]
    model = simplified(model, shapes, {op: sparing(expansion) for op, expansion in COMPOSITES.items()})
    nodes = [node for node in model.graph.all_nodes() if node.name == name and node.domain != OURS]
    inside = [inner for node in nodes for graph in subgraphs_of(node) for inner in graph.all_nodes()]
    own_graphs = {inner.graph for inner in inside}
    used = dict.fromkeys(value for node in (*nodes, *inside) for value in node.inputs if value)
    outer = [value for value in used if value.producer() not in nodes and value.graph not in own_graphs]
    inputs = [value for value in outer if value.const_value is None]
    constants = [value for value in outer if value.const_value is not None]
    outputs = [value for value in nodes[-1].outputs if value.name]
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=constants, name="reproducer")
    graph = ir.serde.serialize_graph(view)  # type: ignore[arg-type]  # its own protocol does not fit it
    opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(model.ir_version, 4)), output)
    return ", ".join([original.op_type, *shown])


def write_without_weights(path: Path, largest: int | None, output: Path) -> bool:
    """Writes a small model with inputs in the place of its float weights, and no size past `largest`.

    Returns False, and writes nothing, if no size is that large.
    """
    model = ir.load(path)
    graph = model.graph
    for name, value in list(graph.initializers.items()):
        if value.const_value and value.const_value.dtype.is_floating_point() and value.const_value.size > 1:
            graph.inputs.append(graph.initializers.pop(name))
            value.const_value = None
    if largest:
        shapes = {value: value.shape.numpy() for value in graph.inputs if value.shape}
        if all(size <= largest for shape in shapes.values() for size in shape):
            return False
        for value, shape in shapes.items():
            value.shape = ir.Shape([min(size, largest) for size in shape])
        for value in (value for node in graph for value in node.outputs):
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
    ir.save(model, output)
    return True


if __name__ == "__main__":
    print(_cut(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3], Path(sys.argv[4])))

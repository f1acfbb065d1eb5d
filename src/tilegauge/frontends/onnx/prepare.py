"""Makes an ONNX graph ready for IREE: its sizes set, functions inlined, shapes folded and hard ops written out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, inliner, shape_inference

from tilegauge.frontends.importer import Sizes
from tilegauge.frontends.onnx.attention import ATTENTION
from tilegauge.frontends.onnx.blocked import DEQUANTIZED_PRODUCTS, N_BITS
from tilegauge.frontends.onnx.editor import EVERY_OP, OURS, Editor
from tilegauge.frontends.onnx.fused_ops import FUSED_OPS
from tilegauge.frontends.onnx.inference import all_graphs, subgraphs
from tilegauge.frontends.onnx.open_ops import OPEN_OPS
from tilegauge.frontends.onnx.qoperators import QOPERATORS
from tilegauge.frontends.onnx.quantization import expand_quantization
from tilegauge.frontends.onnx.recurrences import RECURRENCES
from tilegauge.frontends.onnx.repairs import REPAIRS
from tilegauge.frontends.onnx.rotary import ROTARY
from tilegauge.frontends.onnx.weights import load_weights, set_aside, weight_files

OPSET = 17  # IREE imports older models quietly, and then fails to compile some of their ops
_FOLDED_ELEMENTS = 8192  # IREE folds the larger constants itself
_NEED_FOLDING = {"Shape", "Size", "If", "Range", "ConstantOfShape"}
_MOST_ROUNDS = 64


def read_model(path: Path) -> Any:
    """Reads the model without its external weights. Every node has a name, by which dispatches are traced to it."""
    model = onnx.load(path, load_external_data=False)
    for number, node in enumerate(node for graph in all_graphs(model.graph) for node in graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    return model


def inputs_of_model(model: Any) -> list[Any]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def prepared(path: Path, shapes: Sequence[Sizes]) -> Any:
    """Returns the model with these shapes for its inputs, and with all its weights."""
    model = read_model(path)
    declared = _declared_sizes(model)
    _fix_sizes(model, shapes)
    # Shapes come from small constants. The large ones come last, since protobuf writes no more than 2 GB.
    files, held = weight_files(model, path), set_aside(model, _FOLDED_ELEMENTS)
    load_weights(model, files, held, _FOLDED_ELEMENTS)
    if model.functions:
        model = _inlined(model)
    if any(opset.domain in ("", "ai.onnx") and opset.version < OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, OPSET)
    model.opset_import.append(helper.make_opsetid(OURS, 1))
    if any(isinstance(size, str) for shape in shapes for size in shape):
        Editor(model).expand({EVERY_OP: lambda editor, node: None})  # most of the arithmetic on shapes is fixed
        _remove_unused(model.graph)
    # An op that is written out may give the shape that the next one needs.
    for _ in range(_MOST_ROUNDS):
        model = _folded(shape_inference.infer_shapes(model, data_prop=True))
        if not Editor(model).expand(QOPERATORS | FUSED_OPS | ATTENTION | ROTARY | RECURRENCES | N_BITS):
            break
    load_weights(model, files, held)
    if Editor(model).expand(DEQUANTIZED_PRODUCTS):
        _remove_unused(model.graph)
    Editor(model).expand(REPAIRS)
    expand_quantization(model)
    if not (editor := Editor(model)).are_static(*editor.producers):
        editor.expand(OPEN_OPS)
        _remove_unused(model.graph)
    for value, sizes in zip(model.graph.output, declared, strict=False):
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
            if size > 0 and not dim.HasField("dim_value"):
                dim.dim_value = size
    return model


def _declared_sizes(model: Any) -> list[list[int]]:
    """Returns the sizes that the model states for each output; none if any of an input is open."""
    inputs, outputs = (
        [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values]
        for values in (inputs_of_model(model), model.graph.output)
    )
    return outputs if all(size > 0 for sizes in inputs for size in sizes) else []


def _fix_sizes(model: Any, shapes: Sequence[Sizes]) -> None:
    """Sizes that the exporter worked out may be those of its own example, and would stand in the way of the true ones.

    They stay only where nothing else tells them: for the outputs of ops that are not ONNX's own.
    """
    graph, named, was_fixed = model.graph, {}, True
    for value, shape in zip(inputs_of_model(model), shapes, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=False):
            was_fixed = was_fixed and dim.dim_value > 0
            if isinstance(size, str):
                dim.dim_param = size
            else:
                named[dim.dim_param], dim.dim_value = size, size
    foreign = {name for node in graph.node if node.domain not in ("", "ai.onnx") for name in node.output}
    kept = [value for value in graph.value_info if value.name in foreign]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    for value in (*graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if value.name in foreign and dim.dim_param and dim.dim_param in named:
                dim.dim_value = named[dim.dim_param]
            elif not (value.name in foreign and was_fixed and dim.dim_value > 0):
                dim.Clear()


def _remove_unused(graph: Any) -> None:
    used, kept = {value.name for value in (*graph.input, *graph.output)}, []
    for node in reversed(graph.node):
        if used.intersection(node.output):
            inner = [own for subgraph in subgraphs(node) for own in all_graphs(subgraph)]
            used.update(node.input, (value.name for own in inner for value in own.output))
            used.update(name for own in inner for other in own.node for name in other.input)
            kept.append(node)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in reversed(kept)]
    del graph.node[:]
    graph.node.extend(nodes)
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in used:
            del graph.initializer[at]


def _inlined(model: Any) -> Any:
    """The nodes of a function get the name of the node that called it."""
    callers = list(model.graph.node)
    inlined = inliner.inline_local_functions(model, convert_version=True)
    nodes = iter(inlined.graph.node)
    for caller in callers:
        waiting = set(filter(None, caller.output))
        while waiting and (node := next(nodes, None)):
            node.name = caller.name
            waiting -= set(node.output)
    return inlined


def _folded(model: Any) -> Any:
    """Works out the shapes and the small constants, and takes the branch of an `If` that those decide."""
    if not any(node.op_type in _NEED_FOLDING for graph in all_graphs(model.graph) for node in graph.node):
        return model  # the optimizer takes a second to load
    from onnxscript import ir, optimizer

    def should_fold(node: Any) -> bool | None:
        inputs = [value.const_value for value in node.inputs if value is not None]
        if any(tensor.size > _FOLDED_ELEMENTS for tensor in inputs):
            return False
        return math.prod(inputs[0].numpy().tolist()) <= _FOLDED_ELEMENTS if node.op_type == "ConstantOfShape" else None

    graph = ir.serde.deserialize_model(model)
    limits = {"input_size_limit": _FOLDED_ELEMENTS, "output_size_limit": _FOLDED_ELEMENTS}
    optimizer.fold_constants(graph, onnx_shape_inference=True, should_fold=should_fold, **limits)
    optimizer.remove_unused_nodes(graph)
    return shape_inference.infer_shapes(ir.serde.serialize_model(graph), data_prop=True)

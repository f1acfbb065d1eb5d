"""Writes an op out as the function body that ONNX defines for it, where IREE has no lowering or only part of one."""

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from tilegauge.frontends.onnx.control_flow import CONTROL_FLOW
from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.faults import newer_ops
from tilegauge.frontends.onnx.indexing import SPLITS
from tilegauge.frontends.onnx.nodes import Declined

_LOWERED_IN_PART = {
    *("AffineGrid", "CenterCropPad", "MeanVarianceNormalization", "HammingWindow"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
}


def _body(editor: Editor, node: ir.Node) -> Outputs:
    inputs = list(dict.fromkeys(value for value in node.inputs if value))
    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
    typed = list(map(ir.serde.serialize_value, inputs))
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "body", typed, outputs)
    alone = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", editor.opset)])
    try:
        alone = onnx.inliner.inline_selected_functions(alone, [("", node.op_type)], inline_schema_functions=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Declined(f"has no definition in other ops: {error}") from error
    model = ir.serde.deserialize_model(alone)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for inner in model.graph.all_nodes():
        if inner.op_type == node.op_type:
            raise Declined("has no definition in other ops for these attributes and types")
        inner.name = node.name
    # A size that came out of a branch would be open, and an open 1 is never broadcast.
    results = iter(editor.inline(model.graph, inputs, CONTROL_FLOW | SPLITS))
    return [next(results) if value.name else None for value in node.outputs]


BODIES = {
    schema.name: Expansion(_body, "inputs ...", " ".join(schema.attributes), "outputs ...")
    for schema in onnx.defs.get_all_schemas()
    if schema.name in _LOWERED_IN_PART | newer_ops() and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
}

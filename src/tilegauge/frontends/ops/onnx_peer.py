"""An op and its epilogue as an ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import TensorProto, helper, numpy_helper

from tilegauge.core.cases import Case, Peer

_EPILOGUE_OPS = {"bias": "Add", "relu": "Relu", "gelu": "Gelu"}


def onnx_peer(op: str, attributes: Mapping[str, Any], epilogue: Sequence[str], case: Case) -> Peer:
    """Weights and bias are constants, as in a deployed model, so ONNX Runtime repacks them before it is timed."""
    assert case.expected
    activations, *constants = case.inputs
    nodes = [helper.make_node(op, ["input", "weights"], ["product"], **attributes)]
    for step in epilogue:
        inputs = [nodes[-1].output[0], "bias"] if step == "bias" else [nodes[-1].output[0]]
        nodes.append(helper.make_node(_EPILOGUE_OPS[step], inputs, [f"after_{step}"]))
    nodes[-1].output[0] = "output"
    input = helper.make_tensor_value_info("input", TensorProto.FLOAT, activations.shape)
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, case.expected[0].values.shape)
    named = [numpy_helper.from_array(array, name) for name, array in zip(("weights", "bias"), constants, strict=False)]
    graph = helper.make_graph(nodes, "peer", [input], [output], named)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return Peer("onnxruntime", replace(case, inputs=(activations,)), model.SerializeToString())

"""An op and its epilogue as an ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tilegauge.core.cases import Case, Peer
from tilegauge.frontends.ops.quantized_cases import PLAIN
from tilegauge.ir.loops import Loops

_INPUTS = ("input", "second", "third")
_EPILOGUE_OPS = {"bias": "Add", "relu": "Relu", "gelu": "Gelu"}


def onnx_peer(op: str, attributes: Mapping[str, Any], epilogue: Sequence[str], case: Case) -> Peer:
    """Weights and bias are constants, as in a deployed model, so ONNX Runtime repacks them before it is timed."""
    constants = case.inputs[1:]
    nodes = [helper.make_node(op, ["input", "weights"], ["product"], **attributes)]
    for step in epilogue:
        inputs = [nodes[-1].output[0], "bias"] if step == "bias" else [nodes[-1].output[0]]
        nodes.append(helper.make_node(_EPILOGUE_OPS[step], inputs, [f"after_{step}"]))
    return _peer(nodes, dict(zip(("weights", "bias"), constants, strict=False)), case)


def integer_peer(op: str, attributes: Mapping[str, Any], loops: Loops, case: Case) -> Peer:
    """`op` is MatMul or Conv. An image comes with its channels last, which is how ONNX Runtime multiplies bytes."""
    quantization, (activations, weights, *vectors) = loops.quantization or PLAIN, case.inputs
    byte, one = activations.dtype.type, np.float32(1)
    constants: dict[str, Any] = {"weights": weights, "one": one, "zero": byte(quantization.zero_point)}
    constants["weight_zero"] = np.int8(quantization.weight_zero_point)
    if loops.bias:
        constants["bias"] = vectors[0].astype(np.int32)
    nodes: list[Any] = []

    def add(op: str, *inputs: str, **attributes: Any) -> None:
        first = nodes[-1].output[0] if nodes else "input"
        nodes.append(helper.make_node(op, [first, *inputs], [f"step_{len(nodes)}"], **attributes))

    is_conv, steps = op == "Conv", list(loops.epilogue)
    if quantization.scales:
        constants |= {"scales": vectors[-1], "result_zero": byte(quantization.result_zero_point)}
    if quantization.scales and not is_conv:
        by_column = (len(weights), 1, weights.shape[-1]) if weights.ndim > 2 else weights.shape[-1:]
        constants |= {name: np.broadcast_to(constants[name], by_column) for name in ("scales", "weight_zero")}
    # The ops that requantize take a bias that comes first. That for matmuls takes no batches.
    takes_bias = steps[:1] == ["bias"] and (is_conv or weights.ndim == 2)
    is_fused = bool(quantization.scales) and ("bias" not in steps or takes_bias)
    if is_conv:
        add("Transpose", perm=[0, weights.ndim - 1, *range(1, weights.ndim - 1)])
    operands, result = ["one", "zero", "weights", "scales", "weight_zero"], ["one", "result_zero"]
    if not is_fused:
        add(f"{op}Integer", "weights", "zero", "weight_zero", **attributes)
    elif takes_bias and not is_conv:
        add("QGemm", *operands, "bias", *result, domain="com.microsoft")
    else:
        add(f"QLinear{op}", *operands, *result, *["bias"] * takes_bias, **attributes)
    if is_conv:
        add("Transpose", perm=[0, *range(2, weights.ndim), 1])
    if is_fused and "relu" in steps and quantization.result_zero_point > np.iinfo(activations.dtype).min:
        add("Clip", "result_zero")
    if loops.result.dtype.bits == 8:
        add("Cast", to=TensorProto.INT8)
        if loops.bias:
            constants["bias"] = vectors[0]
    for step in () if is_fused else steps:
        add(_EPILOGUE_OPS[step], *["bias"] * (step == "bias"))
    if quantization.scales and not is_fused:
        add("Cast", to=TensorProto.FLOAT)
        add("Mul", "scales")
        add("QuantizeLinear", *result)
    return _peer(nodes, constants, case)


def node_peer(op: str, attributes: Mapping[str, Any], case: Case, variables: int) -> Peer:
    """One node of opset 23. Its inputs after the first `variables` are constants."""
    names = [*_INPUTS[:variables], *(f"constant_{at}" for at in range(variables, len(case.inputs)))]
    constants = dict(zip(names[variables:], case.inputs[variables:], strict=True))
    return _peer([helper.make_node(op, names, ["output"], **attributes)], constants, case, variables, opset=23)


def _peer(nodes: Sequence[Any], constants: Mapping[str, Any], case: Case, variables: int = 1, opset: int = 20) -> Peer:
    assert case.expected
    nodes[-1].output[0] = "output"
    *inputs, output = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in (*zip(_INPUTS[:variables], case.inputs, strict=False), ("output", case.expected[0].values))
    )
    used = {name for node in nodes for name in node.input}
    named = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items() if name in used]
    graph = helper.make_graph(nodes, "peer", inputs, [output], named)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return Peer("onnxruntime", replace(case, inputs=case.inputs[:variables]), model.SerializeToString())

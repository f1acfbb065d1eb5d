"""Lists all the nodes of a prepared model that keep it from being imported."""

from collections.abc import Collection, Iterator
from functools import cache

import onnx
import onnx_ir as ir

from tilegauge.frontends.onnx.attribute_inputs import CONSTANT_INPUTS
from tilegauge.frontends.onnx.editor import fault_of
from tilegauge.frontends.onnx.inference import formula_of
from tilegauge.frontends.onnx.nodes import constant_of, op_of, optional_inputs, subgraphs_of
from tilegauge.frontends.unsupported import OpFault, UnsupportedOps

NEWEST_IN_IREE = 22  # the opset; IREE has no lowering for the ops that came later
_LACKING_TYPES = {"FLOAT4E2M1", "FLOAT8E8M0", "INT2", "UINT2"}
_OUTSIDE = "do that step outside the model"
_ONE_VALUE = "give it one value in every case, with --case or --input, or export it as a constant"
_OTHER_WEIGHTS = "export the model in floats, and quantize it to MatMulNBits, or to QuantizeLinear and DequantizeLinear"
_REMEDIES = {
    **dict.fromkeys(("MatMulBnb4", "MatMulFpQ4", "DequantizePacked"), _OTHER_WEIGHTS),
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"), "build the networks inside it"),
    "ImageDecoder": _OUTSIDE,
}


@cache
def newer_ops() -> frozenset[str]:
    """Returns ONNX's own ops that IREE lacks because they are too new."""
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    older = {schema.name for schema in schemas if schema.since_version <= NEWEST_IN_IREE}
    return frozenset(schema.name for schema in schemas) - older


def require_no_faults(model: ir.Model, written_out: Collection[str]) -> None:
    """Raises `UnsupportedOps`. `written_out` are the ops of which no node may be left.

    No node is blamed for what an earlier one at fault has left unknown. An op of which we know nothing is for IREE to
    try, if the model states its types and has no other fault.
    """
    faults, spoiled, is_refused = list[OpFault](), set[ir.Value](), False
    for node in _inner_nodes_first(model.graph):
        inner_outputs = (value for graph in subgraphs_of(node) for value in graph.outputs)
        is_spoiled = not spoiled.isdisjoint([*node.inputs, *inner_outputs])
        fault = _own_fault(node) or (None if is_spoiled else _fault_of_inputs(node, written_out))
        is_refused |= fault is not None
        is_typed = all(value.type and value.shape is not None for value in node.outputs if value.name)
        if not fault and op_of(node) not in written_out and _is_unknown(node):
            fault = _fault(node, "is not supported", _REMEDIES.get(node.op_type, ""))
            is_refused |= not is_typed or bool(fault.remedy)
        if fault:
            faults.append(fault)
        if is_spoiled or (fault and not is_typed):
            spoiled.update(node.outputs)
    if is_refused:
        raise UnsupportedOps(faults)


def _inner_nodes_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for inner in subgraphs_of(node):
            yield from _inner_nodes_first(inner)
        yield node


def _fault(node: ir.Node, reason: str, remedy: str = "") -> OpFault:
    return OpFault(node.name or "", node.op_type, reason, remedy)


def _own_fault(node: ir.Node) -> OpFault | None:
    dtypes = {value.dtype.name for value in (*node.inputs, *node.outputs) if value and value.dtype}
    if "STRING" in dtypes:
        return _fault(node, "works on strings, which IREE does not have", _OUTSIDE)
    if lacking := dtypes & _LACKING_TYPES:
        return _fault(node, f"works on the type {min(lacking)}, which IREE does not import", "export it in a wider one")
    return fault_of(node)


def _fault_of_inputs(node: ir.Node, written_out: Collection[str]) -> OpFault | None:
    for value in optional_inputs(node, *CONSTANT_INPUTS.get(op_of(node), ())):
        if value and constant_of(value) is None:
            return _fault(node, f"needs {value.name} to be a constant", _ONE_VALUE)
    if op_of(node) in written_out:
        return _fault(node, "has an input whose rank cannot be worked out")
    if node.domain and onnx.defs.has(node.op_type):  # IREE would take it for ONNX's own op of that name
        return _fault(node, f"is of the domain {node.domain}, where that op is not supported")
    return None


def _is_unknown(node: ir.Node) -> bool:
    if node.domain:
        return not formula_of(node)
    return not onnx.defs.has(node.op_type) or node.op_type in newer_ops() or node.op_type in _REMEDIES

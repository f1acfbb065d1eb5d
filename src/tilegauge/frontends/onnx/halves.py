"""Keeps a sum of 16-bit floats in f32, with the arithmetic that leads to it and from it, as ONNX Runtime does.

A norm or a log-softmax that is written out in halves would otherwise overflow in its squares, or lose its small terms.
"""

import onnx_ir as ir

from tilegauge.frontends.onnx.attribute_inputs import REDUCTIONS
from tilegauge.frontends.onnx.editor import Editor
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import attributes_of, dtype_of, op_of

_HALVES = ("float16", "bfloat16")
_SUMMING = {*REDUCTIONS, "LogSoftmax", "LRN"} - {"ReduceMin", "ReduceMax"}
_ARITHMETIC = _SUMMING | {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Neg", "Abs"}
_ATTRIBUTES = "axes keepdims noop_with_empty_axes axis alpha beta bias size"


def _is_in_halves(node: ir.Node, ops: set[str]) -> bool:
    return op_of(node) in ops and dtype_of(node.outputs[0]) in _HALVES


def _around_sums(model: ir.Model) -> set[ir.Node]:
    waiting = [node for node in model.graph.all_nodes() if _is_in_halves(node, _SUMMING)]
    found = set(waiting)
    for node in waiting:
        for neighbour in (*node.predecessors(), *node.successors()):
            if neighbour not in found and _is_in_halves(neighbour, _ARITHMETIC):
                found.add(neighbour)
                waiting.append(neighbour)
    return found


def wide_sums_of(model: ir.Model) -> dict[str, Expansion]:
    """Returns expansions that compute those nodes in f32. Each takes the one before it unrounded."""
    nodes, unrounded = _around_sums(model), dict[ir.Value, ir.Value]()

    def wide(editor: Editor, value: ir.Value | None) -> ir.Value | None:
        if value is None or dtype_of(value) not in _HALVES:
            return value
        return unrounded.get(value) or editor.cast(value, "float32")

    def in_f32(editor: Editor, node: ir.Node) -> Outputs:
        if node not in nodes:
            return None
        inputs = (wide(editor, value) for value in node.inputs)
        result = editor.add(node.op_type, *inputs, **attributes_of(node))
        rounded = editor.cast(result, dtype_of(node.outputs[0]))
        unrounded[rounded] = result
        return [rounded]

    return {node.op_type: Expansion(in_f32, "inputs ...", _ATTRIBUTES) for node in nodes}

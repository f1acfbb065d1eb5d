"""Writes the reductions that IREE fails on: of no axes, of no elements, and running products."""

import math

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.attribute_inputs import REDUCTIONS
from tilegauge.frontends.onnx.editor import SIGNLESS, Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import attributes_of, dtype_of, first_input, is_float, number, optional_inputs
from tilegauge.ir.sizes import is_open
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value

_OF_ONE_ELEMENT = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _of_no_elements(op: str, x: ir.Value) -> float:
    if op == "ReduceProd":
        return 1
    if op == "ReduceMean" and is_float(x):
        return math.nan
    if op not in ("ReduceMin", "ReduceMax", "ReduceLogSum", "ReduceLogSumExp"):
        return 0
    if is_float(x):
        return math.inf if op == "ReduceMin" else -math.inf
    if dtype_of(x) == "bool":
        return op == "ReduceMin"
    limits = np.iinfo(dtype_of(x))
    return limits.max if op == "ReduceMin" else limits.min


def _reduction(editor: Editor, node: ir.Node) -> Outputs:
    x, (axes,), op = first_input(node), optional_inputs(node, 1), node.op_type
    has_empty_axes = axes is not None and editor.sizes(axes) == (0,)
    if (has_empty_axes or not axes) and node.attributes.get_int("noop_with_empty_axes"):
        if op == "ReduceSumSquare":
            return [editor.add("Mul", x, x)]
        return [editor.add(_OF_ONE_ELEMENT.get(op, "Identity"), x)]
    if has_empty_axes:
        return [editor.add(op, x, **attributes_of(node))]
    if 0 in editor.sizes(x) and not is_open(*(shape := editor.sizes(node.outputs[0]))):
        return [editor.add("Expand", number(_of_no_elements(op, x), x), integers(*shape))]
    return None


def _running_product(editor: Editor, node: ir.Node) -> Outputs:
    x, (axis,) = first_input(node), editor.call(node).numbers(1)
    shape, dtype = editor.sizes(x), dtype_of(x)
    axis, is_reversed = axis % len(shape), node.attributes.get_int("reverse", 0)
    wide = "float32" if dtype in ("float16", "bfloat16") else dtype

    def in_order(value: ir.Value) -> ir.Value:
        if not is_reversed:
            return value
        backwards = editor.add("Sub", editor.integer(shape[axis] - 1), editor.count(shape[axis]))
        return editor.add("Gather", value, backwards, axis=axis)

    def scan(fn: Function) -> Value:
        (given,), element = fn.arguments, SIGNLESS[wide]
        running, last = fn.empty(given.type), fn.zeros(TensorType((*shape[:axis], *shape[axis + 1 :]), element))
        product = f"%both = arith.mul{'f' if element.is_float else 'i'} %before, %own : {element}"
        body = f"{{ ^bb0(%before: {element}, %own: {element}): {product} iree_linalg_ext.yield %both : {element} }}"
        operands = f"ins({given}) outs({running.name}, {last.name} : {running.type}, {last.type})"
        op = f"iree_linalg_ext.scan dimension({axis}) inclusive(true) {operands} {body}"
        fn.write(f"%products, %last = {op} -> {running.type}, {last.type}")
        return Value("%products", running.type)

    factors = in_order(editor.cast(x, wide))
    if node.attributes.get_int("exclusive", 0):
        factors = editor.slice(editor.pad(factors, {axis: (1, 0)}, number(1, factors)), axis, 0, shape[axis])
    return [editor.cast(in_order(editor.add_function([factors], shape, wide, scan)), dtype)]


REDUCING = {
    **dict.fromkeys(
        REDUCTIONS, Expansion(_reduction, "data axes", "axes keepdims noop_with_empty_axes", is_optional=True)
    ),
    "CumProd": Expansion(_running_product, "x axis", "exclusive reverse"),
}

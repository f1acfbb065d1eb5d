"""Writes out the norms, activations and other fused ops that IREE cannot lower, ONNX's own and Microsoft's."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.nodes import (
    MICROSOFT,
    dtype_named_by,
    dtype_of,
    first_input,
    number,
    optional_inputs,
    required_inputs,
)
from tilegauge.ir.sizes import product

_SKIP_EPSILON = 1e-12


def widened(editor: Editor, x: ir.Value, asked: str = "") -> ir.Value:
    """Returns floats in f32, or in f64 if they are in that or it is asked for."""
    return editor.cast(x, "float64" if "float64" in (dtype_of(x), asked) else "float32")


def _sum(editor: Editor, first: ir.Value, *others: ir.Value | None) -> ir.Value:
    for other in filter(None, others):
        first = editor.add("Add", first, other)
    return first


def _rms_norm(editor: Editor, x: ir.Value, gain: ir.Value, epsilon: float, axis: int = -1, stash: str = "") -> ir.Value:
    shape = editor.sizes(x)
    rows = editor.reshape(widened(editor, x, stash), *shape[:axis], product(shape[axis:]))
    mean = editor.reduce("ReduceMean", editor.add("Mul", rows, rows))
    rows = editor.add("Div", rows, editor.add("Sqrt", editor.add("Add", mean, number(epsilon, rows))))
    return editor.add("Mul", editor.cast(editor.reshape(rows, *shape), dtype_of(gain)), gain)


def _simplified_norm(editor: Editor, node: ir.Node) -> Outputs:
    (x, gain), attributes = required_inputs(node, 0, 1), node.attributes
    epsilon, axis = attributes.get_float("epsilon", 1e-5), attributes.get_int("axis", -1)
    return [_rms_norm(editor, x, gain, epsilon, axis, dtype_named_by(node, "stash_type"))]


def _skip_norm(editor: Editor, node: ir.Node) -> Outputs:
    (x, skip, gain), (shift, bias) = required_inputs(node, 0, 1, 2), optional_inputs(node, 3, 4)
    total, epsilon = _sum(editor, x, bias, skip), node.attributes.get_float("epsilon", _SKIP_EPSILON)
    return [editor.add("LayerNormalization", total, gain, shift, epsilon=epsilon), None, None, total]


def _simplified_skip_norm(editor: Editor, node: ir.Node) -> Outputs:
    x, skip, gain = required_inputs(node, 0, 1, 2)
    total = _sum(editor, x, *optional_inputs(node, 3), skip)
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    return [_rms_norm(editor, total, gain, epsilon), None, None, total]


def _embed_norm(editor: Editor, node: ir.Node) -> Outputs:
    ids, words, places, gain, shift = required_inputs(node, 0, 2, 3, 5, 6)
    segments, kinds, mask, positions = optional_inputs(node, 1, 4, 7, 8)
    batch, tokens = editor.sizes(ids)
    if not positions:
        editor.demands.require_le(tokens, editor.sizes(places)[0])
    placed = editor.look_up(places, positions) if positions else editor.slice(places, 0, 0, tokens)
    total = _sum(editor, editor.look_up(words, ids), placed, segments and kinds and editor.look_up(kinds, segments))
    lengths = (
        editor.reduce("ReduceSum", mask, keepdims=0) if mask else editor.add("Expand", np.int32(0), integers(batch))
    )
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    return [editor.add("LayerNormalization", total, gain, shift, epsilon=epsilon), lengths, total]


def _times_half_of_one_plus(editor: Editor, x: ir.Value, curve: ir.Value) -> Outputs:
    half = editor.add("Mul", x, number(0.5, x))
    return [editor.add("Mul", half, editor.add("Add", curve, number(1, x)))]


def _biased(editor: Editor, node: ir.Node) -> ir.Value:
    return _sum(editor, first_input(node), *optional_inputs(node, 1))


def _gelu(editor: Editor, node: ir.Node) -> Outputs:
    x = _biased(editor, node)
    return _times_half_of_one_plus(editor, x, editor.add("Erf", editor.add("Mul", x, number(0.5**0.5, x))))


def _gelu_cubic(editor: Editor, x: ir.Value) -> ir.Value:
    """Returns the argument of the tanh that stands for GELU's erf."""
    slope = math.sqrt(2 / math.pi)
    bend = editor.add("Mul", editor.add("Mul", x, x), number(0.044715 * slope, x))
    return editor.add("Mul", x, editor.add("Add", bend, number(slope, x)))


def _fast_gelu(editor: Editor, node: ir.Node) -> Outputs:
    x = _biased(editor, node)
    return _times_half_of_one_plus(editor, x, editor.add("Tanh", _gelu_cubic(editor, x)))


def _tanh_gelu(editor: Editor, node: ir.Node) -> Outputs:
    """Half of one plus a tanh is a sigmoid, which does not cancel in its tail as IREE's form does."""
    if node.attributes.get_string("approximate", "none") != "tanh":
        return None
    inner = _gelu_cubic(editor, x := widened(editor, first_input(node)))
    y = editor.add("Mul", x, editor.add("Sigmoid", editor.add("Add", inner, inner)))
    return [editor.cast(y, dtype_of(first_input(node)))]


def _swish(usual_alpha: float, editor: Editor, node: ir.Node) -> Outputs:
    x, alpha = first_input(node), node.attributes.get_float("alpha", usual_alpha)
    return [editor.add("Mul", x, editor.add("Sigmoid", editor.add("Mul", x, number(alpha, x))))]


def _softsign(editor: Editor, node: ir.Node) -> Outputs:
    x = first_input(node)
    return [editor.add("Div", x, editor.add("Add", editor.add("Abs", x), number(1, x)))]


def _fused_matmul(editor: Editor, node: ir.Node) -> Outputs:
    attributes, operands = node.attributes, []
    for value, side in zip(required_inputs(node, 0, 1), "AB", strict=True):
        order = list(range(len(editor.sizes(value))))
        if attributes.get_int(f"transBatch{side}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if attributes.get_int(f"trans{side}", 0):
            order[-2:] = reversed(order[-2:])
        operands.append(value if order == sorted(order) else editor.add("Transpose", value, perm=order))
    y, alpha = editor.add("MatMul", *operands), attributes.get_float("alpha", 1.0)
    return [y if alpha == 1 else editor.add("Mul", y, number(alpha, y))]


_RMS_NORM = Expansion(_simplified_norm, "X scale", "axis epsilon stash_type")
_SKIP_OUTPUTS = "output - - input_skip_bias_sum"  # the two between are for training
FUSED_OPS = {
    "RMSNormalization": _RMS_NORM,
    "Swish": Expansion(partial(_swish, 1.0), "X", "alpha"),
    "Softsign": Expansion(_softsign, "input"),
    f"{MICROSOFT}.SimplifiedLayerNormalization": _RMS_NORM,
    f"{MICROSOFT}.SkipLayerNormalization": Expansion(
        _skip_norm, "input skip gamma beta bias", "epsilon", _SKIP_OUTPUTS
    ),
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": Expansion(
        _simplified_skip_norm, "input skip gamma bias", "epsilon", _SKIP_OUTPUTS
    ),
    f"{MICROSOFT}.EmbedLayerNormalization": Expansion(
        _embed_norm,
        inputs="input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta mask position_ids",
        attributes="epsilon mask_index_type",  # the second says only whether `mask_index` is wanted
        outputs="output mask_index embedding_sum",
    ),
    "Gelu": Expansion(_tanh_gelu, "X", "approximate", is_optional=True),
    f"{MICROSOFT}.Gelu": Expansion(_gelu, "X"),
    f"{MICROSOFT}.BiasGelu": Expansion(_gelu, "A B"),
    f"{MICROSOFT}.FastGelu": Expansion(_fast_gelu, "X bias"),
    f"{MICROSOFT}.QuickGelu": Expansion(partial(_swish, 1.702), "X", "alpha"),
    f"{MICROSOFT}.FusedMatMul": Expansion(_fused_matmul, "A B", "alpha transA transB transBatchA transBatchB"),
}

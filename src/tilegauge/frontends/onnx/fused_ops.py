"""Writes out the norms, activations and other fused ops that IREE cannot lower, ONNX's own and Microsoft's."""

import math
from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import MICROSOFT, Editor, Expansion, Operand, inputs_of, integers
from tilegauge.frontends.onnx.inference import attributes_of

_SKIP_EPSILON = 1e-12


def _sum(editor: Editor, first: str, *others: str) -> str:
    for other in filter(None, others):
        first = editor.add("Add", first, other)
    return first


def _rms_norm(editor: Editor, x: str, gain: str, epsilon: float, axis: int = -1) -> str:
    """The mean is taken in f32 or wider."""
    dtype, rank = editor.dtype(x), len(editor.shape(x) or ())
    is_narrow, is_last = dtype in ("float16", "bfloat16"), axis in (-1, rank - 1)
    rows = editor.cast(x, "float32") if is_narrow else x
    rows = rows if is_last else editor.add("Flatten", rows, axis=axis)
    mean = editor.reduce_rows("ReduceMean", editor.add("Mul", rows, rows), keepdims=1)
    rows = editor.add("Div", rows, editor.add("Sqrt", editor.add("Add", mean, editor.number(epsilon, rows))))
    rows = rows if is_last else editor.add("Reshape", rows, editor.add("Shape", x))
    return editor.add("Mul", editor.cast(rows, editor.dtype(gain) or dtype) if is_narrow else rows, gain)


def _simplified_norm(editor: Editor, node: Any) -> list[Operand] | None:
    attributes = attributes_of(node)
    if any(node.output[1:]):
        return None
    return [
        _rms_norm(editor, node.input[0], node.input[1], attributes.get("epsilon", 1e-5), attributes.get("axis", -1))
    ]


def _skip_norm(editor: Editor, node: Any) -> list[Operand] | None:
    """Its last output is the sum before the norm. The two before that are for training."""
    (x, skip, gain, *rest), epsilon = inputs_of(node, 5), attributes_of(node).get("epsilon", _SKIP_EPSILON)
    if any(node.output[1:3]):
        return None
    is_simplified = "Simplified" in node.op_type
    total = _sum(editor, x, rest[0] if is_simplified else rest[1], skip)
    if is_simplified:
        return [_rms_norm(editor, total, gain, epsilon), "", "", total]
    return [editor.add("LayerNormalization", total, gain, *filter(None, rest[:1]), epsilon=epsilon), "", "", total]


def _embed_norm(editor: Editor, node: Any) -> list[Operand] | None:
    ids, segments, words, places, kinds, gain, shift, mask, positions = inputs_of(node, 9)
    if not editor.are_known(ids):
        return None
    batch, tokens = editor.sizes(ids)
    placed = editor.add("Gather", places, positions) if positions else editor.slice(places, 0, 0, tokens)
    total = _sum(editor, editor.add("Gather", words, ids), placed, segments and editor.add("Gather", kinds, segments))
    lengths = (
        editor.add("ReduceSum", mask, np.array([1]), keepdims=0)
        if mask
        else editor.add("Expand", np.int32(0), integers(batch))
    )
    epsilon = attributes_of(node).get("epsilon", _SKIP_EPSILON)
    return [editor.add("LayerNormalization", total, gain, shift, epsilon=epsilon), lengths, total]


def _times_half_of_one_plus(editor: Editor, x: str, curve: str) -> list[Operand]:
    half = editor.add("Mul", x, editor.number(0.5, x))
    return [editor.add("Mul", half, editor.add("Add", curve, editor.number(1, x)))]


def _gelu(editor: Editor, node: Any) -> list[Operand] | None:
    if node.domain != MICROSOFT:
        return None
    x = _sum(editor, *inputs_of(node, 2))
    return _times_half_of_one_plus(editor, x, editor.add("Erf", editor.add("Mul", x, editor.number(0.5**0.5, x))))


def _fast_gelu(editor: Editor, node: Any) -> list[Operand]:
    x, slope = _sum(editor, *inputs_of(node, 2)), math.sqrt(2 / math.pi)
    bend = editor.add("Mul", editor.add("Mul", x, x), editor.number(0.044715 * slope, x))
    inner = editor.add("Mul", x, editor.add("Add", bend, editor.number(slope, x)))
    return _times_half_of_one_plus(editor, x, editor.add("Tanh", inner))


def _swish(editor: Editor, node: Any) -> list[Operand]:
    x, alpha = node.input[0], attributes_of(node).get("alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
    return [editor.add("Mul", x, editor.add("Sigmoid", editor.add("Mul", x, editor.number(alpha, x))))]


def _softsign(editor: Editor, node: Any) -> list[Operand]:
    (x,) = node.input
    return [editor.add("Div", x, editor.add("Add", editor.add("Abs", x), editor.number(1, x)))]


def _fused_matmul(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, operands = attributes_of(node), []
    if any(editor.shape(name) is None for name in node.input):
        return None
    for name, side in zip(node.input, "AB", strict=True):
        order = list(range(len(editor.sizes(name))))
        if attributes.get(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attributes.get(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        operands.append(name if order == sorted(order) else editor.add("Transpose", name, perm=order))
    product, alpha = editor.add("MatMul", *operands), attributes.get("alpha", 1.0)
    return [product if alpha == 1 else editor.add("Mul", product, editor.number(alpha, product))]


FUSED_OPS: dict[str, Expansion] = {
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), _simplified_norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("Gelu", "BiasGelu"), _gelu),
    **dict.fromkeys(("QuickGelu", "Swish"), _swish),
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": _fast_gelu,
    "Softsign": _softsign,
    "FusedMatMul": _fused_matmul,
}

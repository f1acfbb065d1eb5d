"""The ops of PyTorch that are written out in others before IREE sees them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import torch
from iree.compiler import ir
from torch._decomp import decomposition_table
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

from tilegauge.frontends.scripts.pytorch_functions import ELEMENTWISE

aten = torch.ops.aten

# IREE knows these by name, and still cannot lower all of their forms.
_NOT_LOWERED = (
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit,
    aten.broadcast_tensors,
    aten.col2im,
    aten.im2col,
    aten.index_fill,
    aten.instance_norm,
    aten.logsumexp,
    aten.upsample_bilinear2d,
    aten.xlogy,
)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """A comparison with a NaN is false, so the NaN stays."""
    if not x.is_floating_point():
        return NotImplemented
    for bound, is_past in ((min, torch.lt), (max, torch.gt)):
        if isinstance(bound, torch.Tensor):
            x = torch.where(is_past(x, bound) | bound.ne(bound), bound, x)
        elif bound is not None:
            x = x.masked_fill(is_past(x, bound), bound)
    return x


def _clamp_max(x: Any, max: Any) -> Any:
    return _clamp(x, max=max)


def _hardtanh(x: Any, min_val: Any = -1, max_val: Any = 1) -> Any:
    return _clamp(x, min_val, max_val)


def _log_sigmoid(x: Any) -> Any:
    return _clamp(x, max=0) - torch.log1p(torch.exp(-x.abs()))


def squeezed_axes(x: Any, dim: int | Sequence[int] | None = None) -> set[int]:
    """Returns the axes that a squeeze with these arguments removes if their size is 1."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return {axis % x.ndim for axis in axes if x.ndim}


def _squeeze(x: Any, dim: int | Sequence[int] | None = None) -> Any:
    """IREE takes an open size here for 1. PyTorch has traced it as larger, so the module refuses 1."""
    ones = {axis for axis in squeezed_axes(x, dim) if isinstance(x.shape[axis], int) and x.shape[axis] == 1}
    if isinstance(dim, int) and ones:
        return NotImplemented
    for axis in sorted(ones, reverse=True):
        x = x.squeeze(axis)
    return x if ones else x.clone()


def _has_mask(indices: Sequence[Any]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _wrapped(index: Any, size: Any) -> Any:
    """Counts a negative index from the end. One that is out of range stays so."""
    return torch.where(torch.logical_and(index < 0, index >= -size), index + size, index)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    """IREE does not broadcast indices that have an open size on the same axis, so they become one into joined axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    open_axes = [at for one in given.values() for at in range(-one.ndim, 0) if not isinstance(one.shape[at], int)]
    if _has_mask(indices) or len(set(open_axes)) == len(open_axes):
        return NotImplemented
    first = min(given) if max(given) - min(given) < len(given) else 0  # where PyTorch puts the indices' axes
    joined = x.movedim(list(given), list(range(first, first + len(given)))).flatten(first, first + len(given) - 1)
    place: Any = 0
    is_inside = []
    for axis, index in given.items():
        own = _wrapped(index.long(), x.shape[axis])
        place = own + place * x.shape[axis]
        is_inside += [own >= 0, own < x.shape[axis]]
    past_the_end = torch.zeros_like(place) + joined.shape[first]
    return aten.index(joined, [*[None] * first, torch.where(reduce(torch.logical_and, is_inside), place, past_the_end)])


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """IREE's op does not count a negative index from the end."""
    if _has_mask(indices):
        return NotImplemented
    wrapped = [None if index is None else _wrapped(index, size) for index, size in zip(indices, x.shape, strict=False)]
    return aten._unsafe_index_put(x, wrapped, values, accumulate)


def _index_copy(x: Any, dim: int, index: Any, source: Any, accumulate: bool = False) -> Any:
    """No index may be negative here. It is still worked on, since IREE fails on a bare slice of one element."""
    if not x.ndim:
        return NotImplemented
    indices = [*[None] * (dim % x.ndim), index.reshape(-1).clamp_min(-1)]
    return aten._unsafe_index_put(x, indices, source, accumulate)


def _index_select(x: Any, dim: int, index: Any) -> Any:
    """For one index into an axis of one element, IREE would return the tensor and never look at the index."""
    if not x.ndim or not all(isinstance(size, int) and size == 1 for size in (x.shape[dim], index.numel())):
        return NotImplemented
    return x.gather(dim, index.reshape([1] * x.ndim).long().expand(x.shape))


def _index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return _index_copy(x, dim, index, source if alpha == 1 else source * alpha, accumulate=True)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Writes a matmul, a softmax and a matmul, which a match joins again. A query that sees no key gives zeros."""
    if dropout_p:
        return NotImplemented
    dtype = query.dtype
    query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        is_later = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        scores = torch.where(is_later, scores - math.inf, scores)  # so a NaN stays one, as in PyTorch
    if attn_mask is None:
        return (scores.softmax(-1) @ value).to(dtype)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    has_keys = (attn_mask != -math.inf).to(torch.float32).sum(-1, keepdim=True) > 0
    return torch.where(has_keys, (scores + attn_mask).softmax(-1) @ value, 0.0).to(dtype)


def _stft(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """Writes a strided convolution with each frequency's windowed waves. PyTorch has centred the signal before."""
    if x.is_complex() or align_to_window or (window is not None and window.is_complex()):
        return NotImplemented
    if window is None:
        window = x.new_ones(win_length or n_fft)
    margin = n_fft - window.shape[0]
    window = torch.nn.functional.pad(window, (margin // 2, margin - margin // 2))
    bins = n_fft if onesided is False else n_fft // 2 + 1
    phases = (torch.arange(bins)[:, None] * torch.arange(n_fft) % n_fft).to(x.dtype)
    angles, gain = phases * (-2 * math.pi / n_fft), n_fft**-0.5 if normalized else 1
    waves = (wave[:, None] * window * gain for wave in (angles.cos(), angles.sin()))
    signal = x.reshape(-1, 1, x.shape[-1])
    parts = [torch.nn.functional.conv1d(signal, wave, stride=hop_length or n_fft // 4) for wave in waves]
    pairs = torch.stack(parts, -1).reshape(*x.shape[:-1], bins, -1, 2)
    return torch.view_as_complex(pairs) if return_complex else pairs


def _pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """IREE has no circular padding, and some of its reflections do not compile."""
    if mode not in ("circular", "reflect") or min(pad) < 0:
        return NotImplemented
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        last, places = x.shape[axis] - 1, torch.arange(-before, x.shape[axis] + after)
        x = x.index_select(axis, places % (last + 1) if mode == "circular" else last - (last - places.abs()).abs())
    return x


def _abs(x: Any) -> Any:
    return torch.view_as_real(x).square().sum(-1).sqrt() if x.is_complex() else NotImplemented


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    others = [axis for axis in range(v.ndim) if axis != dim]
    return v * (g / v.square().sum(others, keepdim=True).sqrt()) if others and dim >= -1 else NotImplemented


def _picked(x: Any, dim: int, index: Any, keepdim: bool) -> Any:
    return tuple(one if keepdim else one.squeeze(dim) for one in (x.gather(dim, index), index))


def _kth_value(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _picked(x, dim, x.sort(dim).indices.narrow(dim, k - 1, 1), keepdim) if x.ndim else NotImplemented


def _median(x: Any, dim: int, keepdim: bool = False) -> Any:
    """Gives the lower of two middle elements, or else a NaN that is among them."""
    if not x.ndim:
        return NotImplemented
    is_nan, middle = x.ne(x), x.sort(dim).indices.narrow(dim, (x.shape[dim] - 1) // 2, 1)
    index = torch.where(is_nan.any(dim, keepdim=True), is_nan.to(torch.float32).argmax(dim, keepdim=True), middle)
    return _picked(x, dim, index, keepdim)


def _distances(x: Any, y: Any, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


# IREE does not take these either.
_OTHER_FORMS: dict[Any, Callable[..., Any]] = {
    aten.__and__.Tensor: torch.bitwise_and,
    aten._cdist_forward.default: _distances,
    aten._weight_norm.default: _weight_norm,
    aten.abs.default: _abs,
    aten.kthvalue.default: _kth_value,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
    aten.median.dim: _median,
    aten.pad.default: _pad,
    aten.index.Tensor: _index,
    aten.index_add.default: _index_add,
    aten.index_copy.default: _index_copy,
    aten.scaled_dot_product_attention.default: _attention,
    aten.stft.default: _stft,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
}
# IREE's own forms of these lose a NaN, overflow, round an integer, refuse a 0, or miss a negative or a bad index.
_REPAIRS: dict[Any, Callable[..., Any]] = {
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.clip.default: _clamp,
    aten.clip.Tensor: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_min.Tensor: _clamp,
    aten.maximum.default: _clamp,
    aten.max.other: _clamp,
    aten.clamp_max.default: _clamp_max,
    aten.clamp_max.Tensor: _clamp_max,
    aten.minimum.default: _clamp_max,
    aten.min.other: _clamp_max,
    aten.index_put.default: _index_put,
    aten.index_select.default: _index_select,
    aten.hardtanh.default: _hardtanh,
    aten.reciprocal.default: lambda x: NotImplemented if x.is_complex() else x.new_ones(()) / x,
    aten.relu6.default: lambda x: _clamp(x, 0, 6),
    aten.hardsigmoid.default: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.neg.default: lambda x: NotImplemented if x.is_floating_point() or x.is_complex() else x * -1,
}


def _is_in_iree(op: Any, context: Any) -> bool:
    return bool(context.is_registered_operation(f"torch.{op}".removesuffix(".default")))


@cache
def _pytorchs_own() -> dict[Any, Callable[..., Any]]:
    """Returns PyTorch's decomposition of each op that IREE lacks."""
    context, composite = ir.Context(), torch.export.default_decompositions().materialize()
    rules = {op: rule for op, rule in (decomposition_table | composite).items() if op.namespace == "aten"}
    lacking = {op: rule for op, rule in rules.items() if not (op._schema.is_mutable or _is_in_iree(op, context))}
    lacking.pop(aten._unsafe_index_put.default, None)  # our own rules end in it
    return lacking | {op: rule for op, rule in rules.items() if op.overloadpacket in _NOT_LOWERED}


def written_out(program: Any) -> Any:
    """Returns an exported program without in-place ops, and in ops that IREE takes."""
    functional = program.run_decompositions(_pytorchs_own() | ELEMENTWISE | _OTHER_FORMS | _REPAIRS)
    functional = _remove_effect_tokens(functional)  # an op with an effect is then named like any that IREE lacks
    # The rules above write this op under its other name, or they would be applied to their own results.
    for node in functional.graph.nodes:
        if node.target is aten._unsafe_index_put.default:
            node.target = aten.index_put.default
    return functional


def _constant(node: Any) -> Any:
    """Returns the value of a node of a frozen graph. Raises KeyError if it depends on an input, or on chance."""
    if node.op == "get_attr":
        return getattr(node.graph.owning_module, node.target)
    if node.op != "call_function" or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        raise KeyError(node.name)
    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), _constant)
    return node.target(*arguments, **keywords)


def fold_lacking(graph: Any) -> None:
    """Has PyTorch compute the ops that IREE lacks where they are constant, as a window or a table is."""
    context = ir.Context()
    for node in graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload) and torch.is_tensor(node.meta.get("val"))
        if is_op and not _is_in_iree(node.target, context):
            with suppress(KeyError):
                setattr(graph.owning_module, f"folded_{node.name}", _constant(node))
                node.op, node.target, node.args, node.kwargs = "get_attr", f"folded_{node.name}", (), {}

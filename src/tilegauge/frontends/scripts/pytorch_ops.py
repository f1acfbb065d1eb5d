"""The ops of PyTorch that are written out in others before IREE sees them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

# IREE does not take these, and PyTorch can write them out.
_NOT_IN_IREE = (
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit,
    aten.index_fill,
    aten.logsumexp,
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


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """IREE's op does not count a negative index from the end."""
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return NotImplemented
    wrapped = [
        None if index is None else torch.where(torch.logical_and(index < 0, index >= -size), index + size, index)
        for index, size in zip(indices, x.shape, strict=False)
    ]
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


# IREE does not take these either.
_OTHER_FORMS: dict[Any, Callable[..., Any]] = {
    aten.__and__.Tensor: torch.bitwise_and,
    aten.index_add.default: _index_add,
    aten.index_copy.default: _index_copy,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
}
# IREE's own forms of these lose a NaN, overflow, round an integer to a float, or miss a negative or a bad index.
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
    aten.relu6.default: lambda x: _clamp(x, 0, 6),
    aten.hardsigmoid.default: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.neg.default: lambda x: NotImplemented if x.is_floating_point() or x.is_complex() else x * -1,
}


def written_out(program: Any) -> Any:
    """Returns an exported program without in-place ops, and in ops that IREE takes."""
    functional = program.run_decompositions({**get_decompositions(_NOT_IN_IREE), **_OTHER_FORMS, **_REPAIRS})
    # The rules above write this op under its other name, or they would be applied to their own results.
    for node in functional.graph.nodes:
        if node.target is aten._unsafe_index_put.default:
            node.target = aten.index_put.default
    return functional

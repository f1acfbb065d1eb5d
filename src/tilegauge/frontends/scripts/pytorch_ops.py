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
    aten.index_add,
    aten.index_copy,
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


def _squeeze(x: Any, dim: Sequence[int]) -> Any:
    for axis in sorted({axis % max(1, x.ndim) for axis in dim}, reverse=True):
        x = x.squeeze(axis)
    return x


# IREE's own forms of these lose a NaN, overflow, or round an integer to a float.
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
    aten.hardtanh.default: _hardtanh,
    aten.relu6.default: lambda x: _clamp(x, 0, 6),
    aten.hardsigmoid.default: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.neg.default: lambda x: NotImplemented if x.is_floating_point() or x.is_complex() else x * -1,
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {**get_decompositions(_NOT_IN_IREE), aten.squeeze.dims: _squeeze, **_REPAIRS}

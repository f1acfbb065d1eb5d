"""Functions of single elements that IREE lacks, and that PyTorch does not write out in others."""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

aten = torch.ops.aten
_ERFC_DEGREE, _ERFC_LAST = 9, 10.5  # past that argument, erfc is 0 in f32
_NEWTON_STEPS = 3


@cache
def _erfc_coefficients() -> list[float]:
    """Returns those of p, the highest first, in erfc(z) = t * exp(p(t) - z^2) for t = 1 / (1 + z/2)."""

    def exponent(t: float) -> float:
        z = 2 / t - 2
        return math.log(math.erfc(z) / t) + z * z

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(exponent), _ERFC_DEGREE, (2 / (2 + _ERFC_LAST), 1))
    return [float(one) for one in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _erfc(x: Any) -> Any:
    """1 - erf(x) would lose the small values."""
    t = 1 / (1 + x.abs() / 2)
    tail = t * torch.exp(reduce(lambda total, coefficient: total * t + coefficient, _erfc_coefficients()) - x * x)
    return torch.where(x < 0, 2 - tail, tail)


def _erfinv(x: Any) -> Any:
    """Takes Newton's steps from a first guess: a line near 0, and elsewhere the asymptote of the tails."""
    size = x.abs()
    is_near, logarithm = size < 0.7, -torch.log(1 - size)
    root = torch.where(
        is_near, size * (0.886 + 0.33 * size * size), (logarithm - torch.log(1 + 3.1 * logarithm) / 2).sqrt()
    )
    for _ in range(_NEWTON_STEPS):
        excess = torch.where(is_near, root.erf() - size, 1 - size - _erfc(root))
        root = root - excess * torch.exp(root * root) * (math.sqrt(math.pi) / 2)
    return _copysign(torch.where(size == 1, math.inf, root), x)


def _signbit(x: Any) -> Any:
    """The reciprocal tells the two zeros apart. A NaN counts as positive."""
    return torch.logical_or(x < 0, x.reciprocal() < 0) if x.is_floating_point() else x < 0


def _copysign(x: Any, sign: Any) -> Any:
    size = x.abs().to(torch.result_type(x, sign))
    return torch.where(_signbit(sign), -size, size) if torch.is_tensor(sign) else size * math.copysign(1, sign)


def _hypot(x: Any, y: Any) -> Any:
    """The squares themselves might overflow."""
    x, y = x.abs(), y.abs()
    larger, smaller = torch.where(x > y, x, y), torch.where(x > y, y, x)
    length = torch.where(smaller == 0, larger, larger * (1 + (smaller / larger).square()).sqrt())
    return torch.where(torch.logical_or(x == math.inf, y == math.inf), math.inf, length)


def _in_f32(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The approximations are not close enough for f64."""

    def rule(x: Any) -> Any:
        if x.dtype == torch.float64:
            return NotImplemented
        return function(x.float()).to(x.dtype if x.is_floating_point() else torch.float32)

    return rule


ELEMENTWISE: dict[Any, Callable[..., Any]] = {
    aten.copysign.Scalar: _copysign,
    aten.copysign.Tensor: _copysign,
    aten.erfc.default: _in_f32(_erfc),
    aten.erfinv.default: _in_f32(_erfinv),
    aten.hypot.default: _hypot,
    aten.signbit.default: _signbit,
}

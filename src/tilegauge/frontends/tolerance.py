"""How far an output may lie from the answer, for any function whose answer we do not compute ourselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegauge.core.cases import Array, Expected
from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.types import F32, dtype_of

# In a sum of n random terms, the roundings add up like a random walk: their standard deviation is about
# 0.3 * roundoff * sqrt(n) * (the size of the partial sums). This allows twenty times that.
ROUNDING_MARGIN = 6.0
# However long the reductions, a tolerance past this share of a typical output would let real faults through.
_LOOSEST_SHARE = 0.1
# A model rounds at every layer. Two right implementations differ by about this much of a typical output.
_MODEL_F32_SHARE, _MODEL_F64_SHARE = 1e-4, 1e-7
_MODEL_ROUNDOFFS = 40
# Stands for the roundings that we cannot count: those of every op but the contractions.
_UNCOUNTED_ROUNDINGS = 64
_TWIN_MARGIN = 3  # a right answer may be this many times as far off as the furthest twin
_MOST_WIDENING = 10
_QUANTIZED_NUDGE = 1e-3  # enough to move some values by a step, as another order of the sums would
_NORM_IN_NUDGES = 20
_LEAST_QUANTIZED_NORM = 2e-3  # half a step of eight bits
_LOOSEST_QUANTIZED_NORM = 0.5  # one value that rounds the other way can move an int8 encoder's output by 0.15
_UNMEASURED_QUANTIZED_NORM = 0.1  # where no twin differs: a few times what deep int8 networks show


def widened(array: Array) -> Array:
    """Returns the array in a type that NumPy computes with, and that loses nothing that a tolerance could see."""
    if array.dtype == np.float32 or (array.itemsize <= 2 and array.dtype.kind in "fV"):
        return array.astype(np.float32, copy=False)
    return array.astype(np.complex128 if array.dtype.kind == "c" else float)


def norm(array: Array) -> float:
    return math.sqrt(np.square(np.abs(array), dtype=float).sum())


@dataclass(frozen=True)
class Tolerance:
    """The user's own, where `rtol` or `atol` is given. Otherwise the wider of the two bounds below that apply."""

    rtol: float | None = None
    atol: float | None = None
    # Of the coarsest type that is computed in. A float64 golden file is no reason to ask for more than that gives.
    roundoff: float = 0.0
    is_model: bool = True  # whether the bound of any model applies
    # The bound from the lengths and accumulators of a function's reductions. None where they are not known.
    reduction_variance: float | None = None
    is_quantized: bool = False
    is_exact: bool = False  # its inputs are such that no sum rounds, so twins have nothing to show
    norm: float = 0.0  # an output also passes within this share of its norm

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in (self.rtol or 0, self.atol or 0)):
            raise TilegaugeError("rtol and atol must be 0 or more")

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def nudge(self) -> float:
        """The share by which to move the inputs of a twin: a little more than rounding would. 0 if none is needed."""
        if self.is_given or self.is_exact:
            return 0.0
        roundoff = self.roundoff or F32.roundoff
        roundings = _UNCOUNTED_ROUNDINGS if roundoff <= F32.roundoff else 2
        return max(roundings * roundoff, _QUANTIZED_NUDGE if self.is_quantized else 0.0, self.norm / _NORM_IN_NUDGES)

    def around(self, values: Array, twins: Sequence[Array] = (), is_random: bool = False) -> Expected:
        """By default integers must be equal, and a float within a share of its own size plus the typical one.

        `twins` are other right answers, which have rounded in other ways. Random inputs may lie outside what the
        function is defined for, so with `is_random` an answer that is not finite asks for nothing.
        """
        wide, roundoff = widened(values), dtype_of(values).roundoff
        is_finite = np.isfinite(wide)
        size = np.where(is_finite, np.abs(wide), 0)
        share = self._share(max(roundoff, self.roundoff)) if roundoff else 0.0
        tolerance: Array | float = 0.0
        if self.is_given:
            tolerance = (self.atol or 0) + (self.rtol or 0) * size
        elif share:
            tolerance = share * size + share * norm(size) / math.sqrt(max(1, int(is_finite.sum())))
        if is_random and not is_finite.all():
            tolerance = np.where(is_finite, tolerance, np.inf)
        if self.is_given:
            return Expected(values, tolerance)

        with np.errstate(all="ignore"):
            errors = [
                np.where(is_finite, np.abs(widened(twin) - wide), 0) for twin in twins if twin.shape == size.shape
            ]
            spread = max((np.nan_to_num(norm(error), nan=np.inf) for error in errors), default=0) / (norm(size) or 1)
            worst = max((np.nan_to_num(error / tolerance).max(initial=0) for error in errors if share), default=0)
        if spread > (_LOOSEST_QUANTIZED_NORM / 2 if self.is_quantized else _LOOSEST_SHARE):
            return Expected(values, tolerance, is_unstable=True)
        if self.is_quantized:
            is_measured = spread > 0 or len(twins) > 1
            bound = max(_TWIN_MARGIN * spread, _LEAST_QUANTIZED_NORM) if is_measured else _UNMEASURED_QUANTIZED_NORM
            return Expected(values, tolerance, min(max(bound, self.norm), _LOOSEST_QUANTIZED_NORM))
        if self.norm:
            return Expected(values, tolerance, max(_TWIN_MARGIN * spread, self.norm))
        if _TWIN_MARGIN * worst > _MOST_WIDENING or (spread and not share):
            return Expected(values, tolerance, _TWIN_MARGIN * spread)  # it has steps, as a floor or an argmax has
        return Expected(values, tolerance * max(1.0, _TWIN_MARGIN * float(worst)))

    def _share(self, roundoff: float) -> float:
        share = 0.0
        if self.is_model:
            share = _MODEL_F64_SHARE if roundoff < F32.roundoff else max(_MODEL_F32_SHARE, _MODEL_ROUNDOFFS * roundoff)
        if self.reduction_variance is not None:
            uncounted = _UNCOUNTED_ROUNDINGS if roundoff <= F32.roundoff else 1
            share = max(share, ROUNDING_MARGIN * math.sqrt(uncounted * roundoff**2 + self.reduction_variance))
        return min(share, _LOOSEST_SHARE)

"""How far an output may lie from the answer, for any function whose answer we do not compute ourselves."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilegauge.core.cases import Array, Expected
from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.types import dtype_of

# In a sum of n random terms, the roundings add up like a random walk: their standard deviation is about
# 0.3 * roundoff * sqrt(n) * (the size of the partial sums). This allows twenty times that.
ROUNDING_MARGIN = 6.0
# However long the reductions, a tolerance past this share of a typical output would let real faults through.
_LOOSEST_SHARE = 0.1
# A model rounds at every layer. Two right implementations differ by about this much of a typical output.
_MODEL_F32_SHARE = 1e-4
_MODEL_ROUNDOFFS = 40
# Stands for the roundings that we cannot count: those of every op but the contractions.
_UNCOUNTED_ROUNDINGS = 64


@dataclass(frozen=True)
class Tolerance:
    """The user's own, where `rtol` or `atol` is given. Otherwise the wider of the two bounds below that apply."""

    rtol: float | None = None
    atol: float | None = None
    # The bound of any model, for types at least this coarse. None leaves that bound out.
    model_roundoff: float | None = 0.0
    # The bound from the lengths and accumulators of a function's reductions. None where they are not known.
    reduction_variance: float | None = None
    # Of the coarsest result. A float64 golden file for an f32 function is no reason to ask for more than f32 gives.
    result_roundoff: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in (self.rtol or 0, self.atol or 0)):
            raise TilegaugeError("rtol and atol must be 0 or more")

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def around(self, values: Array) -> Expected:
        """By default integers must be equal, and a float within a share of its own size plus the typical one."""
        if not self.is_given and values.dtype.kind in "iub":
            return Expected(values, 0.0)
        size = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
        if self.is_given:
            return Expected(values, (self.atol or 0) + (self.rtol or 0) * size)
        typical = math.sqrt(np.mean(size**2)) if size.size else 0.0
        return Expected(values, self._share(dtype_of(values).roundoff) * (size + typical))

    def _share(self, roundoff: float) -> float:
        share = 0.0
        if self.model_roundoff is not None:
            share = max(_MODEL_F32_SHARE, _MODEL_ROUNDOFFS * max(roundoff, self.model_roundoff))
        if self.reduction_variance is not None:
            roundoff = max(roundoff, self.result_roundoff)
            uncounted = _UNCOUNTED_ROUNDINGS if roundoff < 1e-6 else 1
            share = max(share, ROUNDING_MARGIN * math.sqrt(uncounted * roundoff**2 + self.reduction_variance))
        return min(share, _LOOSEST_SHARE)

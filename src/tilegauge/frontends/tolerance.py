"""How far an output may lie from the answer, for any function whose answer we do not compute ourselves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegauge.core.cases import Array, Band, Case, Expected
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.bands import bands_of, rms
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
_EDGE_SHARE = 1e-3  # values at the edges are there to show gross faults, and cancel more than real ones do
_SMALL_BAND_SHARE = 0.01
_FLOOR_ROUNDINGS, _NARROW_FLOOR_ROUNDINGS = 32, 4
_LEAST_TYPICAL = 0.01  # of the whole output's typical size, or of 1 if that is less: the same floor, for a norm
_USUAL_INPUT, _MADE_UP_INPUT = 8, 300  # the size of what an activation takes, at most
_TAIL = 1 / 8  # of the same: the tail of a softmax or a GELU is noisy for its size, which is no sign of chaos
_TAIL_WIDENING = 2  # of a norm there and at the edges, where rounding inside a model counts for more than a nudge
_RERUN_MARGIN = 3  # a right answer may be this many times as far off as the furthest rerun
_FEW_VALUES_MARGIN = 6  # more, for a band of one value
_NOISE_MARGIN = 10  # the same in a band of small values, of which there may be only a few
_MOST_WIDENING = 10
_MOST_LEFT_OUT = 0.1  # of an output's values, if it is to be evidence
_QUANTIZED_NUDGE = 1e-3  # enough to move some values by a step, as another order of the sums would
_NORM_IN_NUDGES = 20
_LEAST_QUANTIZED_NORM = 2e-3  # half a step of eight bits
_COARSE_NORM = 0.05  # holds too where the bounds of single elements are wider, as in bf16
LOOSEST_NORM = 0.08  # a wider bound would pass values that are 10% off, and is no evidence
# Where reruns differ by more, not even a far larger error proves a fault.
_WIDEST_SPREAD, _WIDEST_QUANTIZED_SPREAD = 0.1, 0.25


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
    has_model_bound: bool = True  # whether the bound that any model gets applies
    # The bound from the lengths and accumulators of a function's reductions. None where they are not known.
    reduction_variance: float | None = None
    is_quantized: bool = False
    is_exact: bool = False  # its inputs are such that no sum rounds, so reruns have nothing to show
    norm: float = 0.0  # each band of an output also passes within this share of its norm
    reference_error: float = 0.0  # of any value of the reference, as a share of its output's typical size

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in (self.rtol or 0, self.atol or 0)):
            raise TilegaugeError("rtol and atol must be 0 or more")

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def nudge(self) -> float:
        """The share by which to move the inputs of a rerun: a little more than rounding would. 0 if none is needed."""
        if self.is_given or self.is_exact:
            return 0.0
        roundoff = self.roundoff or F32.roundoff
        roundings = _UNCOUNTED_ROUNDINGS if roundoff <= F32.roundoff else 2
        return max(roundings * roundoff, _QUANTIZED_NUDGE if self.is_quantized else 0.0, self.norm / _NORM_IN_NUDGES)

    def around(self, values: Array, reruns: Sequence[Array] = (), case: Case | None = None) -> Expected:
        """By default integers must be equal, and a float within a share of its own size plus its band's typical one.

        `reruns` are other right answers to the `case`, which have rounded in other ways.
        """
        floats, roundoff = widened(values), dtype_of(values).roundoff
        others, edge = [widened(rerun) for rerun in reruns if rerun.shape == values.shape], case and case.edge
        if reruns and not others:  # not even the shape is the same in two right runs
            return Expected(values, np.inf, is_unstable=True)
        is_finite, is_made_up = np.isfinite(floats), bool(case and case.only_checks)
        sizes = np.where(is_finite, np.abs(floats), 0)
        # Where one run loses a NaN that another keeps, or only one overflows, either is right.
        is_left_out = np.zeros(floats.shape, bool) | (is_finite & (edge == "nan"))
        for rerun in others:
            is_left_out |= np.isfinite(rerun) != is_finite

        if self.is_given:
            expected = Expected(values, (self.atol or 0) + (self.rtol or 0) * sizes)
        else:
            roundoff = roundoff and max(roundoff, self.roundoff)
            share = roundoff and max(self._share(roundoff), _EDGE_SHARE if edge else 0.0)
            with np.errstate(all="ignore"):
                errors = [np.where(is_finite & ~is_left_out, np.abs(rerun - floats), 0) for rerun in others]
                expected = _Bounds(self, share, roundoff, is_made_up, bool(edge)).around(
                    values, sizes, is_finite, errors
                )
        if is_left_out.any():
            is_unstable = expected.is_unstable or bool(is_left_out.mean() > _MOST_LEFT_OUT)
            tolerance = np.where(is_left_out, np.inf, expected.tolerance)
            expected = replace(expected, tolerance=tolerance, is_unstable=is_unstable)
        if edge == "empty":  # the mean or the greatest of no values is undefined
            return replace(expected, non_finite="ignored")
        # Whether an overflow ends as infinity or as NaN depends on the order of a sum.
        return replace(expected, non_finite="any" if is_made_up else "same")

    def _share(self, roundoff: float) -> float:
        share = 0.0
        if self.has_model_bound:
            share = _MODEL_F64_SHARE if roundoff < F32.roundoff else max(_MODEL_F32_SHARE, _MODEL_ROUNDOFFS * roundoff)
        if self.reduction_variance is not None:
            uncounted = _UNCOUNTED_ROUNDINGS if roundoff <= F32.roundoff else 1
            share = max(share, ROUNDING_MARGIN * math.sqrt(uncounted * roundoff**2 + self.reduction_variance))
        return min(share, _LOOSEST_SHARE)


@dataclass(frozen=True)
class _Bounds:
    """Works out the bounds of each band of one output."""

    tolerance: Tolerance
    share: float  # 0 for integers
    roundoff: float
    is_made_up: bool  # its case only checks, and may have large values
    is_edge: bool

    def around(self, values: Array, sizes: Array, is_finite: Array, rerun_errors: Sequence[Array]) -> Expected:
        whole = rms(sizes[is_finite])
        unit, floor = min(whole, 1.0), self._floor(whole)
        least_typical = max(_LEAST_TYPICAL * unit, floor / _COARSE_NORM) if whole else 1.0
        numbers = np.zeros(sizes.shape, np.uint8) if self.tolerance.is_exact else bands_of(sizes, floor)
        allowed, bands, loose, rare = np.asarray(self.share * sizes), [], 0, list[int]()
        for number in range(numbers.max(initial=0) + 1):
            inside = (numbers == number) & is_finite
            own, errors = rms(sizes[inside]), [error[inside] for error in rerun_errors]
            typical = max(own, least_typical)
            if self.share:
                # A band of small values may be what is left of large ones, so it gets as much as hides no fault.
                noise = _NOISE_MARGIN * max((float(error.max(initial=0)) for error in errors), default=0)
                small = max(_SMALL_BAND_SHARE * own, 2 * self.share * own, floor, min(noise, _COARSE_NORM * typical))
                allowed[inside] += min(self.share * whole, small) + self.tolerance.reference_error * whole
            excess = max((float(np.nan_to_num(error / allowed[inside]).max(initial=0)) for error in errors), default=0)
            spread = max(map(rms, errors), default=0) / typical
            # A few values tell little of their own noise.
            norm = spread * (_RERUN_MARGIN + _FEW_VALUES_MARGIN / max(1, int(inside.sum())) ** 2)
            is_loose = norm * typical > LOOSEST_NORM * max(typical, _TAIL * unit)
            band = self._band(spread, norm, excess, len(errors), is_loose)
            if self.is_edge or (typical < _TAIL * unit and norm > _COARSE_NORM):
                band = replace(band, norm=_TAIL_WIDENING * band.norm)
            if not band.norm:
                allowed[inside] *= max(1.0, _RERUN_MARGIN * excess)
            bands.append(replace(band, least_typical=least_typical))
            loose += is_loose * int(inside.sum())
            rare += [number] * bool(own < whole and inside.mean() < _MOST_LEFT_OUT)
        # Where most values are far off, a few that lie near 0 do so by chance, however well the reruns agree on them.
        for number in rare if 2 * loose > sizes.size else ():
            bands[number] = replace(bands[number], norm=math.inf)
        tolerance, band_numbers = allowed if self.share else 0.0, numbers if bands[1:] else 0
        return Expected(values, tolerance, is_unstable=loose > 0, bands=tuple(bands), band_numbers=band_numbers)

    def _floor(self, whole: float) -> float:
        """Returns the error that even the smallest values may have, in an output whose typical size is `whole`.

        A fast sigmoid is good to a few roundings of 1, however small its result. A GELU multiplies that by its input.
        """
        if self.roundoff > F32.roundoff:
            return _NARROW_FLOOR_ROUNDINGS * self.roundoff * min(whole, 1)
        return _FLOOR_ROUNDINGS * self.roundoff * min(whole, _MADE_UP_INPUT if self.is_made_up else _USUAL_INPUT)

    def _band(self, spread: float, norm: float, excess: float, reruns: int, is_loose: bool) -> Band:
        """The furthest rerun is `excess` times an element's bound off, and `spread` in norm, which allows `norm`."""
        tolerance = self.tolerance
        has_steps = _RERUN_MARGIN * excess > _MOST_WIDENING if self.share else spread > 0  # as a floor or an argmax has
        if not (tolerance.is_quantized or tolerance.norm or has_steps):
            return Band(needed_norm=max(norm, _COARSE_NORM))
        if is_loose and spread > (_WIDEST_QUANTIZED_SPREAD if tolerance.is_quantized else _WIDEST_SPREAD):
            return Band(math.inf)
        if tolerance.is_quantized:
            is_measured = spread > 0 or reruns > 1
            return Band(max(norm, tolerance.norm, _LEAST_QUANTIZED_NORM) if is_measured else LOOSEST_NORM)
        return Band(max(norm, tolerance.norm))

"""How far one output lies from its answer, and what is wrong with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tilegauge.core.cases import Array, Band, Expected
from tilegauge.frontends.bands import rms
from tilegauge.frontends.tolerance import LOOSEST_NORM, norm, widened
from tilegauge.ir.types import dtype_of

_BRINK = 0.97  # of the largest float


@dataclass(frozen=True)
class Deviation:
    """The error of the element that comes nearest to its bound, or a band's error in the norm over its answer's."""

    error: float
    bound: float
    kind: Literal["element", "norm"] = "element"
    mismatch: str = ""  # empty if the output passes

    @property
    def share(self) -> float:
        """The part of its bound that the error takes."""
        return self.error and (self.error / self.bound if self.bound else math.inf)


def _errors(output: Array, expected: Expected) -> Array:
    """An error is infinite where only one of the two values is finite, and 0 where the element is left out."""
    wanted, ours, theirs = expected.values, widened(output), widened(expected.values)
    errors: Array = np.asarray(np.abs(ours - theirs))
    if output.dtype == wanted.dtype and output.dtype.kind in "iu":
        errors = np.where(output != wanted, np.maximum(errors, 1), 0)  # a float cannot tell large integers apart
    elif not np.isfinite(errors).all():
        if expected.non_finite == "same":
            is_right = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        else:
            is_right = (~np.isfinite(ours) & ~np.isfinite(theirs)) | (expected.non_finite == "ignored")
            is_right &= ~np.isfinite(errors)
        if output.dtype.kind == "f":  # within rounding of the largest float, a value may overflow or not
            brink = _BRINK * float(np.finfo(output.dtype).max)
            is_beyond = (np.minimum(ours, theirs) > brink) | (np.maximum(ours, theirs) < -brink)
            is_right |= is_beyond & np.isinf(errors)
        errors = np.where(is_right, 0, np.where(np.isnan(errors), np.inf, errors))
    return np.where(np.isinf(expected.tolerance), 0, errors)


def deviation(output: Array, expected: Expected) -> Deviation:
    """Holds each band of the output to its own bound, and returns the deviation that comes nearest to it."""
    wanted = expected.values
    if output.shape != wanted.shape:
        # A size that follows from values on which right runs disagree may differ too.
        mismatch = "" if expected.is_unstable else f"the shape is {list(output.shape)}, not {list(wanted.shape)}"
        return Deviation(math.inf, 0, mismatch=mismatch)
    if not output.size:
        return Deviation(0, 0)
    ours, theirs = dtype_of(output), dtype_of(wanted)
    if ours.bits == theirs.bits and not ours.roundoff and not theirs.roundoff:
        output = output.view(wanted.dtype)  # the compiler's integers have no sign
    has_norms = expected.norm or any(band.norm for band in expected.bands)
    if not has_norms and output.dtype == wanted.dtype and output.tobytes() == wanted.tobytes():
        return Deviation(0, float(np.nan_to_num(np.ravel(expected.tolerance)[0], posinf=0)))
    with np.errstate(all="ignore"):
        errors = _errors(output, expected)
        if np.isinf(errors).any():
            return _by_element(output, expected, errors, np.isinf(errors))
        found, by_element = [], np.zeros(output.shape, bool)
        for number, band in enumerate(expected.bands):
            inside = np.broadcast_to(np.equal(expected.band_numbers, number), output.shape)
            if enough := max(band.norm, expected.norm):
                is_off = (errors > expected.tolerance)[inside].any()
                in_norm = _in_norm(output, expected, errors, inside, band, enough)
                found.append(in_norm if is_off else replace(in_norm, mismatch=""))
                continue
            by_element |= inside
            if band.needed_norm < math.inf:
                in_norm = _in_norm(output, expected, errors, inside, band, band.needed_norm)
                if in_norm.mismatch:
                    found.append(in_norm)
        if by_element.any():
            one = _by_element(output, expected, errors, by_element)
            found = [one] if one.mismatch else [*found, one]
    # A noisy tail that passes its wide bound says least about the output.
    return max(
        found, key=lambda one: (bool(one.mismatch), one.kind == "element" or one.bound <= LOOSEST_NORM, one.share)
    )


def _by_element(output: Array, expected: Expected, errors: Array, inside: Array) -> Deviation:
    bounds = np.broadcast_to(expected.tolerance, output.shape)
    wrong = np.asarray((errors > bounds) & inside)
    nearest = np.unravel_index(np.argmax(np.where(inside, np.where(errors > 0, errors / bounds, 0), -1)), output.shape)
    mismatch = _describe(output, expected, errors, wrong) if wrong.any() else ""
    return Deviation(float(errors[nearest]), float(np.nan_to_num(bounds[nearest], posinf=0)), mismatch=mismatch)


def _in_norm(output: Array, expected: Expected, errors: Array, inside: Array, band: Band, bound: float) -> Deviation:
    wanted = np.nan_to_num(widened(expected.values)[inside], posinf=0, neginf=0)
    share = norm(errors[inside]) / (max(norm(wanted), band.least_typical * math.sqrt(wanted.size)) or 1)
    if share <= bound:
        return Deviation(share, bound, "norm")
    among = f" among its values of about {rms(np.abs(wanted)):.2g}" if expected.bands[1:] else ""
    text = f"the error is {share:.2%} of the answer's norm{among}, and {bound:.2%} is allowed"
    wrong = np.asarray((errors > expected.tolerance) & inside)
    where = f"; {_describe(output, expected, errors, wrong)}" if wrong.any() else ""
    return Deviation(share, bound, "norm", text + where)


def describe_mismatch(outputs: Sequence[Array], expected: Sequence[Expected]) -> str | None:
    """Says what is wrong with the first output that does not pass, if there is one."""
    return next(filter(None, (found.mismatch for found in deviations(outputs, expected))), None)


def deviations(outputs: Sequence[Array], expected: Sequence[Expected]) -> list[Deviation]:
    """Returns a deviation for each output, whose mismatch then says which output it is."""
    if len(outputs) != len(expected):
        return [Deviation(math.inf, 0, mismatch=f"{len(outputs)} outputs, where {len(expected)} were expected")]
    found = list(map(deviation, outputs, expected))
    for number, one in enumerate(found):
        if one.mismatch and len(found) > 1:
            found[number] = Deviation(one.error, one.bound, one.kind, f"output {number}: {one.mismatch}")
    return found


def _describe(output: Array, expected: Expected, errors: Array, wrong: Array) -> str:
    worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1)), wrong.shape)
    box = []
    for axis in range(wrong.ndim):
        hits = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        box.append(f"{hits[0]}:{hits[-1] + 1}")
    ours, theirs = widened(np.asarray(output[worst])).item(), widened(np.asarray(expected.values[worst])).item()
    allowed = float(np.broadcast_to(expected.tolerance, wrong.shape)[worst])
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} values are wrong, within [{', '.join(box)}]; "
        f"{[int(index) for index in worst]} is {ours:.8g}, not {theirs:.8g} "
        f"(off by {float(errors[worst]):.3g}, {allowed:.2g} allowed)"
    )

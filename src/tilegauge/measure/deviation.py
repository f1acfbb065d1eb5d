"""How far one output lies from its answer, and what is wrong with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilegauge.core.cases import Array, Expected
from tilegauge.frontends.tolerance import norm, widened
from tilegauge.ir.types import dtype_of


@dataclass(frozen=True)
class Deviation:
    """The error of the element that comes nearest to its bound, or the whole error's norm over the answer's."""

    error: float
    bound: float
    kind: Literal["element", "norm"] = "element"
    mismatch: str = ""  # empty if the output passes

    @property
    def share(self) -> float:
        """The part of its bound that the error takes."""
        return self.error and (self.error / self.bound if self.bound else math.inf)


def _errors(output: Array, expected: Expected) -> Array:
    wanted, ours, theirs = expected.values, widened(output), widened(expected.values)
    errors: Array = np.asarray(np.abs(ours - theirs))
    if output.dtype == wanted.dtype and output.dtype.kind in "iu":
        return np.where(output != wanted, np.maximum(errors, 1), 0)  # a float cannot tell large integers apart
    if not np.isfinite(errors).all():
        # An infinity or a NaN is right where the same is expected.
        is_right = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | np.isinf(expected.tolerance)
        return np.where(is_right, 0, np.where(np.isnan(errors), np.inf, errors))
    return errors


def deviation(output: Array, expected: Expected) -> Deviation:
    wanted = expected.values
    if output.shape != wanted.shape:
        return Deviation(math.inf, 0, mismatch=f"the shape is {list(output.shape)}, not {list(wanted.shape)}")
    if not output.size:
        return Deviation(0, 0)
    ours, theirs = dtype_of(output), dtype_of(wanted)
    if ours.bits == theirs.bits and not ours.roundoff and not theirs.roundoff:
        output = output.view(wanted.dtype)  # the compiler's integers have no sign
    if not expected.norm and output.dtype == wanted.dtype and output.tobytes() == wanted.tobytes():
        return Deviation(0, float(np.nan_to_num(np.ravel(expected.tolerance)[0], posinf=0)))
    with np.errstate(all="ignore"):
        errors, bounds = _errors(output, expected), np.broadcast_to(expected.tolerance, output.shape)
        wrong = np.asarray(errors > bounds)
        if expected.norm:
            whole = norm(errors) / (norm(np.nan_to_num(widened(wanted), posinf=0, neginf=0)) or 1)
            text = f"the error is {whole:.2%} of the answer's norm, and {expected.norm:.2%} is allowed"
            is_wrong = wrong.any() and whole > expected.norm
            mismatch = f"{text}; {_describe(output, expected, errors, wrong)}" if is_wrong else ""
            return Deviation(whole, expected.norm, "norm", mismatch)
        nearest = np.unravel_index(np.argmax(np.where(errors > 0, errors / bounds, 0)), output.shape)
    mismatch = _describe(output, expected, errors, wrong) if wrong.any() else ""
    return Deviation(float(errors[nearest]), float(np.nan_to_num(bounds[nearest], posinf=0)), mismatch=mismatch)


def describe_mismatch(outputs: Sequence[Array], expected: Sequence[Expected]) -> str | None:
    """Says what is wrong with the first output that does not pass, if there is one."""
    return next(filter(None, (found.mismatch for found in deviations(outputs, expected))), None)


def deviations(outputs: Sequence[Array], expected: Sequence[Expected]) -> list[Deviation]:
    """Returns one for each output, whose mismatch then says which output it is."""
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

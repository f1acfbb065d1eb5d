"""The error that the user allows, how a call's error is measured, and when some cases show that the budget holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Self

import numpy as np

from tilegauge.core.cases import Array, ErrorFunction, Outputs
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.bands import LEAST_FILL
from tilegauge.frontends.tolerance import norm, widened
from tilegauge.ir.types import dtype_of

WORST_CALL = 2  # no single call's error may be more than so many budgets
FEW_INPUTS = 4  # the mean of even so few other inputs is to be within the budget
_LEAST_MARGIN = 1.1  # for cases that are more alike than the inputs to come
# The worst input of other sources, over the worst case. Where a model's cases differ little in their errors, so do
# other inputs, and the first figure is ample. Where they differ much, the second was reached in one draw of a hundred.
_NARROW_TAIL, _WIDEST_TAIL = 1.75, 3.0


def output_error(values: Array, float_values: Array) -> float:
    """Returns the norm of the difference over the float output's norm. The fill of a mask counts in neither."""
    if values.shape != float_values.shape:
        return math.inf
    ours, theirs = widened(values), widened(float_values)
    is_fill = ((ours == theirs) & (np.abs(theirs) >= LEAST_FILL)) | (np.isnan(ours) & np.isnan(theirs))
    if is_fill.any():
        ours, theirs = ours[~is_fill], theirs[~is_fill]
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return math.inf
    difference, size = norm(ours - theirs), norm(theirs)
    if not size:
        return math.inf if difference else 0.0
    return difference / size


def norm_error(outputs: Outputs, float_outputs: Outputs) -> float:
    """Returns a call's error, which is that of its worst float output."""
    floats = [name for name, values in float_outputs.items() if dtype_of(values).roundoff]
    return max((output_error(outputs[name], float_outputs[name]) for name in floats), default=0.0)


@dataclass(frozen=True)
class ErrorBudget:
    max_error: float
    function: ErrorFunction | None = None  # the user's own measure of a call's error

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self | None:
        """Reads a verb's `max_error` and `error_function`."""
        given, function = options.get("max_error"), options.get("error_function")
        if function is not None and not callable(function):
            raise TilegaugeError("error_function must be a function of a module's outputs and the float model's")
        if given is None:
            if function:
                raise TilegaugeError("error_function needs a max_error, which is the most that its mean may be")
            return None
        text = str(given).strip()
        try:
            max_error = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            max_error = math.nan
        if function and not 0 < max_error < 1e30:
            raise TilegaugeError(f"max_error must be a positive number, not {given!r}")
        if not function and not 0 < max_error < 1:
            raise TilegaugeError(f"--max-error must lie between 0 and 100%, as in 2% or 0.02, and is {given!r}")
        return cls(max_error, function)

    @property
    def function_name(self) -> str | None:
        return getattr(self.function, "__name__", type(self.function).__name__) if self.function else None

    def error(self, outputs: Outputs, float_outputs: Outputs) -> float:
        """Returns one call's error. Outputs that have lost a finite value are infinitely wrong by any measure."""
        in_norm = norm_error(outputs, float_outputs)
        if not self.function or in_norm == math.inf:
            return in_norm
        copies = ({name: values.copy() for name, values in own.items()} for own in (outputs, float_outputs))
        returned = self.function(*copies)
        try:
            error = float(returned)
        except (TypeError, ValueError):
            error = math.nan
        if not error >= 0:
            raise TilegaugeError(f"error_function must return one number of 0 or more, and returned {returned!r:.60}")
        return error

    def used_by(self, errors: Sequence[float]) -> float:
        """Returns the share of the budget that some cases' errors take, with a margin for their spread.

        The mean gets a 95% prediction bound on the mean of `FEW_INPUTS` others. The worst gets a margin that grows with
        its distance from the mean. Neither vanishes with many cases, since those often come from a few sources, and the
        inputs to come from others.
        """
        mean, worst, count = fmean(errors), max(errors), len(errors)
        if worst in (0, math.inf):
            return worst
        student = 1.645 + 2 / (count - 1)  # within 2% of Student's t, from four cases on
        predicted = mean + student * stdev(errors) * math.sqrt(1 / count + 1 / FEW_INPUTS)
        tail = worst * min(_NARROW_TAIL * worst / mean, _WIDEST_TAIL)
        return max(predicted, _LEAST_MARGIN * mean, tail / WORST_CALL) / self.max_error

"""The answers that every build of a scenario must give, where they came from, and how outputs differ from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.types import dtype_of
from tilegauge.records.schema import Status
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner

Outputs: TypeAlias = Sequence[Sequence[Array]]  # of each case

GIVEN, DEFAULT_BUILD, STOCK_BUILD = "expected output", "default build", "a stock build"
# What the default build and the framework disagree by is this model's own rounding, which any order of sums has.
_OWN_ROUNDING_MARGIN = 4
_MOST_WIDENING = 10


@dataclass(frozen=True)
class Check:
    status: Status
    reason: str = ""
    case: int = 0  # the first that was wrong


@dataclass(frozen=True)
class Answers:
    """The answers that the cases do not bring themselves."""

    by_source: Mapping[str, Outputs] = field(default_factory=dict)
    widening: float = 1.0  # of the scenario's tolerance
    peer_reason: str = ""  # why the framework gave none

    def adding(self, source: str, outputs: Outputs) -> Answers:
        return replace(self, by_source={**self.by_source, source: outputs})

    def calibrated(self, scenario: Scenario, outputs: Outputs) -> Answers:
        """Given the default build's outputs, makes room for as much rounding as they show, within a limit."""
        if scenario.tolerance.is_given or not scenario.framework or self.peer_reason:
            return self
        worst = 0.0
        for ours, theirs in zip(outputs, self.by_source[scenario.framework.label], strict=True):
            for output, values in zip(ours, theirs, strict=False):
                worst = max(worst, _share_of_tolerance(output, values, scenario.tolerance))
        return replace(self, widening=min(max(1.0, _OWN_ROUNDING_MARGIN * worst), _MOST_WIDENING))

    def sources(self, cases: Sequence[Case]) -> str:
        return " and ".join([*([GIVEN] if cases[0].expected else []), *self.by_source])

    def check(self, scenario: Scenario, cases: Sequence[Case], outputs: Outputs) -> Check:
        """Holds the outputs of each case to every answer that there is."""
        for number, (case, values) in enumerate(zip(cases, outputs, strict=True)):
            wanted: dict[str, Sequence[Expected]] = {GIVEN: case.expected} if case.expected else {}
            for source, known in self.by_source.items():
                usual = map(scenario.tolerance.around, known[number])
                wanted[source] = [Expected(one.values, one.tolerance * self.widening) for one in usual]
            for source, expected in wanted.items():
                if found := describe_mismatch(values, expected):
                    against = f" against {source}," if scenario.is_model else ""
                    return Check("wrong", f"on {case.name},{against} {found}", number)
        finite = [np.isfinite(output) for values in outputs for output in values]
        if not self.sources(cases):
            doubt = "" if all(map(np.all, finite)) else ", and the outputs hold NaN or infinity"
            return Check("unverified", f"nothing was given to check against{doubt}")
        if not cases[0].expected and not any(map(np.any, finite)):
            return Check("unverified", "no output holds a finite number")
        return Check("ok")


def _share_of_tolerance(output: Array, values: Array, tolerance: Tolerance) -> float:
    if output.shape != values.shape or not output.size or not dtype_of(values).is_float:
        return 0.0
    with np.errstate(all="ignore"):
        share = np.abs(output.astype(np.float64) - values) / tolerance.around(values).tolerance
    return float(np.nan_to_num(share, nan=0, posinf=math.inf).max())


def framework_answers(scenario: Scenario, settings: Settings) -> Answers:
    """Runs the framework on this machine, wherever the builds run. Its process then ends, and frees its memory."""
    if not scenario.framework:
        return Answers()
    callee = scenario.callee(scenario.framework)
    try:
        with Runner(Runtime("", settings.threads)) as runner, hostlock.busy():
            outputs = [runner.call(callee, case, settings.timeout_s)[0] for case in scenario.cases()]
    except WorkerLost as lost:
        return Answers(peer_reason=str(lost))
    return Answers({scenario.framework.label: outputs})


def wrong_elements(output: Array, expected: Expected) -> Array:
    wanted = expected.values
    if np.ndim(expected.tolerance) == 0 and expected.tolerance == 0:
        wrong = np.asarray(output != wanted)
    else:
        working = np.float32 if output.dtype == wanted.dtype == np.float32 else np.float64
        with np.errstate(invalid="ignore", over="ignore"):
            error = output.astype(working, copy=False) - wanted.astype(working, copy=False)
            wrong = np.asarray(~(np.abs(error) <= expected.tolerance))
    if wrong.any():
        # An infinity or a NaN is right where the same is expected.
        wrong = wrong & ~((output == wanted) | ((output != output) & (wanted != wanted)))
    return wrong


def describe_mismatch(outputs: Sequence[Array], expected: Sequence[Expected]) -> str | None:
    if len(outputs) != len(expected):
        return f"{len(outputs)} outputs, where {len(expected)} were expected"
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        which = f"output {number}: " if len(outputs) > 1 else ""
        if output.shape != wanted.values.shape:
            return f"{which}the shape is {list(output.shape)}, not {list(wanted.values.shape)}"
        wrong = wrong_elements(output, wanted)
        if wrong.any():
            return which + _describe(output, wanted, wrong)
    return None


def _describe(output: Array, expected: Expected, wrong: Array) -> str:
    with np.errstate(invalid="ignore"):
        error = np.abs(output.astype(np.float64) - expected.values.astype(np.float64))
    worst = np.unravel_index(np.argmax(np.where(wrong, np.nan_to_num(error, nan=np.inf), -1)), wrong.shape)
    box = []
    for axis in range(wrong.ndim):
        hits = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        box.append(f"{hits[0]}:{hits[-1] + 1}")
    allowed = float(np.broadcast_to(expected.tolerance, wrong.shape)[worst])
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} values are wrong, within [{', '.join(box)}]; "
        f"{[int(index) for index in worst]} is {float(output[worst]):.8g}, not {float(expected.values[worst]):.8g} "
        f"(off by {float(error[worst]):.3g}, {allowed:.2g} allowed)"
    )

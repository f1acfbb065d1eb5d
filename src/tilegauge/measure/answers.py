"""The answers that every build of a scenario must give, and where they came from."""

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
from tilegauge.measure.verify import describe_mismatch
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
class Answers:
    """Those that the cases do not bring themselves."""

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

    def mismatch(self, scenario: Scenario, number: int, case: Case, outputs: Sequence[Array]) -> str | None:
        """What is wrong with the outputs for the case of that number, if anything is."""
        wanted: dict[str, Sequence[Expected]] = {f"the {GIVEN}": case.expected} if case.expected else {}
        for source, known in self.by_source.items():
            usual = map(scenario.tolerance.around, known[number])
            wanted[source] = [Expected(one.values, one.tolerance * self.widening) for one in usual]
        for source, expected in wanted.items():
            if found := describe_mismatch(outputs, expected):
                against = f" against {source}," if scenario.is_model else ""
                return f"on {case.name},{against} {found}"
        return None


def _share_of_tolerance(output: Array, values: Array, tolerance: Tolerance) -> float:
    if output.shape != values.shape or not output.size or not dtype_of(values).is_float:
        return 0.0
    with np.errstate(all="ignore"):
        share = np.abs(output.astype(np.float64) - values) / tolerance.around(values).tolerance
    return float(np.nan_to_num(share, nan=0, posinf=math.inf).max())


def first_mismatch(scenario: Scenario, outputs: Outputs, answers: Outputs, source: str) -> str | None:
    """For a single run that is held to `source`, with no default build to show the model's own rounding."""
    for case, ours, theirs in zip(scenario.cases(), outputs, answers, strict=True):
        tolerance = scenario.tolerance.for_outputs([*ours, *theirs]) if scenario.is_model else scenario.tolerance
        if mismatch := describe_mismatch(ours, list(map(tolerance.around, theirs))):
            which = f"on {case.name}, " if len(outputs) > 1 else ""
            return f"{which}against {source}, {mismatch}"
    return None


def framework_answers(scenario: Scenario, settings: Settings) -> Answers:
    """They come from this machine, wherever the builds run. The framework's process then ends, and frees its memory."""
    if not scenario.framework:
        return Answers()
    callee = scenario.callee(scenario.framework)
    try:
        with Runner(Runtime("", settings.threads)) as runner, hostlock.busy():
            outputs = [runner.call(callee, case, settings.timeout_s)[0] for case in scenario.cases()]
    except WorkerLost as lost:
        return Answers(peer_reason=str(lost))
    return Answers({scenario.framework.label: outputs})

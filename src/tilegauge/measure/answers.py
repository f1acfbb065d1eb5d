"""The answers that every build of a scenario must give, and the one judgement of outputs that all verbs share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilegauge.core.cases import Array, Band, Case, Expected
from tilegauge.frontends.bands import LEAST_FILL
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import LOOSEST_NORM, widened
from tilegauge.ir.types import dtype_of
from tilegauge.measure.deviation import Deviation, deviations
from tilegauge.records.schema import Status

CaseOutputs: TypeAlias = Sequence[Sequence[Array]]  # of each case

GIVEN, DEFAULT_BUILD, STOCK_BUILD = "expected output", "default build", "a stock build"
PLAIN_BUILD = "default build without your flags"
GROSS_ERROR = 0.25  # of an output's norm, which only a fault explains in a call that is made from the user's cases
_GLANCE = 4096  # elements, which are mostly enough to show that an array is not constant


@dataclass(frozen=True)
class Check:
    status: Status
    reason: str = ""
    _: KW_ONLY
    case: int = 0  # the first that was wrong
    deviation: Deviation | None = None  # the one that came nearest to its bound, or passed it
    is_evidence: bool = False  # it passed, and at least some outputs could have failed
    is_unstable: bool = False  # it is `unverified` only because right runs differ too widely
    layer: str = ""  # the first wrong one, where a model was checked layer by layer


@dataclass(frozen=True)
class Answers:
    """The answers that the cases do not bring themselves."""

    by_source: Mapping[str, Sequence[Sequence[Expected]]] = field(default_factory=dict)  # for each case that is kept
    left_out: frozenset[int] = frozenset()  # the random cases for which the framework has no answer worth checking
    peer_reason: str = ""  # why the framework gave none at all

    def kept(self, cases: Sequence[Case]) -> list[Case]:
        kept = (case for number, case in enumerate(cases) if number not in self.left_out)
        return [case for case in kept if not (case.edge and self.peer_reason)]

    def adding(
        self,
        source: str,
        scenario: Scenario,
        cases: Sequence[Case],
        outputs: CaseOutputs,
        reruns: Sequence[CaseOutputs],
    ) -> Answers:
        """Takes a reference's outputs as answers. The first reference sets the bounds, from each case's `reruns`."""
        if first := next(iter(self.by_source.values()), None):
            pairs = (zip(known, values, strict=True) for known, values in zip(first, outputs, strict=True))
            answers = [[_with_bounds_of(one, values) for one, values in pair] for pair in pairs]
        else:
            answers = [_bounded(scenario, *run) for run in zip(cases, outputs, reruns, strict=True)]
            if scenario.tolerance.is_quantized and not scenario.tolerance.is_given:
                answers = _no_tighter_than_timed(cases, answers)
        return replace(self, by_source={**self.by_source, source: answers})

    def sources(self, cases: Sequence[Case]) -> str:
        return " and ".join([*([GIVEN] if cases[0].expected else []), *self.by_source])

    def check(self, scenario: Scenario, cases: Sequence[Case], outputs: CaseOutputs) -> Check:
        """Holds the outputs of each case to every answer that there is. `ok` means that this could have failed."""
        if not self.sources(cases):
            is_finite = all(np.isfinite(output).all() for values in outputs for output in values)
            doubt = "" if is_finite else ", and the outputs hold NaN or infinity"
            return Check("unverified", f"nothing was given to check against{doubt}")
        passed: list[Deviation] = []
        met: dict[int, list[Expected]] = defaultdict(list)  # for each output, the answers that it has given
        for number, case in sorted(enumerate(cases), key=lambda numbered: bool(numbered[1].edge)):
            wanted = {source: known[number] for source, known in self.by_source.items()}
            values = _with_declared_signs(scenario, outputs[number])
            for source, expected in ({GIVEN: case.expected} | wanted if case.expected else wanted).items():
                if scenario.call_error:
                    expected = [_within_call_error(one, scenario, case) for one in expected]
                for at, one in enumerate(deviations(values, expected)):
                    if one.mismatch:
                        against = f" against {source}," if scenario.pace.has_second_reference else ""
                        return Check("wrong", f"on {case.name},{against} {one.mismatch}", case=number, deviation=one)
                    if case.edge:  # it can show a fault, but does not vouch for a model on ordinary inputs
                        continue
                    if not expected[at].is_unstable:
                        passed.append(one)
                    if source == next(iter(wanted), GIVEN):
                        met[at].append(expected[at])

        if scenario.call_error and scenario.is_random:
            return Check("unverified", "it gives up precision, and made-up inputs do not show how much; give --case")
        worst = max(passed, key=lambda one: (one.share, one.bound), default=None)
        stable = {at: [one.values for one in own if not one.is_unstable] for at, own in met.items()}
        check = replace(_evidence(scenario, cases, outputs[0], stable), deviation=worst)
        if check.status == "ok" or not any(one.is_unstable for own in met.values() for one in own):
            return check
        every = {at: [one.values for one in own] for at, own in met.items()}
        return replace(check, is_unstable=_evidence(scenario, cases, outputs[0], every).status == "ok")


def _within_call_error(expected: Expected, scenario: Scenario, case: Case) -> Expected:
    """Returns the answer for a module that has given up precision, whose bound is on the whole output's norm.

    On inputs unlike the user's, the error may be any finite one. An integer, such as a top label, may change.
    """
    if not dtype_of(expected.values).roundoff:
        return Expected(expected.values, np.inf)
    bound = scenario.call_error
    if case.edge or scenario.is_random:
        bound = np.inf
    elif case.only_checks:
        bound = max(2 * bound, GROSS_ERROR)
    left_out = np.where(np.isinf(expected.tolerance), np.inf, 0)
    return Expected(expected.values, left_out, bands=(Band(bound),), non_finite=expected.non_finite)


def _evidence(
    scenario: Scenario, cases: Sequence[Case], outputs: Sequence[Array], met: Mapping[int, Sequence[Array]]
) -> Check:
    """Says whether giving the answers that each output has `met` shows it to be right."""
    if not outputs:
        return Check("unverified", "the function returns nothing to check")
    # The same number throughout is an answer where the user says so, or where the inputs are as plain.
    ordinary = [case for case in cases if not case.edge]
    must_vary = not cases[0].expected and not all(_is_constant([x]) for case in ordinary for x in case.inputs)
    faults = [_why_no_evidence(met.get(at, ()), must_vary, scenario.is_random) for at in range(len(outputs))]
    is_evidence = not all(faults)
    for at, fault in enumerate(faults):
        is_excused = not outputs[at].size or (scenario.usage and at in scenario.usage.constant_results)
        if fault and not (is_evidence and is_excused):
            which = f"output {at}" if outputs[1:] else "the output"
            step = "give real inputs with --case" if scenario.is_random else "give inputs on which it varies"
            return Check("unverified", f"{which} {fault}, so a fault would not show; {step}", is_evidence=is_evidence)
    return Check("ok", is_evidence=True)


def _with_declared_signs(scenario: Scenario, outputs: Sequence[Array]) -> list[Array]:
    """The compiler's integers have no sign."""
    declared = [type.dtype for type in scenario.program.results]
    return [
        output.view(declared[at].numpy)
        if at < len(declared) and declared[at].name == f"u{dtype_of(output)}"
        else output
        for at, output in enumerate(outputs)
    ]


def _finite_ends(arrays: Iterable[Array]) -> set[complex]:
    """Returns the least and the greatest finite value of each array."""
    finite = (wide[np.isfinite(wide)] for wide in map(widened, arrays))
    return {end.item() for values in finite if values.size for end in (values.min(), values.max())}


def _is_constant(arrays: Sequence[Array]) -> bool:
    return all(len(_finite_ends(own)) <= 1 for own in ([array.flat[:_GLANCE] for array in arrays], arrays))


def _why_no_evidence(answers: Sequence[Array], must_vary: bool, is_random: bool) -> str:
    """Says why giving these answers proves nothing, if it does not."""
    if not answers:
        return "differs widely between right runs"
    ends: set[complex] = set()
    for answer in [answers[-1].flat[:_GLANCE], *reversed(answers)]:
        ends |= _finite_ends([answer])
        if len(ends) > 2:
            return ""
    if not ends:
        return "holds no finite number"
    if len(ends) == 2:
        masked, other = sorted(ends, key=abs, reverse=True)
        alike = [answer for answer in answers if answer.shape == answers[0].shape]
        is_fixed = bool(alike[1:]) and all(np.array_equal(answer, answers[0]) for answer in alike)
        is_masked = abs(masked) >= LEAST_FILL and all(np.isin(answer, list(ends)).all() for answer in answers)
        return f"is {other:g} wherever it is not {masked:g}" if is_random and is_fixed and is_masked else ""
    is_one_number = sum(answer.size for answer in answers) == 1
    return f"is {ends.pop():g} throughout" if ends == {0} or (must_vary and not is_one_number) else ""


def _no_tighter_than_timed(cases: Sequence[Case], answers: Sequence[Sequence[Expected]]) -> list[list[Expected]]:
    """Gives a quantized model's other cases at least the bounds of its timed ones.

    On inputs that saturate, or on a few values, no rerun may happen to round another way, though a right build does.
    """
    timed = [own for case, own in zip(cases, answers, strict=True) if not case.only_checks]
    widest = [max(one.bands[0].norm for one in output) for output in zip(*timed, strict=False)]

    def loosened(expected: Expected, norm: float) -> Expected:
        return replace(expected, norm=norm, is_unstable=expected.is_unstable or norm > LOOSEST_NORM)

    return [
        [*map(loosened, own, widest), *own[len(widest) :]] if case.only_checks else list(own)
        for case, own in zip(cases, answers, strict=True)
    ]


def _with_bounds_of(expected: Expected, values: Array) -> Expected:
    """Returns a second reference's answer. It has passed as the first one's, unless that is unstable."""
    is_alike = values.dtype == expected.values.dtype or values.itemsize != expected.values.itemsize
    return replace(expected, values=values if is_alike else values.view(expected.values.dtype))


def _bounded(scenario: Scenario, case: Case, outputs: Sequence[Array], reruns: CaseOutputs) -> list[Expected]:
    """Sets bounds around a reference's outputs on one case, from the outputs of its reruns."""
    values, reruns = (
        _with_declared_signs(scenario, outputs),
        [_with_declared_signs(scenario, rerun) for rerun in reruns],
    )
    return [scenario.tolerance.around(x, [rerun[at] for rerun in reruns], case) for at, x in enumerate(values)]

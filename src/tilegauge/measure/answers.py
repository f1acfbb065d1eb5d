"""The answers that every build of a scenario must give, and the one judgement of outputs that all verbs share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilegauge.core.cases import Array, Case, Expected
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import widened
from tilegauge.ir.types import dtype_of
from tilegauge.measure.deviation import Deviation, deviations
from tilegauge.records.schema import Status

Outputs: TypeAlias = Sequence[Sequence[Array]]  # of each case

GIVEN, DEFAULT_BUILD, STOCK_BUILD = "expected output", "default build", "a stock build"
_GLANCE = 4096  # elements, which are mostly enough to show that an array is not constant


@dataclass(frozen=True)
class Check:
    status: Status
    reason: str = ""
    case: int = 0  # the first that was wrong
    deviation: Deviation | None = None  # the one that came nearest to its bound, or passed it
    is_evidence: bool = False  # it passed, and at least some outputs could have failed


@dataclass(frozen=True)
class Answers:
    """The answers that the cases do not bring themselves."""

    by_source: Mapping[str, Sequence[Sequence[Expected]]] = field(default_factory=dict)  # for each case that is kept
    left_out: frozenset[int] = frozenset()  # the random cases for which the framework has no answer worth checking
    peer_reason: str = ""  # why the framework gave none at all

    def kept(self, cases: Sequence[Case]) -> list[Case]:
        return [case for number, case in enumerate(cases) if number not in self.left_out]

    def adding(
        self, source: str, scenario: Scenario, cases: Sequence[Case], outputs: Outputs, twins: Sequence[Outputs]
    ) -> Answers:
        """Takes a reference's outputs as answers. The first reference sets the bounds, from each case's `twins`."""
        if first := next(iter(self.by_source.values()), None):
            pairs = (zip(known, values, strict=True) for known, values in zip(first, outputs, strict=True))
            answers = [[_with_bounds_of(one, values) for one, values in pair] for pair in pairs]
        else:
            answers = [_bounded(scenario, *run) for run in zip(cases, outputs, twins, strict=True)]
        return replace(self, by_source={**self.by_source, source: answers})

    def sources(self, cases: Sequence[Case]) -> str:
        return " and ".join([*([GIVEN] if cases[0].expected else []), *self.by_source])

    def check(self, scenario: Scenario, cases: Sequence[Case], outputs: Outputs) -> Check:
        """Holds the outputs of each case to every answer that there is. `ok` means that this could have failed."""
        if not self.sources(cases):
            is_finite = all(np.isfinite(output).all() for values in outputs for output in values)
            doubt = "" if is_finite else ", and the outputs hold NaN or infinity"
            return Check("unverified", f"nothing was given to check against{doubt}")
        passed: list[Deviation] = []
        met: dict[int, list[Array]] = defaultdict(list)  # for each output, the answers that it has given
        for number, case in enumerate(cases):
            wanted = {source: known[number] for source, known in self.by_source.items()}
            values = _with_declared_signs(scenario, outputs[number])
            for source, expected in ({GIVEN: case.expected} | wanted if case.expected else wanted).items():
                found = deviations(values, expected)
                for at, one in enumerate(found):
                    if not one.mismatch:
                        passed.append(one)
                        met[at] += [expected[at].values] if source == next(iter(wanted), GIVEN) else []
                    elif len(found) != len(expected) or not expected[at].is_unstable:
                        against = f" against {source}," if scenario.is_model else ""
                        return Check("wrong", f"on {case.name},{against} {one.mismatch}", number, one)

        # The same number throughout is an answer where the user says so, or where the inputs are as plain.
        must_vary = not cases[0].expected and not all(_is_constant([x]) for case in cases for x in case.inputs)
        usage, count = scenario.usage, len(outputs[0])
        faults = {at: _why_no_evidence(met[at], must_vary) for at in range(count)}
        is_evidence = not all(faults.values())
        worst = max(passed, key=lambda one: (one.share, one.bound), default=None)
        for at, fault in faults.items():
            is_excused = not outputs[0][at].size or (usage and at in usage.constant_results)
            if fault and not (is_evidence and is_excused):
                which = f"output {at}" if count > 1 else "the output"
                step = "give real inputs with --case" if scenario.is_random else "give inputs on which it varies"
                reason = f"{which} {fault}, so a fault would not show; {step}"
                return Check("unverified", reason, deviation=worst, is_evidence=is_evidence)
        if not count:
            return Check("unverified", "the function returns nothing to check")
        return Check("ok", deviation=worst, is_evidence=True)


def _with_declared_signs(scenario: Scenario, outputs: Sequence[Array]) -> list[Array]:
    """The compiler's integers have no sign."""
    declared = [type.dtype for type in scenario.program.results]
    return [
        output.view(declared[at].numpy)
        if len(declared) == len(outputs) and declared[at].name == f"u{dtype_of(output)}"
        else output
        for at, output in enumerate(outputs)
    ]


def _finite_ends(arrays: Iterable[Array]) -> set[complex]:
    """Returns the least and the greatest finite value of each array."""
    finite = (wide[np.isfinite(wide)] for wide in map(widened, arrays))
    return {end.item() for values in finite if values.size for end in (values.min(), values.max())}


def _is_constant(arrays: Sequence[Array]) -> bool:
    return all(len(_finite_ends(own)) <= 1 for own in ([array.flat[:_GLANCE] for array in arrays], arrays))


def _why_no_evidence(answers: Sequence[Array], must_vary: bool) -> str:
    """Says why giving these answers proves nothing, if it does not."""
    ends: set[complex] = set()
    for answer in [*(one.flat[:_GLANCE] for one in answers[-1:]), *reversed(answers)]:
        ends |= _finite_ends([answer])
        if len(ends) > 1:
            return ""
    if not answers:
        return "differs widely between right runs"
    if not ends:
        return "holds no finite number"
    is_one_number = sum(answer.size for answer in answers) == 1
    return f"is {ends.pop():g} throughout" if ends == {0} or (must_vary and not is_one_number) else ""


def _with_bounds_of(expected: Expected, values: Array) -> Expected:
    """Returns a second reference's answer. It has passed as the first one's, unless that is unstable."""
    is_alike = values.dtype == expected.values.dtype or values.itemsize != expected.values.itemsize
    return replace(expected, values=values if is_alike else values.view(expected.values.dtype))


def is_worth_checking(outputs: Sequence[Array]) -> bool:
    """Says whether a reference's outputs on a made-up case are an answer, so that the case is kept."""
    return bool(_finite_ends(outputs))


def _bounded(scenario: Scenario, case: Case, outputs: Sequence[Array], twins: Outputs) -> list[Expected]:
    """Sets bounds around a reference's outputs on one case, from the outputs of its twins."""
    values, twins = _with_declared_signs(scenario, outputs), [_with_declared_signs(scenario, twin) for twin in twins]
    return [
        scenario.tolerance.around(x, [twin[at] for twin in twins], scenario.is_random) for at, x in enumerate(values)
    ]

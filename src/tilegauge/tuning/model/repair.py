"""Finds the rules that make a build fail, and builds it again without them."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tilegauge.records.result import Row
from tilegauge.tuning.model.kernels import KernelJob, faults
from tilegauge.tuning.model.workshop import Candidate, Choice, Workshop


def dropped_row(choice: Choice, reason: str) -> Row:
    return {"rule": choice.rule.step, "config": str(choice.tiles), "reason": reason}


def repaired(
    workshop: Workshop, candidate: Candidate, jobs: Mapping[str, KernelJob], deadline: float, dropped: list[Row]
) -> Candidate:
    """A build that has passed its check, with every rule in force; or else one without a binary."""

    def with_only(keys: list[str]) -> Candidate:
        built = Candidate(candidate.plan, {key: candidate.choices[key] for key in keys}, candidate.label)
        workshop.build([built], deadline)
        return built

    screened = False
    while candidate.verdict and not candidate.binary and candidate.choices and time.monotonic() < deadline:
        keys = list(candidate.choices)
        # A kernel alone compiles in a fraction of the model's time, so that is the first place to look.
        culprits = {} if screened else faults(workshop, jobs, candidate.choices)
        screened = True
        if not culprits:
            good, bad, verdict = -1, len(keys), candidate.verdict  # the lengths of prefixes
            while bad - good > 1:
                probe = with_only(keys[: (middle := (good + bad) // 2)])
                workshop.discard(probe)
                if not probe.verdict:
                    return candidate
                good, bad, verdict = (middle, bad, verdict) if probe.binary else (good, middle, probe.verdict)
            if bad == 0:
                return candidate  # the fault is the plan's own
            culprits = {keys[bad - 1]: f"in the model, {verdict.status}: {verdict.reason}"}
        dropped += [dropped_row(candidate.choices[key], reason) for key, reason in culprits.items()]
        candidate = with_only([key for key in keys if key not in culprits])
    if candidate.binary and (idle := _not_in_force(candidate)):
        dropped += [dropped_row(candidate.choices[key], "IREE did not apply it") for key in idle]
        workshop.discard(candidate)
        rest = with_only([key for key in candidate.choices if key not in idle])
        return repaired(workshop, rest, jobs, deadline, dropped)
    return candidate


def _not_in_force(candidate: Candidate) -> list[str]:
    """A rule is in force when it has configured the kernels that it was made for, and no other."""
    assert candidate.phases
    return [identity for identity, choice in candidate.choices.items() if choice.rule.step in candidate.phases.dropped]

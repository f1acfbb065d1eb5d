"""Builds the whole model in one way after another, and checks, times and profiles each build."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tilegauge.compiler.build import Binary, Build, DispatchEntry, Failure, Phase
from tilegauge.compiler.rewrites import REWRITE_FLAG, rewrites_text
from tilegauge.core.files import remove_folder
from tilegauge.core.units import plural
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.matching import Match, find_matches
from tilegauge.measure.breakdown import dispatch_rows
from tilegauge.measure.timing import StopCriterion, Timing
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.targets.cpu.kernel_space import Tiles
from tilegauge.targets.cpu.plans import DEFAULT_PLAN, Plan
from tilegauge.tuning.session import Session

_PATIENCE, _LEAST_PATIENCE_S = 10, 5.0  # times the untuned build's call, or the longest compile
_LEAST_COMPILE_LIMIT_S = 60.0


@dataclass(frozen=True)
class Choice:
    """The tiles of one kernel, and of its equals."""

    tiles: Tiles
    rule: DispatchEntry


@dataclass(eq=False)
class Candidate:
    plan: Plan
    choices: Mapping[str, Choice] = field(default_factory=dict)  # by the kernel's identity
    label: str = ""
    stop_at: Phase | None = None  # a phase, for one that is only compiled to be looked at
    folder: Path | None = None
    phases: Binary | None = None
    verdict: Verdict | None = None  # None: there was no time for it

    @property
    def binary(self) -> Binary | None:
        return self.verdict.binary if self.verdict else None

    @property
    def is_stock(self) -> bool:
        return not self.choices and not any(self.plan.forms)

    def __str__(self) -> str:
        rules = plural(len(self.choices), "rule")
        return ", ".join(filter(None, [str(self.plan), *[rules, self.label] * bool(self.choices)]))


class Workshop:
    def __init__(self, session: Session, scenario: Scenario, tell: Callable[[str], None]) -> None:
        self.session, self.scenario, self.tell = session, scenario, tell
        self.verifier = session.executor.verifier(scenario)
        self._call_limit_s = session.settings.timeout_s
        self._kept: list[Candidate] = []
        self.jobs = (
            session.compiler.jobs if session.cluster else session.compiler.jobs_for(Build(scenario.program.source, ()))
        )
        self.sites: Sequence[Match] = ()
        self.build_s = 0.0  # the longest so far, with its check
        self.check_s = 0.0  # the latest

    def look(self) -> Failure | str:
        """Finds the ops that have other forms. Gives the module's IR."""
        self.build([look := Candidate(DEFAULT_PLAN, stop_at="abi")], math.inf)
        if not look.phases:
            assert look.verdict
            return Failure(look.verdict.status, look.verdict.reason)
        # IREE takes one such spec, and the user's own comes first.
        if not any(flag.startswith(REWRITE_FLAG) for flag in self.session.cpu.flags):
            self.sites = find_matches(look.phases.phases["abi"].read_text())
        return look.phases.phases["abi"].read_text()

    def flags(self, plan: Plan) -> tuple[str, ...]:
        """One that the user gave stands, and the plan's own of that name is left out."""
        given = {flag.partition("=")[0] for flag in self.session.cpu.flags}
        return (*self.session.cpu.flags, *(flag for flag in plan.flags if flag.partition("=")[0] not in given))

    def recipe(self, candidate: Candidate) -> Build:
        rewrites = candidate.plan.rewrites(self.session.cpu, self.sites)
        rules = tuple(choice.rule for choice in candidate.choices.values())
        return Build(
            self.scenario.program.source,
            self.flags(candidate.plan),
            rules,
            self.scenario.program.function,
            rewrites=rewrites_text(rewrites),
        )

    def build(self, candidates: Sequence[Candidate], deadline: float) -> None:
        """Compiles each with the user's own command, and checks it. Those that the deadline cuts off get no verdict."""
        builds = [replace(self.recipe(c), stop_at=c.stop_at, delivery=not c.stop_at) for c in candidates]
        # One compile that hangs must not take the whole budget.
        limit_s = max(_LEAST_COMPILE_LIMIT_S, _PATIENCE * self.build_s) if self.check_s else math.inf
        limit_s, tell = min(limit_s, self.session.settings.timeout_s), partial(self.tell, "compiling the model")
        compiled = self.session.executor.compile(builds, limit_s, deadline, tell)
        for candidate, build in zip(candidates, builds, strict=True):
            if isinstance(outcome := compiled.get(build), Failure):
                candidate.verdict = Verdict(outcome.status, outcome.reason)
            elif outcome:
                started, candidate.phases, candidate.folder = time.monotonic(), outcome, outcome.folder
                candidate.verdict = Verdict("compiled") if candidate.stop_at else self._judge(candidate, outcome)
                self.check_s = self.check_s if candidate.stop_at else time.monotonic() - started
                self.build_s = max(self.build_s, outcome.compile_s + self.check_s)
            if not candidate.binary:
                self.discard(candidate)

    def discard(self, candidate: Candidate) -> None:
        """A module is as large as the weights, so only those that may yet be needed are kept."""
        if candidate.folder:
            remove_folder(candidate.folder)
        candidate.folder = None
        self.verifier.release_all_but([kept.verdict for kept in self._kept if kept.folder and kept.verdict])

    def _judge(self, candidate: Candidate, binary: Binary) -> Verdict:
        self.tell("checking the model's answers")
        self._kept.append(candidate)
        untuned = candidate.is_stock and candidate.plan == DEFAULT_PLAN
        verdict = self.verifier.judge(self.recipe(candidate), binary, self._call_limit_s, untuned)
        if untuned and verdict.binary:
            self._call_limit_s = min(self._call_limit_s, max(_LEAST_PATIENCE_S, _PATIENCE * verdict.call_ns / 1e9))
        return verdict

    def race(
        self, candidates: Sequence[Candidate], rule: Callable[[Sequence[Timing]], StopCriterion], peer: bool = False
    ) -> list[Timing]:
        """A timing for each, and with `peer` one more for ONNX Runtime."""
        self.tell("timing the model")
        timings = [self.verifier.timing(candidate.verdict) for candidate in candidates if candidate.verdict]
        if peer and (peer_timing := self.verifier.peer_timing()):
            timings.append(peer_timing)
        self.verifier.race(timings, rule(timings), self._call_limit_s, with_reference=True)
        for candidate, timing in zip(candidates, timings, strict=False):
            if timing.failure:
                candidate.verdict = Verdict(timing.failure.status, timing.failure.reason)
        return timings

    def profile(self, candidate: Candidate) -> list[Row]:
        """Hottest first. Empty where the runtime records nothing."""
        assert candidate.verdict and candidate.phases
        self.tell("profiling the model")
        origins = candidate.phases.origins(self.scenario.nodes)
        return [dict(row) for row in dispatch_rows(self.verifier.profile(candidate.verdict), origins)]

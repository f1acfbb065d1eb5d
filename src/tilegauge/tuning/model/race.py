"""Races whole-model plans, to find the best that stock flags give, and the best one to tune."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from tilegauge.measure.timing import knockout
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.targets.cpu.plans import DEFAULT_PLAN, Plan, rewrite_name, rewritten_plans, stock_plans
from tilegauge.tuning.model.kernels import KernelJob, first_guesses, kernel_jobs
from tilegauge.tuning.model.repair import repaired
from tilegauge.tuning.model.workshop import Candidate, Workshop
from tilegauge.tuning.ratings import Rating, Ratings

# How far behind the fastest a build may be after each round, and still get another.
_MARGINS = (2.5, 1.8, 1.5, 1.3, 1.2, 1.2, 1.15)
_WAVE_PER_JOB = 2
_BUILDS_TO_TUNE = 4  # the time of so many goes on trying kernels in place, and on a search worth that
_PROFILE_ROUNDS = 3
_SURVEY: Final = "executable-configurations"
_GUESSED = "first guesses"
_OUTCOME = "the race's outcome"  # a record of the store, beside the trials


class Race:
    """Each build goes to the store as it ends, and a new Race builds again only what it must."""

    def __init__(self, workshop: Workshop, scope: str, records: Mapping[str, Row]) -> None:
        self._workshop, self._scope = workshop, scope
        self._outcome = records.get(_OUTCOME)
        self.trials = {name: record for name, record in records.items() if "status" in record}
        self.resumed = len(self.trials)
        self.ratings: Ratings[str] = Ratings()
        self.ratings.of = {name: Rating(t["rated_ns"], t["rounds"]) for name, t in self.trials.items() if t["rounds"]}
        self.default = Candidate(DEFAULT_PLAN)
        self.jobs: dict[Plan, dict[str, KernelJob]] = {}
        self.dropped: dict[Plan, list[Row]] = {}
        self._built: list[Candidate] = []

    def _ranked(self) -> list[Candidate]:
        kept = [candidate for candidate in self._built if candidate.binary and candidate.folder]
        return sorted(kept, key=self.time_ns)

    def time_ns(self, candidate: Candidate) -> float:
        return rating.time_ns if (rating := self.ratings.of.get(str(candidate))) else math.inf

    @property
    def best(self) -> Candidate | None:
        return next(iter(self._ranked()), None)

    @property
    def best_stock(self) -> Candidate | None:
        return next((candidate for candidate in self._ranked() if candidate.is_stock), None)

    @property
    def best_to_tune(self) -> Candidate | None:
        return next((candidate for candidate in self._ranked() if candidate.plan in self.jobs), None)

    def run(self, convolves: bool, deadline: float, last_call: float) -> None:
        """It goes on from `deadline` to `last_call` for the best bets, or if that is too short for tuning kernels."""
        # One that was cut short is run again only if a larger budget leaves it time.
        if self._outcome and (self._outcome["whole"] or time.monotonic() > deadline):
            stock, tuned = (knobs and Plan.restore(knobs) for knobs in (self._outcome["stock"], self._outcome["tuned"]))
            queue = [Candidate(stock)] * (stock not in (None, DEFAULT_PLAN))
            self._run([self.default, *queue, *([Candidate(tuned, stop_at=_SURVEY)] if tuned else [])], math.inf)
            return
        rewritten = [Candidate(plan, stop_at=_SURVEY) for plan in rewritten_plans(self._workshop.sites)]
        stock = [Candidate(plan) for plan in stock_plans(convolves) if not self._lost_before(plan)]
        self._run([self.default, *rewritten[:1], *stock[:1]], last_call, per_job=1)
        if last_call - max(deadline, time.monotonic()) < _BUILDS_TO_TUNE * self._workshop.build_s:
            deadline = last_call
        self._run([*rewritten[1:], *stock[1:]], deadline)
        # The fastest as it stands need not be the fastest once its kernels have good tiles.
        tunable = [candidate for candidate in self._built if candidate.is_stock and candidate.plan.takes_rules]
        tunable = sorted((candidate for candidate in tunable if candidate.phases), key=self.time_ns)
        hopes = [*tunable[:1], *(c for c in tunable[1:] if c is self.default or "channels_last" in c.plan.options)]
        guessed = [guess for candidate in hopes if (guess := self._guess(candidate))]
        self._run([*self._mixed(deadline), *guessed], deadline)
        plans = {"stock": self.best_stock, "tuned": self.best_to_tune}
        outcome = {key: candidate and candidate.plan.knobs() for key, candidate in plans.items()}
        whole = time.monotonic() + self._workshop.build_s < deadline
        self._workshop.session.store.write(self._scope, _OUTCOME, outcome | {"whole": whole})
        self._keep_only(self.best, *plans.values())

    def _lost_before(self, plan: Plan) -> bool:
        leader = next((name for name in self.ratings.ranking() if self.trials[name]["stock"]), None)
        return str(plan) != leader and self.trials.get(str(plan), {}).get("status", "timed_out") != "timed_out"

    def _run(self, queue: list[Candidate], deadline: float, per_job: int = _WAVE_PER_JOB) -> None:
        workshop = self._workshop
        while queue:
            # Nothing can be said without one build that works, whatever that takes.
            limit = deadline if self.best else math.inf
            fit = (deadline - time.monotonic()) / workshop.build_s if workshop.build_s else 1
            if fit < 0.7 and self.best:
                return
            count = workshop.jobs * int(max(1, min(fit, per_job)))
            wave, queue = queue[:count], queue[count:]
            workshop.build(wave, limit + workshop.build_s / 2)
            surveys = [candidate for candidate in wave if candidate.stop_at and candidate.phases]
            queue = [*(guess for survey in surveys if (guess := self._guess(survey))), *queue]
            self.enter([self._sound(candidate, deadline) for candidate in wave if candidate not in surveys], deadline)

    def _guess(self, candidate: Candidate) -> Candidate | None:
        """The plan with each kernel's first guess, unless that is a build which there is already."""
        jobs = self.jobs[candidate.plan] = kernel_jobs(self._workshop, candidate)
        choices = first_guesses(jobs)
        return Candidate(candidate.plan, choices, _GUESSED) if choices or not candidate.binary else None

    def _sound(self, candidate: Candidate, deadline: float) -> Candidate:
        if candidate.is_stock:
            return candidate
        dropped = self.dropped.setdefault(candidate.plan, [])
        candidate = repaired(self._workshop, candidate, self.jobs.get(candidate.plan, {}), deadline, dropped)
        if candidate.binary and candidate.phases and any(candidate.plan.forms):
            wanted = {rewrite_name(number) for number, form in enumerate(candidate.plan.forms) if form}
            if missing := sorted(wanted - candidate.phases.rewritten.keys()):
                candidate.verdict = Verdict("compile_failed", f"IREE did not apply {', '.join(missing)}")
        return candidate

    def enter(self, candidates: Sequence[Candidate], deadline: float) -> None:
        """Times those that work against the leader so far, and records all."""
        leader = [self.best] if self.best else []
        self._built += candidates
        if fresh := [candidate for candidate in candidates if candidate.binary]:
            entrants = [*leader, *fresh]
            timings = self._workshop.race(entrants, lambda all: knockout(_MARGINS, deadline, all[: len(leader)]))
            pairs = zip(entrants, timings, strict=True)
            self.ratings.update({str(c): Rating(t.undisturbed_ns, len(t.blocks)) for c, t in pairs if not t.failure})
        for candidate in (*leader, *candidates):
            self.record(candidate)
        self._keep_only(self.best_stock, *(c for c in self._built if not c.is_stock or c.plan in self.jobs), spare=True)

    def record(self, candidate: Candidate) -> None:
        if verdict := candidate.verdict:
            name = str(candidate)
            rating = self.ratings.of.get(name) if candidate.binary else None
            self.trials[name] = {
                "config": name,
                "status": verdict.status,
                "reason": verdict.reason,
                "rated_ns": rating and round(rating.time_ns),
                "rounds": rating.rounds if rating else 0,
                "stock": candidate.is_stock,
            }
            self._workshop.session.store.write(self._scope, name, self.trials[name])

    def _keep_only(self, *kept: Candidate | None, spare: bool = False) -> None:
        """With `spare`, also the fastest stock build that takes rules."""
        tunable = next((c for c in self._ranked() if c.is_stock and c.plan.takes_rules), None) if spare else None
        for candidate in self._built:
            if candidate not in (self.default, tunable, *kept):
                self._workshop.discard(candidate)

    def _mixed(self, deadline: float) -> list[Candidate]:
        """The plan that gives each op the form in which its own kernels took least time."""
        rivals = [candidate for candidate in self._ranked() if any(candidate.plan.forms)]
        if len(rivals) < 2 or time.monotonic() + 2 * self._workshop.build_s > deadline:
            return []
        calls = {rival: rival.phases.rewritten for rival in rivals if rival.phases}
        times_ns: list[dict[str, float]] = [{} for _ in self._workshop.sites]
        for rival in rivals * _PROFILE_ROUNDS:
            medians = {row["name"]: row["median_ns"] for row in self._workshop.profile(rival)}
            for number, form in enumerate(rival.plan.forms):
                kernels: Mapping[str, int] = calls[rival].get(rewrite_name(number), {})
                time_ns = sum(count * medians.get(name, 0) for name, count in kernels.items())
                times_ns[number][form] = min(time_ns, times_ns[number].get(form, math.inf))
        plan = replace(rivals[0].plan, forms=tuple(min(forms, key=forms.__getitem__) for forms in times_ns))
        return [] if plan in self.jobs else [Candidate(plan, stop_at=_SURVEY)]

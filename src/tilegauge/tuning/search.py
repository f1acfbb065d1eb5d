"""What is done with each candidate, for kernels and models alike: compile, verify, race, remember."""

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.timing import knockout
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import Status, Trial
from tilegauge.runtime.recording import RECORDED_NS, DispatchTime
from tilegauge.targets.space import Config, Knobs
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.final_build import FinalBuild, FinalBuilds
from tilegauge.tuning.ratings import Rating, Ratings
from tilegauge.tuning.session import Session

_CONTENDER_WITHIN = 1.3  # times the best
# A call that takes this many times the fastest one has no chance, and may never return.
_CALL_LIMIT_FACTOR = 10
_LEAST_CALL_LIMIT_S = 2.0
_LEAST_COMPILE_LIMIT_S = 5.0
_LATER_CALLS = 8  # of a build after its check: to rate it, to time it beside the winner, and to profile it
_PROFILE_START_S = 0.3
_DUPLICATE = Verdict("compiled", "the same code as another")


@dataclass(frozen=True)
class StoredTrial:
    config: str
    knobs: Knobs
    build: str  # the compiler's key
    fingerprint: str | None
    status: Status = "compiled"
    reason: str = ""
    rated_ns: int | None = None
    rounds: int = 0
    reproducer: str | None = None

    def as_row(self) -> Trial:
        row: Trial = {"config": self.config, "status": self.status, "reason": self.reason, "rated_ns": self.rated_ns}
        return {**row, "reproducer": self.reproducer} if self.reproducer else row


def not_by_itself(verdict: Verdict, earlier: Verdict | None) -> Verdict:
    """Returns the verdict on another build of one configuration. If the earlier gave the answers, it proves nothing."""
    if verdict.status == "ok" and earlier and earlier.is_reference:
        return replace(verdict, status=earlier.status, reason=earlier.reason, is_reference=True)
    return verdict


class Search:
    """One problem's trials. Each goes to the store as it ends, and a new Search carries on from there."""

    def __init__(
        self, session: Session, scenario: Scenario, finals: FinalBuilds, first: FinalBuild, scope: str, budget: Budget
    ) -> None:
        """`first` is what `build` would deliver."""
        self.session, self.scenario, self.scope, self.budget = session, scenario, scope, budget
        self.finals, self.first, self.space, self.verifier = finals, first, finals.space, finals.verifier
        self.pace = scenario.pace
        self.stock: Sequence[Config] = self.space.stock()
        self.default = self.stock[0]
        self.ratings = Ratings()
        self.verdicts: dict[Config, Verdict] = {}  # of this process: a stored trial is checked again before it runs
        self.tried: dict[Config, StoredTrial] = {}
        self.compile_s = first.verdict.compiled.compile_s if first.verdict.compiled else 0.0
        self.upcoming: Sequence[Config] = ()  # the next wave, if it is being compiled already
        self.pending: Sequence[Config] = ()  # while that wave is proposed, the one that is about to be measured
        self._fingerprints: dict[str, Config] = {}

    @property
    def jobs(self) -> int:
        """How many of this problem's builds are compiled at once."""
        compiler = self.session.compiler
        return compiler.jobs if self.session.cluster else compiler.jobs_for(self.space.build(self.default))

    def start(self, deadline: float) -> None:
        """Brings in the first build, IREE's default, and the likeliest stock flags if a job is free for them."""
        (first, verdict), default = self.first, self.verifier.default_verdict
        # A delivery shares no code with a candidate, so it could not show which stock flags change nothing.
        is_adopted = not verdict.binary or (self.pace.holds_weights and first not in self.stock)
        if default and not default.binary:
            self.take(self.default, default)
        if is_adopted:
            self.take(first, verdict)
        opening = [config for config in dict.fromkeys([self.default, first]) if config not in self.verdicts]
        if len(opening) < self.jobs and time.monotonic() + 3 * self.compile_s < deadline:
            opening += self.stock[1:2]
        sources = self.verifier.checked_against
        self.admit(opening, deadline)
        if is_adopted and verdict.binary and self.verifier.checked_against != sources:
            with self.budget.stage("verifying"):  # the default build has given answers too
                again = self.verifier.judge(self.space.build(first), verdict.binary, self.session.settings.timeout_s)
            if not again.binary:
                self.take(first, again)

    def restore(self, records: Iterable[Mapping[str, Any]], deadline: float) -> int:
        """Takes in the trials of earlier runs, brings back their leaders, and returns how many trials there were."""
        count = 0
        for record in records:
            with suppress(KeyError, TypeError):  # a trial that does not fit this space has not been made
                trial = StoredTrial(**record)
                config = self.space.restore(trial.knobs)
                has_failed_now = config in self.verdicts and not self.has_passed(config)
                # A time limit comes from the budget and the hour's load, so it is not held against a later run.
                if trial.status != "timed_out" and trial.build == self._key(config):
                    count += trial.status != _DUPLICATE.status
                    if not has_failed_now:
                        self._restore(config, trial)
        leaders = self.ratings.ranking()[: self.pace.leaders]
        leaders += [config for config in self.ratings.ranking() if config in self.stock][:1]
        self.admit([config for config in dict.fromkeys(leaders) if config not in self.verdicts], deadline)
        return count

    def _restore(self, config: Config, trial: StoredTrial) -> None:
        self.tried[config] = trial
        if trial.fingerprint and trial.status != _DUPLICATE.status:
            self._fingerprints.setdefault(trial.fingerprint, config)
        if trial.rounds and trial.rated_ns:
            self.ratings.of[config] = Rating(trial.rated_ns, trial.rounds)

    def trials(self) -> list[Trial]:
        """Returns the trials in the order that they were tried. Identical binaries count once."""
        return [trial.as_row() for trial in self.tried.values() if trial.status != _DUPLICATE.status]

    def admit(
        self, configs: Sequence[Config], deadline: float, next_wave: Callable[[], Sequence[Config]] | None = None
    ) -> None:
        """Compiles and verifies. What the deadline cuts off is as if never tried.

        Where the device leaves the host free, `next_wave` is asked now, and its builds are compiled meanwhile.
        """
        compiled = self._compile(configs, deadline)
        if next_wave and (ahead := self.session.executor.ahead):
            self.pending = configs
            self.upcoming, self.pending = next_wave(), ()
            ahead.start(list(map(self.space.build, self.upcoming)), self._compile_limit_s, deadline)
        for config, outcome in compiled.items():
            # Quick ones are worth checking even late, since their compile has been paid for.
            if time.monotonic() + self._fastest_call_s() < min(deadline + 0.3, self.budget.deadline):
                self._verify(config, outcome, deadline + 0.3)

    def checked_apart(self, configs: Sequence[Config]) -> dict[Config, Verdict]:
        """Returns the verdicts on those that pass within the budget. They are no trials, and cannot win the search."""
        limit_s, verdicts = self.call_limit_s(self.first.verdict.call_ns / 1e9), {}
        for config, outcome in self._compile(configs, self.budget.deadline).items():
            with self.budget.stage("verifying"):
                verdicts[config] = self.verifier.judge(self.space.build(config), outcome, limit_s)
        return {config: verdict for config, verdict in verdicts.items() if verdict.binary}

    def drop_upcoming(self) -> None:
        self.upcoming = ()
        if self.session.executor.ahead:
            self.session.executor.ahead.drop()

    def rate_newcomers(self, deadline: float) -> None:
        """Races those that have passed their check, but have no rating yet, with the leaders."""
        if not (newcomers := self._newcomers()):
            return
        known = self._contenders()
        timings = {config: self.verifier.timing(self.verdicts[config]) for config in (*known, *newcomers)}
        entrants = list(timings.values())
        limit_s = self.call_limit_s(max(timing.call_ns for timing in entrants) / 1e9)
        with self.budget.stage("timing"):
            self.verifier.race(entrants, knockout(self.pace.margins, deadline, entrants[: len(known)]), limit_s)
        self.ratings.update({c: Rating(t.undisturbed_ns, len(t.bursts)) for c, t in timings.items() if not t.failure})
        for config, timing in timings.items():
            failure = timing.failure
            self.take(config, Verdict(failure.status, failure.reason) if failure else self.verdicts[config])

    def release(self) -> None:
        """Lets go of the builds that are out of the running. A model's are as large as its weights."""
        if not self.pace.holds_weights:
            self.verifier.release_all_but([self.verdicts[config] for config in self._contenders()])
            return
        self.verifier.release_all_but([])
        kept = (self.default, self.first.config, self.best(), self.best_stock(), self.best_of_ours())
        for config in self._ranked():
            if config not in kept and (binary := self.verdicts.pop(config).binary):
                self.session.compiler.discard(binary)

    def profile(self, verdict: Verdict, recorded_ns: int = RECORDED_NS) -> list[DispatchTime]:
        """Returns the times of a build's dispatches; none if the device records none, or the budget has no room."""
        if not verdict.binary or self.profile_s(verdict) > self.budget.left_s:
            return []
        with self.budget.stage("profiling"):
            return self.verifier.profile(verdict, recorded_ns)

    def profile_s(self, verdict: Verdict) -> float:
        return _PROFILE_START_S + 2 * verdict.call_ns / 1e9

    def has_passed(self, config: Config | None) -> bool:
        return config in self.verdicts and bool(self.verdicts[config].binary)

    def best(self) -> Config | None:
        return next(iter([*self._ranked(), *self._newcomers()]), None)

    def best_stock(self) -> Config | None:
        return next((config for config in [*self._ranked(), *self._newcomers()] if config in self.stock), None)

    def best_of_ours(self) -> Config | None:
        return next((config for config in self._ranked() if config not in self.stock), None)

    def fails_alike(self) -> bool:
        """Says whether several builds have been tried, and all failed in one way. The fault is then the model's."""
        faults = {(v.status, re.sub(r"[-+]?\d[\d.e+-]*|nan|inf", "", v.reason)) for v in self.verdicts.values()}
        if {status for status, _ in faults} == {"compile_failed"} and any(v.reproducer for v in self.verdicts.values()):
            faults = {min(faults)}  # the default's reason names the node, and so reads unlike the others'
        return len(self.tried) > 1 and len(faults) == 1 and not any(v.binary for v in self.verdicts.values())

    def time_ns(self, config: Config | None) -> float:
        return self.ratings.of[config].time_ns if config in self.ratings.of else math.inf

    def take(self, config: Config, verdict: Verdict, fingerprint: str | None = None) -> None:
        """Records a verdict. One without a binary takes the configuration out of the running."""
        self.verdicts[config] = verdict
        if not verdict.binary:
            self.ratings.of.pop(config, None)
        self._record(config, verdict, fingerprint)

    @property
    def is_blind(self) -> bool:
        """Whether our first build passed a check that no fault could have failed. Other builds would pass it too."""
        first, verdict = self.first
        return first not in self.stock and bool(verdict.binary) and not self._can_fail(verdict)

    def _can_fail(self, verdict: Verdict) -> bool:
        """Says whether a fault would have shown, or will when the winner is checked layer by layer."""
        return verdict.is_evidence or (verdict.is_unstable and self.scenario.may_have_layers)

    def call_limit_s(self, call_s: float) -> float:
        return min(self.session.settings.timeout_s, max(_LEAST_CALL_LIMIT_S, _CALL_LIMIT_FACTOR * call_s))

    def _ranked(self) -> list[Config]:
        """Returns the rated configurations whose binaries are at hand, the fastest first."""
        return [config for config in self.ratings.ranking() if config in self.verdicts]

    def _newcomers(self) -> list[Config]:
        return [config for config, verdict in self.verdicts.items() if verdict.binary and config not in self.ratings.of]

    def _contenders(self) -> list[Config]:
        """Returns the fastest few, then the best of other layouts, which one unlucky race should not put out for good.

        The best seed stays in too. Leaders are partly chosen by luck, and without it a run of luck could lead anywhere.
        """
        ranked, leaders, rivals = self._ranked(), self.pace.leaders, self.pace.rivals
        close = [config for config in ranked if self.time_ns(config) < _CONTENDER_WITHIN * self.time_ns(ranked[0])]
        chosen = close[:leaders]
        for config in close[leaders:]:
            if len(chosen) < leaders + rivals and all(config.layout != other.layout for other in chosen):
                chosen.append(config)
        seeds = self.space.seeds() if rivals else ()
        return list(dict.fromkeys([*chosen, *[config for config in ranked if config in seeds][:1]]))

    def _fastest_call_s(self) -> float:
        return min((verdict.call_ns for verdict in self.verdicts.values() if verdict.binary), default=0) / 1e9

    def _key(self, config: Config) -> str:
        return self.session.compiler.key(self.space.build(config))

    def _compile_limit_s(self, batch: Sequence[Build]) -> float:
        """One compile that hangs must not take the whole budget. Only the default's is waited for in full."""
        limit_s = self.session.settings.timeout_s
        if self.space.build(self.default) in batch:
            return limit_s
        alone_s = max(_LEAST_COMPILE_LIMIT_S, self.budget.total_s / 6, 5 * self.compile_s)
        return min(limit_s, alone_s * (3 + len(batch)) / 4)

    def _compile(self, configs: Sequence[Config], deadline: float) -> dict[Config, Binary | Failure]:
        with self.budget.stage("compiling"):
            builds = {config: self.space.build(config) for config in configs}
            executor, report = self.session.executor, self.budget.report_progress
            compiled = executor.compile(list(builds.values()), self._compile_limit_s, deadline, report)
        return {config: compiled[build] for config, build in builds.items() if build in compiled}

    def _verify(self, config: Config, outcome: Binary | Failure, deadline: float) -> None:
        fingerprint = outcome.fingerprint if isinstance(outcome, Binary) else None
        if fingerprint and self._fingerprints.setdefault(fingerprint, config) != config:
            self._record(config, _DUPLICATE, fingerprint)
            return
        is_default, earlier = config == self.default, self.verifier.default_verdict
        fastest_s = 0 if is_default else self._fastest_call_s()
        limit_s = self.call_limit_s(fastest_s) if fastest_s else self.session.settings.timeout_s
        # A build whose calls would not all fit in the budget is given up in its first one.
        fitting_s = (deadline - time.monotonic()) / (len(self.verifier.cases) + _LATER_CALLS)
        limit_s = min(limit_s, max(fitting_s, 2 * self.first.verdict.call_ns / 1e9, self.budget.total_s / 20))
        with self.budget.stage("verifying"):
            verdict = self.verifier.judge(self.space.build(config), outcome, limit_s, is_default and not earlier)
        verdict = not_by_itself(verdict, earlier if is_default else None)
        # Where the check cannot tell, only what `build` would deliver may take the place of stock flags.
        if not self._can_fail(verdict) and config not in self.stock and config != self.first.config:
            verdict = replace(verdict, binary=None)
        if not verdict.binary and isinstance(outcome, Binary) and self.pace.holds_weights:
            self.session.compiler.discard(outcome)
        self.take(config, verdict, fingerprint)

    def _record(self, config: Config, verdict: Verdict, fingerprint: str | None) -> None:
        rating = self.ratings.of.get(config)
        known = self.tried.get(config) or StoredTrial(str(config), config.knobs(), self._key(config), fingerprint)
        trial = replace(known, status=verdict.status, reason=verdict.reason, rounds=rating.rounds if rating else 0)
        reproducer = str(verdict.reproducer) if verdict.reproducer else None
        self.tried[config] = replace(trial, rated_ns=round(rating.time_ns) if rating else None, reproducer=reproducer)
        # One that passed its check is finished only once it has been timed.
        if rating or not verdict.binary:
            self.session.store.write(self.scope, str(config), asdict(self.tried[config]))

"""The one loop of tuning: propose, compile, verify, race, remember."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilegauge.compiler.build import Binary, Build
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.timing import TURN_NS, StopCriterion, Timing, knockout, until
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.targets.space import Config, Space
from tilegauge.tuning.nearby import propose
from tilegauge.tuning.ratings import Rating, Ratings
from tilegauge.tuning.session import Session

# How far behind the fastest a candidate may be after each round of a race, and still get another.
_MARGINS = (3.0, 2.0, 1.6, 1.4, 1.3, 1.25, 1.2, 1.2, 1.15, 1.15, 1.1)
_LEADERS = 2  # who run in every race
_FINALISTS = 5
_CONTENDER_WITHIN = 1.3  # times the best
_WAVE_PER_JOB = 5
_LARGEST_WAVE = 40
# A call that takes this many times the fastest one has no chance, and may never return.
_PATIENCE = 10
_LEAST_PATIENCE_S = 2.0
_LEAST_COMPILE_LIMIT_S = 5.0
_DUPLICATE = Verdict("compiled", "the same code as another")


class Search:
    """One problem's trials. Each goes to the store as it ends, and a new Search carries on from there."""

    def __init__(
        self,
        session: Session,
        scenario: Scenario,
        scope: str,
        budget_s: float,
        tell: Callable[[str], None],
        space: Space | None = None,
    ) -> None:
        self._budget_s = budget_s
        self._session, self._scope, self._tell = session, scope, tell
        self.space = space or session.space(scenario)
        self.verifier = session.executor.verifier(scenario)
        self.default: Config = self.space.stock()[0]
        self.ratings: Ratings[Config] = Ratings()
        self.verdicts: dict[Config, Verdict] = {}  # of this process: a stored trial is checked again before it runs
        self.compile_s = 0.0  # of one build alone
        self._seeds = set(self.space.seeds())
        self._pace_s = 0.0  # for each candidate of a wave
        self._trials: dict[Config, Row] = {}
        self._fingerprints: dict[str, Config] = {}

    def restore(self, records: Iterable[Row]) -> None:
        for record in records:
            config = self.space.restore(record["knobs"])
            # A time limit comes from the budget and the hour's load, so it is not held against a later run.
            if record["status"] != "timed_out" and record["build"] == self._key(config):
                self._trials[config] = record
                if record["fingerprint"] and record["status"] != _DUPLICATE.status:
                    self._fingerprints.setdefault(record["fingerprint"], config)
                if record["rounds"]:
                    self.ratings.of[config] = Rating(record["rated_ns"], record["rounds"])

    def _key(self, config: Config) -> str:
        return self._session.compiler.key(self.space.build(config))

    def trials(self) -> list[Row]:
        """In the order that they were tried. Identical binaries count once."""
        return [
            {key: trial[key] for key in ("config", "status", "reason", "rated_ns", "reproducer") if key in trial}
            for trial in self._trials.values()
            if trial["status"] != _DUPLICATE.status
        ]

    def start(self) -> None:
        """Whatever the budget, brings in the default, which all else is measured against, and any earlier leaders."""
        started = time.monotonic()
        stock = [config for config in self.space.stock() if config == self.default or config not in self._trials]
        self.compile_s = self._admit(stock[: self._session.compiler.jobs], math.inf)
        self._pace_s = (time.monotonic() - started) / self._session.compiler.jobs
        self._admit([config for config in self.ratings.ranking()[:_FINALISTS] if config not in self.verdicts], math.inf)

    def wave(self, aim: float, deadline: float) -> bool:
        """Tries as many more as should fit before `aim`. False when there was no time, or nothing left to try."""
        started, jobs = time.monotonic(), self._session.compiler.jobs
        count = min(_WAVE_PER_JOB * jobs, _LARGEST_WAVE, int((aim - started) / self._pace_s))
        stock = self.space.stock()
        if self._trials.keys() <= set(stock) and started + self.compile_s < deadline:
            count = max(count, min(jobs, _LARGEST_WAVE))  # however short the budget, the first seed is the best bet
        if count < min(jobs, _LARGEST_WAVE):
            return False
        configs = [config for config in stock if config not in self._trials][: max(1, count - 1)]
        times_ns = {config: rating.time_ns for config, rating in self.ratings.of.items()}
        configs += propose(self.space, times_ns, self._trials, count - len(configs))
        if configs:
            self._admit(configs, deadline)
            self._rate_newcomers(deadline)
            self._pace_s = (time.monotonic() - started) / len(configs)
        return bool(configs)

    def playoff(self, deadline: float) -> None:
        """Times the best few at length, by the median, since that is what the user will see."""
        self._rate_newcomers(deadline)
        finalists = self._contenders(_FINALISTS - 2, rivals=2)
        round_s = sum(max(self.verdicts[config].call_ns, TURN_NS) for config in finalists) / 1e9
        if len(finalists) > 1 and time.monotonic() + 6 * round_s < deadline:
            timings = self._race(finalists, lambda _: until(deadline))
            speeds = {c: timing.speed_against(next(iter(timings.values()))).value for c, timing in timings.items()}
            # This is the longest and fairest race, so it settles the order; earlier ones only set the scale.
            best_ns = min(rating.time_ns for rating in self.ratings.of.values()) if speeds else 0
            for config, speed in speeds.items():
                self.ratings.of[config] = replace(
                    self.ratings.of[config], time_ns=best_ns * max(speeds.values()) / speed
                )
                self._record(config)

    def check(self, config: Config) -> Verdict | None:
        """Compiles and verifies it, whatever the time. None if it is the same code as another."""
        if config not in self.verdicts:
            self._admit([config], math.inf)
        return self.verdicts.get(config)

    def best(self) -> Config | None:
        return next(
            (config for config in [*self.ratings.ranking(), *self._newcomers()] if config in self.verdicts), None
        )

    def reject(self, config: Config, verdict: Verdict) -> None:
        self.verdicts[config] = verdict
        self.ratings.of.pop(config, None)
        self._record(config)

    def _newcomers(self) -> list[Config]:
        return [config for config, verdict in self.verdicts.items() if verdict.binary and config not in self.ratings.of]

    def _contenders(self, leaders: int, rivals: int) -> list[Config]:
        """The fastest few, then the best of other layouts, which one unlucky race should not put out for good.

        The best seed stays in too. Leaders are partly chosen by luck, and without it a run of luck could lead anywhere.
        """
        ranked, rated = [config for config in self.ratings.ranking() if config in self.verdicts], self.ratings.of
        close = [config for config in ranked if rated[config].time_ns < _CONTENDER_WITHIN * rated[ranked[0]].time_ns]
        chosen = close[:leaders]
        for config in close[leaders:]:
            if len(chosen) < leaders + rivals and all(config.layout != other.layout for other in chosen):
                chosen.append(config)
        seed = next((config for config in ranked if config in self._seeds), None)
        return chosen if seed is None or seed in chosen else [*chosen, seed]

    def _patience_s(self, call_ns: int) -> float:
        return min(self._session.settings.timeout_s, max(_LEAST_PATIENCE_S, _PATIENCE * call_ns / 1e9))

    def _compile_limit_s(self, batch: Sequence[Build]) -> float:
        """One compile that hangs must not take the whole budget. Only the default's is waited for in full."""
        limit_s = self._session.settings.timeout_s
        if self.space.build(self.default) in batch:
            return limit_s
        alone_s = max(_LEAST_COMPILE_LIMIT_S, self._budget_s / 6, 5 * self.compile_s)
        return min(limit_s, alone_s * (3 + len(batch)) / 4)

    def _admit(self, configs: Sequence[Config], deadline: float) -> float:
        """Compiles and verifies, and returns the compile's time. What the deadline cuts off is as if never tried."""
        builds, limit_s = {config: self.space.build(config) for config in configs}, self._session.settings.timeout_s
        started = time.monotonic()
        compiled = self._session.executor.compile(
            list(builds.values()), self._compile_limit_s, deadline, lambda: self._tell("compiling")
        )
        compile_s = time.monotonic() - started
        for config, build in builds.items():
            calls_ns = [verdict.call_ns for verdict in self.verdicts.values() if verdict.binary]
            # Quick ones are worth checking even late, since their compile has been paid for.
            if build not in compiled or time.monotonic() + min(calls_ns, default=0) / 1e8 > deadline + 0.3:
                continue
            self._tell("verifying")
            binary = compiled[build]
            fingerprint = binary.fingerprint if isinstance(binary, Binary) else None
            if fingerprint and self._fingerprints.setdefault(fingerprint, config) != config:
                self._record(config, _DUPLICATE, fingerprint)
                continue
            patience_s = self._patience_s(min(calls_ns)) if calls_ns else limit_s
            verdict = self.verifier.judge(build, binary, patience_s, is_default=config == self.default)
            if verdict.status == "unverified" and config != self.default:
                verdict = replace(verdict, binary=None)
            self.verdicts[config] = verdict
            if not verdict.binary:
                self.ratings.of.pop(config, None)
            self._record(config, verdict, fingerprint)
        return compile_s

    def _rate_newcomers(self, deadline: float) -> None:
        if not (newcomers := self._newcomers()):
            return
        known = self._contenders(_LEADERS, rivals=1)
        timings = self._race(
            [*known, *newcomers], lambda entrants: knockout(_MARGINS, deadline, entrants[: len(known)])
        )
        self.ratings.update({config: Rating(t.undisturbed_ns, len(t.blocks)) for config, t in timings.items()})
        for config in timings:
            self._record(config)
        self.verifier.release_all_but([self.verdicts[config] for config in self._contenders(_FINALISTS, rivals=2)])

    def _race(
        self, configs: Sequence[Config], rule: Callable[[Sequence[Timing]], StopCriterion]
    ) -> dict[Config, Timing]:
        """The timings of those that came through."""
        self._tell("timing")
        timings = {config: self.verifier.timing(self.verdicts[config]) for config in configs}
        entrants = list(timings.values())
        patience_s = self._patience_s(max(self.verdicts[config].call_ns for config in configs))
        self.verifier.race(entrants, rule(entrants), patience_s)
        for config, timing in timings.items():
            if timing.failure:
                self.reject(config, Verdict(timing.failure.status, timing.failure.reason))
        return {config: timing for config, timing in timings.items() if not timing.failure}

    def _record(self, config: Config, verdict: Verdict | None = None, fingerprint: str | None = None) -> None:
        verdict, rating = verdict or self.verdicts[config], self.ratings.of.get(config)
        before = self._trials.get(config) or {"build": self._key(config), "fingerprint": fingerprint}
        trial = before | {
            "config": str(config),
            "knobs": config.knobs(),
            "status": verdict.status,
            "reason": verdict.reason,
            "rated_ns": rating and round(rating.time_ns),
            "rounds": rating.rounds if rating else 0,
        }
        if verdict.reproducer:
            trial["reproducer"] = str(verdict.reproducer)
        self._trials[config] = trial
        # One that passed its check is finished only once it has been timed.
        if rating or not verdict.binary:
            self._session.store.write(self._scope, str(config), trial)

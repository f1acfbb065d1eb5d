"""The one loop of tuning: propose, compile, verify, race, remember."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilegauge.core.build import Binary
from tilegauge.core.problem import Workload
from tilegauge.core.result import Row
from tilegauge.core.space import Config
from tilegauge.engine import hostlock
from tilegauge.engine.evaluate import Evaluator, Verdict
from tilegauge.engine.timing import TURN_NS, Rule, Timing, alternate, knockout, until
from tilegauge.search.nearby import propose
from tilegauge.search.ratings import Rating, Ratings
from tilegauge.workflows.session import Session

# How far behind the fastest a candidate may be after each round of a race, and still get another.
_MARGINS = (2.2, 1.6, 1.35, 1.25, 1.2, 1.15)
_LEADERS = 2  # who run in every race
_FINALISTS = 5
_WAVE_PER_JOB = 5
_LARGEST_WAVE = 40
# A call that takes this many times the default's has no chance, and may never return.
_PATIENCE = 10
_LEAST_PATIENCE_S = 2.0


class Search:
    """One problem's trials. Each goes to the store as it ends, and a new Search carries on from there."""

    def __init__(self, session: Session, workload: Workload, scope: str, tell: Callable[[str], None]) -> None:
        self._session, self._scope, self._tell = session, scope, tell
        self.space = session.space(workload)
        self.evaluator = Evaluator(workload, session.device, session.settings)
        self.default: Config = self.space.stock()[0]
        self.ratings: Ratings[Config] = Ratings()
        self.verdicts: dict[Config, Verdict] = {}  # of this process: a stored trial is checked again before it runs
        self.compile_s = 0.0  # of one build alone
        self._trials: dict[Config, Row] = {}
        self._fingerprints: dict[str, Config] = {}
        self._timeout_s = session.settings.timeout_s

    def restore(self, records: Sequence[Row]) -> None:
        for record in records:
            config = self.space.restore(record["knobs"])
            # A time limit comes from the budget and the hour's load, so it is not held against a later run.
            if record["status"] != "timed_out" and record["build"] == self._key(config):
                self._trials[config] = record
                if record["fingerprint"]:
                    self._fingerprints.setdefault(record["fingerprint"], config)
                if record["rounds"]:
                    self.ratings.of[config] = Rating(record["rated_ns"], record["rounds"])

    def _key(self, config: Config) -> str:
        return self._session.compiler.key(self.space.build(config))

    def trials(self) -> list[Row]:
        """In the order that they were tried. Identical binaries count once."""
        return [
            {key: trial[key] for key in ("config", "status", "reason", "rated_ns", "reproducer") if key in trial}
            for config, trial in self._trials.items()
            if self._fingerprints.get(trial["fingerprint"], config) == config
        ]

    def start(self, deadline: float) -> None:
        """Tries the stock flag sets. The default is tried whatever the deadline: all else is measured against it."""
        stock = [config for config in self.space.stock() if config == self.default or config not in self._trials]
        started = time.monotonic()
        self._admit(stock[: self._session.compiler.jobs], float("inf"))
        self.compile_s = self._last_compile_s
        if call_ns := self.verdicts[self.default].call_ns:
            self._timeout_s = min(self._timeout_s, max(_LEAST_PATIENCE_S, _PATIENCE * call_ns / 1e9))
        self._pace_s = (time.monotonic() - started) / len(self.verdicts)
        self._admit([config for config in self.ratings.ranking()[:_FINALISTS] if config not in self.verdicts], deadline)

    def wave(self, deadline: float) -> bool:
        """Tries as many more as fit before the deadline. False when there was no time, or nothing left to try."""
        started, jobs = time.monotonic(), self._session.compiler.jobs
        count = min(_WAVE_PER_JOB * jobs, _LARGEST_WAVE, int((deadline - started) / self._pace_s))
        times_ns = {config: rating.time_ns for config, rating in self.ratings.of.items()}
        configs = [config for config in self.space.stock() if config not in self._trials][:count]
        if count >= min(jobs, _LARGEST_WAVE):
            configs += propose(self.space, times_ns, self._trials, count - len(configs))
        if configs:
            self._admit(configs, deadline)
            leaders = [self.evaluator.timing(self.verdicts[config]) for config in self._leaders(_LEADERS)]
            self._race(self._unrated(), lambda: knockout(_MARGINS, deadline, leaders), leaders)
            self._pace_s = (time.monotonic() - started) / len(configs)
        return bool(configs) and time.monotonic() < deadline

    def playoff(self, deadline: float) -> None:
        """Times the best few at length, by the median, since that is what the user will see."""
        self._tell("timing the best few")
        if unrated := self._unrated():
            leaders = [self.evaluator.timing(self.verdicts[config]) for config in self._leaders(_LEADERS)]
            self._race(unrated, lambda: knockout(_MARGINS, deadline, leaders), leaders)
        best_ns = min((rating.time_ns for rating in self.ratings.of.values()), default=0)
        finalists = [c for c in self._leaders(_FINALISTS) if self.ratings.of[c].time_ns < _MARGINS[-1] * best_ns]
        if len(finalists) > 1 and time.monotonic() + 4 * len(finalists) * max(best_ns, TURN_NS) / 1e9 < deadline:
            self._race(finalists, lambda: until(deadline), by_median=True)

    def best(self) -> Config | None:
        return next(iter(self._leaders(1)), None) or next(iter(self._unrated()), None)

    def reject(self, config: Config, verdict: Verdict) -> None:
        self.verdicts[config] = verdict
        self.ratings.of.pop(config, None)
        self._record(config)

    def _leaders(self, count: int) -> list[Config]:
        return [config for config in self.ratings.ranking() if config in self.verdicts][:count]

    def _unrated(self) -> list[Config]:
        return [config for config, verdict in self.verdicts.items() if verdict.binary and config not in self.ratings.of]

    def _admit(self, configs: Sequence[Config], deadline: float) -> None:
        """Compiles and verifies. Those that the deadline cuts off are left as if never tried."""
        builds = {config: self.space.build(config) for config in configs}
        with hostlock.busy():
            started = time.monotonic()
            compiled = self._session.compiler.compile(
                list(builds.values()), self._session.settings.timeout_s, deadline, lambda: self._tell("compiling")
            )
            self._last_compile_s = time.monotonic() - started
        for config, build in builds.items():
            if build not in compiled or (time.monotonic() > deadline and isinstance(compiled[build], Binary)):
                continue
            self._tell("verifying")
            binary = compiled[build]
            fingerprint = binary.fingerprint if isinstance(binary, Binary) else None
            if fingerprint and self._fingerprints.setdefault(fingerprint, config) != config:
                self._record(config, Verdict("compiled", "the same code as another"), fingerprint)
                continue
            verdict = self.evaluator.judge(build, binary, self._timeout_s, is_default=config == self.default)
            if verdict.status == "unverified" and config != self.default:
                verdict = replace(verdict, binary=None)
            self.verdicts[config] = verdict
            if not verdict.binary:
                self.ratings.of.pop(config, None)
            self._record(config, verdict, fingerprint)

    def _race(
        self,
        configs: Sequence[Config],
        rule: Callable[[], Rule],
        leaders: Sequence[Timing] = (),
        by_median: bool = False,
    ) -> None:
        if not configs:
            return
        self._tell("timing")
        timings = {config: self.evaluator.timing(self.verdicts[config]) for config in configs}
        timings |= dict(zip(self._leaders(len(leaders)), leaders, strict=True))
        alternate(self._session.device, list(timings.values()), rule(), self._timeout_s)
        for config, timing in list(timings.items()):
            if timing.failure:
                self.reject(config, Verdict(timing.failure.status, timing.failure.reason))
                del timings[config]
        race = {}
        for config, timing in timings.items():
            time_ns = timing.undisturbed_ns
            if by_median:
                first = next(iter(timings.values()))
                time_ns = first.median_ns / timing.speed_against(first).value
            race[config] = Rating(time_ns, len(timing.blocks))
        self.ratings.update(race)
        for config in race:
            self._record(config)
        self.evaluator.release_all_but([self.verdicts[config] for config in self._leaders(_FINALISTS)])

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

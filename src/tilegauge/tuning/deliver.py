"""The end of a search: rebuild the winner as the user will, check that binary, time it afresh, and hand it over."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.build import Binary, Failure
from tilegauge.core.files import copy_files
from tilegauge.measure.rows import outcome, peer_fields, ratio_fields
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import FEWEST_ROUNDS, STEADY_ROUNDS, TURN_NS, Timing, until
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.targets.space import Config
from tilegauge.tuning.search import Search
from tilegauge.tuning.session import Session

NO_GAIN: Row = {"default_median_ns": None, "speedup": None}
_TIMING_SHARE = 0.05  # of the budget
_LONGEST_TIMING_S = 5.0
_OVERTIME_SHARE = 0.07
_ROUNDS_WANTED = 10
_SLOW_ROUND_S = 0.3  # from here on, fewer rounds than an interval needs are better than a broken budget
# The whole interval must lie above this, or the default is delivered.
CLEARLY_FASTER = 1.01


class Delivery:
    def __init__(self, session: Session, search: Search, budget_s: float) -> None:
        self._session, self._search, self._budget_s = session, search, budget_s
        self._usual_s = min(_TIMING_SHARE * budget_s, _LONGEST_TIMING_S)
        self._peer_s = self._usual_s if session.settings.peer else 0.0

    def _round_s(self) -> float:
        search = self._search
        calls_ns = [search.verdicts[config].call_ns for config in {search.default, search.best()} if config]
        return sum(max(call_ns, 2 * TURN_NS) for call_ns in calls_ns) / 1e9

    def _timing_s(self) -> float:
        """For the winner against the default, and as much again if there is a peer."""
        round_s = self._round_s()
        wanted_s = max(self._usual_s, min(_ROUNDS_WANTED * round_s, 0.3 * self._budget_s), FEWEST_ROUNDS * round_s)
        return wanted_s + self._peer_s

    def needs_s(self) -> float:
        """The time to set aside. A tuned build has more kernels to compile than the default has."""
        return max(1.3 * self._search.compile_s, min(2.0, 0.1 * self._budget_s)) + self._round_s() + self._timing_s()

    def deliver(self, folder: Path | None, deadline: float) -> Row:
        """A winner that fails now is struck, and the next takes its place. A `deadline` of 0 asks for haste."""
        search = self._search
        while config := search.best():
            if row := self._attempt(config, folder, deadline):
                return row
        return {"config": str(search.default), **outcome(search.verdicts[search.default]), **NO_GAIN}

    def _rebuild(self, configs: Sequence[Config]) -> dict[Config, Binary | Failure]:
        """With the very command that the user will run."""
        builds = {config: replace(self._search.space.build(config), launches=1, delivery=True) for config in configs}
        compiled = self._session.executor.compile(list(builds.values()), self._session.settings.timeout_s)
        return {config: compiled[build] for config, build in builds.items()}

    def _attempt(self, config: Config, folder: Path | None, deadline: float) -> Row | None:
        search, verifier, timeout_s = self._search, self._search.verifier, self._session.settings.timeout_s
        default = search.verdicts[search.default]
        against_default = config != search.default and default.binary
        rebuilt = self._rebuild([config, search.default] if against_default else [config])

        def judged(config: Config) -> Verdict:
            verdict = verifier.judge(search.space.build(config), rebuilt[config], timeout_s)
            # The default build cannot vouch for itself.
            return (
                replace(verdict, status=default.status, reason=default.reason)
                if verdict.binary and config == search.default
                else verdict
            )

        if not (verdict := judged(config)).binary:
            search.reject(config, verdict)
            return None
        # What is delivered launches its kernels once. Its twin, which repeats them as the default does, is timed.
        timed = search.verdicts[config] if search.space.build(config).launches > 1 else verdict
        timing, base = verifier.timing(timed), verifier.timing(default) if against_default else None
        deadline = min(deadline, time.monotonic() + 1.5 * self._timing_s())
        self._time([timing, base], deadline - self._peer_s)
        if deadline > 0 and base and not (base.failure or timing.failure):
            so_far = timing.speed_against(base)
            if so_far.low <= CLEARLY_FASTER < so_far.high:
                # One noisy spell should not cost the user a real gain.
                self._time([timing, base], time.monotonic() + min(_OVERTIME_SHARE * self._budget_s, _LONGEST_TIMING_S))
        if timing.failure:
            search.reject(config, Verdict(timing.failure.status, timing.failure.reason))
            return None

        gain = NO_GAIN
        if base and not base.failure:
            speedup = timing.speed_against(base)
            gain = {"default_median_ns": base.median_ns, **ratio_fields("speedup", speedup)}
            if speedup.low <= CLEARLY_FASTER and (fallback := judged(search.default)).binary:
                config, verdict, timing = search.default, fallback, base
                timed = default if timed.binary and timed.binary.launches > 1 else fallback
        row = {"config": str(config), "knobs": config.knobs(), **outcome(verdict, timing)}
        if config == search.default:
            gain = {"default_median_ns": row["median_ns"], **ratio_fields("speedup", Estimate(1.0, 1.0, 1.0))}
        if folder and verdict.binary:
            copy_files(verdict.binary.path.parent, folder)
            row["folder"] = folder.name
        # A race of its own: waiting for the peer's threads to go idle would take rounds from the one above.
        if peer := verifier.peer_timing():
            self._time([timing := verifier.timing(timed), peer], deadline)
        return row | self._session.executor.provenance() | gain | peer_fields(timing, peer)

    def _time(self, timings: Sequence[Timing | None], deadline: float) -> None:
        rounds = STEADY_ROUNDS if self._round_s() < _SLOW_ROUND_S else FEWEST_ROUNDS
        entrants = [timing for timing in timings if timing]
        self._search.verifier.race(
            entrants, until(deadline, rounds), self._session.settings.timeout_s, with_reference=True
        )

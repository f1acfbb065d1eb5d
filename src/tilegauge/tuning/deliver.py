"""The end of a search: rebuild the winner as the user will, check that binary, and time it afresh."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilegauge.core.pace import TURN_NS
from tilegauge.measure.generation import MOST_GENERATION_S
from tilegauge.measure.rows import add_default, add_peer, outcome, rounded, speed_over
from tilegauge.measure.timing import FEWEST_ROUNDS, STEADY_ROUNDS, Timing, until
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import FAILED
from tilegauge.records.schema import TuneRow
from tilegauge.targets.plans import PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.final_build import FinalBuild, FinalBuilds
from tilegauge.tuning.search import Search

_TIMING_SHARE = 0.1  # of the budget
_LONGEST_TIMING_S = 10.0
_OVERTIME_SHARE = 0.07
_ROUNDS_WANTED = 10
_SLOW_ROUND_SHARE = 0.03  # of the budget; from here on, fewer rounds than an interval needs are better than overtime
_MODEL_TURN_S = 0.06
_CHECK_SHARE = 0.7  # of a model's compile: the time that checking each of its rewrites takes
_FLAG_TRIALS, _FLAGS_SHARE = 6, 0.25  # for finding which of a stock winner's flags are needed
# The whole interval of a speed-up must lie above this, or the simpler build is delivered.
CLEARLY_FASTER = 1.01
_FAR_FASTER = 1.08  # the same for the quickest calls, whose interval does not allow for drift
Verdicts = dict[Config, Verdict]
Race = tuple[dict[Config, Timing], Timing | None]  # of the builds, and of the peer


@dataclass(frozen=True)
class Winner:
    config: Config
    verdict: Verdict  # on the binary that is delivered
    timings: dict[Config, Timing]  # its own, and those of the builds that it is held against
    peer: Timing | None


def _is_clearly_faster(ours: Timing, theirs: Timing) -> bool:
    """Where stalls hit up to half of all calls, medians cannot tell, but the calls that escaped them still can."""
    return ours.speed_against(theirs).low > CLEARLY_FASTER or ours.undisturbed_speed_against(theirs).low > _FAR_FASTER


class Delivery:
    def __init__(self, search: Search, finals: FinalBuilds) -> None:
        self._search, self._budget, self._finals = search, search.budget, finals
        self._usual_s = min(_TIMING_SHARE * self._budget.total_s, _LONGEST_TIMING_S)
        self._peer_s = self._usual_s / 2 if search.session.settings.peer else 0.0
        self._first = search.first if search.scenario.pace.by_dispatch else None

    def _baselines(self) -> list[Config]:
        """Returns the builds that the winner must beat, the simplest first."""
        search = self._search
        configs = [search.default, search.best_stock() if search.scenario.pace.by_dispatch else None]
        return [config for config in dict.fromkeys(configs) if config and search.verdicts[config].binary]

    def _round_s(self) -> float:
        search = self._search
        configs = [config for config in (*self._baselines(), self._first, search.best()) if config in search.verdicts]
        calls_s = [search.verdicts[config].call_ns / 1e9 for config in configs if config]
        if search.scenario.pace.by_dispatch:
            return sum(_MODEL_TURN_S + 1.5 * call_s for call_s in calls_s)
        return sum(max(call_s, 2 * TURN_NS / 1e9) for call_s in calls_s)

    def _timing_s(self) -> float:
        round_s = self._round_s()
        wanted_s = min(_ROUNDS_WANTED * round_s, 0.1 * self._budget.total_s)
        return max(self._usual_s, wanted_s, FEWEST_ROUNDS * round_s) + self._peer_s

    def needs_s(self) -> float:
        """Returns the time to set aside for all of it."""
        compile_s = max(self._search.compile_s, min(2.0, 0.08 * self._budget.total_s))
        has_rewrites = isinstance(self._search.space, PlanSpace) and self._search.space.rewrites
        generation_s = MOST_GENERATION_S if self._search.scenario.decoder else 0.0
        flags_s = 0.0
        if self._search.best() in self._search.stock[1:]:
            flags_s = min(_FLAG_TRIALS * (compile_s + self._round_s()), _FLAGS_SHARE * self._budget.total_s)
        # A round's time goes on the winner's check, and for a model another on recording its kernels and the default's.
        calls_s = self._round_s() * (2 if self._search.scenario.pace.by_dispatch else 1)
        return (
            compile_s * (1 + _CHECK_SHARE if has_rewrites else 1) + calls_s + self._timing_s() + generation_s + flags_s
        )

    def choose(self, leader: Config | None, deadline: float) -> Winner | None:
        """A leader that fails now is struck, and the best in the races takes its place. Deadline 0 asks for haste."""
        search, first = self._search, self._first
        has_failed = first in search.tried and search.tried[first].status in FAILED
        if first and has_failed and deadline and search.verdicts[search.default].binary:
            self._rebuilt(first)  # what is left of it is what `build` delivers, so the winner must be held to it
        config = leader if leader not in search.verdicts or search.verdicts[leader].binary else search.best()
        while config:
            if winner := self._attempt(config, deadline):
                return winner
            config = search.best()
        return None

    def _rebuilt(self, config: Config) -> FinalBuild:
        """Returns the build that the user will get. If that has lost some choices, it takes the other's place."""
        search, (left, verdict) = self._search, self._finals.of(config)
        if left != config and verdict.binary:
            search.substitute(config, left, verdict)
            self._first = left if config == self._first else self._first
        earlier = search.verdicts.get(left)
        if verdict.status == "ok" and earlier and earlier.is_reference:  # it cannot vouch for itself
            verdict = replace(verdict, status=earlier.status, reason=earlier.reason)
        return FinalBuild(left, verdict)

    def _attempt(self, wanted: Config, deadline: float) -> Winner | None:
        search = self._search
        config, verdict = self._rebuilt(wanted)
        if not verdict.binary:
            search.reject(wanted, verdict)
            return None
        if config != wanted and config in search.stock:
            return None  # nothing of ours is left of it, and other stock flags may be faster
        # What is delivered launches its kernels once. The build that repeats them as the default does is timed.
        build = search.space.build(config)
        timed = search.verdicts[config] if build.launches > 1 or build.twin_launches else verdict
        baselines = self._baselines()
        if config in baselines:
            baselines = baselines[: baselines.index(config)]
        others = [other for other in (*baselines, self._first) if other and other != config]
        timings = {other: search.verdicts[other] for other in others if other in search.verdicts} | {config: timed}
        raced, peer = self._race({c: v for c, v in timings.items() if v.binary}, config, baselines, deadline)
        if failure := raced[config].failure:
            search.reject(config, Verdict(failure.status, failure.reason))
            return None

        raced = {other: timing for other, timing in raced.items() if not timing.failure}
        best, *ladder = (other for other in (*baselines, config) if other in raced)
        for other in ladder:
            if _is_clearly_faster(raced[other], raced[best]):
                best = other
        # The parts were chosen one by one, and a noisy spell can lead that astray.
        if self._first and self._first in raced and _is_clearly_faster(raced[self._first], raced[best]):
            best = self._first
        if best != config and (simpler := self._rebuilt(best)).verdict.binary:
            is_raced = simpler.config == best
            return Winner(best, simpler.verdict, raced, peer) if is_raced else self._attempt(config, deadline)
        return Winner(config, verdict, raced, peer)

    def _race(self, verdicts: Verdicts, config: Config, baselines: Sequence[Config], deadline: float) -> Race:
        """All that the row will hold against the winner take part in every round, so that its figures fit together."""
        verifier = self._search.verifier
        timings, peer = {other: verifier.timing(verdict) for other, verdict in verdicts.items()}, verifier.peer_timing()
        entrants = [*timings.values(), *([peer] if peer else [])]
        self._time(entrants, min(deadline, time.monotonic() + 1.5 * self._timing_s()))
        if deadline > 0 and baselines and not any(timing.failure for timing in timings.values()):
            pair = timings[config], timings[baselines[-1]]
            if pair[0].speed_against(pair[1]).high > CLEARLY_FASTER and not _is_clearly_faster(*pair):
                # One noisy spell should not cost the user a real gain.
                overtime_s = min(_OVERTIME_SHARE * self._budget.total_s, _LONGEST_TIMING_S)
                self._time(entrants, time.monotonic() + overtime_s)
        return timings, peer

    def _time(self, timings: Sequence[Timing], deadline: float) -> None:
        is_slow = self._round_s() > max(0.3, _SLOW_ROUND_SHARE * self._budget.total_s)
        criterion = until(deadline, FEWEST_ROUNDS if is_slow else STEADY_ROUNDS)
        with self._budget.stage("timing the winner"):
            self._search.verifier.race(timings, criterion, self._search.session.settings.timeout_s, with_reference=True)

    def describe(self, winner: Winner, row: TuneRow, deadline: float) -> None:
        """Adds the winner and its times to the row."""
        search, config, timing = self._search, winner.config, winner.timings[winner.config]
        row.update(outcome(winner.verdict, timing))
        row.update({"config": str(config), "knobs": config.knobs()})

        if search.default in winner.timings:
            add_default(row, timing, winner.timings[search.default])
        stock = config if config in search.stock else search.best_stock()
        were_tried = stock != search.default or any(other in search.ratings.of for other in search.stock[1:])
        if search.scenario.pace.by_dispatch and stock in winner.timings and were_tried:
            row.update({"stock_config": str(stock), "stock_median_ns": winner.timings[stock].kept_median_ns})
            speedup = speed_over(timing, winner.timings[stock])
            row["stock_speedup"], row["stock_speedup_low"], row["stock_speedup_high"] = rounded(speedup)
        if self._first in winner.timings:
            row["first_config"] = str(self._first)
            row["first_build_speedup"] = round(1 / speed_over(timing, winner.timings[self._first]).value, 3)
        add_peer(row, timing, winner.peer)
        if search.scenario.open_axes:
            row["checked_dims"] = search.verifier.checked_dims
        if search.scenario.decoder and deadline:
            with self._budget.stage("timing the winner"):
                row["generation"] = search.verifier.generation(winner.verdict)

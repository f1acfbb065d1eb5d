"""The end of a search: build the winner as the user will, check that binary, and time it afresh."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilegauge.compiler.build import Failure
from tilegauge.measure.generation import MOST_GENERATION_S
from tilegauge.measure.rows import add_default, add_peer, outcome, rounded, speed_over
from tilegauge.measure.timing import FEWEST_ROUNDS, STEADY_ROUNDS, Timing, until
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.targets.space import Config
from tilegauge.tuning.final_build import FinalBuild
from tilegauge.tuning.search import Search, not_by_itself

_TIMING_SHARE, _LONGEST_TIMING_S = 0.1, 3.0  # of the budget, and at most; slow calls take as long as their rounds do
_EXTRA_TIMINGS = 2  # of an undecided winner, so that a noisy spell does not cost the user a real gain
_BETWEEN_BURSTS_S = 0.02
_PEER_SHARE = 0.25  # of the first build's time, in which the same answers were computed several times over
_FLAG_TRIALS, _FLAGS_SHARE = 6, 0.25  # for finding which of a stock winner's flags are needed
# The whole interval of a speed-up must lie above this, or the simpler build is delivered.
CLEARLY_FASTER = 1.01
_FAR_FASTER = 1.08  # the same for the quickest calls, whose interval does not allow for drift
_NO_TIME = Failure("timed_out", "the budget left no time for it")


@dataclass(frozen=True)
class Winner:
    config: Config
    verdict: Verdict  # on the binary that is delivered
    timings: Mapping[Config, Timing] = field(default_factory=dict)  # its own and its rivals', if there was time
    peer: Timing | None = None


def _is_clearly_faster(ours: Timing, theirs: Timing) -> bool:
    """Where stalls hit up to half of all calls, medians cannot tell, but the calls that escaped them still can."""
    return ours.speed_against(theirs).low > CLEARLY_FASTER or ours.undisturbed_speed_against(theirs).low > _FAR_FASTER


def _is_decided(ours: Timing, theirs: Timing) -> bool:
    return _is_clearly_faster(ours, theirs) or ours.speed_against(theirs).high <= CLEARLY_FASTER


class Delivery:
    def __init__(self, search: Search, first_s: float) -> None:
        """`first_s` is what the first build and its check took, and so what the winner's will."""
        self._search, self._budget, self.first_s = search, search.budget, first_s
        self._usual_s = min(_TIMING_SHARE * self._budget.total_s, _LONGEST_TIMING_S)
        self._peer_s = _PEER_SHARE * first_s if search.session.settings.peer else 0.0
        # A model's rules were chosen one by one, which a noisy spell can lead astray. So its first build races too.
        is_rival = search.pace.by_dispatch and search.first.config not in search.stock
        self._first = search.first.config if is_rival else None
        self.ready = {search.first.config: search.first} if search.first.verdict.binary else {}  # built and checked
        self.floats: Config | None = None  # the best build that gives up no precision, where the leader does
        self.is_hurried = False  # after Ctrl-C

    def _baselines(self) -> list[Config]:
        """Returns the builds that the winner must beat, the simplest first."""
        search = self._search
        configs = [search.default, search.best_stock() if search.pace.by_dispatch else None, self.floats]
        return [config for config in dict.fromkeys(configs) if config and search.has_passed(config)]

    def burst_s(self, call_ns: float) -> float:
        pace = self._search.pace
        warm_up_ns = call_ns if call_ns < pace.warm_up_below_ns else 0
        return _BETWEEN_BURSTS_S + (warm_up_ns + max(call_ns, pace.burst_ns)) / 1e9

    def needs_s(self) -> float:
        """Returns the time to set aside for all of it."""
        search = self._search
        configs = [*self._baselines(), self._first, search.best()]
        verdicts = [search.verdicts[config] for config in configs if config and search.has_passed(config)]
        round_s = sum(self.burst_s(verdict.call_ns) for verdict in verdicts)
        needs_s = self.first_s + self._peer_s + max(self._usual_s, (1 + FEWEST_ROUNDS) * round_s)
        if search.pace.by_dispatch:
            needs_s += 2 * max(map(search.profile_s, verdicts), default=0)
        if search.scenario.decoder:
            needs_s += MOST_GENERATION_S
        if search.best() in search.stock[1:]:
            needs_s += min(_FLAG_TRIALS * (search.compile_s + round_s), _FLAGS_SHARE * self._budget.total_s)
        return needs_s

    def built(self, config: Config) -> FinalBuild | None:
        """Returns the build that the user would get; None if the budget ends first, and the first build is at hand."""
        search = self._search
        self.ready = {one: built for one, built in self.ready.items() if search.verdicts.get(one, built.verdict).binary}
        if config in self.ready:
            return self.ready[config]
        with self._budget.until(self._budget.deadline if search.first.config in self.ready else math.inf):
            left, verdict = search.finals.of(config)
            built = FinalBuild(left, not_by_itself(verdict, search.verdicts.get(left)))
            if verdict.binary:
                self.ready[left] = built
            return built
        return None

    def choose(self, leader: Config | None) -> Winner | None:
        """A leader that fails now is struck, and the best in the races takes its place."""
        search = self._search
        config = search.best() if leader in search.verdicts and not search.has_passed(leader) else leader
        while config:
            left, verdict = self.built(config) or search.first
            if not verdict.binary:
                search.take(config, verdict)
            elif left == search.default and config not in search.stock and search.best_stock() not in (None, left):
                return self.choose(search.best_stock())  # nothing of ours is left of it
            elif winner := self._raced(left, verdict):
                return winner
            elif left != config:
                search.take(config, search.verdicts[left])
            config = search.best()
        return None

    def _raced(self, config: Config, verdict: Verdict) -> Winner | None:
        """Times a delivery beside its rivals, and returns the simplest that none clearly beats; None if it fails."""
        search, baselines = self._search, self._baselines()
        if config in baselines:
            baselines = baselines[: baselines.index(config)]
        rivals = [other for other in (*baselines, self._first) if other and search.has_passed(other)]
        entrants = {other: search.verdicts[other] for other in rivals}
        entrants[config] = verdict
        # What is delivered launches its kernels once. The build that repeats them as the default does is timed.
        if (build := search.space.build(config)).launches > 1 or build.overhead_launches:
            if not search.has_passed(config):
                return Winner(config, verdict)
            entrants[config] = search.verdicts[config]
        timings, peer = self.race(entrants, config)
        if config not in timings:
            return Winner(config, verdict)
        if failure := timings[config].failure:
            search.take(config, Verdict(failure.status, failure.reason))
            return None

        timings = {other: timing for other, timing in timings.items() if not timing.failure}
        best, *ladder = (other for other in (*baselines, config, self._first) if other and other in timings)
        for other in ladder:
            if other != best and _is_clearly_faster(timings[other], timings[best]):
                best = other
        simpler = self.built(best) if best != config else None
        if simpler and simpler.config == best and simpler.verdict.binary:
            return Winner(best, simpler.verdict, timings, peer)
        return Winner(config, verdict, timings, peer)

    def race(self, verdicts: Mapping[Config, Verdict], wanted: Config) -> tuple[dict[Config, Timing], Timing | None]:
        """Times the builds and the peer, all in every round, so that a row's figures fit together.

        Where the fewest rounds do not fit in the budget, the slowest are left out, and `wanted` last of all.
        """
        search, budget = self._search, self._budget
        timings = {config: search.verifier.timing(verdict) for config, verdict in verdicts.items()}
        with budget.stage("timing the winner"):
            peer = search.verifier.peer_timing() if budget.left_s > self._peer_s else None
            entrants = [timing for timing in (*timings.values(), peer) if timing and not timing.failure]
            entrants.sort(key=lambda timing: 0 if timing is timings[wanted] else timing.call_ns)
            # A module's first call, after it has been loaded again, is no sample.
            while entrants and (1 + FEWEST_ROUNDS) * self._round_s(entrants) > budget.left_s:
                entrants.pop().failure = _NO_TIME
            timings = {config: timing for config, timing in timings.items() if timing in entrants}
            if entrants:
                self._time(entrants)
            rivals = [timings[config] for config in self._baselines() if config in timings and config != wanted]
            for _ in range(_EXTRA_TIMINGS if rivals and not self.is_hurried else 0):
                has_failed = any(timing.failure for timing in timings.values())
                if has_failed or self._round_s(entrants) > budget.left_s or _is_decided(timings[wanted], rivals[-1]):
                    break
                self._time(entrants)
        return timings, peer

    def _round_s(self, timings: Sequence[Timing]) -> float:
        return sum(self.burst_s(timing.call_ns) for timing in timings)

    def _time(self, timings: Sequence[Timing]) -> None:
        """Adds rounds. With slow calls, fewer than an interval needs are better than a long wait."""
        search, left_s = self._search, self._budget.left_s
        is_slow = STEADY_ROUNDS * self._round_s(timings) > min(left_s, 2 * _LONGEST_TIMING_S, self._budget.total_s / 5)
        end = time.monotonic() + (0 if self.is_hurried else min(self._usual_s, left_s))
        criterion = until(end, FEWEST_ROUNDS if is_slow else STEADY_ROUNDS)
        search.verifier.race(timings, criterion, search.session.settings.timeout_s, with_reference=True)

    def describe(self, winner: Winner, row: TuneRow) -> None:
        """Adds the winner to the row, and the comparisons that were made."""
        search, config, timing = self._search, winner.config, winner.timings.get(winner.config)
        row.update(outcome(winner.verdict, timing))
        row.update({"config": str(config), "knobs": config.knobs()})
        if search.scenario.open_axes:
            row["checked_dims"] = search.verifier.checked_dims
        if not timing:
            return
        if search.default in winner.timings:
            add_default(row, timing, winner.timings[search.default])
        stock = config if config in search.stock else search.best_stock()
        were_tried = stock != search.default or any(other in search.ratings.of for other in search.stock[1:])
        if search.pace.by_dispatch and stock and stock in winner.timings and were_tried:
            row.update({"stock_config": str(stock), "stock_median_ns": winner.timings[stock].kept_median_ns})
            speedup = speed_over(timing, winner.timings[stock])
            row["stock_speedup"], row["stock_speedup_low"], row["stock_speedup_high"] = rounded(speedup)
        if self._first and self._first in winner.timings:
            row["first_config"] = str(self._first)
            row["first_build_speedup"] = round(1 / speed_over(timing, winner.timings[self._first]).value, 3)
        add_peer(row, timing, winner.peer)
        if search.scenario.decoder and not self.is_hurried and self._budget.left_s > MOST_GENERATION_S:
            with self._budget.stage("timing the winner"):
                row["generation"] = search.verifier.generation(winner.verdict)

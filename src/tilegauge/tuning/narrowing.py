"""What a choice of precisions may ask of the tuner. Its builds stay out of the search, and never win by speed."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Protocol

from tilegauge.compiler.build import Binary
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.deliver import Delivery
from tilegauge.tuning.final_build import FinalBuild
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import HELPS, profile_rounds, rule_times_ns


class Measurements:
    """Every build is checked before it is timed. What the budget has no room for is left out."""

    def __init__(self, search: Search, space: PlanSpace, delivery: Delivery) -> None:
        self.search, self.space, self.delivery = search, space, delivery
        self._verdicts: dict[Config, Verdict] = {}

    @property
    def closing_s(self) -> float:
        """The time that the delivery will need, beside that for building its winner."""
        return self.delivery.needs_s() - self.delivery.first_s

    def _checked(self, plans: Sequence[Plan]) -> dict[Config, Verdict]:
        """Returns the verdicts on the plans that pass. Each is compiled once."""
        self._verdicts |= {plan: built.verdict for plan, built in self.delivery.ready.items()}
        self._verdicts |= self.search.checked_apart([plan for plan in plans if plan not in self._verdicts])
        return {plan: self._verdicts[plan] for plan in plans if plan in self._verdicts}

    def binary(self, plan: Plan) -> Binary | None:
        verdict = self._checked([plan]).get(plan)
        return verdict.binary if verdict else None

    def rule_times_ns(self, plans: Sequence[Plan]) -> list[dict[str, float]]:
        """Profiles the plans in alternation. Returns each one's time for each rule, over all its places."""
        search, verdicts = self.search, self._checked(plans)
        profiles: dict[Config, list[dict[str, float]]] = {plan: [] for plan in plans}
        for _ in range(profile_rounds(search)):
            for plan, verdict in verdicts.items():
                profiles[plan].append(rule_times_ns(search, self.space, verdict))
        search.verifier.release_all_but([])
        times_ns = []
        for own in map(profiles.__getitem__, plans):
            rules = {rule for profile in own for rule in profile}
            times_ns.append({rule: median(one[rule] for one in own if rule in one) for rule in rules})
        return times_ns

    def improved(self, plan: Plan, deadline: float) -> Plan:
        """Tries neighbours of the plan's configurations, which have their precision, until a wave finds no faster."""
        best, seen = dict(plan.choices), set(plan.choices)
        wave_s = 2 * self.search.compile_s
        while (started := time.monotonic()) + wave_s < deadline:
            wave = [Plan.of(best)]
            for _ in range(self.search.jobs):
                moves = {rule: self.space.rules[rule].neighbours(config) for rule, config in best.items()}
                new = {rule: next((c for c in own if (rule, c) not in seen), best[rule]) for rule, own in moves.items()}
                seen.update(new.items())
                wave.append(Plan.of(new))
            times_ns, *rivals = self.rule_times_ns(wave)
            for rival, rival_ns in zip(wave[1:], rivals, strict=True):
                for rule, config in rival.choices:
                    if rule in rival_ns and HELPS * rival_ns[rule] < times_ns.get(rule, 0):
                        best[rule], times_ns[rule] = config, rival_ns[rule]
            if Plan.of(best) == wave[0]:
                break
            wave_s = time.monotonic() - started
        return Plan.of(best)

    def times_ns(self, plans: Sequence[Plan]) -> tuple[list[float | None], float | None]:
        """Times the plans in alternation, and the peer if one was asked for. Returns their medians, and the peer's."""
        verdicts = self._checked(plans)
        timings, peer = self.delivery.race(verdicts, next(iter(verdicts))) if verdicts else ({}, None)
        medians_ns = {plan: timing.median_ns for plan, timing in timings.items() if not timing.failure}
        if peer and (peer.failure or peer.is_crowded):  # a busy host slows a peer far more than it does IREE
            peer = None
        return list(map(medians_ns.get, plans)), peer.median_ns if peer else None


class Narrowing(Protocol):
    def choose(self, measurements: Measurements, floats: FinalBuild) -> Config:
        """Returns what to deliver in place of the best build in floats, should it turn out clearly faster."""

    def best_so_far(self) -> Config | None:
        """Returns the fastest build that has been confirmed, for a run that is interrupted."""

    def describe(self, row: TuneRow, delivered: Config, folder: Path) -> None:
        """Adds to the finished row, and to the folder's manifest."""

"""The strategy for a model: in-model selection.

A model's rules (its rewrites, and the schedules of IREE's own dispatches) do not disturb each other's code. So one
build tries another configuration of each hot rule at once, among its real neighbours and with the real weights, and a
profile gives each rule's own time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from statistics import median
from typing import Any

from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.contents import add_contents
from tilegauge.tuning.final_build import NOT_APPLIED
from tilegauge.tuning.search import Search
from tilegauge.tuning.strategy import Strategy

RECORD = "the parts"  # the name under which released stores hold the rules, beside the trials
_LEAST_SHARE = 0.005  # of the model's time; what a smaller rule could win, no timing would show
_MOST_MISSES, _MISSES_PER_JOB = 8, 4  # a rule is done after so many configurations in a row that lose to its best
# Where our rewrites for a CPU take this share of the time, the first build is close to the best.
_WELL_COVERED = 0.7
_PROFILE_ROUNDS, _PROFILE_NS = 3, 60_000_000
HELPS = 1.02  # times as fast as the rule's best so far
# The machine's speed moves from one profile to the next. The rules that a build leaves as they were show by how much.
_ONE_UNCHANGED_IN = 4
_ENOUGH_UNCHANGED = 0.1  # of the model's time

Choice = tuple[str, Config | None]  # a rule's name and its configuration; None leaves it to IREE


def profile_rounds(search: Search) -> int:
    """A model whose weights are in a file takes seconds to load, and so is profiled once, at length."""
    return 1 if search.scenario.program.weights_file else _PROFILE_ROUNDS


def rule_times_ns(search: Search, space: PlanSpace, verdict: Verdict) -> dict[str, float]:
    """Profiles a build, and returns the time that each rule takes in one call of the model."""
    assert verdict.binary
    profile = {dispatch.name: dispatch for dispatch in search.profile(verdict, _PROFILE_NS)}
    times_ns = {
        rule: sum(count * profile[name].median_ns for name, count in calls.items() if name in profile)
        for rule, calls in space.calls(verdict.binary, {name: one.calls for name, one in profile.items()}).items()
    }
    return {rule: time_ns for rule, time_ns in times_ns.items() if time_ns}


class InModelSelection(Strategy):
    def __init__(self, search: Search, space: PlanSpace, record: Mapping[str, Any]) -> None:
        """The search has been started. `record` is what an earlier run stored, if there was one."""
        super().__init__(search)
        self._space = space
        self._best: dict[str, Config] = {}
        self._sound: set[Choice] = set()  # were in a build that passed its check
        self._samples_ns: dict[Choice, list[float]] = defaultdict(list)  # as if the machine ran as it did at first
        self._suspects: list[dict[str, Config]] = []  # each holds a culprit, or may
        self._proposals = 0
        if search.first.verdict.binary:
            space.discover(search.first.verdict.binary)
        for dropped in record.get("dropped", ()):
            search.finals.drop(**dropped)
        for rule, knobs, samples_ns, is_best in record.get("choices", ()):
            with suppress(KeyError):
                config = knobs and space.rules[rule].restore(knobs)
                if samples_ns:
                    self._samples_ns[rule, config] = samples_ns
                self._sound.add((rule, config))
                if is_best:
                    self._best[rule] = config

    def wave_size(self) -> int:
        return self._search.jobs

    def is_repairing(self) -> bool:
        return bool(self._suspects)

    def starts_near_the_best(self) -> bool:
        return self._search.session.settings.on_cpu and self.share_rewritten() > _WELL_COVERED

    def share_rewritten(self) -> float:
        times_ns = self._best_times_ns()
        return sum(times_ns[rule] for rule in self._space.rewrites) / (sum(times_ns.values()) or 1)

    def leader(self) -> Config | None:
        self._choose()  # a final build may have dropped some choices
        return Plan.of(self._best)

    def _choose(self) -> None:
        """Gives each rule its fastest configuration that has not been dropped."""
        for rule in self._space.rules:
            rivals = {config: ns for config, ns in self.tried(rule).items() if not self._is_dropped(rule, config)}
            best = self._best.pop(rule, None)
            if rivals and HELPS * min(rivals.values()) < rivals.get(best, math.inf):
                best = min(rivals, key=rivals.__getitem__)
            if best and not self._is_dropped(rule, best):
                self._best[rule] = best

    def rule_ns(self, rule: str, config: Config | None) -> float:
        """Returns the rule's time in one call of the model, or 0 if it has not been profiled in that configuration."""
        return median(self._samples_ns.get((rule, config)) or [0])

    def tried(self, rule: str) -> dict[Config | None, float]:
        """Returns the times of the rule's configurations, in the order in which they were first profiled."""
        return {config: self.rule_ns(rule, config) for name, config in self._samples_ns if name == rule}

    def time_ns(self, config: Config) -> float:
        assert isinstance(config, Plan)
        chosen = dict(config.choices)
        return sum(self.rule_ns(rule, chosen.get(rule)) for rule in self._space.rules) or math.inf

    def _best_times_ns(self) -> dict[str, float]:
        return {rule: self.rule_ns(rule, self._best.get(rule)) for rule in self._space.rules}

    def _is_dropped(self, rule: str, config: Config | None) -> bool:
        return bool(self._search.finals.reason_against(rule, config))

    def propose(self, count: int) -> list[Config]:
        if self._suspects:
            groups, self._suspects = self._suspects[:count], self._suspects[count:]
            return [Plan.of({**self._best, **group}) for group in groups]
        untried = {rule: self._untried(rule) for rule in self._hot_rules()}
        plans: list[Config] = []
        while len(plans) < count and (waiting := [rule for rule, configs in untried.items() if configs]):
            self._proposals += 1
            if len(waiting) >= _ONE_UNCHANGED_IN - 1:
                waiting = [rule for at, rule in enumerate(waiting) if (at + self._proposals) % _ONE_UNCHANGED_IN]
            plans.append(Plan.of({**self._best, **{rule: untried[rule].pop(0) for rule in waiting}}))
        return [plan for plan in plans if plan not in self._search.tried]

    def _hot_rules(self) -> list[str]:
        """Returns the rules that are worth a search, the slowest first. A match that lost its rewrite is one."""
        times_ns = self._best_times_ns()
        hot = [rule for rule, time_ns in times_ns.items() if time_ns > _LEAST_SHARE * sum(times_ns.values())]
        lost = [rule for rule in self._space.rewrites if rule not in self._best]
        return sorted({*hot, *lost}, key=lambda rule: (-times_ns[rule], rule))

    def _untried(self, rule: str) -> list[Config]:
        """Returns seeds and the best's neighbours alternately, or nothing once this rule's search no longer pays."""
        choices, best, tried = self._space.rules[rule], self._best.get(rule), self.tried(rule)
        misses = list(reversed(tried)).index(best) if best in tried else 0
        if misses >= max(_MOST_MISSES, _MISSES_PER_JOB * self.wave_size()):
            return []
        configs = list(chain(*zip_longest(choices.seeds(), choices.neighbours(best) if best else ())))
        if losers := [config for config in tried if config and config != best]:
            configs += choices.neighbours(min(losers, key=tried.__getitem__))
        # Other sizes of a layout that failed would most likely fail too, and each failure costs several builds.
        refused = {config.layout for config in configs if config and self._is_dropped(rule, config)}
        pending = (choice for plan in self._search.pending if isinstance(plan, Plan) for choice in plan.choices)
        seen = {None, *(config for name, config in (*self._sound, *pending) if name == rule)}
        return [config for config in dict.fromkeys(configs) if config not in seen and config.layout not in refused]

    def observe(self, configs: Sequence[Config], deadline: float) -> None:
        search = self._search
        plans = [plan for plan in configs if isinstance(plan, Plan) and plan in search.verdicts]
        # Without rewrites, it is the default build whose dispatches are improved on.
        plans = [plan for plan in plans if plan.choices or plan == search.first.config]
        passed = [plan for plan in plans if search.verdicts[plan].binary]
        for plan in passed:
            self._accept(plan, search.verdicts[plan])
        for plan in plans:
            if plan not in passed:
                self._blame(plan, search.verdicts[plan])
        # An earlier run's samples hold the first build's. More of them would only let noise undo that run's choices.
        unprofiled = [plan for plan in passed if plan != search.first.config or not self._samples_ns]
        anchor = search.best_of_ours() or search.default
        if unprofiled and isinstance(anchor, Plan) and search.has_passed(anchor):
            self._profile(list(dict.fromkeys([anchor, *unprofiled])), deadline)
        self._choose()
        choices = [
            [rule, config and config.knobs(), samples_ns, (rule, config) in self._best.items()]
            for (rule, config), samples_ns in self._samples_ns.items()
        ]
        search.session.store.write(search.scope, RECORD, {"choices": choices, "dropped": search.finals.dropped})

    def _accept(self, plan: Plan, verdict: Verdict) -> None:
        assert verdict.binary
        self._space.discover(verdict.binary)
        idle = self._space.not_in_force(plan, verdict.binary)
        for rule, config in plan.choices:
            if rule in idle:
                self._search.finals.drop(rule, str(config), NOT_APPLIED)
                continue
            self._sound.add((rule, config))
            if rule in self._space.rewrites and not self.rule_ns(rule, config):
                self._best.setdefault(rule, config)

    def _blame(self, plan: Plan, verdict: Verdict) -> None:
        """Halves the configurations that may be at fault, until one stands alone. Only that one is dropped."""
        suspects = [choice for choice in plan.choices if choice not in self._sound]
        if not self._search.verifier.checked_against or not self._search.best():
            return  # no build works, so the fault is the model's own
        if len(suspects) == 1:
            ((rule, config),) = suspects
            self._search.finals.drop(rule, str(config), f"{verdict.status}: {verdict.reason}")
        elif suspects:
            self._suspects += [dict(suspects[: len(suspects) // 2]), dict(suspects[len(suspects) // 2 :])]

    def _profile(self, plans: Sequence[Plan], deadline: float) -> None:
        """Profiles the builds in alternation. The first is made of configurations whose times are known, if any are."""
        known_ns = {choice: median(samples_ns) for choice, samples_ns in self._samples_ns.items()}
        for _ in range(profile_rounds(self._search)):
            drift = 1.0
            for plan in plans:
                times_ns = self._profiled_ns(plan)
                unchanged = times_ns.keys() & known_ns.keys()
                unchanged_ns = sum(times_ns[choice] for choice in unchanged)
                if unchanged_ns > _ENOUGH_UNCHANGED * sum(times_ns.values()):
                    drift = unchanged_ns / sum(known_ns[choice] for choice in unchanged)
                for choice, time_ns in times_ns.items():
                    self._samples_ns[choice].append(round(time_ns / drift))
            if time.monotonic() > deadline:
                return

    def _profiled_ns(self, plan: Plan) -> dict[Choice, float]:
        chosen, times_ns = dict(plan.choices), rule_times_ns(self._search, self._space, self._search.verdicts[plan])
        in_force = [rule for rule in times_ns if rule not in chosen or (rule, chosen[rule]) in self._sound]
        return {(rule, chosen.get(rule)): times_ns[rule] for rule in in_force}

    def describe(self, row: TuneRow, config: Config, verdict: Verdict) -> None:
        assert isinstance(config, Plan)
        counts = {rule: sum(map(bool, self.tried(rule))) for rule in self._space.rules}
        add_contents(row, self._search, self._space, counts, config, verdict)

"""The strategy for a model: in-model selection.

A model's parts do not disturb each other's code, so one build tries another configuration of each hot part at once,
among its real neighbours and with the real weights. A profile then gives each part's own time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import DroppedRule
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.final_build import NOT_APPLIED
from tilegauge.tuning.nearby import propose
from tilegauge.tuning.search import Search

RECORD = "the parts"  # in the store, beside the trials
_LEAST_SHARE = 0.005  # of the model's time; what a smaller part could win, no timing would show
_PROFILE_ROUNDS = 3
_HELPS = 1.02  # times as fast as the part's best so far
# The machine's speed moves from one profile to the next. The parts that a build leaves as they were show by how much.
_ONE_UNCHANGED_IN = 3
_ENOUGH_UNCHANGED = 0.1  # of the model's time

Choice = tuple[str, Config | None]  # a part's name and its configuration; None leaves it to IREE


class InModelSelection:
    def __init__(self, search: Search, space: PlanSpace, record: Mapping[str, Any]) -> None:
        """The search has been started. `record` is what an earlier run stored, if there was one."""
        self._search, self._space = search, space
        self.dropped: list[DroppedRule] = list(record.get("dropped", ()))
        self._best: dict[str, Config] = {}
        self._sound: set[Choice] = set()  # were in a build that passed its check
        self._refused: set[tuple[str, str]] = {(part, layout) for part, layout in record.get("refused", ())}
        self._samples_ns: dict[Choice, list[float]] = defaultdict(list)  # as if the machine ran as it did at first
        self._suspects: list[dict[str, Config]] = []  # each holds a culprit, or may
        self._proposals = 0
        opening = search.verdicts.get(search.first or search.default)
        if opening and opening.binary:
            space.discover(opening.binary)
        for part, knobs, samples_ns, is_best in record.get("choices", ()):
            with suppress(KeyError):
                config = knobs and space.parts[part].restore(knobs)
                self._samples_ns[part, config] = samples_ns
                self._sound.add((part, config))
                if is_best:
                    self._best[part] = config

    @property
    def wave_size(self) -> int:
        return self._search.jobs

    @property
    def is_repairing(self) -> bool:
        return bool(self._suspects)

    def leader(self) -> Config | None:
        return Plan.of(self._best)

    def part_ns(self, part: str, config: Config | None) -> float | None:
        """Returns the part's time in one call of the model, if it has been profiled in that configuration."""
        samples_ns = self._samples_ns.get((part, config))
        return median(samples_ns) if samples_ns else None

    def time_ns(self, config: Config) -> float:
        assert isinstance(config, Plan)
        chosen = dict(config.choices)
        return sum(self.part_ns(part, chosen.get(part)) or 0 for part in self._space.parts) or math.inf

    def tried(self, part: str) -> dict[Config, float]:
        """Returns the part's configurations that have been profiled, with their times."""
        return {own: median(ns) for (name, own), ns in self._samples_ns.items() if name == part and own and ns}

    def propose(self, count: int) -> list[Config]:
        if self._suspects:
            groups, self._suspects = self._suspects[:count], self._suspects[count:]
            return [Plan.of({**self._best, **group}) for group in groups]
        untried = {part: self._untried(part, count) for part in self._hot_parts()}
        untried = {part: configs for part, configs in untried.items() if configs}
        plans: list[Config] = []
        while len(plans) < count and any(untried.values()):
            self._proposals += 1
            waiting = [part for part, configs in untried.items() if configs]
            if len(waiting) >= _ONE_UNCHANGED_IN:
                waiting = [part for at, part in enumerate(waiting) if (at + self._proposals) % _ONE_UNCHANGED_IN]
            plans.append(Plan.of({**self._best, **{part: untried[part].pop(0) for part in waiting}}))
        return [plan for plan in plans if plan not in self._search.tried]

    def _hot_parts(self) -> list[str]:
        """Returns the parts that are worth a search, the slowest first. A match that lost its rewrite is one."""
        times_ns = {part: self.part_ns(part, self._best.get(part)) or 0 for part in self._space.parts}
        hot = [part for part, time_ns in times_ns.items() if time_ns > _LEAST_SHARE * sum(times_ns.values())]
        lost = [part for part in self._space.rewrites if part not in self._best]
        return sorted({*hot, *lost}, key=lambda part: (-times_ns[part], part))

    def _untried(self, part: str, count: int) -> list[Config]:
        choices = self._space.parts[part]
        pending = (choice for plan in self._search.pending if isinstance(plan, Plan) for choice in plan.choices)
        seen = {config for name, config in (*self._sound, *pending) if name == part and config}
        configs = propose(choices, self.tried(part), seen, count + len(choices.seeds()))
        return [config for config in configs if (part, config.layout) not in self._refused][:count]

    def observe(self, configs: Sequence[Config], deadline: float) -> None:
        search = self._search
        plans = [plan for plan in configs if isinstance(plan, Plan) and plan in search.verdicts]
        # Without rewrites, it is the default build whose dispatches are improved on.
        plans = [plan for plan in plans if plan.choices or plan == (search.first or search.default)]
        passed = [plan for plan in plans if search.verdicts[plan].binary]
        for plan in passed:
            self._accept(plan, search.verdicts[plan])
        for plan in plans:
            if plan not in passed:
                self._blame(plan, search.verdicts[plan])
        anchor = search.best_of_ours() or search.default
        if passed and isinstance(anchor, Plan) and search.verdicts[anchor].binary:
            with search.budget.stage("profiling"):
                self._profile(list(dict.fromkeys([anchor, *passed])), deadline)
        self._choose()
        self._save()

    def _accept(self, plan: Plan, verdict: Verdict) -> None:
        assert verdict.binary
        self._space.discover(verdict.binary)
        idle = self._space.not_in_force(plan, verdict.binary)
        for part, config in plan.choices:
            if part in idle:
                self._drop(part, config, NOT_APPLIED)
                continue
            self._sound.add((part, config))
            if part in self._space.rewrites:
                self._best.setdefault(part, config)

    def _blame(self, plan: Plan, verdict: Verdict) -> None:
        """Halves the configurations that may be at fault, until one stands alone. Only that one is dropped."""
        suspects = [choice for choice in plan.choices if choice not in self._sound]
        if not self._search.verifier.checked_against or not self._search.best():
            return  # no build works, so the fault is the model's own
        if len(suspects) == 1:
            self._drop(*suspects[0], f"{verdict.status}: {verdict.reason}")
        elif suspects:
            self._suspects += [dict(suspects[: len(suspects) // 2]), dict(suspects[len(suspects) // 2 :])]

    def drop_rewrites(self, plan: Plan, faults: Mapping[str, str]) -> None:
        """Gives up those of the plan's rewrites that failed alone. Each part's next best takes its place."""
        for part, config in plan.choices:
            if part in faults:
                self._drop(part, config, faults[part])
        self._choose()
        self._save()

    def _drop(self, part: str, config: Config, reason: str) -> None:
        """Other sizes of the same layout would most likely fail too, and each failure costs several builds."""
        self._refused.add((part, config.layout))
        self._sound.discard((part, config))
        self._samples_ns.pop((part, config), None)
        if self._best.get(part) == config:
            del self._best[part]
        dropped: DroppedRule = {"rule": part, "config": str(config), "reason": reason}
        if dropped not in self.dropped:
            self.dropped.append(dropped)

    def _profile(self, plans: Sequence[Plan], deadline: float) -> None:
        """Profiles the builds in turns. The first is made of configurations whose times are known, if any are."""
        known_ns = {choice: median(samples_ns) for choice, samples_ns in self._samples_ns.items() if samples_ns}
        for _ in range(1 if self._search.scenario.program.weights_file else _PROFILE_ROUNDS):
            drift = 1.0
            for plan in plans:
                times_ns = self._part_times_ns(plan)
                unchanged = times_ns.keys() & known_ns.keys()
                unchanged_ns = sum(times_ns[choice] for choice in unchanged)
                if unchanged_ns > _ENOUGH_UNCHANGED * sum(times_ns.values()):
                    drift = unchanged_ns / sum(known_ns[choice] for choice in unchanged)
                for choice, time_ns in times_ns.items():
                    self._samples_ns[choice].append(round(time_ns / drift))
            if time.monotonic() > deadline:
                return

    def _part_times_ns(self, plan: Plan) -> dict[Choice, float]:
        verdict, chosen = self._search.verdicts[plan], dict(plan.choices)
        assert verdict.binary
        profile = {dispatch.name: dispatch for dispatch in self._search.verifier.profile(verdict)}
        times_ns: dict[Choice, float] = {}
        for part, calls in self._space.calls(verdict.binary, {name: d.calls for name, d in profile.items()}).items():
            time_ns = sum(count * profile[name].median_ns for name, count in calls.items() if name in profile)
            if time_ns and (part not in chosen or (part, chosen[part]) in self._sound):
                times_ns[part, chosen.get(part)] = time_ns
        return times_ns

    def _choose(self) -> None:
        for part in self._space.parts:
            rivals: dict[Config | None, float] = dict(self.tried(part).items())
            if own_ns := self.part_ns(part, None):
                rivals[None] = own_ns
            fastest = min(rivals, key=rivals.__getitem__, default=None)
            if rivals and _HELPS * rivals[fastest] < rivals.get(self._best.get(part), math.inf):
                self._best.pop(part, None)
                self._best |= {part: fastest} if fastest else {}

    def _save(self) -> None:
        best = set(self._best.items())
        choices = [
            [part, config and config.knobs(), self._samples_ns[part, config], (part, config) in best]
            for part, config in {*self._sound, *self._samples_ns}
        ]
        record = {"choices": choices, "refused": sorted(self._refused), "dropped": self.dropped}
        self._search.session.store.write(self._search.scope, RECORD, record)

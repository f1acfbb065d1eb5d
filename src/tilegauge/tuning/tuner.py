"""Tunes one problem, a kernel or a whole model: the first build, waves of candidates, and the delivery."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.core.settings import MODEL_TIMEOUT
from tilegauge.core.units import format_ns
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import outcome, problem_fields, unprepared_row, with_rates
from tilegauge.records.schema import TuneRow
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.budget import MODEL_BUDGET_S, Budget
from tilegauge.tuning.contents import add_contents
from tilegauge.tuning.deliver import Delivery
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.final_build import FinalBuilds
from tilegauge.tuning.manifest import add_manifest
from tilegauge.tuning.nearby import Nearby
from tilegauge.tuning.needed_flags import add_needed_flags
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import RECORD, InModelSelection
from tilegauge.tuning.session import Session
from tilegauge.tuning.strategy import Strategy

_SPENT = "seconds spent"  # a record of the store, beside the trials
_BLIND = "The check could not show a fault, so only the first build and stock flags were tried."
_PLAYOFF_SHARE = 0.08
_LONGEST_PLAYOFF_S = 10.0
# The search ends once so many waves in a row have together gained less than this.
_IDLE_WAVES, _LEAST_GAIN = 5, 0.01
# Sets of stock flags lie within about this factor of each other, so the rest are tried only if one comes that close.
_STOCK_SPREAD = 1.25


@dataclass(frozen=True)
class Tuned:
    row: TuneRow
    files: Path | None = None  # the winner's folder, which lasts until the run ends
    is_interrupted: bool = False


def tune_problem(session: Session, problem: Problem, budget: Budget, timeout: float | str | None) -> Tuned:
    """After Ctrl-C the outcome is the best so far. If there is none yet, the interrupt is raised again."""
    for_models = replace(session, settings=replace(session.settings, timeout=timeout or MODEL_TIMEOUT))
    with budget.stage("importing"):
        scenario = for_models.scenario(problem)
    if isinstance(scenario, Failure):
        return Tuned({**unprepared_row(problem, scenario), "default_median_ns": None, "speedup": None, "candidates": 0})
    if scenario.pace.by_dispatch:
        session, budget.default_s = for_models, MODEL_BUDGET_S
    with budget.stage("planning"):
        return Tuner(session, scenario, budget).run(problem.name)


class Tuner:
    def __init__(self, session: Session, scenario: Scenario, budget: Budget) -> None:
        self._session, self._scenario, self._budget = session, scenario, budget
        scope = session.scope("tune", scenario)
        if session.settings.fresh:
            session.store.forget(scope)
        self._records = session.store.read(scope)
        budget.earlier_s = self._records.pop(_SPENT, {"seconds": 0.0})["seconds"]
        self._finals = FinalBuilds(session, scenario, budget)
        self._search = Search(session, scenario, self._finals.space, scope, budget)
        self._finals.verifier = self._search.verifier
        self._delivery = Delivery(self._search, self._finals)
        self._strategy: Strategy = Nearby(self._search)
        self._resumed = 0

    def run(self, name: str) -> Tuned:
        search, budget = self._search, self._budget
        deadline = budget.started + 0.99 * budget.total_s
        try:
            self._start()
            stopped = self._refine()
            self._save_time(max(budget.earlier_s, budget.total_s))
            winner = self._delivery.choose(self._leader(), deadline)
        except KeyboardInterrupt:
            search.drop_upcoming()
            if search.best() is None:
                raise
            budget.best_so_far = "; delivering the best so far, and Ctrl-C again gives up"
            stopped, deadline = "It was interrupted.", 0
            winner = self._delivery.choose(search.best(), deadline)

        row: TuneRow = {**problem_fields(name, self._scenario), **outcome(search.verdicts[search.default])}
        row.update({"config": "default", "default_median_ns": None, "speedup": None, "stopped": stopped})
        if winner:
            row.pop("reproducer", None)
            row.pop("first_wrong_node", None)
            self._delivery.describe(winner, row, deadline)
            row.update(self._session.executor.provenance())
        if winner and isinstance(self._strategy, InModelSelection) and isinstance(search.space, PlanSpace):
            add_contents(row, search, search.space, self._strategy, winner)
        if winner:
            add_needed_flags(row, search, winner, deadline)
        if self._finals.dropped:
            row["dropped_rules"] = self._finals.dropped
        timed = search.verdicts.get(winner.config if winner else search.default)
        row.update(device_fields(self._session, self._scenario, timed.binary if timed else None, row))
        if self._scenario.pace.by_dispatch:
            row["budget_s"] = budget.total_s
        row["checked_against"] = search.verifier.checked_against
        if search.verifier.peer_reason and self._scenario.framework:
            row.update({"peer": self._scenario.framework.label, "peer_reason": search.verifier.peer_reason})
        trials = search.trials()
        row.update({"candidates": len(trials), "resumed_candidates": self._resumed, "trials": trials})
        row.update({"time_spent": budget.time_spent(), "elapsed_s": round(budget.elapsed_s, 2)})
        search.verifier.release_all_but([])
        binary = winner.verdict.binary if winner else None
        if binary:
            add_manifest(self._session, self._scenario, binary)
        return Tuned(with_rates(row), binary.folder if binary else None, is_interrupted=deadline == 0)

    def _start(self) -> None:
        search, parts = self._search, self._records.pop(RECORD, {})
        search.start()
        opening = list(search.verdicts)
        if self._scenario.pace.by_dispatch and isinstance(search.space, PlanSpace):
            self._strategy = InModelSelection(search, search.space, parts)
            self._finals.dropped = self._strategy.dropped  # one list, so that neither tries what the other dropped
        self._resumed = search.restore(self._records.values())
        self._learn([] if parts else opening, self._budget.end)

    def _learn(self, configs: list[Config], deadline: float) -> None:
        search = self._search
        search.rate_newcomers(deadline)
        self._strategy.observe(configs, deadline)
        search.release()
        self._save_time(min(self._budget.earlier_s + self._budget.elapsed_s, self._budget.total_s))
        if (best_ns := search.time_ns(search.best())) < math.inf:
            self._budget.best_so_far = f"; best of {len(search.ratings.of)} so far: {format_ns(best_ns)}"

    def _save_time(self, spent_s: float) -> None:
        self._session.store.write(self._search.scope, _SPENT, {"seconds": max(spent_s, self._budget.earlier_s)})

    def _refine(self) -> str:
        """Tries waves of candidates for as long as that pays, and returns why it stopped."""
        search, strategy, budget = self._search, self._strategy, self._budget
        playoff_s = 0.0 if self._scenario.pace.by_dispatch else min(_PLAYOFF_SHARE * budget.total_s, _LONGEST_PLAYOFF_S)
        pace_s = 1.2 * search.compile_s / search.jobs  # for each candidate
        leaders = [strategy.leader()]
        stopped = ""
        while not stopped:
            started, end = time.monotonic(), budget.end - self._delivery.needs_s()
            count = min(strategy.wave_size, int((end - playoff_s - started) / max(pace_s, 0.01)))
            if search.fails_alike():
                stopped = "Every build failed in the same way, so no more were tried."
            elif count < min(search.jobs, strategy.wave_size):
                stopped = self._out_of_budget(len(leaders) - 1, pace_s * strategy.wave_size)
            elif configs := list(search.upcoming) or self._wave(count):
                search.admit(configs, end + playoff_s / 4, partial(self._wave, count))
                self._learn(configs, end)
                pace_s = (time.monotonic() - started) / max(len(configs), search.jobs)
                leaders.append(strategy.leader())
                if self._has_converged(leaders):
                    stopped = (
                        f"More search no longer pays: {_IDLE_WAVES} waves in a row gained under {_LEAST_GAIN:.0%}."
                    )
            else:
                stopped = _BLIND if search.is_blind else "There was nothing left to try."
        search.drop_upcoming()
        if playoff_s:
            search.playoff(min(budget.end - self._delivery.needs_s(), time.monotonic() + 2 * playoff_s))
        return stopped

    def _out_of_budget(self, waves: int, wave_s: float) -> str:
        """Says what was not tried, and what budget would do."""
        search, budget = self._search, self._budget
        if waves > 1 or self._resumed:
            return "The budget ended the search, so a larger one may find more."
        has_ours = any(verdict.binary for config, verdict in search.verdicts.items() if config not in search.stock)
        untried = ["most tiles" if has_ours or not search.first else "the rewrites one by one"]
        untried += [f"the stock flags {config}" for config in search.stock if config not in search.tried][:1]
        enough_s = max(budget.total_s, budget.elapsed_s + self._delivery.needs_s()) + _IDLE_WAVES * wave_s
        return f"The budget ended before {' and '.join(untried)} were tried; --budget {enough_s:.0f}s would try them."

    def _wave(self, count: int) -> list[Config]:
        search = self._search
        stock = [config for config in search.stock if config not in search.tried and config not in search.pending]
        has_rival = any(config in search.ratings.of for config in search.stock[1:])
        if has_rival and search.time_ns(search.best_stock()) > _STOCK_SPREAD * search.time_ns(search.best()):
            stock = []
        if search.is_blind:
            return stock[:1]
        return [*stock[:1], *self._strategy.propose(count - len(stock[:1]))]

    def _has_converged(self, leaders: list[Config | None]) -> bool:
        earlier, now = leaders[max(0, len(leaders) - 1 - _IDLE_WAVES)], leaders[-1]
        if len(leaders) <= _IDLE_WAVES or not earlier or not now or self._strategy.is_repairing:
            return False
        return self._strategy.time_ns(earlier) < (1 + _LEAST_GAIN) * self._strategy.time_ns(now)

    def _leader(self) -> Config | None:
        """A model's best parts are put together only now, and are worth a build unless stock flags are far ahead."""
        search = self._search
        is_behind = search.time_ns(search.best_of_ours()) > _STOCK_SPREAD * search.time_ns(search.best_stock())
        if is_behind or not search.best():
            return search.best()
        strategy, leader = self._strategy, self._strategy.leader()
        while isinstance(strategy, InModelSelection) and isinstance(leader, Plan):
            if not (faults := self._finals.rewrite_check.faults(leader)):
                break
            strategy.drop_rewrites(leader, faults)
            leader = strategy.leader()
        return leader

"""Tunes one problem, a kernel or a whole model: the build that `build` delivers, waves of candidates, the delivery."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.core.settings import MODEL_TIMEOUT
from tilegauge.core.units import format_ns
from tilegauge.frontends.problems import Problem
from tilegauge.measure.rows import outcome, problem_fields, unprepared_row, with_rates
from tilegauge.measure.timing import STEADY_ROUNDS
from tilegauge.records.schema import TuneRow
from tilegauge.targets.plans import PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.deliver import Delivery, Winner
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.final_build import FinalBuilds
from tilegauge.tuning.manifest import add_manifest
from tilegauge.tuning.narrowing import Measurements, Narrowing
from tilegauge.tuning.needed_flags import add_needed_flags
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import RECORD, InModelSelection
from tilegauge.tuning.session import Session
from tilegauge.tuning.strategy import Strategy

_SPENT = "seconds spent"  # a record of the store, beside the trials
_BLIND = "The check could not show a fault, so only the first build and stock flags were tried."
# The search ends once so many waves in a row have together gained less than this.
_IDLE_WAVES, _LEAST_GAIN = 5, 0.01
# Without a budget, a run that starts near the best takes about so many stock compiles, unless a wave gains this much.
_STOCK_COMPILES, _SHORTEST_RUN_S, _LARGE_GAIN = 8.5, 15.0, 0.06
_CLOSING_SHARE = 0.08  # of the time up to the first checked build, which also grows with the model and the host's load
_NARROWING_SHARE = 0.75  # of the budget that the first build leaves, where precisions are to be chosen
_STOCK_SPREAD = 1.25  # where stock flags are this far ahead, a model's best rules are not worth putting together


@dataclass(frozen=True)
class Tuned:
    row: TuneRow
    files: Path | None = None  # the winner's folder, which lasts until the run ends
    is_interrupted: bool = False


def tune_problem(
    session: Session, problem: Problem, budget: Budget, timeout: float | str | None, narrowing: Narrowing | None = None
) -> Tuned:
    """After Ctrl-C the outcome is the best so far. If there is none yet, the interrupt is raised again."""
    for_models = replace(session, settings=replace(session.settings, timeout=timeout or MODEL_TIMEOUT))
    overrun = f"not even the first checked build fits in {budget.total_s:g} s; it will be delivered untimed"
    with budget.warning_at_the_end(f"{problem.name}: {overrun}"):
        with budget.stage("importing"):
            scenario = for_models.scenario(problem)
        if isinstance(scenario, Failure):
            row = unprepared_row(problem, scenario)
            return Tuned({**row, "default_median_ns": None, "speedup": None, "candidates": 0})
        session = for_models if scenario.pace.holds_weights else session
        budget.total_s, imported_s = budget.given_s or scenario.pace.budget_s, budget.elapsed_s
        with budget.stage("planning"):
            finals = FinalBuilds(session, scenario, budget)
            first = finals.first()
    budget.closing_s = _CLOSING_SHARE * budget.elapsed_s
    search = Search(session, scenario, finals, first, session.scope("tune", scenario), budget)
    with budget.stage("planning"):
        return Tuner(search, Delivery(search, budget.elapsed_s - imported_s), narrowing).run(problem.name)


class Tuner:
    def __init__(self, search: Search, delivery: Delivery, narrowing: Narrowing | None) -> None:
        self.search, self._delivery, self._budget, self._narrowing = search, delivery, search.budget, narrowing
        self._narrowing_s = _NARROWING_SHARE * search.budget.left_s if narrowing else 0.0
        self._imported_s = search.budget.elapsed_s - delivery.first_s
        if search.session.settings.fresh:
            search.session.store.forget(search.scope)
        self._records = search.session.store.read(search.scope)
        self._earlier = self._records.pop(_SPENT, {"seconds": 0.0})  # of the runs that this one carries on
        self._resumed, rules = 0, self._records.pop(RECORD, {})
        self._strategy = Strategy(search)
        if search.pace.by_dispatch and isinstance(search.space, PlanSpace):
            self._strategy = InModelSelection(search, search.space, rules)

    def run(self, name: str) -> Tuned:
        search, delivery, (first, checked) = self.search, self._delivery, self.search.first
        if checked.binary and self._budget.left_s < delivery.burst_s(checked.call_ns):
            stopped = f"The first checked build took {self._budget.elapsed_s:.1f} s, which left no time for more."
            search.take(first, checked)
            return self._outcome(name, Winner(first, checked), stopped)
        try:
            self._start()
            stopped = self._refine()
            self._save_time(is_finished=True)
            winner = delivery.choose(self._narrowed(self._leader()))
        except KeyboardInterrupt:
            search.drop_upcoming()
            self._budget.best_so_far = "; delivering the best so far, and Ctrl-C again gives up"
            stopped, delivery.is_hurried = "It was interrupted.", True
            narrow = self._narrowing.best_so_far() if self._narrowing else None
            if not (winner := delivery.choose(narrow or search.best() or first)):
                raise
        return self._outcome(name, winner, stopped)

    def _outcome(self, name: str, winner: Winner | None, stopped: str) -> Tuned:
        search, budget, session, scenario = self.search, self._budget, self.search.session, self.search.scenario
        row: TuneRow = {**problem_fields(name, scenario), "config": "default", "stopped": stopped}
        row.update({"default_median_ns": None, "speedup": None})
        if winner:
            self._delivery.describe(winner, row)
            row.update(session.executor.provenance())
            self._strategy.describe(row, winner.config, winner.verdict)
            if not self._delivery.is_hurried:
                add_needed_flags(row, search, winner)
        else:
            row.update(outcome(search.verdicts.get(search.default, search.first.verdict)))
        if search.finals.dropped:
            row["dropped_rules"] = search.finals.dropped
        timed = search.verdicts.get(winner.config if winner else search.default)
        row.update(device_fields(session, scenario, timed.binary if timed else None, row))
        row.update({"budget_s": budget.total_s, "checked_against": search.verifier.checked_against})
        if search.verifier.peer_reason and scenario.framework:
            row.update({"peer": scenario.framework.label, "peer_reason": search.verifier.peer_reason})
        trials = search.trials()
        row.update({"candidates": len(trials), "resumed_candidates": self._resumed, "trials": trials})
        search.verifier.release_all_but([])
        binary = winner.verdict.binary if winner else None
        if binary:
            add_manifest(session, scenario, binary)
        if self._narrowing and winner and binary and binary.folder:
            self._narrowing.describe(row, winner.config, binary.folder)
        row.update({"time_spent": budget.time_spent(), "elapsed_s": round(budget.elapsed_s, 2)})
        return Tuned(with_rates(row), binary.folder if binary else None, self._delivery.is_hurried)

    def _start(self) -> None:
        search = self.search
        deadline = self._budget.deadline - 2 * STEADY_ROUNDS * self._delivery.burst_s(search.first.verdict.call_ns)
        search.start(deadline)
        self._resumed = search.restore(self._records.values(), self._budget.deadline - self._delivery.needs_s())
        self._learn([search.first.config], self._search_end())

    def _search_end(self) -> float:
        """Earlier runs count, so a finished search goes straight to its final check."""
        is_finished = self._earlier.get("is_finished") and not self._budget.given_s
        earlier_s: float = math.inf if is_finished else self._earlier["seconds"]
        return self._budget.deadline - self._delivery.needs_s() - self._narrowing_s - earlier_s

    def _learn(self, configs: list[Config], deadline: float) -> None:
        search = self.search
        search.rate_newcomers(deadline)
        self._strategy.observe(configs, deadline)
        search.release()
        self._save_time(is_finished=False)
        if (best_ns := search.time_ns(search.best())) < math.inf:
            self._budget.best_so_far = f"; best of {len(search.ratings.of)} so far: {format_ns(best_ns)}"

    def _save_time(self, is_finished: bool) -> None:
        """A finished search has used up a budget that the user gave. Without one, any that is given may extend it."""
        budget, earlier_s = self._budget, self._earlier["seconds"]
        spent_s = min(math.inf if is_finished and budget.given_s else earlier_s + budget.elapsed_s, budget.total_s)
        record = {"seconds": max(spent_s, earlier_s), "is_finished": is_finished or self._earlier.get("is_finished")}
        self.search.session.store.write(self.search.scope, _SPENT, record)

    def _refine(self) -> str:
        """Tries waves of candidates for as long as that pays, and returns why it stopped."""
        search, strategy = self.search, self._strategy
        each_s = 1.2 * search.compile_s / search.jobs  # for a candidate
        leaders = [strategy.leader()]
        stopped = ""
        while not stopped:
            started, end = time.monotonic(), self._search_end()
            count = int(min(strategy.wave_size(), max(0, end - started) / max(each_s, 0.01)))
            if search.fails_alike():
                stopped = "Every build failed in the same way, so no more were tried."
            elif count < min(search.jobs, strategy.wave_size()):
                stopped = self._out_of_budget(len(leaders) - 1, each_s * strategy.wave_size())
            elif configs := list(search.upcoming) or self._wave(count):
                search.admit(configs, end, partial(self._wave, count))
                self._learn(configs, end)
                each_s = (time.monotonic() - started) / max(len(configs), search.jobs)
                leaders.append(strategy.leader())
                stopped = self._converged(leaders, time.monotonic() - started)
            else:
                stopped = _BLIND if search.is_blind else "There was nothing left to try."
        search.drop_upcoming()
        return stopped

    def _out_of_budget(self, waves: int, wave_s: float) -> str:
        """Says what was not tried, and what budget would do."""
        search, budget = self.search, self._budget
        if self._earlier.get("is_finished") and not waves:
            return "An earlier run finished this search; a larger --budget extends it."
        if waves > 1 or self._resumed:
            return "The budget ended the search, so a larger one may find more."
        stock = next((config for config in search.stock if config not in search.tried), None)
        untried = ["most tiles"]
        if stock:
            untried.append("IREE's default" if stock == search.default else f"the stock flags {stock}")
        enough_s = max(budget.total_s, budget.elapsed_s + self._delivery.needs_s()) + _IDLE_WAVES * wave_s
        return f"The budget ended before {' and '.join(untried)} were tried; --budget {enough_s:.0f}s would try them."

    def _wave(self, count: int) -> list[Config]:
        search = self.search
        stock = [config for config in search.stock if config not in search.tried and config not in search.pending]
        if any(config in search.ratings.of for config in search.stock[1:]):
            # Other flags may speed up what we leave to IREE by any factor, but not what we rewrite.
            least_ns = self._strategy.share_rewritten() * search.time_ns(search.best_stock())
            stock = stock if least_ns <= search.pace.stock_margin * search.time_ns(search.best()) else []
        if search.is_blind:
            return stock[:1]
        return [*stock[:1], *self._strategy.propose(count - len(stock[:1]))]

    def _converged(self, leaders: list[Config | None], wave_s: float) -> str:
        """Says so if more waves are not worth their time. `leaders` are those before the first wave and after each."""
        search, strategy, budget = self.search, self._strategy, self._budget

        def gained_under(share: float, waves: int) -> bool:
            earlier, now = leaders[-1 - waves], leaders[-1]
            return bool(earlier and now and strategy.time_ns(earlier) < (1 + share) * strategy.time_ns(now))

        if strategy.is_repairing():
            return ""
        if len(leaders) > _IDLE_WAVES and gained_under(_LEAST_GAIN, _IDLE_WAVES):
            return f"More search no longer pays: {_IDLE_WAVES} waves in a row gained under {_LEAST_GAIN:.0%}."
        if budget.given_s or not strategy.starts_near_the_best() or not gained_under(_LARGE_GAIN, 1):
            return ""
        default = search.verdicts[search.default].binary if search.default in search.verdicts else None
        stock_s = self._imported_s / 2 + (default.compile_s if default else search.compile_s)  # ours imports slower
        if budget.elapsed_s + wave_s + self._delivery.needs_s() < max(_SHORTEST_RUN_S, _STOCK_COMPILES * stock_s):
            return ""
        return "More search seldom pays, since the first build is near the best; --budget buys a longer one."

    def _leader(self) -> Config | None:
        """A model's best rules are put together only now. Where one of them fails, its next best takes its place."""
        search = self.search
        is_behind = search.time_ns(search.best_of_ours()) > _STOCK_SPREAD * search.time_ns(search.best_stock())
        if is_behind or not search.best():
            return search.best() or search.first.config
        tried, leader = None, self._strategy.leader()
        while leader and leader != tried and self._delivery.built(leader):
            tried, leader = leader, self._strategy.leader()
        return leader

    def _narrowed(self, leader: Config | None) -> Config | None:
        """Returns the build with cheaper precisions, if those were asked for. It will have to beat the leader."""
        search, delivery = self.search, self._delivery
        if not (self._narrowing and leader and isinstance(search.space, PlanSpace)):
            return leader
        floats = delivery.built(leader) or search.first
        if not floats.verdict.binary:
            return leader
        delivery.floats = floats.config
        search.verdicts.setdefault(floats.config, floats.verdict)
        with self._budget.until(self._budget.deadline):
            return self._narrowing.choose(Measurements(search, search.space, delivery), floats)
        return floats.config

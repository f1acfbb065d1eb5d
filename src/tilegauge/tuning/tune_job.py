"""One problem's budget: the search, a playoff, and the final check of what is delivered."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import MODEL_TIMEOUT
from tilegauge.core.units import format_ns
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import problem_fields, unprepared_row, with_rates
from tilegauge.records.result import Row
from tilegauge.tuning.deliver import NO_GAIN, Delivery
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.model.job import SPENT, ModelJob
from tilegauge.tuning.search import Search
from tilegauge.tuning.session import Session

KERNEL_BUDGET_S, _MODEL_BUDGET_S = 30.0, 300.0
_PLAYOFF_SHARE = 0.08
_LONGEST_PLAYOFF_S = 10.0


@dataclass(frozen=True)
class TuneRequest:
    budget_s: float | None
    timeout: float | str | None


class TuneJob:
    def __init__(
        self,
        session: Session,
        problem: Problem,
        started: float,
        request: TuneRequest,
        listener: Listener | None,
        number: int,
        total: int,
    ) -> None:
        self._session, self._problem, self._listener = session, problem, listener
        self._started, self._request, self._number, self._total = started, request, number, total
        self._budget_s = request.budget_s or KERNEL_BUDGET_S
        self._search: Search | None = None

    def _tell(self, activity: str) -> None:
        if not self._listener:
            return
        if self._search and (best := self._search.best()) in self._search.ratings.of:
            ratings = self._search.ratings.of
            activity += f"; best of {len(ratings)}: {format_ns(ratings[best].time_ns)}"
        spent = min(1.0, (time.monotonic() - self._started) / self._budget_s)
        self._listener(Progress(self._problem.name, activity, self._number + spent, self._total))

    def run(self, folder: Path | None) -> Iterator[Row]:
        """Yields the problem's row. After Ctrl-C that is the best so far, and the interrupt is raised again."""
        problem, request = self._problem, self._request
        self._tell("preparing")
        patient = replace(
            self._session, settings=replace(self._session.settings, timeout=request.timeout or MODEL_TIMEOUT)
        )
        if isinstance(scenario := patient.scenario(problem), Failure):
            yield unprepared_row(problem, scenario) | NO_GAIN | {"candidates": 0}
        elif scenario.is_model:
            self._budget_s = request.budget_s or _MODEL_BUDGET_S
            yield from ModelJob(patient, scenario, self._started, self._budget_s, self._tell).run(problem.name, folder)
        else:
            yield from self._kernel(scenario, folder)

    def _kernel(self, scenario: Scenario, folder: Path | None) -> Iterator[Row]:
        session, store = self._session, self._session.store
        scope = session.scope("tune", scenario)
        if session.settings.fresh:
            store.forget(scope)
        records = store.read(scope)
        spent_before_s = records.pop(SPENT, {"seconds": 0.0})["seconds"]
        search = self._search = Search(session, scenario, scope, self._budget_s, self._tell)
        search.restore(records.values())
        resumed = len(search.trials())

        # Earlier runs count towards the budget, so a finished search goes straight to its final check.
        end = self._started + self._budget_s - spent_before_s
        delivery, interrupted = Delivery(session, search, self._budget_s), False
        try:
            search.start()
            playoff_s = min(_PLAYOFF_SHARE * self._budget_s, _LONGEST_PLAYOFF_S)
            while search.wave(end - delivery.needs_s() - playoff_s, end - delivery.needs_s() + playoff_s / 4):
                store.write(scope, SPENT, {"seconds": spent_before_s + time.monotonic() - self._started})
            search.playoff(min(end - delivery.needs_s(), time.monotonic() + 2 * playoff_s))
            store.write(scope, SPENT, {"seconds": max(spent_before_s, self._budget_s)})
            self._tell("checking the winner")
            winner = delivery.deliver(folder, self._started + 0.99 * self._budget_s)
        except KeyboardInterrupt:
            if search.best() is None:
                raise
            self._tell("delivering the best so far; Ctrl-C again gives up")
            winner, interrupted = delivery.deliver(folder, deadline=0), True
        row = problem_fields(self._problem.name, scenario) | winner
        if verdict := search.verdicts.get(search.space.restore(row["knobs"]) if "knobs" in row else search.default):  # type: ignore[arg-type]
            row |= device_fields(session, scenario, search.verifier, verdict.binary, row)  # type: ignore[arg-type]
        trials = search.trials()
        row |= {"candidates": len(trials), "resumed_candidates": resumed, "trials": trials}
        yield with_rates(row | {"elapsed_s": round(time.monotonic() - self._started, 2)})  # type: ignore[type-var]
        if interrupted:
            raise KeyboardInterrupt

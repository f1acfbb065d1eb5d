"""Searches for the fastest build of each problem within a budget, and delivers it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilegauge.core.build import Binary, Failure
from tilegauge.core.digest import file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.result import Interrupted, Result, Row
from tilegauge.core.settings import Settings, parse_seconds
from tilegauge.core.space import Config
from tilegauge.core.stats import Estimate
from tilegauge.core.units import format_ns
from tilegauge.engine import hostlock
from tilegauge.engine.evaluate import REPEAT_FLAG, Verdict, repeats_dispatches
from tilegauge.engine.timing import STEADY_ROUNDS, TURN_NS, alternate, until
from tilegauge.toolchain.install import compile_failure
from tilegauge.toolchain.process import run
from tilegauge.toolchain.recipe import MODULE, write_recipe
from tilegauge.toolchain.spec import SPEC_FLAG
from tilegauge.workflows.problems import Problem, Problems, gather
from tilegauge.workflows.rows import outcome, peer_fields, problem_fields, ratio_fields, unprepared_row, with_rates
from tilegauge.workflows.search import Search
from tilegauge.workflows.session import Session, open_session

RESULT_FILE = "result.json"
_SPENT = "seconds spent"  # a record of the store, beside the trials
_PLAYOFF_SHARE = 0.08
_FINAL_SHARE = 0.05
_LONGEST_FINAL_S = 5.0
_FINAL_ROUNDS = 10
# The whole interval must lie above this, or the default is delivered.
_CLEARLY_FASTER = 1.01


def tune(
    problems: Problems,
    *,
    budget: float | str = "30s",
    output: str | os.PathLike[str] | None = None,
    filter: str | None = None,
    on_progress: Listener | None = None,
    **options: Any,
) -> Result:
    """Gives a row for each problem, with the winner timed afresh against IREE's default.

    `budget` is the wall time for each problem, in seconds or as `30s` or `10m`. The folder `output` gets the result
    and, for each problem, all that stock iree-compile needs to rebuild the winner. The rest is as for `bench`.
    """
    started = time.monotonic()
    settings, budget_s = Settings.of(options), parse_seconds(budget, "budget")
    if repeats_dispatches(settings.compile_flags) or any(flag.startswith(SPEC_FLAG) for flag in settings.compile_flags):
        raise TilegaugeError(
            f"tune writes its own spec and checks every answer, so takes no {SPEC_FLAG} or {REPEAT_FLAG}"
        )
    gathered = gather(problems, filter, settings, runs=True)
    folder = None if output is None else make_folder(Path(output))
    with open_session(settings) as session:
        done: list[Row] = []

        def rows() -> Iterator[Row]:
            nonlocal started
            for number, (problem, name) in enumerate(zip(gathered, _folder_names(gathered), strict=True)):
                job = _Job(session, problem, started, budget_s, on_progress, number, len(gathered))
                for row in job.run(folder and folder / name):
                    done.append(row)
                    # Saved as each problem ends, so that a run which is killed still describes its folder.
                    _save(folder, session.collect("tune", done, budget_s=budget_s), finished=len(done) == len(gathered))
                    yield row
                started = time.monotonic()

        try:
            return session.collect("tune", rows(), budget_s=budget_s)
        except Interrupted as stop:
            if stop.result.results:
                _save(folder, stop.result, finished=False)
            raise


def _save(folder: Path | None, result: Result, finished: bool) -> None:
    if folder:
        write_whole(folder / RESULT_FILE, replace(result, interrupted=not finished).to_json())


def _folder_names(problems: Sequence[Problem]) -> Iterator[str]:
    """A name is the user's text: it must not lead out of the folder, or onto another's, on any file system."""
    taken = {RESULT_FILE}
    for problem in problems:
        safe = re.sub(r"[^\w .,+=@()-]", "_", problem.name).encode()[:200].decode(errors="ignore")
        name = stem = re.sub(r"^[.-]|[. ]$", "_", safe)
        number = 1
        while name.casefold() in taken:
            name = f"{stem}_{(number := number + 1)}"
        taken.add(name.casefold())
        yield name


class _Job:
    """One problem's budget: the search, a playoff, and the final check of what is delivered."""

    def __init__(
        self,
        session: Session,
        problem: Problem,
        started: float,
        budget_s: float,
        listener: Listener | None,
        number: int,
        total: int,
    ) -> None:
        self._session, self._problem, self._listener = session, problem, listener
        self._started, self._budget_s, self._number, self._total = started, budget_s, number, total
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
        session, store = self._session, self._session.store
        self._tell("preparing")
        workload = session.workload(self._problem)
        if isinstance(workload, Failure):
            yield unprepared_row(self._problem, workload) | {
                "default_median_ns": None,
                "speedup": None,
                "candidates": 0,
            }
            return
        scope = session.scope("tune", workload)
        if session.settings.fresh:
            store.forget(scope)
        records = store.read(scope)
        spent_before_s = records.pop(_SPENT, {"seconds": 0.0})["seconds"]
        search = self._search = Search(session, workload, scope, self._tell)
        search.restore(list(records.values()))
        resumed = len(search.trials())

        # Earlier runs count towards the budget, so a finished search goes straight to its final check.
        end = self._started + self._budget_s - spent_before_s
        interrupted = False
        try:
            search.start(self._started + self._budget_s)
            playoff_s = min(_PLAYOFF_SHARE * self._budget_s, 2 * _LONGEST_FINAL_S)
            while search.wave(end - self._closing_s(search) - playoff_s):
                store.write(scope, _SPENT, {"seconds": spent_before_s + time.monotonic() - self._started})
            search.playoff(min(end - self._closing_s(search), time.monotonic() + 2 * playoff_s))
            store.write(scope, _SPENT, {"seconds": max(spent_before_s, self._budget_s)})
        except KeyboardInterrupt:
            if search.best() is None:
                raise
            interrupted = True
        row = problem_fields(self._problem.name, workload) | self._conclude(search, folder, hurry=interrupted)
        trials = search.trials()
        row |= {"candidates": len(trials), "resumed_candidates": resumed, "trials": trials}
        yield with_rates(row | {"elapsed_s": round(time.monotonic() - self._started, 2)})
        if interrupted:
            raise KeyboardInterrupt

    def _final_s(self, search: Search) -> float:
        turns_ns = [search.verdicts[config].call_ns for config in (search.default, search.best()) if config]
        round_s = (
            sum(max(call_ns, 2 * TURN_NS) for call_ns in turns_ns) / 1e9 * (2 if self._session.settings.peer else 1)
        )
        return max(
            min(_FINAL_SHARE * self._budget_s, _LONGEST_FINAL_S), min(_FINAL_ROUNDS * round_s, 0.3 * self._budget_s)
        )

    def _closing_s(self, search: Search) -> float:
        """The time to set aside for rebuilding the winner, checking it and timing it."""
        return max(1.5 * search.compile_s, min(2.0, 0.1 * self._budget_s)) + self._final_s(search)

    def _conclude(self, search: Search, folder: Path | None, hurry: bool) -> Row:
        self._tell("checking the winner")
        with self._session.cache.scratch() as scratch:
            while config := search.best():
                row = self._check(search, config, scratch / str(len(list(scratch.iterdir()))), folder, hurry)
                if row:
                    return row
        failed = outcome(search.verdicts[search.default])
        return {"config": str(search.default), **failed, "default_median_ns": None, "speedup": None}

    def _rebuilt(self, search: Search, config: Config, recipe: Path) -> Verdict:
        """Builds the recipe with the very command that the user will run, and checks that binary."""
        session, build = self._session, search.space.build(config)
        with hostlock.busy():
            command = [session.compiler.toolchain.compiler, *write_recipe(build, recipe)]
            failure = compile_failure(run(command, session.settings.timeout_s, cwd=recipe))
        binary = failure or Binary(recipe / MODULE, build.function, file_digest(recipe / MODULE))
        verdict = search.evaluator.judge(build, binary, session.settings.timeout_s)
        was = search.verdicts[config]
        # The default build cannot vouch for itself.
        return replace(verdict, status=was.status, reason=was.reason) if verdict.binary else verdict

    def _check(self, search: Search, config: Config, recipe: Path, folder: Path | None, hurry: bool) -> Row | None:
        """The row of a winner that stands up; None after striking one that does not."""
        session, evaluator = self._session, search.evaluator
        verdict = self._rebuilt(search, config, recipe)
        if not verdict.binary:
            search.reject(config, verdict)
            return None
        timing, peer = evaluator.timing(verdict), evaluator.peer_timing()
        default = search.verdicts[search.default]
        base = evaluator.timing(default) if default.binary and config != search.default else None
        now = time.monotonic()
        deadline = now if hurry else min(now + 1.5 * self._final_s(search), self._started + 0.99 * self._budget_s)
        alternate(
            session.device,
            [t for t in (timing, base, peer) if t],
            until(deadline, STEADY_ROUNDS),
            session.settings.timeout_s,
        )
        if timing.failure:
            search.reject(config, Verdict(timing.failure.status, timing.failure.reason))
            return None

        gain: Row = {"default_median_ns": None, "speedup": None}
        if base and not base.failure:
            speedup = timing.speed_against(base)
            gain = {"default_median_ns": base.median_ns, **ratio_fields("speedup", speedup)}
            if speedup.low <= _CLEARLY_FASTER:
                fallback = self._rebuilt(search, search.default, recipe / "default")
                if fallback.binary:
                    config, verdict, timing, recipe = search.default, fallback, base, recipe / "default"
        row = {"config": str(config), "knobs": config.knobs(), **outcome(verdict, timing)}
        if config == search.default:
            gain = {"default_median_ns": row["median_ns"], **ratio_fields("speedup", Estimate(1.0, 1.0, 1.0))}
        if folder:
            _deliver(recipe, folder)
            row["folder"] = folder.name
        return row | gain | peer_fields(timing, peer)


def _deliver(recipe: Path, folder: Path) -> None:
    """Replaces our own files, and leaves alone whatever else the user keeps there."""
    make_folder(folder)
    for file in sorted(recipe.iterdir()):
        if file.is_file():
            write_whole(folder / file.name, read_whole(file))

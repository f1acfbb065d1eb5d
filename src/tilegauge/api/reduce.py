"""Cuts a failed compile, a crash, a wrong answer or a regression down to a small reproducer that needs only IREE."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from tilegauge.api.comparing.sides import Side
from tilegauge.api.options import Listener, ReduceOptions, refuse_unknown, report_progress
from tilegauge.api.reducing import handover
from tilegauge.api.reducing.first_fault import FirstFault, Found
from tilegauge.api.reducing.reduction import Reduction
from tilegauge.api.reducing.steps import steps_for, user_flags
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.overwrite import OwnedFolder
from tilegauge.core.settings import Settings, from_options
from tilegauge.core.units import parse_seconds, parse_share
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem
from tilegauge.records.result import Result
from tilegauge.records.schema import ReduceRow, untimed
from tilegauge.runtime.reproducer import BUILT_FILES, FILES
from tilegauge.tuning.budget import OutOfTime
from tilegauge.tuning.session import open_session, recorded_settings

BUDGET = "5m"
# A candidate that hangs, when the fault is no hang, is given up after this many times what the whole program took.
_PATIENCE, _LEAST_PATIENCE_S = 3, 30


def reduce(
    model: str | os.PathLike[str] | Problem,
    *,
    output: str | os.PathLike[str],
    budget: float | str = BUDGET,
    threshold: float | str = "5%",
    on_progress: Listener | None = None,
    **options: Unpack[ReduceOptions],
) -> Result[ReduceRow]:
    """Writes the fewest ops and flags and the smallest sizes that fail as `model` does into the folder `output`.

    `model` is a source file or a generated op. With `flags_b`, `iree_b` or the like, B is held to A as in `compare`,
    and is also at fault if it is slower past `threshold`. The one row has no `fault` if nothing fails, and nothing is
    written then. After `budget`, and on Ctrl-C, the smallest program so far is written.
    """
    refuse_unknown("reduce", options, ReduceOptions)
    if isinstance(model, str | os.PathLike):
        require_source(Path(model))
        model = from_options(Mlir, {**options, "path": model})
    request = ReduceRequest(
        model, Path(output), options, parse_share(threshold, "threshold"), parse_seconds(budget, "budget")
    )
    return _Run(request, on_progress).result()


def check_reproducible(problem: Problem, output: Path) -> OwnedFolder:
    """Raises TilegaugeError unless the problem has a source, and its reproducer may be written to `output`."""
    if isinstance(problem, Mlir):
        if problem.is_delivered or problem.source.suffix.lower() == ".vmfb":
            raise TilegaugeError(f"{problem.name} is compiled already; a reproducer needs its source")
        if problem.source.resolve().parent == output.resolve():
            raise TilegaugeError(f"{output} holds the model itself; write the reproducer to another folder")
    return OwnedFolder(output, "reduce", FILES, [problem.source] if isinstance(problem, Mlir) else [], BUILT_FILES)


@dataclass(frozen=True)
class ReduceRequest:
    """What to reduce. The default budget is for another verb, which has compared the two sides in `options`."""

    problem: Problem
    output: Path
    options: Mapping[str, Any]
    threshold: float = 0.05
    budget_s: float = 60
    ratio: float | None = None  # B's time over A's, if B is slower
    problem_a: Problem | None = None  # A's source, if it has another
    notes: Sequence[str] = ()  # paragraphs for the report


def reproduce(request: ReduceRequest, listener: Listener | None = None) -> ReduceRow:
    return _Run(request, listener).result().results[0]


class _Run:
    def __init__(self, request: ReduceRequest, listener: Listener | None) -> None:
        self._request, self._listener = request, listener
        self._folder = check_reproducible(request.problem, request.output)
        self._activity, self._started, self._is_interrupted = "looking for the fault", time.monotonic(), False

    def _report(self) -> None:
        done = min(1.0, (time.monotonic() - self._started) / self._request.budget_s)
        report_progress(self._listener, self._request.problem.name, self._activity, done)

    def result(self) -> Result[ReduceRow]:
        request, settings = self._request, Settings.for_models(self._request.options)
        sides = Side.pair(request.options)
        with open_session(settings, runs=False) as session, session.compiler.cache.scratch() as scratch:
            with ExitStack() as stack:
                search = FirstFault(session, sides, stack, scratch, request.threshold, self._report)
                if found := search.find(request.problem, request.problem_a, request.ratio):
                    row = self._reduced(Reduction(search.trials, found.candidate, found.fault), found, search.notes)
                else:
                    reason = ". ".join(search.notes)
                    verdict = untimed("compiled" if search.notes else "ok", reason)
                    row = {"name": request.problem.name, **verdict, "compiles": search.trials.compiles}
            machine = session.machine | {"iree_compiler": search.trials.b.toolchain.version}
        recorded = recorded_settings(settings) | {"budget_s": request.budget_s}
        return Result("reduce", machine, recorded, [row], self._is_interrupted).unless_interrupted()

    def _reduced(self, reduction: Reduction, found: Found, notes: Sequence[str]) -> ReduceRow:
        request, trials, base_flags = self._request, reduction.trials, user_flags(reduction)
        spent_s = time.monotonic() - self._started
        if found.fault.kind != "timed_out":
            trials.limit_s = min(trials.limit_s, max(_LEAST_PATIENCE_S, _PATIENCE * spent_s))
        # Finding the fault may have taken the whole budget, and the first guess is the one that pays most.
        trials.deadline = time.monotonic() + max(request.budget_s - spent_s, request.budget_s / 2)
        is_finished, located, files, dispatches = False, None, dict[str, str](), list[str]()
        try:
            is_finished = self._run_steps(reduction)
            self._activity, trials.deadline, located = "writing the reproducer", math.inf, reduction.best
            handover.make_fit_to_share(reduction)
            files, dispatches = handover.listings(trials, reduction.best)
        except KeyboardInterrupt:
            self._is_interrupted = True
        # Locations have stayed if the fault needs them, which no regression does, or if there was no time to tell.
        needs_none = self._is_interrupted or found.fault.kind == "slower"
        best = handover.without_locations(reduction.best) if needs_none else reduction.best
        # After the semicolon come values of the user's.
        first = found.fault.reason.partition(";")[0]
        original = f"In the original, {first}." if found.fault.case and first != reduction.fault.reason else ""
        reproducer = handover.reproducer_of(reduction, best, files, [original, *notes, *request.notes])
        with self._folder.writing() as folder:
            reproducer.write(folder)
        row = handover.row_of(
            request.problem.name, found, located or reduction.best, reproducer, dispatches, trials.compiles
        )
        row["reproducer"], row["finished"] = str(request.output), is_finished and not self._is_interrupted
        row["base_flags"], row["flags"] = base_flags, [flag for flag in user_flags(reduction) if flag in base_flags]
        return row

    def _run_steps(self, reduction: Reduction) -> bool:
        """Repeats the steps until none of them gains. Returns False if the budget ends that."""
        with suppress(OutOfTime):
            before = None
            while reduction.best is not before:
                before = reduction.best
                for activity, step in steps_for(reduction).items():
                    self._activity = activity
                    step(reduction)
            return True
        return False

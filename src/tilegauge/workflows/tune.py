"""Searches for the fastest build of each problem within a budget, and delivers it."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilegauge.core.build import Failure
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, make_folder, write_whole
from tilegauge.core.problem import Workload
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.result import Interrupted, Result, Row, load
from tilegauge.core.settings import Settings, split_command
from tilegauge.core.units import format_ns, parse_seconds
from tilegauge.engine.runner import Runtime
from tilegauge.ops.mlir_file import Mlir
from tilegauge.toolchain.repeats import REPEAT_FLAG, repeats_dispatches
from tilegauge.toolchain.spec import LIBRARY_FLAG, SPEC_FLAG
from tilegauge.workflows.call import parameter_file
from tilegauge.workflows.cluster_session import open_sessions
from tilegauge.workflows.deliver import NO_GAIN, Delivery
from tilegauge.workflows.device_rows import device_fields
from tilegauge.workflows.lanes import in_lanes
from tilegauge.workflows.model.job import SPENT, ModelJob
from tilegauge.workflows.model.subject import Answers, Subject, of_mlir, of_onnx
from tilegauge.workflows.problems import MODEL_TIMEOUT, Problem, Problems, gather
from tilegauge.workflows.rows import problem_fields, unprepared_row, with_rates
from tilegauge.workflows.search import Search
from tilegauge.workflows.session import Session

_KERNEL_BUDGET_S, _MODEL_BUDGET_S = 30.0, 300.0
_FILE_OPTIONS = ("function", "inputs", "expected_outputs", "rtol", "atol")
_PLAYOFF_SHARE = 0.08
_LONGEST_PLAYOFF_S = 10.0


def tune(
    problems: Problems,
    *,
    budget: float | str | None = None,
    output: str | os.PathLike[str] | None = None,
    filter: str | None = None,
    dims: Mapping[str, int] | None = None,
    parameters: Sequence[str | os.PathLike[str]] | None = None,
    on_progress: Listener | None = None,
    **options: Any,
) -> Result:
    """Gives a row for each problem, with the winner timed afresh against IREE's default.

    `budget` is the wall time for each problem, in seconds or as `30s` or `10m`; by default 30s for a kernel and 5m for
    a model. The folder `output` gets the result and, for each problem, all that stock iree-compile needs to rebuild
    the winner. `dims` and `parameters` are as for `profile`, and so are `function`, `inputs`, `expected_outputs`,
    `rtol` and `atol`, which go to each model file. The rest is as for `bench`.
    """
    started = time.monotonic()
    of_files = {name: value for name in _FILE_OPTIONS if (value := options.pop(name, None)) is not None}
    settings, given_s = Settings.of(options), None if budget is None else parse_seconds(budget, "budget")
    if settings.target == "torq":
        raise TilegaugeError("Torq's compiler takes no tile sizes, so there is nothing to tune; use `bench`")
    has_spec = any(flag.startswith((SPEC_FLAG, LIBRARY_FLAG)) for flag in settings.compile_flags)
    if repeats_dispatches(settings.compile_flags) or has_spec:
        raise TilegaugeError(
            f"tune writes its own spec and checks every answer, so takes no {SPEC_FLAG} or {REPEAT_FLAG}"
        )
    gathered = gather(problems, filter, settings, runs=True, models=True)
    gathered = [replace(problem, **of_files) if isinstance(problem, Mlir) else problem for problem in gathered]
    has_onnx = any(isinstance(problem, Mlir) and problem.is_onnx for problem in gathered)
    if (has_onnx or parameters) and settings.target != "cpu":
        raise TilegaugeError(f"whole models are tuned for the CPU only; on {settings.target}, `profile` takes them")
    if dims and not has_onnx:
        raise TilegaugeError("--dim is for ONNX models, whose sizes have names; for MLIR, give sizes with --input")
    request = _Request(given_s, dims or {}, [parameter_file(text) for text in parameters or ()], options.get("timeout"))
    budget_s = given_s or _KERNEL_BUDGET_S
    folder = None if output is None else make_folder(Path(output))
    if folder and (folder / RESULT_FILE).exists() and not _is_ours(folder):
        raise TilegaugeError(f"{folder / RESULT_FILE} is not a result of `tune`; move it, or choose another folder")
    with open_sessions(settings, runs=True, per_device=1, most=len(gathered)) as sessions:
        done: dict[int, Row] = {}
        names, saving = list(_folder_names(gathered)), threading.Lock()

        def work(session: Session, number: int) -> Iterator[Row]:
            # The first problems pay for the start.
            begun = started if number < len(sessions) else time.monotonic()
            job = _Job(session, gathered[number], begun, request, on_progress, number, len(gathered))
            for row in job.run(folder and folder / names[number]):
                # Saved as each problem ends, so that a run which is killed still describes its folder.
                with saving:
                    done[number] = row
                    so_far = session.collect("tune", map(done.__getitem__, sorted(done)), budget_s=budget_s)
                    _save(folder, so_far, finished=len(done) == len(gathered))
                yield row

        try:
            return sessions[0].collect("tune", in_lanes(sessions, range(len(gathered)), work), budget_s=budget_s)
        except Interrupted as stop:
            if stop.result.results:
                _save(folder, stop.result, finished=False)
            raise


def _is_ours(folder: Path) -> bool:
    try:
        return load(folder).kind == "tune"
    except TilegaugeError:
        return False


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


@dataclass(frozen=True)
class _Request:
    budget_s: float | None
    dims: Mapping[str, int]
    parameters: Sequence[tuple[str, str]]
    timeout: float | str | None


def _is_model(workload: Workload) -> bool:
    """A file that holds one product of its arguments has nothing to gain from the work on a whole model."""
    program = workload.program
    return isinstance(program.source, Path) and not (program.kernels == 1 and program.loops and program.arguments[1:])


class _Job:
    """One problem's budget: the search, a playoff, and the final check of what is delivered."""

    def __init__(
        self,
        session: Session,
        problem: Problem,
        started: float,
        request: _Request,
        listener: Listener | None,
        number: int,
        total: int,
    ) -> None:
        self._session, self._problem, self._listener = session, problem, listener
        self._started, self._request, self._number, self._total = started, request, number, total
        self._budget_s = request.budget_s or _KERNEL_BUDGET_S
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
        if isinstance(problem, Mlir) and problem.is_onnx:
            yield from self._model(patient, problem, of_onnx(problem, request.dims, patient.settings), folder)
        elif isinstance(workload := patient.workload(problem), Failure):
            yield unprepared_row(problem, workload) | NO_GAIN | {"candidates": 0}
        elif (
            isinstance(problem, Mlir)
            and patient.settings.target == "cpu"
            and (_is_model(workload) or request.parameters)
        ):
            yield from self._model(patient, problem, of_mlir(problem, workload), folder)
        else:
            yield from self._kernel(workload, folder)

    def _model(self, session: Session, problem: Mlir, subject: Subject, folder: Path | None) -> Iterator[Row]:
        self._budget_s = self._request.budget_s or _MODEL_BUDGET_S
        answers = Answers(subject, own_tolerance=(problem.rtol, problem.atol) != (None, None))
        settings = session.settings
        python, parameters = split_command(settings.python), self._request.parameters
        runtime = Runtime(settings.driver, settings.threads, python, parameters=parameters, tools=settings.tools)
        job = ModelJob(session, subject, answers, runtime, self._started, self._budget_s, self._tell)
        yield from job.run(problem.name, folder)

    def _kernel(self, workload: Workload, folder: Path | None) -> Iterator[Row]:
        session, store = self._session, self._session.store
        scope = session.scope("tune", workload)
        if session.settings.fresh:
            store.forget(scope)
        records = store.read(scope)
        spent_before_s = records.pop(SPENT, {"seconds": 0.0})["seconds"]
        search = self._search = Search(session, workload, scope, self._budget_s, self._tell)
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
        row = problem_fields(self._problem.name, workload) | winner
        if verdict := search.verdicts.get(search.space.restore(row["knobs"]) if "knobs" in row else search.default):
            row |= device_fields(session, workload, search.evaluator, verdict.binary, row)
        trials = search.trials()
        row |= {"candidates": len(trials), "resumed_candidates": resumed, "trials": trials}
        yield with_rates(row | {"elapsed_s": round(time.monotonic() - self._started, 2)})
        if interrupted:
            raise KeyboardInterrupt

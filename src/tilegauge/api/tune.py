"""Searches for the fastest build of each problem within a budget, and delivers it."""

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from tilegauge.api.options import Listener, TuneOptions, refuse_unknown, report_progress
from tilegauge.api.side_by_side import side_by_side
from tilegauge.api.wrong_node import with_wrong_node
from tilegauge.compiler.build import REPEAT_FLAG, repeats_dispatches
from tilegauge.compiler.spec import LIBRARY_FLAG, SPEC_FLAG
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.pace import KERNEL
from tilegauge.core.settings import Settings, from_options
from tilegauge.core.units import parse_seconds
from tilegauge.frontends.examples import ExampleInputs, PythonModel, as_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problems, gather, with_file_options
from tilegauge.precision.request import Request, checked_budget
from tilegauge.records.result import Interrupted, Result
from tilegauge.records.schema import TuneRow
from tilegauge.runtime.backend import Runtime
from tilegauge.targets.registry import TARGETS
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.cluster_session import open_sessions
from tilegauge.tuning.session import Session
from tilegauge.tuning.tuned_folder import TunedFolder
from tilegauge.tuning.tuner import tune_problem


def tune(
    problems: Problems | PythonModel,
    *,
    example_inputs: ExampleInputs | None = None,
    dynamic_shapes: Any = None,
    budget: float | str | None = None,
    output: str | os.PathLike[str] | None = None,
    filter: str | None = None,
    on_progress: Listener | None = None,
    started: float | None = None,
    **options: Unpack[TuneOptions],
) -> Result[TuneRow]:
    """Gives a row for each problem, with the winner timed afresh against IREE's default.

    The search ends by itself. `budget` is the most wall time for each problem, in seconds or as `30s` or `10m`; by
    default 30s for a kernel and 5m for a model. The first one's counts from this call, or from `started`, a reading of
    `time.monotonic()`. The folder `output` gets the result and, for each problem, all that stock iree-compile needs to
    rebuild the winner. `cases`, `dims`, `feed_back` and `parameters` are as for `profile`, and so are `function`,
    `inputs`, `expected_outputs`, `rtol` and `atol`, which go to each model file. `tags` label the result. The rest is
    as for `bench`. With `example_inputs`, a tuple of arguments or a dictionary of keywords, `problems` is one
    `torch.nn.Module` or JAX function. `dynamic_shapes` is as in `torch.export`. An `ExportedProgram` needs neither.

    With `max_error`, such as 0.02, layers give up precision for speed, within that error on inputs like the `cases`.
    `error_function(outputs, float_outputs)`, on dictionaries of arrays, may stand in for a call's error.
    """
    started = time.monotonic() if started is None else started
    refuse_unknown("tune", options, TuneOptions)
    with as_file(problems, example_inputs, dynamic_shapes, options) as (file, options):
        problems = file if file is problems else from_options(Mlir, {**options, "path": file})
        return _tune(problems, started, budget, output, filter, on_progress, options)


def _tune(
    problems: Problems,
    started: float,
    budget: float | str | None,
    output: str | os.PathLike[str] | None,
    filter: str | None,
    on_progress: Listener | None,
    options: TuneOptions,
) -> Result[TuneRow]:
    tags = dict(options.get("tags") or {})
    settings, given_s = Settings.of(options), None if budget is None else parse_seconds(budget, "budget")
    if not TARGETS[settings.target].plan_space:
        raise TilegaugeError(f"{settings.target.title()}'s compiler takes no tile sizes: nothing to tune; use `bench`")
    has_spec = any(flag.startswith((SPEC_FLAG, LIBRARY_FLAG)) for flag in settings.compile_flags)
    if repeats_dispatches(settings.compile_flags) or has_spec:
        raise TilegaugeError(f"tune writes its own spec and checks every answer: no {SPEC_FLAG} or {REPEAT_FLAG}")
    gathered = gather(problems, filter, settings, runs=True, models=True)
    gathered = with_file_options(gathered, options)
    if error_budget := checked_budget(options, settings, gathered):
        settings = replace(settings, peer=True)  # it is a point of the frontier
    budget_s = given_s or KERNEL.budget_s
    folder = None if output is None else TunedFolder(Path(output), gathered)

    with open_sessions(settings, runs=True, per_device=1, most=len(gathered)) as sessions:
        done: set[int] = set()
        saving = threading.Lock()

        def work(session: Session, number: int) -> Iterator[TuneRow]:
            problem = gathered[number]

            def report(activity: str, share: float) -> None:
                report_progress(on_progress, problem.name, activity, number + share, len(gathered))

            # The first problems pay for the start.
            budget = Budget(started if number < len(sessions) else time.monotonic(), given_s, report)
            request = Request(error_budget, problem) if error_budget and isinstance(problem, Mlir) else None
            problem = request.problem if request else problem
            tuned = tune_problem(session, problem, budget, options.get("timeout"), request)
            if isinstance(problem, Mlir) and not session.cluster:
                runtime = Runtime.of(session.settings)
                tuned = replace(tuned, row=with_wrong_node(tuned.row, problem, session.settings, runtime))
            # Saved as each problem ends, so that a run which is killed still describes its folder.
            with saving:
                done.update([] if tuned.is_interrupted else [number])
                run = session.collect("tune", list[TuneRow](), budget_s=budget_s).tagged(tags)
                run = replace(run, interrupted=len(done) < len(gathered))
                row = folder.save(run, tuned.row, tuned.files, not tuned.is_interrupted) if folder else tuned.row
            yield row
            if tuned.is_interrupted:
                raise KeyboardInterrupt

        try:
            result = sessions[0].collect("tune", side_by_side(sessions, range(len(gathered)), work), budget_s=budget_s)
            return result.tagged(tags)
        except Interrupted as stop:
            stop.result = stop.result.tagged(tags)
            raise

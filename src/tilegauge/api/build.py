"""Delivers a model's folder, checked but not timed, for this machine or for another."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from tilegauge.api.check import rules_row
from tilegauge.api.options import BuildOptions, Listener, refuse_unknown, report_progress
from tilegauge.api.wrong_node import with_wrong_node
from tilegauge.compiler.build import REPEAT_FLAG, Failure, repeats_dispatches
from tilegauge.compiler.recipe import rebuild_of
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import Settings, from_options
from tilegauge.frontends.delivered import Delivered, Manifest, delivery_at, open_delivery
from tilegauge.frontends.examples import ExampleInputs, PythonModel, as_file
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tflite_signatures import each_signature
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.measure.answers import DEFAULT_BUILD
from tilegauge.measure.executor import LocalExecutor
from tilegauge.measure.rows import outcome, problem_fields, unprepared_row
from tilegauge.measure.verifier import Verdict
from tilegauge.precision.request import Request, checked_budget
from tilegauge.precision.search import Workbench
from tilegauge.records.result import Result
from tilegauge.records.schema import TuneRow
from tilegauge.runtime.backend import CannotRun
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.contents import add_precisions, applied_rewrites
from tilegauge.tuning.final_build import NOT_APPLIED, FinalBuilds
from tilegauge.tuning.manifest import add_manifest, cpu_features
from tilegauge.tuning.run_here import able_to_run
from tilegauge.tuning.session import Session, open_session
from tilegauge.tuning.tuned_folder import TunedFolder

_OWN_RULES = "the folder's own"
_ITS_OWN_REFERENCE = "it is a build of stock IREE, and nothing else gave answers; give --expected-output"


def build(
    source: str | os.PathLike[str] | PythonModel,
    model: str | os.PathLike[str] | PythonModel | None = None,
    *,
    output: str | os.PathLike[str],
    example_inputs: ExampleInputs | None = None,
    dynamic_shapes: Any = None,
    on_progress: Listener | None = None,
    **options: Unpack[BuildOptions],
) -> Result[TuneRow]:
    """Writes a folder like that of `tune` under `output`, and gives its row. The module is checked, and not timed.

    A module that is wrong is not delivered. One that this machine cannot run, even under qemu-user, is `compiled`.
    Each signature of a .tflite file gets a folder and a row.

    `source` is a model, which gets the first build that `tune` would try. Or it is a tuned folder, whose rules are
    applied to `model`, such as the same network with new weights, or else to its own source. For another `arch` or
    `target` than the folder's, the tiles are derived anew. The other options are as for `tune`.
    """
    refuse_unknown("build", options, BuildOptions)
    with as_file(source if model is None else model, example_inputs, dynamic_shapes, options) as (file, options):
        source, model = (file, None) if model is None else (source, file)
        return _build(source, model, Path(output), on_progress, options)


def _build(
    source: str | os.PathLike[str],
    model: str | os.PathLike[str] | None,
    output: Path,
    on_progress: Listener | None,
    options: BuildOptions,
) -> Result[TuneRow]:
    settings, tuned = Settings.for_models(options), delivery_at(Path(source))
    if repeats_dispatches(settings.compile_flags):
        raise TilegaugeError(f"build checks every answer, so takes no {REPEAT_FLAG}")
    if model and not tuned:
        raise TilegaugeError(f"{os.fspath(source)} is no tuned folder; give one model, or a folder and then a model")
    if file := model or (None if tuned else source):
        require_source(Path(file))
    if tuned:
        # The folder's precision is not carried on unasked, and neither are its bounds for that.
        problem = replace(tuned.problem(options, Path(model) if model else None), in_bf16=False, call_error=0.0)
        settings = tuned.settings(settings, options)
    else:
        problem = from_options(Mlir, {**options, "path": source})
    problems = [problem] if tuned else each_signature(problem)
    error_budget = checked_budget(options, settings, problems)
    folder, rows = TunedFolder(output, problems, tuned.folder if tuned else None), []
    with open_session(settings, runs=False) as session:
        suited = tuned.folder if tuned and not error_budget and _suits(tuned.manifest, session) else None
        for problem in problems:
            request = Request(error_budget, problem) if error_budget else None
            row, files = _built_and_checked(
                session, request.problem if request else problem, suited, request, on_progress
            )
            if tuned and tuned.manifest.precision != "f32" and not (error_budget or options.get("precision")):
                row["note"] = _precision_not_kept(tuned)
            rows.append(folder.save(session.collect("tune", list[TuneRow]()), row, files, True))
        return session.collect("tune", rows)


def _precision_not_kept(tuned: Delivered) -> str:
    if not tuned.manifest.error_budget:
        return f"{tuned.folder} is in bf16, and this build in f32; --precision bf16 keeps its precision."
    again = f"--max-error {100 * tuned.manifest.error_budget.max_error:g}% and the cases choose its precisions again"
    return f"{tuned.folder} has given up precision, and this build is in f32; {again}."


def _built_and_checked(
    session: Session, problem: Mlir, tuned: Path | None, request: Request | None, on_progress: Listener | None
) -> tuple[TuneRow, Path | None]:
    budget = Budget(time.monotonic(), None, lambda activity, _: report_progress(on_progress, problem.name, activity))
    try:
        with able_to_run(session) as running:
            row, files = _built(running, problem, tuned, request, budget, runs=True)
            assert isinstance(running.executor, LocalExecutor)
            return with_wrong_node(row, problem, running.settings, running.executor.runner.runtime), files
    except CannotRun as cause:
        row, files = _built(session, problem, tuned, request, budget, runs=False)
        row["reason"] = row["reason"] or f"this machine cannot run it, so nothing was checked: {cause}"
        return row, files


def _suits(manifest: Manifest, session: Session) -> bool:
    """Says whether a folder's rules were made for the session's CPU or GPU, its flags, threads and precision."""
    settings = session.settings
    if settings.compile_flags or not set(manifest.cpu_features) <= set(cpu_features(session.target)):
        return False
    own = settings.driver, session.target.arch, settings.threads, settings.precision
    return (manifest.driver, manifest.arch, manifest.threads, manifest.precision) == own


def _built(
    session: Session, problem: Mlir, tuned: Path | None, request: Request | None, budget: Budget, runs: bool
) -> tuple[TuneRow, Path | None]:
    """Returns the row, and the files unless the model fails. The rules of `tuned` are kept if they all work."""
    with budget.stage("importing"):
        scenario = session.scenario(problem)
    if isinstance(scenario, Failure):
        return {**unprepared_row(problem, scenario)}, None
    finals = FinalBuilds(session, scenario, budget, runs, is_timed=False)
    space = finals.space
    row: TuneRow = {**problem_fields(problem.name, scenario), "config": _OWN_RULES}
    del row["checked_against"]

    verdict = _with_own_rules(tuned, scenario, finals) if tuned else None
    if verdict and not verdict.binary:
        row["note"] = f"The rules of {tuned} were not used: {verdict.reason}."
    config: Config | None = None
    if not (verdict and verdict.binary):
        config, verdict = built = finals.first()
        if request and verdict.binary:
            config, verdict = request.spend(Workbench(session, scenario, finals, budget, built))
        row.update({"config": str(config), "knobs": config.knobs()})
        if verdict.binary and isinstance(space, PlanSpace) and isinstance(config, Plan):
            row["rewrites"] = applied_rewrites(space, config)
            add_precisions(row, space, config)

    verifier = finals.verifier if runs else None
    if verifier and verifier.checked_against:
        row["checked_against"] = verifier.checked_against
        if row.get("config") == str(space.stock()[0]):  # its outputs have since become answers, but not its own
            row["checked_against"] = verifier.checked_against.removesuffix(f" and {DEFAULT_BUILD}")
    if verdict.is_reference:
        verdict, row["checked_against"] = replace(verdict, reason=_ITS_OWN_REFERENCE), DEFAULT_BUILD
    row.update(outcome(verdict))
    row["dropped_rules"] = finals.dropped
    if verifier and verifier.peer_reason and scenario.framework:
        row.update({"peer": scenario.framework.label, "peer_reason": verifier.peer_reason})
    if not verdict.binary:
        return row, None
    if verifier and scenario.open_axes:
        row["checked_dims"] = verifier.checked_dims
    origin = open_delivery(problem.source.parent).manifest if problem.is_delivered else None
    add_manifest(session, scenario, verdict.binary, origin)
    if request and config and verdict.binary.folder:
        request.describe(row, config, verdict.binary.folder)
    return row, verdict.binary.folder


def _with_own_rules(folder: Path, scenario: Scenario, finals: FinalBuilds) -> Verdict:
    """Builds with a tuned folder's flags and specs, as they are. If any of its rules fails, there is no binary."""
    build = rebuild_of(folder, Path(scenario.program.source))
    rules = rules_row(folder, folder.name, finals.compiled(build))
    for stale in rules["stale_rules"]:
        finals.drop(stale.partition(" ")[0], _OWN_RULES, NOT_APPLIED)
    if rules["status"] != "compiled":
        return Verdict(rules["status"], rules["reason"].partition(";")[0])
    if finals.runs and (folder / REWRITES_FILE).is_file():
        faults = finals.rewrite_check.faults_in(read_whole(folder / REWRITES_FILE))
        for rule, fault in faults.items():
            finals.drop(rule, _OWN_RULES, fault)
        if faults:
            return Verdict("wrong", f"{', '.join(faults)} failed alone")
    finals.find_reference(build)
    verdict = finals.judge(build)
    if verdict.status == "refused":
        finals.default_verdict()  # shows which calls the model itself does not allow
        verdict = finals.judge(build)
    default = finals.verifier.default_verdict if finals.runs else None
    if verdict.binary and default and default.binary and default.binary.fingerprint == verdict.binary.fingerprint:
        return replace(default, binary=verdict.binary) if default.is_reference else verdict
    return verdict

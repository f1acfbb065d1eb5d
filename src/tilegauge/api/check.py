"""Says whether the folders that `tune` delivered still apply, to a model as it is now and to this IREE."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tilegauge.api.options import CheckOptions, Listener, refuse_unknown, report_progress
from tilegauge.api.wrong_node import with_wrong_node
from tilegauge.compiler.build import Binary, Build, Failure, Poll
from tilegauge.compiler.recipe import SPEC_FILE, rebuild_of
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.compiler.spec import dropped_entries, read_entries
from tilegauge.core.cases import ErrorFunction
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import Settings, from_options
from tilegauge.core.units import few
from tilegauge.frontends.delivered import Delivered, delivery_folders, open_delivery
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.imported import import_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.old_folders import target_flags
from tilegauge.frontends.ops.fields import OPS
from tilegauge.frontends.scenario import Scenario, in_bf16
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.ir.ops import UnreadableIr
from tilegauge.measure.rows import build_fields, outcome
from tilegauge.precision.cases import CaseSplit
from tilegauge.precision.error_budget import ErrorBudget
from tilegauge.precision.folders import hold_to_budget
from tilegauge.precision.gauge import Gauge, float_model_of
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow, Status, untimed
from tilegauge.runtime.backend import CannotRun, Runtime
from tilegauge.targets.cpu.target import Cpu
from tilegauge.tuning.manifest import cpu_features
from tilegauge.tuning.run_here import able_to_run
from tilegauge.tuning.session import Session, open_session

_OTHER_LAYERS = "the folder's precisions are for other layers than this model's; build it with --max-error and cases"


def check(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    run: bool = False,
    on_progress: Listener | None = None,
    **options: Unpack[CheckOptions],
) -> Result[CheckRow]:
    """Compiles `model`, or else the folder's own source, with the folder's flags and spec, and checks its answers.

    `folder` is one that `tune` delivered, or the one that holds several. Each gets a row, which has failed unless the
    model compiles with every rewrite and spec entry in force, and answers right. A module that this machine cannot run
    is `compiled`, or with `run` an error. A folder with a budget of error is held to that on the `cases`.
    """
    refuse_unknown("check", options, CheckOptions)
    settings, folders = Settings.for_models(options), delivery_folders(Path(folder))
    if model is not None:
        require_source(Path(model))
        if len(folders) > 1:
            folders = [path for path in folders if path.name == Path(model).stem]
        if len(folders) != 1:
            raise TilegaugeError(f"{os.fspath(folder)} holds several winners; give the folder of that model's own")
    rows = []
    with open_session(settings, runs=False) as session:
        for number, delivered in enumerate(map(open_delivery, folders)):
            report = partial(report_progress, on_progress, delivered.name, "checking", number, len(folders))
            problem = delivered.problem(options, Path(model) if model else None)
            rows.append(_row(session, delivered, problem, options.get("error_function"), run, report))
        return Result("check", session.machine, {}, rows)


def _row(
    session: Session, delivered: Delivered, problem: Mlir, function: ErrorFunction | None, must_run: bool, on_poll: Poll
) -> CheckRow:
    source = problem.source if problem.is_delivered else import_file(problem, session.settings).source
    rebuilt = session.compile(rebuild_of(delivered.folder, source), on_poll)
    row = rules_row(delivered.folder, os.fspath(problem.path), rebuilt)
    if isinstance(rebuilt, Failure):
        if delivered.manifest.error_budget and not problem.is_delivered and f"{REWRITES_FILE}:" in rebuilt.log:
            row["reason"] = _OTHER_LAYERS
        return row
    row.update(build_fields(rebuilt))
    try:
        if row["status"] == "compiled":
            module = delivered.module if problem.is_delivered and delivered.module.is_file() else rebuilt.path
            with _running(delivered, module, session.settings) as running:
                _add_verdict(row, running, delivered, problem, module, function)
    except CannotRun as cause:
        row["reason"] = f"it could not be run, so no answer was checked: {cause}"
        if must_run:
            raise TilegaugeError(f"{delivered.name}: {row['reason']}") from cause
    finally:
        session.compiler.discard(rebuilt)
    settings = replace(delivered.settings(session.settings, {}), arch=None)
    return with_wrong_node(row, problem, settings, Runtime.of(settings), delivered.folder)


@contextmanager
def _running(delivered: Delivered, module: Path, settings: Settings) -> Iterator[Session]:
    """Yields a session that compiles for the folder's target, and runs the module. Raises CannotRun if none does."""
    manifest, settings = delivered.manifest, replace(delivered.settings(settings, {}), arch=None)
    if settings.on_cpu:
        settings = replace(settings, compile_flags=target_flags(delivered.folder))
    with open_session(settings, runs=False) as session:
        if module == delivered.module and isinstance(cpu := session.target, Cpu):  # `host` was perhaps another CPU
            lacking = sorted(set(manifest.cpu_features) - set(cpu_features(cpu)))
            if lacking or cpu.architecture != manifest.architecture:
                raise CannotRun(f"it was built on {manifest.arch}, and needs {few(lacking) or manifest.architecture}")
        with able_to_run(session) as running:
            yield running


def _add_verdict(
    row: CheckRow, session: Session, delivered: Delivered, problem: Mlir, module: Path, function: ErrorFunction | None
) -> None:
    """Holds a module with the folder's rules to the answers of the model's framework and of IREE's default build."""
    spent, cases = delivered.manifest.error_budget, problem.cases
    if spent:  # all the cases are run below, each once
        problem = replace(problem, cases=CaseSplit.of(cases).typical)
    if isinstance(scenario := _scenario(session, delivered, problem), Failure):
        row.update(untimed(scenario.status, scenario.reason))
        return
    program, verifier, timeout_s = scenario.program, session.executor.verifier(scenario), session.settings.timeout_s
    if isinstance(program.source, Path):
        stock = Build(program.source, (*session.target.flags, *program.flags), function=program.function)
        reference = verifier.judge(stock, session.compile(stock), timeout_s, is_default=True)
        if not verifier.checked_against:
            row.update(untimed("unverified", f"the default build gave no answers: {reference.reason}"))
            return
    ours = rebuild_of(delivered.folder, program.source if isinstance(program.source, Path) else problem.source)
    binary = Binary(module, program.function, "")
    verdict = verifier.judge(ours, binary, timeout_s)
    if verdict.status == "crashed" and not session.settings.on_cpu and session.target.arch != delivered.manifest.arch:
        raise CannotRun(f"it is for {delivered.manifest.arch}, and the device here is {session.target.arch}")
    row.update(outcome(verifier.by_layers(ours, verdict, session.compile)))
    row["checked_against"] = verifier.checked_against
    if "inputs" in scenario.facts:
        row["inputs"] = scenario.facts["inputs"]
    if spent:
        gauge = Gauge(session, scenario, ErrorBudget(spent.max_error, function if spent.error_function else None))
        hold_to_budget(row, spent, gauge, cases, binary, float_model_of(scenario, verifier))


def _scenario(session: Session, delivered: Delivered, problem: Mlir) -> Scenario | Failure:
    """A generated kernel is held to its op's reference, since its source is our own code."""
    if problem.is_delivered and (kernel := delivered.manifest.kernel):
        scenario = from_options(OPS[kernel["op"]], kernel).scenario()
        return in_bf16(scenario) if problem.in_bf16 else scenario
    if problem.is_delivered and delivered.has_our_source:
        return Failure("unverified", "its source is a kernel of ours, which cannot be its own reference")
    try:
        return session.scenario(problem)
    except TilegaugeError as error:
        if problem.inputs or problem.cases or problem.dims:
            raise
        raise CannotRun(str(error)) from error  # such as inputs that cannot be made up


def rules_row(folder: Path, model: str, binary: Binary | Failure) -> CheckRow:
    try:
        entries = read_entries(read_whole(folder / SPEC_FILE))
        rewrites = read_rewrites(read_whole(folder / REWRITES_FILE)) if (folder / REWRITES_FILE).is_file() else {}
    except UnreadableIr:
        if isinstance(binary, Binary):
            raise
        entries, rewrites = [], {}  # the compiler's own reason says more
    status: Status = "compiled"
    count, reason, stale = len(entries) + len(rewrites), "", []
    if isinstance(binary, Failure):
        status, reason = binary.status, binary.reason
    else:
        stale = [f"{name} ({op})" for name, op in rewrites.items() if name not in binary.rewritten]
        if entries:
            stale += dropped_entries(entries, binary.dispatches.values())
    if stale:
        status, reason = "compile_failed", f"{len(stale)} of {count} rules no longer match; tune again"
    name = folder.resolve().name
    return {"name": name, "path": model, **untimed(status, reason), "rules": count, "stale_rules": stale}

"""Says whether the folders that `tune` delivered still apply, to a model as it is now and to this IREE."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tilegauge.api.options import CheckOptions, Listener, Progress, refuse_unknown
from tilegauge.compiler.build import Binary, Build, Failure, Poll
from tilegauge.compiler.recipe import SPEC_FILE, rebuild_of
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.compiler.spec import dropped_entries, read_entries
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import Settings, from_options
from tilegauge.core.units import few
from tilegauge.frontends.delivered import Delivered, delivery_folders, open_delivery
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.old_folders import target_flags
from tilegauge.frontends.ops.fields import OPS
from tilegauge.frontends.scenario import Scenario, in_bf16
from tilegauge.ir.marks import FLOPS_ATTRIBUTE, REWRITES_FILE
from tilegauge.ir.ops import UnreadableIr
from tilegauge.measure.rows import outcome
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow, Status, untimed
from tilegauge.runtime.backend import CannotRun
from tilegauge.targets.cpu.target import Cpu
from tilegauge.tuning.manifest import cpu_features
from tilegauge.tuning.run_here import able_to_run
from tilegauge.tuning.session import Session, open_session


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
    is `compiled`, or with `run` an error.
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
            report = partial(
                on_progress or (lambda _: None), Progress(delivered.name, "checking", number, len(folders))
            )
            problem = delivered.problem(options, Path(model) if model else None)
            rows.append(_row(session, delivered, problem, run, report))
        return Result("check", session.machine, {}, rows)


def _row(session: Session, delivered: Delivered, problem: Mlir, must_run: bool, on_poll: Poll) -> CheckRow:
    source = problem.source if problem.is_delivered else import_file(problem, session.settings).source
    rebuilt = session.compile(rebuild_of(delivered.folder, source), on_poll)
    row = rules_row(delivered.folder, os.fspath(problem.path), rebuilt)
    if isinstance(rebuilt, Failure):
        return row
    try:
        if row["status"] == "compiled":
            module = delivered.module if problem.is_delivered else rebuilt.path
            row.update(outcome(_verdict(delivered, problem, module, session.settings)))
    except CannotRun as cause:
        row["reason"] = f"this machine cannot run it, so no answer was checked: {cause}"
        if must_run:
            raise TilegaugeError(f"{delivered.name}: {row['reason']}") from cause
    finally:
        session.compiler.discard(rebuilt)
    return row


def _verdict(delivered: Delivered, problem: Mlir, module: Path, settings: Settings) -> Verdict:
    """Holds the folder's own module, or the one that its rules make of another model, to every answer at hand."""
    manifest, is_own = delivered.manifest, problem.is_delivered
    if not module.is_file():
        raise CannotRun(f"there is no {module}")
    if is_own and not manifest.kernel and FLOPS_ATTRIBUTE.encode() in read_whole(problem.source):
        return Verdict("unverified", "its source is a kernel of ours, which cannot be its own reference")
    settings = replace(delivered.settings(settings, {}), arch=None)
    if settings.on_cpu:
        settings = replace(settings, compile_flags=target_flags(delivered.folder))
    with open_session(settings, runs=False) as compiling, able_to_run(compiling) as session:
        if is_own and isinstance(cpu := session.target, Cpu):
            lacking = [name for name in manifest.cpu_features if name not in cpu_features(cpu)]
            if lacking or cpu.architecture != manifest.architecture:
                raise CannotRun(f"it was built on {manifest.arch}, and needs {few(lacking) or manifest.architecture}")
        if isinstance(scenario := _scenario(session, delivered, problem), Failure):
            return Verdict(scenario.status, scenario.reason)
        program, verifier = scenario.program, session.executor.verifier(scenario)
        ours, binary = rebuild_of(delivered.folder, problem.source), Binary(module, program.function, "")
        if isinstance(program.source, Path):
            ours = rebuild_of(delivered.folder, program.source)
            stock = Build(program.source, (*session.target.flags, *program.flags), function=program.function)
            reference = verifier.judge(stock, session.compile(stock), settings.timeout_s, is_default=True)
            if not verifier.checked_against:
                return Verdict("unverified", f"the default build gave no answers: {reference.reason}")
        verdict = verifier.judge(ours, binary, settings.timeout_s)
        if verdict.status == "crashed" and not settings.on_cpu and session.target.arch != manifest.arch:
            raise CannotRun(f"it is for {manifest.arch}, and the device here is {session.target.arch}")
        return verifier.by_layers(ours, verdict, session.compile)


def _scenario(session: Session, delivered: Delivered, problem: Mlir) -> Scenario | Failure:
    """A generated kernel is held to its op's reference, since its source is our own code."""
    if problem.is_delivered and (kernel := delivered.manifest.kernel):
        scenario = from_options(OPS[kernel["op"]], kernel).scenario()
        return in_bf16(scenario) if problem.in_bf16 else scenario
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
    row: CheckRow = {"name": folder.resolve().name, "path": model, **untimed(status, reason)}
    return row | {"rules": count, "stale_rules": stale}

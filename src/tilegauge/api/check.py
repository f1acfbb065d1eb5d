"""Says whether the folders that `tune` delivered still apply, to a model as it is now and to this IREE."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tilegauge.api.model_file import usual_driver
from tilegauge.api.options import CheckOptions, Listener, Progress, refuse_unknown
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache, using
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.recipe import MODULE, SPEC_FILE, rebuild_of
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.compiler.spec import dropped_entries, read_entries
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, read_whole
from tilegauge.core.machine import this_machine
from tilegauge.core.settings import TARGETS, Settings, from_options
from tilegauge.frontends.delivered import deliveries, source_in
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.formats import needs_import, require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.open_sizes import Dims
from tilegauge.ir.marks import FLOPS_ATTRIBUTE, REWRITES_FILE
from tilegauge.ir.ops import UnreadableIr
from tilegauge.measure.rows import outcome
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Result, load
from tilegauge.records.schema import CheckRow, Status, untimed
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import describe_machine, open_session


def check(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    run: bool = False,
    on_progress: Listener | None = None,
    **options: Unpack[CheckOptions],
) -> Result[CheckRow]:
    """Compiles `model`, or else the folder's own source, with the folder's flags and spec.

    `folder` is one that `tune` delivered, or the one that holds several. Each gets a row, which has failed unless the
    model compiles with every rewrite and spec entry in force. With `run`, its answers must be right too.
    """
    refuse_unknown("check", options, CheckOptions)
    settings = Settings.for_models(options)
    folders = deliveries(Path(folder))
    if model is not None:
        require_source(Path(model))
        if len(folders) > 1:
            folders = [path for path in folders if path.name == Path(model).stem]
        if len(folders) != 1:
            raise TilegaugeError(f"{os.fspath(folder)} holds several winners; give the folder of that model's own")
    toolchain, rows = find_toolchain(settings.bin_dir), list[CheckRow]()
    with using(settings.cache):
        compiler = Compiler(toolchain, BuildCache(settings.cache), target_identity="", jobs=1)
        for number, path in enumerate(folders):
            problem = problem_for(path, Path(model) if model else None, options)
            source = import_file(problem, settings).source if model else problem.source
            report = partial(on_progress or (lambda _: None), Progress(path.name, "compiling", number, len(folders)))
            build = rebuild_of(path, source)
            with hostlock.busy():
                binary = compiler.compile([build], settings.timeout_s, on_poll=report)[build]
            rows.append(rules_row(path, os.fspath(model or source), binary))
            if isinstance(binary, Binary):
                if run and rows[-1]["status"] == "compiled":
                    rows[-1].update(outcome(_answers(path, problem, binary, settings)))
                compiler.discard(binary)
    return Result("check", describe_machine(this_machine(), iree_compiler=toolchain.version), {}, rows)


def problem_for(folder: Path, model: Path | None, options: Mapping[str, object]) -> Mlir:
    """Returns the model at the sizes that the folder was tuned for, unless others are given; or else its own source."""
    if not model:
        own = {"path": source_in(folder), "name": folder.resolve().name, "is_delivered": True}
        return from_options(Mlir, {**options, **own})
    problem = from_options(Mlir, {**options, "path": model})
    if needs_import(model) and not (problem.dims or problem.inputs or problem.cases):
        return replace(problem, dims=_tuned_dims(folder))
    return problem


def _answers(folder: Path, problem: Mlir, rebuilt: Binary, settings: Settings) -> Verdict:
    """Checks the folder's own module, or the one that its rules make of another model."""
    if not problem.is_delivered:
        return _verdict(problem, folder, rebuilt.path, settings)
    if FLOPS_ATTRIBUTE.encode() in read_whole(problem.source):
        return Verdict("unverified", "its source is a kernel of ours, which cannot be its own reference")
    return _verdict(problem, folder, folder / MODULE, settings)


def _verdict(problem: Mlir, folder: Path, module: Path, settings: Settings) -> Verdict:
    """Holds a module with the folder's rules to the answers of the model's framework and of IREE's default build."""
    target = TARGETS[usual_driver(module)]
    with open_session(replace(settings, target=target, arch=None if target == "cpu" else "host")) as session:
        scenario = session.scenario(problem)
        if isinstance(scenario, Failure):
            return Verdict(scenario.status, scenario.reason)
        program, verifier = scenario.program, session.executor.verifier(scenario)
        stock = Build(program.source, (*session.target.flags, *program.flags), function=program.function)
        reference = verifier.judge(stock, session.compile(stock), settings.timeout_s, is_default=True)
        if not verifier.checked_against:
            return Verdict("unverified", f"the default build gave no answers: {reference.reason}")
        ours = rebuild_of(folder, Path(program.source))
        verdict = verifier.judge(ours, Binary(module, program.function, ""), settings.timeout_s)
        return verifier.by_layers(ours, verdict, session.compile)


def _tuned_dims(folder: Path) -> Dims:
    parent = folder.resolve().parent
    rows = load(parent).results if (parent / RESULT_FILE).is_file() else []
    own = (row for row in rows if row.get("folder") == folder.resolve().name)
    return next(({**row.get("dims", {}), **row.get("open_dims", {})} for row in own), {})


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

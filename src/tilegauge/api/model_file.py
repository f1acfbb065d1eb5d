"""Compiles a model for `profile` and `compare`, and reads its scenario from the module."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tilegauge.api.options import ProfileOptions
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.module import driver_for
from tilegauge.compiler.outline import declared_signature
from tilegauge.compiler.recipe import rebuild_of
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings, from_options
from tilegauge.frontends.delivered import delivery_at, open_delivery
from tilegauge.frontends.file_scenario import file_scenario
from tilegauge.frontends.formats import SOURCE_FILES, is_source
from tilegauge.frontends.imported import Imported
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.model_scenario import as_model
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.ops import Op
from tilegauge.measure.verifier import plain_build
from tilegauge.records.schema import MachineRecord
from tilegauge.runtime.backend import Callee, Runtime
from tilegauge.runtime.runner import Runner
from tilegauge.targets.target import Target
from tilegauge.tuning.session import Session, open_session


@dataclass(frozen=True)
class CompiledModel:
    """A model's module. Each field but `path` is filled in where we compiled it ourselves."""

    path: Path
    binary: Binary | None = None
    linalg: Op | None = None  # its source at the `abi` phase
    machine: MachineRecord = field(default_factory=MachineRecord)
    target: Target | None = None
    build: Build | None = None
    reference: Build | None = None  # of the same source, without the user's flags or a folder's rules


def model_problem(model: str | os.PathLike[str], options: Mapping[str, Any]) -> Mlir:
    """A tuned folder stands for its module."""
    if delivered := delivery_at(Path(model)):
        return delivered.problem(options, delivered.module)
    return from_options(Mlir, {**options, "path": model})


def usual_driver(model: Path) -> str:
    """Returns the driver that a compiled module has code for, and for a source the CPU's."""
    if not (driver := "local-task" if is_source(model) else driver_for(model)):
        raise TilegaugeError(f"{model} is not a compiled IREE module, nor a {SOURCE_FILES} file")
    return driver


def with_tuned_threads(settings: Settings, problem: Mlir) -> Settings:
    if settings.threads_given or not problem.is_delivered:
        return settings
    return replace(settings, threads=open_delivery(problem.source.parent).manifest.threads, threads_given=True)


def model_runtime(options: ProfileOptions, driver: str, threads: int, python: Sequence[str] | None) -> Runtime:
    """Returns a runtime that gives the model a process of its own, so that the process' memory is the model's."""
    driver, flags = options.get("device") or driver, options.get("runtime_flags") or ()
    return Runtime(driver, threads, python, flags, options.get("tda") or Runtime.torq_allocator, dedicated=True)


def module_scenario(imported: Imported, module: CompiledModel, runner: Runner) -> tuple[Scenario, Callee]:
    functions = {}
    for name, export in runner.exports(module.path).items():
        functions[name] = declared = declared_signature(export.declaration)
        if declared.arguments is None and export.takes_nothing:
            functions[name] = replace(declared, arguments=())
    scenario = as_model(file_scenario(imported, functions, module.linalg))
    binary = Binary(module.path, scenario.program.function, "")
    return scenario, scenario.callee(replace(binary, benchmarks=module.binary.benchmarks if module.binary else ()))


def module_of(
    imported: Imported, settings: Settings, runner: Runner, on_poll: Callable[[], None]
) -> CompiledModel | Failure:
    """Returns the module for the runner's device, which it compiles unless the file is compiled already."""
    if imported.problem.is_delivered:
        return _delivered_module(imported, settings, runner, on_poll)
    if not is_source(imported.source):
        return CompiledModel(imported.source)
    with open_session(settings, runs=False) as session:
        on_poll()
        build = _default_build(imported.source, imported, session)
        if session.kind.has_own_compiler:
            binary = session.compile(build, on_poll)
            return binary if isinstance(binary, Failure) else CompiledModel(binary.path)
        if isinstance(linalg := session.linalg(imported.source, imported.flags), Failure):
            return linalg
        build = replace(build, times_dispatches=not session.target.records_captures)
        if isinstance(binary := session.compile(build, on_poll), Failure):
            return binary
        reference = plain_build(build, settings)
        return CompiledModel(binary.path, binary, linalg, session.machine, session.target, build, reference)


def _default_build(source: Path, imported: Imported, session: Session) -> Build:
    return Build(source, (*session.target.flags, *imported.flags), function=imported.problem.function or "main")


def _delivered_module(
    imported: Imported, settings: Settings, runner: Runner, on_poll: Callable[[], None]
) -> CompiledModel:
    """The folder's own module is what runs. A rebuild gives the IR that says where each dispatch comes from."""
    delivered = open_delivery(imported.source.parent)
    with open_session(delivered.settings(settings, {}), runs=False) as session:
        on_poll()
        default = _default_build(delivered.source, imported, session)
        build = replace(rebuild_of(delivered.folder, delivered.source), function=default.function)
        build = replace(build, times_dispatches=runner.runtime.driver.startswith(("cuda", "hip")))
        reference = None if delivered.has_our_source else default
        if isinstance(binary := session.compile(build, on_poll), Failure):
            return CompiledModel(imported.source, reference=reference)
        session.compiler.discard(binary)
        return CompiledModel(imported.source, binary, binary.ir("abi"), reference=reference)

"""Times a whole model, checks its answers, watches its memory, and says where its time goes and why."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

from tilegauge.api.advice import THREADS_MATTER_NS, next_steps
from tilegauge.api.experiments import crashes_on_an_index, speed_on_local_task
from tilegauge.api.model_file import (
    model_problem,
    model_runtime,
    module_of,
    module_scenario,
    usual_driver,
    with_tuned_threads,
)
from tilegauge.api.options import Listener, ProfileOptions, refuse_unknown, report_progress
from tilegauge.api.profiling.causes import add_assembly_causes, add_causes, chosen_kernels, foreign_architecture
from tilegauge.api.profiling.kernels import add_kernels
from tilegauge.api.profiling.nodes import add_nodes
from tilegauge.api.profiling.remedies import add_remedies
from tilegauge.api.profiling.subject import Subject
from tilegauge.api.profiling.timing import add_times
from tilegauge.api.profiling.verdict import add_verdict
from tilegauge.api.wrong_node import with_wrong_node
from tilegauge.compiler.build import Failure
from tilegauge.compiler.cache import using
from tilegauge.compiler.module import lacks_avx
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import host_has_avx, last_cache_bytes
from tilegauge.core.overwrite import CAPTURE, check_replaceable
from tilegauge.core.settings import TARGET_OF_DRIVER, Settings
from tilegauge.core.units import either
from tilegauge.frontends.examples import ExampleInputs, PythonModel, as_file
from tilegauge.frontends.formats import IMPORTERS, is_source, needs_import
from tilegauge.frontends.imported import import_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.measure.calls import CallFailed
from tilegauge.measure.generation import time_generation
from tilegauge.measure.rows import build_fields, outcome, with_pools
from tilegauge.measure.stats import Estimate
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Result
from tilegauge.records.schema import MachineRecord, ProfileRow, time_ns, untimed
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import connected, is_remote, machine_of
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import calls_to_record
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import describe_machine, recorded_settings

_INDEX_HINT = "it runs with its integer inputs at 0, so check those: IREE checks no index, such as a token id"
_TIMEOUT_HINT = "raise --timeout if the model is merely slow, or check the inputs that end its loops"


def profile(
    model: str | os.PathLike[str] | PythonModel,
    *,
    example_inputs: ExampleInputs | None = None,
    dynamic_shapes: Any = None,
    on_progress: Listener | None = None,
    **options: Unpack[ProfileOptions],
) -> Result[ProfileRow]:
    """Profiles a framework's model, MLIR, a compiled module or a tuned folder, and gives a result with one row.

    `options` have the names of the command's flags. `example_inputs` and `dynamic_shapes` are as for `tune`.
    Raises TilegaugeError on bad input.
    """
    refuse_unknown("profile", options, ProfileOptions)
    with as_file(model, example_inputs, dynamic_shapes, options) as (file, options):
        return _profile(file, on_progress, options)


def _profile(
    model: str | os.PathLike[str], on_progress: Listener | None, options: ProfileOptions
) -> Result[ProfileRow]:
    settings, path = Settings.for_models(options), Path(model).absolute()
    # A source is compiled for the device that is named.
    named_target = TARGET_OF_DRIVER.get((options.get("device") or "").partition("://")[0])
    if named_target and not options.get("target"):
        settings = replace(settings, target=named_target)
    _refuse_what_cannot_work(path, options, settings)
    problem = model_problem(model, options)

    with ExitStack() as stack:
        if is_source(path) or problem.is_delivered:
            stack.enter_context(using(settings.cache))
        if python := settings.interpreter:
            stack.enter_context(connected(python))
        host = machine_of(python)
        settings, machine = with_tuned_threads(settings, problem).on(host), describe_machine(host)
        own_driver = usual_driver(problem.source)
        runtime = model_runtime(options, own_driver if settings.on_cpu else settings.driver, settings.threads, python)
        runtime = replace(runtime, tools=settings.tools, cache_bytes=last_cache_bytes(machine))
        with Runner(runtime) as runner:
            row = _profiled(problem, settings, runner, options, machine, on_progress)
    recorded = recorded_settings(replace(settings, python=None))
    return Result("profile", machine, recorded | {"runtime_flags": list(runtime.flags)}, [row])


def _refuse_what_cannot_work(path: Path, options: ProfileOptions, settings: Settings) -> None:
    if settings.cluster:
        raise TilegaugeError("a profile is of one machine, so takes no cluster; `python` reaches another")
    if settings.precision != "f32":
        raise TilegaugeError("a profile is of the model as IREE compiles it; precision is for `tune` and `bench`")
    if (repeat := options.get("repeat")) is not None and repeat < 1:
        raise TilegaugeError(f"repeat must be 1 or more, not {repeat}")
    if capture := options.get("capture"):
        check_replaceable(Path(capture), CAPTURE, [os.fspath(path)])
    if not is_source(path) and (settings.compile_flags or settings.arch):
        raise TilegaugeError(f"{path.name} is compiled already; compiler flags and --arch need its source")
    if settings.peer and not (needs_import(path) or path.is_dir()):
        raise TilegaugeError(f"--peer runs the model in its framework, so it needs the {either(IMPORTERS)} file")
    if settings.peer and path.suffix.lower() == ".onnx" and not find_spec("onnxruntime"):
        raise TilegaugeError('--peer needs the "onnx" extra; run `pip install onnx onnxruntime`')


def _profiled(
    problem: Mlir,
    settings: Settings,
    runner: Runner,
    options: ProfileOptions,
    machine: MachineRecord,
    listener: Listener | None,
) -> ProfileRow:
    """Compiles the model and measures it. `machine` gains what the compiler and the runtime say of themselves."""
    report = partial(report_progress, listener, problem.name)
    row: ProfileRow = {"name": problem.name, "device": runner.runtime.driver, **untimed("ok")}
    row |= {"path": os.fspath(problem.path), "peak_rss_bytes": None, "cpu_percent": None, "kernels": []}
    runner.launch()
    report("reading the model", 0)
    imported = import_file(problem, settings)
    why_not_run = _open_device(runner, settings, machine)
    module = module_of(imported, settings, runner, partial(report, "compiling", 0.2))
    if isinstance(module, Failure):
        return row | {**outcome(Verdict.of_compile(imported.diagnosed(module, settings)))}
    machine.update(module.machine | machine)
    row |= {**build_fields(module.binary)}
    nodes = imported.graph.nodes if imported.graph else None
    chosen = chosen_kernels(module, nodes, options.get("kernel"))
    if architecture := foreign_architecture(module.path, machine.get("system", "")):
        why_not_run = f"this machine cannot run code for {architecture}"
    if why_not_run:
        row |= {"status": "compiled", "reason": why_not_run}
        add_assembly_causes(row, module, settings, why_not_run, nodes, chosen)
        return row
    scenario, callee = module_scenario(imported, module, runner)
    row["function"], row["inputs"] = scenario.program.function, "made up" if scenario.is_random else "given"
    row["simulated"], row["device_io"] = runner.describe()["simulated"], scenario.device_io
    if "open_dims" in scenario.facts:
        row["open_dims"] = scenario.facts["open_dims"]
    subject = Subject(settings, runner, module, scenario, callee, scenario.timed(scenario.cases()), report)
    try:
        threaded = _measure(row, subject, options)
    except (WorkerLost, CallFailed) as error:
        return row | {"status": error.failure.status, "reason": _explained(error.failure, subject)}
    add_causes(row, subject, chosen)
    if deep := next((kernel for kernel in row.get("kernels", ()) if kernel["name"] in chosen), None):
        add_remedies(deep, subject, problem, options)
    row["next_steps"] = list(next_steps(row, settings.threads, _is_generic(subject), threaded))
    if row["status"] == "wrong":
        report("looking for the wrong node", 0.95)
        runner.restart()
        return with_wrong_node(row, problem, settings, runner.runtime)
    return row


def _open_device(runner: Runner, settings: Settings, machine: MachineRecord) -> str | None:
    """Notes the runtime and its device. If a GPU that `--arch` names is missing, returns that as a reason."""
    try:
        facts = runner.describe()
    except TilegaugeError:
        if settings.target in ("cuda", "rocm") and settings.arch not in (None, "host"):
            return f"there is no {settings.driver} device here"
        raise
    machine["iree_runtime"] = facts["version"]
    if facts["device"]:
        machine["device"] = facts["device"].partition("\n")[0]
    return None


def _measure(row: ProfileRow, subject: Subject, options: ProfileOptions) -> Estimate | None:
    """Returns how many times as fast the model runs on local-task, if that is worth trying."""
    settings, runner, callee, cases = subject.settings, subject.runner, subject.callee, subject.cases
    subject.report("timing", 0.6)
    with hostlock.alone():
        add_times(row, subject, options.get("repeat"), counts_first=options.get("warmup") is False)
        memory = runner.memory(callee, cases, settings.timeout_s)
    peer = add_verdict(row, subject)
    if subject.scenario.decoder:
        subject.report("generating", 0.8)
        row["generation"] = time_generation(runner, subject.scenario, callee.executable, peer, settings.timeout_s)
    is_worth_threads = settings.threads > 1 and time_ns(row) > THREADS_MATTER_NS
    threaded = None
    if runner.runtime.driver == "local-sync" and is_worth_threads and not row.get("crowded"):
        threaded = speed_on_local_task(runner, callee, cases, settings.timeout_s)

    runner.restart()  # recording loads the model a second time
    subject.report("recording the kernels", 0.85)
    capture = Path(path) if (path := options.get("capture")) else None
    recording = runner.profile(callee, cases, calls_to_record(time_ns(row)), settings.timeout_s, capture)
    add_nodes(row, subject, recording, peer)
    runner.restart()  # the framework's threads would disturb the roofs
    row |= {**with_pools(memory, recording)}
    add_kernels(row, subject, recording)
    return threaded


def _is_generic(subject: Subject) -> bool:
    """Says whether a module that came compiled leaves this CPU's wide vectors unused."""
    runtime, module = subject.runner.runtime, subject.module
    is_here = runtime.driver.startswith("local") and not is_remote(runtime.python)
    return is_here and not module.binary and host_has_avx() and lacks_avx(module.path)


def _explained(failure: Failure, subject: Subject) -> str:
    if failure.status == "timed_out":
        return f"{failure.reason}; {_TIMEOUT_HINT}"
    timeout_s = subject.settings.timeout_s
    if failure.status == "crashed" and crashes_on_an_index(subject.runner, subject.callee, subject.cases, timeout_s):
        return f"{failure.reason}; {_INDEX_HINT}"
    return failure.reason

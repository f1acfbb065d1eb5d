"""Times a whole model, watches its memory, and says where its time goes."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Unpack, cast

from tilegauge.api.advice import THREADS_MATTER_NS, next_steps
from tilegauge.api.experiments import beside_peer, crashes_on_an_index, peer_by_node, speed_on_local_task
from tilegauge.api.gpu_roofs import gpu_roofs
from tilegauge.api.model_file import (
    model_problem,
    model_runtime,
    module_of,
    module_scenario,
    usual_driver,
    with_tuned_threads,
)
from tilegauge.api.options import Listener, ProfileOptions, Progress, refuse_unknown
from tilegauge.api.wrong_node import with_wrong_node
from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, repeats_dispatches
from tilegauge.compiler.cache import using
from tilegauge.compiler.module import lacks_avx
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import host_has_avx, last_cache_bytes
from tilegauge.core.settings import TARGETS, Settings
from tilegauge.core.units import either
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.formats import IMPORTERS, is_source, needs_import
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.matching import find_matches
from tilegauge.ir.ops import Op
from tilegauge.ir.origins import Origin, nodes_by_call, source_names
from tilegauge.measure.answers import Check
from tilegauge.measure.calls import CallFailed, Checker
from tilegauge.measure.generation import time_generation
from tilegauge.measure.host_load import watching_load
from tilegauge.measure.layers import LayerCheck
from tilegauge.measure.node_times import node_rows, spans_of
from tilegauge.measure.peers import peer_of
from tilegauge.measure.rows import (
    add_peer_by_case,
    breakdown,
    error_fields,
    outcome,
    peer_fields,
    sample_fields,
    with_pools,
)
from tilegauge.measure.stats import quantile
from tilegauge.measure.timing import Turns, model_is_timed, take_turns
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Result
from tilegauge.records.schema import DispatchRow, ProfileRow, Roofs, SettingsRecord, time_ns, untimed
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Block, Callee, joined
from tilegauge.runtime.board import connected, is_remote, machine_of
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import Recording, calls_to_record
from tilegauge.runtime.runner import Runner
from tilegauge.targets.cpu.instructions import byte_speed
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.gpu.target import Gpu
from tilegauge.targets.target import Target
from tilegauge.tuning.session import describe_machine, open_session

_TURN_NS = 50_000_000
_KEPT_SAMPLES = 2000
_INDEX_HINT = "it runs with its integer inputs at 0, so check those: IREE checks no index, such as a token id"
_TIMEOUT_HINT = "raise --timeout if the model is merely slow, or check the inputs that end its loops"


def profile(
    model: str | os.PathLike[str], *, on_progress: Listener | None = None, **options: Unpack[ProfileOptions]
) -> Result[ProfileRow]:
    """Profiles a framework's model, MLIR, a compiled module or a tuned folder, and gives a result with one row.

    `options` have the names of the command's flags. Raises TilegaugeError on bad input.
    """
    refuse_unknown("profile", options, ProfileOptions)
    settings, path = Settings.for_models(options), Path(model).absolute()
    # A source is compiled for the device that is named.
    named_target = TARGETS.get((options.get("device") or "").partition("://")[0])
    if named_target and not options.get("target"):
        settings = replace(settings, target=named_target)
    _refuse_what_cannot_work(path, options, settings)
    problem = model_problem(model, options)
    settings = with_tuned_threads(settings, problem)
    with ExitStack() as stack:
        if is_source(path) or problem.is_delivered:
            stack.enter_context(using(settings.cache))
        if settings.interpreter:
            stack.enter_context(connected(settings.interpreter))
        job = _Profile(problem, options, settings, on_progress)
        row = job.run()
        if settings.peer and row["status"] == "wrong":
            job.report("looking for the wrong node", 0.95)
            row = with_wrong_node(row, problem, job.settings, job.runtime)
    recorded = cast(SettingsRecord, replace(job.settings, python=None).recorded())
    return Result("profile", job.machine, recorded | {"runtime_flags": list(job.runtime.flags)}, [row])


def _refuse_what_cannot_work(path: Path, options: ProfileOptions, settings: Settings) -> None:
    if settings.cluster:
        raise TilegaugeError("a profile is of one machine, so takes no cluster; `python` reaches another")
    if settings.precision != "f32":
        raise TilegaugeError("a profile is of the model as IREE compiles it; precision is for `tune` and `bench`")
    if (repeat := options.get("repeat")) is not None and repeat < 1:
        raise TilegaugeError(f"repeat must be 1 or more, not {repeat}")
    if not is_source(path) and (settings.compile_flags or settings.arch):
        raise TilegaugeError(f"{path.name} is compiled already; compiler flags and --arch need its source")
    if settings.peer and not needs_import(path):
        raise TilegaugeError(f"--peer runs the model in its framework, so it needs the {either(IMPORTERS)} file")
    if settings.peer and path.suffix.lower() == ".onnx" and not find_spec("onnxruntime"):
        raise TilegaugeError('--peer needs the "onnx" extra; run `pip install onnx onnxruntime`')


def _mark_rewrites(kernels: Sequence[DispatchRow], cpu: Cpu, linalg: Op, scenario: Scenario) -> None:
    found, nodes = find_matches(linalg, scenario.program.function, scenario.program.timed_shapes), scenario.nodes
    matches = (match for match in found if MatchSpace(cpu, match).seeds())
    taken = {name for match in matches for place in match.places for name in source_names([place], nodes)}
    for kernel in kernels:
        if kernel.get("nodes"):
            kernel["has_rewrite"] = not taken.isdisjoint(kernel["nodes"])


class _Profile:
    def __init__(self, problem: Mlir, options: ProfileOptions, settings: Settings, listener: Listener | None) -> None:
        self._problem, self._options, self._listener = problem, options, listener
        self._peer: Peer | None = None
        python = settings.interpreter
        host = machine_of(python)
        self.settings, self.machine = settings.on(host), describe_machine(host)
        detected = usual_driver(problem.source)
        driver = detected if settings.on_cpu else settings.driver
        runtime = model_runtime(options, driver, self.settings.threads, python)
        self.runtime = replace(runtime, tools=settings.tools, cache_bytes=last_cache_bytes(self.machine))

    def report(self, activity: str, done: float) -> None:
        if self._listener:
            self._listener(Progress(self._problem.name, activity, done, 1))

    def run(self) -> ProfileRow:
        row: ProfileRow = {"name": self._problem.name, "path": os.fspath(self._problem.path), **untimed("ok")}
        row |= {"peak_rss_bytes": None, "cpu_percent": None, "kernels": [], "device": self.runtime.driver}
        with Runner(self.runtime) as runner:
            runner.launch()
            self.report("reading the model", 0)
            imported = import_file(self._problem, self.settings)
            facts = runner.describe()
            self.machine["iree_runtime"] = facts["version"]
            if facts["device"]:
                self.machine["device"] = facts["device"].partition("\n")[0]
            module = module_of(imported, self.settings, runner, lambda: self.report("compiling", 0.2))
            if isinstance(module, Failure):
                failure = imported.diagnosed(module, self.settings)
                return row | {**outcome(Verdict(failure.status, failure.reason, reproducer=failure.reproducer))}
            self.machine = module.machine | self.machine
            scenario, callee = module_scenario(imported, module, runner)
            row["function"], row["inputs"] = scenario.program.function, scenario.facts["inputs"]
            row["simulated"], row["device_io"] = facts["simulated"], scenario.device_io
            if "open_dims" in scenario.facts:
                row["open_dims"] = scenario.facts["open_dims"]
            cases, timeout_s = scenario.timed(scenario.cases()), self.settings.timeout_s
            try:
                self.report("timing", 0.6)
                with hostlock.alone():
                    self._time(runner, callee, cases, row)
                    memory = runner.memory(callee, cases, timeout_s)
                self._check(runner, scenario, callee, module.build, row)
                if scenario.decoder:
                    self.report("generating", 0.8)
                    peer = self._peer if "peer_median_ns" in row else None
                    row["generation"] = time_generation(runner, scenario, callee.executable, peer, timeout_s)
            except (WorkerLost, CallFailed) as error:
                failure = error.failure
                return row | {"status": failure.status, "reason": self._explained(failure, runner, callee, cases)}
            is_worth_threads = self.settings.threads > 1 and time_ns(row) > THREADS_MATTER_NS
            threaded = None
            if self.runtime.driver == "local-sync" and is_worth_threads and not row["crowded"]:
                threaded = speed_on_local_task(runner, callee, cases, timeout_s)
            runner.restart()  # recording loads the model a second time
            self.report("recording the kernels", 0.85)
            calls, capture = calls_to_record(time_ns(row)), self._options.get("capture")
            recording = runner.profile(callee, cases, calls, timeout_s, Path(capture) if capture else None)
            if scenario.nodes and module.binary and recording.dispatches:
                ours = spans_of(recording.dispatches, nodes_by_call(module.binary.ir("flow"), scenario.nodes))
                peer, peers = self._peer, []
                if peer and peer.label == "onnxruntime" and not peer.on_gpu and row.get("peer_percent"):
                    peers = peer_by_node(runner, peer, cases, row["peer_median_ns"], timeout_s)
                row["nodes"] = node_rows(scenario.nodes, list(ours), peers)
        row = {**row, **with_pools(memory, recording)}
        origins = module.binary.origins(scenario.nodes, scenario.usage) if module.binary else {}
        self._add_breakdown(row, origins, recording, module.target)
        if isinstance(module.target, Cpu) and module.linalg:
            _mark_rewrites(row["kernels"], module.target, module.linalg, scenario)
        is_here = self.runtime.driver.startswith("local") and not is_remote(self.runtime.python)
        is_generic = is_here and not module.binary and host_has_avx() and lacks_avx(module.path)
        row["next_steps"] = list(next_steps(row, self.settings.threads, is_generic, threaded))
        return row

    def _explained(self, failure: Failure, runner: Runner, callee: Callee, cases: Sequence[Case]) -> str:
        if failure.status == "timed_out":
            return f"{failure.reason}; {_TIMEOUT_HINT}"
        is_index = failure.status == "crashed" and crashes_on_an_index(runner, callee, cases, self.settings.timeout_s)
        return f"{failure.reason}; {_INDEX_HINT}" if is_index else failure.reason

    def _time(self, runner: Runner, callee: Callee, cases: Sequence[Case], row: ProfileRow) -> None:
        """Adds the times to `row`."""
        repeat, timeout_s = self._options.get("repeat"), self.settings.timeout_s
        row["load_ns"] = runner.load(callee, cases)
        first_calls = [runner.call(callee, case, timeout_s)[1] for case in cases]
        counts_first = self._options.get("warmup") is False
        turns = Turns(blocks=list(first_calls[:repeat]) if counts_first else [])
        if counts_first and len({case.shapes for case in cases}) > 1:
            turns.blocks = [joined(cases, first_calls)]

        def calls_left() -> int:
            return repeat - sum(len(block.samples_ns) for block in turns.blocks) if repeat else 0

        def turn(_: Turns) -> Block:
            return runner.measure(callee, cases, _TURN_NS, timeout_s, most=calls_left())

        def unfinished(active: Sequence[Turns]) -> Sequence[Turns]:
            is_finished = calls_left() <= 0 if repeat else model_is_timed(turns)
            return [] if is_finished else active

        take_turns(unfinished([turns]), turn, unfinished, self.runtime.host_threads, True, most_rounds=math.inf)
        if turns.failure:
            raise WorkerLost(turns.failure)
        samples = turns.samples_ns
        npu_ns = [block.npu_ns for block in turns.blocks if block.npu_ns is not None]
        row |= {"first_call_ns": first_calls[0].samples_ns[0], "calls": len(samples), "mean_ns": round(fmean(samples))}
        row |= {**sample_fields(turns, _KEPT_SAMPLES), "median_ns": turns.median_ns}
        row |= {"p90_ns": round(quantile(samples, 0.9)), "p99_ns": round(quantile(samples, 0.99))}
        row["cpu_percent"] = round(100 * row.pop("cores_used"), 1)
        row["npu_percent"] = round(100 * sum(npu_ns) / turns.spent_ns, 1) if npu_ns else None

    def _check(self, runner: Runner, scenario: Scenario, callee: Callee, build: Build | None, row: ProfileRow) -> None:
        """Adds the verdict to `row`, and the peer's time."""
        timeout_s = self.settings.timeout_s
        checker = Checker(scenario, timeout_s, has_worker=not self.runtime.tools)
        if self.settings.peer and scenario.framework:
            self.report("timing the framework", 0.7)
            checker.ask_framework(runner)
            if checker.answers.peer_reason:
                row |= {"peer": scenario.framework.label, "peer_reason": checker.answers.peer_reason}
            else:
                self._peer = peer_of(scenario, runner) or scenario.framework
                timed = scenario.timed(checker.cases)
                timing, peer = beside_peer(runner, callee, scenario.callee(self._peer), timed, timeout_s)
                row |= {**peer_fields(timing, peer)}
                add_peer_by_case(row, timing, peer)
        if not checker.answers.by_source:
            checker.keep_timed_cases()  # the others would have no answer
        runner.keep_only([self._peer] if self._peer else [], owner="model")  # timing has changed state and inputs
        with hostlock.busy():
            check = checker.check(checker.run(runner, callee, timeout_s))
        if build and checker.answers.by_source and check.status != "wrong":

            def outputs(own: Callee, case: Case) -> list[Array]:
                with hostlock.busy():
                    return runner.outputs(own, case, timeout_s)

            check = LayerCheck(scenario, checker.answers, self.settings).refined(check, build, self._compile, outputs)
        if repeats_dispatches(self.settings.compile_flags):
            check = Check("unverified", f"{REPEAT_FLAG} changes the answer of a right model")
        elif checker.sources:
            row["checked_against"] = checker.sources
        row |= {"status": check.status, "reason": check.reason}
        if check.layer:
            row["first_wrong_node"] = check.layer
        if check.deviation:
            row |= {**error_fields(check.deviation)}

    def _compile(self, build: Build) -> Binary | Failure:
        with open_session(self.settings, runs=False) as session:
            return session.compile(build)

    def _add_breakdown(
        self, row: ProfileRow, origins: Mapping[str, Origin], recording: Recording, target: Target | None
    ) -> None:
        runtime = self.runtime
        row |= {**breakdown(recording, origins)}
        if origins and recording.dispatches and isinstance(target, Gpu):
            self.report("measuring the roofs", 0.9)
            if roofs := self._gpu_roofs(row["kernels"], target):
                row |= {**breakdown(recording, origins, roofs, target.cache_bytes)}
        # On a busy host the CPU's roofs cannot be measured.
        if not (origins and recording.dispatches and runtime.driver.startswith("local")) or row["crowded"]:
            return
        threads = 1 if runtime.driver == "local-sync" else runtime.threads
        watching = watching_load(min(threads, runtime.host_threads))
        with Runner(replace(runtime, threads=threads)) as runner, hostlock.alone(), watching as load:
            roofs = runner.roofs()
        row["crowded"] = load.is_crowded
        if not load.is_crowded:
            # No dispatch runs above its roof, so a faster one shows that BLAS met a slow spell.
            rates = [(kernel.get("gflops") or 0, kernel.get("integer")) for kernel in row["kernels"]]
            roofs["gflops"] = round(max([roofs["gflops"], *(rate for rate, integer in rates if not integer)]), 1)
            if isinstance(target, Cpu) and (of_integers := [rate for rate, integer in rates if integer]):
                roofs["integer_gops"] = round(max(roofs["gflops"] * byte_speed(target), *of_integers), 1)
            row |= {**breakdown(recording, origins, roofs, runtime.cache_bytes)}

    def _gpu_roofs(self, kernels: Sequence[DispatchRow], gpu: Gpu) -> Roofs | None:
        rates: dict[str, float] = {}  # the best of the dispatches under each roof, which none of them runs above
        for kernel in kernels:
            roof = "integer_gops" if kernel.get("integer") else "half_gflops" if kernel.get("half") else "gflops"
            rates[roof] = max(rates.get(roof, 0), kernel.get("gflops") or 0)
        roofs = gpu_roofs(self.settings, gpu, rates.keys() - {"gflops"})
        return roofs and cast(Roofs, {name: max(cast(float, rate), rates.get(name, 0)) for name, rate in roofs.items()})

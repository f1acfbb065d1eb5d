"""Times a whole model, watches its memory, and says where its time goes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tilegauge.api.advice import next_steps
from tilegauge.api.options import ProfileOptions, refuse_unknown
from tilegauge.compiler.build import Failure
from tilegauge.compiler.eviction import using
from tilegauge.compiler.module import driver_for, lacks_avx
from tilegauge.compiler.repeats import REPEAT_FLAG, repeats_dispatches
from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import host_has_avx, last_cache_bytes
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import DRIVERS, Settings, split_command
from tilegauge.frontends.signature import (
    Tolerance,
    model_share,
)
from tilegauge.measure.rows import ratio_fields, reference_fields
from tilegauge.measure.stats import quantile, spread, thinned
from tilegauge.measure.timing import Turns, beside_reference, model_is_timed
from tilegauge.measure.verify import describe_mismatch
from tilegauge.records.result import Result, Row
from tilegauge.records.run import MachineRecord
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import connected, is_remote, machine_of
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner, Runtime, open_runner
from tilegauge.tuning.breakdown import record_kernels, with_origins
from tilegauge.tuning.call import Call, Request, parameter_file
from tilegauge.tuning.model_file import SOURCE_SUFFIXES, Model, compile_for_torq, compile_model, open_model
from tilegauge.tuning.session import describe_machine

_TURN_NS = 50_000_000
_KEPT_SAMPLES = 2000
_PEER_ROUNDS = 9
_CURES = {
    "crashed": "IREE checks no index, so first check the inputs, such as token ids past the vocabulary",
    "timed_out": "raise --timeout if the model is merely slow, or check the inputs that end its loops",
}


def profile(model: str | os.PathLike[str], *, on_progress: Listener | None = None, **options: Any) -> Result:
    """Profiles a .vmfb, .mlir, .mlirbc or .onnx file, and gives a result with one row.

    `options` are `function`, `inputs`, `expected_outputs`, `rtol`, `atol`, `dims`, `parameters`, `device`, `python`,
    `repeat`, `warmup`, `device_io`, `feed_back`, `tda`, `runtime_flags` and `capture`; and, as for `bench`, `threads`,
    `target`, `arch`, `compile_flags`, `peer`, `timeout`, `iree_bin_dir` and `cache_dir`. Raises
    TilegaugeError on bad input.
    """
    refuse_unknown("profile", options, ProfileOptions)
    request = Request.take(options)
    settings = Settings.for_models(options)
    path = Path(model).absolute()
    # A source is compiled for the device that is named.
    targets = {driver: target for target, driver in DRIVERS.items()}
    if not options.get("target") and (target := targets.get((request.device or "").partition("://")[0])):
        settings = replace(settings, target=target)

    def tell(activity: str, done: float) -> None:
        if on_progress:
            on_progress(Progress(path.stem, activity, done, 1))

    if settings.cluster:
        raise TilegaugeError("a profile is of one machine, so takes no cluster; `python` reaches another")
    python = split_command(request.python)
    with ExitStack() as stack:
        if path.suffix.lower() in SOURCE_SUFFIXES:
            stack.enter_context(using(settings.cache))
        if python:
            stack.enter_context(connected(python))
        job = _Profile(path, request, settings, tell)
        row = {"name": path.stem, "path": os.fspath(model), **job.run()}
    return Result("profile", job.machine, job.settings.recorded() | {"runtime_flags": list(job.runtime.flags)}, [row])  # type: ignore[arg-type]


class _Profile:
    def __init__(self, path: Path, request: Request, settings: Settings, tell: Callable[[str, float], None]) -> None:
        self._path, self._request, self.settings, self._tell = path, request, settings, tell
        self._is_source = path.suffix.lower() in SOURCE_SUFFIXES
        self._tolerance = Tolerance(request.rtol, request.atol)
        self.machine: MachineRecord = {}
        self._refuse_what_cannot_work()
        device = request.device or (None if settings.target == "cpu" else settings.driver)
        detected = "local-task" if self._is_source else driver_for(path)
        python = split_command(request.python)
        self._host = machine_of(python)
        settings = self.settings = settings.on(self._host)
        parameters = [parameter_file(text) for text in request.parameters]
        tools = None if python else settings.bin_dir
        self.runtime = Runtime(
            device or detected, settings.threads, python, request.runtime_flags, request.tda, parameters, tools
        )

    def _refuse_what_cannot_work(self) -> None:
        request, settings = self._request, self.settings
        if not self._path.is_file():
            raise TilegaugeError(f"cannot read {self._path}: no such file")
        if request.repeat is not None and request.repeat < 1:
            raise TilegaugeError(f"repeat must be 1 or more, not {request.repeat}")
        if not self._is_source and (settings.compile_flags or settings.arch):
            raise TilegaugeError(f"{self._path.name} is compiled already; compiler flags and --arch need its source")
        if settings.peer and self._path.suffix.lower() != ".onnx":
            raise TilegaugeError("--peer runs the model in ONNX Runtime, so it needs the .onnx file")
        if settings.peer and not find_spec("onnxruntime"):
            raise TilegaugeError('--peer needs the "onnx" extra; run `pip install onnx onnxruntime`')

    def run(self) -> Row:
        request, settings = self._request, self.settings
        row: Row = {"status": "ok", "reason": "", "median_ns": None, "samples_ns": [], "peak_rss_bytes": None}
        row |= {"cpu_percent": None, "kernels": [], "device": self.runtime.driver}
        with closing(open_runner(self.runtime, settings.timeout_s)) as runner:
            self._tell("reading the model", 0)
            source = open_model(self._path, request.dims, request.inputs, settings)
            started = runner.start()
            self.machine = describe_machine(self._host, iree_runtime=started["version"])
            if started["device"]:
                self.machine["device"] = started["device"].partition("\n")[0]
            model = self._compiled(source, started)
            if isinstance(model, Failure):
                return row | {"status": model.status, "reason": model.reason}
            self.machine = {**model.machine, **self.machine}  # type: ignore[typeddict-item]
            call = Call.of(model, runner.read(model.path), request)
            row |= {"function": call.function, "simulated": started["simulated"], "device_io": request.device_io}
            row["inputs"] = "given" if request.inputs or not call.case.inputs else "made up"
            try:
                self._tell("timing", 0.6)
                with hostlock.alone():
                    row["load_ns"] = call.set_up(runner)
                    outputs, timed = self._time(runner)
                    row |= timed | runner.memory()
                row |= self._check(runner, model, call, outputs)
            except WorkerLost as lost:
                return row | {"status": lost.failure.status, "reason": f"{lost}; {_CURES[lost.failure.status]}"}
        self._tell("recording the kernels", 0.85)
        row |= self._kernels(model, call, started, row["median_ns"])
        if row["device_peak_bytes"] is not None:
            row["device_peak_bytes"] += row.get("pool_peak_bytes", 0)
        generic = (
            self.runtime.driver.startswith("local")
            and not is_remote(self.runtime.python)
            and host_has_avx()
            and lacks_avx(model.path)
        )
        return row | {"next_steps": list(next_steps(row, settings.threads, generic))}

    def _compiled(self, source: Model, started: Mapping[str, Any]) -> Model | Failure:
        if not self._is_source:
            return source
        if self.runtime.driver == "torq":
            return compile_for_torq(source, self.settings, started)
        return compile_model(
            source, replace(self.settings, python=self._request.python), lambda: self._tell("compiling", 0.2)
        )

    def _time(self, runner: Runner) -> tuple[list[Array], Row]:
        """The first call's outputs, and the times."""
        repeat = self._request.repeat
        outputs, first = runner.first_call()
        turns = Turns(blocks=[] if self._request.warmup else [first])
        count = len(turns.blocks)
        with beside_reference(self.runtime.reference_threads) as time_reference:
            while count < repeat if repeat else not model_is_timed(turns):
                turns.blocks.append(runner.measure(_TURN_NS, repeat and repeat - count))
                count += len(turns.blocks[-1].samples_ns)
                time_reference([turns])
        samples = turns.samples_ns
        npu_ns = [block.npu_ns for block in turns.blocks if block.npu_ns is not None]
        return outputs, {
            "first_call_ns": first.samples_ns[0],
            "calls": len(samples),
            "median_ns": turns.median_ns,
            "samples_ns": thinned(samples, _KEPT_SAMPLES),
            **reference_fields(turns),
            "mean_ns": round(fmean(samples)),
            "p90_ns": round(quantile(samples, 0.9)),
            "p99_ns": round(quantile(samples, 0.99)),
            "spread": round(spread(samples), 4),
            "steady": turns.steady,
            "cpu_percent": round(100 * turns.cores_used, 1),
            "npu_percent": round(100 * sum(npu_ns) / sum(samples), 1) if npu_ns else None,
        }

    def _check(self, runner: Runner, model: Model, call: Call, outputs: Sequence[Array]) -> Row:
        answers = {"expected output": call.expected} if call.expected else {}
        row: Row = {}
        if self.settings.peer and model.graph:
            self._tell("timing ONNX Runtime", 0.7)
            try:
                answers["onnxruntime"], row = self._peer(
                    runner, [port.name for port in model.graph.inputs], model.inputs
                )
            except _PeerFailed as failed:
                row = {"peer": "onnxruntime", "peer_reason": str(failed)}
        if repeats_dispatches(self.settings.compile_flags):
            return row | {"status": "unverified", "reason": f"{REPEAT_FLAG} changes the answer of a right model"}
        if not answers:
            finite = all(np.isfinite(output.astype(np.float64)).all() for output in outputs)
            reason = "nothing was given to check against" + ("" if finite else ", and the outputs hold NaN or infinity")
            return row | {"status": "unverified", "reason": reason}
        row["checked_against"] = " and ".join(answers)
        for source, arrays in answers.items():
            share = model_share([*arrays, *outputs], call.results)
            if mismatch := describe_mismatch(outputs, [self._tolerance.around(array, share) for array in arrays]):
                return row | {"status": "wrong", "reason": f"against {source}, {mismatch}"}
        return row

    def _peer(self, runner: Runner, names: Sequence[str], inputs: Sequence[Array]) -> tuple[list[Array], Row]:
        """In a process of its own, so that its memory is not counted as the model's."""
        ours, theirs = Turns(), Turns()
        with closing(Runner(self.runtime.for_libraries(), self.settings.timeout_s)) as peer, hostlock.alone():
            with _as_peer():
                peer.load_onnx(self._path, names, inputs)
                outputs, first = peer.first_call()
            for _ in range(_PEER_ROUNDS if first.samples_ns[0] < 1e9 else 3):
                ours.blocks.append(runner.measure(2 * _TURN_NS))
                with _as_peer():
                    theirs.blocks.append(peer.measure(2 * _TURN_NS))
        ratio = ratio_fields("peer_percent", ours.speed_against(theirs), scale=100)
        return outputs, {"peer": "onnxruntime", "peer_median_ns": theirs.median_ns, **ratio}

    def _kernels(self, model: Model, call: Call, started: Mapping[str, Any], median_ns: float) -> Row:
        runtime, timeout_s = self.runtime, self.settings.timeout_s
        keep = Path(self._request.capture) if self._request.capture else None

        row = record_kernels(model.path, call, runtime, started, median_ns, timeout_s, keep)
        if model.kernels and row.get("kernels") and not runtime.driver.startswith("local"):
            row["kernels"] = with_origins(row["kernels"], model.kernels, {}, 0)  # the CPU's roofs say nothing of a GPU
        elif model.kernels and row.get("kernels"):
            threads = 1 if runtime.driver == "local-sync" else runtime.threads
            with closing(Runner(runtime.for_libraries(threads), timeout_s)) as runner, hostlock.alone():
                row["roofs"] = runner.roofs(last_cache_bytes(self.machine))
            # No kernel runs above the roof, so a faster one shows that BLAS met a slow spell.
            flops = (
                (model.kernels.get(k["name"], {}).get("flops") or 0) / (k["median_ns"] or inf) for k in row["kernels"]
            )
            row["roofs"]["gflops"] = round(max(row["roofs"]["gflops"], *flops), 1)
            row["kernels"] = with_origins(row["kernels"], model.kernels, row["roofs"], last_cache_bytes(self.machine))
        return row


class _PeerFailed(Exception):
    pass


@contextmanager
def _as_peer() -> Iterator[None]:
    """Keeps ONNX Runtime's failure from being taken for the model's."""
    try:
        yield
    except WorkerLost as lost:
        raise _PeerFailed(str(lost)) from lost

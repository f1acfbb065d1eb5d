"""Splits a model's time among its kernels, in a run of its own so that recording disturbs no timing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilegauge.capture.invocations import captured_kernels, pool_peak_bytes, torq_kernels
from tilegauge.capture.tables import read_capture
from tilegauge.compiler.process import Child, run_together
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import copy_whole
from tilegauge.records.result import Row
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import Finished, connected, is_remote
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.commands import input_flags
from tilegauge.runtime.runner import Runner, Runtime
from tilegauge.runtime.tools import cause_of
from tilegauge.runtime.worker.runtime import GPU_DRIVERS
from tilegauge.tuning.call import Call

_FAMILIES = "queue-events,host-execution,memory-events,executable-metadata"
_GPU_FAMILIES = "dispatch-events,device-queue-events"
_RECORDED_NS = 200_000_000
_MOST_INVOCATIONS = 100


def invocations_for(median_ns: float) -> int:
    """With the warm-up."""
    return 1 + max(5 if median_ns < 1e9 else 1, min(_MOST_INVOCATIONS, round(_RECORDED_NS / median_ns)))


def _run_beside(runtime: Runtime, command: Sequence[str], folder: Path, timeout_s: float) -> Child | Finished:
    if runtime.python and is_remote(runtime.python):
        with connected(runtime.python) as board:
            return board.run(command, folder, timeout_s)
    return run_together([(command, folder)], timeout_s)[0]


def record_capture(
    module: Path,
    function: str,
    case: Case,
    runtime: Runtime,
    started: Mapping[str, Any],
    invocations: int,
    timeout_s: float,
    keep: Path | None = None,
) -> Row:
    """Python cannot capture, so IREE's benchmark tool does, from the same installation as the worker's runtime.

    It serves GPUs too, whose kernels are then timed by the device's own clock.
    """
    on_gpu = runtime.driver.startswith(GPU_DRIVERS)
    with TemporaryDirectory() as scratch:
        capture_file = Path(scratch, "run.ireeprof")
        command = [
            str(Path(started["tools"], "iree-benchmark-module")),
            f"--module={runtime.placed(module)[0]}",
            "--module_mode=mmap",
            f"--device={runtime.driver}",
            f"--function={function}",
            *input_flags(Path(scratch), case),
            *started["flags"],
            *runtime.with_parameters_placed().parameter_flags,
            f"--benchmark_min_time={invocations}x",
            f"--device_profiling_mode={_GPU_FAMILIES if on_gpu else _FAMILIES}",
            f"--device_profiling_output={capture_file.name}",
        ]
        # IREE holds 4,096 events between flushes, and by default flushes only between calls.
        for flush in ([], ["--device_profiling_flush_interval_ms=1"]):
            with hostlock.alone():
                child = _run_beside(runtime, [*command, *flush], Path(scratch), timeout_s * invocations)
            if child.status:
                return {"kernels_reason": f"this runtime recorded no capture ({cause_of(child)})"}
            capture = read_capture(capture_file)
            row: Row = {"kernels": captured_kernels(capture, invocations), "dropped_records": capture.dropped_records}
            row["pool_peak_bytes"] = pool_peak_bytes(capture)
            if on_gpu and not row["kernels"]:
                row["kernels_reason"] = "this device gives no timestamps"
            if keep:
                copy_whole(capture_file, keep)
            capture_file.unlink()
            if not capture.dropped_records:
                break
    return row


def record_kernels(
    module: Path,
    call: Call,
    runtime: Runtime,
    started: Mapping[str, Any],
    median_ns: float,
    timeout_s: float,
    keep: Path | None = None,
) -> Row:
    """On any device. `keep` gets the capture, or Torq's trace."""
    invocations = invocations_for(median_ns)
    if runtime.driver == "torq":
        with TemporaryDirectory() as scratch:
            return _record_on_torq(module, call, runtime, invocations, Path(scratch, "torq.csv"), timeout_s, keep)
    # IREE's tool cannot call an importer's asynchronous twin. The plain function runs the same kernels.
    function = call.function.removesuffix("$async")
    return record_capture(module, function, call.case, runtime, started, invocations, timeout_s, keep)


def _record_on_torq(
    module: Path, call: Call, runtime: Runtime, invocations: int, trace: Path, timeout_s: float, keep: Path | None
) -> Row:
    try:
        with ExitStack() as stack:
            board = stack.enter_context(connected(runtime.python or ())) if is_remote(runtime.python) else None
            flags = [*runtime.flags, f"--torq_profile_host={board.place(trace.name) if board else trace}"]
            runner = stack.enter_context(closing(Runner(replace(runtime, flags=flags), timeout_s)))
            stack.enter_context(hostlock.alone())
            runner.start()
            runner.read(module)
            call.set_up(runner)
            for _ in range(invocations):
                runner.measure(0)
            runner.finish()
            if board:
                board.take(trace.name, trace)
        if keep:
            copy_whole(trace, keep)
        return {"kernels": torq_kernels(trace, invocations)}
    except (WorkerLost, TilegaugeError, OSError) as error:
        return {"kernels_reason": f"Torq wrote no trace ({error})"}


def with_origins(
    kernels: Sequence[Row], origins: Mapping[str, Mapping[str, Any]], roofs: Mapping[str, float], cache_bytes: int
) -> list[Row]:
    """Adds what the source says of each kernel, and how near it comes to the lower of two roofs, if there are any."""
    rows = []
    for kernel in kernels:
        row = kernel | {key: value for key, value in origins.get(kernel["name"], {}).items() if value is not None}
        if "flops" in row and "bytes" in row and row["median_ns"]:
            row["gflops"] = float(f"{row['flops'] / row['median_ns']:.4g}")
        if roofs and "gflops" in row:
            gbps = roofs["cache_gbps" if row["bytes"] <= cache_bytes / 2 else "memory_gbps"]
            least_ns = {"compute": row["flops"] / roofs["gflops"], "memory": row["bytes"] / gbps}
            bound = max(least_ns, key=least_ns.__getitem__)
            row |= {"bound": bound, "roof_percent": round(100 * least_ns[bound] / row["median_ns"], 1)}
        rows.append(row)
    return rows

"""Splits a module's time among its dispatches, in a process of its own so that recording disturbs no timing."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from tilegauge.capture.invocations import captured_kernels, pool_peak_bytes, torq_kernels
from tilegauge.capture.tables import read_capture
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import write_whole
from tilegauge.core.overwrite import CAPTURE, replacing_output
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee, Runtime, RuntimeFacts
from tilegauge.runtime.board import connected
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.commands import input_flags, module_flags
from tilegauge.runtime.tools import cause_of
from tilegauge.runtime.worker_backend import WorkerBackend

_PROGRAM = "iree-benchmark-module"
_FAMILIES = "queue-events,host-execution,memory-events,executable-metadata"
_WORKERS_FAMILY = "command-region-events"  # which slows tiny kernels, so only a capture that is kept has it
_GPU_FAMILIES = "dispatch-events,device-queue-events"
RECORDED_NS = 200_000_000
_MOST_CALLS = 100


@dataclass(frozen=True)
class DispatchTime:
    name: str
    calls: int  # in one call of the module
    median_ns: float  # of one of those
    total_ns: float  # of them all
    share: float  # of the time of all dispatches
    threads_used: float | None = None
    npu_share: float | None = None  # on Torq, the part of its time that went on waiting for the NPU
    uses_host_cpu: bool | None = None  # on Torq
    workgroups: int | None = None  # of one call


@dataclass(frozen=True)
class Recording:
    dispatches: list[DispatchTime] = field(default_factory=list)  # the slowest first
    reason: str = ""  # why there are none, or which are missing
    dropped_records: int | None = None
    pool_peak_bytes: int | None = None


def blended(recordings: Sequence[Recording]) -> Recording:
    """Joins those of several cases. A dispatch gets the mean of its shares, of the totals' geometric mean."""
    if len(recordings) == 1 or not all(one.dispatches for one in recordings):
        return min(recordings, key=lambda one: len(one.dispatches))
    whole_ns = geometric_mean(sum(dispatch.total_ns for dispatch in one.dispatches) or 1 for one in recordings)
    by_name: dict[str, list[DispatchTime]] = defaultdict(list)
    for dispatch in (dispatch for one in recordings for dispatch in one.dispatches):
        by_name[dispatch.name].append(dispatch)
    dispatches = []
    for own in by_name.values():
        share, longest = sum(one.share for one in own) / len(recordings), max(own, key=lambda one: one.total_ns)
        # A median leaves out the stalls that a total holds.
        typical = sum(one.share * one.median_ns / (one.total_ns or 1) for one in own) / len(recordings)
        dispatches.append(
            replace(longest, median_ns=round(typical * whole_ns), total_ns=round(share * whole_ns), share=share)
        )
    dropped, pools = ([getattr(one, key) for one in recordings] for key in ("dropped_records", "pool_peak_bytes"))
    dispatches.sort(key=lambda dispatch: -dispatch.share)
    return Recording(dispatches, "", None if None in dropped else sum(dropped), None if None in pools else max(pools))


def calls_to_record(call_ns: float, fewest: int = 5, recorded_ns: int = RECORDED_NS) -> int:
    """Returns as many calls as take about `recorded_ns`, and at least `fewest` unless they are slow."""
    return max(fewest if call_ns < 1e9 else 1, min(_MOST_CALLS, round(recorded_ns / max(1, call_ns))))


def record(
    runtime: Runtime, facts: RuntimeFacts, callee: Callee, case: Case, calls: int, timeout_s: float, keep: Path | None
) -> Recording:
    """Records `calls` calls, after a warm-up. `keep` gets the capture, or Torq's trace."""
    with TemporaryDirectory() as scratch:
        if runtime.driver == "torq":
            file = Path(scratch, "torq.csv")
            recording = _trace_on_torq(runtime, callee, case, calls + 1, timeout_s, file)
        else:
            file = Path(scratch, "run.ireeprof")
            recording = _capture(runtime, facts, callee, case, calls + 1, timeout_s, file, bool(keep))
        if keep and file.exists():
            with replacing_output(keep, CAPTURE) as stream, file.open("rb") as made:
                shutil.copyfileobj(made, stream)
    return recording


def _capture(
    runtime: Runtime,
    facts: RuntimeFacts,
    callee: Callee,
    case: Case,
    calls: int,
    timeout_s: float,
    file: Path,
    is_kept: bool,
) -> Recording:
    """Python cannot capture, so IREE's benchmark program does, from the same installation as the worker's runtime.

    It serves GPUs too, whose dispatches are then timed by the device's own clock.
    """
    command = [str(Path(facts["tools"], _PROGRAM)), *module_flags(callee, runtime), *input_flags(file.parent, case)]
    command += [*facts["flags"], f"--benchmark_min_time={calls}x", f"--device_profiling_output={file.name}"]
    on_cpu = f"{_FAMILIES},{_WORKERS_FAMILY}" if is_kept else _FAMILIES
    command.append(f"--device_profiling_mode={_GPU_FAMILIES if runtime.is_gpu else on_cpu}")
    # IREE holds 4,096 events between flushes, and by default flushes only between calls.
    for flush in ([], ["--device_profiling_flush_interval_ms=1"]):
        file.unlink(missing_ok=True)
        with connected(runtime.python) as board, hostlock.alone():
            status, output = board.run([*command, *flush], file.parent, timeout_s * calls)
        if status:
            file.unlink(missing_ok=True)
            if "unsupported profiling mode" in output:
                return Recording(reason=f"this runtime ({facts['version']}) is too old to record kernels")
            hint = "; given the model's source, each dispatch is timed alone" if runtime.is_gpu else ""
            return Recording(reason=f"this runtime recorded no capture ({cause_of(_PROGRAM, status, output)}){hint}")
        try:
            capture = read_capture(file)
        except TilegaugeError:
            if flush:
                return Recording(reason="this runtime wrote a damaged capture")
            continue  # IREE now and then writes one that is damaged
        if not capture.dropped_records:
            break
    dispatches = [DispatchTime(**row) for row in captured_kernels(capture, calls)]
    reason = "this device gives no timestamps" if runtime.is_gpu and not dispatches else ""
    return Recording(dispatches, reason, capture.dropped_records, pool_peak_bytes(capture))


def _trace_on_torq(runtime: Runtime, callee: Callee, case: Case, calls: int, timeout_s: float, file: Path) -> Recording:
    try:
        with connected(runtime.python) as board:
            (trace,) = board.ask("locate", names=[file.name]) if board.is_remote else [file]
            flags = [*runtime.flags, f"--torq_profile_host={trace}"]
            with closing(WorkerBackend(replace(runtime, flags=flags))) as worker, hostlock.alone():
                for _ in range(calls):
                    worker.call(callee, case, timeout_s)
                worker.finish(timeout_s)  # Torq writes its trace only as the process exits
            if board.is_remote:
                write_whole(file, board.ask("take", name=file.name))
        return Recording([DispatchTime(**row) for row in torq_kernels(file, calls)])
    except (WorkerLost, TilegaugeError, OSError) as error:
        return Recording(reason=f"Torq wrote no trace ({error})")

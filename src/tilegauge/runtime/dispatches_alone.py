"""Splits a model's time among its dispatches by timing each alone, for a device on which IREE records no capture."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from tilegauge.compiler.build import Binary, DispatchBenchmark
from tilegauge.core.cases import Case
from tilegauge.core.units import few
from tilegauge.runtime.backend import Burst, Callee, on_device
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import DispatchTime, Recording
from tilegauge.runtime.worker_backend import WorkerBackend

_TIMED_NS = 20_000_000
_MOST_LAUNCHES = 100


def launch_ns(worker: WorkerBackend, binary: Binary, timeout_s: float) -> int | None:
    """Returns the time of one launch on the device, or None if the dispatch fails without its real inputs."""

    def timed(launches: int) -> Burst:
        case = Case(f"{launches} launches", (np.array(launches, np.int32),), None, scalars=frozenset([0]))
        return worker.measure(Callee(binary), [case], _TIMED_NS, timeout_s, warm_up=False, most=None)

    try:
        once = timed(1)
        launches = max(2, min(_MOST_LAUNCHES, round(_TIMED_NS / 2 / median(once.samples_ns))))
        return round(median(on_device(timed(launches), launches, once, 1).samples_ns))
    except WorkerLost:
        return None


def recording_of(benchmarks: Sequence[DispatchBenchmark], times_ns: Sequence[int | None]) -> Recording:
    pairs = list(zip(benchmarks, times_ns, strict=True))
    whole_ns = sum(one.calls * time_ns for one, time_ns in pairs if time_ns)
    dispatches = [
        DispatchTime(one.name, one.calls, time_ns, one.calls * time_ns, one.calls * time_ns / whole_ns)
        for one, time_ns in pairs
        if time_ns
    ]
    missing = [one.name for one, time_ns in pairs if not time_ns]
    reason = f"the time of {few(missing)}, with open sizes or a fault when run alone" if missing else ""
    return Recording(sorted(dispatches, key=lambda dispatch: -dispatch.share), reason)

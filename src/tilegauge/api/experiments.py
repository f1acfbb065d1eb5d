"""The further runs of a profile, each of which answers one question about the model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilegauge.core.cases import Case
from tilegauge.ir.types import dtype_of
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import FEWEST_ROUNDS, STEADY_ROUNDS, Timing, alternate, until
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Burst, Callee
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner

_PEER_BURST_NS, _DRIVER_BURST_NS = 100_000_000, 30_000_000
_PEER_ROUNDS = 9


def beside_peer(
    runner: Runner, ours: Callee, theirs: Callee, cases: Sequence[Case], timeout_s: float
) -> tuple[Timing, Timing]:
    """Times the model in alternation with its framework."""
    timing, peer = Timing(ours.executable, 0), Timing(theirs.executable, 0)

    def time_burst(side: Timing) -> Burst:
        return runner.measure(theirs if side is peer else ours, cases, _PEER_BURST_NS, timeout_s)

    def unfinished(active: Sequence[Timing]) -> Sequence[Timing]:
        if timing.failure or peer.failure:
            return []
        return active if len(peer.bursts) < (FEWEST_ROUNDS if peer.median_ns > 1e9 else _PEER_ROUNDS) else []

    with hostlock.alone():
        alternate([timing, peer], time_burst, unfinished, runner.runtime.host_threads)
    if timing.failure:
        raise WorkerLost(timing.failure)
    return timing, peer


def speed_on_local_task(runner: Runner, callee: Callee, cases: Sequence[Case], timeout_s: float) -> Estimate | None:
    """Returns how many times as fast the model is on `local-task` as on the runner's driver, if that can be told."""
    own, threaded = Timing(callee.executable, 0), Timing(callee.executable, 0)
    with Runner(replace(runner.runtime, driver="local-task")) as other, hostlock.alone():

        def time_burst(side: Timing) -> Burst:
            return (runner if side is own else other).measure(callee, cases, _DRIVER_BURST_NS, timeout_s)

        alternate([own, threaded], time_burst, until(0, STEADY_ROUNDS), runner.runtime.host_threads)
    return None if own.failure or threaded.failure or own.is_crowded else threaded.speed_against(own)


def crashes_on_an_index(runner: Runner, callee: Callee, cases: Sequence[Case], timeout_s: float) -> bool:
    """Says whether a model that has crashed runs well once its integer inputs are 0, which any table has."""
    for case in cases:
        inputs = tuple(array if dtype_of(array).roundoff else np.zeros_like(array) for array in case.inputs)
        if all(map(np.array_equal, inputs, case.inputs)):
            continue
        try:
            with hostlock.busy():
                runner.call(callee, replace(case, inputs=inputs), timeout_s)
            return True
        except WorkerLost:
            return False
    return False

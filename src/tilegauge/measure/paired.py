"""Times two modules in alternation, each in a process of its own, until their ratio is known."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from tilegauge.core.cases import Case
from tilegauge.core.pace import BURST_NS
from tilegauge.measure.change import Change, paired_change, settled
from tilegauge.measure.stats import fewest_for, quantile
from tilegauge.measure.timing import Series, alternate
from tilegauge.records.schema import MemoryFields
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Burst, Callee, Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.runtime import wait_until_idle

# A process can be lucky with its memory or its cores for as long as it lives, so both are replaced now and then.
_FEWEST_PROCESSES = 2
_PROCESS_S = 0.4
_TIMING_OVER_START = 4
# Interference only ever adds time, so the fast end of a burst repeats far better than its median.
_FAST_END = 0.1


@dataclass(eq=False)
class TimedSide(Series):
    runtime: Runtime
    callee: Callee
    cases: Sequence[Case]
    memory: list[MemoryFields] = field(default_factory=list)  # from each of its processes


def fast_ends_ns(series: Series) -> list[float]:
    return [quantile(burst.samples_ns, _FAST_END) for burst in series.bursts]


@dataclass(frozen=True)
class Terms:
    threshold: float
    risk: float
    budget_s: float
    timeout_s: float
    watch_memory: bool


def compare_paired(a: TimedSide, b: TimedSide, terms: Terms, on_progress: Callable[[float], None]) -> Change | None:
    """Returns B's change from A, or None if one failed. The budget gives way to the rounds that an interval needs."""
    spent_s, processes = 0.0, 0
    while True:
        on_progress(min(1.0, spent_s / terms.budget_s))
        left_s = (terms.budget_s - spent_s) / max(1, _FEWEST_PROCESSES - processes)
        spent_s += _time_in_new_processes([a, b] if processes % 2 else [b, a], terms, left_s)
        if a.failure or b.failure:
            return None
        processes += 1
        change = paired_change(fast_ends_ns(a), fast_ends_ns(b), terms.risk)
        if processes >= _FEWEST_PROCESSES and (settled(change.ratio, terms.threshold) or spent_s >= terms.budget_s):
            return change


def _time_in_new_processes(pair: Sequence[TimedSide], terms: Terms, left_s: float) -> float:
    """Adds rounds to both sides. Returns the seconds that it took, not counting the wait for the host."""
    with hostlock.alone(), ExitStack() as stack:
        wait_until_idle()  # the BLAS threads that computed the reference answer may still be spinning
        started = time.monotonic()
        runners = {side: stack.enter_context(Runner(side.runtime)) for side in pair}

        def time_burst(side: TimedSide) -> Burst:
            return runners[side].measure(side.callee, side.cases, BURST_NS, terms.timeout_s)

        def watch_memory(side: TimedSide) -> None:
            side.memory.append(runners[side].memory(side.callee, side.cases, terms.timeout_s))

        _for_each(pair, time_burst)  # it loads the module, and is not counted
        start_s = time.monotonic() - started
        end = started + min(left_s, start_s + max(_PROCESS_S, _TIMING_OVER_START * start_s))
        first = len(pair[0].bursts)
        fewest = first + math.ceil(fewest_for(terms.risk) / _FEWEST_PROCESSES)

        def both_go_on(active: Sequence[TimedSide]) -> Sequence[TimedSide]:
            is_early = len(active[0].bursts) < fewest or time.monotonic() < end
            return active if is_early and len(active) == len(pair) else []

        alternate(pair, time_burst, both_go_on, pair[0].runtime.host_threads, most_rounds=math.inf)
        if terms.watch_memory and len(pair[0].memory) < _FEWEST_PROCESSES:
            _for_each(pair, watch_memory)
        return time.monotonic() - started


def _for_each(sides: Sequence[TimedSide], action: Callable[[TimedSide], object]) -> None:
    for side in sides:
        try:
            if not side.failure:
                action(side)
        except WorkerLost as lost:
            side.failure = lost.failure

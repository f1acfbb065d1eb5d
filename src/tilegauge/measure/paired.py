"""Times two modules in turns, each in a process of its own, until their ratio is known."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.measure.change import Change, in_turns, settled
from tilegauge.measure.stats import fewest_for, quantile
from tilegauge.measure.timing import TURN_NS, Turns
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner, Runtime
from tilegauge.runtime.worker.runtime import wait_until_idle

# A process can be lucky with its memory or its cores for as long as it lives, so both are replaced now and then.
_FEWEST_SITTINGS = 2
_SITTING_S = 0.4
_SITTING_OVER_START = 4
# Interference only ever adds time, so the fast end of a turn repeats far better than its median.
_FAST_END = 0.1
# On a shared core, a call ends when the scheduler next gives it a slice, which can round two times to the same.
_CROWDED_CORES = 0.5


@dataclass(eq=False)
class Arm(Turns):
    runtime: Runtime
    module: Path
    set_up: Callable[[Runner], object]  # gives the inputs, and loads the function
    failure: Failure | None = None
    memory: list[dict[str, Any]] = field(default_factory=list)  # from each sitting
    crowded: list[bool] = field(default_factory=list)  # likewise: whether other programs held cores that it needed

    @contextmanager
    def keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerLost as lost:
            self.failure = lost.failure
            raise

    def seat(self, runner: Runner) -> None:
        runner.start()
        runner.read(self.module)
        self.set_up(runner)

    @property
    def turn_ns(self) -> list[float]:
        return [quantile(block.samples_ns, _FAST_END) for block in self.blocks]


@dataclass(frozen=True)
class Terms:
    threshold: float
    risk: float
    budget_s: float
    timeout_s: float
    watch_memory: bool


def duel(a: Arm, b: Arm, terms: Terms, tell: Callable[[float], None]) -> Change | None:
    """None if one of them failed. The budget gives way to the fewest rounds that an interval needs."""
    shuffler, spent_s, sittings = random.Random(0), 0.0, 0
    fewest = -(-fewest_for(terms.risk) // _FEWEST_SITTINGS)
    while True:
        tell(min(1.0, spent_s / terms.budget_s))
        left_s = (terms.budget_s - spent_s) / max(1, _FEWEST_SITTINGS - sittings)
        try:
            spent_s += _sitting([a, b][:: 1 if sittings % 2 else -1], terms, fewest, left_s, shuffler)
        except WorkerLost:
            return None
        sittings += 1
        change = in_turns(a.turn_ns, b.turn_ns, terms.risk)
        if sittings >= _FEWEST_SITTINGS and (settled(change.ratio, terms.threshold) or spent_s >= terms.budget_s):
            return change


def _others_busy_s() -> float:
    """The CPU time of every process on this host but our own; nothing where the system does not say."""
    try:
        with open("/proc/stat") as counts:
            user, nice, system = map(int, counts.readline().split()[1:4])
    except (OSError, ValueError):
        return 0.0
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - time.process_time()


def _sitting(pair: Sequence[Arm], terms: Terms, fewest: int, left_s: float, shuffler: random.Random) -> float:
    """Returns the seconds that it took, not counting the wait for the host."""
    with hostlock.alone(), ExitStack() as stack:
        wait_until_idle()  # the BLAS threads that computed the reference answer may still be spinning
        started = time.monotonic()
        runners = {one: stack.enter_context(closing(Runner(one.runtime, terms.timeout_s))) for one in pair}
        for one, runner in runners.items():
            with one.keeping_failure():
                one.seat(runner)
                runner.measure(TURN_NS)
        start_s = time.monotonic() - started
        end = started + min(left_s, start_s + max(_SITTING_S, _SITTING_OVER_START * start_s))
        rounds, first, busy_s, began = 0, len(pair[0].blocks), _others_busy_s(), time.monotonic()
        while rounds < fewest or time.monotonic() < end:
            for one in shuffler.sample(pair, len(pair)):
                with one.keeping_failure():
                    one.blocks.append(runners[one].measure(TURN_NS))
            rounds += 1
        ours_s = sum(block.cpu_ns for one in pair for block in one.blocks[first:]) / 1e9
        taken = (_others_busy_s() - busy_s - ours_s) / (time.monotonic() - began)
        for one, runner in runners.items():
            one.crowded.append(taken > max(0, (os.cpu_count() or 1) - one.runtime.threads) + _CROWDED_CORES)
            if terms.watch_memory and len(one.memory) < _FEWEST_SITTINGS:
                with one.keeping_failure():
                    one.memory.append(runner.memory())
        return time.monotonic() - started

"""Times executables in alternation, and holds the criteria for when to stop."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

import numpy as np

from tilegauge.compiler.build import Failure
from tilegauge.core.cases import Array
from tilegauge.core.pace import BURST_NS
from tilegauge.measure.host_load import watching_load
from tilegauge.measure.stats import Estimate, estimate, quantile, thinned
from tilegauge.runtime.backend import Burst, Executable
from tilegauge.runtime.client import WorkerLost

STEADY_WITHIN = 0.02
STEADY_ROUNDS = 6  # the fewest that give a paired ratio its 95% interval
STEADY_SAMPLES = 10
STEADY_LIMIT_NS = 250_000_000
FEWEST_ROUNDS = 3
MOST_ROUNDS = 400
KEPT_SAMPLES = 100  # so that the rows of a long sweep stay small
_UNDISTURBED = 0.2  # the share of calls that interference spares, even on a busy machine
_MODEL_LIMITS = ((0.7, 50), (3, STEADY_SAMPLES), (20, FEWEST_ROUNDS))  # seconds, and calls
# Saved runs are compared by the reference workload's time, so it must never change.
_REFERENCE_SHAPE = (64, 48, 48)  # BLAS keeps a matmul this small on one thread
_REFERENCE_BURST_NS = 3_000_000


@dataclass(eq=False)
class Series:
    """One executable's bursts of calls, a burst for each round."""

    bursts: list[Burst] = field(default_factory=list, kw_only=True)
    reference_ns: list[int] = field(default_factory=list, kw_only=True)  # of the reference workload, between rounds
    failure: Failure | None = field(default=None, kw_only=True)
    crowded_bursts: int = field(default=0, kw_only=True)  # taken while other programs held cores that it needed

    @property
    def is_crowded(self) -> bool:
        return 2 * self.crowded_bursts >= len(self.bursts) > 0

    @property
    def samples_ns(self) -> list[int]:
        return [sample for burst in self.bursts for sample in burst.samples_ns]

    @property
    def spent_ns(self) -> int:
        return sum(burst.spent_ns for burst in self.bursts)

    @property
    def by_case(self) -> list[Series]:
        """The bursts of each case alone; none unless the cases differ in size."""
        cases = zip(*(burst.cases for burst in self.bursts), strict=True)
        return [Series(bursts=[Burst(one.samples_ns, 0) for one in own]) for own in cases]

    @property
    def median_ns(self) -> float:
        return median(self.samples_ns)

    @property
    def kept_median_ns(self) -> float:
        """The median of the samples that a row keeps."""
        return median(thinned(self.samples_ns, KEPT_SAMPLES))

    def beside(self, other: Series) -> Series:
        """Returns the bursts of the rounds that `other` took part in too."""
        return Series(bursts=self.bursts[: len(other.bursts)])

    @property
    def undisturbed_ns(self) -> float:
        """Interference only ever adds time, so over a few samples the low end ranks better than the median."""
        return quantile(self.samples_ns, _UNDISTURBED)

    @property
    def steady(self) -> bool:
        middle = estimate(self.samples_ns)
        return len(self.samples_ns) >= STEADY_SAMPLES and middle.high - middle.low <= 2 * STEADY_WITHIN * middle.value

    @property
    def cores_used(self) -> float:
        return sum(burst.cpu_ns for burst in self.bursts) / self.spent_ns

    def speed_against(self, other: Series) -> Estimate:
        """How many times as fast as `other`: the ratio of their medians over the rounds that both took part in.

        The interval comes from the ratios within each round, where drift cancels.
        """
        ours, theirs = self.beside(other), other.beside(self)
        ratios = [median(y.samples_ns) / median(x.samples_ns) for x, y in zip(ours.bursts, theirs.bursts, strict=True)]
        return estimate(ratios).with_value(theirs.kept_median_ns / ours.kept_median_ns)

    def undisturbed_speed_against(self, other: Series) -> Estimate:
        """How many times as fast its quickest calls are as those of `other`."""
        ours, theirs = (estimate(series.samples_ns, fraction=_UNDISTURBED) for series in (self, other))
        return Estimate(theirs.value / ours.value, theirs.low / ours.high, theirs.high / ours.low)


@dataclass(eq=False)
class Timing(Series):
    executable: Executable
    call_ns: float  # roughly, from its check or its last burst


T = TypeVar("T", bound=Series)
# Given those still standing, returns those that get another burst.
StopCriterion = Callable[[Sequence[Timing]], Sequence[Timing]]

_SKEW_S = ContextVar("skew_s", default=0.0)


def _now() -> float:
    return time.monotonic() + _SKEW_S.get()


def set_clock(now: float) -> None:
    """Has this thread's criteria go by the clock of the machine that made them, which reads `now`."""
    _SKEW_S.set(now - time.monotonic())


def model_is_timed(series: Series) -> bool:
    """Whether a model's median is steady, or it has had enough time. The slower a call, the fewer are asked for."""
    spent_s, calls = series.spent_ns / 1e9, len(series.samples_ns)
    has_had_enough = any(spent_s > seconds and calls >= fewest for seconds, fewest in _MODEL_LIMITS)
    return has_had_enough or (spent_s > 0.4 and series.steady)


def _reference_ns(pool: ThreadPoolExecutor, results: Sequence[Array]) -> int:
    """Times a fixed piece of work that no compiler under test has touched, on one thread for each of `results`.

    That shows how fast the machine is just now. It goes by the wall clock, so a core that others hold shows too.
    """
    matrix, start = np.ones(_REFERENCE_SHAPE[1:], np.float32), time.perf_counter_ns()

    def work(result: Array) -> int:
        count = 0
        while time.perf_counter_ns() - start < _REFERENCE_BURST_NS:
            np.matmul(np.broadcast_to(matrix, result.shape), matrix, out=result)
            count += 1
        return count

    pieces = sum(pool.map(work, results))
    return round((time.perf_counter_ns() - start) * len(results) / max(1, pieces))


def alternate(
    entrants: Sequence[T],
    time_burst: Callable[[T], Burst],
    criterion: Callable[[Sequence[T]], Sequence[T]],
    threads: int = 0,
    with_reference: bool = False,
    most_rounds: float = MOST_ROUNDS,
) -> None:
    """Gives each entrant a burst in every round, until `criterion` leaves none. One whose burst fails drops out.

    The order changes from round to round, so that none always follows the same neighbour. `threads` are those that
    they need of this machine. `with_reference` times the reference workload on them after each round. The caller
    holds `hostlock.alone()`.
    """
    shuffler = random.Random(0)
    active = [entrant for entrant in entrants if not entrant.failure]
    results = [np.ones(_REFERENCE_SHAPE, np.float32) for _ in range(threads if with_reference else 0)]
    earlier = [len(entrant.bursts) for entrant in entrants]
    with watching_load(threads) as load, ThreadPoolExecutor(len(results) or 1) as pool:
        while active:
            for entrant in shuffler.sample(active, len(active)):
                try:
                    entrant.bursts.append(time_burst(entrant))
                except WorkerLost as lost:
                    entrant.failure = lost.failure
            active = [entrant for entrant in active if not entrant.failure]
            if results:
                time_ns = _reference_ns(pool, results)
                for entrant in active:
                    entrant.reference_ns.append(time_ns)
            active = list(criterion(active)) if active and len(active[0].bursts) < most_rounds else []
    for entrant, count in zip(entrants, earlier, strict=True):
        entrant.crowded_bursts += len(entrant.bursts) - count if load.is_crowded else 0


def until_steady(references: Sequence[Timing] = ()) -> StopCriterion:
    """Each runs until its median is known to 2%, or its time is up. `references` stay while any other does."""

    def done(timing: Timing) -> bool:
        rounds = len(timing.bursts)
        spent_ns = max(sum(timing.samples_ns), rounds * BURST_NS)  # a cold burst goes mostly on emptying the caches
        spent_ns = max(spent_ns, sum(burst.elapsed_ns for burst in timing.bursts))
        if rounds < STEADY_ROUNDS:
            return rounds >= FEWEST_ROUNDS and spent_ns > 8 * STEADY_LIMIT_NS
        return timing.steady or spent_ns > STEADY_LIMIT_NS

    def criterion(active: Sequence[Timing]) -> Sequence[Timing]:
        going = {timing for timing in active if not done(timing)}
        return [timing for timing in active if timing in going or (going and timing in references)]

    return criterion


def until(deadline: float, fewest_rounds: int = FEWEST_ROUNDS) -> StopCriterion:
    """All run for as many whole rounds as fit before the monotonic clock reaches `deadline`."""
    last = _now()

    def criterion(active: Sequence[Timing]) -> Sequence[Timing]:
        nonlocal last
        round_s, last = _now() - last, _now()
        return active if len(active[0].bursts) < fewest_rounds or last + round_s < deadline else []

    return criterion


def knockout(margins: Sequence[float], deadline: float, references: Sequence[Timing] = ()) -> StopCriterion:
    """After round `i`, those over `margins[i]` times the fastest are out. `references` stay while any other does."""

    def criterion(active: Sequence[Timing]) -> Sequence[Timing]:
        rounds = len(active[0].bursts)
        if rounds > len(margins) or _now() > deadline:
            return []
        limit_ns = margins[rounds - 1] * min(timing.undisturbed_ns for timing in active)
        going = [timing for timing in active if timing in references or timing.undisturbed_ns <= limit_ns]
        return going if any(timing not in references for timing in going) else []

    return criterion

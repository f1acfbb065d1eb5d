"""How much longer B takes than A, how far that can be trusted, and the verdict. Errors are in logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, geometric_mean, median, pstdev

import numpy as np

from tilegauge.measure.stats import Estimate, estimate, z_score
from tilegauge.records.schema import Outcome, time_ns

RISK = 0.05  # that any row of a comparison misses its true ratio; each row gets an equal part of it
SAME_WITHIN = 0.05

# Where code and data land in memory moves a time by about this much, and no number of rounds averages it out.
_PLACEMENT = 0.01
_FINEST = 0.035  # the width of an interval that is mostly that
# From one run to the next, as standard deviations: where the reference workload is steady, and where there is none.
# Each process has its own luck with memory and threads, which the reference, in another process, does not show.
_LEAST_NOISE = 0.06
_UNKNOWN_NOISE = 0.16
# Of the reference workload's own variation, what is left in a kernel's time once the drift is allowed for.
_UNEXPLAINED = 0.5
_STALL = 0.5  # a reference further than this from its median met a stall, whose length says nothing more
# Waking the runtime's threads costs some microseconds more in one process than in the next.
_WAKE_UP_NS = 3000
# On workers that are not pinned, a call that does nothing may take this long, or a tenth of it.
_UNPINNED_CALL_NS = 70_000


@dataclass(frozen=True)
class Change:
    ratio: Estimate  # B's time over A's
    own_error: float  # averages out over rows
    shared_error: float  # does not
    drift: float = 1.0  # the reference workload's time beside B, over its time beside A


def _around(ratio: float, drift: float, margin: float) -> Estimate:
    """A kernel may follow the machine's drift in full or not at all, so the interval holds both readings."""
    low, high = sorted((ratio, ratio / drift))
    return Estimate(ratio, low / math.exp(margin), high * math.exp(margin))


def _persistence(values: Sequence[float]) -> float:
    """How many values in a row are worth one independent value, as a machine stays in one state for a while."""
    signs = np.sign(np.subtract(values, median(values)))
    by_lag = np.correlate(signs, signs, "full")[len(signs) - 1 :] / len(signs)
    correlations: list[float] = by_lag[1 : min(len(signs) // 4, 100)].tolist()
    return 1 + 2 * sum(takewhile(lambda correlation: correlation > 0, correlations))


def typical_times(a_ns: Sequence[float], b_ns: Sequence[float]) -> tuple[float, float]:
    """Returns A's and B's geometric mean over the rounds whose ratio lies in the middle half.

    A stall that hits one side leaves its round out. Drift hits both, and so cancels in the ratio of the two times.
    """
    rounds = sorted(zip(a_ns, b_ns, strict=True), key=lambda times: times[1] / times[0])
    outer = (len(rounds) + 1) // 4
    middle = rounds[outer : len(rounds) - outer]
    return geometric_mean(a for a, _ in middle), geometric_mean(b for _, b in middle)


def paired_change(a_ns: Sequence[float], b_ns: Sequence[float], risk: float) -> Change:
    """Estimates the change from the rounds of an alternation. Its value is the ratio of the `typical_times`."""
    ratios = [b / a for a, b in zip(a_ns, b_ns, strict=True)]
    typical_a_ns, typical_b_ns = typical_times(a_ns, b_ns)
    found = estimate(ratios, risk, _persistence(ratios)).with_value(typical_b_ns / typical_a_ns)
    error = math.log(found.high / found.low) / 2 / z_score(risk)
    ratio = Estimate(found.value, found.low / (1 + _PLACEMENT), found.high * (1 + _PLACEMENT))
    return Change(ratio, error, _PLACEMENT / z_score(RISK))


def settled(ratio: Estimate, threshold: float) -> bool:
    """Whether more rounds would add little. It asks for precision, so stopping here favours no verdict."""
    width = ratio.high / ratio.low - 1
    clear = not ratio.low <= 1 + threshold <= ratio.high and verdict(ratio, threshold) != "cannot tell"
    return width <= _FINEST or (clear and width <= 2 * SAME_WITHIN)


def _reference(row: Outcome) -> list[float]:
    return [ns for ns in row.get("reference_ns", ()) if ns]


def run_noise(rows: Sequence[Outcome]) -> float | None:
    """How much the reference workload varied over a run, if the run timed it often enough to tell."""
    logs = [math.log(ns) for row in rows for ns in _reference(row)]
    if len(logs) < 3:
        return None
    middle = median(logs)
    return max(_LEAST_NOISE, _UNEXPLAINED * pstdev([max(-_STALL, min(log - middle, _STALL)) for log in logs]))


def noise_between(a: Sequence[Outcome], b: Sequence[Outcome]) -> float | None:
    """The noisier run speaks for both, since a short one may have met nothing but a calm spell."""
    noises = run_noise(a), run_noise(b)
    return None if noises[0] is None or noises[1] is None else max(noises[0], noises[1])


def _sampling_error(row: Outcome) -> float:
    if len(samples := [sample for sample in row["samples_ns"] if sample]) < 2:
        return 0.0
    found = estimate(samples)
    return math.log(found.high / found.low) / 2 / z_score(0.05)


def _has_steady_call_cost(row: Outcome) -> bool:
    """Says whether the cost of the call itself is the same in any run, or was taken out of a GPU's time."""
    return "device_ns" in row or (row.get("pinned", False) and not row.get("crowded"))


def between_runs(a: Outcome, b: Outcome, noise: float | None, risk: float, whole_calls: bool) -> Change:
    """Estimates the change between rows of two runs. `noise` is that of one run's median, where it is known."""
    ratio = time_ns(b) / time_ns(a)
    if ratio == 1 and a["samples_ns"] == b["samples_ns"] and len(a["samples_ns"]) > 1:
        return Change(Estimate(1.0, 1.0, 1.0), 0.0, 0.0)  # one measurement, seen twice
    before, after = _reference(a), _reference(b)
    drift = median(after) / median(before) if before and after else 1.0
    wake_ups = [min(1.0, _WAKE_UP_NS / time_ns(row)) for row in (a, b) if whole_calls]
    own = math.hypot(_sampling_error(a), _sampling_error(b))
    shared = math.hypot(math.sqrt(2) * (_UNKNOWN_NOISE if noise is None else noise), *wake_ups)
    margin = z_score(risk) * math.hypot(own, shared)
    found = _around(ratio, drift, margin)
    if whole_calls and not all(map(_has_steady_call_cost, (a, b))):
        floored = _around(max(time_ns(b), _UNPINNED_CALL_NS) / max(time_ns(a), _UNPINNED_CALL_NS), drift, margin)
        found = Estimate(ratio, min(found.low, floored.low), max(found.high, floored.high))
    return Change(found, own, shared, drift)


def overall(changes: Sequence[Change]) -> Estimate:
    """Returns the geometric mean of the ratios."""
    if len(changes) == 1:
        return changes[0].ratio
    ratio = math.exp(fmean(math.log(change.ratio.value) for change in changes))
    drift = math.exp(fmean(math.log(change.drift) for change in changes))
    own = math.hypot(*(change.own_error for change in changes)) / len(changes)
    return _around(ratio, drift, z_score(RISK) * math.hypot(own, fmean(c.shared_error for c in changes)))


def verdict(ratio: Estimate, threshold: float) -> str:
    """A lenient threshold makes more of what is unproven the same, but hides no change that is proven."""
    band = 1 + (threshold if ratio.low <= 1 <= ratio.high else min(threshold, SAME_WITHIN))
    if 1 / band <= ratio.low and ratio.high <= band:
        return "same"
    return "slower" if ratio.low > 1 else "faster" if ratio.high < 1 else "cannot tell"


def regressed(ratio: Estimate, threshold: float) -> bool:
    return ratio.low > 1 and ratio.value > 1 + threshold

"""Order statistics. Times are skewed and often have two modes, so nothing here assumes a distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def quantile(values: Sequence[float], fraction: float) -> float:
    ordered = sorted(values)
    below, rest = divmod(fraction * (len(ordered) - 1), 1)
    lower = ordered[int(below)]
    return lower + rest * (ordered[int(below) + 1] - lower) if rest else lower


def spread(values: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    return (quantile(values, 0.75) - quantile(values, 0.25)) / 2 / median(values)


def median_estimate(values: Sequence[float]) -> Estimate:
    """The median with the sign test's 95% interval. Under six values that is their range, which covers less."""
    ordered = sorted(values)
    count = len(ordered)
    # The normal approximation, with the continuity correction; it never errs on the narrow side by a whole rank.
    outside = max(0, math.floor((count - 1) / 2 - 0.98 * math.sqrt(count)))
    return Estimate(median(ordered), ordered[outside], ordered[count - 1 - outside])


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """The ratio of two things that were timed in turns. Drift cancels within each pair."""
    return median_estimate([top / bottom for top, bottom in zip(numerators, denominators, strict=False)])


def thinned(values: Sequence[int], count: int) -> list[int]:
    """At most `count` of the values, evenly spaced in time."""
    return list(values[:: max(1, math.ceil(len(values) / count))])

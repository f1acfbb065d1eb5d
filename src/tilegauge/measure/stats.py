"""Order statistics. Times are skewed and often have two modes, so nothing here assumes a distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, median, quantiles


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def with_value(self, value: float) -> "Estimate":
        """Returns another estimate of the same thing, with the interval widened to hold it."""
        return Estimate(value, min(self.low, value), max(self.high, value))


def quantile(values: Sequence[float], fraction: float) -> float:
    """`fraction` is a whole number of percent, from 0.01 to 0.99."""
    return quantiles(values, n=100, method="inclusive")[round(100 * fraction) - 1] if len(values) > 1 else values[0]


def spread(values: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    return (quantile(values, 0.75) - quantile(values, 0.25)) / 2 / median(values)


def z_score(risk: float) -> float:
    """How many standard deviations a normal value strays, to either side, with that probability."""
    return NormalDist().inv_cdf(1 - risk / 2)


def fewest_for(risk: float) -> int:
    """The fewest values whose range misses their true median with no more than that probability."""
    return math.ceil(math.log2(2 / risk))


def estimate(values: Sequence[float], risk: float = 0.05, persistence: float = 1.0, fraction: float = 0.5) -> Estimate:
    """A quantile with the sign test's interval. Under `fewest_for(risk)` values it is their range, and covers less."""
    ordered, last = sorted(values), len(values) - 1
    # The normal approximation, with the continuity correction; it never errs on the narrow side by a whole rank.
    ranks = z_score(risk) * math.sqrt(len(values) * persistence * fraction * (1 - fraction))
    below, above = (max(0, math.floor(last * share - ranks)) for share in (fraction, 1 - fraction))
    return Estimate(quantile(ordered, fraction), ordered[below], ordered[last - above])


def thinned(values: Sequence[float], count: int) -> list[float]:
    """At most `count` of the values, evenly spaced in time."""
    return list(values[:: max(1, math.ceil(len(values) / count))])

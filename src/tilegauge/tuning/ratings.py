"""Times that stay comparable from one race to the next, while the machine drifts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilegauge.targets.space import Config


@dataclass(frozen=True)
class Rating:
    time_ns: float  # as if the machine still ran as it did in the first race
    rounds: int  # of timing behind it


class Ratings:
    """Builds' times. Those rated in earlier races show how far the machine has drifted, and so set the rest."""

    def __init__(self) -> None:
        self.of: dict[Config, Rating] = {}

    def update(self, race: Mapping[Config, Rating]) -> None:
        known = [(now, self.of[item]) for item, now in race.items() if item in self.of]
        weights = [min(now.rounds, before.rounds) for now, before in known]
        drifts = [math.log(now.time_ns / before.time_ns) for now, before in known]
        drift = sum(map(math.prod, zip(weights, drifts, strict=True))) / sum(weights) if known else 0.0
        for item, now in race.items():
            before = self.of.get(item, Rating(1.0, 0))
            rounds = before.rounds + now.rounds
            total = before.rounds * math.log(before.time_ns) + now.rounds * (math.log(now.time_ns) - drift)
            self.of[item] = Rating(math.exp(total / rounds), rounds)

    def ranking(self) -> list[Config]:
        """Returns the rated configurations, the fastest first."""
        return sorted(self.of, key=lambda item: self.of[item].time_ns)

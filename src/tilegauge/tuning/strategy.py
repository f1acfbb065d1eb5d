"""What decides which candidates come next. The tuner owns the budget, and the search their checks and timing."""

from collections.abc import Sequence
from typing import Protocol

from tilegauge.targets.space import Config


class Strategy(Protocol):
    @property
    def wave_size(self) -> int:
        """How many candidates it wants to be tried together."""

    @property
    def is_repairing(self) -> bool:
        """Whether it is looking for what made a build fail, in which case waves without a gain are to be expected."""

    def propose(self, count: int) -> list[Config]:
        """Returns up to `count` configurations that have not been tried; none if there are no more."""

    def observe(self, configs: Sequence[Config], deadline: float) -> None:
        """Learns from those that have just been tried."""

    def leader(self) -> Config | None:
        """Returns what it would deliver now."""

    def time_ns(self, config: Config) -> float:
        """Returns what it now takes an earlier leader's time to be."""

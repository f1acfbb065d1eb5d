"""What decides which candidates come next. The tuner owns the budget, and the search their checks and timing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.targets.space import Config


@dataclass(frozen=True)
class Patience:
    """After `fewest_waves`, a search ends once the last `idle_waves` have together gained under `least_gain`."""

    fewest_waves: int
    idle_waves: int
    least_gain: float


THOROUGH = Patience(5, 5, 0.01)
QUICK = Patience(3, 1, 0.03)


class Strategy(Protocol):
    @property
    def wave_size(self) -> int:
        """How many candidates are to be tried together."""

    @property
    def patience(self) -> Patience | None:
        """None while the strategy looks for what made a build fail, when waves without a gain are to be expected."""

    @property
    def share_rewritten(self) -> float:
        """The share of the leader's time that is spent in dispatches of our own."""

    def propose(self, count: int) -> list[Config]:
        """Returns up to `count` configurations that have not been tried; none if there are no more."""

    def observe(self, configs: Sequence[Config], deadline: float) -> None:
        """Learns from those that have just been tried."""

    def leader(self) -> Config | None:
        """Returns what the strategy would deliver now."""

    def time_ns(self, config: Config) -> float:
        """Returns what the strategy now takes an earlier leader's time to be."""

    def describe(self, row: TuneRow, config: Config, verdict: Verdict) -> None:
        """Adds to the row what the strategy knows of the delivered build."""

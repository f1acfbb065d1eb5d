"""What decides which candidates come next. The tuner owns the budget, and the search their checks and timing."""

from collections.abc import Sequence

from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.targets.space import Config
from tilegauge.tuning import nearby
from tilegauge.tuning.search import Search

_WAVE_PER_JOB, _LARGEST_WAVE = 5, 40


class Strategy:
    """Goes by the ratings of whole builds, which suits a kernel. A subclass may know more."""

    def __init__(self, search: Search) -> None:
        self._search = search

    def wave_size(self) -> int:
        return min(_WAVE_PER_JOB * self._search.jobs, _LARGEST_WAVE)

    def is_repairing(self) -> bool:
        """Says whether the strategy looks for what made a build fail, when waves may well bring no gain."""
        return False

    def starts_near_the_best(self) -> bool:
        """Says whether the first build of such a problem has been seen to come close to the best."""
        return False

    def share_rewritten(self) -> float:
        """Returns the share of the leader's time that is spent in dispatches of our own."""
        return 1.0

    def propose(self, count: int) -> list[Config]:
        """Returns up to `count` configurations that have not been tried; none if there are no more."""
        times_ns = {config: rating.time_ns for config, rating in self._search.ratings.of.items()}
        return nearby.propose(self._search.space, times_ns, {*self._search.tried, *self._search.pending}, count)

    def observe(self, configs: Sequence[Config], deadline: float) -> None:
        """Learns from the configurations that have just been tried."""

    def leader(self) -> Config | None:
        """Returns what the strategy would deliver now."""
        return self._search.best()

    def time_ns(self, config: Config) -> float:
        """Returns what the strategy now takes an earlier leader's time to be."""
        return self._search.time_ns(config)

    def describe(self, row: TuneRow, config: Config, verdict: Verdict) -> None:
        """Adds to the row what the strategy knows of the delivered build."""

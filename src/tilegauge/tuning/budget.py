"""One problem's wall time: how much is left, where it went, and what the caller is told meanwhile."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilegauge.records.schema import StageTime

KERNEL_BUDGET_S, MODEL_BUDGET_S = 30.0, 300.0


class Budget:
    """Deadlines are by the monotonic clock."""

    def __init__(self, started: float, given_s: float | None, listener: Callable[[str, float], None]) -> None:
        """`listener` gets the activity, and the share of the budget that is gone."""
        self.started, self._given_s, self._listener = started, given_s, listener
        self.default_s = KERNEL_BUDGET_S
        self.earlier_s = 0.0  # spent by the runs that this one carries on
        self.best_so_far = ""
        self._stage = "starting"
        self._since = started
        self._spent_s: dict[str, float] = defaultdict(float)

    @property
    def total_s(self) -> float:
        return self._given_s or self.default_s

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def end(self) -> float:
        """When the budget runs out. Earlier runs count, so a finished search goes straight to its final check."""
        return self.started + self.total_s - self.earlier_s

    def report_progress(self) -> None:
        self._listener(f"{self._stage}{self.best_so_far}", min(1.0, self.elapsed_s / self.total_s))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Counts the block's time under `name`, less that of any stage inside it."""
        outer = self._stage
        self._switch(name)
        try:
            self.report_progress()
            yield
        finally:
            self._switch(outer)

    def _switch(self, stage: str) -> None:
        now = time.monotonic()
        self._spent_s[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def time_spent(self) -> list[StageTime]:
        """Returns each stage's seconds, in the order in which the stages first came."""
        self._switch(self._stage)
        return [{"stage": stage, "seconds": round(seconds, 2)} for stage, seconds in self._spent_s.items()]

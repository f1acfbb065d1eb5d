"""One problem's wall time: how much is left, where it went, and what the caller is told meanwhile."""

import math
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tilegauge.core.errors import TilegaugeWarning
from tilegauge.core.pace import KERNEL
from tilegauge.records.schema import StageTime


class OutOfTime(Exception):
    """Abandons the work at hand, such as the block of `Budget.until`, once its time is spent."""


class Budget:
    """The wall time of one problem. Deadlines are by the monotonic clock."""

    def __init__(self, started: float, given_s: float | None, listener: Callable[[str, float], None]) -> None:
        """`listener` gets the activity, and the share of the budget that is gone."""
        self.started, self.given_s, self._listener = started, given_s, listener
        self.total_s = given_s or KERNEL.budget_s
        self.closing_s = 0.0  # set aside for writing the folder and the reports
        self.best_so_far = ""
        self._stage, self._since = "starting", started
        self._spent_s: dict[str, float] = defaultdict(float)
        self._cutoff = math.inf

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def deadline(self) -> float:
        return self.started + self.total_s - self.closing_s

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def report_progress(self) -> None:
        if time.monotonic() > self._cutoff:
            raise OutOfTime
        self._listener(f"{self._stage}{self.best_so_far}", min(1.0, self.elapsed_s / self.total_s))

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Abandons the block, with its compiles, at the first report of progress after the deadline."""
        outer, self._cutoff = self._cutoff, min(deadline, self._cutoff)
        try:
            with suppress(OutOfTime):
                yield
        finally:
            self._cutoff = outer

    @contextmanager
    def warning_at_the_end(self, message: str) -> Iterator[None]:
        """Warns as soon as a budget that the user gave runs out inside the block, whatever the block is waiting for."""
        timer = threading.Timer(self.left_s, warnings.warn, [message, TilegaugeWarning])
        if self.given_s:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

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

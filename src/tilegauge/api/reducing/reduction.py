"""The smallest program so far that has the fault."""

import math

from tilegauge.api.reducing.trials import Candidate, Trials
from tilegauge.runtime.reproducer import Fault

# A smaller loss would drown in what a call of IREE's benchmark costs, and `run.sh` would not show it.
_LEAST_LOSS_NS = 500_000
_SHARE_OF_LOSS = 0.3  # that must stay when ops go, so that what is left is no minor part of the regression


class Reduction:
    def __init__(self, trials: Trials, candidate: Candidate, fault: Fault) -> None:
        self.trials, self._first = trials, fault
        self._least_ratio, self._least_loss_ns = math.sqrt(fault.ratio), min(_LEAST_LOSS_NS, fault.loss_ns / 2)
        self._kept = candidate, fault  # as one value, so that Ctrl-C cannot part them

    @property
    def best(self) -> Candidate:
        return self._kept[0]

    @property
    def fault(self) -> Fault:
        return self._kept[1]

    @property
    def has_fixed_answer(self) -> bool:
        """Whether only the first answer is known, so that the program must go on computing the same."""
        return self.fault.kind == "wrong" and not self.trials.a

    @property
    def may_stray(self) -> bool:
        """Whether reading outside a buffer could not be mistaken for the fault."""
        return not self.fault.case or (self.fault.kind == "crashed" and not self.trials.a)

    def attempt(self, candidate: Candidate, drops_ops: bool = False) -> bool:
        """Keeps the candidate as the best, if it fails in the same way as the first."""
        first = self._first
        if first.kind == "slower":
            fault = self._slowdown(candidate, drops_ops) and self._slowdown(candidate, drops_ops)  # once may be luck
        else:
            fault = self.trials.run_fault(candidate) if first.case else self.trials.compile_fault(candidate)
        if not fault or (fault.kind, fault.symptom) != (first.kind, first.symptom):
            return False
        self._kept = candidate, fault
        return True

    def take_any_slowdown(self) -> None:
        """The last changes make the program no smaller, and noise at the margin of a bound must not undo them."""
        self._least_ratio, self._least_loss_ns = 1, 0

    def _slowdown(self, candidate: Candidate, drops_ops: bool) -> Fault | None:
        least_ns = max(self._least_loss_ns, _SHARE_OF_LOSS * self.fault.loss_ns if drops_ops else 0)
        fault = self.trials.slowdown(candidate)
        return fault if fault and fault.ratio >= self._least_ratio and fault.loss_ns >= least_ns else None

"""How well a kernel uses a CPU's workers. A capture's hints and a profile's causes both judge it here."""

import math
from typing import NamedTuple

from tilegauge.core.units import plural

_WAKING_NS = 20_000  # about what it takes to wake a worker


class IdleWorkers(NamedTuple):
    share: float  # of the kernel's time, which busy workers would save
    is_few: bool  # it has too few workgroups to go round; otherwise they are uneven, or workers came late
    evidence: str  # a clause


def idle_workers(call_ns: float, workgroups: float, busy_workers: float, workers: int) -> IdleWorkers | None:
    """Returns None where more workers would gain nothing. `busy_workers` is their mean over a call, or 0 if unknown."""
    if workers < 2 or workgroups < 1 or call_ns <= _WAKING_NS:
        return None
    at_best = workgroups / math.ceil(workgroups / workers)  # if all workgroups took equally long
    busy = min(busy_workers or at_best, at_best)
    if busy >= workers:
        return None
    count = round(workgroups)
    verb = "keeps" if count == 1 else "keep"
    evidence = f"its {plural(count, 'workgroup')} {verb} {busy:.1f} of {workers} workers busy"
    is_few = workgroups < workers or workers - at_best > at_best - busy
    return IdleWorkers((1 - busy / workers) * (1 - _WAKING_NS / call_ns), is_few, evidence)

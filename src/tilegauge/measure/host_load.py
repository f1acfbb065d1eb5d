"""Notices when other programs take the cores that a timing needs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tilegauge.core.machine import allowed_cpus

# On a shared core, a call ends when the scheduler next gives it a slice, which can round two times to the same.
_CROWDED_CORES = 0.5
# The system counts in ticks. A shorter stretch that looks crowded is put to the test, by watching while we rest.
_TRUSTED_S, _REST_S = 1.0, 0.15


@dataclass
class Load:
    is_crowded: bool = False  # known once the watch has ended


def _others_busy_s() -> float:
    """Returns the time that our CPUs have worked, less that of this process and of all below it."""
    cpus, total_s = psutil.cpu_times(percpu=True), 0.0
    for number in allowed_cpus():
        if number < len(cpus):
            total_s += cpus[number].user + cpus[number].nice + cpus[number].system
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total_s -= sum(process.cpu_times()[:4])  # with that of its children which have ended
    return total_s


@contextmanager
def watching_load(threads: int) -> Iterator[Load]:
    """Watches the host while the block times something on that many threads. With none, it is never crowded."""
    load, most_cores = Load(), max(0, len(allowed_cpus()) - threads) + _CROWDED_CORES
    busy_s, started = _others_busy_s() if threads else 0.0, time.monotonic()
    yield load
    elapsed_s = time.monotonic() - started
    load.is_crowded = bool(threads) and _others_busy_s() - busy_s > most_cores * elapsed_s
    if load.is_crowded and elapsed_s < _TRUSTED_S:
        busy_s = _others_busy_s()
        time.sleep(_REST_S)
        load.is_crowded = _others_busy_s() - busy_s > most_cores * _REST_S

"""Keeps the thread that makes timed calls on one core.

IREE gives a call's first work to its first worker. A caller on that worker's core hands it over in a few microseconds.
From any other, it must wake a sleeping core and be woken in turn, which under a hypervisor takes some fifty more. Left
to the scheduler, the caller stays on either for long spells, and a small kernel's time flips between the two.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FIRST_WORKER = b"iree-worker-0"


def _first_workers_cores() -> set[int]:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended meanwhile
            if (thread / "comm").read_bytes().strip() == _FIRST_WORKER:
                return os.sched_getaffinity(int(thread.name))
    return set()


@contextmanager
def beside_first_worker() -> Iterator[bool]:
    """Runs the block on the core of IREE's first worker, and says whether there is such a core."""
    cores = _first_workers_cores()
    if len(cores) != 1:
        yield False
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield True
    finally:
        os.sched_setaffinity(0, allowed)  # a peer's threads would inherit the one core

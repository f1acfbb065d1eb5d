"""Timed calls are made from the core of IREE's first worker."""

import os
import threading

import pytest

import tilegauge
from tilegauge.core.machine import usable_cores
from tilegauge.runtime.worker.placement import beside_first_worker

pytestmark = pytest.mark.fast


def test_the_caller_joins_the_first_worker_and_is_freed_again():
    allowed, is_ready, is_done = os.sched_getaffinity(0), threading.Event(), threading.Event()

    def first_worker():
        with open("/proc/thread-self/comm", "w") as name:
            name.write("iree-worker-0")
        os.sched_setaffinity(0, {min(allowed)})
        is_ready.set()
        is_done.wait()

    thread = threading.Thread(target=first_worker, daemon=True)
    thread.start()
    is_ready.wait()
    with beside_first_worker() as is_pinned:
        inside = os.sched_getaffinity(0)
    is_done.set()
    thread.join()
    assert (is_pinned, inside, os.sched_getaffinity(0)) == (True, {min(allowed)}, allowed)


def test_a_row_says_whether_its_calls_were_pinned():
    problem = tilegauge.Matmul(m=4, n=4, k=4)
    assert tilegauge.bench(problem, threads=1).results[0]["pinned"]
    assert "pinned" not in tilegauge.bench(problem, threads=1, peer=True).results[0]
    if len(os.sched_getaffinity(0)) > 1:  # more workers than cores are not pinned, so there is no core to join
        assert "pinned" not in tilegauge.bench(problem, threads=usable_cores() + 1).results[0]

"""Compiles in the background: while a GPU measures the last builds, or while a build's answers are worked out."""

import math
import os
import threading
from collections.abc import Collection, Sequence
from concurrent import futures

from tilegauge.compiler.build import Build, Limit, Outcomes, Poll
from tilegauge.compiler.compiler import Compiler
from tilegauge.runtime import hostlock

_NICENESS = 10  # of the threads and of the compilers that they start, so that the worker never waits for a core
_PROGRESS_S = 0.05


class CompilesAhead:
    def __init__(self, compiler: Compiler, threads: int = 1) -> None:
        """`threads` is how many of the lists that are started may be compiled at once."""
        self._compiler = compiler
        self._pool = futures.ThreadPoolExecutor(threads, "compiling ahead", initializer=os.nice, initargs=(_NICENESS,))
        self._pending: dict[futures.Future[Outcomes], Collection[Build]] = {}
        self._is_dropping = threading.Event()

    def start(self, builds: Sequence[Build], timeout_s: Limit, deadline: float = math.inf) -> None:
        def give_up_if_dropped() -> None:
            if self._is_dropping.is_set():
                raise futures.CancelledError

        def work() -> Outcomes:
            with hostlock.busy():
                return self._compiler.compile(builds, timeout_s, deadline, give_up_if_dropped)

        self._pending[self._pool.submit(work)] = set(builds)

    def take(self, builds: Sequence[Build], on_poll: Poll) -> Outcomes:
        """Waits for those of the builds that have been started, and returns what became of them."""
        wanted = [task for task, own in self._pending.items() if any(build in own for build in builds)]
        while futures.wait(wanted, _PROGRESS_S).not_done:
            on_poll()
        outcomes: Outcomes = {}
        for task in wanted:
            del self._pending[task]
            outcomes |= task.result()
        return {build: outcomes[build] for build in builds if build in outcomes}

    def drop(self) -> None:
        """Ends the compiles that nobody has taken."""
        self._is_dropping.set()
        futures.wait(self._pending)
        self._pending.clear()
        self._is_dropping.clear()

    def close(self) -> None:
        self.drop()
        self._pool.shutdown()

"""Decides which thread runs a call, and how the caller waits for it, for both the worker and the loader.

Handing a call to IREE's workers takes tens of microseconds, so a shorter one runs on the caller's own thread. A caller
that sleeps in IREE must be woken, and may displace the worker that is waking it. It then spins until that worker has
finished, which is not before the scheduler's next tick. So the caller polls where it can, and else sleeps as a batch
thread, which displaces nobody.
"""

import copy
import ctypes
import math
import mmap
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tilegauge.core.machine import allowed_cpus, cpu_quota
from tilegauge.runtime.worker.runtime import HalDevice, takes_fences

_SHORT_NS = 1_000_000  # a longer call does not feel a wake-up
_TINY_NS = 150_000  # a longer call gains more from further threads than it costs to wake them
_QUICK_LOAD_NS = 100_000_000  # initializers that take more CPU time pack too many weights to be run twice
# A tiny function is timed on the workers and on the caller's thread in alternation, and again from time to time.
# The first such trial finds everything cold, so the periods between them start short.
_BLOCK_CALLS, _TRIAL_CALLS, _FIRST_PERIOD_CALLS, _PERIOD_CALLS = 4, 16, 64, 4096
_HAS_SCHEDULER = hasattr(os, "SCHED_BATCH")


@dataclass
class Route:
    """A function of a module, and the times of its calls at about one size."""

    entry: Any
    queued_entry: Any  # the same function without its final wait, if the module has that
    takes_fences: bool
    queued_takes_fences: bool
    tiny_ns: int  # calls that take the workers longer stay with them
    workers_ns: float = math.inf  # the least
    is_inline: bool = False  # the next call is for the caller's own thread
    tiny_calls: int = 0  # in this period
    period_calls: int = _FIRST_PERIOD_CALLS
    trial_ns: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # on the workers, and inline

    def record(self, elapsed_ns: int) -> None:
        """Takes a call's time, and decides where the next one runs. The workers' least time is far from their usual."""
        if self.is_inline and elapsed_ns > 10 * self.tiny_ns:  # the work depends on the inputs' values
            self.workers_ns, self.is_inline, self.tiny_calls, self.trial_ns = math.inf, False, 0, ([], [])
            return
        if not self.is_inline and elapsed_ns < self.workers_ns:
            self.workers_ns = elapsed_ns
        if self.workers_ns >= self.tiny_ns:
            return
        self.tiny_calls = number = self.tiny_calls + 1
        if number <= _TRIAL_CALLS:
            self.trial_ns[self.is_inline].append(elapsed_ns)
            self.is_inline = number // _BLOCK_CALLS % 2 == 1
        if number == _TRIAL_CALLS:
            workers_ns, inline_ns = (sorted(times)[len(times) // 2] for times in self.trial_ns)
            self.is_inline, self.trial_ns = inline_ns < workers_ns, ([], [])
        elif number >= self.period_calls:
            self.is_inline, self.tiny_calls, self.period_calls = False, 0, min(4 * self.period_calls, _PERIOD_CALLS)


class LoadedModule:
    """A module on a device, which takes one call at a time. Its initializers run in `reset`."""

    def __init__(self, device: HalDevice, mapping: mmap.mmap, parameters: dict[str, Any], on_trace: Any = None) -> None:
        # Freed in this order. The device waits for its threads with the GIL held, so none of them may be the last to
        # let go of the module, whose mapping takes the GIL.
        self._context: Any = None
        self._inline_context: Any = None
        self.device = device
        self._routes: dict[object, Route] = {}
        self._module = device.module(mapping)
        self._parameters, self._on_trace = parameters, on_trace
        self._polls_below_ns = _longest_polled_ns(device.workers)
        # The standard library's keeps the GIL.
        self._give_way: Any = ctypes.CDLL(None).sched_yield if self._polls_below_ns else None
        self.reset()

    def reset(self) -> None:
        self._context = None  # two contexts would hold the packed weights twice
        start = time.process_time_ns()
        self._context = self.device.context(self._module, self._parameters, self._on_trace)
        self._loads_quickly = time.process_time_ns() - start < _QUICK_LOAD_NS

    def with_own_state(self) -> "LoadedModule":
        """Returns the same module on the same device, in a new context."""
        other = copy.copy(self)
        other.reset()
        return other

    def reflection(self, function: str) -> dict[str, str]:
        """Returns what the module says of a function, which is nothing if it has none of that name."""
        entry = self._module.lookup_function(function)
        return dict(entry.reflection) if entry else {}

    def route(self, function: str, shapes: Iterable[Sequence[int]] = (), may_run_inline: bool = False) -> Route:
        """The caller's thread has a context of its own, so a function with state must not run inline."""
        key = function, may_run_inline, tuple(size.bit_length() for shape in shapes for size in shape)
        if key not in self._routes:
            workers, lookup = self.device.workers, self._module.lookup_function
            entry = lookup(function)
            if entry is None:
                raise LookupError(f"the module has no function {function}")
            queued = lookup(f"{function}$async") if workers else None
            queued = queued or entry
            tiny_ns = _SHORT_NS if workers == 1 else _TINY_NS
            tiny_ns = tiny_ns if workers and may_run_inline and self._loads_quickly else 0
            self._routes[key] = Route(entry, queued, takes_fences(entry), takes_fences(queued), tiny_ns)
        return self._routes[key]

    def call(self, route: Route, items: Sequence[Any]) -> Any:
        """Returns the function's list of results, once the device has finished."""
        if route.is_inline and not self._inline_context:
            self._inline_context = self.device.context(self._module, self._parameters, is_inline=True)
        start = time.perf_counter_ns()
        polls = route.queued_takes_fences and route.workers_ns < self._polls_below_ns
        if route.is_inline:
            results = self.device.call(self._inline_context, route.entry, items, route.takes_fences)
        elif polls and route.workers_ns < _SHORT_NS:
            results = self.device.call(self._context, route.queued_entry, items, True, self._poll)
        else:
            results = self._call_as_batch_thread(route, items, polls)
        route.record(time.perf_counter_ns() - start)
        return results

    def _poll(self, semaphore: Any) -> None:
        end = time.perf_counter_ns() + 4 * self._polls_below_ns
        while not semaphore.query() and time.perf_counter_ns() < end:
            self._give_way()

    def _call_as_batch_thread(self, route: Route, items: Sequence[Any], polls: bool) -> Any:
        """A short call is made from the first worker's core, so that it wakes no other to begin or to end."""
        is_ordinary = _HAS_SCHEDULER and self.device.workers and os.sched_getscheduler(0) == os.SCHED_OTHER
        allowed = os.sched_getaffinity(0) if is_ordinary and route.workers_ns < _SHORT_NS else set()
        moves = bool(allowed) and self._first_workers_core in allowed
        try:
            if is_ordinary:
                _set_own_schedule(os.SCHED_BATCH, {self._first_workers_core} if moves else None)
            wait = self._poll if polls else None
            return self.device.call(self._context, route.queued_entry, items, route.queued_takes_fences, wait)
        finally:
            if is_ordinary:
                _set_own_schedule(os.SCHED_OTHER, allowed if moves else None)

    @cached_property
    def _first_workers_core(self) -> int:
        """The core of the worker that gets a call's first work, or -1 if that is not pinned."""
        for thread in self.device.thread_ids if self.device.is_pinned else ():
            with suppress(OSError):  # the thread has ended meanwhile
                cores = os.sched_getaffinity(thread)
                if len(cores) == 1 and Path(f"/proc/self/task/{thread}/comm").read_bytes().strip() == b"iree-worker-0":
                    return min(cores)
        return -1


def _longest_polled_ns(workers: int) -> float:
    """Polling is free on a worker's core. On a spare one it takes CPU time, which a quota or one thread rules out."""
    if not (_HAS_SCHEDULER and workers):
        return 0
    cpus, quota = len(allowed_cpus()), cpu_quota()
    if workers >= cpus and quota >= cpus:
        return math.inf
    return _SHORT_NS if 1 < workers <= quota - 1 else 0


def _set_own_schedule(policy: int, cores: set[int] | None) -> None:
    with suppress(OSError):  # a sandbox may refuse
        os.sched_setscheduler(0, policy, os.sched_param(0))
        if cores:
            os.sched_setaffinity(0, cores)

"""What a run keeps on a Dask worker between its tasks: the files that were sent, and what its executors have open."""

import os
import pickle
import threading
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tilegauge.compiler.install import find_toolchain, runtime_version
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.version import VERSION
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.file_store import FileStore

# A driver that is killed says no goodbye. One that was only slow sends again what is then missing.
_IDLE_S = 900.0
# Dask sets these for its own process. They would slow the allocator, and a peer's threads, in ours.
_DASK_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")

toolchain_here = cache(find_toolchain)


class WorkerState:
    """What one run holds on this worker. Each of its tasks is called with it."""

    def __init__(self, run: str, parent: str) -> None:
        self.store, self.lock = FileStore(parent), threading.Lock()
        self.runners: dict[str, Runner] = {}  # by the executor
        self.verifiers: dict[object, Any] = {}
        self._run, self._tasks = run, 0
        self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        self._idle_timer = threading.Timer(_IDLE_S, end_run, [self._run])
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def count_task(self, change: int) -> None:
        with self.lock:
            self._tasks += change
            self._idle_timer.cancel()
            if not self._tasks:
                self._start_idle_timer()

    def close(self) -> None:
        self._idle_timer.cancel()
        for runner in self.runners.values():
            runner.close()
        self.store.close()


_STATES: dict[str, WorkerState] = {}
_STATES_LOCK = threading.Lock()


def _state_of(run: str, worker: Any) -> WorkerState:
    with _STATES_LOCK:
        if run not in _STATES:
            for name in _DASK_VARIABLES:
                os.environ.pop(name, None)
            _STATES[run] = WorkerState(run, worker.local_directory)
        return _STATES[run]


def end_run(run: str) -> None:
    if state := _STATES.pop(run, None):
        state.close()


def ask_store(run: str, op: str, arguments: Mapping[str, Any], dask_worker: Any) -> Any:
    state = _state_of(run, dask_worker)
    with state.lock:
        return getattr(state.store, op)(**arguments)


def stored_path(run: str, name: str) -> Path:
    return Path(_STATES[run].store.folder, name)


@cache
def releases(bin_dir: Path | None) -> dict[str, str]:
    compiler = toolchain_here(bin_dir).version
    return {"tilegauge": VERSION, "IREE's compiler": compiler, "IREE's runtime": runtime_version()}


def check_releases(name: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for part, release in ours.items():
        if theirs[part] != release:
            raise TilegaugeError(f"the worker {name} has {part} {theirs[part]}, and we have {release}; make them equal")


def perform(run: str, action: bytes, files: Collection[str], bin_dir: Path | None, expected: Mapping[str, str]) -> Any:
    """Runs a task. Returns the pickled result, or the worker's address if it needs the files first.

    The action comes as one pickle, so that Dask does not take apart what it refers to.
    """
    from distributed import get_worker

    worker = get_worker()
    check_releases(str(worker.name), releases(bin_dir), expected)  # it may have joined since the run began
    if files and ask_store(run, "missing", {"names": files}, worker):
        return worker.address
    state = _state_of(run, worker)
    state.count_task(1)
    try:
        return pickle.dumps(pickle.loads(action)(state))
    finally:
        state.count_task(-1)

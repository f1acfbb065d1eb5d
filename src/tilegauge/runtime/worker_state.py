"""What a run keeps on a Dask worker between its tasks: the files that were sent, and what its executors have open."""

import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tilegauge.compiler.install import Toolchain, find_toolchain, runtime_version
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.version import VERSION
from tilegauge.runtime.worker.file_store import FileStore

T = TypeVar("T")

# A driver that is killed says no goodbye. One that was only slow sends again what is then missing.
_IDLE_S = 900.0
# Dask sets these for its own process. They would slow the allocator, and a peer's threads, in ours.
_DASK_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")


class WorkerState:
    def __init__(self, run: str, parent: str) -> None:
        self.store, self.lock = FileStore(parent), threading.Lock()
        self._run, self._tasks = run, 0
        self._kept: dict[object, Any] = {}
        self._stack = ExitStack()
        self._timer: threading.Timer | None = None

    def kept(self, key: object, make: Callable[[ExitStack], T]) -> T:
        """Made on first use. What it puts on the stack is closed with the run."""
        if key not in self._kept:
            self._kept[key] = make(self._stack)
        value: T = self._kept[key]
        return value

    def count_task(self, change: int) -> None:
        with self.lock:
            self._tasks += change
            if self._timer:
                self._timer.cancel()
            if not self._tasks:
                self._timer = threading.Timer(_IDLE_S, end_run, [self._run])
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._stack.close()
        self.store.close()


@dataclass(frozen=True)
class TaskContext:
    """What a task is given."""

    state: WorkerState
    files: Mapping[str, str]  # by the path that the driver knows

    @property
    def folder(self) -> str:
        return self.state.store.folder

    def locate(self, path: Path) -> Path:
        return Path(self.state.store.path(self.files[str(path)]))


@dataclass(frozen=True)
class Lacking:
    """The reply of a worker that needs the task's files first."""

    address: str


_STATES: dict[str, WorkerState] = {}
_STATES_LOCK = threading.Lock()


def _state_of(run: str, worker: Any) -> WorkerState:
    with _STATES_LOCK:
        if run not in _STATES:
            for name in _DASK_VARIABLES:
                os.environ.pop(name, None)
            _STATES[run] = WorkerState(run, worker.local_directory)
            _STATES[run].count_task(0)
        return _STATES[run]


def end_run(run: str) -> None:
    with _STATES_LOCK:
        state = _STATES.pop(run, None)
    if state:
        state.close()


def ask_store(run: str, op: str, blobs: Sequence[bytes], fields: Mapping[str, Any], dask_worker: Any) -> Any:
    state = _state_of(run, dask_worker)
    with state.lock:
        return getattr(state.store, op)(*blobs, **fields)[0]


@cache
def toolchain_here(bin_dir: Path | None) -> Toolchain:
    return find_toolchain(bin_dir)


@cache
def releases(bin_dir: Path | None) -> dict[str, str]:
    return {
        "tilegauge": VERSION,
        "IREE's compiler": toolchain_here(bin_dir).version,
        "IREE's runtime": runtime_version(),
    }


def check_releases(name: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for part, release in ours.items():
        if theirs[part] != release:
            raise TilegaugeError(
                f"the worker {name} has {part} {theirs[part]}, and this machine has {release}; make them equal"
            )


def perform(
    run: str, action: bytes, files: Mapping[str, str], bin_dir: Path | None, expected: Mapping[str, str]
) -> Any:
    """Every task. The action comes as one pickle, so that Dask does not take apart what it refers to."""
    from distributed import get_worker

    worker = get_worker()
    check_releases(str(worker.name), releases(bin_dir), expected)  # it may have joined since the run began
    state = _state_of(run, worker)
    with state.lock:
        if files and state.store.missing(list(files.values()))[0]["names"]:
            return Lacking(worker.address)
    state.count_task(1)
    try:
        return pickle.dumps(pickle.loads(action)(TaskContext(state, files)))
    finally:
        state.count_task(-1)

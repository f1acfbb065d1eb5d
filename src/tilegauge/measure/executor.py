"""Where work is done. The verbs ask an executor, and so are the same on this machine and on a cluster."""

import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from tilegauge.compiler.build import Binary, Build, Failure, Limit, Outcomes, Poll, seconds_for
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.compiler import Compiler
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.ahead import CompilesAhead
from tilegauge.measure.remote_verifier import RemoteVerifier
from tilegauge.measure.verifier import Verifier
from tilegauge.records.schema import DeviceFields
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.cluster import COMPILE, DEVICE, RETURN_S, Cluster, WorkerGone
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker_state import WorkerState, toolchain_here

_MOST_DEATHS = 3
_CHECK_COPIES = 10  # of a problem's inputs and outputs: its cases, and their answers in float64
_KILLS_WORKERS = Failure("crashed", "each worker that took it on died")


@dataclass(frozen=True)
class LocalExecutor:
    compiler: Compiler
    runner: Runner
    settings: Settings
    ahead: CompilesAhead | None = None  # where the device leaves the host's cores free

    def compile(
        self, builds: Sequence[Build], timeout_s: Limit, deadline: float = math.inf, on_poll: Poll = lambda: None
    ) -> Outcomes:
        done = self.ahead.take(builds, on_poll) if self.ahead else {}
        with hostlock.busy():
            return done | self.compiler.compile(
                [one for one in builds if one not in done], timeout_s, deadline, on_poll
            )

    def verifier(self, scenario: Scenario) -> Verifier:
        return Verifier(scenario, self.runner, self.settings, compile=partial(_compile_one, self))

    def provenance(self) -> DeviceFields:
        """What a row that was just measured says of its machine."""
        return {}


@dataclass
class ClusterExecutor:
    """Compiles on any free worker. It measures on one worker's device, and moves to a like one if that is lost."""

    cluster: Cluster
    compiler: Compiler
    settings: Settings
    cache_bytes: int
    worker: str
    name: str
    like_workers: Callable[[], Mapping[str, str]]  # each one's name for rows, by its address
    key: str = field(default_factory=lambda: os.urandom(8).hex())  # names its runner on the worker
    ahead: CompilesAhead | None = None  # it has none, since other executors compile while this one measures

    def compile(
        self, builds: Sequence[Build], timeout_s: Limit, deadline: float = math.inf, on_poll: Poll = lambda: None
    ) -> Outcomes:
        """Does what `Compiler.compile` does. The binaries end up in this machine's cache."""
        return self.compiler.compile(builds, timeout_s, deadline, on_poll, partial(self._run, deadline, on_poll))

    def _run(self, deadline: float, on_poll: Poll, builds: Sequence[Build], timeout_s: Limit) -> Outcomes:
        done = self.compiler.cached(builds)
        batches = self.compiler.batches([build for build in dict.fromkeys(builds) if build not in done])
        while batches:
            tasks = {}
            for batch in batches:
                action = partial(_compile_on_worker, batch, seconds_for(timeout_s, batch), self.settings.bin_dir)
                sources = [build.source for build in batch if isinstance(build.source, Path)]
                sources += [build.weights for build in batch if build.weights and build.delivery]
                tasks[self.cluster.submit(action, COMPILE, sources)] = batch
            batches = []
            for task in self.cluster.finished(tasks, deadline, on_poll):
                try:
                    outcomes, files = self.cluster.result(task)
                    done |= self.compiler.adopt(dict(zip(tasks[task], outcomes, strict=True)), files)
                except WorkerGone:
                    if len(tasks[task]) > 1:
                        batches += [[build] for build in tasks[task]]
                    else:
                        done[tasks[task][0]] = _KILLS_WORKERS
        return done

    def verifier(self, scenario: Scenario) -> Verifier:
        self.cluster.check_memory(self.worker, _CHECK_COPIES * scenario.program.size_bytes)
        runtime = Runtime.of(self.settings, self.cache_bytes)
        return RemoteVerifier(scenario, runtime, self.settings, self.key, self.run_task, partial(_compile_one, self))

    def provenance(self) -> DeviceFields:
        return {"machine": self.name}

    def run_task(self, action: Callable[[WorkerState], Any], files: Sequence[Path]) -> Any:
        """Runs the action with the device to itself. It is redone whole if the worker dies, so no race is split."""
        for _ in range(_MOST_DEATHS):
            self._find_worker()
            (task,) = self.cluster.finished([self.cluster.submit(action, DEVICE, files, self.worker)])
            with suppress(WorkerGone):
                return self.cluster.result(task)
        return _KILLS_WORKERS

    def _find_worker(self) -> None:
        deadline = time.monotonic() + RETURN_S
        while self.worker not in self.cluster.workers(DEVICE):
            if found := self.like_workers():
                self.worker, self.name = random.Random(self.key).choice(list(found.items()))
            elif time.monotonic() > deadline:
                raise TilegaugeError(f"lost {self.name}, and no worker like it is left; what was finished is kept")
            else:
                time.sleep(0.5)


Executor: TypeAlias = LocalExecutor | ClusterExecutor


def _compile_one(executor: Executor, build: Build) -> Binary | Failure:
    return executor.compile([build], executor.settings.timeout_s)[build]


def _compile_on_worker(
    builds: Sequence[Build], limit_s: float, bin_dir: Path | None, state: WorkerState
) -> tuple[list[Binary | Failure], dict[Path, bytes]]:
    """Returns what became of each build, and the content of the binaries' files."""
    with TemporaryDirectory(dir=state.store.folder) as scratch, hostlock.busy():
        done = Compiler(toolchain_here(bin_dir), BuildCache(Path(scratch)), "", 1).run(builds, limit_s)
        files = {path for outcome in done.values() if isinstance(outcome, Binary) for path in outcome.files}
        return [done[build] for build in builds], {path: read_whole(path) for path in files}

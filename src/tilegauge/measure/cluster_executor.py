"""A cluster's executor. It measures on one worker's device, and moves to a like one if that worker is lost."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import Compiler, Limit
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.executor import no_listener
from tilegauge.measure.remote_verifier import RemoteVerifier, Verifiers
from tilegauge.measure.timing import clock_at
from tilegauge.measure.verifier import Verifier
from tilegauge.records.schema import DeviceFields
from tilegauge.runtime.cluster import DEVICE, RETURN_S, Cluster, WorkerGone
from tilegauge.runtime.cluster_compiles import KILLS_WORKERS, compile_builds
from tilegauge.runtime.worker_state import TaskContext

T = TypeVar("T")

_MOST_DEATHS = 3


@dataclass
class ClusterExecutor:
    cluster: Cluster
    compiler: Compiler
    settings: Settings
    cache_bytes: int
    worker: str
    name: str
    like_workers: Callable[[], Mapping[str, str]]  # each one's name for rows, by its address

    def __post_init__(self) -> None:
        self._verifiers = Verifiers(self.settings, self.cache_bytes)

    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Callable[[], None] = no_listener,
    ) -> dict[Build, Binary | Failure]:
        return compile_builds(self.cluster, self.compiler, self.settings.bin_dir, builds, timeout_s, deadline, on_poll)

    def verifier(self, scenario: Scenario) -> Verifier:
        return RemoteVerifier(self._verifiers, self.run_task, scenario)

    def provenance(self) -> DeviceFields:
        return {"machine": self.name}

    def run_task(self, action: Callable[[TaskContext], T], files: Sequence[Path]) -> T | Failure:
        """Runs it with the device to itself. It is redone whole if the worker dies, so no race is ever split."""
        for _ in range(_MOST_DEATHS):
            self._find_worker()
            task = self.cluster.submit(partial(_in_our_time, action, time.monotonic()), DEVICE, files, self.worker)
            try:
                (ended,) = self.cluster.finished([task], math.inf, no_listener)
                result: T = self.cluster.result(ended)
                return result
            except WorkerGone:
                continue
        return KILLS_WORKERS

    def _find_worker(self) -> None:
        deadline = time.monotonic() + RETURN_S
        while self.worker not in self.cluster.workers(DEVICE):
            if found := self.like_workers():
                self.worker = list(found)[int(self._verifiers.key, 16) % len(found)]
                self.name = found[self.worker]
            elif time.monotonic() > deadline:
                raise TilegaugeError(f"lost {self.name}, and no worker like it is left; what was finished is kept")
            else:
                time.sleep(0.5)


def _in_our_time(action: Callable[[TaskContext], T], now: float, context: TaskContext) -> T:
    with clock_at(now):
        return action(context)

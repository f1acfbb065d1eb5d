"""Sessions on a Dask cluster: one for each cluster executor, all for the same kind of machine."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.compiler.cache import STORE, BuildCache, using
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.install import find_toolchain
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import last_cache_bytes
from tilegauge.core.settings import Settings
from tilegauge.measure.executor import ClusterExecutor
from tilegauge.records.schema import MachineRecord
from tilegauge.runtime.cluster import COMPILE, DEVICE, Cluster, WorkerGone, open_cluster
from tilegauge.runtime.worker_state import WorkerState
from tilegauge.targets.registry import TARGETS
from tilegauge.targets.target import Target
from tilegauge.tuning.session import Session, open_session
from tilegauge.tuning.store import TrialStore


@dataclass(frozen=True)
class _Device:
    """What a worker found when it opened a session of its own."""

    host: str
    threads: int
    target: Target
    machine: MachineRecord  # without its host's name, so that like machines share their trials

    @property
    def kind(self) -> str:
        return json.dumps([self.machine, self.threads], sort_keys=True)


def _device_here(settings: Settings, runs: bool) -> _Device:
    with open_session(replace(settings, cluster=None), runs) as session:
        target = session.target.with_cross_flags()
        return _Device(session.machine.get("host", ""), session.settings.threads, target, session.machine)


def _describe(settings: Settings, runs: bool, state: WorkerState) -> _Device:
    device = _device_here(replace(settings, cache_dir=state.store.folder), runs)
    return replace(device, machine=device.machine | {"host": "cluster"})


class _Devices:
    def __init__(self, cluster: Cluster, settings: Settings, runs: bool) -> None:
        self._cluster, self._describe = cluster, partial(_describe, settings, runs)
        self._known: dict[str, _Device] = {}

    def present(self) -> dict[str, _Device]:
        cluster, workers = self._cluster, self._cluster.workers(DEVICE, fresh=True)
        tasks = {cluster.submit(self._describe, DEVICE, worker=new): new for new in workers.keys() - self._known.keys()}
        for task in cluster.finished(tasks):
            try:
                self._known[tasks[task]] = cluster.result(task)
            except WorkerGone:
                continue
            except TilegaugeError as error:
                raise TilegaugeError(f"the worker {workers[tasks[task]]['name']}: {error}") from error
        return {address: self._known[address] for address in workers if address in self._known}

    def like(self, kind: str) -> dict[str, str]:
        """The workers of that kind: each one's name for rows, by its address."""
        present, workers = self.present(), self._cluster.workers(DEVICE)
        alike = [address for address, device in present.items() if device.kind == kind and address in workers]
        return {address: f"{present[address].host} ({workers[address]['name']})" for address in alike}


@contextmanager
def open_sessions(settings: Settings, runs: bool, per_device: int, most: int) -> Iterator[list[Session]]:
    """Opens one session; or, on a cluster, at most `most`, which share its compile jobs."""
    if not settings.cluster:
        with open_session(settings, runs) as session:
            yield [session]
        return
    if TARGETS[settings.target].has_own_compiler:
        raise TilegaugeError(f"{settings.target.title()}'s compiler is not on a cluster's workers; leave out --cluster")
    with using(settings.cache), ExitStack() as stack:
        cluster = stack.enter_context(open_cluster(settings, runs))
        devices = _Devices(cluster, settings, runs)
        if present := devices.present():
            # Times from unlike machines do not compare, so the most numerous kind does all the measuring.
            ((kind, _),) = Counter(device.kind for device in present.values()).most_common(1)
            chosen, names = next(device for device in present.values() if device.kind == kind), devices.like(kind)
        elif runs:
            raise TilegaugeError("the workers that own a device died as they opened it")
        else:
            chosen, names = _device_here(settings, runs), {"": ""}
        workers = ([*names] * per_device)[:most]
        slots = sum(facts["resources"][COMPILE] for facts in cluster.workers(COMPILE).values())
        settings = replace(settings, threads=chosen.threads, compile_jobs=math.ceil(slots / len(workers)))
        store = stack.enter_context(closing(TrialStore(settings.cache / STORE)))
        toolchain, cache = find_toolchain(settings.bin_dir), BuildCache(settings.cache)
        compiler = Compiler(toolchain, cache, chosen.machine.get("arch_features", ""), settings.compile_jobs)
        cache_bytes = last_cache_bytes(chosen.machine)
        like = partial(devices.like, chosen.kind)
        sessions = []
        for worker in workers:
            executor = ClusterExecutor(cluster, compiler, settings, cache_bytes, worker, names[worker], like)
            sessions.append(Session(settings, chosen.machine, chosen.target, compiler, executor, store, cluster))
        yield sessions

"""A cluster's executor. It measures on one worker's device, and moves to a like one if that worker is lost."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import Compiler, Limit
from tilegauge.core.cases import Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.executor import Locate, no_listener
from tilegauge.measure.timing import StopCriterion, Timing, clock_at, progress_of, take_over
from tilegauge.measure.verifier import LocalVerifier, Verdict, Verifier
from tilegauge.records.result import Row
from tilegauge.runtime.cluster import DEVICE, RETURN_S, Cluster, WorkerGone
from tilegauge.runtime.cluster_compiles import KILLS_WORKERS, compile_builds, files_of, located
from tilegauge.runtime.device import Device, open_device
from tilegauge.runtime.worker_state import TaskContext

T = TypeVar("T")

_MOST_DEATHS = 3
_ELSEWHERE = Case("", (), None)  # the real one is made on the worker, from the problem's seeds


@dataclass
class ClusterExecutor:
    cluster: Cluster
    compiler: Compiler
    settings: Settings
    cache_bytes: int
    worker: str
    name: str
    like_workers: Callable[[], Mapping[str, str]]  # each one's name for rows, by its address
    key: str = field(default_factory=lambda: os.urandom(8).hex())
    verifiers: weakref.WeakSet[RemoteVerifier] = field(default_factory=weakref.WeakSet)

    def compile(
        self,
        builds: Sequence[Build],
        timeout_s: Limit,
        deadline: float = math.inf,
        on_poll: Callable[[], None] = no_listener,
    ) -> dict[Build, Binary | Failure]:
        return compile_builds(self.cluster, self.compiler, self.settings.bin_dir, builds, timeout_s, deadline, on_poll)

    def verifier(self, scenario: Scenario) -> Verifier:
        self.verifiers.add(verifier := RemoteVerifier(self, scenario))
        return verifier

    def on_device(self, action: Callable[[Locate], T], files: Sequence[Path]) -> T | Failure:
        return self.visit(lambda visit: action(visit.locate), files)

    def provenance(self) -> Row:
        return {"machine": self.name}

    def visit(self, action: Callable[[TaskContext], T], files: Sequence[Path]) -> T | Failure:
        """An action is redone whole, so no race is ever split between two machines."""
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
                self.worker = list(found)[int(self.key, 16) % len(found)]
                self.name = found[self.worker]
            elif time.monotonic() > deadline:
                raise TilegaugeError(f"lost {self.name}, and no worker like it is left; what was finished is kept")
            else:
                time.sleep(0.5)


def _in_our_time(action: Callable[[TaskContext], T], now: float, visit: TaskContext) -> T:
    with clock_at(now):
        return action(visit)


@dataclass
class _Bench:
    """A lane's own, on the worker."""

    device: Device
    verifiers: dict[str, LocalVerifier] = field(default_factory=dict)


@dataclass(frozen=True)
class _Call:
    """All that the worker needs to find an evaluator, or with `scenario` to make it."""

    lane: str
    verifier: str
    alive: Sequence[str]
    settings: Settings
    cache_bytes: int
    keep: Sequence[Binary] | None
    scenario: Scenario | None = None
    default: tuple[Build, Binary, float] | None = None  # whose outputs are the answer, where none was given

    def __call__(self, work: Callable[[LocalVerifier, TaskContext], Any], visit: TaskContext) -> tuple[Any] | None:
        settings = replace(self.settings, cache_dir=visit.station.shelf.folder)

        def opened(stack: ExitStack) -> _Bench:
            return _Bench(stack.enter_context(closing(open_device(settings, self.cache_bytes))))

        bench = visit.station.kept(self.lane, opened)
        bench.verifiers = {key: kept for key, kept in bench.verifiers.items() if key in self.alive}
        if self.verifier not in bench.verifiers:
            if not self.scenario:
                return None
            bench.verifiers[self.verifier] = LocalVerifier(self.scenario, bench.device, settings)
            if self.default:
                _judge(*self.default, True, bench.verifiers[self.verifier], visit)
        elif self.keep is not None:
            kept = [Verdict("ok", binary=_here(binary, visit)) for binary in self.keep]
            bench.verifiers[self.verifier].release_all_but(kept)
        return (work(bench.verifiers[self.verifier], visit),)


def _here(binary: Binary, visit: TaskContext) -> Binary:
    return replace(binary, path=visit.locate(binary.path))


def _judge(
    build: Build, binary: Binary, timeout_s: float, is_default: bool, verifier: LocalVerifier, visit: TaskContext
) -> tuple[Verdict, dict[str, bytes]]:
    verdict = verifier.judge(located(build, visit), _here(binary, visit), timeout_s, is_default)
    return verdict, {path.name: read_whole(path) for path in verdict.reproducer.iterdir()} if verdict.reproducer else {}


def _peer(verifier: LocalVerifier, visit: TaskContext) -> Timing | None:
    peer = verifier.peer_timing()
    if peer is None:
        return None
    assert isinstance(peer.subject, Peer)
    return replace(peer, subject=Peer(peer.subject.label, _ELSEWHERE), case=_ELSEWHERE)


def _race(
    timings: Sequence[Timing],
    rule: StopCriterion,
    timeout_s: float,
    with_reference: bool,
    verifier: LocalVerifier,
    visit: TaskContext,
) -> list[dict[str, Any]]:
    for timing in timings:
        if isinstance(timing.subject, Binary):
            timing.subject, timing.case = _here(timing.subject, visit), verifier.cases[-1]
        elif peer := verifier.peer_timing():
            timing.subject, timing.case = peer.subject, peer.case
    verifier.race(timings, rule, timeout_s, with_reference)
    return list(map(progress_of, timings))


class RemoteVerifier:
    def __init__(self, lane: ClusterExecutor, scenario: Scenario) -> None:
        self._lane, self._scenario, self.key = lane, scenario, os.urandom(8).hex()
        self._introduced = False
        self._default: tuple[Build, Binary, float] | None = None
        self._keep: list[Binary] | None = None

    def _ask(self, work: Callable[[LocalVerifier, TaskContext], T], files: Sequence[Path]) -> T | Failure:
        lane = self._lane
        alive = [verifier.key for verifier in lane.verifiers]
        call = _Call(lane.key, self.key, alive, lane.settings, lane.cache_bytes, self._keep)
        files = [*files, *(binary.path for binary in self._keep or ())]
        reply = lane.visit(partial(call, work), files) if self._introduced else None
        if reply is None:
            files += [*files_of(self._default[:1]), self._default[1].path] if self._default else []
            reply = lane.visit(partial(replace(call, scenario=self._scenario, default=self._default), work), files)
        assert reply
        self._introduced, self._keep = True, None
        result: T | Failure = reply if isinstance(reply, Failure) else reply[0]
        return result

    def judge(self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False) -> Verdict:
        if isinstance(compiled, Failure):
            return Verdict(compiled.status, compiled.reason)
        reply = self._ask(partial(_judge, build, compiled, timeout_s, is_default), [compiled.path, *files_of([build])])
        if isinstance(reply, Failure):
            return Verdict(reply.status, reply.reason)
        verdict, files = reply
        if is_default and verdict.status == "unverified":
            self._default = build, compiled, timeout_s
        if not verdict.reproducer:
            return replace(verdict, binary=verdict.binary and compiled)
        folder = make_folder(self._lane.settings.cache / "reproducers" / verdict.reproducer.name)
        for name, content in files.items():
            write_whole(folder / Path(name).name, content)
        (folder / "run.sh").chmod(0o755)
        return replace(verdict, reproducer=folder)

    def timing(self, verdict: Verdict) -> Timing:
        assert verdict.binary
        return Timing(verdict.binary, _ELSEWHERE, verdict.call_ns)

    def peer_timing(self) -> Timing | None:
        peer = self._ask(_peer, []) if self._lane.settings.peer else None
        return Timing(Peer("peer", _ELSEWHERE), _ELSEWHERE, 0, failure=peer) if isinstance(peer, Failure) else peer

    def race(
        self, timings: Sequence[Timing], rule: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None:
        files = [timing.subject.path for timing in timings if isinstance(timing.subject, Binary)]
        results = self._ask(partial(_race, timings, rule, timeout_s, with_reference), files) if timings else []
        take_over(timings, results)

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None:
        """With the next task, since it is not worth one of its own."""
        self._keep = [verdict.binary for verdict in verdicts if verdict.binary]

"""A verifier on a cluster's worker. Each method is one task, which calls the LocalVerifier that the worker keeps."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.core.cases import Peer
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Answers, checked_against, framework_answers
from tilegauge.measure.timing import StopCriterion, Timing
from tilegauge.measure.verifier import LocalVerifier, Verdict
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.cluster_compiles import files_of, located
from tilegauge.runtime.recording import DispatchTime
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker_state import TaskContext

T = TypeVar("T")
Work: TypeAlias = Callable[[LocalVerifier, TaskContext], T]
RunTask: TypeAlias = Callable[[Callable[[TaskContext], Any], Sequence[Path]], Any]


@dataclass
class Verifiers:
    """The remote verifiers of one executor, which share a runner on its worker."""

    settings: Settings
    cache_bytes: int
    key: str = field(default_factory=lambda: os.urandom(8).hex())
    alive: weakref.WeakSet[RemoteVerifier] = field(default_factory=weakref.WeakSet)


@dataclass
class _OnWorker:
    runner: Runner
    verifiers: dict[str, LocalVerifier] = field(default_factory=dict)


@dataclass(frozen=True)
class _Request:
    """All that the worker needs to find a verifier, or with `introduction` to make it."""

    executor: str
    verifier: str
    alive: Sequence[str]
    settings: Settings
    cache_bytes: int
    keep: Sequence[Binary] | None
    introduction: tuple[Scenario, Answers] | None = None

    def __call__(self, work: Work[T], context: TaskContext) -> tuple[T] | None:
        """None if the worker does not know the verifier."""
        settings = replace(self.settings, cache_dir=context.folder)

        def opened(stack: ExitStack) -> _OnWorker:
            return _OnWorker(stack.enter_context(Runner(Runtime.of(settings, self.cache_bytes))))

        state = context.state.kept(self.executor, opened)
        state.verifiers = {key: kept for key, kept in state.verifiers.items() if key in self.alive}
        if self.verifier not in state.verifiers:
            if not self.introduction:
                return None
            scenario, answers = self.introduction
            scenario = _located_scenario(scenario, settings, context)
            state.verifiers[self.verifier] = LocalVerifier(scenario, state.runner, settings, answers)
        elif self.keep is not None:
            kept = [Verdict("ok", binary=_here(binary, context)) for binary in self.keep]
            state.verifiers[self.verifier].release_all_but(kept)
        return (work(state.verifiers[self.verifier], context),)


def _peer_file(scenario: Scenario, settings: Settings) -> Path | None:
    model = scenario.framework.model if scenario.framework and settings.peer else None
    return model if isinstance(model, Path) else None


def _located_scenario(scenario: Scenario, settings: Settings, context: TaskContext) -> Scenario:
    parameters = tuple(file._replace(path=str(context.locate(Path(file.path)))) for file in scenario.parameters)
    if scenario.framework and (model := _peer_file(scenario, settings)):
        scenario = replace(scenario, framework=replace(scenario.framework, model=context.locate(model)))
    return replace(scenario, parameters=parameters)


def _here(binary: Binary, context: TaskContext) -> Binary:
    return replace(binary, path=context.locate(binary.path))


def _judge(
    build: Build, binary: Binary, timeout_s: float, is_default: bool, verifier: LocalVerifier, context: TaskContext
) -> tuple[Verdict, dict[str, bytes], Answers | None]:
    """The verdict, its reproducer's files, and the answers if this build changed them."""
    before = verifier.answers
    verdict = verifier.judge(located(build, context), _here(binary, context), timeout_s, is_default)
    files = {path.name: read_whole(path) for path in verdict.reproducer.iterdir()} if verdict.reproducer else {}
    return verdict, files, None if verifier.answers is before else verifier.answers


def _peer(verifier: LocalVerifier, context: TaskContext) -> Timing | None:
    """The peer's data stays on the worker."""
    timing = verifier.peer_timing()
    if timing and isinstance(timing.executable, Peer):
        timing.executable = Peer(timing.executable.label)
    return timing


def _race(
    timings: Sequence[Timing],
    criterion: StopCriterion,
    timeout_s: float,
    with_reference: bool,
    verifier: LocalVerifier,
    context: TaskContext,
) -> list[dict[str, Any]]:
    """The fields of each timing that the race filled in."""
    for timing in timings:
        if isinstance(timing.executable, Binary):
            timing.executable = _here(timing.executable, context)
        elif peer := verifier.peer_timing():
            timing.executable = peer.executable
    verifier.race(timings, criterion, timeout_s, with_reference)
    return [{name: value for name, value in vars(timing).items() if name != "executable"} for timing in timings]


def _profile(binary: Binary, call_ns: int, verifier: LocalVerifier, context: TaskContext) -> list[DispatchTime]:
    return verifier.profile(Verdict("ok", binary=_here(binary, context), call_ns=call_ns))


class RemoteVerifier:
    """It keeps a copy of the answers, so that another worker can take over from one that is lost."""

    def __init__(self, group: Verifiers, run_task: RunTask, scenario: Scenario) -> None:
        self._group, self._run_task, self._scenario = group, run_task, scenario
        self._answers = framework_answers(scenario, group.settings.threads, group.settings.timeout_s)
        self._introduced = False
        self._keep: list[Binary] | None = None
        self.key = os.urandom(8).hex()
        group.alive.add(self)

    @property
    def checked_against(self) -> str:
        return checked_against(self._scenario, self._answers)

    @property
    def peer_reason(self) -> str:
        return self._answers.peer_reason

    def _ask(self, work: Work[T], files: Sequence[Path]) -> T | Failure:
        group, scenario = self._group, self._scenario
        alive = [verifier.key for verifier in group.alive]
        request = _Request(group.key, self.key, alive, group.settings, group.cache_bytes, self._keep)
        needed = [*files, *(binary.path for binary in self._keep or ())]
        needed += [Path(file.path) for file in scenario.parameters]
        if model := _peer_file(scenario, group.settings):
            needed.append(model)
        reply = self._run_task(partial(request, work), needed) if self._introduced else None
        if reply is None:
            reply = self._run_task(partial(replace(request, introduction=(scenario, self._answers)), work), needed)
        self._introduced, self._keep = True, None
        result: T | Failure = reply if isinstance(reply, Failure) else reply[0]
        return result

    def judge(self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False) -> Verdict:
        if isinstance(compiled, Failure):
            return Verdict(compiled.status, compiled.reason)
        if self._scenario.is_model:
            build = replace(build, source="")  # only a reproducer needs it
        reply = self._ask(partial(_judge, build, compiled, timeout_s, is_default), [compiled.path, *files_of([build])])
        if isinstance(reply, Failure):
            return Verdict(reply.status, reply.reason)
        verdict, files, answers = reply
        self._answers = answers or self._answers
        if not verdict.reproducer:
            return replace(verdict, binary=compiled if verdict.binary else None)
        folder = make_folder(self._group.settings.cache / "reproducers" / verdict.reproducer.name)
        for name, content in files.items():
            write_whole(folder / Path(name).name, content)
        (folder / "run.sh").chmod(0o755)
        return replace(verdict, reproducer=folder)

    def timing(self, verdict: Verdict) -> Timing:
        assert verdict.binary
        return Timing(verdict.binary, verdict.call_ns)

    def peer_timing(self) -> Timing | None:
        peer = self._ask(_peer, []) if self._group.settings.peer else None
        return Timing(Peer("peer"), 0, failure=peer) if isinstance(peer, Failure) else peer

    def race(
        self, timings: Sequence[Timing], criterion: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None:
        if not timings:
            return
        files = [timing.executable.path for timing in timings if isinstance(timing.executable, Binary)]
        results = self._ask(partial(_race, timings, criterion, timeout_s, with_reference), files)
        for number, timing in enumerate(timings):
            vars(timing).update({"failure": results} if isinstance(results, Failure) else results[number])

    def profile(self, verdict: Verdict) -> list[DispatchTime]:
        assert verdict.binary
        dispatches = self._ask(partial(_profile, verdict.binary, verdict.call_ns), [verdict.binary.path])
        return [] if isinstance(dispatches, Failure) else dispatches

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None:
        """It happens with the next task, since it is not worth one of its own."""
        self._keep = [verdict.binary for verdict in verdicts if verdict.binary]

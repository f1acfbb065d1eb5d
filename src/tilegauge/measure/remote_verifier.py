"""A verifier whose modules run on a cluster's worker."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Answers
from tilegauge.measure.calls import Checker
from tilegauge.measure.layers import Compile
from tilegauge.measure.timing import StopCriterion, Timing, set_clock
from tilegauge.measure.verifier import Verdict, Verifier, own_answers
from tilegauge.records.schema import Generation
from tilegauge.runtime.backend import Callee, Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import RECORDED_NS, DispatchTime
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker_state import WorkerState

# A verdict, its reproducer's files, and the answers if this build changed them.
_Judged = tuple[Verdict, dict[str, bytes], Answers | None]


def _judge(verifier: Verifier, *arguments: Any) -> _Judged:
    before = verifier.answers
    verdict = verifier.judge(*arguments)
    files = {path.name: read_whole(path) for path in verdict.reproducer.iterdir()} if verdict.reproducer else {}
    return verdict, files, None if verifier.answers is before else verifier.answers


def _outputs(verifier: Verifier, callee: Callee, case: Case) -> list[Array] | Failure:
    try:
        return verifier._outputs(callee, case)
    except WorkerLost as lost:
        return lost.failure


def _race(verifier: Verifier, timings: Sequence[Timing], *arguments: Any) -> Sequence[Timing]:
    verifier.race(timings, *arguments)
    return timings


class RemoteVerifier(Verifier):
    """A verifier whose methods that need a runner are tasks. With its answers, another worker can take over."""

    def __init__(
        self,
        scenario: Scenario,
        runtime: Runtime,
        settings: Settings,
        executor: str,
        run_task: Callable[..., Any],
        compile: Compile,
    ) -> None:
        self._scenario, self._runtime, self._settings, self._run_task = scenario, runtime, settings, run_task
        answers = own_answers(scenario, settings, runtime)
        self._checker = Checker(scenario, settings.timeout_s, answers, has_worker=not runtime.tools)
        self._executor, self._key = executor, os.urandom(8).hex()
        self.default_verdict, self._compile = None, compile
        self._introduced = False
        self._keep: Sequence[Verdict] | None = None

    def _ask(self, files: Sequence[object], method: Callable[..., Any], *arguments: object) -> Any:
        """Returns what the method does, or a Failure. Those of `files` that are paths are sent to the worker."""
        scenario, kept = self._scenario, [verdict.binary for verdict in self._keep or ()]
        files = [
            *files,
            *(path for binary in kept if binary for path in binary.modules),
            *(file.path for file in scenario.parameters),
        ]
        if scenario.framework and self._settings.peer:
            files += [scenario.framework.model, *(file for _, file in scenario.framework.weights)]
        paths = [file for file in files if isinstance(file, Path)]
        executor, key, keep, now = self._executor, self._key, self._keep, time.monotonic()
        place = executor, scenario.pace.name

        def on_worker(
            introduction: tuple[Scenario, Runtime, Settings, Answers] | None, state: WorkerState
        ) -> tuple[Any] | None:
            """Returns None if the worker does not know the verifier. It keeps one of a model and one of a kernel."""
            set_clock(now)
            known, verifier = state.verifiers.get(place, ("", None))
            if known != key:
                if not introduction:
                    return None
                scenario, runtime, settings, answers = introduction
                runner = state.runners[executor] = state.runners.get(executor) or Runner(runtime)
                verifier = Verifier(scenario, runner, replace(settings, cache_dir=state.store.folder), answers)
                state.verifiers[place] = key, verifier
            elif keep is not None:
                verifier.release_all_but(keep)
            return (method(verifier, *arguments),)

        reply = self._run_task(partial(on_worker, None), paths) if self._introduced else None
        if reply is None:
            reply = self._run_task(partial(on_worker, (scenario, self._runtime, self._settings, self.answers)), paths)
        self._introduced, self._keep = True, None
        return reply if isinstance(reply, Failure) else reply[0]

    def _run(self, build: Build, binary: Binary, timeout_s: float, is_default: bool) -> Verdict:
        if self._scenario.pace.holds_weights:
            build = replace(build, source="")  # only a reproducer needs it
        reply = self._ask([*binary.modules, build.source], _judge, build, binary, timeout_s, is_default)
        if isinstance(reply, Failure):
            return Verdict(reply.status, reply.reason)
        verdict, files, answers = cast(_Judged, reply)
        self._checker.answers = answers or self.answers
        if not verdict.reproducer:
            return replace(verdict, binary=binary if verdict.binary else None)
        folder = make_folder(self._settings.cache / "reproducers" / verdict.reproducer.name)
        for name, content in files.items():
            write_whole(folder / Path(name).name, content)
        (folder / "run.sh").chmod(0o755)
        return replace(verdict, reproducer=folder)

    def _outputs(self, callee: Callee, case: Case) -> list[Array]:
        assert isinstance(callee.executable, Binary)
        files = [callee.executable.path, *(file.path for file in callee.parameters)]
        outputs = self._ask(files, _outputs, callee, case)
        if isinstance(outputs, Failure):
            raise WorkerLost(outputs)
        return cast(list[Array], outputs)

    def peer_timing(self) -> Timing | None:
        peer = self._ask([], Verifier.peer_timing) if self._settings.peer else None
        return Timing(Peer("peer"), 0, failure=peer) if isinstance(peer, Failure) else peer

    def race(
        self, timings: Sequence[Timing], criterion: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None:
        if not timings:
            return
        binaries = [timing.executable for timing in timings if isinstance(timing.executable, Binary)]
        files = [path for binary in binaries for path in binary.modules]
        raced = self._ask(files, _race, timings, criterion, timeout_s, with_reference)
        for number, timing in enumerate(timings):
            filled_in = {"failure": raced} if isinstance(raced, Failure) else vars(raced[number])
            vars(timing).update(filled_in, executable=timing.executable)

    def profile(self, verdict: Verdict, recorded_ns: int = RECORDED_NS) -> list[DispatchTime]:
        assert verdict.binary
        alone = [one.binary.path for one in verdict.binary.benchmarks if one.binary]
        dispatches = self._ask([verdict.binary.path, *alone], Verifier.profile, verdict, recorded_ns)
        return [] if isinstance(dispatches, Failure) else dispatches

    def generation(self, verdict: Verdict) -> Generation:
        assert verdict.binary
        generation = self._ask([verdict.binary.path], Verifier.generation, verdict)
        return {"decoding": []} if isinstance(generation, Failure) else generation

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None:
        """Leaves the release to the next task, since it is not worth one of its own."""
        self._keep = list(verdicts)

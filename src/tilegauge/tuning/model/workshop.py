"""Builds the whole model in one way after another, and checks, times and profiles each build."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tilegauge.compiler.build import Binary, Build, DispatchEntry, Failure, Phase
from tilegauge.compiler.rewrites import REWRITE_FLAG, rewrites_text
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.files import remove_folder
from tilegauge.core.units import plural
from tilegauge.ir.matching import Match, find_matches
from tilegauge.measure.executor import Locate
from tilegauge.measure.timing import StopCriterion, Timing, take_over
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runtime
from tilegauge.targets.cpu.kernel_space import Tiles
from tilegauge.targets.cpu.plans import DEFAULT_PLAN, Plan
from tilegauge.tuning.model.rig import Rig
from tilegauge.tuning.model.subject import DEFAULT_BUILD, ONNX_RUNTIME, Answers, Subject
from tilegauge.tuning.session import Session

T = TypeVar("T")

_PATIENCE, _LEAST_PATIENCE_S = 10, 5.0  # times the untuned build's call, or the longest compile
_LEAST_COMPILE_LIMIT_S = 60.0


@dataclass(frozen=True)
class Choice:
    """The tiles of one kernel, and of its equals."""

    tiles: Tiles
    rule: DispatchEntry


@dataclass(eq=False)
class Candidate:
    plan: Plan
    choices: Mapping[str, Choice] = field(default_factory=dict)  # by the kernel's identity
    label: str = ""
    stop_at: Phase | None = None  # a phase, for one that is only compiled to be looked at
    folder: Path | None = None
    phases: Binary | None = None
    verdict: Verdict | None = None  # None: there was no time for it

    @property
    def binary(self) -> Binary | None:
        return self.verdict.binary if self.verdict else None

    @property
    def is_stock(self) -> bool:
        return not self.choices and not any(self.plan.forms)

    def __str__(self) -> str:
        rules = plural(len(self.choices), "rule")
        return ", ".join(filter(None, [str(self.plan), *[rules, self.label] * bool(self.choices)]))


class Workshop:
    def __init__(
        self,
        session: Session,
        subject: Subject,
        runtime: Runtime,
        answers: Answers,
        scratch: Path,
        tell: Callable[[str], None],
    ) -> None:
        self.session, self.subject, self.answers, self.tell = session, subject, answers, tell
        self._scratch = scratch
        self._rig = Rig(
            runtime, subject.function, subject.cases, session.settings.timeout_s, subject.onnx, subject.input_names
        )
        self.jobs = session.compiler.jobs if session.cluster else session.compiler.jobs_for(Build(subject.source, ()))
        self.sites: Sequence[Match] = ()
        self.build_s = 0.0  # the longest so far, with its check
        self.check_s = 0.0  # the latest
        self.peer_reason = ""
        self._peer_ns = 0
        self._started: dict[str, Any] = {}

    def look(self) -> Failure | str:
        """Finds the ops that have other forms, and asks ONNX Runtime for its answers. Gives the module's IR."""
        self.build([look := Candidate(DEFAULT_PLAN, stop_at="abi")], math.inf)
        if not look.phases:
            assert look.verdict
            return Failure(look.verdict.status, look.verdict.reason)
        # IREE takes one such spec, and the user's own comes first.
        if not any(flag.startswith(REWRITE_FLAG) for flag in self.session.cpu.flags):
            self.sites = find_matches(look.phases.phases["abi"].read_text())
        if self.subject.onnx:
            self.tell("asking ONNX Runtime for its answers")
            try:
                with hostlock.busy():
                    self.answers.add(ONNX_RUNTIME, [self._peer_outputs(case) for case in self.subject.cases])
            except WorkerLost as lost:
                self.peer_reason = str(lost)
        return look.phases.phases["abi"].read_text()

    def _peer_outputs(self, case: Case) -> list[Array]:
        """From this machine, wherever the model runs."""
        with self._rig.peer(case, Runtime("", self._rig.runtime.threads), lambda path: path) as runner:
            outputs, block = runner.first_call()
        self._peer_ns = block.samples_ns[0]
        return outputs

    def flags(self, plan: Plan) -> tuple[str, ...]:
        """One that the user gave stands, and the plan's own of that name is left out."""
        given = {flag.partition("=")[0] for flag in self.session.cpu.flags}
        return (*self.session.cpu.flags, *(flag for flag in plan.flags if flag.partition("=")[0] not in given))

    def recipe(self, candidate: Candidate) -> Build:
        rewrites = candidate.plan.rewrites(self.session.cpu, self.sites)
        rules = tuple(choice.rule for choice in candidate.choices.values())
        return Build(
            self.subject.source,
            self.flags(candidate.plan),
            rules,
            self.subject.function,
            rewrites=rewrites_text(rewrites),
        )

    def build(self, candidates: Sequence[Candidate], deadline: float) -> None:
        """Compiles each with the user's own command, and checks it. Those that the deadline cuts off get no verdict."""
        builds = [replace(self.recipe(c), stop_at=c.stop_at, delivery=not c.stop_at) for c in candidates]
        # One compile that hangs must not take the whole budget.
        limit_s = max(_LEAST_COMPILE_LIMIT_S, _PATIENCE * self.build_s) if self.check_s else math.inf
        limit_s, tell = min(limit_s, self.session.settings.timeout_s), partial(self.tell, "compiling the model")
        compiled = self.session.executor.compile(builds, limit_s, deadline, tell)
        for candidate, build in zip(candidates, builds, strict=True):
            if isinstance(outcome := compiled.get(build), Failure):
                candidate.verdict = Verdict(outcome.status, outcome.reason)
            elif outcome:
                started, candidate.phases, candidate.folder = time.monotonic(), outcome, outcome.folder
                candidate.verdict = Verdict("compiled") if candidate.stop_at else self._judge(candidate, outcome.path)
                self.check_s = self.check_s if candidate.stop_at else time.monotonic() - started
                self.build_s = max(self.build_s, outcome.compile_s + self.check_s)
            if not candidate.binary:
                self.discard(candidate)

    def discard(self, candidate: Candidate) -> None:
        """A module is as large as the weights, so only those that may yet be needed are kept."""
        if candidate.folder:
            remove_folder(candidate.folder)
        candidate.folder = None

    def _on_device(self, action: Callable[[Locate], T], *files: Path) -> T | Failure:
        return self.session.executor.on_device(action, [*files, *self._rig.files])

    def _judge(self, candidate: Candidate, module: Path) -> Verdict:
        self.tell("checking the model's answers")
        binary, answers = Binary(module, self.subject.function, ""), self.answers
        untuned = candidate.is_stock and candidate.plan == DEFAULT_PLAN
        if isinstance(calls := self._on_device(partial(self._rig.answers, module, untuned), module), Failure):
            return Verdict(calls.status, calls.reason)
        outputs, call_ns = [values for values, _ in calls], min(time_ns for _, time_ns in calls)
        if untuned:
            answers.calibrate(outputs)
            patience_s = max(_LEAST_PATIENCE_S, _PATIENCE * calls[0][1] / 1e9)
            self._rig = replace(self._rig, patience_s=min(self._rig.patience_s, patience_s))
        if mismatch := next(filter(None, map(answers.mismatch, range(len(outputs)), outputs)), None):
            return Verdict("wrong", mismatch)
        anchored = bool(answers.sources)
        if untuned or not anchored:
            answers.add(DEFAULT_BUILD if untuned else f"the {candidate.plan} build", outputs)
        if not anchored:
            return Verdict(
                "unverified", "no --expected-output; other builds are checked against this one", binary, call_ns
            )
        return Verdict("ok", "", binary, call_ns)

    def race(
        self, candidates: Sequence[Candidate], rule: Callable[[Sequence[Timing]], StopCriterion], peer: bool = False
    ) -> list[Timing]:
        """A timing for each, and with `peer` one more for ONNX Runtime."""
        self.tell("timing the model")
        case, timings, files = self.subject.cases[0], [], []
        for candidate in candidates:
            assert candidate.verdict and candidate.binary
            timings.append(Timing(candidate.binary, case, candidate.verdict.call_ns))
            files.append(candidate.binary.path)
        if peer and self.subject.onnx:
            timings.append(Timing(Peer(ONNX_RUNTIME, case), case, self._peer_ns))
            files.append(self.subject.onnx)
        take_over(timings, self._on_device(partial(self._rig.race, timings, rule(timings)), *files))
        for candidate, timing in zip(candidates, timings, strict=False):
            if timing.failure:
                candidate.verdict = Verdict(timing.failure.status, timing.failure.reason)
        return timings

    def profile(self, candidate: Candidate) -> list[Row]:
        """Hottest first. Empty where the runtime records nothing."""
        assert candidate.verdict and candidate.binary
        self.tell("profiling the model")
        if isinstance(started := self._started or self._on_device(self._rig.describe), Failure):
            return []
        self._started, module = started, candidate.binary.path
        kernels = self._on_device(partial(self._rig.profile, module, candidate.verdict.call_ns, started), module)
        return [] if isinstance(kernels, Failure) else kernels

    def roofs(self) -> dict[str, float]:
        roofs = self._on_device(partial(self._rig.roofs, self.session.cache_bytes))
        return {} if isinstance(roofs, Failure) else roofs

"""Compiles and runs a candidate, away from our own process, and says what is wrong with it."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.culprit import cause_of, symptom_of
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.outline import declared_signature
from tilegauge.compiler.process import Child
from tilegauge.compiler.recipe import SOURCES
from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.pace import BURST_NS, MODEL
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_ns
from tilegauge.frontends.random_inputs import nudged_cases
from tilegauge.frontends.signature import is_scalar
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.ops import Place
from tilegauge.ir.types import dtype_of, parse_type
from tilegauge.measure.change import RISK, paired_change, regressed
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee, ParameterFile
from tilegauge.runtime.client import Refused, WorkerLost
from tilegauge.runtime.reproducer import Fault
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.budget import OutOfTime
from tilegauge.tuning.session import Session

_ROUNDS = 12  # of an alternation
# Over so few rounds, one stall leaves even a large slowdown unproven. The timing then goes on.
_MOST_ALTERNATIONS = 5


@dataclass(frozen=True)
class Candidate:
    """A program that may have the fault."""

    source: str
    function: str
    flags: tuple[str, ...]  # of B
    flags_a: tuple[str, ...] = ()
    case: Case | None = None  # with an answer only where there is no side A to give one
    own_inputs: frozenset[int] = frozenset()  # those that are the user's, or are computed from what is
    own_weights: bool = True  # any weights that the source holds are the user's
    source_a: str | None = None  # where A has another


@dataclass(frozen=True)
class Builder:
    """One side's compiler and runtime."""

    session: Session
    runner: Runner
    settings: Settings  # its `bin_dir` is the compiler's folder, unless that is the one installed with us
    target_flags: tuple[str, ...]  # which every candidate keeps

    @property
    def toolchain(self) -> Toolchain:
        return self.session.compiler.toolchain


@dataclass(frozen=True)
class Job:
    """One run of a compiler."""

    builder: Builder
    source: str
    flags: tuple[str, ...]


class Trials:
    """Tries candidates. B is the side with the fault. A is one without, where there is such a side."""

    def __init__(self, b: Builder, scratch: Path, threshold: float, on_poll: Callable[[], None]) -> None:
        self.b = b
        self.a: Builder | None = None
        self.tolerance, self.parameters, self.threshold = Tolerance(), tuple[ParameterFile, ...](), threshold
        self.deadline, self.limit_s = math.inf, b.settings.timeout_s  # the second is for one compile or one call
        self.compiles = 0
        self.scratch, self._on_poll = scratch, on_poll
        self._compiled: dict[str, Path | Failure] = {}

    def job_b(self, candidate: Candidate) -> Job:
        return Job(self.b, candidate.source, candidate.flags)

    def job_a(self, candidate: Candidate) -> Job:
        """Returns the build that gives the right values. Without a side A, B's are the best that there are."""
        if not self.a:
            return self.job_b(candidate)
        return Job(self.a, candidate.source_a or candidate.source, candidate.flags_a)

    def _left_s(self) -> float:
        if (left_s := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        self._on_poll()
        return min(left_s, self.limit_s)

    def compile(self, *jobs: Job) -> list[Path | Failure]:
        """Runs the compilers side by side, by the command that `run.sh` will have. No job is run twice."""
        keys = [digest(job.builder.toolchain.identity, job.source, job.flags) for job in jobs]
        with hostlock.busy(), ExitStack() as stack:
            children = {}
            for key, job in dict(zip(keys, jobs, strict=True)).items():
                if key not in self._compiled:
                    write_whole(make_folder(self.scratch / key) / SOURCES[0], job.source)
                    command = [job.builder.toolchain.compiler, *job.flags, SOURCES[0], "-o", "output"]
                    children[key] = Child(command, self._left_s(), self.scratch / key)
                    stack.callback(children[key].stop)
            for key, child in children.items():
                failure = compile_failure(child.wait(self._on_poll))
                if child.timed_out:
                    self._left_s()  # it may have been cut short
                (self.scratch / key / SOURCES[0]).unlink()
                self._compiled[key] = failure or self.scratch / key / "output"
                self.compiles += 1
        return [self._compiled[key] for key in keys]

    def _callee(self, builder: Builder, module: Path, function: str) -> Callee:
        builder.runner.keep_only([binary := Binary(module, function, str(module))], owner="candidate")
        return Callee(binary, self.parameters, pace=MODEL)

    def as_declared(self, builder: Builder, module: Path, candidate: Candidate) -> Case:
        """Returns the candidate's case in the types that a module takes, which its flags may have narrowed."""
        assert candidate.case
        export = builder.runner.exports(module).get(candidate.function)
        if not (export and (types := declared_signature(export.declaration).arguments)):
            return candidate.case
        inputs = list(candidate.case.inputs)
        for at, declared in enumerate(map(parse_type, types)):
            if declared and declared[1].bits != dtype_of(inputs[at]).bits:
                with np.errstate(all="ignore"):
                    inputs[at] = inputs[at].astype(declared[1].numpy)
        scalars = frozenset(at for at, type in enumerate(types) if is_scalar(type))
        return replace(candidate.case, inputs=tuple(inputs), scalars=scalars)

    def outputs(self, builder: Builder, module: Path, candidate: Candidate) -> list[Array]:
        """Makes the candidate's call, from fresh state. Raises WorkerLost if the module fails."""
        callee = self._callee(builder, module, candidate.function)
        with hostlock.busy():
            try:
                case = self.as_declared(builder, module, candidate)
            except TilegaugeError as error:
                raise WorkerLost(Failure("crashed", str(error))) from None
            builder.runner.reset(callee)
            try:
                return builder.runner.outputs(callee, case, self._left_s())
            except WorkerLost:
                self._left_s()  # it may have been cut short
                raise

    def values(self, job: Job, candidate: Candidate) -> list[Array] | None:
        """Returns what a build gives for the candidate's call, or None if it fails in any way."""
        (module,) = self.compile(job)
        with suppress(WorkerLost):
            return self.outputs(job.builder, module, candidate) if isinstance(module, Path) else None
        return None

    def compile_fault(self, candidate: Candidate) -> Fault | None:
        (failure,) = self.compile(self.job_b(candidate))
        if isinstance(failure, Path) or (self.a and isinstance(self.compile(self.job_a(candidate))[0], Failure)):
            return None
        fault = Fault("compile_failed", cause_of(failure), log=failure.log, symptom=symptom_of(failure))
        return replace(fault, kind="timed_out") if failure.status == "timed_out" else fault

    def dispatch_places(self, candidate: Candidate) -> Sequence[Place]:
        """Compiles B once more, for the places in the source of the dispatch that fails."""
        write_whole(source := self.scratch / SOURCES[0], candidate.source)
        build = Build(source, candidate.flags)
        failure = self.b.session.executor.compile([build], self._left_s(), self.deadline, self._on_poll).get(build)
        self.compiles += 1
        return failure.places if isinstance(failure, Failure) else ()

    def run_fault(self, candidate: Candidate) -> Fault | None:
        """Returns B's crash, hang or wrong answer. Side A must have none of these."""
        a, b = self.compile(self.job_a(candidate), self.job_b(candidate))
        if isinstance(a, Failure) or isinstance(b, Failure):
            return None
        assert candidate.case
        answers = self.values(self.job_a(candidate), candidate) if self.a else []
        if answers is None:
            return None
        try:
            outputs = self.outputs(self.b, b, candidate)
        except WorkerLost as lost:
            if isinstance(lost, Refused) and not self.a:  # the model does not allow this call
                return None
            reason = str(lost).replace("the worker", "the process")  # a report's readers run IREE's own program
            fault = Fault("crashed", reason, self._case_of(b, candidate), symptom=symptom_of(lost.failure))
            return replace(fault, kind="timed_out") if lost.failure.status == "timed_out" else fault
        expected = self._bounded(answers, outputs, a, candidate) if self.a else candidate.case.expected
        if not expected or not (mismatch := describe_mismatch(outputs, expected[: len(outputs)])):
            return None
        self.b.runner.restart()  # it may have written over anything
        return Fault("wrong", mismatch, replace(self._case_of(b, candidate), expected=expected), outputs)

    def _case_of(self, module: Path, candidate: Candidate) -> Case:
        assert candidate.case
        with suppress(TilegaugeError):  # the module may not even load
            return self.as_declared(self.b, module, candidate)
        return candidate.case

    def around(self, answer: Array, output: Array, reruns: Sequence[Array] = (), case: Case | None = None) -> Expected:
        """Returns the bounds around A's answer, in the type of B's output if that is a narrower float."""
        if dtype_of(output).roundoff > dtype_of(answer).roundoff > 0:
            with np.errstate(all="ignore"):
                answer = answer.astype(output.dtype)
        return self.tolerance.around(answer, reruns, case)

    def _bounded(
        self, answers: Sequence[Array], outputs: Sequence[Array], a: Path, candidate: Candidate
    ) -> tuple[Expected, ...] | None:
        """Returns A's answers, with bounds that allow for how it rounds. None if B is as good as right."""
        assert self.a and candidate.case
        pairs = list(zip(answers, outputs, strict=False))
        if not describe_mismatch(outputs, [self.around(*pair) for pair in pairs]):
            return None
        roundoff = max(dtype_of(output).roundoff for output in outputs)
        nudge = replace(self.tolerance, roundoff=max(roundoff, self.tolerance.roundoff)).nudge
        reruns = []
        for case in nudged_cases(candidate.case, nudge, None) if nudge else ():
            with suppress(WorkerLost):
                reruns.append(self.outputs(self.a, a, replace(candidate, case=case)))
        own = ([rerun[at] for rerun in reruns] for at in range(len(pairs)))
        return tuple(self.around(*pair, one, candidate.case) for pair, one in zip(pairs, own, strict=True))

    def slowdown(self, candidate: Candidate) -> Fault | None:
        """Times the two sides in alternation, and returns the fault if B is slower past the threshold."""
        assert self.a
        a, b = self.compile(self.job_a(candidate), self.job_b(candidate))
        if isinstance(a, Failure) or isinstance(b, Failure):
            return None
        if file_digest(a) == file_digest(b) and self.a.runner.runtime == self.b.runner.runtime:
            return None
        try:
            sides = [(self.a, a), (self.b, b)]
            calls = [(self._callee(*side, candidate.function), self.as_declared(*side, candidate)) for side in sides]
            times_ns: tuple[list[float], list[float]] = [], []
            for _ in range(_MOST_ALTERNATIONS):
                with hostlock.alone():
                    for at in [0, 1, 1, 0] * (_ROUNDS // 2):
                        (callee, case), runner = calls[at], sides[at][0].runner
                        times_ns[at].append(min(runner.measure(callee, [case], BURST_NS, self._left_s()).samples_ns))
                ratio = paired_change(*times_ns, RISK).ratio
                if ratio.low > 1 or ratio.value <= 1 + self.threshold:
                    break
        except (WorkerLost, TilegaugeError):
            return None
        a_ns = median(times_ns[0])
        if not regressed(ratio, self.threshold):
            return None
        times = f"{format_ns(a_ns * ratio.value)} against {format_ns(a_ns)}"
        reason = f"B takes {ratio.value:.3g} times as long as A: {times}"
        return Fault("slower", reason, calls[1][1], ratio=ratio.value, a_ns=a_ns, case_a=calls[0][1])

"""Takes one scenario's builds to a verdict on their answers, and then times and profiles those very binaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, repeats_dispatches
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.triton import Triton
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.settings import Settings
from tilegauge.frontends.diagnosis import diagnosed
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.sizes import fixed_shape
from tilegauge.measure.answers import DEFAULT_BUILD, PLAIN_BUILD, STOCK_BUILD, Answers, Check
from tilegauge.measure.calls import CallFailed, Checker, Run
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.measure.generation import time_generation
from tilegauge.measure.layers import Compile, LayerCheck
from tilegauge.measure.peers import peer_of
from tilegauge.measure.timing import StopCriterion, Timing, alternate
from tilegauge.records.schema import Generation
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Burst, Callee, Executable, Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import RECORDED_NS, DispatchTime, calls_to_record
from tilegauge.runtime.reproducer import BuildSetup, Fault, Reproducer
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.runtime import wait_until_idle
from tilegauge.targets.gpu.archs import ARCH_FLAGS
from tilegauge.targets.stock import FLAGS as STOCK_FLAGS

_MOST_RECORDED_ON_GPU = 10  # calls
_LARGE_MODEL_CALLS = 4  # times the usual; it takes seconds to load, and so is recorded once
# These say how to read the source, how to call the module and where it runs, so a reference needs them too.
_NOT_UNDER_TEST = (
    *("--iree-input-", "--iree-torch-", "--iree-parameter-", "--iree-execution-model", "--iree-hal-target-"),
    *("--iree-hal-local-", "--iree-llvmcpu-target-", *ARCH_FLAGS.values(), "--torq-hw"),
)


@dataclass(frozen=True)
class Verdict(Check):
    """A check, and the binary that it was made on."""

    binary: Binary | None = None  # only where it may be timed
    call_ns: int = 0
    reproducer: Path | None = None
    is_reference: bool = False  # there were no answers, so its own outputs became them
    compiled: Binary | None = None  # the binary, even if it failed

    @classmethod
    def of(cls, check: Check, binary: Binary) -> Self:
        return replace(cls(**vars(check)), binary=None if check.status == "wrong" else binary, compiled=binary)

    @classmethod
    def of_compile(cls, compiled: Binary | Failure) -> Self:
        """Returns the verdict on a build that is not run."""
        if isinstance(compiled, Failure):
            return cls(compiled.status, compiled.reason, reproducer=compiled.reproducer)
        return cls("compiled", binary=compiled, compiled=compiled)


def own_answers(scenario: Scenario, settings: Settings, runtime: Runtime) -> Answers:
    """Runs the framework on this machine, for builds that run on `runtime`. Its process then ends, to free memory."""
    checker = Checker(scenario, settings.timeout_s, has_worker=not runtime.tools)
    with Runner(Runtime("", max(1, settings.threads - 1))) as runner:  # the compiler runs meanwhile
        checker.ask_framework(runner)
    return checker.answers


def _is_stock(build: Build) -> bool:
    return not (build.rules or build.rewrites or build.recipe)


def _flags_under_test(settings: Settings) -> set[str]:
    return {flag for flag in settings.compile_flags if not flag.startswith(_NOT_UNDER_TEST)}


def plain_build(default: Build, settings: Settings) -> Build | None:
    """Returns the default build without the user's flags that are under test, or None if there are no such flags."""
    if not (under_test := _flags_under_test(settings)):
        return None
    return Build(default.source, tuple(flag for flag in default.flags if flag not in under_test), (), default.function)


class Verifier:
    """Checks, times and profiles builds. A module stays loaded from its check until it is released.

    Its file must stay too, since it is loaded again if another module kills the process. A runner keeps the modules of
    one model and of one kernel, and a new verifier takes the place of the last.
    """

    def __init__(
        self,
        scenario: Scenario,
        runner: Runner,
        settings: Settings,
        answers: Answers | None = None,
        compile: Compile | None = None,
    ) -> None:
        """With `compile`, it can make a reference that lacks the user's flags."""
        self._scenario, self._runner, self._settings, self._compile = scenario, runner, settings, compile
        answers = answers or own_answers(scenario, settings, runner.runtime)
        self._checker = Checker(scenario, settings.timeout_s, answers, has_worker=not runner.runtime.tools)
        self.default_verdict: Verdict | None = None  # once IREE's default build has been judged
        self.narrow_call_error = 0.0  # the `call_error` of the builds that give up precision
        self._loaded: set[Executable | Case] = set()
        self._keep_loaded()

    def _keep_loaded(self) -> None:
        self._runner.keep_only(self._loaded, owner=self._scenario.pace.name)

    @property
    def answers(self) -> Answers:
        return self._checker.answers

    @cached_property
    def cases(self) -> Sequence[Case]:
        with hostlock.busy():
            return self._checker.cases

    @property
    def checked_against(self) -> str:
        """The sources of the answers so far, as a row names them."""
        return "reference" if self._scenario.facts.get("checked_against") == "reference" else self._checker.sources

    @property
    def checked_dims(self) -> list[dict[str, int]]:
        """The open sizes of each case that is checked at other sizes than the timed ones."""
        return [dict(case.dims) for case in self._checker.cases if case.shapes in self._scenario.program.untuned_shapes]

    @property
    def peer_reason(self) -> str:
        """Why an imported model's framework gave no answers, if it gave none."""
        return self.answers.peer_reason

    def judge(self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False) -> Verdict:
        """Runs the build on every case. The default build's outputs become answers for the builds after it."""
        if is_default and not self._checker.sources:
            self._ask_plain_build(build, compiled, timeout_s)
        if isinstance(compiled, Failure):
            verdict = Verdict.of_compile(self._diagnosed(compiled) if is_default else compiled)
        else:
            verdict = replace(self._run(build, compiled, timeout_s, is_default), compiled=compiled)
        if is_default:
            self.default_verdict = verdict
        return verdict

    def _ask_plain_build(self, default: Build, compiled: Binary | Failure, timeout_s: float) -> None:
        """Takes the answers of the user's file from a build without the user's flags.

        If the file does not run without them, or they change no code, they are not under test.
        """
        plain = plain_build(default, self._settings)
        if not (plain and self._compile and isinstance(plain.source, Path)):
            return
        binary, fingerprint = self._compile(plain), compiled.fingerprint if isinstance(compiled, Binary) else None
        if isinstance(binary, Binary) and binary.fingerprint != fingerprint:
            self._run(plain, binary, timeout_s, is_default=False)

    def _run(self, build: Build, binary: Binary, timeout_s: float, is_default: bool) -> Verdict:
        scenario, runner = self._scenario, self._runner
        if scenario.pace.holds_weights:
            self._load_afresh(binary, is_default)
        self._loaded.update([binary, *self.cases])
        # Only a stock build shows that the model itself refuses a call. Without one, its guards are believed.
        trusts_refusals = _is_stock(build) or bool(self.default_verdict and not self.default_verdict.binary)
        try:
            with runner.checking():
                run = self._checker.run(runner, scenario.callee(binary), timeout_s, trusts_refusals)
        except CallFailed as failed:
            status, reason = failed.failure.status, failed.failure.reason
            reproducer = self._reproducer(build, failed.case, [], reason) if status == "crashed" else None
            return Verdict(status, reason, reproducer=reproducer)
        finally:
            del self.cases  # some may have been left out
        try:
            call_ns = self._call_ns(binary, run, timeout_s)
        except WorkerLost as lost:
            return Verdict(lost.failure.status, str(lost))
        if repeats_dispatches(build.flags):
            return Verdict("unverified", f"{REPEAT_FLAG} changes the answer of a right kernel", binary, call_ns)
        return replace(self._verdict(build, binary, run, is_default), call_ns=call_ns)

    def _call_ns(self, binary: Binary, run: Run, timeout_s: float) -> int:
        """Returns a rough time of the timed calls, to plan their timing by."""
        scenario, cases = self._scenario, self.cases
        if self._runner.runtime.is_gpu and len(cases) == 1:
            return self._call(binary, cases[0], timeout_s)[1]  # the first call compiled its shaders
        if scenario.open_axes:
            return sum(run[case].time_ns for case in scenario.timed(cases))
        return min(run[case].time_ns for case in cases)

    def _diagnosed(self, failure: Failure) -> Failure:
        scenario, source = self._scenario, self._scenario.program.source
        if not (scenario.framework and isinstance(model := scenario.framework.model, Path)) or isinstance(source, str):
            return failure
        shapes = [fixed_shape(type.shape) for type in scenario.program.arguments]
        return diagnosed(failure, model, source, shapes, scenario.nodes or {}, self._settings)

    def _load_afresh(self, binary: Binary, is_default: bool) -> None:
        """Unloads the module, since a model may have state, and each check must start from the same."""
        self._loaded.discard(binary)
        self._keep_loaded()
        if is_default:
            cases, callee = self.cases, replace(self._scenario.callee(binary), fed_back=())
            with hostlock.busy():
                self._runner.load(callee, cases)  # raises, since then no build would load

    def _call(self, executable: Executable, case: Case, timeout_s: float) -> tuple[list[Array], int]:
        """Makes one call, for its time. Nothing is fed back, so that the case keeps its own inputs."""
        callee = replace(self._scenario.callee(executable), fed_back=())
        with self._runner.checking():
            if callee.has_state:
                self._runner.reset(callee)
            outputs, burst = self._runner.call(callee, case, timeout_s)
        return outputs, burst.samples_ns[0]

    def _verdict(self, build: Build, binary: Binary, run: Run, is_default: bool) -> Verdict:
        scenario, checker = self._scenario, self._checker
        is_first, check = not checker.sources, checker.check(run, self.narrow_call_error if build.is_narrow else 0.0)
        if check.status == "wrong":
            self._runner.restart()  # it may have written over anything
            outputs = run[checker.calls[check.case]].outputs
            reproducer = self._reproducer(build, self._answered(check.case), outputs, check.reason)
            return replace(Verdict.of(check, binary), reproducer=reproducer)
        is_stock = _is_stock(build)  # nothing of ours is ever the reference
        is_second = is_default and scenario.pace.has_second_reference and PLAIN_BUILD not in self.answers.by_source
        if is_stock and (is_first or is_second):
            source = DEFAULT_BUILD if is_default else self._name_of(build)
            with hostlock.busy():
                checker.add_reference(source, self._runner, scenario.callee(binary), run)
        if is_first:
            role = "other builds are checked against this one" if is_stock else "no stock build gave an answer"
            check = replace(check, reason=f"no --expected-output; {role}")
        return replace(Verdict.of(check, binary), is_reference=is_first and is_stock)

    def _name_of(self, reference: Build) -> str:
        """Names a stock build that gives the answers in the default's place."""
        if not _flags_under_test(self._settings).issubset(reference.flags):
            return PLAIN_BUILD
        added = [flag for flags in STOCK_FLAGS.values() for flag in flags if flag in reference.flags]
        return f"{STOCK_BUILD} with {' '.join(added)}" if added else STOCK_BUILD

    @cached_property
    def layers(self) -> LayerCheck:
        return LayerCheck(self._scenario, self.answers, self._settings)

    def by_layers(self, build: Build, verdict: Verdict, compile: Compile) -> Verdict:
        """Returns the verdict on a build that has passed as a whole, once a quantized model's layers are checked too.

        That takes another compile, so it is for a build that will be delivered, and not for each candidate.
        """
        if not verdict.binary:
            return verdict
        check = self.layers.refined(verdict, build, compile, self._outputs)
        return replace(Verdict.of(check, verdict.binary), call_ns=verdict.call_ns)

    def _outputs(self, callee: Callee, case: Case) -> list[Array]:
        with self._runner.checking():
            return self._runner.outputs(callee, case, self._settings.timeout_s)

    def _answered(self, number: int) -> Case:
        """The call of that number, with the reference's answer if it brings none."""
        case = self._checker.calls[number]
        if case.expected:
            return case
        return replace(case, expected=tuple(next(iter(self.answers.by_source.values()))[number]))

    def _reproducer(self, build: Build, case: Case, outputs: Sequence[Array], reason: str) -> Path | None:
        """Writes a kernel's reproducer. A model gets none, since each would hold a copy of its weights."""
        if self._scenario.pace.holds_weights:
            return None
        folder = self._settings.cache / "reproducers" / digest(self._scenario.identity, repr(build))[:12]
        linked = Triton(BuildCache(self._settings.cache), 1).linked([build], self._settings.timeout_s)[build]
        if isinstance(linked, Failure):
            return None
        fault = Fault("wrong" if outputs else "crashed", reason, case, outputs)
        user_data = [] if isinstance(build.source, str) else ["the whole source, and the inputs that it was given"]
        Reproducer(fault, BuildSetup(linked, self._settings), user_data=user_data).write(folder)
        return folder

    def timing(self, verdict: Verdict) -> Timing:
        """Returns an empty timing, for `race` to fill in."""
        assert verdict.binary
        return Timing(verdict.binary, verdict.call_ns)

    def _timed_cases(self, executable: Executable) -> Sequence[Case]:
        if isinstance(executable, Peer) and executable.case:
            return [executable.case]
        return self._scenario.timed(self.cases)

    @cached_property
    def _peer(self) -> Timing | None:
        """The peer and the time of its first call. A library is held to the same check as we are."""
        with hostlock.busy():
            peer = peer_of(self._scenario, self._runner)
        if not peer or self.peer_reason:
            return None
        case = self._timed_cases(peer)[0]
        self._loaded.update([peer, case])
        try:
            if self._runner.runtime.is_gpu and len(self.cases) == 1:
                self._call(peer, case, self._settings.timeout_s)  # the first call compiles its kernels
            outputs, call_ns = self._call(peer, case, self._settings.timeout_s)
        except WorkerLost as lost:
            return Timing(peer, 0, failure=lost.failure)
        mismatch = describe_mismatch(outputs, case.expected or ()) if peer.case else None
        return Timing(peer, call_ns, failure=Failure("wrong", mismatch) if mismatch else None)

    def peer_timing(self) -> Timing | None:
        """Returns None unless a peer was asked for, and there is one. It only names the peer, whose data is large."""
        if self._settings.peer and self._peer and isinstance(peer := self._peer.executable, Peer):
            return Timing(Peer(peer.label), self._peer.call_ns, failure=self._peer.failure)
        return None

    def race(
        self, timings: Sequence[Timing], criterion: StopCriterion, timeout_s: float, with_reference: bool = False
    ) -> None:
        """Times the executables in alternation. `with_reference` also times the reference workload between rounds."""
        executables = {timing: timing.executable for timing in timings}
        for timing in timings:
            if isinstance(timing.executable, Peer) and self._peer:
                executables[timing] = self._peer.executable
        self._loaded.update([*self.cases, *executables.values()])
        pace = self._scenario.pace

        def time_burst(timing: Timing) -> Burst:
            callee, cases = self._scenario.callee(executables[timing]), self._timed_cases(executables[timing])
            warm_up = timing.call_ns < pace.warm_up_below_ns
            burst = self._runner.measure(callee, cases, pace.burst_ns, timeout_s, warm_up)
            timing.call_ns = min(burst.samples_ns)
            return burst

        has_cpu_peer = any(isinstance(one, Peer) and not one.on_gpu for one in executables.values())
        with hostlock.alone() if has_cpu_peer else self._runner.timing():
            if has_cpu_peer or not self._runner.is_card:
                wait_until_idle()  # the BLAS threads that computed the reference answer may still be spinning
            alternate(timings, time_burst, criterion, self._runner.runtime.host_threads, with_reference)

    def profile(self, verdict: Verdict, recorded_ns: int = RECORDED_NS) -> list[DispatchTime]:
        """Returns the dispatches, the slowest first, or none where the runtime records nothing."""
        assert verdict.binary
        is_gpu, calls = self._runner.runtime.is_gpu, calls_to_record(verdict.call_ns, 1, recorded_ns)
        if is_gpu:
            calls = min(calls, _MOST_RECORDED_ON_GPU)
        if self._scenario.program.weights_file:
            self.release_all_but([])  # the recording loads its own copy
            calls *= _LARGE_MODEL_CALLS
        callee, cases = self._scenario.callee(verdict.binary), self._timed_cases(verdict.binary)
        recording = self._runner.profile(callee, cases, calls, self._settings.timeout_s)
        return [] if is_gpu and recording.dropped_records else recording.dispatches

    def generation(self, verdict: Verdict) -> Generation:
        """Times a decoder's build, and its peer if one was asked for."""
        assert verdict.binary
        peer = self._peer.executable if self._settings.peer and self._peer and not self._peer.failure else None
        return time_generation(self._runner, self._scenario, verdict.binary, peer, self._settings.timeout_s)

    def release_all_but(self, verdicts: Sequence[Verdict]) -> None:
        kept = {verdict.binary for verdict in verdicts}
        self._loaded = {item for item in self._loaded if item in kept or not isinstance(item, Binary)}
        self._keep_loaded()

"""Takes one scenario's builds to a verdict on their answers, and then times and profiles those very binaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from tilegauge.compiler.build import REPEAT_FLAG, Binary, Build, Failure, repeats_dispatches
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.triton import Triton
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.settings import Settings
from tilegauge.frontends.diagnosis import diagnosed
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.sizes import fixed_shape
from tilegauge.measure.answers import DEFAULT_BUILD, STOCK_BUILD, Answers, Outputs
from tilegauge.measure.calls import framework_answers, twins_of
from tilegauge.measure.deviation import Deviation, describe_mismatch
from tilegauge.measure.generation import time_generation
from tilegauge.measure.peers import peer_of
from tilegauge.measure.timing import TURN_NS, StopCriterion, Timing, take_turns
from tilegauge.records.schema import Generation, Status
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Block, Callee, Executable, Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.commands import write_reproducer
from tilegauge.runtime.recording import DispatchTime, calls_to_record
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.runtime import wait_until_idle

_MODEL_TURN_NS = 40_000_000
# A turn starts with another build's data in the caches. A call longer than this makes up for that by itself.
_WARM_UP_BELOW_NS, _MODEL_WARM_UP_BELOW_NS = 10_000_000, 150_000_000
_MOST_RECORDED_ON_GPU = 10  # calls
_LARGE_MODEL_CALLS = 4  # times the usual; it takes seconds to load, and so is recorded once


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str = ""
    binary: Binary | None = None  # only where it may be timed
    call_ns: int = 0
    reproducer: Path | None = None
    deviation: Deviation | None = None
    is_evidence: bool = False  # see `Check`


def own_answers(scenario: Scenario, settings: Settings) -> Answers:
    """Runs the framework on this machine, wherever the builds run. Its process then ends, and frees its memory."""
    with Runner(Runtime("", settings.threads)) as runner:
        return framework_answers(scenario, runner, settings.timeout_s)


class Verifier:
    """Checks, times and profiles builds. A module stays loaded from its check until it is released.

    Its file must stay too, since it is loaded again if another module kills the process. A runner keeps the modules of
    one model and of one kernel, and a new verifier takes the place of the last.
    """

    def __init__(self, scenario: Scenario, runner: Runner, settings: Settings, answers: Answers | None = None) -> None:
        self._scenario, self._runner, self._settings = scenario, runner, settings
        self.answers = answers or own_answers(scenario, settings)
        self._loaded: set[Executable | Case] = set()
        self._keep_loaded()

    def _keep_loaded(self) -> None:
        self._runner.keep_only(self._loaded, owner="model" if self._scenario.is_model else "kernel")

    @cached_property
    def cases(self) -> Sequence[Case]:
        with hostlock.busy():
            return self.answers.kept(self._scenario.cases())

    @property
    def checked_against(self) -> str:
        """The sources of the answers so far, as a row names them."""
        stated = self._scenario.facts["checked_against"]
        return stated if stated == "reference" else self.answers.sources(self._scenario.cases())

    @property
    def peer_reason(self) -> str:
        """Why an imported model's framework gave no answers, if it gave none."""
        return self.answers.peer_reason

    def judge(self, build: Build, compiled: Binary | Failure, timeout_s: float, is_default: bool = False) -> Verdict:
        """Runs it on every case. The default build comes first, since its outputs become answers for the others."""
        if isinstance(compiled, Failure):
            failure = self._diagnosed(compiled) if is_default else compiled
            return Verdict(failure.status, failure.reason, reproducer=failure.reproducer)
        if self._scenario.is_model:
            self._load_afresh(compiled, is_default)
        self._loaded.update([compiled, *self.cases])
        outputs, times_ns = [], {}
        for case in self.cases:
            try:
                values, times_ns[case] = self._call(compiled, case, timeout_s)
            except WorkerLost as lost:
                if is_default and not self.answers.by_source and case.shapes in self._scenario.program.probe_shapes:
                    self._leave_out(case)  # the function is not defined for those sizes
                    continue
                reproducer = self._reproducer(build, case, [], str(lost)) if lost.failure.status == "crashed" else None
                where = f"on {case.name}, " if case.dims else ""
                return Verdict(lost.failure.status, f"{where}{lost}", reproducer=reproducer)
            outputs.append(values)
        call_ns = min(times_ns.values()) if self._scenario.is_model else times_ns[self.cases[-1]]
        if self._scenario.open_axes:
            call_ns = sum(times_ns[case] for case in self._scenario.timed(self.cases))
        if repeats_dispatches(build.flags):
            return Verdict("unverified", f"{REPEAT_FLAG} changes the answer of a right kernel", compiled, call_ns)
        return replace(self._verdict(build, compiled, outputs, is_default), call_ns=call_ns)

    def _leave_out(self, case: Case) -> None:
        self.answers = replace(self.answers, left_out=self.answers.left_out | {self._scenario.cases().index(case)})
        del self.cases

    def _diagnosed(self, failure: Failure) -> Failure:
        scenario = self._scenario
        if not (scenario.framework and isinstance(model := scenario.framework.model, Path)):
            return failure
        shapes = [fixed_shape(type.shape) for type in scenario.program.arguments]
        return diagnosed(failure, model, shapes, scenario.nodes or (), self._settings)

    def _load_afresh(self, binary: Binary, is_default: bool) -> None:
        """Unloads the module, since a model may have state, and each check must start from the same."""
        self._loaded.discard(binary)
        self._keep_loaded()
        if is_default:
            cases = self.cases
            with hostlock.busy():
                self._runner.load(self._scenario.callee(binary), cases)  # raises, since then no build would load

    def _checked(self, executable: Executable) -> Callee:
        """Nothing is fed back in a check, so that every build starts from the case's own inputs."""
        return replace(self._scenario.callee(executable), fed_back=())

    def _call(self, executable: Executable, case: Case, timeout_s: float) -> tuple[list[Array], int]:
        callee = self._checked(executable)
        with self._runner.checking():
            outputs, block = self._runner.call(callee, case, timeout_s)
            if self._runner.runtime.is_gpu and len(self.cases) == 1:
                _, block = self._runner.call(callee, case, timeout_s)  # the first compiled its shaders
        return outputs, block.samples_ns[0]

    def _verdict(self, build: Build, binary: Binary, outputs: Outputs, is_default: bool) -> Verdict:
        scenario, is_first = self._scenario, not self.answers.sources(self.cases)
        check = self.answers.check(scenario, self.cases, outputs)
        if check.status == "wrong":
            self._runner.restart()  # it may have written over anything
            reproducer = self._reproducer(build, self._answered(check.case), outputs[check.case], check.reason)
            return Verdict("wrong", check.reason, reproducer=reproducer, deviation=check.deviation)
        is_stock = not build.rules and not build.rewrites  # nothing of ours is ever the reference
        if is_stock and (is_first or (is_default and scenario.is_model)):
            call = partial(self._runner.outputs, self._checked(binary), timeout_s=self._settings.timeout_s)
            source, cases = DEFAULT_BUILD if is_default else STOCK_BUILD, self.cases
            with hostlock.busy():
                twins = [] if self.answers.by_source else [twins_of(scenario, case, call) for case in cases]
                self.answers = self.answers.adding(source, scenario, cases, outputs, twins)
        if is_first:
            role = "other builds are checked against this one" if is_stock else "no stock build gave an answer"
            check = replace(check, reason=f"no --expected-output; {role}")
        return Verdict(check.status, check.reason, binary, deviation=check.deviation, is_evidence=check.is_evidence)

    def _answered(self, number: int) -> Case:
        """The case of that number, with the reference's answer if it brings none."""
        case = self.cases[number]
        if case.expected:
            return case
        return replace(case, expected=tuple(next(iter(self.answers.by_source.values()))[number]))

    def _reproducer(self, build: Build, case: Case, outputs: Sequence[Array], reason: str) -> Path | None:
        """Writes a kernel's reproducer. A model gets none, since each would hold a copy of its weights."""
        if self._scenario.is_model:
            return None
        folder = self._settings.cache / "reproducers" / digest(self._scenario.identity, repr(build))[:12]
        linked = Triton(BuildCache(self._settings.cache), 1).linked([build], self._settings.timeout_s)[build]
        if isinstance(linked, Failure):
            return None
        write_reproducer(folder, linked, case, outputs, reason, self._settings)
        return folder

    def timing(self, verdict: Verdict) -> Timing:
        """Returns an empty one, for `race` to fill in."""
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
        """Times them in turns. `with_reference` also times the reference workload between rounds."""
        executables = {timing: timing.executable for timing in timings}
        for timing in timings:
            if isinstance(timing.executable, Peer) and self._peer:
                executables[timing] = self._peer.executable
        self._loaded.update([*self.cases, *executables.values()])
        is_model = self._scenario.is_model

        def turn(timing: Timing) -> Block:
            callee, cases = self._scenario.callee(executables[timing]), self._timed_cases(executables[timing])
            warm_up = timing.call_ns < (_MODEL_WARM_UP_BELOW_NS if is_model else _WARM_UP_BELOW_NS)
            block = self._runner.measure(callee, cases, _MODEL_TURN_NS if is_model else TURN_NS, timeout_s, warm_up)
            timing.call_ns = min(block.samples_ns)
            return block

        has_cpu_peer = any(isinstance(one, Peer) and not one.on_gpu for one in executables.values())
        with hostlock.alone() if has_cpu_peer else self._runner.timing():
            if has_cpu_peer or not self._runner.is_card:
                wait_until_idle()  # the BLAS threads that computed the reference answer may still be spinning
            take_turns(timings, turn, criterion, self._runner.runtime.host_threads, with_reference)

    def profile(self, verdict: Verdict) -> list[DispatchTime]:
        """Returns the dispatches, the slowest first, or none where the runtime records nothing."""
        assert verdict.binary
        is_gpu, calls = self._runner.runtime.is_gpu, calls_to_record(verdict.call_ns, fewest=1)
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

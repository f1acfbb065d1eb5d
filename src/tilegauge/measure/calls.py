"""Runs a scenario's calls on a module or a framework, and judges the outputs. Every verb checks answers this way.

Each case starts a sequence of calls, from fresh state and from its own inputs. Most sequences end there. A model with
state, or with outputs that are fed back, has one that goes on for a few calls, each of which is judged like a case.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from tilegauge.compiler.build import Failure
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.frontends.random_inputs import nudged_cases
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Answers, Check
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee
from tilegauge.runtime.client import Refused, WorkerLost
from tilegauge.runtime.runner import Runner

_LATER_CALLS = 2  # so that what a call leaves is read, changed and read again
_BYTE_PRODUCTS = {
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
    "QLinearConv",
    "QGemm",
}


@dataclass(frozen=True)
class Called:
    """What one call gave."""

    outputs: Sequence[Array]  # and after them the inputs that it changed
    time_ns: int


Run = Mapping[Case, Called]  # one executable's calls


class CallFailed(Exception):
    """An executable crashed or hung in a call that it must answer, or refused it."""

    def __init__(self, case: Case, failure: Failure) -> None:
        is_named = case.dims or failure.status == "refused"
        self.case = case
        self.failure = replace(failure, reason=f"on {case.name}, {failure.reason}") if is_named else failure
        super().__init__(self.failure.reason)


class Checker:
    """One scenario's calls, and their answers as the references give them."""

    def __init__(
        self, scenario: Scenario, timeout_s: float, answers: Answers | None = None, has_worker: bool = True
    ) -> None:
        """Without `has_worker`, IREE's programs make the calls. They keep no state, and show no changed input."""
        self._scenario, self._timeout_s, self._has_worker = scenario, timeout_s, has_worker
        self.answers = answers or Answers()

    @cached_property
    def _cases(self) -> Sequence[Case]:
        return self._scenario.cases()

    @property
    def _sees_effects(self) -> bool:
        """Whether changed inputs and later calls are judged. An answer that the user gave is to one call's outputs."""
        return self._has_worker and not self._cases[0].expected

    @cached_property
    def _long_sequence(self) -> list[Case]:
        """One of the cases, and the calls that follow it. Of their fed-back inputs, only the shapes count."""
        scenario, decoder = self._scenario, self._scenario.decoder
        timed = scenario.timed(self._cases)
        first, later = timed[0], list[Case]()
        if self._cases[0].expected or (scenario.has_state and not self._has_worker):
            return [first]
        if decoder:
            first = min(timed, key=lambda case: decoder.past_of(case.shapes))
            is_new_open = any(axis.name == decoder.new for axis in scenario.open_axes)
            new, past = decoder.new_of(first.shapes), decoder.past_of(first.shapes)
            step = 1 if is_new_open else new
            later = [decoder.step([first], step, past + new - step, 1 + number) for number in range(_LATER_CALLS)]
        elif scenario.all_fed_back or scenario.has_state:
            timed = [case for case in timed if case.shapes == first.shapes or not scenario.all_fed_back]
            later = list(islice(cycle(timed), 1, max(len(timed), 1 + _LATER_CALLS)))
        names = (f"call {number} of a sequence that starts with {first.name}" for number in range(2, 2 + len(later)))
        return [first, *(replace(case, name=name, only_checks=True) for case, name in zip(later, names, strict=True))]

    @property
    def _all_calls(self) -> list[Case]:
        """Every call, as the answers number them: the cases come first."""
        return [*self._cases, *self._long_sequence[1:]]

    @property
    def cases(self) -> list[Case]:
        """The scenario's cases, less those that are left out."""
        return self.answers.kept(self._cases)

    @property
    def calls(self) -> list[Case]:
        """The cases that are kept, and then the later calls of their sequences."""
        return self.answers.kept(self._all_calls)

    @property
    def sources(self) -> str:
        """What the answers come from, as a row names it. Empty while there are none."""
        return self.answers.sources(self._cases)

    def _sequences(self) -> list[list[Case]]:
        calls = self.calls
        long = [call for call in self._long_sequence if call in calls]
        return [long if case is long[0] else [case] for case in self.cases]

    def _is_optional(self, call: Case) -> bool:
        """Says whether a call is one that we made up, only to check."""
        return call not in self._scenario.timed(self._cases)

    def _leave_out(self, calls: Collection[Case]) -> None:
        kept, answers = self.calls, self.answers
        by_source = {
            source: [answer for call, answer in zip(kept, known, strict=True) if call not in calls]
            for source, known in answers.by_source.items()
        }
        left_out = answers.left_out | set(map(self._all_calls.index, calls))
        self.answers = replace(answers, by_source=by_source, left_out=left_out)

    def keep_timed_cases(self) -> None:
        """Leaves out every call that we made up only to check."""
        self._leave_out(list(filter(self._is_optional, self.calls)))

    def _play(self, runner: Runner, callee: Callee, calls: Sequence[Case], limit_s: float) -> Iterator[Called]:
        """Makes one sequence of calls. Raises WorkerLost in place of one that fails."""
        scenario, fed = self._scenario, dict[int, Array]()
        # Outputs are fed back here, since the worker would leave them in the case's place.
        callee = replace(callee, fed_back=(), changed_inputs=scenario.changed_inputs if self._sees_effects else ())
        is_opaque = scenario.pace.holds_weights and not scenario.usage  # a bare module does not tell if it has state
        if scenario.has_state or callee.has_state or is_opaque:
            runner.reset(callee)
        names = {case.name for case in self._cases}
        for call in calls:
            inputs = tuple(fed[at].astype(x.dtype, copy=False) if at in fed else x for at, x in enumerate(call.inputs))
            # A decoder's timed cases and its later calls are a session's. The other cases are for its `main`.
            is_for_main = bool(call.expected) or (call.only_checks and call.name in names)
            own = replace(callee, in_session=callee.in_session and not is_for_main)
            outputs, burst = runner.call(own, replace(call, inputs=inputs) if fed else call, limit_s)
            yield Called(outputs, burst.samples_ns[0])
            fed = {input: outputs[output] for output, input in scenario.all_fed_back}

    def run(self, runner: Runner, callee: Callee, limit_s: float, is_stock: bool = True) -> Run:
        """Makes every call on a module that has just been loaded, or raises CallFailed.

        With `is_stock`, a refusal cannot be the fault of a rewrite or a schedule. The model then does not allow that
        call, which is left out from now on if we made it up.
        """
        run: dict[Case, Called] = {}
        for calls in self._sequences():
            try:
                for call, called in zip(calls, self._play(runner, callee, calls, limit_s), strict=True):
                    run[call] = called
            except WorkerLost as lost:
                unanswered = [call for call in calls if call not in run]
                if not (is_stock and self._excuses(unanswered[0], lost)):
                    raise CallFailed(unanswered[0], lost.failure) from lost
                self._leave_out(unanswered)
        return run

    def _excuses(self, call: Case, lost: WorkerLost) -> bool:
        """A user's own MLIR has no guards, so it may crash on sizes that it is not defined for."""
        has_grown = bool(self._scenario.untimed_fed_back) and call not in self._cases
        is_undefined = not self.answers.by_source and (
            has_grown or call.shapes in self._scenario.program.untuned_shapes
        )
        return self._is_optional(call) and (isinstance(lost, Refused) or is_undefined)

    def check(self, run: Run, call_error: float = 0.0) -> Check:
        """Holds a run's outputs to every answer that there is. The check's `case` is a position in `calls`.

        A `call_error` takes the place of the scenario's.
        """
        scenario, calls = replace(self._scenario, call_error=call_error or self._scenario.call_error), self.calls
        check = self.answers.check(scenario, calls, [run[call].outputs for call in calls])
        if check.status == "ok" and not self._has_worker and (scenario.has_state or scenario.changed_inputs):
            unseen = "its outputs are right, but IREE's programs show no state and no changed input"
            return replace(check, status="unverified", reason=f"{unseen}; run `tilegauge check --run` where it is used")
        return check

    def add_reference(
        self, source: str, runner: Runner, callee: Callee, run: Run, others: Sequence[Callee] = ()
    ) -> None:
        """Takes a run's outputs as answers. The first reference is called again, for the reruns that set the bounds.

        `others` are just as right, and round in other places.
        """
        reruns: dict[Case, list[Sequence[Array]]] = {call: [] for call in self.calls}
        for calls in self._sequences() if self._scenario.tolerance.nudge and not self.answers.by_source else ():
            plays = [*((callee, nudged) for nudged in self._nudged(calls)), *((other, calls) for other in others)]
            for reference, own in plays:
                with suppress(WorkerLost):
                    for call, called in zip(calls, self._play(runner, reference, own, self._timeout_s), strict=True):
                        reruns[call].append(called.outputs)
        outputs = [run[call].outputs for call in reruns]
        self.answers = self.answers.adding(source, self._scenario, list(reruns), outputs, list(reruns.values()))

    def ask_build(self, source: str, runner: Runner, callee: Callee) -> None:
        """Takes a stock build's outputs as answers, unless it fails."""
        with hostlock.busy(), suppress(CallFailed):
            self.add_reference(source, runner, callee, self.run(runner, callee, self._timeout_s))

    def _nudged(self, calls: Sequence[Case]) -> list[list[Case]]:
        """Returns the sequence for each rerun, with inputs that are moved a little."""
        nudged = {call: nudged_cases(call, self._scenario.tolerance.nudge, self._scenario.usage) for call in calls}
        count = max(map(len, nudged.values()))
        return [[own[at] if at < len(own) else call for call, own in nudged.items()] for at in range(count)]

    def _rounds_nan(self, call: Case, called: Called) -> bool:
        """Says whether a made-up case leads to NaN in a quantized model. What a NaN is rounded to is undefined."""
        is_made_up = call in self._cases and self._is_optional(call)
        return is_made_up and self._scenario.tolerance.is_quantized and any(np.isnan(x).any() for x in called.outputs)

    def ask_framework(self, runner: Runner) -> None:
        """Runs an imported model in its own framework, and again without the framework's optimizations.

        Where a model is quantized or in bf16, that run has some constants nudged, since its inputs may be only ids.
        So are those that lead to a jump, in any model.
        """
        scenario, tolerance = self._scenario, self._scenario.tolerance
        if not (framework := scenario.framework):
            return
        plain = plain_reference(framework, [node.op for node in (scenario.nodes or {}).values()])
        sums_bytes = tolerance.is_quantized or plain.is_optimized
        reference = scenario.callee(replace(framework, has_exact_sums=True) if sums_bytes else framework)
        is_rounded = tolerance.is_quantized or tolerance.norm > 0
        nudged = (*plain.before_jumps, *(plain.vectors if is_rounded else ()))
        others = [scenario.callee(replace(plain, vectors=nudged, nudge=tolerance.nudge))]
        run: dict[Case, Called] = {}
        with hostlock.busy():
            for calls in self._sequences():
                try:
                    for call, called in zip(calls, self._play(runner, reference, calls, self._timeout_s), strict=True):
                        run[call] = called
                except WorkerLost as lost:
                    if not all(self._is_optional(call) for call in calls if call not in run):
                        self.answers = Answers(peer_reason=str(lost))
                        return
            self._leave_out([call for call in self.calls if call not in run or self._rounds_nan(call, run[call])])
            self.add_reference(framework.label, runner, reference, run, others)


def plain_reference(framework: Peer, ops: Collection[str]) -> Peer:
    """Returns the framework without its optimizations, unless a model of these ops needs them for exact sums."""
    return replace(framework, is_optimized=not _BYTE_PRODUCTS.isdisjoint(ops), has_exact_sums=True)

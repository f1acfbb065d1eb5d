"""Runs the user's cases on modules, and holds their outputs against the float model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Self

import numpy as np

from tilegauge.core.cases import Array, Case, Outputs
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import case_values, is_scalar
from tilegauge.frontends.tolerance import widened
from tilegauge.frontends.values import CaseSource, read_cases
from tilegauge.ir.types import dtype_of
from tilegauge.measure.executor import LocalExecutor
from tilegauge.measure.verifier import Verifier
from tilegauge.precision.error_budget import ErrorBudget, norm_error, output_error
from tilegauge.records.schema import OutputAgreement
from tilegauge.runtime.backend import Executable
from tilegauge.runtime.client import WorkerLost
from tilegauge.tuning.session import Session

_OWNER = "gauge"
_MOST_AGREEMENTS = 8  # outputs
_CALLS_WITH_STATE, _DECODER_CALLS = 8, 4


@dataclass(frozen=True)
class Errors:
    """Each case's error. All are infinite if the module crashed, hung or refused one."""

    by_budget: Sequence[float]  # by the user's own function, if there is one
    in_norm: Sequence[float]
    float_digest: str = ""  # tells builds whose float outputs are the very same; empty if there are none

    @classmethod
    def infinite(cls, count: int) -> Self:
        return cls([math.inf] * count, [math.inf] * count)


def float_model_of(scenario: Scenario, verifier: Verifier) -> Executable | None:
    """Returns the model's framework, or else IREE's default build. Our own rewrites are never the reference."""
    if scenario.framework and not verifier.peer_reason:
        return scenario.framework
    return verifier.default_verdict.binary if verifier.default_verdict else None


class Gauge:
    def __init__(self, session: Session, scenario: Scenario, budget: ErrorBudget) -> None:
        assert isinstance(session.executor, LocalExecutor)
        self._runner, self._timeout_s = session.executor.runner, session.settings.timeout_s
        self._scenario, self.budget = scenario, budget
        self._calls_with_state = _CALLS_WITH_STATE if scenario.has_state or scenario.fed_back else 1
        self._decoder = scenario.decoder if _takes_steps(scenario) else None
        self.float_outputs: dict[Case, list[Outputs]] = {}  # of each of the case's calls

    def load(self, sources: Sequence[CaseSource], float_model: Executable) -> list[Case]:
        """Reads cases, and takes their answers from the model's framework, or from a build of stock IREE."""
        given, signature = read_cases(sources), self._scenario.signature
        scalars = frozenset(at for at, type in enumerate(signature.arguments or ()) if is_scalar(type))
        values = zip(given, case_values(signature, given), strict=True)
        cases = [Case(one.label, tuple(inputs), None, scalars) for one, inputs in values]
        for case in cases:
            answers = self.float_outputs[case] = []
            try:
                for outputs in self._calls(float_model, case):
                    answers.append(outputs)
            except WorkerLost as lost:
                if not answers:  # a model may refuse a later call, once its state is full
                    raise TilegaugeError(f"the float model gives no answer for {case.name}: {lost}") from lost
        return cases

    def release(self) -> None:
        self._runner.keep_only([], _OWNER)

    def _calls(self, executable: Executable, case: Case, switches: Sequence[int] = ()) -> Iterator[Outputs]:
        """Calls with the case from fresh state, and several times where a call leaves something for the next.

        `switches` are further arguments, which a switched module takes.
        """
        scenario, runner, call = self._scenario, self._runner, case
        numbers = tuple(np.array(number, np.int32) for number in switches)
        scalars = case.scalars.union(range(len(case.inputs), len(case.inputs) + len(numbers)))
        callee = replace(scenario.callee(executable), fed_back=())
        names = scenario.signature.output_names or ()
        runner.keep_only([executable], _OWNER)
        for number in range(_DECODER_CALLS if self._decoder else self._calls_with_state):
            with runner.checking():
                if scenario.has_state and not number:
                    runner.reset(callee)
                switched = replace(call, inputs=call.inputs + numbers, scalars=scalars) if numbers else call
                values = runner.outputs(callee, switched, self._timeout_s)
            yield {names[at] if at < len(names) else f"output{at}": own for at, own in enumerate(values)}
            if self._decoder:
                call = _next_step(self._decoder, call, list(self.float_outputs[case][number].values()))
            pairs = (*scenario.fed_back, *(self._decoder.cache if self._decoder else ()))
            if fed := {input: values[output] for output, input in pairs}:
                inputs = (fed[at].astype(x.dtype, copy=False) if at in fed else x for at, x in enumerate(call.inputs))
                call = replace(call, inputs=tuple(inputs))

    def errors(
        self, executable: Executable, cases: Sequence[Case], switches: Sequence[int] = (), is_quick: bool = False
    ) -> Errors:
        """A case's error is that of its worst call. With `is_quick`, a decoder takes no steps after the case's own."""
        by_budget, in_norm, float_digest = [], [], ""
        for case in cases:
            answers = self.float_outputs[case][: 1 if is_quick and self._decoder else None]
            try:
                calls = list(islice(self._calls(executable, case, switches), len(answers)))
            except WorkerLost:
                return Errors.infinite(len(cases))
            in_norm.append(max(map(norm_error, calls, answers)))
            by_budget.append(max(map(self.budget.error, calls, answers)) if self.budget.function else in_norm[-1])
            if floats := [x.tobytes() for outputs in calls for x in outputs.values() if dtype_of(x).roundoff]:
                float_digest = digest(float_digest, *floats)
        return Errors(by_budget, in_norm, float_digest)

    def agreements(self, executable: Executable, cases: Sequence[Case]) -> list[OutputAgreement]:
        """Describes each float output that may hold logits or embeddings, along its last axis."""
        scenario, first = self._scenario, self.float_outputs[cases[0]][0]
        fed_back = {output for output, _ in scenario.all_fed_back}
        names = [name for at, (name, values) in enumerate(first.items()) if at not in fed_back and _has_vectors(values)]
        figures: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names[:_MOST_AGREEMENTS]}
        for case in cases if figures else ():
            outputs = next(self._calls(executable, case))
            for name, own in figures.items():
                values, float_values = outputs[name], self.float_outputs[case][0][name]
                if values.size:
                    own.append((output_error(values, float_values), *_cosine_and_top(values, float_values)))
        agreements: list[OutputAgreement] = []
        for name, own in figures.items():
            error, cosine, same_top = (round(fmean(column), 6) for column in zip(*own, strict=True))
            agreements.append({"name": name, "error": error, "cosine": cosine, "same_top": same_top})
        return agreements


def _takes_steps(scenario: Scenario) -> bool:
    """Says whether the module is a decoder's, and takes a cache of any length with a single token."""
    decoder, open_sizes = scenario.decoder, {axis.name for axis in scenario.open_axes}
    if not decoder or not open_sizes.issuperset(filter(None, (decoder.past, decoder.total))):
        return False
    return decoder.new in open_sizes or decoder.new_of(scenario.cases()[0].shapes) == 1


def _next_step(decoder: Decoder, call: Case, float_outputs: Sequence[Array]) -> Case:
    """Returns the call for one more token, all but its cache. That token is the float model's likeliest.

    All modules thus get the same tokens. An input that is no token, such as an embedding, repeats its last.
    """
    past = decoder.past_of(call.shapes) + decoder.new_of(call.shapes)
    shapes, inputs, fed = decoder.shapes(call.shapes, 1, past), list(call.inputs), {at for _, at in decoder.cache}
    logits = float_outputs[0]
    for at, (x, shape) in enumerate(zip(call.inputs, shapes, strict=True)):
        if at in fed:
            inputs[at] = np.broadcast_to(x.dtype.type(), shape)
        elif at == decoder.token_input and x.ndim == 2 and x.dtype.kind == "i" and logits.ndim == 3:
            inputs[at] = widened(logits[:, -1:]).argmax(-1).astype(x.dtype)
        elif x.shape != shape:
            last = x[tuple(slice(-size, None) for size in shape)]
            inputs[at] = np.pad(last, [(0, size - has) for size, has in zip(shape, last.shape, strict=True)], "edge")
    return decoder.in_order(replace(call, inputs=tuple(inputs)))


def _has_vectors(values: Array) -> bool:
    """More axes mean an image or a cache."""
    return dtype_of(values).is_float and 1 <= values.ndim <= 3 and values.shape[-1] > 1 and values.size > 0


def _cosine_and_top(values: Array, float_values: Array) -> tuple[float, float]:
    """Returns the mean cosine of the vectors along the last axis, and the share that have the same largest element."""
    ours, theirs = (np.nan_to_num(widened(own), posinf=0, neginf=0).astype(float) for own in (values, float_values))
    sizes = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    cosines = np.divide((ours * theirs).sum(-1), sizes, out=np.ones(np.shape(sizes)), where=sizes > 0)
    same_top = widened(values).argmax(-1) == widened(float_values).argmax(-1)
    return float(cosines.mean()), float(same_top.mean())

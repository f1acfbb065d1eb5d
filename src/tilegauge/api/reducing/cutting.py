"""The steps that keep some of a function's ops, and turn what the others made into arguments."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from tilegauge.api.reducing.reduction import Reduction
from tilegauge.api.reducing.trials import Candidate
from tilegauge.compiler.culprit import error_places
from tilegauge.core.cases import Array
from tilegauge.core.fewest import fewest
from tilegauge.ir.editing.entry import plain_text
from tilegauge.ir.editing.slices import FUNCTION, Slice, Slicer
from tilegauge.ir.editing.weights import has_weights
from tilegauge.ir.ops import Op, Value
from tilegauge.measure.deviation import deviation

_MOST_TRACED_VALUES = 1 << 28  # of all the steps' results together, if one run is to give them all
_FEW_STEPS = 4  # are tried sooner than they are traced
_DIFFERENCES_TRIED = 3  # the first may be no more than rounding
_FUSED_DEPTH = 4  # of the steps before a wrong value, which its dispatch may hold too


def fewer_ops(reduction: Reduction) -> None:
    """Goes first to where the error or the first differing value points, and then halves what is left."""
    cutter = _Cutter(reduction)
    slicer, before = cutter.slicer, reduction.best
    suspects = (own for own in cutter.suspects() if 0 < len(own) < len(slicer.steps))
    kept = fewest(next(filter(cutter.keeps, suspects), slicer.steps), cutter.keeps)

    def gives(results: Sequence[Value]) -> bool:
        return cutter.keeps([step for step in slicer.behind(results) if step in kept], results)

    fewest(slicer.results_of(kept), gives)
    # All steps may be needed, but not the other functions, the unused arguments or an importer's calling convention.
    whole = slicer.cut(kept, slicer.results_of(kept)) if reduction.best is before else None
    if whole and len(plain_text(whole.text)) < len(plain_text(before.source)):
        cutter.keeps(kept)


def fewer_constants(reduction: Reduction) -> None:
    """Turns weights and fills into arguments."""
    cutter = _Cutter(reduction)
    steps, constants = cutter.slicer.steps, cutter.slicer.constants

    def keeps(kept: Sequence[Value]) -> bool:
        return cutter.keeps(steps, freed=set(constants).difference(kept))

    if steps and constants and not keeps([]):
        fewest(constants, keeps)


def one_output(reduction: Reduction) -> None:
    """Keeps just what the first wrong output needs. Its answer still holds then."""
    cutter, fault = _Cutter(reduction), reduction.fault
    assert fault.case
    slicer = cutter.slicer
    for value, output, expected in zip(slicer.outputs, fault.outputs, fault.case.expected or (), strict=False):
        if slicer.outputs[1:] and deviation(output, expected).mismatch:
            candidate = cutter.candidate(slicer.cut(slicer.behind([value]), [value]))
            if candidate and candidate.case:
                reduction.attempt(replace(candidate, case=replace(candidate.case, expected=(expected,))))
            return


class _Cutter:
    """Cuts slices out of the best candidate, as it is now. Their inputs are the values that they get within it."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self._trials, self._whole = reduction, reduction.trials, reduction.best
        self.slicer = Slicer(self._whole.source, self._whole.function)
        inputs = self._whole.case.inputs if self._whole.case else ()
        self._known: dict[Value, Array] = dict(zip(self.slicer.inputs, inputs, strict=False))
        self._given = {value: at for at, value in enumerate(self.slicer.inputs)}

    def keeps(self, steps: Sequence[Op], results: Sequence[Value] = (), freed: Collection[Value] = ()) -> bool:
        """Says whether these steps have the fault, and if so makes them the best candidate."""
        candidate = self.candidate(self.slicer.cut(steps, results or self.slicer.results_of(steps), freed))
        return bool(candidate and self._reduction.attempt(candidate, drops_ops=True))

    def candidate(self, slice: Slice | None) -> Candidate | None:
        """Returns None where the slice, or the value of one of its arguments, is not to be had."""
        if not slice:
            return None
        whole = self._whole
        candidate = replace(whole, source=slice.text, function=FUNCTION)
        if not whole.case:
            return candidate
        if not self._learn([value for value in slice.arguments if value not in self._known]):
            return None
        case = replace(whole.case, inputs=tuple(self._known[value] for value in slice.arguments), scalars=frozenset())
        own = frozenset(at for at, value in enumerate(slice.arguments) if self._is_own(value))
        return replace(candidate, case=case, own_inputs=own)

    def _is_own(self, value: Value) -> bool:
        if value in self._given:
            return self._given[value] in self._whole.own_inputs
        return bool(self._whole.own_inputs) or self._has_own_weights

    @cached_property
    def _has_own_weights(self) -> bool:
        return self._whole.own_weights and has_weights(self._whole.source)

    def _tracing(self, values: Sequence[Value]) -> Candidate | None:
        """Returns the program that gives these values, from those that are known."""
        slice = self.slicer.cut(self.slicer.behind(values, self._known), values)
        return self.candidate(slice) if slice and self._known.keys() >= set(slice.arguments) else None

    def _learn(self, values: Sequence[Value]) -> bool:
        """Has side A compute these values, unless one run has given them with all the others."""
        if values and self._trials.a and self._trace:
            values = [value for value in values if value not in self._known]
        if values and (tracing := self._tracing(values)):
            answers = self._trials.values(self._trials.job_a(tracing), tracing) or ()
            self._known.update(zip(values, answers, strict=False))
        return all(value in self._known for value in values)

    @cached_property
    def _trace(self) -> tuple[Candidate, list[Value]] | None:
        """Runs A once for the results of all steps. Returns the program that gives them, and those results."""
        values = [value for step in self.slicer.steps for value in step.results if value.type.dtype and value.users]
        count = sum(math.prod(filter(None, value.type.shape)) for value in values)
        is_worthwhile = len(self.slicer.steps) > _FEW_STEPS and count <= _MOST_TRACED_VALUES
        if not (tracing := self._tracing(values) if is_worthwhile else None):
            return None
        if self._reduction.fault.kind == "wrong":
            self._trials.compile(self._trials.job_a(tracing), self._trials.job_b(tracing))
        if not (answers := self._trials.values(self._trials.job_a(tracing), tracing)):
            return None
        self._known.update(zip(values, answers, strict=True))
        return tracing, values

    def suspects(self) -> Iterator[list[Op]]:
        """Yields the likeliest steps first. Each guess costs a compile of a few ops."""
        fault, slicer = self._reduction.fault, self.slicer
        if fault.kind == "compile_failed":
            yield slicer.steps_at(error_places(fault.log)[:1])
            if len(slicer.steps) > _FEW_STEPS:
                yield slicer.steps_at(self._trials.dispatch_places(self._whole))
        elif fault.kind == "wrong":
            for value in islice(self._differing(), _DIFFERENCES_TRIED):
                yield slicer.behind([value], depth=1)
                yield slicer.behind([value], depth=_FUSED_DEPTH)

    def _differing(self) -> Iterator[Value]:
        if not self._trace:
            return
        tracing, values = self._trace
        for value, output in zip(values, self._trials.values(self._trials.job_b(tracing), tracing) or (), strict=False):
            if deviation(output, self._trials.around(self._known[value], output)).mismatch:
                yield value

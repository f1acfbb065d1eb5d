"""The model that is tuned: its source, its inputs, and the answers that every build must give."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.onnx_import import FUNCTION
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import Tolerance, expected_values, input_values, model_share
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType, dtype_of
from tilegauge.measure.verify import describe_mismatch
from tilegauge.tuning.model_file import open_model, port_type

_MADE_UP_CASES = 3
# What the untuned build and ONNX Runtime disagree by is this model's own rounding, which any order of sums has.
_OWN_ROUNDING_MARGIN = 4
_MOST_WIDENING = 10
DEFAULT_BUILD, ONNX_RUNTIME, GIVEN = "default build", "onnxruntime", "expected output"


@dataclass(frozen=True)
class Subject:
    scenario: Scenario
    cases: Sequence[Case]  # the first is the one that is timed
    onnx: Path | None = None
    input_names: Sequence[str] = ()
    nodes: frozenset[str] | None = None

    @property
    def source(self) -> Path:
        return Path(self.scenario.program.source)

    @property
    def function(self) -> str:
        return self.scenario.program.function


def of_mlir(problem: Mlir, scenario: Scenario) -> Subject:
    expect = partial(_around, Tolerance(problem.rtol, problem.atol), scenario.expect)
    (case,) = scenario.cases()
    case = replace(case, expected=case.expected and tuple(expect(given.values) for given in case.expected))
    scenario = replace(scenario, expect=expect)
    random_array = scenario.facts["inputs"] == "made up" and case.expected is None
    return Subject(scenario, _with_others(case) if random_array else [case])


def of_onnx(problem: Mlir, dims: Mapping[str, int], settings: Settings) -> Subject:
    if problem.function not in (None, FUNCTION):
        raise TilegaugeError(f"{problem.name}: an ONNX model has the one function {FUNCTION!r}; leave out --function")
    model = open_model(problem.source, dims, problem.inputs, settings)
    assert model.graph
    expected = expected_values([port_type(port, port.sizes) for port in model.graph.outputs], problem.expected_outputs)
    facts: dict[str, Any] = {
        "op": "model",
        "path": os.fspath(problem.path),
        "function": FUNCTION,
    }
    pairs = zip(model.graph.inputs, model.inputs, strict=True)
    sizes = (size for port, array in pairs for size in zip(port.sizes, array.shape, strict=False))
    facts["dims"] = {name: size for name, size in sizes if isinstance(name, str) and name}
    facts["inputs"] = "given" if problem.inputs or not model.inputs else "made up"
    case = Case(
        f"{facts['inputs']} inputs", tuple(model.inputs), tuple(Expected(values, 0.0) for values in expected) or None
    )
    arguments = tuple(TensorType(array.shape, dtype_of(array)) for array in model.inputs)
    data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in (*model.inputs, *expected)]
    identity = digest(file_digest(model.path), data, problem.rtol, problem.atol)
    scenario = Scenario(Program(model.path, FUNCTION, arguments, (), None, None), identity, facts, lambda: [case])
    names = [port.name for port in model.graph.inputs]
    return replace(of_mlir(problem, scenario), onnx=problem.source, input_names=names, nodes=model.graph.nodes)


def _around(tolerance: Tolerance, by_sums: Callable[[Array], Expected] | None, values: Array) -> Expected:
    """What any model is allowed, or more where its sums are known to be long or coarse."""
    usual = tolerance.around(values, model_share([values], None))
    return replace(usual, tolerance=np.maximum(usual.tolerance, by_sums(values).tolerance)) if by_sums else usual


def _with_others(case: Case) -> list[Case]:
    """A made-up input can miss a fault, as when it switches a branch off."""
    types = [
        f"{dtype_of(array)}" if at in case.scalars else str(TensorType(array.shape, dtype_of(array)))
        for at, array in enumerate(case.inputs)
    ]
    others = (tuple(input_values(types, (), seed)) for seed in range(1, _MADE_UP_CASES))
    return [case, *(replace(case, inputs=inputs) for inputs in others)]


class Answers:
    """The outputs for each case, by where they came from."""

    def __init__(self, subject: Subject, own_tolerance: bool) -> None:
        assert subject.scenario.expect
        self._expect: Callable[[Array], Expected] = subject.scenario.expect
        self._cases, self._own_tolerance = subject.cases, own_tolerance
        self._outputs: dict[str, Sequence[Sequence[Array]]] = {}
        self._widening = 1.0

    @property
    def sources(self) -> list[str]:
        return [*[GIVEN] * (self._cases[0].expected is not None), *self._outputs]

    def add(self, source: str, outputs: Sequence[Sequence[Array]]) -> None:
        self._outputs[source] = outputs

    def calibrate(self, outputs: Sequence[Sequence[Array]]) -> None:
        """Given the untuned build's outputs, makes room for as much rounding as they show, within a limit."""
        if self._own_tolerance or ONNX_RUNTIME not in self._outputs:
            return
        worst = 0.0
        for ours, theirs in zip(outputs, self._outputs[ONNX_RUNTIME], strict=True):
            for output, values in zip(ours, theirs, strict=False):
                if output.shape == values.shape and output.size and dtype_of(values).is_float:
                    with np.errstate(all="ignore"):
                        share = np.abs(output.astype(np.float64) - values) / self._expect(values).tolerance
                    worst = max(worst, float(np.nan_to_num(share, nan=0, posinf=math.inf).max()))
        self._widening = min(max(1.0, _OWN_ROUNDING_MARGIN * worst), _MOST_WIDENING)

    def mismatch(self, number: int, outputs: Sequence[Array]) -> str | None:
        case = self._cases[number]
        if case.expected and (found := describe_mismatch(outputs, case.expected)):
            return f"on {case.name}, against the {GIVEN}, {found}"
        for source, known in self._outputs.items():
            expected = [
                replace(one, tolerance=one.tolerance * self._widening) for one in map(self._expect, known[number])
            ]
            if found := describe_mismatch(outputs, expected):
                return f"on {case.name}, against {source}, {found}"
        return None

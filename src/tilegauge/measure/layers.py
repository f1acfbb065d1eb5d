"""Checks a quantized model layer by layer, each from the framework's own inputs to it.

One value that rounds the other way changes many in the next layer, so right runs of a deep model drift far apart. In a
copy of the model that is cut between its layers they cannot. That copy is imported once, and built like the model.
A model in floats drifts so behind a floor, a comparison or the sine of a large angle, and is then cut before those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.recipe import WEIGHTS_SCOPE, weights_beside
from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.pace import MODEL
from tilegauge.core.settings import Settings
from tilegauge.core.units import few
from tilegauge.frontends.bands import rms
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.import_cache import cached_import
from tilegauge.frontends.importer import Port
from tilegauge.frontends.layers import SHOW_ROUNDINGS, QuantizedGraph
from tilegauge.frontends.open_sizes import with_names
from tilegauge.frontends.pieces import Excerpt, Rounding, Step, excerpts_of, given_name
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance, norm, widened
from tilegauge.ir.types import F32, dtype_of
from tilegauge.measure.answers import Answers, Check
from tilegauge.measure.calls import plain_reference
from tilegauge.measure.deviation import Deviation, deviation
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee, ParameterFile, Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner

Tensors: TypeAlias = Mapping[str, Array]
Compile: TypeAlias = Callable[[Build], Binary | Failure]
Call: TypeAlias = Callable[[Callee, Case], Sequence[Array]]  # raises WorkerLost

_MOST_UNTUNED = 2
_HALF_RANGE = 127  # steps on either side of zero, where floats are rounded to bytes
_FLOAT_MARGIN = 1.5  # times what shaking the rounded tensors moves floats by, at most and in the norm
_FLOAT_WIDENING = 10  # of a model's usual bound, since a layer has no reruns to measure its own rounding by
_MOST_DIFFERING = 0.4  # of the values that are not clipped; another rule for ties changes up to a quarter


@dataclass(frozen=True)
class _Reference:
    """What the framework computes in one case."""

    case: Case  # of the model that is cut
    dtypes: Mapping[str, np.dtype[Any]]
    expected: Mapping[str, Expected]  # of each layer, in the form that `_centred` gives


@dataclass(frozen=True)
class _CutModel:
    graph: QuantizedGraph
    source: Path  # its import
    results: Sequence[str]
    references: Sequence[_Reference]
    is_cut_at_jumps: bool  # a piece may then drift for other causes, so one that differs proves no fault


class LayerCheck:
    """Checks builds layer by layer. It does so only for a model whose framework has given answers."""

    def __init__(self, scenario: Scenario, answers: Answers, settings: Settings) -> None:
        self._scenario, self._answers, self._settings = scenario, answers, settings
        self._checks: dict[Build, Check] = {}

    def refined(self, check: Check, build: Build, compile: Compile, call: Call) -> Check:
        """Returns the verdict on a build, given the `check` of its outputs as a whole.

        A wrong layer makes it `wrong`. Right layers make it `ok` where right runs differ too widely to tell.
        """
        if not self._cut_model:
            return check
        if build not in self._checks:
            self._checks[build] = self._of_layers(self._cut_model, build, compile, call)
        layers = self._checks[build]
        if layers.status == "wrong" or (layers.status == "ok" and check.is_unstable):
            return replace(layers, case=check.case)
        if check.is_unstable:
            return replace(check, reason=f"{check.reason}. Its layers could not be checked either: {layers.reason}")
        return check

    def builds(self, build: Build) -> list[Build]:
        """Returns the same build of the model that is cut, if there is one. `refined` compiles it."""
        if not isinstance(model := self._cut_model, _CutModel):
            return []
        build = replace(build, source=model.source, weights=weights_beside(model.source))
        return [replace(build, launches=1, overhead_launches=0, times_dispatches=False, delivery=bool(build.recipe))]

    @cached_property
    def _cut_model(self) -> _CutModel | str | None:
        """The model that is cut; None where there are no layers to check, or the reason why they cannot be."""
        scenario, framework = self._scenario, self._scenario.framework
        if not scenario.may_have_layers or scenario.tolerance.is_given:
            return None
        if not framework or not isinstance(framework.model, Path) or self._answers.peer_reason:
            return None
        at_jumps = bool(framework.before_jumps) and self._is_unstable()
        if framework.model.suffix.lower() not in SHOW_ROUNDINGS or not (scenario.may_be_quantized or at_jumps):
            return None
        settings = self._settings
        try:
            with BuildCache(settings.cache).scratch() as folder, Runner(Runtime("", settings.threads)) as runner:
                return _Cutting(scenario, settings, folder, runner).cut_model(self._cases(), at_jumps)
        except (TilegaugeError, WorkerLost) as error:
            return str(error)

    def _is_unstable(self) -> bool:
        """Says whether right runs differ widely in some output, on every ordinary case."""
        pairs = zip(self._answers.kept(self._scenario.cases()), *self._answers.by_source.values(), strict=False)
        ordinary = [answers[0] for case, *answers in pairs if answers and not case.edge]
        return any(all(one.is_unstable for one in output) for output in zip(*ordinary, strict=True))

    def _cases(self) -> list[Case]:
        """Returns the smallest and the largest timed case, and a few of other sizes."""
        cases = self._answers.kept(self._scenario.cases())
        timed = sorted(self._scenario.timed(cases), key=lambda case: sum(x.size for x in case.inputs))
        untuned = [case for case in cases if case.shapes in self._scenario.program.untuned_shapes and not case.edge]
        return list(dict.fromkeys([timed[-1], timed[0], *untuned[:_MOST_UNTUNED]]))

    def _of_layers(self, model: _CutModel | str, build: Build, compile: Compile, call: Call) -> Check:
        if isinstance(model, str):
            return Check("unverified", model)
        (build,) = self.builds(build)
        parameters = (ParameterFile(WEIGHTS_SCOPE, build.weights),) if build.weights else ()
        if isinstance(binary := compile(build), Failure):
            return Check("unverified", binary.reason)
        callee, layers, norms = Callee(binary, parameters, pace=MODEL), model.graph.layers(), []
        for reference in model.references:
            try:
                ours = dict(zip(model.results, call(callee, reference.case), strict=True))
            except WorkerLost as lost:
                return Check("unverified", str(lost))
            for tensor, operations in layers.items():
                output, expected = _centred(model.graph, tensor, ours, reference.dtypes), reference.expected[tensor]
                if (found := _layer_deviation(model.graph, tensor, output, expected)).mismatch:
                    wrong = self._wrong(reference.case, operations, found)
                    return Check("unverified", wrong.reason) if model.is_cut_at_jumps else wrong
                if tensor in model.graph.outputs or not model.is_cut_at_jumps:  # large angles would swamp the rest
                    norms.append(_norms(output, expected))
        error, bound, size = np.linalg.norm(norms, axis=0).tolist()
        return Check("ok", deviation=Deviation(error / (size or 1), bound / (size or 1), "norm"), is_evidence=True)

    def _wrong(self, case: Case, operations: Sequence[Step], found: Deviation) -> Check:
        assert self._scenario.framework
        main = next((operation for operation in operations if operation.mixes), operations[-1])
        others = [operation.name for operation in reversed(operations) if operation is not main]
        layer = f"the layer {main.name} ({main.op}{f', with {few(others)}' if others else ''})"
        source = f"from {self._scenario.framework.label}'s own inputs to it"
        reason = f"on {case.name}, {layer} is wrong {source}: {found.mismatch}"
        return Check("wrong", reason, deviation=found, layer=main.name)


def _centred(graph: QuantizedGraph, tensor: str, values: Tensors, dtypes: Mapping[str, np.dtype[Any]]) -> Array:
    """Returns a tensor in floats. A zero point that follows from the data may be a step off, and take all with it."""

    def signed(name: str) -> Array:
        dtype = dtypes[name]  # the compiler's integers have no sign
        is_integer = dtype.kind in "iu" and values[name].itemsize == dtype.itemsize
        return widened(values[name].view(dtype) if is_integer else values[name])

    zero_point = graph.roundings[tensor].zero_point if tensor in graph.roundings else ""
    return np.asarray(signed(tensor) - signed(zero_point) if zero_point else signed(tensor))


def _norms(output: Array, expected: Expected) -> tuple[float, float, float]:
    """Returns the norms of a layer's error, of the most that is allowed, and of its answer."""
    is_finite = np.isfinite(expected.values)
    answer, allowed = expected.values[is_finite], np.broadcast_to(expected.tolerance, is_finite.shape)[is_finite]
    size, share = norm(answer), expected.bands[0].needed_norm
    return norm(output[is_finite] - answer), min(norm(allowed), share * size if size else math.inf), size


def _layer_deviation(graph: QuantizedGraph, tensor: str, output: Array, expected: Expected) -> Deviation:
    """Each value may be a step off, but not most of them, as they are behind a zero point that is off by one."""
    found, answer = deviation(output, expected), expected.values
    is_exact = tensor in graph.roundings and graph.roundings[tensor].steps <= 1 and not graph.has_rounded_floats
    if found.mismatch or not is_exact or not answer.size:
        return found
    differing = (output != answer)[(answer > answer.min()) & (answer < answer.max())]
    if differing.sum() <= _MOST_DIFFERING * differing.size + 2 * math.sqrt(differing.size):
        return found
    mismatch = f"{differing.mean():.0%} of the values are a step or more off, and {_MOST_DIFFERING:.0%} may be"
    return Deviation(float(differing.mean()), _MOST_DIFFERING, mismatch=mismatch)


class _Cutting:
    """Writes copies of one model into a folder, and runs them in its framework."""

    def __init__(self, scenario: Scenario, settings: Settings, folder: Path, runner: Runner) -> None:
        assert scenario.framework and isinstance(scenario.framework.model, Path)
        self._scenario, self._settings = scenario, settings
        self._folder, self._runner, self._path = folder, runner, scenario.framework.model
        self._excerpts = excerpts_of(self._path, (), settings.timeout_s)
        self._flow = self._excerpts.dataflow()
        self._take(self._flow.roundings)
        self._framework = plain_reference(scenario.framework, [operation.op for operation in self._graph.operations])

    def _take(self, roundings: Mapping[str, Rounding]) -> None:
        self._graph = graph = QuantizedGraph(replace(self._flow, roundings=roundings))
        self._boundaries = graph.boundaries()
        self._rounded = graph.with_parameters(list(graph.roundings))

    def _jumps(self, case: Case) -> list[str]:
        """Returns the tensors to cut a model in floats at. Whole numbers have no error, and small angles do no harm."""
        flow = self._flow
        tensors = [name for name in flow.jumps if name in flow.varying and name not in flow.inputs]
        with hostlock.busy():
            values = self._runnable("jumps", [], tensors)(dict(zip(flow.inputs, case.inputs, strict=True)))
        sizes = {name: np.abs(widened(values[name])) for name in tensors}
        return [name for name, own in sizes.items() if own.max(initial=0) > flow.jumps[name] and (own % 1).any()]

    def cut_model(self, cases: Sequence[Case], at_jumps: bool) -> _CutModel | None:
        if at_jumps := at_jumps and not self._graph.roundings:
            self._take(dict.fromkeys(self._jumps(cases[0]), Rounding(block=0)))
        graph, cut = self._graph, self._graph.with_parameters(self._boundaries)
        if not graph.roundings:
            return None
        with hostlock.busy():
            whole = self._runnable("whole", [], self._rounded)
            values = [whole(dict(zip(graph.inputs, case.inputs, strict=True))) for case in cases]
            shaken = self._nudged(values) if at_jumps else self._shaken(values)
        ports = [self._port(name, cases, values) for name in cut]
        path = self._written("layers", ports, cut)
        shapes = [*with_names(cases[0].shapes, self._scenario.open_axes), *(list(port.sizes) for port in ports)]
        source = cached_import(path, IMPORTERS[path.suffix.lower()].read_graph(path), shapes, self._settings)
        references = []
        for case, own, others in zip(cases, values, shaken, strict=True):
            expected = {name: self._expected(name, own, others) for name in graph.layers()}
            inputs, dtypes = (*case.inputs, *(own[name] for name in cut)), {name: x.dtype for name, x in own.items()}
            references.append(_Reference(replace(case, inputs=inputs), dtypes, expected))
        return _CutModel(graph, source, self._results(cut), references, at_jumps)

    def _results(self, exposed: Sequence[str]) -> list[str]:
        return [*self._graph.outputs, *(name for name in exposed if name not in self._graph.outputs)]

    def _written(self, name: str, cut: Sequence[Port], exposed: Sequence[str]) -> Path:
        inputs = (*(Port(input, None, ()) for input in self._graph.inputs), *cut)
        outputs = tuple(Port(output, None, ()) for output in self._results(exposed))
        path = self._folder / f"{name}.cut{self._path.suffix}"
        self._excerpts.write(Excerpt(inputs, outputs, tuple(range(len(self._flow.steps)))), path)
        return path

    def _runnable(
        self, name: str, cut: Sequence[Port], exposed: Sequence[str], nudge: float = 0.0
    ) -> Callable[[Tensors], Tensors]:
        """Returns a function that runs such a copy in the framework, and gives its inputs and its results."""
        graph, framework = self._graph, self._framework
        names = (*framework.input_names, *(given_name(port.name) for port in cut))
        path = self._written(name, cut, exposed)
        weights = tuple((file.name, file) for file in self._folder.glob(f"{path.name}.*"))
        peer = replace(framework, model=path, input_names=names, weights=weights)
        peer = replace(peer, vectors=peer.before_jumps, nudge=nudge)

        def run(tensors: Tensors) -> Tensors:
            inputs = tuple(tensors[name] for name in (*graph.inputs, *(port.name for port in cut)))
            outputs = self._runner.outputs(Callee(peer, pace=MODEL), Case("", inputs, None), self._settings.timeout_s)
            self._runner.keep_only([peer], owner="layers")
            return {**tensors, **dict(zip(self._results(exposed), outputs, strict=True))}

        return run

    def _port(self, tensor: str, cases: Sequence[Case], values: Sequence[Tensors]) -> Port:
        """A size that differs between the cases is open. It has the name of the input's size that it equals, if any."""
        shapes = [case.shapes for case in cases]
        names = {axis.values(shapes): axis.name for axis in reversed(self._scenario.open_axes)}
        axes = zip(*(own[tensor].shape for own in values), strict=True)
        sizes = (
            names.get(sizes, f"size_{'_'.join(map(str, sizes))}") if len(set(sizes)) > 1 else sizes[0] for sizes in axes
        )
        return Port(tensor, dtype_of(values[0][tensor]).name, tuple(sizes))

    def _open_ports(self, values: Tensors) -> list[Port]:
        return [Port(name, dtype_of(values[name]).name, ("",) * values[name].ndim) for name in self._rounded]

    def _nudged(self, values: Sequence[Tensors]) -> list[list[Tensors]]:
        """Returns each case's tensors with the weights before the jumps nudged, which shows what is only noise."""
        nudge = Tolerance(roundoff=self._scenario.tolerance.roundoff).nudge
        run = self._runnable("nudged", self._open_ports(values[0]), self._rounded, nudge)
        return [[run(own)] for own in values]

    def _shaken(self, values: Sequence[Tensors]) -> list[list[Tensors]]:
        """Returns each case's tensors as they come out if all that is rounded inside a layer rounds the other way.

        That shows what a step there is worth in the layer's result. It is done in both directions.
        """
        graph, depth = self._graph, self._graph.depth()
        if not depth and not graph.has_rounded_floats:
            return [[] for _ in values]
        run = self._runnable("every_step", self._open_ports(values[0]), self._rounded)

        def shaken(own: Tensors, direction: int) -> Tensors:
            results = own
            for _ in range(depth + 1):  # each pass carries the change one rounding further
                rng, inputs = np.random.default_rng(0), dict(own)
                for name, rounding in graph.roundings.items():
                    if rounding.block is not None:
                        inputs[name] = _moved_by_half_a_step(own[name], rounding.block, direction, rng)
                    elif name not in self._boundaries:
                        inputs[name] = _moved_by_steps(results[name], direction * rounding.steps, rng)
                results = run(inputs)
            return results

        return [[shaken(own, direction) for direction in (1, -1)] for own in values]

    def _expected(self, tensor: str, values: Tensors, shaken: Sequence[Tensors]) -> Expected:
        """A layer's result may be off by a step, and by what a step is worth in the tensors inside it."""
        graph, dtypes = self._graph, {name: x.dtype for name, x in values.items()}
        answer, *others = (_centred(graph, tensor, own, dtypes) for own in (values, *shaken))
        with np.errstate(all="ignore"):
            moves = [np.abs(other - answer) for other in others if other.shape == answer.shape]
        moved = np.nan_to_num(np.max([np.zeros(answer.shape), *moves], axis=0), posinf=0)
        if dtype_of(values[tensor]).roundoff:
            return self._expected_floats(values[tensor], moved)
        steps = float(moved.max(initial=0))
        answer = answer.astype(np.float32 if dtypes[tensor].itemsize <= 2 else float)
        if tensor in graph.roundings:
            return Expected(answer, max(1, steps + graph.roundings[tensor].steps))
        return Expected(answer, steps + any(tensor == rounding.zero_point for rounding in graph.roundings.values()))

    def _expected_floats(self, answer: Array, moved: Array) -> Expected:
        """`moved` says how far shaking the rounded tensors has moved each value."""
        roundoff = self._scenario.tolerance.roundoff
        usual = Tolerance(roundoff=roundoff).around(answer)
        allowed, bands = np.array(usual.tolerance * (_FLOAT_WIDENING if roundoff <= F32.roundoff else 1)), []
        sizes = np.nan_to_num(np.abs(widened(answer)), posinf=0)
        for number, band in enumerate(usual.bands):
            inside = np.broadcast_to(np.equal(usual.band_numbers, number), answer.shape)
            in_norm = rms(allowed[inside]) + _FLOAT_MARGIN * rms(moved[inside])
            bands.append(replace(band, needed_norm=in_norm / max(rms(sizes[inside]), band.least_typical)))
            allowed[inside] += _FLOAT_MARGIN * moved[inside].max(initial=0)
        return replace(usual, values=widened(answer), tolerance=allowed, bands=tuple(bands))


def _moved_by_steps(values: Array, steps: int, rng: np.random.Generator) -> Array:
    limits, signs = np.iinfo(values.dtype), 2 * rng.integers(0, 2, values.shape, np.int8) - 1
    return np.asarray(np.clip(values.astype(np.int32) + steps * signs, limits.min, limits.max)).astype(values.dtype)


def _moved_by_half_a_step(values: Array, block: int, direction: int, rng: np.random.Generator) -> Array:
    """A step follows from the largest of each `block` of values along the last axis, or for 0 of them all."""
    largest = np.abs(widened(values))
    if block and values.size:
        starts = np.arange(0, values.shape[-1], block)
        largest = np.maximum.reduceat(largest, starts, axis=-1).repeat(block, axis=-1)[..., : values.shape[-1]]
    else:
        largest = largest.max(initial=0)
    signs = 2 * rng.integers(0, 2, values.shape, np.int8) - 1
    return np.asarray(values + direction * signs * largest / (2 * _HALF_RANGE)).astype(values.dtype)

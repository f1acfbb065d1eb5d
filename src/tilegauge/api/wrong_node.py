"""Finds the first node at which IREE's build of a model parts from its reference.

One more build gives the values between the model's kernels as outputs. The reference then computes each piece from the
inputs that IREE gave it, so that an error counts only where it is made. A wrong piece of several nodes is cut again.
The reference is the model's framework. For a delivered folder without that, it is the default build of its source.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from zipfile import ZipFile

import numpy as np

from tilegauge.api.model_file import module_of, module_scenario
from tilegauge.compiler.build import Binary, Build, Failure, Phase
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.recipe import MODULE, WEIGHTS_SCOPE, rebuild_of, weights_beside
from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.digest import content_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder
from tilegauge.core.pace import MODEL
from tilegauge.core.settings import Settings
from tilegauge.core.units import few
from tilegauge.frontends.delivered import open_delivery
from tilegauge.frontends.formats import IMPORTERS, needs_import
from tilegauge.frontends.import_cache import cached_import
from tilegauge.frontends.imported import import_file
from tilegauge.frontends.importer import FUNCTION, Port, Sizes
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.mlir_pieces import Function, MlirExcerpts
from tilegauge.frontends.pieces import Excerpt, Excerpts, Piece, excerpts_of
from tilegauge.frontends.random_inputs import nudged_cases
from tilegauge.ir.editing.entry import plain_text, read_text
from tilegauge.ir.types import dtype_of
from tilegauge.measure.calls import plain_reference
from tilegauge.measure.deviation import deviation
from tilegauge.records.schema import Outcome, untimed
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee, ParameterFile, Runtime
from tilegauge.runtime.client import Refused, WorkerLost
from tilegauge.runtime.reproducer import BuildSetup, Fault, Reproducer
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import open_session

R = TypeVar("R", bound=Outcome)
INPUTS_FILE = "inputs.npz"


@dataclass(frozen=True)
class _Run:
    """The tensors that IREE had in one case."""

    case: Case
    values: Mapping[str, Array]

    @property
    def ports(self) -> dict[str, Port]:
        return {name: Port(name, dtype_of(array).name, array.shape) for name, array in self.values.items()}

    def case_of(self, inputs: Sequence[str]) -> Case:
        return replace(self.case, inputs=tuple(self.values[name] for name in inputs), expected=None)


@dataclass(frozen=True)
class _Fault:
    piece: Piece
    mismatch: str
    run: _Run  # with the right answer as the piece's output
    output: Array
    expected: Expected


def with_wrong_node(row: R, problem: Mlir, settings: Settings, runtime: Runtime, rules: Path | None = None) -> R:
    """Adds the first wrong node to the row of a model that is `wrong`, and writes that node as a model.

    The build is the default one, or that of a delivered folder: the problem's own, or the one that `rules` names.
    """
    if row["status"] != "wrong" or not (needs_import(problem.source) or problem.is_delivered):
        return row
    if "first_wrong_node" in row:  # the check of its layers has found it
        return row
    if problem.call_error:  # every narrow layer is off, and is meant to be
        return row
    if problem.is_delivered:
        rules = problem.source.parent
        problem = replace(problem, path=rules / MODULE)
    try:
        with Runner(replace(runtime, dedicated=False)) as runner, BuildCache(settings.cache).scratch() as scratch:
            found = _Search(problem, settings, runner, rules, scratch).outcome()
    except (TilegaugeError, WorkerLost) as error:
        found = untimed("wrong", f"The wrong node could not be looked for: {error}")
    row = copy(row)
    row["reason"] += f". {found['reason']}"
    if "first_wrong_node" in found and "reproducer" in found:
        row["first_wrong_node"], row["reproducer"] = found["first_wrong_node"], found["reproducer"]
    return row


class _Search:
    def __init__(self, problem: Mlir, settings: Settings, runner: Runner, rules: Path | None, scratch: Path) -> None:
        self._settings, self._runner, self._rules, self._scratch = settings, runner, rules, scratch
        self._imported = imported = import_file(problem, settings, in_place=False)
        module = module_of(imported, settings, runner, lambda: None)
        if isinstance(module, Failure):
            raise TilegaugeError(module.reason)
        self._scenario = scenario = module_scenario(imported, module, runner)[0]
        self._nodes, self._framework = scenario.nodes or {}, scenario.framework
        self._unchecked: dict[str, str] = {}  # the nodes that the reference fails on, each with the cause
        self._excerpts: Excerpts
        if self._framework and isinstance(path := self._framework.model, Path):
            self._framework = plain_reference(self._framework, [node.op for node in self._nodes.values()])
            self._excerpts, self._suffix = excerpts_of(path, imported.shapes, settings.timeout_s), path.suffix.lower()
        elif rules and module.linalg:
            function = scenario.program.function
            self._nodes = self._nodes or Function(module.linalg, function, None).nodes()
            in_linalg = self._compiled(open_delivery(rules).source, stop_at="abi")
            self._excerpts, self._suffix = MlirExcerpts(in_linalg, function, scenario.nodes), ".mlirbc"
        else:
            raise TilegaugeError("the folder's source does not compile")
        origins = module.binary.origins(scenario.nodes, None).values() if module.binary else ()
        self._roots = {name for origin in origins for name in origin.nodes} or set(self._nodes)

    def outcome(self) -> Outcome:
        flow, cases = self._excerpts.dataflow(), self._scenario.cases()
        inputs = zip(flow.inputs, cases[-1].inputs, self._imported.shapes or cases[-1].shapes, strict=True)
        ports = [Port(name, dtype_of(array).name, tuple(shape)) for name, array, shape in inputs]
        if not (fault := self._first_fault(flow.pieces(self._roots), ports, cases)):
            reason = "No node differs from its reference when each is checked by itself"
            if self._unchecked:
                reason += f", but {few(list(self._unchecked))} could not be: {next(iter(self._unchecked.values()))}"
            return untimed("wrong", reason)
        if fault.piece.nodes[1:]:
            piece, ports = fault.piece, [fault.run.ports[name] for name in fault.piece.inputs]
            with suppress(TilegaugeError, WorkerLost):
                inner = self._first_fault(flow.pieces(piece.nodes, piece), ports, [fault.run.case_of(piece.inputs)])
                fault = inner or fault
        names = fault.piece.nodes
        name = next((name for name in names if name in self._roots), names[0])
        others = [other for other in names if other != name]
        fused = f", when fused with {few(others)}" if others else ""
        reason = f"The first wrong node is {name} ({self._nodes[name].op}){fused}: {fault.mismatch}"
        return untimed("wrong", reason) | {"first_wrong_node": name, "reproducer": str(self._saved(fault))}

    def _first_fault(self, pieces: Sequence[Piece], inputs: Sequence[Port], cases: Sequence[Case]) -> _Fault | None:
        alike, first = defaultdict(list), None
        for run in self._runs(pieces, inputs, cases):
            alike[tuple(array.shape for array in run.values.values())].append(run)
        pieces = [piece for piece in pieces if self._nodes.keys() >= set(piece.nodes) and piece.nodes]
        for runs in alike.values():
            if fault := self._compared(pieces, runs):
                first, pieces = fault, pieces[: pieces.index(fault.piece)]
        return first

    def _runs(self, pieces: Sequence[Piece], inputs: Sequence[Port], cases: Sequence[Case]) -> list[_Run]:
        """Builds the pieces as one model that returns the result of each, and calls that."""
        names = [port.name for port in inputs]
        path = self._written(Excerpt.of(pieces, dict(zip(names, inputs, strict=True)), names), "exposed")
        ours = self._built(path, [port.sizes for port in inputs], self._rules)
        reference, runs = self._reference(path), []
        for case in cases:
            with suppress(Refused):  # the model does not allow every case that we make up
                # Only the reference knows the types: the compiler's integers have no sign.
                outputs = map(_in_type_of, self._outputs(ours, case), self._outputs(reference, case))
                values = zip([*names, *(piece.output for piece in pieces)], [*case.inputs, *outputs], strict=True)
                runs.append(_Run(case, dict(values)))
        if not runs:
            raise TilegaugeError("the model with more outputs refuses every case")
        return runs

    def _compared(self, pieces: Sequence[Piece], runs: Sequence[_Run]) -> _Fault | None:
        """Has the reference compute all pieces at once, each from IREE's inputs to it. The runs' shapes are equal."""
        if not pieces:
            return None
        inputs = list(dict.fromkeys(name for piece in pieces for name in piece.inputs))
        reference, first = self._reference(self._written(Excerpt.of(pieces, runs[0].ports, inputs), "cut")), None
        try:
            for run in runs:
                if fault := self._fault_in(run, pieces, reference, run.case_of(inputs)):
                    first, pieces = fault, pieces[: pieces.index(fault.piece)]
        except WorkerLost as error:
            if not pieces:
                return first
            # Wrong values may lie outside what a later piece takes, as an index may.
            if half := len(pieces) // 2:
                return self._compared(pieces[:half], runs) or self._compared(pieces[half:], runs) or first
            self._unchecked.setdefault(pieces[0].nodes[0], str(error))
        return first

    def _fault_in(self, run: _Run, pieces: Sequence[Piece], reference: Callee, case: Case) -> _Fault | None:
        tolerance, answers, reruns = self._scenario.tolerance, self._outputs(reference, case), None
        for at, piece in enumerate(pieces):
            output, answer = run.values[piece.output], answers[at]
            if not deviation(output, replace(tolerance, is_quantized=False).around(answer)).mismatch:
                continue
            if reruns is None:
                reruns = [self._outputs(reference, rerun) for rerun in nudged_cases(case, tolerance.nudge, None)]
            expected = tolerance.around(answer, [rerun[at] for rerun in reruns], case)
            if not expected.is_unstable and (mismatch := deviation(output, expected).mismatch):
                return _Fault(
                    piece, mismatch, replace(run, values={**run.values, piece.output: answer}), output, expected
                )
        return None

    def _written(self, excerpt: Excerpt, stem: str) -> Path:
        """Each excerpt gets a folder of its own, where its weights may lie too."""
        folder = make_folder(self._scratch / str(len(os.listdir(self._scratch))))
        self._excerpts.write(excerpt, path := folder / f"{stem}{self._suffix}")
        return path

    def _built(self, path: Path, shapes: Sequence[Sizes], rules: Path | None) -> Callee:
        imported, settings = self._imported, self._settings
        if self._framework:
            source = cached_import(path, IMPORTERS[path.suffix].read_graph(path), shapes, settings)
            weights, parameters = weights_beside(source), []
        else:
            source, weights, parameters = path, weights_beside(imported.source), list(imported.parameters)
        if weights:
            parameters.append(ParameterFile(WEIGHTS_SCOPE, weights))
        recipe = replace(rebuild_of(rules, source), weights=weights) if rules else None
        return Callee(Binary(self._compiled(source, recipe), FUNCTION, ""), tuple(dict.fromkeys(parameters)))

    def _compiled(self, source: Path, recipe: Build | None = None, stop_at: Phase | None = None) -> Path:
        with open_session(self._settings, runs=False) as session:
            default = Build(source, (*session.target.flags, *self._imported.flags), stop_at=stop_at)
            if isinstance(binary := session.compile(recipe or default), Failure):
                raise TilegaugeError(binary.reason)
            return binary.path

    def _reference(self, path: Path) -> Callee:
        self._runner.keep_only([], owner="piece")
        if not (framework := self._framework):
            return self._built(path, (), None)
        if framework.input_names:  # ONNX Runtime takes its inputs by name
            own = IMPORTERS[path.suffix].read_graph(path).framework or framework
            framework = replace(framework, input_names=own.input_names, weights=own.weights, vectors=())
        return Callee(replace(framework, model=path), pace=MODEL)

    def _outputs(self, callee: Callee, case: Case) -> list[Array]:
        with hostlock.busy():
            return self._runner.outputs(callee, case, self._settings.timeout_s)

    def _saved(self, fault: _Fault) -> Path:
        """Returns a folder with the piece as a model, and with its inputs."""
        piece, run = fault.piece, fault.run
        path = self._written(Excerpt.of([piece], run.ports, piece.inputs), "node")
        names = [f"input{at}" for at in range(len(piece.inputs))]
        if self._framework:
            names = [port.name for port in IMPORTERS[path.suffix].read_graph(path).inputs]
        with ZipFile(path.with_name(INPUTS_FILE), "w") as archive:  # np.savez takes no array named `file`
            for name, tensor in zip(names, piece.inputs, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.save(stream, run.values[tensor])
        folder = make_folder(self._settings.cache / "reproducers" / content_digest(path)[:12])
        for file in path.parent.iterdir():
            file.replace(folder / file.name)
        if self._framework and not self._rules:  # a fault of our own rules is none to report to IREE
            with suppress(TilegaugeError):
                self._add_script(fault, folder / path.name)
        return folder

    def _add_script(self, fault: _Fault, model: Path) -> None:
        """Makes the node's folder a reproducer that needs only IREE. The fault may lie in its lowering to linalg."""
        case, source = fault.run.case_of(fault.piece.inputs), self._scratch / "node.mlirbc"
        IMPORTERS[model.suffix].write_mlir(model, case.shapes, source, self._settings.timeout_s)
        with open_session(self._settings, runs=False) as session:
            build = Build(plain_text(read_text(source)), (*session.target.flags, *self._imported.flags))
            setup = BuildSetup(build, self._settings, f"iree-compile {session.compiler.toolchain.version}")
        wrong = Fault("wrong", fault.mismatch, replace(case, expected=(fault.expected,)), [fault.output])
        weights = weights_beside(source)
        parameters = [ParameterFile(WEIGHTS_SCOPE, weights)] if weights else []
        user_data = ["the node's own weights and inputs"]
        Reproducer(wrong, setup, parameters=parameters, user_data=user_data).write(model.parent)


def _in_type_of(output: Array, answer: Array) -> Array:
    is_same_bits = output.dtype.kind in "iu" and answer.dtype.kind in "iu" and output.itemsize == answer.itemsize
    return output.view(answer.dtype) if is_same_bits else output.astype(answer.dtype, copy=False)

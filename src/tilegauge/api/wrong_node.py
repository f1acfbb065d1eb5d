"""Finds the first node at which IREE's default build of an ONNX model parts from ONNX Runtime.

One more build gives the values between the model's kernels as outputs. ONNX Runtime then computes each piece from the
inputs that IREE gave it, so that an error counts only where it is made. A wrong piece of several nodes is cut again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeVar, cast
from zipfile import ZipFile

import numpy as np

from tilegauge.api.model_file import module_of, module_scenario
from tilegauge.compiler.build import Binary, Failure
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.core.units import few
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.importer import FUNCTION
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.random_inputs import nudged_cases
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.calls import plain_reference
from tilegauge.measure.deviation import deviation
from tilegauge.records.schema import Outcome
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee, Runtime
from tilegauge.runtime.client import Refused, WorkerLost
from tilegauge.runtime.runner import Runner

if TYPE_CHECKING:
    from tilegauge.frontends.onnx.pieces import Piece, Pieces

R = TypeVar("R", bound=Outcome)
MODEL_FILE, INPUTS_FILE = "node.onnx", "inputs.npz"


@dataclass(frozen=True)
class _Fault:
    names: list[str]  # of the wrong piece's nodes
    mismatch: str
    model: bytes
    inputs: Mapping[str, Array]


def with_wrong_node(row: R, problem: Mlir, settings: Settings, runtime: Runtime) -> R:
    """Adds the first wrong node to the row of an ONNX model that is `wrong`, and writes that node as a model."""
    if row["status"] != "wrong" or problem.source.suffix.lower() != ".onnx" or not find_spec("onnxruntime"):
        return row
    if "first_wrong_node" in row:  # the check of its layers has found it
        return row
    try:
        with Runner(replace(runtime, dedicated=False)) as runner:
            found = _Search(problem, settings, runner).outcome()
    except (TilegaugeError, WorkerLost) as error:
        found = {"status": "wrong", "reason": f"The wrong node could not be looked for: {error}"}
    return cast(R, {**row, **found, "reason": f"{row['reason']}. {found['reason']}"})


class _Search:
    def __init__(self, problem: Mlir, settings: Settings, runner: Runner) -> None:
        self._problem, self._settings, self._runner = problem, settings, runner
        imported = import_file(problem, settings)
        module = module_of(imported, settings, runner, lambda: None)
        if isinstance(module, Failure):
            raise TilegaugeError(module.reason)
        self._scenario: Scenario = module_scenario(imported, module, runner)[0]
        self._nodes = self._scenario.nodes or {}
        origins = module.binary.origins(self._nodes, None).values() if module.binary else ()
        self._roots = {name for origin in origins for name in origin.nodes} or set(self._nodes)

    def outcome(self) -> Outcome:
        if not (fault := self._first_fault(self._problem, self._scenario.cases(), self._roots)):
            return {"status": "wrong", "reason": "No node differs from ONNX Runtime when each is checked by itself"}
        folder = make_folder(self._settings.cache / "reproducers" / digest(fault.model)[:12])
        _save(fault, folder)
        if fault.names[1:]:
            case = Case("its inputs", tuple(fault.inputs.values()), None)
            with suppress(TilegaugeError, WorkerLost):
                fault = self._first_fault(Mlir(folder / MODEL_FILE), [case], fault.names) or fault
            _save(fault, folder)
        name = next((name for name in fault.names if name in self._roots), fault.names[0])
        others = [other for other in fault.names if other != name]
        fused = f", when fused with {few(others)}" if others else ""
        return {
            "status": "wrong",
            "reason": f"The first wrong node is {name} ({self._nodes[name].op}){fused}: {fault.mismatch}",
            "first_wrong_node": name,
            "reproducer": str(folder),
        }

    def _first_fault(self, problem: Mlir, cases: Sequence[Case], roots: Collection[str]) -> _Fault | None:
        from tilegauge.frontends.onnx.pieces import Pieces

        pieces, runner = Pieces(problem.source, roots), self._runner
        with TemporaryDirectory() as scratch:
            pieces.write_exposed(path := Path(scratch, "exposed.onnx"))
            imported = import_file(replace(problem, path=path), self._settings)
            module = module_of(imported, self._settings, runner, lambda: None)
            if isinstance(module, Failure):
                raise TilegaugeError(module.reason)
            callee, names = (
                Callee(Binary(module.path, FUNCTION, ""), imported.parameters),
                pieces.inputs + pieces.outputs,
            )
            values: dict[Case, dict[str, Array]] = {}
            with hostlock.busy():
                for case in cases:
                    with suppress(Refused):  # the model does not allow every case that we make up
                        outputs = runner.outputs(callee, case, self._settings.timeout_s)
                        values[case] = dict(zip(names, [*case.inputs, *outputs], strict=True))
                if not values:
                    return None
                return next(filter(None, (self._fault_of(pieces, piece, values, path) for piece in pieces)), None)

    def _fault_of(
        self, pieces: Pieces, piece: Piece, values: Mapping[Case, dict[str, Array]], path: Path
    ) -> _Fault | None:
        """`values` are IREE's, for each case. The piece is written to `path`."""
        write_whole(path, pieces.model_of(piece, next(iter(values.values())), is_fixed=False))
        framework = Peer("onnxruntime", model=path, input_names=tuple(piece.inputs))
        peer = Callee(plain_reference(framework, [self._nodes[name].op for name in piece.names]), is_model=True)
        tolerance = self._scenario.tolerance

        def answer_to(case: Case) -> Array:
            return self._runner.outputs(peer, case, self._settings.timeout_s)[0]

        self._runner.keep_only([], owner="piece")
        for whole, own in values.items():
            case = replace(whole, inputs=tuple(own[name] for name in piece.inputs), expected=None)
            with suppress(WorkerLost):  # random inputs may lie outside what ONNX Runtime takes
                answer = answer_to(case)
                if own[piece.output].dtype.kind in "iu" and own[piece.output].itemsize == answer.itemsize:
                    own[piece.output] = own[piece.output].view(answer.dtype)  # the compiler's integers have no sign
                if not deviation(own[piece.output], replace(tolerance, is_quantized=False).around(answer)).mismatch:
                    continue
                twins = list(map(answer_to, nudged_cases(case, tolerance.nudge, None)))
                expected = tolerance.around(answer, twins, case)
                if not expected.is_unstable and (mismatch := deviation(own[piece.output], expected).mismatch):
                    model = pieces.model_of(piece, {**own, piece.output: answer})
                    return _Fault(piece.names, mismatch, model, {name: own[name] for name in piece.inputs})
        return None


def _save(fault: _Fault, folder: Path) -> None:
    write_whole(folder / MODEL_FILE, fault.model)
    with ZipFile(folder / INPUTS_FILE, "w") as archive:  # np.savez takes no array named `file`
        for name, array in fault.inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, array)

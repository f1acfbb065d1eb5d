"""A .tflite file may hold several models, one for each signature. All else in the front end works on a file of one."""

import struct
from dataclasses import replace
from pathlib import Path

from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder
from tilegauge.core.settings import Settings
from tilegauge.frontends.formats import TFLITE
from tilegauge.frontends.importer import FUNCTION, run_import
from tilegauge.frontends.mlir_file import Mlir


def _signatures(path: Path) -> dict[str, int]:
    """Returns each signature's subgraph. Another format has none, nor has a damaged file, whose import says more."""
    if path.suffix.lower() != ".tflite":
        return {}
    TFLITE.releases()
    from ai_edge_litert.schema_py_generated import Model

    try:
        model = Model.GetRootAs(path.read_bytes())
        found = map(model.SignatureDefs, range(model.SignatureDefsLength()))
        return {(signature.SignatureKey() or b"").decode(): signature.SubgraphIndex() for signature in found}
    except (struct.error, TypeError, ValueError):
        return {}


def each_signature(problem: Mlir) -> list[Mlir]:
    """Returns a problem for each signature, or for the chosen one, under a name of its own.

    Inputs and sizes belong to one signature, so a problem that has some must choose it.
    """
    signatures = _signatures(problem.source)
    if len(signatures) < 2:
        return [problem]
    is_for_one = problem.function or problem.inputs or problem.cases or problem.dims or problem.expected_outputs
    chosen = [_chosen(problem, signatures)] if is_for_one else signatures
    return [replace(problem, function=key, name=f"{problem.name}_{key}") for key in chosen]


def _chosen(problem: Mlir, signatures: dict[str, int]) -> str:
    if problem.function in signatures:
        return problem.function
    if len(signatures) == 1 and problem.function in (None, FUNCTION):
        return next(iter(signatures))
    fault = f"no signature {problem.function!r}" if problem.function else f"{len(signatures)} signatures"
    raise TilegaugeError(f"{problem.path} has {fault}; give --function, one of: {', '.join(signatures)}")


def with_one_signature(problem: Mlir, settings: Settings) -> tuple[Mlir, Path]:
    """Returns the problem as one of the import's own function, and a file that holds only the chosen signature."""
    path, signatures = problem.source, _signatures(problem.source)
    if not signatures:
        return problem, path
    key = _chosen(problem, signatures)
    if list(signatures.values()) != [0]:
        folder = make_folder(settings.cache / "imports" / digest(file_digest(path), key, TFLITE.revision))
        if not (path := folder / path.name).is_file():
            script = "tilegauge.frontends.scripts.tflite_signature"
            run_import(script, problem.source, [key, str(path)], settings.timeout_s, TFLITE.remedy)
        folder.touch()
    return replace(problem, function=None), path

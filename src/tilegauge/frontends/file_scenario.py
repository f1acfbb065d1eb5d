"""From the user's file to its scenario, in two steps. Between them the compiler or the runtime tells its functions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.formats import IMPORTERS, needs_import
from tilegauge.frontends.importer import FUNCTION, Graph
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.frontends.values import NamedInputs, random_arrays, read_cases
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType, dtype_of, parse_type
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import ParameterFile

_RANDOM_CASES = 3  # of a model


@dataclass(frozen=True)
class Imported:
    """The user's file as IREE takes it."""

    problem: Mlir
    source: Path  # our import, or else the file itself
    given: Sequence[NamedInputs]
    parameters: tuple[ParameterFile, ...]
    graph: Graph | None = None
    cases: Sequence[Case] = ()  # with a graph, whose sizes they fixed

    @property
    def functions(self) -> dict[str, Signature]:
        """The functions whose signatures are known without the compiler."""
        return {FUNCTION: signatures.graph_signature(self.graph, self.problem.dims)} if self.graph else {}


def import_file(problem: Mlir, settings: Settings) -> Imported:
    parameters = tuple(map(_parameter_file, problem.parameters))
    imported = Imported(problem, problem.source, read_cases(problem.cases), parameters)
    if not needs_import(problem.source):
        if problem.dims:
            raise TilegaugeError("--dim is for ONNX models, whose sizes have names; here, give sizes with --input")
        return imported
    graph = IMPORTERS[problem.source.suffix.lower()].read_graph(problem.source)
    signature = signatures.graph_signature(graph, problem.dims)
    if not (problem.inputs or problem.cases):
        signatures.refuse_open_sizes(graph, problem.dims, problem.source.name)
    cases = _cases(imported, signature)
    source = _cached_import(problem.source, graph, [array.shape for array in cases[0].inputs], settings)
    return replace(imported, source=source, graph=graph, cases=cases)


def _parameter_file(text: str | os.PathLike[str]) -> ParameterFile:
    scope, _, path = ("", "", os.fspath(text)) if os.path.isfile(text) else os.fspath(text).rpartition("=")
    if not os.path.isfile(path):
        raise TilegaugeError(f"cannot read the parameters in {path}: no such file")
    return ParameterFile(scope, Path(os.path.abspath(path)))


def _cached_import(path: Path, graph: Graph, shapes: Sequence[Sequence[int]], settings: Settings) -> Path:
    releases = [graph.importer_release, find_toolchain().identity]
    key = digest([file_digest(file) for file in (path, *graph.weight_files)], shapes, releases)
    source = make_folder(settings.cache / "imports" / key) / "model.mlirbc"
    proof = source.with_name("digest")
    if not (source.is_file() and proof.is_file() and proof.read_bytes() == file_digest(source).encode()):
        with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
            IMPORTERS[path.suffix.lower()].write_mlir(path, shapes, scratch / source.name, settings.timeout_s)
            os.replace(scratch / source.name, source)
            write_whole(proof, file_digest(source))
    os.utime(source.parent)
    return source


def _cases(imported: Imported, signature: Signature) -> list[Case]:
    """Returns the cases, as yet without their answers."""
    problem = imported.problem
    scalars = frozenset(index for index, type in enumerate(signature.arguments or ()) if signatures.is_scalar(type))
    if imported.given:
        pairs = zip(imported.given, signatures.case_values(signature, imported.given), strict=True)
        return [Case(given.label, tuple(inputs), None, scalars) for given, inputs in pairs]
    inputs = signatures.input_values(signature.arguments, problem.inputs)
    return [Case("given inputs" if problem.inputs or not inputs else "made up inputs", tuple(inputs), None, scalars)]


def file_scenario(imported: Imported, functions: Mapping[str, Signature], runs: bool = True) -> Scenario:
    """With `runs` false it is only compiled, so the inputs need not be known."""
    problem, graph = imported.problem, imported.graph
    try:
        function = signatures.choose_function(list(functions), problem.function)
        signature = imported.functions[FUNCTION] if graph else functions[function]
        cases = imported.cases or (_cases(imported, signature) if runs else [Case("no inputs", (), None)])
        expected = signatures.expected_values(signature.results, problem.expected_outputs)
        fed_back = signatures.fed_back_positions(signature, len(cases[0].inputs), problem.feed_back)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    tolerance = _tolerance(problem, signature, is_imported=bool(graph))
    cases = [replace(case, expected=tuple(map(tolerance.around, expected)) or None) for case in cases]

    inputs = cases[0].inputs
    facts = problem.fields()
    facts["function"] = function
    facts["inputs"] = "given" if problem.inputs or problem.cases or not inputs else "made up"
    facts["checked_against"] = "expected output" if expected else "default build"
    if graph:
        facts["op"] = "model"
        facts["dims"] = _named_sizes(graph, inputs)

    arrays = [*(array for case in cases for array in case.inputs), *expected]
    data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in arrays]
    parameters = [(scope, str(path)) for scope, path in imported.parameters]
    return Scenario(
        _program(imported.source, function, signature, inputs),
        digest(file_digest(imported.source), function, data, problem.rtol, problem.atol, *parameters),
        facts,
        cases.copy,
        tolerance=tolerance,
        framework=graph.framework if graph else None,
        nodes=graph.nodes if graph else None,
        parameters=imported.parameters,
        fed_back=fed_back,
        device_io=problem.device_io,
    )


def _named_sizes(graph: Graph, inputs: Sequence[Array]) -> dict[str, int]:
    pairs = (pair for at, port in enumerate(graph.inputs) for pair in zip(port.sizes, inputs[at].shape, strict=False))
    return {name: size for name, size in pairs if isinstance(name, str) and name}


def _result_types(signature: Signature) -> list[TensorType]:
    declared = filter(None, map(parse_type, signature.results or ()))
    return [TensorType(tuple(size or 0 for size in shape), dtype) for shape, dtype in declared]


def _tolerance(problem: Mlir, signature: Signature, is_imported: bool) -> Tolerance:
    roundoff = max((type.dtype.roundoff for type in _result_types(signature)), default=0.0)
    if is_imported:
        return Tolerance(problem.rtol, problem.atol, roundoff, result_roundoff=roundoff)
    variance = sum(op.calls * op.loops.depth * op.loops.result.dtype.roundoff**2 for op in signature.contractions)
    return Tolerance(problem.rtol, problem.atol, None, reduction_variance=variance, result_roundoff=roundoff)


def _program(source: Path, function: str, signature: Signature, inputs: Sequence[Array]) -> Program:
    largest = max(signature.contractions, key=lambda op: op.calls * op.loops.flops, default=None)
    flops = sum(op.calls * op.loops.flops for op in signature.contractions) or None
    arguments = tuple(TensorType(array.shape, dtype_of(array)) for array in inputs)
    loops, match = (largest.loops, largest.match) if largest else (None, None)
    return Program(source, function, arguments, tuple(_result_types(signature)), loops, flops, match, signature.kernels)


def is_one_kernel(scenario: Scenario) -> bool:
    """A file that holds one contraction of its arguments has nothing to gain from the work on a whole model."""
    program = scenario.program
    return bool(program.kernels == 1 and program.loops and len(program.arguments) > 1 and not scenario.parameters)


def as_model(scenario: Scenario, more_cases: bool) -> Scenario:
    """Gives it the tolerance of a model. One random case can miss a fault, as when it skips a branch."""
    tolerance = replace(scenario.tolerance, model_roundoff=scenario.tolerance.result_roundoff)
    cases = list(scenario.cases())
    if expected := cases[0].expected:
        cases = [replace(cases[0], expected=tuple(tolerance.around(one.values) for one in expected))]
    elif more_cases and scenario.facts["inputs"] == "made up":
        others = [random_arrays(scenario.program.arguments, seed) for seed in range(1, _RANDOM_CASES)]
        cases = [*(replace(cases[0], inputs=inputs) for inputs in others), cases[0]]
    return replace(scenario, cases=cases.copy, tolerance=tolerance, is_model=True)

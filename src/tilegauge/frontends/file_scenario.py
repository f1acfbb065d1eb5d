"""From the user's file to its scenario, in two steps. Between them the compiler or the runtime tells its functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import content_digest, digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.diagnosis import diagnosed
from tilegauge.frontends.formats import IMPORTERS, is_source, needs_import
from tilegauge.frontends.importer import FUNCTION, Graph
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.random_inputs import random_cases
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.frontends.values import NamedInputs, read_cases
from tilegauge.ir.interface import read_interfaces
from tilegauge.ir.ops import Op, UnreadableIr, parse
from tilegauge.ir.origins import own_flops
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType, dtype_of, parse_type
from tilegauge.ir.usage import Usage, read_usage
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import ParameterFile

_KEEP_F64 = "--iree-input-demote-f64-to-f32"


@dataclass(frozen=True)
class Imported:
    """The user's file as IREE takes it."""

    problem: Mlir
    source: Path  # our import, or else the file itself
    given: Sequence[NamedInputs]
    parameters: tuple[ParameterFile, ...]
    declared: Mapping[str, Signature]  # the functions, as far as the file itself tells
    flags: tuple[str, ...]  # that the compiler needs for it
    graph: Graph | None = None
    shapes: Sequence[Sequence[int]] = ()  # of the graph's inputs, as it was imported

    def diagnosed(self, failure: Failure, settings: Settings) -> Failure:
        if not self.graph:
            return failure
        return diagnosed(failure, self.problem.source, self.shapes, self.graph.nodes, settings)


def import_file(problem: Mlir, settings: Settings) -> Imported:
    given, parameters, path = read_cases(problem.cases), tuple(map(_parameter_file, problem.parameters)), problem.source
    if not needs_import(path):
        if problem.dims:
            raise TilegaugeError("--dim is for ONNX models, whose sizes have names; here, give sizes with --input")
        declared = _declared_in(path) if is_source(path) else {}
        return Imported(problem, path, given, parameters, declared, _flags(declared.values(), settings))
    graph = IMPORTERS[path.suffix.lower()].read_graph(path)
    signature = signatures.graph_signature(graph, problem.dims)
    imported = Imported(problem, path, given, parameters, {FUNCTION: signature}, _flags([signature], settings), graph)
    if cases := _given_cases(imported, signature):
        shapes = [array.shape for array in cases[0].inputs]
    else:
        signatures.refuse_open_sizes(graph, problem.dims, path.name)
        shapes = [type.shape for type in signatures.fixed_types(signature.arguments)]
    return replace(imported, source=_cached_import(path, graph, shapes, settings), shapes=shapes)


def _declared_in(source: Path) -> dict[str, Signature]:
    """A compiled module from PyTorch declares nothing, and keeps no trace of an argument that it never reads."""
    try:
        interfaces = read_interfaces(parse(source))
    except UnreadableIr:
        return {}  # the compiler has the last word, and says more
    return {name: Signature(interface.arguments, interface.results) for name, interface in interfaces.items()}


def _flags(functions: Iterable[Signature], settings: Settings) -> tuple[str, ...]:
    """Left alone, IREE computes f64 in f32, and changes the function's signature to match."""
    types = [type for function in functions for type in (*(function.arguments or ()), *(function.results or ()))]
    is_chosen = any(flag.startswith(_KEEP_F64) for flag in settings.compile_flags)
    has_f64 = any("f64" in type and not signatures.is_scalar(type) for type in types)
    return (f"{_KEEP_F64}=false",) if has_f64 and not is_chosen else ()


def _parameter_file(text: str | os.PathLike[str]) -> ParameterFile:
    scope, _, path = ("", "", os.fspath(text)) if os.path.isfile(text) else os.fspath(text).rpartition("=")
    if not os.path.isfile(path):
        raise TilegaugeError(f"cannot read the parameters in {path}: no such file")
    return ParameterFile(scope, Path(os.path.abspath(path)))


def _cached_import(path: Path, graph: Graph, shapes: Sequence[Sequence[int]], settings: Settings) -> Path:
    releases = [graph.importer_release, find_toolchain().identity]
    files = [path, *(file for _, file in graph.framework.weights)]
    key = digest(list(map(file_digest, files)), shapes, releases)
    source = make_folder(settings.cache / "imports" / key) / "model.mlirbc"
    proof = source.with_name("digest")
    if not (source.is_file() and proof.is_file() and proof.read_bytes() == file_digest(source).encode()):
        with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
            IMPORTERS[path.suffix.lower()].write_mlir(path, shapes, scratch / source.name, settings.timeout_s)
            os.replace(scratch / source.name, source)
            write_whole(proof, file_digest(source))
    os.utime(source.parent)
    return source


def _given_cases(imported: Imported, signature: Signature) -> list[Case]:
    """Returns the cases that the user gave, as yet without their answers."""
    if imported.given:
        pairs = zip(imported.given, signatures.case_values(signature, imported.given), strict=True)
        return [Case(given.label, tuple(inputs), None) for given, inputs in pairs]
    if imported.problem.inputs or signature.arguments == ():
        return [
            Case("given inputs", tuple(signatures.input_values(signature.arguments, imported.problem.inputs)), None)
        ]
    return []


def _signature(imported: Imported, functions: Mapping[str, Signature], function: str) -> Signature:
    """What the compiler says of the function comes first, since its flags may change the types."""
    compiled, declared = functions[function], imported.declared.get(function.removesuffix("$async"))
    if imported.graph:
        return imported.declared[FUNCTION]
    if compiled.arguments is None and declared:
        return replace(compiled, arguments=declared.arguments, results=declared.results)
    return compiled


def file_scenario(
    imported: Imported, functions: Mapping[str, Signature], linalg: Op | None, runs: bool = True
) -> Scenario:
    """`linalg` is the source at the `abi` phase, if that is at hand. With `runs` false, inputs need not be known."""
    problem, graph = imported.problem, imported.graph
    try:
        function = signatures.choose_function(list(functions), problem.function)
        signature, usage = _signature(imported, functions, function), read_usage(linalg, function) if linalg else None
        given = _given_cases(imported, signature) if runs else [Case("no inputs", (), None)]
        cases = given or random_cases(signatures.fixed_types(signature.arguments), usage)
        expected = signatures.expected_values(signature.results, problem.expected_outputs)
        fed_back = signatures.fed_back_positions(signature, len(cases[0].inputs), problem.feed_back)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    tolerance, inputs = _tolerance(problem, signature, usage, is_imported=bool(graph)), cases[-1].inputs
    scalars = frozenset(at for at, type in enumerate(signature.arguments or ()) if signatures.is_scalar(type))
    answer = tuple(map(tolerance.around, expected)) or None
    cases = [replace(case, expected=answer, scalars=scalars) for case in (cases[-1:] if expected else cases)]

    facts = problem.fields()
    facts["function"] = function
    facts["inputs"] = "given" if problem.inputs or problem.cases or not inputs else "made up"
    facts["checked_against"] = "expected output" if expected else "default build"
    if graph:
        facts["op"] = "model"
        facts["dims"] = _named_sizes(graph, inputs)
    arrays = [*(array for case in cases for array in case.inputs), *expected]
    data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in arrays]
    parameters = [(scope, content_digest(path)) for scope, path in imported.parameters]
    return Scenario(
        replace(_program(imported.source, function, signature, inputs, usage), flags=imported.flags),
        digest(content_digest(imported.source), function, data, problem.rtol, problem.atol, *parameters),
        facts,
        cases.copy,
        tolerance=tolerance,
        usage=usage,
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


def _tolerance(problem: Mlir, signature: Signature, usage: Usage | None, is_imported: bool) -> Tolerance:
    roundoff = max([usage.roundoff if usage else 0.0, *(type.dtype.roundoff for type in _result_types(signature))])
    tolerance = Tolerance(problem.rtol, problem.atol, roundoff, is_quantized=bool(usage and usage.is_quantized))
    if is_imported:
        return tolerance
    variance = sum(op.calls * op.loops.depth * op.loops.result.dtype.roundoff**2 for op in signature.contractions)
    return replace(tolerance, is_model=False, reduction_variance=variance)


def _program(
    source: Path, function: str, signature: Signature, inputs: Sequence[Array], usage: Usage | None
) -> Program:
    dilutions = usage.dilutions if usage else {}
    largest = max(signature.contractions, key=lambda op: op.calls * op.loops.flops, default=None)
    flops = sum(op.calls * own_flops(op.loops.flops, op.places, dilutions) for op in signature.contractions) or None
    arguments = tuple(TensorType(array.shape, dtype_of(array)) for array in inputs)
    loops, match = (largest.loops, largest.match) if largest else (None, None)
    return Program(source, function, arguments, tuple(_result_types(signature)), loops, flops, match, signature.kernels)


def is_one_kernel(scenario: Scenario) -> bool:
    """A file that holds one contraction of its arguments has nothing to gain from the work on a whole model."""
    program = scenario.program
    return bool(program.kernels == 1 and program.loops and len(program.arguments) > 1 and not scenario.parameters)


def as_model(scenario: Scenario) -> Scenario:
    tolerance, cases = replace(scenario.tolerance, is_model=True), list(scenario.cases())
    if expected := cases[0].expected:
        cases = [replace(cases[0], expected=tuple(tolerance.around(one.values) for one in expected))]
    return replace(scenario, cases=cases.copy, tolerance=tolerance, is_model=True)

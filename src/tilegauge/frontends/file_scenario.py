"""From the user's file to its scenario, in two steps. Between them the compiler or the runtime tells its functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.outline import Signature
from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.pace import MODEL
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.delivered import open_delivery
from tilegauge.frontends.diagnosis import diagnosed
from tilegauge.frontends.dumps import runnable_source
from tilegauge.frontends.edges import Traits, edge_cases
from tilegauge.frontends.folder_model import framework_of
from tilegauge.frontends.formats import IMPORTERS, is_source, needs_import
from tilegauge.frontends.import_cache import cached_import
from tilegauge.frontends.importer import FUNCTION, Graph, Sizes
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.open_sizes import (
    Axis,
    dims_by_case,
    listed,
    open_axes,
    resized,
    shapes_of,
    spelled_dims,
    with_dims,
    with_names,
)
from tilegauge.frontends.random_inputs import random_cases
from tilegauge.frontends.scenario import Scenario, in_bf16
from tilegauge.frontends.tflite_signatures import with_one_signature
from tilegauge.frontends.tolerance import LOOSEST_NORM, Tolerance
from tilegauge.frontends.values import NamedInputs, read_cases
from tilegauge.ir.ops import Op, UnreadableIr
from tilegauge.ir.program import Program
from tilegauge.ir.reading.interface import has_variables, read_interfaces
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.reading.open_shapes import Shapes
from tilegauge.ir.reading.origins import own_flops
from tilegauge.ir.reading.usage import Usage, read_usage
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import TensorType, dtype_of, parse_type
from tilegauge.runtime.backend import ParameterFile

_COPIES_TO_RUN, COPIES_TO_TUNE = 3, 5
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
    shapes: Sequence[Sizes] = ()  # of the graph's inputs, as it was imported
    cases: Sequence[Shapes] = ()  # the shapes of the graph's inputs in each that is timed
    open_axes: Sequence[Axis] = ()
    decoder: Decoder | None = None
    weights: Path | None = None  # the parameter file that the import made

    def diagnosed(self, failure: Failure, settings: Settings) -> Failure:
        if not self.graph or self.graph.nodes is None or self.problem.is_delivered:
            return failure
        return diagnosed(failure, self.problem.source, self.shapes, self.graph.nodes, settings)


def import_file(problem: Mlir, settings: Settings, copies: int = _COPIES_TO_RUN) -> Imported:
    """`copies` is the memory that the caller will need, in times the size of a model's weights."""
    given, parameters, path = read_cases(problem.cases), tuple(map(_parameter_file, problem.parameters)), problem.source
    if problem.is_delivered:
        return _delivered(Imported(problem, path, given, parameters, {}, ()), settings)
    if not needs_import(path):
        if problem.dims:
            raise TilegaugeError("--dim is for a framework's model, whose sizes have names; here, use --input")
        declared = {}
        if is_source(path):
            path = runnable_source(problem, settings)
            declared = _declared_in(path)
        return Imported(problem, path, given, parameters, declared, _flags(declared.values(), settings.compile_flags))
    _refuse_too_large([path], copies)
    problem, path = with_one_signature(problem, settings)
    graph = IMPORTERS[path.suffix.lower()].read_graph(path)
    _refuse_too_large([path, *graph.weight_files], copies)
    imported = _with_sizes(Imported(problem, path, given, parameters, {}, (), graph), graph)
    source = cached_import(path, graph, imported.shapes, settings)
    imported = replace(imported, source=source, flags=_flags(imported.declared.values(), settings.compile_flags))
    if (weights := source.with_name(WEIGHTS_FILE)).exists():
        return replace(imported, weights=weights, parameters=(*parameters, ParameterFile(WEIGHTS_SCOPE, weights)))
    return imported


def _delivered(imported: Imported, settings: Settings) -> Imported:
    """A delivered folder's module or source has the names and the sizes that it was tuned with."""
    problem, delivered = imported.problem, open_delivery(imported.source.parent)
    manifest, weights = delivered.manifest, delivered.folder / WEIGHTS_FILE
    files = [ParameterFile(scope, delivered.folder / path) for scope, path in manifest.parameters]
    if is_source(imported.source) and weights.is_file():
        imported, files = replace(imported, weights=weights), [*files, ParameterFile(WEIGHTS_SCOPE, weights)]
    dims = problem.dims or ({} if problem.cases or problem.inputs else manifest.dims)
    problem = replace(problem, dims=dims, function=problem.function or manifest.function)
    imported = replace(imported, problem=problem, parameters=imported.parameters or tuple(dict.fromkeys(files)))
    framework = framework_of(delivered, settings) if settings.peer else None
    if manifest.graph:
        graph = replace(manifest.graph, framework=framework)
        imported = _with_sizes(replace(imported, graph=graph), graph)
        imported = replace(imported, declared={**imported.declared, manifest.function: imported.declared[FUNCTION]})
    else:
        imported = replace(imported, declared=_declared_in(delivered.source))
    return replace(imported, flags=_flags(imported.declared.values(), ()))


def _refuse_too_large(files: Sequence[Path], copies: int) -> None:
    size_bytes, usable = sum(file.stat().st_size for file in files), usable_memory_bytes()
    if copies * size_bytes > usable:
        sizes = f"about {format_bytes(copies * size_bytes)} of memory, and {format_bytes(usable)} is free"
        raise TilegaugeError(f"{files[0].name} has {format_bytes(size_bytes)} of weights, for which this needs {sizes}")


def _with_sizes(imported: Imported, graph: Graph) -> Imported:
    """Works out the shapes of the cases, and which sizes stay open."""
    problem, dims = imported.problem, imported.problem.dims
    dims_by_case(graph, dims)
    if not imported.given and not problem.inputs:
        dims = {**graph.default_dims, **dims}
    fixed = {name: size for name, size in dims.items() if not isinstance(size, Sequence)}
    signature = signatures.graph_signature(graph, fixed)
    try:
        fed_back = signatures.fed_back_positions(signature, len(graph.inputs), problem.feed_back)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    decoder, cases = Decoder.of(graph, fed_back), [case.shapes for case in _given_cases(imported, signature)]
    if decoder and (not cases or listed(dims).keys() & decoder.lengths):
        dims = decoder.completed_dims(dims)
    if not cases or listed(dims):
        like = cases[0] if cases else None
        wanted = (shapes_of(graph, own, problem.source.name, like) for own in dims_by_case(graph, dims))
        cases += [shapes for shapes in wanted if shapes not in cases]
    is_fed_back = decoder and set(decoder.cache) & set(fed_back)
    axes = open_axes(graph, cases, [*listed(dims), *(decoder.lengths if decoder and is_fed_back else ())])
    if decoder and not {decoder.past, decoder.total or decoder.past} <= {axis.name for axis in axes}:
        decoder = None
    imported = replace(imported, declared={FUNCTION: signature}, shapes=with_names(cases[0], axes))
    return replace(imported, cases=cases, open_axes=axes, decoder=decoder)


def _declared_in(source: Path) -> dict[str, Signature]:
    """A compiled module from PyTorch declares nothing, and keeps no trace of an argument that it never reads."""
    try:
        interfaces = read_interfaces(parse_foreign(source))
    except UnreadableIr:
        return {}  # the compiler has the last word, and says more
    return {name: Signature(interface.arguments, interface.results) for name, interface in interfaces.items()}


def _flags(functions: Iterable[Signature], given: Sequence[str]) -> tuple[str, ...]:
    """Left alone, IREE computes f64 in f32, and changes the function's signature to match."""
    types = [type for function in functions for type in (*(function.arguments or ()), *(function.results or ()))]
    is_chosen = any(flag.startswith(_KEEP_F64) for flag in given)
    has_f64 = any("f64" in type and not signatures.is_scalar(type) for type in types)
    return (f"{_KEEP_F64}=false",) if has_f64 and not is_chosen else ()


def _parameter_file(text: str | os.PathLike[str]) -> ParameterFile:
    scope, _, path = ("", "", os.fspath(text)) if os.path.isfile(text) else os.fspath(text).rpartition("=")
    if not os.path.isfile(path):
        raise TilegaugeError(f"cannot read the parameters in {path}: no such file")
    return ParameterFile(scope, Path(os.path.abspath(path)))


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
        cases = _cases(imported, signature, given, usage)
        axes = imported.open_axes if graph else _open_axes(signature, cases)
        cases = [with_dims(case, axes) for case in cases]
        cases = [replace(case, name=case.name or spelled_dims(case)) for case in cases]
        expected = signatures.expected_values(signature.results, problem.expected_outputs)
        fed_back = signatures.fed_back_positions(signature, len(cases[0].inputs), problem.feed_back)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    tolerance, inputs = _tolerance(problem, signature, usage, is_imported=bool(graph)), cases[-1].inputs
    scalars = frozenset(at for at, type in enumerate(signature.arguments or ()) if signatures.is_scalar(type))
    answer = tuple(map(tolerance.around, expected)) or None
    cases = [
        replace(case, expected=answer, scalars=scalars) for case in (given[:1] or cases[-1:] if expected else cases)
    ]
    if linalg and usage and not (expected or problem.inputs or tolerance.is_given):
        cases = [*cases[:-1], *_edge_cases(imported, cases, usage, linalg), cases[-1]]

    facts = problem.fields()
    facts["function"] = function
    facts["inputs"] = "given" if problem.inputs or problem.cases or not inputs else "made up"
    facts["checked_against"] = "expected output" if expected else "default build"
    if graph:
        facts["op"] = "model"
        named = _named_sizes(graph, inputs)
        facts["dims"] = {name: size for name, size in named.items() if all(name != axis.name for axis in axes)}
    timed = tuple(case.shapes for case in cases if not case.only_checks)
    if axes:
        facts["open_dims"] = {axis.name: list(axis.values(timed)) for axis in axes}
    program = _program(imported.source, function, signature, inputs, usage)
    decoder = imported.decoder
    arrays = [*(array for case in cases for array in case.inputs), *expected]
    data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in arrays]
    parameters = [(scope, content_digest(path)) for scope, path in imported.parameters]
    scenario = Scenario(
        replace(program, flags=imported.flags, timed_shapes=timed if axes else (), weights_file=imported.weights),
        digest(content_digest(imported.source), function, data, problem.rtol, problem.atol, *parameters),
        facts,
        cases.copy,
        tolerance=tolerance,
        usage=usage,
        framework=graph.framework if graph else None,
        nodes=graph.nodes if graph else None,
        parameters=imported.parameters,
        fed_back=tuple(pair for pair in fed_back if not decoder or pair not in decoder.cache),
        open_axes=tuple(axes),
        decoder=decoder,
        device_io=problem.device_io,
        signature=signature,
        changed_inputs=graph.changed_inputs if graph else (),
        has_state=graph.has_state if graph else bool(linalg and has_variables(linalg)),
    )
    return in_bf16(scenario) if problem.in_bf16 else scenario


def _cases(imported: Imported, signature: Signature, given: Sequence[Case], usage: Usage | None) -> list[Case]:
    """Adds a case for each of the sizes that no given one has. Only the last of random ones has every kind."""
    if given:
        missing = [shapes for shapes in imported.cases if all(shapes != case.shapes for case in given)]
        made = [resized(given, shapes) for shapes in missing]
    elif imported.graph:
        made = []
        for shapes in imported.cases:
            kinds = random_cases(signatures.fixed_types(signature.arguments, shapes), usage)
            timed = replace(kinds[-1], name="") if imported.open_axes else kinds[-1]
            made += [*(kinds[:-1] if shapes == imported.cases[-1] else ()), timed]
    else:
        made = random_cases(signatures.fixed_types(signature.arguments), usage)
    return [*given, *(map(imported.decoder.in_order, made) if imported.decoder else made)]


def _edge_cases(imported: Imported, cases: Sequence[Case], usage: Usage, linalg: Op) -> list[Case]:
    """Only a model's own framework says what is right at its edges."""
    graph, decoder = imported.graph, imported.decoder
    if not (graph and graph.framework):
        return []
    traits = Traits.of([node.op for node in (graph.nodes or {}).values()], linalg)
    edges = edge_cases([case for case in cases if not case.only_checks], usage, traits, is_random=not imported.given)
    return [decoder.in_order(case) for case in edges] if decoder else edges


def _open_axes(signature: Signature, cases: Sequence[Case]) -> list[Axis]:
    """Returns those that a function declares open, or that differ between the cases."""
    known, declared = [case.shapes for case in cases], [parse_type(type) for type in signature.arguments or ()]
    axes = (Axis(at, n, f"{at}:{n}") for at, shape in enumerate(known[0]) for n in range(len(shape)))
    marked = {(at, n) for at, type in enumerate(declared) if type for n, size in enumerate(type[0]) if size is None}
    return [axis for axis in axes if axis[:2] in marked or len(set(axis.values(known))) > 1]


def _named_sizes(graph: Graph, inputs: Sequence[Array]) -> dict[str, int]:
    pairs = (pair for at, port in enumerate(graph.inputs) for pair in zip(port.sizes, inputs[at].shape, strict=False))
    return {name: size for name, size in pairs if isinstance(name, str) and name}


def _result_types(signature: Signature) -> list[TensorType]:
    declared = filter(None, map(parse_type, signature.results or ()))
    return [TensorType(tuple(size or 0 for size in shape), dtype) for shape, dtype in declared]


def _tolerance(problem: Mlir, signature: Signature, usage: Usage | None, is_imported: bool) -> Tolerance:
    roundoff = max([usage.roundoff if usage else 0.0, *(type.dtype.roundoff for type in _result_types(signature))])
    tolerance = Tolerance(problem.rtol, problem.atol, roundoff, is_quantized=bool(usage and usage.is_quantized))
    if usage and usage.may_round:
        # Only one side may round the activations to bytes, which moves a deep model by a few percent.
        tolerance = replace(tolerance, is_quantized=True, norm=LOOSEST_NORM)
    if is_imported:
        return tolerance
    variance = sum(
        op.calls * fixed(op.loops.depth) * op.loops.result.dtype.roundoff**2 for op in signature.contractions
    )
    return replace(tolerance, has_model_bound=False, reduction_variance=variance)


def _program(
    source: Path, function: str, signature: Signature, inputs: Sequence[Array], usage: Usage | None
) -> Program:
    dilutions = usage.dilutions if usage else {}
    largest = max(signature.contractions, key=lambda op: op.calls * fixed(op.loops.flops), default=None)
    flops = (
        sum(op.calls * own_flops(fixed(op.loops.flops), op.places, dilutions) for op in signature.contractions) or None
    )
    arguments = tuple(TensorType(array.shape, dtype_of(array)) for array in inputs)
    loops, match = (largest.loops, largest.match) if largest else (None, None)
    return Program(source, function, arguments, tuple(_result_types(signature)), loops, flops, match, signature.kernels)


def is_one_kernel(scenario: Scenario) -> bool:
    """A file that holds one contraction of its arguments has nothing to gain from the work on a whole model."""
    program = scenario.program
    return bool(program.kernels == 1 and program.loops and len(program.arguments) > 1 and not scenario.parameters)


def as_model(scenario: Scenario) -> Scenario:
    tolerance, cases = replace(scenario.tolerance, has_model_bound=True), list(scenario.cases())
    if expected := cases[0].expected:
        cases = [replace(cases[0], expected=tuple(tolerance.around(one.values) for one in expected))]
    return replace(scenario, cases=cases.copy, tolerance=tolerance, pace=MODEL)

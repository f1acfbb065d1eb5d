"""The user's file as IREE takes it: imported if it needs that, and with the sizes and flags that its cases need."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.outline import Signature
from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.delivered import open_delivery
from tilegauge.frontends.diagnosis import diagnosed
from tilegauge.frontends.dumps import runnable_source
from tilegauge.frontends.folder_model import framework_of
from tilegauge.frontends.formats import IMPORTERS, is_source, needs_import
from tilegauge.frontends.import_cache import cached_import, import_started
from tilegauge.frontends.importer import FUNCTION, Graph, Pins, Sizes
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.open_sizes import (
    Axis,
    dims_by_case,
    listed,
    open_axes,
    shapes_of,
    with_names,
)
from tilegauge.frontends.tflite_signatures import with_one_signature
from tilegauge.frontends.values import NamedInputs, read_cases
from tilegauge.ir.ops import UnreadableIr
from tilegauge.ir.reading.interface import read_interfaces
from tilegauge.ir.reading.nesting import parse_foreign
from tilegauge.ir.reading.open_shapes import Shapes
from tilegauge.runtime.backend import ParameterFile

_COPIES_TO_RUN, COPIES_TO_TUNE = 3, 5
_KEEP_F64 = "--iree-input-demote-f64-to-f32"


@dataclass(frozen=True)
class Imported:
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

    def given_cases(self, signature: Signature) -> list[Case]:
        """Returns the cases that the user gave, as yet without their answers."""
        if self.given:
            pairs = zip(self.given, signatures.case_values(signature, self.given), strict=True)
            return [Case(given.label, tuple(inputs), None) for given, inputs in pairs]
        if self.problem.inputs or signature.arguments == ():
            values = signatures.input_values(signature.arguments, self.problem.inputs)
            return [Case("given inputs", tuple(values), None)]
        return []

    def diagnosed(self, failure: Failure, settings: Settings) -> Failure:
        if not self.graph or self.graph.nodes is None or self.problem.is_delivered:
            return failure
        return diagnosed(failure, self.problem.source, self.source, self.shapes, self.graph.nodes, settings)


def import_file(problem: Mlir, settings: Settings, copies: int = _COPIES_TO_RUN, in_place: bool = True) -> Imported:
    """`copies` is the memory that the caller will need, in times the size of a model's weights.

    Without `in_place` a decoder's ops stay in its main function, for a caller that edits them.
    """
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
    with import_started(path, settings):
        graph = IMPORTERS[path.suffix.lower()].read_graph(path)
        _refuse_too_large([path, *graph.weight_files], copies)
        imported = _with_sizes(Imported(problem, path, given, parameters, {}, (), graph), graph)
        graph = replace(graph, pins=_pins(imported, graph))
        imported = replace(imported, graph=graph)
        decoder = imported.decoder if in_place and settings.on_cpu else None
        source = cached_import(path, graph, imported.shapes, settings, decoder.growth if decoder else None)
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
    decoder, cases = Decoder.of(graph, fed_back), [case.shapes for case in imported.given_cases(signature)]
    if decoder and (not cases or listed(dims).keys() & decoder.lengths):
        dims = decoder.completed_dims(dims)
    if not cases or listed(dims):
        like = cases[0] if cases else None
        wanted = (shapes_of(graph, own, problem.source.name, like) for own in dims_by_case(graph, dims))
        cases += [shapes for shapes in wanted if shapes not in cases]
    # A folder's decoder has its lengths open already, however few the cases are.
    grows = decoder and (problem.is_delivered or set(decoder.cache) & set(fed_back))
    axes = open_axes(graph, cases, [*listed(dims), *(decoder.lengths if decoder and grows else ())])
    if decoder and not {decoder.past, decoder.total or decoder.past} <= {axis.name for axis in axes}:
        decoder = None
    imported = replace(imported, declared={FUNCTION: signature}, shapes=with_names(cases[0], axes))
    return replace(imported, cases=cases, open_axes=axes, decoder=decoder)


def _pins(imported: Imported, graph: Graph) -> Pins:
    """Returns the values that all the given cases share, of the inputs that serve as attributes."""
    cases = imported.given_cases(imported.declared[FUNCTION]) if graph.attribute_inputs else []
    pins = {}
    for at in graph.attribute_inputs if cases else ():
        first, *others = (case.inputs[at].tolist() for case in cases)
        if all(other == first for other in others):
            pins[graph.inputs[at].name] = first
    return pins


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

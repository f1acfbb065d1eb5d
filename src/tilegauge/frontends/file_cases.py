"""The calls that are made of a file's function: those that the user gave, and those that we make up."""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Case
from tilegauge.frontends import signature as signatures
from tilegauge.frontends.edges import Traits, edge_cases
from tilegauge.frontends.imported import Imported
from tilegauge.frontends.open_sizes import (
    Axis,
    resized,
    spelled_dims,
    with_dims,
)
from tilegauge.frontends.random_inputs import random_cases
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.usage import Usage
from tilegauge.ir.types import parse_type


def ordinary_cases(
    imported: Imported, signature: Signature, given: Sequence[Case], usage: Usage | None
) -> tuple[list[Case], Sequence[Axis]]:
    """Returns the cases, each named for its sizes unless it has a name, and the axes whose sizes are open."""
    cases = _completed(imported, signature, given, usage)
    axes = imported.open_axes if imported.graph else _open_axes(signature, cases)
    cases = [with_dims(case, axes) for case in cases]
    return [replace(case, name=case.name or spelled_dims(case)) for case in cases], axes


def _completed(imported: Imported, signature: Signature, given: Sequence[Case], usage: Usage | None) -> list[Case]:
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


def cases_at_the_edges(imported: Imported, cases: Sequence[Case], usage: Usage, linalg: Op) -> list[Case]:
    """Only a model's own framework says what is right at its edges."""
    graph, decoder = imported.graph, imported.decoder
    if not (graph and graph.framework):
        return []
    traits = Traits.of([node.op for node in (graph.nodes or {}).values()], linalg)
    edges = edge_cases([case for case in cases if not case.only_checks], usage, traits, is_random=not imported.given)
    edges = [_with_attributes_of(cases[0], case, graph.attribute_inputs) for case in edges]
    return [decoder.in_order(case) for case in edges] if decoder else edges


def _with_attributes_of(given: Case, case: Case, positions: Sequence[int]) -> Case:
    return replace(case, inputs=tuple(given.inputs[at] if at in positions else x for at, x in enumerate(case.inputs)))


def _open_axes(signature: Signature, cases: Sequence[Case]) -> list[Axis]:
    """Returns the axes that a function declares open, or that differ between the cases."""
    known, declared = [case.shapes for case in cases], [parse_type(type) for type in signature.arguments or ()]
    axes = (Axis(at, n, f"{at}:{n}") for at, shape in enumerate(known[0]) for n in range(len(shape)))
    marked = {(at, n) for at, type in enumerate(declared) if type for n, size in enumerate(type[0]) if size is None}
    return [axis for axis in axes if axis[:2] in marked or len(set(axis.values(known))) > 1]

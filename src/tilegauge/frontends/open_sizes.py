"""Which sizes of a model's inputs stay open, and the cases that give them values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np

from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.frontends.importer import Graph, Sizes
from tilegauge.ir.reading.open_shapes import Shapes

Dims: TypeAlias = Mapping[str, int | Sequence[int]]  # as the user gives them


class Axis(NamedTuple):
    """An axis of an input whose size is open. Several may have the same name."""

    argument: int
    number: int
    name: str

    def values(self, cases: Sequence[Shapes]) -> tuple[int, ...]:
        return tuple(shapes[self.argument][self.number] for shapes in cases)


def listed(dims: Dims) -> dict[str, list[int]]:
    return {name: list(sizes) for name, sizes in dims.items() if isinstance(sizes, Sequence)}


def dims_by_case(graph: Graph, dims: Dims) -> list[dict[str, int]]:
    """The first case takes the first value of each list, and so on."""
    names = sorted({size for port in graph.inputs for size in port.sizes if isinstance(size, str) and size})
    if unknown := sorted(set(dims) - set(names)):
        known = f"its open sizes are: {', '.join(names) or 'none'}{suggestion(unknown[0], names)}"
        raise TilegaugeError(f"the model has no size named {unknown[0]!r}; {known}")
    lists = {name: sizes if isinstance(sizes, Sequence) else [sizes] for name, sizes in dims.items()}
    for name, sizes in lists.items():
        if not sizes or not all(isinstance(size, Integral) and size >= 0 for size in sizes):
            raise TilegaugeError(f"the size {name} must be a whole number from 0, or a list of such")
    count = max(map(len, lists.values()), default=1)
    if short := [name for name, sizes in lists.items() if len(sizes) not in (1, count)]:
        raise TilegaugeError(f"--dim lists go together, a case for each place: {short[0]} needs {count} values, or one")
    cases = (tuple((name, int(sizes[at % len(sizes)])) for name, sizes in lists.items()) for at in range(count))
    return list(map(dict, dict.fromkeys(cases)))


def shapes_of(graph: Graph, dims: Mapping[str, int], file_name: str, like: Shapes | None = None) -> Shapes:
    """Returns the inputs' shapes. A size that `dims` does not name is as in `like`."""
    unset = [size for port in graph.inputs for size in port.sizes if isinstance(size, str) and size not in dims]
    if "" in unset and not like:
        raise TilegaugeError(f"{file_name} leaves sizes open; give each input with --input, or all with --case")
    if unset and not like:
        flags = " ".join(f"--dim {name}=N" for name in dict.fromkeys(unset))
        raise TilegaugeError(f"{file_name} leaves sizes open; add {flags}, or give inputs with --case")

    def size(argument: int, axis: int, declared: int | str) -> int:
        if isinstance(declared, int):
            return declared
        return like[argument][axis] if like and declared not in dims else dims[declared]

    return tuple(tuple(size(at, *one) for one in enumerate(port.sizes)) for at, port in enumerate(graph.inputs))


def open_axes(graph: Graph, cases: Sequence[Shapes], names: Collection[str]) -> list[Axis]:
    """Returns the axes whose size differs between the cases, or has one of the names."""
    axes: list[Axis] = []
    values: dict[str, tuple[int, ...]] = {}
    for at, port in enumerate(graph.inputs):
        for number, declared in enumerate(port.sizes):
            axis = Axis(at, number, str(declared))
            own = axis.values(cases)
            if isinstance(declared, str) and (len(set(own)) > 1 or declared in names):
                # Exporters may give one name to sizes that differ.
                has_name = declared and values.setdefault(declared, own) == own
                axes.append(axis if has_name else axis._replace(name=f"{port.name}:{number}"))
    return axes


def with_names(shapes: Shapes, axes: Sequence[Axis]) -> list[Sizes]:
    names = {(axis.argument, axis.number): axis.name for axis in axes}
    return [[names.get((at, axis), size) for axis, size in enumerate(shape)] for at, shape in enumerate(shapes)]


def with_values(shapes: Shapes, values: Mapping[Axis, int]) -> Shapes:
    sizes = {(axis.argument, axis.number): size for axis, size in values.items()}
    return tuple(tuple(sizes.get((at, n), size) for n, size in enumerate(shape)) for at, shape in enumerate(shapes))


def with_dims(case: Case, axes: Sequence[Axis]) -> Case:
    dims = {axis.name: case.inputs[axis.argument].shape[axis.number] for axis in axes}
    return replace(case, dims=tuple(dims.items()))


def spelled_dims(case: Case) -> str:
    return ", ".join(f"{name}={size}" for name, size in case.dims)


def resized(cases: Sequence[Case], shapes: Shapes) -> Case:
    """Returns a case of other sizes, without a name. Each input is the largest of the cases', cut off or repeated."""

    def fitted(array: Array, shape: tuple[int, ...]) -> Array:
        if not array.size:
            return np.zeros(shape, array.dtype)
        for axis, size in enumerate(shape):
            array = array.take(np.arange(size), axis, mode="wrap")
        return array

    largest = (max(arrays, key=np.size) for arrays in zip(*(case.inputs for case in cases), strict=True))
    return Case("", tuple(map(fitted, largest, shapes)), None, cases[0].scalars)

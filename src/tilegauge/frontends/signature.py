"""Inputs and expected outputs for a function that the user brings, from the types that it declares."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError, TilegaugeWarning, suggestion
from tilegauge.frontends.importer import Graph, Port
from tilegauge.frontends.values import NamedInputs, as_input, parse_value, positional_names
from tilegauge.ir.types import DType, Shape, TensorType, dtype_of, parse_type


def is_scalar(type: str) -> bool:
    return not type.startswith(("tensor<", "!"))


def _value(value: Any, type: str | None) -> Array:
    declared = parse_type(type) if type else None
    if isinstance(value, str):
        return np.asarray(parse_value(value, declared and declared[1]), order="C")
    return as_input(np.asarray(value), "a value")


def input_values(types: Sequence[str] | None, given: Sequence[Any]) -> list[Array]:
    """Returns the given values, checked against the types if those are known."""
    if types is None:
        return [_value(value, None) for value in given]
    if len(given) != len(types):
        raise TilegaugeError(f"it takes {len(types)} inputs ({', '.join(types)}), and --input gives {len(given)}")
    return [_checked(f"input {index}", type, _value(given[index], type)) for index, type in enumerate(types)]


def fixed_types(types: Sequence[str] | None, shapes: Sequence[Shape] = ()) -> list[TensorType]:
    """Returns the types that random inputs must have. `shapes` take the place of the declared ones."""
    if types is None:
        raise TilegaugeError("the module does not declare its arguments; give each, as in --input 1x128xi64=1")
    tensors = []
    for index, type in enumerate(types):
        shape, dtype = _declared(f"input {index}", type)
        shape = shapes[index] if shapes else shape
        if None in shape:
            raise TilegaugeError(f"input {index} is {type}; give its size with --input, such as --input=8x4xf32=1")
        tensors.append(TensorType(tuple(size or 0 for size in shape), dtype))
    return tensors


def _declared(label: str, type: str) -> tuple[Shape, DType]:
    if not (declared := parse_type(type)):
        raise TilegaugeError(f"{label} has the type {type}, which is not supported")
    return declared


def _shapes_agree(ours: Shape, theirs: Shape) -> bool:
    return len(ours) == len(theirs) and all(None in (a, b) or a == b for a, b in zip(ours, theirs, strict=True))


def _described(array: Array) -> str:
    return f"{array.dtype.name} of shape {list(array.shape)}"


def _checked(label: str, type: str, array: Array) -> Array:
    shape, dtype = _declared(label, type)
    if is_scalar(type) and array.ndim == 0:
        return array.astype(dtype.numpy)
    given = dtype_of(array)
    # MLIR's integers have no sign, so either kind of the right width will do.
    is_same = given == dtype or (given.bits == dtype.bits and not given.roundoff and not dtype.roundoff)
    if not _shapes_agree(shape, array.shape) or not (is_same or _converts(array, dtype)):
        raise TilegaugeError(f"{label} must be {type}, and is {_described(array)}")
    if is_same:
        return array.view(dtype.numpy)
    warnings.warn(f"{label} is {array.dtype.name}, and was converted to {dtype.numpy_name}", TilegaugeWarning, 2)
    return array.astype(dtype.numpy)


def _converts(array: Array, dtype: DType) -> bool:
    """Says whether the array becomes that type with no loss but for the rounding of floats."""
    given = dtype_of(array)
    if (given.is_float, given.is_complex) != (dtype.is_float, dtype.is_complex):
        return False
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    if dtype.roundoff:
        return np.array_equal(np.isfinite(converted), np.isfinite(array))
    return np.array_equal(converted.astype(float), array.astype(float))


def expected_values(types: Sequence[str] | None, given: Sequence[Any]) -> list[Array]:
    if given and types is not None and len(given) != len(types):
        raise TilegaugeError(f"the function returns {len(types)} values, and --expected-output gives {len(given)}")
    return [_value(value, types[index] if types else None) for index, value in enumerate(given)]


def case_values(signature: Signature, cases: Sequence[NamedInputs]) -> list[list[Array]]:
    """Each case's inputs in the function's order, checked against its types. Only sizes may differ between cases."""
    types = signature.arguments
    names = signature.input_names or positional_names(len(cases[0].arrays if types is None else types))
    values: list[list[Array]] = []
    for case in cases:
        arrays = case.in_order(names)
        for index, type in enumerate(types or ()):
            arrays[index] = _checked(f"{case.label}: {names[index]}", type, arrays[index])
        for name, array, first in zip(names, arrays, values[0] if values else arrays, strict=True):
            if (array.ndim, array.dtype) != (first.ndim, first.dtype):
                both = f"{_described(array)} in {case.label}, and {_described(first)} in {cases[0].label}"
                raise TilegaugeError(f"{name} is {both}; only sizes may differ between cases")
        values.append(arrays)
    return values


def graph_signature(graph: Graph, dims: Mapping[str, int]) -> Signature:
    """Returns the graph's signature, with the open sizes that `dims` names fixed in its inputs."""
    arguments = {port.name: _port_type(port, dims) for port in graph.inputs}
    results, result_names = tuple(_port_type(port, {}) for port in graph.outputs), [p.name for p in graph.outputs]
    return Signature(tuple(arguments.values()), results, input_names=tuple(arguments), output_names=tuple(result_names))


def _port_type(port: Port, dims: Mapping[str, int]) -> str:
    sizes = [str(size if isinstance(size, int) else dims.get(size, "?")) for size in port.sizes]
    return f"tensor<{'x'.join([*sizes, port.dtype or 'unknown'])}>"


def fed_back_positions(
    signature: Signature, input_count: int, pairs: Sequence[tuple[int | str, int | str]]
) -> tuple[tuple[int, int], ...]:
    """Each pair is an output and an input, by position or by name."""
    arguments, results = signature.arguments, signature.results
    positions = []
    for output, input in pairs:
        source = _position("output", output, signature.output_names, math.inf if results is None else len(results))
        target = _position("input", input, signature.input_names, input_count)
        if arguments and results and not _fits(results[source], arguments[target]):
            raise TilegaugeError(
                f"output {output} ({results[source]}) does not fit input {input} ({arguments[target]})"
            )
        positions.append((source, target))
    return tuple(positions)


def _position(kind: str, wanted: int | str, names: Sequence[str], count: float) -> int:
    if wanted in names:
        return names.index(wanted)
    if not str(wanted).isdecimal() or int(wanted) >= count:
        known = f", or one of: {', '.join(names)}" if names else ""
        raise TilegaugeError(f"--feed-back: there is no {kind} {wanted}; give its position, from 0{known}")
    return int(wanted)


def _fits(result: str, argument: str) -> bool:
    ours, theirs = parse_type(result), parse_type(argument)
    if not ours or not theirs:
        return result == argument
    return ours[1] == theirs[1] and _shapes_agree(ours[0], theirs[0])


def choose_function(names: Sequence[str], wanted: str | None) -> str:
    """Returns the function asked for; or the only one, not counting importers' asynchronous forms; or `main`."""
    plain = [name for name in names if name.removesuffix("$async") == name or name.removesuffix("$async") not in names]
    function = wanted or (plain[0] if len(plain) == 1 else "main")
    if function not in names:
        choices = f"{', '.join(plain) or 'none'}{suggestion(function, plain)}"
        raise TilegaugeError(f"it has no function {function!r}; give --function, one of: {choices}")
    return function

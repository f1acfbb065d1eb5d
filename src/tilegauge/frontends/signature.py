"""Inputs and expected outputs for a function that the user brings, from the types that it declares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegauge.core.cases import Array, Expected
from tilegauge.core.errors import TilegaugeError, suggestion
from tilegauge.frontends.values import parse_value
from tilegauge.ir.types import DType, TensorType, dtype_of
from tilegauge.ir.values import parse_type, random_array

# However long the sums, a tolerance past this share of a typical output would let real faults through.
LOOSEST_TOLERANCE = 0.1
_F32_SHARE = 1e-4
_HALF_ROUNDOFFS = 40


def is_scalar(type: str) -> bool:
    return "<" not in type


def _value(value: Any, type: str | None) -> Array:
    declared = parse_type(type) if type else None
    return np.asarray(parse_value(value, declared and declared[1]) if isinstance(value, str) else value, order="C")


def input_values(types: Sequence[str] | None, given: Sequence[Any], seed: int = 0) -> list[Array]:
    """`given`, checked against the types; or, where none are given, seeded values of those types."""
    if types is None:
        if not given:
            raise TilegaugeError(
                "the module does not declare its arguments; give each with --input, such as 1x128xi64=1"
            )
        return [_value(value, None) for value in given]
    if given and len(given) != len(types):
        raise TilegaugeError(
            f"the function takes {len(types)} inputs ({', '.join(types)}), and --input gives {len(given)}"
        )
    rng = np.random.default_rng(seed)
    arrays = []
    for index, type in enumerate(types):
        if not (declared := parse_type(type)):
            raise TilegaugeError(f"input {index} has the type {type}, which is not supported")
        if given:
            arrays.append(_checked(index, type, _value(given[index], type), *declared))
        elif None in declared[0]:
            raise TilegaugeError(f"input {index} is {type}; give its size with --input, such as --input=8x4xf32=1")
        else:
            arrays.append(random_array(TensorType(tuple(size or 0 for size in declared[0]), declared[1]), rng))
    return arrays


def _checked(index: int, type: str, array: Array, shape: Sequence[int | None], dtype: DType) -> Array:
    if is_scalar(type) and array.ndim == 0:
        return array.astype(dtype.numpy)
    fits = array.ndim == len(shape) and all(
        size in (None, given) for size, given in zip(shape, array.shape, strict=True)
    )
    # MLIR's integers have no sign, so either kind of the right width will do.
    same_bits = array.dtype.kind in "iu" and dtype.numpy.kind in "iu" and array.itemsize == dtype.size_bytes
    if not fits or not (same_bits or array.dtype == dtype.numpy):
        raise TilegaugeError(f"input {index} must be {type}, and is {array.dtype.name} of shape {list(array.shape)}")
    return array.view(dtype.numpy)


def expected_values(types: Sequence[str] | None, given: Sequence[Any]) -> list[Array]:
    if given and types is not None and len(given) != len(types):
        raise TilegaugeError(f"the function returns {len(types)} values, and --expected-output gives {len(given)}")
    return [_value(value, types[index] if types else None) for index, value in enumerate(given)]


def coarsest_roundoff(values: Array, types: Sequence[str] | None) -> float:
    """A float64 golden file for an f32 function is no reason to ask for more than f32 can give."""
    return max([dtype_of(values).roundoff, *(found[1].roundoff for found in map(parse_type, types or ()) if found)])


def model_share(arrays: Sequence[Array], types: Sequence[str] | None) -> float:
    """A model rounds at every layer. Two right implementations differ by about this share of a typical output."""
    return max(_F32_SHARE, _HALF_ROUNDOFFS * max(coarsest_roundoff(array, types) for array in arrays))


@dataclass(frozen=True)
class Tolerance:
    """The user's own, where either part is given."""

    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in (self.rtol or 0, self.atol or 0)):
            raise TilegaugeError("rtol and atol must be 0 or more")

    def around(self, values: Array, share: float) -> Expected:
        """By default integers must be equal, and a float within `share` of its own size plus the typical one."""
        own = self.rtol is not None or self.atol is not None
        if not own and values.dtype.kind in "iub":
            return Expected(values, 0.0)
        size = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
        if own:
            return Expected(values, (self.atol or 0) + (self.rtol or 0) * size)
        typical = math.sqrt(np.mean(size**2)) if size.size else 0.0
        return Expected(values, min(share, LOOSEST_TOLERANCE) * (size + typical))


def choose_function(names: Sequence[str], wanted: str | None) -> str:
    """The one asked for; or `main`; or the only one, not counting the asynchronous twins that importers add."""
    plain = [name for name in names if name.removesuffix("$async") == name or name.removesuffix("$async") not in names]
    function = wanted or (plain[0] if len(plain) == 1 else "main")
    if function not in names:
        choices = f"{', '.join(plain) or 'none'}{suggestion(function, plain)}"
        raise TilegaugeError(f"it has no function {function!r}; give --function, one of: {choices}")
    return function

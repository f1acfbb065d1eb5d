"""Random inputs that suit what a function does with them, and the nudged copies that show how much it rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.units import format_bytes
from tilegauge.frontends.bands import LEAST_FILL
from tilegauge.ir.reading.usage import SAFE_RANGE, Usage
from tilegauge.ir.sizes import fixed, fixed_shape
from tilegauge.ir.types import F32, DType, TensorType, dtype_of

NARROW_BITS = 16  # a wider integer is as often a mask or a count as it is data
LARGE_FLOATS = 300, 16  # past where an exponential overflows, in f32 and in a narrower float
_NUDGED_INTEGERS = 1 / 64


@dataclass(frozen=True)
class _Kind:
    name: str
    is_positive: bool = False
    # The size of floats, and their size where the model computes in a type that holds only small numbers.
    scales: tuple[float, float] = (1, 1)
    spans_wide_integers: bool = False


# The last is the one that is timed.
_KINDS = (
    _Kind("large random inputs", scales=LARGE_FLOATS),
    _Kind("large positive inputs", is_positive=True, scales=(255, 8)),  # as an image's pixels are
    _Kind("random integers of every size", spans_wide_integers=True),
    _Kind("small positive inputs", is_positive=True),
    _Kind("random inputs"),
)


def random_cases(types: Sequence[TensorType], usage: Usage | None) -> list[Case]:
    """Returns a case of each kind that applies. Without `usage`, any argument may be an index, and all stay small."""
    for type in types:
        size_bytes = fixed(type.size_bytes)
        if 4 * len(_KINDS) * size_bytes > usable_memory_bytes():
            raise TilegaugeError(f"an input of {format_bytes(size_bytes)} is too large for this machine's memory")
    limits = [usage.ranges.get(at) if usage else SAFE_RANGE for at in range(len(types))]
    free = [type.dtype for type, limit in zip(types, limits, strict=True) if not limit]
    has_floats = any(dtype.roundoff for dtype in free)
    has_wide_integers = any(not dtype.roundoff and dtype.bits > NARROW_BITS for dtype in free)
    is_coarse = max([usage.roundoff if usage else 0, *(type.dtype.roundoff for type in types)]) > F32.roundoff
    cases = []
    for seed, kind in reversed(list(enumerate(reversed(_KINDS)))):
        if (has_floats or kind.scales[0] == 1) and (has_wide_integers or not kind.spans_wide_integers):
            rng = np.random.default_rng(seed)
            arrays = (_array(rng, type, limit, kind, is_coarse) for type, limit in zip(types, limits, strict=True))
            cases.append(Case(kind.name, tuple(arrays), None, only_checks=seed > 0))
    return cases


def _array(rng: np.random.Generator, type: TensorType, limit: range | None, kind: _Kind, is_coarse: bool) -> Array:
    dtype = type.dtype
    if not dtype.roundoff:
        return np.asarray(_integers(rng, fixed_shape(type.shape), dtype, limit, kind)).astype(dtype.numpy)

    def floats() -> Any:
        uniform = rng.random(fixed_shape(type.shape), np.float32)
        return (1 - uniform if kind.is_positive else 2 * uniform - 1) * (1 if limit else kind.scales[is_coarse])

    return np.asarray(floats() + 1j * floats() if dtype.is_complex else floats()).astype(dtype.numpy)


def _integers(rng: np.random.Generator, shape: Sequence[int], dtype: DType, limit: range | None, kind: _Kind) -> Any:
    end = 2 ** max(1, dtype.precision_bits)
    start = -end if dtype.precision_bits == dtype.bits - 1 > 0 else 0
    if limit:
        return rng.integers(limit.start, min(limit.stop, end), shape)
    if dtype.bits <= NARROW_BITS:
        return rng.integers(start, end, shape, np.int32)
    if not kind.spans_wide_integers:
        return rng.integers(SAFE_RANGE.start, SAFE_RANGE.stop, shape, np.int8)
    # Each number of digits is as likely as any other.
    return rng.integers(start, end, shape, dtype.numpy) >> rng.integers(0, dtype.bits - 1, shape, dtype.numpy)


def is_mask(array: Array) -> bool:
    """Says whether the values look like a mask: ones and perhaps zeros, or zeros and one large negative number."""
    marks = array[array != 0]
    return bool(marks.size and (marks == marks[0]).all() and (marks[0] == 1 or np.real(marks[0]).item() <= -LEAST_FILL))


def nudged_cases(case: Case, share: float, usage: Usage | None) -> list[Case]:
    """Returns the case with each float moved by that share of itself, one way and then the other; none without floats.

    A mask of other inputs stays as it is, and made-up zeros move by that share of 1. In a quantized model, a few of
    the narrow integers move by one too.
    """
    rng, moved = np.random.default_rng(0), dict[int, tuple[Array, Array]]()
    masks = [is_mask(array) for array in case.inputs]
    for at, array in enumerate(case.inputs):
        dtype = dtype_of(array)
        if not array.size or (masks[at] and not all(masks)):
            continue
        if dtype.roundoff:
            size = 1 if case.edge == "zeros" and not array.any() else np.where(np.isfinite(array), array, 0)
            step = size * np.where(rng.random(array.shape) < 0.5, 1.0, -1.0) * max(share, 2 * dtype.roundoff)
            moved[at] = np.asarray(array + step).astype(array.dtype), np.asarray(array - step).astype(array.dtype)
        elif usage and usage.is_quantized and at not in usage.ranges and 8 <= dtype.bits <= NARROW_BITS:
            one, other = (np.asarray(rng.random(array.shape) < _NUDGED_INTEGERS, array.dtype) for _ in range(2))
            moved[at] = np.asarray(array ^ one), np.asarray(array ^ other)
    reruns = [tuple(moved[at][side] if at in moved else x for at, x in enumerate(case.inputs)) for side in (0, 1)]
    return [replace(case, inputs=inputs) for inputs in reruns] if moved else []

"""Made-up cases whose values reach a model's edges: zeros, large numbers, the ends of a table, and NaN.

Each changes one kind of input of an ordinary case and keeps the others, so that it asks only what has a right answer.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilegauge.core.cases import Array, Case, Edge
from tilegauge.frontends.random_inputs import LARGE_FLOATS, NARROW_BITS, is_mask
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.usage import SAFE_RANGE, Usage
from tilegauge.ir.types import F32, dtype_of

_RANKINGS = ("iree_linalg_ext.sort", "iree_linalg_ext.topk", "iree_linalg_ext.arg_compare")
_RANKING_NODES = ("topk", "nonmaxsuppression", "argmax", "argmin", "hardmax")
_SHIFTS = ("arith.shli", "arith.shrsi", "arith.shrui")
_GRID_REACH = 3  # a grid's map lies between -1 and 1
_LARGE_SCORE = 64  # up to twice this: eight products of such numbers overflow an f16, and one does not
_MOST_NAN_CASES = 3


@dataclass(frozen=True)
class Traits:
    """What a model does that makes an edge worth trying, or unfair."""

    samples_grid: bool
    has_attention: bool  # as one op, whose scores the framework keeps in f32
    ranks: bool  # saturated values tie, and right runs break a tie in other ways
    shifts: bool  # by a negative count, which is undefined

    @classmethod
    def of(cls, node_ops: Collection[str], linalg: Op) -> "Traits":
        names = {op.lower().replace("_", "") for op in node_ops}
        # A softmax's maximum comes with its position too, which nothing reads.
        finds_position = any(
            op.reductions and op.results[1:] and op.results[-1].users for op in linalg.walk("linalg.generic")
        )
        return cls(
            samples_grid=any("gridsample" in name for name in names),
            has_attention=any("attention" in name for name in names) or any(linalg.walk("iree_linalg_ext.attention")),
            ranks=finds_position or any(linalg.walk(*_RANKINGS)) or not names.isdisjoint(_RANKING_NODES),
            shifts=any(linalg.walk(*_SHIFTS)),
        )


def edge_cases(timed: Sequence[Case], usage: Usage, traits: Traits, is_random: bool) -> list[Case]:
    """Returns cases of the sizes of the smallest timed one. With `is_random`, there are large values already."""
    case = min(timed, key=lambda one: (not all(x.size for x in one.inputs), sum(x.size for x in one.inputs)))
    return [
        replace(
            case,
            name=name,
            inputs=tuple(
                np.asarray(changed.get(at, x)).astype(x.dtype, copy=False) for at, x in enumerate(case.inputs)
            ),
            only_checks=True,
            edge=edge,
        )
        for name, edge, changed in _changes(case, usage, traits, is_random)
        if changed
    ]


def _changes(case: Case, usage: Usage, traits: Traits, is_random: bool) -> Iterator[tuple[str, Edge, dict[int, Any]]]:
    """Yields each case's name and kind, and the inputs that it changes, by position."""
    rng, arrays = np.random.default_rng(0), {at: x for at, x in enumerate(case.inputs) if x.size}
    floats = {at: x for at, x in arrays.items() if dtype_of(x).is_float and not is_mask(x)}
    free = {at: x for at, x in floats.items() if at not in usage.ranges}  # the others lead to sizes or indices

    tables = _tables(arrays, usage)
    yield "the ends of each table", "indices", {at: _indices(rng, arrays[at], 0, n) for at, n in tables.items()}
    if not traits.shifts:
        signed = {at: n for at, n in tables.items() if arrays[at].dtype.kind == "i"}
        yield "negative indices", "indices", {at: _indices(rng, arrays[at], -n, 0) for at, n in signed.items()}
    if traits.samples_grid:
        grids = {at: x for at, x in floats.items() if at not in free} or floats
        reach = {at: _GRID_REACH * (2 * rng.random(x.shape) - 1) for at, x in grids.items()}
        yield "coordinates outside the grid", "large", reach
    if not traits.ranks:
        yield "zeros", "zeros", {at: np.zeros_like(x) for at, x in free.items()}
        if not is_random:
            yield "values of every size", "large", _of_every_size(rng, arrays, free, usage)
        if traits.has_attention:
            halves = {at: x for at, x in free.items() if x.dtype == np.float16}
            yield "large scores", "large", {at: _LARGE_SCORE * (1 + rng.random(x.shape)) for at, x in halves.items()}
    if not usage.is_quantized:
        # How far a single NaN spreads depends on the algorithm, as with Winograd's or a causal attention's.
        for at in list(free)[:_MOST_NAN_CASES]:
            yield f"NaN in input {at}", "nan", {at: np.full_like(free[at], np.nan)}


def _tables(arrays: Mapping[int, Array], usage: Usage) -> dict[int, int]:
    """Returns the length of the table that each input indexes, as far as its type reaches."""
    limits = {at: usage.ranges[at] for at, x in arrays.items() if at in usage.ranges and x.dtype.kind in "iu"}
    return {
        at: min(limit.stop, np.iinfo(arrays[at].dtype).max + 1)
        for at, limit in limits.items()
        if limit.start == 0 and limit.stop > SAFE_RANGE.stop
    }


def _indices(rng: np.random.Generator, like: Array, start: int, stop: int) -> Array:
    values = rng.integers(start, stop, like.size)
    values[-1], values[0] = start, stop - 1
    return values.reshape(like.shape)


def _of_every_size(
    rng: np.random.Generator, arrays: Mapping[int, Array], floats: Mapping[int, Array], usage: Usage
) -> dict[int, Array]:
    """Floats that are never negative stay so, since the model may take their root. Narrow integers span their type."""
    changed = {}
    for at, x in arrays.items():
        dtype = dtype_of(x)
        if at in floats:
            largest = LARGE_FLOATS[max(usage.roundoff, dtype.roundoff) > F32.roundoff]
            signs = rng.choice([-1, 1], x.shape) if (x < 0).any() else 1
            changed[at] = signs * (1 - rng.random(x.shape)) * largest ** rng.random(x.shape)
        elif x.dtype.kind in "iu" and dtype.bits <= NARROW_BITS and at not in usage.ranges and not is_mask(x):
            changed[at] = rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1, x.shape)
    return changed

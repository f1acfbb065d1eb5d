"""The steps that put random values in the place of the user's inputs and weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilegauge.api.reducing.reduction import Reduction
from tilegauge.api.reducing.trials import Candidate
from tilegauge.core.cases import Array
from tilegauge.core.fewest import fewest
from tilegauge.frontends.tolerance import widened
from tilegauge.ir.editing.weights import has_weights, with_weights
from tilegauge.ir.sizes import fixed_shape
from tilegauge.ir.types import TensorType, dtype_of

_INPUT_SCALES = (1, 1, 1, 8, 8, 64)  # one for each try; none costs a compile


def _like(array: Array, seed: Sequence[int], scale: int) -> Array:
    """Returns random values that tell no more of an array than its signs and its order of magnitude."""
    rng, values = np.random.default_rng(seed), widened(array).real
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (-1, 1)
    if not dtype_of(array).roundoff:  # these may be indices or divisors
        low, high = int(array.min(initial=array.max(initial=0))), int(array.max(initial=0))
        return np.asarray(rng.integers(low if scale == 1 else min(0, low), high, array.shape, endpoint=True)).astype(
            array.dtype
        )
    size = scale * 2.0 ** math.ceil(math.log2(max(-low, high) or 1))
    with np.errstate(all="ignore"):
        return np.asarray(rng.uniform(-1.0 if low < 0 else 0.0, 1.0, array.shape) * size).astype(array.dtype)


def random_inputs(reduction: Reduction) -> None:
    """Keeps the fewest of the user's inputs with which the fault shows."""
    best = reduction.best
    if not (case := best.case):
        return

    def keeps(kept: Sequence[int]) -> bool:
        for seed, scale in enumerate(_INPUT_SCALES):
            inputs = list(case.inputs)
            for at in best.own_inputs.difference(kept):
                inputs[at] = _like(inputs[at], [seed, at], scale)
            # An array of one integer throughout comes out as it was, unless the scale is wider.
            own = frozenset(at for at in best.own_inputs if at in kept or np.array_equal(inputs[at], case.inputs[at]))
            candidate = replace(best, case=replace(case, inputs=tuple(inputs)), own_inputs=own)
            if own == set(kept) and reduction.attempt(candidate):
                return True
        return False

    if best.own_inputs and not keeps([]):
        fewest(sorted(best.own_inputs), keeps)


def _weights(rng: np.random.Generator, is_positive: bool, type: TensorType) -> Array:
    """Floats are such that a layer's outputs are about as large as its inputs. Wide integers may be indices."""
    shape, dtype = fixed_shape(type.shape), type.dtype
    if not dtype.roundoff:
        return np.asarray(rng.integers(0, 2**dtype.precision_bits if 1 < dtype.bits <= 8 else 2, shape)).astype(
            dtype.numpy
        )
    depth = math.prod(shape) / max(1, min(shape[0], shape[-1])) if shape[1:] else 1
    values = rng.uniform(0.5, 1.5, shape) / depth if is_positive else rng.standard_normal(shape) / math.sqrt(depth)
    return np.asarray(values).astype(dtype.numpy)


def holds_own_weights(candidate: Candidate) -> bool:
    return candidate.own_weights and any(map(has_weights, filter(None, (candidate.source, candidate.source_a))))


def random_weights(reduction: Reduction) -> None:
    """Replaces the weights that had to stay constants. A variance must be positive, so the second try has no others."""
    best = reduction.best
    for is_positive in (False, True) if holds_own_weights(best) else ():
        source, source_a = (
            text and with_weights(text, partial(_weights, np.random.default_rng(0), is_positive))
            for text in (best.source, best.source_a)
        )
        is_whole = source_a or not best.source_a
        if (
            source
            and is_whole
            and reduction.attempt(replace(best, source=source, source_a=source_a, own_weights=False))
        ):
            return

"""The steps that put random values in the place of the user's inputs and weights."""

import math
from collections.abc import Iterator, Sequence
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
    rng = np.random.default_rng(seed)
    if not array.size:
        return array
    if not dtype_of(array).roundoff:  # these may be indices or divisors, and so stay in their range at first
        low, high = int(array.min()), int(array.max())
        values = rng.integers(low if scale == 1 else min(0, low), high, array.shape, endpoint=True)
        return np.asarray(values).astype(array.dtype)
    finite = np.nan_to_num(widened(array).real, posinf=0, neginf=0)
    size = scale * 2.0 ** math.ceil(math.log2(float(np.abs(finite).max()) or 1))
    with np.errstate(all="ignore"):
        return np.asarray(rng.uniform(-1 if finite.min() < 0 else 0, 1, array.shape) * size).astype(array.dtype)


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
            candidate = replace(best, case=replace(case, inputs=tuple(inputs)), own_inputs=frozenset(kept))
            # One integer throughout comes out as it was. Only zeros tell nothing.
            drawn = best.own_inputs.difference(kept)
            is_copy = any(inputs[at].any() and np.array_equal(inputs[at], case.inputs[at]) for at in drawn)
            if not is_copy and reduction.attempt(candidate):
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


def with_random_weights(candidate: Candidate) -> Iterator[Candidate]:
    """Yields the candidate with other weights, if it has the user's. The second suits a variance, which is positive."""
    for is_positive in (False, True) if holds_own_weights(candidate) else ():
        source, source_a = (
            text and with_weights(text, partial(_weights, np.random.default_rng(0), is_positive))
            for text in (candidate.source, candidate.source_a)
        )
        if source and (source_a or not candidate.source_a):
            yield replace(candidate, source=source, source_a=source_a, own_weights=False)


def random_values(reduction: Reduction) -> None:
    """Replaces the weights that had to stay constants, and the inputs."""
    any(map(reduction.attempt, with_random_weights(reduction.best)))
    random_inputs(reduction)

"""Divides an output into bands of values that are of one order of magnitude, so that huge ones hide no others.

A value that is small by chance, because its terms cancel, is as noisy as its large neighbours, and must stay in their
band. So small slices, or small scattered values, get a band only if there are more of them than chance would give.
"""

from __future__ import annotations

import math

import numpy as np

from tilegauge.core.cases import Array

_APART = 8  # times: what is less far apart shares a band
_ODDS = 1e4  # against a band that only chance has made
_VALUES_A_DRAW, _MOST_DRAWS = 4, 8  # a slice's values are seldom independent, so they count as fewer random draws
_LEAST_VARIETY = 1e-4  # the variance of the logarithms in a slice that does not just repeat one value
_BIN_SHIFT = 15  # leaves the exponent of an f32, and eight bits of its mantissa
LEAST_FILL = 1e3  # a constant of this size marks what is masked


def rms(sizes: Array) -> float:
    return math.sqrt(np.square(sizes, dtype=float).sum() / max(1, sizes.size))


def bands_of(sizes: Array, least: float) -> Array:
    """Returns each value's band, from 0 up. `sizes` are finite magnitudes, and those under `least` count alike."""
    limits = np.finfo(np.float32)
    sizes = np.where(sizes > 0, np.clip(sizes, max(least, float(limits.tiny)), float(limits.max)), 0).astype(np.float32)
    if not sizes.any():
        return np.zeros(sizes.shape, np.uint8)
    flat = sizes.ravel()
    blocks = _merged(flat, _blocks(sizes).ravel())
    bands = np.zeros(flat.shape, np.int32)
    for block in range(blocks.max() + 1):
        inside = blocks == block
        bands[inside] = bands.max() + 1 + _scattered(flat[inside])
    return _merged(flat, bands).reshape(sizes.shape)


def _blocks(sizes: Array) -> Array:
    """Numbers the blocks into which the levels of the slices along each axis cut the array."""
    is_counted = sizes > 0
    logarithms = np.log(sizes, out=np.zeros_like(sizes), where=is_counted)
    blocks = np.zeros((1,) * sizes.ndim, np.int64)
    for axis in (axis for axis, length in enumerate(sizes.shape) if 1 < length < sizes.size):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        counts = is_counted.sum(others, keepdims=True)
        # In the geometric mean, a huge row lifts all columns alike, and so hides none of them.
        means = logarithms.sum(others, float, keepdims=True) / np.maximum(counts, 1)
        variances = np.square(logarithms).sum(others, float, keepdims=True) / np.maximum(counts, 1) - means**2
        draws = np.where(variances > _LEAST_VARIETY, np.clip(counts / _VALUES_A_DRAW, 1, _MOST_DRAWS), 1)
        levels = _levels(np.where(counts, np.exp(means), 0).astype(np.float32).ravel(), draws.ravel())
        blocks = blocks * (levels.max() + 1) + levels.reshape(counts.shape)
    numbers = np.unique(blocks, return_inverse=True)[1].reshape(blocks.shape)
    return np.broadcast_to(numbers, sizes.shape)


def _scattered(sizes: Array) -> Array:
    """Returns the level of each value. Beside nothing but a mask's fill value, zeros have one of their own."""
    levels, filled = _levels(sizes, 1.0), sizes[sizes > 0]
    is_mask = filled.size and LEAST_FILL <= filled.min() == filled.max()
    return levels + (sizes == 0) if is_mask else levels


def _levels(sizes: Array, draws: Array | float) -> Array:
    """Returns 0 for the largest sizes, 1 for those that are clearly smaller, and so on. Zeros join the most.

    Near zero, chance spreads sizes evenly. So if k of n are at most s, they would be drawn from sizes of s * n / k.
    `draws` says how many independent values each size sums up; the more there are, the surer that figure is.
    """
    bins = sizes.view(np.int32) >> _BIN_SHIFT
    counts = np.bincount(bins)
    draws_by_bin = np.zeros(len(counts))
    draws_by_bin[bins] = draws
    used = 1 + np.flatnonzero(counts[1:])
    values = (used.astype(np.int32) << _BIN_SHIFT).view(np.float32).astype(float)
    ranks, squares = np.cumsum(counts[used]), np.cumsum(counts[used] * values**2)
    doubts = _ODDS ** (1 / np.cumsum(draws_by_bin[used]))

    levels, end = np.zeros(len(counts), np.int32), len(used)
    while end > 1:
        implied = (values * doubts / ranks)[:end] * ranks[end - 1]
        small = np.flatnonzero(_APART * implied < math.sqrt(squares[end - 1] / ranks[end - 1]))
        end = small[-1] + 1 if small.size else 0
        levels[used[:end]] += 1
    if used.size:
        is_fill = len(used) > 1 and levels[used[-2]] > 0 and values[-1] >= LEAST_FILL
        known = used[:-1] if is_fill else used
        levels[0] = np.bincount(levels[known], counts[known]).argmax()
    return np.asarray(levels[bins])


def _merged(sizes: Array, groups: Array) -> Array:
    """Numbers the groups anew, the largest values first, and joins those whose values are of about one size."""
    if groups.min() == groups.max():
        return np.zeros(groups.shape, np.uint8)
    counts = np.bincount(groups)
    typical = np.sqrt(np.bincount(groups, np.square(sizes, dtype=float)) / np.maximum(counts, 1))
    numbers, band, top = np.zeros(len(counts), np.uint8), 0, typical.max()
    for group in np.argsort(-typical):
        if counts[group] and typical[group] < top / math.sqrt(_APART):
            band, top = band + 1, typical[group]
        numbers[group] = band
    return np.asarray(numbers[groups])

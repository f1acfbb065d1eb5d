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
    sizes = _within(sizes, 0)
    if not sizes.any():
        return np.zeros(sizes.shape, np.uint8)
    flat = _within(sizes, least).ravel()
    blocks = _merged(flat, _blocks(sizes, least).ravel())
    bands = np.zeros(flat.shape, np.int32)
    for block in range(blocks.max() + 1):
        inside = blocks == block
        bands[inside] = bands.max() + 1 + _scattered(flat[inside])
    return _merged(flat, bands).reshape(sizes.shape)


def _within(sizes: Array, least: float) -> Array:
    """Returns the sizes in f32, and none but 0 under `least`."""
    limits = np.finfo(np.float32)
    return np.where(sizes > 0, np.clip(sizes, max(least, float(limits.tiny)), float(limits.max)), 0).astype(np.float32)


def _blocks(sizes: Array, least: float) -> Array:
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
        levels = _levels(_within(np.where(counts, np.exp(means), 0), least).ravel(), draws.ravel())
        blocks = blocks * (levels.max() + 1) + levels.reshape(counts.shape)
    numbers = np.unique(blocks, return_inverse=True)[1].reshape(blocks.shape)
    return np.broadcast_to(numbers, sizes.shape)


def _scattered(sizes: Array) -> Array:
    """Returns the level of each value. Beside nothing but a mask's fill value, zeros have one of their own."""
    levels, filled = _levels(sizes, 1.0), sizes[sizes > 0]
    is_mask = filled.size and LEAST_FILL <= filled.min() == filled.max()
    return levels + (sizes == 0) if is_mask else levels


def _levels(sizes: Array, draws: Array | float) -> Array:
    """Numbers the groups of sizes that lie clearly apart. Zeros join the largest group that is no mask's fill value.

    `draws` says how many independent values each size sums up.
    """
    bins = sizes.view(np.int32) >> _BIN_SHIFT
    counts = np.bincount(bins)
    draws_by_bin = np.zeros(len(counts))
    draws_by_bin[bins] = draws
    used = 1 + np.flatnonzero(counts[1:])
    values = (used.astype(np.int32) << _BIN_SHIFT).view(np.float32).astype(float)

    levels, groups = np.zeros(len(counts), np.int32), [slice(0, len(used))]
    while groups:
        group = groups.pop()
        if small := _clearly_smaller(values[group], counts[used[group]], draws_by_bin[used[group]]):
            lower = slice(group.start, group.start + small)
            levels[used[lower]] = levels.max() + 1
            groups += [lower, slice(lower.stop, group.stop)]
    if used.size:
        is_fill = len(used) > 1 and levels[used[-2]] != levels[used[-1]] and values[-1] >= LEAST_FILL
        known = used[:-1] if is_fill else used
        levels[0] = np.bincount(levels[known], counts[known]).argmax()
    return np.asarray(levels[bins])


def _clearly_smaller(values: Array, counts: Array, draws: Array) -> int:
    """Returns how many of the ascending values are too small for chance, or 0. Each occurs `counts` times.

    Near zero, chance spreads sizes evenly. So if k of n are at most s, they would be drawn from sizes of s * n / k.
    The more independent draws there are among the k, the surer that figure is.
    """
    if len(values) < 2:
        return 0
    ranks = np.cumsum(counts)
    implied = values * ranks[-1] / ranks * _ODDS ** (1 / np.cumsum(draws))
    small = np.flatnonzero(_APART * implied[:-1] < math.sqrt((counts * values**2).sum() / ranks[-1]))
    # The line is drawn at the least likely gap, so that it takes in none of the larger values that chance made small.
    gaps = ranks[:-1] * np.log(values[1:] / values[:-1])
    return 1 + int(np.argmax(gaps[: small[-1] + 1])) if small.size else 0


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

"""Rounds a layer's weights so that the errors cancel on the activations that it was seen to get.

Weights are rounded one step of K at a time, and each takes up what it can of the errors before it, as in GPTQ. That
works within stretches of K, which keeps it quick. Activations that the cases never showed count too, by a damping that
is far stronger than usual: a channel that was dead is rounded plainly, and no weight moves far.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.targets.precisions import BLOCK, Precision, bounded_weights, nibbles, rotated, symmetric

_LONGEST_STRETCH = 384
_DAMPING = 0.3  # of a channel's mean square
_CLIPPINGS = (1.0, 0.96, 0.92, 0.86)  # shares of a range; at eight bits none pays
_PAIR_ROOM = 128  # see `bounded_weights`
_RANGES = {symmetric: (-127, 127), bounded_weights: (-127, 127), nibbles: (0, 15)}
_ROTATION = rotated(np.eye(BLOCK, dtype=np.float32))


class Rounded(NamedTuple):
    """Weights as kernels take them, which are `scales * (codes - zero_points)`. Each has a row for each column.

    In blocks, codes and zero points have no sign, and a byte holds two nibbles, the first in its low half.
    """

    codes: Array
    scales: Array  # one, or one for each block
    zero_points: Array


class Moments:
    """The sums of the products of a layer's inputs with one another, within each stretch of K."""

    def __init__(self, depth: int) -> None:
        count = math.ceil(depth / _LONGEST_STRETCH)
        length = math.ceil(depth / count / BLOCK) * BLOCK
        self.sums = np.zeros((count, length, length), np.float32)

    def add(self, rows: Array) -> None:
        """Each row counts alike, so that a few huge ones, such as a decoder's first, do not hide the others."""
        sizes = np.sqrt(np.einsum("rk,rk->r", rows, rows, dtype=np.float64))[:, None]
        counted = (np.isfinite(sizes) & (sizes > 0))[:, 0]
        stretches = self.in_stretches((rows[counted] / sizes[counted]).astype(np.float32))
        self.sums += stretches @ stretches.swapaxes(1, 2)

    def in_stretches(self, rows: Array) -> Array:
        """Returns the rows by stretch, step within it, and row. The last stretch is filled up with zeros."""
        count, length, _ = self.sums.shape
        padded = np.zeros((count * length, len(rows)), np.float32)
        padded[: rows.shape[1]] = rows.T
        return padded.reshape(count, length, len(rows))


def can_compensate(precision: Precision) -> bool:
    """Says whether the precision's weights are so coarse that it pays."""
    return precision.columns in _RANGES


def compensated(weights: Array, precision: Precision, moments: Moments) -> Rounded:
    """Returns codes that the precision's kernels take in the place of its plain ones. The weights must be finite."""
    assert precision.columns
    (columns, depth), sums = weights.shape, moments.sums
    count, length, _ = sums.shape
    if precision.is_rotated:
        weights, sums = _rotated(weights), _rotated(_rotated(sums).swapaxes(1, 2))
    plain = precision.columns(weights.reshape(columns, -1, BLOCK if precision.has_blocks else depth))
    scales = plain.scales[..., 0]
    zero_points = np.broadcast_to(plain.zero_points, plain.scales.shape)[..., 0].astype(np.float32)
    energies = np.einsum("sii->si", sums)
    damped = sums + np.eye(length) * (_DAMPING * energies.sum() / depth + np.finfo(np.float32).tiny)
    if precision.columns is nibbles:
        scales = _best_clipping(weights, scales, zero_points, np.einsum("sii->si", damped).reshape(-1)[:depth])

    def by_block(table: Array) -> Array:
        blocks = np.minimum(np.arange(count * length // BLOCK), table.shape[1] - 1)
        return np.ascontiguousarray(table.T[blocks])

    is_bounded = precision.columns is bounded_weights
    # The channels that matter most go first, while many are left to take up their errors. `_room` needs K's order.
    order = np.argsort(np.zeros_like(energies) if is_bounded else -energies, axis=1, kind="stable")
    sweep = _Sweep(moments.in_stretches(weights), by_block(scales), by_block(zero_points), order)
    codes = sweep.codes(damped, *_RANGES[precision.columns], is_bounded)
    codes = np.ascontiguousarray(codes.reshape(-1, columns)[:depth].T)
    if precision.columns is nibbles:
        codes = codes[:, 0::2].view(np.uint8) | codes[:, 1::2].view(np.uint8) << 4
    elif precision.has_blocks:
        codes, zero_points = codes.view(np.uint8) ^ 128, zero_points + 128
    return Rounded(codes, np.ascontiguousarray(scales, np.float32), zero_points.astype(np.uint8, order="C"))


def _rotated(x: Array) -> Array:
    return np.asarray(x.reshape(-1, BLOCK) @ _ROTATION).reshape(x.shape)


def _best_clipping(weights: Array, scales: Array, zero_points: Array, importance: Array) -> Array:
    """Returns for each block of nibbles the scale with the least error, in which a channel counts by its importance."""
    blocks = np.ascontiguousarray(weights.T).reshape(scales.shape[1], BLOCK, -1)
    steps, lowest = blocks / scales.T[:, None], -np.ascontiguousarray(zero_points.T)[:, None]
    counts, errors = (importance / importance.max()).astype(np.float32).reshape(-1, 1, BLOCK), []
    for share in _CLIPPINGS:
        wanted = steps / share
        wanted -= np.minimum(np.maximum(np.rint(wanted), lowest), lowest + _RANGES[nibbles][1])
        errors.append(share**2 * (counts @ np.square(wanted, out=wanted))[:, 0])
    return np.asarray(scales * np.array(_CLIPPINGS, np.float32)[np.argmin(errors, axis=0).T])


@dataclass(frozen=True)
class _Sweep:
    """Goes through all stretches and columns at once. The scales and zero points have a row for each block."""

    weights: Array
    scales: Array
    zero_points: Array
    order: Array  # of the steps of each stretch

    def codes(self, moments: Array, lowest: int, highest: int, is_bounded: bool) -> Array:
        count, length, _ = self.weights.shape
        stretches = np.arange(count)
        ordered = self.weights[stretches[:, None], self.order]
        blocks = (stretches[:, None] * length + self.order) // BLOCK
        shares = _shares(moments[stretches[:, None, None], self.order[:, :, None], self.order[:, None]])
        errors, codes = np.zeros_like(ordered), np.zeros(ordered.shape, np.int8)
        for first in range(0, length, BLOCK):
            wanted = ordered[:, first : first + BLOCK] + shares[:, first : first + BLOCK, :first] @ errors[:, :first]
            for k in range(first, first + BLOCK):
                value = wanted[:, k - first] + (shares[:, k : k + 1, first:k] @ errors[:, first:k])[:, 0]
                scale, zero_point = self.scales[blocks[:, k]], self.zero_points[blocks[:, k]]
                low, high = _room(codes, k) if is_bounded else (lowest, highest)
                codes[:, k] = code = np.minimum(np.maximum(np.rint(value / scale) + zero_point, low), high)
                errors[:, k] = ordered[:, k] - (code - zero_point) * scale
        restored = np.empty_like(codes)
        restored[stretches[:, None], self.order] = codes
        return restored


def _shares(moments: Array) -> Array:
    """Returns how much of each earlier error a step takes up: Cholesky's factor, from the last step back."""
    factor = np.linalg.cholesky(moments[:, ::-1, ::-1])
    factor /= np.einsum("sii->si", factor).copy()[:, None]
    return np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2), np.float32)


def _room(codes: Array, k: int) -> tuple[Array, Array]:
    """Returns the range that is left for step `k`, of the four whose products are added in 16 bits."""
    earlier = codes[:, [other for other in range(k - k % 8, k) if other & 2 == k & 2]].astype(np.float32)
    low, high = -_PAIR_ROOM - np.minimum(earlier, 0).sum(1), _PAIR_ROOM - np.maximum(earlier, 0).sum(1)
    return np.maximum(low, -127), np.minimum(high, 127)

"""Reads a layer's input as the rows that its weights are multiplied with."""

import math

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Factor, Size, fixed, is_open, size_of, substituted, symbols_of, tells
from tilegauge.targets.precisions import depth_loops


def sampled_rows(match: Match, activations: Array, most: int, rng: np.random.Generator) -> Array:
    """Returns up to `most` different rows of the LHS, with K in the order of `depth_loops`.

    There are none if the columns do not all meet the same rows, or if the array's shape does not tell its sizes.
    """
    assert match.rhs
    loops, access, values = match.loops, match.lhs.access, dict[Factor, Size]()
    for size, actual in zip(match.arguments[match.lhs.argument].shape, activations.shape, strict=True):
        values |= {symbol: actual // (size // size_of(symbol)) for symbol in symbols_of(size) if tells(size, symbol)}
    depth = {loop: fixed(loops.extents[loop]) for loop in depth_loops(match)}
    rows = [loop for loop in loops.parallel if access.moves(loop) and loops.extents[loop] != 1]
    if loops.windowed:
        sizes = [axis.extent for axis in loops.lhs.axes]
    else:
        sizes = [access.offset, *(loops.extents[loop] for loop in rows), *map(access.stride, [*rows, *depth])]
    sizes = [substituted(size, values.get) for size in sizes]
    if is_open(*sizes) or any(map(match.rhs.access.moves, rows)) or not activations.size:
        return np.zeros((0, math.prod(depth.values())), np.float32)
    numbers = list(map(fixed, sizes))
    if loops.windowed:
        view = _windows(match, activations.reshape(numbers), depth)
    else:
        shape, strides = [*numbers[1 : 1 + len(rows)], *depth.values()], numbers[1 + len(rows) :]
        byte_strides = [stride * activations.itemsize for stride in strides]
        view = np.lib.stride_tricks.as_strided(activations.reshape(-1)[numbers[0] :], shape, byte_strides)
    places = (1, *view.shape[: view.ndim - len(depth)])
    picked = np.sort(rng.choice(math.prod(places), min(most, math.prod(places)), replace=False))
    return np.asarray(view[None][np.unravel_index(picked, places)]).reshape(len(picked), math.prod(depth.values()))


def _windows(match: Match, image: Array, depth: dict[str, int]) -> Array:
    """Returns a view with an axis for each of the image's, and then those of K. No stride leaves windows out."""
    axes = match.loops.lhs.axes
    padded = np.pad(image, [(axis.pad, axis.pad) for axis in axes])
    reaches = [sum(step * (depth[loop] - 1) for loop, step in axis.terms if loop in depth) for axis in axes]
    starts = [max(0, extent - reach) for extent, reach in zip(padded.shape, reaches, strict=True)]
    steps = {
        loop: step * stride for axis, stride in zip(axes, padded.strides, strict=True) for loop, step in axis.terms
    }
    strides = [*padded.strides, *(steps.get(loop, 0) for loop in depth)]
    return np.lib.stride_tricks.as_strided(padded, [*starts, *depth.values()], strides)

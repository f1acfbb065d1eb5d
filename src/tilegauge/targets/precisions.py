"""The precisions in which a float layer can be computed, each defined in NumPy by what it does to the two operands.

A layer is then the exact product of the rounded operands. Kernels are checked against these definitions, and errors are
estimated from them. Every function here works along the last axis, which is K: a row of activations, or a column of
weights. Scales come from the numbers themselves, so nothing is clipped that was not meant to be, and a row with a NaN
or an infinity has no finite value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import BF16

LEAST_SCALE = 2.0**-120  # its reciprocal is a normal float
LARGEST_WORD = 4095  # of the activations in int16; the weights take the other 19 bits of a sum
BLOCK = 32  # elements of K that share a scale
_CLIPPINGS = (1.0, 0.94, 0.88, 0.82)  # the shares of a block's range that are tried for weights of four bits


@dataclass(frozen=True)
class Codes:
    """Whole numbers that stand for `scales * (codes - zero_points)`. Those two have a last axis of 1."""

    codes: Array
    scales: Array
    zero_points: Array | int = 0

    def values(self) -> Array:
        return np.asarray((self.codes - self.zero_points) * self.scales, np.float32)


def _scale(step: Array) -> Array:
    return np.asarray(np.maximum(step, LEAST_SCALE), np.float32)


def _peak(x: Array) -> Array:
    return np.asarray(np.abs(x).max(-1, keepdims=True, initial=0))


def _in_steps(x: Array, scales: Array, zero_points: Array | int = 0) -> Codes:
    """Rounds once, as a fused multiply-add does."""
    codes = np.rint(x * (1 / scales).astype(np.float64) + zero_points)
    return Codes(codes.astype(np.float32), scales, zero_points)


def unsigned_bytes(x: Array) -> Codes:
    """Spreads a row's range over 254 steps. The spare one lets 0 be exact, without clipping either end."""
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    scales = _scale((high / 2 - low / 2) * np.float32(1 / 127))
    return _in_steps(x, scales, np.ceil(-low * (1 / scales)))


def symmetric(x: Array, largest: int = 127) -> Codes:
    return _in_steps(x, _scale(_peak(x) * np.float32(1 / largest)))


def word_weights(w: Array) -> Codes:
    """Takes the finest steps with which no sum of products can leave 32 bits."""
    room = 2**31 // LARGEST_WORD - w.shape[-1] // 2 - 2  # each weight may be rounded up by a half
    total = np.abs(w).sum(-1, keepdims=True, dtype=np.float64)
    return _in_steps(w, _scale(np.maximum(total / room, _peak(w) / 32767)))


def bounded_weights(w: Array) -> Codes:
    """Returns bytes whose products with any bytes can be summed in 16 bits, four at a time. K is a multiple of 8.

    Of each eight, one sum takes the weights 0, 1, 4 and 5, and another the rest. Neither the positive ones of a sum nor
    the negative ones add up to more than 128.
    """

    def reach(weights: Array) -> Array:
        fours = weights.reshape(*w.shape[:-1], -1, 2, 2, 2)
        sizes = np.abs(fours).sum((-3, -1)) + np.abs(fours.sum((-3, -1)))
        return _peak(sizes.reshape(*w.shape[:-1], -1)) / 2

    return _in_steps(w, _scale(reach(w) / 126))  # four weights may be rounded up by 2 in all


def in_blocks(x: Array) -> Array:
    """Splits K, which is a multiple of `BLOCK`, into two axes."""
    return x.reshape(*x.shape[:-1], -1, BLOCK)


def nibble_weights(w: Array) -> Codes:
    """Returns codes from 0 to 15. Each block's range is clipped by as much as gives the least squared error."""
    low, high = w.min(-1, keepdims=True, initial=0), w.max(-1, keepdims=True, initial=0)

    def clipped(share: Array | float) -> Codes:
        scales = _scale((high / 15 - low / 15) * share)
        zero_points = np.clip(np.rint(-low * share / scales), 0, 15)
        return Codes(np.clip(np.rint(w / scales) + zero_points, 0, 15), scales, zero_points)

    errors = [np.square(clipped(share).values() - w).sum(-1, keepdims=True) for share in _CLIPPINGS]
    return clipped(np.array(_CLIPPINGS, np.float32)[np.argmin(errors, axis=0)])


def _bf16(x: Array) -> Array:
    return x.astype(BF16.numpy).astype(np.float32)


def _two_bf16(x: Array) -> Array:
    """The product of the two low halves, which three products leave out, is under 2**-16 of the whole."""
    high = _bf16(x)
    return np.asarray(high + _bf16(x - high))


def _by_row(codes: Callable[[Array], Codes], x: Array) -> Array:
    with np.errstate(all="ignore"):
        return codes(x).values()


def _by_block(codes: Callable[[Array], Codes], x: Array) -> Array:
    return _by_row(codes, in_blocks(x)).reshape(x.shape)


@dataclass(frozen=True)
class Precision:
    """`lhs` and `rhs` take an operand in f32, and return the values that are multiplied in its place."""

    name: str
    lhs: Callable[[Array], Array]
    rhs: Callable[[Array], Array]
    multiple: int = 1  # that K must be one of; in a convolution, the channels


_BYTE_ROWS, _BYTE_BLOCKS = partial(_by_row, unsigned_bytes), partial(_by_block, symmetric)
_WORD_ROWS = partial(_by_row, partial(symmetric, largest=LARGEST_WORD))
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("f32", np.asarray, np.asarray),
        Precision("bf16x3", _two_bf16, _two_bf16),
        Precision("int16", _WORD_ROWS, partial(_by_row, word_weights)),
        Precision("bf16", _bf16, _bf16),
        Precision("int8_weights", np.asarray, _BYTE_BLOCKS, BLOCK),
        Precision("int8_blocks", _BYTE_BLOCKS, _BYTE_BLOCKS, BLOCK),
        Precision("int8", _BYTE_ROWS, partial(_by_row, symmetric)),
        Precision("int8_bounded", _BYTE_ROWS, partial(_by_row, bounded_weights), 8),
        Precision("int4_weights", np.asarray, partial(_by_block, nibble_weights), BLOCK),
    )
}


def has_window(match: Match) -> bool:
    """Says whether a sum takes in several pixels. Their scales would not factor out, so a whole image has one."""
    loops = match.loops
    sliding = [loop for axis in loops.lhs.axes if axis.loop is None for loop, _ in axis.terms]
    return any(loop in loops.reductions and loops.extents[loop] != 1 for loop in sliding)


def depth_loops(match: Match) -> list[str]:
    """Returns the reduction's loops in the order of K: a window's first, and the channels last."""
    plain = {axis.loop for axis in match.loops.lhs.axes}
    return sorted(match.loops.reductions, key=lambda loop: loop in plain)


def columns_view(match: Match, operand: Input, array: Array) -> Array:
    """Returns a view of an operand's array, with an axis for each parallel loop that moves it, and then those of K."""
    loops = [loop for loop in match.loops.parallel if operand.access.moves(loop)] + depth_loops(match)
    shape = [fixed(match.loops.extents[loop]) for loop in loops]
    strides = [fixed(operand.access.stride(loop)) * array.itemsize for loop in loops]
    return np.lib.stride_tricks.as_strided(array.reshape(-1)[fixed(operand.access.offset) :], shape, strides)


def rounded_arguments(match: Match, precision: str, arguments: Sequence[Array]) -> list[Array]:
    """Returns the arguments on which the float match computes what the precision does. Its sizes must be fixed."""
    assert match.rhs
    scheme, rounded = PRECISIONS[precision], list(arguments)

    def round_in_place(view: Array, axes: int, rounding: Callable[[Array], Array]) -> None:
        """A row is made of so many of the last axes."""
        rows = view.reshape(-1, math.prod(view.shape[-axes:]))
        view[...] = rounding(rows).reshape(view.shape)

    for operand, rounding in ((match.lhs, scheme.lhs), (match.rhs, scheme.rhs)):
        rounded[operand.argument] = array = np.array(arguments[operand.argument], order="C")
        if operand is match.lhs and match.loops.windowed:
            axes = match.loops.lhs.axes
            image = array.reshape([fixed(axis.extent) for axis in axes])
            channels = [at for at, axis in enumerate(axes) if axis.loop in match.loops.reductions]
            if has_window(match):
                round_in_place(image, image.ndim - 1, rounding)
            else:
                round_in_place(np.moveaxis(image, channels[0], -1), 1, rounding)
        else:
            round_in_place(columns_view(match, operand, array), len(match.loops.reductions), rounding)
    return rounded

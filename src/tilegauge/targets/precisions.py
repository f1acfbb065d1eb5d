"""The precisions in which a float layer can be computed, each defined in NumPy by what it does to the two operands.

A layer is then the exact product of the rounded operands. Kernels are checked against these definitions, and errors are
estimated from them. Every function here works along the last axis, which is K: a row of activations, or a column of
weights. Scales come from the numbers themselves, so nothing is clipped that was not meant to be, and a row with a NaN
or an infinity has no finite value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import fixed, fixed_shape, known_le
from tilegauge.ir.types import BF16, F32

LEAST_SCALE = 2.0**-120  # its reciprocal is a normal float
LARGEST_BF16 = 255 * 2.0**120
LARGEST_WORD = 4095  # of the activations in int16; the weights take the other 19 bits of a sum
SUM_SCALE = 2.0**-20  # of sizes that are added up, so that they stay finite
BLOCK = 32  # elements of K that share a scale, or are rotated together
_MOST_RAW_CHANNELS = 4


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


def byte_blocks(x: Array) -> Codes:
    """Scales a block's peak to 127, in the very steps by which the kernel for weights in blocks rounds its rows."""
    peak = _peak(x)
    return Codes(np.rint(x * (127 / np.maximum(peak, np.float32(1e-36)))), peak / 127)


def words(x: Array) -> Codes:
    return symmetric(x, LARGEST_WORD)


def word_room(depth: float) -> float:
    """Returns what the sizes of a column's weights may add up to. Rounding adds a half to each, or doubles it."""
    return 0.999 * 2**31 / LARGEST_WORD - min(depth / 2, 2**18)


def word_weights(w: Array) -> Codes:
    """Takes the finest steps with which no sum of products can leave 32 bits. Sizes are added in the kernel's order."""
    sizes = np.pad(np.abs(w) * np.float32(SUM_SCALE), [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % BLOCK)])
    total = sizes.reshape(*w.shape[:-1], -1, BLOCK).cumsum(-2)[..., -1, :]
    while half := total.shape[-1] // 2:
        total = total[..., :half] + total[..., half:]
    by_sum = total * np.float32(1 / SUM_SCALE / word_room(w.shape[-1]))
    return _in_steps(w, _scale(np.maximum(by_sum, _peak(w) * np.float32(1 / 32767))))


def bounded_weights(w: Array) -> Codes:
    """Returns bytes whose products with any bytes can be summed in 16 bits, four at a time. K is a multiple of 8.

    Of each eight, one sum takes the weights 0, 1, 4 and 5, and another the rest. Neither the positive ones of a sum nor
    the negative ones add up to more than 128, though rounding may add 2.
    """
    sides = np.maximum(np.stack([w, -w], -1), 0).reshape(*w.shape[:-1], -1, 2, 2, 2, 2)
    sums = sides.sum(-2).sum(-3).reshape(*w.shape[:-1], -1)
    return _in_steps(w, _scale(_peak(sums) * np.float32(1 / 126)))


def nibbles(w: Array) -> Codes:
    """Returns codes from 0 to 15. Where the zero point has been rounded, one end of the range may be clipped."""
    low, high = w.min(-1, keepdims=True, initial=0), w.max(-1, keepdims=True, initial=0)
    scales = _scale((high / 2 - low / 2) * np.float32(2 / 15))
    rounded = _in_steps(w, scales, np.rint(-low * (1 / scales)))
    return replace(rounded, codes=np.clip(rounded.codes, 0, 15))


def rotated(x: Array) -> Array:
    """Returns the Hadamard transform of each block, which spreads an outlier. Done twice, it gives `BLOCK * x`."""
    for bit in range(BLOCK.bit_length() - 1):
        pairs = x.reshape(-1, 2, 1 << bit)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).reshape(x.shape)
    return x


def _bf16(x: Array) -> Array:
    """The largest floats, which would round to infinity, are rounded down."""
    clipped = np.where(np.isinf(x), x, np.clip(x, -LARGEST_BF16, LARGEST_BF16))
    return clipped.astype(BF16.numpy).astype(np.float32)


def _two_bf16(x: Array) -> Array:
    """The product of the two low halves, which three products leave out, is under 2**-16 of the whole."""
    high = _bf16(x)
    return np.asarray(high + _bf16(x - high))


@dataclass(frozen=True)
class Precision:
    """A row of activations becomes the codes of `rows`, and a column of weights those of `columns`.

    An operand without codes stays a float, which `floats` rounds.
    """

    name: str
    grade: int  # about the bits that it keeps; within a grade, the data decide which precision is the closer
    rows: Callable[[Array], Codes] | None = None
    columns: Callable[[Array], Codes] | None = None
    floats: Callable[[Array], Array] = np.asarray
    has_blocks: bool = False  # each with a scale of its own
    fallback: str = ""  # the nearest precision, for a layer that cannot have this one
    roundoff: float = 0.0  # of each of a softmax's weights, in attention
    rounds_residual: bool = False  # as it does a row of activations, so that no layer need store that in f32
    is_rotated: bool = False  # both operands are, before they are rounded, which leaves their product as it was

    def lhs(self, x: Array) -> Array:
        """Returns the values that are multiplied in the place of these activations."""
        if not self.rows:
            return self.floats(x)
        with np.errstate(all="ignore"):
            if self.is_rotated:
                return rotated(self.rows(rotated(x / BLOCK)).values())
            return self.rows(self._scaled_together(x)).values().reshape(x.shape)

    def rhs(self, w: Array) -> Array:
        """Returns the values that are multiplied in the place of these weights."""
        if not self.columns:
            return self.floats(w)
        values = self.weight_codes(w).values().reshape(w.shape)
        return rotated(values / BLOCK) if self.is_rotated else values

    def weight_codes(self, w: Array) -> Codes:
        """With blocks, they have an axis more than the weights."""
        assert self.columns
        with np.errstate(all="ignore"):
            return self.columns(rotated(w) if self.is_rotated else self._scaled_together(w))

    def _scaled_together(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], -1, BLOCK) if self.has_blocks else x


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("f32", 24),
        Precision("bf16x3", 16, floats=_two_bf16, roundoff=2**-17),
        Precision("int16", 10, words, word_weights, roundoff=2**-12),
        Precision("int16_residual", 10, words, word_weights, fallback="int16", rounds_residual=True),
        Precision("bf16", 10, floats=_bf16, roundoff=2**-9),
        Precision("int8_weights", 9, None, symmetric, has_blocks=True),
        Precision("int8_blocks", 8, byte_blocks, symmetric, has_blocks=True),
        Precision("int8_rotated", 8, unsigned_bytes, symmetric, fallback="int8", is_rotated=True),
        Precision("int8", 8, unsigned_bytes, symmetric),
        Precision("int8_residual", 8, unsigned_bytes, symmetric, fallback="int8", rounds_residual=True),
        Precision("int8_bounded_rotated", 8, unsigned_bytes, bounded_weights, fallback="int16", is_rotated=True),
        Precision("int8_bounded", 8, unsigned_bytes, bounded_weights, fallback="int16"),
        Precision("int4_blocks", 4, byte_blocks, nibbles, has_blocks=True),
    )
}


def has_window(match: Match) -> bool:
    """Says whether a sum takes in several pixels, or padding. A whole image then has one scale."""
    loops = match.loops
    sliding = [loop for axis in loops.lhs.axes if axis.loop is None for loop, _ in axis.terms]
    is_padded = any(axis.reads_padding(loops.extents) for axis in loops.lhs.axes)
    return is_padded or any(loop in loops.reductions and loops.extents[loop] != 1 for loop in sliding)


def reads_samples(match: Match) -> bool:
    """Says whether it is a convolution over as few channels as a picture or a sound has."""
    return match.loops.windowed and known_le(match.loops.extents[depth_loops(match)[-1]], _MOST_RAW_CHANNELS)


def depth_loops(match: Match) -> list[str]:
    """Returns the reduction's loops in the order of K: a window's first, and the channels last."""
    plain = {axis.loop for axis in match.loops.lhs.axes}
    return sorted(match.loops.reductions, key=lambda loop: loop in plain)


def rereads_operand(match: Match) -> bool:
    """Says whether the epilogue reads the very argument that is an operand, and so would see that rounded too."""
    operands = {operand.argument for operand in (match.lhs, match.rhs) if operand}
    return not match.stages and any(isinstance(step, Input) and step.argument in operands for step in match.epilogue)


def residual_of(match: Match) -> Input | None:
    """Returns the epilogue's only input in f32 that has an element for each of the result's, if it lies as they do."""
    extents = {loop: match.loops.extents[loop] for loop in match.loops.parallel}
    elements = match.result_type.elements
    inputs = [step for step in match.epilogue if isinstance(step, Input) and step.dtype == F32]
    whole = [one for one in inputs if one.access.runs(extents) == [(elements, 1)]]
    if len(whole) != 1 or match.arguments[whole[0].argument].elements != elements:
        return None
    return whole[0] if [one.argument for one in inputs].count(whole[0].argument) == 1 else None


def column_loops(match: Match) -> list[str]:
    assert match.rhs
    return [loop for loop in match.loops.parallel if match.rhs.access.moves(loop) and match.loops.extents[loop] != 1]


def columns_view(match: Match, operand: Input, array: Array, last: Sequence[str] = ()) -> Array:
    """Returns a view of an operand's array, with an axis for each parallel loop that moves it, and then those of K.

    The loops `last` take the place of K's.
    """
    loops = [loop for loop in match.loops.parallel if operand.access.moves(loop) and loop not in last]
    loops += last or depth_loops(match)
    shape = [fixed(match.loops.extents[loop]) for loop in loops]
    strides = [fixed(operand.access.stride(loop)) * array.itemsize for loop in loops]
    return np.lib.stride_tricks.as_strided(array.reshape(-1)[fixed(operand.access.offset) :], shape, strides)


def unmodelled_error(match: Match, precision: str) -> float:
    """Returns the relative error of what `rounded_arguments` cannot show.

    That is the rounding of a softmax's weights, which are no argument, and the product that bf16x3 leaves out.
    """
    return PRECISIONS[precision].roundoff if match.stages or precision == "bf16x3" else 0.0


def rounded_arguments(match: Match, precision: str, arguments: Sequence[Array]) -> list[Array]:
    """Returns the arguments on which the float match computes what the precision does. Its sizes must be fixed.

    In attention the roles change. The queries are rounded as columns of weights are, and all keys of a head as one row
    of activations, as are its values.
    """
    scheme, rounded = PRECISIONS[precision], list(arguments)
    residual = residual_of(match) if scheme.rounds_residual else None

    def round_operand(stage: Match, operand: Input | None, rounding: Callable[[Array], Array], more: int = 0) -> None:
        """A row is made of K, and of so many `more` axes before it."""
        assert operand
        array = np.array(rounded[operand.argument], np.float32, order="C")
        if operand is stage.lhs and stage.loops.windowed:
            image = stage.loops.lhs
            channels = next(at for at, axis in enumerate(image.axes) if axis.loop in stage.loops.reductions)
            view = np.moveaxis(array.reshape(fixed_shape(image.type.shape)), channels, -1)
            axes = view.ndim - 1 if has_window(stage) else 1
        elif operand is residual:
            view, axes = columns_view(stage, operand, array, column_loops(stage)), 1
        else:
            view, axes = columns_view(stage, operand, array), len(stage.loops.reductions) + more
        if view.size:
            view[...] = rounding(view.reshape(-1, math.prod(view.shape[view.ndim - axes :]))).reshape(view.shape)
        rounded[operand.argument] = array.astype(arguments[operand.argument].dtype, copy=False)

    if precision == "f32":
        return rounded
    if match.stages:
        round_operand(match.stages[0], match.stages[0].lhs, scheme.rhs)
        for stage in (match.stages[0], match):
            round_operand(stage, stage.rhs, scheme.lhs, more=1)
    elif scheme.columns:
        for operand in filter(None, (match.lhs, residual)):
            round_operand(match, operand, scheme.lhs)
        round_operand(match, match.rhs, scheme.rhs)
    else:  # each element is rounded alone, so any op will do
        for operand in filter(None, (match.lhs, match.rhs)):
            given = arguments[operand.argument]
            rounded[operand.argument] = scheme.floats(given.astype(np.float32)).astype(given.dtype)
    return rounded

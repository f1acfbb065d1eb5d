"""The two sets of inputs that every generated kernel must get right, with their answers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilegauge.core.cases import Array, Case, Expected
from tilegauge.frontends.ops.quantized_cases import Reference, Shapes, quantized_cases, random_bytes
from tilegauge.frontends.tolerance import ROUNDING_MARGIN
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.sizes import fixed, fixed_shape
from tilegauge.ir.types import F32

# Products of such integers already overflow the 11 bits of f16, so too narrow an accumulator shows.
LARGEST_SMALL_INTEGER = 63
# Winograd's transforms work in quarters, and their sums can be this many times those of the plain convolution.
WINOGRAD_GROWTH = 36
GELU_SLOPE = 1.13
ERF_ERROR = 16 * F32.roundoff  # compilers approximate erf by polynomials


def cases_of(loops: Loops, shapes: Shapes, reference: Reference, has_constant_weights: bool) -> list[Case]:
    """Returns an op's cases with their answers. The last is the one that is timed."""
    weights = constant_weights(loops, shapes) if has_constant_weights else None
    if loops.quantization:
        cases = quantized_cases(loops, shapes, reference, weights)
    else:
        cases = [make(loops, shapes, reference, weights) for make in (exact_case, random_case)]
    return cases if weights is None else [replace(case, inputs=case.inputs[:1] + case.inputs[2:]) for case in cases]


def constant_weights(loops: Loops, shapes: Shapes) -> Array:
    """Returns weights that suit both cases: any bytes, or else those of the exact case, brought below 1 if floats."""
    if loops.rhs.dtype.bits == 8:
        return random_bytes(np.random.default_rng(3), shapes[1], is_signed=True)
    _, weights, _, largest = _exact_operands(loops, shapes)
    return (weights / _weight_divisor(loops, largest)).astype(loops.rhs.dtype.numpy)


def _weight_divisor(loops: Loops, largest: int) -> int:
    return 1 << (largest - 1).bit_length() if loops.rhs.dtype.is_float else 1


def exact_case(loops: Loops, shapes: Shapes, reference: Reference, weights: Array | None = None) -> Case:
    """Integers so small, and so few, that no order of summation can round. The answer must match bit for bit."""
    lhs, rhs, bias, largest = _exact_operands(loops, shapes)
    if weights is not None:
        lhs, rhs = lhs.astype(np.int32) * _weight_divisor(loops, largest), weights
    return _case("exact integers", loops, lhs, rhs, bias, reference, rounding=0.0)


def _exact_operands(loops: Loops, shapes: Shapes) -> tuple[Array, Array, Array | None, int]:
    """Returns the two operands, the bias, and the largest size of an operand's element."""
    rng, depth = np.random.default_rng(1), fixed(loops.depth)
    limit = 2**loops.result.dtype.precision_bits - 1
    if loops.windowed:
        limit = min(limit, 2**F32.precision_bits // WINOGRAD_GROWTH)
    largest_bias = min(limit // 8, LARGEST_SMALL_INTEGER)
    limit -= largest_bias
    largest = max(1, min(math.isqrt(limit // depth), LARGEST_SMALL_INTEGER))
    terms = min(depth, limit // largest**2)
    # Sums lean one standard deviation to the positive, so that a relu hides only a few of them.
    positive = (1 + min(terms**-0.25, 0.85)) / 2

    def integers(shape: tuple[int, ...], high: int) -> Array:
        signs = np.where(rng.random(shape, np.float32) < positive, np.int8(1), np.int8(-1))
        signs *= rng.integers(1, high + 1, shape, np.int8)
        return signs

    lhs, rhs = (integers(shape, largest) for shape in shapes[:2])
    if terms < depth:
        # The larger operand has more rows to spread its gaps over, so every term still counts in some sum.
        thin_lhs = not loops.lhs.windowed and lhs.size > rhs.size
        array, operand = (lhs, loops.lhs) if thin_lhs else (rhs, loops.rhs)
        array *= _kept_terms(loops, operand, terms, rng).reshape(array.shape)
    bias = integers((fixed(loops.bias.type.elements),), largest_bias) if loops.bias else None
    return lhs, rhs, bias, largest


def _kept_terms(loops: Loops, operand: Operand, terms: int, rng: np.random.Generator) -> Array:
    """A mask over the operand that leaves exactly `terms` of the terms of each sum."""
    depth = fixed(loops.depth)
    summed = fixed_shape(axis.extent if axis.loop in loops.reductions else 1 for axis in operand.axes)
    rows = fixed_shape(1 if axis.loop in loops.reductions else axis.extent for axis in operand.axes)
    position = rng.permutation(depth).reshape(summed) + terms * np.arange(math.prod(rows)).reshape(rows)
    return position % depth < terms


def random_case(loops: Loops, shapes: Shapes, reference: Reference, weights: Array | None = None) -> Case:
    """Reals in [-1, 1), within a bound from the accumulator's type and the sum's length; or large integers, exactly."""
    rng, depth = np.random.default_rng(2), fixed(loops.depth)
    dtype = loops.lhs.dtype

    def values(shape: tuple[int, ...]) -> Array:
        if dtype.is_float:
            return 2 * rng.random(shape, np.float32) - 1
        high = 2**dtype.precision_bits if dtype.size_bytes == 1 else max(2, math.isqrt(2**30 // depth))
        return rng.integers(-high, high, shape, dtype.numpy)

    lhs, rhs = values(shapes[0]), values(shapes[1]) if weights is None else weights
    bias = values((fixed(loops.bias.type.elements),)) if loops.bias else None
    rounding = ROUNDING_MARGIN * loops.result.dtype.roundoff * math.sqrt(depth)
    return _case("random values", loops, lhs, rhs, bias, reference, rounding)


def _case(
    name: str, loops: Loops, lhs: Array, rhs: Array, bias: Array | None, reference: Reference, rounding: float
) -> Case:
    dtype = loops.result.dtype
    inputs = [lhs.astype(loops.lhs.dtype.numpy), rhs.astype(loops.rhs.dtype.numpy)]
    total = np.ascontiguousarray(reference(*(array.astype(np.float64) for array in inputs)))
    shape, total = total.shape, total.reshape(fixed_shape(loops.result.type.shape))
    tolerance: Array | float = 0.0
    if rounding:
        tolerance = rounding * (math.sqrt(fixed(loops.depth)) / 3 + np.abs(total))
    if not dtype.is_float:
        total = total.astype(np.int64).astype(dtype.numpy)  # integers wrap around, here and in the epilogue
    for step in loops.epilogue:
        if step == "bias":
            assert bias is not None and loops.bias
            inputs.append(bias.astype(dtype.numpy))
            along = [fixed(axis.extent) if axis.loop in loops.bias.loops else 1 for axis in loops.result.axes]
            total = total + inputs[-1].astype(total.dtype).reshape(along)
        elif step == "relu":
            total = np.maximum(total, 0)
        else:
            tolerance = GELU_SLOPE * tolerance + ERF_ERROR * (1 + np.abs(total))
            erf = np.fromiter(map(math.erf, (total * math.sqrt(0.5)).flat), np.float64, total.size)
            total = 0.5 * total * (1 + erf.reshape(total.shape))
        if isinstance(tolerance, np.ndarray):
            tolerance += 3 * dtype.roundoff * np.abs(total)
    if isinstance(tolerance, np.ndarray):
        expected = Expected(total.astype(np.float32).reshape(shape), tolerance.astype(np.float32).reshape(shape))
    else:
        expected = Expected(total.astype(dtype.numpy).reshape(shape), 0.0)
    return Case(name, tuple(inputs), (expected,))

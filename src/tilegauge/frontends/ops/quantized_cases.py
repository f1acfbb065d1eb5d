"""Inputs for a generated kernel of bytes, with its exact answers. Bytes are passed as signed, as MLIR has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilegauge.core.cases import Array, Case, Expected
from tilegauge.ir.loops import Loops, Operand, Quantization
from tilegauge.ir.sizes import fixed, fixed_shape

Reference: TypeAlias = Callable[[Array, Array], Array]
Shapes: TypeAlias = Sequence[tuple[int, ...]]
PLAIN = Quantization(True, 0, 0, 0, None)

_TYPICAL_RESULT = 60  # after the scale, so that most results lie within a byte and some are clipped


def random_bytes(rng: np.random.Generator, shape: tuple[int, ...], is_signed: bool) -> Array:
    return rng.integers(-128, 128, shape, np.int8).view(np.int8 if is_signed else np.uint8)


def quantized_cases(loops: Loops, shapes: Shapes, reference: Reference, weights: Array | None) -> list[Case]:
    """The first has only the least and the greatest bytes, which shows a sum that saturates."""
    rng, is_signed = np.random.default_rng(4), (loops.quantization or PLAIN).is_signed

    def extremes(array: Array) -> Array:
        limits = np.iinfo(array.dtype)
        return np.where(rng.random(array.shape, np.float32) < 0.75, limits.max, limits.min).astype(array.dtype)

    lhs, rhs = random_bytes(rng, shapes[0], is_signed), random_bytes(rng, shapes[1], is_signed=True)
    return [
        _case("extreme values", loops, extremes(lhs), extremes(rhs) if weights is None else weights, reference),
        _case("random values", loops, lhs, rhs if weights is None else weights, reference),
    ]


def peer_case(loops: Loops, shapes: Shapes, reference: Reference) -> Case:
    """The peer gets bytes with their true sign, and weights of seven bits: on others, its sums may saturate."""
    rng, quantization = np.random.default_rng(4), loops.quantization or PLAIN
    lhs, rhs = random_bytes(rng, shapes[0], quantization.is_signed), random_bytes(rng, shapes[1], is_signed=True)
    case = _case("random values", loops, lhs, rhs // 2, reference)
    assert case.expected
    values = case.expected[0].values
    expected = Expected(values.view(lhs.dtype), 1) if quantization.scales else Expected(values, 0)
    return replace(case, inputs=(lhs, *case.inputs[1:]), expected=(expected,))


def _case(name: str, loops: Loops, lhs: Array, rhs: Array, reference: Reference) -> Case:
    rng, quantization = np.random.default_rng(5), loops.quantization or PLAIN
    exact = reference(lhs.astype(float) - quantization.zero_point, rhs.astype(float) - quantization.weight_zero_point)
    total = exact.astype(np.int64).astype(loops.result.dtype.numpy).reshape(fixed_shape(loops.result.type.shape))
    typical = max(1, int(np.sqrt(np.mean(np.square(total, dtype=float)))))
    inputs = [lhs.view(np.int8), rhs]

    def spread(vector: Array, operand: Operand) -> Array:
        return vector.reshape([fixed(axis.extent) if axis.loop in operand.loops else 1 for axis in loops.result.axes])

    for step in loops.epilogue:
        if step == "bias" and loops.bias:
            inputs.append(rng.integers(-typical, typical + 1, fixed(loops.bias.type.elements)).astype(total.dtype))
            total = total + spread(inputs[-1], loops.bias)
        else:
            total = np.maximum(total, 0)
    if scales := quantization.scales:
        inputs.append(
            (rng.uniform(0.5, 1.5, fixed(scales.type.elements)) * _TYPICAL_RESULT / typical).astype(np.float32)
        )
        rounded = np.rint(total.astype(np.float32) * spread(inputs[-1], scales)) + quantization.result_zero_point
        total = rounded.clip(np.iinfo(lhs.dtype).min, np.iinfo(lhs.dtype).max).astype(lhs.dtype).view(np.int8)
    return Case(name, tuple(inputs), (Expected(np.ascontiguousarray(total).reshape(exact.shape), 0.0),))

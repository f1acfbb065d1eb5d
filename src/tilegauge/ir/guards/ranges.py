"""The values that an integer in the body of an op can take, whatever the elements are.

A table of activations is indexed by a byte, and JAX clamps its indices. Neither needs a guard.
"""

import operator
from collections.abc import Callable

from tilegauge.ir.ops import Value

# Each rises or falls with each operand, so that its extremes lie at the operands' own.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": min,
    "arith.maxsi": max,
}
_SIGNED_CASTS = ("arith.extsi", "arith.trunci", "arith.index_cast")
_UNSIGNED_CASTS = ("arith.extui", "arith.index_castui")
_MOST_STEPS = 12  # back from the value


def _bits(value: Value) -> int:
    return int(getattr(value.type.raw, "width", 64))


def ends_of(value: Value, steps: int = _MOST_STEPS) -> tuple[int, int]:
    """Returns the least and the greatest value, as signed numbers."""
    half = 2 ** (_bits(value) - 1)
    low, high = (_worked_out(value, steps) if steps else None) or (-half, half - 1)
    return (low, high) if -half <= low and high < half else (-half, half - 1)


def _worked_out(value: Value, steps: int) -> tuple[int, int] | None:
    op = value.producer
    if not op or not op.name.startswith("arith."):
        return None
    if op.name == "arith.constant":
        return (number := op.integer("value") or 0), number
    if op.name in (*_SIGNED_CASTS, *_UNSIGNED_CASTS):
        low, high = ends_of(op.operands[0], steps - 1)
        return (low, high) if low >= 0 or op.name in _SIGNED_CASTS else (0, 2 ** _bits(op.operands[0]) - 1)
    if op.name not in (*_MONOTONIC, "arith.andi", "arith.shrsi", "arith.shrui"):
        return None
    left, right = (ends_of(operand, steps - 1) for operand in op.operands)
    if op.name == "arith.andi":
        masks = [high for low, high in (left, right) if low >= 0]
        return (0, min(masks)) if masks else None
    if op.name in _MONOTONIC:
        corners = [_MONOTONIC[op.name](one, other) for one in left for other in right]
        return min(corners), max(corners)
    if not 0 <= right[0] == right[1] < _bits(value):
        return None
    low, high = left if left[0] >= 0 or op.name == "arith.shrsi" else (0, 2 ** _bits(value) - 1)
    return low >> right[0], high >> right[0]

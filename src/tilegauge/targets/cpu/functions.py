"""Shorter code than IREE's own for the functions that epilogues spend their time in.

The polynomials are minimax fits. In f32, `exp` is within 3 units in the last place, and `erf` within 4e-7 of its value.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from tilegauge.ir.types import F32, I32, DType
from tilegauge.ir.writing.executable import Executable, Vector

# Twice e**r for r within log(2) / 2 of 0. Half a power of two makes up for it, and lets the greatest floats be reached.
_TWICE_EXP = (2.0, 1.99999941, 0.999982981, 0.333352731, 0.083795996, 0.0165806401)
_EXP_RANGE = (-87.5, 89.5)  # beyond these it is 0 or infinite
_LOG_2 = (0.693359375, -2.12194440e-4)  # in two parts, of which the first has few digits
_WHOLE = 1.5 * 2**23  # a sum with this is whole, and its last bits are the other term
_ROUNDER = _WHOLE + 126  # with this they are a float's exponent for half of 2**n
# erf(x) is x times the quotient of these two in x**2.
_ERF_ABOVE = (1.1283791, 0.19040874, 0.052748967, 0.0037657013, 0.0002848823, 2.0500372e-06)
_ERF_BELOW = (1.0, 0.50207806, 0.11411, 0.014969384, 0.0011625518, 3.809118e-05)
_ERF_END = 3.84  # where that is exactly 1
_RESCALINGS = (("ogt", 2.0**126, 2.0**-2), ("olt", 2.0**-126, 2.0**24))  # of a divisor that is beyond the bound


def _number(code: Executable, value: float, like: Vector) -> Vector:
    return code.constant(f"{value:.9e}", like.lanes, like.dtype)


def _polynomial(code: Executable, coefficients: Sequence[float], x: Vector) -> Vector:
    total = _number(code, coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = code.multiply_add(total, x, _number(code, coefficient, x))
    return total


def _extreme(predicate: str, code: Executable, x: Vector, y: Vector) -> Vector:
    """The greater or the lesser, and NaN if either is. It does not tell 0 from -0, which would take twice as long."""
    is_chosen = code.apply("arith.ori", code.compare(predicate, x, y), code.compare("uno", x, x))
    return code.apply("arith.select", is_chosen, x, y)


def _clamped(code: Executable, x: Vector, low: float, high: float) -> Vector:
    """A NaN stays one."""
    for predicate, bound in (("olt", _number(code, low, x)), ("ogt", _number(code, high, x))):
        x = code.apply("arith.select", code.compare(predicate, x, bound), bound, x)
    return x


def _exp(code: Executable, x: Vector) -> Vector:
    x, rounder = _clamped(code, x, *_EXP_RANGE), _number(code, _ROUNDER, x)
    shifted = code.multiply_add(x, _number(code, 1 / math.log(2), x), rounder)
    whole = code.apply("arith.subf", shifted, rounder)
    for part in _LOG_2:
        x = code.multiply_add(whole, _number(code, -part, x), x)
    bits = code.apply("arith.shli", code.apply("arith.bitcast", shifted, dtype=I32), code.constant("23", x.lanes, I32))
    return code.apply("arith.mulf", _polynomial(code, _TWICE_EXP, x), code.apply("arith.bitcast", bits, dtype=F32))


def _erf(code: Executable, x: Vector) -> Vector:
    x = _clamped(code, x, -_ERF_END, _ERF_END)
    square = code.apply("arith.mulf", x, x)
    above = code.apply("arith.mulf", x, _polynomial(code, _ERF_ABOVE, square))
    return code.apply("arith.divf", above, _polynomial(code, _ERF_BELOW, square))


def rounded_within(code: Executable, x: Vector, low: int, high: int) -> Vector:
    """Returns the nearest i32 within the bounds, and `low` for a NaN. Packing it into bytes then clips for nothing."""
    below, rounder = _number(code, low - 1, x), _number(code, _WHOLE, x)
    shifted = code.apply("arith.addf", code.apply("arith.select", code.compare("ogt", x, below), x, below), rounder)
    whole = code.apply("arith.subi", *(code.apply("arith.bitcast", one, dtype=I32) for one in (shifted, rounder)))
    whole = code.apply("arith.maxsi", whole, code.constant(str(low), x.lanes, I32))
    return code.apply("arith.minsi", whole, code.constant(str(high), x.lanes, I32))


def times_reciprocal(code: Executable, x: Vector, divisor: Vector, may_be_extreme: bool) -> Vector:
    """Stands for a division by a number that many elements share. It may be off by one unit in the last place.

    The reciprocal of a number at either end of the range is no normal float, so both sides are scaled first.
    """
    if may_be_extreme:
        size, scale = code.apply("math.absf", divisor), _number(code, 1, x)
        for predicate, bound, factor in _RESCALINGS:
            is_beyond = code.compare(predicate, size, _number(code, bound, x))
            scale = code.apply("arith.select", is_beyond, _number(code, factor, x), scale)
        x, divisor = (code.apply("arith.mulf", side, scale) for side in (x, divisor))
    return code.apply("arith.mulf", x, code.apply("arith.divf", _number(code, 1, x), divisor))


_IN_F32: dict[str, Callable[..., Vector]] = {"math.exp": _exp, "math.erf": _erf}
_EXTREMES = {"arith.maximumf": "ogt", "arith.minimumf": "olt"}  # IREE does not compile its own for vectors of f16


def apply(
    code: Executable,
    op: str,
    *operands: Vector,
    dtype: DType | None = None,
    attributes: Mapping[str, str] | None = None,
) -> Vector:
    """Is `Executable.apply`, but with our own code for the ops that we have any for."""
    if op in _IN_F32 and operands[0].dtype == F32:
        return _IN_F32[op](code, *operands)
    if op in _EXTREMES:
        return _extreme(_EXTREMES[op], code, *operands)
    return code.apply(op, *operands, dtype=dtype, attributes=attributes)

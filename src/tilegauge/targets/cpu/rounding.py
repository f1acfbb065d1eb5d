"""Rounds floats to whole numbers with a scale, to the very codes that `targets/precisions.py` defines.

A row is read twice, in vectors of one block: once to measure it, and once to round it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilegauge.ir.sizes import Size, typical
from tilegauge.ir.types import F32, I8, I32, DType
from tilegauge.ir.writing.executable import Executable, Vector
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.precisions import BLOCK, LEAST_SCALE, SUM_SCALE, word_room

_ROUNDER = 1.5 * 2**23  # a sum with this is whole, and its last bits are that whole number
_SIGN = -(2**31)
_ROW_CYCLES, _VECTOR_CYCLES, _ROTATION_CYCLES = 15, 4, 4


def _number(code: Executable, value: float, like: Vector) -> Vector:
    return code.constant(f"{value:.17e}" if like.dtype.is_float else str(value), like.lanes, like.dtype)


def _times(code: Executable, x: Vector, factor: float) -> Vector:
    return code.apply("arith.mulf", x, _number(code, factor, x))


def _bits(code: Executable, x: Vector) -> Vector:
    return code.apply("arith.bitcast", x, dtype=I32)


def _float(code: Executable, bits: Vector) -> Vector:
    return code.apply("arith.bitcast", bits, dtype=F32)


def _swapped(code: Executable, x: Vector, distance: int) -> Vector:
    return code.shuffle(x, x, [lane ^ distance for lane in range(x.lanes)])


@dataclass(frozen=True)
class Steps:
    """How a row is rounded, in f32. Each lane is for another row."""

    scale: Vector
    zero_point: Vector


@dataclass(frozen=True)
class Symmetric:
    """Gives the element of the greatest size the code `largest`, or its opposite.

    Sizes are compared as bits, among which a NaN is the greatest. So a row's scale is finite only if all of it is.
    """

    dtype: DType = I8
    largest: int = 127
    shift: int = 0  # is added to every code, and to the zero point
    rotation: float = 0.0  # what the elements are multiplied by before they are rotated; 0 if they are not

    @property
    def combiners(self) -> tuple[str, ...]:
        """The op that reduces each of the `terms`. Zeros change no total."""
        return ("arith.maxsi", "arith.maxui")

    @property
    def bits(self) -> int:
        """Of a code as it is stored."""
        return self.dtype.bits

    def block_cycles(self, cpu: Cpu) -> float:
        """Returns the cost of a block that is read from another core's cache, and measured or rounded."""
        return BLOCK * F32.size_bytes / cpu.vector_bytes * (_VECTOR_CYCLES + _ROTATION_CYCLES * bool(self.rotation))

    def cycles(self, cpu: Cpu, length: Size) -> float:
        """Returns the cost of a row."""
        return _ROW_CYCLES + typical(length) / BLOCK * self.block_cycles(cpu)

    def prepared(self, code: Executable, x: Vector) -> Vector:
        """Returns a block as it is measured and rounded."""
        if not self.rotation:
            return x
        x = _times(code, x, self.rotation)
        for distance in (1 << bit for bit in range(BLOCK.bit_length() - 1)):
            signs = str([-1.0 if lane & distance else 1.0 for lane in range(BLOCK)])
            x = code.multiply_add(x, code.constant(signs, BLOCK, F32), _swapped(code, x, distance))
        return x

    def terms(self, code: Executable, x: Vector) -> list[Vector]:
        return [_bits(code, x)] * 2

    def measured(self, code: Executable, totals: Sequence[Vector], x: Vector) -> list[Vector]:
        return list(map(code.apply, self.combiners, totals, self.terms(code, x)))

    def start(self, code: Executable) -> list[Vector]:
        return [code.zeros(BLOCK, term.dtype) for term in self.terms(code, code.zeros(BLOCK, F32))]

    def reduced(self, code: Executable, totals: Sequence[Vector]) -> list[Vector]:
        """Combines the lanes of each total."""

        def one_lane(op: str, total: Vector) -> Vector:
            while half := total.lanes // 2:
                total = code.apply(op, *(code.shuffle(total, total, range(at, at + half)) for at in (0, half)))
            return total

        return list(map(one_lane, self.combiners, totals))

    def _ends(self, code: Executable, totals: Sequence[Vector]) -> tuple[Vector, Vector]:
        """Returns how far the row reaches above zero and below it, as bits."""
        sign = _number(code, _SIGN, totals[1])
        return totals[0], code.apply("arith.xori", code.apply("arith.maxui", totals[1], sign), sign)

    def _peak(self, code: Executable, totals: Sequence[Vector]) -> Vector:
        return _float(code, code.apply("arith.maxsi", *self._ends(code, totals)))

    def _scale(self, code: Executable, step: Vector) -> Vector:
        return _float(code, code.apply("arith.maxui", _bits(code, step), _bits(code, _number(code, LEAST_SCALE, step))))

    def steps(self, code: Executable, totals: Sequence[Vector]) -> Steps:
        """Takes the totals of a row in each lane."""
        scale = self._scale(code, _times(code, self._peak(code, totals), 1 / self.largest))
        return Steps(scale, code.zeros(scale.lanes, F32))

    def zero_point(self, code: Executable, steps: Steps) -> Vector:
        """Returns the code of 0, in i32."""
        rounder = self._rounder(code, steps)
        return code.apply("arith.subi", _bits(code, rounder), _bits(code, _number(code, _ROUNDER, rounder)))

    def _rounder(self, code: Executable, steps: Steps) -> Vector:
        return code.apply("arith.addf", steps.zero_point, _number(code, _ROUNDER + self.shift, steps.scale))

    def factors(self, code: Executable, steps: Steps) -> tuple[Vector, Vector]:
        """Returns what `codes` multiplies by and adds."""
        return code.apply("arith.divf", _number(code, 1, steps.scale), steps.scale), self._rounder(code, steps)

    def codes(self, code: Executable, factors: tuple[Vector, Vector], x: Vector) -> Vector:
        inverse, rounder = (code.shuffle(factor, factor, [0] * x.lanes) for factor in factors)
        return code.convert(_bits(code, code.multiply_add(x, inverse, rounder)), self.dtype)


@dataclass(frozen=True)
class Ranged(Symmetric):
    """Spreads the row's range over `largest` steps, from a zero point that `whole` makes a whole number."""

    largest: int = 254
    whole: str = "math.ceil"

    def steps(self, code: Executable, totals: Sequence[Vector]) -> Steps:
        above, below = map(partial(_float, code), self._ends(code, totals))
        half = code.apply("arith.addf", _times(code, above, 0.5), _times(code, below, 0.5))
        scale = self._scale(code, _times(code, half, 2 / self.largest))
        inverse = code.apply("arith.divf", _number(code, 1, scale), scale)
        return Steps(scale, code.apply(self.whole, code.apply("arith.mulf", below, inverse)))


@dataclass(frozen=True)
class Nibbles(Ranged):
    """Two codes share a byte, the first in its low half."""

    largest: int = 15
    whole: str = "math.roundeven"

    @property
    def bits(self) -> int:
        return 4

    def codes(self, code: Executable, factors: tuple[Vector, Vector], x: Vector) -> Vector:
        codes = super().codes(code, factors, x)
        codes = code.apply("arith.maxsi", codes, code.zeros(BLOCK, I8))
        codes = code.apply("arith.minsi", codes, _number(code, self.largest, codes))
        low, high = (code.shuffle(codes, codes, range(first, BLOCK, 2)) for first in (0, 1))
        return code.apply("arith.ori", low, code.apply("arith.shli", high, _number(code, 4, high)))


@dataclass(frozen=True)
class BoundedWeights(Symmetric):
    """Measures the sums of four weights that are added in 16 bits, the positive ones apart from the negative."""

    largest: int = 126

    def terms(self, code: Executable, x: Vector) -> list[Vector]:
        zeros, terms = code.zeros(BLOCK, F32), []
        for beyond in ("ugt", "ult"):
            sums = code.apply("arith.select", code.compare(beyond, x, zeros), x, zeros)
            for distance in (1, 4):
                sums = code.apply("arith.addf", sums, _swapped(code, sums, distance))
            terms.append(_bits(code, sums))
        return terms


@dataclass(frozen=True)
class WordWeights(Symmetric):
    """Also sums the sizes of a column's `depth` weights, which bound every sum of its products."""

    largest: int = 32767
    depth: float = math.inf  # if it is open

    @property
    def combiners(self) -> tuple[str, ...]:
        return ("arith.maxsi", "arith.addf")

    def terms(self, code: Executable, x: Vector) -> list[Vector]:
        sizes = code.apply("math.absf", x)
        return [_bits(code, sizes), _times(code, sizes, SUM_SCALE)]

    def _peak(self, code: Executable, totals: Sequence[Vector]) -> Vector:
        return _float(code, totals[0])

    def steps(self, code: Executable, totals: Sequence[Vector]) -> Steps:
        by_sum = _times(code, totals[1], 1 / SUM_SCALE / word_room(self.depth))
        by_peak = super().steps(code, totals)
        scale = code.apply("arith.maxui", _bits(code, by_sum), _bits(code, by_peak.scale))
        return Steps(_float(code, scale), by_peak.zero_point)

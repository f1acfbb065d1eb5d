"""Brings an operand's elements into the type that an instruction takes."""

from __future__ import annotations

from dataclasses import dataclass

from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.types import BF16, F32, I8, I16, I32, U8, DType
from tilegauge.ir.writing.executable import Executable, Vector
from tilegauge.targets.precisions import LARGEST_BF16


@dataclass(frozen=True)
class Recoding:
    """Here `ui8` stands for unsigned bytes. In the code that is written, integers have no sign."""

    source: DType
    target: DType

    @classmethod
    def of(cls, operand: Input, target: DType) -> Recoding:
        return cls(U8 if operand.encoding and not operand.encoding.is_signed else operand.dtype, target)

    @property
    def is_needed(self) -> bool:
        return self.source != self.target

    @property
    def stored(self) -> DType:
        """The type of the elements that it gives. IREE would turn arithmetic on bf16 into f32, so they are bits."""
        return {U8: I8, BF16: I16}.get(self.target, self.target)

    @property
    def shift(self) -> int:
        """What it adds to each value."""
        return {(I8, U8): 128, (U8, I8): -128}.get((self.source, self.target), 0)

    def apply(self, code: Executable, vector: Vector) -> Vector:
        if self.shift:
            return code.apply("arith.xori", vector, code.constant("-128", vector.lanes, I8))
        if (self.source, self.target) == (F32, BF16):
            return _rounded_to_bf16(code, vector)
        if self.target == BF16:
            return code.apply("arith.bitcast", vector, dtype=I16)
        return code.convert(vector, self.stored, is_signed=self.source != U8)


def _rounded_to_bf16(code: Executable, vector: Vector) -> Vector:
    """Rounds to the nearest, and a tie to the even one. A NaN stays one, and no finite number overflows."""
    one, sixteen, half, nan = (code.constant(str(n), vector.lanes, I32) for n in (1, 16, 0x7FFF, 0x7FC00000))
    bits = code.apply("arith.bitcast", vector, dtype=I32)
    is_nan = code.compare("uno", vector, vector)
    is_odd = code.apply("arith.andi", code.apply("arith.shrui", bits, sixteen), one)
    rounded = code.apply("arith.addi", code.apply("arith.addi", bits, half), is_odd)
    largest = code.constant(f"{LARGEST_BF16:.17e}", vector.lanes, F32)
    rounded = code.apply("arith.select", code.compare("ogt", code.apply("math.absf", vector), largest), bits, rounded)
    return code.convert(code.apply("arith.shrui", code.apply("arith.select", is_nan, nan, rounded), sixteen), I16)

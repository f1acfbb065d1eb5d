"""Recognises an operand that is worked out from bytes, as `scale * (byte - zero_point)`.

The steps may lie in the body of the op itself, as in linalg's quantized ops, or in elementwise ops before it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilegauge.ir.matching.reads import Read, constant_of, holds_codes
from tilegauge.ir.ops import Op, Value

_SIGNED, _UNSIGNED = ("arith.extsi", "arith.sitofp"), ("arith.extui", "arith.uitofp")


@dataclass(frozen=True)
class Scalar:
    """A value in the body of `op`, whose operands are read by `reads`. The ops in `claimed` are not looked into."""

    value: Value
    op: Op
    reads: Sequence[Read]
    claimed: Collection[Op]

    @property
    def name(self) -> str:
        return self.value.producer.name if self.value.producer else ""

    @property
    def read(self) -> Read | None:
        """The operand of `op` that it is an element of, if it is one."""
        number = self.value.argument_number
        return None if number is None or number >= len(self.reads) else self.reads[number].behind_views(self.claimed)

    @property
    def constant(self) -> Op | None:
        """The op that gives it, or that gives the whole operand, if that is a single number."""
        return constant_of(self.read.value if self.read else self.value)

    @property
    def passed(self) -> tuple[Op, ...]:
        """The ops that make it what it is. A number that is given as an operand of its own is one."""
        if not self.read:
            return self.reads[0].passed
        return (*self.read.passed, *([self.constant] if self.constant and not self.read.value.type.tensor else []))

    def operand(self, number: int) -> Scalar:
        assert self.value.producer
        return replace(self, value=self.value.producer.operands[number])

    def computed(self) -> Scalar:
        """Returns the same value where it is worked out, which may be in an op before this one."""
        reads = self.read.of_producer(self.claimed) if self.read else []
        if not reads:
            return self
        op = reads[0].user
        return Scalar(op.body[-1].operands[0], op, reads, self.claimed).computed()

    def before_widening(self) -> Scalar:
        """Goes back through the conversions that lose nothing, up to the one that takes a byte."""
        scalar = self.computed()
        if scalar.name in _SIGNED and not holds_codes(scalar.operand(0).value):
            return scalar.operand(0).before_widening()
        return scalar

    def byte(self) -> Scalar | None:
        """Returns the element of a tensor of bytes that this value widens, if it does."""
        source = self.operand(0) if self.name in _SIGNED + _UNSIGNED else None
        return source if source and source.read and holds_codes(source.value) else None


@dataclass(frozen=True)
class Decoding:
    byte: Read
    is_signed: bool
    zero_point: Scalar | None  # a byte of the same sign, or a constant of whole numbers that such a byte can hold
    scale: Scalar | None  # in f32
    passed: tuple[Op, ...]

    def is_even_along(self, loops: Collection[str]) -> bool:
        """Says whether the scale and the zero point stay the same along the loops."""
        reads = [scalar.read for scalar in (self.zero_point, self.scale) if scalar and scalar.read]
        return not any(read.access.moves(loop) and read.extents[loop] != 1 for read in reads for loop in loops)


def decoding(term: Scalar) -> Decoding | None:
    """Returns how the term comes from a byte, if it does."""
    if str(term.value.type) not in ("f32", "i32", "i64"):
        return None
    term, scale, zero_point = term.computed(), None, None
    if term.name == "arith.mulf":
        term, scale = term.operand(0), term.operand(1)
        if not scale.read and not scale.constant:
            return None
    term = term.before_widening()
    if term.name in ("arith.subi", "arith.subf"):
        term, zero_point = term.operand(0).before_widening(), term.operand(1).before_widening()
    byte, is_signed = term.byte(), term.name in _SIGNED
    if not byte or not byte.read:
        return None
    held = _in_range(zero_point, is_signed) if zero_point else None
    if zero_point and not held:
        return None
    passed = tuple(op for scalar in (byte, held, scale) if scalar for op in scalar.passed)
    if held and held.constant and not held.constant.number("value"):
        # The op that gives the zero is then part of the match, so that one with another zero point is not taken.
        return Decoding(byte.read, is_signed, None, scale, (*passed, held.constant) if held.read else passed)
    return Decoding(byte.read, is_signed, held, scale, passed)


def _in_range(zero_point: Scalar, is_signed: bool) -> Scalar | None:
    if byte := zero_point.byte():
        return byte if (zero_point.name in _SIGNED) == is_signed else None
    source = (zero_point.read.value if zero_point.read else zero_point.value).producer
    numbers = source.numbers("value") if source and source.name == "arith.constant" else set()
    return zero_point if numbers and numbers <= set(range(-128, 128) if is_signed else range(256)) else None

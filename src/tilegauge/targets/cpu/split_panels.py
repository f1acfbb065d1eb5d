"""Panels for `vpmaddubsw`, which adds two products in 16 bits and saturates.

A pair of weights is safe, whatever the bytes that it meets, if its sum lies within 128 of zero. Of any other pair the
second weight moves to a remainder: one more vector, for the same step of the reduction. Trained weights need few.
"""

from collections.abc import Sequence
from functools import partial

from tilegauge.ir.sizes import Size, round_up
from tilegauge.ir.types import I8, I16, I32
from tilegauge.ir.writing.executable import Executable, Index, Vector, offset
from tilegauge.targets.cpu.dot_panels import DotPanels, Step
from tilegauge.targets.cpu.microkernel import LINE_BYTES, Sums

_SAFE_SUM = 128  # 255 times this is within 16 bits
_WORD = I32.size_bytes


class SplitPanels(DotPanels):
    """After the column sums comes a list for each vector of columns: the number of its remainders, then each of them.

    A remainder is its place in a tall row and its weights. The innermost loop must walk that row in whole groups.
    """

    @property
    def _vector_length(self) -> int:
        return self.lanes * self.instruction.group

    @property
    def _list_length(self) -> Size:
        return round_up(_WORD + self.steps * (_WORD + self._vector_length), LINE_BYTES)

    @property
    def length(self) -> Size:
        return self.used_length + self.width // self.lanes * self._list_length

    def _list(self, vector: Index) -> Index:
        return self.used_length + vector * self._list_length

    def _entry(self, vector: Index, number: Index) -> Index:
        return self._list(vector) + _WORD + number * (_WORD + self._vector_length)

    def complete(self, code: Executable) -> None:
        panels, panel, tall = code.outputs[0], code.workgroup * self.length, self.contraction.tall.access

        def split(vector: Index, step: Index, counts: Sequence[Vector]) -> list[Vector]:
            (count,), at = counts, panel + step * self.row_length + vector * self._vector_length
            pairs = code.bitcast(code.load(panels, at, self._vector_length), I16)
            moved, entry = _unsafe_part(code, pairs), panel + self._entry(vector, code.as_index(count))
            place = offset(tall, self.contraction.depth, step * self.instruction.group)
            code.store(code.bitcast(code.apply("arith.xori", pairs, moved), I8), panels, at)
            code.store(code.bitcast(code.as_vector(place), I8), panels, entry)
            code.store(code.bitcast(moved, I8), panels, entry + _WORD)
            # An entry that is all zeros is not counted, and so the next one takes its place.
            bits = code.across(partial(code.apply, "arith.ori"), [moved])
            bits = code.convert(code.shuffle(bits, bits, [0]), I32, is_signed=False)
            return [code.apply("arith.addi", count, code.apply("arith.minui", bits, code.constant("1", 1, I32)))]

        with code.loop(0, self.width // self.lanes) as vector:
            (count,) = code.fold((0, self.steps, 1), [code.zeros(1, I32)], partial(split, vector))
            code.store(code.bitcast(count, I8), panels, panel + self._list(vector))

    def add_remainders(self, code: Executable, panel: Index, vector: int, sums: Sums, step: Step) -> Sums:
        def word(at: Index) -> Index:
            return code.as_index(code.bitcast(code.load(code.inputs[1], panel + at, _WORD), I32))

        def add(number: Index, sums: Sums) -> Sums:
            entry = self._entry(vector, number)
            return step(word(entry), entry + _WORD, sums)

        return code.fold((0, word(self._list(vector)), 1), sums, add)


def _unsafe_part(code: Executable, pairs: Vector) -> Vector:
    """Each lane holds two weights. Returns the second where the pair is not safe, and zero elsewhere."""

    def number(value: int) -> Vector:
        return code.constant(str(value), pairs.lanes, I16)

    first = code.apply("arith.shrsi", code.apply("arith.shli", pairs, number(8)), number(8))
    size = code.apply("math.absi", code.apply("arith.addi", first, code.apply("arith.shrsi", pairs, number(8))))
    is_unsafe = code.apply("arith.shrsi", code.apply("arith.subi", number(_SAFE_SUM), size), number(15))  # all ones
    return code.apply("arith.andi", code.apply("arith.andi", pairs, number(-256)), is_unsafe)

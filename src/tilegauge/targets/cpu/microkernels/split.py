"""Bytes on `vpmaddubsw`, which adds two products in 16 bits and saturates. It is for an x86 without VNNI.

A pair of weights is safe, whatever the bytes that it meets, if its sum lies within 128 of zero. Of any other pair the
second weight moves to a remainder: one more vector, for the same step along K. Trained weights need few.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property, partial

from tilegauge.ir.sizes import Size, known_multiple, round_up, typical
from tilegauge.ir.types import I8, I16, I32
from tilegauge.ir.writing.any_sizes import AnySizes
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Vector
from tilegauge.targets.cpu.instructions import DotInstruction, saturating_instruction
from tilegauge.targets.cpu.microkernels.base import LINE_BYTES, Sums, Tile
from tilegauge.targets.cpu.microkernels.dots import Int8
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.tiling import Tiler

_SAFE_SUM = 128  # 255 times this is within 16 bits
_REMAINDERS = 5  # over the root of K, the share of steps that have one
_WORD = I32.size_bytes


class SplitPanels(Panels):
    """After the column sums comes a list for each vector of columns: the number of its remainders, then each of them.

    A remainder is its place in an LHS row and its weights. The innermost loop must walk that row in whole groups.
    """

    @property
    def _vector_length(self) -> int:
        return self.lanes * self.group

    @property
    def _list_length(self) -> Size:
        return round_up(_WORD + self.steps * (_WORD + self._vector_length), LINE_BYTES)

    @property
    def length(self) -> Size:
        return self.used_length + self.width // self.lanes * self._list_length

    def list_start(self, vector: Index) -> Index:
        return self.used_length + vector * self._list_length

    def entry(self, vector: Index, number: Index) -> Index:
        return self.list_start(vector) + _WORD + number * (_WORD + self._vector_length)

    def complete(self, code: Executable, panel: Buffer, sizes: AnySizes) -> None:
        lists, row_length = panel.moved(sizes.of(self.used_length)), sizes.of(self.row_length)
        list_length = sizes.of(self._list_length)

        def split(vector: Index, step: Index, counts: Sequence[Vector]) -> list[Vector]:
            (count,), at = counts, step * row_length + vector * self._vector_length
            pairs = code.bitcast(code.load(panel, at, self._vector_length), I16)
            moved = _unsafe_weights(code, pairs)
            entry = vector * list_length + _WORD + code.as_index(count) * (_WORD + self._vector_length)
            place = sizes.offset(self.contraction.lhs.access, self.contraction.k_loops, step * self.group)
            code.store(code.bitcast(code.apply("arith.xori", pairs, moved), I8), panel, at)
            code.store(code.bitcast(code.as_vector(place), I8), lists, entry)
            code.store(code.bitcast(moved, I8), lists, entry + _WORD)
            # An entry that is all zeros is not counted, and so the next one takes its place.
            bits = code.across(partial(code.apply, "arith.ori"), [moved])
            bits = code.convert(code.shuffle(bits, bits, [0]), I32, is_signed=False)
            return [code.apply("arith.addi", count, code.apply("arith.minui", bits, code.constant("1", 1, I32)))]

        with code.loop(0, sizes.of(self.width // self.lanes)) as vector:
            (count,) = code.fold((0, sizes.of(self.steps), 1), [code.zeros(1, I32)], partial(split, vector))
            code.store(code.bitcast(count, I8), lists, vector * list_length)


def _unsafe_weights(code: Executable, pairs: Vector) -> Vector:
    """Each lane holds two weights. Returns the second where the pair is not safe, and zero elsewhere."""

    def number(value: int) -> Vector:
        return code.constant(str(value), pairs.lanes, I16)

    first = code.apply("arith.shrsi", code.apply("arith.shli", pairs, number(8)), number(8))
    size = code.apply("math.absi", code.apply("arith.addi", first, code.apply("arith.shrsi", pairs, number(8))))
    is_unsafe = code.apply("arith.shrsi", code.apply("arith.subi", number(_SAFE_SUM), size), number(15))  # all ones
    return code.apply("arith.andi", code.apply("arith.andi", pairs, number(-256)), is_unsafe)


class Int8Split(Int8):
    """A micro-kernel that is faster than `Int8` unless many weights are large, which only a timing shows."""

    form = "int8_split"

    def best_instruction(self) -> DotInstruction | None:
        instruction, (run, stride) = saturating_instruction(self.cpu), self.contraction.lhs_runs[-1]
        is_in_groups = instruction and stride == 1 and known_multiple(run, instruction.group)
        return (
            instruction if is_in_groups and self.contraction.has_constant_rhs and super().best_instruction() else None
        )

    @cached_property
    def tiler(self) -> Tiler:
        """The fewer weights share a column's scale, the more of them are large. This fits trained networks."""
        tiler, remainders = super().tiler, min(1, _REMAINDERS / math.sqrt(typical(self.contraction.k)))
        return replace(tiler, cost=tiler.cost * (1 + remainders))

    @cached_property
    def panels(self) -> SplitPanels:
        plain = super().panels
        return SplitPanels(*(getattr(plain, field.name) for field in fields(plain)))

    def run(self, tile: Tile) -> Sums:
        code, sums, rows, vectors = tile.code, list(super().run(tile)), self.row_starts(tile), self.vectors(tile)

        def word(at: Index) -> Index:
            return code.as_index(code.bitcast(code.load(tile.panel, at, _WORD), I32))

        def add_remainder(vector: int, number: Index, sums: Sums) -> Sums:
            entry, one_vector = self.panels.entry(vector, number), replace(tile, columns=self.lanes)
            return self.step(one_vector, [row + word(entry) for row in rows], entry + _WORD, self.panels.group, sums)

        for vector in range(0 if self.by_ones else vectors):
            count = word(self.panels.list_start(vector))
            sums[vector::vectors] = code.fold((0, count, 1), sums[vector::vectors], partial(add_remainder, vector))
        return sums

"""Bytes on an x86 without VNNI, with weights that were rounded so that four products always fit in 16 bits.

Two `vpmaddubsw` then share one widening: three multiplications for eight products, where exact sums take four.
"""

from dataclasses import replace
from functools import cached_property

from tilegauge.ir.sizes import known_multiple
from tilegauge.ir.types import I8, I16, I32
from tilegauge.ir.writing.executable import Index, Length, Vector
from tilegauge.targets.cpu.instructions import DotInstruction, pair_intrinsics, saturating_instruction
from tilegauge.targets.cpu.microkernels.base import Level, Rows, Sums, Tile
from tilegauge.targets.cpu.microkernels.dots import Int8

_COST = 1.6  # of one group
_SPARE_REGISTERS = 4  # for the second group of each operand, and for the sums in 16 bits


class Int8Bounded(Int8):
    """A step takes two groups. It is right only for the weights of `bounded_weights`."""

    form = "int8_bounded"

    def best_instruction(self) -> DotInstruction | None:
        instruction, (run, stride) = saturating_instruction(self.cpu), self.contraction.lhs_runs[-1]
        if not instruction or stride != 1 or not known_multiple(run, 2 * instruction.group):
            return None
        return replace(instruction, cost=_COST, spare_registers=_SPARE_REGISTERS)

    @cached_property
    def levels(self) -> list[Level]:
        *outer, inner = super().levels
        halved = [replace(level, steps=level.steps // 2) for level in outer]
        return [*halved, Level(inner.extent // 2, 2 * inner.lhs, 2 * inner.rhs)]

    def run(self, tile: Tile) -> Sums:
        if ahead := tile.prefetch:
            tile = replace(tile, prefetch=replace(ahead, steps=ahead.steps // 2, done=ahead.done // 2))
        return super().run(tile)

    def step(self, tile: Tile, rows: Rows, at: Index, members: Length, sums: Sums) -> Sums:
        code, group, (multiply, widen) = tile.code, self.instruction.group, pair_intrinsics(self.cpu)
        length, ones = self.lanes * group, code.constant("1", 2 * self.lanes, I16)
        starts = [at + number * length for number in range(self.vectors(tile))]
        vectors = [
            [code.load(tile.panel, start + half, length) for half in (0, self.panels.row_length)] for start in starts
        ]

        def in_every_lane(place: Index) -> Vector:
            word = code.bitcast(code.load(self.lhs(tile.block), place, group), I32)
            return code.bitcast(code.shuffle(word, word, [0] * self.lanes), I8)

        updated: list[Vector] = []
        for row in rows:
            groups = in_every_lane(row), in_every_lane(row + group)
            for weights in vectors:
                pairs = [code.intrinsic(multiply, ones, *operands) for operands in zip(groups, weights, strict=True)]
                total = sums[len(updated)]
                widened = code.intrinsic(widen, total, code.apply("arith.addi", *pairs), ones)
                updated.append(code.apply("arith.addi", widened, total))
        return updated

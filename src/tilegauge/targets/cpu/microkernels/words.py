"""Integers of 16 bits, whose scales keep every sum within 32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from tilegauge.ir.types import F32, I16
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector
from tilegauge.targets.cpu.contraction import Block
from tilegauge.targets.cpu.finisher import Position
from tilegauge.targets.cpu.instructions import DotInstruction, word_instruction
from tilegauge.targets.cpu.microkernels.base import Correction, Tile
from tilegauge.targets.cpu.microkernels.dots import Dots
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.rounded_operands import RowRounder
from tilegauge.targets.cpu.rounding import Steps, Symmetric, WordWeights
from tilegauge.targets.precisions import BLOCK, LARGEST_WORD

_WORDS = Symmetric(I16, LARGEST_WORD)


class Int16(Dots):
    """Takes operands that have been rounded. Neither has a zero point."""

    form = "int16"

    def best_instruction(self) -> DotInstruction | None:
        return word_instruction(self.cpu) if set(self._operand_dtypes) == {I16} else None

    @cached_property
    def panels(self) -> Panels:
        return replace(super().panels, has_sums=False)

    def correction(self, tile: Tile, first: Index, lanes: int) -> Correction:
        return lambda sums, row, position: sums


@dataclass(frozen=True)
class _Scaling(Recoding):
    steps: Steps

    def apply(self, code: Executable, vector: Vector) -> Vector:
        return _WORDS.codes(code, _WORDS.factors(code, self.steps), vector)


@dataclass(frozen=True)
class Int16OfFloats(Int16):
    """Rounds both operands as it packs them, for attention. A batch's RHS has one scale, and so has each row."""

    steps: Steps | None = None  # of the RHS

    def best_instruction(self) -> DotInstruction | None:
        contraction = self.contraction
        is_contiguous = contraction.lhs_runs == [(contraction.k, 1)] and len(contraction.k_loops) == 1
        return word_instruction(self.cpu) if is_contiguous and set(self._operand_dtypes) == {F32} else None

    @property
    def block_step(self) -> int:
        return 0

    def for_batch(self, block: Block, rhs: Buffer) -> Self:
        code, contraction, access = block.code, self.contraction, self.contraction.rhs.access
        extents = {**contraction.k_loops, contraction.n_loop: contraction.n}
        outer, inner = sorted(extents, key=lambda loop: access.stride(loop) == 1)
        source, stride = rhs.moved(contraction.rhs_start(block.batch, 0)), access.stride(inner)

        def add_block(line: Buffer, at: Index, totals: Sequence[Vector], count: Length) -> list[Vector]:
            return _WORDS.measured(code, totals, code.load(line, at * stride, BLOCK, count, stride))

        def add_line(number: Index, totals: Sequence[Vector]) -> list[Vector]:
            line = source.moved(number * access.stride(outer))
            return code.fold_in_pieces(extents[inner], BLOCK, totals, partial(add_block, line))

        totals = code.fold((0, extents[outer], 1), _WORDS.start(code), add_line)
        return replace(self, steps=_WORDS.steps(code, _WORDS.reduced(code, totals)))

    @cached_property
    def panels(self) -> Panels:
        return replace(super().panels, own_recoding=_Scaling(F32, I16, self.steps) if self.steps else None)

    def _scale(self, block: Block, row: Index) -> Buffer:
        return block.row_memory("scales", row, 1, F32)

    def pack_rows(self, block: Block) -> None:
        depth, first = self.contraction.k, block.first_row
        rounding = WordWeights(I16, depth=depth if isinstance(depth, int) else math.inf)
        results = self.packed_row(block, first), self._scale(block, first)
        rounder = RowRounder(block.code, rounding, depth, results, self.pitch)
        rounder.write(first, block.end_row, lambda row: (block.operands[0].moved(block.lhs_start(row)), row - first))

    def correction(self, tile: Tile, first: Index, lanes: int) -> Correction:
        assert self.steps
        code, rhs_scale = tile.code, tile.code.shuffle(self.steps.scale, self.steps.scale, [0] * lanes)

        def scaled(sums: Vector, row: Index, position: Position) -> Vector:
            by_row = code.load(self._scale(tile.block, row), 0, lanes, stride=0)
            return code.apply("arith.mulf", code.apply("arith.mulf", code.convert(sums, F32), by_row), rhs_scale)

        return scaled

"""Micro-kernels for the instructions that add a group of narrow products to each sum.

With zero points a and b, the sum of (x - a)(y - b) over K is sum(xy) - a (sum(y) - K b) - b sum(x).
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from tilegauge.ir.matching.epilogue import Encoding, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import typical
from tilegauge.ir.types import BF16, DTYPES, F32, I8, I32, DType
from tilegauge.ir.writing.executable import Buffer, Index, Length, Vector
from tilegauge.targets.cpu.contraction import Block
from tilegauge.targets.cpu.finisher import Position
from tilegauge.targets.cpu.instructions import DotInstruction, bf16_instruction, byte_instruction
from tilegauge.targets.cpu.microkernels.base import Correction, MicroKernel, Rows, Sums, Tile
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.tiling import Tiler

_MOST_SUMMED_ROWS = 16  # at once
_HALVES = ([0, 1, 4, 5], [2, 3, 6, 7])  # the two rows of two squares that lie side by side


@dataclass(frozen=True)
class Dots(MicroKernel):
    """A step loads a row of the panel, and multiplies it by one group of each LHS row."""

    by_ones: bool = False  # it reads no panel, and so gives the sum of each row in every lane

    @abstractmethod
    def best_instruction(self) -> DotInstruction | None:
        """Returns None if the micro-kernel does not apply."""

    @cached_property
    def instruction(self) -> DotInstruction:
        instruction = self.best_instruction()
        assert instruction
        return instruction

    def applies(self) -> bool:
        return self.best_instruction() is not None

    @property
    def name(self) -> str:
        return self.instruction.name

    @property
    def is_integer(self) -> bool:
        return not self.instruction.rhs.is_float

    @property
    def sums_dtype(self) -> DType:
        return I32 if self.is_integer else F32

    @property
    def lhs_dtype(self) -> DType:
        return self.instruction.lhs

    @cached_property
    def panels(self) -> Panels:
        return replace(
            super().panels, dtype=self.instruction.rhs, group=self.instruction.group, has_sums=self.is_integer
        )

    @property
    def needs_row_sums(self) -> bool:
        encoding = self.contraction.rhs.encoding
        return bool(self.panels.recoding.shift or (encoding and encoding.zero_point))

    @cached_property
    def tiler(self) -> Tiler:
        tiler, instruction, contraction = super().tiler, self.instruction, self.contraction
        row_sums = typical(contraction.batches * contraction.m * self.panels.steps) * self.needs_row_sums
        return replace(
            tiler,
            lhs_copy_cycles=tiler.lhs_copy_cycles + row_sums,
            rows_at_once=instruction.rows,
            spare_registers=instruction.spare_registers,
            cost=instruction.cost,
        )

    def enter(self, block: Block) -> Self:
        if not self.needs_row_sums:
            return self
        code, height = block.code, min(self.config.vector_rows, _MOST_SUMMED_ROWS)
        summing = replace(self, by_ones=True, config=replace(self.config, unroll=1))

        def sum_rows(first: Index, rows: int) -> None:
            for number, sums in enumerate(summing.run(Tile(block, block.operands[1], self.lanes, first, rows))):
                code.store(sums, self._row_sum(block, first + number), 0, 1)

        with code.loop(block.first_row, block.end_row, height) as row:
            code.tile(row, self.contraction.m, height, sum_rows)
        return self

    def _row_sum(self, block: Block, row: Index) -> Buffer:
        return block.row_memory("row_sums", row, 1, I32)

    def run(self, tile: Tile) -> Sums:
        if self.instruction.rows == 1:
            return super().run(tile)
        code, rows, vectors = tile.code, self.row_starts(tile), self.vectors(tile)
        rows += rows[-1:] * (len(rows) % 2)
        squares = self.along_k(tile, rows, [code.zeros(self.lanes, self.sums_dtype)] * len(rows) * vectors)
        firsts = [(row, 2 * (row // 2 * vectors + vector)) for row in range(tile.rows) for vector in range(vectors)]
        return [code.shuffle(squares[first], squares[first + 1], _HALVES[row % 2]) for row, first in firsts]

    def step(self, tile: Tile, rows: Rows, at: Index, members: Length, sums: Sums) -> Sums:
        code, instruction, stored = tile.code, self.instruction, self.panels.recoding.stored
        length, count = self.lanes * instruction.group // instruction.rows, self.vectors(tile) * instruction.rows
        if self.by_ones:
            vectors = [code.constant("1", length, stored)] * count
        else:
            vectors = [code.load(tile.panel, at + number * length, length) for number in range(count)]
        updated: list[Vector] = []
        for first in range(0, len(rows), instruction.rows):
            groups = [self._group(tile, row, members) for row in rows[first : first + instruction.rows]]
            # One row's group for every lane, or those of two rows side by side.
            lhs = code.shuffle(groups[0], groups[-1], [0] * self.lanes if len(groups) == 1 else [0, 1])
            for vector in vectors:
                updated.append(instruction.write(code, code.bitcast(lhs, stored), vector, sums[len(updated)]))
        return updated

    def _group(self, tile: Tile, at: Index, members: Length) -> Vector:
        """Reads a group as one integer. What it lacks at the end of a run is zero."""
        code, lhs, size = tile.code, self.lhs(tile.block), self.instruction.group
        stride = self.levels[-1].lhs // size
        if members == size and stride == 1:
            elements = code.load(lhs, at, size)
        else:
            elements = code.gather(lhs, at, size, members, stride)
        if elements.dtype.is_float:
            elements = code.apply("arith.bitcast", elements, dtype=self.panels.recoding.stored)
        return code.bitcast(elements, DTYPES[f"i{size * elements.dtype.bits}"])

    def correction(self, tile: Tile, first: Index, lanes: int) -> Correction:
        if not self.is_integer:
            return super().correction(tile, first, lanes)
        return partial(self._without_zero_points, tile, self.panels.column_sums(tile.code, tile.panel, first, lanes))

    def _without_zero_points(self, tile: Tile, column_sums: Vector, sums: Vector, row: Index, at: Position) -> Vector:
        code, contraction, lanes = tile.code, self.contraction, sums.lanes

        def zero_point(operand: Input, target: DType) -> Vector:
            shift = code.constant(str(Recoding.of(operand, target).shift), lanes, I32)
            if not operand.encoding or not operand.encoding.zero_point:
                return shift
            own = tile.block.finisher.parameter(operand.encoding.zero_point, lanes, at, tile.columns)
            return code.apply("arith.addi", own, shift)

        def less(total: Vector, left: Vector, right: Vector) -> Vector:
            return code.apply("arith.subi", total, code.apply("arith.muli", left, right))

        if self.needs_row_sums:
            of_rhs = zero_point(contraction.rhs, self.instruction.rhs)
            column_sums = less(column_sums, of_rhs, code.as_vector(contraction.k, lanes))
            sums = less(sums, of_rhs, code.load(self._row_sum(tile.block, row), 0, lanes, stride=0))
        return less(sums, zero_point(contraction.lhs, self.instruction.lhs), column_sums)

    @property
    def _operand_dtypes(self) -> Sequence[DType]:
        return self.contraction.lhs.dtype, self.contraction.rhs.dtype


class Int8(Dots):
    """Multiplies bytes. Every sum is exact."""

    form = "int8"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return (match.is_encoded and not match.blocks) or match.is_plain

    def best_instruction(self) -> DotInstruction | None:
        result = self.contraction.match.loops.result.dtype
        if set(self._operand_dtypes) != {I8} or result.is_float or result.bits > I32.bits:
            return None
        return byte_instruction(self.cpu, (self.contraction.lhs.encoding or Encoding()).is_signed)


class Bf16(Dots):
    """Multiplies bf16, and sums in f32. In the precision bf16 it rounds operands that are in f32."""

    form = "bf16"
    precisions = ("", "bf16")

    def best_instruction(self) -> DotInstruction | None:
        dtypes = set(self._operand_dtypes)
        is_taken = dtypes <= {BF16, F32} and (F32 in dtypes) == bool(self.config.precision)
        return bf16_instruction(self.cpu) if is_taken and self.contraction.dtype == F32 else None

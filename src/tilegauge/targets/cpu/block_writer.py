"""The dispatch that multiplies rows of f32 by `BlockPanels`. Weights are widened only in registers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import TypeAlias

from tilegauge.ir.types import F32, I8, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Index, Length, Vector
from tilegauge.targets.cpu.block_panels import BlockPanels
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Workgroup
from tilegauge.targets.cpu.finisher import Finisher
from tilegauge.targets.cpu.instructions import DotInstruction
from tilegauge.targets.cpu.microkernel import LINE_BYTES, Sums

_LARGEST_BYTE = 127
_PREFETCH_BYTES = 2048  # ahead of the block that is read
_UNROLLED_WORDS = 4
# Takes a place in the block, the codes of each vector there, and the sums. Returns the next sums.
Step: TypeAlias = Callable[[Index, Sequence[Vector], Sums], Sums]


class BlockWriter:
    """A workgroup goes through its panels, in each through its rows, and for each tile through the blocks."""

    def __init__(self, panels: BlockPanels, config: CpuConfig, lanes: int) -> None:
        self._panels, self._config, self._lanes, self._contraction = panels, config, lanes, panels.contraction
        self._blocks, self._size = panels.shape

    def _scratch(self) -> list[TensorType]:
        return []

    def _prepare(self) -> None:
        """Writes what a workgroup does before its first panel."""

    def write(self, fn: Function, name: str, operands: Sequence[Value]) -> Value:
        """The operands are the rows, the panels, the zero point if there is one for all, and the epilogue's."""
        contraction, config = self._contraction, self._config
        _, rows, columns, _ = contraction.sizes
        self._group = group = Workgroup(contraction, config, operands, self._scratch())
        self._code = code = group.code
        self._sums = code.scratch(config.vector_rows * config.vector_columns, F32)
        self._prepare()
        panels = code.loop(group.first_column, group.end_column, config.vector_columns)
        with panels as column, code.loop(group.first_row, group.end_row, config.vector_rows) as row:
            code.tile(row, rows, config.vector_rows, partial(self._tile, column, row))
            code.piece(column, columns, config.vector_columns, partial(self._finish, row, column))
        flops, is_integer = contraction.match.flops, bool(self._scratch())
        return fn.dispatch(f"{name}_{contraction.spelling}", code, operands, flops, is_integer)[0]

    @property
    def _vectors(self) -> range:
        """The first column of each of a panel's."""
        return range(0, self._config.vector_columns, self._lanes)

    def _tile(self, column: Index, first_row: Index, row: Index, rows: int) -> None:
        code, panels = self._code, self._panels

        def add_block(block: Index, totals: Sums) -> Sums:
            start = panels.start(column, block)
            for line in range(0, panels.block_length, LINE_BYTES) if self._config.prefetch else ():
                code.prefetch(code.inputs[1], start + (_PREFETCH_BYTES + line))
            return self._block(start, [row + number for number in range(rows)], block, totals)

        totals = code.fold((0, self._blocks, 1), [code.zeros(self._lanes, F32)] * rows * len(self._vectors), add_block)
        for number, total in enumerate(totals):
            code.store(total, self._sums, (row - first_row) * self._config.vector_columns + number * self._lanes)

    def _through_words(self, start: Index, sums: Sums, step: Step) -> Sums:
        code, panels = self._code, self._panels
        together = max(
            count for count in range(1, min(self._config.unroll, _UNROLLED_WORDS) + 1) if panels.words % count == 0
        )

        def add_words(first_word: Index, sums: Sums) -> Sums:
            for word in (first_word + ahead for ahead in range(together)):
                words = [panels.word(code, start, word, first, self._lanes) for first in self._vectors]
                for at in range(panels.codes_in_word // panels.group):
                    member = word * panels.codes_in_word + at * panels.group
                    sums = step(member, [panels.codes(code, one, at) for one in words], sums)
            return sums

        return (
            add_words(0, sums) if together == panels.words else code.fold((0, panels.words, together), sums, add_words)
        )

    def _block(self, start: Index, rows: Sequence[Index], block: Index, totals: Sums) -> Sums:
        code, panels, lanes = self._code, self._panels, self._lanes
        scales = [panels.scales(code, start, first, lanes) for first in self._vectors]
        zero_points = [panels.zero_points(code, start, first, lanes) for first in self._vectors]
        starts = [self._group.row_starts(row, 1)[0] + block * self._size for row in rows]

        def step(member: Index, codes: Sequence[Vector], sums: Sums) -> Sums:
            centred = (
                code.apply("arith.subf", code.convert(one, F32), zero)
                for one, zero in zip(codes, zero_points, strict=True)
            )
            weights = [code.apply("arith.mulf", one, scale) for one, scale in zip(centred, scales, strict=True)]
            cells = product((code.load(code.inputs[0], at + member, lanes, stride=0) for at in starts), weights)
            return [code.multiply_add(x, weight, total) for (x, weight), total in zip(cells, sums, strict=True)]

        return self._through_words(start, totals, step)

    def _finish(self, first_row: Index, column: Index, columns: Length) -> None:
        code, config = self._code, self._config
        finisher = Finisher(code, self._contraction.match, self._contraction.along)

        def vector(row: Index, first: Index, count: Length) -> None:
            sums = code.load(self._sums, (row - first_row) * config.vector_columns + first, self._lanes)
            finisher.finish(sums, self._group.position(row, column + first), count)

        with code.loop(first_row, code.least(first_row + config.vector_rows, self._contraction.sizes[1])) as row:
            code.in_vectors(columns, self._lanes, partial(vector, row))


class RoundingBlockWriter(BlockWriter):
    """A workgroup first rounds its rows to bytes, with a scale for each block. A block's sum is then one of integers.

    The sum of each block of bytes takes care of the weights' zero points.
    """

    def __init__(self, panels: BlockPanels, config: CpuConfig, lanes: int, instruction: DotInstruction) -> None:
        super().__init__(panels, config, lanes)
        self._instruction = instruction
        # Where the instruction takes only signed bytes, codes of eight bits lose 128.
        self._shift = 128 if instruction.tall == I8 and panels.bits == 8 else 0

    def _scratch(self) -> list[TensorType]:
        """The bytes, and for each block its scale and its sum."""
        shape = self._config.workgroup_rows, self._blocks
        return [
            TensorType((*shape, self._size), self._instruction.wide),
            TensorType(shape, F32),
            TensorType(shape, I32),
        ]

    def _place(self, row: Index, block: Index) -> Index:
        own = self._code.workgroup * self._config.workgroup_rows + (row - self._group.first_row)
        return own * self._blocks + block

    def _prepare(self) -> None:
        code, lanes = self._code, math.gcd(self._lanes, self._size)
        largest = code.constant(f"{_LARGEST_BYTE}.0", lanes, F32)
        with code.loop(self._group.first_row, self._group.end_row) as row, code.loop(0, self._blocks) as block:
            start, place = self._group.row_starts(row, 1)[0] + block * self._size, self._place(row, block)
            vectors = [code.load(code.inputs[0], start + at, lanes) for at in range(0, self._size, lanes)]
            # Sizes are ordered as their bits are, with NaN last, so a NaN makes the scale one.
            sizes = [code.apply("arith.bitcast", code.apply("math.absf", one), dtype=I32) for one in vectors]
            most = code.apply("arith.bitcast", code.across(partial(code.apply, "arith.maxsi"), sizes), dtype=F32)
            factor = code.apply(
                "arith.divf", largest, code.apply("arith.maxnumf", most, code.constant("1.0e-36", lanes, F32))
            )
            rounded = [
                code.convert(code.apply("math.roundeven", code.apply("arith.mulf", one, factor)), I32)
                for one in vectors
            ]
            for number, vector in enumerate(rounded):
                code.store(vector, code.outputs[1], place * self._size + number * lanes)
            code.store(code.apply("arith.divf", most, largest), code.outputs[2], place, 1)
            total = code.across(partial(code.apply, "arith.addi"), rounded)
            if not self._panels.has_zero_points:  # a block's sum then starts from the whole correction
                total = code.apply("arith.muli", total, code.convert(self._less_zero_points(0, 0, lanes), I32))
            code.store(total, code.outputs[3], place, 1)

    def _less_zero_points(self, start: Index, first: int, lanes: int) -> Vector:
        code = self._code
        shift = code.constant(f"{self._shift}.0", lanes, F32)
        return code.apply("arith.subf", shift, self._panels.zero_points(code, start, first, lanes))

    def _block(self, start: Index, rows: Sequence[Index], block: Index, totals: Sums) -> Sums:
        code, panels, lanes, instruction = self._code, self._panels, self._lanes, self._instruction
        places = [self._place(row, block) for row in rows]
        byte_sums = [code.load(code.outputs[3], place, lanes, stride=0) for place in places]

        def step(member: Index, codes: Sequence[Vector], sums: Sums) -> Sums:
            weights = [code.bitcast(one, instruction.wide) for one in codes]
            if self._shift:
                weights = [code.apply("arith.xori", one, code.constant("-128", one.lanes, I8)) for one in weights]
            cells = product((self._bytes(place * self._size + member) for place in places), weights)
            return [instruction.write(code, weight, x, total) for (x, weight), total in zip(cells, sums, strict=True)]

        starts = [code.zeros(lanes, I32)] * len(rows) if panels.has_zero_points else byte_sums
        sums = iter(self._through_words(start, [one for one in starts for _ in self._vectors], step))
        updated: list[Vector] = []
        for (place, byte_sum), first in product(zip(places, byte_sums, strict=True), self._vectors):
            total = code.convert(next(sums), F32)
            if panels.has_zero_points:
                total = code.multiply_add(
                    code.convert(byte_sum, F32), self._less_zero_points(start, first, lanes), total
                )
            own_scale = code.load(code.outputs[2], place, lanes, stride=0)
            scale = code.apply("arith.mulf", own_scale, panels.scales(code, start, first, lanes))
            updated.append(code.multiply_add(total, scale, totals[len(updated)]))
        return updated

    def _bytes(self, at: Index) -> Vector:
        """Returns one step's group of a row, for every lane."""
        code = self._code
        word = code.bitcast(code.load(code.outputs[1], at, self._panels.group), I32)
        return code.bitcast(code.shuffle(word, word, [0] * self._lanes), self._instruction.wide)

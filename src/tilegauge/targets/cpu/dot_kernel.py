"""The micro-kernel for a dot-product instruction: a tile of wide sums, fed with groups of narrow elements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.ir.sizes import product
from tilegauge.ir.types import DTYPES, F32, I32
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, tail_of
from tilegauge.targets.cpu.dot_panels import DotPanels
from tilegauge.targets.cpu.microkernel import Prefetch, Rows, Sums


@dataclass(frozen=True)
class DotKernel:
    """Each step loads a row of the panel, and multiplies it by one group of each tall row.

    Without a panel it multiplies by ones, which gives the sum of each row in every lane.
    """

    code: Executable
    panels: DotPanels
    unroll: int
    tall: Buffer
    panel: Index | None = None  # where it starts in the dispatch's second operand
    vectors: int = 1
    prefetch: Prefetch | None = None

    def run(self, rows: Rows, first_step: Index = 0) -> list[list[Vector]]:
        """Returns the vectors of sums of each row. `first_step` is where the prefetch stands."""
        code, instruction = self.code, self.panels.instruction
        filled = [*rows, *[rows[-1]] * (-len(rows) % instruction.rows)]
        zeros = code.zeros(self.panels.lanes, F32 if instruction.wide.is_float else I32)
        sums = list(self._loop(0, filled, 0, first_step, [zeros] * len(filled) * self.vectors))

        def one_more(tall: Index, wide: Index, sums: Sums) -> Sums:
            return replace(self, vectors=1)._step([row + tall for row in filled], wide, 0, instruction.group, sums)

        if self.panel is not None:
            for vector in range(self.vectors):
                own = slice(vector, None, self.vectors)
                sums[own] = self.panels.add_remainders(code, self.panel, vector, sums[own], one_more)
        if instruction.rows == 1:
            return [list(sums[row * self.vectors :][: self.vectors]) for row in range(len(rows))]
        halves = ([0, 1, 4, 5], [2, 3, 6, 7])  # of two squares side by side
        squares = [sums[row // 2 * 2 * self.vectors :][: 2 * self.vectors] for row in range(len(rows))]
        return [
            [code.shuffle(left, right, halves[row % 2]) for left, right in zip(own[::2], own[1::2], strict=True)]
            for row, own in enumerate(squares)
        ]

    def _loop(self, depth: int, rows: Rows, step: Index, first_step: Index, sums: Sums) -> Sums:
        level, *inner = self.panels.levels[depth:]
        size = self.panels.instruction.group

        def outer_body(counter: Index, sums: Sums) -> Sums:
            steps = self.panels.groups * product(other.extent for other in inner[:-1])
            moved = [row + counter * level.tall for row in rows]
            return self._loop(depth + 1, moved, step + counter * steps, first_step, sums)

        def groups(first: Index, sums: Sums, count: int = self.unroll, members: Length = size) -> Sums:
            if self.prefetch:
                self.prefetch.write(self.code, first_step + step + first, count)
            moved = [row + first * (size * level.tall) for row in rows]
            for ahead in range(count):
                starts = [row + ahead * size * level.tall for row in moved]
                sums = self._step(starts, (step + first) * self.panels.row_length, ahead, members, sums)
            return sums

        if inner:
            return self.code.fold((0, level.extent, 1), sums, outer_body)
        whole, rest = level.extent // size, level.extent % size
        if whole != 0:
            sums = self.code.fold((0, whole, self.unroll), sums, groups)
        return groups(whole, sums, 1, tail_of(size, rest)) if rest != 0 else sums

    def _step(self, rows: Rows, wide: Index, ahead: int, members: Length, sums: Sums) -> Sums:
        code, instruction = self.code, self.panels.instruction
        length, count = self.panels.lanes * instruction.group // instruction.rows, self.vectors * instruction.rows
        if self.panel is None:
            vectors = [code.constant("1", length, self.panels.recoding.stored)] * count
        else:
            starts = (ahead * self.panels.row_length + number * length for number in range(count))
            vectors = [code.load(code.inputs[1], self.panel + wide + start, length) for start in starts]
        updated: list[Vector] = []
        for first in range(0, len(rows), instruction.rows):
            tall = self._tall(list(map(partial(self._group, members), rows[first : first + instruction.rows])))
            for vector in vectors:
                updated.append(instruction.write(code, tall, vector, sums[len(updated)]))
        return updated

    def _group(self, members: Length, at: Index) -> Vector:
        """Reads a group as one integer. What it lacks at the end of a run is zero."""
        code, size, stride = self.code, self.panels.instruction.group, self.panels.levels[-1].tall
        if members == size and stride == 1:
            elements = code.load(self.tall, at, size)
        else:
            elements = code.gather(self.tall, at, size, members, stride)
        if elements.dtype.is_float:
            elements = code.apply("arith.bitcast", elements, dtype=self.panels.recoding.stored)
        return code.bitcast(elements, DTYPES[f"i{size * elements.dtype.bits}"])

    def _tall(self, groups: Sequence[Vector]) -> Vector:
        """Returns one row's group for every lane, or those of two rows side by side."""
        lanes = [0] * self.panels.lanes if len(groups) == 1 else [0, 1]
        return self.code.bitcast(self.code.shuffle(groups[0], groups[-1], lanes), self.panels.recoding.stored)

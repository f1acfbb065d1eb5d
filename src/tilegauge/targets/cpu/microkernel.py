"""The inner loop of a contraction: a tile of sums that stays in registers while the reduction runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.sizes import Size, known_multiple, product, round_up, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, most_of

LINE_BYTES = 64
_FIXED_POINT = 1024

Rows = Sequence[Index]  # where each starts in the tall operand
Sums = Sequence[Vector]  # row by row
Bounds = tuple[Index, Index]


@dataclass(frozen=True)
class Level:
    """One loop of the reduction, with its strides through the two operands."""

    extent: Size
    tall: Size
    wide: Size


def levels_of(depth: Mapping[str, Size], tall: Access, wide: Access) -> list[Level]:
    """Merges the neighbouring loops that walk both operands like one."""
    levels: list[Level] = []
    for loop, extent in depth.items():
        level = Level(extent, tall.stride(loop), wide.stride(loop))
        if levels and (levels[-1].tall, levels[-1].wide) == (extent * level.tall, extent * level.wide):
            level = Level(extent * levels.pop().extent, level.tall, level.wide)
        levels.append(level)
    return levels or [Level(1, 0, 0)]


@dataclass(frozen=True)
class Prefetch:
    """The panel that comes next, as equal runs of memory. It is fetched bit by bit over `steps` of the reduction."""

    buffer: Buffer
    start: Index
    runs: Size
    run_length: Size
    run_stride: Size
    steps: Size

    def write(self, code: Executable, step: Index, unroll: int) -> None:
        line = LINE_BYTES // self.buffer.dtype.size_bytes
        per_run = math.ceil(typical(self.run_length) / line) + (not known_multiple(self.run_stride, line))
        rate = typical(self.runs) * per_run / typical(self.steps)
        first = step * math.ceil(rate * _FIXED_POINT) // _FIXED_POINT
        for number in range(math.ceil(rate * unroll)):
            at = first + number
            within = at * line if self.runs == 1 else at // per_run * self.run_stride + at % per_run * line
            code.prefetch(self.buffer, self.start + within)


@dataclass(frozen=True)
class Panel:
    """The columns of the wide operand that one tile reads."""

    buffer: Buffer
    start: Index
    columns: Length
    is_padded: bool  # to whole vectors
    prefetch: Prefetch | None = None


@dataclass(frozen=True)
class MicroKernel:
    """Each step loads a row of the panel in vectors, and multiplies them by one element of each tall row."""

    code: Executable
    levels: Sequence[Level]
    lanes: int
    dtype: DType
    unroll: int
    tall: Buffer
    panel: Panel

    def run(self, rows: Rows, bounds: Bounds, first_step: Index, sums: Sums = ()) -> Sums:
        """`bounds` are those of the outermost loop. `first_step` is where the prefetch stands when that is at 0."""
        count = len(rows) * len(self.code.spans(self.panel.columns, self.lanes))
        start = sums or [self.code.zeros(self.lanes, self.dtype)] * count
        return self._loop(0, bounds, rows, self.panel.start, first_step, start)

    def _loop(self, depth: int, bounds: Bounds, rows: Rows, wide: Index, step: Index, sums: Sums) -> Sums:
        level, inner = self.levels[depth], self.levels[depth + 1 :]

        def body(counter: Index, sums: Sums) -> Sums:
            moved, at = [row + counter * level.tall for row in rows], wide + counter * level.wide
            now = step + counter * product(other.extent for other in inner)
            if inner:
                return self._loop(depth + 1, (0, inner[0].extent), moved, at, now, sums)
            if self.panel.prefetch:
                self.panel.prefetch.write(self.code, now, self.unroll)
            for ahead in range(self.unroll):
                sums = self._step([row + ahead * level.tall for row in moved], at + ahead * level.wide, sums)
            return sums

        return self.code.fold((*bounds, 1 if inner else self.unroll), sums, body)

    def _step(self, rows: Rows, wide: Index, sums: Sums) -> Sums:
        code, panel, widen = self.code, self.panel, partial(self.code.convert, dtype=self.dtype)
        columns = code.spans(
            round_up(most_of(panel.columns), self.lanes) if panel.is_padded else panel.columns, self.lanes
        )
        vectors = [widen(code.load(panel.buffer, wide + first, self.lanes, count)) for first, count in columns]
        updated: list[Vector] = []
        for row in rows:
            element = widen(code.load(self.tall, row, self.lanes, stride=0))
            for vector in vectors:
                updated.append(code.multiply_add(element, vector, sums[len(updated)]))
        return updated

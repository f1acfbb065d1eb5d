"""The wide operand as a dot-product instruction reads it: each column's elements in groups, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from tilegauge.ir.sizes import Size, ceil_div, known_multiple, name_of, product
from tilegauge.ir.types import I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, Vector, most_of, offset
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.instructions import DotInstruction
from tilegauge.targets.cpu.microkernel import Level, Sums
from tilegauge.targets.cpu.recoding import Recoding

# One step of a micro-kernel on one vector. It takes the places in the tall rows and in the panel, and the sums.
Step: TypeAlias = Callable[[Index, Index, Sums], Sums]


@dataclass(frozen=True)
class DotPanels:
    """A panel has a row for each step of the reduction, with a group of elements for each of `width` columns.

    Groups are cut from the runs of the innermost loop, and the last of a run is filled up with zeros. After those rows,
    a panel of integers has the sum of each column, in i32, which takes care of the other operand's zero point.
    """

    contraction: Contraction
    instruction: DotInstruction
    width: int
    lanes: int

    @cached_property
    def recoding(self) -> Recoding:
        return Recoding.of(self.contraction.wide, self.instruction.wide)

    @cached_property
    def levels(self) -> list[Level]:
        """The reduction's loops through the tall operand, element by element."""
        return self.contraction.levels(1)

    @property
    def groups(self) -> Size:
        """In one run of the innermost loop. An open run ends in a group that is not full, and may be empty."""
        extent, size = self.levels[-1].extent, self.instruction.group
        return extent // size + (not known_multiple(extent, size))

    @property
    def runs(self) -> Size:
        return product(level.extent for level in self.levels[:-1])

    @property
    def steps(self) -> Size:
        return self.runs * self.groups

    @property
    def row_length(self) -> int:
        return self.width * self.instruction.group

    @property
    def _sum_length(self) -> int:
        """The elements that one column's sum takes up."""
        return 0 if self.instruction.wide.is_float else I32.bits // self.instruction.wide.bits

    @property
    def used_length(self) -> Size:
        """The elements that every tile reads."""
        return self.steps * self.row_length + self.width * self._sum_length

    @property
    def length(self) -> Size:
        return self.used_length

    @property
    def count(self) -> Size:
        """In one batch."""
        return ceil_div(self.contraction.sizes[2], self.width)

    def start(self, batch: Index, column: Index) -> Index:
        return (batch * self.count + column // self.width) * self.length

    def column_sums(self, code: Executable, panel: Index, first: Index, lanes: int) -> Vector:
        """Reads the sums of the panel's columns from `first` on. The panels are the dispatch's second operand."""
        at = panel + self.steps * self.row_length + first * self._sum_length
        return code.bitcast(code.load(code.inputs[1], at, lanes * self._sum_length), I32)

    def pack(self, fn: Function, operand: Value) -> Value:
        """A workgroup makes one panel. Where the operand is constant, the compiler runs this dispatch."""
        contraction, access = self.contraction, self.contraction.wide.access
        batches, _, columns, depth = contraction.sizes
        result = TensorType((batches, self.count, self.length), self.recoding.stored)
        code = Executable([operand.type], [result], batches * self.count)
        first, stride = code.workgroup % self.count * self.width, access.stride(contraction.along)
        source = offset(access, contraction.batch, code.workgroup // self.count) + first * stride + access.offset

        def panel(columns: Length) -> None:
            if most_of(columns) < self.width or self.length != self.used_length:
                # The module's bytes must not depend on what the compiler's memory held.
                clear = partial(code.store, code.zeros(self.lanes, result.dtype), code.outputs[0])
                code.in_vectors(self.length, self.lanes, lambda at, n: clear(code.workgroup * self.length + at, n))
            # Constants are packed once, so for them the shortest code is best.
            lanes = self.lanes if stride == 1 and not contraction.has_constant_panels else 1
            code.in_vectors(columns, lanes, partial(self._pack_columns, code, source, lanes))

        code.piece(first, columns, self.width, panel)
        self.complete(code)
        return fn.dispatch(f"panels_{name_of([depth, columns])}", code, [operand])[0]

    def complete(self, code: Executable) -> None:
        """Writes what is left to do once a workgroup has packed its panel."""

    def add_remainders(self, code: Executable, panel: Index, vector: int, sums: Sums, step: Step) -> Sums:
        """Adds what the panel's rows leave out to a tile's sums for one vector of its columns."""
        return sums

    def _pack_columns(self, code: Executable, source: Index, lanes: int, column: Index, count: Length) -> None:
        contraction, access, size = self.contraction, self.contraction.wide.access, self.instruction.group
        extent, panel = self.levels[-1].extent, code.workgroup * self.length
        start = source + column * access.stride(contraction.along)

        def pack_group(run: Index, group: Index, sums: Sequence[Vector], members: Size = size) -> list[Vector]:

            def member(at: int) -> list[Vector]:
                place = offset(access, contraction.depth, run * extent + group * size + at)
                return [self.recoding.apply(code, code.load(code.inputs[0], start + place, lanes, count))]

            def zeros() -> list[Vector]:
                return [code.zeros(lanes, self.recoding.stored)]

            rows = [code.branch(code.below(at, members), partial(member, at), zeros)[0] for at in range(size)]
            target = panel + (run * self.groups + group) * self.row_length + column * size
            code.store(_interleaved(code, rows), code.outputs[0], target, most_of(count) * size)
            (total,) = sums
            for row in rows:
                total = code.apply("arith.addi", code.convert(row, I32), total)
            return [total]

        def pack_run(run: Index, sums: Sequence[Vector]) -> list[Vector]:
            sums = code.fold((0, extent // size, 1), sums, partial(pack_group, run))
            return sums if known_multiple(extent, size) else pack_group(run, extent // size, sums, extent % size)

        (sums,) = code.fold((0, self.runs, 1), [code.zeros(lanes, I32)], pack_run)
        if self._sum_length:
            at = panel + self.steps * self.row_length + column * self._sum_length
            code.store(code.bitcast(sums, self.recoding.stored), code.outputs[0], at, most_of(count) * self._sum_length)


def _interleaved(code: Executable, rows: Sequence[Vector]) -> Vector:
    """Returns the first lane of each row, then the second of each, and so on. Their number is a power of two."""
    if len(rows) == 1:
        return rows[0]
    even, odd = _interleaved(code, rows[::2]), _interleaved(code, rows[1::2])
    return code.shuffle(even, odd, [lane + side for lane in range(even.lanes) for side in (0, even.lanes)])

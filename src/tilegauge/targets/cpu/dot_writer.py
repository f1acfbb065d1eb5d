"""The dispatch that runs a dot-product micro-kernel over a contraction, and takes the zero points out of its sums.

With zero points a and b, the sum of (x - a)(y - b) over K steps is sum(xy) - a (sum(y) - K b) - b sum(x).
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tilegauge.ir.matching.epilogue import Input, is_costly
from tilegauge.ir.types import F32, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Index, Length, Ragged, Vector, most_of
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Workgroup
from tilegauge.targets.cpu.dot_kernel import DotKernel
from tilegauge.targets.cpu.dot_panels import DotPanels
from tilegauge.targets.cpu.finisher import Finisher, Position
from tilegauge.targets.cpu.microkernel import Prefetch
from tilegauge.targets.cpu.recoding import Recoding

_VECTORS_AT_ONCE = 2  # in an epilogue, which is one long chain of steps that each wait for the last


def needs_row_sums(panels: DotPanels) -> bool:
    encoding = panels.contraction.wide.encoding
    return bool(panels.recoding.shift or (encoding and encoding.zero_point))


class DotWriter:
    """A workgroup goes through its panels, and in each through its rows.

    A tile's sums go to the stack, from where a loop takes them through the epilogue. That keeps the code short.
    """

    def __init__(self, panels: DotPanels, config: CpuConfig) -> None:
        self._panels, self._config, self._contraction = panels, config, panels.contraction
        _, self._rows, self._columns, self._depth = panels.contraction.sizes

    def write(self, fn: Function, operands: Sequence[Value]) -> Value:
        """The operands are the tall one in the instruction's type, the panels, and what the epilogue reads."""
        contraction, config, instruction = self._contraction, self._config, self._panels.instruction
        row_sums = [TensorType((config.workgroup_rows,), I32)] if needs_row_sums(self._panels) else []
        self._group = group = Workgroup(contraction, config, operands, row_sums)
        self._code = code = group.code
        self._finisher = Finisher(code, contraction.match, contraction.along)
        self._sums = code.scratch(config.vector_rows * config.vector_columns, F32 if instruction.wide.is_float else I32)
        if row_sums:
            with code.loop(group.first_row, group.end_row, config.vector_rows) as row:
                code.tile(row, self._rows, config.vector_rows, self._sum_rows)
        with code.loop(group.first_column, group.end_column, config.vector_columns) as column:
            code.piece(column, self._columns, config.vector_columns, partial(self._panel, column))
        name, flops = f"{instruction.name}_{contraction.spelling}", contraction.match.flops
        return fn.dispatch(name, code, operands, flops, is_integer=self._sums.dtype == I32)[0]

    def _row_sum_at(self, row: Index) -> Index:
        return self._code.workgroup * self._config.workgroup_rows + (row - self._group.first_row)

    def _sum_rows(self, first: Index, rows: int) -> None:
        kernel = DotKernel(self._code, self._panels, 1, self._code.inputs[0])
        for number, (sums,) in enumerate(kernel.run(self._group.row_starts(first, rows))):
            self._code.store(sums, self._code.outputs[1], self._row_sum_at(first + number), 1)

    def _panel(self, column: Index, columns: Length) -> None:
        code, config, group, panels = self._code, self._config, self._group, self._panels
        start, steps = panels.start(group.batch, column), panels.steps
        prefetch = None
        if config.prefetch:
            tiles = math.ceil(config.workgroup_rows / config.vector_rows)
            prefetch = Prefetch(code.inputs[1], start + panels.length, 1, panels.used_length, 0, tiles * steps)
        kernel = DotKernel(
            code, panels, config.unroll, code.inputs[0], start, math.ceil(most_of(columns) / panels.lanes), prefetch
        )

        def tile(first: Index, row: Index, rows: int) -> None:
            tiles_done = (row - group.first_row) // config.vector_rows
            for number, vectors in enumerate(kernel.run(group.row_starts(row, rows), tiles_done * steps)):
                for at, sums in enumerate(vectors):
                    code.store(sums, self._sums, (row - first + number) * config.vector_columns + at * panels.lanes)

        with code.loop(group.first_row, group.end_row, config.vector_rows) as row:
            code.tile(row, self._rows, config.vector_rows, partial(tile, row))
            for first, lanes, count in self._stretches(columns):
                self._finish(start, row, column, first, lanes, count)

    def _stretches(self, columns: Length) -> Iterator[tuple[Index, int, Length]]:
        """Goes through a panel's columns. Gives the first of each stretch, its lanes, and how many hold results."""
        lanes, done = self._panels.lanes, 0
        if isinstance(columns, Ragged):
            with self._code.loop(0, columns.count, lanes) as first:
                yield first, lanes, Ragged(lanes, self._code.least(columns.count - first, lanes))
            return
        for size in (lanes,) if is_costly(self._contraction.match.epilogue) else (_VECTORS_AT_ONCE * lanes, lanes):
            if (end := columns - (columns - done) % size) > done:
                with self._code.loop(done, end, size) as first:
                    yield first, size, size
                done = end
        if done < columns:
            yield done, lanes, columns - done

    def _finish(self, panel: Index, first_row: Index, column: Index, first: Index, lanes: int, count: Length) -> None:
        code, config, contraction = self._code, self._config, self._contraction
        self._finisher.load_ahead(contraction.rows, lanes, self._group.position(0, column + first), count)
        is_integer = self._sums.dtype == I32
        column_sums = self._panels.column_sums(code, panel, first, lanes) if is_integer else None
        with code.loop(first_row, code.least(first_row + config.vector_rows, self._rows)) as row:
            position = self._group.position(row, column + first)
            sums = code.load(self._sums, (row - first_row) * config.vector_columns + first, lanes)
            if column_sums:
                sums = self._without_zero_points(sums, column_sums, row, position, count)
            self._finisher.finish(sums, position, count)

    def _without_zero_points(
        self, sums: Vector, column_sums: Vector, row: Index, at: Position, count: Length
    ) -> Vector:
        code, contraction, lanes = self._code, self._contraction, sums.lanes

        def zero_point(operand: Input, recoding: Recoding) -> Vector:
            shift = code.constant(str(recoding.shift), lanes, I32)
            if not operand.encoding or not operand.encoding.zero_point:
                return shift
            return code.apply(
                "arith.addi", self._finisher.parameter(operand.encoding.zero_point, lanes, at, count), shift
            )

        def less(total: Vector, left: Vector, right: Vector) -> Vector:
            return code.apply("arith.subi", total, code.apply("arith.muli", left, right))

        if needs_row_sums(self._panels):
            wide = zero_point(contraction.wide, self._panels.recoding)
            column_sums = less(column_sums, wide, code.as_vector(self._depth, lanes))
            sums = less(sums, wide, code.load(code.outputs[1], self._row_sum_at(row), lanes, stride=0))
        tall = zero_point(contraction.tall, Recoding.of(contraction.tall, self._panels.instruction.tall))
        return less(sums, tall, column_sums)

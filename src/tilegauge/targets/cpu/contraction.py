"""The part that each loop of a contraction plays, and the dispatch that runs register tiles over them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.matching.epilogue import Encoding, Input, is_costly
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, is_open, least, name_of, product, round_up, typical
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, most_of, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import PanelCopy
from tilegauge.targets.cpu.finisher import Finisher, Position, epilogue_values
from tilegauge.targets.cpu.microkernel import Level, MicroKernel, Panel, Prefetch, Sums, levels_of
from tilegauge.targets.cpu.target import Cpu


@dataclass(frozen=True)
class Contraction:
    """The wide operand is read in vectors along the columns. The tall one's elements are broadcast, one for each row.

    `batch` has the other parallel loops that move through the wide operand, and `depth` has the reduction's.
    """

    match: Match
    tall: Input
    wide: Input
    along: str
    batch: Mapping[str, Size]
    rows: Mapping[str, Size]
    depth: Mapping[str, Size]

    @classmethod
    def of(cls, match: Match, side: str) -> Contraction | None:
        """With `side` n the weights are the wide operand, and with m the other is. None if that cannot be."""
        if match.rhs is None:
            return None
        loops = match.loops
        tall, wide = (match.lhs, match.rhs) if side == "n" else (match.rhs, match.lhs)
        own = [loop for loop in loops.parallel if loop in (loops.rhs if side == "n" else loops.lhs).loops]
        own = [loop for loop in own if not tall.access.moves(loop) or loops.extents[loop] == 1]
        if not own:
            return None
        along = max(reversed(own), key=lambda loop: loops.extents[loop] != 1)
        others = {loop: loops.extents[loop] for loop in loops.parallel if loop != along}
        batch = {loop: extent for loop, extent in others.items() if wide.access.moves(loop)}
        rows = {loop: extent for loop, extent in others.items() if loop not in batch}
        reductions = sorted(loops.reductions, key=lambda loop: -typical(tall.access.stride(loop)))
        depth = {loop: loops.extents[loop] for loop in reductions if loops.extents[loop] != 1}
        return cls(match, tall, wide, along, batch, rows, depth)

    @property
    def dtype(self) -> DType:
        return self.match.loops.accumulator

    @property
    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The numbers of batches, rows, columns and steps of the reduction."""
        batches, rows, depth = (product(loops.values()) for loops in (self.batch, self.rows, self.depth))
        return batches, rows, self.match.loops.extents[self.along], depth

    @property
    def typical_sizes(self) -> tuple[int, ...]:
        return tuple(map(typical, self.sizes))

    @property
    def spelling(self) -> str:
        return name_of(size for size in self.sizes if size != 1) or "1"

    @property
    def has_constant_panels(self) -> bool:
        return self.match.constant_weights and self.wide is self.match.rhs

    @property
    def keeps_partial_sums(self) -> bool:
        """Says whether the result's own memory can hold the sums before they are finished."""
        return self.match.result_type.dtype == self.dtype

    def levels(self, packed_width: int = 0) -> list[Level]:
        """Returns the reduction's loops, over panels of that width, or else over the wide operand as it lies."""
        panel = Access.dense({**self.depth, self.along: packed_width})
        return levels_of(self.depth, self.tall.access, panel if packed_width else self.wide.access)


def constant_panels(
    fn: Function, cpu: Cpu, contraction: Contraction, width: int, weights: Value, dtype: DType
) -> Value:
    """Packs all of the wide operand. Where that is constant, the compiler runs this dispatch and keeps its result."""
    batches, _, columns, depth = contraction.sizes
    count, access = ceil_div(columns, width), contraction.wide.access
    lanes = cpu.vector_bytes // dtype.size_bytes
    code = Executable([weights.type], [TensorType((batches, count, depth, width), dtype)], batches * count)
    is_signed = (contraction.wide.encoding or Encoding()).is_signed
    panel_copy = PanelCopy(
        code, code.inputs[0], access, contraction.along, contraction.depth, code.outputs[0], width, lanes, is_signed
    )
    column = code.workgroup % count * width
    source = offset(access, contraction.batch, code.workgroup // count) + column * access.stride(contraction.along)

    def panel(columns: Length) -> None:
        if most_of(columns) < width:
            # No tile reads these, but the module's bytes must not depend on what the compiler's memory held.
            with code.loop(0, depth * width, lanes) as at:
                code.store(code.zeros(lanes, dtype), code.outputs[0], code.workgroup * depth * width + at)
        panel_copy.write(source + access.offset, code.workgroup * depth * width, columns, 0, depth)

    code.piece(column, columns, width, panel)
    return fn.dispatch(f"panels_{name_of([depth, columns])}", code, [weights])[0]


class Workgroup:
    """Starts a contraction's dispatch, and says which batch, rows and columns a workgroup of it takes."""

    def __init__(
        self,
        contraction: Contraction,
        config: CpuConfig,
        operands: Sequence[Value],
        scratch: Sequence[TensorType] = (),
        most_row_groups: int = 0,
    ) -> None:
        """Each workgroup gets its own of each `scratch`, in the dispatch's further results.

        Open rows are shared out evenly. A workgroup has more than the configuration's only for `most_row_groups`.
        """
        self._contraction = contraction
        batches, rows, columns, _ = contraction.sizes
        height: Size = config.workgroup_rows
        width: Size = config.workgroup_columns or columns
        row_groups, column_groups = ceil_div(rows, height), ceil_div(columns, width)
        if is_open(rows):
            row_groups = least(row_groups, most_row_groups) if most_row_groups else row_groups
            height = round_up(ceil_div(rows, row_groups), config.vector_rows)
        count, results = batches * row_groups * column_groups, [contraction.match.result_type]
        results += [replace(type, shape=(count, *type.shape)) for type in scratch]
        self.code = code = Executable([value.type for value in operands], results, count)
        self.batch = code.workgroup // (row_groups * column_groups)
        self.first_row = code.workgroup // column_groups % row_groups * height
        self.end_row = code.least(self.first_row + height, rows)
        self.first_column = code.workgroup % column_groups * width
        self.end_column = code.least(self.first_column + width, columns)

    def over(self, contraction: Contraction) -> Workgroup:
        """Returns the same batch and rows, of another contraction that has as many."""
        other = copy(self)
        other._contraction = contraction
        return other

    def position(self, row: Index, column: Index) -> Position:
        contraction = self._contraction

        def position(access: Access) -> Index:
            outer = offset(access, contraction.batch, self.batch) + offset(access, contraction.rows, row)
            return outer + column * access.stride(contraction.along)

        return position

    def row_starts(self, row: Index, count: int) -> list[Index]:
        """Returns where so many rows start in the tall operand."""
        access = self._contraction.tall.access
        return [self.position(row + number, 0)(access) + access.offset for number in range(count)]


class ContractionWriter:
    """A workgroup goes through the blocks of the reduction, in each through its panels, and in each through its rows.

    `panels` says where the micro-kernel finds a panel: in the operand as it lies (`in place`), among those of
    `constant_panels` (`constant`), or in a copy that the workgroup has just made of it (`copied`).
    """

    def __init__(self, cpu: Cpu, contraction: Contraction, config: CpuConfig, panels: str) -> None:
        self._contraction, self._config, self._panels = contraction, config, panels
        self._lanes = cpu.vector_bytes // contraction.dtype.size_bytes
        _, self._rows, self._columns, self._depth = contraction.sizes
        self._levels = contraction.levels(0 if panels == "in place" else config.vector_columns)
        self._block = config.cache_depth or self._depth
        self._inner = self._depth // self._levels[0].extent  # steps in one iteration of the outermost loop
        # The sums wait in the result's memory while more blocks are to come, or if the epilogue needs the registers.
        costly = is_costly(contraction.match.epilogue) and contraction.keeps_partial_sums
        self._finishes_late = costly or self._block != self._depth

    def write(self, fn: Function, arguments: Sequence[Value]) -> Value:
        contraction, config, match = self._contraction, self._config, self._contraction.match
        operands = [arguments[contraction.tall.argument], arguments[contraction.wide.argument]]
        operands += epilogue_values(match, arguments)
        scratch = [TensorType((self._block, config.vector_columns), contraction.dtype)] * (self._panels == "copied")
        self._group = group = Workgroup(contraction, config, operands, scratch)
        self._code = code = group.code
        self._finisher = Finisher(code, match, contraction.along)
        columns = code.loop(group.first_column, group.end_column, config.vector_columns)
        with code.loop(0, self._depth, self._block) as step, columns as column:
            code.piece(column, self._columns, config.vector_columns, partial(self._panel, step, column))
        return fn.dispatch(f"{config.form}_{contraction.spelling}", code, operands, match.flops)[0]

    def _wide_at(self, step: Index, column: Index) -> Index:
        """Returns where a panel's block starts, in the dispatch's wide operand."""
        contraction, width = self._contraction, self._config.vector_columns
        if self._panels == "constant":
            panel = self._group.batch * ceil_div(self._columns, width) + column // width
            return (panel * self._depth + step) * width
        access = contraction.wide.access
        moved = offset(access, contraction.batch, self._group.batch) + offset(access, contraction.depth, step)
        return moved + column * access.stride(contraction.along) + access.offset

    def _prefetch(self, step: Index, column: Index) -> Prefetch | None:
        config, access, width = self._config, self._contraction.wide.access, self._config.vector_columns
        if not config.prefetch:
            return None
        start = self._wide_at(step, column + width)
        if self._block != self._depth:
            # After the workgroup's last panel comes its first again, in the next block.
            ahead, span = column - self._group.first_column + width, config.workgroup_columns
            start = self._wide_at(step + ahead // span * self._block, self._group.first_column + ahead % span)
        across, down = access.stride(self._contraction.along), access.runs(self._contraction.depth)
        runs: Size
        stride: Size
        if self._panels == "constant":
            runs, length, stride = 1, self._block * width, 0
        elif across == 1 and len(down) == 1:
            runs, length, stride = self._block, width, down[0][1]
        elif [stride for _, stride in down] == [1]:
            runs, length, stride = width, self._block, across
        else:
            return None
        steps = math.ceil(config.workgroup_rows / config.vector_rows) * self._block
        return Prefetch(self._code.inputs[1], start, runs, length, stride, steps)

    def _panel(self, step: Index, column: Index, columns: Length) -> None:
        code, config, contraction = self._code, self._config, self._contraction
        panel = Panel(code.inputs[1], self._wide_at(0, column), columns, self._panels != "in place")
        if self._panels == "copied":
            width, access, scratch = config.vector_columns, contraction.wide.access, code.outputs[1]
            own = code.workgroup * self._block * width
            source = panel.buffer, access, contraction.along, contraction.depth
            panel_copy = PanelCopy(code, *source, scratch, width, self._lanes)
            copy_steps = partial(panel_copy.write, panel.start, own, columns, step)
            if self._block == self._depth:
                copy_steps(self._depth)
            else:  # only a fixed reduction has blocks
                code.piece(step, fixed(self._depth), config.cache_depth, lambda steps: copy_steps(most_of(steps)))
            panel = replace(panel, buffer=scratch, start=(own - step * width))
        panel = replace(panel, prefetch=self._prefetch(step, column))
        kernel = MicroKernel(code, self._levels, self._lanes, contraction.dtype, config.unroll, code.inputs[0], panel)
        with code.loop(self._group.first_row, self._group.end_row, config.vector_rows) as row:
            code.tile(row, self._rows, config.vector_rows, partial(self._tile, kernel, step, column))
            if self._finishes_late and contraction.match.epilogue:
                is_not_last = code.below(step + self._block, self._depth)
                code.branch(is_not_last, lambda: None, partial(self._finish_late, row, column, columns))

    def _tile(self, kernel: MicroKernel, step: Index, column: Index, row: Index, rows: int) -> None:
        code, finisher = self._code, self._finisher
        vectors = code.spans(kernel.panel.columns, self._lanes)
        cells = [
            (self._group.position(row + at, column + first), count) for at in range(rows) for first, count in vectors
        ]
        sums: Sums = ()
        if self._block != self._depth:
            is_first, zeros = code.below(step, 1), code.zeros(self._lanes, kernel.dtype)
            sums = [code.select(is_first, zeros, finisher.load(at, self._lanes, count)) for at, count in cells]
        starts = self._group.row_starts(row, rows)
        bounds = step // self._inner, code.least(step + self._block, self._depth) // self._inner
        tiles_done = (row - self._group.first_row) // self._config.vector_rows
        sums = kernel.run(starts, bounds, (tiles_done * self._block - step), sums)
        for vector, (position, count) in zip(sums, cells, strict=True):
            (finisher.store if self._finishes_late else finisher.finish)(vector, position, count)

    def _finish_late(self, first_row: Index, column: Index, columns: Length) -> None:
        code = self._code
        with code.loop(first_row, code.least(first_row + self._config.vector_rows, self._rows)) as row:
            for first, count in code.spans(columns, self._lanes):
                position = self._group.position(row, column + first)
                self._finisher.finish(self._finisher.load(position, self._lanes, count), position, count)

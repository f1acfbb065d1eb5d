"""A match's loops as a batch of M x K by K x N products, and the block of them that a workgroup computes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilegauge.ir.access import Access
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, is_open, least, name_of, product, round_up, typical
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.executable import Buffer, Executable, Index, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.finisher import Finisher, Position
from tilegauge.targets.cpu.sharing import row_group_count

BLOCK_ROW = "block_row"  # in an access to a workgroup's own memory, the loop that counts rows from its block's first


@dataclass(frozen=True)
class Contraction:
    """The RHS is read in vectors along N. The LHS's elements are broadcast, one for each row of M.

    A convolution needs no copy of its windows, since each row has its own place in the padded image.
    """

    match: Match
    lhs: Input
    rhs: Input
    batch_loops: Mapping[str, Size]  # the parallel loops, N aside, that move through the RHS
    m_loops: Mapping[str, Size]
    n_loop: str
    k_loops: Mapping[str, Size]

    @classmethod
    def of(cls, match: Match, side: str = "n") -> Contraction | None:
        """With `side` m the match's operands change places. None if the RHS has no loop of its own."""
        if match.rhs is None:
            return None
        loops = match.loops
        lhs, rhs = (match.lhs, match.rhs) if side == "n" else (match.rhs, match.lhs)
        own = [loop for loop in loops.parallel if loop in (loops.rhs if side == "n" else loops.lhs).loops]
        own = [loop for loop in own if not lhs.access.moves(loop) or loops.extents[loop] == 1]
        if not own:
            return None
        n_loop = max(reversed(own), key=lambda loop: loops.extents[loop] != 1)
        others = {loop: loops.extents[loop] for loop in loops.parallel if loop != n_loop}
        batch_loops = {loop: extent for loop, extent in others.items() if rhs.access.moves(loop)}
        m_loops = {loop: extent for loop, extent in others.items() if loop not in batch_loops}
        reductions = sorted(loops.reductions, key=lambda loop: -typical(lhs.access.stride(loop)))
        k_loops = {loop: loops.extents[loop] for loop in reductions if loops.extents[loop] != 1}
        return cls(match, lhs, rhs, batch_loops, m_loops, n_loop, k_loops)

    @property
    def dtype(self) -> DType:
        return self.match.loops.accumulator

    @property
    def batches(self) -> Size:
        return product(self.batch_loops.values())

    @property
    def m(self) -> Size:
        return product(self.m_loops.values())

    @property
    def n(self) -> Size:
        return self.match.loops.extents[self.n_loop]

    @property
    def k(self) -> Size:
        return product(self.k_loops.values())

    @property
    def spelling(self) -> str:
        return name_of(size for size in (self.batches, self.m, self.n, self.k) if size != 1) or "1"

    @property
    def has_constant_rhs(self) -> bool:
        return self.match.constant_weights and self.rhs is self.match.rhs

    @property
    def lhs_runs(self) -> list[tuple[Size, Size]]:
        """The extent and stride of each loop that K takes through the LHS, outermost first."""
        return self.lhs.access.runs(self.k_loops) or [(1, 0)]

    def rhs_start(self, batch: Index, column: Index, k: Index = 0) -> Index:
        access = self.rhs.access
        moved = offset(access, self.batch_loops, batch) + offset(access, self.k_loops, k)
        return moved + column * access.stride(self.n_loop) + access.offset


@dataclass(frozen=True)
class Block:
    """Some rows and columns of one batch. The first of each is a multiple of the register tile."""

    code: Executable
    contraction: Contraction
    operands: Sequence[Buffer]  # the LHS, the RHS, and any more that the micro-kernel reads
    finisher: Finisher
    batch: Index
    first_row: Index
    end_row: Index
    most_rows: int
    first_column: Index
    end_column: Index

    @classmethod
    def of_workgroup(
        cls,
        contraction: Contraction,
        config: CpuConfig,
        operands: Sequence[TensorType],
        more_results: Sequence[TensorType] = (),
        most_row_groups: int = 0,
        threads: int = 1,
    ) -> Block:
        """Starts a dispatch, and returns a workgroup's share of it.

        Open rows are shared out evenly. A workgroup has more than the configuration's only for `most_row_groups`.
        """
        m, n = contraction.m, contraction.n
        height: Size = config.workgroup_rows
        width: Size = config.workgroup_columns or n
        column_groups = ceil_div(n, width)
        has_only_rows = contraction.batches * column_groups == 1
        row_groups = row_group_count(m, config.workgroup_rows, threads if has_only_rows else 1)
        if is_open(m):
            row_groups = least(row_groups, most_row_groups) if most_row_groups else row_groups
            height = round_up(ceil_div(m, row_groups), config.vector_rows)
        results = [contraction.match.result_type, *more_results]
        code = Executable(operands, results, contraction.batches * row_groups * column_groups)
        first_row = code.workgroup // column_groups % row_groups * height
        first_column = code.workgroup % column_groups * width
        return cls(
            code,
            contraction,
            code.inputs,
            Finisher(code, contraction.match, contraction.n_loop),
            batch=code.workgroup // (row_groups * column_groups),
            first_row=first_row,
            end_row=code.least(first_row + height, m),
            most_rows=config.workgroup_rows,
            first_column=first_column,
            end_column=code.least(first_column + width, n),
        )

    @contextmanager
    def strips(self, height: int) -> Iterator[Block]:
        """Opens a loop over the block's rows, so many at a time."""
        with self.code.loop(self.first_row, self.end_row, height) as first:
            yield replace(
                self, first_row=first, end_row=self.code.least(first + height, self.end_row), most_rows=height
            )

    def position(self, row: Index, column: Index) -> Position:
        contraction = self.contraction

        def position(access: Access) -> Index:
            outer = offset(access, contraction.batch_loops, self.batch) + offset(access, contraction.m_loops, row)
            return outer + self.row_offset(row, access.stride(BLOCK_ROW)) + column * access.stride(contraction.n_loop)

        return position

    def row_offset(self, row: Index, pitch: Size) -> Index:
        """Returns where a row starts, in memory that holds only the block's rows."""
        return 0 if pitch == 0 else (row - self.first_row) * pitch

    def row_memory(self, name: str, row: Index, length: Size, dtype: DType) -> Buffer:
        """Returns a row's `length` elements, in memory of the workgroup's that has so many for each row."""
        return self.code.workgroup_memory(name, self.most_rows * length, dtype).moved(self.row_offset(row, length))

    def lhs_start(self, row: Index) -> Index:
        access = self.contraction.lhs.access
        return self.position(row, 0)(access) + access.offset

"""Attention in one dispatch, a block of queries at a time. The scores of a block never leave the cache.

A workgroup first packs its keys and values in panels. The work along each row is the source's own, so any mask, bias or
cap applies as it was written.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import ATTENTION, Match
from tilegauge.ir.sizes import ceil_div, known_multiple, round_up, typical
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction, Workgroup
from tilegauge.targets.cpu.copies import PanelCopy
from tilegauge.targets.cpu.finisher import Finisher, Position, epilogue_arguments
from tilegauge.targets.cpu.microkernel import MicroKernel, Panel
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.row_passes import RowPasses
from tilegauge.targets.cpu.tiling import Rated, even_tile, turns

_TILES = ((6, 4), (8, 3), (12, 2), (4, 4), (6, 2), (4, 3), (4, 2))  # rows, and vectors of columns
_WORKGROUPS_PER_THREAD = 4
_FEWEST_QUERIES = 16  # in a workgroup
_START_QUERIES = 12  # the time that a workgroup takes to pack its keys and values
_MOST_BLOCK_TILES = 8
_UNROLL = 2
_SOFTMAX_ROWS = 4


class Attention(Rewrite):
    """A workgroup takes `workgroup_rows` queries of one head, in blocks of `cache_rows`."""

    name = "attention"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.op == ATTENTION

    @cached_property
    def contractions(self) -> tuple[Contraction, Contraction]:
        """That of the scores, and that of the values."""
        scores, mix = Contraction.of(self.match.stages[0], "n"), Contraction.of(self.match, "n")
        assert scores and mix
        return scores, mix

    def _fitted(self, config: CpuConfig) -> CpuConfig:
        queries = self.contractions[0].typical_sizes[1]
        each = even_tile(queries, config.workgroup_rows, config.vector_rows)
        return replace(config, workgroup_rows=each, cache_rows=even_tile(each, config.cache_rows, config.vector_rows))

    @cached_property
    def _tiles(self) -> list[tuple[int, int]]:
        """Those that fit the registers, the one that leaves the fewest of them idle first."""
        (_, queries, keys, _), columns = self.contractions[0].typical_sizes, self.contractions[1].typical_sizes[2]

        def cycles(tile: tuple[int, int]) -> float:
            def of(extent: int) -> float:
                vectors = [ceil_div(min(tile[1], extent - first), self.lanes) for first in range(0, extent, tile[1])]
                return sum(max(tile[0] * count, 10) + (tile[0] + count) / 4 for count in vectors) / extent

            return (of(keys) + of(columns)) * math.ceil(queries / tile[0])

        fitting = [(rows, count * self.lanes) for rows, count in _TILES if (rows + 1) * count < self.cpu.registers]
        return sorted(fitting, key=cycles)

    def seeds(self) -> list[Rated]:
        batches, queries, keys, _ = self.contractions[0].typical_sizes
        # The number of workgroups does not grow with the queries, so their scratch memory grows only with the keys.
        threads = self.cpu.threads
        counts = range(1, min(math.ceil(queries / _FEWEST_QUERIES), _WORKGROUPS_PER_THREAD * threads) + 1)
        each = math.ceil(
            queries / min(counts, key=lambda n: turns(batches * n, threads) * (queries / n + _START_QUERIES))
        )
        fitting = self.cpu.l2_bytes // 6 // (keys * self.dtype.size_bytes)
        configs = [
            CpuConfig(self.name, "n", rows, columns, _UNROLL, each, keys, min(fitting, _MOST_BLOCK_TILES * rows))
            for rows, columns in self._tiles[:2]
        ]
        return [(typical(self.match.flops) / self.lanes / self.cpu.threads, self._fitted(config)) for config in configs]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = [replace(config, cache_rows=rows) for rows in (config.cache_rows // 2, config.cache_rows * 2)]
        moves += [
            replace(config, workgroup_rows=rows) for rows in (config.workgroup_rows // 2, config.workgroup_rows * 2)
        ]
        moves += [replace(config, vector_rows=rows, vector_columns=columns) for rows, columns in self._tiles[:4]]
        return list(map(self._fitted, [*moves, replace(config, unroll=2 * _UNROLL)]))

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        stages = (*self.match.stages, self.match)
        numbers = [stages[0].lhs.argument, *(one.wide.argument for one in self.contractions)]
        numbers = list(dict.fromkeys([*numbers, *(number for stage in stages for number in epilogue_arguments(stage))]))
        operands = [arguments[number] for number in numbers]
        code = _Writer(self, config, operands, numbers).write()
        return fn.dispatch(f"attention_{self.contractions[0].spelling}", code, operands, self.match.flops)[0]

    def width(self, contraction: Contraction, config: CpuConfig) -> int:
        """Returns that of the contraction's panels."""
        columns = contraction.sizes[2]
        return (
            min(config.vector_columns, round_up(columns, self.lanes))
            if isinstance(columns, int)
            else config.vector_columns
        )


class _Writer:
    def __init__(
        self, rewrite: Attention, config: CpuConfig, operands: Sequence[Value], numbers: Sequence[int]
    ) -> None:
        """The operands are the match's arguments of these numbers."""
        self._rewrite, self._config, self._lanes = rewrite, config, rewrite.lanes
        scores, self._mix = rewrite.contractions
        _, self._queries, self._keys, _ = scores.sizes
        # A row of scores ends at a cache line, and the next starts in another set of the cache.
        self._pitch = (ceil_div(self._keys, self._lanes) // 2 * 2 + 1) * self._lanes
        block = TensorType((config.cache_rows, self._pitch), scores.match.result_type.dtype)
        widths = [rewrite.width(one, config) for one in rewrite.contractions]
        panels = [
            TensorType((one.sizes[3], round_up(one.sizes[2], width)), rewrite.dtype)
            for one, width in zip(rewrite.contractions, widths, strict=True)
        ]
        # More queries than usual get no more workgroups, so the scratch memory grows only with the keys.
        batches, queries, _, _ = scores.typical_sizes
        most_groups = max(math.ceil(queries / config.workgroup_rows), math.ceil(rewrite.cpu.threads / batches))
        whole_rows = replace(config, workgroup_columns=0)
        self._group = Workgroup(self._mix, whole_rows, operands, [block, *panels], most_groups)
        self._code = self._group.code
        self._buffers = dict(zip(numbers, self._code.inputs, strict=True))
        # An access of their own tells the scores from any other tensor that lies as they would.
        self._scores = replace(scores, match=replace(scores.match, result=Access({scores.along: 1})))

    def write(self) -> Executable:
        code, config, group = self._code, self._config, self._group
        result, scores, keys, values = code.outputs
        panels = self._panels(self._scores, keys), self._panels(self._mix, values)
        with code.loop(group.first_row, group.end_row, config.cache_rows) as self._first:
            self._end = code.least(self._first + config.cache_rows, group.end_row)
            self._products(self._scores, panels[0], self._buffers[self._scores.tall.argument], scores)
            self._along_rows(self._rewrite.match.stages[1])
            self._products(self._mix, panels[1], scores, result)
        return code

    def _panels(self, contraction: Contraction, scratch: Buffer) -> Panel:
        """Returns the first panel of the head's keys or values, which it packs unless they lie as one already."""
        code, (_, _, columns, depth), access = self._code, contraction.sizes, contraction.wide.access
        source, width = self._buffers[contraction.wide.argument], self._rewrite.width(contraction, self._config)
        start = offset(access, contraction.batch, self._group.batch) + access.offset
        is_dense = access.runs({**contraction.depth, contraction.along: columns}) == [(depth * columns, 1)]
        if is_dense and columns == width and source.dtype == scratch.dtype:
            return Panel(source, start, width, is_padded=True)
        own = code.workgroup * depth * round_up(columns, width)
        copy = PanelCopy(code, source, access, contraction.along, contraction.depth, scratch, width, self._lanes)
        with code.loop(0, columns, width) as column:
            places = start + column * access.stride(contraction.along), own + column * depth
            code.piece(column, columns, width, lambda count: copy.write(*places, count, 0, depth))
        return Panel(scratch, own, width, is_padded=True)

    def _scores_at(self, row: Index) -> Index:
        return (self._code.workgroup * self._config.cache_rows + (row - self._first)) * self._pitch

    def _products(self, contraction: Contraction, panels: Panel, tall: Buffer, result: Buffer) -> None:
        code, config, group = self._code, self._config, self._group.over(contraction)
        (_, _, columns, depth), width = contraction.sizes, self._rewrite.width(contraction, config)
        finisher, levels = (
            Finisher(code, contraction.match, contraction.along, self._buffers, result),
            contraction.levels(width),
        )
        unroll = max(size for size in range(1, config.unroll + 1) if known_multiple(levels[-1].extent, size))

        def position(row: Index, column: Index) -> Position:
            if contraction is self._mix:
                return group.position(row, column)
            scores = contraction.match.result
            return lambda access: (
                self._scores_at(row) + column if access is scores else group.position(row, column)(access)
            )

        def tile(kernel: MicroKernel, column: Index, row: Index, rows: int) -> None:
            starts = group.row_starts(row, rows)
            if contraction is self._mix:
                starts = [self._scores_at(row + number) for number in range(rows)]
            cells = [
                (row + at, column + first, n)
                for at in range(rows)
                for first, n in code.spans(kernel.panel.columns, self._lanes)
            ]
            for sums, (own_row, own_column, count) in zip(
                kernel.run(starts, (0, levels[0].extent), 0), cells, strict=True
            ):
                finisher.finish(sums, position(own_row, own_column), count)

        def panel(column: Index, count: Length) -> None:
            own = replace(panels, start=panels.start + column * depth, columns=count)
            kernel = MicroKernel(code, levels, self._lanes, contraction.dtype, unroll, tall, own)
            with code.loop(self._first, self._end, config.vector_rows) as row:
                code.tile(row, self._queries, config.vector_rows, partial(tile, kernel, column))

        with code.loop(0, columns, width) as column:
            code.piece(column, columns, width, partial(panel, column))

    def _along_rows(self, match: Match) -> None:
        code, (*outer, (along, _)) = self._code, match.loops.extents.items()
        scores = Access({along: 1})
        match = replace(match, lhs=replace(match.lhs, access=scores), result=scores)
        finisher = Finisher(code, match, along, self._buffers, code.outputs[1])
        passes = RowPasses(code, match, finisher, code.outputs[1], self._lanes)
        together = max(size for size in range(1, _SOFTMAX_ROWS + 1) if self._config.vector_rows % size == 0)

        def position(row: Index, column: Index) -> Position:
            def of(access: Access) -> Index:
                if access is scores:
                    return self._scores_at(row) + column
                return offset(access, dict(outer), self._group.batch * self._queries + row) + column * access.stride(
                    along
                )

            return of

        def tile(row: Index, count: int) -> None:
            passes.write([partial(position, row + number) for number in range(count)], self._lanes)

        with code.loop(self._first, self._end, together) as row:
            code.tile(row, self._queries, together, tile)

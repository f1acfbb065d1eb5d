"""Attention in one dispatch, a block of queries at a time. The scores of a block never leave the cache.

A workgroup first packs its keys and values in panels. The work along each row is the source's own, so any mask, bias or
cap applies as it was written.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import ATTENTION, Match
from tilegauge.ir.sizes import Size, ceil_div, least, round_up, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Index, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import BLOCK_ROW, Block, Contraction
from tilegauge.targets.cpu.driver import multiply
from tilegauge.targets.cpu.finisher import Finisher, Position, epilogue_arguments
from tilegauge.targets.cpu.microkernels.base import MicroKernel
from tilegauge.targets.cpu.microkernels.dots import Bf16
from tilegauge.targets.cpu.microkernels.fma import Packed
from tilegauge.targets.cpu.microkernels.words import Int16OfFloats
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.decoding import Decoding
from tilegauge.targets.cpu.row_passes import RowPasses
from tilegauge.targets.cpu.sharing import dispatch_cycles, workgroup_counts
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, even_tile

_MICROKERNELS: dict[str, type[MicroKernel]] = {"": Packed, "bf16": Bf16, "int16": Int16OfFloats}  # by precision
_TILES = ((6, 4), (8, 3), (12, 2), (4, 4), (6, 2), (4, 3), (4, 2))  # rows, and vectors of columns
_WORKGROUPS_PER_THREAD = 4
_FEWEST_QUERIES = 16  # in a workgroup
_START_QUERIES = 12  # the time that a workgroup takes to pack its keys and values
_MOST_BLOCK_TILES = 8
_COLD_HEAD = 0.5  # the time that a workgroup's first head loses, in heads
_UNROLL = 2
_SOFTMAX_ROWS = 4
_SOFTMAX_CYCLES, _ROUNDING_CYCLES = 14, 3  # for a vector of scores


class Attention(Rewrite):
    """A workgroup takes `workgroup_rows` queries of a head, or all of several heads, `cache_rows` at a time."""

    name = "attention"

    def __init__(self, cpu: Cpu, match: Match, precision: str = "") -> None:
        super().__init__(cpu, match)
        scores, mix = Contraction.of(match.stages[0]), Contraction.of(match)
        assert scores and mix
        self._precision, self._queries, self._keys = precision, scores.m, scores.n
        # A row of scores ends at a cache line, and the next starts in another set of the cache.
        self._pitch: Size = (ceil_div(scores.n, self.lanes) // 2 * 2 + 1) * self.lanes
        scores = replace(scores, match=replace(scores.match, result=self._scores_along(scores.n_loop)))
        mix = replace(mix, lhs=replace(mix.lhs, access=self._scores_along(mix.match.loops.reductions[0])))
        template = CpuConfig(self.name, "n", precision=precision)
        self._kernels = [_MICROKERNELS[precision](cpu, one, template, must_pack_rows=True) for one in (scores, mix)]

    @classmethod
    def offers(cls, cpu: Cpu, match: Match, precision: str) -> Sequence[Rewrite]:
        if match.op != ATTENTION or precision not in _MICROKERNELS:
            return []
        rewrite = cls(cpu, match, precision)
        return [rewrite] if all(kernel.applies() for kernel in rewrite._kernels) else []

    def _scores_along(self, keys: str) -> Access:
        return Access({BLOCK_ROW: self._pitch, keys: 1})

    def _fitted(self, config: CpuConfig) -> CpuConfig:
        each = even_tile(typical(self._queries), config.workgroup_rows, config.vector_rows)
        return replace(config, workgroup_rows=each, cache_rows=even_tile(each, config.cache_rows, config.vector_rows))

    @cached_property
    def _tiles(self) -> list[tuple[int, int]]:
        """The tiles that fit the registers, the one that leaves the fewest of them idle first."""
        queries, keys, columns = map(typical, (self._queries, self._keys, self._kernels[1].contraction.n))

        def cycles(tile: tuple[int, int]) -> float:
            def of(extent: int) -> float:
                vectors = [ceil_div(min(tile[1], extent - first), self.lanes) for first in range(0, extent, tile[1])]
                return sum(max(tile[0] * count, 10) + (tile[0] + count) / 4 for count in vectors) / extent

            return (of(keys) + of(columns)) * math.ceil(queries / tile[0])

        fitting = [(rows, count * self.lanes) for rows, count in _TILES if (rows + 1) * count < self.cpu.registers]
        return sorted(fitting, key=cycles)

    @cached_property
    def _query_cycles(self) -> float:
        kernel, queries, keys = self._kernels[0], typical(self._queries), typical(self._keys)
        products = typical(self.match.flops) / (typical(kernel.contraction.batches) * queries) / self.lanes / 4
        softmax = keys / self.lanes * (_SOFTMAX_CYCLES + _ROUNDING_CYCLES * bool(self._precision))
        return products * kernel.tiler.cost / kernel.panels.group + softmax

    def seeds(self) -> list[Rated]:
        batches, queries, keys = map(typical, (self._kernels[0].contraction.batches, self._queries, self._keys))
        # The number of workgroups does not grow with the queries, so their scratch memory grows only with the keys.
        threads = self.cpu.threads
        counts = range(1, min(math.ceil(queries / _FEWEST_QUERIES), _WORKGROUPS_PER_THREAD * threads) + 1)

        def cycles(count: int) -> float:
            return dispatch_cycles(self.cpu, batches * count, (queries / count + _START_QUERIES) * self._query_cycles)

        count = min(counts, key=cycles)
        each = math.ceil(queries / count)
        fitting = self.cpu.l2_bytes // 6 // (keys * self.dtype.size_bytes)
        configs = [
            CpuConfig(self.name, "n", rows, columns, _UNROLL, each, keys, min(fitting, _MOST_BLOCK_TILES * rows))
            for rows, columns in self._tiles[:2]
        ]
        return [(cycles(count), self._fitted(replace(config, precision=self._precision))) for config in configs]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = [replace(config, cache_rows=rows) for rows in (config.cache_rows // 2, config.cache_rows * 2)]
        moves += [
            replace(config, workgroup_rows=rows) for rows in (config.workgroup_rows // 2, config.workgroup_rows * 2)
        ]
        moves += [replace(config, vector_rows=rows, vector_columns=columns) for rows, columns in self._tiles[:4]]
        return list(map(self._fitted, [*moves, replace(config, unroll=2 * _UNROLL)]))

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        kernels = [self._configured(kernel, config) for kernel in self._kernels]
        scores, mix = (kernel.contraction for kernel in kernels)
        numbers = [scores.lhs.argument, scores.rhs.argument, mix.rhs.argument]
        numbers += [number for stage in (*self.match.stages, self.match) for number in epilogue_arguments(stage)]
        operands = {number: arguments[number] for number in numbers}
        decoding = self._decoding
        values = [*operands.values(), *(decoding.more_operands(fn, arguments) if decoding else ())]
        # More queries than usual get no more workgroups, so the scratch memory grows only with the keys.
        heads, queries = scores.batches, typical(self._queries)
        row_groups = max(ceil_div(queries, config.workgroup_rows), ceil_div(self.cpu.threads, typical(heads)))
        head_groups = heads if row_groups > 1 else least(heads, self._head_groups(typical(heads)))
        grid, types = replace(mix, batch_loops={"heads": head_groups}), [value.type for value in values]
        group = Block.of_workgroup(grid, replace(config, workgroup_columns=0), types, most_row_groups=row_groups)
        code, buffers = group.code, dict(zip(operands, group.operands, strict=False))
        with code.loop(group.batch * heads // head_groups, (group.batch + 1) * heads // head_groups) as head:
            many = partial(self._head, replace(group, contraction=mix, batch=head), kernels, buffers, config)
            if decoding:
                # Few queries are all the first row group's.
                few = partial(decoding.write_head, code, buffers, head)
                code.branch(decoding.is_taken(code), partial(code.branch, code.below(group.first_row, 1), few), many)
            else:
                many()
        return fn.dispatch(f"attention_{scores.spelling}", code, values, self.match.flops)[0]

    def _head_groups(self, heads: int) -> int:
        """Returns the number of workgroups. A head that follows another finds the scratch memory in the cache."""
        cycles = typical(self._queries) * self._query_cycles

        def in_groups(count: int) -> float:
            return dispatch_cycles(self.cpu, count, (math.ceil(heads / count) + _COLD_HEAD) * cycles)

        return min(workgroup_counts(self.cpu), key=in_groups)

    def _head(
        self, head: Block, kernels: Sequence[MicroKernel], buffers: Mapping[int, Buffer], config: CpuConfig
    ) -> None:
        code, scores_dtype = head.code, self.match.stages[0].result_type.dtype
        first, second = (kernel.for_batch(head, buffers[kernel.contraction.rhs.argument]) for kernel in kernels)
        keys = _packed(head, "keys", first, buffers[first.contraction.rhs.argument])
        values = _packed(head, "values", second, buffers[second.contraction.rhs.argument])
        scores = code.workgroup_memory("scores", config.cache_rows * self._pitch, scores_dtype)

        def product(block: Block, kernel: MicroKernel, operands: Sequence[Buffer], result: Buffer) -> None:
            contraction = kernel.contraction
            finisher = Finisher(code, contraction.match, contraction.n_loop, buffers, result)
            stage = replace(block, contraction=contraction, operands=operands, finisher=finisher)
            multiply(kernel, replace(stage, end_column=contraction.n), is_packed=True)

        with head.strips(config.cache_rows) as block:
            product(block, first, (buffers[first.contraction.lhs.argument], keys), scores)
            self._along_rows(block, buffers, scores, config.vector_rows)
            product(block, second, (scores, values), code.outputs[0])

    @cached_property
    def _decoding(self) -> Decoding | None:
        scores, mix = (kernel.contraction for kernel in self._kernels)
        decoding = Decoding(self.cpu, self.lanes, self.match, scores, mix, self._pitch, self._along_rows)
        return decoding if decoding.is_possible and not self._precision else None

    def _configured(self, kernel: MicroKernel, config: CpuConfig) -> MicroKernel:
        n, width = kernel.contraction.n, config.vector_columns
        if isinstance(n, int):
            width = min(width, round_up(n, self.lanes))
        return replace(kernel, config=replace(config, vector_columns=width, cache_depth=0, prefetch=False))

    def _along_rows(self, block: Block, buffers: Mapping[int, Buffer], scores: Buffer, tile_rows: int = 1) -> None:
        code, match = block.code, self.match.stages[1]
        *outer, (along, _) = match.loops.extents.items()
        in_place = self._scores_along(along)
        match = replace(match, lhs=replace(match.lhs, access=in_place), result=in_place)
        passes = RowPasses(code, match, Finisher(code, match, along, buffers, scores), scores, self.lanes)
        together = max(size for size in range(1, _SOFTMAX_ROWS + 1) if tile_rows % size == 0)

        def position(row: Index, column: Index) -> Position:
            def of(access: Access) -> Index:
                start = offset(access, dict(outer), block.batch * self._queries + row)
                return start + block.row_offset(row, access.stride(BLOCK_ROW)) + column * access.stride(along)

            return of

        def tile(row: Index, count: int) -> None:
            passes.write([partial(position, row + number) for number in range(count)], self.lanes)

        with code.loop(block.first_row, block.end_row, together) as row:
            code.tile(row, self._queries, together, tile)


def _packed(block: Block, name: str, kernel: MicroKernel, operand: Buffer) -> Buffer:
    """Returns the panels of the head's keys or values, which it packs unless they lie as one already."""
    code, panels, contraction = block.code, kernel.panels, kernel.contraction
    n, stored = contraction.n, panels.type.dtype
    runs = contraction.rhs.access.runs({**contraction.k_loops, contraction.n_loop: n})
    if runs == [(panels.length, 1)] and n == panels.row_length and operand.dtype == stored:
        return operand.moved(contraction.rhs_start(block.batch, 0))
    target = code.workgroup_memory(name, panels.count * panels.length, stored)
    with code.loop(0, n, panels.width) as column:
        source = operand.moved(contraction.rhs_start(block.batch, column))
        code.piece(column, n, panels.width, partial(panels.write, code, source, target.moved(panels.start(column))))
    return target

"""The configurations that share a layout: which tile sizes make sense for it, and where to start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tilegauge.ir.loops import Loops
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.layouts import needs_unpacking, nest_of
from tilegauge.targets.cpu.model import register_tiles, total_cycles
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.recast import accumulator

_MOST_UNROLL = 16
_REGISTER_TILES_TRIED = 6
# With fewer workgroups than this, one thread that is held up leaves the others idle.
_WORKGROUPS_PER_THREAD = 8
# An operand that is read once goes fastest a few long rows at a time, each a stream for the prefetcher.
_STREAMED_ROWS = 8
_RAGGED_TILES = 8
# Rows that lie a multiple of this apart fall into the same few sets of a cache.
_ALIASING_BYTES = 512


def even_tile(extent: int, wanted: int, step: int, exact: bool, loose: bool = False) -> int:
    """A multiple of `step` near `wanted` that cuts `extent` into even parts; with `exact`, into equal ones.

    Unequal parts make every size dynamic, and the edges masked and slow. So with `loose`, equal parts that are no
    multiple of `step` come first, where they are long enough for their ragged ends to cost little.
    """
    if exact:
        sizes = [size for size in range(step, min(extent, 4 * wanted) + 1, step) if extent % size == 0]
        return min([*sizes, extent], key=lambda size: abs(math.log(size / max(wanted, 1))))
    parts = max(1, round(extent / max(wanted, step)))
    if loose and extent % (math.ceil(extent / parts / step) * step):
        for count in sorted(range(-(-2 * parts // 3), 3 * parts // 2 + 1), key=lambda count: abs(count - parts)):
            if extent % count == 0 and extent // count >= _RAGGED_TILES * step:
                return extent // count
    return min(extent, math.ceil(extent / parts / step) * step)


class Family:
    def __init__(self, cpu: Cpu, loops: Loops, template: CpuConfig, in_place: bool) -> None:
        """`loops` are prepared for the template's form. `in_place` is for an op in the user's own source."""
        self._cpu, self._loops, self._template, self._in_place = cpu, loops, template, in_place
        self._packs = template.form.startswith("packed")

    def nest(self, config: CpuConfig) -> Nest:
        return nest_of(self._loops, config)

    def cycles(self, config: CpuConfig) -> float:
        return total_cycles(self._cpu, self.nest(config), config)

    @cached_property
    def _tiles(self) -> list[tuple[int, int]]:
        nest = self.nest(self._template)
        # Only IREE's convolution pipeline can fill registers from rows that lie a stride apart.
        strided = nest.across and nest.loops.lhs.step(nest.across) > 1 and self._template.form != "direct"
        return register_tiles(self._cpu, nest, 1 if strided else self._cpu.registers, self._packs)[
            :_REGISTER_TILES_TRIED
        ]

    def seeds(self) -> list[CpuConfig]:
        """The best register tile under each way of blocking for the caches; then the next tiles under the first way."""
        best, *others = (self._blockings(rows, columns) for rows, columns in self._tiles[:3])
        return list(dict.fromkeys([*best, *(blockings[0] for blockings in others)]))

    def _blockings(self, rows: int, columns: int) -> list[CpuConfig]:
        base = replace(self._template, vector_rows=rows, vector_columns=columns, unroll=4)
        nest = self.nest(base)
        # How many rows or columns of an operand, each as long as a sum, fill half of the L2 cache.
        resident = max(1, self._cpu.l2_bytes // 2 // (nest.loops.depth * accumulator(nest.loops).size_bytes))
        if resident < columns:
            base = replace(base, cache_depth=self._cpu.l2_bytes // 4 // (columns * accumulator(nest.loops).size_bytes))
        # Either a block of the wide operand stays in L2 while rows stream past, or a block of rows does.
        block = replace(base, workgroup_rows=nest.rows, workgroup_columns=max(columns, resident))
        panel = replace(base, workgroup_rows=resident, workgroup_columns=columns)
        ways = [self._shared_out(block), self._shared_out(panel)]
        if base.form in ("plain", "split_k") and nest.wide.type.size_bytes > self._cpu.l2_bytes:
            # Or the result stays, and the wide operand streams past in the order that it lies in memory.
            kept = self._cpu.l2_bytes // 4 // accumulator(nest.loops).size_bytes
            sharing = -(-self._cpu.threads // max(1, base.slices))
            width = min(math.ceil(nest.columns / sharing), max(columns, kept // min(nest.run, 16 * rows)))
            aliased = nest.columns * nest.wide.dtype.size_bytes % _ALIASING_BYTES == 0
            depth = _STREAMED_ROWS * (1 if nest.run <= rows else 4 if aliased else 16)
            streamed = replace(
                base, workgroup_rows=min(kept // width, nest.run), workgroup_columns=width, cache_depth=depth
            )
            ways.insert(0 if nest.run <= 10 * rows else 2, self.fitted(streamed))
        if base.form == "plain" and nest.tall_lies_across and nest.tall.type.size_bytes > self._cpu.l2_bytes:
            # Each step of a sum is on another page, so a block of steps serves many rows before the next is touched.
            blocked = replace(
                block, workgroup_columns=16 * columns, workgroup_rows=20 * rows, cache_depth=16 * _STREAMED_ROWS
            )
            ways.insert(0, self._shared_out(blocked))
        return ways

    def _shared_out(self, config: CpuConfig) -> CpuConfig:
        """Shrinks the workgroups until every thread has several."""
        nest = self.nest(config)
        rows, columns = min(config.workgroup_rows, nest.rows), min(config.workgroup_columns, nest.columns)
        wanted = _WORKGROUPS_PER_THREAD * self._cpu.threads if self._cpu.threads > 1 else 1
        while nest.workgroups(rows, columns) < wanted:
            if rows >= 2 * config.vector_rows and (
                rows >= columns or nest.loops.windowed or columns < 2 * config.vector_columns
            ):
                rows //= 2
            elif columns >= 2 * config.vector_columns:
                columns //= 2
            else:
                break
        return self.fitted(replace(config, workgroup_rows=rows, workgroup_columns=columns))

    def fitted(self, config: CpuConfig) -> CpuConfig:
        """The nearest configuration whose tiles nest properly. Requests that mean the same come out equal."""
        nest = self.nest(config)
        # Windows are vectorized only where their size is known at compile time.
        exact = nest.loops.windowed
        rows = even_tile(nest.run, config.workgroup_rows, config.vector_rows, exact, loose=config.form != "packed_both")
        if rows == nest.run:
            for loop in nest.row_loops[1:]:
                tile = even_tile(nest.loops.extents[loop], config.workgroup_rows // rows, 1, exact=False)
                rows *= tile
                if tile < nest.loops.extents[loop]:
                    break
        columns = even_tile(
            nest.columns,
            config.workgroup_columns,
            config.vector_columns,
            exact and not self._packs,
            loose=not self._packs,
        )
        cache_columns = config.cache_columns // config.vector_columns * config.vector_columns
        if config.form == "direct" or cache_columns >= columns or (cache_columns and columns % cache_columns):
            cache_columns = 0
        unroll = self._fitted_unroll(config, nest)
        depth = max(config.cache_depth // unroll, 1) * unroll
        blocks_sum = config.cache_depth and depth < nest.loops.depth and self._can_block_sum(config, nest)
        return replace(
            config,
            unroll=unroll,
            cache_columns=cache_columns,
            cache_depth=depth if blocks_sum else 0,
            workgroup_rows=rows,
            workgroup_columns=columns,
        )

    def _fitted_unroll(self, config: CpuConfig, nest: Nest) -> int:
        if config.form == "direct":
            extent = nest.loops.extents[nest.loops.reductions[-1]]
            return max(size for size in range(1, max(1, min(config.unroll, _MOST_UNROLL)) + 1) if extent % size == 0)
        if nest.elementwise or not nest.unrolled:
            return 1
        # Without a loop to sum over, a window's product is no matmul to IREE, and comes out three times slower.
        fewest = 2 if nest.loops.windowed else 1
        return min(max(config.unroll, fewest), _MOST_UNROLL, nest.loops.extents[nest.unrolled])

    def _can_block_sum(self, config: CpuConfig, nest: Nest) -> bool:
        """Between blocks the partial sums wait in the result's own memory, which must be able to hold them."""
        fits = accumulator(nest.loops) == nest.loops.result.dtype and not needs_unpacking(config, nest)
        return fits and len(nest.loops.reductions) == 1 and not nest.elementwise and not self._in_place

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return [near for near in dict.fromkeys(map(self.fitted, self._moves(config))) if near != config]

    def _moves(self, config: CpuConfig) -> Iterator[CpuConfig]:
        """Those that tend to matter most come first."""
        rows, columns = config.workgroup_rows, config.workgroup_columns
        tiles = [replace(config, vector_rows=tall, vector_columns=wide) for tall, wide in self._tiles]
        yield replace(config, workgroup_rows=rows // 3, workgroup_columns=columns * 3)
        yield from tiles[:2]
        yield replace(config, workgroup_rows=rows * 3, workgroup_columns=columns // 3)
        yield replace(config, unroll=config.unroll // 2)
        depth = config.cache_depth
        if depth:
            yield from (replace(config, cache_depth=size) for size in (depth * 2, depth // 2))
        yield from (replace(config, workgroup_rows=size) for size in (rows * 2, rows // 2))
        yield from (replace(config, workgroup_columns=size) for size in (columns * 2, columns // 2))
        yield replace(config, unroll=config.unroll * 2)
        # A panel that stays in L1, or no blocking of the sum at all.
        panel_bytes = config.vector_columns * accumulator(self._loops).size_bytes
        yield replace(config, cache_depth=0 if depth else self._cpu.l1_bytes // 2 // panel_bytes)
        yield from tiles[2:]
        yield replace(config, cache_columns=0 if config.cache_columns else config.vector_columns)
        yield replace(config, cache_columns=config.cache_columns * 2)
        yield from (replace(config, workgroup_rows=size) for size in (rows * 4, rows // 4))
        for slices in (config.slices * 2, config.slices // 2):
            if 1 < slices < self._loops.depth and self._loops.depth % slices == 0:
                yield replace(config, slices=slices)

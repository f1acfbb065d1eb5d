"""Chooses a contraction's tiles from the machine, by a rough model of a core. Measurement has the last word."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean

from tilegauge.ir.sizes import Size, case_counts, is_open, known_multiple, round_up, sampled, typical
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.target import Cpu

# True of most cores since 2013, within a factor of two.
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
CACHE_BYTES_PER_CYCLE = 16  # from the last-level cache
COPIED_BYTES_PER_CYCLE = 16
_MEMORY_BYTES_PER_CYCLE = 6
_WORKGROUP_CYCLES = 500
# A core that is held up keeps the others waiting for part of its last workgroup.
_STRAGGLING = 0.1
_RESERVED = 8  # workgroups that a thread of IREE's takes at once, if there are so many for each
_REGISTER_TILES_TRIED = 6
_FMAS_IN_A_LOOP = 48  # unrolling past so many gains nothing, and takes longer to compile
_MOST_UNROLL = 8
_WAITING_ROWS = 256  # a panel that serves more rows is fetched too seldom for a prefetch to pay
_GROUP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)

Rated = tuple[float, CpuConfig]  # a configuration after the cycles that it should take


def even_tile(extent: int, wanted: int, step: int) -> int:
    """Returns a multiple of `step` near `wanted` that cuts `extent` into parts as even as can be."""
    parts = max(1, round(extent / max(wanted, step)))
    return round_up(math.ceil(extent / parts), step)


def turns(workgroups: int, threads: int) -> float:
    """Returns how long a dispatch takes, in the time of one workgroup."""
    if threads == 1:
        return workgroups
    taken = _RESERVED if workgroups >= _RESERVED * threads else 1
    rounds, rest = divmod(workgroups, taken * threads)
    return rounds * taken + min(rest, taken) + _STRAGGLING * taken


@dataclass(frozen=True)
class Tiler:
    """Tiles `batches` products of `rows` by `depth` and `depth` by `columns` elements. Those four are estimates."""

    cpu: Cpu
    sizes: tuple[Size, Size, Size, Size]  # batches, rows, columns and depth
    element_bytes: int
    innermost: Size  # the extent of the loop that is unrolled
    most_rows: int
    block_step: int = 0  # a block of the reduction is a multiple of this many steps; 0 if it cannot have blocks
    rhs_is_constant: bool = False
    copies_panels: bool = False  # each workgroup, into memory of its own
    rhs_copy_cycles: float = 0.0  # that each row of workgroups spends on preparing the RHS
    lhs_copy_cycles: float = 0.0  # likewise, each column of them on the LHS
    rows_at_once: int = 1  # that one instruction takes; the RHS then needs so many times the registers
    spare_registers: int = 0
    unpacking: float = 0.0  # the instructions that each vector of the RHS needs in a step
    sums_each: int = 1  # the registers that each vector of a tile takes
    cost: float = 1.0  # of an instruction, in floating-point multiply-adds
    tiles: tuple[tuple[int, int], ...] = ()  # the rows and columns that a tile may have, unless the registers decide

    @cached_property
    def batches(self) -> int:
        return typical(self.sizes[0])

    @cached_property
    def rows(self) -> int:
        return typical(self.sizes[1])

    @cached_property
    def columns(self) -> int:
        return typical(self.sizes[2])

    @cached_property
    def depth(self) -> int:
        return typical(self.sizes[3])

    @property
    def _lanes(self) -> int:
        return self.cpu.vector_bytes // self.element_bytes

    @cached_property
    def _cases(self) -> list["Tiler"]:
        """Itself at the sizes of each case that is timed; none if no size is open."""
        sizes, cases = self.sizes, []
        for case in range(case_counts(*sizes)[0] if is_open(*sizes) else 0):
            batches, rows, columns, depth = (max(1, sampled(size, case)) for size in sizes)
            share = batches * depth / (self.batches * self.depth)
            rhs = self.rhs_copy_cycles * share * columns / self.columns
            lhs = self.lhs_copy_cycles * share * rows / self.rows
            cases.append(replace(self, sizes=(batches, rows, columns, depth), rhs_copy_cycles=rhs, lhs_copy_cycles=lhs))
        return cases

    def _step_cycles(self, rows: int, columns: int) -> float:
        """Returns the cycles of one step of the reduction, over all rows and columns."""
        if self._cases:
            return geometric_mean(case._step_cycles(rows, columns) for case in self._cases)

        def pieces(extent: int, tile: int) -> list[tuple[int, int]]:
            return [(count, size) for count, size in ((extent // tile, tile), (1, extent % tile)) if count and size]

        total = 0.0
        for many, height in pieces(self.rows, rows):
            for more, width in pieces(self.columns, columns):
                vectors, height = math.ceil(width / self._lanes), round_up(height, self.rows_at_once)
                busiest = max(
                    (height + self.unpacking) * vectors / _FMAS_PER_CYCLE,
                    (height + vectors) / _LOADS_PER_CYCLE,
                    _FMA_LATENCY,
                )
                # The last terms stand for the loop's upkeep, and for the panel's way from the L2 cache.
                total += many * more * (busiest + 0.25 + height / 8 + vectors / 4)
        return total * self.cost

    def _registers(self, rows: int, vectors: int) -> int:
        rhs = vectors * self.rows_at_once if rows > self.rows_at_once else 1
        return round_up(rows, self.rows_at_once) * vectors * self.sums_each + rhs + 1 + self.spare_registers

    @cached_property
    def register_tiles(self) -> list[tuple[int, int]]:
        """The rows and columns that fit the registers, the fastest first."""
        tiles = list(self.tiles) or [
            (rows, vectors * self._lanes)
            for vectors in range(1, min(8, math.ceil(self.columns / self._lanes)) + 1)
            for rows in range(1, min(self.rows, self.most_rows) + 1)
            if self._registers(rows, vectors) <= self.cpu.registers
        ]

        def cycles(tile: tuple[int, int]) -> float:
            return self.cycles(self._shared_out(CpuConfig("", "", *tile))[0])

        tiles.sort(key=lambda tile: self._step_cycles(*tile))
        return sorted(tiles[: 2 * _REGISTER_TILES_TRIED], key=cycles)[:_REGISTER_TILES_TRIED]

    def cycles(self, config: CpuConfig) -> float:
        """Returns how long the dispatch should take on all threads. Each case counts alike, however short it is."""
        if self._cases:
            return geometric_mean(case.cycles(config) for case in self._cases)
        rows, columns = min(config.workgroup_rows, self.rows), min(config.workgroup_columns, self.columns)
        row_groups, column_groups = math.ceil(self.rows / rows), math.ceil(self.columns / columns)
        rhs_bytes = self.batches * self.depth * self.columns * self.element_bytes
        lhs_bytes = self.batches * self.depth * self.rows * self.element_bytes
        # A workgroup's rows are read once if they stay in its cache, and otherwise again for each panel.
        stay = rows * ((config.cache_depth or self.depth) + columns) * self.element_bytes <= self.cpu.l2_bytes * 0.75
        lhs_reads = column_groups if stay else math.ceil(self.columns / config.vector_columns)
        work = self.batches * self.depth * self._step_cycles(config.vector_rows, config.vector_columns)
        if self.rhs_is_constant:
            work = max(work, rhs_bytes / _MEMORY_BYTES_PER_CYCLE)
        work += (lhs_bytes * lhs_reads + rhs_bytes * row_groups / 2) / CACHE_BYTES_PER_CYCLE
        work += self.rhs_copy_cycles * row_groups + self.lhs_copy_cycles * column_groups
        each = work * rows * columns / (self.batches * self.rows * self.columns) + _WORKGROUP_CYCLES
        if self.copies_panels:
            panel_bytes = (config.cache_depth or self.depth) * config.vector_columns * self.element_bytes
            each += panel_bytes / _MEMORY_BYTES_PER_CYCLE
        return each * turns(self.batches * row_groups * column_groups, self.cpu.threads)

    def _shared_out(self, config: CpuConfig) -> list[CpuConfig]:
        """Returns the register tile under each way of cutting the work into workgroups, the fastest first."""
        panel_row_bytes = config.vector_columns * self.element_bytes
        # A panel and the next, which is being fetched, share the L2 cache with the rows.
        fitting = self.cpu.l2_bytes // 4 // panel_row_bytes
        block = even_tile(self.depth, fitting, self.block_step or 1) if self.depth > 1.5 * fitting else 0
        vectors = config.vector_rows * config.vector_columns // self._lanes
        # An instruction with temporaries makes a longer loop, and spills sooner when it is unrolled.
        unroll = math.ceil(_FMAS_IN_A_LOOP / vectors / (1 + self.spare_registers))
        config = self.fitted(replace(config, cache_depth=block, unroll=unroll))
        heights = {round_up(math.ceil(self.rows / count), config.vector_rows) for count in _GROUP_COUNTS}
        widths = {round_up(math.ceil(self.columns / count), config.vector_columns) for count in _GROUP_COUNTS}
        ways = [
            replace(config, workgroup_rows=height, workgroup_columns=width) for height in heights for width in widths
        ]
        return sorted(ways, key=self.cycles)

    def seeds(self, template: CpuConfig) -> list[Rated]:
        """Returns the best few register tiles, each shared out in the best way."""
        rhs_bytes = self.batches * self.depth * self.columns * self.element_bytes
        is_far = self.rhs_is_constant or rhs_bytes > self.cpu.l2_bytes // 2
        tiles = [replace(template, vector_rows=rows, vector_columns=columns) for rows, columns in self.register_tiles]
        configs = [self._shared_out(tile)[0] for tile in tiles[:3]]
        configs = [replace(config, prefetch=is_far and config.workgroup_rows < _WAITING_ROWS) for config in configs]
        return [(self.cycles(config), config) for config in configs]

    def fitted(self, config: CpuConfig) -> CpuConfig:
        """Returns the nearest configuration whose tiles nest. Requests that mean the same come out equal."""
        wanted = min(max(config.unroll, 1), _MOST_UNROLL)
        unroll = max(size for size in range(1, wanted + 1) if known_multiple(self.innermost, size))
        block = 0
        if config.cache_depth and self.block_step:
            block = even_tile(self.depth, config.cache_depth, math.lcm(self.block_step, self._lanes, unroll))
        rows = even_tile(self.rows, config.workgroup_rows, config.vector_rows)
        columns = even_tile(self.columns, config.workgroup_columns, config.vector_columns)
        block = block if block < self.depth else 0
        return replace(config, unroll=unroll, cache_depth=block, workgroup_rows=rows, workgroup_columns=columns)

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return list(map(self.fitted, self._moves(config)))

    def _moves(self, config: CpuConfig) -> Iterator[CpuConfig]:
        """Yields the changes that tend to matter most first."""
        rows, columns, depth = config.workgroup_rows, config.workgroup_columns, config.cache_depth
        tiles = [replace(config, vector_rows=height, vector_columns=width) for height, width in self.register_tiles]
        yield replace(config, workgroup_rows=rows // 2, workgroup_columns=columns * 2)
        yield replace(config, workgroup_rows=rows * 2, workgroup_columns=columns // 2)
        yield from (self._shared_out(tile)[0] for tile in tiles[:3])
        yield replace(config, prefetch=not config.prefetch)
        in_l1 = self.cpu.l1_bytes // 2 // (config.vector_columns * self.element_bytes)
        yield from (replace(config, cache_depth=size) for size in ((depth // 2, depth * 2) if depth else (2 * in_l1,)))
        for factor in (2, 1 / 2):
            yield replace(config, workgroup_rows=round(rows / factor))
            yield replace(config, workgroup_columns=round(columns / factor))
        yield from (self._shared_out(tile)[0] for tile in tiles[3:])
        yield from (replace(config, unroll=size) for size in (config.unroll * 2, config.unroll // 2))
        yield replace(config, cache_depth=0 if depth else self.depth // 2)

"""Chooses a contraction's tiles from the machine, by a rough model of a core. Measurement has the last word."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from statistics import geometric_mean

from tilegauge.ir.sizes import Size, case_counts, is_open, known_multiple, round_up, sampled, typical
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.sharing import dispatch_cycles, even_rows, workgroup_counts
from tilegauge.targets.cpu.target import Cpu

# True of most cores since 2013, within a factor of two.
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
COPIED_BYTES_PER_CYCLE = 16
_UNFETCHED = 1.5  # times as slow, for rows that another core has just written
_UNHIDDEN = 0.35  # of the shorter of the two, where products and the fetching of panels overlap
_TILE_ROW_CYCLES = 3  # each row of a tile starts somewhere else in the result
_SEEDS = 3
_TILES_OF_A_WIDTH = 2  # that are rated whole
_FMAS_IN_A_LOOP = 48  # unrolling past so many gains nothing, and takes longer to compile
_MOST_UNROLL = 8
_WAITING_ROWS = 768  # a panel that serves more rows is fetched too seldom for a prefetch to pay
_GROUP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)  # along M and along N

Rated = tuple[float, CpuConfig]  # a configuration after the cycles that it should take


def even_tile(extent: int, wanted: int, step: int) -> int:
    """Returns a multiple of `step` near `wanted` that cuts `extent` into parts as even as can be."""
    parts = max(1, round(extent / max(wanted, step)))
    return round_up(math.ceil(extent / parts), step)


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
    rhs_share: float = 1.0  # of `element_bytes`, that the RHS takes for each column and step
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

    def _register_tiles(self) -> list[tuple[int, int]]:
        """Returns the rows and columns of the best few tiles of each width that fit the registers."""
        tiles, registers = [], self.cpu.registers
        for vectors in range(1, min(8, math.ceil(self.columns / self._lanes)) + 1):
            heights = range(1, min(self.rows, self.most_rows) + 1)
            own = [(rows, vectors * self._lanes) for rows in heights if self._registers(rows, vectors) <= registers]
            tiles += sorted(own, key=lambda tile: self._step_cycles(*tile))[:_TILES_OF_A_WIDTH]
        return tiles

    def _rating(self, tile: CpuConfig) -> Callable[[int, int], float]:
        """Returns what gives the dispatch's cycles from a workgroup's rows and columns. Each case counts alike."""
        if self._cases:
            ratings = [case._rating(tile) for case in self._cases]

            def in_all_cases(rows: int, columns: int) -> float:
                heights = [rows] * len(ratings)
                if columns >= self.columns and self.sizes[0] == 1:
                    even = even_rows(self.sizes[1], rows, tile.vector_rows, self.cpu.threads)[1]
                    heights = [max(1, sampled(even, case)) for case in range(len(ratings))]
                return geometric_mean([one(height, columns) for one, height in zip(ratings, heights, strict=True)])

            return in_all_cases
        products = self.batches * self.depth * self._step_cycles(tile.vector_rows, tile.vector_columns)
        return partial(self._cycles, tile, products)

    def _cycles(self, tile: CpuConfig, products: float, rows: int, columns: int) -> float:
        """`products` are the cycles of all the tiles' inner loops, if their operands were at hand."""
        chip, rows, columns = self.cpu.chip, min(rows, self.rows), min(columns, self.columns)
        row_groups, column_groups = math.ceil(self.rows / rows), math.ceil(self.columns / columns)
        workgroups = self.batches * row_groups * column_groups
        busy, block = min(workgroups, self.cpu.threads), tile.cache_depth or self.depth
        rhs_bytes = self.batches * self.depth * self.columns * self.element_bytes * self.rhs_share
        lhs_bytes = self.batches * self.depth * self.rows * self.element_bytes
        from_memory, rhs_rate = chip.memory_share(busy), chip.cache_share(busy, rhs_bytes)

        # A thread reads a workgroup's rows once if they stay in its cache, and otherwise again for each panel.
        stay = rows * (block + columns) * self.element_bytes <= self.cpu.l2_bytes * 0.75
        panels = math.ceil(self.columns / tile.vector_columns)
        lhs_reads = min(column_groups, busy) if stay else panels
        work = products + self.batches * self.rows * panels * _TILE_ROW_CYCLES
        work += lhs_bytes * lhs_reads / chip.cache_share(busy, lhs_bytes) * _UNFETCHED
        work += rhs_bytes * row_groups / rhs_rate * _UNHIDDEN
        work += self.rhs_copy_cycles * row_groups + self.lhs_copy_cycles * column_groups
        portion = rows * columns / (self.batches * self.rows * self.columns)

        # Nothing has fetched a workgroup's first panel, or touched the memory that it copies panels to.
        panel_bytes = block * min(tile.vector_columns, columns) * self.element_bytes * self.rhs_share
        each = work * portion + self.copies_panels * panel_bytes / from_memory
        if self.rhs_is_constant:
            at_once = min(row_groups, busy)
            later_tiles = max(0, 1 - tile.vector_rows / rows)  # the first one runs as the panel arrives
            each += later_tiles * panel_bytes / from_memory * at_once / row_groups
            # Each cluster fetches the weights for its own L3 cache, and threads that read them at once all wait.
            fetches = max(min(at_once, chip.clusters(busy)) / from_memory, at_once / chip.memory_share(1))
            fetching = rhs_bytes * (fetches + (row_groups - at_once) / rhs_rate) * portion
            each = max(each, fetching + _UNHIDDEN * each)
        return dispatch_cycles(self.cpu, workgroups, each)

    def _shared_out(self, rows: int, columns: int) -> Rated:
        """Returns a register tile under the fastest way of cutting the work into workgroups."""
        # A panel and the next, which is being fetched, share the L2 cache with the rows.
        fitting = self.cpu.l2_bytes // 4 // (columns * self.element_bytes)
        block = even_tile(self.depth, fitting, self.block_step or 1) if self.depth > 1.5 * fitting else 0
        # An instruction with temporaries makes a longer loop, and spills sooner when it is unrolled.
        unroll = math.ceil(_FMAS_IN_A_LOOP / (rows * columns // self._lanes) / (1 + self.spare_registers))
        tile = self.fitted(CpuConfig("", "", rows, columns, unroll, cache_depth=block))
        counts, rating = {*_GROUP_COUNTS, *workgroup_counts(self.cpu)}, self._rating(tile)
        heights = {round_up(math.ceil(self.rows / count), rows) for count in counts}
        widths = {round_up(math.ceil(self.columns / count), columns) for count in counts}
        cycles, height, width = min((rating(height, width), height, width) for height in heights for width in widths)
        return cycles, replace(tile, workgroup_rows=height, workgroup_columns=width)

    @cached_property
    def _ranked(self) -> list[Rated]:
        """The best tile of each width, the fastest first."""
        best: dict[int, Rated] = {}
        tiles = [self._shared_out(*tile) for tile in self.tiles or self._register_tiles()]
        for rated in sorted(tiles, key=itemgetter(0)):
            best.setdefault(rated[1].vector_columns, rated)
        return list(best.values())

    def _like(self, template: CpuConfig, tiles: CpuConfig) -> CpuConfig:
        """Returns the template's form in these tiles."""
        rhs_bytes = self.batches * self.depth * self.columns * self.element_bytes
        is_far = self.rhs_is_constant or rhs_bytes > self.cpu.l2_bytes // 2
        names = "vector_rows", "vector_columns", "unroll", "workgroup_rows", "workgroup_columns", "cache_depth"
        sizes = {name: getattr(tiles, name) for name in names}
        return replace(template, **sizes, prefetch=is_far and tiles.workgroup_rows < _WAITING_ROWS)

    def seeds(self, template: CpuConfig) -> list[Rated]:
        """Returns the best few register tiles, each shared out in the best way."""
        return [(cycles, self._like(template, tiles)) for cycles, tiles in self._ranked[:_SEEDS]]

    def in_cache(self) -> Rated:
        """Returns the best register tile for operands that one core has at hand, after the cycles that it takes."""
        tile = min(self._register_tiles(), key=lambda tile: self._step_cycles(*tile))
        return self.depth * self._step_cycles(*tile), replace(self._shared_out(*tile)[1], cache_depth=0)

    def in_whole_rows(self, config: CpuConfig) -> Rated:
        """Returns the configuration with all columns in each workgroup, after the cycles that this adds."""
        rating, width = self._rating(config), round_up(self.columns, config.vector_columns)
        heights = {round_up(math.ceil(self.rows / count), config.vector_rows) for count in workgroup_counts(self.cpu)}
        cycles, height = min((rating(height, width), height) for height in heights)
        more_cycles = cycles - rating(config.workgroup_rows, config.workgroup_columns)
        return more_cycles, replace(config, workgroup_rows=height, workgroup_columns=width)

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
        """Returns the changes that tend to matter most first, and none that leaves more threads idle."""
        rows, columns, depth = config.workgroup_rows, config.workgroup_columns, config.cache_depth
        grids = [(rows // 2, columns * 2), (rows * 2, columns // 2), (rows // 2, columns), (rows * 2, columns)]
        grids += [(rows, columns // 2), (rows, columns * 2)]
        moves = [replace(config, workgroup_rows=height, workgroup_columns=width) for height, width in grids]
        in_l1 = self.cpu.l1_bytes // (config.vector_columns * self.element_bytes)
        blocks = [replace(config, cache_depth=size) for size in ((depth // 2, 0) if depth else (in_l1,))]
        tiles = [self._like(config, tiles) for _, tiles in self._ranked[: 2 * _SEEDS]]
        lower = replace(config, vector_rows=max(1, config.vector_rows - self.rows_at_once))
        others = [*([] if self.tiles else [lower]), replace(config, unroll=config.unroll // 2)]
        nearby = map(self.fitted, [*moves[:2], *blocks, *tiles, *moves[2:], *others])
        fewest = min(self._workgroups(config), self._workgroups(self._ranked[0][1]), self.cpu.threads)
        return [near for near in nearby if self._workgroups(near) >= fewest]

    def _workgroups(self, config: CpuConfig) -> int:
        columns = config.workgroup_columns or self.columns
        return self.batches * math.ceil(self.rows / config.workgroup_rows) * math.ceil(self.columns / columns)

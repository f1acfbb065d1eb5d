"""What a micro-kernel is: the inner loop of a contraction, on a tile of sums that stays in registers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, TypeAlias

from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, is_open, known_multiple, most, product, round_up, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, most_of, offset, tail_of
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Block, Contraction
from tilegauge.targets.cpu.finisher import Position
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE, Rated, Tiler

LINE_BYTES = 64
ALIASING_BYTES = 1024
# Rows that each need an address register, or that fall into one set of the L1 cache, must be few.
_FEW_ROWS, _MANY_ROWS = 8, 14
_FIXED_POINT = 1024

Rows: TypeAlias = Sequence[Index]  # where each is in the LHS
Sums: TypeAlias = Sequence[Vector]  # row by row
Correction: TypeAlias = Callable[[Vector, Index, Position], Vector]  # takes sums, their row and their position


@dataclass(frozen=True)
class Level:
    """One loop along K, with what an iteration moves in the LHS and in the panel, and the steps that it takes."""

    extent: Size
    lhs: Size
    rhs: Size
    steps: Size = 1


@dataclass(frozen=True)
class Prefetch:
    """The panel that comes next, as equal runs of memory. It is fetched bit by bit over so many `steps`."""

    buffer: Buffer
    start: Index
    steps: Size
    runs: Size
    run_length: Size
    run_stride: Size
    done: Index = 0  # the steps that earlier tiles have taken

    def write(self, code: Executable, step: Index, count: int) -> None:
        """Fetches the share of `count` steps."""
        line = LINE_BYTES // self.buffer.dtype.size_bytes
        per_run = math.ceil(typical(self.run_length) / line) + (not known_multiple(self.run_stride, line))
        rate = typical(self.runs) * per_run / typical(self.steps)
        first = (self.done + step) * math.ceil(rate * _FIXED_POINT) // _FIXED_POINT
        for number in range(math.ceil(rate * count)):
            at = first + number
            within = at * line if self.runs == 1 else at // per_run * self.run_stride + at % per_run * line
            code.prefetch(self.buffer, self.start + within)


@dataclass(frozen=True)
class Tile:
    """The rows of a block from `row` on, and the columns of one panel."""

    block: Block
    panel: Buffer
    columns: Length
    row: Index
    rows: int
    steps: tuple[Index, Index] | None = None  # the first and the end of a block of K; None for all of K
    prefetch: Prefetch | None = None

    @property
    def code(self) -> Executable:
        return self.block.code


@dataclass(frozen=True)
class MicroKernel(ABC):
    """The packing, the tiles, the cost and the inner loop of one way to multiply. The driver writes all else.

    Until a configuration is chosen, `config` has only its form, its side and its precision.
    """

    cpu: Cpu
    contraction: Contraction
    config: CpuConfig
    must_pack_rows: bool = False  # no dispatch before this one can recode the LHS

    form: ClassVar[str]  # of its configurations
    precisions: ClassVar[tuple[str, ...]] = ("",)  # that it computes in; "" rounds nothing that the model does not
    is_in_place: ClassVar[bool] = False  # it reads the RHS where that lies
    takes_row_tails: ClassVar[bool] = False  # it is given whole tiles, and sees to it that none goes past M

    @classmethod
    def takes(cls, match: Match) -> bool:
        """Says whether the match is of a kind that the micro-kernel knows."""
        return match.is_plain

    @abstractmethod
    def applies(self) -> bool:
        """Says whether it can compute the contraction, on the CPU and in the configuration's precision."""

    @property
    def name(self) -> str:
        """The name of its dispatches in a profile."""
        return self.config.form

    @property
    def sums_dtype(self) -> DType:
        return self.contraction.dtype

    @property
    def is_integer(self) -> bool:
        """Whether its speed is held against that of the instructions for bytes."""
        return False

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // self.sums_dtype.size_bytes

    @property
    def finishes_in_registers(self) -> bool:
        """Whether its sums need no correction, and their epilogue is short enough to be unrolled."""
        return False

    # Packing

    @cached_property
    def panels(self) -> Panels:
        runs = [self.contraction.k] if self.packs_rows else [extent for extent, _ in self.contraction.lhs_runs]
        return Panels(self.contraction, self.sums_dtype, self.config.vector_columns or self.lanes, self.lanes, runs)

    @property
    def packs_ahead(self) -> bool:
        """Whether all of the RHS is packed before the dispatch. If not, a workgroup packs a panel as it comes to it."""
        return self.contraction.has_constant_rhs and not self.is_in_place

    @property
    def lhs_dtype(self) -> DType | None:
        """The type that the LHS must be recoded to, if any."""
        return None

    @property
    def more_inputs(self) -> Sequence[Input]:
        """The match's arguments that it reads beside the LHS and the RHS."""
        return ()

    @property
    def packs_rows(self) -> bool:
        """Whether a workgroup first copies its rows of the LHS, each into one run that is filled up with zeros."""
        return self.must_pack_rows and self.lhs_dtype is not None

    @property
    def _row_recoding(self) -> Recoding:
        return Recoding.of(self.contraction.lhs, self.lhs_dtype or self.contraction.lhs.dtype)

    @property
    def packed_k(self) -> Size:
        return round_up(self.contraction.k, self.panels.group * self.panels.steps_at_once)

    @cached_property
    def pitch(self) -> Size:
        """The distance between packed rows. An odd number of cache lines spreads them over the cache's sets."""
        line = LINE_BYTES // self._row_recoding.stored.size_bytes
        return (ceil_div(self.packed_k, line) // 2 * 2 + 1) * line

    def packed_row(self, block: Block, row: Index) -> Buffer:
        return block.row_memory("rows", row, self.pitch, self._row_recoding.stored)

    def pack_rows(self, block: Block) -> None:
        with block.code.loop(block.first_row, block.end_row) as row:
            self.pack_row(block, row)

    def pack_row(self, block: Block, row: Index) -> None:
        code, contraction, source, target = block.code, self.contraction, block.operands[0], self.packed_row(block, row)
        *outer, (run, stride) = contraction.lhs_runs
        lanes = self.cpu.vector_bytes // target.dtype.size_bytes

        def copy(first: Index, at: Index, count: Length) -> None:
            start = block.lhs_start(row) + offset(contraction.lhs.access, contraction.k_loops, first)
            vector = code.load(source, start + at * stride, lanes, count, stride)
            if source.dtype != target.dtype:
                vector = self._row_recoding.apply(code, vector)
            code.store(vector, target, first + at, count)

        with code.loop(0, product(extent for extent, _ in outer)) as number:
            code.in_vectors(run, lanes, lambda at, count: copy(number * run, at, count))
        code.fill(target.moved(contraction.k), self.packed_k - contraction.k, code.zeros(lanes, target.dtype))

    def lhs(self, block: Block) -> Buffer:
        return self.packed_row(block, block.first_row) if self.packs_rows else block.operands[0]

    def row_starts(self, tile: Tile) -> list[Index]:
        """Returns where each of the tile's rows starts in `lhs`."""
        rows = [tile.row + number for number in range(tile.rows)]
        if self.packs_rows:
            return [tile.block.row_offset(tile.row, self.pitch) + number * self.pitch for number in range(tile.rows)]
        return list(map(tile.block.lhs_start, rows))

    # Tiles and cost

    @property
    def block_step(self) -> int:
        """The steps that a block of K is a multiple of, or 0 if the result's memory cannot hold unfinished sums."""
        panels = self.panels
        has_whole_steps = not is_open(panels.steps) and panels.steps * panels.group == self.contraction.k
        if not has_whole_steps or panels.has_sums or self.contraction.match.result_type.dtype != self.sums_dtype:
            return 0
        return fixed(self.levels[0].steps)

    @cached_property
    def tiler(self) -> Tiler:
        contraction, lhs, panels = self.contraction, self.contraction.lhs, self.panels
        strides = [stride * lhs.dtype.size_bytes for _, stride in lhs.access.runs(contraction.m_loops)]
        is_crowded = len(strides) > 1 or any(known_multiple(stride, ALIASING_BYTES) for stride in strides)
        is_copied = not (self.packs_ahead or self.is_in_place)
        passes = (1 if contraction.rhs.access.stride(contraction.n_loop) == 1 else 3) + panels.has_sums
        rhs_bytes = typical(contraction.batches * contraction.n * contraction.k) * panels.dtype.size_bytes
        lhs_bytes = typical(contraction.batches * contraction.m * contraction.k) * self._row_recoding.stored.size_bytes
        return Tiler(
            self.cpu,
            (contraction.batches, contraction.m, contraction.n, panels.steps),
            element_bytes=self.sums_dtype.size_bytes,
            innermost=self.levels[-1].extent if panels.group == 1 else most(1, self.levels[-1].extent),
            most_rows=_FEW_ROWS if is_crowded and not self.packs_rows else _MANY_ROWS,
            block_step=self.block_step,
            rhs_is_constant=contraction.has_constant_rhs,
            copies_panels=is_copied,
            rhs_copy_cycles=is_copied * passes * rhs_bytes / COPIED_BYTES_PER_CYCLE,
            lhs_copy_cycles=self.packs_rows * lhs_bytes / COPIED_BYTES_PER_CYCLE,
        )

    def seeds(self) -> list[Rated]:
        return self.tiler.seeds(self.config)

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self.tiler.neighbours(config)

    # The inner loop

    def for_batch(self, block: Block, rhs: Buffer) -> Self:
        """Returns the micro-kernel for the block's batch, whose RHS the workgroup is about to pack."""
        return self

    def enter(self, block: Block) -> Self:
        """Writes what comes before a block's first tile. Returns the micro-kernel that runs its tiles."""
        return self

    def leave(self, block: Block) -> None:  # noqa: B027
        """Writes what comes after a block's last tile."""

    @cached_property
    def _lhs_runs(self) -> list[tuple[Size, Size]]:
        return [(self.packed_k, 1)] if self.packs_rows else self.contraction.lhs_runs

    @cached_property
    def levels(self) -> list[Level]:
        """The loops along K, outermost first. The innermost counts whole groups."""
        panels, (*outer, (run, stride)) = self.panels, self._lhs_runs
        levels, steps = [Level(run // panels.group, stride * panels.group, panels.row_length)], panels.run_steps
        for extent, stride in reversed(outer):
            levels.insert(0, Level(extent, stride, steps * panels.row_length, steps))
            steps *= extent
        return levels

    def vectors(self, tile: Tile) -> int:
        """Returns how many vectors of sums each of the tile's rows has."""
        return math.ceil(most_of(tile.columns) / self.lanes)

    def run(self, tile: Tile) -> Sums:
        """Returns the tile's sums."""
        zeros = tile.code.zeros(self.lanes, self.sums_dtype)
        return self.along_k(tile, self.row_starts(tile), [zeros] * tile.rows * self.vectors(tile))

    def run_into(self, tile: Tile, target: Buffer) -> None:
        """Stores the tile's sums, in rows of a panel's width."""
        for number, sums in enumerate(self.run(tile)):
            row, vector = divmod(number, self.vectors(tile))
            tile.code.store(sums, target, row * self.panels.width + vector * self.lanes)

    def along_k(self, tile: Tile, rows: Rows, sums: Sums, depth: int = 0, at: Index = 0, done: Index = 0) -> Sums:
        """Writes the loops from that `depth` in. They start `at` a place in the panel, after `done` steps."""
        code, group, (level, *inner) = tile.code, self.panels.group, self.levels[depth:]
        unroll = max(count for count in range(1, self.config.unroll + 1) if known_multiple(level.extent, count))

        def body(counter: Index, sums: Sums, count: int = unroll, members: Length = group) -> Sums:
            moved, place = [row + counter * level.lhs for row in rows], at + counter * level.rhs
            if inner:
                return self.along_k(tile, moved, sums, depth + 1, place, done + counter * level.steps)
            if tile.prefetch:
                tile.prefetch.write(code, done + counter, count)
            panel = replace(tile, panel=tile.panel.moved(place))
            for ahead in range(count):
                sums = self.step(panel, [row + ahead * level.lhs for row in moved], ahead * level.rhs, members, sums)
            return sums

        first, end = (0, level.extent) if depth or not tile.steps else (step // level.steps for step in tile.steps)
        if level.extent != 0:
            sums = code.fold((first, end, 1 if inner else unroll), sums, body)
        rest = 0 if inner else self._lhs_runs[-1][0] % group
        return sums if rest == 0 else body(level.extent, sums, 1, tail_of(group, rest))

    def step(self, tile: Tile, rows: Rows, at: Index, members: Length, sums: Sums) -> Sums:
        """Adds the products of a group of each row, which has so many `members`, and the panel's row `at` a place."""
        raise NotImplementedError("a micro-kernel has either a step or a `run` of its own")

    def correction(self, tile: Tile, first: Index, lanes: int) -> Correction:
        """Returns what makes the contraction's sums of the micro-kernel's, for the panel's columns from `first` on."""
        return lambda sums, row, position: sums

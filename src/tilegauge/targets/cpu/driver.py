"""Writes the loops of every contraction around its micro-kernel: blocks of K, panels, tiles, tails and the epilogue."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from tilegauge.ir.matching.epilogue import is_costly
from tilegauge.ir.sizes import Size, fixed, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Index, Length, Ragged, most_of
from tilegauge.targets.cpu.contraction import Block
from tilegauge.targets.cpu.finisher import epilogue_values
from tilegauge.targets.cpu.hand_over import Giving
from tilegauge.targets.cpu.microkernels.base import MicroKernel, Prefetch, Tile

# Where K is short, the sums of several tiles wait, so that the epilogue's loop is long enough to overlap its rows.
# Where it is long, a tile's stores are better hidden behind the next tile's products.
_WAITING_STEPS, _WAITING_BYTES = 96, 8192
_VECTORS_AT_ONCE = 2  # in an epilogue, which is one long chain of steps that each wait for the last


def dispatch(
    fn: Function, kernel: MicroKernel, arguments: Sequence[Value], giving: Giving | None = None
) -> list[Value]:
    """Writes the dispatch of a contraction whose LHS is padded, and of the kernel's `lhs_dtype`.

    A workgroup goes through its block in strips of `cache_rows` rows, if there are such. `giving` adds results.
    """
    contraction, match, panels = kernel.contraction, kernel.contraction.match, kernel.panels
    is_packed, giving = kernel.packs_ahead, giving or Giving(match)
    rhs = panels.packed(fn, arguments) if is_packed else arguments[contraction.rhs.argument]
    operands = [arguments[contraction.lhs.argument], rhs, *(arguments[one.argument] for one in kernel.more_inputs)]
    operands += epilogue_values(match, arguments)
    types = [value.type for value in operands]
    block = Block.of_workgroup(contraction, kernel.config, types, giving.types, threads=kernel.cpu.threads)
    if is_packed:
        lhs, all_panels, *more = block.operands
        block = replace(block, operands=[lhs, all_panels.moved(block.batch * (panels.count * panels.length)), *more])
    if kernel.config.cache_rows:
        with block.strips(kernel.config.cache_rows) as strip:
            giving.compute(strip, partial(multiply, kernel, is_packed=is_packed), is_short=True)
    else:
        giving.compute(block, partial(multiply, kernel, is_packed=is_packed))
    giving.finish(block)
    name = f"{kernel.name}_{contraction.spelling}"
    return fn.dispatch(name, block.code, operands, match.flops, kernel.is_integer)[: 1 + len(giving.types)]


def multiply(kernel: MicroKernel, block: Block, is_packed: bool) -> None:
    """Computes a block. With `is_packed` its RHS is its batch's panels, and otherwise the operand as it lies."""
    if kernel.packs_rows:
        kernel.pack_rows(block)
    kernel = kernel.enter(block)
    _Loops(kernel, block, is_packed).write()
    kernel.leave(block)


class _Loops:
    """Goes through the blocks of K, in each through the panels, and in each through the rows.

    A tile's sums are finished in their registers, or wait on the stack with those of a few more tiles, until a loop
    takes them through the epilogue. While more blocks of K are to come, they wait in the result's memory.
    """

    def __init__(self, kernel: MicroKernel, block: Block, is_packed: bool) -> None:
        self._kernel, self._block, self._is_packed = kernel, block, is_packed
        self._code, self._contraction, self._config = block.code, block.contraction, kernel.config
        self._panels, self._width, self._steps = kernel.panels, kernel.panels.width, kernel.panels.steps
        self._has_k_blocks = bool(kernel.block_step and kernel.config.cache_depth)
        self._block_steps = kernel.config.cache_depth if self._has_k_blocks else self._steps

    def write(self) -> None:
        code, block = self._code, self._block
        columns = code.loop(block.first_column, block.end_column, self._width)
        with code.loop(0, self._steps, self._block_steps) as step, columns as column:
            code.piece(column, self._contraction.n, self._width, partial(self._panel, step, column))

    def _rhs_start(self, step: Index, column: Index) -> Index:
        if self._is_packed:
            return self._panels.start(column) + step * self._panels.row_length
        return self._contraction.rhs_start(self._block.batch, column, step * self._panels.group)

    def _copied(self, source: Buffer, step: Index, columns: Length) -> Buffer:
        """Packs a panel, or its block of K, into the workgroup's own memory."""
        code, panels = self._code, self._panels
        if not self._has_k_blocks:
            copy = code.workgroup_memory("panel", panels.length, panels.type.dtype)
            panels.write(code, source, copy, columns)
            return copy
        copy = code.workgroup_memory("panel", self._block_steps * panels.row_length, panels.type.dtype)
        write_steps = partial(panels.write_steps, code, source, copy, columns, step)
        code.piece(step, fixed(self._steps), fixed(self._block_steps), lambda steps: write_steps(most_of(steps)))
        return replace(copy, start=copy.start - step * panels.row_length)

    def _prefetch(self, step: Index, column: Index) -> Prefetch | None:
        """Returns what the next panel will read."""
        block, contraction, panels, width = self._block, self._contraction, self._panels, self._width
        if not self._config.prefetch:
            return None
        start = self._rhs_start(step, column + width)
        if self._has_k_blocks:
            # After the block's last panel comes its first again, further along K.
            ahead, span = column - block.first_column + width, self._config.workgroup_columns or contraction.n
            start = self._rhs_start(step + ahead // span * self._block_steps, block.first_column + ahead % span)
        access = contraction.rhs.access
        across, down = access.stride(contraction.n_loop), access.runs(contraction.k_loops)
        steps = math.ceil(block.most_rows / self._config.vector_rows) * self._block_steps
        of_runs = partial(Prefetch, block.operands[1], start, steps)
        if self._is_packed:
            return of_runs(1, self._block_steps * panels.row_length if self._has_k_blocks else panels.used_length, 0)
        depth: Size = self._block_steps * panels.group
        if across == 1 and len(down) == 1:
            return of_runs(depth, width, down[0][1])
        return of_runs(width, depth, across) if [stride for _, stride in down] == [1] else None

    def _panel(self, step: Index, column: Index, columns: Length) -> None:
        code, block, kernel, height = self._code, self._block, self._kernel, self._config.vector_rows
        panel = block.operands[1].moved(self._rhs_start(0, column))
        if not (self._is_packed or kernel.is_in_place):
            panel = self._copied(panel, step, columns)
        steps = (step, code.least(step + self._block_steps, self._steps)) if self._has_k_blocks else None
        prefetch = self._prefetch(step, column)

        def tile_at(row: Index, rows: int) -> Tile:
            # LLVM takes more deeply nested loops for hotter, and would spill sums to keep their constants.
            code.clobber(kernel.cpu.vector_registers)
            done = (row - block.first_row) // height * self._block_steps - step if prefetch else 0
            return Tile(block, panel, columns, row, rows, steps, prefetch and replace(prefetch, done=done))

        def finish_at_once(row: Index, rows: int) -> None:
            cells = product(range(rows), code.spans(columns, kernel.lanes))
            for sums, (number, (within, count)) in zip(kernel.run(tile_at(row, rows)), cells, strict=True):
                block.finisher.finish(sums, block.position(row + number, column + within), count)

        if kernel.finishes_in_registers and not self._has_k_blocks:
            with code.loop(block.first_row, block.end_row, height) as row:
                code.tile(row, self._contraction.m, height, finish_at_once)
            return
        row_bytes = self._width * kernel.sums_dtype.size_bytes
        tiles = min(_WAITING_STEPS // max(1, typical(self._block_steps)), _WAITING_BYTES // (height * row_bytes))
        waiting = height * max(1, tiles)
        sums = code.stack_memory("sums", waiting * self._width, kernel.sums_dtype)
        with block.strips(waiting) as strip:

            def run(row: Index, rows: int) -> None:
                kernel.run_into(tile_at(row, rows), sums.moved(strip.row_offset(row, self._width)))

            with code.loop(strip.first_row, strip.end_row, height) as row:
                if kernel.takes_row_tails:
                    run(row, height)
                else:
                    code.tile(row, self._contraction.m, height, run)
            for within, lanes, count in self._stretches(columns):
                stretch = Tile(block, panel, count, strip.first_row, waiting, steps)
                self._finish(stretch, sums.moved(within), column, within, lanes)

    def _stretches(self, columns: Length) -> Iterator[tuple[Index, int, Length]]:
        """Goes through a panel's columns. Gives the first of each stretch, its lanes, and how many hold results."""
        lanes, done = self._kernel.lanes, 0
        if isinstance(columns, Ragged):
            with self._code.loop(0, columns.count, lanes) as first:
                yield first, lanes, Ragged(lanes, self._code.least(columns.count - first, lanes))
            return
        for size in (lanes,) if is_costly(self._contraction.match.epilogue) else (_VECTORS_AT_ONCE * lanes, lanes):
            end = columns - (columns - done) % size
            if end > done:
                with self._code.loop(done, end, size) as first:
                    yield first, size, size
                done = end
        if done < columns:
            yield done, lanes, columns - done

    def _finish(self, tile: Tile, stack: Buffer, column: Index, within: Index, lanes: int) -> None:
        """Finishes one stretch of a tile's columns, which starts `within` its panel, row by row."""
        code, block, finisher, count = self._code, self._block, self._block.finisher, tile.columns
        finisher.load_ahead(self._contraction.m_loops, lanes, block.position(tile.row, column + within), count)
        corrected = self._kernel.correction(tile, within, lanes)
        with code.loop(tile.row, code.least(tile.row + tile.rows, block.end_row)) as row:
            position = block.position(row, column + within)
            sums = corrected(code.load(stack, (row - tile.row) * self._width, lanes), row, position)
            if self._config.cache_rows and self._is_packed and self._contraction.has_constant_rhs:
                finisher.prefetch(block.position(row + self._config.cache_rows, column + within), lanes)
            if not tile.steps:
                finisher.finish(sums, position, count)
                return
            first_step, end_step = tile.steps
            is_first = code.below(first_step, 1)
            earlier = code.select(is_first, code.zeros(lanes, sums.dtype), finisher.load(position, lanes, count))
            sums = code.apply("arith.addf" if sums.dtype.is_float else "arith.addi", earlier, sums)
            wait, finish = (partial(end, sums, position, count) for end in (finisher.store, finisher.finish))
            code.branch(code.below(end_step, self._steps), wait, finish)

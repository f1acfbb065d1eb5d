"""A matrix-vector product, or nearly: each lane keeps a sum of its own, and the lanes are added up at the end."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.sizes import Size, name_of, product, round_up, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, Vector, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.tiling import Rated, even_tile

_SUMS = 8  # vectors in a tile, so that no product waits for the one before
_FINISH_CYCLES = 12


class Dot(Rewrite):
    """A rewrite whose rows are all the elements of the result."""

    name = "dot"

    @property
    def _results(self) -> dict[str, Size]:
        """The parallel loops. The shortest is innermost, so that the larger operand is read from memory once."""
        loops = self.match.loops
        return {
            loop: loops.extents[loop] for loop in sorted(loops.parallel, key=lambda loop: -typical(loops.extents[loop]))
        }

    def seeds(self) -> list[Rated]:
        match, loops = self.match, self.match.loops
        if match.rhs is None or loops.windowed or typical(loops.depth) < self.lanes:
            return []
        depth = {loop: loops.extents[loop] for loop in loops.reductions}
        if any(operand.access.runs(depth) != [(loops.depth, 1)] for operand in (match.lhs, match.rhs)):
            return []
        count, steps = typical(loops.size(loops.parallel)), typical(loops.depth)
        largest_bytes = max(typical(loops.lhs.type.size_bytes), typical(loops.rhs.type.size_bytes))
        chip, threads = self.cpu.chip, self.cpu.threads
        # A model's other layers push its weights out of the caches.
        rate = chip.memory_share(threads) if match.constant_weights else 2 * chip.cache_share(threads, largest_bytes)
        reading = largest_bytes / rate
        result_cycles = steps / self.lanes + _FINISH_CYCLES + reading / count
        cycles, each = share(self.cpu, count, result_cycles)
        # Memory sets the pace, so nothing is left to even out, and one long run for each thread streams best.
        each, most_vectors = max(each, math.ceil(count / self.cpu.threads)), steps // self.lanes
        seeds = []
        for rows in dict.fromkeys(min(count, rows) for rows in (_SUMS, _SUMS // 2)):
            width = min(_SUMS // rows, most_vectors) * self.lanes
            seeds.append((cycles, CpuConfig(self.name, "k", rows, width, 1, round_up(each, rows), 1)))
        return seeds

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        count, rows = typical(product(self._results.values())), config.workgroup_rows
        sizes = (even_tile(count, size, config.vector_rows) for size in (rows // 4, 2 * rows))
        return [replace(config, workgroup_rows=size) for size in sizes]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, count = self.match, product(self._results.values())
        assert match.rhs
        operands = [arguments[match.lhs.argument], arguments[match.rhs.argument], *epilogue_values(match, arguments)]
        code, first, end = self.executable(operands, count, config)
        with code.loop(first, end, config.vector_rows) as row:
            code.tile(row, count, config.vector_rows, partial(self._tile, code, config.vector_columns))
        return fn.dispatch(f"dot_{name_of([count, match.loops.depth])}", code, operands, match.flops)[0]

    def _tile(self, code: Executable, width: int, first_row: Index, rows: int) -> None:
        match, lanes, depth = self.match, self.lanes, self.match.loops.depth
        assert match.rhs
        accesses, vectors = (match.lhs.access, match.rhs.access), width // lanes
        positions = [partial(offset, extents=self._results, position=first_row + row) for row in range(rows)]

        def step(at: Index, sums: Sequence[Vector], length: Length) -> list[Vector]:
            sums = list(sums)
            for row, position in enumerate(positions):
                for number, (first, count) in enumerate(code.spans(length, lanes), row * vectors):
                    starts = [position(own) + own.offset + at + first for own in accesses]
                    left, right = (code.load(code.inputs[side], starts[side], lanes, count) for side in (0, 1))
                    left, right = code.convert(left, self.dtype), code.convert(right, self.dtype)
                    sums[number] = code.multiply_add(left, right, sums[number])
            return sums

        sums = code.fold_in_pieces(depth, width, [code.zeros(lanes, self.dtype)] * rows * vectors, step)
        finisher = Finisher(code, match, along="")
        for row, position in enumerate(positions):
            total = code.across(partial(code.apply, match.combiner), sums[row * vectors : (row + 1) * vectors])
            finisher.finish(code.shuffle(total, total, [0]), position, 1)

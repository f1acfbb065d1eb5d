"""A product with weights of a few bits that have a scale for each block. They are packed once, at their own size."""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import is_open, typical
from tilegauge.ir.types import I32
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.block_panels import BlockPanels
from tilegauge.targets.cpu.block_writer import BlockWriter, RoundingBlockWriter
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.finisher import epilogue_values
from tilegauge.targets.cpu.instructions import code_instruction
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated, Tiler

_MOST_ROWS = 12
_ROUNDING_CYCLES = 25  # for a block of a row


class Blocked(Rewrite):
    """It multiplies bytes where the model allows that and the CPU can, and otherwise f32."""

    name = "blocked"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.blocks is not None

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        assert match.blocks and match.rhs
        self._instruction = code_instruction(cpu, match.rhs.dtype.bits) if match.blocks.may_round else None
        contraction, group = Contraction.of(match, "n"), self._instruction.group if self._instruction else 1
        self._panels = contraction and BlockPanels(contraction, match.blocks, group, self.lanes)

    def _tiler(self) -> Tiler | None:
        panels, loops = self._panels, self.match.loops
        if not panels or is_open(*loops.rhs.type.shape) or panels.shape[1] % panels.codes_in_word:
            return None
        batches, rows, columns, depth = panels.contraction.sizes
        reductions = {loop: loops.extents[loop] for loop in loops.reductions}
        tables = (panels.blocks.scale.access, panels.blocks.zero_point.access)
        is_shared = not any(table.moves(loop) for table in tables for loop in panels.contraction.rows)
        if batches != 1 or not is_shared or self.match.lhs.access.runs(reductions) != [(depth, 1)]:
            return None
        tiler = Tiler(self.cpu, (1, rows, columns, depth // panels.group), I32.size_bytes, panels.words, _MOST_ROWS)
        if not self._instruction:
            return replace(tiler, spare_registers=4, unpacking=4)
        rounding, spare = typical(rows) * panels.shape[0] * _ROUNDING_CYCLES, 1 + self._instruction.spare_registers
        return replace(tiler, tall_copy_cycles=rounding, spare_registers=spare, unpacking=2, sums_each=2)

    def seeds(self) -> list[Rated]:
        tiler = self._tiler()
        seeds = tiler.seeds(CpuConfig(self.name, "n")) if tiler else []
        unroll = 4 if self._instruction else 1
        return [(cycles, replace(seed, prefetch=True, unroll=unroll)) for cycles, seed in seeds]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        tiler = self._tiler()
        assert tiler
        moves = [replace(near, unroll=config.unroll) for near in tiler.neighbours(config)]
        return [
            near if near.vector_columns == config.vector_columns else replace(near, prefetch=config.prefetch)
            for near in moves
        ]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        assert self._panels
        panels, instruction = replace(self._panels, width=config.vector_columns), self._instruction
        zero_point = [] if panels.has_zero_points else [arguments[panels.blocks.zero_point.argument]]
        operands = [arguments[self.match.lhs.argument], panels.pack(fn, arguments), *zero_point]
        operands += epilogue_values(self.match, arguments)
        if instruction:
            writer = RoundingBlockWriter(panels, config, self.lanes, instruction)
            return writer.write(fn, f"int{panels.bits}_{instruction.name}", operands)
        return BlockWriter(panels, config, self.lanes).write(fn, f"int{panels.bits}", operands)

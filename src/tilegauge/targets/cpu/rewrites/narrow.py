"""Contractions of bytes or of bf16, on the instructions that add several products to each sum at once."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tilegauge.ir.matching.epilogue import Encoding
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import known_multiple, most, typical
from tilegauge.ir.types import BF16, F32, I8, I32
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.copies import padded_image, recoded, with_padding_applied
from tilegauge.targets.cpu.dot_panels import DotPanels
from tilegauge.targets.cpu.dot_writer import DotWriter, needs_row_sums
from tilegauge.targets.cpu.finisher import epilogue_values
from tilegauge.targets.cpu.instructions import (
    DotInstruction,
    bf16_instruction,
    byte_instruction,
    saturating_instruction,
)
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.packed import most_rows, scatter_cycles
from tilegauge.targets.cpu.split_panels import SplitPanels
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE, Rated, Tiler

_PACKING_CYCLES = 1.0, 0.1  # for an element that is moved alone, and for one that is moved in a vector


class Narrow(Rewrite):
    """The wide operand is packed in `DotPanels`. The tall one is read where it lies, if it has the right type."""

    panels: ClassVar[type[DotPanels]] = DotPanels

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        self.lanes = cpu.vector_bytes // I32.size_bytes
        self._panels: dict[str, DotPanels] = {}
        for side in "n" if match.loops.windowed else "nm":
            contraction = Contraction.of(with_padding_applied(match), side)
            if not contraction or (side == "m" and contraction.typical_sizes[1] >= 2 * self.lanes):
                continue
            if instruction := self.instruction(contraction):
                self._panels[side] = self.panels(contraction, instruction, self.lanes, self.lanes)
        self._tilers = {side: self._tiler(panels) for side, panels in self._panels.items()}

    @abstractmethod
    def instruction(self, contraction: Contraction) -> DotInstruction | None:
        """Returns None if the rewrite does not apply."""

    def _tiler(self, panels: DotPanels) -> Tiler:
        contraction, instruction = panels.contraction, panels.instruction
        batches, rows, columns, _ = contraction.sizes
        steps = panels.steps
        return Tiler(
            self.cpu,
            (batches, rows, columns, steps),
            element_bytes=I32.size_bytes,
            innermost=most(1, panels.levels[-1].extent // instruction.group),
            most_rows=most_rows(contraction),
            wide_is_constant=contraction.has_constant_panels,
            tall_copy_cycles=typical(batches * rows * steps) * needs_row_sums(panels),
            rows_at_once=instruction.rows,
            spare_registers=instruction.spare_registers,
        )

    def _copy_cycles(self, panels: DotPanels) -> float:
        contraction, cycles = panels.contraction, 0.0
        batches, _, columns, depth = contraction.typical_sizes
        if Recoding.of(contraction.tall, panels.instruction.tall).is_needed:
            cycles += typical(self.match.arguments[contraction.tall.argument].size_bytes) / COPIED_BYTES_PER_CYCLE
        if not contraction.has_constant_panels:
            cycles += (
                batches * columns * depth * _PACKING_CYCLES[contraction.wide.access.stride(contraction.along) == 1]
            )
        return (cycles + scatter_cycles(contraction)) / self.cpu.threads

    def seeds(self) -> list[Rated]:
        return [
            (cycles * panels.instruction.cost + self._copy_cycles(panels), seed)
            for side, panels in self._panels.items()
            for cycles, seed in self._tilers[side].seeds(CpuConfig(self.name, side))
        ]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._tilers[config.along].neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        panels = replace(self._panels[config.along], width=config.vector_columns)
        contraction, target = panels.contraction, panels.instruction.tall
        if config.along == "n":
            tall = padded_image(fn, self.cpu, self.match, arguments, target)
        else:
            tall = recoded(fn, self.cpu, arguments[contraction.tall.argument], Recoding.of(contraction.tall, target))
        wide = panels.pack(fn, arguments[contraction.wide.argument])
        return DotWriter(panels, config).write(fn, [tall, wide, *epilogue_values(self.match, arguments)])


class Int8(Narrow):
    """Every sum is exact."""

    name = "int8"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return (match.is_encoded and not match.blocks) or super().takes(match)

    def instruction(self, contraction: Contraction) -> DotInstruction | None:
        result = self.match.loops.result.dtype
        if {contraction.tall.dtype, contraction.wide.dtype} != {I8} or result.is_float or result.bits > I32.bits:
            return None
        return byte_instruction(self.cpu, (contraction.tall.encoding or Encoding()).is_signed)


class Int8Split(Int8):
    """For an x86 without VNNI. It is the faster unless many weights are large, which only a timing shows."""

    name = "int8_split"
    panels = SplitPanels

    def instruction(self, contraction: Contraction) -> DotInstruction | None:
        instruction, innermost = saturating_instruction(self.cpu), contraction.levels(1)[-1]
        is_in_groups = instruction and innermost.tall == 1 and known_multiple(innermost.extent, instruction.group)
        if is_in_groups and contraction.has_constant_panels and super().instruction(contraction):
            return instruction
        return None


class Bf16(Narrow):
    """It sums in f32. Operands in f32 are rounded first, and only if the user allows it."""

    name = "bf16"

    def instruction(self, contraction: Contraction) -> DotInstruction | None:
        allowed = {BF16, F32} if self.cpu.allows_bf16 else {BF16}
        is_taken = {contraction.tall.dtype, contraction.wide.dtype} <= allowed and self.dtype == F32
        return bf16_instruction(self.cpu) if is_taken else None

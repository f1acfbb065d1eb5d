"""Integers of 16 bits, whose scales keep every sum within 32."""

from dataclasses import replace
from functools import cached_property

from tilegauge.ir.types import I16
from tilegauge.ir.writing.executable import Index
from tilegauge.targets.cpu.instructions import DotInstruction, word_instruction
from tilegauge.targets.cpu.microkernels.base import Correction, MicroKernel, Tile
from tilegauge.targets.cpu.microkernels.dots import Dots
from tilegauge.targets.cpu.panels import Panels


class Int16(Dots):
    """Neither operand has a zero point."""

    form = "int16"

    def best_instruction(self) -> DotInstruction | None:
        return word_instruction(self.cpu) if set(self._operand_dtypes) == {I16} else None

    @cached_property
    def panels(self) -> Panels:
        return replace(super().panels, has_sums=False)

    def correction(self, tile: Tile, first: Index, lanes: int) -> Correction:
        return MicroKernel.correction(self, tile, first, lanes)

"""A contraction whose wide operand is first laid out in panels one register tile wide.

Constant weights are packed once, by the compiler. Otherwise each workgroup packs a panel just before it uses it. A
convolution needs no copy of its windows, since each row of a tile has its own place in the padded image.
"""

from collections.abc import Sequence

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import fixed, is_open, known_multiple, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction, ContractionWriter, constant_panels
from tilegauge.targets.cpu.copies import padded_image, with_padding_applied
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE, Rated, Tiler

# Rows that each need an address register, or that fall into one set of the L1 cache, must be few.
_FEW_ROWS, _MANY_ROWS = 8, 14
ALIASING_BYTES = 1024
_SCATTER_CYCLES = 1.5  # for each element that is loaded or stored alone


def most_rows(contraction: Contraction) -> int:
    """Returns how many rows a register tile may have."""
    tall = contraction.tall
    strides = [stride * tall.dtype.size_bytes for _, stride in tall.access.runs(contraction.rows)]
    is_crowded = len(strides) > 1 or any(known_multiple(stride, ALIASING_BYTES) for stride in strides)
    return _FEW_ROWS if is_crowded else _MANY_ROWS


def scatter_cycles(contraction: Contraction) -> float:
    """Returns what it costs that a vector of results does not lie in one piece, if it does not."""
    match = contraction.match
    return 0.0 if match.result.is_unbroken(contraction.along) else typical(match.result_type.elements) * _SCATTER_CYCLES


class Packed(Rewrite):
    name = "packed"

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        self._contractions: dict[str, Contraction] = {}
        for side in "n" if match.loops.windowed else "nm":
            if (contraction := Contraction.of(with_padding_applied(match), side)) and self.applies(contraction):
                self._contractions[side] = contraction
        self._tilers = {side: self._tiler(contraction) for side, contraction in self._contractions.items()}

    def applies(self, contraction: Contraction) -> bool:
        return contraction.wide is self.match.rhs or contraction.typical_sizes[1] < 2 * self.lanes

    def panels(self, contraction: Contraction) -> str:
        """Says where the micro-kernel finds its panels, in the words of `ContractionWriter`."""
        return "constant" if contraction.has_constant_panels else "copied"

    def wide_cycles(self, contraction: Contraction) -> float:
        """Returns what one pass over the wide operand costs beyond the reading of panels."""
        batches, _, columns, depth = contraction.typical_sizes
        if self.panels(contraction) == "constant":
            return 0.0
        passes = 1 if contraction.wide.access.stride(contraction.along) == 1 else 3
        return passes * batches * columns * depth * self.dtype.size_bytes / COPIED_BYTES_PER_CYCLE

    def _tiler(self, contraction: Contraction) -> Tiler:
        levels = contraction.levels(0 if self.panels(contraction) == "in place" else self.lanes)
        depth = contraction.sizes[3]
        return Tiler(
            self.cpu,
            contraction.sizes,
            element_bytes=self.dtype.size_bytes,
            innermost=levels[-1].extent,
            block_step=fixed(depth // levels[0].extent) if contraction.keeps_partial_sums and not is_open(depth) else 0,
            most_rows=most_rows(contraction),
            wide_is_constant=contraction.has_constant_panels,
            copies_panels=self.panels(contraction) == "copied",
            wide_copy_cycles=self.wide_cycles(contraction),
        )

    def seeds(self) -> list[Rated]:
        seeds = []
        for side, contraction in self._contractions.items():
            extra = scatter_cycles(contraction) / self.cpu.threads
            seeds += [(cycles + extra, seed) for cycles, seed in self._tilers[side].seeds(CpuConfig(self.name, side))]
        return seeds

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._tilers[config.along].neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        contraction, values = self._contractions[config.along], list(arguments)
        image, wide, panels = self.match.lhs.argument, contraction.wide.argument, self.panels(contraction)
        values[image] = padded_image(fn, self.cpu, self.match, arguments)
        if panels == "constant":
            values[wide] = constant_panels(fn, self.cpu, contraction, config.vector_columns, values[wide], self.dtype)
        return ContractionWriter(self.cpu, contraction, config, panels).write(fn, values)

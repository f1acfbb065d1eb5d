"""A contraction that reads both operands where they lie. It saves a copy where few rows share the wide operand."""

from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.rewrites.packed import Packed

_SLOWED = 0.1  # of the multiplications' time, by vectors that lie far apart and crowd a few sets of the cache


class Plain(Packed):
    name = "plain"

    def applies(self, contraction: Contraction) -> bool:
        is_contiguous = contraction.wide.access.stride(contraction.along) <= 1
        return is_contiguous and super().applies(contraction) and super().panels(contraction) != "constant"

    def panels(self, contraction: Contraction) -> str:
        return "in place"

    def wide_cycles(self, contraction: Contraction) -> float:
        batches, rows, columns, depth = contraction.sizes
        multiplying = batches * rows * columns * depth / (2 * self.lanes)
        if contraction.wide.dtype != self.dtype:
            return multiplying / 2  # it widens in the inner loop
        is_compact = columns <= 4 * self.lanes or columns * depth * self.dtype.size_bytes <= self.cpu.l1_bytes
        return 0.0 if is_compact else _SLOWED * multiplying

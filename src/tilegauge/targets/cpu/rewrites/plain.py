"""A contraction that reads both operands where they lie. It saves a copy where few rows share the wide operand."""

from tilegauge.ir.sizes import known_multiple
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.rewrites.packed import ALIASING_BYTES, Packed

# What a step of the reduction loses to vectors that lie far apart, and more where they crowd a few sets of the cache.
_SCATTERED_CYCLES, _CROWDED_CYCLES = 3, 8  # for each vector


class Plain(Packed):
    name = "plain"

    def applies(self, contraction: Contraction) -> bool:
        columns = self.match.loops.extents[contraction.along]
        is_contiguous = contraction.wide.access.stride(contraction.along) == 1 or columns == 1
        return is_contiguous and super().applies(contraction) and super().panels(contraction) != "constant"

    def panels(self, contraction: Contraction) -> str:
        return "in place"

    def wide_cycles(self, contraction: Contraction) -> float:
        batches, rows, columns, depth = contraction.typical_sizes
        vectors, wide = batches * columns * depth / self.lanes, contraction.wide
        if wide.dtype != self.dtype:
            return vectors * rows / 4  # it widens in the inner loop
        if columns <= 4 * self.lanes or columns * depth * self.dtype.size_bytes <= self.cpu.l1_bytes:
            return 0.0
        strides = [stride * wide.dtype.size_bytes for _, stride in wide.access.runs(contraction.depth)]
        return vectors * (
            _CROWDED_CYCLES if strides and known_multiple(strides[-1], ALIASING_BYTES) else _SCATTERED_CYCLES
        )

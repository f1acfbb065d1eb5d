"""Multiply-adds in the type of the sums. A step loads a row of the panel, and broadcasts an element of each LHS row."""

from dataclasses import replace
from functools import cached_property

from tilegauge.ir.matching.epilogue import is_costly
from tilegauge.ir.sizes import is_open, known_multiple, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.executable import Index, Length, Vector
from tilegauge.targets.cpu.microkernels.base import ALIASING_BYTES, Level, MicroKernel, Rows, Sums, Tile
from tilegauge.targets.cpu.tiling import Tiler

# What a step loses to vectors that lie far apart, and more where they crowd a few sets of the cache.
_SCATTERED_CYCLES, _CROWDED_CYCLES = 3, 8  # for each vector
_FEWEST_WIDENED_ROWS = 4  # fewer wait for the RHS anyway


class Packed(MicroKernel):
    form = "packed"

    def applies(self) -> bool:
        return True

    @property
    def lhs_dtype(self) -> DType | None:
        """Half floats are widened beforehand, in vectors. In a step, each would take as long as its products."""
        dtype, is_reused = self.contraction.lhs.dtype, typical(self.contraction.n) > self.lanes
        is_half = dtype.is_float and dtype.bits < self.sums_dtype.bits
        has_rows = self.config.along == "n" and typical(self.contraction.m) >= _FEWEST_WIDENED_ROWS
        return self.sums_dtype if is_half and is_reused and has_rows else None

    @property
    def finishes_in_registers(self) -> bool:
        return not is_costly(self.contraction.match.epilogue)

    @cached_property
    def tiler(self) -> Tiler:
        """Where the LHS has an open stride along K, LLVM spills the sums unless the loop is unrolled less."""
        return replace(super().tiler, spare_registers=int(is_open(self.levels[-1].lhs)))

    def step(self, tile: Tile, rows: Rows, at: Index, members: Length, sums: Sums) -> Sums:
        code, lanes, dtype = tile.code, self.lanes, self.sums_dtype
        spans = code.spans(tile.columns if self.is_in_place else self.vectors(tile) * lanes, lanes)
        vectors = [code.convert(code.load(tile.panel, at + first, lanes, count), dtype) for first, count in spans]
        updated: list[Vector] = []
        for row in rows:
            element = code.convert(code.load(self.lhs(tile.block), row, lanes, stride=0), dtype)
            for vector in vectors:
                updated.append(code.multiply_add(element, vector, sums[len(updated)]))
        return updated


class Plain(Packed):
    """Reads both operands where they lie, which saves a copy where few rows share the RHS."""

    form = "plain"
    is_in_place = True

    def applies(self) -> bool:
        contraction = self.contraction
        is_contiguous = contraction.rhs.access.stride(contraction.n_loop) == 1 or contraction.n == 1
        return is_contiguous and not contraction.has_constant_rhs

    @cached_property
    def levels(self) -> list[Level]:
        """Neighbouring loops are one only if they walk both operands like one."""
        contraction, levels = self.contraction, list[Level]()
        for loop, extent in reversed(list(contraction.k_loops.items())):
            lhs, rhs = contraction.lhs.access.stride(loop), contraction.rhs.access.stride(loop)
            inner = levels[0] if levels else None
            if inner and (lhs, rhs) == (inner.extent * inner.lhs, inner.extent * inner.rhs):
                levels[0] = replace(inner, extent=extent * inner.extent)
            else:
                levels.insert(0, Level(extent, lhs, rhs, inner.extent * inner.steps if inner else 1))
        return levels or [Level(1, 0, 0)]

    @cached_property
    def tiler(self) -> Tiler:
        return replace(super().tiler, rhs_copy_cycles=self._reading_cycles())

    def _reading_cycles(self) -> float:
        """Returns what one pass over the RHS costs beyond the reading of panels."""
        contraction, rhs = self.contraction, self.contraction.rhs
        batches, m, n, k = map(typical, (contraction.batches, contraction.m, contraction.n, contraction.k))
        vectors = batches * n * k / self.lanes
        if rhs.dtype != self.sums_dtype:
            return vectors * m / 4  # it widens in the inner loop
        if n <= 4 * self.lanes or n * k * rhs.dtype.size_bytes <= self.cpu.l1_bytes:
            return 0.0
        strides = [stride * rhs.dtype.size_bytes for _, stride in rhs.access.runs(contraction.k_loops)]
        is_crowded = bool(strides) and known_multiple(strides[-1], ALIASING_BYTES)
        return vectors * (_CROWDED_CYCLES if is_crowded else _SCATTERED_CYCLES)

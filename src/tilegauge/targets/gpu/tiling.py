"""A configuration laid over a contraction's loops: its tiles, what they take of the device, and whether they fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilegauge.ir.loops import Loops
from tilegauge.ir.types import DType
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import Gpu, Instruction

_BANK_PADDING_BYTES = 8  # that IREE adds to each row in shared memory; 16 for SPIR-V
_LOAD_BYTES = 16
_MOST_SUMS = 128  # in one thread's registers; more would spill
# Multiplications in one step of the sums. Beyond these, IREE or the Vulkan driver takes many seconds to compile.
_MOST_UNROLLED = {"mma": 256, "simt": 512, "shared": 2048}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Sides:
    """The loops along which a tile has its rows and its columns, innermost first."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, gpu: Gpu, loops: Loops, config: GpuConfig) -> Sides:
        inwards = loops.parallel[::-1]
        left = tuple(loop for loop in inwards if loop not in loops.rhs.loops)
        right = tuple(loop for loop in inwards if loop not in loops.lhs.loops)
        if config.form == "simt":
            rows = [loop for loop in inwards[1:3] if loop in left or loop in right] or list(inwards[1:2])
            return cls(tuple(rows[: 1 if gpu.is_spirv else 2]), inwards[:1])
        if config.windows == "igemm" and inwards[0] in left:
            left, right = right, left  # as IREE does, when the channels come first
        return cls(left[:1], right[:1]) if gpu.is_spirv else cls(left[:2], right[:2])


@dataclass(frozen=True)
class Tiling:
    gpu: Gpu
    loops: Loops
    config: GpuConfig
    in_place: bool  # the op is the user's own, so its operands and its accumulator stay as they are

    @cached_property
    def sides(self) -> Sides:
        return Sides.of(self.gpu, self.loops, self.config)

    @cached_property
    def instruction(self) -> Instruction | None:
        return next((known for known in self.gpu.instructions if known.name == self.config.instruction), None)

    @property
    def granules(self) -> tuple[int, int, int]:
        return (self.instruction.m, self.instruction.n, self.instruction.k) if self.instruction else (1, 1, 1)

    @property
    def accumulator(self) -> DType:
        if self.instruction:
            return self.instruction.accumulator
        return self.loops.result.dtype if self.in_place else self.loops.accumulator

    @cached_property
    def extents(self) -> Mapping[str, int]:
        """The extents of the loops that IREE tiles. For `igemm`, all the reductions are one loop."""
        loops = self.loops
        if self.config.windows == "igemm":
            return {**{loop: loops.extents[loop] for loop in loops.parallel}, "terms": loops.depth}
        return loops.extents

    @property
    def summed(self) -> str:
        """The reduction that `tile_k` tiles."""
        return [loop for loop in self.extents if loop not in self.loops.parallel][-1]

    @cached_property
    def _spread(self) -> tuple[dict[str, int], dict[str, int]]:
        config, tiles, parts = self.config, dict.fromkeys(self.extents, 1), dict.fromkeys(self.loops.parallel, 1)
        tiles[self.summed] = config.tile_k
        for side, tile, part, granule in (
            (self.sides.rows, config.tile_m, config.part_m, self.granules[0]),
            (self.sides.columns, config.tile_n, config.part_n, self.granules[1]),
        ):
            if side[1:]:
                # An image's rows are short, so a tile takes several, in the shape that needs the least padding.
                width, height = (self.extents[loop] for loop in side)
                widths = [size for size in range(tile, 0, -granule) if tile % size == 0]
                wide = min(widths, key=lambda size: round_up(width, size) * round_up(height, tile // size))
                tiles[side[1]], parts[side[1]] = tile // wide, part // math.gcd(part, wide)
                tile, part = wide, math.gcd(part, wide)
            if side:
                tiles[side[0]], parts[side[0]] = tile, part
        return tiles, parts

    @property
    def tiles(self) -> Mapping[str, int]:
        """A workgroup's tile size along each loop."""
        return self._spread[0]

    @property
    def parts(self) -> Mapping[str, int]:
        """A thread's or a subgroup's tile size along each parallel loop."""
        return self._spread[1]

    @cached_property
    def padded(self) -> Mapping[str, int]:
        return {loop: round_up(extent, self.tiles[loop]) for loop, extent in self.extents.items()}

    @property
    def is_ragged(self) -> bool:
        return self.padded != self.extents

    @property
    def workgroups(self) -> int:
        return math.prod(self.padded[loop] // self.tiles[loop] for loop in self.loops.parallel)

    @property
    def threads(self) -> int:
        config = self.config
        parts = config.tile_m // config.part_m * (config.tile_n // config.part_n)
        return parts * (self.gpu.subgroup if self.instruction else 1)

    @property
    def workgroup_size(self) -> list[int]:
        if not self.gpu.is_spirv:
            return [self.threads, 1, 1]
        sizes = [*(self.tiles[loop] // self.parts[loop] for loop in self.loops.parallel[::-1]), 1, 1][:3]
        return [sizes[0] * (self.gpu.subgroup if self.instruction else 1), *sizes[1:]]

    @property
    def shared_bytes(self) -> int:
        """An estimate of the shared memory, with each tile lying the way round that needs more padding."""
        config, padding = self.config, _BANK_PADDING_BYTES * (2 if self.gpu.is_spirv else 1)

        def held(rows: int, columns: int, dtype: DType) -> int:
            return rows * columns * dtype.size_bytes + max(rows, columns) * padding

        if config.form == "simt":
            return 0
        total = sum(held(side, config.tile_k, self.loops.lhs.dtype) for side in (config.tile_m, config.tile_n))
        if self.gpu.is_spirv:
            stages_result = self.instruction and bool(self.loops.epilogue)
        else:
            stages_result = self.is_ragged and not self.instruction
        return total + (held(config.tile_m, config.tile_n, self.accumulator) if stages_result else 0)

    def misfit(self) -> str | None:
        """Why it cannot be built. IREE itself compiles some such configurations into wrong kernels."""
        gpu, config = self.gpu, self.config
        m, n, k = self.granules
        if config.instruction and not self.instruction:
            return f"{gpu.name} has no instruction {config.instruction}"
        if config.part_m % m or config.part_n % n or config.tile_k % k:
            return f"the tile is not made of whole {m}x{n}x{k} instructions"
        if config.tile_m % config.part_m or config.tile_n % config.part_n:
            return "the tile is not made of whole parts"
        if self.threads > gpu.max_threads or any(map(int.__gt__, self.workgroup_size, gpu.max_sizes)):
            return f"it needs {self.threads} threads, and {gpu.name} allows {gpu.max_threads}"
        if self.threads % gpu.subgroup and not (gpu.is_spirv and config.form == "simt"):
            return f"its {self.threads} threads are not whole subgroups of {gpu.subgroup}"
        if self.shared_bytes > gpu.shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and {gpu.name} has {gpu.shared_bytes}"
        sums = config.part_m * config.part_n // (gpu.subgroup if self.instruction else 1)
        if sums > _MOST_SUMS:
            return f"each thread would hold {sums} sums in registers"
        steps = config.part_m * config.part_n * config.tile_k // (m * n * k)
        if steps > _MOST_UNROLLED[config.form] // (2 if gpu.is_spirv else 1):
            return f"its inner loop would be unrolled to {steps} multiplications"
        return self._spirv_misfit() if gpu.is_spirv else None

    def _spirv_misfit(self) -> str | None:
        config = self.config
        if self.is_ragged and (self.in_place or self.loops.windowed):
            return "the tile does not divide the problem, whose operands cannot be padded"
        if math.prod(self.workgroup_size) != self.threads:
            return "a workgroup has only three dimensions"
        if config.form == "shared" and config.tile_n == config.part_n:
            return "IREE cannot map a tile that is one thread wide"
        if config.form != "simt":
            load = _LOAD_BYTES // self.loops.lhs.dtype.size_bytes
            sides = config.tile_m, config.tile_n
            if config.tile_k % load or any(s % load or s * config.tile_k % (load * self.threads) for s in sides):
                return "the threads cannot share the copy to shared memory evenly"
        return None

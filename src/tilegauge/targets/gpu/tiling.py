"""A configuration laid over a contraction's loops: its tiles, what they take of the device, and whether they fit."""

import math

from tilegauge.ir.loops import Loops
from tilegauge.ir.sizes import fixed, round_up
from tilegauge.ir.types import DType
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import Gpu

_BANK_PADDING_BYTES = 8  # that IREE adds to each row in shared memory; 16 for SPIR-V
LOAD_BYTES = 16
_MOST_SUMS = 128  # in one thread's registers; more would spill
_REGISTERS, _OTHER_REGISTERS = 64 << 10, 32  # of a workgroup, and of a thread beside its sums
# Multiplications in one step of the sums. Beyond these, IREE or the Vulkan driver takes many seconds to compile.
_MOST_UNROLLED = {"mma": 256, "simt": 512, "shared": 2048}


class Family:
    """What follows from a configuration's form, whatever its sizes."""

    def __init__(self, gpu: Gpu, loops: Loops, config: GpuConfig, in_place: bool) -> None:
        """With `in_place` the op is the user's own, so its operands and its accumulator stay as they are."""
        self.gpu, self.loops, self.config, self.in_place = gpu, loops, config, in_place
        self.rows, self.columns = self._sides()
        self.granules = 1, 1, 1
        self.accumulator = loops.result.dtype if in_place else loops.accumulator
        self.instruction = next((known for known in gpu.instructions if known.name == config.instruction), None)
        if self.instruction:
            self.granules = self.instruction.m, self.instruction.n, self.instruction.k
            self.accumulator = self.instruction.accumulator

        extents = loops.extents
        if config.windows == "igemm":  # all the reductions are one loop
            extents = {**{loop: loops.extents[loop] for loop in loops.parallel}, "terms": loops.depth}
        self.extents = {loop: fixed(extent) for loop, extent in extents.items()}  # of the loops that IREE tiles
        self.summed = [loop for loop in self.extents if loop not in loops.parallel][-1]  # the loop that `tile_k` tiles
        self.depth = self.extents[self.summed]

    def _sides(self) -> tuple[list[str], list[str]]:
        """Returns the loops along which a tile has its rows, and those of its columns, innermost first."""
        inwards, most = list(reversed(self.loops.parallel)), 1 if self.gpu.is_spirv else 2
        left = [loop for loop in inwards if loop not in self.loops.rhs.loops]
        right = [loop for loop in inwards if loop not in self.loops.lhs.loops]
        if self.config.form == "simt":
            rows = [loop for loop in inwards[1:3] if loop in left or loop in right] or inwards[1:2]
            return rows[:most], inwards[:1]
        if self.config.windows == "igemm" and inwards[0] in left:
            left, right = right, left  # as IREE does, when the channels come first
        return left[:most], right[:most]


class Tiling(Family):
    """A family with the sizes of one configuration."""

    def __init__(self, gpu: Gpu, loops: Loops, config: GpuConfig, in_place: bool) -> None:
        super().__init__(gpu, loops, config, in_place)
        self.tiles = dict.fromkeys(self.extents, 1) | {self.summed: config.tile_k}  # a workgroup's, along each loop
        self.subtiles = dict.fromkeys(loops.parallel, 1)  # the tile of a thread, or of a subgroup
        self._spread(self.rows, config.tile_m, config.part_m, self.granules[0])
        self._spread(self.columns, config.tile_n, config.part_n, self.granules[1])

        self.padded = {loop: round_up(extent, self.tiles[loop]) for loop, extent in self.extents.items()}
        self.is_ragged = self.padded != self.extents
        self.workgroups = math.prod(self.padded[loop] // self.tiles[loop] for loop in loops.parallel)
        self._subtile_threads = gpu.subgroup if self.instruction else 1
        self.threads = (config.tile_m // config.part_m) * (config.tile_n // config.part_n) * self._subtile_threads
        self.workgroup_size = [self.threads, 1, 1]
        if gpu.is_spirv:
            x, y, z, *_ = [*(self.tiles[loop] // self.subtiles[loop] for loop in reversed(loops.parallel)), 1, 1]
            self.workgroup_size = [x * self._subtile_threads, y, z]

    def _spread(self, side: list[str], tile: int, subtile: int, granule: int) -> None:
        """Shares one side of the tile, and of its subtiles, among that side's loops."""
        if len(side) > 1:
            # An image's rows are short, so a tile takes several, in the shape that needs the least padding.
            width, height = (self.extents[loop] for loop in side)
            widths = [size for size in range(tile, 0, -granule) if tile % size == 0]
            inner = min(widths, key=lambda size: round_up(width, size) * round_up(height, tile // size))
            self.tiles[side[1]], self.subtiles[side[1]] = tile // inner, subtile // math.gcd(subtile, inner)
            tile, subtile = inner, math.gcd(subtile, inner)
        if side:
            self.tiles[side[0]], self.subtiles[side[0]] = tile, subtile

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
        """Returns why it cannot be built. IREE itself compiles some such configurations into wrong kernels."""
        gpu, config = self.gpu, self.config
        m, n, k = self.granules
        if config.instruction and not self.instruction:
            return f"{gpu.name} has no instruction {config.instruction}"
        if config.part_m % m or config.part_n % n or config.tile_k % k:
            return f"the tile is not made of whole {m}x{n}x{k} instructions"
        if config.tile_m % config.part_m or config.tile_n % config.part_n:
            return "the tile is not made of whole subtiles"
        if self.threads > gpu.max_threads or any(map(int.__gt__, self.workgroup_size, gpu.max_sizes)):
            return f"it needs {self.threads} threads, and {gpu.name} allows {gpu.max_threads}"
        if self.threads % gpu.subgroup and not (gpu.is_spirv and config.form == "simt"):
            return f"its {self.threads} threads are not whole subgroups of {gpu.subgroup}"
        if self.shared_bytes > gpu.shared_bytes:
            return f"it needs {self.shared_bytes} bytes of shared memory, and {gpu.name} has {gpu.shared_bytes}"
        sums = config.part_m * config.part_n // self._subtile_threads
        if sums > _MOST_SUMS:
            return f"each thread would hold {sums} sums in registers"
        if self.threads * (sums * self.accumulator.size_bytes // 4 + _OTHER_REGISTERS) > _REGISTERS:
            return f"its {self.threads} threads would need more registers than a workgroup has"
        steps = config.part_m * config.part_n * config.tile_k // (m * n * k)
        if steps > _MOST_UNROLLED[config.form] // (2 if gpu.is_spirv else 1):
            return f"its inner loop would be unrolled to {steps} multiplications"
        return self._spirv_misfit() if gpu.is_spirv else None

    def _spirv_misfit(self) -> str | None:
        config = self.config
        if self.is_ragged and (self.in_place or self.loops.windowed):
            return "the tile does not divide the problem, whose operands cannot be padded"
        if self.is_ragged and config.slices:
            return "slices of padded operands give wrong sums on NVIDIA's driver"
        if self.loops.lhs.dtype.size_bytes == 1 and max(config.tile_k, config.part_m, config.part_n) > 4:
            return "IREE loses the signs of bytes that it loads more than four at a time"
        if math.prod(self.workgroup_size) != self.threads:
            return "a workgroup has only three dimensions"
        if config.form == "shared" and config.tile_n == config.part_n:
            return "IREE cannot map a tile that is one thread wide"
        if config.form != "simt":
            load = LOAD_BYTES // self.loops.lhs.dtype.size_bytes
            sides = config.tile_m, config.tile_n
            if config.tile_k % load or any(s % load or s * config.tile_k % (load * self.threads) for s in sides):
                return "the threads cannot share the copy to shared memory evenly"
        return None

"""Sizes for a Triton kernel's tiles, and a rough time that orders the first of them. Measurements decide."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.sizes import Size, typical
from tilegauge.ir.types import F32, DType
from tilegauge.targets.gpu.config import GpuConfig, either_side
from tilegauge.targets.gpu.target import TritonCard

LEAST_TILE = 16  # that `tl.dot` takes
# For one multiprocessor in one cycle, in round figures.
_THREAD_PRODUCTS, _MATRIX_BYTES, _HOPPER_MATRIX_BYTES, _CACHE_BYTES = 96, 2048, 4096, 40
_STEP_CYCLES = 600  # that a load takes to arrive, which the stages in flight share
_LAUNCH_CYCLES = 8000


def tiles_up_to(extent: Size, least: int, most: int) -> list[int]:
    """Returns the powers of two from `least` to the first that covers the extent, or to `most`."""
    return [
        2**bits
        for bits in range(10)
        if least <= 2**bits <= most and (2**bits == least or 2**bits < 2 * typical(extent))
    ]


def one_step_from(config: GpuConfig, choices: Mapping[str, Sequence[int]]) -> Iterator[GpuConfig]:
    """Yields the configuration with each knob in turn at its next value, and at the one before."""
    for name, values in choices.items():
        yield from reversed(either_side(config, name, values))


def with_warps(config: GpuConfig, dtype: DType) -> GpuConfig:
    """Gives a configuration the usual number of warps for its tile: Hopper's matrix instructions need four."""
    results = config.tile_m * config.tile_n
    return replace(config, warps=8 if results >= (128 * 128 if dtype == F32 else 128 * 256) else 4)


def cycles(
    card: TritonCard, config: GpuConfig, dtype: DType, batches: int, rows: int, columns: int, depth: int
) -> float:
    size, slices = dtype.size_bytes, config.slices or 1
    matrix_bytes = _HOPPER_MATRIX_BYTES if card.capability in range(90, 110) and config.tile_m >= 64 else _MATRIX_BYTES
    products = (
        config.tile_m * config.tile_n * config.tile_k / (_THREAD_PRODUCTS if dtype == F32 else matrix_bytes / size)
    )
    loads = (config.tile_m + config.tile_n) * config.tile_k * size / _CACHE_BYTES
    programs = slices * batches * math.ceil(rows / config.tile_m) * math.ceil(columns / config.tile_n)
    # The programs of one multiprocessor hide each other's waits.
    step = math.ceil(programs / card.cores) * (max(products, loads) + min(products, loads) / 4)
    total = math.ceil(depth / slices / config.tile_k) * (step + _STEP_CYCLES / (config.stages - 1))
    if config.slices:
        total += _LAUNCH_CYCLES + 8 * slices * batches * rows * columns / (_CACHE_BYTES * card.cores)
    return total

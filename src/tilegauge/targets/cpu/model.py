"""A rough model of a core. It only decides what is tried first; measurement decides what wins."""

from __future__ import annotations

from tilegauge.ir.loops import Loops
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.recast import accumulator

# True of most cores since 2013.
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
_COPIED_BYTES_PER_CYCLE = 3
_CACHE_LINE_BYTES = 64


def lanes(cpu: Cpu, loops: Loops) -> int:
    return cpu.vector_bytes // accumulator(loops).size_bytes


def register_tiles(cpu: Cpu, nest: Nest, most_rows: int, padded: bool) -> list[tuple[int, int]]:
    """The rows and columns that fit the registers, the fastest first.

    Columns are a power of two: IREE's other widths run several times slower.
    """
    width = lanes(cpu, nest.loops)
    rounded = 1 << (nest.columns - 1).bit_length()
    # Where the vectors of both operands change with the lane, more sums save no loads, and only crowd them out.
    free = cpu.registers * 5 // 8 + 1 if nest.elementwise else cpu.registers
    tiles = set()
    for vectors in (1, 2, 4, 8):
        for rows in range(1, min(nest.run, most_rows) + 1):
            held = vectors if nest.reuses_vectors and rows > 1 else 1
            if rows * vectors + held + 1 <= free:
                tiles.add((rows, min(vectors * width, rounded if padded else nest.columns)))
    return sorted(tiles, key=lambda tile: (product_cycles(cpu, nest, tile[0], tile[1], padded), tile))


def product_cycles(cpu: Cpu, nest: Nest, rows: int, columns: int, padded: bool) -> float:
    width = lanes(cpu, nest.loops)

    def step_cycles(rows: int, columns: int) -> float:
        vectors = -(-columns // width)
        loads = vectors * (1 if nest.reuses_vectors else rows)
        loads += (vectors if nest.elementwise else 1) * (rows if nest.across in nest.tall.loops else 1)
        # The last terms stand for the loop's upkeep and for cache misses, and settle ties for the squarer tile.
        return max(rows * vectors / _FMAS_PER_CYCLE, loads / _LOADS_PER_CYCLE, _FMA_LATENCY) + 0.25 + loads / 16

    def pieces(extent: int, tile: int) -> list[tuple[int, int]]:
        return [(count, size) for count, size in ((extent // tile, tile), (1, extent % tile)) if count and size]

    across = pieces(nest.run, rows)
    along = [(-(-nest.columns // columns), columns)] if padded else pieces(nest.columns, columns)
    per_step = sum(many * more * step_cycles(tall, wide) for many, tall in across for more, wide in along)
    if columns * accumulator(nest.loops).size_bytes < _CACHE_LINE_BYTES and not padded:
        per_step *= 1.05  # it comes back for the rest of each line
    return per_step * nest.loops.depth * nest.rows / nest.run


def total_cycles(cpu: Cpu, nest: Nest, config: CpuConfig) -> float:
    packs = config.form.startswith("packed")
    cycles = product_cycles(cpu, nest, config.vector_rows, config.vector_columns, packs)
    size_bytes = accumulator(nest.loops).size_bytes
    copied = nest.loops.lhs.type.elements * bool(config.windows)
    if packs:
        # A copy that transposes takes about twice as long as one that does not.
        copied += nest.wide.type.elements * (1 if nest.wide.contiguous_along(nest.along) else 2)
        copied += nest.loops.result.type.elements * (0 if nest.along == nest.loops.parallel[-1] else 2)
    if config.form == "packed_both" and nest.across:
        copied += nest.tall.type.elements * (1 if nest.tall.contiguous_along(nest.across) else 2)
    if config.windows == "winograd":
        copied += nest.loops.rhs.type.elements + nest.loops.result.type.elements
    if config.form in ("dot", "split_k"):
        copied += 2 * nest.loops.result.type.elements
    elif not packs and nest.wide.type.size_bytes > cpu.l1_bytes and nest.columns > 2 * config.vector_columns:
        cycles *= 1.2  # its vectors lie far apart, and crowd a few sets of the cache
    if nest.tall_lies_across and config.form != "packed_both" and not config.cache_depth:
        cycles *= 1.3  # each step of the sum is on another page
    if not packs and nest.loops.lhs.dtype != accumulator(nest.loops):
        cycles *= 2  # it converts in the inner loop
    return cycles + copied * size_bytes / _COPIED_BYTES_PER_CYCLE

"""A rough time for a tiling. It only orders the first candidates; measurements decide."""

import math

from tilegauge.ir.sizes import fixed
from tilegauge.targets.gpu.tiling import LOAD_BYTES, Tiling

# For one core in one cycle, in round figures that hold within a factor of two on current cards.
_THREAD_PRODUCTS = 64
_MATRIX_BYTES = 2048  # products times the operands' size
_SHARED_BYTES = 128
_GLOBAL_BYTES = 32
_THREADS_TO_FILL = 256
_LAUNCH_CYCLES = 4000
_BROADCAST = 4  # threads of a subgroup mostly read the same operands, which then count once


def cycles(tiling: Tiling) -> float:
    config, gpu, loops = tiling.config, tiling.gpu, tiling.loops
    size = loops.lhs.dtype.size_bytes
    per_subtile, per_tile = size / config.part_m + size / config.part_n, size / config.tile_m + size / config.tile_n
    if tiling.instruction:
        each = size / _MATRIX_BYTES + per_subtile / _SHARED_BYTES
    else:
        bandwidth = _GLOBAL_BYTES if config.form == "simt" else _SHARED_BYTES
        each = 1 / _THREAD_PRODUCTS + per_subtile / (_BROADCAST * bandwidth)
    # Each step along the sums costs a barrier, or at least a branch.
    each = (each + per_tile / _GLOBAL_BYTES) * (1 + (1 if config.form == "simt" else 8) / config.tile_k)
    threads = tiling.workgroups * tiling.threads
    # Rows that are not whole loads are read an element at a time, which takes more threads to keep a core busy.
    is_aligned = all(operand.axes[-1].extent * size % LOAD_BYTES == 0 for operand in (loops.lhs, loops.rhs))
    busy_cores = min(gpu.cores, tiling.workgroups, threads / _THREADS_TO_FILL / (1 if is_aligned else 2))
    lanes_used = min(1.0, tiling.threads / gpu.subgroup)
    total = each * math.prod(tiling.padded.values()) / (busy_cores * lanes_used)

    copied = [loops.lhs.type.size_bytes] if config.windows == "im2col" else []
    if config.slices:
        copied.append(loops.result.type.size_bytes)
    if gpu.is_spirv and tiling.is_ragged:
        copied += [operand.type.size_bytes for operand in (loops.lhs, loops.rhs, loops.result)]
    return total + sum(_LAUNCH_CYCLES + 2 * fixed(size_bytes) / (_GLOBAL_BYTES * gpu.cores) for size_bytes in copied)

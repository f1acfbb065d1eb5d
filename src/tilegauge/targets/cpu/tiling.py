"""Turns a configuration's tile sizes into the rules of a tuning spec."""

from __future__ import annotations

from collections.abc import Mapping

from tilegauge.compiler.build import SpecEntry
from tilegauge.ir.loops import Loops
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.pipelines import lowering_config, own_pipeline, stock_pipeline
from tilegauge.targets.cpu.target import Cpu

PRODUCT, FILL, FINISH = "product", "fill", "finish"


def inner(loop: str) -> str:
    """The name of the loop within one packed tile of `loop`."""
    return f"{loop}_in"


def product_rules(cpu: Cpu, config: CpuConfig, nest: Nest, tiled: Loops, finishes: bool) -> list[SpecEntry]:
    """`tiled` is the op as written: the nest's loops, of which packing may have cut some in two."""
    vector = dict.fromkeys(nest.loops.parallel, 1) | {nest.along: config.vector_columns}
    if nest.across:
        vector[nest.across] = config.vector_rows
    workgroup = nest.workgroup(config.workgroup_rows, config.workgroup_columns)
    cache = {nest.along: config.cache_columns} if config.cache_columns else None
    for loop in nest.loops.parallel:
        if size := tiled.extents.get(inner(loop)):
            vector |= {loop: 1, inner(loop): size}
            for tiles in (workgroup, cache or {}):
                if loop in tiles:
                    tiles[loop] = -(-tiles[loop] // size)

    # IREE's convolution pipeline can unroll a filter's width, where ours needs a loop that indexes no window.
    unrolled = nest.unrolled or tiled.reductions[-1] if tiled.reductions else ""
    levels = lowering_config(
        list(tiled.extents),
        distribution=workgroup,
        cache_parallel=cache,
        cache_reduction={tiled.reductions[0]: config.cache_depth} if config.cache_depth else None,
        vector_common_parallel=vector,
        vector_reduction=dict.fromkeys(tiled.reductions, 1) | {unrolled: config.unroll},
    )
    fold = tiled.windowed or nest.elementwise
    if config.form == "direct":
        pipeline = stock_pipeline("ConvTileAndDecomposeExpert")
    elif fold or config.cache_depth:
        pipeline = own_pipeline(cpu, bool(cache), bool(config.cache_depth), fold)
    else:
        pipeline = stock_pipeline("DoubleTilingExpert")
    apart = [FILL, *[FINISH] * finishes] if config.cache_depth else []
    return [SpecEntry(PRODUCT, levels, pipeline), *(_vector_rule(step, tiled, vector) for step in apart)]


def _vector_rule(step: str, tiled: Loops, vector: Mapping[str, int]) -> SpecEntry:
    return SpecEntry(step, lowering_config(tiled.parallel, vector_common_parallel=vector))

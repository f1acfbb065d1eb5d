"""A tiling as the attributes of a spec entry."""

from collections.abc import Iterable, Mapping

from tilegauge.compiler.build import SpecEntry
from tilegauge.targets.gpu.layouts import PRODUCT
from tilegauge.targets.gpu.tiling import Tiling


def product_entry(tiling: Tiling, match: str | None) -> SpecEntry:
    config, translation = (_spirv if tiling.gpu.is_spirv else _llvm)(tiling)
    return SpecEntry(PRODUCT, config, f"#iree_codegen.translation_info<{translation}>", match)


def _sizes(loops: Iterable[str], sizes: Mapping[str, int]) -> list[int]:
    return [sizes.get(loop, 0) for loop in loops]


def _levels(tiling: Tiling) -> tuple[dict[str, int], dict[str, int]]:
    """Returns a workgroup's tiles along the parallel loops, and along the reductions."""
    parallel = {loop: tiling.tiles[loop] for loop in tiling.loops.parallel}
    return parallel, {loop: size for loop, size in tiling.tiles.items() if loop not in parallel}


def _llvm(tiling: Tiling) -> tuple[str, str]:
    config, loops = tiling.config, list(tiling.extents)
    workgroup, reduction = _levels(tiling)
    fields: dict[str, object] = {"workgroup": _sizes(loops, workgroup)}
    if instruction := tiling.instruction:
        # These two levels count instructions, not elements.
        granules = {tiling.rows[0]: instruction.m, tiling.columns[0]: instruction.n}
        subgroup = {loop: tiling.subtiles[loop] // granules.get(loop, 1) for loop in (*tiling.rows, *tiling.columns)}
        reduction[tiling.summed] //= instruction.k
        fields |= {"mma_kind": f"#iree_gpu.mma_layout<{instruction.name}>", "subgroup": _sizes(loops, subgroup)}
    else:
        fields["thread"] = _sizes(loops, tiling.subtiles)
    fields["reduction"] = _sizes(loops, reduction)
    if config.form != "simt":
        fields["promote_operands"] = [0, 1]
        if tiling.is_ragged:
            fields["padding"] = _sizes(loops, tiling.tiles)
    entries = ["convert_acc_gemm"] if instruction and tiling.gpu.target == "cuda" else []
    entries += [f"{name} = {value}" for name, value in sorted(fields.items())]
    options = (
        f"prefetch_num_stages = {2 * config.prefetch}, no_reduce_shared_memory_bank_conflicts = false, "
        f"use_igemm_convolution = {str(config.windows == 'igemm').lower()}"
    )
    return f"#iree_gpu.lowering_config<{{{', '.join(entries)}}}>", (
        f"pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = {tiling.workgroup_size} "
        f"subgroup_size = {tiling.gpu.subgroup}, {{gpu_pipeline_options = #iree_gpu.pipeline_options<{options}>}}"
    )


def _spirv(tiling: Tiling) -> tuple[str, str]:
    loops = list(tiling.extents)
    workgroup, reduction = _levels(tiling)
    parallel = loops[: max(map(loops.index, workgroup)) + 1]
    # Threads have three dimensions. An outer loop is already down to one iteration.
    subtiles = {loop: tiling.subtiles[loop] for loop in tiling.loops.parallel[-3:]}
    levels = [_sizes(parallel, workgroup), _sizes(parallel, subtiles), _sizes(loops, reduction)]
    pipeline, options = "BaseVectorize", ""
    if instruction := tiling.instruction:
        native = {tiling.rows[0]: instruction.m, tiling.columns[0]: instruction.n, tiling.summed: instruction.k}
        levels.append([native.get(loop, 1) for loop in loops])
        pipeline = "CooperativeMatrixVectorize"
        options = f" subgroup_size = {tiling.gpu.subgroup}, {{pipeline_depth = 0 : i64, store_stage = 0 : i64}}"
    elif tiling.config.form == "shared":
        levels = [_sizes(loops, tiling.tiles)]
        pipeline, options = "MatmulPromoteVectorize", ", {pipeline_depth = 1 : i64, store_stage = 1 : i64}"
    return (
        f"#iree_codegen.lowering_config<tile_sizes = {levels}>",
        f"pipeline = #iree_gpu.spirv_pipeline<{pipeline}> workgroup_size = {tiling.workgroup_size}{options}",
    )

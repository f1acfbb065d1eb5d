"""The attributes that tell IREE's CPU backend how to tile an op, and which passes to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilegauge.targets.cpu.target import Cpu


def lowering_config(loops: Sequence[str], **levels: Mapping[str, int] | None) -> str:
    """Spelled as IREE prints it, since the proof that it took effect looks for this text."""
    sizes = (
        f"{level} = [{', '.join(str(tiles.get(loop, 0)) for loop in loops)}]"
        for level, tiles in sorted(levels.items())
        if tiles is not None
    )
    return f"#iree_cpu.lowering_config<{', '.join(sizes)}>"


def stock_pipeline(name: str, peel: bool = True) -> str:
    options = ", {enable_loop_peeling}" if peel else ""
    return f"#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<{name}>{options}>"


def own_pipeline(cpu: Cpu, cache_parallel: bool, cache_reduction: bool, fold_unit_loops: bool) -> str:
    """The passes of IREE's DoubleTilingExpert, with one or both of two changes.

    With `cache_reduction`, the fill and the epilogue fall outside the loop over blocks of the sum, where the stock
    pipeline leaves them untiled and then rejects their vectors as too large. Here each op is tiled on its own.

    With `fold_unit_loops`, loops that were tiled to one iteration are removed before vectorization. A convolution
    over packed filters then becomes a small matmul, where IREE would leave it scalar. A product with the same
    lanes in both operands becomes vector FMAs, where IREE would take the vectors apart.
    """

    def fused(level: str, inputs_only: bool = False) -> str:
        options = f"tiling-level={level} only-fuse-producer-input-operands={str(inputs_only).lower()}"
        return f"iree-llvmcpu-tile-and-fuse-producer-consumer{{{options}}}"

    def apart(level: str) -> str:
        return f"iree-llvmcpu-tile{{tiling-level={level}}}"

    masking, avx2 = str(cpu.is_x86).lower(), str("avx2" in cpu.features).lower()
    passes = [
        "iree-codegen-tile-and-distribute-to-workgroups-using-forall-op",
        "iree-codegen-bufferize-dispatch-tensor-load-store",
        "iree-codegen-combine-result-layout-transformation",
        "iree-codegen-config-tracking-canonicalize,cse",
        "iree-codegen-propagate-dispatch-size-bounds",
        *[fused("cache_parallel")] * cache_parallel,
        *[fused("cache_reduction", inputs_only=True)] * cache_reduction,
        (apart if cache_reduction else fused)("vector_common_parallel"),
        apart("vector_reduction"),
        "iree-codegen-forall-to-for,iree-llvmcpu-peel",
        *["linalg-fold-unit-extent-dims{use-rank-reducing-slices},canonicalize,cse"] * fold_unit_loops,
        f"iree-codegen-generic-vectorization{{enable-vector-masking={masking} use-configured-vector-sizes=false}}",
        "iree-codegen-optimize-tensor-insert-extract-slices,canonicalize,cse",
        "iree-llvmcpu-verify-vector-size-legality",
        "iree-codegen-llvmcpu-bufferization-pipeline",
        "iree-codegen-propagate-dispatch-size-bounds,iree-codegen-remove-single-iteration-loop",
        "iree-codegen-drop-vector-unit-dims",
        "iree-llvmcpu-virtual-vector-lowering{split-transfers=linalg-copy},canonicalize",
        "iree-codegen-vector-transfer-lowering",
        f"iree-llvmcpu-vector-transpose-lowering{{lower-vector-transpose-to-avx2={avx2}}},canonicalize",
        "iree-llvmcpu-vector-shape-cast-lowering",
    ]
    return f'#iree_codegen.translation_info<pipeline = #iree_codegen.pass_pipeline<"{",".join(passes)}">>'

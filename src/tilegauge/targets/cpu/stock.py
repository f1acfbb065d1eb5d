"""The sets of IREE's own flags that can win on a CPU."""

from tilegauge.ir.ops import Op

KERNEL_STOCK = {"_".join(names): names for names in (["default"], ["data_tiling"], ["o3", "data_tiling", "im2col"])}


def model_stock(module: Op | None) -> list[tuple[str, ...]]:
    """Returns the default, and then the sets that can win on the module, the likeliest first."""
    ops = list(module.walk()) if module else []
    sets = ["data_tiling", "o3 data_tiling", "early_data_tiling"]
    if any(op.name in ("linalg.matmul", "linalg.batch_matmul") and "xi8" in str(op.operands[0].type) for op in ops):
        sets.insert(0, "data_tiling ukernels")
    if any(op.name.startswith(("linalg.conv_", "linalg.depthwise_conv_")) for op in ops):
        sets = ["o3 data_tiling im2col", "early_data_tiling im2col", "o3 data_tiling im2col channels_last"]
    if any(op.name.startswith("linalg.depthwise_conv_") for op in ops):
        sets.reverse()
    return [("default",), *(tuple(options.split()) for options in sets)]

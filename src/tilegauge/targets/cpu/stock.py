"""IREE's own flags for speed, in the sets that can win."""

from collections.abc import Sequence

from tilegauge.ir.ops import Op
from tilegauge.targets.cpu.target import Cpu

_TO_CHANNELS_LAST = "iree-preprocessing-convert-conv-to-channels-last"
FLAGS = {
    "default": (),
    # At O3 IREE fuses more than fits its usual limit, and then refuses to compile.
    "o3": ("--iree-opt-level=O3", "--iree-llvmcpu-stack-allocation-limit=131072"),
    "data_tiling": ("--iree-opt-data-tiling",),
    "early_data_tiling": ("--iree-opt-experimental-early-data-tiling",),
    "ukernels": ("--iree-llvmcpu-enable-ukernels=all",),
    "im2col": ("--iree-global-opt-use-im2col-for-convs",),
    "channels_last": (f"--iree-preprocessing-pass-pipeline=builtin.module({_TO_CHANNELS_LAST})",),
    # Packed weights can be larger than those that they are made from, and would be made anew in each call.
    "rewritten": ("--iree-opt-const-expr-max-size-increase-threshold=1073741824",),
}
KERNEL_STOCK = {"_".join(names): names for names in (["default"], ["data_tiling"], ["o3", "data_tiling", "im2col"])}


def with_stock_flags(cpu: Cpu, options: Sequence[str]) -> tuple[str, ...]:
    """Returns the CPU's flags with those of `options`. One that the user gave stands, and ours of that name goes."""
    given = {flag.partition("=")[0] for flag in cpu.flags}
    return (*cpu.flags, *(flag for option in options for flag in FLAGS[option] if flag.partition("=")[0] not in given))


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

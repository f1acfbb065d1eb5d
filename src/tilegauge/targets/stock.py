"""IREE's own flags for speed, by the names that configurations give them."""

from collections.abc import Sequence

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
    # IREE places the scratch memory of concurrent dispatches in a random order, and so rebuilds to other bytes.
    "serial": ("--iree-stream-partitioning-favor=debug",),
}


def with_stock_flags(own: Sequence[str], options: Sequence[str]) -> tuple[str, ...]:
    """Returns a target's flags with those of `options`. One that the user gave stands, and ours of that name goes."""
    given = {flag.partition("=")[0] for flag in own}
    return (*own, *(flag for option in options for flag in FLAGS[option] if flag.partition("=")[0] not in given))

"""The CPU's micro-kernels. Each is a rewrite of any contraction that it applies to."""

from tilegauge.targets.cpu.microkernels.amx import AmxBf16, AmxInt8
from tilegauge.targets.cpu.microkernels.base import MicroKernel
from tilegauge.targets.cpu.microkernels.blocks import DecodedBlocks, RoundedBlocks
from tilegauge.targets.cpu.microkernels.dots import Bf16, Int8
from tilegauge.targets.cpu.microkernels.fma import Packed, Plain
from tilegauge.targets.cpu.microkernels.split import Int8Split

MICROKERNELS: tuple[type[MicroKernel], ...] = (
    Packed,
    Plain,
    Int8,
    Int8Split,
    Bf16,
    AmxInt8,
    AmxBf16,
    DecodedBlocks,
    RoundedBlocks,
)

"""The CPU's rewrites, one to a file. Kernels and the ops of models take the same ones."""

from tilegauge.targets.cpu.rewrites.attention import Attention
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.blocked import Blocked
from tilegauge.targets.cpu.rewrites.dot import Dot
from tilegauge.targets.cpu.rewrites.narrow import Bf16, Int8, Int8Split
from tilegauge.targets.cpu.rewrites.packed import Packed
from tilegauge.targets.cpu.rewrites.plain import Plain
from tilegauge.targets.cpu.rewrites.polyphase import Polyphase
from tilegauge.targets.cpu.rewrites.rows import Rows
from tilegauge.targets.cpu.rewrites.split_k import SplitK
from tilegauge.targets.cpu.rewrites.stencil import Stencil
from tilegauge.targets.cpu.rewrites.winograd import Winograd

REWRITES: tuple[type[Rewrite], ...] = (
    Packed,
    Plain,
    Int8,
    Int8Split,
    Bf16,
    Blocked,
    Winograd,
    Stencil,
    Dot,
    SplitK,
    Rows,
    Attention,
    Polyphase,
)

"""The CPU's rewrites, one to a file. Kernels and the ops of models take the same ones."""

from tilegauge.targets.cpu.rewrites.attention import Attention
from tilegauge.targets.cpu.rewrites.bands import Bands
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.channel_copy import ChannelCopy
from tilegauge.targets.cpu.rewrites.dot import Dot
from tilegauge.targets.cpu.rewrites.polyphase import Polyphase
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.rewrites.recurrent import Recurrent
from tilegauge.targets.cpu.rewrites.rounded import Rounded
from tilegauge.targets.cpu.rewrites.rows import Rows
from tilegauge.targets.cpu.rewrites.split_k import SplitK
from tilegauge.targets.cpu.rewrites.stencil import Stencil
from tilegauge.targets.cpu.rewrites.three_products import ThreeProducts
from tilegauge.targets.cpu.rewrites.winograd import Winograd

REWRITES: tuple[type[Rewrite], ...] = (
    Product,
    Rounded,
    ThreeProducts,
    Winograd,
    Stencil,
    Dot,
    SplitK,
    Rows,
    Attention,
    Polyphase,
    Bands,
    Recurrent,
    ChannelCopy,
)

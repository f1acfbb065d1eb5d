"""One point of the CPU's space."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

DATA_TILING = "--iree-opt-data-tiling"
IM2COL = "--iree-global-opt-use-im2col-for-convs"
O3 = "--iree-opt-level=O3"
STOCK_FLAGS = {
    "default": (),
    "data_tiling": (DATA_TILING,),
    "o3_data_tiling_im2col": (O3, DATA_TILING, IM2COL),
}


@dataclass(frozen=True)
class CpuConfig:
    """Columns are the iterations of the loop that lies along the vectors. Rows are those of the other parallel loops.

    `form` is a name in STOCK_FLAGS, which leaves the tiles to IREE, or one of ours:

    - plain: the operands are read where they lie.
    - direct: a convolution through IREE's own convolution pipeline.
    - packed: the operand that is read in vectors is first copied into panels one register tile wide.
    - packed_both: the other operand too.
    - split_k: the sums are cut into slices that run in parallel, and added up afterwards.
    - dot: each lane of a vector keeps a sum of its own, for operands that both lie along the sums.
    """

    form: str
    windows: str = ""  # `im2col` or `winograd` first turn a convolution into a matmul
    along: str = ""  # the loop that lies along the vectors
    vector_rows: int = 0
    vector_columns: int = 0
    unroll: int = 0
    cache_columns: int = 0  # 0: not tiled
    cache_depth: int = 0  # 0: not tiled
    workgroup_rows: int = 0
    workgroup_columns: int = 0
    slices: int = 0

    @property
    def layout(self) -> str:
        return f"{self.windows}+{self.form}" if self.windows else self.form

    def knobs(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def __str__(self) -> str:
        if not self.along:
            return self.layout
        words = [
            self.layout,
            f"{self.along}:{self.vector_rows}x{self.vector_columns}x{self.unroll}",
            f"wg={self.workgroup_rows}x{self.workgroup_columns}",
        ]
        optional = {"nc": self.cache_columns, "kc": self.cache_depth, "slices": self.slices}
        return " ".join(words + [f"{name}={value}" for name, value in optional.items() if value])

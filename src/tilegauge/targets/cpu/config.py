"""One point of the CPU's space: a rewrite for an op, with the schedule of the dispatch that it writes."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Self

from tilegauge.targets.space import Knobs

_SIZES = re.compile(
    r":(?P<vector_rows>[1-9]\d?)x(?P<vector_columns>[1-9]\d{0,3})x(?P<unroll>[1-9]\d?)"
    r" wg=(?P<workgroup_rows>[1-9]\d*)x(?P<workgroup_columns>\d+)"
    r"(?: mc=(?P<cache_rows>\d+))?(?: kc=(?P<cache_depth>\d+))?(?: slices=(?P<slices>\d+))?"
)


@dataclass(frozen=True)
class CpuConfig:
    """Columns are the iterations of the loop that lies along the vectors. Rows are those of the other parallel loops.

    `form` names a rewrite, or else a set of stock flags, which has no other field.
    """

    form: str
    along: str = ""  # n or m for a contraction's columns or rows, k for its reduction, c for channels
    vector_rows: int = 0
    vector_columns: int = 0  # also the width of a panel
    unroll: int = 1
    workgroup_rows: int = 0
    workgroup_columns: int = 0
    cache_rows: int = 0  # 0: not tiled
    cache_depth: int = 0  # 0: not tiled
    slices: int = 0
    prefetch: bool = False
    precision: str = ""  # that the products are rounded to; "" for the model's own

    @property
    def layout(self) -> str:
        return self.form

    def knobs(self) -> Knobs:
        return {name: value for name, value in asdict(self).items() if value} if self.along else {"form": self.form}

    def with_sizes(self, text: str) -> Self:
        if not (found := _SIZES.search(text)):
            return self
        sizes: Knobs = {name: int(size) for name, size in found.groupdict("0").items()}
        edited = replace(self, **sizes, prefetch="prefetch" in text.split())
        return edited if edited.slices == self.slices and edited._whole_tiles() >= self._whole_tiles() else self

    def _whole_tiles(self) -> set[str]:
        """Returns the sizes of a contraction that are multiples of its register tile. Its code relies on that."""
        tiles = {"workgroup_rows": self.vector_rows, "cache_rows": self.vector_rows}
        tiles["workgroup_columns"] = self.vector_columns
        return {name for name, tile in tiles.items() if self.along in ("n", "m") and getattr(self, name) % tile == 0}

    def __str__(self) -> str:
        if not self.along:
            return self.form
        tile = f"{self.along}:{self.vector_rows}x{self.vector_columns}x{self.unroll}"
        words = [self.form, tile, f"wg={self.workgroup_rows}x{self.workgroup_columns}"]
        optional = {"mc": self.cache_rows, "kc": self.cache_depth, "slices": self.slices}
        words += [f"{name}={value}" for name, value in optional.items() if value]
        if self.prefetch:
            words.append("prefetch")
        if self.precision and not self.form.endswith(self.precision):
            words.append(self.precision)
        return " ".join(words)

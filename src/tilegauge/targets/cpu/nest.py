"""The loops that a form leaves to be tiled, and the part that each plays in the register tile."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilegauge.ir.loops import Loops, Operand
from tilegauge.targets.recast import LANE, slides


@dataclass(frozen=True)
class Nest:
    loops: Loops
    along: str  # lies along the vectors

    @property
    def row_loops(self) -> tuple[str, ...]:
        """Innermost first. The first lies across the registers: best, one whose rows all reuse the same vectors."""
        others = [loop for loop in reversed(self.loops.parallel) if loop != self.along]
        wide, tall = self.wide.loops, self.tall.loops
        if self.along == LANE:
            # The shorter side goes first, so that the longer one is read from memory only once.
            return tuple(sorted(others, key=lambda loop: (loop in wide and loop in tall, self.loops.extents[loop])))
        return tuple(sorted(others, key=lambda loop: (loop in wide, loop in tall)))

    @property
    def across(self) -> str | None:
        return next(iter(self.row_loops), None)

    @property
    def wide_is_lhs(self) -> bool:
        return self.along not in self.loops.rhs.loops

    @property
    def wide(self) -> Operand:
        """The operand that is read in vectors."""
        return self.loops.lhs if self.wide_is_lhs else self.loops.rhs

    @property
    def tall(self) -> Operand:
        """The other one: its elements are broadcast, unless it lies along the vectors too."""
        return self.loops.rhs if self.wide_is_lhs else self.loops.lhs

    @property
    def elementwise(self) -> bool:
        return self.along in self.tall.loops

    @property
    def reuses_vectors(self) -> bool:
        return self.across is not None and self.across not in self.wide.loops

    @property
    def tall_lies_across(self) -> bool:
        """As a transposed left operand does: its rows lie side by side, and the steps of a sum far apart."""
        return not self.loops.windowed and self.across is not None and self.tall.contiguous_along(self.across)

    @property
    def columns(self) -> int:
        return self.loops.extents[self.along]

    @property
    def rows(self) -> int:
        return self.loops.size(self.row_loops)

    @property
    def run(self) -> int:
        """The number of rows in a row, which register tiles must cover between them."""
        return self.loops.extents[self.across] if self.across else 1

    @property
    def unrolled(self) -> str | None:
        """The innermost summed loop that indexes no sliding window."""
        operands = (self.loops.lhs, self.loops.rhs)
        return next(
            (loop for loop in reversed(self.loops.reductions) if not any(slides(o, loop) for o in operands)), None
        )

    def workgroup(self, rows: int, columns: int) -> dict[str, int]:
        """Spreads a count of rows over the row loops, from the innermost out."""
        tiles = {self.along: columns}
        for loop in self.row_loops:
            tiles[loop] = max(1, min(rows, self.loops.extents[loop]))
            rows //= self.loops.extents[loop]
        return tiles

    def workgroups(self, rows: int, columns: int) -> int:
        return math.prod(-(-self.loops.extents[loop] // tile) for loop, tile in self.workgroup(rows, columns).items())

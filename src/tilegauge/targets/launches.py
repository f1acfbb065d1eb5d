"""Has each kernel launched many times in one call, where a launch would otherwise take as long as the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilegauge.compiler.build import Build
from tilegauge.ir.program import Program
from tilegauge.targets.space import Config, Knobs, Space

_MOST = 100
# What a fast card does in about two milliseconds, next to which a call's tens of microseconds are small.
_ENOUGH_FLOPS = 200e9
_ENOUGH_BYTES = 2e9


def launches_for(program: Program, speed: float = 1.0) -> int:
    """`speed` is the device's, as a share of a fast card's."""
    share = max((program.flops or 0) / _ENOUGH_FLOPS, program.size_bytes / _ENOUGH_BYTES)
    return max(1, min(_MOST, int(speed / share)))


@dataclass(frozen=True)
class Launched:
    """A space whose builds repeat their kernels. Ours start each sum from zero, so the answer stays the same."""

    space: Space
    launches: int

    def stock(self) -> Sequence[Any]:
        return self.space.stock()

    def seeds(self) -> Sequence[Any]:
        return self.space.seeds()

    def neighbours(self, config: Any) -> Sequence[Any]:
        return self.space.neighbours(config)

    def build(self, config: Any) -> Build:
        return replace(self.space.build(config), launches=self.launches)

    def restore(self, knobs: Knobs) -> Config:
        return self.space.restore(knobs)

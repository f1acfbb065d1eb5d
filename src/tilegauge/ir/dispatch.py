"""A dispatch as the compiler has formed it: its ops, their loops, and the tiles that it chose for them."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilegauge.ir.loops import Loops
from tilegauge.ir.types import Shape


@dataclass(frozen=True)
class Pattern:
    """What a spec can see of an op."""

    name: str
    maps: str  # of a linalg.generic
    operand_types: tuple[str, ...]
    body: tuple[tuple[str, int], ...]  # of a linalg.generic: how many ops of each name


@dataclass(frozen=True)
class DispatchOp:
    pattern: Pattern
    extents: Shape  # empty for an op that is not a nest of loops
    parallel: tuple[bool, ...]
    fastest: tuple[int, ...]  # the loops along which some operand lies in memory, the result's first
    slides: bool  # it reads a window that moves with its result
    element_bytes: int
    lowering_config: str | None
    levels: Mapping[str, tuple[int, ...]]  # that configuration's tile sizes, on the CPU
    product: Loops | None  # if it is a contraction
    step: str | None = None  # the name by which a spec entry knows it


@dataclass(frozen=True)
class Dispatch:
    name: str  # as in a profile
    ops: tuple[DispatchOp, ...]
    root: int | None  # the op whose loops are shared out among workgroups
    translation_info: str
    step: str | None  # the spec entry that configured it
    is_ours: bool = False  # a rewrite wrote its code, so it lists no ops and takes no schedule

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(op.pattern for op in self.ops)

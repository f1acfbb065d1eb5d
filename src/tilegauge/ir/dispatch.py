"""A model's kernel as the compiler has formed it: its ops, their loops, and the tiles that it chose for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilegauge.core.digest import digest
from tilegauge.ir.loops import Loops


@dataclass(frozen=True)
class Pattern:
    """What a spec can see of an op."""

    name: str
    maps: str  # of a linalg.generic
    operand_types: tuple[str, ...]
    body: tuple[tuple[str, int], ...]  # of a linalg.generic: how many ops of each name

    @property
    def gathers(self) -> bool:
        return "tensor.extract" in dict(self.body)


@dataclass(frozen=True)
class DispatchOp:
    pattern: Pattern
    extents: tuple[int | None, ...]  # None where it is dynamic; empty for an op that is not a nest of loops
    parallel: tuple[bool, ...]
    fastest: tuple[int, ...]  # the loops along which some operand lies in memory, the result's first
    slides: bool  # it reads a window that moves with its result
    element_bytes: int
    lowering_config: str | None
    levels: Mapping[str, tuple[int, ...]]  # that configuration's tile sizes
    product: Loops | None  # if it multiplies and accumulates; a dynamic extent is negative


@dataclass(frozen=True)
class Dispatch:
    name: str  # as in a profile
    ops: tuple[DispatchOp, ...]
    root: int | None  # the op whose loops are shared out among workgroups
    translation_info: str
    step: str | None  # the rule that configured it

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(op.pattern for op in self.ops)

    @property
    def identity(self) -> str:
        """Kernels that share it are one to a spec, and are tuned once."""
        return digest(repr(self.patterns))

    @property
    def kin(self) -> str:
        """Shared by kernels whose root ops differ only in size."""
        root = self.ops[self.root or 0]
        return digest(root.pattern.name, root.pattern.maps, root.parallel, root.element_bytes, root.pattern.gathers)

    def follows(self, step: str, lowering_config: str) -> bool:
        return self.step == step and self.root is not None and self.ops[self.root].lowering_config == lowering_config

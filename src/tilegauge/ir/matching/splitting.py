"""Splits a loop that stands for several axes, such as a batch and its heads, which importers join for a matmul.

A mask or a transposition may treat those axes differently, and then the joined loop has no one stride through it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis, Operand
from tilegauge.ir.matching.reads import RESHAPES, shape_of
from tilegauge.ir.ops import Value
from tilegauge.ir.sizes import Size, known_multiple, typical

Splits = Mapping[str, Mapping[str, Size]]  # for a loop, its parts with their extents, the outermost first


def splits_of(operands: Sequence[tuple[Operand, Value]]) -> Splits:
    """The last operand is the op's result. Only its outer loops are split, which no vector lies along."""
    result = operands[-1][0]
    innermost = {operand.loops[-1] for operand, _ in operands if operand.loops}
    extents = {loop: axis.extent for loop, axis in zip(result.loops, result.axes, strict=True) if loop not in innermost}
    cuts: dict[str, set[Size]] = defaultdict(set)
    for operand, value in operands:
        access = Access.of(operand)
        for shape in _later_shapes(value) if value == operands[-1][1] else _earlier_shapes(value):
            for loop, extent in extents.items():
                stride = access.stride(loop)
                within = (d for d in row_major(shape) if typical(stride) < typical(d) < typical(stride * extent))
                cuts[loop] |= {d // stride for d in within if known_multiple(d, stride)}
    splits = {}
    for loop, own in cuts.items():
        steps = list(pairwise([extents[loop], *sorted(own, key=typical, reverse=True), 1]))
        if own and all(known_multiple(outer, inner) for outer, inner in steps):
            splits[loop] = {f"{loop}_{at}": outer // inner for at, (outer, inner) in enumerate(steps)}
    return splits


def _earlier_shapes(value: Value) -> Iterator[tuple[Size, ...]]:
    """A transposition of the last two axes, as of an attention's keys, leaves the others where they are."""
    while (op := value.producer) and op.operands and op.operands[0].type.tensor:
        outer = op.integers("permutation")[:-2]
        if op.name not in RESHAPES and not (op.name == "linalg.transpose" and outer == tuple(range(len(outer)))):
            return
        yield shape_of(value := op.operands[0])


def _later_shapes(value: Value) -> Iterator[tuple[Size, ...]]:
    while len(users := value.users) == 1 and users[0].name in RESHAPES and users[0].results[0].type.tensor:
        yield shape_of(value := users[0].results[0])


def split_extents(extents: Iterable[tuple[str, Size]], splits: Splits) -> dict[str, Size]:
    return {part: size for loop, extent in extents for part, size in splits.get(loop, {loop: extent}).items()}


def split_operand(operand: Operand, splits: Splits) -> Operand:
    """The operand must have no window."""
    extents = split_extents(zip(operand.loops, operand.type.shape, strict=True), splits)
    return replace(operand, axes=tuple(Axis(extent, ((loop, 1),), holds_all=True) for loop, extent in extents.items()))

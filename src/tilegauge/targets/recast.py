"""Other loops that give the same product, on any target: wider sums, copied windows, and sums cut into parts."""

from dataclasses import replace

from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.types import F32, DType

LANE = "lane"
SLICE = "slice"


def accumulator(loops: Loops) -> DType:
    """CPUs have no fast arithmetic on 16-bit floats. Summing in f32 is both quicker and closer to the true answer."""
    dtype = loops.result.dtype
    return F32 if dtype.is_float and dtype.size_bytes < F32.size_bytes else dtype


def with_windows_copied(loops: Loops) -> Loops:
    """im2col: the left operand gets an axis for each of its loops. Its innermost stays the one nearest in memory."""
    parallel = [loop for loop in loops.parallel if loop in loops.lhs.loops]
    shared = [loop for loop in parallel if loop in loops.rhs.loops]
    own = [loop for loop in parallel if loop not in shared]
    if loops.parallel and (last := loops.parallel[-1]) in dict(loops.lhs.axes[-1].terms):
        order = [*(loop for loop in parallel if loop != last and not slides(loops.lhs, loop)), *loops.reductions]
        order += [loop for loop in parallel if loop not in order]
    else:
        order = [*shared, *own, *loops.reductions]
    return replace(loops, lhs=Operand.over(loops.lhs.dtype, loops.extents, order))


def slides(operand: Operand, loop: str) -> bool:
    return all(axis.loop != loop for axis in operand.axes)


def with_sum_split(loops: Loops, parts: int, lanes: bool) -> Loops:
    """The one summed loop becomes two, of which the new one is parallel and has `parts` iterations.

    It is the inner of the two for `lanes`, and otherwise the outer. Terms left over are not in these loops.
    """
    (summed,) = loops.reductions
    new = LANE if lanes else SLICE
    parallel = [*loops.parallel, new] if lanes else [new, *loops.parallel]
    sizes = {**loops.extents, new: parts, summed: loops.depth // parts}
    halves = [summed, new] if lanes else [new, summed]

    def split(operand: Operand) -> Operand:
        order = [part for loop in operand.loops for part in (halves if loop == summed else [loop])]
        return Operand.over(operand.dtype, sizes, order)

    extents = {loop: sizes[loop] for loop in (*parallel, summed)}
    return Loops(extents, split(loops.lhs), split(loops.rhs), Operand.over(accumulator(loops), sizes, parallel))

"""The loops of a multiply-accumulate op: all that ops and targets know of each other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tilegauge.ir.ops import Op
from tilegauge.ir.sizes import Size, known_le, product
from tilegauge.ir.types import DTYPES, F32, DType, TensorType


@dataclass(frozen=True)
class Axis:
    """One dimension of an operand. Its index is the sum of `loop * step` over `terms`, less `pad`."""

    extent: Size
    terms: tuple[tuple[str, int], ...]
    pad: int = 0  # zeros on each side, not counted in `extent`
    spread: int = 1  # how far apart the elements lie, with zeros between, as under a transposed convolution
    holds_all: bool = field(default=False, compare=False)  # no loop reads past its end, whatever the open sizes

    def reach(self, extents: Mapping[str, Size]) -> Size:
        """Returns how much of the padded axis the loops cover. A stride may leave its end unread."""
        return 1 + sum(step * (extents[loop] - 1) for loop, step in self.terms)

    def reads_padding(self, extents: Mapping[str, Size]) -> bool:
        """Says whether the loops may read outside the axis, on either side."""
        return bool(self.pad) or not (self.holds_all or known_le(self.reach(extents), self.extent))

    @property
    def loop(self) -> str | None:
        """The loop that is this axis' index, unless the axis is a sliding window."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.pad else None


@dataclass(frozen=True)
class Operand:
    dtype: DType
    axes: tuple[Axis, ...]

    @classmethod
    def over(cls, dtype: DType, extents: Mapping[str, Size], loops: Iterable[str]) -> Operand:
        """Returns an operand with one axis for each of `loops`."""
        return cls(dtype, tuple(Axis(extents[loop], ((loop, 1),)) for loop in loops))

    @property
    def type(self) -> TensorType:
        return TensorType(tuple(axis.extent for axis in self.axes), self.dtype)

    @property
    def loops(self) -> tuple[str, ...]:
        return tuple(loop for axis in self.axes for loop, _ in axis.terms)

    @property
    def windowed(self) -> bool:
        return any(axis.loop is None for axis in self.axes)

    @property
    def spread(self) -> int:
        """How many positions there are for each element. All but one hold an inserted zero."""
        return math.prod(axis.spread for axis in self.axes)

    def with_padding_applied(self) -> Operand:
        return replace(self, axes=tuple(Axis(axis.extent + 2 * axis.pad, axis.terms) for axis in self.axes))


@dataclass(frozen=True)
class Quantization:
    """How a generated op reads and writes bytes. Its weights are always signed."""

    is_signed: bool  # the left operand, and a requantized result
    zero_point: int
    weight_zero_point: int
    result_zero_point: int
    scales: Operand | None  # of a result that is requantized: one for each channel


@dataclass(frozen=True)
class Loops:
    """`result = epilogue(sum(lhs * rhs))`, summed over the loops that do not index the result."""

    extents: Mapping[str, Size]  # outermost first
    lhs: Operand
    rhs: Operand
    result: Operand
    bias: Operand | None = None
    epilogue: tuple[str, ...] = ()
    quantization: Quantization | None = None

    @property
    def parallel(self) -> tuple[str, ...]:
        return self.result.loops

    @property
    def reductions(self) -> tuple[str, ...]:
        return tuple(loop for loop in self.extents if loop not in self.parallel)

    @property
    def windowed(self) -> bool:
        return self.lhs.windowed or self.rhs.windowed

    @property
    def depth(self) -> Size:
        """The number of products summed into each element of the result."""
        return self.size(self.reductions)

    @property
    def flops(self) -> Size:
        return 2 * self.size(self.extents)

    @property
    def accumulator(self) -> DType:
        """The type to add up in. For 16-bit floats, f32 is both quicker and closer to the true answer."""
        dtype = self.result.dtype
        return F32 if dtype.is_float and dtype.size_bytes < F32.size_bytes else dtype

    def size(self, loops: Iterable[str]) -> Size:
        return product(self.extents[loop] for loop in loops)

    def simplified(self) -> Loops:
        """Returns the same work on the same memory, with loops of one iteration dropped and neighbours merged.

        A 1x1 convolution comes out as a matmul, and a matmul with one column as a matrix-vector product.
        """
        units = {loop for loop, extent in self.extents.items() if extent == 1}
        for axis in (*self.lhs.axes, *self.rhs.axes):
            rest = [(loop, step) for loop, step in axis.terms if loop not in units]
            covered = axis.reach(self.extents) == axis.extent + 2 * axis.pad
            if len(rest) <= 1 and all(step == 1 for _, step in rest) and not covered:
                # Without its unit loops this axis would pass for a plain one, yet be longer than its loop.
                units -= {loop for loop, _ in axis.terms}
        loops = self.without(units)
        while pair := next((pair for pair in pairwise(loops.extents) if loops._can_merge(*pair)), None):
            outer, inner = pair
            loops = replace(loops, extents={**loops.extents, inner: loops.size(pair)}).without({outer})
        return loops

    def _can_merge(self, outer: str, inner: str) -> bool:
        operands = [self.lhs, self.rhs, self.result, *([self.bias] if self.bias else [])]
        involved = [operand for operand in operands if {outer, inner} & set(operand.loops)]
        return all((outer, inner) in pairwise(axis.loop for axis in operand.axes) for operand in involved)

    def without(self, dropped: set[str]) -> Loops:
        def strip(operand: Operand) -> Operand:
            axes = []
            for axis in operand.axes:
                if axis.loop is not None:
                    if axis.loop not in dropped:
                        axes.append(replace(axis, extent=self.extents[axis.loop]))
                    continue
                window = replace(axis, terms=tuple(term for term in axis.terms if term[0] not in dropped))
                if window.terms:
                    axes.append(window)
            return replace(operand, axes=tuple(axes))

        extents = {loop: extent for loop, extent in self.extents.items() if loop not in dropped}
        lhs, rhs, result = map(strip, (self.lhs, self.rhs, self.result))
        return Loops(extents, lhs, rhs, result, self.bias and strip(self.bias), self.epilogue)


def is_contraction(op: Op) -> bool:
    """Says whether a linalg op multiplies two operands and accumulates the products."""
    return len(op.indexing_maps) == 3 and bool(op.reductions) and any(op.walk("arith.mulf", "arith.muli"))


def read_loops(op: Op) -> Loops | None:
    """Returns the loops over a linalg op's first two inputs, if the shapes are known and the loops walk forwards."""
    operands = []
    pairs = list(zip(op.operands, op.indexing_maps, strict=True))
    for value, map in (*pairs[:2], pairs[-1]):
        type, indices = value.type.tensor, [index for index in map.indices if index and not index.constant]
        if not type or type.elements == 0 or type.dtype.name not in DTYPES or len(indices) < len(map.indices):
            return None
        if any(step < 1 for index in indices for _, step in index.terms):
            return None
        terms = [tuple((f"d{loop}", step) for loop, step in index.terms) for index in indices]
        operands.append(
            Operand(type.dtype, tuple(Axis(*axis, holds_all=True) for axis in zip(type.shape, terms, strict=True)))
        )
    lhs, rhs, result = operands
    extents = {
        f"d{loop}": extent for loop, extent in enumerate(op.traced_extents) if extent is not None and extent != 0
    }
    return Loops(extents, lhs, rhs, result) if len(extents) == len(op.traced_extents) else None


def read_contraction(op: Op) -> Loops | None:
    """Returns the loops of a contraction of static shape, each of whose axes follows some loop."""
    loops = read_loops(op) if is_contraction(op) else None
    axes = (*loops.lhs.axes, *loops.rhs.axes, *loops.result.axes) if loops else ()
    return loops if all(axis.terms for axis in axes) else None


def dilution(op: Op) -> int:
    """Returns how many times its own work a contraction does, where zeros were put between its input's elements.

    Importers write a transposed convolution that way. For any other op it is 1.
    """
    spread = op.operands[0].producer if op.name.startswith("linalg.") and op.operands else None
    if not spread or spread.name != "tensor.insert_slice" or not is_contraction(op):
        return 1
    return max(1, math.prod(spread.integers("static_strides")))

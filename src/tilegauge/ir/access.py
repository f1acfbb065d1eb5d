"""How a nest of loops walks through memory, and how that changes behind a transposition, a slice or a broadcast."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilegauge.ir.loops import Operand
from tilegauge.ir.ops import AffineMap
from tilegauge.ir.sizes import Size, is_never_negative, is_open, known_le, known_multiple, product


def row_major(shape: Sequence[Size]) -> list[Size]:
    """Returns the distance in elements between neighbours along each axis."""
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


@dataclass(frozen=True)
class Access:
    """The element at `offset`, plus each loop's counter times its stride. A loop that is not listed stays put."""

    strides: Mapping[str, Size]
    offset: Size = 0

    @classmethod
    def of(cls, operand: Operand) -> Access:
        """Returns the access to an operand that lies in row-major order, without its padding."""
        strides: dict[str, Size] = {}
        for axis, distance in zip(operand.axes, row_major(operand.type.shape), strict=True):
            for loop, step in axis.terms:
                strides[loop] = strides.get(loop, 0) + step * distance
        return cls(strides)

    @classmethod
    def dense(cls, extents: Mapping[str, Size]) -> Access:
        """Returns the access to a buffer that has one axis for each loop, in the order given."""
        return cls(dict(zip(extents, row_major(list(extents.values())), strict=True)))

    def stride(self, loop: str) -> Size:
        return self.strides.get(loop, 0)

    def moves(self, loop: str) -> bool:
        """Says whether the loop may move through the buffer."""
        return self.stride(loop) != 0

    def is_unbroken(self, loop: str) -> bool:
        """Says whether the loop is known to stay put, or to take one element after another."""
        return self.stride(loop) in (0, 1)

    def runs(self, extents: Mapping[str, Size]) -> list[tuple[Size, Size]]:
        """Returns the extent and stride of each stretch of neighbouring loops that walks like one, outermost first."""
        return _runs((extent, self.stride(loop)) for loop, extent in extents.items())

    def through(self, extents: Mapping[str, Size], shape: Sequence[Size], view: View) -> Access | None:
        """Follows an access to a tensor of `shape` into the memory of which that tensor is a view.

        It gives None where a loop would not keep one stride there, as when it crosses two axes that lie apart.
        """
        runs = _runs(zip(shape, view.strides, strict=True))
        moving = {
            loop: stride for loop, stride in self.strides.items() if stride != 0 and not known_le(extents[loop], 1)
        }
        strides: dict[str, Size] = {}
        offset = view.offset
        for (size, stride), distance in zip(runs, row_major([size for size, _ in runs]), strict=True):
            steps = {loop: own // distance for loop, own in moving.items() if known_multiple(own, distance)}
            steps = {
                loop: step for loop, step in steps.items() if not (known_multiple(step, size) or known_le(size, step))
            }
            first = _digit(self.offset, distance, size)
            reach = sum(step * (extents[loop] - 1) for loop, step in steps.items())
            if first is None or not _is_below(first + reach, size):
                return None
            strides |= {loop: step * stride for loop, step in steps.items()}
            offset += first * stride
        if strides.keys() != moving.keys():
            return None
        return Access({loop: stride for loop, stride in strides.items() if stride != 0}, offset)


@dataclass(frozen=True)
class View:
    """Where the elements of a tensor lie in another: the stride there of each of its axes, and the first's offset."""

    strides: Sequence[Size]
    offset: Size = 0

    @classmethod
    def of(cls, map: AffineMap, shape: Sequence[Size]) -> View | None:
        """Returns where an op's loops find their elements in an operand of `shape`, unless its map is not linear."""
        strides: list[Size] = [0] * map.loop_count
        offset: Size = 0
        for index, distance in zip(map.indices, row_major(shape), strict=True):
            if index is None or any(step < 0 for _, step in index.terms):
                return None
            offset += index.constant * distance
            for loop, step in index.terms:
                strides[loop] += step * distance
        return cls(strides, offset)


def _is_below(number: Size, size: Size) -> bool:
    """A tensor with a size of 0 is never read, so that value does not count."""
    return is_never_negative(size - number - 1, floor=1)


def _digit(offset: Size, distance: Size, size: Size) -> Size | None:
    """Returns an element's index along one axis, unless open sizes make that hard to tell."""
    if not is_open(offset, distance, size):
        return offset // distance % size
    if _is_below(offset, distance) or known_multiple(offset, distance * size):
        return 0
    return offset // distance if known_multiple(offset, distance) and _is_below(offset // distance, size) else None


def _runs(axes: Iterable[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    runs: list[tuple[Size, Size]] = []
    for extent, stride in axes:
        if extent == 1:
            continue
        if runs and runs[-1][1] == extent * stride:
            extent *= runs.pop()[0]
        runs.append((extent, stride))
    return runs

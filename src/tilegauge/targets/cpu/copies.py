"""The copies that come before a contraction: an image with its padding, or an operand in another type."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, least, most, product, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length, Vector
from tilegauge.targets.cpu.finisher import Finisher, epilogue_values
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.sharing import share, vectors_of_piece
from tilegauge.targets.cpu.target import Cpu

COPY_CYCLES = 8  # for a vector that is in no cache of the core's own


def with_padding_applied(match: Match) -> Match:
    """Returns the match as it is on the image that `padded_image` makes."""
    loops = match.loops
    if not any(axis.reads_padding(loops.extents) for axis in loops.lhs.axes):
        return match
    # The reach of a stride without any window may be negative.
    axes = tuple(Axis(most(axis.reach(loops.extents), 0), axis.terms) for axis in loops.lhs.axes)
    image = replace(loops.lhs, axes=axes)
    return replace(match, loops=replace(loops, lhs=image), lhs=replace(match.lhs, access=Access.of(image)))


def recoded(fn: Function, cpu: Cpu, operand: Value, recoding: Recoding) -> Value:
    """Returns the operand with its elements in another type."""
    if not recoding.is_needed:
        return operand
    count, lanes = operand.type.elements, cpu.vector_bytes // recoding.stored.size_bytes
    _, each = share(cpu, count, COPY_CYCLES / lanes, lanes)
    code = Executable([operand.type], [replace(operand.type, dtype=recoding.stored)], ceil_div(count, each))
    first = code.workgroup * each

    def copy(at: Index, count: Length) -> None:
        vector = recoding.apply(code, code.load(code.inputs[0], first + at, lanes, count))
        code.store(vector, code.outputs[0], first + at, count)

    code.piece(first, count, each, lambda length: code.in_vectors(length, lanes, copy))
    return fn.dispatch(f"recode_{operand.type.name}", code, [operand])[0]


def padded_image(
    fn: Function, cpu: Cpu, match: Match, arguments: Sequence[Value], target: DType | None = None
) -> Value:
    """Copies the image into its padding, a row of its last spatial axis at a time. `target` is a type to recode to."""
    image = arguments[match.lhs.argument]
    recoding = Recoding.of(match.lhs, target) if target else Recoding(image.type.dtype, image.type.dtype)
    if with_padding_applied(match) is match:
        return recoded(fn, cpu, image, recoding)
    dtype = recoding.stored if target else image.type.dtype
    lanes = cpu.vector_bytes // dtype.size_bytes
    padding = Padding(cpu, match, lanes)
    if dtype.is_float and not target and padding.ends:
        return fn.reshape(fn.between(image, *padding.ends, match.outside or f"0.0 : {dtype}"), padding.type.shape)
    zero_point = match.lhs.encoding.zero_point if match.lhs.encoding and not match.outside else 0
    up_to_zero_point = replace(match, epilogue=match.epilogue[:zero_point])
    operands = [image, *epilogue_values(up_to_zero_point, arguments)]
    code = Executable([value.type for value in operands], [replace(padding.type, dtype=dtype)], padding.workgroups)
    if zero_point:
        outside = Finisher(code, up_to_zero_point, "").parameter(zero_point, lanes, lambda _: 0, lanes)
        outside = code.convert(outside, match.lhs.dtype)
    else:
        outside = code.constant(match.outside or ("0.0" if match.lhs.dtype.is_float else "0"), lanes, match.lhs.dtype)
    with padding.rows(code) as row:
        padding.write_row(code, row, outside, partial(recoding.apply, code) if target else lambda same: same)
    return fn.dispatch(f"pad_{padding.type.name}", code, operands)[0]


class Padding:
    """Shares out the rows of a padded image. A workgroup takes several, or a piece of a long one, as a sound's is."""

    def __init__(self, cpu: Cpu, match: Match, lanes: int, vector_cycles: float = COPY_CYCLES) -> None:
        self._image, self.type = match.loops.lhs, with_padding_applied(match).loops.lhs.type
        self._last = last = max(at for at, axis in enumerate(self._image.axes) if axis.loop is None)
        self._rows, self._length = product(self.type.shape[:last]), product(self.type.shape[last:])
        self.image_rows = product(self.type.shape[1:last])
        _, self._span = share(cpu, self.type.elements, vector_cycles / lanes, lanes)
        self._each = max(1, math.ceil(self._span / max(1, typical(self._length))))
        self._pieces = ceil_div(self._length, self._span)
        self.workgroups = ceil_div(self._rows, self._each) * self._pieces

    @property
    def ends(self) -> tuple[int, int] | None:
        """The elements before the image and after it, if it lies in one piece between fixed numbers of them."""
        image = self._image.type
        before = self._image.axes[self._last].pad * row_major(image.shape)[self._last]
        after = self.type.elements - image.elements - before
        is_in_one_piece = self._rows == 1 == product(image.shape[: self._last])
        if is_in_one_piece and isinstance(before, int) and isinstance(after, int) and after >= 0:
            return before, after
        return None

    def rows(self, code: Executable) -> AbstractContextManager[Index]:
        """Opens the loop over a workgroup's rows."""
        first = code.workgroup // self._pieces * self._each
        return code.loop(first, code.least(first + self._each, self._rows))

    def first_element(self, code: Executable) -> Index:
        """Returns where a workgroup's piece of a row starts."""
        return code.workgroup % self._pieces * self._span

    def write_row(self, code: Executable, row: Index, outside: Vector, recode: Callable[[Vector], Vector]) -> None:
        """Copies from the dispatch's first operand to its first result, in vectors as long as `outside`."""
        axes, shape, last, length = self._image.axes, self.type.shape, self._last, self._length
        distances, lanes = row_major(self._image.type.shape), outside.lanes
        before = least(length, axes[last].pad * distances[last])
        copied = least(length - before, axes[last].extent * distances[last])
        source: Index = 0
        inside: bool | str = True
        for axis, extent, inner, distance in zip(axes, shape, row_major(shape[:last]), distances, strict=False):
            position = row // inner % extent - axis.pad
            inside = code.both(inside, code.below(position, axis.extent))
            source += position * distance
        target, piece = code.outputs[0].moved(row * length), (self.first_element(code), self._span)

        def fill(start: Size, count: Size) -> None:
            vectors_of_piece(code, count, *piece, lanes, partial(code.store, recode(outside), target.moved(start)))

        def copy(at: Index, count: Length) -> None:
            code.store(recode(code.load(code.inputs[0], source + at, lanes, count)), target, before + at, count)

        def image_row() -> None:
            fill(0, before)
            vectors_of_piece(code, copied, *piece, lanes, copy)
            fill(before + copied, length - before - copied)

        code.branch(inside, image_row, partial(fill, 0, length))

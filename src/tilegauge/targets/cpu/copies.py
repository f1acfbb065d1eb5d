"""The copies that come before a contraction: an image with its padding, an operand in another type or in panels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis, Loops
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, known_lt, least, most, product, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, count_of, most_of, offset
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
    padded, image = with_padding_applied(match).loops, arguments[match.lhs.argument]
    recoding = Recoding.of(match.lhs, target) if target else Recoding(image.type.dtype, image.type.dtype)
    if padded is match.loops:
        return recoded(fn, cpu, image, recoding)
    last = max(at for at, axis in enumerate(match.loops.lhs.axes) if axis.loop is None)
    rows, length = product(padded.lhs.type.shape[:last]), product(padded.lhs.type.shape[last:])
    dtype = recoding.stored if target else image.type.dtype
    lanes = cpu.vector_bytes // dtype.size_bytes
    # A workgroup takes whole rows, or a piece of one that is long, as a sound's is.
    _, span = share(cpu, rows * length, COPY_CYCLES / lanes, lanes)
    each, pieces = max(1, math.ceil(span / max(1, typical(length)))), ceil_div(length, span)
    zero_point = match.lhs.encoding.zero_point if match.lhs.encoding and not match.outside else 0
    up_to_zero_point = replace(match, epilogue=match.epilogue[:zero_point])
    operands = [image, *epilogue_values(up_to_zero_point, arguments)]
    result = replace(padded.lhs.type, dtype=dtype)
    code = Executable([value.type for value in operands], [result], ceil_div(rows, each) * pieces)
    if zero_point:
        outside = Finisher(code, up_to_zero_point, "").parameter(zero_point, lanes, lambda _: 0, lanes)
        outside = code.convert(outside, match.lhs.dtype)
    else:
        outside = code.constant(match.outside or ("0.0" if match.lhs.dtype.is_float else "0"), lanes, match.lhs.dtype)
    first, piece = code.workgroup // pieces * each, (code.workgroup % pieces * span, span)
    recode = partial(recoding.apply, code) if target else lambda same: same
    with code.loop(first, code.least(first + each, rows)) as row:
        _pad_row(code, match, padded, last, row, piece, outside, recode)
    return fn.dispatch(f"pad_{padded.lhs.type.name}", code, operands)[0]


def _pad_row(
    code: Executable,
    match: Match,
    padded: Loops,
    last: int,
    row: Index,
    piece: tuple[Index, int],
    outside: Vector,
    recode: Callable[[Vector], Vector],
) -> None:
    axes, shape, lanes = match.loops.lhs.axes, padded.lhs.type.shape, outside.lanes
    distances = row_major(match.loops.lhs.type.shape)
    length, pixel = product(shape[last:]), distances[last]
    before = least(length, axes[last].pad * pixel)
    copied = least(length - before, axes[last].extent * pixel)
    source: Index = 0
    inside: bool | str = True
    for axis, extent, inner, distance in zip(axes, shape, row_major(shape[:last]), distances, strict=False):
        position = row // inner % extent - axis.pad
        inside = code.both(inside, code.below(position, axis.extent))
        source += position * distance

    def fill(start: Size, count: Size) -> None:
        vector = recode(outside)
        place = row * length + start
        vectors_of_piece(code, count, *piece, lanes, lambda at, n: code.store(vector, code.outputs[0], place + at, n))

    def copy(at: Index, count: Length) -> None:
        vector = recode(code.load(code.inputs[0], source + at, lanes, count))
        code.store(vector, code.outputs[0], row * length + before + at, count)

    def image_row() -> None:
        fill(0, before)
        vectors_of_piece(code, copied, *piece, lanes, copy)
        fill(before + copied, length - before - copied)

    code.branch(inside, image_row, partial(fill, 0, length))


@dataclass(frozen=True)
class PanelCopy:
    """Lays columns of an operand out as a panel: one row of `width` elements for each step of the reduction."""

    code: Executable
    source: Buffer
    access: Access
    along: str
    depth: Mapping[str, Size]
    target: Buffer
    width: int
    lanes: int
    is_signed: bool = True

    def write(self, source: Index, target: Index, columns: Length, first: Index, steps: Size) -> None:
        """Copies `steps` rows from row `first` on. The last vector of each is filled up with zeros."""
        code, lanes, stride = self.code, self.lanes, self.access.stride(self.along)
        done: Size = 0
        if (
            not self.access.is_unbroken(self.along)
            and [stride for _, stride in self.access.runs(self.depth)] == [1]
            and not known_lt(steps, lanes)
        ):
            done = steps - steps % lanes

            def squares(column: Index, count: Length) -> None:
                with code.loop(0, done, lanes) as step:
                    start = source + column * stride + first + step
                    # Past the end of an open size the last column is repeated.
                    places = [code.least(lane, count_of(count) - 1) * stride for lane in range(most_of(count))]
                    rows = [code.load(self.source, start + place, lanes) for place in places]
                    rows += [code.zeros(lanes, self.source.dtype)] * (lanes - most_of(count))
                    for number, row in enumerate(_transposed(code, rows)):
                        code.store(self._widened(row), self.target, target + (step + number) * self.width + column)

            code.in_vectors(columns, lanes, squares)
        if done != steps:
            with code.loop(done, steps) as step:
                start = source + offset(self.access, self.depth, first + step)

                def copy(column: Index, count: Length) -> None:
                    vector = code.load(self.source, start + column * stride, lanes, count, stride)
                    code.store(self._widened(vector), self.target, target + step * self.width + column)

                code.in_vectors(columns, lanes, copy)

    def _widened(self, vector: Vector) -> Vector:
        return self.code.convert(vector, self.target.dtype, self.is_signed)


def _transposed(code: Executable, rows: list[Vector]) -> list[Vector]:
    """Interleaving the two halves of a square log2(n) times transposes it."""
    half = len(rows) // 2
    low = [lane + side for lane in range(half) for side in (0, len(rows))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [code.shuffle(rows[at], rows[at + half], lanes) for at in range(half) for lanes in (low, high)]
    return rows

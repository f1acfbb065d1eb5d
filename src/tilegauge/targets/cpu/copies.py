"""The copies that come before a contraction: an image with its padding, or an operand in another type."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access, row_major
from tilegauge.ir.loops import Axis, Loops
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

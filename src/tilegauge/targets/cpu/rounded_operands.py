"""The dispatches that round an operand. Each gives three tensors: the codes, their scales and their zero points."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, known_le, least, name_of, product, round_up, typical
from tilegauge.ir.types import F32, I32, DType, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, offset
from tilegauge.targets.cpu.copies import Padding
from tilegauge.targets.cpu.rounding import Steps, Symmetric
from tilegauge.targets.cpu.sharing import even_rows, share
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.precisions import BLOCK

_CACHED = 4096  # elements that are rounded together, and wait on the stack if they are rotated
_MOST_ROWS = 16
SLACK = 64  # elements after an image, which a group of K may reach into
RowSource: TypeAlias = Callable[[Index], tuple[Buffer, Index]]  # gives a row's floats, and its number in the results


def rounded_types(rounding: Symmetric, rows: Size, length: Size, zero_points: DType = I32) -> list[TensorType]:
    codes = TensorType((rows, length * rounding.bits // rounding.dtype.bits), rounding.dtype)
    return [codes, TensorType((rows,), F32), TensorType((rows,), zero_points)]


def _store_steps(code: Executable, rounding: Symmetric, steps: Steps, results: Sequence[Buffer], row: Index) -> None:
    code.store(steps.scale, results[1], row)
    code.store(rounding.zero_point(code, steps), results[2], row)


def measured_row(code: Executable, rounding: Symmetric, row: Buffer, length: Size, kept: Buffer | None) -> list[Vector]:
    """Returns the row's totals in one lane each. Its blocks go to `kept`, as they are to be rounded."""

    def add(at: Index, totals: Sequence[Vector], count: Length) -> list[Vector]:
        block = rounding.prepared(code, code.load(row, at, BLOCK, count))
        if kept:
            code.store(block, kept, at)
        return rounding.measured(code, totals, block)

    return rounding.reduced(code, code.fold_in_pieces(length, BLOCK, rounding.start(code), add))


@dataclass(frozen=True)
class RowRounder:
    """Rounds rows of `length` floats into `results`: their codes, their scales, and any zero points.

    From a row's totals to its factors is a long chain of steps. So as many rows as fit in the L1 cache are measured
    first, and take those steps together, in the lanes of a vector.
    """

    code: Executable
    rounding: Symmetric
    length: Size
    results: Sequence[Buffer]
    pitch: Size | None = None  # the distance between rows of codes, if it is not their length

    def write(self, first: Index, end: Index, source: RowSource) -> None:
        code, rounding, length = self.code, self.rounding, self.length
        fitting = min(_MOST_ROWS, max(1, _CACHED // max(1, typical(length))))
        together, is_kept = 1 << (fitting.bit_length() - 1), rounding.rotation and known_le(length, _CACHED)
        kept = code.stack_memory("rotated", _CACHED, F32) if is_kept and isinstance(length, int) else None
        starts = rounding.start(code)
        totals = [code.stack_memory(f"total_{at}", _MOST_ROWS, one.dtype) for at, one in enumerate(starts)]
        with code.loop(first, end, together) as start:
            stop = code.least(start + together, end)
            with code.loop(start, stop) as row:
                own = measured_row(code, rounding, source(row)[0], length, kept and kept.moved((row - start) * length))
                for total, memory in zip(own, totals, strict=True):
                    code.store(total, memory, row - start)
            steps = rounding.steps(code, [code.load(memory, 0, together) for memory in totals])
            vectors = [*rounding.factors(code, steps), steps.scale, rounding.zero_point(code, steps)]
            memories = [code.stack_memory(f"step_{at}", _MOST_ROWS, one.dtype) for at, one in enumerate(vectors)]
            for vector, memory in zip(vectors, memories, strict=True):
                code.store(vector, memory, 0)
            with code.loop(start, stop) as row:
                inverse, rounder, *stored = (code.load(memory, row - start, 1) for memory in memories)
                floats, number = source(row)
                for vector, result in zip(stored, self.results[1:], strict=False):
                    code.store(vector, result, number)
                if kept:
                    floats = kept.moved((row - start) * length)
                self._round(floats, bool(kept), (inverse, rounder), number)

    def _round(self, floats: Buffer, is_prepared: bool, factors: tuple[Vector, Vector], number: Index) -> None:
        code, rounding, pitch = self.code, self.rounding, self.length if self.pitch is None else self.pitch

        def store(at: Index, count: Length) -> None:
            block = code.load(floats, at, BLOCK, count)
            codes = rounding.codes(code, factors, block if is_prepared else rounding.prepared(code, block))
            place = (number * pitch + at) // (rounding.dtype.bits // rounding.bits)
            code.store(codes, self.results[0], place, None if count == BLOCK else count)

        code.in_vectors(self.length, BLOCK, store)


@dataclass(frozen=True)
class Matrix:
    """The rows that two sets of loops read from an operand."""

    access: Access
    rows: Mapping[str, Size]
    depth: Mapping[str, Size]

    @property
    def is_contiguous(self) -> bool:
        return [stride for _, stride in self.access.runs(self.depth)] in ([], [1])


def rounded_rows(
    fn: Function, cpu: Cpu, operand: Value, matrix: Matrix, rounding: Symmetric, has_blocks: bool = False
) -> list[Value]:
    """A row that does not lie in one piece is first copied. With blocks, the zero points are bytes like the codes."""
    rows, length = product(matrix.rows.values()), product(matrix.depth.values())
    span, spans = (BLOCK, length // BLOCK) if has_blocks else (length, 1)
    results = rounded_types(rounding, rows * spans, span, rounding.dtype if has_blocks else I32)
    workgroups, each = even_rows(rows, share(cpu, rows, rounding.cycles(cpu, length))[1], 1, cpu.threads)
    code = Executable([operand.type], results, workgroups)
    rounder, first = RowRounder(code, rounding, span, code.outputs[: len(results)]), code.workgroup * each
    end = code.least(first + each, rows)

    def in_place(row: Index) -> tuple[Buffer, Index]:
        return code.inputs[0].moved(offset(matrix.access, matrix.rows, row) + matrix.access.offset), row

    if matrix.is_contiguous and not has_blocks:
        rounder.write(first, end, in_place)
    else:
        with code.loop(first, end) as row:
            copy = _copied_row(code, matrix, in_place(row)[0])
            rounder.write(0, spans, lambda number: (copy.moved(number * span), row * spans + number))
    return fn.dispatch(f"round_{name_of([rows, length])}", code, [operand])[: len(results)]


def rounded_weights(
    fn: Function, cpu: Cpu, weights: Value, matrix: Matrix, rounding: Symmetric, has_blocks: bool = False
) -> list[Value]:
    """Returns those that a calibration has rounded for this layer, and otherwise rounds each to the nearest step."""
    return list(fn.rounded_weights or rounded_rows(fn, cpu, weights, matrix, rounding, has_blocks))


def _copied_row(code: Executable, matrix: Matrix, source: Buffer) -> Buffer:
    length = product(matrix.depth.values())
    copy = code.workgroup_memory("row", length, F32)
    with code.loop(0, length) as at:
        code.store(code.load(source, offset(matrix.access, matrix.depth, at), 1), copy, at)
    return copy


def _image_ranges(fn: Function, cpu: Cpu, images: Value, shape: Sequence[Size], rounding: Symmetric) -> list[Value]:
    """Measures each image in a few pieces, which may overlap. Returns the totals of each piece."""
    count, elements = shape[0], product(shape[1:])
    blocks = ceil_div(typical(count * elements), BLOCK)
    _, each = share(cpu, blocks, rounding.block_cycles(cpu))
    pieces = max(1, min(BLOCK, ceil_div(typical(elements), each * BLOCK)))
    length = least(round_up(ceil_div(elements, pieces), BLOCK), elements)
    code = Executable([images.type], [TensorType((count, pieces), I32)] * len(rounding.combiners), count * pieces)
    start = code.workgroup // pieces * elements + code.least(code.workgroup % pieces * length, elements - length)
    totals = measured_row(code, rounding, code.inputs[0].moved(start), length, None)
    for total, result in zip(totals, code.outputs, strict=True):
        code.store(total, result, code.workgroup)
    return fn.dispatch(f"range_{images.type.name}", code, [images])


def rounded_images(
    fn: Function, cpu: Cpu, match: Match, operand: Value, rounding: Symmetric, ranges: Sequence[Value]
) -> list[Value]:
    """Gives each image of a convolution one scale, and its padding. Without `ranges`, it measures the images first."""
    shape, padding = match.loops.lhs.type.shape, Padding(cpu, match, BLOCK, rounding.block_cycles(cpu))
    operands = [operand, *(ranges or _image_ranges(fn, cpu, operand, shape, rounding))]
    pieces = fixed(operands[1].type.shape[1])
    codes = TensorType((padding.type.elements + SLACK,), rounding.dtype)
    results = [codes, *rounded_types(rounding, shape[0], 1)[1:]]
    code = Executable([one.type for one in operands], results, padding.workgroups)

    def recode(factors: tuple[Vector, Vector], block: Vector) -> Vector:
        return rounding.codes(code, factors, rounding.prepared(code, block))

    with padding.rows(code) as row:
        image = row // padding.image_rows
        totals = [
            code.load(buffer, image * pieces, 1 << (pieces - 1).bit_length(), pieces) for buffer in code.inputs[1:]
        ]
        steps = rounding.steps(code, rounding.reduced(code, totals))
        is_first = code.both(code.below(row % padding.image_rows, 1), code.below(padding.first_element(code), 1))
        code.branch(is_first, partial(_store_steps, code, rounding, steps, code.outputs, image))
        padding.write_row(code, row, code.zeros(BLOCK, F32), partial(recode, rounding.factors(code, steps)))
    return fn.dispatch(f"round_{padding.type.name}", code, operands)

"""The dispatches that round an operand. Each gives three tensors: the codes, their scales and their zero points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, known_le, least, name_of, product, round_up, typical
from tilegauge.ir.types import F32, I32, DType, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, offset
from tilegauge.targets.cpu.copies import Padding
from tilegauge.targets.cpu.rounding import Steps, Symmetric
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.precisions import BLOCK

_LONGEST_KEPT = 4096  # elements of a rotated row that wait on the stack; a longer one is rotated twice
SLACK = 64  # elements after an image, which a group of K may reach into


def rounded_types(rounding: Symmetric, rows: Size, length: Size, zero_points: DType = I32) -> list[TensorType]:
    codes = TensorType((rows, length * rounding.bits // rounding.dtype.bits), rounding.dtype)
    return [codes, TensorType((rows,), F32), TensorType((rows,), zero_points)]


def _store_steps(code: Executable, rounding: Symmetric, steps: Steps, results: Sequence[Buffer], row: Index) -> None:
    code.store(steps.scale, results[1], row)
    code.store(rounding.zero_point(code, steps), results[2], row)


class RowRounder:
    """Rounds rows of `length` floats into `results`, which have the `rounded_types`."""

    def __init__(self, code: Executable, rounding: Symmetric, length: Size, results: Sequence[Buffer]) -> None:
        self._code, self._rounding, self._length, self._results = code, rounding, length, results
        is_kept = rounding.rotation and known_le(length, _LONGEST_KEPT) and isinstance(length, int)
        self._kept = code.stack_memory("rotated", typical(length), F32) if is_kept else None

    def _block(self, source: Buffer, at: Index, count: Length) -> Vector:
        return self._rounding.prepared(self._code, self._code.load(source, at, BLOCK, count))

    def measure(self, source: Buffer) -> list[Vector]:
        """Returns the totals of the row at the start of `source`, in one lane."""
        code, rounding = self._code, self._rounding

        def add(at: Index, totals: Sequence[Vector], count: Length) -> list[Vector]:
            block = self._block(source, at, count)
            if self._kept:
                code.store(block, self._kept, at)
            return rounding.measured(code, totals, block)

        return rounding.reduced(code, code.fold_in_pieces(self._length, BLOCK, rounding.start(code), add))

    def write(self, source: Buffer, row: Index) -> None:
        """Rounds the row at the start of `source`, and stores it under the number `row`."""
        code, rounding = self._code, self._rounding
        steps = rounding.steps(code, self.measure(source))
        _store_steps(code, rounding, steps, self._results, row)
        factors, in_element = rounding.factors(code, steps), rounding.dtype.bits // rounding.bits

        def store(at: Index, count: Length) -> None:
            block = code.load(self._kept, at, BLOCK) if self._kept else self._block(source, at, count)
            place = (row * self._length + at) // in_element
            code.store(rounding.codes(code, factors, block), self._results[0], place, None if count == BLOCK else count)

        code.in_vectors(self._length, BLOCK, store)


@dataclass(frozen=True)
class Matrix:
    """The rows that two sets of loops read from an operand."""

    access: Access
    rows: Mapping[str, Size]
    depth: Mapping[str, Size]
    padded_depth: Mapping[str, Size]  # the same loops, of which one may go on through zeros

    @property
    def is_contiguous(self) -> bool:
        return self.depth == self.padded_depth and [stride for _, stride in self.access.runs(self.depth)] in ([], [1])


def rounded_rows(
    fn: Function, cpu: Cpu, operand: Value, matrix: Matrix, rounding: Symmetric, has_blocks: bool = False
) -> list[Value]:
    """A row that does not lie in one piece is first copied. With blocks, the zero points are bytes like the codes."""
    rows, length = product(matrix.rows.values()), product(matrix.padded_depth.values())
    span, spans = (BLOCK, length // BLOCK) if has_blocks else (length, 1)
    results = rounded_types(rounding, rows * spans, span, rounding.dtype if has_blocks else I32)
    _, each = share(cpu, rows, rounding.cycles(cpu, length))
    code = Executable([operand.type], results, ceil_div(rows, each))
    rounder = RowRounder(code, rounding, span, code.outputs)
    with code.loop(code.workgroup * each, code.least(code.workgroup * each + each, rows)) as row:
        source = code.inputs[0].moved(offset(matrix.access, matrix.rows, row) + matrix.access.offset)
        if not matrix.is_contiguous:
            source = _copied_row(code, matrix, source)
        with code.loop(0, spans) as number:
            rounder.write(source.moved(number * span), row * spans + number)
    return fn.dispatch(f"round_{name_of([rows, length])}", code, [operand])[: len(results)]


def _copied_row(code: Executable, matrix: Matrix, source: Buffer) -> Buffer:
    length = product(matrix.padded_depth.values())
    copy = code.workgroup_memory("row", length, F32)
    if matrix.padded_depth != matrix.depth:
        code.fill(copy, length, code.zeros(1, F32))
    with code.loop(0, product(matrix.depth.values())) as at:
        element = code.load(source, offset(matrix.access, matrix.depth, at), 1)
        code.store(element, copy, offset(Access.dense(matrix.padded_depth), matrix.depth, at))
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
    totals = RowRounder(code, rounding, length, ()).measure(code.inputs[0].moved(start))
    for total, result in zip(totals, code.outputs, strict=True):
        code.store(total, result, code.workgroup)
    return fn.dispatch(f"range_{images.type.name}", code, [images])


def rounded_images(fn: Function, cpu: Cpu, match: Match, operand: Value, rounding: Symmetric) -> list[Value]:
    """Gives each image of a convolution one scale, and its padding."""
    shape, padding = match.loops.lhs.type.shape, Padding(cpu, match, BLOCK, rounding.block_cycles(cpu))
    operands = [operand, *_image_ranges(fn, cpu, operand, shape, rounding)]
    pieces = fixed(operands[1].type.shape[1])
    codes = TensorType((padding.type.elements + SLACK,), rounding.dtype)
    results = [codes, *rounded_types(rounding, shape[0], 1)[1:]]
    code = Executable([one.type for one in operands], results, padding.workgroups)

    def recode(factors: tuple[Vector, Vector], block: Vector) -> Vector:
        return rounding.codes(code, factors, rounding.prepared(code, block))

    with padding.rows(code) as row:
        image = row // padding.image_rows
        totals = [code.load(buffer, image * pieces, BLOCK, pieces) for buffer in code.inputs[1:]]
        steps = rounding.steps(code, rounding.reduced(code, totals))
        is_first = code.both(code.below(row % padding.image_rows, 1), code.below(padding.first_element(code), 1))
        code.branch(is_first, partial(_store_steps, code, rounding, steps, code.outputs, image))
        padding.write_row(code, row, code.zeros(BLOCK, F32), partial(recode, rounding.factors(code, steps)))
    return fn.dispatch(f"round_{padding.type.name}", code, operands)

"""A softmax, a norm or a row's extreme in one dispatch: a pass along the row for each reduction, then the result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.epilogue import Input, RowReduction, Step
from tilegauge.ir.executable import Executable, Index, Vector, offset
from tilegauge.ir.match import ROWS
from tilegauge.targets.cpu import functions
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import in_vectors, share
from tilegauge.targets.cpu.finisher import Finisher, Position, epilogue_values
from tilegauge.targets.cpu.microkernel import spans
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.tiling import Rated, even_tile

_VECTORS = 4  # of sums, so that an addition need not wait for the one before


class Rows(Rewrite):
    """A reduction takes `vector_columns` elements in one step."""

    name = "rows"

    @property
    def _shape(self) -> tuple[int, int]:
        loops = self.match.loops
        return loops.rhs.type.elements, loops.lhs.type.shape[-1]

    def seeds(self) -> list[Rated]:
        match = self.match
        inputs = [step for step in (match.lhs, *match.epilogue) if isinstance(step, Input)]
        if match.op != ROWS or any(step.access.stride(match.loops.parallel[-1]) > 1 for step in inputs):
            return []
        rows, columns = self._shape
        width = self.lanes * max(1, min(_VECTORS, columns // self.lanes))
        cycles = rows * columns / self.lanes * len(match.epilogue) / self.cpu.threads
        return [(cycles, CpuConfig(self.name, "k", 1, width, 1, share(rows, self.cpu), columns))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        rows = config.workgroup_rows
        moves = [replace(config, workgroup_rows=even_tile(self._shape[0], size, 1)) for size in (4 * rows, rows // 2)]
        return [*moves, replace(config, vector_columns=self.lanes * 2)]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, (rows, columns) = self.match, self._shape
        operands = [arguments[match.lhs.argument], *epilogue_values(match, arguments)]
        code, first, end = self.executable(operands, rows, config)
        with code.loop(first, end) as number:
            row = _Row(self, code, number)
            for position, step in enumerate(match.epilogue, 1):
                if isinstance(step, RowReduction):
                    row.reduce(position, step, config.vector_columns)
            in_vectors(code, columns if match.result_type.elements > rows else 1, self.lanes, row.finish)
        return fn.dispatch(f"rows_{rows}x{columns}", code, operands, rows * columns * len(match.epilogue))[0]


class _Row:
    def __init__(self, rewrite: Rows, code: Executable, number: Index) -> None:
        self._match, self._lanes, self._code, self._number = rewrite.match, rewrite.lanes, code, number
        *outer, (self._along, self._columns) = self._match.loops.extents.items()
        self._outer = dict(outer)
        self._finisher = Finisher(code, self._match, self._along)
        self._reduced: dict[int, Vector] = {}
        self._kept = 0  # the position of a value that waits in the result's row, such as a softmax's exponentials

    def _position(self, column: Index) -> Position:
        def position(access: Access) -> Index:
            return offset(access, self._outer, self._number) + column * access.stride(self._along)

        return position

    def _value(self, wanted: int, column: Index, count: int) -> Vector:
        position, access = self._position(column), self._match.lhs.access
        at, stride = position(access) + access.offset, access.stride(self._along)
        known = {**self._reduced, 0: self._code.load(self._code.inputs[0], at, self._lanes, count, stride)}
        if self._kept:
            known[self._kept] = self._finisher.load(position, self._lanes, count)
        return self._finisher.value(wanted, known, position, count)

    def reduce(self, position: int, step: RowReduction, width: int) -> None:
        code, lanes, epilogue, (term,) = self._code, self._lanes, self._match.epilogue, step.operands
        start = code.constant(step.attributes["start"], lanes, step.dtype)
        is_used_later = any(isinstance(later, Step) and term in later.operands for later in epilogue[position:])
        has_room = step.dtype == self._match.result_type.dtype and self._match.result.stride(self._along) > 0
        keeps, reduce = term > 0 and is_used_later and has_room, partial(functions.apply, code, step.name)

        def combine(column: Index, totals: Sequence[Vector], length: int = width) -> list[Vector]:
            totals = list(totals)
            for number, (first, count) in enumerate(spans(length, lanes)):
                value = self._value(term, column + first, count)
                if keeps:
                    self._finisher.store(value, self._position(column + first), count)
                if count < lanes:
                    value = code.shuffle(value, start, [*range(count), *range(lanes + count, 2 * lanes)])
                totals[number] = reduce(totals[number], value)
            return totals

        whole = self._columns - self._columns % width
        totals = code.fold((0, whole, width), [start] * (width // lanes), combine)
        self._reduced[position] = code.across(reduce, combine(whole, totals, self._columns % width))
        if keeps:
            self._kept = term

    def finish(self, column: Index, count: int) -> None:
        self._finisher.store(self._value(len(self._match.epilogue), column, count), self._position(column), count)

"""The passes of a softmax or a norm along a few rows at once, so that no step waits long for the one before."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tilegauge.ir.matching.epilogue import PASSED_ON, Epilogue, Input, RowReduction, Step, softmax_peak
from tilegauge.ir.matching.match import Match
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector
from tilegauge.targets.cpu import functions
from tilegauge.targets.cpu.finisher import Finisher, Position

Row: TypeAlias = Callable[[Index], Position]  # takes a column


class RowPasses:
    """One pass for each reduction, and one more for the result. `source` may be the finisher's own result."""

    def __init__(self, code: Executable, match: Match, finisher: Finisher, source: Buffer, lanes: int) -> None:
        self._code, self._match, self._finisher, self._source, self._lanes = code, match, finisher, source, lanes
        *_, (self._along, self._columns) = match.loops.extents.items()

    def write(self, rows: Sequence[Row], width: int) -> None:
        """A reduction takes `width` elements of each row in one step."""
        self._rows, self._reduced = rows, [dict[int, Vector]() for _ in rows]
        self._kept = 0  # the position of a value that waits in the result's row, such as a softmax's exponentials
        for position, step in enumerate(self._match.epilogue, 1):
            if isinstance(step, RowReduction):
                self._reduce(position, step, width)
        self._code.in_vectors(self._columns if self._match.result.moves(self._along) else 1, self._lanes, self._finish)

    def _value(self, wanted: int, row: int, column: Index, count: Length) -> Vector:
        position, access = self._rows[row](column), self._match.lhs.access
        at, stride = position(access) + access.offset, access.stride(self._along)
        known = {**self._reduced[row], 0: self._code.load(self._source, at, self._lanes, count, stride)}
        if self._kept:
            known[self._kept] = self._finisher.load(position, self._lanes, count)
        return self._finisher.value(wanted, known, position, count)

    def _may_keep(self, position: int, step: RowReduction) -> bool:
        """Says whether the values that the step reduces are worth storing, and can take the result's place."""
        epilogue, (term,), result = self._match.epilogue, step.operands, self._finisher.result
        is_used_later = any(isinstance(later, Step) and term in later.operands for later in epilogue[position:])
        has_room = step.dtype == result.dtype and self._match.result.moves(self._along)
        later = [len(epilogue), *(one.operands[0] for one in epilogue[position:] if isinstance(one, RowReduction))]
        is_source_needed = result == self._source and any(_needs_source(epilogue, at, term) for at in later)
        return (
            term > 0
            and not isinstance(epilogue[term - 1], Input)
            and is_used_later
            and has_room
            and not is_source_needed
        )

    def _reduce(self, position: int, step: RowReduction, width: int) -> None:
        code, lanes, (term,), vectors = self._code, self._lanes, step.operands, width // self._lanes
        start = code.constant(step.attributes["start"], lanes, step.dtype)
        keeps, reduce = self._may_keep(position, step), partial(functions.apply, code, step.name)
        epilogue = self._match.epilogue
        if any(softmax_peak(epilogue, later + 1) == position for later in range(position, len(epilogue))):
            reduce = partial(_greater, code)

        def combine(column: Index, totals: Sequence[Vector], length: Length) -> list[Vector]:
            totals = list(totals)
            for row, place in enumerate(self._rows):
                for number, (first, count) in enumerate(code.spans(length, lanes), row * vectors):
                    value = self._value(term, row, column + first, count)
                    if keeps:
                        self._finisher.store(value, place(column + first), count)
                    totals[number] = reduce(totals[number], code.first_lanes(value, count, start))
            return totals

        totals = code.fold_in_pieces(self._columns, width, [start] * vectors * len(self._rows), combine)
        for row, reduced in enumerate(self._reduced):
            reduced[position] = code.across(reduce, totals[row * vectors : (row + 1) * vectors])
        if keeps:
            self._kept = term

    def _finish(self, column: Index, count: Length) -> None:
        for row, place in enumerate(self._rows):
            self._finisher.store(self._value(len(self._match.epilogue), row, column, count), place(column), count)


def _greater(code: Executable, x: Vector, y: Vector) -> Vector:
    """Takes a maximum in one instruction, which may pass over a NaN. In a softmax, the sum still carries that."""
    return code.apply("arith.select", code.compare("ogt", x, y), x, y)


def _needs_source(epilogue: Epilogue, position: int, kept: int) -> bool:
    """Says whether a value comes from the row's own elements, other than through a reduction or the value `kept`."""
    step = epilogue[position - 1] if position else None
    if position == kept or isinstance(step, RowReduction):
        return False
    if isinstance(step, Step):
        return any(_needs_source(epilogue, operand, kept) for operand in step.operands)
    return step is None or step.argument == PASSED_ON

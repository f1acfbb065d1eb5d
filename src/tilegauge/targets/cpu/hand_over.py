"""What a layer makes of its result for a rounded layer that reads it, while the result is still in its own cache.

That saves the reader a dispatch, and a pass over floats of which another core wrote most. Several readers share one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, is_open, known_multiple, typical
from tilegauge.ir.types import F32, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value, Wiring
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Vector
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import BLOCK_ROW, Block, Contraction
from tilegauge.targets.cpu.finisher import Finisher
from tilegauge.targets.cpu.microkernels.base import LINE_BYTES
from tilegauge.targets.cpu.rounded_operands import RowRounder, RowSource, rounded_types
from tilegauge.targets.cpu.rounding import Symmetric
from tilegauge.targets.precisions import BLOCK


@dataclass(frozen=True)
class Form(ABC):
    """Tensors that a reader wants beside a result in f32, whose last axis has `length` elements."""

    rounding: Symmetric
    length: int
    is_moved: bool = False  # the channels of that result have been moved last

    @abstractmethod
    def types(self, elements: Size) -> list[TensorType]:
        """Takes the number of the result's elements."""

    def suits(self, match: Match, along: str) -> bool:
        """Says whether the match's result is made of such rows, each along that loop."""
        others = [match.result.stride(loop) for loop in match.loops.parallel if loop != along]
        is_row = match.loops.extents[along] == self.length and match.result.stride(along) == 1
        return is_row and match.result_type.dtype == F32 and all(known_multiple(one, self.length) for one in others)

    @abstractmethod
    def fits(self, contraction: Contraction, config: CpuConfig) -> bool:
        """Says whether the configuration's workgroups can write it."""


class RoundedRows(Form):
    """The codes of each row, with its scale and its zero point."""

    def types(self, elements: Size) -> list[TensorType]:
        return rounded_types(self.rounding, elements // self.length, self.length)

    def fits(self, contraction: Contraction, config: CpuConfig) -> bool:
        return config.workgroup_columns >= self.length


@dataclass(frozen=True)
class ImageRange(Form):
    """The totals from which a single image gets its scale: those of each workgroup, in one of `slots` or several."""

    slots: int = BLOCK

    def types(self, elements: Size) -> list[TensorType]:
        return [TensorType((1, self.slots), I32)] * len(self.rounding.combiners)

    def fits(self, contraction: Contraction, config: CpuConfig) -> bool:
        groups = ceil_div(contraction.m, config.workgroup_rows), ceil_div(self.length, config.workgroup_columns)
        is_in_blocks = self.length % BLOCK == 0 and (groups[1] == 1 or config.workgroup_columns % BLOCK == 0)
        return is_in_blocks and not is_open(*groups) and typical(groups[0] * groups[1]) <= self.slots

    def write(self, block: Block, results: Sequence[Buffer]) -> None:
        """Measures a workgroup's finished block."""
        code, rounding = block.code, self.rounding

        def add_block(start: Index, column: Index, totals: Sequence[Vector]) -> list[Vector]:
            floats = code.load(block.finisher.result, start + column, BLOCK)
            return rounding.measured(code, totals, rounding.prepared(code, floats))

        def add_row(row: Index, totals: Sequence[Vector]) -> list[Vector]:
            columns = block.first_column, block.end_column, BLOCK
            return code.fold(columns, totals, partial(add_block, _start(block, row)))

        totals = rounding.reduced(code, code.fold((block.first_row, block.end_row, 1), rounding.start(code), add_row))
        with code.loop(code.workgroup, self.slots, code.workgroups) as slot:
            for total, result in zip(totals, results, strict=True):
                code.store(total, result, slot)


def _start(block: Block, row: Index) -> Index:
    return block.position(row, 0)(block.contraction.match.result)


class Giving:
    """The forms in which a match's result is handed over. Their tensors are its dispatch's results after the first."""

    def __init__(self, match: Match, wiring: Wiring | None = None) -> None:
        self.types: list[TensorType] = []
        self._places: dict[Form, slice] = {}
        for form in cast(Sequence[Form], wiring.gives if wiring else ()):
            first = 1 + len(self.types)
            self.types += form.types(match.result_type.elements)
            self._places[form] = slice(first, 1 + len(self.types))
        self._rows = [form for form in self._places if isinstance(form, RoundedRows)]
        self._ranges = [form for form in self._places if isinstance(form, ImageRange)]
        self.stores_floats = not wiring or wiring.is_result_read or bool(self._ranges)

    def prefetch_rows(self, code: Executable, first: Index, end: Index, source: RowSource) -> None:
        """Asks for the memory of a few rows' codes before those rows are computed. Another core may hold it."""
        for form in self._rows:
            codes = code.outputs[self._places[form]][0]
            with code.loop(first, end) as row, code.loop(0, form.length, LINE_BYTES // codes.dtype.size_bytes) as at:
                code.prefetch(codes, source(row)[1] * form.length + at, to_write=True)

    def write_rows(self, code: Executable, first: Index, end: Index, source: RowSource) -> None:
        """Rounds finished rows."""
        for form in self._rows:
            RowRounder(code, form.rounding, form.length, code.outputs[self._places[form]]).write(first, end, source)

    def compute(self, strip: Block, multiply: Callable[[Block], None], is_short: bool = False) -> None:
        """Multiplies some rows, and rounds them. Floats that nothing else reads stay in the workgroup's memory."""
        code, contraction, own = strip.code, strip.contraction, strip
        if not self.stores_floats:
            match = replace(contraction.match, result=Access({BLOCK_ROW: contraction.n, contraction.n_loop: 1}))
            memory = code.workgroup_memory("floats", strip.most_rows * contraction.n, F32)
            finisher = Finisher(code, match, contraction.n_loop, result=memory)
            own = replace(strip, contraction=replace(contraction, match=match), finisher=finisher)

        def source(row: Index) -> tuple[Buffer, Index]:
            return own.finisher.result.moved(_start(own, row)), _start(strip, row) // contraction.n

        if is_short:
            self.prefetch_rows(code, strip.first_row, strip.end_row, source)
        multiply(own)
        self.write_rows(code, strip.first_row, strip.end_row, source)

    def finish(self, block: Block) -> None:
        """Writes what comes after a workgroup's last rows."""
        for form in self._ranges:
            form.write(block, block.code.outputs[self._places[form]])

    def hand_over(self, fn: Function, results: Sequence[Value]) -> Value:
        """Takes the dispatch's results, and returns the match's own."""
        for form, place in self._places.items():
            fn.hand_over(form, results[place])
        return results[0]

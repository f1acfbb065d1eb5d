"""A softmax, a norm or a row's extreme in one dispatch: a pass along the row for each reduction, then the result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.access import Access
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import ROWS
from tilegauge.ir.sizes import Size, name_of, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Index, offset
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import BLOCK_ROW
from tilegauge.targets.cpu.finisher import Finisher, Position, epilogue_values
from tilegauge.targets.cpu.hand_over import Form, Giving, RoundedRows
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.row_passes import RowPasses
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.tiling import Rated, even_tile

_VECTORS = 4  # of sums, so that an addition need not wait for the one before
_SHORT_ROW = 32  # vectors; the end of a reduction takes about as long


class Rows(Rewrite):
    """A reduction takes `vector_columns` elements of each of `vector_rows` rows in one step."""

    name = "rows"

    @property
    def _shape(self) -> tuple[Size, Size]:
        loops = self.match.loops
        return loops.rhs.type.elements, loops.lhs.type.shape[-1]

    def seeds(self) -> list[Rated]:
        match = self.match
        inputs = [step for step in (match.lhs, *match.epilogue) if isinstance(step, Input)]
        if match.op != ROWS or not all(step.access.is_unbroken(match.loops.parallel[-1]) for step in inputs):
            return []
        rows, columns = map(typical, self._shape)
        together = min(rows, _VECTORS) if columns <= _SHORT_ROW * self.lanes else 1
        width = self.lanes * max(1, min(_VECTORS // together, columns // self.lanes))
        cycles, each = share(self.cpu, rows, columns / self.lanes * len(match.epilogue), together)
        return [(cycles, CpuConfig(self.name, "k", together, width, 1, each, columns))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        rows, each = typical(self._shape[0]), config.workgroup_rows
        moves = [replace(config, workgroup_rows=size) for size in (4 * each, each // 2)]
        tiles = [(min(rows, together), vectors * self.lanes) for together, vectors in ((2, 2), (1, 4), (4, 1))]
        moves += [replace(config, vector_rows=together, vector_columns=width) for together, width in tiles]
        return [replace(near, workgroup_rows=even_tile(rows, near.workgroup_rows, near.vector_rows)) for near in moves]

    def can_give(self, config: CpuConfig, forms: Sequence[Form]) -> bool:
        along = self.match.loops.parallel[-1]
        return all(isinstance(form, RoundedRows) and form.suits(self.match, along) for form in forms)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, (rows, columns) = self.match, self._shape
        operands = [arguments[match.lhs.argument], *epilogue_values(match, arguments)]
        giving = Giving(match, fn.wiring)
        code, first, end = self.executable(operands, rows, config, giving.types)
        *outer, (along, _) = match.loops.extents.items()
        own, floats = match, code.outputs[0]
        if not giving.stores_floats:
            own = replace(match, result=Access({BLOCK_ROW: columns, along: 1}))
            floats = code.workgroup_memory("floats", config.vector_rows * columns, floats.dtype)
        passes = RowPasses(code, own, Finisher(code, own, along, result=floats), code.inputs[0], self.lanes)

        def tile(first_row: Index, count: int) -> None:
            def position(row: Index, column: Index) -> Position:
                def of(access: Access) -> Index:
                    within = (row - first_row) * access.stride(BLOCK_ROW) if access.moves(BLOCK_ROW) else 0
                    return offset(access, dict(outer), row) + within + column * access.stride(along)

                return of

            def finished(row: Index) -> tuple[Buffer, Index]:
                return floats.moved(position(row, 0)(own.result)), position(row, 0)(match.result) // columns

            giving.prefetch_rows(code, first_row, first_row + count, finished)
            passes.write([partial(position, first_row + number) for number in range(count)], config.vector_columns)
            giving.write_rows(code, first_row, first_row + count, finished)

        with code.loop(first, end, config.vector_rows) as row:
            code.tile(row, rows, config.vector_rows, tile)
        flops = rows * columns * len(match.epilogue)
        return giving.hand_over(fn, fn.dispatch(f"rows_{name_of(self._shape)}", code, operands, flops))

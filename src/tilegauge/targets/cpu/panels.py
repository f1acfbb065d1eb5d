"""The packed RHS: panels of as many columns as a register tile has, which a micro-kernel reads front to back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.sizes import Size, ceil_div, known_lt, known_multiple, least, name_of, product, round_up
from tilegauge.ir.types import DTYPES, I32, DType, TensorType
from tilegauge.ir.writing.any_sizes import AnySizes
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, count_of, most_of, offset
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.recoding import Recoding


@dataclass(frozen=True)
class Panels:
    """A panel has a row for each step along K, with a group of elements for each of `width` columns.

    Groups are cut from the innermost of `runs`, and filled up with zeros. After those rows may come the sum of each
    column, in i32, which takes care of the LHS's zero point.
    """

    contraction: Contraction
    dtype: DType
    width: int
    lanes: int
    runs: Sequence[Size]  # the extents of the loops along K, outermost first
    group: int = 1
    has_sums: bool = False
    steps_at_once: int = 1  # that an instruction takes; a run has a multiple of so many
    own_recoding: Recoding | None = None  # in place of the one that the types call for

    @property
    def sources(self) -> Sequence[Input]:
        """The match's arguments that the panels are made from."""
        return [self.contraction.rhs]

    @cached_property
    def recoding(self) -> Recoding:
        return self.own_recoding or Recoding.of(self.contraction.rhs, self.dtype)

    @cached_property
    def run_steps(self) -> Size:
        """The steps of the innermost loop. An open one ends in a group that is not full, and may be empty."""
        run = self.runs[-1]
        steps = run // self.group + (not known_multiple(run, self.group))
        return round_up(steps, self.steps_at_once)

    @cached_property
    def steps(self) -> Size:
        return product(self.runs[:-1]) * self.run_steps

    @property
    def row_length(self) -> int:
        return self.width * self.group

    @property
    def _sum_length(self) -> int:
        """The elements that one column's sum takes up."""
        return I32.bits // self.dtype.bits if self.has_sums else 0

    @property
    def used_length(self) -> Size:
        """The elements of a panel that every tile reads."""
        return self.steps * self.row_length + self.width * self._sum_length

    @property
    def length(self) -> Size:
        return self.used_length

    @property
    def count(self) -> Size:
        """The panels of one batch."""
        return ceil_div(self.contraction.n, self.width)

    @property
    def type(self) -> TensorType:
        return TensorType((self.contraction.batches, self.count, self.length), self.recoding.stored)

    def start(self, column: Index) -> Index:
        return column // self.width * self.length

    def column_sums(self, code: Executable, panel: Buffer, first: Index, lanes: int) -> Vector:
        at = self.steps * self.row_length + first * self._sum_length
        return code.bitcast(code.load(panel, at, lanes * self._sum_length), I32)

    def packed(self, fn: Function, arguments: Sequence[Value]) -> Value:
        """Packs all of the RHS, in a dispatch of its own."""
        contraction, operands = self.contraction, [arguments[source.argument] for source in self.sources]
        if contraction.has_constant_rhs:
            return self._packed_once(fn, operands[0])
        code = Executable([value.type for value in operands], [self.type], contraction.batches * self.count)
        batch, column = code.workgroup // self.count, code.workgroup % self.count * self.width
        target = code.outputs[0].moved(code.workgroup * self.length)

        def panel(columns: Length) -> None:
            if most_of(columns) < self.width:
                code.fill(target, self.length, code.zeros(self.lanes, target.dtype))
            self.write(code, code.inputs[0].moved(contraction.rhs_start(batch, column)), target, columns)

        code.piece(column, contraction.n, self.width, panel)
        return fn.dispatch(f"panels_{name_of([contraction.k, contraction.n])}", code, operands)[0]

    def _packed_once(self, fn: Function, weights: Value) -> Value:
        """The compiler runs this dispatch and keeps its result, so it is the shortest code, and that for any sizes."""
        contraction, access, sizes = self.contraction, self.contraction.rhs.access, AnySizes()
        code = sizes.executable([weights.type], self.type, contraction.batches * self.count)
        count, width, length, group = map(sizes.of, (self.count, self.width, self.length, self.group))
        run, padded_run = sizes.of(self.runs[-1]), sizes.of(self.run_steps * self.group)
        first, stride = code.workgroup % count * width, sizes.of(access.stride(contraction.n_loop))
        start = sizes.offset(access, contraction.batch_loops, code.workgroup // count) + sizes.of(access.offset)
        panel = code.outputs[0].moved(code.workgroup * length)
        code.fill(panel, length, code.zeros(1, panel.dtype))
        with code.loop(0, sizes.of(contraction.k)) as k:
            source, place = start + sizes.offset(access, contraction.k_loops, k), k // run * padded_run + k % run
            target = place // group * group * width + place % group
            with code.loop(0, code.least(sizes.of(contraction.n) - first, width)) as column:
                element = self.recoding.apply(code, code.load(code.inputs[0], source + (first + column) * stride, 1))
                code.store(element, panel, target + column * group)
                if self.has_sums:
                    at = sizes.of(self.steps * self.row_length) + column * self._sum_length
                    total = code.bitcast(code.load(panel, at, self._sum_length), I32)
                    total = code.apply("arith.addi", total, code.convert(element, I32))
                    code.store(code.bitcast(total, panel.dtype), panel, at)
        self.complete(code, panel, sizes)
        return fn.shared_dispatch("panels", code, [weights], self.type, sizes)

    def complete(self, code: Executable, panel: Buffer, sizes: AnySizes) -> None:
        """Writes what is left to do once a panel of constants is packed."""

    def write(self, code: Executable, source: Buffer, panel: Buffer, columns: Length) -> None:
        """Packs one panel at run time. `source` starts at its first column."""
        self.write_steps(code, source, panel, columns, 0, self.steps)
        if self.has_sums:
            code.in_vectors(columns, self.lanes, lambda column, _: self._write_sums(code, panel, column))

    def write_steps(
        self, code: Executable, source: Buffer, target: Buffer, columns: Length, first: Index, steps: Size
    ) -> None:
        """Packs so many of a panel's rows, from `first` on."""
        contraction, access, lanes = self.contraction, self.contraction.rhs.access, self.lanes
        stride, run = access.stride(contraction.n_loop), self.runs[-1]
        has_whole_groups = self.run_steps * self.group == run
        lies_along_k = [stride for _, stride in access.runs(contraction.k_loops)] == [1] and stride not in (0, 1)
        done: Size = 0
        if lies_along_k and (has_whole_groups or len(self.runs) == 1) and not known_lt(steps, lanes):
            whole = steps if has_whole_groups else least(steps, run // self.group)
            done = whole - whole % lanes
            code.in_vectors(
                columns, lanes, partial(self._transpose, code, source.moved(first * self.group), target, done)
            )

        def pack_row(step: Index, column: Index, count: Length) -> None:
            def member(k: Index) -> list[Vector]:
                at = offset(access, contraction.k_loops, k) + column * stride
                return [self.recoding.apply(code, code.load(source, at, lanes, count, stride))]

            members = []
            for number in range(self.group):
                if has_whole_groups:
                    members += member((first + step) * self.group + number)
                    continue
                within = step % self.run_steps * self.group + number
                read = partial(member, step // self.run_steps * run + within)
                members += code.branch(code.below(within, run), read, lambda: [code.zeros(lanes, target.dtype)])
            code.store(_interleaved(code, members), target, step * self.row_length + column * self.group)

        if done != steps:
            with code.loop(done, steps) as step:
                code.in_vectors(columns, lanes, partial(pack_row, step))

    def _transpose(
        self, code: Executable, source: Buffer, target: Buffer, steps: Size, column: Index, count: Length
    ) -> None:
        """Packs a vector of columns whose elements lie along K, a square of groups at a time."""
        lanes, stride = self.lanes, self.contraction.rhs.access.stride(self.contraction.n_loop)
        word = target.dtype if self.group == 1 else DTYPES[f"i{self.group * self.dtype.bits}"]
        with code.loop(0, steps, lanes) as step:
            start = column * stride + step * self.group
            # Past the end of an open size the last column is repeated.
            places = [start + code.least(lane, count_of(count) - 1) * stride for lane in range(most_of(count))]
            rows = [self.recoding.apply(code, code.load(source, place, lanes * self.group)) for place in places]
            words = [code.bitcast(row, word) for row in rows] + [code.zeros(lanes, word)] * (lanes - len(rows))
            for number, row in enumerate(_transposed(code, words)):
                code.store(
                    code.bitcast(row, target.dtype), target, (step + number) * self.row_length + column * self.group
                )

    def _write_sums(self, code: Executable, panel: Buffer, column: Index) -> None:
        length = self.lanes * self.group

        def add(step: Index, totals: Sequence[Vector]) -> list[Vector]:
            row = code.load(panel, step * self.row_length + column * self.group, length)
            return [code.apply("arith.addi", code.convert(row, I32), totals[0])]

        (sums,) = code.fold((0, self.steps, 1), [code.zeros(length, I32)], add)
        while sums.lanes > self.lanes:
            sums = code.apply("arith.addi", *(code.shuffle(sums, sums, range(odd, sums.lanes, 2)) for odd in (0, 1)))
        code.store(code.bitcast(sums, panel.dtype), panel, self.steps * self.row_length + column * self._sum_length)


def _interleaved(code: Executable, rows: Sequence[Vector]) -> Vector:
    """Returns the first lane of each row, then the second of each, and so on. Their number is a power of two."""
    if len(rows) == 1:
        return rows[0]
    even, odd = _interleaved(code, rows[::2]), _interleaved(code, rows[1::2])
    return code.shuffle(even, odd, [lane + side for lane in range(even.lanes) for side in (0, even.lanes)])


def _transposed(code: Executable, rows: list[Vector]) -> list[Vector]:
    """Interleaving the two halves of a square log2(n) times transposes it."""
    half = len(rows) // 2
    low = [lane + side for lane in range(half) for side in (0, len(rows))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [code.shuffle(rows[at], rows[at + half], lanes) for at in range(half) for lanes in (low, high)]
    return rows

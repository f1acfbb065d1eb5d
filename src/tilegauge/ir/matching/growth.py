"""Grows a match from its op on, through the elementwise ops and row reductions that can be its epilogue."""

from collections.abc import Mapping
from typing import Any

from tilegauge.ir.access import Access, View, row_major
from tilegauge.ir.loops import Loops
from tilegauge.ir.matching.epilogue import Count, Input, RowReduction, Step, append_body, is_elementwise
from tilegauge.ir.matching.match import ROWS, Match
from tilegauge.ir.matching.reads import RESHAPES, Read, constant_of, holds_bytes, shape_of, view_of
from tilegauge.ir.matching.region import Region
from tilegauge.ir.matching.roots import fill_of, reduction_of, row_loops
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import product, typical
from tilegauge.ir.types import DTYPES, DType

_SELECTIONS = ("arith.cmp", "arith.select", "arith.max", "arith.min")
_LEAST_FINITE = "0xFF7FFFFF"  # of the f32s; a mask may hold that very number
_MUCH_SMALLER = 8  # times


def literal(constant: Op, dtype: DType) -> Step:
    number = constant.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    return Step(constant.name, (), {"value": number}, dtype)


def _comes_from_reduction(value: Value) -> bool:
    """Says whether the value may be part of another match's epilogue."""
    op = value.producer
    if op is None or len(value.users) > 1:
        return False
    return bool(reduction_of(op)) or (is_elementwise(op) and any(map(_comes_from_reduction, op.operands[:-1])))


class Growth:
    """`order` has the function's ops by position, and `claimed` those that belong to earlier matches."""

    def __init__(self, region: Region, loops: Loops, order: Mapping[Op, int], claimed: set[Op]) -> None:
        self.region, self.loops, self._order, self._claimed = region, loops, order, claimed
        self.steps: list[Step | Input] = []
        self._is_rows = False
        # For each result of the chain: its position among the steps, and how the loops walk it.
        self._values: dict[Value, tuple[int, Access]] = {}

    def read(self, user: Op, operand: int, access: Access) -> Read:
        return Read(user, operand, access, self.loops.extents)

    def input(self, read: Read) -> Input:
        """Makes an argument of the furthest tensor that has the operand's elements."""
        read, inputs = read.behind_views(self._claimed), self.region.inputs
        self.region.shared += read.passed
        if (read.user, read.operand) not in inputs:
            inputs.append((read.user, read.operand))
        assert read.value.type.dtype
        access = read.access if read.takes_views else Access.of(self.loops.lhs)
        return Input(inputs.index((read.user, read.operand)), read.value.type.dtype, access)

    def add(self, step: Step | Input) -> int:
        """Returns the step's position."""
        self.steps.append(step)
        return len(self.steps)

    def grown(self, op: str, lhs: Input, position: int) -> Match:
        """Takes in the users of the region's result, which is the value at `position`, and returns the match."""
        self._values.setdefault(self.region.result, (position, Access.of(self.loops.result)))
        self._grow()
        access = self._values[self.region.result][1]
        return self.region.match(op, self.loops, lhs, access, tuple(self.steps))

    def rows_match(self) -> Match | None:
        """Returns None unless elementwise work follows, which gives a value for each element or for each row."""
        (op,), self._is_rows = self.region.chain, True
        read = self.read(op, 0, Access.of(self.loops.lhs))
        if op.name == "linalg.softmax":
            lhs = self.input(read)
            return self.grown(ROWS, lhs, self.add_softmax(lhs.dtype))
        # What is reduced may be worked out from the row itself, as the squares of an RMS norm are.
        if len(read.value.users) == 1 and not view_of(read.value.producer or op):
            sources = read.of_producer(self._claimed)
        else:
            sources = []
        is_alike = all(one.access.is_unbroken(self.loops.parallel[-1]) for one in sources)
        is_whole = bool(sources) and sources[0].access.runs(read.extents) == read.access.runs(read.extents)
        is_mapped = is_whole and is_alike and not any(sources[0].user.walk("linalg.index"))
        lhs, position = self.input(sources[0] if is_mapped else read), 0
        if is_mapped:
            position = append_body(sources[0].user, [0, *map(self.operand, sources[1:])], self.steps, {})
        self._add_reduction(op, position)
        match = self.grown(ROWS, lhs, len(self.steps))
        return match if self.region.chain[1:] else None

    def add_softmax(self, dtype: DType, may_be_empty: bool = False) -> int:
        """Adds the softmax of the value at position 0. With `may_be_empty`, a row of minus infinity gives zeros."""
        wide = self.loops.accumulator
        value = self.add(Step("arith.extf", (0,), {}, wide)) if wide != dtype else 0
        start = _LEAST_FINITE if may_be_empty else wide.minus_infinity
        most = self.add(RowReduction("arith.maximumf", (value,), {"start": start}, wide))
        terms = self.add(Step("math.exp", (self.add(Step("arith.subf", (value, most), {}, wide)),), {}, wide))
        total = self.add(RowReduction("arith.addf", (terms,), {"start": "0.0"}, wide))
        if may_be_empty:  # any other row's sum is 1 or more
            one = self.add(Step("arith.constant", (), {"value": "1.0"}, wide))
            total = self.add(Step("arith.maximumf", (total, one), {}, wide))
        value = self.add(Step("arith.divf", (terms, total), {}, wide))
        return self.add(Step("arith.truncf", (value,), {}, dtype)) if wide != dtype else value

    def _add_reduction(self, op: Op, position: int) -> None:
        combiner, filled = op.body[-1].operands[0].producer, fill_of(op.operands[1])
        dtype = op.results[0].type.dtype
        assert combiner and filled and dtype
        self.region.shared += filled
        self.steps.append(RowReduction(combiner.name, (position,), {"start": filled[1].attributes["value"]}, dtype))
        self._values[op.results[0]] = len(self.steps), Access.of(self.loops.rhs)

    def _grow(self) -> None:
        """Takes the users in order while it can, and then goes back to where only the last result was used outside."""
        lists: tuple[list[Any], ...] = (self.region.chain, self.region.shared, self.region.inputs, self.steps)
        kept, ends_in_bytes = [len(items) for items in lists], False
        sizes = {self.loops.result.type.elements, *([self.loops.rhs.type.elements] if self._is_rows else [])}
        while users := [user for value in self._values for user in value.users if user not in self.region.chain]:
            if not all(user in self._order and user.parent == self.region.chain[0].parent for user in users):
                break
            user = min(users, key=self._order.__getitem__)
            if user in self._claimed or not self._take(user):
                break
            self.region.chain.append(user)
            is_closed = all(
                other in self.region.chain for op in self.region.chain[:-1] for other in op.results[0].users
            )
            is_whole = product(shape_of(user.results[0])) in sizes and not user.reductions
            is_computed = user.name not in RESHAPES and self._values[user.results[0]][0] == len(self.steps)
            # Bytes are decoded by the match that reads them, so that they are what lies in memory between the two.
            if is_closed and is_whole and is_computed and (holds_bytes(user.results[0]) or not ends_in_bytes):
                kept, ends_in_bytes = [len(items) for items in lists], holds_bytes(user.results[0])
        for items, length in zip(lists, kept, strict=True):
            del items[length:]

    def _take(self, op: Op) -> bool:
        """Adds a user of the chain to the epilogue, if it can be part of one."""
        tensors = op.operands[:1] if op.name in RESHAPES else op.operands
        if len(op.results) != 1 or not all(value.type.tensor for value in (*tensors, *op.results)):
            return False
        if op.name in RESHAPES:
            self._values[op.results[0]] = self._values[op.operands[0]]
            return True
        if not op.name.startswith("linalg.") or not op.indexing_maps or op.operands[-1] in self._values:
            return False
        if self._is_rows and (loops := row_loops(op)):
            position, access = self._values[op.operands[0]]
            self._add_reduction(op, position)
            is_alike = loops.lhs.type.shape[-1] == self.loops.lhs.type.shape[-1]
            return is_alike and access.runs(self.loops.extents) == [(self.loops.lhs.type.elements, 1)]
        if op.name == "linalg.transpose":
            return self._take_transposition(op)
        return is_elementwise(op) and self._take_elementwise(op)

    def _take_transposition(self, op: Op) -> bool:
        """The result can be stored where it is going, as long as its vectors stay whole."""
        position, access = self._values[op.operands[0]]
        order, distances = op.integers("permutation"), row_major(shape_of(op.results[0]))
        view = View([distances[order.index(axis)] for axis in range(len(order))])
        moved = access.through(self.loops.extents, shape_of(op.operands[0]), view)
        if moved is None or self.loops.windowed or order[-1] != len(order) - 1:
            return False
        self._values[op.results[0]] = position, moved
        return True

    def _take_elementwise(self, op: Op) -> bool:
        extents, shape = self.loops.extents, shape_of(op.results[0])
        *inputs, _ = op.operands
        first = next(at for at, value in enumerate(inputs) if value in self._values)
        if any(map(_comes_from_reduction, inputs[:first])):
            return False  # of two matches that meet in one op, that of the earlier operand takes it
        if op.indexing_maps[-1].loops != tuple(range(len(shape))):
            return False
        own = self._values[inputs[first]][1]
        if shape_of(inputs[first]) != shape:
            # Only a row's value may be broadcast, and only along its row.
            if not self._is_rows or product(shape) != self.loops.result.type.elements:
                return False
            own = Access.of(self.loops.result)
        positions = []
        for at, (value, indexing) in enumerate(zip(inputs, op.indexing_maps, strict=False)):
            view = View.of(indexing, shape_of(value))
            access = view and own.through(extents, shape, view)
            if not access or str(value.type.dtype) not in DTYPES:
                return False
            if value in self._values:
                position, known = self._values[value]
                if access != known.through(extents, shape_of(value), View(row_major(shape_of(value)))):
                    return False
            else:
                position = self.operand(self.read(op, at, access))
            positions.append(position)
        if not all((counts := self._counts(op, own)).values()):
            return False
        self._values[op.results[0]] = append_body(op, positions, self.steps, counts), own
        return True

    def operand(self, read: Read) -> int:
        """Adds what an op of the epilogue reads from outside, and returns its position."""
        constant, dtype = constant_of(read.value), read.value.type.dtype
        if constant and dtype and all(step.name.startswith(_SELECTIONS) for step in read.user.body[:-1]):
            self.region.shared += [*read.passed, constant]  # a clip's bound, which is the same in every layer
            return self.add(literal(constant, dtype))
        read = read.behind_views(self._claimed)
        producer = read.value.producer
        if not producer or not (self._comes_from_bytes(read) or self._is_generated(read)):
            return self.add(self.input(read))
        self.region.shared += [*read.passed, producer]
        positions = [self.operand(inner) for inner in read.of_producer(self._claimed)]
        return append_body(producer, positions, self.steps, self._counts(producer, read.access))

    def _counts(self, op: Op, access: Access) -> dict[int, Count | None]:
        """Returns the counter of each of an elementwise op's loops that its body asks for, where it has one stride."""
        shape, counts = shape_of(op.results[0]), {}
        for axis in (index.integer("dim") or 0 for index in op.walk("linalg.index")):
            along = access.through(self.loops.extents, shape, View([int(at == axis) for at in range(len(shape))]))
            counts[axis] = Count.of(along) if along else None
        return counts

    def _is_generated(self, read: Read) -> bool:
        """Says whether the tensor is cheaply worked out from much smaller ones, or from none, as a causal mask is."""
        op, shape = read.value.producer, shape_of(read.value)
        if not op or op in self._claimed or not is_elementwise(op) or sum(typical(size) > 1 for size in shape) < 2:
            return False
        inputs, is_cheap = read.of_producer(self._claimed), not any(step.name.startswith("math.") for step in op.body)
        is_walked = len(inputs) == len(op.operands) - 1 and op.indexing_maps[-1].loops == tuple(range(len(shape)))
        sources = (inner.behind_views(self._claimed) for inner in inputs)
        large = (
            inner
            for inner in sources
            if _MUCH_SMALLER * typical(product(shape_of(inner.value))) > typical(product(shape))
        )
        return (
            is_cheap
            and is_walked
            and all(self._counts(op, read.access).values())
            and all(map(self._is_generated, large))
        )

    def _comes_from_bytes(self, read: Read) -> bool:
        """Says whether the tensor is a residual that is decoded from bytes."""
        sizes = [product(shape_of(inner.value)) for inner in (read, *read.of_producer(self._claimed))]
        is_mapped = sizes[:2] == [self.loops.result.type.elements] * 2 and all(
            typical(size) < typical(sizes[0]) for size in sizes[2:]
        )
        if holds_bytes(read.value) or not is_mapped:
            return False
        source = read.of_producer(self._claimed)[0]
        return holds_bytes(source.value) or self._comes_from_bytes(source)

"""Guards on the elements of tensors: the indices that read or write memory, and the divisors of integers.

A dispatch cannot fail a call. So the op takes a harmless value in place of a bad one, a small dispatch beside it looks
for bad ones, and the host waits for all of those once, before the call gives or stores anything.
"""

from collections.abc import Iterator

from tilegauge.ir.guards.building import INVALID_ARGUMENT, Builder, quoted_message, set_operand
from tilegauge.ir.guards.messages import place_of
from tilegauge.ir.guards.ranges import ends_of
from tilegauge.ir.guards.search import BodySlice, slice_of, write_search
from tilegauge.ir.guards.sources import Dependence, Sources, joined
from tilegauge.ir.marks import GUARDED_ATTRIBUTE
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reading.op_demands import ASSERT, CHECK, GATHER, SCATTER, extents_of, within
from tilegauge.ir.reading.size_reader import DIVISIONS, EQ, NE, ULT, SizeReader, as_signed
from tilegauge.ir.sizes import Demand, Size, ceil_div, is_never_negative, is_open, known_lt, least, product, symbols_of

_MARK = {GUARDED_ATTRIBUTE: "unit"}


def _is_masked(read: Op, generic: Op) -> bool:
    """Says whether the op itself decides when to use what it reads, as one that pads or samples a grid does."""
    (value,) = read.results
    return read.parent != generic or all(
        user.name == "arith.select" and user.operands[0] != value for user in value.users
    )


def _table(size: Size) -> str:
    return "an axis" if any(symbol.is_guess for symbol in symbols_of(size)) else f"an axis of size {size}"


class ValueGuards:
    """The guards on the values of one block, whose ops come to `guard` in order."""

    def __init__(self, sizes: SizeReader, inputs: Dependence) -> None:
        self._sizes, self._inputs = sizes, inputs
        self._status: Value | None = None
        self._messages: list[str] = []  # by the numbers in the status
        self._seen: set[object] = set()

    def guard(self, op: Op) -> Iterator[Demand]:
        """Makes the op safe from any element, and yields what that demands of its sizes."""
        if op.name in (SCATTER, GATHER):
            yield from self._guard_index_tensor(op)
        elif op.name == "linalg.generic":
            inner_ops = list(op.walk())
            reads = [inner for inner in inner_ops if inner.name == "tensor.extract"]
            for read in reads:
                yield from self._guard_read(op, read)
            for inner in inner_ops:
                if as_signed(inner.name) in DIVISIONS:
                    self._guard_divisor(op, inner)
                elif inner.name == ASSERT:
                    if not reads and inner.parent == op:  # beside a read, it is about the indices
                        self._watch(op, inner.operands[0], f"an element fails a test: {inner.string('msg')}")
                    inner.raw.erase()

    def check(self, place: Op) -> None:
        """Has the host wait for the guards so far, before this op, and fail the call if one found a fault."""
        if not self._status:
            return
        builder = Builder(place)
        status = builder.value("tensor.extract", [self._status], "i32")
        for number, message in enumerate(self._messages):
            failed = builder.compare(EQ, status, builder.constant(number, "i32"))
            code = builder.select(failed, builder.constant(INVALID_ARGUMENT, "i32"), builder.constant(0, "i32"))
            builder.op(CHECK, [code], message=quoted_message(message))
        self._status, self._messages = None, []

    def _sources(self, generic: Op, sliced: BodySlice) -> Sources:
        extents = extents_of(generic, self._sizes)
        given = self._inputs.of(*sliced.outer, *(generic.operands[at] for at in sliced.operands))
        if is_open(*(extents[loop] for loop in sliced.loops)):
            return joined([given, Sources(sizes=self._inputs.of(*generic.operands).sizes, has_state=True)])
        return given

    def _count(self, index: Value, generic: Op) -> Size | None:
        """Returns how many values an index takes from 0 on, if it is a loop's, or a digit of that in some base."""
        op = index.producer
        if op and op.name == "linalg.index":
            return extents_of(generic, self._sizes)[op.integer("dim") or 0]
        if not op or as_signed(op.name) not in ("arith.divsi", "arith.remsi"):
            return None
        count, base = self._count(op.operands[0], generic), op.operands[1]
        if count is None or not base.producer or base.producer.parent == generic:
            return None
        size = self._sizes.number(base)
        if size == 0 or not is_never_negative(size):
            return None
        return ceil_div(count, size) if "div" in op.name else least(count, size)

    def _guard_read(self, generic: Op, read: Op) -> Iterator[Demand]:
        table, *indices = read.operands
        extents, is_masked = extents_of(generic, self._sizes), _is_masked(read, generic)
        for axis, (index, size) in enumerate(zip(indices, self._sizes.shape(table), strict=True)):
            source, (low, high) = index.producer, ends_of(index)
            if low >= 0 and known_lt(high, size):
                continue
            if not is_masked and (count := self._count(index, generic)) is not None:
                yield from within(0, count, 1, size)
                continue
            is_nested = read.parent != generic
            if not (is_nested or is_open(size) or self._sources(generic, slice_of(generic, index)).vary):
                continue
            yield Demand(least(product(extents.values()), 1), "<=", size)
            builder, outside, limit = Builder(read), Builder(generic), Builder(generic).dim(table, axis)
            # A GPU's index may have only 32 bits.
            if source and source.name == "arith.index_cast" and str(source.operands[0].type) == "i64":
                inside = builder.compare(ULT, source.operands[0], outside.cast(limit, "i64"))
            else:
                inside = builder.compare(ULT, index, limit)
            set_operand(read, 1 + axis, builder.select(inside, index, builder.constant(0, "index"), **_MARK))
            if not is_masked:
                self._watch(generic, inside, f"an index lies outside {_table(size)}")

    def _guard_divisor(self, generic: Op, division: Op) -> None:
        """A CPU traps on a divisor of 0, and on the least integer over -1. That quotient wraps around instead."""
        dividend, divisor = division.operands
        sliced = slice_of(generic, divisor)
        if (
            not sliced.operands
            and all(str(value.type) == "index" for value in sliced.outer)
            and division.parent == generic
        ):
            return  # it is a size, which is 0 only where the op has nothing to do
        if division.parent == generic and not self._sources(generic, sliced).vary:
            return
        builder, type = Builder(division), divisor.type
        is_safe = is_defined = builder.compare(NE, divisor, builder.constant(0, type))
        if division.name.endswith("si") and type.dtype and type.dtype.bits > 1:
            not_least = builder.compare(NE, dividend, builder.constant(-(2 ** (type.dtype.bits - 1)), type))
            not_minus_one = builder.compare(NE, divisor, builder.constant(-1, type))
            fits = builder.value("arith.ori", [not_least, not_minus_one], "i1")
            is_safe = builder.value("arith.andi", [is_defined, fits], "i1")
        set_operand(division, 1, builder.select(is_safe, divisor, builder.constant(1, type), **_MARK))
        if division.parent == generic:
            self._watch(generic, is_defined, "an integer is divided by 0")

    def _guard_index_tensor(self, op: Op) -> Iterator[Demand]:
        """Gives a scatter or a gather a copy of its indices in which each lies in the table."""
        indices, table = op.operands[1], op.operands[-1 if op.name == SCATTER else 0]
        axes, outside = op.integers("dimension_map"), Builder(op)
        sizes = [self._sizes.shape(table)[axis] for axis in axes]
        if not is_open(*sizes) and not self._inputs.of(indices).vary:
            return
        loops, count = range(len(indices.type.shape)), product(self._sizes.shape(indices))
        yield from (Demand(least(count, 1), "<=", size) for size in sizes)
        start = outside.empty([(indices, axis) for axis in loops], indices.raw.type.element_type)
        copy = outside.generic([indices, start])
        builder, index = Builder(copy.body[-1]), copy.arguments[0]
        limit, *others = (Builder(copy).cast(Builder(copy).dim(table, axis), "i64") for axis in axes)
        for number, other in enumerate(others, 1):
            place = builder.value("linalg.index", [], "index", dim=f"{loops[-1]} : i64")
            limit = builder.select(builder.compare(EQ, place, builder.constant(number, "index")), other, limit)
        wide = index if str(index.type) == "i64" else builder.value("arith.extsi", [index], "i64")
        inside = builder.compare(ULT, wide, limit)
        set_operand(copy.body[-1], 0, builder.select(inside, index, builder.constant(0, index.type), **_MARK))
        set_operand(op, 1, copy.results[0])
        self._watch(copy, inside, f"an index lies outside {' or '.join(dict.fromkeys(map(_table, sizes)))}")

    def _key(self, generic: Op, sliced: BodySlice) -> object:
        """Returns one key for slices that work out the same, as when each layer of a decoder looks up positions."""
        extents, maps = extents_of(generic, self._sizes), generic.indexing_maps
        names: dict[Value, object] = {
            generic.arguments[at]: (generic.operands[at], maps[at].indices) for at in sliced.operands
        }
        names |= {value: self._sizes.number(value) for value in sliced.outer if str(value.type) in ("index", "i64")}
        names |= {result: (at, number) for at, op in enumerate(sliced.ops) for number, result in enumerate(op.results)}
        steps = tuple(
            op if op.body else (op.name, str(op.attributes), tuple(names.get(value, value) for value in op.operands))
            for op in sliced.ops
        )
        return steps, tuple(names.values()), tuple(extents[loop] for loop in sliced.loops)

    def _watch(self, generic: Op, condition: Value, fault: str) -> None:
        """Adds a dispatch that looks for an element for which the condition, of the op's body, does not hold."""
        sliced, inputs = slice_of(generic, condition), len(generic.operands) - len(generic.results)
        if generic.reductions and any(at >= inputs for at in sliced.operands):
            return  # it depends on the steps before
        if (key := self._key(generic, sliced)) not in self._seen:
            self._seen.add(key)
            self._status = write_search(generic, condition, self._status, len(self._messages))
            self._messages.append(f"{self._inputs.named(self._sources(generic, sliced))}: {fault}{place_of(generic)}")

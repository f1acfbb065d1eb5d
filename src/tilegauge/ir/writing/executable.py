"""Writes a whole dispatch for the CPU, in `scf`, `memref` and `vector` ops, which IREE only has to lower."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from string import Template
from typing import TypeAlias

from tilegauge.ir.access import Access
from tilegauge.ir.marks import OPEN_COUNT
from tilegauge.ir.sizes import Size, Symbol, is_open, known_equal, least, most, round_up, written
from tilegauge.ir.types import DTYPES, I32, I64, DType, TensorType
from tilegauge.ir.writing.claims import workgroup_number

_FOLDED: dict[str, Callable[[Size, Size], Size]] = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul}
_FOLDED |= {"divui": operator.floordiv, "remui": operator.mod, "minui": least, "maxsi": most}
_LOWER_ONLY = "translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>"
_LINE_BYTES = 64
_BIT = DTYPES["i1"]
_ALLOCA = "<{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}>"
_TEXT = Template("""stream.executable private @$name {
  stream.executable.export public @$name workgroups($workload) -> (index, index, index) {
    $count
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }
  builtin.module {
    func.func @$name($bindings) attributes {$facts} {
$body      return
    }
  }
}
""")


@dataclass(frozen=True)
class Counter:
    """An index that is known only at run time. Arithmetic on it is unsigned, and writes its ops."""

    name: str
    code: Executable = field(repr=False)

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else self.code.index("addi", self, other)

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else 0 if other == self else self.code.index("subi", self, other)

    def __rsub__(self, other: Size) -> Index:
        return self.code.index("subi", other, self)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self.code.index("muli", self, other)

    def __floordiv__(self, other: Index) -> Index:
        return self if other == 1 else self.code.index("divui", self, other)

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self.code.index("remui", self, other)

    __radd__, __rmul__ = __add__, __mul__


Index: TypeAlias = Size | Counter


@dataclass(frozen=True)
class Ragged:
    """The length of the last piece of an open size: `count` elements, which are never more than `most`."""

    most: int
    count: Index


Length: TypeAlias = int | Ragged  # of a piece that is unrolled, or held in a vector


def count_of(length: Size | Ragged) -> Index:
    """Returns how many elements a piece has at run time."""
    return length.count if isinstance(length, Ragged) else length


def most_of(length: Length) -> int:
    """Returns how many elements the code for a piece must have room for."""
    return length.most if isinstance(length, Ragged) else length


def tail_of(size: int, rest: Index) -> Length:
    """Returns the length of what is left after the whole pieces of `size`."""
    return rest if isinstance(rest, int) else Ragged(size, rest)


@dataclass(frozen=True)
class Vector:
    name: str
    lanes: int
    dtype: DType

    @property
    def type(self) -> str:
        return f"vector<{self.lanes}x{self.dtype}>"


Clause: TypeAlias = Callable[[], list[Vector] | None]  # of a branch; both return the same types


@dataclass(frozen=True)
class Buffer:
    """An operand or result of the dispatch, as one row of elements. Places in it count from `start`."""

    name: str
    elements: Size
    dtype: DType
    start: Index = 0

    def moved(self, distance: Index) -> Buffer:
        return replace(self, start=self.start + distance)

    @property
    def stored(self) -> DType:
        return DTYPES["i8"] if self.dtype.name == "i1" else self.dtype

    @property
    def type(self) -> str:
        return f"memref<{'?' if is_open(self.elements) else self.elements}x{self.stored}>"


def offset(access: Access, extents: Mapping[str, Size], position: Index) -> Index:
    """Returns how far the loops in `extents` have moved through a buffer, after `position` iterations of them all."""
    total: Index = 0
    runs = access.runs(extents)
    inner: Size = 1
    for number, (extent, stride) in reversed(list(enumerate(runs))):
        if stride != 0:
            counter = position // inner
            total += (counter % extent if number else counter) * stride
        inner *= extent
    return total


def counters_of(extents: Mapping[str, Size], position: Index) -> dict[str, Index]:
    """Returns each loop's counter, after `position` iterations of them all."""
    return {loop: offset(Access({loop: 1}), extents, position) for loop in extents}


def position_of(counters: Mapping[str, Index], access: Access) -> Index:
    """Returns how far loops with these counters have moved through a buffer."""
    total: Index = 0
    for loop, counter in counters.items():
        total += counter * access.stride(loop)
    return total


class Executable:
    """One function, which each of `workgroups` runs with its own `workgroup` number."""

    def __init__(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType], workgroups: Size) -> None:
        self.results, self.workgroups = list(outputs), workgroups
        self.has_scratch = False  # some results are `workgroup_memory`, which nothing reads
        self.symbols: list[Symbol] = []  # those that its code uses; a call passes them after the operands
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        # The pure ops of the prologue, the body and each open region, so that none is written twice.
        self._scopes: list[dict[str, str]] = [{}, {}]
        self._memories: dict[tuple[str, Size, DType], Buffer] = {}
        self.workgroup: Index = 0 if workgroups == 1 else Counter("%workgroup", self)
        with self._in_prologue():
            buffers = [self._bound(number, type) for number, type in enumerate([*inputs, *outputs])]
        self.inputs, self.outputs = buffers[: len(inputs)], buffers[len(inputs) :]

    @contextmanager
    def _in_prologue(self) -> Iterator[None]:
        lines, scopes = self._lines, self._scopes
        self._lines, self._scopes = self._prologue, scopes[:1]
        yield
        self._lines, self._scopes = lines, scopes

    def _bound(self, number: int, type: TensorType) -> Buffer:
        buffer = Buffer(f"%buffer{number}", type.elements, type.dtype)
        subspan = f"stream.binding.subspan %binding{number}[{self._name(0)}]"
        size = f"{{{self._name(buffer.elements)}}}" if is_open(buffer.elements) else ""
        self.write(f"{buffer.name} = {subspan} : !stream.binding -> {buffer.type}{size}")
        return buffer

    def text(self, name: str, attributes: Mapping[str, Size], shares: int = 0) -> str:
        """With `shares`, the workgroups claim their numbers, and the last operand has so many counters for that.

        If those workgroups are of an open number, that comes just before the counters.
        """
        has_spares = bool(shares) and is_open(self.workgroups)
        bindings = [f"%binding{at}: !stream.binding" for at in range(len(self.inputs) + len(self.outputs))]
        further = [*(f"%{symbol}: index" for symbol in self.symbols), *["%needed: index"] * has_spares]
        further += ["%claims: !stream.binding"] * bool(shares)
        bindings[len(self.inputs) : len(self.inputs)] = further
        facts = "".join(
            f"{key} = {OPEN_COUNT if is_open(value) else value} : i64, " for key, value in attributes.items()
        )
        fields = {"workload": "", "count": f"%count = arith.constant {self.workgroups} : index"}
        if is_open(self.workgroups):
            fields = {"workload": "%count: index", "count": ""}
        lines = ["  scf.if %has_work {", *self._lines, "  }"] if has_spares else self._lines
        body = "".join(f"    {line}\n" for line in (*workgroup_number(shares, has_spares), *self._prologue, *lines))
        return _TEXT.substitute(fields, name=name, bindings=", ".join(bindings), facts=facts + _LOWER_ONLY, body=body)

    def stack_memory(self, name: str, elements: int, dtype: DType) -> Buffer:
        """Returns a small buffer on the stack. The same arguments give the same one."""
        if (name, elements, dtype) not in self._memories:
            buffer = Buffer("", elements, dtype)
            with self._in_prologue():
                alloca = self.let(f'"memref.alloca"() {_ALLOCA} : () -> {buffer.type}')
            self._memories[name, elements, dtype] = replace(buffer, name=alloca)
        return self._memories[name, elements, dtype]

    def workgroup_memory(self, name: str, elements: Size, dtype: DType) -> Buffer:
        """Returns the workgroup's share of a further result of the dispatch. The same arguments give the same one."""
        if (name, elements, dtype) not in self._memories:
            share = round_up(elements, _LINE_BYTES // dtype.size_bytes)
            self.results.append(TensorType((self.workgroups, share), dtype))
            self.has_scratch = True
            with self._in_prologue():
                self.outputs.append(self._bound(len(self.inputs) + len(self.outputs), self.results[-1]))
                self._memories[name, elements, dtype] = self.outputs[-1].moved(self.workgroup * share)
        return self._memories[name, elements, dtype]

    def write(self, line: str) -> None:
        self._lines.append("  " * max(1, len(self._scopes) - 1) + line)

    def _fresh(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def let(self, op: str) -> str:
        self.write(f"{(name := self._fresh())} = {op}")
        return name

    def pure(self, op: str) -> str:
        for scope in self._scopes:
            if op in scope:
                return scope[op]
        self._scopes[-1][op] = self.let(op)
        return self._scopes[-1][op]

    def _name(self, index: Index) -> str:
        return index.name if isinstance(index, Counter) else written(index, self.pure, self._symbol)

    def _symbol(self, symbol: Symbol) -> str:
        if symbol not in self.symbols:
            self.symbols.append(symbol)
        return f"%{symbol}"

    def index(self, op: str, left: Index, right: Index) -> Index:
        if isinstance(left, Size) and isinstance(right, Size):
            return _FOLDED[op](left, right)
        return Counter(self.pure(f"arith.{op} {self._name(left)}, {self._name(right)} : index"), self)

    def as_index(self, vector: Vector) -> Index:
        """Returns the first lane of a vector of integers."""
        lane = self.pure(f"vector.extract {vector.name}[0] : {vector.dtype} from {vector.type}")
        return Counter(self.pure(f"arith.index_castui {lane} : {vector.dtype} to index"), self)

    def as_vector(self, index: Index, lanes: int = 1) -> Vector:
        """Returns the index in each lane of i32."""
        number = self.pure(f"arith.index_castui {self._name(index)} : index to i32")
        return Vector(self.pure(f"vector.broadcast {number} : i32 to vector<{lanes}xi32>"), lanes, I32)

    def counting(self, first: Index, step: Size, lanes: int) -> Vector:
        """Returns `first`, `first + step` and so on, in i64."""
        number = self.pure(f"arith.index_castui {self._name(first)} : index to i64")
        firsts = Vector(self.pure(f"vector.broadcast {number} : i64 to vector<{lanes}xi64>"), lanes, I64)
        steps = self.convert(self.as_vector(step, lanes), I64)
        return self.multiply_add(steps, self.constant(str(list(range(lanes))), lanes, I64), firsts)

    def least(self, left: Index, right: Index) -> Index:
        """A `left` that has gone below zero counts as very large, unless both are sizes."""
        return self.index("minui", left, right)

    def most(self, left: Index, right: Index) -> Index:
        return self.index("maxsi", left, right)

    def below(self, left: Index, right: Index) -> bool | str:
        """Returns a condition. A `left` that has gone below zero counts as very large."""
        if isinstance(left, int) and isinstance(right, int):
            return 0 <= left < right
        if isinstance(left, Size) and isinstance(right, Size) and known_equal(left, right):
            return False
        return self.pure(f"arith.cmpi ult, {self._name(left)}, {self._name(right)} : index")

    def both(self, one: bool | str, other: bool | str) -> bool | str:
        if isinstance(one, bool) or isinstance(other, bool):
            return one and other if other is not True else one
        return self.pure(f"arith.andi {one}, {other} : i1")

    def any_nan(self, vector: Vector) -> str:
        """Returns the condition that some lane is a NaN."""
        lanes = self.compare("uno", vector, vector)
        return self.pure(f"vector.reduction <or>, {lanes.name} : {lanes.type} into i1")

    def rarely(self, condition: str) -> str:
        """Returns the same condition, and tells LLVM to keep what it leads to out of the hot path."""
        return self.pure(f"llvm.intr.expect {condition}, {self.pure('arith.constant false')} : i1")

    @contextmanager
    def _region(self, head: str) -> Iterator[None]:
        self.write(f"{head} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.write("}")

    @contextmanager
    def loop(self, start: Index, end: Index, step: Size = 1) -> Iterator[Index]:
        """Opens a loop, and gives its counter. One that is known to run once is not written."""
        runs_once = (start, end) == (0, step)
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            runs_once = runs_once or start < end <= start + step
        if runs_once:
            yield start
            return
        counter = Counter(self._fresh(), self)
        with self._region(f"scf.for {counter.name} = {self._name(start)} to {self._name(end)} step {self._name(step)}"):
            yield counter

    def fold(
        self, bounds: tuple[Index, Index, int], values: Sequence[Vector], body: Callable[..., Sequence[Vector]]
    ) -> list[Vector]:
        """Writes a loop that carries vectors. `body` takes the counter and the vectors, and returns the next ones."""
        start, end, step = map(self._name, bounds)
        counter, results = Counter(self._fresh(), self), self._fresh()
        carried = [Vector(self._fresh(), value.lanes, value.dtype) for value in values]
        types = ", ".join(value.type for value in values)
        firsts = ", ".join(f"{inner.name} = {value.name}" for inner, value in zip(carried, values, strict=True))
        loop = f"scf.for {counter.name} = {start} to {end} step {step} iter_args({firsts}) -> ({types})"
        with self._region(f"{results}:{len(values)} = {loop}"):
            self.write(f"scf.yield {', '.join(value.name for value in body(counter, carried))} : {types}")
        return [Vector(f"{results}#{at}", value.lanes, value.dtype) for at, value in enumerate(values)]

    def fold_in_pieces(
        self, length: Size, size: int, values: Sequence[Vector], body: Callable[..., list[Vector]]
    ) -> list[Vector]:
        """Carries vectors over a run of elements. `body` takes each piece's start, the vectors and its length."""
        rest = length % size
        totals = self.fold((0, length - rest, size), values, lambda at, carried: body(at, carried, size))
        tail = partial(body, length - rest, totals, tail_of(size, rest))
        return self.branch(self.below(0, rest), tail, lambda: totals)

    def branch(self, condition: bool | str, then: Clause, otherwise: Clause = lambda: None) -> list[Vector]:
        """Writes what `then` writes under the condition, and what `otherwise` writes under its opposite."""
        if isinstance(condition, bool):
            return (then() if condition else otherwise()) or []
        results, start, opening = self._fresh(), len(self._lines), f"scf.if {condition}"
        for head in (opening, "else"):
            with self._region(head):
                if values := (then() if head == opening else otherwise()) or []:
                    types = ", ".join(value.type for value in values)
                    self.write(f"scf.yield {', '.join(value.name for value in values)} : {types}")
        if values:
            self._lines[start] = self._lines[start].replace(
                opening, f"{results}:{len(values)} = {opening} -> ({types})"
            )
        return [Vector(f"{results}#{at}", value.lanes, value.dtype) for at, value in enumerate(values)]

    def piece(self, start: Index, extent: Size, size: int, body: Callable[[Length], None]) -> None:
        """Writes `body` for the piece of `extent` that begins at `start`: of `size`, or shorter if it is the last."""
        whole, rest = extent - extent % size, extent % size
        is_whole = self.below(start, whole) if whole != 0 and rest != 0 else rest == 0
        self.branch(is_whole, lambda: body(size), lambda: body(tail_of(size, rest)))

    def tile(self, start: Index, extent: Size, size: int, body: Callable[[Index, int], None]) -> None:
        """Writes an unrolled `body` for the tile at `start`. A tail of an open size goes in powers of two."""
        rest = extent % size

        def tail() -> None:
            for power in reversed([1 << bit for bit in range((size - 1).bit_length())]):
                done = start + rest // (2 * power) * (2 * power)
                self.branch(self.below(0, rest // power % 2), partial(body, done, power))

        if is_open(rest):
            self.branch(self.below(start, extent - rest), partial(body, start, size), tail)
        else:
            self.piece(start, extent, size, lambda length: body(start, most_of(length)))

    def spans(self, length: Length, lanes: int) -> Sequence[tuple[int, Length]]:
        """Cuts a piece into vectors, and returns the first element of each with the number that it holds."""
        room = most_of(length)
        whole = [(first, min(lanes, room - first)) for first in range(0, room, lanes)]
        if not isinstance(length, Ragged):
            return whole
        return [(first, Ragged(n, self.least(self.most(length.count - first, 0), n))) for first, n in whole]

    def in_vectors(self, length: Size | Ragged, lanes: int, body: Callable[[Index, Length], None]) -> None:
        """Writes `body` for each vector of a run of elements. It gets the vector's position, and how many it holds."""
        count = count_of(length)
        rest = count % lanes
        if (whole := count - rest) != 0:
            with self.loop(0, whole, lanes) as at:
                body(at, lanes)
        self.branch(self.below(0, rest), partial(body, whole, tail_of(lanes, rest)))

    def constant(self, literal: str, lanes: int, dtype: DType) -> Vector:
        """`literal` is as MLIR spells a scalar, with or without its type."""
        number = literal.partition(" : ")[0]
        return Vector(self.pure(f"arith.constant dense<{number}> : vector<{lanes}x{dtype}>"), lanes, dtype)

    def zeros(self, lanes: int, dtype: DType) -> Vector:
        return self.constant("0.0" if dtype.is_float else "0", lanes, dtype)

    def apply(
        self, op: str, *operands: Vector, dtype: DType | None = None, attributes: Mapping[str, str] | None = None
    ) -> Vector:
        """Writes an elementwise op. Its result has the last operand's type, unless `dtype` is given."""
        result = Vector("", operands[0].lanes, dtype or operands[-1].dtype)
        listed = ", ".join(f"{name} = {value}" for name, value in (attributes or {}).items())
        names, types = ", ".join(vector.name for vector in operands), ", ".join(vector.type for vector in operands)
        return replace(result, name=self.pure(f'"{op}"({names}) {{{listed}}} : ({types}) -> {result.type}'))

    def multiply_add(self, left: Vector, right: Vector, total: Vector) -> Vector:
        if total.dtype.is_float:
            name = self.let(f"vector.fma {left.name}, {right.name}, {total.name} : {total.type}")
            return Vector(name, total.lanes, total.dtype)
        return self.apply("arith.addi", self.apply("arith.muli", left, right), total)

    def convert(self, vector: Vector, dtype: DType, is_signed: bool = True) -> Vector:
        """`is_signed` is said of the vector, if it holds integers."""
        if vector.dtype == dtype:
            return vector
        if dtype.is_float and not vector.dtype.is_float:
            return self.apply("arith.sitofp", self.convert(vector, I32, is_signed), dtype=dtype)
        if vector.dtype.is_float and not dtype.is_float:
            return self.convert(self.apply("arith.fptosi", vector, dtype=I32), dtype)
        widen, narrow = ("extf", "truncf") if dtype.is_float else ("extsi" if is_signed else "extui", "trunci")
        return self.apply(f"arith.{widen if dtype.bits > vector.dtype.bits else narrow}", vector, dtype=dtype)

    def compare(self, predicate: str, left: Vector, right: Vector) -> Vector:
        name = self.pure(f"arith.cmpf {predicate}, {left.name}, {right.name} : {left.type}")
        return Vector(name, left.lanes, _BIT)

    def bitcast(self, vector: Vector, dtype: DType) -> Vector:
        """Returns the same bits as lanes of another type."""
        result = Vector("", vector.lanes * vector.dtype.bits // dtype.bits, dtype)
        if dtype == vector.dtype:
            return vector
        return replace(result, name=self.pure(f"llvm.bitcast {vector.name} : {vector.type} to {result.type}"))

    def intrinsic(self, name: str, result: Vector, *operands: Vector) -> Vector:
        """Calls an intrinsic of LLVM's, whose result has the type of `result`."""
        names, types = ", ".join(vector.name for vector in operands), ", ".join(vector.type for vector in operands)
        return replace(
            result, name=self.let(f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) -> {result.type}')
        )

    def assembly(self, text: str, *operands: Buffer | Index) -> None:
        """Writes inline assembly, which may touch any memory. `$0` and so on hold a buffer's address, or a number."""
        numbers = [self._address(operand) if isinstance(operand, Buffer) else operand for operand in operands]
        names = [self.pure(f"arith.index_castui {self._name(number)} : index to i64") for number in numbers]
        constraints, types = ",".join(["r"] * len(names) + ["~{memory}"]), ", ".join(["i64"] * len(names))
        self.write(f'llvm.inline_asm has_side_effects "{text}", "{constraints}" {", ".join(names)} : ({types}) -> ()')

    def clobber(self, registers: Sequence[str]) -> None:
        """Writes no instruction, but leaves LLVM no value in these registers."""
        constraints = ",".join(f"~{{{name}}}" for name in registers)
        self.write(f'llvm.inline_asm has_side_effects "", "{constraints}" : () -> ()')

    def assembly_result(self, text: str, register: str, clobbered: Sequence[str]) -> Index:
        """Writes inline assembly without operands, and returns what it leaves in a register."""
        constraints = ",".join([f"={{{register}}}", *(f"~{{{name}}}" for name in (*clobbered, "memory"))])
        number = self.let(f'llvm.inline_asm has_side_effects "{text}", "{constraints}" : () -> i64')
        return Counter(self.pure(f"arith.index_castui {number} : i64 to index"), self)

    def _address(self, buffer: Buffer) -> Index:
        """A binding may start inside a larger allocation, so its offset counts."""
        of_buffer, fields = f"{buffer.name} : {buffer.type}", self._fresh()
        self.write(
            f"{fields}:4 = memref.extract_strided_metadata {of_buffer} -> memref<{buffer.stored}>{', index' * 3}"
        )
        base = Counter(self.pure(f"memref.extract_aligned_pointer_as_index {of_buffer} -> index"), self)
        return base + (Counter(f"{fields}#1", self) + buffer.start) * buffer.stored.size_bytes

    def select(self, condition: bool | str, then: Vector, otherwise: Vector) -> Vector:
        if isinstance(condition, bool):
            return then if condition else otherwise
        name = self.pure(f"arith.select {condition}, {then.name}, {otherwise.name} : {then.type}")
        return Vector(name, then.lanes, then.dtype)

    def shuffle(self, left: Vector, right: Vector, lanes: Sequence[int]) -> Vector:
        name = self.pure(f"vector.shuffle {left.name}, {right.name} {list(lanes)} : {left.type}, {right.type}")
        return Vector(name, len(lanes), left.dtype)

    def across(self, combine: Callable[[Vector, Vector], Vector], vectors: Sequence[Vector]) -> Vector:
        """Combines all lanes of all the vectors, and returns the outcome in each lane."""
        total = reduce(combine, vectors)
        for bit in reversed(range(total.lanes.bit_length() - 1)):
            swapped = self.shuffle(total, total, [lane ^ (1 << bit) for lane in range(total.lanes)])
            total = combine(total, swapped)
        return total

    def first_lanes(self, vector: Vector, count: Length, others: Vector) -> Vector:
        """Returns so many lanes of the vector, and after them those of `others`."""
        if isinstance(count, Ragged):
            return self.apply(
                "arith.select", Vector(self._mask(vector.lanes, count), vector.lanes, _BIT), vector, others
            )
        lanes = [*range(count), *range(vector.lanes + count, 2 * vector.lanes)]
        return self.shuffle(vector, others, lanes) if count < vector.lanes else vector

    def _mask(self, lanes: int, count: Length) -> str:
        if isinstance(count, Ragged):
            return self.pure(f"vector.create_mask {self._name(count.count)} : vector<{lanes}xi1>")
        return self.pure(f"vector.constant_mask [{count}] : vector<{lanes}xi1>")

    def _place(self, buffer: Buffer, at: Index) -> str:
        return f"{buffer.name}[{self._name(buffer.start + at)}]"

    def _reader(self, buffer: Buffer) -> Callable[[str], str]:
        """An operand never changes, so one read of a place serves for all."""
        return self.pure if any(buffer.name == operand.name for operand in self.inputs) else self.let

    def load(self, buffer: Buffer, at: Index, lanes: int, count: Length | None = None, stride: Size = 1) -> Vector:
        """Reads `count` elements that lie `stride` apart, and fills the other lanes with zeros. Stride 0 broadcasts."""
        count = lanes if count is None else count
        read = self._reader(buffer)
        type, dtype = f"vector<{lanes}x{buffer.stored}>", buffer.stored
        if stride == 0:
            element = read(f"memref.load {self._place(buffer, at)} : {buffer.type}")
            name = self.pure(f"vector.broadcast {element} : {dtype} to {type}")
        elif stride != 1:
            return self.gather(buffer, at, lanes, count, stride)
        elif count == lanes:
            name = read(f"vector.load {self._place(buffer, at)} : {buffer.type}, {type}")
        else:
            operands = f"{self._place(buffer, at)}, {self._mask(lanes, count)}, {self.zeros(lanes, dtype).name}"
            name = read(f"vector.maskedload {operands} : {buffer.type}, vector<{lanes}xi1>, {type} into {type}")
        return self.convert(Vector(name, lanes, dtype), buffer.dtype)

    def gather(self, buffer: Buffer, at: Index, lanes: int, count: Length, stride: Size) -> Vector:
        """Reads `count` elements one by one, and fills the other lanes with zeros."""
        read, vector = self._reader(buffer), self.zeros(lanes, buffer.stored)

        def with_element(lane: Index, vectors: Sequence[Vector]) -> list[Vector]:
            element = read(f"memref.load {self._place(buffer, at + lane * stride)} : {buffer.type}")
            insert = (
                f"vector.insert {element}, {vectors[0].name} [{self._lane(lane)}] : {vector.dtype} into {vector.type}"
            )
            return [replace(vector, name=self.pure(insert))]

        if isinstance(count, Ragged):
            (vector,) = self.fold((0, count.count, 1), [vector], with_element)
        else:
            for lane in range(count):
                (vector,) = with_element(lane, [vector])
        return self.convert(vector, buffer.dtype)

    def _lane(self, lane: Index) -> str:
        return str(lane) if isinstance(lane, int) else self._name(lane)

    def store(self, vector: Vector, buffer: Buffer, at: Index, count: Length | None = None, stride: Size = 1) -> None:
        """Writes the first `count` lanes, `stride` apart, in the buffer's type."""
        count = vector.lanes if count is None else count
        if vector.dtype.name == "i1":
            vector = self.apply("arith.extui", vector, dtype=buffer.stored)
        vector = self.convert(vector, buffer.stored)

        def put(lane: Index) -> None:
            element = self.pure(f"vector.extract {vector.name}[{self._lane(lane)}] : {vector.dtype} from {vector.type}")
            self.write(f"memref.store {element}, {self._place(buffer, at + lane * stride)} : {buffer.type}")

        if isinstance(count, Ragged) and stride != 1:
            with self.loop(0, count.count) as counter:
                put(counter)
            return
        if isinstance(count, Ragged):
            operands = f"{self._place(buffer, at)}, {self._mask(vector.lanes, count)}, {vector.name}"
            self.write(f"vector.maskedstore {operands} : {buffer.type}, vector<{vector.lanes}xi1>, {vector.type}")
            return
        if stride != 1:
            for lane in range(count):
                put(lane)
            return
        if count < vector.lanes:
            # Several short stores, since a masked one takes dozens of cycles on some cores.
            vector = self.shuffle(vector, vector, range(count))
        self.write(f"vector.store {vector.name}, {self._place(buffer, at)} : {buffer.type}, {vector.type}")

    def fill(self, buffer: Buffer, length: Size, vector: Vector) -> None:
        self.in_vectors(length, vector.lanes, partial(self.store, vector, buffer))

    def prefetch(self, buffer: Buffer, at: Index, to_write: bool = False, level: int = 2) -> None:
        """Asks for a line in the cache of that level. A position past the buffer's end does no harm."""
        use = "write" if to_write else "read"
        self.write(f"memref.prefetch {self._place(buffer, at)}, {use}, locality<{4 - level}>, data : {buffer.type}")

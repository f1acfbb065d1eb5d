"""Grows one match from its op: back through the views and the decoding of its operands, and on through its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilegauge.ir.access import Access, View, row_major
from tilegauge.ir.epilogue import Encoding, Input, RowReduction, Step, append_body, is_elementwise
from tilegauge.ir.loops import Axis, Loops, dilution
from tilegauge.ir.match import ROWS, Match
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.quantized import Decoding, Scalar, decoding
from tilegauge.ir.reads import RESHAPES, Read, holds_bytes, shape_of, view_of
from tilegauge.ir.roots import MAXIMA, Reduction, fill_of, reduction_of, row_loops
from tilegauge.ir.subgraph import Subgraph, function_text, way_to_constant
from tilegauge.ir.types import DTYPES, F32, I8, I32, DType

_MOST_BYTE_PRODUCTS = 2**31 // 255**2  # whose sum an i32 always holds
_SELECTIONS = ("arith.cmp", "arith.select", "arith.max", "arith.min")


def _constant(value: Value) -> Op | None:
    """Returns the op that gives the value, if that is one number throughout."""
    op = value.producer
    return op if op and op.name == "arith.constant" and op.number("value") is not None else None


def _literal(constant: Op, dtype: DType) -> Step:
    number = constant.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    return Step(constant.name, (), {"value": number}, dtype)


def _comes_from_reduction(value: Value) -> bool:
    """Says whether the value may be part of another match's epilogue."""
    op = value.producer
    if op is None or len(value.users) > 1:
        return False
    return bool(reduction_of(op)) or (is_elementwise(op) and any(map(_comes_from_reduction, op.operands[:-1])))


class MatchBuilder:
    """`order` has the function's ops by position, and `claimed` those that belong to earlier matches."""

    def __init__(self, op: Op, loops: Loops, order: dict[Op, int], claimed: set[Op]) -> None:
        self._op, self._loops, self._order, self._claimed = op, loops, order, claimed
        self.chain = [op]
        self._is_rows = False
        self._shared: list[Op] = []
        self._inputs: list[tuple[Op, int]] = []
        self._steps: list[Step | Input] = []
        # For each result of the chain: its position among the steps, and how the loops walk it.
        self._values: dict[Value, tuple[int, Access]] = {}

    def match(self, reduction: Reduction, constant_weights: bool) -> Match | None:
        op = self._op
        reads, outside = self._reads()
        decodings = self._decodings(reduction, reads, outside)
        if not reads or not (decodings or reduction.is_plain):
            return None
        if decodings:
            operands, position = self._decoded(decodings)
        else:
            operands, position = [self._input(read) for read in reads[: len(reduction.terms)]], 0
        self._values[op.results[0]] = self._start(reduction.combiner, position), Access.of(self._loops.result)
        self._grow()
        lhs, rhs = operands[0], operands[1] if operands[1:] else None
        is_zero_point = bool(rhs and lhs.encoding and not holds_bytes(op.operands[0]))
        padding = outside.attribute("value") if outside and not is_zero_point else None
        match = replace(self._finished(op.name, lhs), combiner=reduction.combiner, rhs=rhs, outside=padding)
        if rhs and constant_weights:
            subgraph = replace(match.subgraph, weights=way_to_constant(*self._inputs[rhs.argument]))
            match = replace(match, subgraph=subgraph, constant_weights=True)
        return replace(match, dilution=dilution(op))

    def rows_match(self) -> Match | None:
        """Returns None unless elementwise work follows, which gives a value for each element or for each row."""
        self._is_rows = True
        lhs = self._input(self._read(self._op, 0, Access.of(self._loops.lhs)))
        self._add_reduction(self._op, 0)
        self._grow()
        return self._finished(ROWS, lhs) if self.chain[1:] else None

    def _finished(self, op: str, lhs: Input) -> Match:
        result = self.chain[-1].results[0]
        types = [value.type.static for value in (result, *(user.operands[at] for user, at in self._inputs))]
        result_type, *arguments = (type for type in types if type)
        access, epilogue = self._values[result][1], tuple(self._steps)
        subgraph = Subgraph.of(self.chain, self._shared, self._inputs)
        members = sorted({*self.chain, *self._shared}, key=lambda member: self._order.get(member, -1))
        source = function_text(members, self._inputs)
        nodes = tuple(place.name for member in self.chain for place in member.places if place.line is None)
        return Match(op, self._loops, lhs, access, epilogue, tuple(arguments), result_type, subgraph, nodes, source)

    def _read(self, user: Op, operand: int, access: Access) -> Read:
        return Read(user, operand, access, self._loops.extents)

    def _input(self, read: Read) -> Input:
        """Makes an argument of the furthest tensor that has the operand's elements."""
        read = read.behind_views(self._claimed)
        self._shared += read.passed
        if (read.user, read.operand) not in self._inputs:
            self._inputs.append((read.user, read.operand))
        assert read.value.type.dtype
        access = read.access if read.takes_views else Access.of(self._loops.lhs)
        return Input(self._inputs.index((read.user, read.operand)), read.value.type.dtype, access)

    def _add(self, step: Step | Input) -> int:
        self._steps.append(step)
        return len(self._steps)

    def _reads(self) -> tuple[list[Read], Op | None]:
        """Returns how the op reads its inputs, with the constant that an image is padded with."""
        op, loops = self._op, self._loops
        lhs, outside = self._image() if loops.windowed else (self._read(op, 0, Access.of(loops.lhs)), None)
        reads = [lhs, self._read(op, 1, Access.of(loops.rhs))]
        for at in range(2, len(op.operands) - 1):
            if not (view := View.of(op.indexing_maps[at], shape_of(op.operands[at]))):
                return [], None
            strides = {f"d{loop}": stride for loop, stride in enumerate(view.strides) if stride}
            reads.append(self._read(op, at, Access(strides, view.offset)))
        return reads, outside

    def _image(self) -> tuple[Read, Op | None]:
        """Reads the windowed operand from before its padding, by loops of its own: one for each of its axes."""
        passed, outside = [self._op], None
        low = (0,) * len(self._loops.lhs.axes)
        trim = self._op.operands[0].producer
        if (
            trim
            and trim.name == "tensor.extract_slice"
            and view_of(trim) == View(row_major(shape_of(trim.operands[0])))
        ):
            passed.append(trim)
        pad = passed[-1].operands[0].producer
        if pad and pad.name == "tensor.pad" and len(pad.operands) == 1 and pad.operands[0].type.static:
            widths = zip(self._loops.lhs.axes, pad.integers("static_low"), pad.integers("static_high"), strict=True)
            on_windows = all(min(pair) >= 0 if axis.loop is None else pair == [0, 0] for axis, *pair in widths)
            if on_windows and (outside := _constant(pad.body[-1].operands[0])):
                passed.append(pad)
                low = pad.integers("static_low")
        shape = shape_of(passed[-1].operands[0])
        sizes = zip(self._loops.lhs.axes, shape, low, strict=True)
        image = replace(self._loops.lhs, axes=tuple(Axis(extent, axis.terms, pad) for axis, extent, pad in sizes))
        self._loops = replace(self._loops, lhs=image)
        extents = {f"axis{at}": extent for at, extent in enumerate(shape)}
        return Read(passed[-1], 0, Access.dense(extents), extents, tuple(passed[1:]), takes_views=False), outside

    def _decodings(self, reduction: Reduction, reads: Sequence[Read], outside: Op | None) -> list[Decoding]:
        """Returns how each term comes from a byte. It is all of them or none, and none for plain signed bytes."""
        loops, terms = self._loops, reduction.terms
        decodings = [decoding(Scalar(term, self._op, reads, self._claimed)) for term in terms] if reads else []
        found = [one for one in decodings if one and one.is_even_along(loops.reductions)]
        are_bytes = [holds_bytes(read.value) for read in reads[: len(terms)]]
        if len(found) < len(terms) or (reduction.is_plain and all(are_bytes)):
            return []
        if loops.windowed:
            image, extents = found[0], reads[0].extents
            is_dense = image.byte.access.runs(extents) == reads[0].access.runs(extents) and not image.byte.access.offset
            is_whole = shape_of(image.byte.value) == shape_of(reads[0].value)
            if not (is_dense and is_whole and image.is_even_along(extents)):
                return []
        if len(terms) == 1:
            return found if loops.result.dtype == F32 else []
        is_zero_padded = not outside or are_bytes[0] or (outside.number("value") == 0 and reduction.is_plain)
        return found if is_zero_padded and (loops.depth <= _MOST_BYTE_PRODUCTS or loops.result.dtype == I32) else []

    def _decoded(self, decodings: Sequence[Decoding]) -> tuple[list[Input], int]:
        """Makes the bytes the operands. Returns them with the position of the reduction's value in the op's type."""
        operands = [self._input(one.byte) for one in decodings]
        scales = []
        for at, one in enumerate(decodings):
            self._shared += one.passed
            zero_point = self._zero_point(one.zero_point, one.is_signed) if one.zero_point else 0
            scales.append(self._parameter(one.scale) if one.scale else 0)
            operands[at] = replace(operands[at], encoding=Encoding(one.is_signed, zero_point, scales[-1]))
        loops, dtype = self._loops, self._loops.result.dtype
        self._loops = replace(loops, lhs=replace(loops.lhs, dtype=I8))
        if len(operands) == 2:
            self._loops = replace(
                self._loops, rhs=replace(loops.rhs, dtype=I8), result=replace(loops.result, dtype=I32)
            )
        # The last step is what is stored, so a value that needs no conversion gets one that changes nothing.
        name = "bitcast" if dtype == self._loops.result.dtype else "sitofp" if dtype.is_float else "extsi"
        position = self._add(Step(f"arith.{name}", (0,), {}, dtype))
        if len(operands) == 2 and any(scales):
            scale = self._add(Step("arith.mulf", tuple(scales), {}, F32)) if all(scales) else max(scales)
            position = self._add(Step("arith.mulf", (position, scale), {}, F32))
        return operands, position

    def _parameter(self, scalar: Scalar) -> int:
        if scalar.read and scalar.read.value.type.static:
            step = self._input(scalar.read)
            is_single = not scalar.read.takes_views  # an image's has been found to be one number
            return self._add(replace(step, access=Access({}, scalar.read.access.offset)) if is_single else step)
        assert scalar.constant and scalar.value.type.dtype
        return self._add(_literal(scalar.constant, scalar.value.type.dtype))

    def _zero_point(self, scalar: Scalar, is_signed: bool) -> int:
        position = self._parameter(scalar)
        dtype = self._steps[-1].dtype
        if dtype == I32:
            return position
        widening = "extsi" if is_signed else "extui"
        name = "fptosi" if dtype.is_float else widening if dtype.bits < I32.bits else "trunci"
        return self._add(Step(f"arith.{name}", (position,), {}, I32))

    def _start(self, combiner: str, position: int) -> int:
        """Adds the step that takes in what the op's result starts from, and returns the result's position."""
        last = len(self._op.operands) - 1
        dtype = self._op.results[0].type.dtype
        assert dtype
        if filled := fill_of(self._op.operands[last]):
            self._shared += filled
            if filled[1].number("value") == 0 and combiner not in MAXIMA:
                return position
            start = self._add(_literal(filled[1], dtype))
        else:
            start = self._add(self._input(self._read(self._op, last, Access.of(self._loops.result))))
        return self._add(Step(combiner, (position, start), {}, dtype))

    def _add_reduction(self, op: Op, position: int) -> None:
        combiner, filled = op.body[-1].operands[0].producer, fill_of(op.operands[1])
        dtype = op.results[0].type.dtype
        assert combiner and filled and dtype
        self._shared += filled
        self._steps.append(RowReduction(combiner.name, (position,), {"start": filled[1].attributes["value"]}, dtype))
        self._values[op.results[0]] = len(self._steps), Access.of(self._loops.rhs)

    def _grow(self) -> None:
        """Takes the users in order while it can, and then goes back to where only the last result was used outside."""
        lists: tuple[list[Any], ...] = (self.chain, self._shared, self._inputs, self._steps)
        kept, ends_in_bytes = [len(items) for items in lists], False
        sizes = {self._loops.result.type.elements, *([self._loops.rhs.type.elements] if self._is_rows else [])}
        while users := [user for value in self._values for user in value.users if user not in self.chain]:
            if not all(user in self._order for user in users):
                break
            user = min(users, key=self._order.__getitem__)
            if user in self._claimed or not self._take(user):
                break
            self.chain.append(user)
            is_closed = all(other in self.chain for op in self.chain[:-1] for other in op.results[0].users)
            is_whole = math.prod(shape_of(user.results[0])) in sizes and not user.reductions
            is_computed = user.name not in RESHAPES and self._values[user.results[0]][0] == len(self._steps)
            # Bytes are decoded by the match that reads them, so that they are what lies in memory between the two.
            if is_closed and is_whole and is_computed and (holds_bytes(user.results[0]) or not ends_in_bytes):
                kept, ends_in_bytes = [len(items) for items in lists], holds_bytes(user.results[0])
        for items, length in zip(lists, kept, strict=True):
            del items[length:]

    def _take(self, op: Op) -> bool:
        """Adds a user of the chain to the epilogue, if it can be part of one."""
        if len(op.results) != 1 or not all(value.type.static for value in (*op.operands, *op.results)):
            return False
        if op.name in RESHAPES:
            self._values[op.results[0]] = self._values[op.operands[0]]
            return True
        if not op.indexing_maps or op.operands[-1] in self._values:
            return False
        if self._is_rows and (loops := row_loops(op)):
            position, access = self._values[op.operands[0]]
            self._add_reduction(op, position)
            is_alike = loops.lhs.type.shape[-1] == self._loops.lhs.type.shape[-1]
            return is_alike and access.runs(self._loops.extents) == [(self._loops.lhs.type.elements, 1)]
        if op.name == "linalg.transpose":
            return self._take_transposition(op)
        return is_elementwise(op) and self._take_elementwise(op)

    def _take_transposition(self, op: Op) -> bool:
        """The result can be stored where it is going, as long as its vectors stay whole."""
        position, access = self._values[op.operands[0]]
        order, distances = op.integers("permutation"), row_major(shape_of(op.results[0]))
        view = View([distances[order.index(axis)] for axis in range(len(order))])
        moved = access.through(self._loops.extents, shape_of(op.operands[0]), view)
        if moved is None or self._loops.windowed or order[-1] != len(order) - 1:
            return False
        self._values[op.results[0]] = position, moved
        return True

    def _take_elementwise(self, op: Op) -> bool:
        extents, shape = self._loops.extents, shape_of(op.results[0])
        *inputs, _ = op.operands
        first = next(at for at, value in enumerate(inputs) if value in self._values)
        if any(map(_comes_from_reduction, inputs[:first])):
            return False  # of two matches that meet in one op, that of the earlier operand takes it
        if op.indexing_maps[-1].loops != tuple(range(len(shape))):
            return False
        own = self._values[inputs[first]][1]
        if shape_of(inputs[first]) != shape:
            # Only a row's value may be broadcast, and only along its row.
            if not self._is_rows or math.prod(shape) != self._loops.result.type.elements:
                return False
            own = Access.of(self._loops.result)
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
                position = self._operand(self._read(op, at, access))
            positions.append(position)
        self._values[op.results[0]] = append_body(op, positions, self._steps), own
        return True

    def _operand(self, read: Read) -> int:
        """Adds what an op of the epilogue reads from outside, and returns its position."""
        constant, dtype = _constant(read.value), read.value.type.dtype
        if constant and dtype and all(step.name.startswith(_SELECTIONS) for step in read.user.body[:-1]):
            self._shared += [*read.passed, constant]  # a clip's bound, which is the same in every layer
            return self._add(_literal(constant, dtype))
        read = read.behind_views(self._claimed)
        if not self._comes_from_bytes(read):
            return self._add(self._input(read))
        reads = read.of_producer(self._claimed)
        return append_body(reads[0].user, [self._operand(inner) for inner in reads], self._steps)

    def _comes_from_bytes(self, read: Read) -> bool:
        """Says whether the tensor is a residual that is decoded from bytes."""
        sizes = [math.prod(shape_of(inner.value)) for inner in (read, *read.of_producer(self._claimed))]
        is_mapped = sizes[:2] == [self._loops.result.type.elements] * 2 and max(sizes[2:], default=0) < sizes[0]
        if holds_bytes(read.value) or not is_mapped:
            return False
        source = read.of_producer(self._claimed)[0]
        return holds_bytes(source.value) or self._comes_from_bytes(source)

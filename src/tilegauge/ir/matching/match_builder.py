"""Builds the match of a contraction or a pooling: back through the views and the decoding of its operands."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilegauge.ir.access import Access, View
from tilegauge.ir.marks import MAY_ROUND_ATTRIBUTE
from tilegauge.ir.matching.epilogue import Encoding, Input, Step, is_elementwise
from tilegauge.ir.matching.growth import Growth, literal
from tilegauge.ir.matching.images import image_of
from tilegauge.ir.matching.match import Blocks, Match
from tilegauge.ir.matching.quantized import Decoding, Scalar, decoding
from tilegauge.ir.matching.reads import Read, holds_bytes, shape_of
from tilegauge.ir.matching.roots import MAXIMA, Reduction, fill_of
from tilegauge.ir.matching.subgraph import way_to_constant
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import known_le, product
from tilegauge.ir.types import F32, I8, I32

_MOST_BYTE_PRODUCTS = 2**31 // 255**2  # whose sum an i32 always holds


class MatchBuilder(Growth):
    @property
    def _op(self) -> Op:
        return self.region.chain[0]

    def match(self, reduction: Reduction, constants: Collection[Value]) -> Match | None:
        op = self._op
        reads, outside = self._reads()
        # Weights that are spread over an open batch are no constant, but are a view of one.
        constant_weights = bool(reads) and reads[1].behind_views(self._claimed).value in constants
        decodings = self._decodings(reduction, reads, outside)
        if not reads or not (decodings or reduction.is_plain):
            return None
        blocks = None
        if decodings:
            operands, position = self._decoded(decodings)
        elif constant_weights and (weights := self._in_blocks(reduction, reads)):
            operands, position = [self.input(reads[0]), self._codes(weights.byte)], 0
            blocks = self._blocks(weights)
        else:
            operands, position = self._unscaled(reads[: len(reduction.terms)], constant_weights)
        lhs, rhs = operands[0], operands[1] if operands[1:] else None
        match = self.grown(op.name, lhs, self._start(reduction.combiner, position))
        is_zero_point = bool(rhs and lhs.encoding and not holds_bytes(op.operands[0]))
        padding = outside.attribute("value") if outside and not is_zero_point else None
        match = replace(match, combiner=reduction.combiner, rhs=rhs, outside=padding, blocks=blocks)
        if rhs and constant_weights:
            subgraph = replace(match.subgraph, weights=way_to_constant(*self.region.inputs[rhs.argument]))
            match = replace(match, subgraph=subgraph, constant_weights=True)
        return match

    def _in_blocks(self, reduction: Reduction, reads: Sequence[Read]) -> Decoding | None:
        """Returns how the weights come from unsigned codes, if they have a scale for each block of the reduction."""
        loops = self.loops
        is_plain = reduction.is_plain and loops.lhs.dtype == loops.result.dtype == F32 and not loops.windowed
        if not is_plain or len(reduction.terms) != 2 or len(loops.reductions) != 2:
            return None
        found = decoding(Scalar(reduction.terms[1], self._op, reads, self._claimed))
        if not found or found.is_signed or not found.is_even_along(loops.reductions[1:]):
            return None
        source, tables = found.byte.value.producer, [one and one.read for one in (found.scale, found.zero_point)]
        is_cast = source and source.name == "flow.tensor.bitcast" and holds_bytes(source.operands[0])
        has_tables = all(tables) and found.zero_point and holds_bytes(found.zero_point.value)
        return found if has_tables and (is_cast or holds_bytes(found.byte.value)) else None

    def _codes(self, read: Read) -> Input:
        source, dtype = read.value.producer, read.value.type.dtype
        if holds_bytes(read.value):
            return self.input(read)
        assert source and dtype
        packed = replace(read, user=source, operand=0, passed=(*read.passed, source), takes_views=False)
        return replace(self.input(packed), dtype=dtype, access=read.access)

    def _blocks(self, weights: Decoding) -> Blocks:
        self.region.shared += weights.passed
        scale, zero_point = (self.input(one.read) for one in (weights.scale, weights.zero_point) if one and one.read)
        return Blocks(scale, zero_point, self._op.has(MAY_ROUND_ATTRIBUTE))

    def _unscaled(self, reads: Sequence[Read], constant_weights: bool) -> tuple[list[Input], int]:
        """Makes arguments of the operands. A number that scales one, as in an attention, scales the sums instead.

        Returns them with the position of the reduction's value.
        """
        may_move = not self.loops.windowed and not constant_weights and self.loops.result.dtype == F32
        factors = [self._factors(read) if may_move else [read] for read in reads]
        operands, position = [self.input(read) for read, *_ in factors], 0
        for _, *numbers in factors:
            for number in numbers:
                position = self.add(Step("arith.mulf", (position, self.add(self.input(number))), {}, F32))
        return operands, position

    def _factors(self, read: Read) -> list[Read]:
        """Returns the tensor and the number whose product the operand is, or else the operand alone."""
        behind = read.behind_views(self._claimed)
        factors = behind.of_producer(self._claimed)
        if len(factors) != 2 or len(behind.value.users) > 1 or product(shape_of(factors[1].value)) != 1:
            return [read]
        step, *rest = factors[0].user.body
        is_product = step.name == "arith.mulf" and step.operands == factors[0].user.arguments[:2] and not rest[1:]
        return factors if is_product and step.results[0].type.dtype == F32 else [read]

    def _reads(self) -> tuple[list[Read], Op | None]:
        """Returns how the op reads its inputs, with the constant that an image is padded with."""
        op, loops = self._op, self.loops
        lhs, outside = self.read(op, 0, Access.of(loops.lhs)), None
        if loops.windowed:
            image = image_of(op, loops.lhs)
            self.loops, lhs, outside = replace(loops, lhs=image.operand), image.read, image.outside
        reads = [lhs, self.read(op, 1, Access.of(loops.rhs))]
        for at in range(2, len(op.operands) - 1):
            if not (view := View.of(op.indexing_maps[at], shape_of(op.operands[at]))):
                return [], None
            strides = {f"d{loop}": stride for loop, stride in enumerate(view.strides) if stride != 0}
            reads.append(self.read(op, at, Access(strides, view.offset)))
        return reads, outside

    def _decodings(self, reduction: Reduction, reads: Sequence[Read], outside: Op | None) -> list[Decoding]:
        """Returns how each term comes from a byte. It is all of them or none, and none for plain signed bytes."""
        loops, terms = self.loops, reduction.terms
        decodings = [decoding(Scalar(term, self._op, reads, self._claimed)) for term in terms] if reads else []
        found = [
            one for one in decodings if one and one.is_even_along(loops.reductions) and holds_bytes(one.byte.value)
        ]
        are_bytes = [holds_bytes(read.value) for read in reads[: len(terms)]]
        if len(found) < len(terms) or (reduction.is_plain and all(are_bytes)):
            return []
        if loops.windowed:
            image, extents = found[0], reads[0].extents
            is_dense = (
                image.byte.access.runs(extents) == reads[0].access.runs(extents) and image.byte.access.offset == 0
            )
            is_whole = shape_of(image.byte.value) == shape_of(reads[0].value)
            if loops.lhs.spread > 1 or not (is_dense and is_whole and image.is_even_along(extents)):
                return []
        if len(terms) == 1:
            return found if loops.result.dtype == F32 else []
        is_zero_padded = not outside or are_bytes[0] or (outside.number("value") == 0 and reduction.is_plain)
        return found if is_zero_padded and self._sums_in_i32() else []

    def _sums_in_i32(self) -> bool:
        """Says whether an i32 holds any sum of products of bytes, or all of it that is used."""
        if known_le(self.loops.depth, _MOST_BYTE_PRODUCTS) or self.loops.result.dtype == I32:
            return True
        users = self._op.results[0].users
        if len(users) != 1 or not is_elementwise(users[0]) or users[0].results[0].type.dtype != I32:
            return False
        return [step.name for step in users[0].body[:-1]] == ["arith.trunci"]

    def _decoded(self, decodings: Sequence[Decoding]) -> tuple[list[Input], int]:
        """Makes the bytes the operands. Returns them with the position of the reduction's value in the op's type."""
        operands = [self.input(one.byte) for one in decodings]
        scales = []
        for at, one in enumerate(decodings):
            self.region.shared += one.passed
            zero_point = self._zero_point(one.zero_point, one.is_signed) if one.zero_point else 0
            scales.append(self._parameter(one.scale) if one.scale else 0)
            operands[at] = replace(operands[at], encoding=Encoding(one.is_signed, zero_point, scales[-1]))
        loops, dtype = self.loops, self.loops.result.dtype
        self.loops = replace(loops, lhs=replace(loops.lhs, dtype=I8))
        if len(operands) == 2:
            self.loops = replace(self.loops, rhs=replace(loops.rhs, dtype=I8), result=replace(loops.result, dtype=I32))
        # The last step is what is stored, so a value that needs no conversion gets one that changes nothing.
        name = "bitcast" if dtype == self.loops.result.dtype else "sitofp" if dtype.is_float else "extsi"
        position = self.add(Step(f"arith.{name}", (0,), {}, dtype))
        if len(operands) == 2 and any(scales):
            scale = self.add(Step("arith.mulf", tuple(scales), {}, F32)) if all(scales) else max(scales)
            position = self.add(Step("arith.mulf", (position, scale), {}, F32))
        return operands, position

    def _parameter(self, scalar: Scalar) -> int:
        if scalar.read and scalar.read.value.type.tensor:
            step = self.input(scalar.read)
            is_single = not scalar.read.takes_views  # an image's has been found to be one number
            return self.add(replace(step, access=Access({}, scalar.read.access.offset)) if is_single else step)
        assert scalar.constant and scalar.value.type.dtype
        return self.add(literal(scalar.constant, scalar.value.type.dtype))

    def _zero_point(self, scalar: Scalar, is_signed: bool) -> int:
        position = self._parameter(scalar)
        dtype = self.steps[-1].dtype
        if dtype == I32:
            return position
        widening = "extsi" if is_signed else "extui"
        name = "fptosi" if dtype.is_float else widening if dtype.bits < I32.bits else "trunci"
        return self.add(Step(f"arith.{name}", (position,), {}, I32))

    def _start(self, combiner: str, position: int) -> int:
        """Adds the step that takes in what the op's result starts from, and returns the result's position."""
        last = len(self._op.operands) - 1
        dtype = self._op.results[0].type.dtype
        assert dtype
        if filled := fill_of(self._op.operands[last]):
            self.region.shared += filled
            if filled[1].number("value") == 0 and combiner not in MAXIMA:
                return position
            start = self.add(literal(filled[1], dtype))
        else:
            start = self.add(self.input(self.read(self._op, last, Access.of(self.loops.result))))
        return self.add(Step(combiner, (position, start), {}, dtype))

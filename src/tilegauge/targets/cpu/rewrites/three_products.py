"""A float layer as three products in bf16, which keep 16 bits: high by high, low by high, and high by low.

They are one contraction whose K is three times as long. That pays only where bf16 is over three times as fast as f32,
as it is on AMX.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.ir.loops import Axis, Operand
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import ceil_div
from tilegauge.ir.types import BF16, F32, I16, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Length
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import COPY_CYCLES
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.sharing import share, vectors_of_piece
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated
from tilegauge.targets.precisions import rereads_operand

_PRECISION = "bf16x3"
_TERM = "term"  # the loop over the three products
_TERMS = 3
_LOW_LHS, _LOW_RHS = 1, 2  # the term that takes each operand's low half


class ThreeProducts(Rewrite):
    def __init__(self, cpu: Cpu, match: Match, product: Rewrite) -> None:
        super().__init__(cpu, match)
        self.name, self._product = product.name, product

    @classmethod
    def offers(cls, cpu: Cpu, match: Match, precision: str) -> Sequence[Rewrite]:
        if precision != _PRECISION or not (match.is_plain and match.rhs and match.constant_weights):
            return []
        is_padded_with_zeros = (match.outside or "0.0").partition(" ")[0] in ("0.0", "0.000000e+00")
        if {match.lhs.dtype, match.rhs.dtype} != {F32} or not is_padded_with_zeros or rereads_operand(match):
            return []
        products = Product.offers(cpu, _with_terms(match, match.rhs), "")
        return [cls(cpu, match, product) for product in products if product.name.endswith("bf16")]

    def _shared_out(self, operand: TensorType) -> tuple[float, int]:
        return share(self.cpu, operand.elements, _TERMS * COPY_CYCLES / self.lanes, self.lanes)

    def seeds(self) -> list[Rated]:
        splitting, _ = self._shared_out(self.match.arguments[self.match.lhs.argument])
        return [(cycles + splitting, replace(seed, precision=_PRECISION)) for cycles, seed in self._product.seeds()]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._product.neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        assert self.match.rhs
        lhs = self._split(fn, arguments[self.match.lhs.argument], _LOW_LHS)
        rhs = self._split(fn, arguments[self.match.rhs.argument], _LOW_RHS)
        return self._product.emit(fn, [*arguments, lhs, rhs], replace(config, precision=""))

    def _split(self, fn: Function, operand: Value, low_term: int) -> Value:
        """Returns the bits of the operand's three terms, one after another."""
        count, lanes, (_, each) = operand.type.elements, self.lanes, self._shared_out(operand.type)
        code = Executable([operand.type], [TensorType((_TERMS, count), I16)], ceil_div(count, each))
        rounding = Recoding(F32, BF16)

        def split(at: Index, length: Length) -> None:
            whole = code.load(code.inputs[0], at, lanes, length)
            high = rounding.apply(code, whole)
            bits = code.apply("arith.shli", code.convert(high, I32), code.constant("16", lanes, I32))
            low = rounding.apply(code, code.apply("arith.subf", whole, code.bitcast(bits, F32)))
            for term in range(_TERMS):
                code.store(low if term == low_term else high, code.outputs[0], term * count + at, length)

        vectors_of_piece(code, count, code.workgroup * each, each, lanes, split)
        return fn.dispatch(f"split_{operand.type.name}_{low_term}", code, [operand], of_weights=low_term == _LOW_RHS)[0]


def _with_terms(match: Match, rhs: Input) -> Match:
    """Returns the contraction of the split operands, which come after the match's own arguments."""
    loops, types = match.loops, [match.arguments[operand.argument] for operand in (match.lhs, rhs)]

    def split(operand: Input, side: int) -> Input:
        access = replace(operand.access, strides={**operand.access.strides, _TERM: types[side].elements})
        return Input(len(match.arguments) + side, BF16, access)

    def with_axis(operand: Operand) -> Operand:
        return Operand(BF16, (Axis(_TERMS, ((_TERM, 1),)), *operand.axes))

    return replace(
        match,
        loops=replace(
            loops, extents={**loops.extents, _TERM: _TERMS}, lhs=with_axis(loops.lhs), rhs=with_axis(loops.rhs)
        ),
        lhs=split(match.lhs, 0),
        rhs=split(rhs, 1),
        arguments=(*match.arguments, *(TensorType((_TERMS, type.elements), BF16) for type in types)),
        stated_flops=match.flops,
    )

"""The ops that a match grows from: contractions, pooling, and reductions along a row."""

from dataclasses import dataclass, replace

from tilegauge.ir.loops import Loops, Operand, read_loops
from tilegauge.ir.matching.splitting import split_extents, split_operand, splits_of
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import known_le
from tilegauge.ir.types import DTYPES, TensorType

_WIDENING = ("arith.extf", "arith.extsi")
MAXIMA = ("arith.maximumf", "arith.maxsi", "arith.maxui")
_POOLING = ("arith.addf", "arith.addi", *MAXIMA)
_PRODUCTS = (("arith.mulf", "arith.addf"), ("arith.muli", "arith.addi"))


@dataclass(frozen=True)
class Reduction:
    combiner: str  # the `arith` op that reduces
    terms: tuple[Value, ...]  # in the op's body: the two factors of a contraction, or what a pooling combines
    is_plain: bool  # the terms are the operands' elements, at most widened


def reduction_of(op: Op) -> Reduction | None:
    """Returns what the op reduces and how, if it is a contraction or a pooling."""
    if len(op.operands) < 3 or len(op.results) != 1 or not op.indexing_maps or len(op.body) < 2:
        return None
    lhs, rhs, *_, total = op.arguments
    *_, last, terminator = op.body
    if terminator.operands != last.results or len(last.operands) != 2 or total not in last.operands:
        return None
    term = last.operands[1 - last.operands.index(total)]
    if _unwidened(term) == lhs and last.name in _POOLING and op.name.startswith("linalg.pooling"):
        return Reduction(last.name, (term,), is_plain=True)
    if not term.producer or (term.producer.name, last.name) not in _PRODUCTS:
        return None
    factors = {_first_source(factor): factor for factor in term.producer.operands}
    if factors.keys() != {lhs, rhs}:
        return None
    is_plain = len(op.operands) == 3 and all(_unwidened(factor) == source for source, factor in factors.items())
    return Reduction(last.name, (factors[lhs], factors[rhs]), is_plain)


def _unwidened(value: Value) -> Value:
    return value.producer.operands[0] if value.producer and value.producer.name in _WIDENING else value


def _first_source(value: Value) -> Value:
    return _first_source(value.producer.operands[0]) if value.producer and value.producer.operands else value


def loops_of(op: Op) -> Loops | None:
    """Returns the loops of an op of known shape whose result has one axis for each parallel loop."""
    loops = read_loops(op)
    if not loops or loops.rhs.windowed or loops.result.windowed:
        return None
    if not loops.windowed and len(op.operands) == 3:
        operands = loops.lhs, loops.rhs, loops.result
        splits = splits_of(list(zip(operands, (*op.operands[:2], op.results[0]), strict=True)))
        lhs, rhs, result = (split_operand(operand, splits) for operand in operands)
        loops = Loops(split_extents(loops.extents.items(), splits), lhs, rhs, result)
    if op.name.startswith("linalg.depthwise_conv") and loops.parallel[-1] not in loops.lhs.loops:
        # It has so many filters for each channel. Where that is one, the channels are the innermost loop.
        loops = loops.without({loop for loop in loops.parallel[-1:] if loops.extents[loop] == 1})
    return loops if min(operand.dtype.bits for operand in (loops.lhs, loops.rhs, loops.result)) >= 8 else None


def row_loops(op: Op) -> Loops | None:
    """Returns the loops over its one input, if the op takes the sum or an extreme along that input's last axis."""
    if op.name == "linalg.softmax":
        type = op.operands[0].type.tensor
        return _along_rows(type) if type and op.integer("dimension") == len(type.shape) - 1 else None
    if op.name != "linalg.generic" or len(op.operands) != len(op.results) + 1:
        return None
    type, (read, written, *_) = op.operands[0].type.tensor, op.indexing_maps
    axes = tuple(range(read.loop_count))
    if not type or type.elements == 0 or not axes or read.loops != axes or op.reductions != [axes[-1]]:
        return None
    last, start = op.body[-1].operands[0].producer, fill_of(op.operands[1])
    if not last or not start or set(last.operands) != set(op.arguments[:2]) or written.loops[: axes[-1]] != axes[:-1]:
        return None
    if last.name not in ("arith.maximumf", "arith.minimumf") and (
        last.name != "arith.addf" or start[1].number("value") != 0
    ):
        return None
    return _along_rows(type)


def _along_rows(type: TensorType) -> Loops | None:
    extents = {f"d{axis}": extent for axis, extent in enumerate(type.shape)}
    whole = Operand.over(type.dtype, extents, extents)
    is_taken = type.dtype.name in DTYPES and not known_le(type.shape[-1], 1)
    return Loops(extents, whole, replace(whole, axes=whole.axes[:-1]), whole) if is_taken else None


def fill_of(value: Value) -> tuple[Op, Op] | None:
    """Returns the op that fills the tensor and the constant that it fills in, if there are such."""
    fill = value.producer
    constant = fill.operands[0].producer if fill and fill.name == "linalg.fill" else None
    if fill and constant and constant.name == "arith.constant" and constant.results[0].type.dtype == value.type.dtype:
        return fill, constant
    return None

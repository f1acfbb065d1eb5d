"""Reads the shapes of tensors, and the integers that they are worked out from, off a function in linalg."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

from tilegauge.ir.ops import Op, Value, bindings
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import (
    Demands,
    OpenSize,
    Size,
    known_le,
    least,
    most,
    product,
    symbols_of,
    truncated_div,
)

# Gives a symbol for an axis of a tensor or a buffer view, or with None for a scalar, that cannot be worked out.
Unknown: TypeAlias = Callable[[Value, int | None], Size]

# The predicates of arith.cmpi. The unsigned ones follow, in the order of the signed.
EQ, NE, SLT, SLE, SGT, SGE, ULT = range(7)
_OPEN_ENTRY = -(2**63)  # in a static list of sizes, it stands for the next operand
# An expression past these limits would be slow to work with, or could overflow.
_LONGEST_SPELLING, _LARGEST_COEFFICIENT = 2000, 2**62

_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": least,
    "arith.maxsi": most,
}
DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {
    "arith.divsi": truncated_div,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda left, right: (left + right - 1) // right if known_le(1, right) else -(-left // right),
    "arith.remsi": lambda left, right: left - truncated_div(left, right) * right,
}
_LOGIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.andi": least,
    "arith.ori": most,
    "arith.xori": lambda left, right: left + right - 2 * left * right,
}
_AFFINE: dict[str, Callable[[Size, Size], Size]] = {
    "AffineAddExpr": operator.add,
    "AffineMulExpr": operator.mul,
    "AffineModExpr": operator.mod,
    "AffineFloorDivExpr": operator.floordiv,
    "AffineCeilDivExpr": DIVISIONS["arith.ceildivsi"],
}
_SAME_NUMBER = ("util.assume.int", "arith.index_cast", "arith.extsi")
_UNSIGNED_CASTS = ("arith.index_castui", "arith.extui")
# These list the open sizes of their result last among their operands.
_SIZED = (
    *("tensor.empty", "tensor.expand_shape", "tensor.splat", "tensor.generate"),
    *("flow.tensor.reshape", "flow.tensor.bitcast"),
)
_LIKE_OPERAND = {"tensor.cast": 0, "flow.tensor.clone": 0, "hal.tensor.barrier": 0}
_LIKE_OPERAND |= {"tensor.insert_slice": 1, "tensor.insert": 1}


def as_signed(name: str) -> str:
    """Returns the name of the signed op that agrees with this one where nothing is negative."""
    return name.removesuffix("ui") + "si" if name.endswith("ui") else name


def reassociation(op: Op) -> list[list[int]]:
    return [[axis.value for axis in group] for group in op.raw_attribute("reassociation")]


class SizeReader:
    """Ask for values in the order of the function, since each is worked out from earlier ones.

    A condition counts as the number 0 or 1.
    """

    def __init__(self, unknown: Unknown, known: Demands) -> None:
        """`known` has what the ops so far demand on every path through the function."""
        self._unknown, self._known = unknown, known
        self.open_shapes: dict[Value, tuple[Size, ...]] = {}
        self._numbers: dict[Value, Size] = {}

    def shape(self, value: Value) -> tuple[Size, ...]:
        declared = value.type.shape
        if None not in declared:
            return tuple(size for size in declared if size is not None)
        if value not in self.open_shapes:
            op = value.producer
            sizes = self._result_shape(op, op.results.index(value)) if op else None
            self.open_shapes[value] = tuple(
                own if own is not None else sizes[axis] if sizes else self._unknown(value, axis)
                for axis, own in enumerate(declared)
            )
        return self.open_shapes[value]

    def number(self, value: Value) -> Size:
        if value not in self._numbers:
            number = self._worked_out(value, value.producer) if value.producer else None
            self._numbers[value] = number if number is not None and _is_tame(number) else self._unknown(value, None)
        return self._known.resolved(self._numbers[value])

    def mixed(self, static: Sequence[int], operands: Sequence[Value]) -> list[Size]:
        """Returns a list of sizes of which an attribute has the fixed ones, and the operands the others."""
        given = iter(operands)
        return [self.number(next(given)) if size == _OPEN_ENTRY else size for size in static]

    def slice_of(self, op: Op) -> tuple[list[Size], list[Size], list[Size]]:
        """Returns the offsets, the sizes and the strides of a `tensor.extract_slice` or `tensor.insert_slice`."""
        *tensors, offsets, sizes, _ = op.integers("operandSegmentSizes")
        given = op.operands[len(tensors) :]
        return (
            self.mixed(op.integers("static_offsets"), given),
            self.mixed(op.integers("static_sizes"), given[offsets:]),
            self.mixed(op.integers("static_strides"), given[offsets + sizes :]),
        )

    def padding_of(self, op: Op) -> tuple[list[Size], list[Size]]:
        """Returns what a `tensor.pad` adds before each axis, and after it."""
        given, count = op.operands[1:], op.integers("operandSegmentSizes")[1]
        return self.mixed(op.integers("static_low"), given), self.mixed(op.integers("static_high"), given[count:])

    def _worked_out(self, value: Value, op: Op) -> Size | None:
        name, operands, is_condition = op.name, op.operands, str(value.type) == "i1"
        if name == "arith.constant":
            return int(bool(op.integer("value"))) if is_condition else op.integer("value")
        if name == "hal.buffer_view.dim":
            return self._unknown(operands[0], op.integer("index") or 0)
        if name == "tensor.dim":
            axis = self.number(operands[1])
            return self.shape(operands[0])[axis] if isinstance(axis, int) else None
        if name in _SAME_NUMBER and str(operands[0].type) != "i1":
            return self.number(operands[op.results.index(value)])
        if name in _UNSIGNED_CASTS:
            return number if self._are_natural(number := self.number(operands[0])) else None
        if name == "arith.cmpi":
            return self._truth(op)
        if name == "arith.select":
            return self._selected(*operands)
        if name.startswith("affine.") and op.has("map"):
            map, numbers = op.raw_attribute("map").value, [self.number(operand) for operand in operands]
            results = [_evaluated(result, numbers[: map.n_dims], numbers[map.n_dims :]) for result in map.results]
            return reduce(most if name == "affine.max" else least, results)
        if not (rule := (_LOGIC if is_condition else _ARITHMETIC | DIVISIONS).get(as_signed(name))):
            return None
        left, right = (self.number(operand) for operand in operands)
        is_defined = right != 0 or as_signed(name) not in DIVISIONS
        is_as_signed = name == as_signed(name) or self._are_natural(left, right)
        return rule(left, right) if is_defined and is_as_signed else None

    def _are_natural(self, *numbers: Size) -> bool:
        """Says whether it is proved that none is negative, so that an unsigned op takes each for what it is."""
        return all(self._known.known_le(0, number) for number in numbers)

    def comparison(self, op: Op) -> tuple[Size, int, Size] | None:
        """Returns an `arith.cmpi` as its two sides, with EQ, NE or SLE between them."""
        predicate, (left, right) = op.integer("predicate") or 0, map(self.number, op.operands)
        if predicate >= ULT:
            if not self._are_natural(left, right):
                return None
            predicate -= ULT - SLT
        if predicate in (SGT, SGE):
            left, right = right, left
        if predicate in (EQ, NE):
            return left, predicate, right
        return left + int(predicate in (SLT, SGT)), SLE, right

    def _truth(self, op: Op) -> Size | None:
        if not (comparison := self.comparison(op)):
            return None
        (left, predicate, right), known_le = comparison, self._known.known_le
        if predicate == SLE:
            truth = 1 if known_le(left, right) else 0 if known_le(right + 1, left) else _unit(right - left + 1)
        else:
            is_apart = known_le(left + 1, right) or known_le(right + 1, left)
            differ = 1 if is_apart else least(most(left - right, right - left), 1)
            truth = differ if predicate == NE else 1 - differ
        # A number from the data may be so large that the difference of the two sides overflows.
        return None if any(symbol.is_guess for symbol in symbols_of(truth)) else truth

    def _selected(self, condition: Value, chosen: Value, otherwise: Value) -> Size | None:
        truth, test = self.number(condition), condition.producer
        if isinstance(truth, int):
            return self.number(chosen if truth else otherwise)
        first, second = self.number(chosen), self.number(otherwise)
        comparison = self.comparison(test) if test and test.name == "arith.cmpi" else None
        if comparison and comparison[1] == SLE:
            gap = comparison[2] - comparison[0]
            if second - first in (gap, gap + 1):
                return least(first, second)
            if first - second in (gap, gap + 1):
                return most(first, second)
        if first == second:
            return first
        return None if any(symbol.is_guess for symbol in symbols_of(truth)) else second + (first - second) * truth

    def _result_shape(self, op: Op, at: int) -> Sequence[Size] | None:
        operands, result = op.operands, op.results[at]
        static = [_OPEN_ENTRY if size is None else size for size in result.type.shape]
        if layer := Recurrence.of(op):
            return layer.result(*self.shape(operands[0])[:2]).shape
        if op.name in _SIZED:
            return self.mixed(static, operands[-static.count(_OPEN_ENTRY) :])
        if op.name == "hal.tensor.import":
            return self.mixed(static, operands[1:])
        if op.name == "tensor.extract_slice":
            return self.mixed(static, operands[sum(op.integers("operandSegmentSizes")[:2]) :])
        if op.name in _LIKE_OPERAND:
            return self.shape(operands[_LIKE_OPERAND[op.name] + at])
        if op.name.startswith(("linalg.", "iree_linalg_ext.")) and op.name not in ("linalg.pack", "linalg.unpack"):
            start = operands[at - len(op.results)]
            return self.shape(start) if start.type == result.type else None
        if op.name == "tensor.collapse_shape":
            return [product(self.shape(operands[0])[axis] for axis in group) for group in reassociation(op)]
        if op.name == "tensor.pad":
            return [sum(sizes) for sizes in zip(self.shape(operands[0]), *self.padding_of(op), strict=True)]
        if op.name == "tensor.concat":
            axes = zip(*map(self.shape, operands), strict=True)
            return [sum(sizes) if axis == op.integer("dim") else sizes[0] for axis, sizes in enumerate(axes)]
        listed = operands[1].producer if op.name == "tensor.reshape" else None
        return list(map(self.number, listed.operands)) if listed and listed.name == "tensor.from_elements" else None


def _unit(size: Size) -> Size:
    """Returns 1 where the size is positive, and otherwise 0."""
    return least(most(size, 0), 1)


def _is_tame(size: Size) -> bool:
    if not isinstance(size, OpenSize):
        return True
    return len(str(size)) < _LONGEST_SPELLING and all(
        abs(count) < _LARGEST_COEFFICIENT for count in size.terms.values()
    )


def _evaluated(expression: Any, dims: Sequence[Size], symbols: Sequence[Size]) -> Size:
    ir = bindings()
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, (ir.AffineDimExpr, ir.AffineSymbolExpr)):
        return (dims if isinstance(expression, ir.AffineDimExpr) else symbols)[int(expression.position)]
    left, right = (_evaluated(side, dims, symbols) for side in (expression.lhs, expression.rhs))
    return _AFFINE[type(expression).__name__](left, right)

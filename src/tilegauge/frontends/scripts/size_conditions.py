"""Writes a framework's conditions on the sizes of a model's inputs as asserts, which later become guards.

A condition is an expression in Python's syntax, in which `size(input, axis)` stands for a size. It is read, never run.
"""

import ast
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, tensor

_LARGEST_DENOMINATOR = 10**6  # of a float, such as the scale of an image
_PREDICATES = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_ROUNDINGS = {
    "floor": arith.floordivsi,
    "ceil": arith.ceildivsi,
    **dict.fromkeys(("trunc", "int", "sym_int"), arith.divsi),
}


class Condition(NamedTuple):
    text: str
    message: str  # for the caller whose sizes break it


class _Number(NamedTuple):
    """A fraction of two indices, so that no float is needed. Its denominator is positive."""

    numerator: Any
    denominator: Any


def assert_conditions(conditions: Iterable[Condition], inputs: Sequence[Any]) -> None:
    """Writes at the current insertion point. `inputs` are the model's, as tensors of MLIR's own type."""
    writer = _Writer(inputs)
    for text, message in dict(conditions).items():
        try:
            holds = writer.truth(ast.parse(text, mode="eval").body)
        except (NotImplementedError, SyntaxError):
            raise ValueError(f"it has a condition on its sizes that we cannot check: {text}") from None
        cf.assert_(holds, " ".join(message.replace(";", ",").split()))


def _index(value: int) -> Any:
    return arith.constant(ir.IndexType.get(), value)


def _compare(predicate: str, left: Any, right: Any) -> Any:
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), left, right)


class _Writer:
    """Raises NotImplementedError for a part of an expression that it does not know."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._one = _index(1)
        self._size = cache(lambda input, axis: tensor.dim(inputs[input], _index(axis)))

    def truth(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool(value)):
                return arith.constant(ir.IntegerType.get_signless(1), int(value))
            case ast.BoolOp(op, operands):
                return reduce(arith.andi if isinstance(op, ast.And) else arith.ori, map(self.truth, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return arith.xori(self.truth(operand), self.truth(ast.Constant(True)))
            case ast.Compare(left, [op], [right]) if type(op) in _PREDICATES:
                return _compare(_PREDICATES[type(op)], *self._aligned(self._number(left), self._number(right))[:2])
        return _compare("ne", self._number(node).numerator, _index(0))

    def _times(self, left: Any, right: Any) -> Any:
        return left if right == self._one else right if left == self._one else arith.muli(left, right)

    def _aligned(self, left: _Number, right: _Number) -> tuple[Any, Any, Any]:
        """Returns the two numerators over a common denominator, and that."""
        numerators = self._times(left.numerator, right.denominator), self._times(right.numerator, left.denominator)
        return *numerators, self._times(left.denominator, right.denominator)

    def _divisor(self, value: Any) -> Any:
        """Both sides of an `or` are worked out, and the first may be there to keep the second from dividing by 0."""
        return arith.select(_compare("eq", value, _index(0)), self._one, value)

    def _number(self, node: ast.expr) -> _Number:
        match node:
            case ast.Constant(int(value) | float(value)):
                fraction = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
                is_whole = fraction.denominator == 1
                return _Number(_index(fraction.numerator), self._one if is_whole else _index(fraction.denominator))
            case ast.UnaryOp(ast.USub(), operand):
                return self._number(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power > 0:
                factors = [self._number(base)] * power
                return reduce(lambda left, right: self._arithmetic(ast.Mult(), left, right), factors)
            case ast.BinOp(left, op, right):
                return self._arithmetic(op, self._number(left), self._number(right))
            case ast.IfExp(test, chosen, otherwise):
                first, second, denominator = self._aligned(self._number(chosen), self._number(otherwise))
                return _Number(arith.select(self.truth(test), first, second), denominator)
            case ast.Call(ast.Name("size"), [ast.Constant(int(input)), ast.Constant(int(axis))]):
                return _Number(self._size(input, axis), self._one)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                return self._called(name, list(map(self._number, operands)))
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return _Number(arith.select(self.truth(node), self._one, _index(0)), self._one)
        raise NotImplementedError

    def _combined(self, op: Callable[[Any, Any], Any], left: _Number, right: _Number) -> _Number:
        first, second, denominator = self._aligned(left, right)
        return _Number(op(first, second), denominator)

    def _arithmetic(self, op: ast.operator, left: _Number, right: _Number) -> _Number:
        if isinstance(op, ast.Add | ast.Sub):
            return self._combined(arith.addi if isinstance(op, ast.Add) else arith.subi, left, right)
        if isinstance(op, ast.Mult):
            return _Number(*map(self._times, left, right))
        dividend, divisor, denominator = self._aligned(left, right)
        divisor = self._divisor(divisor)
        if isinstance(op, ast.Div):
            return _Number(dividend, divisor)
        quotient = arith.floordivsi(dividend, divisor)
        if isinstance(op, ast.FloorDiv):
            return _Number(quotient, self._one)
        if isinstance(op, ast.Mod):
            return _Number(arith.subi(dividend, arith.muli(quotient, divisor)), denominator)
        raise NotImplementedError

    def _called(self, name: str, operands: Sequence[_Number]) -> _Number:
        match name, operands:
            case (("min" | "sym_min" | "max" | "sym_max"), [_, *_]):
                op = arith.minsi if name.endswith("min") else arith.maxsi
                return reduce(lambda left, right: self._combined(op, left, right), operands)
            case "abs", [(numerator, denominator)]:
                return _Number(arith.maxsi(numerator, arith.subi(_index(0), numerator)), denominator)
            case (("float" | "sym_float"), [number]):
                return number
            case _, [(numerator, denominator)] if name in _ROUNDINGS:
                return _Number(_ROUNDINGS[name](numerator, denominator), self._one)
        raise NotImplementedError

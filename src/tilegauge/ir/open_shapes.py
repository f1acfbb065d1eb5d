"""Traces the open sizes of a module in linalg, from the shapes of a function's arguments to all its tensors."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, TypeAlias

from tilegauge.ir.ops import Op, Value, bindings
from tilegauge.ir.sizes import (
    GUESS,
    Basis,
    Demand,
    Demands,
    Size,
    Symbol,
    ceil_div,
    is_never_negative,
    least,
    most,
    product,
    sampled,
    size_of,
    symbols_of,
    truncated_div,
)

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of a function's arguments in one call

# After these, sizes come from the arguments, and no tensor is kept alive by the ops that ask for its size.
# `cse` must not be among them: in IR without its weights, it would take different layers for one.
RESOLVING_PASSES = ("resolve-ranked-shaped-type-result-dims", "canonicalize")
_OTHER_GUESS = 61


def _rounded_up(dividend: Size, divisor: Size) -> Size:
    return ceil_div(dividend, divisor) if is_never_negative(divisor) else -(-dividend // divisor)


# An op on unsigned numbers gives the same only where neither is negative.
_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    **dict.fromkeys(("arith.divui", "arith.divsi"), truncated_div),
    **dict.fromkeys(("arith.ceildivui", "arith.ceildivsi"), _rounded_up),
    **dict.fromkeys(("arith.remui", "arith.remsi"), lambda left, right: left - truncated_div(left, right) * right),
    **dict.fromkeys(("arith.minui", "arith.minsi"), least),
    **dict.fromkeys(("arith.maxui", "arith.maxsi"), most),
}
_AFFINE: dict[str, Callable[[Size, Size], Size]] = {
    "AffineAddExpr": operator.add,
    "AffineMulExpr": operator.mul,
    "AffineModExpr": operator.mod,
    "AffineFloorDivExpr": operator.floordiv,
    "AffineCeilDivExpr": ceil_div,
}
_EQUAL = 0  # a predicate of arith.cmpi
_ORDERS = {2: (1, 1), 3: (1, 0), 4: (-1, 1), 5: (-1, 0)}  # slt, sle, sgt, sge: the sign of b - a, and the least gap
# These list the open sizes of their result last among their operands.
_SIZED = ("tensor.empty", "tensor.expand_shape", "tensor.splat", "flow.tensor.reshape", "flow.tensor.bitcast")
_LIKE_OPERAND = {"tensor.cast": 0, "tensor.insert_slice": 1, "tensor.insert": 1, "hal.tensor.barrier": 0}


def statements(op: Op) -> Iterator[Op]:
    """Yields the ops of a function, with those in its loops and branches."""
    for inner in op.body:
        yield inner
        if inner.name.startswith("scf."):
            yield from statements(inner)


def functions_of(module: Op) -> list[Op]:
    return [op for op in module.body if op.name in ("util.func", "func.func")]


def has_open_sizes(module: Op) -> bool:
    ops = (op for function in functions_of(module) for op in statements(function))
    return any(None in result.type.shape for op in ops for result in op.results)


class Trace:
    """Gives each tensor of open size its shape. Each size there is a product of symbols, and no sum."""

    def __init__(self, module: Op, name: str, timed: Sequence[Shapes], probes: Sequence[Shapes] = ()) -> None:
        """The cases are calls of the function of that name. One more probe has another guess at what none tells."""
        module.run_passes(RESOLVING_PASSES)
        self._timed, self._probes = timed or [()], [*probes, *(timed or [()])[:1]]
        self._demands = Demands()
        self._assumptions: list[Demand] = []  # an exporter's bounds, on which no proof rests
        self._shapes: dict[Value, tuple[Size, ...]] = {}
        self._numbers: dict[Value, Size] = {}
        self._arguments: dict[Value, int] = {}
        self._guesses = 0
        for function in functions_of(module):
            if timed and function.symbol.removesuffix("$async") == name.removesuffix("$async"):
                taken = [value for value in function.arguments if str(value.type) != "!hal.fence"]
                self._arguments |= {value: at for at, value in enumerate(taken)}
            for op in statements(function):
                self._always_runs = op.parent == function
                self._follow(op)
        for value, shape in self._shapes.items():
            value.note_open_shape(tuple(map(self._spelled, shape)))

    @cached_property
    def _basis(self) -> Basis:
        return Basis(self._demands.resolved(size) for shape in self._shapes.values() for size in shape)

    def _spelled(self, size: Size) -> Size:
        return self._basis.spelled(self._demands.resolved(size))

    def allows(self, case: int) -> bool:
        """Says whether the sizes of the case of that number suit all ops, as far as can be told."""
        demands = (*self._demands.recorded, *self._assumptions)
        told = [one for one in demands if not any(symbol.is_guess for symbol in symbols_of(one.left, one.right))]
        sizes = {self._demands.resolved(size) for shape in self._shapes.values() for size in shape}
        return all(demand.holds(case) for demand in told) and all(sampled(size, case) >= 0 for size in sizes)

    def _guess(self, is_signed: bool = False) -> Size:
        self._guesses += 1
        samples, probes = (GUESS,) * len(self._timed), (_OTHER_GUESS,) * len(self._probes)
        return size_of(Symbol(f"guess{self._guesses}", samples, probes, is_guess=True, is_signed=is_signed))

    def _argument_size(self, value: Value, axis: int) -> Size:
        if (at := self._arguments.get(value)) is None:
            return self._guess()
        samples, probes = (tuple(case[at][axis] for case in cases) for cases in (self._timed, self._probes))
        return size_of(Symbol(f"argument{at}_{axis}", samples, probes))

    def _shape(self, value: Value) -> tuple[Size, ...]:
        declared = value.type.shape
        if None in declared and value not in self._shapes:
            self._shapes[value] = tuple(
                self._argument_size(value, axis) if size is None else size for axis, size in enumerate(declared)
            )
        return self._shapes.get(value) or tuple(size or 0 for size in declared)

    def _number(self, value: Value) -> Size:
        if value not in self._numbers:
            number = self._worked_out(value, value.producer) if value.producer else None
            self._numbers[value] = self._guess(is_signed=True) if number is None else number
        return self._demands.resolved(self._numbers[value])

    def _worked_out(self, value: Value, op: Op) -> Size | None:
        if op.name == "arith.constant":
            return op.integer("value")
        if op.name == "hal.buffer_view.dim":
            return self._argument_size(op.operands[0], op.integer("index") or 0)
        if op.name == "tensor.dim":
            axis = self._number(op.operands[1])
            return self._shape(op.operands[0])[axis] if isinstance(axis, int) else None
        if op.name in ("util.assume.int", "arith.index_cast", "arith.index_castui"):
            number = self._number(op.operands[op.results.index(value)])
            return number if self._suits(op, number) else None
        if op.name == "arith.select":
            holds = self._holds(op.operands[0])
            return None if holds is None else self._number(op.operands[1 if holds else 2])
        if op.name.startswith("affine.") and op.has("map"):
            map, numbers = op.raw_attribute("map").value, [self._number(operand) for operand in op.operands]
            results = [_evaluated(result, numbers[: map.n_dims], numbers[map.n_dims :]) for result in map.results]
            return reduce(most if op.name == "affine.max" else least, results)
        if op.name in _ARITHMETIC:
            numbers = [self._number(operand) for operand in op.operands]
            divides_by_zero = numbers[1] == 0 and ("div" in op.name or "rem" in op.name)
            return _ARITHMETIC[op.name](*numbers) if self._suits(op, *numbers) and not divides_by_zero else None
        return None

    def _suits(self, op: Op, *numbers: Size) -> bool:
        """Says whether the op takes the numbers for what they are. One without a sign takes a negative one as huge."""
        return not op.name.endswith("ui") or all(self._demands.known_le(0, number) for number in numbers)

    def _holds(self, condition: Value) -> bool | None:
        """Returns the outcome of a comparison, if that is the same for all sizes."""
        op = condition.producer
        if not op or op.name != "arith.cmpi" or op.integer("predicate") not in _ORDERS:
            return None
        sign, gap = _ORDERS[op.integer("predicate") or 0]
        excess = sign * (self._number(op.operands[1]) - self._number(op.operands[0])) - gap
        return True if self._demands.known_le(0, excess) else False if self._demands.known_le(excess, -1) else None

    def _require(self, left: Size, right: Size) -> None:
        if self._always_runs:
            self._demands.require_equal(left, right)

    def _follow(self, op: Op) -> None:
        test = op.operands[0].producer if op.name == "cf.assert" else None
        if test and test.name == "arith.cmpi" and test.integer("predicate") == _EQUAL:
            self._require(*map(self._number, test.operands))
        if op.name == "util.assume.int":
            self._note_assumptions(op)
        if not any(None in value.type.shape for value in (*op.operands, *op.results)):
            return
        extents: dict[int | None, Size] = {}
        for value, indexing in zip(op.operands, op.indexing_maps, strict=False):
            for loop, size in zip(indexing.loops, self._shape(value), strict=False):
                if loop is not None:
                    self._require(extents.setdefault(loop, size), size)
        for at, result in enumerate(op.results):
            declared = result.type.shape
            if None in declared and (sizes := self._open_sizes(op, at)) is not None:
                self._shapes[result] = tuple(next(sizes) if size is None else size for size in declared)
            for size in self._shape(result):
                if self._always_runs:
                    self._demands.require_le(0, size)
        if op.name == "tensor.expand_shape":
            shape = self._shape(op.results[0])
            for group, size in zip(_groups(op), self._shape(op.operands[0]), strict=True):
                self._require(size, product(shape[axis] for axis in group))

    def _note_assumptions(self, op: Op) -> None:
        """The bindings have no class for the bounds that an exporter states."""
        for operand, stated in zip(op.operands, op.raw_attribute("assumptions"), strict=True):
            for kind, text in re.findall(r"u(min|max|div) = (\d+)", str(stated[0]) if len(stated) == 1 else ""):
                size, number = self._number(operand), int(text)
                held = {"min": most(size, number), "max": least(size, number), "div": size // (number or 1) * number}
                self._assumptions.append(Demand(size, "==", held[kind]))

    def _open_sizes(self, op: Op, at: int) -> Iterator[Size] | None:
        """Returns those of one of the op's results, in order."""
        declared, operands = op.results[at].type.shape, op.operands
        if op.name in _SIZED:
            return map(self._number, operands[-declared.count(None) :])
        if op.name in ("hal.tensor.import", "tensor.extract_slice"):
            # Before them come the source, and a slice's offsets.
            return map(
                self._number, operands[1 if "import" in op.name else sum(op.integers("operandSegmentSizes")[:2]) :]
            )
        shape = self._result_shape(op, at)
        return (size for size, own in zip(shape, declared, strict=True) if own is None) if shape else None

    def _result_shape(self, op: Op, at: int) -> tuple[Size, ...] | None:
        operands = op.operands
        if op.name in _LIKE_OPERAND:
            return self._shape(operands[_LIKE_OPERAND[op.name] + at])
        if op.name.startswith(("linalg.", "iree_linalg_ext.")) and op.name not in ("linalg.pack", "linalg.unpack"):
            start = operands[at - len(op.results)]
            return self._shape(start) if start.type == op.results[at].type else None
        if op.name == "tensor.collapse_shape":
            return tuple(product(self._shape(operands[0])[axis] for axis in group) for group in _groups(op))
        if op.name == "tensor.pad":
            given = map(self._number, operands[1:])
            low, high = (
                [next(given) if n < -(2**62) else n for n in op.integers(f"static_{side}")] for side in ("low", "high")
            )
            return tuple(map(sum, zip(self._shape(operands[0]), low, high, strict=True)))
        if op.name == "tensor.concat":
            axes = list(zip(*map(self._shape, operands), strict=True))
            for sizes in (sizes for axis, sizes in enumerate(axes) if axis != op.integer("dim")):
                for size in sizes[1:]:
                    self._require(sizes[0], size)
            return tuple(sum(sizes) if axis == op.integer("dim") else sizes[0] for axis, sizes in enumerate(axes))
        listed = operands[1].producer if op.name == "tensor.reshape" else None
        return tuple(map(self._number, listed.operands)) if listed and listed.name == "tensor.from_elements" else None


def _groups(op: Op) -> list[list[int]]:
    return [[axis.value for axis in group] for group in op.raw_attribute("reassociation")]


def _evaluated(expression: Any, dims: Sequence[Size], symbols: Sequence[Size]) -> Size:
    ir = bindings()
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, (ir.AffineDimExpr, ir.AffineSymbolExpr)):
        return (dims if isinstance(expression, ir.AffineDimExpr) else symbols)[int(expression.position)]
    sides = (_evaluated(side, dims, symbols) for side in (expression.lhs, expression.rhs))
    return _AFFINE[type(expression).__name__](*sides)

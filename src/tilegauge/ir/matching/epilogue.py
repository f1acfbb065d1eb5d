"""The elementwise work that follows an op, as scalar steps that a dispatch of ours repeats on its vectors."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilegauge.ir.access import Access
from tilegauge.ir.matching.subgraph import captured
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.types import DTYPES, F32, I64, DType

_UNORDERED_OR_LESS, _UNORDERED_OR_GREATER = "11 : i64", "9 : i64"  # `ult` and `ugt`, as a `predicate`
_BYTE_RANGES = {(f"{low:e}", f"{high:e}"): (low, high) for low, high in ((0, 255), (-128, 127))}  # by their literals
PASSED_ON = -1  # the `argument` of an input that is the result of the stage before


@dataclass(frozen=True)
class Encoding:
    """Bytes that stand for `scale * (byte - zero_point)`. Those two are positions in the epilogue, or 0 for none.

    A contraction sums the products of the differences, in i32, and its epilogue applies the scales.
    """

    is_signed: bool = True
    zero_point: int = 0  # an i32
    scale: int = 0  # an f32


@dataclass(frozen=True)
class Input:
    """One of a match's arguments, and how the match's loops read it."""

    argument: int
    dtype: DType
    access: Access
    encoding: Encoding | None = None  # None for numbers that stand for themselves, signed bytes among them


@dataclass(frozen=True)
class Step:
    """An op of `arith` or `math`. Its operands are earlier steps, by position."""

    name: str
    operands: tuple[int, ...]
    attributes: Mapping[str, str]
    dtype: DType


class RowReduction(Step):
    """Combines its operand's values along the last loop, from the literal `attributes["start"]` on."""


@dataclass(frozen=True)
class Count(Step):
    """An element's index along one axis: the position that `access` gives, as a number."""

    access: Access

    @classmethod
    def of(cls, access: Access) -> "Count":
        return cls("linalg.index", (), {}, I64, access)


# Position 0 is the op's own result, which the first item cannot be. The last position is what is stored.
Epilogue = tuple[Step | Input, ...]


def is_costly(epilogue: Epilogue) -> bool:
    """Says whether it has a function such as erf, which takes dozens of instructions and most of the registers."""
    names = {step.name for step in epilogue if isinstance(step, Step)} - {"math.roundeven"}
    return any(name.startswith("math.") for name in names)


def is_continuous(step: Step) -> bool:
    """Says whether it is no rounding to a whole number, which could turn the least error into a step."""
    return not step.name.startswith(("math.round", "math.floor", "math.ceil", "math.trunc", "arith.remf", "arith.fpto"))


def is_shared(epilogue: Epilogue, position: int, loop: str) -> bool:
    """Says whether the value at that position is the same all along the loop, which is a row's in a row reduction."""
    if not position:
        return False
    step = epilogue[position - 1]
    if isinstance(step, Input | Count):
        return not step.access.moves(loop)
    return isinstance(step, RowReduction) or all(is_shared(epilogue, operand, loop) for operand in step.operands)


def lower_clipping(epilogue: Epilogue, step: Step) -> tuple[int, int] | None:
    """Returns a value and its constant bound, if the step gives the bound for a lesser value and for a NaN.

    Spelled as "the value if it is greater", that is one instruction on x86 and not two.
    """
    return _clipping(epilogue, step, _UNORDERED_OR_LESS)


def _clipping(epilogue: Epilogue, step: Step | Input, predicate: str) -> tuple[int, int] | None:
    if not isinstance(step, Step) or step.name != "arith.select" or 0 in step.operands:
        return None
    condition, bound, _ = (epilogue[operand - 1] for operand in step.operands)
    if not (isinstance(condition, Step) and isinstance(bound, Step) and bound.name == "arith.constant"):
        return None
    is_beyond = condition.name == "arith.cmpf" and condition.attributes["predicate"] == predicate
    _, limit, value = step.operands
    return (value, limit) if is_beyond and condition.operands == (value, limit) else None


def byte_rounding(epilogue: Epilogue, position: int) -> tuple[int, int, int] | None:
    """Returns a value and its two bounds, if the one at that position is that f32 rounded, clipped and made a byte."""
    whole = _operands(epilogue, position, "arith.trunci")
    clipped = whole and _operands(epilogue, whole[0], "arith.fptosi")
    upper = _clipping(epilogue, epilogue[clipped[0] - 1], _UNORDERED_OR_GREATER) if any(clipped) else None
    lower = upper and _clipping(epilogue, epilogue[upper[0] - 1], _UNORDERED_OR_LESS)
    rounded = lower and _operands(epilogue, lower[0], "math.roundeven")
    if not (upper and lower and rounded) or epilogue[lower[0] - 1].dtype != F32:
        return None
    bounds = (epilogue[at - 1] for _, at in (lower, upper))
    literals = tuple(one.attributes["value"].partition(" : ")[0] for one in bounds if isinstance(one, Step))
    return (rounded[0], *_BYTE_RANGES[literals]) if literals in _BYTE_RANGES else None


def first_read(epilogue: Epilogue, position: int) -> int:
    """Returns the position, or 0 for an input that reads the result of the stage before once more."""
    step = epilogue[position - 1] if position else None
    return 0 if isinstance(step, Input) and step.argument == PASSED_ON else position


def _operands(epilogue: Epilogue, position: int, name: str) -> tuple[int, ...]:
    """Returns the operands of the step at that position, or none if it is another op."""
    step = epilogue[position - 1] if position else None
    return step.operands if isinstance(step, Step) and step.name == name else ()


def softmax_peak(epilogue: Epilogue, position: int) -> int:
    """Returns where the row's maximum is, if the value is the sum of exp(x - maximum). Otherwise it returns 0."""
    terms = _operands(epilogue, position, "arith.addf")
    exponent = _operands(epilogue, terms[0], "math.exp") if len(terms) == 1 else ()
    shifted = _operands(epilogue, exponent[0], "arith.subf") if exponent else ()
    peaked = _operands(epilogue, shifted[1], "arith.maximumf") if shifted else ()
    is_own = len(peaked) == 1 and first_read(epilogue, peaked[0]) == first_read(epilogue, shifted[0])
    return shifted[1] if is_own else 0


def has_normal_reciprocal(epilogue: Epilogue, position: int) -> bool:
    """Says whether the value is known to be neither tiny nor huge, unless it is 0 or not finite.

    That holds for a square root, and for a softmax's sum, which lies between 1 and the length of its row.
    """
    return bool(_operands(epilogue, position, "math.sqrt") or softmax_peak(epilogue, position))


def is_elementwise(op: Op) -> bool:
    """Says whether the op is a `linalg.generic` with one result whose body `append_body` can take."""
    if op.name != "linalg.generic" or len(op.results) != 1 or op.reductions:
        return False
    constants = [value.producer for value in captured(op)]
    if not all(constant and constant.name == "arith.constant" for constant in constants):
        return False
    # In a body that uses outside constants, a script cannot tell one argument from another.
    if op.arguments[-1].users or (constants and len(op.arguments) > 2 and not _requantizes_by_channel(op)):
        return False
    # Nor can it find one that also counts its elements, unless that has no inputs.
    if constants and len(op.arguments) > 1 and any(op.walk("linalg.index")):
        return False
    steps = [*(constant for constant in constants if constant), *op.body[:-1]]
    is_scalar = all(len(step.results) == 1 and str(step.results[0].type) in (*DTYPES, "index") for step in steps)
    return is_scalar and all(step.name.startswith(("arith.", "math.", "linalg.index")) for step in steps)


def _requantizes_by_channel(op: Op) -> bool:
    """Says whether the op makes bytes of sums, by a table or two. Such inputs could not change places."""
    ranks = sorted(len(value.type.shape) for value in op.operands[:-1])
    return str(op.results[0].type.dtype) == "i8" and ranks[-2] <= 1 < ranks[-1]


def append_body(op: Op, arguments: list[int], steps: list[Step | Input], counts: Mapping[int, Count | None]) -> int:
    """Adds an elementwise op's body to `steps`, and returns the position of its result.

    `arguments` are the positions of its inputs, and `counts` stand for its loops' counters. An index becomes an i64.
    """
    positions: dict[Value, int] = dict(zip(op.arguments, arguments, strict=False))
    *body, terminator = op.body
    for inner in [*(value.producer for value in captured(op) if value.producer), *body]:
        name, dtype = inner.name, inner.results[0].type.dtype
        assert dtype
        if name.startswith("arith.index_cast"):
            if inner.operands[0].type.dtype == dtype:
                name = "arith.bitcast"
            elif dtype == I64:
                name = "arith.extui" if name.endswith("ui") else "arith.extsi"
            else:
                name = "arith.trunci"
        count = counts[inner.integer("dim") or 0] if name == "linalg.index" else None
        steps.append(count or Step(name, tuple(positions[value] for value in inner.operands), inner.attributes, dtype))
        positions[inner.results[0]] = len(steps)
    return positions[terminator.operands[0]]

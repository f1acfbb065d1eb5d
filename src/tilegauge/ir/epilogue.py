"""The elementwise work that follows an op, as scalar steps that a dispatch of ours repeats on its vectors."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilegauge.ir.access import Access
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.subgraph import captured
from tilegauge.ir.types import DTYPES, DType


@dataclass(frozen=True)
class Input:
    """One of a match's arguments, and how the match's loops read it."""

    argument: int
    dtype: DType
    access: Access


@dataclass(frozen=True)
class Step:
    """An op of `arith` or `math`. Its operands are earlier steps, by position."""

    name: str
    operands: tuple[int, ...]
    attributes: Mapping[str, str]
    dtype: DType


class RowReduction(Step):
    """Combines its operand's values along the last loop, from the literal `attributes["start"]` on."""


# Position 0 is the op's own result, which the first item cannot be. The last position is what is stored.
Epilogue = tuple[Step | Input, ...]


def is_costly(epilogue: Epilogue) -> bool:
    """Says whether it has a function such as erf, which takes dozens of instructions and most of the registers."""
    return any(isinstance(step, Step) and step.name.startswith("math.") for step in epilogue)


def is_elementwise(op: Op) -> bool:
    """Says whether the op is a `linalg.generic` with one result whose body `append_body` can take."""
    if op.name != "linalg.generic" or len(op.results) != 1 or op.reductions:
        return False
    constants = [value.producer for value in captured(op)]
    if not all(constant and constant.name == "arith.constant" for constant in constants):
        return False
    # In a body that uses outside constants, a script cannot tell one argument from another.
    if op.arguments[-1].users or (constants and len(op.arguments) > 2):
        return False
    steps = [*(constant for constant in constants if constant), *op.body[:-1]]
    is_scalar = all(len(step.results) == 1 and str(step.results[0].type) in DTYPES for step in steps)
    return is_scalar and all(step.name.startswith(("arith.", "math.")) for step in steps)


def append_body(op: Op, arguments: list[int], steps: list[Step | Input]) -> int:
    """Adds an elementwise op's body to `steps`, given the positions of its inputs. Returns that of its result."""
    positions: dict[Value, int] = dict(zip(op.arguments, arguments, strict=False))
    *body, terminator = op.body
    for inner in [*(value.producer for value in captured(op) if value.producer), *body]:
        dtype = DTYPES[str(inner.results[0].type)]
        steps.append(Step(inner.name, tuple(positions[value] for value in inner.operands), inner.attributes, dtype))
        positions[inner.results[0]] = len(steps)
    return positions[terminator.operands[0]]

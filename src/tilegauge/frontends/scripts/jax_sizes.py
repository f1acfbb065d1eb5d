"""The sizes that a JAX export takes. Its function asserts them in a way that IREE drops."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilegauge.frontends.scripts.size_conditions import Condition

_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_FORMULAS = {
    "convert": "{0}",
    "negate": "(-{0})",
    "abs": "abs({0})",
    "sign": "max(-1, min({0}, 1))",
    "not": "(not {0})",
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "trunc({0} / {1})",
    "remainder": "({0} - trunc({0} / {1}) * {1})",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "and": "({0} and {1})",
    "or": "({0} or {1})",
    "select": "({1} if {0} else {2})",
}


def functions_of(module: Any) -> dict[str, Any]:
    return {op.attributes["sym_name"].value: op for op in module.body if "sym_name" in op.attributes}


def size_conditions(module: Any, kept: Sequence[int]) -> Iterator[Condition]:
    """`kept` has the positions, among the model's inputs, of those that the module's `main` takes."""
    functions = functions_of(module)
    block = functions["main"].regions[0].blocks[0]
    inputs = dict(zip(reversed(list(block.arguments)), map(str, reversed(kept)), strict=False))
    for op in block:
        if "call_target_name" in op.attributes and op.attributes["call_target_name"].value == "shape_assertion":
            yield Condition(_formula(op.operands[0], inputs, functions), _reason(op.attributes["error_message"].value))


def _reason(message: str) -> str:
    """Shortens JAX's message to the constraint that is broken."""
    constraint = re.search(r"symbolic shape constraint (.*?)\. ", message)
    found = constraint or re.search(r"shapes specifications: (.*?)\. Obtained", message)
    return f"it was exported for {found[1] if found else 'other sizes'}"


def _formula(value: Any, known: Mapping[Any, str], functions: Mapping[str, Any]) -> str:
    """Spells a number that is worked out from sizes. `known` has the arguments of the function that it lies in."""
    if value in known:
        return known[value]
    op = value.owner.operation
    name, operands = op.name.removeprefix("stablehlo."), [_formula(one, known, functions) for one in op.operands]
    if name == "constant":
        return str(op.attributes["value"][0])
    if name == "get_dimension_size":
        return f"size({operands[0]}, {op.attributes['dimension'].value})"
    if name == "compare":
        direction = str(op.attributes["comparison_direction"])[-3:-1]
        return f"({operands[0]} {_COMPARISONS[direction]} {operands[1]})"
    if name == "func.call":
        body = functions[op.attributes["callee"].value].regions[0].blocks[0]
        result = list(body)[-1].operands[list(op.results).index(value)]
        return _formula(result, dict(zip(body.arguments, operands, strict=True)), functions)
    if name not in _FORMULAS:
        raise ValueError(f"it has a condition on its sizes that we cannot check, with {op.name}")
    return _FORMULAS[name].format(*operands)

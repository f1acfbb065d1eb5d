"""A match's epilogue, on a tile. Small floats are held in f32, and rounded after each step as in the source."""

import math
from collections.abc import Sequence

import numpy as np

from tilegauge.ir.matching.epilogue import PASSED_ON, Count, Epilogue, Input, RowReduction, Step
from tilegauge.ir.types import F32, DType
from tilegauge.targets.gpu.triton.writer import Span, Unsupported, Writer, type_of

_WHOLE = 2.0**23  # an f32 of this size has no fraction
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
# In these, {0} is an operand, {u0} the same bits without a sign, and {type} the result's type.
_EXPRESSIONS = {
    **{f"arith.{name}{kind}": f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items() for kind in "fi"},
    **{f"arith.{name}": "{0}" for name in ("extf", "truncf")},
    **{f"arith.{name}": "{0}.to({type})" for name in ("extsi", "trunci", "sitofp", "fptosi")},
    **{f"arith.{name}": "{u0}.to({type})" for name in ("extui", "uitofp")},
    **{f"arith.{name}": "tl.maximum({0}, {1})" for name in ("maxnumf", "maxsi")},
    **{f"arith.{name}": "tl.minimum({0}, {1})" for name in ("minnumf", "minsi")},
    **{f"math.{name}": f"tl.{name}({{0}})" for name in ("exp", "erf", "log", "floor", "ceil")},
    "arith.fptoui": "{0}.to(tl.int64).to({type})",
    "arith.maximumf": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "arith.minimumf": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "arith.maxui": "tl.where({u0} > {u1}, {0}, {1})",
    "arith.minui": "tl.where({u0} < {u1}, {0}, {1})",
    "arith.divf": "tl.div_rn({0}, {1})",
    "arith.negf": "{0} * -1.0",
    "arith.select": "tl.where({0}, {1}, {2})",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.shrui": "({u0} >> {u1}).to({type})",
    "math.absf": "tl.abs({0})",
    "math.sqrt": "tl.sqrt_rn({0})",
    "math.rsqrt": "1.0 / tl.sqrt_rn({0})",
    "math.tanh": "tl.where(tl.abs({0}) < 0.04, {0} - {0} * {0} * {0} / 3.0, 1.0 - 2.0 / (tl.exp(2.0 * {0}) + 1.0))",
    "math.roundeven": (
        f"tl.where(tl.abs({{0}}) < {_WHOLE}, tl.where({{0}} < 0, {{0}} - {_WHOLE} + {_WHOLE}, "
        f"{{0}} + {_WHOLE} - {_WHOLE}), {{0}})"
    ),
}
_ORDERED = [*(f"{{0}} {sign} {{1}}" for sign in ("==", ">", ">=", "<", "<=")), "({0} < {1}) | ({0} > {1})"]
_UNORDERED = "({0} != {0}) | ({1} != {1})"
# By the number of the predicate.
_COMPARISONS = {
    "arith.cmpf": [
        *("{0} < {0}", *_ORDERED, "({0} == {0}) & ({1} == {1})"),
        *(*(f"({ordered}) | {_UNORDERED}" for ordered in _ORDERED), _UNORDERED),
    ],
    "arith.cmpi": [
        *(f"{{0}} {sign} {{1}}" for sign in ("==", "!=", "<", "<=", ">", ">=")),
        *(f"{{u0}} {sign} {{u1}}" for sign in ("<", "<=", ">", ">=")),
    ],
}


def number_of(literal: str, dtype: DType) -> float:
    """Reads a constant as MLIR spells it. It gives the bits of a float that has no digits, such as infinity."""
    text = literal.partition(" : ")[0]
    if not dtype.is_float:
        return int(text == "true") if text in ("true", "false") else int(text, 0)
    if text.startswith("0x"):
        return float(np.array(int(text, 16), f"uint{dtype.bits}").view(dtype.numpy))
    return float(np.array(float(text)).astype(dtype.numpy))


def spelled(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def held(expression: str, dtype: DType) -> str:
    """Returns an expression that rounds a value to `dtype`, and holds it as the epilogue does."""
    return f"({expression}).to({type_of(dtype)}).to(tl.float32)" if dtype.is_float and dtype != F32 else expression


class Values:
    """The values of an epilogue on the tile that `spans` describe. Each is written when it is first asked for."""

    def __init__(self, code: Writer, epilogue: Epilogue, spans: Sequence[Span], own: str, dtype: DType) -> None:
        """`own` is the op's own result, of that type."""
        self._code, self._epilogue, self._spans = code, epilogue, spans
        self.known = {0: own}
        self._dtypes = [dtype, *(step.dtype for step in epilogue)]

    def at(self, position: int) -> str:
        if position not in self.known:
            self.known[position] = self._code.let("value", self._expression(self._epilogue[position - 1]))
        return self.known[position]

    def _expression(self, step: Step | Input) -> str:
        code, type = self._code, type_of(step.dtype)
        type = "tl.float32" if step.dtype.is_float else type
        if isinstance(step, Input):
            if step.argument == PASSED_ON:
                return self.known[0]
            loaded = code.load(step.argument, step.access, self._spans)
            return f"{loaded} != 0" if step.dtype.bits == 1 else f"{loaded}.to({type})"
        if isinstance(step, Count):
            return f"tl.zeros((1, 1), {type}) + ({code.position(step.access, self._spans)})"
        if step.name == "arith.constant":
            return f"tl.full((1, 1), {spelled(number_of(step.attributes['value'], step.dtype))}, {type})"
        operands = list(map(self.at, step.operands))
        widths = [self._dtypes[operand].bits for operand in step.operands]
        unsigned = {f"u{at}": f"{x}.to(tl.uint{widths[at]})" if widths[at] > 1 else x for at, x in enumerate(operands)}
        return held(self._template(step).format(*operands, **unsigned, type=type), step.dtype)

    def _template(self, step: Step) -> str:
        source = self._dtypes[step.operands[0]]
        if step.name in _COMPARISONS:
            return _COMPARISONS[step.name][int(step.attributes["predicate"].partition(" ")[0])]
        if step.name == "arith.bitcast" and source == step.dtype:
            return "{0}"
        if step.name == "arith.trunci" and step.dtype.bits == 1:
            return "({0} & 1) != 0"
        if step.name == "math.powf" and (power := self._small_power(step.operands[1])):
            return " * ".join(["{0}"] * power)
        is_signed_bit = source.bits == 1 and step.name in ("arith.extsi", "arith.sitofp")
        if isinstance(step, RowReduction) or is_signed_bit or step.name not in _EXPRESSIONS:
            raise Unsupported(step.name)
        return _EXPRESSIONS[step.name]

    def _small_power(self, position: int) -> int | None:
        """Returns the value if it is the constant 2 or 3, as in the tanh form of gelu."""
        step = self._epilogue[position - 1] if position else None
        if not isinstance(step, Step) or step.name != "arith.constant":
            return None
        return {2.0: 2, 3.0: 3}.get(number_of(step.attributes["value"], step.dtype))

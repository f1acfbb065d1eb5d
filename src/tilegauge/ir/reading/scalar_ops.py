"""The ops of `arith` and `math`, on whole arrays. Integers have no sign in MLIR, and are held as signed ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegauge.core.cases import Array
from tilegauge.ir.ops import Op, Value


class NotEvaluated(Exception):
    """An op that has no definition in NumPy here."""


def _same(x: Array) -> Array:
    return x


_SIGNED: dict[Callable[..., Any], str] = {
    np.add: "addf addi",
    np.subtract: "subf subi",
    np.multiply: "mulf muli",
    np.divide: "divf",
    np.negative: "negf",
    np.abs: "absf absi",
    np.fmod: "remf remsi",
    np.floor_divide: "floordivsi",
    np.maximum: "maximumf maxsi",
    np.minimum: "minimumf minsi",
    np.fmax: "maxnumf",
    np.fmin: "minnumf",
    np.bitwise_and: "andi",
    np.bitwise_or: "ori",
    np.bitwise_xor: "xori",
    np.left_shift: "shli",
    np.right_shift: "shrsi",
    np.where: "select",
    np.power: "powf fpowi",
    np.rint: "roundeven",
    np.arctan: "atan",
    _same: "extf truncf extsi trunci sitofp fptosi fptoui index_cast",
    np.frompyfunc(math.erf, 1, 1): "erf",
    (lambda x: 1 / np.sqrt(x)): "rsqrt",
    (lambda x: np.trunc(x + np.copysign(0.5, x, dtype=float))): "round",
    (lambda x, y: (x - np.fmod(x, y)) // y): "divsi",
}
_AS_IN_NUMPY = "exp exp2 expm1 log log2 log1p sqrt sin cos tanh floor ceil trunc copysign"
FUNCTIONS = {name: function for function, names in _SIGNED.items() for name in names.split()}
FUNCTIONS |= {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
# Each is the op of that other name, on its operands' bits without a sign.
UNSIGNED = {"divui": "floordivsi", "remui": "remsi", "maxui": "maxsi", "minui": "minsi", "shrui": "shrsi"}
UNSIGNED |= {"extui": "extsi", "uitofp": "sitofp", "index_castui": "index_cast"}
# By the number of the predicate. Each list comes twice, for unsigned integers and for floats that may be NaN.
_INTEGER_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)
_FLOAT_ORDERS = (np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal)


def numpy_type(value: Value) -> np.dtype[Any]:
    """An integer of less than a byte takes a whole one, whose other bits are 0."""
    if not (dtype := value.type.dtype):
        raise NotEvaluated(str(value.type))
    return np.dtype(np.int8) if 1 < dtype.bits < 8 else dtype.numpy


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def scalar_result(op: Op, operands: Sequence[Array]) -> Array:
    name, dtype = op.name.partition(".")[2], numpy_type(op.results[0])
    if name in UNSIGNED:
        result = FUNCTIONS[UNSIGNED[name]](*map(unsigned, operands))
    elif any(str(value.type) in ("i2", "i4") for value in (*op.operands, *op.results)):
        raise NotEvaluated(op.name)
    elif name == "bitcast":
        result = operands[0].view(dtype)
    elif name == "trunci" and dtype.kind == "b":
        result = operands[0] & 1
    elif name in ("cmpi", "cmpf"):
        result = (_compare_integers if name == "cmpi" else _compare_floats)(op.integer("predicate") or 0, *operands)
    elif name in FUNCTIONS:
        result = FUNCTIONS[name](*operands)
    else:
        raise NotEvaluated(op.name)
    return np.asarray(result).astype(dtype, copy=False)


def _compare_integers(predicate: int, x: Array, y: Array) -> Any:
    if predicate < 2:
        return x != y if predicate else x == y
    is_unsigned, order = divmod(predicate - 2, len(_INTEGER_ORDERS))
    return _INTEGER_ORDERS[order](*(map(unsigned, (x, y)) if is_unsigned else (x, y)))


def _compare_floats(predicate: int, x: Array, y: Array) -> Any:
    takes_nan, order = divmod(predicate - 1, len(_FLOAT_ORDERS) + 1)
    has_nan = np.isnan(x) | np.isnan(y)
    holds = _FLOAT_ORDERS[order](x, y) if order < len(_FLOAT_ORDERS) else not takes_nan
    return holds | has_nan if takes_nan else holds & ~has_nan

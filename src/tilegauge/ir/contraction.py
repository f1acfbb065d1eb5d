"""The MLIR for a set of loops: the product, its epilogue, and the plain function around them."""

import math
from collections.abc import Sequence
from functools import partial

from tilegauge.ir.emit import Function, Value
from tilegauge.ir.loops import Loops
from tilegauge.ir.types import F32, DType, TensorType


def accumulate(fn: Function, loops: Loops, lhs: Value, rhs: Value, start: Value, step: str | None = None) -> Value:
    """Adds the products to `start`, in its type."""
    dtype = start.type.dtype

    def body(left: str, right: str, total: str) -> str:
        left, right = fn.convert(left, lhs.type.dtype, dtype), fn.convert(right, rhs.type.dtype, dtype)
        return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, dtype), dtype)

    operands = [(lhs, loops.lhs), (rhs, loops.rhs), (start, loops.result)]
    return fn.generic("product", list(loops.extents), operands, body, step)


def _finish_element(fn: Function, loops: Loops, accumulator: DType, *elements: str) -> str:
    *bias, value, _ = elements
    dtype, stored = F32 if accumulator.is_float else accumulator, loops.result.dtype
    add, mul = (partial(fn.arithmetic, op, dtype=dtype) for op in ("add", "mul"))
    value = fn.convert(value, accumulator, dtype)
    for name in loops.epilogue:
        if name == "bias":
            value = add(value, fn.convert(bias[0], stored, dtype))
        elif name == "relu":
            op = "maximumf" if dtype.is_float else "maxsi"
            value = fn.scalar("relu", f"arith.{op} {value}, {fn.constant(0, dtype)} : {dtype}")
        else:
            erf = fn.scalar("erf", f"math.erf {mul(value, fn.constant(math.sqrt(0.5), dtype))} : {dtype}")
            value = mul(mul(value, fn.constant(0.5, dtype)), add(erf, fn.constant(1, dtype)))
    return fn.convert(value, dtype, stored)


def finish(fn: Function, loops: Loops, total: Value, bias: Value | None) -> Value:
    """Applies the epilogue to the sums, and rounds them to the result's type."""
    if not loops.epilogue and total.type.dtype == loops.result.dtype:
        return total
    operands = [(total, loops.result), (fn.empty(loops.result.type), loops.result)]
    if bias and loops.bias:
        operands.insert(0, (bias, loops.bias))
    return fn.generic("finished", loops.parallel, operands, partial(_finish_element, fn, loops, total.type.dtype))


def plain_source(loops: Loops, arguments: Sequence[TensorType], result: TensorType, named_op: str | None) -> str:
    """Returns the function as a model importer would write it, with every choice left to the compiler."""
    fn = Function(arguments)
    lhs = fn.pad(fn.regroup(fn.arguments[0], loops.lhs.type.shape), loops.lhs)
    strided = [loop for axis in loops.lhs.axes if len(axis.terms) > 1 for loop, step in axis.terms if step > 1]
    if any(loops.extents[loop] == 1 for loop in strided):
        # IREE fails on a strided window that has a single position, unless the unread end is cut off.
        lhs = fn.slice(lhs, [axis.reach(loops.extents) for axis in loops.lhs.axes])
    rhs = fn.regroup(fn.arguments[1], loops.rhs.type.shape)
    bias = fn.regroup(fn.arguments[2], loops.bias.type.shape) if loops.bias else None
    start = fn.zeros(loops.result.type)
    total = fn.named(named_op, lhs, rhs, start) if named_op else accumulate(fn, loops, lhs, rhs, start)
    return fn.text(fn.regroup(finish(fn, loops, total, bias), result.shape))

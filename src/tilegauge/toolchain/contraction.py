"""The MLIR for a set of loops: the product, its epilogue, and the plain function around them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegauge.core.dtypes import F32, DType, TensorType
from tilegauge.core.loops import Loops
from tilegauge.toolchain.mlir import Function, Value


def accumulate(fn: Function, loops: Loops, lhs: Value, rhs: Value, start: Value, step: str | None = None) -> Value:
    """Adds the products to `start`, in its type."""
    dtype = start.type.dtype

    def body(left: str, right: str, total: str) -> str:
        left, right = fn.convert(left, lhs.type.dtype, dtype), fn.convert(right, rhs.type.dtype, dtype)
        return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, dtype), dtype)

    operands = [(lhs, loops.lhs), (rhs, loops.rhs), (start, loops.result)]
    return fn.generic("product", list(loops.extents), operands, body, step)


def needs_finish(loops: Loops, accumulator: DType) -> bool:
    return bool(loops.epilogue) or accumulator != loops.result.dtype


def finish(fn: Function, loops: Loops, total: Value, bias: Value | None, step: str | None = None) -> Value:
    """Applies the epilogue, and rounds to the result's type."""
    if not needs_finish(loops, total.type.dtype):
        return total
    dtype = F32 if total.type.dtype.is_float else total.type.dtype
    stored = loops.result.dtype

    def body(*elements: str) -> str:
        value = fn.convert(elements[-1] if in_place else elements[-2], total.type.dtype, dtype)
        for name in loops.epilogue:
            if name == "bias":
                value = fn.arithmetic("add", value, fn.convert(elements[0], stored, dtype), dtype)
            elif name == "relu":
                op = "maximumf" if dtype.is_float else "maxsi"
                value = fn.scalar("relu", f"arith.{op} {value}, {fn.constant(0, dtype)} : {dtype}")
            else:
                scaled = fn.arithmetic("mul", value, fn.constant(math.sqrt(0.5), dtype), dtype)
                gate = fn.arithmetic(
                    "add", fn.scalar("erf", f"math.erf {scaled} : {dtype}"), fn.constant(1, dtype), dtype
                )
                value = fn.arithmetic("mul", fn.arithmetic("mul", value, fn.constant(0.5, dtype), dtype), gate, dtype)
        return fn.convert(value, dtype, stored)

    # An epilogue that is tiled on its own must reuse the sum's memory, or the sum would go on the stack.
    in_place = step is not None and total.type.dtype == stored
    operands = [(bias, loops.bias)] if bias and loops.bias else []
    operands.append((total, loops.result))
    if not in_place:
        operands.append((fn.empty(loops.result.type), loops.result))
    return fn.generic("finished", loops.parallel, operands, body, step)


def plain_source(loops: Loops, arguments: Sequence[TensorType], result: TensorType, named_op: str | None) -> str:
    """The function as a model importer would write it, with every choice left to the compiler."""
    fn = Function(arguments)
    lhs = fn.pad(fn.regroup(fn.arguments[0], loops.lhs.type.shape), loops.lhs)
    if any(
        len(axis.terms) > 1 and any(loops.extents[loop] == 1 for loop, step in axis.terms if step > 1)
        for axis in loops.lhs.axes
    ):
        # IREE fails on a strided window that has a single position, unless the unread end is cut off.
        lhs = fn.slice(lhs, [axis.reach(loops.extents) for axis in loops.lhs.axes])
    rhs = fn.regroup(fn.arguments[1], loops.rhs.type.shape)
    bias = fn.regroup(fn.arguments[2], loops.bias.type.shape) if loops.bias else None
    start = fn.zeros(loops.result.type)
    total = fn.named(named_op, lhs, rhs, start) if named_op else accumulate(fn, loops, lhs, rhs, start)
    return fn.text(fn.regroup(finish(fn, loops, total, bias), result.shape))

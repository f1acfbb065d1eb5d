"""The MLIR for a set of loops: the product, its epilogue, and the plain function around them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.loops import Loops
from tilegauge.ir.marks import step_attribute
from tilegauge.ir.program import Weights
from tilegauge.ir.types import F32, I8, I32, DType, TensorType
from tilegauge.ir.writing.emit import Function, Value


def accumulate(fn: Function, loops: Loops, lhs: Value, rhs: Value, start: Value, step: str | None = None) -> Value:
    """Adds the products to `start`, in its type."""
    dtype = start.type.dtype

    def centred(byte: str, is_signed: bool, zero_point: int) -> str:
        wide = fn.scalar("widened", f"arith.{'extsi' if is_signed else 'extui'} {byte} : i8 to {dtype}")
        return fn.arithmetic("sub", wide, fn.constant(zero_point, dtype), dtype) if zero_point else wide

    def body(left: str, right: str, total: str) -> str:
        if quantization := loops.quantization:
            left = centred(left, quantization.is_signed, quantization.zero_point)
            right = centred(right, True, quantization.weight_zero_point)
        else:
            left, right = fn.convert(left, lhs.type.dtype, dtype), fn.convert(right, rhs.type.dtype, dtype)
        return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, dtype), dtype)

    operands = [(lhs, loops.lhs), (rhs, loops.rhs), (start, loops.result)]
    return fn.generic("product", list(loops.extents), operands, body, step_attribute(step) if step else "")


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
        elif name == "gelu":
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


def requantize(fn: Function, loops: Loops, total: Value, scales: Value) -> Value:
    """Scales the sums, rounds them to the nearest, adds the zero point, and clips them to bytes."""
    quantization = loops.quantization
    assert quantization and quantization.scales
    least = -128 if quantization.is_signed else 0

    def body(value: str, scale: str, _: str) -> str:
        value = fn.arithmetic("mul", fn.scalar("real", f"arith.sitofp {value} : i32 to f32"), scale, F32)
        value = fn.scalar("rounded", f"math.roundeven {value} : f32")
        value = fn.arithmetic("add", value, fn.constant(quantization.result_zero_point, F32), F32)
        for op, bound in (("maximumf", least), ("minimumf", least + 255)):
            value = fn.scalar("clipped", f"arith.{op} {value}, {fn.constant(bound, F32)} : f32")
        return fn.convert(fn.scalar("whole", f"arith.fptosi {value} : f32 to i32"), I32, I8)

    bytes_ = replace(loops.result, dtype=I8)
    operands = [(total, loops.result), (scales, quantization.scales), (fn.empty(bytes_.type), bytes_)]
    return fn.generic("requantized", loops.parallel, operands, body)


def main_function(arguments: Sequence[TensorType], weights: Weights | None) -> Function:
    """Starts the function of a generated op. Its second value is the weights, be they an argument or a constant."""
    if weights is None:
        return Function(arguments)
    fn = Function([arguments[0], weights.type, *arguments[1:]])
    fn.embed(1, weights.data)
    return fn


def plain_source(fn: Function, loops: Loops, result: TensorType, named_op: str | None) -> str:
    """Returns the function as a model importer would write it, with every choice left to the compiler."""
    quantization = loops.quantization
    outside = (quantization.zero_point + 128) % 256 - 128 if quantization else 0
    lhs = fn.regroup(fn.arguments[0], loops.lhs.type.shape)
    if loops.lhs.spread > 1:
        lhs = fn.spread(lhs, loops.lhs, [axis.reach(loops.extents) for axis in loops.lhs.axes])
    else:
        lhs = fn.pad(lhs, loops.lhs, outside)
    strided = [loop for axis in loops.lhs.axes if len(axis.terms) > 1 for loop, step in axis.terms if step > 1]
    if any(loops.extents[loop] == 1 for loop in strided):
        # IREE fails on a strided window that has a single position, unless the unread end is cut off.
        lhs = fn.slice(lhs, [axis.reach(loops.extents) for axis in loops.lhs.axes])
    rhs = fn.regroup(fn.arguments[1], loops.rhs.type.shape)
    bias = fn.regroup(fn.arguments[2], loops.bias.type.shape) if loops.bias else None
    start = fn.zeros(loops.result.type)
    if named_op and not quantization:
        total = fn.named(named_op, lhs, rhs, start)
    else:
        total = accumulate(fn, loops, lhs, rhs, start)
    total = finish(fn, loops, total, bias)
    if quantization and quantization.scales:
        total = requantize(fn, loops, total, fn.regroup(fn.arguments[-1], quantization.scales.type.shape))
    return fn.text(fn.regroup(total, result.shape))

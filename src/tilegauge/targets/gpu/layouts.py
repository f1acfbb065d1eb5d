"""Writes a problem's function for a GPU: the copies before its contraction, the contraction, and the sums after it."""

from collections.abc import Mapping
from dataclasses import replace

from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.program import Program
from tilegauge.ir.sizes import Size
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.contraction import accumulate, finish
from tilegauge.ir.writing.emit import Function, Value

PRODUCT = "product"


def _padded(given: Loops) -> Loops:
    return replace(given, lhs=given.lhs.with_padding_applied()).simplified()


def _with_windows_copied(loops: Loops) -> Loops:
    """im2col: the left operand gets an axis for each of its loops. Its innermost stays the one nearest in memory."""
    parallel = [loop for loop in loops.parallel if loop in loops.lhs.loops]
    if loops.parallel and (last := loops.parallel[-1]) in dict(loops.lhs.axes[-1].terms):
        unwindowed = {axis.loop for axis in loops.lhs.axes}
        order = [*(loop for loop in parallel if loop != last and loop in unwindowed), *loops.reductions, *parallel]
    else:
        order = [*(loop for loop in parallel if loop in loops.rhs.loops), *parallel, *loops.reductions]
    return replace(loops, lhs=Operand.over(loops.lhs.dtype, loops.extents, dict.fromkeys(order)))


def _with_reduction_split(loops: Loops, slices: int) -> Loops:
    """Makes two loops of the one reduction, of which the outer is parallel and has `slices` iterations."""
    (reduction,) = loops.reductions
    parallel = {"slice": slices, **{loop: loops.extents[loop] for loop in loops.parallel}}
    extents = {**parallel, reduction: loops.depth // slices}

    def split(operand: Operand) -> Operand:
        order = list(operand.loops)
        if reduction in order:
            order.insert(order.index(reduction), "slice")
        return Operand.over(operand.dtype, extents, order)

    return Loops(extents, split(loops.lhs), split(loops.rhs), Operand.over(loops.accumulator, extents, parallel))


def _unsplit(given: Loops, windows: str) -> Loops:
    return _with_windows_copied(_padded(given)).simplified() if windows == "im2col" else _padded(given)


def _is_transposed(loops: Loops) -> bool:
    """IREE's matmul pipelines want the result's columns to come from the right operand."""
    return bool(loops.parallel) and not loops.windowed and loops.parallel[-1] not in loops.rhs.loops


def product_loops(given: Loops, windows: str, slices: int) -> Loops:
    """Returns the loops of the dispatch that gets tiled."""
    loops = _unsplit(given, windows)
    if _is_transposed(loops):
        loops = replace(loops, lhs=loops.rhs, rhs=loops.lhs)
    return _with_reduction_split(loops, slices) if slices else loops


def _enlarged(fn: Function, value: Value, type: TensorType) -> Value:
    """Returns the value grown to `type`, with zeros after the end of each dimension."""
    if type == value.type:
        return value
    rank, zeros = len(type.shape), fn.zeros(type)
    where = f"{[0] * rank} {list(value.type.shape)} {[1] * rank}"
    op = f"tensor.insert_slice {value.name} into {zeros.name}{where} : {value.type} into {type}"
    return Value(fn.scalar("padded", op), type)


def _operands(fn: Function, given: Loops, windows: str) -> tuple[Value, Value]:
    simple, loops = _padded(given), _unsplit(given, windows)
    lhs = fn.reshape(fn.pad(fn.reshape(fn.arguments[0], given.lhs.type.shape), given.lhs), simple.lhs.type.shape)
    if windows == "im2col":
        image, columns = lhs, _with_windows_copied(simple).lhs

        def copy() -> Value:
            # A stride may leave the image's end unread, and linalg wants an operand no larger than its loops cover.
            read = fn.slice(image, [axis.reach(simple.extents) for axis in simple.lhs.axes])
            operands = [(read, simple.lhs), (fn.empty(columns.type), columns)]
            return fn.generic("columns", columns.loops, operands, lambda element, _: element)

        lhs = fn.region("columns", copy)
    return (fn.arguments[1], lhs) if _is_transposed(loops) else (lhs, fn.arguments[1])


def write_source(program: Program, windows: str, slices: int, dtype: DType, extents: Mapping[str, Size]) -> str:
    """The sums are kept in `dtype`. The operands are padded in memory where `extents` exceed the product's own."""
    assert program.loops
    fn, whole = Function(program.arguments), _unsplit(program.loops, windows)
    loops = tiled = product_loops(program.loops, windows, slices)
    if extents != loops.extents:
        operands = (Operand.over(o.dtype, extents, o.loops) for o in (loops.lhs, loops.rhs, loops.result))
        tiled = Loops(extents, *operands)  # type: ignore[arg-type]
    lhs, rhs = _operands(fn, program.loops, windows)
    lhs = _enlarged(fn, fn.reshape(lhs, loops.lhs.type.shape), tiled.lhs.type)
    rhs = _enlarged(fn, fn.reshape(rhs, loops.rhs.type.shape), tiled.rhs.type)
    bias = fn.reshape(fn.arguments[2], whole.bias.type.shape) if whole.bias else None

    def product() -> Value:
        return accumulate(fn, tiled, lhs, rhs, fn.zeros(replace(tiled.result.type, dtype=dtype)), PRODUCT)

    if tiled is loops and not slices:
        result = fn.region("result", lambda: finish(fn, whole, product(), bias))
    else:
        total = fn.slice(fn.region("partial", product), loops.result.type.shape)
        if slices:
            sums = [(total, loops.result), (fn.zeros(replace(whole.result.type, dtype=dtype)), whole.result)]
            total = fn.generic("total", loops.parallel, sums, lambda x, y: fn.arithmetic("add", x, y, dtype))
        result = finish(fn, whole, total, bias)
    return fn.text(fn.reshape(result, program.results[0].shape))

"""Computes a function of linalg and tensor ops in NumPy, op by op, as MLIR defines them.

This is the reference for a rewrite, so it shares nothing with the code that reads a match's loops and epilogue.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tilegauge.core.cases import Array
from tilegauge.ir.ops import AffineMap, Op, Value
from tilegauge.ir.reading.scalar_ops import FUNCTIONS, UNSIGNED, NotEvaluated, numpy_type, scalar_result, unsigned

_MOST_WINDOW_ELEMENTS = 1 << 27  # a product copies its windows, and those may be many times their image
_DYNAMIC = -(2**63)  # among an op's static sizes


def evaluate(function: Op, arguments: Sequence[Array]) -> Array:
    """Returns the function's first result, or raises NotEvaluated."""
    values = dict(zip(function.arguments, arguments, strict=True))
    *ops, end = function.body
    with np.errstate(all="ignore"):
        for op in ops:
            try:
                values[op.results[0]] = np.asarray(_result(op, values)).astype(numpy_type(op.results[0]), copy=False)
            except (ValueError, LookupError) as error:  # a form of the op that is not foreseen here
                raise NotEvaluated(op.name) from error
    return values[end.operands[0]]


def _result(op: Op, values: Mapping[Value, Array]) -> ArrayLike:
    operands = [values[operand] for operand in op.operands]
    match op.name:
        case "arith.constant" if (number := op.number("value")) is not None:
            return np.broadcast_to(np.array(number).astype(numpy_type(op.results[0])), _shape(op, iter(())))
        case "tensor.empty":
            return np.broadcast_to(np.zeros((), numpy_type(op.results[0])), _shape(op, iter(operands)))
        case "tensor.dim":
            return int(operands[0].shape[int(operands[1])])
        case "tensor.cast":
            return operands[0]
        case "tensor.expand_shape":
            return operands[0].reshape(_shape(op, iter(operands[1:])))
        case "tensor.collapse_shape":
            groups = op.raw_attribute("reassociation")
            return operands[0].reshape([math.prod(operands[0].shape[axis.value] for axis in own) for own in groups])
        case "tensor.concat":
            return np.concatenate(operands, op.integer("dim"))
        case "tensor.extract_slice":
            offsets = op.integers("static_offsets").count(_DYNAMIC)
            return operands[0][_slices(op, iter(operands[1:]))].reshape(_shape(op, iter(operands[1 + offsets :])))
        case "tensor.insert_slice":
            whole = operands[1].copy()
            room = whole[_slices(op, iter(operands[2:]))]
            room[...] = operands[0].reshape(room.shape)
            return whole
        case "tensor.pad" if len(operands) == 1:
            widths = list(zip(op.integers("static_low"), op.integers("static_high"), strict=True))
            return np.pad(operands[0], widths, constant_values=_value(op.body[-1].operands[0], dict(values)))
        case "flow.tensor.bitcast" if (dtype := op.results[0].type.dtype) and operands[0].itemsize == 1:
            codes = unsigned(operands[0])[..., None] >> np.arange(0, 8, dtype.bits, dtype=np.uint8) & 2**dtype.bits - 1
            return np.reshape(codes, _shape(op, iter(())))
        case "linalg.softmax":
            return _softmax(operands[0], (op.integer("dimension") or 0,))
        case "iree_linalg_ext.attention":
            return _attention(op, operands)
        case _ if op.indexing_maps:
            return _structured(op, operands, values)
    return scalar_result(op, operands)


def _value(value: Value, known: dict[Value, Array], extents: Sequence[int] = ()) -> Array:
    """Works out a value inside an op's body, for all of its iterations at once."""
    if value not in known:
        if not (op := value.producer) or op.body:
            raise NotEvaluated(str(value.type))
        for operand in op.operands:
            _value(operand, known, extents)
        if op.name == "linalg.index":
            known[value] = np.indices(extents, sparse=True)[op.integer("dim") or 0]
        else:
            known[value] = np.asarray(_result(op, known))
    return known[value]


def _shape(op: Op, open_sizes: Iterator[Array]) -> list[int]:
    shape = op.results[0].type.shape
    sizes = [next(open_sizes, None) if size is None else size for size in shape]
    return [-1 if size is None else int(size) for size in sizes]


def _slices(op: Op, given: Iterator[Array]) -> tuple[slice, ...]:
    starts, sizes, steps = (
        [int(next(given)) if number == _DYNAMIC else number for number in op.integers(f"static_{name}")]
        for name in ("offsets", "sizes", "strides")
    )
    return tuple(
        slice(start, start + size * step, step) for start, size, step in zip(starts, sizes, steps, strict=True)
    )


def _extents(maps: Sequence[AffineMap], operands: Sequence[Array]) -> list[int]:
    sizes = {
        loop: size for map, x in zip(maps, operands, strict=True) for loop, size in zip(map.loops, x.shape, strict=True)
    }
    return [sizes[loop] for loop in range(maps[0].loop_count)]


def _by_loops(x: Array, map: AffineMap, extents: Sequence[int]) -> Array:
    """Returns a view of the operand with an axis for each loop. That has one element if the loop does not move it."""
    shape, strides, starts = [1] * len(extents), [0] * len(extents), []
    for index, size, stride in zip(map.indices, x.shape, x.strides, strict=True):
        spans = [step * (extents[loop] - 1) for loop, step in index.terms] if index else []
        if not index or min([*spans, index.constant]) < 0 or index.constant + sum(spans) >= size:
            raise NotEvaluated("an index that is not linear, or that may leave its operand")
        starts.append(slice(index.constant, None))
        for loop, step in index.terms:
            shape[loop] = extents[loop]
            strides[loop] += step * stride
    if math.prod(shape) > max(x.size, _MOST_WINDOW_ELEMENTS):
        raise NotEvaluated("windows that would fill the memory")
    return np.lib.stride_tricks.as_strided(np.asarray(x[tuple(starts)]), shape, strides, writeable=False)


def _written(x: Array, map: AffineMap, extents: Sequence[int], shape: Sequence[int]) -> Array:
    """Turns an array with an axis for each loop into the op's result."""
    loops = [loop for loop in map.loops if loop is not None]
    whole = np.broadcast_to(x, [extent if loop in loops else 1 for loop, extent in enumerate(extents)])
    return np.moveaxis(whole, loops, range(len(loops))).reshape(shape)


def _structured(op: Op, operands: Sequence[Array], outside: Mapping[Value, Array]) -> Array:
    maps, output = op.indexing_maps, len(operands) - len(op.results)
    extents = _extents(maps, operands)
    views = (_by_loops(x, map, extents) for x, map in zip(operands, maps, strict=True))
    known, yielded = {**outside, **dict(zip(op.arguments, views, strict=True))}, op.body[-1].operands[0]
    if reduced := tuple(op.reductions):
        result = _reduction(yielded, op.arguments[output], known, extents, reduced)
    else:
        result = _value(yielded, known, extents)
    return _written(result, maps[output], extents, operands[output].shape)


def _reduction(
    yielded: Value, total: Value, known: dict[Value, Array], extents: Sequence[int], reduced: tuple[int, ...]
) -> Array:
    """`total` is the body's argument with the result so far."""
    last = yielded.producer
    if not last or len(last.operands) != 2 or total not in last.operands:
        raise NotEvaluated("a reduction that does not combine its total with one term")
    (term,) = (value for value in last.operands if value != total)
    name, start = last.name.partition(".")[2], known.pop(total)
    if term.producer and (term.producer.name, name) in (("arith.mulf", "addf"), ("arith.muli", "addi")):
        left, right = (_value(factor, known, extents) for factor in term.producer.operands)
        sums = _product(left, right, reduced)
    else:
        terms = np.broadcast_to(_value(term, known, extents), extents)
        combine = FUNCTIONS.get(UNSIGNED.get(name, name))
        if not isinstance(combine, np.ufunc):
            raise NotEvaluated(last.name)
        sums = combine.reduce(unsigned(terms) if name in UNSIGNED else _widened(terms), reduced, keepdims=True)
    return scalar_result(
        last, [start, sums.astype(np.int64 if start.dtype.kind == "i" else sums.dtype).astype(start.dtype)]
    )


def _widened(x: Array) -> Array:
    """BLAS has only floats. Sums of bytes are exact in float64."""
    return x.astype(float if x.dtype.kind == "i" or x.itemsize > 4 else np.float32, copy=False)


def _product(left: Array, right: Array, reduced: Collection[int]) -> Array:
    """Sums the products of two arrays over some axes, which remain with one element."""
    shape = [1 if loop in reduced else size for loop, size in enumerate(np.broadcast_shapes(left.shape, right.shape))]
    lhs, rhs, out = ([loop for loop, size in enumerate(own) if size != 1] for own in (left.shape, right.shape, shape))
    sums = np.einsum(_widened(left).squeeze(), lhs, _widened(right).squeeze(), rhs, out, optimize=True)
    return np.reshape(sums, shape)


def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    powers: Array = np.exp(_widened(x) - _widened(x).max(axes, keepdims=True))
    return np.asarray(powers / powers.sum(axes, keepdims=True))


def _attention(op: Op, operands: Sequence[Array]) -> Array:
    maps = op.indexing_maps
    extents, own = _extents(maps, operands), [set(map.loops) - set(maps[-1].loops) for map in maps]
    queries, keys, values, scale, *masks, _ = (
        _by_loops(x, map, extents) for x, map in zip(operands, maps, strict=True)
    )
    depth, along = (tuple(loop for loop in range(len(extents)) if loop in own[at]) for at in (0, 2))
    scores = _product(queries, keys, depth) * _widened(scale)
    for mask in masks:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype.kind in "bi" else _widened(mask))
    weights = np.where(np.isneginf(scores), 0, _softmax(scores, along))
    return _written(_product(weights, values, along), maps[-1], extents, operands[-1].shape)

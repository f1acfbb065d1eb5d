"""Finds the axes of a function's tensors that must have one size, and gives them a smaller one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilegauge.ir.editing.entry import entry_of, valid_text
from tilegauge.ir.editing.slices import is_tensor
from tilegauge.ir.editing.weights import dense
from tilegauge.ir.ops import Op, Type, Value, bindings, parse
from tilegauge.ir.types import Shape

# A tensor's position among those of the function, whose arguments come first; and one of its axes.
Axis: TypeAlias = tuple[int, int]
_SIZES = re.compile(r"(?<=^tensor<)(?:[\d?]+x)*|(?<=^!torch.vtensor<\[)[\d?,]*")
_RESULT_SIZES = ("static_output_shape", "static_sizes", "limit_indices")  # attributes that repeat a type's sizes
# The ends of the names of ops that take indices as data.
_INDEXED = ("tensor.extract", "tensor.insert", "gather", "scatter")


@dataclass(frozen=True)
class Dimension:
    """Axes that have one size, as the rows of a matmul's LHS and of its result do."""

    axes: frozenset[Axis]
    size: int


def _shape(type: Type) -> Shape:
    found = _SIZES.search(str(type))
    return tuple(None if size == "?" else int(size) for size in re.findall(r"[\d?]+", found[0] if found else ""))


def _with_shape(type: Type, shape: Shape) -> Type:
    sizes = ["?" if size is None else str(size) for size in shape]
    spelled = "".join(f"{size}x" for size in sizes) if str(type).startswith("tensor") else ",".join(sizes)
    return Type(bindings().Type.parse(_SIZES.sub(spelled, str(type), count=1), type.raw.context))


def _values(function: Op) -> list[Value]:
    return [*function.block_arguments, *(one for op in function.walk() for one in (*op.results, *op.block_arguments))]


def _tensors_of(op: Op) -> list[Value]:
    yielded = (value for block in op.blocks for value in block[-1].operands)
    return list(filter(is_tensor, [*op.operands, *op.results, *op.block_arguments, *yielded]))


def _ties(op: Op) -> Iterable[list[tuple[Value, int]]]:
    """Returns the axes that an op needs to be equal. Of an op that we do not know, those are all that are equal now."""
    tensors, tied = _tensors_of(op), defaultdict[object, list[tuple[Value, int]]](list)
    if maps := op.indexing_maps:
        # The last operands stand for the results.
        pairs = [*zip(op.operands, maps, strict=False), *zip(op.results[::-1], maps[::-1], strict=False)]
        keys: list[tuple[Value, Sequence[object]]] = [(value, map.loops) for value, map in pairs]
    elif op.name.endswith(".return"):
        keys = []
    elif len({_shape(value.type) for value in tensors}) == 1:
        keys = [(value, range(len(_shape(value.type)))) for value in tensors]
    else:
        keys = [(value, [size or "open" for size in _shape(value.type)]) for value in tensors]
    for value, own in keys:
        for axis, key in enumerate(own):
            if key is not None:
                tied[key].append((value, axis))
    return tied.values()


def dimensions(text: str, name: str, shapes: Sequence[Shape], keeps_tables: bool) -> list[Dimension]:
    """Returns the function's dimensions, in an order that does not depend on their sizes.

    `shapes` are those of a call's inputs, which tell the open sizes. With `keeps_tables`, the axes of a tensor that is
    indexed by data are left out, since the indices would then lie outside it.
    """
    if not (function := entry_of(parse(text), name)):
        return []
    values = _values(function)
    positions = {value: at for at, value in enumerate(values)}
    sizes = {(at, axis): size for at, value in enumerate(values) for axis, size in enumerate(_shape(value.type))}
    groups = {axis: frozenset([axis]) for axis in sizes}
    sizes |= {(at, axis): size for at, shape in enumerate(shapes) for axis, size in enumerate(shape)}
    tables = set[int]()
    for op in function.walk():
        for tied in _ties(op):
            joined = frozenset().union(*(groups[positions[value], axis] for value, axis in tied))
            groups |= dict.fromkeys(joined, joined)
        if keeps_tables and op.name.endswith(_INDEXED):
            tables.update(positions[value] for value in op.operands if is_tensor(value))
    free = [axes for axes in dict.fromkeys(groups.values()) if tables.isdisjoint(at for at, _ in axes)]
    return [Dimension(axes, max(sizes[axis] or 0 for axis in axes)) for axes in free]


def resizings(all: Sequence[Dimension], chosen: Dimension, size: int) -> Iterator[dict[Dimension, int]]:
    """Yields ways to give a dimension that size: alone, and with another that follows it, as in a pad or a reshape."""
    yield {chosen: size}
    less = chosen.size - size
    for other in all:
        in_proportion = other.size * size // chosen.size if other.size * size % chosen.size == 0 else 0
        for own in dict.fromkeys([other.size - less, in_proportion]) if other != chosen else ():
            if own > 0:
                yield {chosen: size, other: own}


def resized(text: str, name: str, sizes: Mapping[Axis, int]) -> str | None:
    """Returns the module with these sizes, or None if its ops do not take them. An open size stays open."""
    module, ir = parse(text), bindings()
    function, context = entry_of(module, name), module.raw.context
    assert function
    changes = defaultdict[Value, dict[int | None, int | None]](dict)  # each tensor's new sizes, by its old ones
    for at, value in enumerate(_values(function)):
        old = _shape(value.type)
        new = tuple(size and sizes.get((at, axis), size) for axis, size in enumerate(old))
        if new != old:
            changes[value] = dict(zip(old, new, strict=True))
            value.raw.set_type(_with_shape(value.type, new).raw)
    for op in function.walk():
        sized = op.operands if op.name.endswith("insert_slice") else op.results
        own = changes[sized[0]] if sized else {}
        for attribute in filter(op.has, _RESULT_SIZES) if own else ():
            listed = [own.get(size, size) for size in op.integers(attribute)]
            op.raw.attributes[attribute] = ir.DenseI64ArrayAttr.get(listed, context)
        if own and isinstance(op.raw_attribute("value"), ir.DenseElementsAttr):
            _cut_constant(op)
    types = ([value.type.raw for value in values] for values in (function.arguments, function.body[-1].operands))
    function.raw.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types, context), context)
    return valid_text(module)


def _cut_constant(op: Op) -> None:
    """Gives a constant the start of its values, for its new type. One that stays as it is makes the module invalid."""
    old, type = op.raw_attribute("value"), op.results[0].type
    if not type.dtype:
        return
    if old.is_splat:
        op.raw.attributes["value"] = bindings().DenseElementsAttr.get_splat(type.raw, old.get_splat_value())
    elif type.dtype.numpy.kind in "fiu" and type.dtype.bits >= 8:
        op.raw.attributes["value"] = dense(np.array(old)[tuple(map(slice, type.shape))], type)

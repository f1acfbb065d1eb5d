"""Reads ops through the compiler's Python bindings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tilegauge.ir.loops import Axis, Loops, Operand
from tilegauge.ir.values import parse_type

WITHOUT_WEIGHTS = ("--mlir-elide-elementsattrs-if-larger=64", "--mlir-elide-resource-strings-if-larger=64")


def symbol(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def nested(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from nested(inner.operation)


def product_loops(op: Any, dynamic: bool = False) -> Loops | None:
    """Of a linalg op that multiplies and accumulates. With `dynamic`, an extent that is not known is -1."""
    from iree.compiler.dialects import linalg

    types = [str(value.type) for value in op.operands]
    if len(types) != 3 or not any(inner.name.startswith("arith.mul") for inner in nested(op)):
        return None
    maps = linalg.get_indexing_maps(op)
    lhs, rhs, result = (read_operand(type, str(map)) for type, map in zip(types, maps, strict=True))
    if not (lhs and rhs and result) or (not dynamic and "?" in "".join(types)):
        return None
    extents = {axis.loop: axis.extent for axis in (*lhs.axes, *rhs.axes, *result.axes)}
    names = [f"d{index}" for index in range(maps[0].value.n_dims)]
    if set(names) - set(extents) or len(result.axes) == len(names):
        return None
    return Loops({name: extents[name] for name in names}, lhs, rhs, result)


def read_operand(type: str, map: str) -> Operand | None:
    if not type.startswith("tensor<") or not (parsed := parse_type(type)):
        return None
    axes = []
    indices = map.rpartition("-> (")[2].removesuffix(")>").split(", ")
    for extent, index in zip(parsed[0], indices, strict=False):
        terms = [re.fullmatch(r"(d\d+)(?: \* (\d+))?", term) for term in index.split(" + ")]
        if not all(terms):
            return None
        axes.append(Axis(-1 if extent is None else extent, tuple((t[1], int(t[2] or 1)) for t in terms if t)))
    return Operand(parsed[1], tuple(axes))

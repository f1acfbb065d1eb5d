"""What several readers need of a module: the loops of a contraction, and the dispatches that a function makes."""

from collections.abc import Iterator, Mapping

from tilegauge.ir.loops import Axis, Loops, Operand
from tilegauge.ir.ops import AffineMap, Op, Type
from tilegauge.ir.types import DTYPES

WITHOUT_WEIGHTS = ("--mlir-elide-elementsattrs-if-larger=64", "--mlir-elide-resource-strings-if-larger=64")
OPEN_EXTENT = -1  # `Loops` holds only integers, so this stands there for an open size


def contraction_loops(op: Op) -> Loops | None:
    """The loops of a linalg op that multiplies two operands and accumulates the products. Any other op has none."""
    maps = op.indexing_maps
    if len(maps) != 3 or not any(op.walk("arith.mulf", "arith.muli")):
        return None
    lhs, rhs, result = (_operand(value.type, map) for value, map in zip(op.operands, maps, strict=True))
    if not (lhs and rhs and result):
        return None
    extents = {axis.loop: axis.extent for axis in (*lhs.axes, *rhs.axes, *result.axes)}
    names = [f"d{loop}" for loop in range(maps[0].loop_count)]
    if set(names) - set(extents) or len(result.axes) == len(names):
        return None
    return Loops({name: extents[name] for name in names}, lhs, rhs, result)


def _operand(type: Type, map: AffineMap) -> Operand | None:
    if not type.is_tensor or type.raw.encoding is not None or not type.dtype or type.dtype.name not in DTYPES:
        return None
    axes = []
    for size, index in zip(type.shape, map.indices, strict=True):
        if not index or not index.terms or index.constant or any(step < 0 for _, step in index.terms):
            return None
        terms = tuple((f"d{loop}", step) for loop, step in index.terms)
        axes.append(Axis(OPEN_EXTENT if size is None else size, terms))
    return Operand(type.dtype, tuple(axes))


def dispatch_calls(function: Op, functions: Mapping[str, Op]) -> Iterator[Op]:
    """Yields the `stream.cmd.dispatch` ops of a function, and of those among `functions` that it calls."""
    for op in function.walk("stream.cmd.dispatch", "util.call"):
        if op.name == "stream.cmd.dispatch":
            yield op
        elif (callee := op.string("callee") or "") in functions:
            others = {name: other for name, other in functions.items() if name != callee}  # it may call itself
            yield from dispatch_calls(functions[callee], others)

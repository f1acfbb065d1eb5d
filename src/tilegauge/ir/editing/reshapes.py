"""Writes a reshape of open sizes as a join and a split of axes, which a match and IREE can both see through."""

import operator
from collections.abc import Sequence
from itertools import accumulate, count, pairwise

from tilegauge.ir.guards.building import Builder
from tilegauge.ir.ops import Op, Value, bindings
from tilegauge.ir.reading.op_demands import demands_of
from tilegauge.ir.reading.open_shapes import functions_of
from tilegauge.ir.reading.size_reader import SizeReader
from tilegauge.ir.sizes import Demands, Size, Symbol, product, size_of
from tilegauge.ir.types import Shape

Groups = list[list[int]]  # of neighbouring axes


def regroup_reshapes(module: Op) -> None:
    """Changes a module in linalg that has its guards, on which the equality of sizes rests."""
    for function in functions_of(module):
        if any(op.name == "tensor.reshape" for op in function.body):
            _regroup_in(function)


def _regroup_in(function: Op) -> None:
    symbols, numbers = dict[tuple[Value, int | None], Size](), count()

    def unknown(value: Value, axis: int | None) -> Size:
        return symbols.setdefault((value, axis), size_of(Symbol(f"size{next(numbers)}", (), is_signed=axis is None)))

    sizes, reshapes = SizeReader(unknown, known := Demands()), []
    for op in function.body:
        for demand in list(demands_of(op, sizes)):
            known.require(demand)
        listed = op.operands[1].producer if op.name == "tensor.reshape" else None
        if listed and listed.name == "tensor.from_elements":
            before, after = (list(map(known.resolved, sizes.shape(value))) for value in (op.operands[0], op.results[0]))
            if before and after and 0 not in (*before, *after):
                reshapes.append((op, listed.operands, _common_groups(before, after)))
    for op, given, groups in reshapes:
        _replace(op, given, *groups)


def _common_groups(before: Sequence[Size], after: Sequence[Size]) -> tuple[Groups, Groups]:
    """Cuts both shapes into as many groups as they can have with the same number of elements in each."""
    ends, others = (list(accumulate(shape, operator.mul)) for shape in (before, after))
    shared = [end for end in dict.fromkeys(ends) if end in others and end not in (1, ends[-1], others[-1])]

    def groups(own: list[Size]) -> Groups:
        cuts = [0, *(own.index(end) + 1 for end in shared), len(own)]
        return [list(range(start, end)) for start, end in pairwise(cuts)]

    return groups(ends), groups(others)


def _replace(op: Op, given: Sequence[Value], joined: Groups, split: Groups) -> None:
    """`given` has the sizes of the result."""
    builder, value, (result,) = Builder(op), op.operands[0], op.results
    shape, element = result.type.shape, result.type.raw.element_type

    def grouped(sizes: Shape, groups: Groups) -> str:
        members = ([sizes[axis] for axis in group] for group in groups)
        spelled = ("?" if None in own else str(product(filter(None, own))) for own in members)
        return f"tensor<{'x'.join([*spelled, str(element)])}>"

    if len(joined) < len(value.type.shape):
        type = grouped(value.type.shape, joined)
        value = builder.value("tensor.collapse_shape", [value], type, reassociation=str(joined))
    if str(value.type) != (type := grouped(shape, split)):
        value = builder.value("tensor.cast", [value], type)
    if len(split) < len(shape):
        open_sizes = [builder.cast(size, "index") for size, own in zip(given, shape, strict=True) if own is None]
        static = (str(bindings().ShapedType.get_dynamic_size() if size is None else size) for size in shape)
        attributes = {"reassociation": str(split), "static_output_shape": f"array<i64: {', '.join(static)}>"}
        value = builder.value("tensor.expand_shape", [value, *open_sizes], result.type, **attributes)
    result.raw.replace_all_uses_with(value.raw)
    op.raw.erase()

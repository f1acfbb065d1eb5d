"""Matches the call of a recurrent layer's function."""

from dataclasses import replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.marks import RECURRENCE_ATTRIBUTE
from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import RECURRENCE, Match
from tilegauge.ir.matching.region import Region
from tilegauge.ir.matching.subgraph import Node, Subgraph
from tilegauge.ir.ops import Op
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import Size, is_open, symbol_for
from tilegauge.ir.writing.recurrence import recurrence_text
from tilegauge.ir.writing.transform import clause


def recurrence_match(call: Op, layer: Recurrence) -> tuple[Match, Region] | None:
    """Returns a match that is complete, with its own symbols and its source. Its loops are those of the products."""
    inputs = call.operands[0].type.tensor
    if not inputs or inputs.elements == 0:
        return None
    steps, batch = (symbol_for(size, f"n{at}") if is_open(size) else size for at, size in enumerate(inputs.shape[:2]))
    arguments, result_type = tuple(layer.arguments(steps, batch).values()), layer.result(steps, batch)
    types = [value.type for value in (*call.operands, *call.results)]
    if list(map(str, types)) != list(map(str, (*arguments, result_type))):
        return None
    extents: dict[str, Size] = {"t": steps, "d": len(layer.goes_back), "b": batch}
    extents |= {"n": layer.gates * layer.units, "k": layer.units}
    lhs, rhs, result = (Operand.over(inputs.dtype, extents, own) for own in ("tdbk", "dnk", "tdbn"))
    loops = Loops(extents, lhs, rhs, result)
    # Each layer has a function of its own, so the callee is left out.
    header = clause(call.name, [(RECURRENCE_ATTRIBUTE, layer.attribute)], types[:-1])
    uses = range(len(arguments))
    subgraph = Subgraph((Node(call.name, "", header, (), None),), tuple((0, at) for at in uses), str(result_type))
    region = Region([call], inputs=[(call, at) for at in uses])
    match = region.match(RECURRENCE, loops, Input(0, inputs.dtype, Access.of(loops.lhs)), Access.of(loops.result), ())
    match = replace(match, recurrence=layer, subgraph=subgraph, arguments=arguments, result_type=result_type)
    return replace(match, source=recurrence_text(layer, steps, batch), stated_flops=loops.flops), region

"""Finds the ops that rewrites take, each with the views before it and its epilogue.

They are contractions, pooling, attention, and row reductions. The last are softmaxes and norms, whose whole work is an
epilogue of their input.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.attention import Found, attention_op, with_attention
from tilegauge.ir.growth import Growth
from tilegauge.ir.match import Match
from tilegauge.ir.match_builder import MatchBuilder
from tilegauge.ir.open_shapes import Shapes, Trace, functions_of, has_open_sizes, statements
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.own_sizes import OwnSizes, covers
from tilegauge.ir.region import Region
from tilegauge.ir.roots import loops_of, reduction_of, row_loops
from tilegauge.ir.subgraph import Subgraph, captured, function_text

_PURE = ("arith.", "tensor.", "linalg.", "flow.tensor.constant", "flow.tensor.bitcast")


def find_matches(
    module: Op, function: str = "main", timed: Sequence[Shapes] = (), probes: Sequence[Shapes] = ()
) -> list[Match]:
    """Returns the matches in the order of their first use. The module must be in linalg.

    If it has open sizes, it is changed, and they get their values from the function's cases.
    """
    if is_traced := has_open_sizes(module):
        Trace(module, function, timed, probes)
    frozen = {op.symbol for op in module.body if op.name == "util.global" and not op.has("is_mutable")}
    matches: dict[Subgraph, Match | None] = {}  # None where no one rewrite would suit all places
    for own in functions_of(module):
        order = {op: position for position, op in enumerate(statements(own))}
        for found, region in _function_matches(order, frozen):
            sizes = OwnSizes(region, order)
            match, known = sizes.match(found), matches.get(found.subgraph)
            if match and known:
                wider = known if covers(known, match) else match if covers(match, known) else None
                match = wider and replace(wider, places=known.places + match.places, count=known.count + 1)
            elif found.subgraph in matches:
                continue
            if match and not match.source:
                source = function_text(region.members(order), region.inputs, sizes.type_of)
                match = replace(match, source=source, is_traced=is_traced)
            matches[found.subgraph] = match
    return list(filter(None, matches.values()))


def _function_matches(order: Mapping[Op, int], frozen: set[str]) -> Iterator[Found]:
    constants: set[Value] = set()
    claimed: set[Op] = set()
    found: list[Found] = []
    for op in order:
        is_frozen = op.name == "util.global.load" and op.string("global") in frozen
        is_folded = op.name.startswith(_PURE) and constants.issuperset([*op.operands, *captured(op)])
        if is_frozen or is_folded:
            constants.update(op.results)
        elif one := _match_at(op, order, claimed, constants):
            claimed.update(one[1].chain)
            found.append(one)
    return with_attention(found)


def _match_at(op: Op, order: Mapping[Op, int], claimed: set[Op], constants: set[Value]) -> Found | None:
    region, match = Region([op]), None
    if op.name == "iree_linalg_ext.attention":
        return attention_op(op, order, claimed)
    if (reduction := reduction_of(op)) and (loops := loops_of(op)):
        match = MatchBuilder(region, loops, order, claimed).match(reduction, constants)
    elif op not in claimed and (loops := row_loops(op)):
        match = Growth(region, loops, order, claimed).rows_match()
    return (match, region) if match else None

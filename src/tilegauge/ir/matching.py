"""Finds the ops that rewrites take, each with the views before it and its epilogue.

They are contractions, pooling, attention, and row reductions. The last are softmaxes and norms, whose whole work is an
epilogue of their input.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilegauge.ir.attention import Found, attention_op, with_attention
from tilegauge.ir.growth import Growth
from tilegauge.ir.match import Match
from tilegauge.ir.match_builder import MatchBuilder
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.region import Region
from tilegauge.ir.roots import loops_of, reduction_of, row_loops
from tilegauge.ir.subgraph import Subgraph, captured

_PURE = ("arith.", "tensor.", "linalg.", "flow.tensor.constant")


def find_matches(module: Op) -> list[Match]:
    """Returns the matches of static shape, in the order of their first use. The module must be in linalg."""
    frozen = {op.symbol for op in module.body if op.name == "util.global" and not op.has("is_mutable")}
    matches: dict[Subgraph, Match] = {}
    for function in (op for op in module.body if op.name in ("util.func", "func.func")):
        for match in _function_matches(function, frozen):
            if known := matches.get(match.subgraph):
                match = replace(known, places=known.places + match.places, count=known.count + 1)
            matches[match.subgraph] = match
    return list(matches.values())


def _function_matches(function: Op, frozen: set[str]) -> Iterator[Match]:
    order = {op: position for position, op in enumerate(_statements(function))}
    constants: set[Value] = set()
    claimed: set[Op] = set()
    found: list[Found] = []
    for op in order:
        is_frozen = op.name == "util.global.load" and op.string("global") in frozen
        if is_frozen or (op.name.startswith(_PURE) and constants.issuperset([*op.operands, *captured(op)])):
            constants.update(op.results)
        elif one := _match_at(op, order, claimed, constants):
            claimed.update(one[1].chain)
            found.append(one)
    return (match for match, _ in with_attention(found, order))


def _statements(op: Op) -> Iterator[Op]:
    """Yields the ops of a function, with those in its loops and branches."""
    for inner in op.body:
        yield inner
        if inner.name.startswith("scf."):
            yield from _statements(inner)


def _match_at(op: Op, order: Mapping[Op, int], claimed: set[Op], constants: set[Value]) -> Found | None:
    region, match = Region([op]), None
    if op.name == "iree_linalg_ext.attention":
        return attention_op(op, order, claimed)
    if (reduction := reduction_of(op)) and (loops := loops_of(op)):
        match = MatchBuilder(region, loops, order, claimed).match(reduction, op.operands[1] in constants)
    elif op not in claimed and (loops := row_loops(op)):
        match = Growth(region, loops, order, claimed).rows_match()
    return (match, region) if match else None

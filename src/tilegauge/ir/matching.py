"""Finds the ops that rewrites take, each with the views before it and its epilogue.

They are contractions, pooling, and row reductions: a softmax or a norm, whose whole work is an epilogue of its input.
"""

from collections.abc import Iterator
from dataclasses import replace

from tilegauge.ir.match import Match
from tilegauge.ir.match_builder import MatchBuilder
from tilegauge.ir.ops import Op, Value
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
                match = replace(known, nodes=known.nodes + match.nodes, count=known.count + 1)
            matches[match.subgraph] = match
    return list(matches.values())


def _function_matches(function: Op, frozen: set[str]) -> Iterator[Match]:
    order = {op: position for position, op in enumerate(function.body)}
    constants: set[Value] = set()
    claimed: set[Op] = set()
    for op in order:
        is_frozen = op.name == "util.global.load" and op.string("global") in frozen
        if is_frozen or (op.name.startswith(_PURE) and constants.issuperset([*op.operands, *captured(op)])):
            constants.update(op.results)
        elif (reduction := reduction_of(op)) and (loops := loops_of(op)):
            builder = MatchBuilder(op, loops, order, claimed)
            if match := builder.match(reduction, op.operands[1] in constants):
                claimed.update(builder.chain)
                yield match
        elif op not in claimed and (loops := row_loops(op)):
            builder = MatchBuilder(op, loops, order, claimed)
            if match := builder.rows_match():
                claimed.update(builder.chain)
                yield match

"""Finds the ops that rewrites take, each with the views before it and its epilogue.

They are contractions, pooling, attention, copies of an image's channels, and row reductions. The last are softmaxes and
norms, whose whole work is an epilogue of their input.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tilegauge.ir.marks import RECURRENCE_ATTRIBUTE
from tilegauge.ir.matching.attention import attention_op, with_attention
from tilegauge.ir.matching.chains import Chains, with_chains
from tilegauge.ir.matching.channel_copies import channel_copy_match
from tilegauge.ir.matching.growth import Growth
from tilegauge.ir.matching.match import CHANNEL_COPIES, Match, Occurrence
from tilegauge.ir.matching.match_builder import MatchBuilder
from tilegauge.ir.matching.own_sizes import OwnSizes
from tilegauge.ir.matching.reads import may_be_misaligned
from tilegauge.ir.matching.recurrence import recurrence_match
from tilegauge.ir.matching.region import Found, Region
from tilegauge.ir.matching.roots import loops_of, reduction_of, row_loops
from tilegauge.ir.matching.subgraph import Subgraph, captured, function_text, in_node_order
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reading.open_shapes import Shapes, Trace, functions_of, has_open_sizes, statements
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.writing.external import ALIGNMENT

_PURE = ("arith.", "tensor.", "linalg.", "flow.tensor.constant", "flow.tensor.bitcast")


@dataclass(frozen=True)
class _Site:
    """One place at which a subgraph was found."""

    match: Match
    region: Region
    order: Mapping[Op, int]  # its function's ops, by position

    @cached_property
    def ops(self) -> list[Op]:
        """The op for each node of the subgraph."""
        return in_node_order(self.region.chain, self.region.shared)


def find_matches(
    module: Op,
    function: str = "main",
    timed: Sequence[Shapes] = (),
    untuned: Sequence[Shapes] = (),
    chains: Chains = lambda _: False,
) -> list[Match]:
    """Returns the matches in the order of their first use. The module must be in linalg.

    If it has open sizes, it is changed, and they get their values from the function's cases.
    """
    if is_traced := has_open_sizes(module):
        Trace(module, function, timed, untuned)
    frozen = {op.symbol for op in module.body if op.name == "util.global" and not op.has("is_mutable")}
    alike: dict[Subgraph, list[_Site]] = defaultdict(list)
    roots: dict[tuple[str, str], list[Op]] = defaultdict(list)  # by their names and the types of their results
    positions: dict[Op, int] = {}
    functions = [own for own in functions_of(module) if not own.has(RECURRENCE_ATTRIBUTE)]
    for own in functions:
        order = {op: position for position, op in enumerate(statements(own), len(positions))}
        positions |= order
        for match, region in with_chains(list(_function_matches(order, frozen)), chains):
            alike[match.subgraph].append(_Site(match, region, order))
        for op in (op for op in order if is_traced and op.results):
            roots[op.name, str(op.results[0].type)].append(op)
    owners = {op: one for sites in alike.values() for one in sites for op in one.region.chain}
    found: list[tuple[Match, list[_Site]]] = []
    for subgraph, sites in alike.items():
        if for_all := _for_all(sites, roots[subgraph.nodes[0].name, subgraph.result_type], owners):
            found.append((for_all, sites))
    regions: dict[Op, list[Region]] = defaultdict(list)  # those that hold each op
    for region in (one.region for _, sites in found for one in sites):
        for op in (*region.chain, *region.shared):
            regions[op].append(region)
    matches = []
    for match, sites in found:
        occurrences = (_occurrence(one, match, positions, regions) for one in sites)
        ordered = tuple(sorted(occurrences, key=lambda one: one.position))
        is_nested = any(one.region.chain[0].parent not in functions for one in sites)
        matches.append(replace(match, is_traced=is_traced, is_nested=is_nested, occurrences=ordered))
    return matches


def _occurrence(
    site: _Site, match: Match, positions: Mapping[Op, int], regions: Mapping[Op, list[Region]]
) -> Occurrence:
    def has_other_readers(value: Value, views: Sequence[Op]) -> bool:
        """A match reads the result only if it holds all the `views` between them."""
        for op in value.users:
            readers = [one for one in regions.get(op, ()) if all(view in one.shared for view in views)]
            if not readers or (op in readers[0].shared and has_other_readers(op.results[0], [*views, op])):
                return True
        return False

    makers = (site.ops[node].operands[operand].producer for node, operand in match.subgraph.inputs)
    producers = tuple(positions.get(maker) if maker else None for maker in makers)
    region = site.region
    return Occurrence(positions[region.chain[-1]], _name(region), producers, has_other_readers(region.result, []))


def _name(region: Region) -> str:
    op = region.chain[0]
    nodes = [place.name for place in op.places if place.line is None]
    lines = [f"{Path(place.name).name}:{place.line}" for place in op.places]
    return [*nodes, *lines, op.name][0]


def _for_all(sites: Sequence[_Site], roots: Sequence[Op], owners: Mapping[Op, _Site]) -> Match | None:
    """Returns one match for the sites of a subgraph, if a rewrite for it is right wherever a script finds that.

    A script sees no open sizes, and may find the subgraph at any of the `roots`, even as a part of a larger match.
    """
    first, places = sites[0], tuple(place for one in sites for place in one.match.places)
    if first.match.recurrence:  # guards see to it that its sizes fit, wherever it is called
        return replace(first.match, places=places, count=len(sites))
    subgraph, anchor = first.match.subgraph, first.ops.index(first.region.chain[0])
    everywhere = [ops for root in roots if (ops := subgraph.found_at(root, first.ops))]

    def larger_around(op: Op) -> tuple[Subgraph, int] | None:
        """A script can be kept away from such an op, if it compares that whole."""
        owner = owners.get(op)
        if not owner or len(owner.ops) <= len(first.ops) or subgraph.nodes[anchor].header:
            return None
        return owner.match.subgraph, owner.ops.index(op)

    for one in sites:
        sizes = OwnSizes(one.region, one.order)
        unsuitable = dict.fromkeys(larger_around(ops[anchor]) for ops in everywhere if not sizes.hold_at(one.ops, ops))
        if None not in unsuitable and (match := sizes.match(one.match)):
            return replace(
                match,
                source=function_text(one.region.members(one.order), one.region.inputs, sizes.type_of),
                places=places,
                count=len(sites),
                misaligned=_misaligned(match.subgraph, [*(other.ops for other in sites), *everywhere]),
                unsuitable=tuple(filter(None, unsuitable)),
            )
    return None


def _misaligned(subgraph: Subgraph, places: Sequence[Sequence[Op]]) -> tuple[int, ...]:
    return tuple(
        number
        for number, (node, operand) in enumerate(subgraph.inputs)
        if any(may_be_misaligned(ops[node].operands[operand], ALIGNMENT) for ops in places)
    )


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
    if layer := Recurrence.of(op):
        return recurrence_match(op, layer)
    if op.name in CHANNEL_COPIES:
        return channel_copy_match(op)
    if op.name == "iree_linalg_ext.attention":
        return attention_op(op, order, claimed)
    if (reduction := reduction_of(op)) and (loops := loops_of(op)):
        match = MatchBuilder(region, loops, order, claimed).match(reduction, constants)
    elif op not in claimed and (loops := row_loops(op)):
        match = Growth(region, loops, order, claimed).rows_match()
    return (match, region) if match else None

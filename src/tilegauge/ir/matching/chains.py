"""Joins matches that each feed only the next into one, for a target that computes them together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilegauge.ir.matching.match import CHAIN, Match
from tilegauge.ir.matching.region import Found, Region
from tilegauge.ir.ops import Value

Chains: TypeAlias = Callable[[Sequence[Match]], bool]  # says whether the target would compute these together
_LENGTHS = (3, 2)


def with_chains(found: Sequence[Found], chains: Chains) -> Iterator[Found]:
    """Yields the matches, with each chain that the target takes as one."""
    readers = {_image(one): one for one in found if _is_only_reader(one)}
    joined: dict[Value, Found | None] = {}  # by the result of each link; the last one's has the chain
    for first in found:
        links = [] if first[1].result in joined else [first]
        while 0 < len(links) < max(_LENGTHS) and links[-1][1].result in readers:
            links.append(readers[links[-1][1].result])
        for length in _LENGTHS:
            if length <= len(links) and chains([match for match, _ in links[:length]]):
                joined |= dict.fromkeys(region.result for _, region in links[:length])
                joined[links[length - 1][1].result] = _chain(links[:length])
                break
    yield from filter(None, (joined.get(region.result, (match, region)) for match, region in found))


def _image(found: Found) -> Value:
    match, region = found
    return region.values[match.lhs.argument]


def _is_only_reader(found: Found) -> bool:
    """Says whether the match's LHS is read once, and by nothing else. IREE must be able to pack its weights ahead."""
    match, region = found
    parent = region.chain[0].parent
    if not (match.is_plain and match.loops.windowed and parent and parent.name.endswith(".func")):
        return False
    return len(_image(found).users) == region.values.count(_image(found)) == 1


def _chain(links: Sequence[Found]) -> Found:
    region = Region.joined([region for _, region in links])
    stages = tuple(region.stage(match, own) for match, own in links)
    last = stages[-1]
    match = region.match(CHAIN, last.loops, last.lhs, last.result, last.epilogue)
    stages = tuple(replace(stage, arguments=match.arguments) for stage in stages)
    return replace(match, links=stages, stated_flops=sum(stage.flops for stage in stages)), region

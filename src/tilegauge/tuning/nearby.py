"""Proposes a kernel's candidates: the seeds, and then those near the best."""

from collections import Counter
from collections.abc import Collection, Mapping

from tilegauge.targets.space import Choices, Config

# A configuration loses this much standing for each neighbour of it that is proposed, and for each faster one of its
# layout. So the best gets most of a wave, yet a close rival with another layout is not starved by noise.
_PER_PROPOSAL = 0.03
_PER_FASTER_SIBLING = 0.04
_HOPELESS = 1.6  # times the best
_SEED_SHARE = 4  # after the first wave, one proposal in this many is still a seed


def propose(space: Choices, times_ns: Mapping[Config, float], tried: Collection[Config], count: int) -> list[Config]:
    """Returns up to `count` configurations that are not in `tried`; none if the search is over.

    It keeps no state, so a search resumes from its stored trials alone.
    """
    seeds = [config for config in space.seeds() if config not in tried]
    siblings: Counter[str] = Counter()
    standing: dict[Config, float] = {}
    best_ns = min((time_ns for config, time_ns in times_ns.items() if space.neighbours(config)), default=0.0)
    for config in sorted(times_ns, key=times_ns.__getitem__):
        if times_ns[config] < _HOPELESS * best_ns:
            standing[config] = times_ns[config] / best_ns + _PER_FASTER_SIBLING * siblings[config.layout]
            siblings[config.layout] += 1

    proposals = seeds[: max(1, count // _SEED_SHARE)]
    while standing and len(proposals) < count:
        centre = min(standing, key=standing.__getitem__)
        near = next((near for near in space.neighbours(centre) if near not in tried and near not in proposals), None)
        if near is None:
            del standing[centre]
        else:
            proposals.append(near)
            standing[centre] += _PER_PROPOSAL
    return list(dict.fromkeys([*proposals, *seeds]))[:count]

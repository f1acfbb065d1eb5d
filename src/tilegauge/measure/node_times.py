"""A model's time by node, beside its peer's. Nodes that either side fuses can only be timed together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilegauge.frontends.importer import Node
from tilegauge.records.schema import FusedNode, NodeRow
from tilegauge.runtime.recording import DispatchTime


class KernelRun(NamedTuple):
    """One run of a kernel in a call of the model, and the nodes that it is known to compute."""

    nodes: Sequence[str]
    time_ns: float


def runs_of(dispatches: Iterable[DispatchTime], calls: Mapping[str, Sequence[Sequence[str]]]) -> Iterator[KernelRun]:
    """`calls` has the nodes of each place that calls a dispatch. Those places share its time equally.

    The first node is the root. Others may be far away, and have only an op in common with it.
    """
    for dispatch in dispatches:
        places = calls.get(dispatch.name, ())
        yield from (KernelRun(nodes[:1], dispatch.total_ns / len(places)) for nodes in places if nodes)


class _Groups:
    """Disjoint sets of nodes. Each is known by the one that runs first."""

    def __init__(self, names: Iterable[str]) -> None:
        self._places = {name: at for at, name in enumerate(names)}
        self._firsts = {name: name for name in self._places}

    def first(self, name: str) -> str:
        while self._firsts[name] != name:
            name = self._firsts[name]
        return name

    def join(self, names: Sequence[str]) -> None:
        firsts = sorted(map(self.first, names), key=self._places.__getitem__)
        self._firsts |= dict.fromkeys([*firsts, *names], firsts[0])

    def times_ns(self, runs: Iterable[KernelRun]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for run in runs:
            totals[self.first(run.nodes[0])] += run.time_ns
        return totals


def _grouped(nodes: Mapping[str, Node], sides: Sequence[Sequence[KernelRun]]) -> _Groups:
    """A node in which some side spends no time has been fused there. It joins its last producer, or a consumer."""
    groups, places = _Groups(nodes), {name: at for at, name in enumerate(nodes)}
    for run in (run for side in sides for run in side):
        groups.join(run.nodes)
    timed = set.intersection(*(set(groups.times_ns(side)) for side in sides))
    for name, node in nodes.items():
        earlier = [own for own in node.producers if own in nodes and places[own] < places[name]]
        varying = [own for own in earlier if not nodes[own].is_folded]
        joined = [name, *(own for own in varying if groups.first(own) not in timed)]
        if groups.first(name) not in timed and earlier:
            joined.append(max(varying or earlier, key=places.__getitem__))
        is_timed = any(groups.first(own) in timed for own in joined)
        groups.join(joined)
        if is_timed:
            timed.add(groups.first(name))
    return groups


def node_rows(nodes: Mapping[str, Node], ours: Sequence[KernelRun], peers: Sequence[KernelRun]) -> list[NodeRow]:
    """Gives each group of nodes a row, under the name of its slowest one.

    The largest loss to the peer comes first, or without `peers` the longest time.
    """
    groups = _grouped(nodes, [ours, peers] if peers else [ours])
    ours_ns, peers_ns, own_ns = groups.times_ns(ours), groups.times_ns(peers), Counter[str]()
    for run in ours:
        own_ns[run.nodes[0]] += round(run.time_ns)
    members: dict[str, list[str]] = defaultdict(list)
    for name, node in nodes.items():
        if own_ns[name] or not node.is_folded:
            members[groups.first(name)].append(name)
    rows = []
    for first in dict.fromkeys([*ours_ns, *peers_ns]):
        name = max(members[first] or [first], key=own_ns.__getitem__)
        fused: list[FusedNode] = [{"name": own, "op": nodes[own].op} for own in members[first] if own != name]
        row: NodeRow = {"name": name, "op": nodes[name].op, "median_ns": round(ours_ns[first]), "fused": fused}
        if peers:
            row["peer_ns"] = round(peers_ns[first])
        rows.append(row)
    return sorted(rows, key=lambda row: row.get("peer_ns", 0) - row["median_ns"])

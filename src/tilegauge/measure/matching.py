"""Pairs the rows, or the kernels, of one run with those of another."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tilegauge.records.schema import DispatchRow, SideRow

T = TypeVar("T", SideRow, DispatchRow)
Pair: TypeAlias = tuple[T | None, T | None]
_AFTER_NUMBER = r"^(?:.*?_dispatch|rewrite)_\d+_(.+)"
_FROM_SHAPE = r"_((?:\d+|D)(?:x(?:\d+|D))+[_x].+)"


class Group(NamedTuple):
    """Kernels of two builds that do the same work. A side has none where only the other does that work."""

    a: list[DispatchRow]
    b: list[DispatchRow]

    def counterparts(self) -> tuple[DispatchRow, DispatchRow]:
        """Returns the slowest kernels of A and B that start with the same kind of op, or else just the slowest.

        A packing may take longer than the product that it serves, and is still no match for the other side's product.
        """
        alike = ((x, y) for x in self.a for y in self.b if x.get("ops", [])[:1] == y.get("ops", [])[:1])
        return next(alike, (self.a[0], self.b[0]))


def _paired(a: Sequence[T], b: Sequence[T], *keys: Callable[[T], Hashable | None]) -> list[Pair[T]]:
    """Pairs rows by each key in turn, among those left over. The pairs are in B's order, then what only A has."""
    partners: dict[int, int] = {}
    for key in keys:
        taken, waiting = set(partners.values()), defaultdict[Hashable, deque[int]](deque)
        for number, row in enumerate(a):
            if number not in taken and (label := key(row)) is not None:
                waiting[label].append(number)
        for number, row in enumerate(b):
            if number not in partners and (found := waiting.get(key(row))):
                partners[number] = found.popleft()
    taken = set(partners.values())
    pairs: list[Pair[T]] = [(a[partners[number]] if number in partners else None, row) for number, row in enumerate(b)]
    return pairs + [(row, None) for number, row in enumerate(a) if number not in taken]


def match_rows(a: Sequence[SideRow], b: Sequence[SideRow]) -> list[Pair[SideRow]]:
    """Pairs rows by name and configuration; tuned rows by name alone, since each search may find another winner."""
    tuned = {row["name"] for row in (*a, *b) if "candidates" in row}

    def winner_or_default(row: SideRow) -> str | None:
        stands_for_problem = "candidates" in row or row.get("config") in (None, "default")
        return row["name"] if stands_for_problem and row["name"] in tuned else None

    def unconfigured(row: SideRow) -> str | None:
        return row["name"] if row.get("config") in (None, "default") else None

    return _paired(a, b, lambda row: (row["name"], row.get("config")), winner_or_default, unconfigured)


def match_by_name(a: Sequence[T], b: Sequence[T]) -> list[Pair[T]]:
    """Pairs kernels whose source is not known: by name, then without the number, and last by shape and types alone."""

    def numbered(kernels: Sequence[T]) -> list[T]:
        return sorted(kernels, key=lambda kernel: (len(kernel["name"]), kernel["name"]))

    def part(pattern: str) -> Callable[[T], str | None]:
        return lambda kernel: found[1] if (found := re.search(pattern, kernel["name"])) else None

    order = {id(kernel): place for place, kernel in enumerate((*b, *a))}
    pairs = _paired(numbered(a), numbered(b), lambda kernel: kernel["name"], part(_AFTER_NUMBER), part(_FROM_SHAPE))
    return sorted(pairs, key=lambda pair: order[id(pair[1] or pair[0])])


def match_by_source(a: Sequence[DispatchRow], b: Sequence[DispatchRow]) -> list[Group]:
    """Groups the kernels that do the same part of the source. Each side of a group has its slowest kernel first."""
    a, b = (sorted(side, key=_call_ns, reverse=True) for side in (a, b))
    links = _links_by_source(a, b)
    linked = {id(kernel) for link in links for kernel in link}
    left_a, left_b = ([kernel for kernel in side if id(kernel) not in linked] for side in (a, b))
    links += [(before, after) for before, after in match_by_name(left_a, left_b) if before and after]

    members = {id(kernel): {id(kernel)} for kernel in (*a, *b)}
    for one, another in links:
        joined = members[id(one)] | members[id(another)]
        members |= dict.fromkeys(joined, joined)
    groups: dict[int, Group] = defaultdict(lambda: Group([], []))
    for kernel in a:
        groups[min(members[id(kernel)])].a.append(kernel)
    for kernel in b:
        groups[min(members[id(kernel)])].b.append(kernel)
    return list(groups.values())


def _links_by_source(a: Sequence[DispatchRow], b: Sequence[DispatchRow]) -> list[tuple[DispatchRow, DispatchRow]]:
    """Links the slowest kernels of A and B that have the same op as their root, and then each other kernel to one more.

    That is the kernel of the other side with which it has most in common. If the other side has no trace of its ops,
    they were fused or rewritten into their reader there, so it goes with its own reader. With more links than one, a
    packing that many layers share would chain them all into one group.
    """
    slowest_a, slowest_b = (
        {root: kernel for kernel in reversed(side) for root in kernel.get("roots", ())} for side in (a, b)
    )
    links = [(kernel, slowest_b[root]) for root, kernel in slowest_a.items() if root in slowest_b]
    linked, untraced = {id(kernel) for link in links for kernel in link}, []
    for own, others in ((a, b), (b, a)):
        by_name = {kernel["name"]: kernel for kernel in own}
        for kernel in (kernel for kernel in own if id(kernel) not in linked):
            if nearest := _nearest(kernel, others):
                links.append((kernel, nearest))
            elif kernel.get("sources") and (reader := by_name.get(kernel.get("feeds") or "")):
                untraced.append((kernel, reader))
    return [*links, *untraced] if links else []  # without any link, the two sources have nothing in common


def _call_ns(kernel: DispatchRow) -> float:
    return kernel.get("median_ns", 0)


def _nearest(kernel: DispatchRow, others: Sequence[DispatchRow]) -> DispatchRow | None:
    roots, sources = set(kernel.get("roots", ())), set(kernel.get("sources", ()))

    def in_common(other: DispatchRow) -> tuple[int, int]:
        theirs = other.get("sources", ())
        return len(roots.intersection(theirs)), len(sources.intersection(theirs))

    related = [other for other in others if not sources.isdisjoint(other.get("sources", ()))]
    return max(related, key=in_common, default=None)

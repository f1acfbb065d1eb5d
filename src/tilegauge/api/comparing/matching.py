"""Finds which row of one run is which row of another."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

from tilegauge.records.schema import DispatchRow, SideRow

T = TypeVar("T", SideRow, DispatchRow)
Pair: TypeAlias = tuple[T | None, T | None]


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


def match_kernels(a: Sequence[T], b: Sequence[T]) -> list[Pair[T]]:
    """Pairs kernels by name, and the rest without their numbers, which one dispatch more or fewer shifts."""

    def numbered(kernels: Sequence[T]) -> list[T]:
        return sorted(kernels, key=lambda kernel: (len(kernel["name"]), kernel["name"]))

    def unnumbered(kernel: T) -> str | None:
        name = re.sub(r"^(.*?_dispatch|rewrite)_\d+_", "", kernel["name"])
        return name if name != kernel["name"] else None

    order = {id(kernel): place for place, kernel in enumerate((*b, *a))}
    pairs = _paired(numbered(a), numbered(b), lambda kernel: kernel["name"], unnumbered)
    return sorted(pairs, key=lambda pair: order[id(pair[1] or pair[0])])

"""Pairs the rows, or the kernels, of one run with those of another."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

from tilegauge.records.schema import DispatchChange, DispatchRow, SideRow, time_ns

T = TypeVar("T", SideRow, DispatchRow)
Pair: TypeAlias = tuple[T | None, T | None]
_MOSTLY_DISPATCHES = 0.6  # of a call's time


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


def match_dispatches(a: Sequence[T], b: Sequence[T]) -> list[Pair[T]]:
    """Pairs kernels by name, and the rest without their numbers, which one dispatch more or fewer shifts."""

    def numbered(kernels: Sequence[T]) -> list[T]:
        return sorted(kernels, key=lambda kernel: (len(kernel["name"]), kernel["name"]))

    def unnumbered(kernel: T) -> str | None:
        name = re.sub(r"^(.*?_dispatch|rewrite)_\d+_", "", kernel["name"])
        return name if name != kernel["name"] else None

    order = {id(kernel): place for place, kernel in enumerate((*b, *a))}
    pairs = _paired(numbered(a), numbered(b), lambda kernel: kernel["name"], unnumbered)
    return sorted(pairs, key=lambda pair: order[id(pair[1] or pair[0])])


def _calls(kernel: DispatchRow | None) -> float:
    return kernel.get("calls") or 1 if kernel else 0


def _total_ns(kernel: DispatchRow | None) -> float:
    """Returns a kernel's time in one call of the model."""
    return kernel.get("total_ns") or kernel.get("median_ns", 0) * _calls(kernel) if kernel else 0


def dispatch_changes(a: SideRow, b: SideRow, ratio: float) -> list[DispatchChange]:
    """Pairs the kernels of two models, with those that changed most first.

    Kernels are recorded in a run of their own, when the machine had another speed. Their shares hold all the same,
    so each side's kernels are scaled to add up to its time. Not so where most of a call is spent outside them.
    """
    total_a, total_b = (sum(map(_total_ns, side["kernels"])) for side in (a, b))
    scale_a = scale_b = 1.0
    if total_a > _MOSTLY_DISPATCHES * time_ns(a) and total_b > _MOSTLY_DISPATCHES * time_ns(b):
        scale_a, scale_b = time_ns(a) / total_a, time_ns(a) * ratio / total_b
    rows = []
    for before, after in match_dispatches(a["kernels"], b["kernels"]):
        known = after or before
        assert known
        row: DispatchChange = {"name": known["name"], "base_name": before["name"] if before else None}
        row |= {"base_calls": _calls(before), "base_total_ns": round(_total_ns(before) * scale_a)}
        row |= {"calls": _calls(after), "total_ns": round(_total_ns(after) * scale_b)}
        if known.get("nodes"):
            row["nodes"] = known["nodes"]
        rows.append(row)
    return sorted(rows, key=lambda row: -abs(row["total_ns"] - row["base_total_ns"]))

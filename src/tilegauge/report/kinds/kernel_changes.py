"""The kernels of two builds, side by side: A and B of a comparison, or the default and the tuned build."""

from collections.abc import Sequence

from tilegauge.core.tables import Values
from tilegauge.core.units import few
from tilegauge.records.schema import BetweenKernels, CompareRow, DispatchChange, TuneRow
from tilegauge.report.account import Fact

BETWEEN = "between kernels"


def change_ns(kernel: DispatchChange) -> float:
    """Returns 0 unless both sides were recorded."""
    before, after = kernel["base_total_ns"], kernel["total_ns"]
    return 0 if before is None or after is None else after - before


def is_recorded(kernel: DispatchChange) -> bool:
    return kernel["base_total_ns"] is not None and kernel["total_ns"] is not None


def with_between(kernels: Sequence[DispatchChange], row: BetweenKernels) -> list[DispatchChange]:
    """Adds the time between the kernels, so that the changes add up to that of the call. The largest comes first."""
    parts = list(kernels)
    if "between_ns" in row and "base_between_ns" in row:
        parts.append({"name": BETWEEN, "base_total_ns": row["base_between_ns"], "total_ns": row["between_ns"]})
    return sorted(parts, key=lambda part: -abs(change_ns(part)))


def crowding_notes(row: TuneRow | CompareRow) -> list[str]:
    if row.get("crowded") and "between_ns" in row:
        return ["The host was busy, so the time between kernels holds what other programs took."]
    return []


def group_name(kernel: DispatchChange) -> str:
    """Names all the kernels that share a row."""
    return few(list(dict.fromkeys([kernel["name"], *kernel.get("names", ())])), 2)


def replaced(kernel: DispatchChange) -> str:
    """Names the other build's kernels for the same work, if they had other names."""
    before = kernel.get("base_names", [])
    return few(before, 2) if set(before) != {kernel["name"], *kernel.get("names", ())} else ""


def change_line(kernel: DispatchChange) -> Values:
    counts = dict.fromkeys(
        f"{count:g}" for count in (kernel.get("base_calls"), kernel.get("calls")) if count is not None
    )
    shown = {"name": group_name(kernel), "replaces": replaced(kernel), "call_counts": " → ".join(counts)}
    return {**kernel, **shown, "change_ns": change_ns(kernel) if is_recorded(kernel) else None}


def difference_facts(row: CompareRow) -> list[Fact]:
    """Says how each kernel that differs does, such as in its tiles or its hot loop."""
    return [
        Fact(group_name(kernel), [f"{change['what']}: {change['a']} → {change['b']}" for change in changes])
        for kernel in row.get("kernels", ())
        if (changes := kernel.get("changes"))
    ]

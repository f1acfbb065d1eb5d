"""Shares out the change of a call's time among its kernels, and the time between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.measure.kernel_differences import differences_in
from tilegauge.measure.matching import Group, match_by_source
from tilegauge.records.schema import BetweenKernels, DispatchChange, DispatchRow


@dataclass(frozen=True)
class KernelChanges:
    rows: list[DispatchChange]  # the largest change first
    between: BetweenKernels  # lacks a side whose kernels have no times


def _calls(kernels: Sequence[DispatchRow]) -> float:
    return sum(kernel.get("calls", 1) for kernel in kernels)


def _total_ns(kernels: Sequence[DispatchRow]) -> float:
    """Returns the kernels' time in one call of the model."""
    return sum(kernel.get("total_ns") or kernel.get("median_ns", 0) * kernel.get("calls", 1) for kernel in kernels)


def _scale(kernels: Sequence[DispatchRow], call_ns: float) -> float | None:
    """Kernels are recorded in a run of their own. If they took longer there than the whole call, only shares hold."""
    total_ns = _total_ns(kernels)
    return min(1.0, call_ns / total_ns) if total_ns else None


def _row(group: Group, scale_a: float | None, scale_b: float | None) -> DispatchChange:
    base_names, names = ([kernel["name"] for kernel in side] for side in group)
    row: DispatchChange = {
        "name": (names or base_names)[0],
        "base_name": base_names[0] if base_names else None,
        "names": names,
        "base_names": base_names,
        "calls": _calls(group.b),
        "base_calls": _calls(group.a),
        "base_total_ns": None if scale_a is None else int(scale_a * _total_ns(group.a)),
        "total_ns": None if scale_b is None else int(scale_b * _total_ns(group.b)),
        "changes": differences_in(group),
    }
    if nodes := [node for kernel in group.b or group.a for node in kernel.get("nodes", ())]:
        row["nodes"] = list(dict.fromkeys(nodes))
    return row


def kernel_changes(a: Sequence[DispatchRow], b: Sequence[DispatchRow], a_ns: float, b_ns: float) -> KernelChanges:
    """`a_ns` and `b_ns` are the times of a whole call, to which each side's rows and the time between them add up."""
    scale_a, scale_b = _scale(a, a_ns), _scale(b, b_ns)
    rows = [_row(group, scale_a, scale_b) for group in match_by_source(a, b)]
    rows.sort(key=lambda row: -abs((row["total_ns"] or 0) - (row["base_total_ns"] or 0)))
    between: BetweenKernels = {}
    if scale_a is not None:
        between["base_between_ns"] = a_ns - sum(row["base_total_ns"] or 0 for row in rows)
    if scale_b is not None:
        between["between_ns"] = b_ns - sum(row["total_ns"] or 0 for row in rows)
    return KernelChanges(rows, between)

"""Says how B's kernels differ from those of A that do the same work."""

from collections.abc import Iterator, Mapping, Sequence

from tilegauge.measure.matching import Group
from tilegauge.records.schema import Difference, DispatchRow


def differences_in(group: Group) -> list[Difference]:
    """Lists what is known of both sides, and differs. All but the fusion is of the group's `counterparts`."""
    return [{"what": what, "a": a, "b": b} for what, a, b in _aspects(group) if a != b]


def _aspects(group: Group) -> Iterator[tuple[str, str, str]]:
    if all("ops" in kernel for kernel in (*group.a, *group.b)):
        yield "fusion", _fusion(group.a), _fusion(group.b)
    if not (group.a and group.b):
        return
    a, b = group.counterparts()
    if "pipeline" in a and "pipeline" in b:
        yield "pipeline", a["pipeline"], b["pipeline"]
    if "tiles" in a and "tiles" in b:
        yield "tiles", _other_levels(a["tiles"], b["tiles"]), _other_levels(b["tiles"], a["tiles"])
    if a.get("workgroups") and b.get("workgroups"):
        yield "workgroups", f"{a['workgroups']:,}", f"{b['workgroups']:,}"
    if "hot_loop" in a and "hot_loop" in b:
        yield "hot loop", a["hot_loop"]["summary"], b["hot_loop"]["summary"]


def _fusion(kernels: Sequence[DispatchRow]) -> str:
    """Spells the ops of each kernel in brackets. Kernels that are alike count once."""
    return " ".join(sorted({f"[{_ops(kernel)}]" for kernel in kernels})) or "no kernel"


def _ops(kernel: DispatchRow) -> str:
    if kernel["name"].startswith("rewrite_"):
        return "a kernel that tilegauge wrote"
    return " + ".join(kernel.get("ops", ())) or kernel["name"]


def _other_levels(own: Mapping[str, list[int]], other: Mapping[str, list[int]]) -> str:
    differing = [level for level in {**own, **other} if own.get(level) != other.get(level)]
    return ", ".join(f"{level} = {own.get(level, 'none')}" for level in differing)

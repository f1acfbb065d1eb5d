"""What a tuned model's row says of the winner's parts."""

from pathlib import Path

from tilegauge.compiler.recipe import SOURCES
from tilegauge.measure.kernel_changes import kernel_changes
from tilegauge.measure.kernel_facts import kernels_of
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import AppliedRewrite, DispatchRow, TuneRow, time_ns
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.tuning.deliver import Winner
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import InModelSelection


def add_contents(row: TuneRow, search: Search, space: PlanSpace, selection: InModelSelection, winner: Winner) -> None:
    plan, binary, nodes = winner.config, winner.verdict.binary, search.scenario.nodes
    assert isinstance(plan, Plan) and binary
    chosen = dict(plan.choices)
    parts = {name: part for part, calls in space.calls(binary, {}).items() for name in calls}
    row["kernels"] = _kernels(search, winner.verdict)
    for dispatch in row["kernels"]:
        part = parts.get(dispatch["name"], "")
        config = chosen.get(part)
        dispatch.update({"config": str(config or "default"), "rule": part if config else None})
        dispatch.update({"candidates": len(selection.tried(part)), "default_median_ns": None})
        if nodes and part in space.rewrites:
            dispatch["nodes"] = [name for name in dict.fromkeys(space.rewrites[part].match.nodes) if name in nodes]
    _add_changes(row, row["kernels"] if plan == search.default else _kernels(search, search.verdicts[search.default]))
    flops = sum(dispatch.get("calls", 1) * (dispatch.get("flops") or 0) for dispatch in row["kernels"])
    row["flops"] = flops if flops and not search.scenario.open_axes else None
    row["flags"] = list(space.build(plan).flags)
    row["rewrites"], row["dropped_rules"] = applied_rewrites(space, plan), selection.dropped


def _kernels(search: Search, verdict: Verdict) -> list[DispatchRow]:
    """Records a build's kernels. There are none if it failed, or if the device records nothing."""
    with search.budget.stage("profiling"):
        profile = search.verifier.profile(verdict) if verdict.binary else []
    kernels, source = kernels_of(profile, verdict.binary, search.scenario), search.scenario.program.source
    if isinstance(source, Path) and search.scenario.nodes is None:  # a delivery is built from a copy of the user's file
        for kernel in kernels:
            if nodes := kernel.get("nodes"):
                kernel["nodes"] = [_in_file(node, source) for node in nodes]
    return kernels


def _in_file(line: str, source: Path) -> str:
    name, _, number = line.rpartition(":")
    return f"{source.name}:{number}" if name == SOURCES[0] else line


def _add_changes(row: TuneRow, default_kernels: list[DispatchRow]) -> None:
    """Holds the winner's kernels against those of IREE's default build that do the same work."""
    default_ns, kernels = row.get("default_median_ns"), row.get("kernels", [])
    if not default_ns:
        row["kernels_reason"] = "IREE's default build failed, so there are no kernels to hold the winner's against"
    elif not (default_kernels and kernels):
        row["kernels_reason"] = "this device recorded no times of kernels"
    else:
        changes = kernel_changes(default_kernels, kernels, default_ns, time_ns(row))
        row["kernel_changes"] = changes.rows
        row.update(changes.between)
        groups = {name: group for group in changes.rows for name in group.get("names", ())}
        for kernel in kernels:
            before_ns, after_ns = groups[kernel["name"]]["base_total_ns"], groups[kernel["name"]]["total_ns"]
            if before_ns and after_ns and "median_ns" in kernel:
                kernel["default_median_ns"] = round(kernel["median_ns"] * before_ns / after_ns)


def applied_rewrites(space: PlanSpace, plan: Plan) -> list[AppliedRewrite]:
    chosen = dict(plan.choices)
    matches = {name: part.match for name, part in space.rewrites.items() if name in chosen}
    return [{"rule": name, "op": str(match), "form": chosen[name].layout} for name, match in matches.items()]

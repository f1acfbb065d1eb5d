"""What a tuned model's row says of the winner's kernels and rules."""

from collections.abc import Mapping
from pathlib import Path

from tilegauge.compiler.recipe import SOURCES
from tilegauge.measure.kernel_changes import kernel_changes
from tilegauge.measure.kernel_facts import kernels_of
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import AppliedRewrite, DispatchRow, LayerPrecision, TuneRow, time_ns
from tilegauge.targets.layers import precision_of
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.tuning.search import Search


def add_contents(
    row: TuneRow, search: Search, space: PlanSpace, candidates: Mapping[str, int], plan: Plan, verdict: Verdict
) -> None:
    """`candidates` counts the configurations of each rule that were profiled."""
    assert verdict.binary
    chosen, nodes = dict(plan.choices), search.scenario.nodes
    rules = {name: rule for rule, calls in space.calls(verdict.binary, {}).items() for name in calls}
    row["kernels"] = _kernels(search, verdict)
    for dispatch in row["kernels"]:
        rule = rules.get(dispatch["name"], "")
        config = chosen.get(rule)
        dispatch.update({"config": str(config or "default"), "rule": rule if config else None})
        dispatch.update({"candidates": candidates.get(rule, 0), "default_median_ns": None})
        if nodes and rule in space.rewrites:
            dispatch["nodes"] = [name for name in dict.fromkeys(space.rewrites[rule].match.nodes) if name in nodes]
    _add_changes(row, search, plan)
    flops = sum(dispatch.get("calls", 1) * (dispatch.get("flops") or 0) for dispatch in row["kernels"])
    row["flops"] = flops if flops and not search.scenario.open_axes else None
    row["flags"] = list(space.build(plan).flags)
    row["rewrites"], row["dropped_rules"] = applied_rewrites(space, plan), search.finals.dropped
    add_precisions(row, space, plan)


def _kernels(search: Search, verdict: Verdict) -> list[DispatchRow]:
    kernels = kernels_of(search.profile(verdict), verdict.binary, search.scenario)
    source = search.scenario.program.source
    if isinstance(source, Path) and search.scenario.nodes is None:  # a delivery is built from a copy of the user's file
        for kernel in kernels:
            if nodes := kernel.get("nodes"):
                kernel["nodes"] = [_in_file(node, source) for node in nodes]
    return kernels


def _in_file(line: str, source: Path) -> str:
    name, _, number = line.rpartition(":")
    return f"{source.name}:{number}" if name == SOURCES[0] else line


def _add_changes(row: TuneRow, search: Search, plan: Plan) -> None:
    """Holds the winner's kernels against those of IREE's default build that do the same work."""
    default_ns, kernels = row.get("default_median_ns"), row.get("kernels", [])
    if not default_ns:
        row["kernels_reason"] = "IREE's default build was not timed, so the winner's kernels are held against none"
        return
    default = search.verdicts[search.default]
    default_kernels = kernels if plan == search.default else _kernels(search, default)
    if not (default_kernels and kernels):
        is_late = search.profile_s(default) > search.budget.left_s
        cause = "the budget left no time to record the" if is_late else "this device recorded no"
        row["kernels_reason"] = f"{cause} times of kernels"
    else:
        changes = kernel_changes(default_kernels, kernels, default_ns, time_ns(row))
        row["kernel_changes"] = changes.rows
        row.update(changes.between)
        groups = {name: group for group in changes.rows for name in group.get("names", ())}
        for kernel in kernels:
            before_ns, after_ns = groups[kernel["name"]]["base_total_ns"], groups[kernel["name"]]["total_ns"]
            if before_ns and after_ns and "median_ns" in kernel:
                kernel["default_median_ns"] = round(kernel["median_ns"] * before_ns / after_ns)


def add_precisions(row: TuneRow, space: PlanSpace, plan: Plan) -> None:
    """Lists the precision of each layer that multiplies, if any has given some up."""
    if space.build(plan).is_narrow:
        row["precisions"] = layer_precisions(space, plan)


def layer_precisions(space: PlanSpace, plan: Plan) -> list[LayerPrecision]:
    narrow = {name: precision_of(config) for name, config in space.layer_configs(plan).items()}
    return [{"name": name, "precision": narrow.get(name) or "f32"} for name in space.products]


def applied_rewrites(space: PlanSpace, plan: Plan) -> list[AppliedRewrite]:
    chosen = dict(plan.choices)
    matches = {name: choices.match for name, choices in space.rewrites.items() if name in chosen}
    return [{"rule": name, "op": str(match), "form": chosen[name].layout} for name, match in matches.items()]

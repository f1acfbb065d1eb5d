"""What a tuned model's row says of the winner's parts."""

from tilegauge.measure.rows import dispatch_rows
from tilegauge.records.schema import AppliedRewrite, TuneRow
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.tuning.deliver import Winner
from tilegauge.tuning.search import Search
from tilegauge.tuning.selection import InModelSelection


def add_contents(row: TuneRow, search: Search, space: PlanSpace, selection: InModelSelection, winner: Winner) -> None:
    plan, binary, nodes = winner.config, winner.verdict.binary, search.scenario.nodes
    assert isinstance(plan, Plan) and binary
    chosen = dict(plan.choices)
    with search.budget.stage("profiling"):
        profile = search.verifier.profile(winner.verdict)
    parts = {name: part for part, calls in space.calls(binary, {}).items() for name in calls}
    row["kernels"] = dispatch_rows(profile, binary.origins(nodes, search.scenario.usage))
    for dispatch in row["kernels"]:
        part = parts.get(dispatch["name"], "")
        config = chosen.get(part)
        before_ns, after_ns = selection.part_ns(part, None), selection.part_ns(part, config)
        dispatch.update({"config": str(config or "default"), "rule": part if config else None})
        dispatch["candidates"] = len(selection.tried(part))
        dispatch["default_median_ns"] = None if config else dispatch["median_ns"]
        if before_ns and after_ns:
            dispatch["default_median_ns"] = round(dispatch["median_ns"] * before_ns / after_ns)
        if nodes and part in space.rewrites:
            dispatch["nodes"] = [name for name in dict.fromkeys(space.rewrites[part].match.nodes) if name in nodes]
    flops = sum(dispatch["calls"] * (dispatch.get("flops") or 0) for dispatch in row["kernels"])
    row["flops"] = flops if flops and not search.scenario.open_axes else None
    row["flags"] = list(space.build(plan).flags)
    row["rewrites"], row["dropped_rules"] = applied_rewrites(space, plan), selection.dropped


def applied_rewrites(space: PlanSpace, plan: Plan) -> list[AppliedRewrite]:
    chosen = dict(plan.choices)
    matches = {name: part.match for name, part in space.rewrites.items() if name in chosen}
    return [{"rule": name, "op": str(match), "form": chosen[name].layout} for name, match in matches.items()]

"""The end of a model's tuning: time the finalists afresh, choose, and hand the winner over."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tilegauge.core.files import copy_files
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.measure.rows import outcome, peer_fields, ratio_fields, with_rates
from tilegauge.measure.stats import Estimate
from tilegauge.measure.timing import FEWEST_ROUNDS, STEADY_ROUNDS, Timing, until
from tilegauge.records.result import Row
from tilegauge.tuning.deliver import CLEARLY_FASTER, NO_GAIN
from tilegauge.tuning.model.in_place import tiles_of
from tilegauge.tuning.model.race import Race
from tilegauge.tuning.model.workshop import Candidate, Workshop

_TIMING_SHARE, _LONGEST_TIMING_S = 0.05, 25.0
_SLOW_ROUND_S = 3.0  # from here on, fewer rounds than an interval needs are better than a broken budget
_TURN_S = 0.06


def _round_s(race: Race) -> float:
    builds = (race.default, race.best_stock, race.best)
    return sum(_TURN_S + c.verdict.call_ns / 1e9 for c in builds if c and c.verdict)


def timing_s(race: Race, budget_s: float) -> float:
    """The time to set aside, the loading of each build and the last profile included."""
    return (
        max(min(_TIMING_SHARE * budget_s, _LONGEST_TIMING_S), min(STEADY_ROUNDS * _round_s(race), 0.2 * budget_s)) + 4
    )


def deliver(
    workshop: Workshop,
    race: Race,
    tuned: Candidate | None,
    gains: Mapping[str, float],
    folder: Path | None,
    deadline: float,
    budget_s: float,
) -> Row:
    """Each of the default, the best stock flags and `tuned` wins only if it is clearly faster than those before it."""
    ladder = [c for c in dict.fromkeys([race.default, race.best_stock, tuned]) if c and c.binary]
    with_peer = workshop.verifier.peer_timing() is not None
    timings: dict[Candidate, Timing] = {}
    peer = None
    if ladder:
        deadline = min(deadline - 2, time.monotonic() + timing_s(race, budget_s) - 2)
        rounds = STEADY_ROUNDS if _round_s(race) < _SLOW_ROUND_S else FEWEST_ROUNDS
        raced = workshop.race(ladder, lambda _: until(deadline, rounds), with_peer)
        timings = {candidate: timing for candidate, timing in zip(ladder, raced, strict=False) if not timing.failure}
        peer = raced[-1] if with_peer else None
    row: Row = {"checked_against": workshop.verifier.checked_against}
    if workshop.verifier.peer_reason:
        row |= {"peer": "onnxruntime", "peer_reason": workshop.verifier.peer_reason}
    if not timings:
        assert race.default.verdict
        return row | outcome(race.default.verdict) | NO_GAIN

    winner, *others = timings
    for candidate in others:
        if timings[candidate].speed_against(timings[winner]).low > CLEARLY_FASTER:
            winner = candidate
    assert winner.verdict and winner.folder
    timing = timings[winner]
    row |= {"config": str(replace(winner, label="")), "knobs": winner.plan.knobs(), **outcome(winner.verdict, timing)}
    stock = next((c for c in (race.best_stock, race.default) if c in timings), None)
    for prefix, key, other in (("default", "speedup", race.default), ("stock", "stock_speedup", stock)):
        if other in timings:
            row[f"{prefix}_median_ns"] = row["median_ns"] if other is winner else timings[other].median_ns
            row |= ratio_fields(
                key, Estimate(1.0, 1.0, 1.0) if other is winner else timing.speed_against(timings[other])
            )
    if folder:
        if not any(winner.plan.forms):
            (folder / REWRITES_FILE).unlink(missing_ok=True)
        copy_files(winner.folder, folder)
        row["folder"] = folder.name
    row |= {
        "stock_config": stock and str(stock),
        "flags": list(workshop.flags(winner.plan)),
        **workshop.session.executor.provenance(),
        **peer_fields(timing, peer),
    }
    return row | _contents(workshop, race, winner, tuned, gains if winner is tuned else {}, row["median_ns"])


def _contents(
    workshop: Workshop,
    race: Race,
    winner: Candidate,
    tuned: Candidate | None,
    gains: Mapping[str, float],
    time_ns: float,
) -> Row:
    """What the winner is made of, and what was left out of it."""
    assert winner.phases
    kernels = []
    for row in workshop.profile(winner):
        identity = kernel.identity if (kernel := winner.phases.dispatches.get(row["name"])) else ""
        choice, job = winner.choices.get(identity), race.jobs.get(winner.plan, {}).get(identity)
        gain = gains.get(identity) if choice else 1.0
        row |= {"config": str(tiles_of(winner, identity)), "rule": choice and choice.rule.step}
        row |= {"default_median_ns": gain and round(gain * row["median_ns"])}
        kernels.append(row | {"candidates": len(job.search.trials()) if job and job.searched else 0})
    rewrites = winner.plan.rewrites(workshop.session.cpu, workshop.sites)
    flops = sum(row["calls"] * row.get("flops", 0) for row in kernels) or None
    rates = with_rates({"median_ns": time_ns, "flops": flops, "bytes": workshop.scenario.program.size_bytes})  # type: ignore[type-var]
    return rates | {
        "kernels": kernels,
        "rewrites": [{"rule": rewrite.name, "op": str(rewrite.site), "form": rewrite.form} for rewrite in rewrites],
        "dropped_rules": race.dropped.get((tuned or winner).plan, []),
    }

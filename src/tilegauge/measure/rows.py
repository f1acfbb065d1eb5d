"""Verdicts and timings as the rows of a result."""

from __future__ import annotations

from statistics import median
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.core.cases import Peer
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.stats import Estimate, spread, thinned
from tilegauge.measure.timing import Timing, Turns
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row

KEPT_SAMPLES = 100  # so that the rows of a long sweep stay small
_KEPT_REFERENCES = 20


def unprepared_row(problem: Problem, failure: Failure) -> Row:
    """For a file that the compiler could not even read."""
    return {"name": problem.name, **problem.fields(), "config": "default", "flops": None} | outcome(
        Verdict(failure.status, failure.reason)
    )


def problem_fields(name: str, scenario: Scenario) -> Row:
    return {"name": name, **scenario.facts, "flops": scenario.program.flops, "bytes": scenario.program.size_bytes}


def outcome(verdict: Verdict, timing: Timing | None = None) -> Row:
    """An executable that failed while it was timed keeps none of its samples."""
    failure = timing and timing.failure
    row: Row = {
        "status": (failure or verdict).status,
        "reason": (failure or verdict).reason,
        "median_ns": None,
        "samples_ns": [],
    }
    if verdict.reproducer:
        row["reproducer"] = str(verdict.reproducer)
    if timing and timing.blocks and not failure:
        samples = thinned(timing.samples_ns, KEPT_SAMPLES)
        row |= {"median_ns": median(samples), "samples_ns": samples, "spread": round(spread(samples), 4)}
        row |= {"steady": timing.steady, "cores_used": round(timing.cores_used, 2)}
        if timing.reference_ns:
            row["reference_ns"] = kept_references(timing)
    return row


def kept_references(turns: Turns) -> list[float]:
    return list(thinned(turns.reference_ns, _KEPT_REFERENCES))


def with_rates(row: Row) -> Row:
    time_ns = row["median_ns"]
    rates = {rate: row[total] for rate, total in (("gflops", "flops"), ("gbps", "bytes"))}
    return row | {rate: float(f"{total / time_ns:.4g}") for rate, total in rates.items() if total and time_ns}


def ratio_fields(key: str, ratio: Estimate, scale: int = 1) -> dict[str, Any]:
    values = {key: ratio.value, f"{key}_low": ratio.low, f"{key}_high": ratio.high}
    return {name: float(f"{scale * value:.4g}") for name, value in values.items()}


def peer_fields(timing: Timing, peer: Timing | None) -> Row:
    if peer is None or timing.failure:
        return {}
    assert isinstance(peer.executable, Peer)
    if peer.failure:
        return {"peer": peer.executable.label, "peer_reason": peer.failure.reason}
    ratio = ratio_fields("peer_percent", timing.speed_against(peer), scale=100)
    return {"peer": peer.executable.label, "peer_median_ns": peer.median_ns, **ratio}

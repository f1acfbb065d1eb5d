"""Verdicts, timings and profiles as the rows of a result."""

from collections.abc import Mapping, Sequence
from copy import copy
from statistics import median
from typing import TypeVar

from tilegauge.compiler.build import Binary, Failure
from tilegauge.core.cases import Peer
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.reading.origins import Origin
from tilegauge.measure.deviation import Deviation
from tilegauge.measure.stats import Estimate, spread, thinned
from tilegauge.measure.timing import KEPT_SAMPLES, Series, Timing
from tilegauge.measure.verifier import Verdict
from tilegauge.records import schema
from tilegauge.runtime.recording import DispatchTime, Recording

_KEPT_REFERENCES = 20


R = TypeVar("R", bound=schema.BenchRow)


def unprepared_row(problem: Problem, failure: Failure) -> schema.BenchRow:
    """Returns the row of a file that the compiler could not even read."""
    verdict = Verdict.of_compile(failure)
    return {"name": problem.name, **problem.fields(), "config": "default", "flops": None, **outcome(verdict)}


def problem_fields(name: str, scenario: Scenario) -> schema.BenchRow:
    """The start of a row, which is unverified until an outcome is added."""
    work: schema.WorkFields = {"flops": scenario.program.flops, "bytes": scenario.program.size_bytes}
    return {"name": name, **scenario.facts, **work, **schema.untimed("unverified")}


def outcome(verdict: Verdict, timing: Timing | None = None) -> schema.Outcome:
    """An executable that failed while it was timed keeps none of its samples."""
    failure = timing.failure if timing else None
    final = failure or verdict
    fields = schema.untimed(final.status, final.reason)
    fields |= {**build_fields(verdict.compiled or verdict.binary)}
    if verdict.reproducer:
        fields["reproducer"] = str(verdict.reproducer)
    if verdict.layer:
        fields["first_wrong_node"] = verdict.layer
    if verdict.deviation and not failure:
        fields |= {**error_fields(verdict.deviation)}
    if timing and timing.bursts and not failure:
        fields |= {**sample_fields(timing, KEPT_SAMPLES)}
    return fields


def build_fields(binary: Binary | None) -> schema.BuildFields:
    """A module that came compiled has none of these figures."""
    fields: schema.BuildFields = {}
    if binary and binary.compile_ns is not None:
        fields["compile_ns"] = binary.compile_ns
    if binary and binary.module_bytes is not None:
        fields["module_bytes"] = binary.module_bytes
    if binary and binary.dispatch_count is not None:
        fields["dispatch_count"] = binary.dispatch_count
    return fields


def error_fields(found: Deviation) -> schema.Error:
    error = float(f"{found.error:.3g}") if found.error < 1e30 else None
    return {"error": error, "error_bound": float(f"{min(found.bound, 1e29):.3g}"), "error_kind": found.kind}


def sample_fields(series: Series, most: int) -> schema.Times:
    samples = thinned(series.samples_ns, most)
    fields: schema.Times = {"median_ns": median(samples), "samples_ns": samples, "spread": round(spread(samples), 4)}
    fields |= {"steady": series.steady, "cores_used": round(series.cores_used, 3), "crowded": series.is_crowded}
    if calls_ns := [burst.call_ns for burst in series.bursts if burst.call_ns is not None]:
        fields |= {"device_ns": median(samples), "call_ns": median(calls_ns)}
    if series.bursts[-1].is_pinned:
        fields["pinned"] = True
    if series.reference_ns:
        fields["reference_ns"] = thinned(series.reference_ns, _KEPT_REFERENCES)
    if cases := case_rows(series):
        fields["cases"] = cases
    return fields


def case_rows(series: Series) -> list[schema.CaseRow]:
    return [
        {
            "name": case.name,
            "dims": dict(case.dims),
            "median_ns": own.kept_median_ns,
            "samples_ns": thinned(own.samples_ns, KEPT_SAMPLES),
        }
        for case, own in zip(series.bursts[0].cases, series.by_case, strict=True)
    ]


def with_rates(row: R) -> R:
    work: schema.WorkFields = row
    row = copy(row)
    if time_ns := row["median_ns"]:
        if flops := work.get("flops"):
            row["gflops"] = float(f"{flops / time_ns:.4g}")
        if size_bytes := work.get("bytes"):
            row["gbps"] = float(f"{size_bytes / time_ns:.4g}")
    return row


def rounded(ratio: Estimate, scale: int = 1) -> tuple[float, float, float]:
    """Returns the value and the ends of its interval, as a row holds them."""
    value, low, high = (float(f"{scale * number:.4g}") for number in (ratio.value, ratio.low, ratio.high))
    return value, low, high


def add_default(row: schema.BenchRow, timing: Series, default: Series) -> None:
    """Adds the speed-up over IREE's default build, and that build's time in the same rounds."""
    row["default_median_ns"] = default.beside(timing).kept_median_ns
    row["speedup"], row["speedup_low"], row["speedup_high"] = rounded(speed_over(timing, default))
    for case, ours, theirs in zip(row.get("cases", ()), timing.by_case, default.by_case, strict=True):
        case["default_median_ns"] = theirs.beside(ours).kept_median_ns
        case["speedup"] = 1.0 if timing is default else float(f"{ours.speed_against(theirs).value:.4g}")


def speed_over(ours: Series, theirs: Series) -> Estimate:
    return Estimate(1.0, 1.0, 1.0) if ours is theirs else ours.speed_against(theirs)


def add_peer(row: schema.BenchRow | schema.ProfileRow, timing: Timing, peer: Timing | None) -> None:
    """Adds the peer's time, and our share of its speed. If the row's time is not `timing`'s, it gets that too."""
    if peer is None or timing.failure:
        return
    assert isinstance(peer.executable, Peer)
    row["peer"] = peer.executable.label
    if peer.failure:
        row["peer_reason"] = peer.failure.reason
        return
    cases = zip(row.get("cases", ()), timing.by_case, peer.by_case, strict=True)
    for fields, ours, theirs in ((row, timing, peer), *cases):
        fields["peer_median_ns"] = theirs.beside(ours).kept_median_ns
        # A library whose threads spin loses far more to a busy host than IREE does.
        fields["peer_percent"] = None if peer.is_crowded else float(f"{100 * ours.speed_against(theirs).value:.4g}")
        if (own_ns := ours.beside(theirs).kept_median_ns) != fields["median_ns"]:
            fields["beside_peer_ns"] = own_ns
    if peer.is_crowded:
        row.update({"peer_percent_low": None, "peer_percent_high": None, "crowded": True})
    else:
        share = timing.speed_against(peer)
        row["peer_percent"], row["peer_percent_low"], row["peer_percent_high"] = rounded(share, scale=100)


def dispatch_row(name: str, origin: Origin | None) -> schema.DispatchRow:
    """Returns what is known of a dispatch without running it."""
    row: schema.DispatchRow = {"name": name}
    if not origin:
        return row
    row |= {"nodes": origin.nodes, "integer": origin.integer}
    if origin.flops is not None:
        row["flops"] = origin.flops
    if origin.bytes is not None:
        row["bytes"] = origin.bytes
    if origin.half:
        row["half"] = True
    return row


def _add_times(row: schema.DispatchRow, dispatch: DispatchTime) -> None:
    row |= {"calls": dispatch.calls, "median_ns": dispatch.median_ns, "total_ns": dispatch.total_ns}
    row["share"] = dispatch.share
    if dispatch.threads_used is not None:
        row["threads_used"] = dispatch.threads_used
    if dispatch.workgroups is not None:
        row["workgroups"] = dispatch.workgroups
    if dispatch.npu_share is not None:
        row["npu_share"] = dispatch.npu_share
    if dispatch.uses_host_cpu is not None:
        row["uses_host_cpu"] = dispatch.uses_host_cpu


def dispatch_rows(
    dispatches: Sequence[DispatchTime],
    origins: Mapping[str, Origin],
    roofs: schema.Roofs | None = None,
    cache_bytes: int = 0,
) -> list[schema.DispatchRow]:
    """With `roofs`, a row also says how near its dispatch comes to the lower of the two."""
    rows = []
    for dispatch in dispatches:
        row = dispatch_row(dispatch.name, origins.get(dispatch.name))
        _add_times(row, dispatch)
        flops, size_bytes = row.get("flops"), row.get("bytes")
        if flops is not None and size_bytes is not None and dispatch.median_ns:
            row["gflops"] = float(f"{flops / dispatch.median_ns:.4g}")
            if roofs:
                gbps = roofs["cache_gbps"] if size_bytes <= cache_bytes / 2 else roofs["memory_gbps"]
                peak = roofs.get("integer_gops", roofs["gflops"]) if row.get("integer") else roofs["gflops"]
                peak = roofs.get("half_gflops", peak) if row.get("half") else peak
                compute_ns, memory_ns = flops / peak, size_bytes / gbps
                row["bound"] = "compute" if compute_ns >= memory_ns else "memory"
                row["roof_percent"] = round(100 * max(compute_ns, memory_ns) / dispatch.median_ns, 1)
        rows.append(row)
    return rows


def breakdown(
    recording: Recording, origins: Mapping[str, Origin], roofs: schema.Roofs | None = None, cache_bytes: int = 0
) -> schema.Breakdown:
    fields: schema.Breakdown = {"kernels": dispatch_rows(recording.dispatches, origins, roofs, cache_bytes)}
    if recording.reason:
        fields["kernels_reason"] = recording.reason
    if recording.dropped_records is not None:
        fields["dropped_records"] = recording.dropped_records
    if roofs:
        fields["roofs"] = roofs
    return fields


def with_pools(memory: schema.MemoryFields, recording: Recording) -> schema.MemoryFields:
    """Adds the device's pools to its peak, since the allocator's own count leaves them out."""
    memory = memory.copy()
    if recording.pool_peak_bytes is not None:
        memory["pool_peak_bytes"] = recording.pool_peak_bytes
        if (peak := memory.get("device_peak_bytes")) is not None:
            memory["device_peak_bytes"] = peak + recording.pool_peak_bytes
    return memory

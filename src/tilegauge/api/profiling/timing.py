"""Times a model's calls."""

import math
from collections.abc import Sequence
from statistics import fmean

from tilegauge.api.profiling.subject import Subject
from tilegauge.measure.rows import sample_fields
from tilegauge.measure.stats import quantile
from tilegauge.measure.timing import Series, alternate, model_is_timed
from tilegauge.records.schema import ProfileRow
from tilegauge.runtime.backend import Burst, joined
from tilegauge.runtime.client import WorkerLost

_BURST_NS = 50_000_000
_KEPT_SAMPLES = 2000


def add_times(row: ProfileRow, subject: Subject, repeat: int | None, counts_first: bool) -> None:
    """Times `repeat` calls, or else until the time is steady. Raises WorkerLost if a call fails."""
    runner, callee, cases, timeout_s = subject.runner, subject.callee, subject.cases, subject.settings.timeout_s
    row["load_ns"] = runner.load(callee, cases)
    first_calls = [runner.call(callee, case, timeout_s)[1] for case in cases]
    series = Series(bursts=list(first_calls[:repeat]) if counts_first else [])
    if counts_first and len({case.shapes for case in cases}) > 1:
        series.bursts = [joined(cases, first_calls)]

    def calls_left() -> int:
        return repeat - sum(len(burst.samples_ns) for burst in series.bursts) if repeat else 0

    def time_burst(_: Series) -> Burst:
        return runner.measure(callee, cases, _BURST_NS, timeout_s, most=calls_left())

    def unfinished(active: Sequence[Series]) -> Sequence[Series]:
        is_finished = calls_left() <= 0 if repeat else model_is_timed(series)
        return [] if is_finished else active

    alternate(unfinished([series]), time_burst, unfinished, runner.runtime.host_threads, True, most_rounds=math.inf)
    if series.failure:
        raise WorkerLost(series.failure)
    samples = series.samples_ns
    npu_ns = [burst.npu_ns for burst in series.bursts if burst.npu_ns is not None]
    row |= {"first_call_ns": first_calls[0].samples_ns[0], "calls": len(samples), "mean_ns": round(fmean(samples))}
    row |= {**sample_fields(series, _KEPT_SAMPLES), "median_ns": series.median_ns}
    row |= {"p90_ns": round(quantile(samples, 0.9)), "p99_ns": round(quantile(samples, 0.99))}
    row["cpu_percent"] = round(100 * row.pop("cores_used"), 1)
    row["npu_percent"] = round(100 * sum(npu_ns) / series.spent_ns, 1) if npu_ns else None

"""Times a model's calls."""

import math
from collections.abc import Sequence
from statistics import fmean

from tilegauge.api.profiling.subject import Subject
from tilegauge.measure.rows import sample_fields
from tilegauge.measure.stats import quantile
from tilegauge.measure.timing import Turns, model_is_timed, take_turns
from tilegauge.records.schema import ProfileRow
from tilegauge.runtime.backend import Block, joined
from tilegauge.runtime.client import WorkerLost

_TURN_NS = 50_000_000
_KEPT_SAMPLES = 2000


def add_times(row: ProfileRow, subject: Subject, repeat: int | None, counts_first: bool) -> None:
    """Times `repeat` calls, or else until the time is steady. Raises WorkerLost if a call fails."""
    runner, callee, cases, timeout_s = subject.runner, subject.callee, subject.cases, subject.settings.timeout_s
    row["load_ns"] = runner.load(callee, cases)
    first_calls = [runner.call(callee, case, timeout_s)[1] for case in cases]
    turns = Turns(blocks=list(first_calls[:repeat]) if counts_first else [])
    if counts_first and len({case.shapes for case in cases}) > 1:
        turns.blocks = [joined(cases, first_calls)]

    def calls_left() -> int:
        return repeat - sum(len(block.samples_ns) for block in turns.blocks) if repeat else 0

    def turn(_: Turns) -> Block:
        return runner.measure(callee, cases, _TURN_NS, timeout_s, most=calls_left())

    def unfinished(active: Sequence[Turns]) -> Sequence[Turns]:
        is_finished = calls_left() <= 0 if repeat else model_is_timed(turns)
        return [] if is_finished else active

    take_turns(unfinished([turns]), turn, unfinished, runner.runtime.host_threads, True, most_rounds=math.inf)
    if turns.failure:
        raise WorkerLost(turns.failure)
    samples = turns.samples_ns
    npu_ns = [block.npu_ns for block in turns.blocks if block.npu_ns is not None]
    row |= {"first_call_ns": first_calls[0].samples_ns[0], "calls": len(samples), "mean_ns": round(fmean(samples))}
    row |= {**sample_fields(turns, _KEPT_SAMPLES), "median_ns": turns.median_ns}
    row |= {"p90_ns": round(quantile(samples, 0.9)), "p99_ns": round(quantile(samples, 0.99))}
    row["cpu_percent"] = round(100 * row.pop("cores_used"), 1)
    row["npu_percent"] = round(100 * sum(npu_ns) / turns.spent_ns, 1) if npu_ns else None

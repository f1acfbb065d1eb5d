"""The rows of each kind of result. They are plain dictionaries, with the keys of the JSON file."""

from typing import Required

from tilegauge.records.fields import (
    Amount,
    AppliedRewrite,
    Breakdown,
    ConfigFields,
    Count,
    DeviceFields,
    DispatchChange,
    DroppedRule,
    MemoryFields,
    Outcome,
    PeerFields,
    ProblemFields,
    RatioFields,
    SpeedupFields,
    StageTime,
    Status,
    Trial,
    WorkFields,
)


class BaseRow(Outcome, total=False):
    """What every kind of row has."""

    name: Required[str]


class BenchRow(BaseRow, ProblemFields, WorkFields, ConfigFields, SpeedupFields, PeerFields, DeviceFields, total=False):
    resumed: bool


class TuneRow(BenchRow, Breakdown, total=False):
    default_median_ns: Amount | None
    candidates: Count
    resumed_candidates: Count
    trials: list[Trial]
    folder: str
    budget_s: Amount
    elapsed_s: Amount
    stopped: str  # one sentence on why the search ended
    time_spent: list[StageTime]
    first_config: str | None
    first_build_speedup: Amount | None  # the first build's speed over the winner's
    # For a model:
    flags: list[str]
    stock_config: str | None
    stock_median_ns: Amount | None
    stock_speedup: Amount
    stock_speedup_low: Amount
    stock_speedup_high: Amount
    rewrites: list[AppliedRewrite]
    dropped_rules: list[DroppedRule]


class ProfileRow(BaseRow, ProblemFields, PeerFields, MemoryFields, Breakdown, total=False):
    device: str
    simulated: bool
    device_io: bool
    load_ns: Amount
    first_call_ns: Amount
    calls: Count
    mean_ns: Amount
    p90_ns: Amount
    p99_ns: Amount
    cpu_percent: Amount | None
    npu_percent: Amount | None
    next_steps: list[str]


class CheckRow(BaseRow, total=False):
    path: str
    rules: Count
    stale_rules: list[str]


class CaptureRow(BaseRow, total=False):
    """One dispatch, over all its calls in a capture."""

    calls: Count
    total_ns: Amount
    share: Amount
    p90_ns: Amount
    p99_ns: Amount
    max_ns: Amount


class SideRow(BaseRow, ProblemFields, WorkFields, ConfigFields, MemoryFields, Breakdown, total=False):
    """What a comparison reads from the row of A or of B, whichever verb measured it."""

    device: str
    simulated: bool
    candidates: Count
    calls: Count
    share: Amount


class CompareRow(BaseRow, ProblemFields, WorkFields, ConfigFields, RatioFields, total=False):
    """The usual keys describe B, and those that start with `base_` describe A."""

    regression: bool
    base_name: str
    base_config: str | None
    base_status: Status | None
    base_reason: str
    base_median_ns: Amount | None
    drift_ratio: Amount
    rounds: Count
    crowded: bool
    # For models:
    kernels: list[DispatchChange]
    base_peak_rss_bytes: Amount
    peak_rss_bytes: Amount
    base_device_peak_bytes: Amount
    device_peak_bytes: Amount
    memory_verdict: str
    # For captures:
    base_calls: Count | None
    calls: Count | None
    share: Amount | None


class OldToolRow(BaseRow, total=False):
    """One dispatch, in the terms of IREE's dispatch_profiler. It is shown and written as CSV, but never as JSON."""

    kind: str
    operation: str
    arguments: dict[str, int | str]
    bytes: int
    flops: int
    config: str
    tile: str
    core: str
    instruction: str


def time_ns(row: Outcome) -> float:
    """Returns the row's median time, or 0 if it was not timed."""
    return row["median_ns"] or 0


ROW_TYPES: dict[str, type] = {
    "bench": BenchRow,
    "tune": TuneRow,
    "profile": ProfileRow,
    "check": CheckRow,
    "capture": CaptureRow,
    "compare": CompareRow,
}

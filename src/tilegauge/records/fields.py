"""The groups of keys that several kinds of row share, and the records that lie inside rows.

docs/results.md says what each key means. A key may be absent unless it is marked `Required`. msgspec reads these
annotations to check a file as it is loaded, so they must be evaluated at run time.
"""

from typing import Annotated, Any, Literal, Required, TypeAlias, TypedDict

from msgspec import Meta

# The upper bound keeps any product or ratio of two values from overflowing.
Amount: TypeAlias = Annotated[float, Meta(ge=0, lt=1e30)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Status: TypeAlias = Literal["ok", "compiled", "unverified", "wrong", "compile_failed", "crashed", "timed_out"]


class Outcome(TypedDict, total=False):
    """The verdict on a module's answers, and its times."""

    status: Required[Status]
    reason: str
    median_ns: Amount | None
    samples_ns: list[Amount]
    reference_ns: list[Amount]
    spread: Amount
    steady: bool
    cores_used: Amount
    reproducer: str


class ProblemFields(TypedDict, total=False):
    """What was run: a generated op's fields, or a file's path and function."""

    op: str
    path: str
    function: str | None
    inputs: str  # `given` or `made up`
    dims: dict[str, int]
    checked_against: str
    m: int
    n: int
    k: int
    batch: int
    trans_a: int
    trans_b: int
    in_h: int
    in_w: int
    in_c: int
    out_c: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    layout: str
    dtype: str
    result_dtype: str
    epilogue: str


class WorkFields(TypedDict, total=False):
    """The work of one call, and the rates at which it was done."""

    flops: Amount | None
    bytes: Amount | None
    gflops: Amount | None
    gbps: Amount | None


class SpeedupFields(TypedDict, total=False):
    """The speed-up over IREE's default, with its 95% interval."""

    speedup: Amount | None
    speedup_low: Amount
    speedup_high: Amount


class RatioFields(TypedDict, total=False):
    """B's time over A's, with its 95% interval."""

    ratio: Amount | None
    ratio_low: Amount | None
    ratio_high: Amount | None
    verdict: str


class PeerFields(TypedDict, total=False):
    peer: str
    peer_median_ns: Amount
    peer_percent: Amount
    peer_percent_low: Amount
    peer_percent_high: Amount
    peer_reason: str


class DeviceFields(TypedDict, total=False):
    """What a row gains on a cluster, or on a target other than the CPU."""

    machine: str
    simulated: bool
    device_ns: Amount
    launches: Count
    note: str
    workgroup_threads: Count | None
    registers: Count | None
    spill_bytes: Count | None
    shared_bytes: Count | None
    matrix_instructions: Count | None


class MemoryFields(TypedDict, total=False):
    peak_rss_bytes: Amount | None
    avg_rss_bytes: Amount | None
    interpreter_rss_bytes: Amount | None
    peak_anon_bytes: Amount | None
    avg_anon_bytes: Amount | None
    interpreter_anon_bytes: Amount | None
    device_peak_bytes: Amount | None
    pool_peak_bytes: Amount
    memory_series_bytes: list[list[Amount]]


class MemoryChange(TypedDict, total=False):
    """Peak memory in A and in B."""

    name: str
    base_peak_rss_bytes: Amount
    peak_rss_bytes: Amount
    base_device_peak_bytes: Amount
    device_peak_bytes: Amount
    memory_verdict: str
    regression: bool


class DispatchRow(WorkFields, total=False):
    """One dispatch of a model. Results list them under `kernels`."""

    name: Required[str]
    calls: Amount
    share: Amount
    median_ns: Amount  # of one call
    total_ns: Amount  # of all its calls in one invocation
    threads_used: Amount | None
    nodes: list[str]
    roof_percent: Amount
    bound: str
    npu_share: Amount
    uses_host_cpu: bool
    # In a tuned model:
    config: str
    rule: str | None
    candidates: Count
    default_median_ns: Amount | None


class DispatchChange(TypedDict, total=False):
    """One dispatch of a model in A and in B."""

    name: Required[str]
    base_name: str | None
    base_calls: Amount
    base_total_ns: Amount
    calls: Amount
    total_ns: Amount
    nodes: list[str]


class Roofs(TypedDict):
    gflops: Amount
    cache_gbps: Amount
    memory_gbps: Amount


class Breakdown(TypedDict, total=False):
    """A model's time by dispatch."""

    kernels: list[DispatchRow]
    kernels_reason: str
    dropped_records: Count
    roofs: Roofs


class ConfigFields(TypedDict, total=False):
    config: str | None
    knobs: dict[str, Any]  # each schedule space has its own


class Trial(TypedDict, total=False):
    """One candidate of a search."""

    config: str
    status: Status
    reason: str
    rated_ns: Amount | None
    reproducer: str


class AppliedRewrite(TypedDict):
    rule: str
    op: str
    form: str


class DroppedRule(TypedDict):
    rule: str
    config: str
    reason: str


class StageTime(TypedDict):
    stage: str
    seconds: Amount

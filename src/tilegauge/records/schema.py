"""The types of all that a result holds. They are plain dictionaries, with the keys of the JSON file.

First come the groups of keys that several kinds of row share and the records that lie inside rows, then the rows, and
last what a result says of the run as a whole.

docs/results.md says what each key means. A key may be absent unless it is marked `Required`. msgspec reads these
annotations to check a file as it is loaded, so they must be evaluated at run time.
"""

from typing import Annotated, Any, Literal, NotRequired, Required, TypeAlias, TypedDict

from msgspec import Meta

from tilegauge.records.causes import KernelCauses, RowCauses

# The upper bound keeps any product or ratio of two values from overflowing.
Amount: TypeAlias = Annotated[float, Meta(ge=0, lt=1e30)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Status: TypeAlias = Literal[
    "ok", "compiled", "unverified", "wrong", "compile_failed", "crashed", "timed_out", "refused"
]


class CaseRow(TypedDict, total=False):
    """One of several cases that differ in size. The keys mean what they do in its row."""

    name: Required[str]
    dims: dict[str, int]
    median_ns: Amount
    samples_ns: list[Amount]
    default_median_ns: Amount
    speedup: Amount
    peer_median_ns: Amount
    beside_peer_ns: Amount
    peer_percent: Amount | None
    base_median_ns: Amount
    ratio: Amount | None
    ratio_low: Amount | None
    ratio_high: Amount | None
    verdict: str


class DecodingRate(TypedDict, total=False):
    cache_tokens: Required[Count]
    tokens_per_s: Required[Amount]
    gbps: Amount
    bandwidth_percent: Amount
    peer_tokens_per_s: Amount


class Generation(TypedDict, total=False):
    """How fast a decoder takes a prompt, and then gives tokens."""

    prompt_tokens: Count
    first_token_ns: Amount
    peer_first_token_ns: Amount
    memory_gbps: Amount
    decoding: Required[list[DecodingRate]]


class Times(TypedDict, total=False):
    cases: list[CaseRow]
    median_ns: Amount | None
    samples_ns: list[Amount]
    device_ns: Amount
    call_ns: Amount
    reference_ns: list[Amount]
    spread: Amount
    steady: bool
    cores_used: Amount
    pinned: bool
    crowded: bool


class Error(TypedDict, total=False):
    """How far the outputs were from the answers."""

    error: Amount | None
    error_bound: Amount
    error_kind: str


class BuildFields(TypedDict, total=False):
    compile_ns: Amount
    module_bytes: Count
    dispatch_count: Count


class Outcome(Times, Error, BuildFields, total=False):
    """The verdict on a module's answers, and its times."""

    status: Required[Status]
    reason: str
    reproducer: str
    first_wrong_node: str


class ProblemFields(TypedDict, total=False):
    """What was run: a generated op's fields, or a file's path and function; and its configuration."""

    op: str
    path: str
    function: str | None
    inputs: str  # `given` or `made up`
    dims: dict[str, int]
    open_dims: dict[str, list[int]]
    checked_against: str
    config: str | None
    knobs: dict[str, Any]  # each schedule space has its own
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
    in_d: int
    kernel_d: int
    stride_d: int
    pad_d: int
    dilation_d: int
    transposed: int
    output_pad_d: int
    output_pad_h: int
    output_pad_w: int
    heads: int
    kv_heads: int
    seq: int
    kv_seq: int
    head_dim: int
    causal: int
    rows: int
    cols: int
    rms: int
    layout: str
    dtype: str
    result_dtype: str
    zero_point: int
    weight_zero_point: int
    result_zero_point: int
    constant_weights: int
    epilogue: str


class WorkFields(TypedDict, total=False):
    """The work of one call, and the rates at which it was done."""

    flops: Amount | None
    bytes: Amount | None
    gflops: Amount | None
    gbps: Amount | None


class RatioFields(TypedDict, total=False):
    """B's time over A's, with its 95% interval."""

    ratio: Amount | None
    ratio_low: Amount | None
    ratio_high: Amount | None
    verdict: str


class PeerFields(TypedDict, total=False):
    peer: str
    peer_median_ns: Amount
    beside_peer_ns: Amount  # our time in turns with the peer, where the row's own time is from another run
    peer_percent: Amount | None
    peer_percent_low: Amount | None
    peer_percent_high: Amount | None
    peer_reason: str
    crowded: bool


class DeviceFields(TypedDict, total=False):
    """What a row gains on a cluster, or on a target other than the CPU."""

    machine: str
    simulated: bool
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


class DispatchRow(WorkFields, KernelCauses, total=False):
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
    has_rewrite: bool  # `tune` has one for at least one of its `nodes`
    integer: bool  # its products are of integers
    half: bool  # or of 16-bit floats
    npu_share: Amount
    uses_host_cpu: bool
    sources: list[str]  # the places in the source that it computes, by which it is found again in another build
    roots: list[str]  # those of them that do its main work
    ops: list[str]
    feeds: str | None  # a dispatch that reads its result
    # In a tuned model:
    config: str
    rule: str | None
    candidates: Count
    default_median_ns: Amount | None


class FusedNode(TypedDict):
    name: str
    op: str


class NodeRow(FusedNode):
    """One node of a model, with those that IREE or the peer has fused with it."""

    median_ns: Amount  # in one call of the model
    peer_ns: NotRequired[Amount]
    fused: list[FusedNode]


class Difference(TypedDict):
    """One way in which B's kernel is not A's."""

    what: str
    a: str
    b: str


class DispatchChange(TypedDict, total=False):
    """The dispatches of A and of B that come from the same part of the source."""

    name: Required[str]  # of the one that takes longest
    names: list[str]
    base_name: str | None
    base_names: list[str]
    base_calls: Amount
    base_total_ns: Amount | None
    calls: Amount
    total_ns: Amount | None
    nodes: list[str]
    changes: list[Difference]


class BetweenKernels(TypedDict, total=False):
    """The time of a call that no dispatch takes, in B and in A."""

    between_ns: float
    base_between_ns: float


class Roofs(TypedDict):
    gflops: Amount
    cache_gbps: Amount
    memory_gbps: Amount
    integer_gops: NotRequired[Amount]
    half_gflops: NotRequired[Amount]


class Breakdown(RowCauses, total=False):
    """A model's time by dispatch."""

    kernels: list[DispatchRow]
    kernels_reason: str
    dropped_records: Count
    roofs: Roofs
    generation: Generation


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


class BaseRow(Outcome, total=False):
    """What every kind of row has."""

    name: Required[str]


class BenchRow(BaseRow, ProblemFields, WorkFields, PeerFields, DeviceFields, Breakdown, total=False):
    speedup: Amount | None  # over IREE's default, with its 95% interval
    speedup_low: Amount
    speedup_high: Amount
    default_median_ns: Amount | None
    resumed: bool


class TuneRow(BenchRow, BetweenKernels, total=False):
    candidates: Count
    resumed_candidates: Count
    trials: list[Trial]
    folder: str
    file_digests: list[str]  # of the files that were delivered, to tell them from the user's own
    model_keys: list[str]  # digests by which the folder knows its model again
    run: dict[str, Any]  # its own run's `machine`, `settings` and `tags`, where those of the file are a later run's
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
    needed_flags: list[str]  # the fewest of `flags` that earn the gain
    needed_flags_speedup: Amount
    kernel_changes: list[DispatchChange]  # from IREE's default build
    rewrites: list[AppliedRewrite]
    dropped_rules: list[DroppedRule]
    checked_dims: list[dict[str, int]]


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
    nodes: list[NodeRow]
    nodes_reason: str  # why the peer gave no times for them
    next_steps: list[str]


class CheckRow(BaseRow, ProblemFields, total=False):
    rules: Count
    stale_rules: list[str]


class ReduceRow(BaseRow, RatioFields, total=False):
    """The keys that start with `base_` describe the program before it was reduced."""

    fault: str  # a status, or `slower`; absent if nothing fails
    dispatch: str
    nodes: list[str]
    ops: Count
    base_ops: Count
    lines: Count
    flags: list[str]
    base_flags: list[str]
    base_median_ns: Amount  # of side A
    user_data: list[str]  # the user's weights and inputs that the reproducer still holds
    compiles: Count
    finished: bool  # neither the budget nor Ctrl-C cut it short


class CaptureRow(BaseRow, total=False):
    """One dispatch, over all its calls in a capture."""

    calls: Count
    total_ns: Amount
    share: Amount
    p90_ns: Amount
    p99_ns: Amount
    max_ns: Amount


class SideRow(TuneRow, ProfileRow, CaptureRow):
    """The row of A or of B in a comparison, whichever verb measured it."""


class CompareRow(BaseRow, ProblemFields, WorkFields, RatioFields, BetweenKernels, total=False):
    """The usual keys describe B, and those that start with `base_` describe A."""

    regression: bool
    regressed_in: list[str]
    base_compile_ns: Amount
    base_module_bytes: Count
    base_dispatch_count: Count
    first_wrong_dispatch: str
    uncompared_dispatches: list[str]  # just before it, with no result in A to be held to
    base_name: str
    base_config: str | None
    base_status: Status | None
    base_reason: str
    base_median_ns: Amount | None
    drift_ratio: Amount
    rounds: Count
    # For models:
    kernels: list[DispatchChange]
    kernels_reason: str
    base_peak_rss_bytes: Amount
    peak_rss_bytes: Amount
    base_device_peak_bytes: Amount
    device_peak_bytes: Amount
    memory_verdict: str
    # For captures:
    base_calls: Count | None
    calls: Count | None
    share: Amount | None


class BisectRow(CompareRow):
    """One IREE, or one set of flags, as B. A is the oldest IREE, or the build without the flags."""

    change: str  # `compile`, `answer` or `speed`; or `none`, `cannot tell` or `unsupported`


ROW_TYPES: dict[str, type] = {"bench": BenchRow, "tune": TuneRow, "profile": ProfileRow, "check": CheckRow}
ROW_TYPES |= {"capture": CaptureRow, "compare": CompareRow, "reduce": ReduceRow, "bisect": BisectRow}


def untimed(status: Status, reason: str = "") -> Outcome:
    return {"status": status, "reason": reason, "median_ns": None, "samples_ns": []}


def time_ns(row: Outcome) -> float:
    """Returns the row's median time, or 0 if it was not timed."""
    return row["median_ns"] or 0


class MachineRecord(TypedDict, total=False):
    host: str
    system: str
    cpu: str
    cores: Count
    l1_bytes: Count
    l2_bytes: Count
    l3_bytes: Count
    arch: str
    arch_features: str
    vector_bytes: Count
    device: str | None
    simulated: bool
    triton: str
    iree_compiler: str
    iree_runtime: str
    tilegauge: str


class SettingsRecord(TypedDict, total=False):
    target: str
    arch: str | None
    threads: Count | None
    cold: bool
    compile_flags: list[str]
    runtime_flags: list[str]
    python: str
    iree: str
    iree_bin_dir: str
    launches: Count
    precision: str
    no_triton: bool
    configs: Count | str
    compile_only: bool
    budget_s: Amount
    path: str  # of a capture
    # For a comparison:
    method: str  # `saved` or `alternation`
    a: str
    b: str
    threshold: Amount
    limits: dict[str, Amount]  # the share by which a build's figure may grow
    noise: Amount | None
    noise_from: str
    candidates: list[str]  # of a bisection, whose `method` is `irees` or `flags`


class Timeline(TypedDict):
    """When a capture's dispatches ran."""

    lanes: list[str]
    edges: list[float]  # of equal stretches of time
    busy: list[list[float]]  # each lane's part of each stretch
    spans: list[list[int]]  # the lane, start and duration of single dispatches


class CallChange(RatioFields):
    """The time of all the dispatches of one call, in two captures."""

    base_total_ns: Amount
    total_ns: Amount
    regression: bool


class Summary(RatioFields, MemoryFields, total=False):
    warnings: list[str]
    # For a comparison:
    verdicts: dict[str, Count]
    appeared: list[str]
    vanished: list[str]
    stopped_verifying: list[str]
    unchecked: list[str]  # those of them that were only not checked in B
    compared: Count  # the rows that have a ratio
    call: CallChange
    call_reason: str
    memory: MemoryChange
    # For a bisection:
    program: str
    first_change: str | list[str] | None  # an IREE as it was named, or flags
    last_unchanged: str  # the IREE before it
    change: str
    reproducer: str
    # For a capture:
    timed_on: str
    call_ns: Amount  # of all the kernels of one call; `call_reason` says why it is absent
    timeline: Timeline
    next_steps: list[str]

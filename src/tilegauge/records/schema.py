"""The types of all that a result holds. They are plain dictionaries, with the keys of the JSON file.

First come the groups of keys that several kinds of row share and the records that lie inside rows, then the rows, and
last what a result says of the run as a whole.

docs/results.md says what each key means. A key is `NotRequired` if this release or an earlier one can leave it out, so
a new key of an old record always is. msgspec reads these annotations to check a file as it is loaded, so they must be
evaluated at run time.
"""

from typing import Annotated, Any, Literal, NotRequired, TypeAlias, TypedDict

from msgspec import Meta

from tilegauge.records.causes import KernelCauses, RowCauses

# The upper bound keeps any product or ratio of two values from overflowing.
Amount: TypeAlias = Annotated[float, Meta(ge=0, lt=1e30)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Status: TypeAlias = Literal[
    "ok", "compiled", "unverified", "wrong", "compile_failed", "crashed", "timed_out", "refused"
]


class CaseRow(TypedDict):
    """One of several cases that differ in size. The keys mean what they do in its row."""

    name: str
    dims: dict[str, int]
    median_ns: Amount
    samples_ns: NotRequired[list[Amount]]
    default_median_ns: NotRequired[Amount]
    speedup: NotRequired[Amount]
    peer_median_ns: NotRequired[Amount]
    beside_peer_ns: NotRequired[Amount]
    peer_percent: NotRequired[Amount | None]
    base_median_ns: NotRequired[Amount]
    ratio: NotRequired[Amount | None]
    ratio_low: NotRequired[Amount | None]
    ratio_high: NotRequired[Amount | None]
    verdict: NotRequired[str]


class DecodingRate(TypedDict):
    cache_tokens: Count
    tokens_per_s: Amount
    gbps: NotRequired[Amount]
    bandwidth_percent: NotRequired[Amount]
    peer_tokens_per_s: NotRequired[Amount]


class Generation(TypedDict):
    """How fast a decoder takes a prompt, and then gives tokens."""

    prompt_tokens: NotRequired[Count]
    first_token_ns: NotRequired[Amount]
    peer_first_token_ns: NotRequired[Amount]
    memory_gbps: NotRequired[Amount]
    decoding: list[DecodingRate]


class Times(TypedDict):
    cases: NotRequired[list[CaseRow]]
    median_ns: Amount | None
    samples_ns: list[Amount]
    device_ns: NotRequired[Amount]
    call_ns: NotRequired[Amount]
    reference_ns: NotRequired[list[Amount]]
    spread: NotRequired[Amount]
    steady: NotRequired[bool]
    cores_used: NotRequired[Amount]
    pinned: NotRequired[bool]
    crowded: NotRequired[bool]


class Error(TypedDict):
    """How far the outputs were from the answers. An `Outcome` has all these keys, or none."""

    error: Amount | None
    error_bound: Amount
    error_kind: str


class BuildFields(TypedDict):
    compile_ns: NotRequired[Amount]
    module_bytes: NotRequired[Count]
    dispatch_count: NotRequired[Count]


class Outcome(Times, BuildFields):
    """The verdict on a module's answers, and its times."""

    status: Status
    reason: str
    reproducer: NotRequired[str]
    first_wrong_node: NotRequired[str]
    error: NotRequired[Amount | None]
    error_bound: NotRequired[Amount]
    error_kind: NotRequired[str]


class ProblemFields(TypedDict):
    """What was run: a generated op's fields, or a file's path and function; and its configuration."""

    op: NotRequired[str]
    path: NotRequired[str]
    function: NotRequired[str | None]
    inputs: NotRequired[str]  # `given` or `made up`
    dims: NotRequired[dict[str, int]]
    open_dims: NotRequired[dict[str, list[int]]]
    checked_against: NotRequired[str]
    config: NotRequired[str | None]
    knobs: NotRequired[dict[str, Any]]  # each schedule space has its own
    m: NotRequired[int]
    n: NotRequired[int]
    k: NotRequired[int]
    batch: NotRequired[int]
    trans_a: NotRequired[int]
    trans_b: NotRequired[int]
    in_h: NotRequired[int]
    in_w: NotRequired[int]
    in_c: NotRequired[int]
    out_c: NotRequired[int]
    kernel_h: NotRequired[int]
    kernel_w: NotRequired[int]
    stride_h: NotRequired[int]
    stride_w: NotRequired[int]
    pad_h: NotRequired[int]
    pad_w: NotRequired[int]
    dilation_h: NotRequired[int]
    dilation_w: NotRequired[int]
    groups: NotRequired[int]
    in_d: NotRequired[int]
    kernel_d: NotRequired[int]
    stride_d: NotRequired[int]
    pad_d: NotRequired[int]
    dilation_d: NotRequired[int]
    transposed: NotRequired[int]
    output_pad_d: NotRequired[int]
    output_pad_h: NotRequired[int]
    output_pad_w: NotRequired[int]
    heads: NotRequired[int]
    kv_heads: NotRequired[int]
    seq: NotRequired[int]
    kv_seq: NotRequired[int]
    head_dim: NotRequired[int]
    causal: NotRequired[int]
    rows: NotRequired[int]
    cols: NotRequired[int]
    rms: NotRequired[int]
    layout: NotRequired[str]
    dtype: NotRequired[str]
    result_dtype: NotRequired[str]
    zero_point: NotRequired[int]
    weight_zero_point: NotRequired[int]
    result_zero_point: NotRequired[int]
    constant_weights: NotRequired[int]
    epilogue: NotRequired[str]


class WorkFields(TypedDict):
    """The work of one call, and the rates at which it was done."""

    flops: NotRequired[Amount | None]
    bytes: NotRequired[Amount | None]
    gflops: NotRequired[Amount | None]
    gbps: NotRequired[Amount | None]


class RatioFields(TypedDict):
    """B's time over A's, with its 95% interval."""

    ratio: Amount | None
    ratio_low: Amount | None
    ratio_high: Amount | None
    verdict: str


class PeerFields(TypedDict):
    peer: NotRequired[str]
    peer_median_ns: NotRequired[Amount]
    beside_peer_ns: NotRequired[Amount]  # our time in the peer's rounds, where the row's own time is from another run
    peer_percent: NotRequired[Amount | None]
    peer_percent_low: NotRequired[Amount | None]
    peer_percent_high: NotRequired[Amount | None]
    peer_reason: NotRequired[str]
    crowded: NotRequired[bool]


class DeviceFields(TypedDict):
    """What a row gains on a cluster, or on a target other than the CPU."""

    machine: NotRequired[str]
    simulated: NotRequired[bool]
    launches: NotRequired[Count]
    note: NotRequired[str]
    workgroup_threads: NotRequired[Count | None]
    registers: NotRequired[Count | None]
    spill_bytes: NotRequired[Count | None]
    shared_bytes: NotRequired[Count | None]
    matrix_instructions: NotRequired[Count | None]


class MemoryFields(TypedDict):
    peak_rss_bytes: NotRequired[Amount | None]
    avg_rss_bytes: NotRequired[Amount | None]
    interpreter_rss_bytes: NotRequired[Amount | None]
    peak_anon_bytes: NotRequired[Amount | None]
    avg_anon_bytes: NotRequired[Amount | None]
    interpreter_anon_bytes: NotRequired[Amount | None]
    device_peak_bytes: NotRequired[Amount | None]
    pool_peak_bytes: NotRequired[Amount]
    memory_series_bytes: NotRequired[list[list[Amount]]]


class MemoryChange(TypedDict):
    """Peak memory in A and in B."""

    base_peak_rss_bytes: NotRequired[Amount]
    peak_rss_bytes: NotRequired[Amount]
    base_device_peak_bytes: NotRequired[Amount]
    device_peak_bytes: NotRequired[Amount]
    memory_verdict: NotRequired[str]


class CaptureMemory(MemoryChange):
    name: str
    regression: bool


class DispatchRow(WorkFields, KernelCauses):
    """One dispatch of a model, with its times if it was recorded. Results list them under `kernels`."""

    name: str
    calls: NotRequired[Amount]
    share: NotRequired[Amount]
    median_ns: NotRequired[Amount]  # of one call
    total_ns: NotRequired[Amount]  # of all its calls in one invocation
    threads_used: NotRequired[Amount | None]
    nodes: NotRequired[list[str]]
    roof_percent: NotRequired[Amount]
    bound: NotRequired[str]
    has_rewrite: NotRequired[bool]  # `tune` has one for at least one of its `nodes`
    integer: NotRequired[bool]  # its products are of integers
    half: NotRequired[bool]  # or of 16-bit floats
    npu_share: NotRequired[Amount]
    uses_host_cpu: NotRequired[bool]
    sources: NotRequired[list[str]]  # the places in the source that it computes, which find it in another build
    roots: NotRequired[list[str]]  # those of them that do its main work
    ops: NotRequired[list[str]]
    feeds: NotRequired[str | None]  # a dispatch that reads its result
    # In a tuned model:
    config: NotRequired[str]
    rule: NotRequired[str | None]
    candidates: NotRequired[Count]
    default_median_ns: NotRequired[Amount | None]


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


class DispatchChange(TypedDict):
    """The dispatches of A and of B that come from the same part of the source."""

    name: str  # of the one that takes longest
    names: NotRequired[list[str]]
    base_name: NotRequired[str | None]
    base_names: NotRequired[list[str]]
    base_calls: NotRequired[Amount]
    base_total_ns: Amount | None
    calls: NotRequired[Amount]
    total_ns: Amount | None
    nodes: NotRequired[list[str]]
    changes: NotRequired[list[Difference]]


class BetweenKernels(TypedDict):
    """The time of a call that no dispatch takes, in B and in A."""

    between_ns: NotRequired[float]
    base_between_ns: NotRequired[float]


class Roofs(TypedDict):
    gflops: Amount
    cache_gbps: Amount
    memory_gbps: Amount
    integer_gops: NotRequired[Amount]
    half_gflops: NotRequired[Amount]


class Breakdown(RowCauses):
    """A model's time by dispatch."""

    kernels: NotRequired[list[DispatchRow]]
    kernels_reason: NotRequired[str]
    dropped_records: NotRequired[Count]
    roofs: NotRequired[Roofs]
    generation: NotRequired[Generation]


class Trial(TypedDict):
    """One candidate of a search."""

    config: str
    status: Status
    reason: str
    rated_ns: Amount | None
    reproducer: NotRequired[str]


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


class LayerPrecision(TypedDict):
    name: str
    precision: str
    error: NotRequired[Amount]  # at the model's outputs, with all other layers in floats; only a budget measures it


class FrontierBuild(TypedDict):
    """One of the builds that were measured for a budget of error."""

    name: str
    error: Amount
    largest_error: Amount
    delivered: bool
    median_ns: NotRequired[Amount]


class OutputAgreement(TypedDict):
    """How near one output's vectors, along its last axis, are to the float model's."""

    name: str
    error: Amount
    cosine: float
    same_top: Amount  # the share that have the same largest element


class BudgetFields(TypedDict):
    """A budget of error. The measured errors are absent where no precision was given up."""

    max_error: NotRequired[Amount]
    error_function: NotRequired[str]
    mean_error: NotRequired[Amount]
    largest_error: NotRequired[Amount]
    error_cases: NotRequired[Count]
    agreements: NotRequired[list[OutputAgreement]]
    precisions: NotRequired[list[LayerPrecision]]
    frontier: NotRequired[list[FrontierBuild]]
    frontier_peer_ns: NotRequired[Amount]


class BaseRow(Outcome):
    """What every kind of row has."""

    name: str


class BenchRow(BaseRow, ProblemFields, WorkFields, PeerFields, DeviceFields, Breakdown):
    speedup: NotRequired[Amount | None]  # over IREE's default, with its 95% interval
    speedup_low: NotRequired[Amount]
    speedup_high: NotRequired[Amount]
    default_median_ns: NotRequired[Amount | None]
    resumed: NotRequired[bool]


class TuneRow(BenchRow, BetweenKernels, BudgetFields):
    candidates: NotRequired[Count]
    resumed_candidates: NotRequired[Count]
    trials: NotRequired[list[Trial]]
    folder: NotRequired[str]
    file_digests: NotRequired[list[str]]  # of the files that were delivered, to tell them from the user's own
    model_keys: NotRequired[list[str]]  # digests by which the folder knows its model again
    run: NotRequired[dict[str, Any]]  # its own `machine`, `settings` and `tags`, where the file's are a later run's
    budget_s: NotRequired[Amount]
    elapsed_s: NotRequired[Amount]
    stopped: NotRequired[str]  # one sentence on why the search ended
    time_spent: NotRequired[list[StageTime]]
    first_config: NotRequired[str | None]
    first_build_speedup: NotRequired[Amount | None]  # the first build's speed over the winner's
    # For a model:
    flags: NotRequired[list[str]]
    stock_config: NotRequired[str | None]
    stock_median_ns: NotRequired[Amount | None]
    stock_speedup: NotRequired[Amount]
    stock_speedup_low: NotRequired[Amount]
    stock_speedup_high: NotRequired[Amount]
    needed_flags: NotRequired[list[str]]  # the fewest of `flags` that earn the gain
    needed_flags_speedup: NotRequired[Amount]
    kernel_changes: NotRequired[list[DispatchChange]]  # from IREE's default build
    rewrites: NotRequired[list[AppliedRewrite]]
    dropped_rules: NotRequired[list[DroppedRule]]
    checked_dims: NotRequired[list[dict[str, int]]]


class ProfileRow(BaseRow, ProblemFields, PeerFields, MemoryFields, Breakdown):
    device: str
    simulated: NotRequired[bool]
    device_io: NotRequired[bool]
    load_ns: NotRequired[Amount]
    first_call_ns: NotRequired[Amount]
    calls: NotRequired[Count]
    mean_ns: NotRequired[Amount]
    p90_ns: NotRequired[Amount]
    p99_ns: NotRequired[Amount]
    cpu_percent: NotRequired[Amount | None]
    npu_percent: NotRequired[Amount | None]
    nodes: NotRequired[list[NodeRow]]
    nodes_reason: NotRequired[str]  # why the peer gave no times for them
    next_steps: NotRequired[list[str]]


class CheckRow(BaseRow, ProblemFields, BudgetFields):
    rules: Count
    stale_rules: list[str]


class ReduceRow(BaseRow):
    """The keys that start with `base_` describe the program before it was reduced."""

    fault: NotRequired[str]  # a status, or `slower`; absent if nothing fails
    dispatch: NotRequired[str]
    nodes: NotRequired[list[str]]
    ops: NotRequired[Count]
    base_ops: NotRequired[Count]
    lines: NotRequired[Count]
    flags: NotRequired[list[str]]
    base_flags: NotRequired[list[str]]
    base_median_ns: NotRequired[Amount]  # of side A
    ratio: NotRequired[Amount]
    user_data: NotRequired[list[str]]  # the user's weights and inputs that the reproducer still holds
    compiles: Count
    finished: NotRequired[bool]  # neither the budget nor Ctrl-C cut it short


class CaptureRow(BaseRow):
    """One dispatch, over all its calls in a capture."""

    calls: Count
    total_ns: Amount
    share: Amount
    p90_ns: Amount
    p99_ns: Amount
    max_ns: Amount


class SideRow(BenchRow, MemoryFields):
    """The row of A or of B in a comparison, whichever verb measured it."""

    device: NotRequired[str]
    calls: NotRequired[Count]
    share: NotRequired[Amount]


class CompareRow(BaseRow, ProblemFields, WorkFields, RatioFields, BetweenKernels, MemoryChange):
    """The usual keys describe B, and those that start with `base_` describe A."""

    regression: bool
    regressed_in: NotRequired[list[str]]
    base_compile_ns: NotRequired[Amount]
    base_module_bytes: NotRequired[Count]
    base_dispatch_count: NotRequired[Count]
    first_wrong_dispatch: NotRequired[str]
    uncompared_dispatches: NotRequired[list[str]]  # just before it, with no result in A to be held to
    base_name: NotRequired[str]
    base_config: NotRequired[str | None]
    base_status: Status | None
    base_reason: NotRequired[str]
    base_median_ns: NotRequired[Amount | None]
    drift_ratio: NotRequired[Amount]
    rounds: NotRequired[Count]
    # For models:
    kernels: NotRequired[list[DispatchChange]]
    kernels_reason: NotRequired[str]
    # For captures:
    base_calls: NotRequired[Count | None]
    calls: NotRequired[Count | None]
    share: NotRequired[Amount | None]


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


class MachineRecord(TypedDict):
    host: NotRequired[str]
    system: NotRequired[str]
    cpu: NotRequired[str]
    cores: NotRequired[Count]
    l1_bytes: NotRequired[Count]
    l2_bytes: NotRequired[Count]
    l3_bytes: NotRequired[Count]
    arch: NotRequired[str]
    arch_features: NotRequired[str]
    vector_bytes: NotRequired[Count]
    device: NotRequired[str | None]
    simulated: NotRequired[bool]
    triton: NotRequired[str]
    iree_compiler: NotRequired[str]
    iree_runtime: NotRequired[str]
    tilegauge: NotRequired[str]


class SettingsRecord(TypedDict):
    target: NotRequired[str]
    arch: NotRequired[str | None]
    threads: NotRequired[Count | None]
    cold: NotRequired[bool]
    compile_flags: NotRequired[list[str]]
    runtime_flags: NotRequired[list[str]]
    python: NotRequired[str]
    iree: NotRequired[str]
    iree_bin_dir: NotRequired[str]
    launches: NotRequired[Count]
    precision: NotRequired[str]
    no_triton: NotRequired[bool]
    configs: NotRequired[Count | str]
    compile_only: NotRequired[bool]
    budget_s: NotRequired[Amount]
    path: NotRequired[str]  # of a capture
    # For a comparison:
    method: NotRequired[str]  # `saved` or `alternation`
    a: NotRequired[str]
    b: NotRequired[str]
    threshold: NotRequired[Amount]
    limits: NotRequired[dict[str, Amount]]  # the share by which a build's figure may grow
    noise: NotRequired[Amount | None]
    noise_from: NotRequired[str]
    candidates: NotRequired[list[str]]  # of a bisection, whose `method` is `irees` or `flags`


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


class Summary(MemoryFields):
    warnings: NotRequired[list[str]]
    # For a comparison:
    ratio: NotRequired[Amount | None]
    ratio_low: NotRequired[Amount | None]
    ratio_high: NotRequired[Amount | None]
    verdict: NotRequired[str]
    verdicts: NotRequired[dict[str, Count]]
    appeared: NotRequired[list[str]]
    vanished: NotRequired[list[str]]
    stopped_verifying: NotRequired[list[str]]
    unchecked: NotRequired[list[str]]  # those of them that were only not checked in B
    compared: NotRequired[Count]  # the rows that have a ratio
    call: NotRequired[CallChange]
    call_reason: NotRequired[str]
    memory: NotRequired[CaptureMemory]
    # For a bisection:
    program: NotRequired[str]
    first_change: NotRequired[str | list[str] | None]  # an IREE as it was named, or flags
    last_unchanged: NotRequired[str]  # the IREE before it
    change: NotRequired[str]
    reproducer: NotRequired[str]
    # For a capture:
    timed_on: NotRequired[str]
    call_ns: NotRequired[Amount]  # of all the kernels of one call; `call_reason` says why it is absent
    timeline: NotRequired[Timeline]
    next_steps: NotRequired[list[str]]

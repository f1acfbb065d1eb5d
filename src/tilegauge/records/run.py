"""What a result says of the run as a whole: its machine, its settings and its summary."""

from typing import TypedDict

from tilegauge.records.fields import Amount, Count, MemoryChange, MemoryFields, RatioFields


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
    iree_bin_dir: str
    launches: Count
    configs: Count | str
    compile_only: bool
    budget_s: Amount
    path: str  # of a capture
    # For a comparison:
    method: str  # `saved` or `alternation`
    a: str
    b: str
    threshold: Amount
    noise: Amount | None
    noise_from: str


class Timeline(TypedDict):
    """When a capture's dispatches ran."""

    lanes: list[str]
    edges: list[float]  # of equal stretches of time
    busy: list[list[float]]  # each lane's part of each stretch
    spans: list[list[int]]  # the lane, start and duration of single dispatches


class Summary(RatioFields, MemoryFields, total=False):
    warnings: list[str]
    # For a comparison:
    verdicts: dict[str, Count]
    appeared: list[str]
    vanished: list[str]
    stopped_verifying: list[str]
    memory: MemoryChange
    # For a capture:
    timed_on: str
    timeline: Timeline
    next_steps: list[str]

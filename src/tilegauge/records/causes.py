"""The records that say why a kernel is slow, and what would make it faster. docs/results.md explains each key."""

from typing import Literal, NotRequired, TypeAlias, TypedDict

CauseKind: TypeAlias = Literal[
    "scalar",
    "narrow_vectors",
    "dependence",
    "spills",
    "shuffles",
    "gathers",
    "conversions",
    "masks",
    "divisions",
    "bookkeeping",
    "library_calls",
    "memory",
    "few_workgroups",
    "small_workgroups",
    "uneven_workers",
    "no_matrix_instructions",
    "between_kernels",
]


class Cause(TypedDict):
    kind: CauseKind
    message: str  # one sentence, with its evidence
    share: float  # of the time, which would go with this cause alone; the shares of several causes overlap


class ListedInstruction(TypedDict):
    instruction: str
    share: float | None  # of the kernel's samples, or None where it was not sampled


class HotLoop(TypedDict):
    """The loop in which a kernel spends the most time. Its counts are of one iteration."""

    summary: str  # the counts in one line
    share: float  # of the kernel's time
    instructions: int
    arithmetic: int  # instructions
    vector_bytes: int  # that most of the arithmetic works on
    stack_accesses: int
    cycles: NotRequired[float]  # by llvm-mca
    listing: NotRequired[list[ListedInstruction]]


class Remedy(TypedDict):
    """One change that was tried on a kernel alone."""

    description: str
    flags: list[str]
    status: str
    reason: NotRequired[str]
    speedup: float | None  # with its 95% interval
    speedup_low: NotRequired[float]
    speedup_high: NotRequired[float]
    changes_rounding: bool


class KernelCauses(TypedDict):
    """What a kernel's row gains."""

    workgroups: NotRequired[int]
    causes: NotRequired[list[Cause]]  # absent where none were looked for
    causes_from: NotRequired[Literal["samples", "assembly"]]
    hot_loop: NotRequired[HotLoop]
    pipeline: NotRequired[str]
    tiles: NotRequired[dict[str, list[int]]]  # by level
    remedies: NotRequired[list[Remedy]]
    remedies_reason: NotRequired[str]


class RowCauses(TypedDict):
    """What the row of a profile or of a benchmark gains."""

    causes: NotRequired[list[Cause]]
    causes_reason: NotRequired[str]  # why the code was not sampled, or not even read

"""Joins the causes in a kernel's code with those in its capture, and keeps the ones that are worth telling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilegauge.capture.workers import idle_workers
from tilegauge.causes.code_causes import OVERHEAD_KINDS, code_causes
from tilegauge.causes.evidence import Context
from tilegauge.causes.gpu import MATRIX_INSTRUCTION
from tilegauge.causes.hot_loop import hot_loop, listing, mca_cycles
from tilegauge.causes.loop_times import loop_times
from tilegauge.causes.module_code import KernelCode
from tilegauge.causes.sampler import Samples
from tilegauge.core.units import format_ns
from tilegauge.records.causes import Cause, KernelCauses
from tilegauge.records.schema import DispatchRow

# Of a kernel's time. A cause that explains less than the first is left out, unless it is one of several overheads
# that do so together.
_WORTH_TELLING, _WORTH_LISTING = 0.22, 0.03
_FEWEST_SAMPLES = 20  # below which the estimates decide
_WORKGROUP_START_NS = 20  # the runtime takes its number from a shared counter, and the kernel works out its addresses
_MOST_OF_A_WORKGROUP = 0.9
_LATE_WORKER_NS = 50_000  # by which a worker that slept may join any kernel, above all in a virtual machine
_CALL_NS = 100_000  # that any call may spend outside its kernels
_MANY_DISPATCHES = 16  # of a call whose own cost does not explain why they fill little of it
_MATRIX_UNIT_SHARE = 0.75  # a GPU's matrix units multiply narrow types at least four times as fast
_DENSE_FLOPS_PER_BYTE = 32


@dataclass(frozen=True)
class Conditions:
    """Where a module's kernels ran, or would run."""

    vector_bytes: int  # of the widest vectors that they could use
    cpu: str | None = None  # LLVM's name for it, or `native`
    workers: int = 1
    is_calm: bool = False  # the times are not those of a crowded host
    data_bytes: int = 0  # of the module and its inputs


def explained(
    kernel: DispatchRow, code: KernelCode, samples: Samples | None, conditions: Conditions, lists_loop: bool = False
) -> KernelCauses:
    """Returns what a kernel's row gains."""
    is_sampled = bool(samples and samples.total >= _FEWEST_SAMPLES)
    times = loop_times(code, samples)
    context = Context(
        conditions.vector_bytes,
        is_sampled,
        kernel.get("workgroups", 0),
        int(kernel.get("bytes") or conditions.data_bytes),
        _workgroup_ns(kernel) if conditions.is_calm else None,
        kernel.get("roof_percent"),
    )
    in_code = [*code_causes(code, times, context), *_matrix_causes(kernel, code)]
    causes = _ranked(in_code, list(_workgroup_causes(kernel, conditions)), kernel)
    loop = hot_loop(code, times[0])
    if (causes or lists_loop) and (cycles := mca_cycles(code, times[0].loop.instructions, conditions.cpu)):
        loop["cycles"] = cycles
    if lists_loop:
        loop["listing"] = listing(times[0], is_sampled)
    return {"causes": causes, "causes_from": "samples" if is_sampled else "assembly", "hot_loop": loop}


def _workgroup_ns(kernel: DispatchRow) -> float | None:
    """Returns the time for which one workgroup keeps a worker busy, if the capture tells it."""
    time_ns, workgroups, busy_workers = kernel.get("median_ns"), kernel.get("workgroups"), kernel.get("threads_used")
    return time_ns * busy_workers / workgroups if time_ns and workgroups and busy_workers else None


def _workgroup_causes(kernel: DispatchRow, conditions: Conditions) -> Iterator[Cause]:
    time_ns, workgroups, busy_workers = kernel.get("median_ns"), kernel.get("workgroups"), kernel.get("threads_used")
    each_ns = _workgroup_ns(kernel)
    if not (each_ns and time_ns and workgroups and busy_workers):
        return
    if workgroups > conditions.workers:
        message = (
            f"Its {workgroups:,} workgroups take only {format_ns(each_ns)} each, and starting one costs up to "
            f"{format_ns(_WORKGROUP_START_NS)}."
        )
        share = min(_MOST_OF_A_WORKGROUP, _WORKGROUP_START_NS / each_ns)
        yield {"kind": "small_workgroups", "message": message, "share": share}
    idle = idle_workers(time_ns, workgroups, busy_workers, conditions.workers)
    if idle and idle.is_few:
        yield {"kind": "few_workgroups", "message": f"It has too few workgroups: {idle.evidence}.", "share": idle.share}
    elif idle and conditions.is_calm:  # on a crowded host, other programs hold the workers up
        message = f"Its workers do uneven parts of it: {idle.evidence}."
        yield {"kind": "uneven_workers", "message": message, "share": idle.share - _LATE_WORKER_NS / time_ns}


def _matrix_causes(kernel: DispatchRow, code: KernelCode) -> Iterator[Cause]:
    if code.library or not (kernel.get("half") or kernel.get("integer")):
        return
    is_dense = (kernel.get("flops") or 0) > _DENSE_FLOPS_PER_BYTE * (kernel.get("bytes") or 0)
    if is_dense and not any(MATRIX_INSTRUCTION.match(one.text) for one in code.instructions):
        message = (
            f"It multiplies matrices of {'16-bit floats' if kernel.get('half') else 'integers'}, and none of its "
            f"{len(code.instructions):,} instructions is for the matrix units."
        )
        yield {"kind": "no_matrix_instructions", "message": message, "share": _MATRIX_UNIT_SHARE}


def _ranked(in_code: Sequence[Cause], of_workgroups: Sequence[Cause], kernel: DispatchRow) -> list[Cause]:
    """Returns the weightiest first. None explains more than what the kernel lacks of its roof."""
    lacking = 1 - kernel.get("roof_percent", 0) / 100
    if lacking < _WORTH_TELLING:
        return []
    in_workgroups = 1 - sum(cause["share"] for cause in of_workgroups if cause["kind"] == "small_workgroups")
    causes = [*of_workgroups, *(cause | {"share": cause["share"] * in_workgroups} for cause in in_code)]
    causes.sort(key=lambda cause: -cause["share"])
    overheads = sum(cause["share"] for cause in causes if cause["kind"] in OVERHEAD_KINDS)

    def is_told(cause: Cause) -> bool:
        if cause["kind"] in OVERHEAD_KINDS and overheads >= _WORTH_TELLING:
            return cause["share"] >= _WORTH_LISTING
        return cause["share"] >= _WORTH_TELLING

    return [cause | {"share": round(min(cause["share"], lacking), 2)} for cause in causes if is_told(cause)]


def call_causes(quickest_ns: float, kernels: Sequence[DispatchRow], dropped: float = 0) -> list[Cause]:
    """Returns the causes of a call's time that lie in none of its kernels.

    The quickest call shows what the model itself needs, whatever else ran. Each of the records that the capture has
    `dropped` of one call may have been a dispatch.
    """
    dispatches = sum(kernel.get("calls", 1) for kernel in kernels)
    if dispatches < 2:
        return []
    inside_ns = sum(kernel.get("total_ns", 0) for kernel in kernels) * (1 + dropped / dispatches)
    between_ns = quickest_ns - inside_ns
    are_tiny = dispatches >= _MANY_DISPATCHES and inside_ns < _WORTH_TELLING * quickest_ns
    if between_ns - _CALL_NS < _WORTH_TELLING * quickest_ns and not are_tiny:
        return []
    message = (
        f"At least {format_ns(between_ns)} of each call passes between its {dispatches:,.0f} dispatches, which is "
        f"{format_ns(between_ns / dispatches)} for each, and only {format_ns(inside_ns)} in them."
    )
    return [{"kind": "between_kernels", "message": message, "share": round(between_ns / quickest_ns, 2)}]

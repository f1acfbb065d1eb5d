"""The chain of dispatches that sets the time of a call. Only a kernel on it can make the call faster."""

from typing import NamedTuple

import numpy as np

from tilegauge.capture.clocks import fit_clocks, fit_columns
from tilegauge.capture.columns import Array, Groups, Table, group_by, row_count, take
from tilegauge.capture.dispatches import Dispatches
from tilegauge.capture.events import DEVICE, KERNEL, kernel_keys

AT_LOADING = "_initializer"  # how IREE's names of the dispatches that run only as a module loads begin
_MOST_DISPATCHES = 50_000  # that are looked at, from the start of a capture
_MOST_PERIODS = 256  # that are tried


class CriticalPath(NamedTuple):
    """`kernels` is in order of their first start. Their `path_ns` and `wait_ns` add up to `call_ns`.

    A kernel's `wait_ns` passed before it while no kernel ran, and it ran for `hidden_ns` beside the path.
    """

    calls: int  # of which this one took the median time; 1 if nothing repeats, and the path is then through it all
    call_ns: float  # from the first dispatch's start to the last one's end
    kernels: Table


def critical_path(dispatches: Dispatches) -> CriticalPath | None:
    """Returns None if there are no times in nanoseconds, or records were dropped."""
    bundle, spans = dispatches.bundle, take(dispatches.table, slice(_MOST_DISPATCHES))
    spans["key"] = kernel_keys(bundle, spans)
    is_in_a_call = np.array([not key.startswith(AT_LOADING) for key in spans["key"].tolist()], dtype=bool)
    spans = take(spans, spans["valid"] & is_in_a_call & (spans[DEVICE] == spans[DEVICE][:1]))
    if not row_count(spans) or bundle.losses(dispatches.family)[0]:
        return None
    fit = fit_columns(fit_clocks(bundle, "either"), spans[DEVICE][:1])
    if not (ns_per_unit := 1.0 if dispatches.on_host else fit["ns_per_tick"][0]):
        return None
    origin = spans["start"].min()
    spans |= {edge: (spans[edge] - origin) * ns_per_unit for edge in ("start", "end")}
    spans = take(spans, np.argsort(spans["start"], kind="stable"))
    calls = _calls(spans, may_be_cut=not bundle.complete or len(dispatches.rows) > _MOST_DISPATCHES)
    spans = take(spans, calls >= 0)
    by_call = Groups(calls[calls >= 0])
    times_ns = by_call.max(spans["end"]) - by_call.min(spans["start"])
    median = np.argsort(times_ns, kind="stable")[(len(by_call) - 1) // 2]
    return CriticalPath(len(by_call), float(times_ns[median]), _by_kernel(take(spans, by_call.ids == median)))


def _calls(spans: Table, may_be_cut: bool) -> Array:
    """Numbers each dispatch's call, or gives a negative number for one that is in no whole call.

    IREE does not mark where a call begins, so a call is the shortest run of submissions that repeats to the end.
    """
    submissions, kernels = Groups(spans["submission_id"]), group_by(spans, KERNEL)[0]
    weights = (np.sin(np.arange(len(kernels)) + 1.0) * 2**40).astype(np.int64)  # whose sums tell sets of kernels apart
    contents = submissions.reduce(np.add, weights[kernels.ids])[: -1 if may_be_cut else None]
    alike = Groups(contents)
    if (is_repeated := alike.sizes[alike.ids] > 1).any():
        first = int(is_repeated.argmax())  # those before it loaded the module
        contents = contents[first:]
        for period in np.flatnonzero(contents == contents[0])[1:_MOST_PERIODS].tolist():
            count, rest = divmod(len(contents), period)
            if count > 1 and (may_be_cut or not rest) and (contents[period:] == contents[:-period]).all():
                calls = (submissions.ids - first) // period
                return np.where(calls < count, calls, -1)
    return np.zeros(row_count(spans), dtype=np.int64)


def _by_kernel(call: Table) -> Table:
    """Walks back from the call's end. What held each dispatch up is the last to end of those that started before it."""
    starts, ends = call["start"], call["end"]
    is_latest = ends >= np.maximum.accumulate(ends)
    latest = np.maximum.accumulate(np.where(is_latest, np.arange(len(ends)), 0)).tolist()  # up to each dispatch
    path_ns, wait_ns = np.zeros(len(ends)), np.zeros(len(ends))
    at, until = latest[-1], ends.max()
    while True:
        path_ns[at], until = min(ends[at], until) - starts[at], starts[at]
        if at == 0:
            break
        wait_ns[at], at = max(0, until - ends[latest[at - 1]]), latest[at - 1]
    groups, _ = group_by(call, KERNEL)
    times = {"path_ns": path_ns, "wait_ns": wait_ns, "hidden_ns": ends - starts - path_ns}
    kernels = {"key": call["key"][groups.first], "start_ns": starts[groups.first] - starts[0], "calls": groups.sizes}
    return kernels | {name: groups.sum(column) for name, column in times.items()}

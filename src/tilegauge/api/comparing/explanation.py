"""Records and reads the kernels of two sides that have been timed, to explain the change between them."""

import math
from collections.abc import Sequence
from contextlib import suppress

from tilegauge.api.comparing.entry import Entry
from tilegauge.causes.hot_loop import hot_loop
from tilegauge.causes.module_code import read_code
from tilegauge.compiler.build import Binary
from tilegauge.core.errors import TilegaugeError
from tilegauge.measure.kernel_facts import kernels_of, unrecorded_kernels
from tilegauge.measure.matching import match_by_source
from tilegauge.measure.paired import TimedSide
from tilegauge.measure.rows import with_pools
from tilegauge.records.schema import DispatchRow, MemoryFields, SideRow
from tilegauge.runtime.recording import Recording, calls_to_record
from tilegauge.runtime.runner import Runner

_RECORDINGS = 2
_SLOW_CALL_NS = 200_000_000  # from here on, one recording
_MOST_HOT_LOOPS = 20  # reading one takes some hundredths of a second


def explained_rows(a: Entry, b: Entry, timeout_s: float) -> list[SideRow]:
    """Returns each side's row with its kernels, and with its memory if that was watched."""
    assert a.timing and b.timing
    rows = list(map(_with_kernels, (a, b), _recordings((a.timing, b.timing), timeout_s)))
    kernels_a, kernels_b = (row.get("kernels", []) for row in rows)
    groups = [group for group in match_by_source(kernels_a, kernels_b) if group.a and group.b]
    groups.sort(key=lambda group: -max(kernel.get("share", 0) for kernel in (*group.a, *group.b)))
    pairs = [group.counterparts() for group in groups[:_MOST_HOT_LOOPS]]
    _add_hot_loops([before for before, _ in pairs], a.timing)
    _add_hot_loops([after for _, after in pairs], b.timing)
    return rows


def _recordings(timings: Sequence[TimedSide], timeout_s: float) -> list[Recording]:
    """Records the sides in alternation. Interference only adds time, so each one's quickest recording counts."""

    def recorded(timing: TimedSide) -> Recording:
        try:
            with Runner(timing.runtime) as runner:
                return runner.profile(timing.callee, timing.cases, calls_to_record(timing.median_ns), timeout_s)
        except TilegaugeError as error:  # the times hold without their explanation
            return Recording(reason=str(error))

    def total_ns(recording: Recording) -> float:
        return sum(dispatch.total_ns for dispatch in recording.dispatches) or math.inf

    rounds = _RECORDINGS if max(timing.median_ns for timing in timings) < _SLOW_CALL_NS else 1
    by_round = [list(map(recorded, timings)) for _ in range(rounds)]
    return [min(own, key=total_ns) for own in zip(*by_round, strict=True)]


def _with_kernels(entry: Entry, recording: Recording) -> SideRow:
    assert entry.timing and entry.scenario
    kernels = kernels_of(recording.dispatches, entry.binary, entry.scenario)
    row = entry.row()
    row["kernels"] = kernels or unrecorded_kernels(entry.binary, entry.scenario)
    row["kernels_reason"] = recording.reason
    if readings := entry.timing.memory:
        memory: MemoryFields = {
            "peak_rss_bytes": min(filter(None, (one.get("peak_rss_bytes") for one in readings)), default=None),
            "device_peak_bytes": min(filter(None, (one.get("device_peak_bytes") for one in readings)), default=None),
        }
        row.update(with_pools(memory, recording))
    return row


def _add_hot_loops(kernels: Sequence[DispatchRow], timing: TimedSide) -> None:
    assert isinstance(timing.callee.executable, Binary)
    with suppress(TilegaugeError):
        codes = read_code(timing.callee.executable.path) if kernels else {}
        for kernel in kernels:
            if (code := codes.get(kernel["name"])) and code.instructions:
                kernel["hot_loop"] = hot_loop(code)

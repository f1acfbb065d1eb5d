"""The time that each kernel took."""

from collections.abc import Iterator

from tilegauge.capture import findings
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Table, row_count, take
from tilegauge.capture.dispatches import Dispatches, hottest_first, kernel_totals, select, worker_count
from tilegauge.capture.events import KERNEL, read_table
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block, Fields, Interleaved

_DEVICE_EVENT = f"""{fields.DISPATCH_IDS} key flags {fields.GRID} start_tick end_tick duration_ticks valid
    clock_fit_available device_tick_domain duration_time_domain duration_ns=scaled_duration_ns"""
_HOST_EVENT = f"""{fields.HOST_TIMED} {fields.DISPATCH_IDS} key flags status_code {fields.GRID} start_host_time_ns
    end_host_time_ns duration_ns valid tile_count tile_duration_sum_ns"""
_TIMES = "min_ns avg_ns stddev_ns max_ns total_ns"
_LAST_GRID = "last_workgroup_count=workgroup_count last_workgroup_size=workgroup_size"


def _summary(both: tuple[Dispatches, Dispatches], query: Query, groups: list[int]) -> Fields:
    device, host = both
    return (
        {"type": "dispatch_summary", "mode": "events" if query.each_event else "aggregate", "filter": query.pattern}
        | {"total_dispatches": device.total, **device.counts(), "aggregate_groups": groups[0]}
        | {"total_host_dispatches": host.total, **host.counts(), "host_aggregate_groups": groups[1]}
        | fields.warnings(host.bundle)
    )


def event_rows(bundle: Bundle, query: Query, id_column: str) -> Iterator[Block]:
    """A row for each dispatch, which is what --dispatch_events makes of every verb that takes it."""
    both = select(bundle, query, id_column)
    device, host = (take(read_table(bundle, dispatches.family), dispatches.rows) for dispatches in both)
    yield Interleaved(
        [
            (device["source_record_index"], fields.row("dispatch_event", device, _DEVICE_EVENT)),
            (host["source_record_index"], fields.row("host_dispatch_event", host, _HOST_EVENT)),
        ]
    )
    yield _summary(both, query, [0, 0])


def _groups(dispatches: Dispatches) -> Table:
    kernels = kernel_totals(dispatches)
    return kernels | dispatches.some(fields.GRID, kernels["last_row"])


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    if query.each_event:
        yield from event_rows(bundle, query, "event_id")
        return
    both = select(bundle, query)
    device, host = map(_groups, both)
    yield _summary(both, query, [row_count(device), row_count(host)])
    names = f"""{KERNEL} key count valid invalid min_ticks avg_ticks stddev_ticks max_ticks total_ticks
        clock_fit_available time_ns_available {_TIMES} {_LAST_GRID} {fields.ADDED_KERNEL}"""
    yield fields.row("dispatch_group", device, names)
    names = f"""{fields.HOST_TIMED} {KERNEL} key count valid invalid {_TIMES} {fields.TILE_TOTALS} {_LAST_GRID}
        {fields.ADDED_KERNEL} busy_threads"""
    yield fields.row("host_dispatch_group", host, names)


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    both = select(bundle, query)
    yield sections.heading(bundle, sections.dispatch_facts(both), query)
    notes: list[findings.Finding] = []
    for dispatches in both:
        kernels = hottest_first(kernel_totals(dispatches))
        yield from sections.kernel_table(dispatches, kernels, worker_count(bundle))
        notes = notes or list(findings.about_repeats(kernels))
    yield from sections.notes(notes)

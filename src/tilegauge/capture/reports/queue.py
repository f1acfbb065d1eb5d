"""What was submitted to each queue, how long it waited, and how long it ran."""

from collections.abc import Iterator

from tilegauge.capture import findings
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import row_count
from tilegauge.capture.dispatches import select, submission_totals
from tilegauge.capture.events import FUNCTION, QUEUE, metadata, read_table
from tilegauge.capture.query import Query
from tilegauge.capture.queues import activity
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.reports.dispatch import event_rows
from tilegauge.capture.rows import Block
from tilegauge.core.units import plural

_FAMILIES = ("queue_events", "queue_device_events", "host_execution_events")
_DEVICE_EVENT = f"""event_id op flags submission_id command_buffer_id allocation_id {QUEUE} operation_count
    payload_length start_tick end_tick duration_ticks valid clock_fit_available duration_ns=scaled_duration_ns"""
_HOST_EVENT = f"""event_id op flags status_code submission_id command_buffer_id command_index {FUNCTION} allocation_id
    {QUEUE} operation_count payload_length tile_count tile_duration_sum_ns host_time_domain start_host_time_ns
    end_host_time_ns duration_ns valid"""


def rows(bundle: Bundle, query: Query) -> Iterator[Block]:
    if query.each_event:
        yield from event_rows(bundle, query, "submission_id")
        return
    (device, host), queues = select(bundle, query, "submission_id"), metadata(bundle, "queues")
    events = {family: sections.chosen_operations(read_table(bundle, family), query) for family in _FAMILIES}
    submissions = submission_totals(device, f"{QUEUE} submission_id")
    executions = submission_totals(host, f"{QUEUE} submission_id command_buffer_id")
    yield (
        {"type": "queue_summary", "filter": query.pattern, "queues": row_count(queues)}
        | {family: row_count(table) for family, table in events.items()}
        | fields.losses(bundle, *_FAMILIES)
        | {"submissions": row_count(submissions), **device.counts(), **host.counts()}
        | {"host_command_executions": row_count(executions), **fields.warnings(bundle)}
    )
    yield fields.row("queue", queues, QUEUE)
    yield fields.row("queue_submission", submissions, fields.DEVICE_SUBMISSION)
    yield fields.row("queue_device_event", events["queue_device_events"], _DEVICE_EVENT)
    yield fields.row("host_execution_event", events["host_execution_events"], _HOST_EVENT)
    yield fields.row("queue_event", events["queue_events"], f"event_id op {fields.QUEUE_EVENT}")


def text(bundle: Bundle, query: Query) -> Iterator[str]:
    submitted = len(bundle.records("queue_events"))
    facts = plural(submitted, "submission") if submitted else "no submissions recorded; that takes queue-events"
    yield sections.heading(bundle, f"{plural(row_count(metadata(bundle, 'queues')), 'queue')}, {facts}", query)
    if query.chooses:  # the gaps between a few chosen operations are not idle time
        yield from sections.operation_tables(bundle, query)
        return
    queues = activity(bundle)
    yield from sections.queue_table(queues)
    yield from sections.operation_tables(bundle, query)
    yield from sections.notes(findings.about_idle_time(queues))

"""How busy each queue was."""

from tilegauge.capture.bundle import Bundle
from tilegauge.capture.clocks import fit_clocks, fit_columns
from tilegauge.capture.columns import Groups, Table, at_or, concatenate, group_by, lookup, objects, pick, take
from tilegauge.capture.events import DEVICE, QUEUE
from tilegauge.capture.spans import HOST_SPAN, coverages, host_spans, tick_spans

_SUBMISSION = f"{QUEUE} submission_id"


def _activity(events: Table, spans: Table) -> Table:
    groups, queues = group_by(events, QUEUE)
    return queues | coverages(groups, spans)


def submission_counts(bundle: Bundle, queues: Table) -> Table:
    """Counts every submission that the queue's own events, or its work, tell of."""
    families = ["queue_events"]
    if not len(bundle.records("queue_events")):
        families = ["host_execution_events", "queue_device_events", "dispatch_events"]
    events = concatenate([bundle.columns(family, _SUBMISSION) for family in families])
    groups, found = group_by(take(events, Groups(*events.values()).first), QUEUE)
    return {"submissions": at_or(groups.sizes, lookup(queues, found, QUEUE))}


def host_activity(bundle: Bundle) -> Table:
    """A row for each queue that executed on the host: `busy_ns`, and its idle `gaps`."""
    events = bundle.columns("host_execution_events", f"{QUEUE} {HOST_SPAN}")
    queues = _activity(events, host_spans(events))
    times = {f"{name}_ns": queues[name] for name in ("busy", "total_gap", "max_gap")}
    return pick(queues, f"{QUEUE} gaps") | times


def _device_activity(bundle: Bundle) -> Table:
    fields = f"{QUEUE} start_tick end_tick"
    events = concatenate([bundle.columns(family, fields) for family in ("queue_device_events", "dispatch_events")])
    queues = _activity(events, tick_spans(events))
    scale = fit_columns(fit_clocks(bundle, "either"), queues[DEVICE])["ns_per_tick"]
    times = {f"{name}_ns": queues[name] * scale for name in ("busy", "total_gap", "max_gap")}
    return take(pick(queues, f"{QUEUE} gaps") | times, scale > 0)


def activity(bundle: Bundle) -> Table:
    """The rows of `host_activity` and the like for devices, told apart by `timed_on`, with their `submissions`."""
    parts = {"host": host_activity(bundle), "device": _device_activity(bundle)}
    queues = concatenate([part | {"timed_on": objects([on]).repeat(len(part[DEVICE]))} for on, part in parts.items()])
    return queues | submission_counts(bundle, queues)

"""Every record, decoded, as ireeperf-jsonl; or the timeline, as a Perfetto trace."""

import math
from collections.abc import Iterator

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Array, Table, as_dicts, objects, pick, take
from tilegauge.capture.events import DEVICE, FUNCTION, QUEUE, read_table
from tilegauge.capture.framing import damaged
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields
from tilegauge.capture.reports.cat import header_table
from tilegauge.capture.rows import Block, Fields, Interleaved
from tilegauge.capture.samples import as_lists, metric_values, slot_values

_SCHEMA_VERSION = 15
_NAME_BYTES_PER_FILE_BYTE = 50  # allows names of 1,200 characters, since a value takes 24 bytes
_DERIVED = """derived_time_available derived_time_domain derived_time_basis clock_fit_first_sample_id
    clock_fit_last_sample_id start_driver_host_cpu_time_ns end_driver_host_cpu_time_ns duration_time_domain
    duration_ns"""
_DEVICE_TIMES = f"device_tick_domain start_tick end_tick duration_ticks valid {_DERIVED}"
_HOST_TIMES = "host_time_domain start_host_time_ns end_host_time_ns duration_ns valid"
_BRACKET = "host_time_domain host_time_begin_ns host_time_end_ns host_time_uncertainty_ns"

_FIELDS = {
    "devices": f"{DEVICE} flags queue_count physical_device_uuid_present physical_device_uuid",
    "queues": QUEUE,
    "executables": fields.EXECUTABLE,
    "executable_functions": f"{FUNCTION} flags name {fields.FUNCTION_SHAPE}",
    "command_buffers": f"command_buffer_id flags {DEVICE} mode command_categories queue_affinity",
    "command_operations": f"""command_buffer_id command_index op key {fields.OPERATION_BLOCK}
        {fields.OPERATION_ARGUMENTS}""",
    "clock_correlations": f"""sample_id flags {DEVICE} device_tick_domain device_tick host_cpu_timestamp_domain
        host_cpu_timestamp_ns host_system_timestamp_domain host_system_timestamp host_system_frequency_hz {_BRACKET}""",
    "dispatch_events": f"{fields.DISPATCH_IDS} key flags {fields.GRID} {_DEVICE_TIMES}",
    "queue_events": f"event_id op type_value {fields.QUEUE_EVENT}",
    "queue_device_events": f"""{QUEUE} event_id submission_id command_buffer_id allocation_id op type_value flags
        payload_length operation_count {_DEVICE_TIMES}""",
    "host_execution_events": f"""{fields.DISPATCH_IDS} allocation_id op key type_value flags status_code {fields.GRID}
        {_HOST_TIMES} payload_length tile_count tile_duration_sum_ns operation_count""",
    "command_region_events": f"""{QUEUE} event_id submission_id command_buffer_id block_sequence region_epoch
        region_index next_region_index flags {_HOST_TIMES} region_dispatch_count region_tile_count region_width_bucket
        region_lookahead_width_bucket next_region_tile_count next_region_width_bucket next_region_lookahead_width_bucket
        worker_count old_wake_budget new_wake_budget wake_delta useful_drain_count no_work_drain_count
        first_useful_drain_start_host_time_ns last_useful_drain_end_host_time_ns tail_no_work
        retention_keep_active_count retention_publish_keep_active_count retention_keep_warm_count""",
    "memory_events": fields.MEMORY_EVENT,
    "event_relationships": f"""relationship_id kind kind_value source_type source_type_value target_type
        target_type_value {QUEUE} source_id source_secondary_id target_id target_secondary_id""",
    "counter_sets": fields.COUNTER_SET,
    "counters": f"""counter_set_id counter_ordinal {DEVICE} flags unit=unit_value sample_value_offset sample_value_count
        block name description""",
    "counter_samples": f"sample_id counter_set_id {fields.SAMPLE_ORIGIN} {fields.SAMPLE_TICKS} {_DERIVED} values",
    "device_metric_sources": f"""source_id {DEVICE} device_class device_class_value flags source_kind source_revision
        metric_count name""",
    "device_metric_descriptors": """source_id metric_id builtin producer_specific flags unit unit_value value_kind
        value_kind_value semantic semantic_value plot_hint plot_hint_value name description""",
    "device_metric_samples": f"""sample_id source_id flags {DEVICE} {_BRACKET} source_timestamp_present source_timestamp
        source_timestamp_frequency_hz values""",
    "executable_traces": f"""trace_id format format_value flags shader_engine dispatch_event_id submission_id
        command_buffer_id command_index {FUNCTION} {QUEUE} record_length data_length""",
}


def _schema(bundle: Bundle) -> Fields:
    return {
        "schema_version": _SCHEMA_VERSION,
        "record_type": "schema",
        "format": "ireeperf-jsonl",
        "contract": "schema_versioned_interchange",
        "row_key": "record_type",
        "source_format": "ireeprof",
        "source_version_major": bundle.framing.version[0],
        "source_version_minor": bundle.framing.version[1],
        "time_domains": {
            "iree_host_time_ns": "nanoseconds on the runtime's monotonic clock",
            "device_tick": "ticks of one device's own clock",
            "driver_host_cpu_timestamp_ns": "nanoseconds on the CPU clock that the driver reads",
            "driver_host_system_timestamp": "ticks, at host_system_frequency_hz, of the system clock that it reads",
            "device_tick_duration_ns": "a number of device ticks, converted to nanoseconds by the clock fit",
        },
        "clock_fit": {"basis": fields.CONSTANTS["derived_time_basis"], "rounding": "nearest_integer_nanosecond"},
    } | fields.warnings(bundle)


def _metric_lists(bundle: Bundle, counts: Array) -> Array:
    values = pick(metric_values(bundle), "metric_id name unit value_kind semantic plot_hint flags value value_bits")
    # A sample's line repeats the name of each of its values, and has to fit in memory.
    if sum(map(len, values["name"])) > _NAME_BYTES_PER_FILE_BYTE * len(bundle.data):
        raise damaged(bundle.path, "the names of its device metrics have an impossible length")
    # JSON has no infinity and no NaN; `value_bits` keeps them.
    values["value"] = objects(
        value if value is not None and math.isfinite(value) else None for value in values["value"]
    )
    return as_lists(as_dicts(values), counts)


def _nested(bundle: Bundle, family: str, table: Table) -> Fields:
    """The family's fields that are no plain column."""
    if family == "command_region_events":
        tail = {
            "count": table["tail_count"],
            "remaining_tiles": pick(table, "min=tail_min_tiles max=tail_max_tiles bucket_counts=tail_bucket_counts"),
            **pick(table, "first_start_host_time_ns=tail_first_start_host_time_ns"),
            **pick(table, "last_end_host_time_ns=tail_last_end_host_time_ns"),
            "time_sums": pick(
                table, "start_offset_ns=tail_start_offset_sum_ns drain_duration_ns=tail_drain_duration_sum_ns"
            ),
        }
        return {"tail_no_work": tail}
    if family == "counter_samples":
        return {"values": slot_values(bundle, bundle.records(family).tail_starts(), table["sample_value_count"])}
    if family == "device_metric_samples":
        return {"values": _metric_lists(bundle, table["value_count"])}
    return bundle.columns(family, "record_length") if family == "executable_traces" else {}


def _rows(record_type: str, table: Fields, names: str) -> tuple[Array, Fields]:
    prefix = {"schema_version": _SCHEMA_VERSION, "record_type": record_type}
    return table["source_record_index"], prefix | pick(fields.CONSTANTS | table, f"source_record_index {names}")


def _header_rows(bundle: Bundle) -> Iterator[tuple[Array, Fields]]:
    headers = header_table(bundle)
    headers["source_record_index"] = headers["index"]
    begins, ends = bundle.record_types == layout.SESSION_BEGIN, bundle.record_types == layout.SESSION_END
    sessions = take(headers | {"event": objects(["end", "begin"])[begins.astype(np.int8)]}, begins | ends)
    yield _rows("session", sessions, "event session_id stream_id event_id session_status_code session_status")
    exported = np.array([family in _FIELDS for family in layout.FAMILIES] + [False])[bundle.family_ids]
    diagnostics = (
        ("error", "truncated_chunk", bundle.is_truncated, "IREE dropped records that belong in this chunk"),
        ("warning", "unknown_record", ~(begins | ends | bundle.is_chunk), "a type of record that is not exported"),
        ("warning", "unknown_chunk", bundle.is_chunk & ~exported, "a type of chunk that is not exported"),
    )
    for severity, category, chosen, message in diagnostics:
        table = take(headers, chosen) | {"severity": severity, "category": category, "message": message}
        dropped = "dropped_records=dropped_record_count" if severity == "error" else ""
        yield _rows("diagnostic", table, f"severity category content_type message {dropped}")


def rows(bundle: Bundle, _: Query) -> Iterator[Block]:
    tables = list(_header_rows(bundle))
    for family, names in _FIELDS.items():
        table = read_table(bundle, family)
        tables.append(_rows(family.removesuffix("s"), table | _nested(bundle, family, table), names))
    yield _schema(bundle)
    yield Interleaved([*tables])

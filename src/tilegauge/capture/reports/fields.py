"""The JSONL rows and fields that several verbs share."""

from tilegauge.capture.bundle import Bundle, status_name
from tilegauge.capture.columns import Table, count, pick
from tilegauge.capture.events import DEVICE, FUNCTION, QUEUE
from tilegauge.capture.rows import Fields

# Fields with a fixed value. `row` takes them by name, like columns.
CONSTANTS = {
    "timing_source": "host_execution_event",
    "host_time_domain": "iree_host_time_ns",
    "host_duration_domain": "iree_host_duration_ns",
    "device_tick_domain": "device_tick",
    "duration_time_domain": "device_tick_duration_ns",
    "derived_time_domain": "driver_host_cpu_timestamp_ns",
    "derived_time_basis": "first_last_clock_correlation",
    "host_cpu_timestamp_domain": "driver_host_cpu_timestamp_ns",
    "host_system_timestamp_domain": "driver_host_system_timestamp",
}

HOST_TIMED = "timing_source time_domain=host_time_domain duration_time_domain=host_duration_domain"
GRID = "workgroup_count workgroup_size"
TILE_TOTALS = "total_tile_count total_tile_duration_sum_ns"
DISPATCH_IDS = f"{QUEUE} event_id submission_id command_buffer_id command_index {FUNCTION}"
ADDED_KERNEL = "median_ns p90_ns p99_ns share corrected_stddev_ns"
DEVICE_SUBMISSION = f"""submission_id {QUEUE} dispatches valid invalid span_ticks total_dispatch_ticks
    clock_fit_available total_dispatch_time_ns_available span_ns total_dispatch_ns"""
EXECUTABLE = "executable_id flags function_count code_object_hash_present code_object_hash"
FUNCTION_SHAPE = "constant_count binding_count parameter_count workgroup_size function_hash_present function_hash"
OPERATION_BLOCK = "flags block_structure block_ordinal block_command_ordinal"
OPERATION_ARGUMENTS = f"""{FUNCTION} binding_count {GRID} source_ordinal target_ordinal source_offset target_offset
    length target_block_ordinal alternate_block_ordinal"""
QUEUE_EVENT = f"""flags dependency_strategy submission_id command_buffer_id allocation_id {QUEUE} host_time_ns
    ready_host_time_ns host_time_domain wait_count signal_count barrier_count operation_count payload_length"""
MEMORY_EVENT = f"""event_id event_type event_type_value flags result host_time_ns allocation_id host_time_domain
    pool_id backing_id submission_id {DEVICE} queue_ordinal frontier_entry_count memory_type buffer_usage offset length
    alignment externally_owned pool_stats_available pool_bytes_reserved pool_bytes_free pool_bytes_committed
    pool_budget_limit pool_reservation_count pool_slab_count"""
COUNTER_SET = f"counter_set_id {DEVICE} flags counter_count sample_value_count name"
SAMPLE_ORIGIN = f"scope scope_value dispatch_event_id submission_id command_buffer_id command_index {FUNCTION}"
SAMPLE_TICKS = f"""{QUEUE} flags device_tick_range_present device_tick_domain start_tick end_tick duration_ticks
    device_tick_range_valid=valid"""


def row(kind: str, table: Table | Fields, names: str) -> Fields:
    return {"type": kind} | pick(CONSTANTS | table, names)


def warnings(bundle: Bundle) -> Fields:
    """Added to the row that sums up each report."""
    return {"capture_complete": bundle.complete, "warnings": list(bundle.warnings)}


def losses(bundle: Bundle, *families: str) -> Fields:
    return dict(zip(("truncated_chunks", "dropped_records"), bundle.losses(*families), strict=True))


def record_counts(bundle: Bundle) -> Fields:
    return {
        "file_records": len(bundle.headers),
        "chunk_records": count(bundle.is_chunk),
        "unknown_records": bundle.unknown_records,
        "unknown_chunks": bundle.unknown_chunks,
        **losses(bundle),
        "non_ok_session_end_records": len(bundle.failed_sessions),
    }


def first_failure(bundle: Bundle) -> Fields:
    if not len(failed := bundle.failed_sessions):
        return {}
    code = int(failed["session_status_code"][0])
    ids = {f"first_non_ok_{name}": int(failed[name][0]) for name in ("session_id", "stream_id", "event_id")}
    return ids | {"first_non_ok_status_code": code, "first_non_ok_status": status_name(code)}

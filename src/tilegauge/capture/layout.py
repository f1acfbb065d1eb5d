"""The .ireeprof format, version 1: record layouts and the names of enumerated values."""

from functools import cache
from typing import Any

import numpy as np

MAGIC = b"IRPF"
VERSION_MAJOR = 1
FILE_HEADER_BYTES = 24
RECORD_HEADER_BYTES = 104
CONTENT_PREFIX = "application/vnd.iree.hal.profile."
ABSENT = 0xFFFFFFFF  # an ordinal or index that is not set; an absent id is 0

SESSION_BEGIN, CHUNK, SESSION_END = 1, 2, 3
DISPATCH = 2  # the same number among queue operations and among command operations

_DEVICE = "physical_device_ordinal:u4"
_QUEUE = f"{_DEVICE} queue_ordinal:u4"
_GRID = "workgroup_count:3u4 workgroup_size:3u4"
_TICKS = "start_tick:u8 end_tick:u8"
_SAMPLED_DISPATCH = "dispatch_event_id:u8 submission_id:u8 command_buffer_id:u8 executable_id:u8 stream_id:u8"

RECORD_HEADER = f"""record_length:u8 payload_length:u8 session_id:u8 stream_id:u8 event_id:u8 executable_id:u8
    command_buffer_id:u8 header_length:u4 content_type_length:u4 name_length:u4 {_QUEUE} chunk_flags:u8
    dropped_record_count:u8 session_status_code:u4 record_type_value:u2 flags:u2"""
METRIC_VALUE = "metric_id:u8 value_bits:u8 flags:u4"

# The fields that follow each record's 4-byte length, laid out as a C compiler would. `_` is reserved space.
# A family's content type is its name, with hyphens, after CONTENT_PREFIX.
FAMILIES = {
    "devices": f"flags:u4 {_DEVICE} queue_count:u4 physical_device_uuid:16u1",
    "queues": f"{_QUEUE} stream_id:u8",
    "executables": "flags:u4 executable_id:u8 function_count:u4 code_object_hash:2u8",
    "executable_code_objects": "flags:u4 executable_id:u8 code_object_id:u8 data_length:u8 code_object_hash:2u8",
    "executable_code_object_loads": f"{_DEVICE} executable_id:u8 code_object_id:u8 load_delta:i8 load_size:u8",
    "executable_functions": """flags:u4 executable_id:u8 function_ordinal:u4 constant_count:u4 binding_count:u4
        parameter_count:u4 workgroup_size:3u4 name_length:u4 function_hash:2u8""",
    "command_buffers": f"flags:u4 command_buffer_id:u8 mode:u8 command_categories:u8 queue_affinity:u8 {_DEVICE}",
    "command_operations": f"""type_value:u4 flags:u4 command_index:u4 command_buffer_id:u8 block_ordinal:u4
        block_command_ordinal:u4 executable_id:u8 function_ordinal:u4 binding_count:u4 {_GRID} source_offset:u8
        target_offset:u8 length:u8 source_ordinal:u4 target_ordinal:u4 target_block_ordinal:u4
        alternate_block_ordinal:u4 _:u4""",
    "clock_correlations": f"""flags:u4 {_DEVICE} sample_id:u8 device_tick:u8 host_cpu_timestamp_ns:u8
        host_system_timestamp:u8 host_system_frequency_hz:u8 host_time_begin_ns:i8 host_time_end_ns:i8""",
    "dispatch_events": f"""flags:u4 event_id:u8 submission_id:u8 command_buffer_id:u8 executable_id:u8
        command_index:u4 function_ordinal:u4 {_GRID} {_TICKS}""",
    "queue_events": f"""type_value:u4 flags:u4 dependency_strategy_value:u4 event_id:u8 host_time_ns:i8
        submission_id:u8 command_buffer_id:u8 allocation_id:u8 stream_id:u8 {_QUEUE} wait_count:u4 signal_count:u4
        barrier_count:u4 operation_count:u4 payload_length:u8 ready_host_time_ns:i8""",
    "queue_device_events": f"""type_value:u4 flags:u4 event_id:u8 submission_id:u8 command_buffer_id:u8
        allocation_id:u8 stream_id:u8 payload_length:u8 {_QUEUE} operation_count:u4 {_TICKS}""",
    "host_execution_events": f"""type_value:u4 flags:u4 status_code:u4 event_id:u8 submission_id:u8
        command_buffer_id:u8 executable_id:u8 allocation_id:u8 stream_id:u8 {_QUEUE} command_index:u4
        function_ordinal:u4 {_GRID} start_host_time_ns:i8 end_host_time_ns:i8 payload_length:u8 tile_count:u8
        tile_duration_sum_ns:i8 operation_count:u4""",
    "command_region_events": f"""flags:u4 event_id:u8 submission_id:u8 command_buffer_id:u8 stream_id:u8 {_QUEUE}
        block_sequence:u4 region_epoch:u4 region_index:i4 region_dispatch_count:u4 region_tile_count:u4
        region_width_bucket:u4 region_lookahead_width_bucket:u4 useful_drain_count:u4 no_work_drain_count:u4 _:u4
        tail_count:u4 tail_min_tiles:u4 tail_max_tiles:u4 tail_bucket_counts:8u4 tail_first_start_host_time_ns:i8
        tail_last_end_host_time_ns:i8 tail_start_offset_sum_ns:i8 tail_drain_duration_sum_ns:i8
        first_useful_drain_start_host_time_ns:i8 last_useful_drain_end_host_time_ns:i8 start_host_time_ns:i8
        end_host_time_ns:i8 next_region_index:i4 next_region_tile_count:u4 next_region_width_bucket:u4
        next_region_lookahead_width_bucket:u4 worker_count:u4 old_wake_budget:i4 new_wake_budget:i4 wake_delta:i4
        retention_keep_active_count:u4 retention_publish_keep_active_count:u4 retention_keep_warm_count:u4""",
    "memory_events": f"""event_type_value:u4 flags:u4 result:u4 event_id:u8 host_time_ns:i8 allocation_id:u8
        pool_id:u8 backing_id:u8 submission_id:u8 {_QUEUE} frontier_entry_count:u4 memory_type:u8 buffer_usage:u8
        offset:u8 length:u8 alignment:u8 pool_bytes_reserved:u8 pool_bytes_free:u8 pool_bytes_committed:u8
        pool_budget_limit:u8 pool_reservation_count:u4 pool_slab_count:u4""",
    "event_relationships": f"""kind_value:u4 relationship_id:u8 source_type_value:u4 target_type_value:u4 {_QUEUE}
        stream_id:u8 source_id:u8 source_secondary_id:u8 target_id:u8 target_secondary_id:u8""",
    "counter_sets": f"flags:u4 counter_set_id:u8 {_DEVICE} counter_count:u4 sample_value_count:u4 name_length:u4",
    "counters": f"""flags:u4 unit_value:u4 {_DEVICE} counter_set_id:u8 counter_ordinal:u4 sample_value_offset:u4
        sample_value_count:u4 block_length:u4 name_length:u4 description_length:u4""",
    "counter_samples": f"""flags:u4 scope_value:u4 sample_id:u8 counter_set_id:u8 {_SAMPLED_DISPATCH} {_TICKS}
        command_index:u4 function_ordinal:u4 {_QUEUE} sample_value_count:u4""",
    "device_metric_sources": f"""flags:u4 source_id:u8 {_DEVICE} device_class_value:u4 source_kind:u4
        source_revision:u4 metric_count:u4 name_length:u4""",
    "device_metric_descriptors": """flags:u4 source_id:u8 metric_id:u8 unit_value:u4 value_kind_value:u4
        semantic_value:u4 plot_hint_value:u4 name_length:u4 description_length:u4""",
    "device_metric_samples": f"""flags:u4 sample_id:u8 source_id:u8 host_time_begin_ns:i8 host_time_end_ns:i8
        source_timestamp:u8 source_timestamp_frequency_hz:u8 {_DEVICE} value_count:u4""",
    "executable_traces": f"""format_value:u4 flags:u4 shader_engine:u4 trace_id:u8 {_SAMPLED_DISPATCH}
        command_index:u4 function_ordinal:u4 {_QUEUE} data_length:u8""",
}

# What follows the fixed part, in order: the field that counts its items, and the bytes in one item.
TAILS = {
    "executable_code_objects": {"data_length": 1},
    "executable_functions": {"name_length": 1},
    "counter_sets": {"name_length": 1},
    "counters": {"block_length": 1, "name_length": 1, "description_length": 1},
    "counter_samples": {"sample_value_count": 8},
    "device_metric_sources": {"name_length": 1},
    "device_metric_descriptors": {"name_length": 1, "description_length": 1},
    "device_metric_samples": {"value_count": 24},
    "executable_traces": {"data_length": 1},
}


@cache
def struct_dtype(fields: str) -> np.dtype[Any]:
    pairs = (field.split(":") for field in fields.split())
    return np.dtype([(name, kind[:-2] + "<" + kind[-2:]) for name, kind in pairs], align=True)


def family_dtype(family: str) -> np.dtype[Any]:
    return struct_dtype(f"record_length:u4 {FAMILIES[family]}")


def content_type(family: str) -> str:
    return CONTENT_PREFIX + family.replace("_", "-")


def _numbered(names: str, start: int = 1) -> dict[int, str]:
    return dict(enumerate(names.split(), start))


RECORD_TYPES = _numbered("session_begin chunk session_end")
STATUSES = _numbered(
    """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED
    RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS
    UNAUTHENTICATED DEFERRED INCOMPATIBLE""",
    start=0,
)
QUEUE_OPERATIONS = _numbered("barrier dispatch execute copy fill update read write alloca dealloca host_call")
COMMAND_OPERATIONS = _numbered("barrier dispatch fill copy update profile_marker branch cond_branch return")
DEPENDENCY_STRATEGIES = _numbered("none inline device_barrier software_defer", start=0)
MEMORY_EVENTS = _numbered(
    """slab_acquire slab_release pool_reserve pool_materialize pool_release pool_wait queue_alloca queue_dealloca
    buffer_allocate buffer_free buffer_import buffer_unimport"""
)
RELATIONSHIPS = _numbered(
    """queue_submission_dispatch queue_submission_queue_device_event queue_event_host_execution_event
    queue_submission_host_execution_event"""
)
ENDPOINTS = _numbered(
    """queue_submission queue_event dispatch_event command_operation memory_event artifact queue_device_event
    host_execution_event"""
)
COUNTER_UNITS = _numbered("none count cycles bytes", start=0)
COUNTER_SCOPES = _numbered("none dispatch command_operation device_time_range", start=0)
DEVICE_CLASSES = _numbered("none cpu gpu npu", start=0) | {0x7FFFFFFF: "other"}
METRIC_UNITS = _numbered(
    "none count hz bytes bytes_per_second millipercent millidegrees_celsius microwatts microjoules bitfield enum",
    start=0,
)
METRIC_KINDS = _numbered("none i64 u64 f64", start=0)
METRIC_SEMANTICS = _numbered("none instant average cumulative delta state", start=0)
METRIC_PLOT_HINTS = _numbered("none number memory percentage frequency temperature power energy bandwidth", start=0)
TRACE_FORMATS = _numbered("none amdgpu_att", start=0)

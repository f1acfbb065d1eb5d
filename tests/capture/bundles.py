"""Writes captures by hand, for the record families and the faults that no driver here produces.

The records are packed with the reader's own layouts. A mistake in one still shows, since iree-profile reads the same
bytes with its own.
"""

import random
import struct

import numpy as np

from tilegauge.capture import layout

ABSENT = 0xFFFFFFFF
_ABSENT_FIELDS = ("function_ordinal", "command_index", "block_ordinal", "block_command_ordinal")
_ABSENT_FIELDS += ("target_block_ordinal", "alternate_block_ordinal")


def record(family, tail=b"", **fields):
    """Strings go in as `name`, `block` and `description`. Fields left out are 0, or absent."""
    dtype = layout.family_dtype(family)
    packed = np.zeros((), dtype)
    for name in ("block", "name", "description"):
        if name in fields:
            text = fields.pop(name)
            text = text.encode() if isinstance(text, str) else text
            fields[f"{name}_length"] = len(text)
            tail += text
    length = dtype.itemsize + (0 if family == "executable_traces" else len(tail))
    defaults = {name: ABSENT for name in _ABSENT_FIELDS if name in dtype.names}
    for name, value in (defaults | {"record_length": length} | fields).items():
        packed[name] = value
    return packed.tobytes() + tail


def chunk(family, *records, kind=layout.CHUNK, dropped=None, **fields):
    header = np.zeros((), layout.struct_dtype(layout.RECORD_HEADER))
    content_type, name, payload = layout.content_type(family).encode(), b"test", b"".join(records)
    fields = {
        "record_length": header.itemsize + len(content_type) + len(name) + len(payload),
        "payload_length": len(payload),
        "header_length": header.itemsize,
        "content_type_length": len(content_type),
        "name_length": len(name),
        "record_type_value": kind,
        "session_id": 1,
        "chunk_flags": dropped is not None,
        "dropped_record_count": dropped or 0,
    } | fields
    for field, value in fields.items():
        header[field] = value
    return header.tobytes() + content_type + name + payload


def of(family, *rows, **header):
    """A chunk with a record for each dictionary of fields."""
    return chunk(family, *(record(family, **row) for row in rows), **header)


def capture(*chunks, status=0):
    begin = chunk("session", kind=layout.SESSION_BEGIN)
    body = begin + b"".join(chunks) + chunk("session", kind=layout.SESSION_END, session_status_code=status)
    return struct.pack("<4sHHIIQ", b"IRPF", 1, 6, 24, 0, 24 + len(body)) + body


def catalogue(*names):
    """One device with one queue, and executable 1 with these functions."""
    functions = ({"executable_id": 1, "function_ordinal": at, "name": name} for at, name in enumerate(names))
    return b"".join(
        [
            of("devices", {"queue_count": 1}),
            of("queues", {}),
            of("executables", {"executable_id": 1, "function_count": len(names)}),
            of("executable_functions", *functions),
        ]
    )


def host_span(start, end, function=None, **fields):
    """A dispatch of that function of executable 1, or else an execute."""
    what = (
        {"type_value": 3} if function is None else {"type_value": 2, "executable_id": 1, "function_ordinal": function}
    )
    return what | {"start_host_time_ns": start, "end_host_time_ns": end} | fields


def clock(tick, driver_ns, host_ns, **fields):
    times = {"host_cpu_timestamp_ns": driver_ns, "host_time_begin_ns": host_ns - 5, "host_time_end_ns": host_ns + 5}
    return {"flags": 11, "device_tick": tick, "sample_id": tick} | times | fields


def record_ends(content):
    """The offset after each whole record."""
    ends, at = [], 24
    while at + 8 <= len(content) and (at := at + struct.unpack_from("<Q", content, at)[0]) <= len(content):
        ends.append(at)
    return ends


class Generator:
    """Records whose ids are few enough to collide, and whose other fields are noise."""

    def __init__(self, seed, extremes=0):
        self.extremes = extremes
        self.random = random.Random(seed)
        self.queues = [
            {"physical_device_ordinal": device, "queue_ordinal": queue, "stream_id": 10 * device + queue}
            for device in self.random.sample(range(4), 3)
            for queue in range(2)
        ]

    def pick(self, *choices):
        return self.random.choice(choices)

    def below(self, limit):
        return self.random.randrange(limit)

    def record(self, family, tail=b"", **fields):
        dtype = layout.family_dtype(family)
        few = {"submission_id": 6, "command_buffer_id": 3, "allocation_id": 5, "event_id": 40, "sample_id": 20}
        few |= {"type_value": 13, "dispatch_event_id": 9, "flags": 64, "pool_id": 3, "memory_type": 2}
        noise = {}
        for name in dtype.names:
            if name in few or name.endswith("_value"):
                noise[name] = self.below(few.get(name, 11))
            elif name != "record_length":
                bits, shape = min(8 * dtype[name].base.itemsize - 1, 40), dtype[name].shape
                noise[name] = [self.below(2**bits) for _ in range(*shape)] if shape else self.below(2**bits)
        noise |= {name: value for name, value in self.pick(*self.queues).items() if name in dtype.names}
        fields = noise | fields
        for name in noise:
            if self.random.random() < self.extremes and name not in layout.TAILS.get(family, ()):
                limits = np.iinfo(dtype[name].base)
                fields[name] = self.pick(limits.min, limits.max, limits.max // 2 + 1, limits.max // 8)
        return record(family, tail, **fields)

    def span(self, start_field, end_field, invalid):
        start = 5_000 + self.below(100_000)
        end = start + self.pick(0, 7, 7, 500, self.below(30_000), self.below(30_000), 3 * 10**9)
        start, end = self.pick(*[(start, end)] * 8, (invalid, end), (end + 1, start))
        return {start_field: start, end_field: end}

    def ticks(self):
        return self.span("start_tick", "end_tick", 0)

    def host_times(self, start="start_host_time_ns", end="end_host_time_ns"):
        return self.span(start, end, -1)

    def function(self):
        return {"executable_id": self.pick(1, 2), "function_ordinal": self.below(3)}

    def perhaps_function(self):
        return self.pick(self.function(), self.function(), {"executable_id": 0, "function_ordinal": ABSENT})

    def metadata(self):
        names = ["matmul_a", "", "conv[0]", 'say "100%s"\n', "mätmul_b", "softmax"]
        functions = [
            {"executable_id": 1 + at % 2, "function_ordinal": at // 2, "name": name} for at, name in enumerate(names)
        ]
        described = {"description": "what it counts"}
        rows = {
            "devices": self.queues[::2],
            "queues": [*self.queues, self.queues[0]],
            "executables": [{"executable_id": number} for number in (2, 3, 1, 2)],
            "executable_functions": [*functions, functions[0] | {"name": "repeated"}],
            "command_buffers": [{"command_buffer_id": number} for number in (2, 1, 7, 1)],
            "counter_sets": [{"counter_set_id": n, "sample_value_count": 4, "name": f"set{n}"} for n in (2, 1)],
            "counters": [
                {"counter_set_id": n, "counter_ordinal": ordinal, "block": f"SQ{n}", "name": f"waves{ordinal}"}
                | {"sample_value_offset": offset, "sample_value_count": size, **described}
                for ordinal, offset, size in ((1, 1, 3), (0, 0, 1))
                for n in (1, 2)
            ],
            "device_metric_sources": [{"source_id": 1, "name": "sensors", "device_class_value": 0x7FFFFFFF}],
            "device_metric_descriptors": [
                {"source_id": 1, "metric_id": metric, "name": f"metric{kind}", "value_kind_value": kind, **described}
                for kind, metric in enumerate((0, 3, 8, 2**63 + 1))
            ],
        }
        for family, listed in rows.items():
            names = layout.family_dtype(family).names
            kept = (
                {key: value for key, value in row.items() if key in names or isinstance(value, str)} for row in listed
            )
            yield chunk(family, *(self.record(family, **row) for row in kept))

    def clocks(self):
        """The first device always has a fit, the second may have one, and the third has one on the host's clock."""
        for queue, flags in zip(self.queues[::2], (15, self.pick(15, 31, 14, 3), 9), strict=True):
            for tick in (self.pick(10, 9_000), 20_000, self.pick(50_000, 2**33)):
                row = clock(tick, 10**12 + tick * 7 // 3, 10**6 + 2 * tick, flags=flags)
                row["host_time_end_ns"] += self.below(20)
                yield of("clock_correlations", row | {"physical_device_ordinal": queue["physical_device_ordinal"]})

    def event(self, family):
        index = {"command_index": self.pick(0, 1, ABSENT)}
        tail, fields = b"", {}
        if family == "command_operations":
            blocks = self.pick({"flags": 64}, {"flags": 5} | dict.fromkeys(_ABSENT_FIELDS[2:], ABSENT))
            fields = {"command_buffer_id": self.pick(1, 2), "type_value": self.pick(2, self.below(11))}
            fields |= blocks | index | self.perhaps_function()
        elif family == "dispatch_events":
            fields = self.function() | self.ticks() | index
        elif family == "queue_events":
            fields = self.host_times("host_time_ns", "ready_host_time_ns")
        elif family == "queue_device_events":
            fields = self.ticks() | {"type_value": self.pick(9, 10, 9, 10, self.below(13))}
        elif family == "host_execution_events":
            fields = self.pick(
                {"type_value": 2} | self.function(),
                {"type_value": self.pick(0, 3, 3, 4, 9, 12)} | self.perhaps_function(),
            )
            fields |= self.host_times() | index | {"tile_count": self.below(4)}
        elif family == "command_region_events":
            fields = self.host_times() | {"region_index": -1, "wake_delta": -self.below(3), "worker_count": 4}
        elif family == "memory_events":
            fields = {"event_type_value": self.pick(3, 4, 5, 7, 8, self.below(14)), "length": self.pick(0, 64, 64, 100)}
            fields |= {"physical_device_ordinal": self.pick(*self.queues[:3])["physical_device_ordinal"]}
        elif family == "counter_samples":
            tail = struct.pack("<4Q", *(self.below(self.pick(9, 2**20, 2**40)) for _ in range(4)))
            fields = {"counter_set_id": self.pick(1, 2), "sample_value_count": 4, "scope_value": self.pick(1, 1, 3, 9)}
            fields |= self.perhaps_function() | self.ticks() | self.pick(*self.queues[:2])
        elif family == "device_metric_samples":
            values = [(0, 5), (3, 2**64 - 40), (8, 2**63 + 1), (2**63 + 1, np.float64(0.1).view(np.uint64))]
            values = self.random.sample(values, self.below(5))
            tail = b"".join(struct.pack("<QQII", *value, self.below(2), 0) for value in values)
            fields = {"source_id": 1, "value_count": len(values)}
            fields |= self.host_times("host_time_begin_ns", "host_time_end_ns")
        elif family in ("executable_code_objects", "executable_traces"):
            tail = self.random.randbytes(self.below(40))
            fields = {"data_length": len(tail)}
        return self.record(family, tail, **fields)

    def events(self, chunks):
        common = ["dispatch_events", "host_execution_events", "memory_events", "memory_events", "queue_device_events"]
        rare = [
            "command_operations",
            "queue_events",
            "command_region_events",
            "event_relationships",
            "counter_samples",
            "device_metric_samples",
            "executable_code_objects",
            "executable_code_object_loads",
            "executable_traces",
        ]
        for family in [*common, *rare, *self.random.choices([*common * 3, *rare], k=chunks)]:
            size = 1 if family == "executable_traces" else self.pick(0, 3, 8, 20)
            dropped = self.pick(*[None] * 12, 0, 17)
            yield chunk(family, *(self.event(family) for _ in range(size)), dropped=dropped, **self.pick(*self.queues))
        yield chunk("from_the_future", b"opaque")
        yield chunk("session", kind=9)


def random_capture(seed, chunks=40, extremes=0):
    """Holds every family, on three devices, with invalid spans, repeated metadata, drops and unknown content.

    `extremes` is the share of fields that hold a value at the edge of their type.
    """
    generator = Generator(seed, extremes)
    later = [*generator.events(chunks)]
    generator.random.shuffle(later)
    return capture(*generator.metadata(), *later, *generator.clocks(), status=generator.pick(0, 0, 15, 30))

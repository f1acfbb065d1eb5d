"""Writes tracks, slices and counters as the packets of a Perfetto trace."""

import heapq
from collections.abc import Iterator

import numpy as np

from tilegauge.capture.columns import Array, Table, row_count, take
from tilegauge.capture.protobuf import Encoded, fixed64, integer, join, message, string

_BATCH_ROWS = 8192

# Field numbers, by message, from Perfetto's trace format.
_TRACE_PACKET = 1
_TIMESTAMP, _SEQUENCE_ID, _TRACK_EVENT, _INTERNED_DATA, _SEQUENCE_FLAGS, _TRACK_DESCRIPTOR = 8, 10, 11, 12, 13, 60
_ANNOTATIONS, _TYPE, _NAME_ID, _TRACK_ID, _COUNTER_VALUE, _FLOW_IDS, _ENDING_FLOW_IDS = 4, 9, 10, 11, 44, 47, 48
_UUID, _TRACK_NAME, _PARENT_UUID, _COUNTER = 1, 2, 5, 8
_COUNTER_UNIT, _COUNTER_UNIT_NAME = 3, 6
_EVENT_NAMES, _ANNOTATION_NAMES = 2, 3
_INTERNED_ID, _INTERNED_TEXT = 1, 2
_ANNOTATION_NAME_ID, _ANNOTATION_UNSIGNED, _ANNOTATION_SIGNED = 1, 3, 4

# Enumerated values.
_BEGIN, _END, _INSTANT, _COUNTER_EVENT = 1, 2, 3, 4
_STATE_CLEARED, _NEEDS_STATE = 1, 2
_UNIT_BYTES = 3


def _packet(*fields: Encoded, flags: int = _NEEDS_STATE) -> Encoded:
    return message(_TRACE_PACKET, *fields, integer(_SEQUENCE_ID, 1), integer(_SEQUENCE_FLAGS, flags))


def _event(time_ns: Array, kind: int, tracks: Array | int, *fields: Encoded) -> Encoded:
    body = message(_TRACK_EVENT, integer(_TYPE, kind), integer(_TRACK_ID, tracks), *fields)
    return _packet(integer(_TIMESTAMP, time_ns), body)


def _batches(table: Table) -> Iterator[Table]:
    return (take(table, slice(low, low + _BATCH_ROWS)) for low in range(0, row_count(table), _BATCH_ROWS))


def _rows_without_overlap(starts: Array, ends: Array) -> Array:
    """The lowest free row for each span, given in order of start. Slices on one track may not overlap."""
    if (starts[1:] >= ends[:-1]).all():
        return np.zeros(len(starts), dtype=np.int64)
    rows: list[int] = []
    running: list[tuple[int, int]] = []
    free: list[int] = []
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        while running and running[0][0] <= start:
            heapq.heappush(free, heapq.heappop(running)[1])
        rows.append(heapq.heappop(free) if free else len(running))
        heapq.heappush(running, (end, rows[-1]))
    return np.array(rows)


class Trace:
    """Hands out the ids of tracks and names. Each method yields the bytes that continue the file."""

    def __init__(self) -> None:
        self._tracks: dict[tuple[object, ...], int] = {}
        self._names: dict[tuple[int, str], int] = {}
        self._pending = [_packet(flags=_STATE_CLEARED).tobytes()]

    def flush(self) -> Iterator[bytes]:
        """The definitions that have not been written yet."""
        pending, self._pending = self._pending, []
        yield b"".join(pending)

    def _track(self, path: tuple[str, ...], variant: object = 0, counter: Encoded | None = None) -> int:
        """`variant` tells tracks of one name apart."""
        key = (*path, variant)
        if key not in self._tracks:
            fields = [integer(_PARENT_UUID, self._track(path[:-1]))] if len(path) > 1 else []
            self._tracks[key] = len(self._tracks) + 1
            fields += [
                integer(_UUID, self._tracks[key]),
                string(_TRACK_NAME, path[-1]),
                *([counter] if counter else []),
            ]
            self._pending.append(_packet(message(_TRACK_DESCRIPTOR, *fields)).tobytes())
        return self._tracks[key]

    def _intern(self, kind: int, name: str) -> int:
        if (kind, name) not in self._names:
            self._names[kind, name] = len(self._names) + 1
            entry = message(kind, integer(_INTERNED_ID, self._names[kind, name]), string(_INTERNED_TEXT, name))
            self._pending.append(_packet(message(_INTERNED_DATA, entry)).tobytes())
        return self._names[kind, name]

    def _description(self, batch: Table, details: str) -> list[Encoded]:
        names = batch["name"].tolist()
        ids = {name: self._intern(_EVENT_NAMES, name) for name in dict.fromkeys(names)}
        fields = [integer(_NAME_ID, np.array([ids[name] for name in names]))]
        for detail in details.split():
            values = batch[detail]
            if values.any():  # 0 mostly means that the field does not apply
                value = integer(_ANNOTATION_SIGNED if values.dtype.kind == "i" else _ANNOTATION_UNSIGNED, values)
                name = integer(_ANNOTATION_NAME_ID, self._intern(_ANNOTATION_NAMES, detail))
                fields.append(message(_ANNOTATIONS, name, value).only(values != 0))
        for column, field in (("host_flow", _FLOW_IDS), ("device_flow", _FLOW_IDS), ("ending_flow", _ENDING_FLOW_IDS)):
            if column in batch and batch[column].any():
                fields.append(fixed64(field, batch[column]).only(batch[column] != 0))
        return fields

    def slices(self, path: tuple[str, ...], spans: Table, details: str) -> Iterator[bytes]:
        """`spans` has `name`, `start` and `end`, the integer columns in `details`, and perhaps the ids of flows."""
        spans = take(spans, np.lexsort([spans["end"], spans["start"]]))
        rows = _rows_without_overlap(spans["start"], spans["end"])
        spans["track"] = np.array([self._track(path, row) for row in range(rows.max(initial=-1) + 1)])[rows]
        for batch in _batches(spans):
            begin = _event(batch["start"], _BEGIN, batch["track"], *self._description(batch, details))
            yield from self.flush()
            yield join(begin, _event(batch["end"], _END, batch["track"])).tobytes()

    def instants(self, path: tuple[str, ...], events: Table, details: str) -> Iterator[bytes]:
        for batch in _batches(events):
            encoded = _event(batch["start"], _INSTANT, self._track(path), *self._description(batch, details))
            yield from self.flush()
            yield encoded.tobytes()

    def counter(self, path: tuple[str, ...], unit: str, times_ns: Array, values: Array) -> Iterator[bytes]:
        kind = integer(_COUNTER_UNIT, _UNIT_BYTES) if unit == "bytes" else string(_COUNTER_UNIT_NAME, unit)
        variant = ("counter", len(self._tracks))
        for batch in _batches({"time": times_ns, "value": values.astype(np.float64)}):
            track = self._track(path, variant, message(_COUNTER, kind))
            yield from self.flush()
            yield _event(batch["time"], _COUNTER_EVENT, track, fixed64(_COUNTER_VALUE, batch["value"])).tobytes()

"""An open capture: its records sorted into families, and what is known to be missing from it."""

import os
from functools import cached_property

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.columns import Array, Groups, Table, count, objects
from tilegauge.capture.framing import read_framing, unaligned
from tilegauge.capture.records import Records

_TRUNCATED = 1
_TAG_OFFSET = len(layout.CONTENT_PREFIX) - 2  # 8 bytes from here fit the shortest content type, "queues"


def status_name(code: int) -> str:
    return layout.STATUSES.get(code, "UNKNOWN_STATUS")


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.framing = read_framing(self.path)
        self.data, self.headers = self.framing.data, self.framing.headers
        self.record_types: Array = self.headers["record_type_value"].copy()
        self.is_chunk: Array = self.record_types == layout.CHUNK
        self.is_truncated: Array = self.is_chunk & (self.headers["chunk_flags"] & _TRUNCATED != 0)
        self._type_starts = self.framing.offsets + self.headers["header_length"]
        self.family_ids = self._classify()  # a position in layout.FAMILIES, or -1
        self._records: dict[str, Records] = {}

    def _classify(self) -> Array:
        ids = np.full(len(self.headers), -1, dtype=np.int8)
        lengths = np.where(self.is_chunk, self.headers["content_type_length"], 0)
        # A length and the first letters of a family's name pick out its candidates at little cost.
        tags = unaligned(self.data, "<u8")[(self._type_starts + _TAG_OFFSET).clip(max=len(self.data) - 8)]
        for number, family in enumerate(layout.FAMILIES):
            name = layout.content_type(family).encode()
            rows = np.flatnonzero((lengths == len(name)) & (tags == int.from_bytes(name[_TAG_OFFSET:][:8], "little")))
            found = unaligned(self.data, f"V{len(name)}")[self._type_starts[rows]]
            all_match = found.tobytes() == name * len(rows)  # as usual; far quicker to tell than row by row
            ids[rows if all_match else rows[found.view(f"S{len(name)}") == name]] = number
        return ids

    def chunks(self, family: str) -> Array:
        return np.flatnonzero(self.family_ids == list(layout.FAMILIES).index(family))

    def records(self, family: str) -> Records:
        if family not in self._records:
            self._records[family] = self.records_in(family, self.chunks(family))
        return self._records[family]

    def records_in(self, family: str, chunks: Array) -> Records:
        sizes = self.headers["payload_length"][chunks].astype(np.int64)
        ends = self.framing.offsets[chunks] + self.headers["record_length"][chunks].astype(np.int64)
        return Records(self.path, self.data, family, chunks, ends - sizes, sizes)

    def columns(self, family: str, names: str) -> Table:
        """Stored fields by name. `source_record_index` is the position of a record's chunk in the file."""
        records = self.records(family)
        # A device's dispatch events leave these to the header of their chunk.
        inherited = ("physical_device_ordinal", "queue_ordinal", "stream_id") if family == "dispatch_events" else ()
        of_chunk = {name: self.headers[name] for name in inherited}
        wanted = names.split()
        if "source_record_index" in wanted:
            of_chunk["source_record_index"] = np.arange(len(self.headers))
        own = records.columns(" ".join(name for name in wanted if name not in of_chunk))
        return {
            name: own[name] if name in own else np.repeat(of_chunk[name][records.chunks], records.counts)
            for name in wanted
        }

    def strings(self, starts: Array, lengths: Array) -> Array:
        spans = zip(starts.tolist(), lengths.tolist(), strict=True)
        return objects(self.data[start : start + length].decode(errors="replace") for start, length in spans)

    def header_strings(self, rows: Array | slice) -> Table:
        starts, lengths = self._type_starts[rows], self.headers["content_type_length"][rows]
        names = self.strings(starts + lengths, self.headers["name_length"][rows])
        return {"content_type": self.strings(starts, lengths), "name": names}

    def losses(self, *families: str) -> tuple[int, int]:
        """The chunks that report lost records and the sum of their counts, in these families or in all."""
        chunks = np.concatenate([self.chunks(name) for name in families]) if families else np.flatnonzero(self.is_chunk)
        lossy = chunks[self.is_truncated[chunks]]
        return len(lossy), sum(self.headers["dropped_record_count"][lossy].tolist())

    @property
    def unknown_chunks(self) -> int:
        return count(self.is_chunk & (self.family_ids < 0))

    @property
    def unknown_records(self) -> int:
        return count((self.record_types < layout.SESSION_BEGIN) | (self.record_types > layout.SESSION_END))

    @property
    def failed_sessions(self) -> Array:
        """The headers of the end records whose status is not OK."""
        ends = self.headers[np.flatnonzero(self.record_types == layout.SESSION_END)]
        return ends[np.flatnonzero(ends["session_status_code"])]

    @property
    def complete(self) -> bool:
        """Whether the writer ended cleanly, and all that it wrote is here."""
        begun, ended = (count(self.record_types == kind) for kind in (layout.SESSION_BEGIN, layout.SESSION_END))
        return self.framing.end == (self.framing.declared_length or len(self.data)) and 0 < ended >= begun

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        found = [self._ending_warning(), self._loss_warning()]
        if len(self.data) > self.framing.declared_length > 0:
            extra = len(self.data) - self.framing.declared_length
            found.append(f"{extra:,} bytes after the end of the capture were ignored; were two files joined?")
        if len(failed := self.failed_sessions):
            found.append(f"the recording ended with status {status_name(int(failed['session_status_code'][0]))}")
        if self.unknown_chunks or self.unknown_records:
            found.append(
                f"skipped unknown content (chunks: {self.unknown_chunks:,}, other records: {self.unknown_records:,}); "
                "a newer IREE may have written it"
            )
        return tuple(filter(None, found))

    def _ending_warning(self) -> str:
        if self.complete:
            return ""
        declared, kept = self.framing.declared_length, f"its {len(self.headers):,} whole records were read"
        if declared > len(self.data):
            return f"the capture is incomplete: it was cut short at {len(self.data):,} of {declared:,} bytes; {kept}"
        if partial := (declared or len(self.data)) - self.framing.end:
            return f"the capture is incomplete, as after a kill: {kept}, and {partial:,} bytes of the next were not"
        if not len(self.headers):
            return "the capture is incomplete: it holds no records; did the driver refuse a --device_profiling_mode?"
        return f"the capture is incomplete, as after a kill: it has no end record; {kept}"

    def _loss_warning(self) -> str:
        lossy = np.flatnonzero(self.is_truncated)
        if not len(lossy):
            return ""
        families = [*layout.FAMILIES, "unknown records"]
        parts = []
        for rows in Groups(self.family_ids[lossy]).split(lossy):
            counts = self.headers["dropped_record_count"][rows].tolist()
            # A lossy chunk with a count of 0 lost an unknown number.
            amount = f"{sum(counts):,}" if all(counts) else f"over {sum(counts):,}" if any(counts) else "some"
            parts.append(f"{amount} {families[self.family_ids[rows[0]]].replace('_', ' ')}")
        return (
            f"IREE dropped records while recording ({', '.join(parts)}), so counts and totals are too low; "
            "record with --device_profiling_flush_interval_ms=1 to lose fewer"
        )

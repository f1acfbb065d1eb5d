"""The header of every record in the file."""

from collections.abc import Iterator

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture import text as tx
from tilegauge.capture.bundle import Bundle
from tilegauge.capture.columns import Table, labels, objects
from tilegauge.capture.query import Query
from tilegauge.capture.reports import fields, sections
from tilegauge.capture.rows import Block
from tilegauge.core.units import format_bytes, plural


def header_table(bundle: Bundle) -> Table:
    table = {name: bundle.headers[name] for name in bundle.headers.dtype.names or ()}
    return table | {
        "index": np.arange(len(bundle.headers)),
        "record_type": labels(bundle.record_types, layout.RECORD_TYPES),
        "session_status": labels(table["session_status_code"], layout.STATUSES, "UNKNOWN_STATUS"),
        **bundle.header_strings(slice(None)),
    }


def rows(bundle: Bundle, _: Query) -> Iterator[Block]:
    major, minor = bundle.framing.version
    header = {"type": "file", "magic": layout.MAGIC.decode(), "version_major": major, "version_minor": minor}
    yield header | {"header_length": bundle.framing.header_length, "flags": 0} | fields.warnings(bundle)
    names = """index record_type record_type_value record_length payload_length content_type name session_id stream_id
        event_id executable_id command_buffer_id physical_device_ordinal queue_ordinal chunk_flags session_status_code
        session_status dropped_record_count"""
    yield fields.row("record", header_table(bundle), names)


def text(bundle: Bundle, _: Query) -> Iterator[str]:
    table = header_table(bundle)
    version = ".".join(map(str, bundle.framing.version))
    yield sections.heading(bundle, f"format {version}, {plural(len(bundle.headers), 'record')}")
    remarks = np.where(bundle.record_types == layout.SESSION_END, table["session_status"], objects([""]))
    for at in np.flatnonzero(bundle.is_truncated):
        remarks[at] = f"dropped {table['dropped_record_count'][at] or 'some'}"
    columns: tx.Columns = {
        "index": (table["index"], str),
        "offset": (bundle.framing.offsets, str),
        "type": (table["record_type"], tx.name),
        "payload": (table["payload_length"], format_bytes),
        "session": (table["session_id"], str),
        "device": (table["physical_device_ordinal"], tx.ordinal),
        "queue": (table["queue_ordinal"], tx.ordinal),
        "stream": (table["stream_id"], str),
        "name": (table["name"], tx.name),
        "content": (objects(name.removeprefix(layout.CONTENT_PREFIX) for name in table["content_type"]), tx.name),
        "status": (remarks, tx.name),
    }
    yield from tx.table("Records", columns)

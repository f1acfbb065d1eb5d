"""A report on a capture as CSV, whose lines are made as they are written."""

from collections.abc import Mapping
from importlib import import_module
from itertools import chain

import numpy as np

from tilegauge.capture.bundle import Bundle
from tilegauge.capture.dispatches import select
from tilegauge.capture.kernel_rows import kernel_rows, timed_spans
from tilegauge.capture.query import Query
from tilegauge.capture.rows import Batch, Fields, holds_lists, lines, tables_of
from tilegauge.capture.tables import dispatch_times
from tilegauge.report.csv_file import Sheet, cell_text


def _is_nested(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 1 or holds_lists(value)
    return isinstance(value, list | dict)


def add_report(sheet: Sheet, verb: str, bundle: Bundle, query: Query, tags: Mapping[str, str]) -> None:
    """Adds a row for each kernel for `explain` and `dispatch` as a whole, and otherwise the rows of the JSONL."""
    if verb in ("explain", "dispatch") and not query.each_event and query.id < 0:
        sheet.add(kernel_rows(timed_spans(list(map(dispatch_times, select(bundle, query))), query)), tags)
        return
    blocks = list(import_module(f"tilegauge.capture.reports.{verb}").rows(bundle, query))
    found = [item for block in blocks for _, fields in tables_of(block) for item in fields.items()]
    nested = {key for key, value in found if _is_nested(value)}
    keys, labels = sheet.keys_for(dict.fromkeys(key for key, _ in found if key not in nested), tags)

    def cell(value: object) -> str:
        text = cell_text(value)
        return text and sheet.joined([text])

    def line_format(batch: Batch, fields: Fields) -> str:
        values = {**fields, **labels}
        return sheet.delimiter.join(batch.format(values.get(key or "")) for key in keys) + sheet.line_end

    sheet.more = chain.from_iterable(lines(block, cell, line_format) for block in blocks)

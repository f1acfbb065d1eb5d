"""Columns to lines of JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilegauge.capture.columns import Array

_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 2**24


class Decimals(NamedTuple):
    """A column of floats with another number of decimals than three."""

    values: Array
    places: int


def _dumps(value: Any) -> str:
    import json  # not at the top, since text reports would pay for it

    return json.dumps(value, separators=(",", ":"))


def _arrays(fields: Mapping[str, Any]) -> Iterator[Array]:
    for value in fields.values():
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, Decimals):
            yield value.values
        elif isinstance(value, Mapping):
            yield from _arrays(value)


def _encoded(values: list[Any]) -> list[str]:
    if isinstance(values[0], list):
        return [_dumps(value) for value in values]
    once = {value: _dumps(value) for value in set(values)}
    return [once[value] for value in values]


def _template(value: Any, rows: Array | slice, arguments: list[list[Any]]) -> str:
    """A %-format for the value in one row. The columns that it consumes are appended to `arguments`."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f'"{key}":{_template(item, rows, arguments)}' for key, item in value.items()) + "}"
    column, places = value if isinstance(value, Decimals) else (value, 3)
    if not isinstance(column, np.ndarray):
        return _dumps(value).replace("%", "%%")
    if column.ndim == 2:
        return "[" + ",".join(_template(part, rows, arguments) for part in column.T) + "]"
    column = column[rows]
    if column.dtype.kind in "Ob":
        arguments.append(_encoded(column.tolist()))
        return "%s"
    form = f"%.{places}f" if column.dtype.kind == "f" else "%d"
    if (column == column[0]).all():  # most fields are, and formatting them once is what makes exports fast
        return form % column[0].item()  # type: ignore[no-any-return]
    arguments.append(column.tolist())
    return form


def _render(fields: Mapping[str, Any], rows: slice, size: int) -> list[str]:
    arguments: list[list[Any]] = []
    template = _template(fields, rows, arguments) + "\n"
    return [template % row for row in zip(*arguments, strict=True)] if arguments else [template % ()] * size


def _batch_rows(columns: list[Array]) -> int:
    """Few enough that one very long name, repeated in each row, cannot fill the memory."""
    texts = (column for column in columns if column.dtype == object and len(column) and not isinstance(column[0], list))
    longest = max((len(text) for column in texts for text in set(column.tolist()) if isinstance(text, str)), default=0)
    return max(1, min(_BATCH_ROWS, _BATCH_CHARACTERS // (longest + 1)))


def lines(fields: Mapping[str, Any]) -> Iterator[str]:
    """A line for each row. A field is a column, a constant, or an object of fields. Constants alone make one row."""
    columns = list(_arrays(fields))
    rows, step = len(columns[0]) if columns else 1, _batch_rows(columns)
    for low in range(0, rows, step):
        yield "".join(_render(fields, slice(low, low + step), min(step, rows - low)))


def merged_lines(*tables: tuple[Array, Mapping[str, Any]]) -> Iterator[str]:
    """The lines of several tables in the order of their rising positions. At a tie, the earlier table goes first."""
    tables = tuple(table for table in tables if len(table[0]))
    if not tables:
        return
    sources = np.repeat(np.arange(len(tables), dtype=np.int8), [len(positions) for positions, _ in tables])
    sources = sources[np.argsort(np.concatenate([positions for positions, _ in tables]), kind="stable")]
    step = min(_batch_rows(list(_arrays(fields))) for _, fields in tables)
    done = [0] * len(tables)
    for low, high in pairwise([*range(0, len(sources), step), len(sources)]):
        batch = sources[low:high]
        rendered = {}
        for source, size in enumerate(np.bincount(batch).tolist()):
            if size:
                rendered[source] = iter(_render(tables[source][1], slice(done[source], done[source] + size), size))
                done[source] += size
        yield "".join([next(rendered[source]) for source in batch.tolist()])

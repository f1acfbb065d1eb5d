"""A report's rows, held as columns, and their lines of JSON or CSV. No more than a batch of lines exists at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilegauge.capture.columns import Array

_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 2**24

Fields: TypeAlias = dict[str, Any]  # each a column, a constant, or an object of fields; constants alone make one row


class Decimals(NamedTuple):
    """A column of floats with another number of decimals than three."""

    values: Array
    places: int


class Interleaved(NamedTuple):
    """The rows of several tables, in the order of their rising positions. At a tie, the earlier table goes first."""

    tables: Sequence[tuple[Array, Fields]]


Block: TypeAlias = Fields | Interleaved


class Batch:
    """Some rows of a table, as a %-format for their lines and the columns that it consumes."""

    def __init__(self, rows: slice, encode: Callable[[Any], str]) -> None:
        self._rows, self._encode = rows, encode
        self.arguments: list[list[Any]] = []

    def format(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f'"{key}":{self.format(item)}' for key, item in value.items()) + "}"
        column, places = value if isinstance(value, Decimals) else (value, 3)
        if not isinstance(column, np.ndarray):
            return self._encode(value).replace("%", "%%")
        if column.ndim == 2:
            return "[" + ",".join(map(self.format, column.T)) + "]"
        column = column[self._rows]
        if column.dtype.kind in "Ob":
            values = column.tolist()
            encode = self._encode if holds_lists(column) else {one: self._encode(one) for one in set(values)}.get
            self.arguments.append(list(map(encode, values)))
            return "%s"
        form = f"%.{places}f" if column.dtype.kind == "f" else "%d"
        if (column == column[0]).all():  # most fields are, and formatting them once is what makes exports fast
            return str(form % column[0].item())
        self.arguments.append(column.tolist())
        return form


def holds_lists(column: Array) -> bool:
    return len(column) > 0 and isinstance(column[0], list)


def _columns(fields: Mapping[str, Any]) -> Iterator[Array]:
    for value in fields.values():
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, Decimals):
            yield value.values
        elif isinstance(value, Mapping):
            yield from _columns(value)


def tables_of(block: Block) -> list[tuple[Array, Fields]]:
    """Returns a block's tables that have rows, with the positions of the rows."""
    if isinstance(block, Interleaved):
        return [table for table in block.tables if len(table[0])]
    return tables_of(Interleaved([(np.arange(next(map(len, _columns(block)), 1)), block)]))


def _batch_rows(fields: Fields) -> int:
    """Few enough that one very long name, repeated in each row, cannot fill the memory."""
    texts = (column for column in _columns(fields) if column.dtype == object and not holds_lists(column))
    longest = max((len(text) for column in texts for text in set(column.tolist()) if isinstance(text, str)), default=0)
    return max(1, min(_BATCH_ROWS, _BATCH_CHARACTERS // (longest + 1)))


def lines(block: Block, encode: Callable[[Any], str], line_format: Callable[[Batch, Fields], str]) -> Iterator[str]:
    """Yields the rows, many lines at a time. `encode` spells one value, and `line_format` gives a line's %-format."""
    if not (tables := tables_of(block)):
        return
    sources = np.repeat(np.arange(len(tables), dtype=np.int8), [len(positions) for positions, _ in tables])
    sources = sources[np.argsort(np.concatenate([positions for positions, _ in tables]), kind="stable")]
    step, done = min(_batch_rows(fields) for _, fields in tables), [0] * len(tables)
    for low in range(0, len(sources), step):
        rendered = {}
        for source, size in enumerate(np.bincount(sources[low : low + step]).tolist()):
            if size:
                batch = Batch(slice(done[source], done[source] + size), encode)
                template = line_format(batch, tables[source][1])
                rows = zip(*batch.arguments, strict=True) if batch.arguments else [()] * size
                rendered[source] = map(template.__mod__, rows)
                done[source] += size
        yield "".join([next(rendered[source]) for source in sources[low : low + step].tolist()])


def json_lines(blocks: Iterable[Block]) -> Iterator[str]:
    import json  # not at the top, since text reports would pay for it

    encode = json.JSONEncoder(separators=(",", ":")).encode
    for block in blocks:
        yield from lines(block, encode, lambda batch, fields: batch.format(fields) + "\n")

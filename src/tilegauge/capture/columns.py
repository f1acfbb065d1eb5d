"""Tables as dictionaries of NumPy columns: selecting, grouping and joining them.

`np.unique`, `np.isin` and `np.percentile` are avoided in this package: they import `numpy.ma`, which takes longer
than most reports do.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tilegauge.core.errors import TilegaugeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Table: TypeAlias = dict[str, Array]

_LARGEST_TOTAL = 2.0**62  # leaves room for signed arithmetic on totals


def row_count(table: Mapping[str, Array]) -> int:
    return len(next(iter(table.values())))


def take(table: Mapping[str, Array], rows: Array | slice) -> Table:
    if not isinstance(rows, slice) and rows.dtype == bool:
        rows = slice(None) if rows.all() else np.flatnonzero(rows)
    return {name: column[rows] for name, column in table.items()}


def pick(table: Mapping[str, Any], names: str) -> dict[str, Any]:
    """The columns in `names`, in that order. `new=old` renames one."""
    return {name.partition("=")[0]: table[name.rpartition("=")[2]] for name in names.split()}


def as_dicts(table: Mapping[str, Array]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    return [dict(zip(table, row, strict=True)) for row in rows]


def concatenate(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def objects(values: Iterable[Any]) -> Array:
    return np.fromiter(values, dtype=object)


def count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def has_flag(table: Mapping[str, Array], flag: int) -> Array:
    found: Array = table["flags"] & flag != 0
    return found


def labels(values: Array, names: Mapping[int, str], default: str = "unknown") -> Array:
    """The name of each enumerated value."""
    known = np.array(sorted(names))
    at = np.searchsorted(known, values).clip(max=len(known) - 1)
    return objects([*(names[value] for value in known.tolist()), default])[np.where(known[at] == values, at, -1)]


def at_or(column: Array, rows: Array, default: Any = 0) -> Array:
    """`column[rows]`, with `default` where a row is -1."""
    result = np.full((len(rows), *column.shape[1:]), default, dtype=column.dtype)
    result[rows >= 0] = column[rows[rows >= 0]]
    return result


def ratio(numerator: Array, denominator: Array | float) -> Array:
    """The quotient, or 0 where the denominator is."""
    quotient: Array = np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator != 0)
    return quotient


def ramps(counts: Array) -> Array:
    """Returns the numbers from 0 to count - 1 for each count, one after another."""
    counts = counts.astype(np.int64)
    steps: Array = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return steps


def check_total(values: Array) -> None:
    """Refuses integers whose sum would wrap around. No real capture has 146 years or 4 EiB of anything."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and len(values):
        bound = max(int(values.max()), -int(values.min())) * len(values)
        if bound >= _LARGEST_TOTAL and np.abs(values.astype(np.float64)).sum() >= _LARGEST_TOTAL:
            raise TilegaugeError("the capture is damaged: its times or sizes add up to an impossible total")


def total(values: Array) -> int:
    check_total(values)
    return int(values.sum())


def _sort_keys(keys: Sequence[Array]) -> list[Array]:
    """Fewer and narrower keys that tell the same rows apart. NumPy sorts 16-bit integers in linear time."""
    packed: list[Array] = []
    room = 0
    for key in (key.view(np.uint8) if key.dtype == bool else key for key in keys):
        low, high = key.min(), key.max()
        if low == high:
            continue
        width = int(high) - int(low) + 1
        if width > 2**16:
            packed.insert(0, key)
        elif 0 < room * width <= 2**16:
            packed[-1] += (key - low).astype(np.uint16) * np.uint16(room)
            room *= width
        else:
            packed.append((key - low).astype(np.uint16))
            room = width
    return packed


class Groups:
    """The rows that share their integer keys. Results list the groups in order of first appearance."""

    def __init__(self, *keys: Array) -> None:
        rows = len(keys[0])
        packed = _sort_keys(keys) if rows else []
        # `order` lists the rows group by group, keeping their order within a group; `starts` indexes it.
        self.order: Array = np.lexsort(packed) if packed else np.arange(rows)
        is_start = np.zeros(rows, dtype=bool)
        is_start[:1] = True
        for key in packed:
            ordered = key[self.order]
            is_start[1:] |= ordered[1:] != ordered[:-1]
        self.starts: Array = np.flatnonzero(is_start)
        self.lengths: Array = np.diff(self.starts, append=rows)
        self._rank = np.argsort(self.order[self.starts])
        self.sizes: Array = self.lengths[self._rank]
        self.first: Array = self.order[self.starts][self._rank]
        self.last: Array = self.order[self.starts + self.lengths - 1][self._rank]

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def ids(self) -> Array:
        """The group of each row."""
        return self.restore(np.repeat(np.argsort(self._rank), self.lengths))

    def restore(self, ordered: Array) -> Array:
        """Puts values that are listed group by group back into the order of the rows."""
        values = np.empty_like(ordered)
        values[self.order] = ordered
        return values

    def split(self, values: Array) -> list[Array]:
        ordered = values[self.order]
        bounds = zip(self.starts[self._rank].tolist(), self.sizes.tolist(), strict=True)
        return [ordered[start : start + size] for start, size in bounds]

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        reduced: Array = operation.reduceat(values[self.order], self.starts)[self._rank]
        return reduced

    def sum(self, values: Array, where: Array | None = None) -> Array:
        if where is not None and not where.all():
            values = np.where(where, values, 0)
        check_total(values)
        return self.reduce(np.add, values)

    def max(self, values: Array, where: Array | None = None) -> Array:
        """The largest value in each group, or 0 where none is chosen."""
        return self._extreme(np.maximum, np.minimum, values, where)

    def min(self, values: Array, where: Array | None = None) -> Array:
        return self._extreme(np.minimum, np.maximum, values, where)

    def _extreme(self, wanted: np.ufunc, opposite: np.ufunc, values: Array, where: Array | None) -> Array:
        if where is None or where.all():
            return self.reduce(wanted, values)
        found = self.reduce(wanted, np.where(where, values, opposite.reduce(values)))
        return np.where(self.reduce(np.logical_or, where), found, 0)

    def first_where(self, mask: Array) -> Array:
        """The first row of each group that the mask chooses, or -1."""
        return self.min(np.arange(1, len(mask) + 1), mask) - 1

    def last_where(self, mask: Array) -> Array:
        return self.max(np.arange(1, len(mask) + 1), mask) - 1

    def latest(self, mask: Array) -> Array:
        """For each row, the latest chosen row of its group up to and including itself, or -1."""
        at = np.maximum.accumulate(np.where(mask[self.order], np.arange(len(mask)), -1))
        return self.restore(np.where(at >= np.repeat(self.starts, self.lengths), self.order[at], -1))

    def previous(self, values: Array) -> Array:
        """For each row, the value in the row before it in its group, or 0."""
        shifted = np.roll(values[self.order], 1)
        shifted[self.starts] = 0
        return self.restore(shifted)

    def running_sum(self, values: Array) -> Array:
        check_total(values)
        ordered = values[self.order]
        sums = np.cumsum(ordered)
        return self.restore(sums - np.repeat((sums - ordered)[self.starts], self.lengths))


def group_by(table: Mapping[str, Array], keys: str) -> tuple[Groups, Table]:
    """The groups, and a table of their keys."""
    columns = pick(table, keys)
    groups = Groups(*columns.values())
    return groups, take(columns, groups.first)


def distinct(table: Table, keys: str) -> Table:
    """The first row for each key."""
    return take(table, group_by(table, keys)[0].first)


def lookup(table: Mapping[str, Array], other: Mapping[str, Array], keys: str) -> Array:
    """For each row of `table`, the first row of `other` with the same keys, or -1."""
    known = len(other[keys.split()[0]])
    groups = Groups(*(np.concatenate([other[key], table[key].astype(other[key].dtype)]) for key in keys.split()))
    rows = groups.first[groups.ids[known:]]
    return np.where(rows < known, rows, -1)

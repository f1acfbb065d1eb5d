"""Reads the typed records of one family, column by column, out of the chunks that hold them."""

from __future__ import annotations

import mmap
import struct
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.columns import Array, Table, ramps
from tilegauge.capture.framing import damaged, gather, unaligned
from tilegauge.core.errors import TilegaugeError

_LENGTH = struct.Struct("<I")
_BLOCK_BYTES = 2**20  # small enough to stay in the cache while one column after another is read from it


class _Block(NamedTuple):
    """At each of `starts`, `run` records that lie `stride` bytes apart."""

    starts: Array
    run: int
    stride: int
    lengths: Array | int | None  # the record lengths that were assumed, where they have not been read yet


class Records:
    """Only the columns that are asked for are copied out of the file, and each only once."""

    def __init__(self, path: str, data: mmap.mmap, family: str, chunks: Array, starts: Array, sizes: Array) -> None:
        self.chunks = chunks  # indices among the file's records
        self._path, self._data, self._family = path, data, family
        self._starts, self._sizes = starts, sizes
        self._dtype = layout.family_dtype(family)
        self._columns: Table = {}
        self._checked = False
        self._counts, self._blocks = self._guess() or self._walk()

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def counts(self) -> Array:
        """The number of records in each chunk."""
        self.columns("")
        return self._counts

    @property
    def names(self) -> str:
        return " ".join(name for name in self._dtype.names or () if name not in ("_", "record_length"))

    def columns(self, names: str) -> Table:
        wanted = names.split()
        missing = [name for name in wanted if name not in self._columns]
        if (missing or not self._checked) and not self._load(missing):
            self._counts, self._blocks = self._walk()
            self._load(missing)
        return {name: self._columns[name] for name in wanted}

    def at(self, name: str, rows: Array) -> Array:
        """One field of a few records, without reading it from all the others."""
        self.columns("")
        ends = np.cumsum([len(block.starts) * block.run for block in self._blocks])
        offsets = []
        for row, number in zip(rows.tolist(), np.searchsorted(ends, rows, "right").tolist(), strict=True):
            block = self._blocks[number]
            start, step = divmod(row - ends[number], block.run)  # counted from the end of the block
            offsets.append(block.starts[start] + step * block.stride)
        return gather(self._data, self._dtype, np.array(offsets, dtype=np.int64))[name]

    def first_of_each_chunk(self, name: str) -> Array:
        return gather(self._data, self._dtype, self._starts[self._sizes > 0])[name]

    def tail_starts(self) -> Array:
        """Where each record's tail begins in the file, once the lengths of its parts are known to add up."""
        parts = layout.TAILS[self._family]
        table = self.columns(" ".join(["record_length", *parts]))
        starts = np.concatenate([self._starts[:0], *(block.starts for block in self._blocks)])
        stored = table["record_length"].astype(np.int64)
        if self._family == "executable_traces":  # its data fills the chunk, and is not counted in its length
            stored = np.where(stored == self._dtype.itemsize, self._sizes[self._sizes > 0], -1)
        needed = sum(table[name].clip(max=len(self._data)).astype(np.int64) * size for name, size in parts.items())
        wrong = stored != needed + self._dtype.itemsize
        if wrong.any():
            raise self._impossible(starts[wrong.argmax()])
        tails: Array = starts + self._dtype.itemsize
        return tails

    def _impossible(self, offset: int) -> TilegaugeError:
        what = self._family.replace("_", " ")
        return damaged(self._path, f"one of its {what}, at byte {offset}, has an impossible length")

    def _guess(self) -> tuple[Array, list[_Block]] | None:
        """Assumes that a chunk's records are all as long as its first. `_load` checks that in passing."""
        filled = self._sizes > 0
        starts, sizes = self._starts[filled], self._sizes[filled]
        if self._family in layout.TAILS or not len(starts) or sizes.min() < self._dtype.itemsize:
            return None
        strides = unaligned(self._data, "<u4")[starts].astype(np.int64)
        if strides.min() < self._dtype.itemsize or (sizes % strides).any():
            return None
        runs = sizes // strides
        blocks = []
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BLOCK_BYTES)) + 1
        for low, high in pairwise([0, *cuts.tolist(), len(starts)]):
            start, run, stride = starts[low:high], runs[low:high], strides[low:high]
            if (run == run[0]).all() and (stride == stride[0]).all():
                blocks.append(_Block(start, int(run[0]), int(stride[0]), int(stride[0])))
            else:
                lengths = np.repeat(stride, run)
                blocks.append(_Block(np.repeat(start, run) + ramps(run) * lengths, 1, 0, lengths[:, None]))
        counts = np.zeros(len(filled), dtype=np.int64)
        counts[filled] = runs
        return counts, blocks

    def _walk(self) -> tuple[Array, list[_Block]]:
        offsets: list[int] = []
        counts = []
        smallest, alone = self._dtype.itemsize, self._family == "executable_traces"
        for at, end in zip(self._starts.tolist(), (self._starts + self._sizes).tolist(), strict=True):
            before = len(offsets)
            while at < end:
                length = _LENGTH.unpack_from(self._data, at)[0] if end - at >= smallest else 0
                if not smallest <= length <= end - at:
                    raise self._impossible(at)
                offsets.append(at)
                at = end if alone else at + length
            counts.append(len(offsets) - before)
        return np.array(counts, dtype=np.int64), [_Block(np.array(offsets), 1, 0, None)] if offsets else []

    def _read(self, block: _Block, name: str) -> Array:
        field, offset = self._dtype.fields[name][:2]  # type: ignore[index]
        places = len(self._data) - (block.run - 1) * block.stride - self._dtype.itemsize + 1
        kind = np.dtype(f"V{field.itemsize}") if field.shape else field
        view = np.ndarray((places, block.run), kind, self._data, offset, (1, block.stride))
        values: Array = view[block.starts]
        return values.view(field.base) if field.shape else values

    def _load(self, names: list[str]) -> bool:
        """Reads more columns. False if the assumed record lengths prove wrong."""
        rows = int(self._counts.sum())
        columns = {name: np.empty(rows, self._dtype[name]) for name in names}
        at = 0
        for block in self._blocks:
            unchecked = not self._checked and block.lengths is not None
            if unchecked and (self._read(block, "record_length") != block.lengths).any():
                return False
            end = at + len(block.starts) * block.run
            for name, column in columns.items():
                column[at:end] = self._read(block, name).reshape(-1, *column.shape[1:])
            at = end
        self._columns |= columns
        self._checked = True
        return True

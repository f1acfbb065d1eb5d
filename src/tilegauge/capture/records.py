"""Reads the typed records of one family, column by column, out of the chunks that hold them."""

import mmap
import struct
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.columns import Array, Table, ramps, take
from tilegauge.capture.framing import damaged, gather, unaligned
from tilegauge.core.errors import TilegaugeError

_LENGTH = struct.Struct("<I")
_BLOCK_BYTES = 2**20  # small enough to stay in the cache while one column after another is read from it
_LONGEST_RUN_BYTES = 2**30  # a run is copied as one NumPy element, whose size is limited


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
        missing = [name for name in dict.fromkeys(wanted) if name not in self._columns]
        if missing or not self._checked:
            self._columns |= self._load(missing)[1]
        return {name: self._columns[name] for name in wanted}

    def of_type(self, type_value: int, names: str) -> tuple[Array, Table]:
        """The positions of the records of one type, and their columns. These are not kept."""
        return self._load(names.split(), type_value)

    def at(self, rows: Array) -> Array:
        """A few whole records, without reading all the others."""
        self.columns("")
        ends = np.cumsum([len(block.starts) * block.run for block in self._blocks])
        offsets = []
        for row, number in zip(rows.tolist(), np.searchsorted(ends, rows, "right").tolist(), strict=True):
            block = self._blocks[number]
            start, step = divmod(row - ends[number], block.run)  # counted from the end of the block
            offsets.append(block.starts[start] + step * block.stride)
        return gather(self._data, self._dtype, np.array(offsets, dtype=np.int64))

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
            if (run == run[0]).all() and (stride == stride[0]).all() and sizes[low] < _LONGEST_RUN_BYTES:
                blocks.append(_Block(start, int(run[0]), int(stride[0]), int(stride[0])))
            else:
                lengths = np.repeat(stride, run)
                blocks.append(_Block(np.repeat(start, run) + ramps(run) * lengths, 1, self._dtype.itemsize, lengths))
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
        return np.array(counts, dtype=np.int64), [_Block(np.array(offsets), 1, smallest, None)] if offsets else []

    def _copy(self, block: _Block) -> Array:
        """The block's records. Whole runs copy at the speed of memory, which single fields do not."""
        runs = unaligned(self._data, f"V{block.run * block.stride}")[block.starts]
        return np.ndarray(len(runs) * block.run, self._dtype, runs, strides=(block.stride,))

    def _lengths(self, block: _Block) -> Array:
        places = len(self._data) - block.run * block.stride + 1
        return np.ndarray((places, block.run), "<u4", self._data, strides=(1, block.stride))[block.starts].ravel()

    def _allocate(self, names: list[str], rows: int) -> Table:
        """In one piece, which the system can back with huge pages. Page faults cost more here than the copying."""
        sizes = [-(-rows * self._dtype[name].itemsize // 8) * 8 for name in names]
        memory = np.empty(sum(sizes), dtype=np.uint8)
        offsets = accumulate(sizes, initial=0)
        return {name: np.ndarray(rows, self._dtype[name], memory, at) for name, at in zip(names, offsets, strict=False)}

    def _load(self, names: list[str], only_type: int | None = None) -> tuple[Array, Table]:
        """Columns of all records, or of those of one type; and in that case, which records these are."""
        columns = self._allocate(names, int(self._counts.sum()))
        chosen, filled = [np.zeros(0, dtype=bool)], 0
        for block in self._blocks:
            records = self._copy(block) if names else None
            if not self._checked and block.lengths is not None:
                lengths = self._lengths(block) if records is None else records["record_length"]
                if (lengths != block.lengths).any():
                    self._counts, self._blocks = self._walk()
                    return self._load(names, only_type)
            if records is None:
                continue
            if only_type is not None:
                chosen.append(records["type_value"] == only_type)
                records = records.view(f"V{records.itemsize}")[chosen[-1]].view(self._dtype)
            for name, column in columns.items():
                column[filled : filled + len(records)] = records[name]
            filled += len(records)
        self._checked = True
        return np.flatnonzero(np.concatenate(chosen)), take(columns, slice(filled))

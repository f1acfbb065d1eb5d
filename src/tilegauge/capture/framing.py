"""Maps a capture and finds its records: the file header, the chain of record headers, and where it ends."""

import mmap
import os
import stat
import struct
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilegauge.capture import layout
from tilegauge.capture.columns import Array
from tilegauge.capture.layout import FILE_HEADER_BYTES, RECORD_HEADER_BYTES
from tilegauge.core.errors import TilegaugeError

_LENGTH = struct.Struct("<Q")
_LARGEST_FILE_BYTES = 2**44  # a longer length is damage, not a capture that was cut short
_SCOUT_SPACING_BYTES = 2**18
_FEWEST_SCOUTS = 32  # with fewer, a step in NumPy costs more than the same steps in Python


class Framing(NamedTuple):
    data: mmap.mmap
    version: tuple[int, int]
    header_length: int
    declared_length: int  # 0 until the writer has ended cleanly
    offsets: Array
    headers: Array
    end: int  # of the last whole record


def damaged(path: str, reason: str) -> TilegaugeError:
    return TilegaugeError(f"{path} is damaged: {reason}; record it again")


def unaligned(data: mmap.mmap, dtype: Any) -> Array:
    """A view whose element i is the value that starts at byte i. Nothing in a capture is aligned."""
    dtype = np.dtype(dtype)
    return np.ndarray((max(len(data) - dtype.itemsize + 1, 0),), dtype, data, strides=(1,))


def gather(data: mmap.mmap, dtype: np.dtype[Any], offsets: Array) -> Array:
    """The structures at `offsets`. Copying them as plain bytes is several times as fast as field by field."""
    return unaligned(data, f"V{dtype.itemsize}")[offsets].view(dtype)


def _map(path: str) -> mmap.mmap:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise TilegaugeError(f"{path} is not a regular file; give the path of an .ireeprof capture")
        if status.st_size == 0:
            raise TilegaugeError(f"{path} is empty; the run ended before it wrote any of the capture")
        with open(path, "rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise TilegaugeError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _scout(data: mmap.mmap, begin: int, end: int) -> dict[int, tuple[Array, int]]:
    """Walks many stretches of the file in step, each from what looks like a record header.

    Returns, for each such guess, the offsets passed and where the walk stopped. A wrong guess does no harm:
    the caller uses a stretch only if the true chain of records arrives at its start.
    """
    marker = layout.CONTENT_PREFIX.encode()
    places = range(begin + RECORD_HEADER_BYTES, end, _SCOUT_SPACING_BYTES)
    found = (data.find(marker, place, min(place + _SCOUT_SPACING_BYTES, end)) for place in places)
    starts = np.array([at - RECORD_HEADER_BYTES for at in found if at >= 0], dtype=np.int64)
    if len(starts) < _FEWEST_SCOUTS:
        return {}
    lengths, limits, stops = unaligned(data, "<i8"), np.append(starts[1:], end), starts.copy()
    passed = []
    active = np.arange(len(starts))
    while len(active) >= _FEWEST_SCOUTS:
        here = stops[active]
        step = lengths[here.clip(max=len(lengths) - 1)]
        fits = (step >= RECORD_HEADER_BYTES) & (step <= limits[active] - here)
        active = active[fits]
        passed.append(here[fits])
        stops[active] += step[fits]
    offsets = np.sort(np.concatenate(passed))
    stretches = (offsets[low:high] for low, high in pairwise([*np.searchsorted(offsets, starts).tolist(), None]))
    return {
        start: (stretch, stop)
        for start, stretch, stop in zip(starts.tolist(), stretches, stops.tolist(), strict=True)
        if stop > start
    }


def _walk(data: mmap.mmap, at: int, end: int) -> tuple[Array, int]:
    """The offsets of the records that fit before `end`, and where the last of them ends."""
    scouted = _scout(data, at, end)
    stretches, stepped = [], []
    while at + RECORD_HEADER_BYTES <= end:
        if at in scouted:
            stretch, at = scouted[at]
            stretches.append(stretch)
            continue
        (length,) = _LENGTH.unpack_from(data, at)
        if not RECORD_HEADER_BYTES <= length <= end - at:
            break
        stepped.append(at)
        at += length
    return np.sort(np.concatenate([*stretches, np.array(stepped, dtype=np.int64)]), kind="stable"), at


def _check_headers(path: str, offsets: Array, headers: Array) -> None:
    length, payload, own = headers["record_length"], headers["payload_length"], headers["header_length"]
    parts = payload + own + headers["content_type_length"] + headers["name_length"]
    wrong = (own < RECORD_HEADER_BYTES) | (payload > length) | (parts != length)
    if wrong.any():
        raise damaged(path, f"the record at byte {offsets[wrong.argmax()]} has an impossible length")
    if headers["flags"].any():
        at = offsets[(headers["flags"] != 0).argmax()]
        raise damaged(path, f"the record at byte {at} has flags that format version 1 does not define")


def _check_break(path: str, data: mmap.mmap, at: int, declared_length: int) -> None:
    """Accepts what follows the last whole record only if an interrupted write or copy can explain it."""
    impossible = damaged(path, f"the record at byte {at} has an impossible length")
    if 0 < declared_length <= len(data):
        raise impossible
    # A file system may pad an interrupted write with zeros.
    if at + RECORD_HEADER_BYTES > len(data) or not np.frombuffer(data, np.uint8)[at:].any():
        return
    offsets = np.array([at])
    header = gather(data, layout.struct_dtype(layout.RECORD_HEADER), offsets)
    _check_headers(path, offsets, header)
    if at + int(header["record_length"][0]) > (declared_length or _LARGEST_FILE_BYTES):
        raise impossible


def read_framing(path: str) -> Framing:
    data = _map(path)
    if not layout.MAGIC.startswith(data[:4]):
        raise TilegaugeError(f"{path} is not an .ireeprof capture; record one with --device_profiling_output=FILE")
    if len(data) < FILE_HEADER_BYTES:
        raise damaged(path, "it ends inside its file header")
    major, minor, header_length, flags, declared_length = struct.unpack_from("<HHIIQ", data, 4)
    if major != layout.VERSION_MAJOR or flags:
        what = f"format version {major}.{minor}" + (f" with flags {flags:#x}" if flags else "")
        raise TilegaugeError(
            f"{path} has {what}, and this tilegauge reads version {layout.VERSION_MAJOR}; "
            "upgrade tilegauge, or use the iree-profile of the release that wrote it"
        )
    end = min(declared_length or len(data), len(data))
    if not FILE_HEADER_BYTES <= header_length <= end or declared_length > _LARGEST_FILE_BYTES:
        raise damaged(path, "its file header holds an impossible length")
    offsets, stop = _walk(data, header_length, end)
    headers = gather(data, layout.struct_dtype(layout.RECORD_HEADER), offsets)
    _check_headers(path, offsets, headers)
    if stop < end:
        _check_break(path, data, stop, declared_length)
    return Framing(data, (major, minor), header_length, declared_length, offsets, headers, stop)

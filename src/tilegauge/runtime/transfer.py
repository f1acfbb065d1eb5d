"""Puts files in another machine's file store, and sends only the chunks that it lacks."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tilegauge.core.digest import content_digest

_ALIGNMENT = 64  # of the weights in a module, so a cut falls on the same bytes wherever they have moved
_CUT_BITS = 12  # one place in 4,096: chunks of about 256 KiB
_SHORTEST_BYTES, _LONGEST_BYTES = 16 << 10, 4 << 20
_MESSAGE_BYTES = 16 << 20


def stored_name(path: Path) -> str:
    return content_digest(path) + path.suffix


def _cuts(data: bytes | mmap.mmap) -> list[int]:
    """Returns where chunks end. The content decides, so that what is inserted before a chunk does not change it."""
    words = np.frombuffer(data, np.uint64, len(data) // 8)[:: _ALIGNMENT // 8]
    marked = np.flatnonzero((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _CUT_BITS) == 1) * _ALIGNMENT
    cuts = [0]
    for place in [*marked.tolist(), len(data)]:
        cuts += range(cuts[-1] + _LONGEST_BYTES, place, _LONGEST_BYTES)
        if place - cuts[-1] >= _SHORTEST_BYTES or (place == len(data) > cuts[-1]):
            cuts.append(place)
    return cuts


def send(paths: Sequence[Path], ask: Callable[..., Any]) -> None:
    """`ask` calls a method of the file store by its name. Each file is then there under its `stored_name`."""
    names = {stored_name(path): path for path in paths}
    for name in ask("missing", names=list(names)):
        with names[name].open("rb") as stream:
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if names[name].stat().st_size else b""
        spans = list(pairwise(_cuts(data)))
        hashes = [hashlib.sha256(data[start:end]).hexdigest()[:32] for start, end in spans]
        lacking, chunks = set(ask("begin", name=name, chunks=hashes)), []
        for chunk, (start, end) in zip(hashes, spans, strict=True):
            chunks.append((chunk, data[start:end] if chunk in lacking else b""))
            if sum(len(content) for _, content in chunks) > _MESSAGE_BYTES:
                ask("append", name=name, chunks=chunks, last=False)
                chunks = []
        ask("append", name=name, chunks=chunks, last=True)

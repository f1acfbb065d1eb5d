"""The files and folders that a build names, beside its source. What they hold is part of what the build is."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from mmap import ACCESS_READ, mmap
from pathlib import Path

from tilegauge.core.digest import content_digest, digest
from tilegauge.core.flags import expanded

_SEPARATORS = re.compile(r"""[=,;:@{}() "']""")
_MOST_PIECES = 12  # of one path, between such characters
_WRITING = re.compile(r"--[\w-]*(dump|print|export|splat|output|keep|remarks|statistics)")


def _spans(flag: str) -> Iterator[tuple[int, int]]:
    """Yields where a flag names something that exists, as in `--flag=scope=w.irpa,b.irpa`. Longer spans come first."""
    cuts = [found.start() for found in _SEPARATORS.finditer(flag)] + [len(flag)]
    for first, last in sorted(combinations(range(len(cuts)), 2), key=lambda pair: pair[0] - pair[1]):
        if last - first <= _MOST_PIECES and os.path.exists(flag[cuts[first] + 1 : cuts[last]]):
            yield cuts[first] + 1, cuts[last]


def _state(path: Path) -> object:
    if not path.is_dir():
        return content_digest(path) if path.is_file() else None
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]


def named_files_digest(flags: Sequence[str]) -> str:
    """A flag that has the compiler write files makes a build this run's own, since a cached one would write none."""
    flags = expanded(flags)
    if any(map(_WRITING.match, flags)):
        return os.urandom(8).hex()
    return digest([_state(Path(flag[start:end])) for flag in flags for start, end in _spans(flag)])


@lru_cache(maxsize=64)
def linked_objects(source: Path, content: str) -> list[Path]:
    """Returns the files that the text's `hal.executable.object`s name. `content` is its digest."""
    with source.open("rb") as stream:
        if not source.stat().st_size or mmap(stream.fileno(), 0, access=ACCESS_READ).find(b"executable.object") < 0:
            return []
        lines = (line for line in stream if b"executable.object" in line or line.lstrip().startswith(b"path"))
        names = [os.fsdecode(name) for line in lines for name in re.findall(rb'path = "([^"\0]+)"', line)]
    return [Path(name) for name in names if os.path.isfile(name)]


def with_absolute_paths(flag: str) -> str:
    """Returns the flag as it must be for a compiler that runs in another folder."""
    paths: list[tuple[int, int]] = []
    for start, end in _spans(flag):
        # A value such as `host` is no path, even where a folder has that name.
        is_path = re.search(r"[./]", flag[start:end]) or re.match(r"--[\w-]*(path|dir|file)", flag)
        if is_path and all(end <= first or last <= start for first, last in paths):
            paths.append((start, end))
    for start, end in sorted(paths, reverse=True):
        flag = flag[:start] + os.path.abspath(flag[start:end]) + flag[end:]
    return flag

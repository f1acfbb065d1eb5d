"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.units import format_bytes

RESULT_FILE = "result.json"  # in a folder that `tune` wrote
FORMATS = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}  # of result files


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content replaces `path` once the block ends without an error."""
    with explained(f"cannot write {path}"):
        if path.exists() and not path.is_file():
            # A pipe or a device, such as /dev/stdout, cannot be renamed over.
            with path.open("wb") as stream:
                yield stream
            return
        target = path.resolve()
        partial = target.with_name(f".{os.urandom(6).hex()}.partial")
        try:
            with partial.open("xb") as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def copy_whole(source: Path, path: Path) -> None:
    with replacing(path) as stream, source.open("rb") as original:
        shutil.copyfileobj(original, stream)


def copy_files(source: Path, folder: Path) -> None:
    """Copies a folder's files over any of the same names, and leaves alone whatever else the user keeps there."""
    for file in sorted(source.iterdir()):
        copy_whole(file, make_folder(folder) / file.name)


def make_folder(path: Path) -> Path:
    with explained(f"cannot create the folder {path}"):
        path.mkdir(parents=True, exist_ok=True)
    return path


def remove_folder(path: Path) -> None:
    """Removes as much of a folder as can be removed."""
    try:
        shutil.rmtree(path, ignore_errors=True)
    except OSError as error:
        # Interrupted just after it has closed a folder, Python 3.11's rmtree closes it again, and reports only that.
        raise error.__context__ or error from None


def read_whole(path: Path, limit_bytes: int | None = None) -> bytes:
    with explained(f"cannot read {path}"), path.open("rb") as stream:
        if limit_bytes is None:
            return stream.read()
        # A pipe or a device has no size to look at first.
        too_large = os.fstat(stream.fileno()).st_size > limit_bytes
        data = b"" if too_large else stream.read(-1 if path.is_file() else limit_bytes + 1)
    if too_large or len(data) > limit_bytes:
        raise TilegaugeError(f"{path} is larger than the {format_bytes(limit_bytes)} that such a file may have")
    return data

"""Reads files, and writes them whole or not at all. A failure is an error that names the file."""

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
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content replaces `path`, and keeps its mode, once the block ends without an error.

    A path that the user names goes through `core.overwrite` instead.
    """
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
                if target.exists():
                    shutil.copymode(target, partial)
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


def require_posix() -> None:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise TilegaugeError("this needs Linux, or WSL; here, `inspect`, `report` and saved `compare` work") from None


@contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Holds a lock on a file or a folder, which other processes see. Without `wait`, it raises BlockingIOError."""
    require_posix()
    import fcntl

    # Reading is enough to lock a folder, or another user's file. NFS locks a file only if it is open for writing.
    access = os.O_RDWR if path.is_file() and os.access(path, os.W_OK) else os.O_RDONLY
    descriptor = os.open(path, access | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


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


def decode(data: bytes, path: Path) -> str:
    """Returns the text without its byte order mark. `path` names the file in an error."""
    from charset_normalizer import from_bytes  # slow to import, and most runs read no text

    # A table is mostly digits and punctuation, which the default threshold takes for a wrong decoding.
    best = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10.0).best()
    if best is None:
        raise TilegaugeError(f"{path} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    return str(best)

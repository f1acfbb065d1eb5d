"""Reads files, and writes them whole or not at all. A failure is an error that names the file."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.units import format_bytes

RESULT_FILE = "result.json"  # in a folder that `tune` wrote
FORMATS = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html"}  # of result files
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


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
        partial = target.with_name(f"{_partial_prefix()}{os.getpid()}-{os.urandom(4).hex()}.partial")
        try:
            with partial.open("xb") as stream:
                if target.exists():
                    shutil.copymode(target, partial)
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _partial_prefix() -> str:
    return f".tilegauge-{platform.node()}-"


def remove_partial_files(folder: Path) -> None:
    """Removes what `replacing` has left in processes of this machine that were killed."""
    for path in folder.glob(f"{_partial_prefix()}*.partial"):
        import psutil  # slow to import, and there is seldom such a file

        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.split("-")[-2])):
                path.unlink()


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


def read_text(path: Path, limit_bytes: int | None = None) -> str:
    """Reads UTF-8, or the UTF-16 and cp1252 that spreadsheets save. A byte order mark is left out."""
    import chardet  # slow to import, and most runs read no text

    data = read_whole(path, limit_bytes)
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    with suppress(UnicodeError):
        if encoding:
            return data.decode(encoding)
    raise TilegaugeError(f"{path} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")

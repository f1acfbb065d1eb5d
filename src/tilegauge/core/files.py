"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tilegauge.core.errors import TilegaugeError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose content replaces `path` once the block ends without an error."""
    try:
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
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TilegaugeError(f"cannot write {path}: {error.strerror or error}") from error


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def copy_whole(source: Path, path: Path) -> None:
    with replacing(path) as stream, source.open("rb") as original:
        shutil.copyfileobj(original, stream)


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TilegaugeError(f"cannot create the folder {path}: {error.strerror}") from error
    return path


def read_whole(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TilegaugeError(f"cannot read {path}: {error.strerror}") from error

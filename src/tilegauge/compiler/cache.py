"""Compiled modules on disk, found by the hash of all that went into them."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from tilegauge.compiler.build import Binary
from tilegauge.compiler.eviction import SCRATCH_PREFIX
from tilegauge.core.digest import file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, remove_folder, write_whole


class BuildCache:
    """Several builds may share one module. A file's name is its hash, so damage is noticed, and compiled over."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._builds, self._modules, self._scratch = (make_folder(root / name) for name in ("builds", "modules", "tmp"))

    def new_folder(self) -> Path:
        """Makes a folder that lasts until the last run ends. A module moves from it into the cache by a rename."""
        try:
            return Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self._scratch))
        except OSError as error:
            raise TilegaugeError(f"cannot write to {self._scratch}: {error.strerror}") from error

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            remove_folder(folder)

    def find(self, key: str) -> Binary | None:
        record = self._builds / f"{key}.json"
        try:
            binary = msgspec.json.decode(record.read_bytes(), type=Binary, dec_hook=lambda _, name: self._root / name)
            if any(file_digest(path) != path.stem for path in binary.files):
                return None
            for used in (record, *binary.files):
                os.utime(used)  # eviction removes what has been unused for longest
            return binary
        except (OSError, msgspec.DecodeError):
            return None

    def record(self, key: str, binary: Binary) -> None:
        encoded = msgspec.json.encode(binary, enc_hook=lambda path: str(path.relative_to(self._root)))
        write_whole(self._builds / f"{key}.json", encoded)

    def forget(self, key: str) -> None:
        (self._builds / f"{key}.json").unlink(missing_ok=True)

    def adopt(self, file: Path) -> Path:
        """Moves a module, or the IR of a phase, into the cache, and returns its place there."""
        folder = make_folder(self._root / "phases") if file.suffix == ".mlir" else self._modules
        return file.replace(folder / f"{file_digest(file)}{file.suffix}")

    def claim(self, key: str, binary: Binary) -> Binary:
        """Notes that this process needs the module for one build. Other builds and runs may need the same module."""
        claim = make_folder(self._scratch / binary.path.stem) / f"{os.getpid()}-{key}"
        write_whole(claim, "")
        return replace(binary, claim=claim)

    def release(self, binary: Binary) -> None:
        """Gives up the binary's claim, and removes its module if that was the last claim on it."""
        if binary.claim:
            with suppress(OSError):
                binary.claim.unlink()
                binary.claim.parent.rmdir()
                binary.path.unlink()

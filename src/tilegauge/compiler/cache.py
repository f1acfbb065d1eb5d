"""Compiled modules on disk, found by the hash of all that went into them.

The cache is kept within its limit. Nothing is removed while any run is using it, nor anything that we did not name.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tilegauge.compiler.build import Binary
from tilegauge.core.digest import content_digest, file_digest
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import locked, make_folder, remove_folder, write_whole
from tilegauge.core.releases import RELEASES_FOLDER
from tilegauge.core.units import parse_bytes

LIMIT_VARIABLE = "TILEGAUGE_CACHE_LIMIT"
STORE = "trials.sqlite"
_SCRATCH_PREFIX = "run-"
_DEFAULT_LIMIT = "10G"
_MADE = ("modules", "builds", "phases", "ptx", "imports", "origins", "reproducers", "recipes", "tmp")
_FOLDERS = (*_MADE, "runtimes", "stamps", RELEASES_FOLDER)
_HASHED = r"[0-9a-f]{32}(\.vmfb|\.json|\.mlir|\.mlirbc)?"
_RELEASE = r"iree-\d[\w.]+-cpython-\d+-\w+"
_OURS = re.compile(rf"{_HASHED}|{_RELEASE}|[0-9a-f]{{12}}|{_SCRATCH_PREFIX}\w{{8}}|\.[0-9a-f]{{12}}\.partial")
_TRIMMED_TO = 0.8  # of the limit, so that the next run need not trim again


class BuildCache:
    """Binaries by their builds' keys. A file's name is its hash, so damage is noticed, and compiled over."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._builds, self._modules, self._scratch = (make_folder(root / name) for name in ("builds", "modules", "tmp"))

    def new_folder(self) -> Path:
        """Makes a folder that lasts until the last run ends. A module moves from it into the cache by a rename."""
        with explained(f"cannot write to {self._scratch}"):
            return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self._scratch))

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
            binary = msgspec.json.decode(record.read_bytes(), type=Binary, dec_hook=lambda _, name: self.root / name)
            if any(file_digest(path) != path.stem for path in binary.files):
                return None
            for used in (record, *binary.files):
                os.utime(used)  # eviction removes what has been unused for longest
            return binary
        except (OSError, msgspec.DecodeError):
            return None

    def record(self, key: str, binary: Binary) -> None:
        encoded = msgspec.json.encode(binary, enc_hook=lambda path: str(path.relative_to(self.root)))
        write_whole(self._builds / f"{key}.json", encoded)

    def ptx_path(self, key: str) -> Path:
        """Returns where a compiled Triton kernel is kept."""
        return make_folder(self.root / "ptx") / f"{key}.json"

    def forget(self, key: str) -> None:
        (self._builds / f"{key}.json").unlink(missing_ok=True)

    def adopt(self, file: Path) -> Path:
        """Moves a module, or the IR of a phase, into the cache, and returns its place there."""
        folder = make_folder(self.root / "phases") if file.suffix == ".mlir" else self._modules
        return file.replace(folder / f"{content_digest(file)}{file.suffix}")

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


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    size_bytes: int
    used: float

    @property
    def is_scrap(self) -> bool:
        """Whether it was of use only to runs that have ended."""
        return self.path.parent.name == "tmp" or self.path.suffix == ".partial"

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            with suppress(OSError):  # a kill must not leave half of a folder under its name
                remove_folder(self.path.rename(self.path.with_name(f".{os.urandom(6).hex()}.partial")))
        else:
            self.path.unlink(missing_ok=True)


def limit_bytes() -> int:
    return parse_bytes(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT, LIMIT_VARIABLE)


def entries(root: Path) -> list[CacheEntry]:
    """Returns all that we keep in the cache, with the least recently used first."""
    found = []
    for folder in _FOLDERS:
        with suppress(OSError), os.scandir(root / folder) as listing:
            for item in filter(lambda item: _OURS.fullmatch(item.name), listing):
                with suppress(OSError):  # another run may just have moved it
                    facts, path = item.stat(follow_symlinks=False), Path(item.path)
                    inner = path.rglob("*") if item.is_dir(follow_symlinks=False) else ()
                    size_bytes = sum(file.lstat().st_size for file in inner) or facts.st_size
                    found.append(CacheEntry(path, size_bytes, facts.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def _lock_file(root: Path) -> Path:
    """A file, since the lock of a folder does not reach other machines that share it."""
    path = make_folder(root).resolve() / "lock"
    path.touch()
    return path


@contextmanager
def using(root: Path) -> Iterator[None]:
    """Marks the cache as in use. The last run to end trims it."""
    limit = limit_bytes()
    with ExitStack() as stack:
        with explained(f"cannot use the cache {root}", "choose another with --cache-dir"):
            stack.enter_context(locked(_lock_file(root), shared=True))
        yield
    with suppress(OSError), locked(_lock_file(root), wait=False):
        found = entries(root)
        total = sum(entry.size_bytes for entry in found if not entry.is_scrap)
        excess = total - _TRIMMED_TO * limit if total > limit else 0
        for entry in found:
            if entry.is_scrap:
                entry.remove()
            elif excess > 0:
                excess -= entry.size_bytes
                entry.remove()


def _store_entries(root: Path) -> list[CacheEntry]:
    """Returns the trial store's files, which are never trimmed."""
    paths = [root / f"{STORE}{suffix}" for suffix in ("", "-journal", "-wal", "-shm")]
    return [CacheEntry(path, path.stat().st_size, 0) for path in paths if path.is_file()]


def sizes_by_part(root: Path) -> dict[str, list[int]]:
    """Returns the size in bytes of each entry, by the name of its folder. The store's files are under "trials"."""
    parts = defaultdict(list)
    for entry in entries(root):
        parts[entry.path.parent.name].append(entry.size_bytes)
    for entry in _store_entries(root):
        parts["trials"].append(entry.size_bytes)
    return dict(sorted(parts.items()))


def clear(root: Path, trials: bool) -> int:
    """Empties the cache, and returns the bytes that this freed."""
    with suppress(BlockingIOError), locked(_lock_file(root), wait=False):
        doomed = entries(root) + (_store_entries(root) if trials else [])
        for entry in doomed:
            entry.remove()
        return sum(entry.size_bytes for entry in doomed)
    raise TilegaugeError(f"another run is using {root}; clear it when that has ended")

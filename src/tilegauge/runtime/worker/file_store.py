"""Keeps the files that a driver sends to another machine, and runs IREE's tools beside them.

A file comes in chunks that are named by their hash, and one that is here already is not sent again: builds of one model
share most of their bytes.
"""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_LARGEST_FILES_KEPT = 6
_SLACK_BYTES = 64 << 20
_LOG_LIMIT_BYTES = 1 << 16


class FileStore:
    """A folder of the files that were sent. Each public method but `close` is a request."""

    def __init__(self, parent: str | None = None) -> None:
        self.folder = tempfile.mkdtemp(prefix="tilegauge-", dir=parent)
        self._files: dict[str, dict[str, tuple[int, int]]] = {}  # each chunk's offset and size; the oldest use first
        self._open: dict[str, dict[str, tuple[int, int]]] = {}
        self._tool: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if self._tool:
            self._tool.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return Path(self.folder, Path(name).name)

    def locate(self, names: list[str]) -> list[str]:
        return [str(self._path(name)) for name in names]

    def missing(self, names: list[str]) -> list[str]:
        """Returns the files that must be sent. Files not named go, the least recently used first, if room is short."""
        for name in names:
            if name in self._files:
                self._files[name] = self._files.pop(name)
        sizes = {name: self._path(name).stat().st_size for name in self._files}
        excess = sum(sizes.values()) - _LARGEST_FILES_KEPT * max(sizes.values(), default=0) - _SLACK_BYTES
        for name, size in sizes.items():
            if excess > 0 and name not in names:
                excess -= size
                del self._files[name]
                self._path(name).unlink()
        return [name for name in names if name not in self._files]

    def begin(self, name: str, chunks: list[str]) -> list[str]:
        """Starts a file, and returns which of its chunks must be sent."""
        self._open[name] = {}
        self._path(name).write_bytes(b"")
        return sorted(set(chunks).difference(*self._files.values()))

    def append(self, name: str, chunks: list[tuple[str, bytes]], last: bool) -> None:
        """Each chunk is its hash and its content, which is empty for one that is here."""
        with self._path(name).open("ab") as stream:
            for chunk, content in chunks:
                data = content or self._read(chunk)
                self._open[name][chunk] = stream.tell(), len(data)
                stream.write(data)
        if last:
            self._files[name] = self._open.pop(name)

    def _read(self, chunk: str) -> bytes:
        name, (offset, size) = next((name, chunks[chunk]) for name, chunks in self._files.items() if chunk in chunks)
        with self._path(name).open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    def take(self, name: str) -> bytes:
        """Removes a file that a program here wrote, and returns its content."""
        data = self._path(name).read_bytes()
        self._path(name).unlink()
        return data

    def run(self, command: list[str], files: dict[str, bytes], limit_s: float) -> tuple[int, str, dict[str, bytes]]:
        """Runs a program among the given files. Returns its status, what it printed, and the files that it added."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder, tempfile.TemporaryFile() as log:
            for name, content in files.items():
                Path(folder, Path(name).name).write_bytes(content)
            try:
                self._tool = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            except OSError as error:
                return 127, f"error: {command[0]}: {error.strerror}", {}
            with suppress(subprocess.TimeoutExpired):
                self._tool.wait(limit_s)
            self._tool.kill()
            log.seek(0)
            status, output = self._tool.wait(), log.read(_LOG_LIMIT_BYTES).decode(errors="replace")
            added = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name not in files}
            return status, output, added

"""Keeps the files that a driver sends to another machine, and runs IREE's tools beside them.

A file comes in chunks that are named by their hash, and one that is here already is not sent again: builds of one model
share most of their bytes.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

from tilegauge.runtime.worker.runtime import Reply

_LARGEST_FILES_KEPT = 6
_SLACK_BYTES = 64 << 20
_LOG_LIMIT_BYTES = 1 << 16


class FileStore:
    def __init__(self, parent: str | None = None) -> None:
        self.folder = tempfile.mkdtemp(prefix="tilegauge-", dir=parent)
        self._files: dict[str, dict[str, tuple[int, int]]] = {}  # each chunk's offset and size; the oldest use first
        self._open: dict[str, dict[str, tuple[int, int]]] = {}
        self._tool: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if self._tool:
            self._tool.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def path(self, name: str) -> str:
        return os.path.join(self.folder, os.path.basename(name))

    def missing(self, names: list[str]) -> Reply:
        """Those that are here count as used. Others go, the oldest first, if they take much room."""
        for name in names:
            if name in self._files:
                self._files[name] = self._files.pop(name)
        sizes = {name: os.path.getsize(self.path(name)) for name in self._files}
        excess = sum(sizes.values()) - _LARGEST_FILES_KEPT * max(sizes.values(), default=0) - _SLACK_BYTES
        for name, size in sizes.items():
            if excess > 0 and name not in names:
                excess -= size
                del self._files[name]
                os.unlink(self.path(name))
        return {"folder": self.folder, "names": [name for name in names if name not in self._files]}, []

    def begin(self, name: str, chunks: list[str]) -> Reply:
        """Says which chunks must be sent."""
        self._open[name] = {}
        open(self.path(name), "wb").close()
        return {"chunks": sorted(set(chunks).difference(*self._files.values()))}, []

    def append(self, *blobs: bytes, name: str, chunks: list[str], last: bool) -> Reply:
        """An empty blob stands for a chunk that is here."""
        with open(self.path(name), "ab") as stream:
            for chunk, blob in zip(chunks, blobs, strict=True):
                data = blob or self._read(chunk)
                self._open[name][chunk] = stream.tell(), len(data)
                stream.write(data)
        if last:
            self._files[name] = self._open.pop(name)
        return {}, []

    def _read(self, chunk: str) -> bytes:
        name, (offset, size) = next((name, chunks[chunk]) for name, chunks in self._files.items() if chunk in chunks)
        with open(self.path(name), "rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    def take(self, name: str) -> Reply:
        """A file that a program here wrote."""
        with open(self.path(name), "rb") as stream:
            data = stream.read()
        os.unlink(self.path(name))
        return {}, [data]

    def run(self, *blobs: bytes, command: list[str], names: list[str], limit_s: float) -> Reply:
        """Runs a program among the given files, and returns those that it adds."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder, tempfile.TemporaryFile() as log:
            for name, blob in zip(names, blobs, strict=True):
                with open(os.path.join(folder, os.path.basename(name)), "wb") as stream:
                    stream.write(blob)
            try:
                self._tool = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            except OSError as error:
                return {"status": 127, "output": f"error: {command[0]}: {error.strerror}", "names": []}, []
            with suppress(subprocess.TimeoutExpired):
                self._tool.wait(limit_s)
            self._tool.kill()
            log.seek(0)
            reply = {"status": self._tool.wait(), "output": log.read(_LOG_LIMIT_BYTES).decode(errors="replace")}
            added, data = sorted(set(os.listdir(folder)) - set(names)), []
            for name in added:
                with open(os.path.join(folder, name), "rb") as made:
                    data.append(made.read())
            return {**reply, "names": added}, data

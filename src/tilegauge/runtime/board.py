"""The files on a machine that `--python` reaches. One connection keeps them for all workers there."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole, write_whole
from tilegauge.core.machine import Machine, this_machine
from tilegauge.runtime.client import WorkerLost, WorkerProcess
from tilegauge.runtime.transfer import send

_TIMEOUT_S = 600


@dataclass(frozen=True)
class Finished:
    program: str
    status: int
    output: str


class Board:
    def __init__(self, python: Sequence[str]) -> None:
        self._python = python
        self._worker: WorkerProcess | None = None
        self._facts: dict[str, Any] = {}
        self.users = 0

    def close(self) -> None:
        if self._worker:
            self._worker.finish(5)  # it removes its files as it ends
        self._worker = None

    @property
    def facts(self) -> dict[str, Any]:
        """`remote`, the fields of its `machine`, and its `cpuinfo`."""
        if not self._facts:
            self._worker = WorkerProcess("files", 1, self._python)
            try:
                self._facts = self._worker.greeting()
            except WorkerLost as lost:
                self._worker = None
                hint = "check --python: it must start Python 3.10 or newer, with NumPy, and ask for no password"
                raise TilegaugeError(f"{shlex.join(self._python)} does not run our worker ({lost}); {hint}") from lost
        return self._facts

    def _request(
        self, op: str, blobs: Sequence[bytes], fields: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[bytearray]]:
        self._worker = self._worker or WorkerProcess("files", 1, self._python)
        try:
            return self._worker.request(op, _TIMEOUT_S + fields.get("limit_s", 0), blobs, **fields)
        except BaseException as error:
            self._worker = None
            if isinstance(error, WorkerLost):
                raise TilegaugeError(
                    f"cannot keep files on the board ({error}); check its free space and TMPDIR"
                ) from error
            raise

    def _ask(self, op: str, blobs: Sequence[bytes], fields: Mapping[str, Any]) -> dict[str, Any]:
        return self._request(op, blobs, fields)[0]

    def put(self, *paths: Path) -> list[str]:
        """Where the files then are. An interpreter on this machine reads them where they lie."""
        return send(paths, self._ask) if self.facts["remote"] else list(map(str, paths))

    def place(self, name: str) -> str:
        """A path on the board for a file that `take` will fetch."""
        return f"{self._ask('missing', (), {'names': []})['folder']}/{name}"

    def take(self, name: str, path: Path) -> None:
        write_whole(path, bytes(self._request("take", (), {"name": name})[1][0]))

    def run(self, command: Sequence[str], folder: Path, timeout_s: float) -> Finished:
        """As if in `folder`: the program sees its files, and those that it adds come back."""
        files = sorted(path for path in folder.iterdir() if path.is_file())
        fields = {"command": list(command), "names": [path.name for path in files], "limit_s": timeout_s}
        reply, blobs = self._request("run", list(map(read_whole, files)), fields)
        for name, blob in zip(reply["names"], blobs, strict=True):
            write_whole(folder / Path(name).name, bytes(blob))
        return Finished(command[0], reply["status"], reply["output"])


_OPEN: dict[tuple[str, ...], Board] = {}


@contextmanager
def connected(python: Sequence[str]) -> Iterator[Board]:
    """Connects when first used, and lasts until the outermost block ends."""
    board = _OPEN.setdefault(tuple(python), Board(python))
    board.users += 1
    try:
        yield board
    finally:
        board.users -= 1
        if not board.users:
            _OPEN.pop(tuple(python)).close()


def is_remote(python: Sequence[str] | None) -> bool:
    if not python:
        return False
    with connected(python) as board:
        return bool(board.facts["remote"])


def machine_of(python: Sequence[str] | None) -> Machine:
    """The one on which that interpreter runs."""
    if not python:
        return this_machine()
    with connected(python) as board:
        return Machine(**board.facts["machine"])

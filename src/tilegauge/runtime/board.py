"""The machine on which `--python` runs: this one, or a board. One connection keeps the files of all workers there."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tilegauge.compiler.process import run
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole, write_whole
from tilegauge.core.machine import Machine, this_machine
from tilegauge.runtime.client import SETUP_TIMEOUT_S, WorkerLost, WorkerProcess
from tilegauge.runtime.transfer import send, stored_name


class Board:
    """The machine of an interpreter. If that is this one, or `python` is None, files are read where they lie."""

    def __init__(self, python: Sequence[str] | None) -> None:
        self._python = python
        self._worker: WorkerProcess | None = None
        self.users = 0

    def close(self) -> None:
        if self._worker:
            self._worker.finish(5)  # it removes its files as it ends

    @cached_property
    def facts(self) -> dict[str, Any]:
        """`remote`, the fields of its `machine`, and for a remote one its `cpuinfo`."""
        if not self._python:
            return {"remote": False, "machine": vars(this_machine())}
        self._worker = WorkerProcess("files", self._python)
        try:
            return self._worker.greeting()
        except WorkerLost as lost:
            hint = "check --python: it must start Python 3.10 or newer, with NumPy, and ask for no password"
            raise TilegaugeError(f"{shlex.join(self._python)} does not run our worker ({lost}); {hint}") from lost

    @property
    def is_remote(self) -> bool:
        return bool(self._python and self.facts["remote"])

    def ask(self, op: str, **arguments: Any) -> Any:
        """Calls a method of the board's FileStore."""
        if not self._worker or self._worker.is_closed:
            self._worker = WorkerProcess("files", self._python)
        try:
            return self._worker.request(op, SETUP_TIMEOUT_S + arguments.get("limit_s", 0), **arguments)
        except WorkerLost as lost:
            raise TilegaugeError(f"cannot keep files on the board ({lost}); check its free space and TMPDIR") from lost

    def put(self, *paths: Path) -> list[str]:
        """Returns where the files then are."""
        if not self.is_remote:
            return [str(path.absolute()) for path in paths]  # programs run in other folders
        send(paths, self.ask)
        return list(self.ask("locate", names=list(map(stored_name, paths))))

    def run(self, command: Sequence[str], folder: Path, timeout_s: float) -> tuple[int, str]:
        """Runs a program as if in `folder`, where the files that it adds end up. Returns its status and its output."""
        if not self.is_remote:
            child = run(command, timeout_s, folder)
            return child.status, child.output
        files = {path.name: read_whole(path) for path in folder.iterdir() if path.is_file()}
        status, output, added = self.ask("run", command=list(command), files=files, limit_s=timeout_s)
        for name, content in added.items():
            write_whole(folder / Path(name).name, content)
        return status, output


_OPEN: dict[tuple[str, ...], Board] = {}


@contextmanager
def connected(python: Sequence[str] | None) -> Iterator[Board]:
    """Connects when first used, and lasts until the outermost block ends."""
    if not python:
        yield Board(None)
        return
    board = _OPEN.setdefault(tuple(python), Board(python))
    board.users += 1
    try:
        yield board
    finally:
        board.users -= 1
        if not board.users:
            _OPEN.pop(tuple(python)).close()


def is_remote(python: Sequence[str] | None) -> bool:
    with connected(python) as board:
        return board.is_remote


def machine_of(python: Sequence[str] | None) -> Machine:
    """Describes the machine on which that interpreter runs."""
    with connected(python) as board:
        return Machine(**board.facts["machine"])

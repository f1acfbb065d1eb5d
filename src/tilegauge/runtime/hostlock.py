"""Keeps compiling and timing apart among all tilegauge processes on this host."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from tilegauge.core.files import locked


def _lock_file(name: str) -> Path:
    # Not under TMPDIR, which differs between users and between CI jobs on one host.
    usual = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get("TILEGAUGE_LOCK_DIR") or usual, f"tilegauge-{name}.lock")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
        path.chmod(0o444)
    return path


@contextmanager
def _cpu_lock(shared: bool) -> Iterator[None]:
    # Whoever waits holds the gate, so the present holder cannot take the CPU again ahead of it.
    with ExitStack() as held:
        with locked(_lock_file("gate")):
            held.enter_context(locked(_lock_file("cpu"), shared))
        yield


def busy() -> AbstractContextManager[None]:
    """Shares the host with other work that loads the CPU, and keeps timing out."""
    return _cpu_lock(shared=True)


@contextmanager
def on_card() -> Iterator[None]:
    """Takes the GPU, for a check or for timing. Compiles go on meanwhile."""
    with busy(), locked(_lock_file("card")):
        yield


def alone() -> AbstractContextManager[None]:
    """Takes the whole host, for timing."""
    return _cpu_lock(shared=False)

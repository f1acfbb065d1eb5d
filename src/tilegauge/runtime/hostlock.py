"""Keeps compiling and timing apart among all tilegauge processes on this host."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    # Not under TMPDIR, which differs between users and between CI jobs on one host.
    usual = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get("TILEGAUGE_LOCK_DIR") or usual, f"tilegauge-{name}.lock")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
        path.chmod(0o444)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # reading is enough to lock another user's file
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _turn(mode: int) -> Iterator[None]:
    # Whoever waits holds the gate, so the present holder cannot take the CPU again ahead of it.
    with ExitStack() as held:
        with _locked("gate", fcntl.LOCK_EX):
            held.enter_context(_locked("cpu", mode))
        yield


def busy() -> AbstractContextManager[None]:
    """Shares the host with other work that loads the CPU, and keeps timing out."""
    return _turn(fcntl.LOCK_SH)


def alone() -> AbstractContextManager[None]:
    """Takes the whole host, for timing."""
    return _turn(fcntl.LOCK_EX)

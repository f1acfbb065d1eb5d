"""Child processes that end on time, and never outlive us."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tilegauge.core.errors import TilegaugeError

_LOG_LIMIT_BYTES = 1 << 16  # IREE can print megabytes of IR after the line that matters
_POLL_S = 0.005


def start(command: Sequence[str], log: IO[bytes], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a program that prints to `log`. Its own session keeps the terminal's Ctrl-C for us to handle."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    return subprocess.Popen(command, start_new_session=True, **{**streams, **options})


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Ends a process that was started in its own session, with its children."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def describe_exit(status: int) -> str:
    if status < 0:
        with suppress(ValueError):
            return f"died on {signal.Signals(-status).name}"
    return f"exited with status {status}"


class Child:
    """A running program with a time limit."""

    def __init__(
        self,
        command: Sequence[str],
        timeout_s: float,
        cwd: Path | None = None,
        log: Path | None = None,
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        """Once it has ended, `output` has the start of what it printed. The file `log` gets all of it."""
        self._log: IO[bytes] = log.open("w+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
        self._started = time.monotonic()
        self.ended: futures.Future[Child] = futures.Future()
        self.elapsed_s = 0.0
        self.program = command[0]
        self.timeout_s = timeout_s
        self.timed_out = False
        self.status, self.output = 0, ""
        try:
            self._process = start(command, self._log, cwd=cwd, stdin=stdin)
        except OSError as error:
            self._log.close()
            raise TilegaugeError(f"cannot run {command[0]}: {error.strerror}") from error
        self.pid = self._process.pid
        import resource  # Windows has none

        if hasattr(resource, "prlimit"):
            # If we are killed outright, a compiler that spins still ends.
            limit_s = int(timeout_s * (os.cpu_count() or 1)) + 5
            with suppress(OSError, ValueError):
                resource.prlimit(self.pid, resource.RLIMIT_CPU, (limit_s, limit_s))
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        timer = threading.Timer(min(self.timeout_s, threading.TIMEOUT_MAX), self._time_out)
        timer.start()
        self.status = self._process.wait()
        timer.cancel()
        self.elapsed_s = time.monotonic() - self._started
        try:
            with self._log:
                self._log.seek(0)
                self.output = self._log.read(_LOG_LIMIT_BYTES).decode(errors="replace")
        finally:
            self.ended.set_result(self)

    def _time_out(self) -> None:
        self.timed_out = True
        kill_group(self._process)

    def send(self, text: str) -> None:
        """Gives a program whose `stdin` is a pipe all of its input."""
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stream:
            stream.write(text.encode())

    def wait(self, on_poll: Callable[[], object] | None = None) -> Child:
        """Waits for the end, and calls `on_poll` every few milliseconds until then. Ctrl-C ends the program."""
        try:
            while not futures.wait([self.ended], _POLL_S if on_poll else None).done and on_poll:
                on_poll()
        finally:
            self.stop()
        return self

    def stop(self) -> None:
        kill_group(self._process)
        self.ended.result()
        if self._process.stdin:
            self._process.stdin.close()


def run(command: Sequence[str], timeout_s: float, cwd: Path | None = None) -> Child:
    return Child(command, timeout_s, cwd).wait()

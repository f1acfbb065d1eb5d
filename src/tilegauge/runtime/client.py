"""One worker process, and the conversation with it."""

import json
import os
import re
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.compiler.process import describe_exit, kill_group
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime import bootstrap
from tilegauge.runtime.worker.serve import decode, encode

SETUP_TIMEOUT_S = 600
_CHUNK_BYTES = 1 << 20
_GREETING_S = 60
_SSH_FAILED = 255
_WRONG_CPU = "; was it compiled for another CPU?"


class WorkerLost(Exception):
    """The worker died, hung or reported an error. It has been ended."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


class WorkerProcess:
    def __init__(self, job: str, python: Sequence[str] | None, **options: object) -> None:
        """`job` is `files`, or `calls` with its `options`. `python` starts an interpreter other than ours."""
        threads = str(options.get("threads", 1))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # OpenBLAS' threads stay awake between calls in a row, yet sleep a few milliseconds after the last.
        blas = {"OPENBLAS_NUM_THREADS": threads, "OPENBLAS_THREAD_TIMEOUT": "24", "MKL_NUM_THREADS": threads}
        try:
            self._process = subprocess.Popen(
                [*python, *bootstrap.ARGUMENTS] if python else bootstrap.own_command(job, options),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                # A safe path keeps the user's working folder off the module path.
                env={**os.environ, **blas, **bootstrap.NEARBY, "PYTHONSAFEPATH": "1"},
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise TilegaugeError(f"cannot run {error.filename}: {error.strerror}; check --python") from error
        assert self._process.stdin and self._process.stdout
        self._to, self._from = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._to, False)
        self._unread = bytearray()
        self._deadline = self._timeout_s = 0.0
        self._first_line = bootstrap.first_line(job, options, blas) if python else b""
        self._facts: dict[str, Any] = {}

    def greeting(self) -> dict[str, Any]:
        """What another interpreter says of its machine. Whatever a login prints before that is passed over."""
        if self._first_line:
            with self._exchange(_GREETING_S):
                self._write(self._first_line)
                while not (line := self._line()).startswith(bootstrap.GREETING):
                    continue
            self._first_line, self._facts = b"", json.loads(line.removeprefix(bootstrap.GREETING))
        return self._facts

    def _line(self) -> bytearray:
        while (end := self._unread.find(b"\n")) < 0:
            self._fill()
        return self._take(end + 1)

    @property
    def is_closed(self) -> bool:
        return self._log.closed

    def close(self) -> None:
        kill_group(self._process)
        for stream in (self._process.stdin, self._process.stdout, self._log):
            if stream:
                stream.close()

    def finish(self, timeout_s: float) -> None:
        """Lets it exit by itself, so that its libraries write out what they hold."""
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        self.close()

    def request(self, op: str, timeout_s: float = SETUP_TIMEOUT_S, /, **arguments: Any) -> Any:
        """Calls the job's method of that name, and returns its result."""
        self.greeting()
        with self._exchange(timeout_s):
            for data in encode({"op": op, **arguments}):
                self._write(data)
            line = self._line()
            try:
                reply = decode(line, self._take)
            except ValueError:
                raise WorkerLost(Failure("crashed", f"the worker said {bytes(line[:80])!r}")) from None
            if "error" in reply:
                raise WorkerLost(Failure("crashed", one_line(reply["error"])))
            return reply["result"]

    @contextmanager
    def _exchange(self, timeout_s: float) -> Iterator[None]:
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        try:
            yield
        except BaseException:
            # After Ctrl-C too: half a message would be left in the pipe.
            self.close()
            raise

    def _wait(self, descriptor: int, event: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(descriptor, event)
            if not selector.select(max(0.0, self._deadline - time.monotonic())):
                raise WorkerLost(Failure("timed_out", f"a call did not return in {self._timeout_s:.3g} s"))

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._to, rest[:_CHUNK_BYTES]) :]
            except BlockingIOError:
                self._wait(self._to, selectors.EVENT_WRITE)
            except BrokenPipeError:
                raise self._death() from None

    def _fill(self) -> None:
        self._wait(self._from, selectors.EVENT_READ)
        if not (data := os.read(self._from, _CHUNK_BYTES)):
            raise self._death()
        self._unread += data

    def _take(self, size: int) -> bytearray:
        while len(self._unread) < size:
            self._fill()
        taken, self._unread = self._unread, self._unread[size:]
        del taken[size:]
        return taken

    def _death(self) -> WorkerLost:
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").replace(">>> ", "")
        last_words = log.strip().rpartition("\n")[2]
        if self._facts.get("remote"):
            # ssh ends the same way whether the program or the connection died, so the worker says when it crashes.
            if fault := re.search(r"Fatal Python error: (.*)", log):
                hint = _WRONG_CPU if fault[1].startswith("Illegal") else ""
                return WorkerLost(Failure("crashed", f"the worker died ({fault[1].strip().lower()}){hint}"))
            if status < 0 or status == _SSH_FAILED:
                cause = one_line(last_words) or "it was cut, or the board ran out of memory"
                # This says nothing of what was running there, so it is no WorkerLost.
                raise TilegaugeError(
                    f"lost the connection ({cause}); what was finished is kept, and the same command carries on"
                )
        detail = f": {one_line(last_words)}" if last_words and (status > 0 or status == -signal.SIGABRT) else ""
        if status == -signal.SIGILL:
            detail = _WRONG_CPU
        return WorkerLost(Failure("crashed", f"the worker {describe_exit(status)}{detail}"))


def one_line(message: str) -> str:
    # IREE's errors start with a source location, and end with a stack trace.
    line = re.sub(r"^.*?\S+\.cc?:\d+: ", "", message.strip().partition("\n")[0])
    return line.partition("; while ")[0][:200]

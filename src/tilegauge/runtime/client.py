"""One worker process, and the conversation with it."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.compiler.process import describe_exit, kill_group, start
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime import bootstrap
from tilegauge.runtime.worker.runtime import refusal_reason
from tilegauge.runtime.worker.serve import decode, encode

RESUMES = "what was finished is kept, and the same command carries on"
SETUP_TIMEOUT_S = 600
_LONGEST_TIMEOUT_S = 2e6  # that a socket takes
_GREETING_S = 60
_SSH_FAILED = 255
_WRONG_CPU = "; was it compiled for another CPU?"


class WorkerLost(Exception):
    """The worker died, hung or reported an error. It has been ended, unless this is a `Refused`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


class Refused(WorkerLost):
    """A module's guard, or a framework, did not take a call's inputs. The worker keeps all that it has loaded."""

    def __init__(self, message: str) -> None:
        super().__init__(Failure("refused", refusal_reason(message)))


class WorkerProcess:
    def __init__(self, job: str, python: Sequence[str] | None, unset: Sequence[str] = (), **options: object) -> None:
        """`job` is `files`, or `calls` with its `options`. `python` starts an interpreter other than ours.

        It gets our environment, without the variables in `unset`.
        """
        threads = str(options.get("threads", 1))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # OpenBLAS' threads stay awake between calls in a row, yet sleep a few milliseconds after the last.
        blas = {"OPENBLAS_NUM_THREADS": threads, "OPENBLAS_THREAD_TIMEOUT": "24", "MKL_NUM_THREADS": threads}
        # Unlike pipes, a socket reads and writes with a timeout.
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        theirs.setblocking(True)
        command = [*python, *bootstrap.ARGUMENTS] if python else bootstrap.own_command(job, options)
        # A safe path keeps the user's working folder off the module path.
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        env, end = {**inherited, **blas, **bootstrap.NEARBY, "PYTHONSAFEPATH": "1"}, theirs.fileno()
        try:
            self._process = start(command, self._log, stdin=end, stdout=end, env=env)
        except OSError as error:
            self._close_streams()
            raise TilegaugeError(f"cannot run {error.filename}: {error.strerror}; check --python") from error
        finally:
            theirs.close()
        self._first_line = bootstrap.first_line(job, options, blas) if python else b""
        self._facts: dict[str, Any] = {}

    def greeting(self) -> dict[str, Any]:
        """Returns what another interpreter says of its machine. Whatever a login prints first is passed over."""
        if self._first_line:
            deadline = time.monotonic() + _GREETING_S
            with self._exchange(_GREETING_S):
                self._socket.sendall(self._first_line)
                while not (line := self._read()).startswith(bootstrap.GREETING):
                    if time.monotonic() > deadline:
                        raise TimeoutError
            self._first_line, self._facts = b"", json.loads(line.removeprefix(bootstrap.GREETING))
        return self._facts

    @property
    def is_closed(self) -> bool:
        return self._log.closed

    def close(self) -> None:
        kill_group(self._process)
        self._close_streams()

    def _close_streams(self) -> None:
        for stream in (self._replies, self._socket, self._log):
            stream.close()

    def finish(self, timeout_s: float) -> None:
        """Lets it exit by itself, so that its libraries write out what they hold."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._socket.shutdown(socket.SHUT_WR)
            self._process.wait(timeout_s)
        self.close()

    def request(self, op: str, timeout_s: float = SETUP_TIMEOUT_S, /, **arguments: Any) -> Any:
        """Calls the job's method of that name, and returns its result."""
        self.greeting()
        with self._exchange(timeout_s):
            for data in encode({"op": op, **arguments}):
                self._socket.sendall(data)
            line = self._read()
            try:
                reply = decode(line, self._read)
            except ValueError:
                raise WorkerLost(Failure("crashed", f"the worker said {line[:80]!r}")) from None
            if "error" in reply:
                raise WorkerLost(Failure("crashed", one_line(reply["error"])))
        if "refusal" in reply:
            raise Refused(reply["refusal"])
        return reply["result"]

    @contextmanager
    def _exchange(self, timeout_s: float) -> Iterator[None]:
        """Ends the worker on any fault, and after Ctrl-C too: half a message would be left between us."""
        with ExitStack() as on_fault:
            on_fault.callback(self.close)
            self._socket.settimeout(min(timeout_s, _LONGEST_TIMEOUT_S))
            try:
                yield
            except TimeoutError:
                raise WorkerLost(Failure("timed_out", f"a call did not return in {timeout_s:.3g} s")) from None
            except (ConnectionError, EOFError):
                raise self._death() from None
            on_fault.pop_all()

    def _read(self, size: int | None = None) -> bytes:
        """Returns so many bytes, or by default one line."""
        data = self._replies.readline() if size is None else self._replies.read(size)
        is_whole = data.endswith(b"\n") if size is None else len(data) == size
        if not is_whole:
            raise EOFError
        return data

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
                raise TilegaugeError(f"lost the connection ({cause}); {RESUMES}")
        detail = f": {one_line(last_words)}" if last_words and (status > 0 or status == -signal.SIGABRT) else ""
        if status == -signal.SIGILL:
            detail = _WRONG_CPU
        return WorkerLost(Failure("crashed", f"the worker {describe_exit(status)}{detail}"))


def one_line(message: str) -> str:
    # IREE's errors start with a source location, and end with a stack trace.
    line = re.sub(r"^.*?\S+\.cc?:\d+: ", "", message.strip().partition("\n")[0])
    return line.partition("; while ")[0][:200]

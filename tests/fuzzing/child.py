"""A long-lived process for calls that may crash or hang."""

import multiprocessing
import os
import signal
import traceback
from contextlib import suppress


class Crashed(Exception):
    """The process died during a call."""


class Hung(Exception):
    """A call ran past its time limit."""


class Child:
    """Runs functions in another process, which starts at the first call and again after a crash or a hang."""

    def __init__(self, timeout_s):
        self.timeout_s, self._process, self._pipe = timeout_s, None, None

    def call(self, function, *arguments):
        if not self._process:
            self._start()
        self._pipe.send((function, arguments))
        if not self._pipe.poll(self.timeout_s):
            self.stop()
            raise Hung(f"no answer in {self.timeout_s} s")
        try:
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            self.stop()
            raise Crashed(signal.Signals(-status).name if status < 0 else f"exit status {status}") from None
        if error:
            raise RuntimeError(f"{function.__name__} failed in its process:\n{error}")
        return result

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        self._process = process
        theirs.close()

    def stop(self):
        if process := self._process:
            self._process = None
            process.kill()
            process.join()
            self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _serve(pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = function(*arguments), None
            except Exception:
                reply = None, traceback.format_exc()
            pipe.send(reply)
    os._exit(0)  # an ordinary exit would wait for this process's own children, which wait for it

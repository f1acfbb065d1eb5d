"""The worker's end of the conversation."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

from tilegauge.runtime.worker.calls import Worker
from tilegauge.runtime.worker.file_store import FileStore

JOBS: dict[str, Callable[[], object]] = {"calls": Worker, "files": FileStore}

GRACE_S = 3.0  # for an orderly exit, in which Torq writes its trace


def send(stream: IO[bytes], header: dict[str, Any], blobs: Sequence[bytes] = ()) -> None:
    stream.write(json.dumps({**header, "sizes": [len(blob) for blob in blobs]}).encode() + b"\n")
    for blob in blobs:
        stream.write(blob)
    stream.flush()


def end_with_connection(clean_up: Callable[[], None]) -> None:
    """On another machine we are no child of the driver, and a kernel that hangs would never see its input close."""
    closed = select.poll()
    closed.register(0, getattr(select, "POLLRDHUP", 0))  # a hang-up is reported unasked
    closed.poll()
    time.sleep(GRACE_S)
    clean_up()
    os._exit(1)


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def serve(job: str, remote: bool = False) -> None:
    worker = JOBS[job]()
    clean_up = getattr(worker, "close", lambda: None)
    if isinstance(worker, Worker):  # a file store must live to remove its files
        end_with_parent()
    if remote:
        faulthandler.enable()
        threading.Thread(target=end_with_connection, args=[clean_up], daemon=True).start()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    gc.disable()  # a collection would land in some sample
    try:
        while line := requests.readline():
            request = json.loads(line)
            blobs = [requests.read(size) for size in request.pop("sizes")]
            try:
                send(replies, *getattr(worker, request.pop("op"))(*blobs, **request))
                del blobs
            except Exception as error:
                send(replies, {"error": f"{error}" or type(error).__name__})
                break
    finally:
        clean_up()

"""The worker's end of the conversation."""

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
from collections.abc import Callable
from typing import Any

from tilegauge.runtime.worker.calls import Worker
from tilegauge.runtime.worker.file_store import FileStore
from tilegauge.runtime.worker.runtime import Refusal

_GRACE_S = 3.0  # for an orderly exit, in which Torq writes its trace
_BLOB = "/bytes"


def encode(message: dict[str, Any]) -> list[bytes]:
    """Returns one line of JSON, and then the message's byte strings. The line holds only the length of each."""
    blobs = []

    def set_aside(blob: bytes) -> dict[str, int]:
        blobs.append(blob)
        return {_BLOB: len(blob)}

    line = json.dumps(message, default=set_aside).encode() + b"\n"
    return [line, *blobs]


def decode(line: bytes, read: Callable[[int], object]) -> Any:
    """Returns the message that starts with `line`. `read` takes so many of the bytes that follow it."""
    return json.loads(line, object_hook=lambda item: read(item[_BLOB]) if _BLOB in item else item)


def end_with_connection(clean_up: Callable[[], None]) -> None:
    """On another machine we are no child of the driver, and a kernel that hangs would never see its input close."""
    closed = select.poll()
    closed.register(0, getattr(select, "POLLRDHUP", 0))  # a hang-up is reported unasked
    closed.poll()
    time.sleep(_GRACE_S)
    clean_up()
    os._exit(1)


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def serve(job: str, options: dict[str, Any], remote: bool = False) -> None:
    worker = Worker(**options) if job == "calls" else FileStore()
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
            request = decode(line, requests.read)
            try:
                reply = {"result": getattr(worker, request.pop("op"))(**request)}
            except Refusal as refusal:
                reply = {"refusal": f"{refusal}"}
            except Exception as error:
                reply = {"error": f"{error}" or type(error).__name__}
            replies.writelines(encode(reply))
            replies.flush()
            if "error" in reply:
                break
            del request, reply  # their arrays would count as the model's memory
    finally:
        clean_up()

import socket
import time
from pathlib import Path

from kernels.conftest import wrap_compiler  # noqa: F401


def free_port():
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        return endpoint.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def essentials(rows):
    return [(row["name"], row["config"], row["status"], row["flops"], bool(row["median_ns"])) for row in rows]

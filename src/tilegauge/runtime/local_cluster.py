"""A Dask scheduler and one worker, on loopback, that end with us.

They are Dask's own programs. `LocalCluster` would start its processes by running the user's script again.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.process import kill_group
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime.worker.serve import end_with_parent

# With no host named, Dask finds its own address by way of a public one, and serves HTTP on every interface.
LOOPBACK = ("--host=127.0.0.1", "--protocol=tcp", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
QUIET = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}  # its sampling thread would disturb timing
_START_S = 60


@contextmanager
def local_cluster(compile_jobs: int) -> Iterator[str]:
    """Gives the scheduler's address."""
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        log, address_file = Path(scratch, "log"), Path(scratch, "scheduler.json")

        def start(program: str, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
            with log.open("ab") as stream:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=stream,
                    stderr=stream,
                    env={**os.environ, **QUIET, "DASK_TEMPORARY_DIRECTORY": scratch},
                    start_new_session=True,
                    preexec_fn=end_with_parent,
                )
            stack.callback(kill_group, process)
            return process

        scheduler = start("scheduler", ["--port=0", f"--scheduler-file={address_file}"])
        resources = f"--resources=compile={compile_jobs},device=1"
        threads = f"--nthreads={compile_jobs + 1}"
        start("worker", [f"--scheduler-file={address_file}", "--name=local", resources, threads, "--memory-limit=0"])
        address, deadline = None, time.monotonic() + _START_S
        while not address:
            if scheduler.poll() is not None or time.monotonic() > deadline:
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
                raise TilegaugeError(f"the local cluster did not start ({last_words})")
            time.sleep(0.05)
            with suppress(OSError, ValueError):
                address = json.loads(address_file.read_bytes())["address"]
        yield address

"""How a sweep scales from one Dask worker to two, each held to one core, and what the driver spends on a candidate."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tables import Table

import tilegauge
from tilegauge.compiler.process import kill_group
from tilegauge.runtime.cluster import LOOPBACK, QUIET

PROBLEMS = [tilegauge.Matmul(m=m, n=512, k=128) for m in (192, 224, 256, 288)]
CONFIGS = 16
ROUNDS = 3


@contextmanager
def cluster(cores):
    """Gives the address, and the scheduler's process."""
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        port = endpoint.getsockname()[1]
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")

        def start(*arguments, core=None):
            command = [*["taskset", "-c", str(core)] * (core is not None), sys.executable, "-m", "dask", *arguments]
            stream = stack.enter_context(log.open("a"))
            process = subprocess.Popen(
                [*command, *LOOPBACK], stderr=stream, env=os.environ | QUIET, start_new_session=True
            )
            stack.callback(kill_group, process)
            return process

        scheduler, address = start("scheduler", f"--port={port}"), f"tcp://127.0.0.1:{port}"
        for core in cores:
            start("worker", address, "--resources=compile=1,device=1", "--nthreads=2", core=core)
        while log.read_text().count("Registered to") < len(cores):
            time.sleep(0.1)
        yield address, scheduler


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def sweep(address, scheduler, compile_only, problems=PROBLEMS, configs=CONFIGS):
    """From a cold cache: the wall time, and the CPU time of the driver and of the scheduler, each for one candidate."""
    with tempfile.TemporaryDirectory() as cache:
        before = time.monotonic(), time.process_time(), cpu_s(scheduler)
        result = tilegauge.bench(problems, configs=configs, compile_only=compile_only, cluster=address, cache_dir=cache)
        after = time.monotonic(), time.process_time(), cpu_s(scheduler)
    assert not result.failed
    return [(end - start) / len(result.results) for start, end in zip(before, after, strict=True)]


def rows():
    cores = sorted(os.sched_getaffinity(0))[:2]
    with cluster(cores[:1]) as one, cluster(cores) as two:
        for each in (one, two):
            sweep(*each, False, PROBLEMS[:2], 1)  # the workers import their libraries
        pairs = [[sweep(*each, compile_only=True)[0] for each in (one, two)] for _ in range(ROUNDS)]
        (alone_s, driver_s, scheduler_s), (both_s, _, _) = (sweep(*each, compile_only=False) for each in (one, two))
    low, middle, high = sorted(single / double for single, double in pairs)
    yield [
        "Compiling only, two workers against one, in three rounds",
        f"{middle:.2f} times as fast ({low:.2f} to {high:.2f})",
    ]
    yield [
        "Verifying and timing too, for which one host's workers take turns; one run",
        f"{alone_s / both_s:.2f} times",
    ]
    shares = f"{1e3 * driver_s:.0f} ms of the driver's CPU, and {1e3 * scheduler_s:.0f} ms of the scheduler's"
    yield ["For each verified, timed candidate", f"{1e3 * alone_s:.0f} ms of a worker; {shares}"]
    yield ["One-core workers that one driver can keep busy", f"about {alone_s / max(driver_s, scheduler_s):.0f}"]


TABLES = {"cluster": Table(["What", "Measured:"], {"sweeps": rows})}

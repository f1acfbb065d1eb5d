"""How the speed of what `build` delivers grows with the threads.

`scaling` times it beside both peers, from one core to all. `workgroups` needs no more cores than one: it builds for
many threads, profiles on one, and says how much faster so many could be with the workgroups that each dispatch has.
"""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from alternation import BIN, THREADS, alternate, delivered_call, onnx_session, openvino_call

# isort: split
import lengths
import models
import numpy as np
import psutil
from tables import Table, in_scratch
from tuning_run import delivered

NETWORKS = "minilm", "resnet50", "mobilenet_v2", "whisper_tiny_encoder"
DECODER = "distilgpt2_cached"  # its last case is a step after a prompt
MANY_THREADS = 16, 64
BURST_S, ROUNDS = 0.1, 9


def workload(name):
    return (lengths if name == DECODER else models).workload(name)


def thread_counts():
    cores = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    return sorted({*(1 << bit for bit in range(cores.bit_length())), cores})


def timed(name, folder):
    """Returns our time, and each peer's over ours, with this process' number of threads."""
    work = workload(name)
    session, feed = onnx_session(work.model), work.unseen[-1]
    call, output = delivered_call(folder, feed.values())
    answer = session.run(None, feed)[0]
    np.testing.assert_allclose(output, answer, rtol=1e-3, atol=1e-3 * answer.std())
    calls = {"tuned": call, "peer": lambda: session.run(None, feed), "openvino": openvino_call(work.model, feed)}
    times, ratios = alternate(calls, BURST_S, ROUNDS)
    return times["tuned"], ratios["peer"], ratios["openvino"]


def scaling_rows(name, scratch):
    """Each number of threads has a process of its own, since the libraries settle theirs as they start."""
    work, counts, times = workload(name), thread_counts(), []
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(delivered, work, scratch / str(count), "build", threads=count) for count in counts]
    for threads, build in zip(counts, builds, strict=True):
        environment = {**os.environ, "BENCHMARK_THREADS": str(threads)}
        printed = subprocess.check_output([sys.executable, __file__, name, build.result()[0]], env=environment)
        time_s, *ratios = json.loads(printed.splitlines()[-1])
        times.append(time_s)
        yield [name, str(threads), *(f"{figure:.2f}" for figure in (1e3 * time_s, times[0] / time_s, *ratios))]


def kernels_for(threads, work, scratch):
    """Returns the kernels of a build for so many threads, as one thread runs its last case."""
    module = delivered(work, scratch / str(threads), "build", threads=threads)[0] / "tuned.vmfb"
    np.savez(scratch / "case.npz", *work.cases[-1].values())
    flags = ["--threads=1", "--repeat=3", f"--case={scratch}/case.npz", "--format=json"]
    return json.loads(subprocess.check_output([BIN / "tilegauge", "profile", module, *flags]))["results"][0]["kernels"]


def workgroup_rows(name, scratch):
    work, cells = workload(name), []
    for threads in MANY_THREADS:
        kernels = [kernel for kernel in kernels_for(threads, work, scratch) if kernel["workgroups"]]
        alone_ns = sum(kernel["total_ns"] for kernel in kernels)
        shared_ns = sum(one["total_ns"] / one["workgroups"] * math.ceil(one["workgroups"] / threads) for one in kernels)
        cells.append(f"{alone_ns / shared_ns:.1f}")
    yield [name, *cells]


def table(rows, *columns):
    return Table(["Network", *columns], {name: partial(in_scratch, rows, name) for name in (*NETWORKS, DECODER)})


TABLES = {
    "scaling": table(scaling_rows, "Threads", "ms", "Times one thread", "Of ONNX Runtime's speed", "Of OpenVINO's"),
    "workgroups": table(workgroup_rows, *(f"Speed-up allowed on {threads} threads" for threads in MANY_THREADS)),
}

if __name__ == "__main__":
    print(f"{sys.argv[1]}: {THREADS} threads", file=sys.stderr)
    print(json.dumps(timed(*sys.argv[1:])))

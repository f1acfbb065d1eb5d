"""Serves a delivered folder as a preloading server does, and prints what each forked worker saw, as JSON.

Usage: server.py FOLDER REQUESTS CALLS. REQUESTS is a pickled list of pairs: the inputs, and either the right outputs or
None for a call that must be refused. This needs nothing but the folder, NumPy and IREE's runtime.
"""

import json
import multiprocessing
import pickle
import re
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

WORKERS, THREADS = 2, 8
PHASES = 4  # memory is read after each; the first one warms the allocator


def error_of(network, inputs, answers):
    """Returns a call's error over the norm of the answer. Refusing a good call, or taking a bad one, is infinite."""
    try:
        outputs = network(**inputs)
    except ValueError:
        return np.inf if answers else 0.0
    if not answers or any(outputs[name].shape != answer.shape for name, answer in answers.items()):
        return np.inf
    errors = [np.linalg.norm(outputs[name] - answer) / np.linalg.norm(answer) for name, answer in answers.items()]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def own_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def work(network, requests, calls, seed, reports):
    order = np.random.default_rng(seed).permutation(calls) % len(requests)
    error, memory_bytes, start = 0.0, [], time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        for phase in np.array_split(order, PHASES):
            error = max(error, *pool.map(lambda at: error_of(network, *requests[at]), phase))
            memory_bytes.append(own_bytes())
    bad = sum(requests[at][1] is None for at in order)
    seconds = time.monotonic() - start
    reports.put({"calls": calls, "bad": bad, "error": error, "memory_bytes": memory_bytes, "seconds": seconds})


def main(folder, requests_file, calls):
    requests = pickle.loads(Path(requests_file).read_bytes())
    network = runpy.run_path(str(Path(folder, "model.py")))["load"]()
    error_of(network, *requests[0])
    forking = multiprocessing.get_context("fork")
    reports = forking.SimpleQueue()
    arguments = [(network, requests, int(calls) // WORKERS, seed, reports) for seed in range(WORKERS)]
    workers = [forking.Process(target=work, args=own, daemon=True) for own in arguments]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        if worker.exitcode:
            sys.exit(f"a worker ended with {worker.exitcode}")
    print(json.dumps([reports.get() for _ in workers]))


if __name__ == "__main__":
    main(*sys.argv[1:])

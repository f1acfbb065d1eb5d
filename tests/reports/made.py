"""Results that are made up, for what real ones cannot be made to show at will."""

import json
import random
from pathlib import Path

MACHINE = {"host": "one", "cpu": "Some CPU", "cores": 2, "iree_compiler": "3.14.0", "iree_runtime": "3.14.0"}
HOSTILE = [
    '</script><img src="http://127.0.0.1:9/x" onerror="window.ran=1">',
    '<a href="http://127.0.0.1:9/">link</a> %{x} $bad',
    "=1+1|**b** `c` [d](e) _f_ @g #1 \\|",
    "\x1b[31mred\nline\r\u202e\ud800",
]


def row(name, time_ns=1e6, machine=1.0, **more):
    """`machine` is the reference workload's time, or None for a file from before there was one."""
    jitter = random.Random(f"{name!a} {time_ns}")
    samples = sorted(round(time_ns * jitter.uniform(0.99, 1.01)) for _ in range(21))
    timed = {"median_ns": samples[10], "samples_ns": samples, "flops": 10**7, "bytes": 10**5, "gflops": 1e7 / time_ns}
    if machine:
        timed["reference_ns"] = [round(250_000 * machine * jitter.uniform(0.99, 1.01)) for _ in range(6)]
    return {"name": name, "op": "matmul", "config": "default", "status": "ok", "reason": "", **timed, **more}


def failed(name, status="wrong"):
    return row(name) | {"status": status, "reason": "3 values are wrong", "median_ns": None, "samples_ns": []}


def model(name, kernels_ns, **more):
    """A row as `profile` gives it, whose kernels were recorded while the machine ran 30% slower."""
    whole_ns = sum(kernels_ns.values())
    kernels = [
        {"name": kernel, "calls": 1, "median_ns": 1.3 * ns, "total_ns": 1.3 * ns, "share": ns / whole_ns}
        for kernel, ns in kernels_ns.items()
    ]
    times = dict.fromkeys(("load_ns", "first_call_ns", "mean_ns", "p90_ns", "p99_ns"), whole_ns)
    facts = {"path": name, "device": "local-task", "calls": 21, "steady": True, "spread": 0.01, "cpu_percent": 190}
    facts |= {"checked_against": "expected output", "peak_rss_bytes": 100 << 20, "device_peak_bytes": 8 << 20}
    return row(name, whole_ns, config=None, kernels=kernels, **times | facts | more)


def tuned_model(name, slow_ns=2e6):
    kernels = [
        {"name": "main_dispatch_0_conv", "calls": 3, "share": 0.8, "median_ns": slow_ns, "default_median_ns": 6e6},
        {"name": "main_dispatch_1_pack", "calls": 1, "share": 0.2, "median_ns": 1.5e6, "default_median_ns": None},
    ]
    trials = [
        {"config": "default", "status": "ok", "reason": "", "rated_ns": 18e6},
        {"config": "data_tiling", "status": "compile_failed", "reason": "no", "rated_ns": None},
        {"config": "2 kernels", "status": "ok", "reason": "", "rated_ns": 7e6},
    ]
    gains = {"default_median_ns": 18e6, "speedup": 2.4, "speedup_low": 2.3, "speedup_high": 2.5, "candidates": 3}
    gains |= {"stock_median_ns": 12e6, "stock_speedup": 1.6, "op": "model", "config": "2 kernels", "gflops": None}
    return row(name, 3 * slow_ns + 1.5e6, kernels=kernels, trials=trials, **gains)


def save(path, rows, kind="bench", threads=2, **machine):
    head = {"format": 1, "kind": kind, "machine": MACHINE | machine, "settings": {"threads": threads}}
    Path(path).write_text(json.dumps({**head, "results": rows}))
    return path

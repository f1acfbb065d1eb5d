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


def tuned_with_rewrites(name="stack", **more):
    """A row as `tune` gives it for a model, whose rewrite replaced two kernels."""
    packed, plain = "rewrite_0_packed_64x64x64", "main_dispatch_2_softmax_64x64xf32"
    kernels = [
        {"name": packed, "calls": 1, "share": 0.8, "median_ns": 4e6, "config": "packed", "rule": "rewrite_0"},
        {"name": plain, "calls": 1, "share": 0.2, "median_ns": 1e6, "config": "default", "default_median_ns": 1e6},
    ]
    trials = [
        {"config": "default", "status": "ok", "reason": "", "rated_ns": 20e6},
        {"config": "rewritten (1 packed) #1", "status": "ok", "reason": "", "rated_ns": 5e6},
    ]
    replaced = ["main_dispatch_0_matmul_64x64x64_f32", "main_dispatch_1_elementwise_4096_f32"]
    changes = [
        {"name": packed, "names": [packed], "base_names": replaced, "base_total_ns": 18e6, "total_ns": 3.9e6},
        {"name": plain, "names": [plain], "base_names": [plain], "base_total_ns": 1.5e6, "total_ns": 1e6},
    ]
    fields = {"op": "model", "config": trials[1]["config"], "median_ns": 5e6, "default_median_ns": 20e6}
    fields |= {"speedup": 4.0, "speedup_low": 3.9, "speedup_high": 4.1, "candidates": 2, "trials": trials}
    fields |= {"checked_against": "onnxruntime", "error": 3e-6, "error_bound": 2e-4, "error_kind": "element"}
    fields |= {"rewrites": [{"rule": "rewrite_0", "op": "matmul", "form": "packed"}], "kernels": kernels}
    fields |= {"kernel_changes": changes, "base_between_ns": 5e5, "between_ns": 1e5, "folder": name}
    return {key: value for key, value in (row(name, 5e6) | fields | more).items() if value is not ...}


def encoder(**more):
    """A profile beside a peer, whose slowest kernel serves 18 nodes with long names."""
    layers = [
        f"/encoder/layer.{n}/attention/self/{part}/MatMul" for n in range(6) for part in ("query", "key", "value")
    ]
    shared, single = "main_dispatch_3_matmul_128x384x384_f32", "main_dispatch_9_softmax_12x128x128xf32"
    profile = model("encoder", {shared: 18e6, single: 2e6}, checked_against="onnxruntime", median_ns=20e6)
    work = {"flops": 4e7, "bytes": 1e6, "gflops": 30.0, "bound": "compute", "roof_percent": 12.0}
    profile["kernels"][0] |= {"calls": 18, "nodes": layers, **work}
    profile["kernels"][1] |= {"nodes": ["/encoder/Softmax"]}
    nodes = [{"name": name, "op": "MatMul", "median_ns": 1e6, "peer_ns": 2e5, "fused": []} for name in layers]
    nodes[4]["median_ns"] = 2.5e6
    peer = {"peer": "onnxruntime", "peer_median_ns": 5.5e6, "beside_peer_ns": 22e6, "peer_percent": 25.0}
    roofs = {"gflops": 250.0, "cache_gbps": 200.0, "memory_gbps": 40.0}
    return profile | {"nodes": nodes, "roofs": roofs, **peer, **more}


def comparison(path, rows, method="alternation", **summary):
    """Saves a comparison whose rows are given, as any release may have stored it."""
    same = {"status": "ok", "base_status": "ok", "reason": "", "regression": False, "checked_against": "each other"}
    same |= {"ratio": None, "ratio_low": None, "ratio_high": None}
    head = {"format": 1, "kind": "compare", "machine": MACHINE, "summary": {"warnings": [], **summary}}
    settings = {"method": method, "a": "old", "b": "new", "threshold": 0.05}
    Path(path).write_text(json.dumps({**head, "settings": settings, "results": [same | row for row in rows]}))
    return path


def slower(name, base_ns, time_ns, **more):
    ratio = more.pop("ratio", time_ns / base_ns)
    times = {"base_median_ns": base_ns, "median_ns": time_ns, "verdict": "slower", "regression": True}
    return {"name": name, **times, "ratio": ratio, "ratio_low": ratio / 1.01, "ratio_high": ratio * 1.01, **more}


def explained(**more):
    """A profile with `--kernel`, of a sum that is one chain of scalar additions."""
    profile = model("sum", {"main_dispatch_0_reduction_2000000_f32": 1e6}, compile_ns=3e8, module_bytes=9000)
    listing = [{"instruction": "vaddss xmm0, xmm0, dword ptr [rax+rcx*4+0x1c] ```<b>", "share": 0.9}]
    listing.append({"instruction": "jne .L1", "share": None})
    loop = {"summary": "10 instructions: 8 scalar additions", "share": 0.99, "listing": listing}
    loop |= {"instructions": 10, "arithmetic": 8, "vector_bytes": 4, "stack_accesses": 0}
    remedy = {"description": "reassociation", "cause": "dependence", "status": "ok", "changes_rounding": True}
    remedies = [
        remedy | {"description": "fast but wrong", "flags": [], "status": "wrong", "reason": "off", "speedup": 9.0},
        remedy | {"flags": ["--reassociate"], "speedup": 7.0, "speedup_low": 6.8, "speedup_high": 7.2},
    ]
    causes = [{"kind": "dependence", "message": "Each addition waits for the last.", "share": 0.8}]
    deep = {"causes": causes, "causes_from": "samples", "hot_loop": loop, "remedies": remedies}
    profile["kernels"][0] |= deep | {"pipeline": "DoubleTiling", "tiles": {"vector_reduction": [8]}, "workgroups": 1}
    return profile | more

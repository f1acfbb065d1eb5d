"""Whether `tilegauge profile` can be trusted: against IREE's own benchmark tool, against itself, and on real models."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import networks
from iree.compiler.tools import compile_str
from tables import Table, in_scratch

from tilegauge import Conv2d, Matmul

BIN = Path(sys.executable).parent
ROUNDS = 21
KERNELS = {
    "384x384x384 matmul": Matmul(m=384, n=384, k=384),
    "56x56x64 convolution": Conv2d(in_h=56, in_c=64, out_c=64, kernel_h=3, pad_h=1),
}
# Its 32 MiB result lives for one call of a few milliseconds.
SPIKE = """
func.func @main(%x: tensor<2048xf32>) -> tensor<4096x2048xf32> {
  %empty = tensor.empty() : tensor<4096x2048xf32>
  %wide = linalg.broadcast ins(%x : tensor<2048xf32>) outs(%empty : tensor<4096x2048xf32>) dimensions = [0]
  return %wide : tensor<4096x2048xf32>
}"""


def compiled(source, path):
    path.write_bytes(compile_str(source, target_backends=["llvm-cpu"], extra_args=["--iree-llvmcpu-target-cpu=host"]))
    return path


def profile(*arguments, threads=2):
    command = [BIN / "tilegauge", "profile", f"-j{threads}", *arguments, "--format=json"]
    started = time.monotonic()
    (row,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"]
    return row | {"wall_s": time.monotonic() - started}


def upstream_ns(module, inputs, calls):
    """The median of single calls, so that both tools report the same statistic."""
    command = [BIN / "iree-benchmark-module", f"--module={module}", "--device=local-task", "--function=main", *inputs]
    command += ["--task_topology_group_count=2", "--benchmark_min_time=1x", f"--benchmark_repetitions={calls}"]
    report = json.loads(subprocess.run([*command, "--benchmark_format=json"], check=True, capture_output=True).stdout)
    (median,) = (row for row in report["benchmarks"] if row.get("aggregate_name") == "median")
    return median["real_time"] * {"ms": 1e6, "us": 1e3, "ns": 1}[median["time_unit"]]


def agreement(name, folder):
    program = KERNELS[name].scenario().program
    module, inputs = (
        compiled(program.source, folder / "kernel.vmfb"),
        [f"--input={t.spelling}=1" for t in program.arguments],
    )
    rows, ratios = [], []
    for _ in range(ROUNDS):
        rows.append(profile(module, *inputs))
        ratios.append(rows[-1]["median_ns"] / upstream_ns(module, inputs, rows[-1]["calls"]))
    sums = [sum(kernel["total_ns"] for kernel in row["kernels"]) / row["median_ns"] for row in rows]
    cpu = [row["cpu_percent"] for row in rows[:10]]
    alone = [profile(module, *inputs, threads=1)["cpu_percent"] for _ in range(10)]
    median_ns, wall_s = (statistics.median(row[key] for row in rows) for key in ("median_ns", "wall_s"))
    what = f"{name} of {median_ns / 1e6:.2f} ms: median, over `iree-benchmark-module`'s"
    yield [what, f"{statistics.median(ratios):.2f}"]
    yield ["Its kernels' sum, over the median; the rest is the cost of a call", f"{statistics.median(sums):.2f}"]
    spans = (f"{min(percents):.0f}% to {max(percents):.0f}%" for percents in (cpu, alone))
    yield ["Its CPU use in ten runs, with two threads and with one", "; ".join(spans)]
    yield ["Time for the whole command, on its `.vmfb`", f"{wall_s:.2f} s"]


def short_lived_memory(folder):
    spike = compiled(SPIKE, folder / "spike.vmfb")
    rows = [profile(spike, "-r1", "--no-warmup") for _ in range(10)]
    peaks = (row[f"peak_{kind}_bytes"] - row[f"interpreter_{kind}_bytes"] for row in rows for kind in ("rss", "anon"))
    yield ["A 32 MiB result that lives for one call: the least peak of ten runs", f"{min(peaks) / 2**20:.1f} MiB"]


def traced(name, flags, folder):
    row = profile(getattr(networks, name)(), *flags, "--peer", f"--cache-dir={folder}")
    assert row["status"] == "ok"
    named = sum(kernel["share"] for kernel in row["kernels"] if kernel.get("nodes"))
    total = sum(kernel["total_ns"] for kernel in row["kernels"]) / row["median_ns"]
    what = f"{name}: time traced to named nodes; the kernels' sum over the median; the command, from a cold cache"
    yield [what, f"{named:.0%}; {total:.2f}; {row['wall_s']:.0f} s"]


PARTS = {name.split()[-1]: partial(in_scratch, agreement, name) for name in KERNELS}
PARTS["memory"] = partial(in_scratch, short_lived_memory)
PARTS["minilm"] = partial(in_scratch, traced, "minilm", ["--dim=batch_size=1", "--dim=sequence_length=128"])
PARTS["resnet18"] = partial(in_scratch, traced, "resnet18", [])
TABLES = {"profiles": Table(["What", "Measured"], PARTS)}

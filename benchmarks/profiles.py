"""Whether `tilegauge profile` can be trusted: against IREE's own benchmark tool, against itself, and on real models."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import networks
from iree.compiler.tools import compile_str

from tilegauge import Conv2d, Matmul

BIN = Path(sys.executable).parent
ROUNDS = 21
KERNELS = [Matmul(m=384, n=384, k=384), Conv2d(in_h=56, in_c=64, out_c=64, kernel_h=3, pad_h=1)]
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


def profile(*arguments):
    command = [BIN / "tilegauge", "profile", "-j2", *arguments, "--format=json"]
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


def agreement(problem, folder):
    program = problem.scenario().program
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
    alone = [profile(module, *inputs, "-j1")["cpu_percent"] for _ in range(10)]
    print(
        f"{problem.name}, {statistics.median(row['median_ns'] for row in rows) / 1e6:.2f} ms: "
        f"{statistics.median(ratios):.3f} of iree-benchmark-module; "
        f"kernels sum to {statistics.median(sums):.3f} of it; "
        f"CPU {min(cpu):.0f}% to {max(cpu):.0f}% over ten runs, "
        f"and {min(alone):.0f}% to {max(alone):.0f}% with one thread; "
        f"a run takes {statistics.median(row['wall_s'] for row in rows):.2f} s",
        flush=True,
    )


def main():
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TILEGAUGE_CACHE_DIR"] = str(folder / "cache")
        for problem in KERNELS:
            agreement(problem, folder)

        spike = compiled(SPIKE, folder / "spike.vmfb")
        rows = [profile(spike, "-r1", "--no-warmup") for _ in range(10)]
        for kind in ("rss", "anon"):
            least = min(row[f"peak_{kind}_bytes"] - row[f"interpreter_{kind}_bytes"] for row in rows) / 2**20
            print(f"A 32 MiB result, ten runs: the {kind} peak is at least {least:.1f} MiB over the interpreter's")

        minilm = [networks.minilm(), "--dim=batch_size=1", "--dim=sequence_length=128"]
        for arguments in (minilm, [networks.resnet18()]):
            row = profile(*arguments, "--peer")
            traced = sum(kernel["share"] for kernel in row["kernels"] if kernel.get("nodes"))
            total = sum(kernel["total_ns"] for kernel in row["kernels"]) / row["median_ns"]
            print(
                f"{row['name']}: {row['status']}, {traced:.1%} traced to named nodes; "
                f"kernels sum to {total:.2f} of the median; {row['wall_s']:.0f} s from a cold cache"
            )


if __name__ == "__main__":
    main()

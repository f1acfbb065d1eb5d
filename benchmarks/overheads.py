"""What tilegauge itself costs: time for each configuration of a sweep, start-up, and memory as a sweep grows."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from iree.compiler.tools.binaries import find_tool
from tables import Table

BIN = Path(sys.executable).parent
M, N, K = 256, 512, 128
ROUNDS = 3
OLD_TILES = [(rows, columns, k) for rows, columns in ((6, 16), (4, 16), (8, 8), (4, 8)) for k in (1, 4)]
HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


def old_function(number, rows, columns, k):
    result = f"tensor<{M}x{N}xf32>"
    return f"""
func.func @config{number}(%a: tensor<{M}x{K}xf32>, %b: tensor<{K}x{N}xf32>) -> {result} {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : {result}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {result}) -> {result}
  %c = linalg.matmul {{compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_cpu.lowering_config<distribution = [{8 * rows}, 64, 0],
        vector_common_parallel = [{rows}, {columns}, 0], vector_reduction = [0, 0, {k}]>,
      translation_info = #iree_codegen.translation_info<
        pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {{enable_loop_peeling}}>>}}
    ins(%a, %b : tensor<{M}x{K}xf32>, tensor<{K}x{N}xf32>) outs(%zeros : {result}) -> {result}
  return %c : {result}
}}"""


def old_recipe_s(folder):
    """dispatch_profiler's steps, with IREE's native binaries: two compiles, then a run and a benchmark a dispatch."""
    import iree._runtime_libs

    tools = Path(iree._runtime_libs.__file__).parent
    started = time.monotonic()

    def run(*command):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    (folder / "all.mlir").write_text("".join(old_function(number, *tile) for number, tile in enumerate(OLD_TILES)))
    lhs, rhs = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in ((M, K), (K, N)))
    for name, array in (("a", lhs), ("b", rhs), ("c", lhs @ rhs)):
        np.save(folder / name, array)
    run(find_tool("iree-compile"), "all.mlir", *HOST, "-o", "verify.vmfb")
    run(
        find_tool("iree-compile"),
        "all.mlir",
        *HOST,
        "--iree-hal-benchmark-dispatch-repeat-count=100",
        "-o",
        "time.vmfb",
    )
    for number in range(len(OLD_TILES)):
        common = ["--device=local-task", "--task_topology_group_count=2", f"--function=config{number}"]
        common += ["--input=@a.npy", "--input=@b.npy"]
        run(tools / "iree-run-module", "--module=verify.vmfb", *common, "--expected_output=@c.npy")
        run(
            tools / "iree-benchmark-module",
            "--module=time.vmfb",
            *common,
            "--benchmark_repetitions=5",
            "--batch_size=100",
        )
    return (time.monotonic() - started) / len(OLD_TILES)


def bench(folder, *arguments):
    """Runs `tilegauge bench matmul` from a cold cache. Returns its rows, its seconds and its peak memory."""
    command = [BIN / "tilegauge", "bench", "matmul", *map(str, arguments), "-j2", "-o", folder / "result.json"]
    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        process = subprocess.Popen(
            [*command, "--cache-dir", cache], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        peaks = {}
        while process.poll() is None:
            watch(process.pid, peaks)
            time.sleep(0.1)
        seconds = time.monotonic() - started
    rows = json.loads((folder / "result.json").read_text())["results"]
    assert process.returncode == 0 and all(row["status"] == "ok" and row["samples_ns"] for row in rows)
    return rows, seconds, peaks


def watch(pid, peaks):
    """The kernel's high-water mark, in MiB, for the driver, the worker and the largest compiler."""
    with suppress(OSError, psutil.Error):  # it ended between two reads
        driver = psutil.Process(pid)
        for process in [driver, *driver.children()]:
            is_worker = "tilegauge.runtime.worker" in " ".join(process.cmdline())
            role = "driver" if process == driver else "worker" if is_worker else "compiler"
            mark = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peaks[role] = max(peaks.get(role, 0), int(mark[0]) // 1024 if mark else 0)


def one_configuration():
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(ROUNDS):
            rows, seconds, _ = bench(Path(scratch), "--m", M, "--n", N, "--k", K, "--configs", 48)
            pairs.append((old_recipe_s(Path(scratch)), seconds / len(rows)))
    old_s, new_s = map(statistics.median, zip(*pairs, strict=True))
    what = f"One verified, timed configuration, in `bench --configs 48` on f32 {M}x{N}x{K} from a cold cache"
    yield [what, f"{new_s:.2f} s, against {old_s:.2f} s for dispatch_profiler's recipe"]


def memory():
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = (["--m", f"32:{32 + 8 * count}:8", "--n", 64, "--k", 64] for count in (24, 240))
        small, large = (bench(Path(scratch), *sweep)[2] for sweep in sweeps)
    peaks = ", ".join(f"{role} {small[role]} and {large[role]}" for role in ("driver", "worker", "compiler"))
    yield ["Peak MiB, sweeping 24 and then 240 matmuls", peaks]


def start():
    started, command = time.monotonic(), [sys.executable, "-Ximporttime", "-m", "tilegauge", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    heavy = " and ".join(name for name in ("NumPy", "IREE") if f" {name.lower()}\n" in imports)
    yield ["`tilegauge --help`", f"{time.monotonic() - started:.2f} s, and loads {heavy or 'neither NumPy nor IREE'}"]


PARTS = {"configuration": one_configuration, "memory": memory, "start": start}
TABLES = {"overheads": Table(["What", "Measured:"], PARTS)}

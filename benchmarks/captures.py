"""Times `tilegauge inspect` against iree-profile, on captures of 31 MB and 315 MB that it records itself.

Every figure is of a whole process, and the two tools take turns. Run it on an idle machine; it needs 3 GB of memory.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(sys.executable).parent
# The binaries themselves, without the Python launchers that pip puts in front of them.
NATIVE = Path(next(iter(find_spec("iree._runtime_libs").submodule_search_locations)))
INSPECT = [SCRIPTS / "tilegauge", "inspect"]
WIDTHS = [4, 8, 12, 16, 20, 24, 28, 32, 4]
FAMILIES = "queue-events,host-execution,memory-events,command-region-events,executable-metadata"
SMALL_CALLS, LARGE_CALLS = 2_000, 20_000


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory, which includes the mapped capture


def chain_source() -> str:
    """32 small matmuls in a row, of 8 different shapes."""
    weights = [f"tensor<{WIDTHS[i]}x{WIDTHS[i + 1]}xf32>" for i in range(8)]
    arguments = ", ".join(f"%w{i}: {weight}" for i, weight in enumerate(weights))
    lines = [
        f"func.func @main(%x0: tensor<4x4xf32>, {arguments}) -> tensor<4x4xf32> {{",
        "%z = arith.constant 0.0 : f32",
    ]
    for step in range(32):
        i = step % 8
        before, after = (f"tensor<4x{width}xf32>" for width in WIDTHS[i : i + 2])
        lines += [
            f"%e{step} = tensor.empty() : {after}",
            f"%f{step} = linalg.fill ins(%z : f32) outs(%e{step} : {after}) -> {after}",
            f"%x{step + 1} = linalg.matmul ins(%x{step}, %w{i} : {before}, {weights[i]})",
            f"    outs(%f{step} : {after}) -> {after}",
        ]
    return "\n".join([*lines, "return %x32 : tensor<4x4xf32>", "}"])


def record(folder: Path) -> list[Path]:
    module = folder / "chain.vmfb"
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    command = [SCRIPTS / "iree-compile", "-", *target, "--iree-llvmcpu-target-cpu=host", "-o", module]
    subprocess.run(command, input=chain_source(), text=True, check=True)
    inputs = ["--input=4x4xf32=0", *(f"--input={WIDTHS[i]}x{WIDTHS[i + 1]}xf32=0" for i in range(8))]
    command = [
        NATIVE / "iree-benchmark-module",
        "--device=local-task",
        f"--module={module}",
        "--function=main",
        *inputs,
    ]
    captures = [folder / f"{calls}.ireeprof" for calls in (SMALL_CALLS, LARGE_CALLS)]
    for capture in captures:
        flags = [f"--device_profiling_mode={FAMILIES}", f"--device_profiling_output={capture}"]
        subprocess.run([*command, *flags, f"--benchmark_min_time={capture.stem}x"], check=True, capture_output=True)
    os.sync()  # so that writing them back does not run beside the timings
    return captures


def run(*commands: list) -> Cost:
    """Of the commands one after another."""
    start, peaks = time.perf_counter(), []
    for command in commands:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
    return Cost(time.perf_counter() - start, max(peaks))


def alternate(rounds: int, *contenders: list[list]) -> list[Cost]:
    """The median cost of each."""
    results = [[run(*commands) for commands in contenders] for _ in range(rounds)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*results, strict=True)]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def growth(small: Cost, large: Cost, size_ratio: float) -> str:
    in_time, in_memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    return f"{in_time:.1f}x time, {in_memory:.1f}x memory: {verdict(max(in_time, in_memory) <= size_ratio)}"


def show(cost: Cost) -> str:
    return f"{cost.seconds:.3f} s, {cost.megabytes:.0f} MB"


def compare_reports(small: Path, large: Path, rounds: int, size_ratio: float) -> None:
    print("\n| Report | iree-profile, large | tilegauge, large | Ratio (at most 3) | tilegauge, small | Growth |")
    print("|---|---|---|---|---|---|")
    for verb in ("summary", "dispatch", "explain"):
        for form in ("text", "jsonl"):
            arguments = [verb, f"--format={form}"]
            contenders = (
                [NATIVE / "iree-profile", *arguments, large],
                *([*INSPECT, *arguments, c] for c in (large, small)),
            )
            run(contenders[-1])  # fills the bytecode cache
            theirs, ours, ours_small = alternate(rounds, *([command] for command in contenders))
            ratio = ours.seconds / theirs.seconds
            cells = [
                f"{verb}, {form}",
                show(theirs),
                show(ours),
                f"{ratio:.1f}: {verdict(ratio <= 3)}",
                show(ours_small),
            ]
            print("|", " | ".join([*cells, growth(ours_small, ours, size_ratio)]), "|", flush=True)
    importing = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-c", "import numpy"]
    floor, native = alternate(rounds, [importing], [[NATIVE / "iree-profile", "summary", large]])
    print(f"\nStarting Python and importing NumPy: {floor.seconds:.3f} s, ", end="")
    print(f"{floor.seconds / native.seconds:.1f} times the native summary of the large capture.")


def compare_traces(small: Path, large: Path, rounds: int, size_ratio: float) -> None:
    jsonl, trace = small.with_suffix(".jsonl"), small.with_suffix(".pftrace")
    upstream = [
        [NATIVE / "iree-profile", "export", "--format=ireeperf-jsonl", f"--output={jsonl}", small],
        [SCRIPTS / "iree-profile-render", "--format=perfetto", "--quiet", jsonl, "-o", trace],
    ]
    export = [*INSPECT, "export", "--format=perfetto", f"--output={trace}"]
    run([*export, small])
    theirs, ours, ours_large = alternate(rounds, upstream, [[*export, small]], [[*export, large]])
    speed, memory = theirs.seconds / ours.seconds, ours.megabytes / theirs.megabytes
    print(f"\nPerfetto, small: iree-profile's export and render {show(theirs)}; tilegauge {show(ours)}")
    print(f"  {speed:.1f} times as fast (at least 10): {verdict(speed >= 10)}")
    print(f"  {memory:.3f} of the memory (at most 0.25): {verdict(memory <= 0.25)}")
    print(f"Perfetto, large: tilegauge {show(ours_large)}; {growth(ours, ours_large, size_ratio)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each report (default 9)")
    parser.add_argument("--trace-rounds", type=int, default=3, help="turns for the Perfetto export (default 3)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode compiled; an editable one may be forbidden to keep any.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        small, large = record(Path(folder))
        small_mb, large_mb = (capture.stat().st_size / 1e6 for capture in (small, large))
        print(f"Captures: small {small_mb:.1f} MB, large {large_mb:.1f} MB. Medians of alternating runs.")
        compare_reports(small, large, args.rounds, large_mb / small_mb)
        compare_traces(small, large, args.trace_rounds, large_mb / small_mb)


if __name__ == "__main__":
    main()

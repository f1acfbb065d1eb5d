"""Times `tilegauge inspect` against iree-profile, on captures of 31 MB and 315 MB that it records itself.

Every figure is of a whole process, and the two tools take turns. Run it on an idle machine; it needs 3 GB of memory.
"""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tables import Table, in_scratch

SCRIPTS = Path(sys.executable).parent
# The binaries themselves, without the Python launchers that pip puts in front of them.
NATIVE = Path(next(iter(find_spec("iree._runtime_libs").submodule_search_locations)))
INSPECT = [SCRIPTS / "tilegauge", "inspect"]
WIDTHS = [4, 8, 12, 16, 20, 24, 28, 32, 4]
FAMILIES = "queue-events,host-execution,memory-events,command-region-events,executable-metadata"
SMALL_CALLS, LARGE_CALLS = 2_000, 20_000
REPORT_ROUNDS, TRACE_ROUNDS = 9, 3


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


def report_rows(small: Path, large: Path):
    for verb in ("summary", "dispatch", "explain"):
        for form, label in (("text", f"`{verb}`"), ("jsonl", f"`{verb}`, JSONL")):
            arguments = [verb, f"--format={form}"]
            contenders = [[NATIVE / "iree-profile", *arguments, large]]
            contenders += [[*INSPECT, *arguments, capture] for capture in (large, small)]
            run(contenders[-1])  # fills the bytecode cache
            theirs, ours, ours_small = alternate(REPORT_ROUNDS, *([command] for command in contenders))
            growth = f"{ours.seconds / ours_small.seconds:.1f}x, {ours.megabytes / ours_small.megabytes:.1f}x"
            ratio = f"{ours.seconds / theirs.seconds:.1f}"
            yield [label, f"{theirs.seconds:.3f} s", f"{ours.seconds:.3f} s", ratio, growth]
    (floor,) = alternate(REPORT_ROUNDS, [["env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-c", "import numpy"]])
    yield ["of which starting Python and importing NumPy", "", f"{floor.seconds:.3f} s", "", ""]


def trace_rows(small: Path, large: Path):
    jsonl, trace, theirs = map(small.with_suffix, (".jsonl", ".pftrace", ".theirs.pftrace"))
    upstream = [
        [NATIVE / "iree-profile", "export", "--format=ireeperf-jsonl", f"--output={jsonl}", small],
        [SCRIPTS / "iree-profile-render", "--format=perfetto", "--quiet", jsonl, "-o", theirs],
    ]
    export = [*INSPECT, "export", "--format=perfetto", f"--output={trace}"]
    run([*export, small])
    costs = alternate(TRACE_ROUNDS, upstream, [[*export, small]], [[*export, large]])
    tools = "`iree-profile export` and `iree-profile-render`", "tilegauge", "tilegauge"
    for tool, capture, cost in zip(tools, (small, small, large), costs, strict=True):
        yield [f"{tool}, {capture.stat().st_size / 1e6:.3g} MB", f"{cost.seconds:.3g} s", f"{cost.megabytes:,.0f} MB"]


def csv_rows(small: Path, _: Path):
    """Fails if a report's CSV takes over twice the time or the memory of its JSONL."""
    verbs = "explain summary statistics dispatch executable command queue memory counter cat"
    for report in [*verbs.split(), "dispatch --dispatch_events"]:
        commands = [[*INSPECT, *report.split(), f"--format={form}", small] for form in ("jsonl", "csv")]
        run(*commands)
        jsonl, csv = alternate(TRACE_ROUNDS, *([command] for command in commands))
        if csv.seconds > 2 * jsonl.seconds or csv.megabytes > 2 * jsonl.megabytes:
            raise SystemExit(f"the CSV of `{report}` takes {csv}, and its JSONL {jsonl}")
        yield [f"`{report}`", *(f"{cost.seconds:.2f} s, {cost.megabytes:,.0f} MB" for cost in (jsonl, csv))]


def on_captures(rows, folder: Path):
    # An installed package has its bytecode compiled; an editable one may be forbidden to keep any.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    return rows(*record(folder))


COLUMNS = ["Report on 315 MB", "`iree-profile`", "tilegauge", "Ratio", "Growth from 31.5 MB: time, memory"]
TABLES = {
    "captures": Table(COLUMNS, {"reports": partial(in_scratch, on_captures, report_rows)}),
    "traces": Table(["Perfetto export", "Time", "Memory"], {"exports": partial(in_scratch, on_captures, trace_rows)}),
    "capture_csv": Table(
        ["Report on 31.5 MB", "JSONL", "CSV"], {"reports": partial(in_scratch, on_captures, csv_rows)}
    ),
}

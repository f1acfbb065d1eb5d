"""How often `compare` cries wolf on this machine, and how often it catches a real slowdown.

Run it on an idle machine. It fails if saved runs raise too many false alarms, or miss too many doublings.
"""

import itertools
import statistics
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
from iree.compiler.tools.binaries import find_tool
from tables import Table, in_scratch

import tilegauge

RUNS = 40
SLOWDOWNS = 20
SIZE = 256
BUDGET = "3s"  # under a third of the default, which keeps the benchmark short and makes it harder
# Bound by the cost of a call, by arithmetic, and by memory; and a convolution.
PROBLEMS = [
    tilegauge.Matmul(m=32, n=32, k=32),
    tilegauge.Matmul(m=256, n=256, k=256),
    tilegauge.Matmul(m=1, n=1024, k=1024),
    tilegauge.Conv2d(in_h=28, in_c=32, out_c=64, kernel_h=3, pad_h=1),
]
TINY = [tilegauge.Matmul(m=m, n=4, k=4) for m in range(1, 18)]  # a few microseconds each
MOST_FALSE, FEWEST_DOUBLINGS = 0.01, 0.775  # shares of the pairs
PRODUCTS = """
!t = tensor<{size}x{size}xf32>
func.func @main(%x: !t, %w: !t) -> !t {{
  %first = arith.constant 0 : index
  %step = arith.constant 1 : index
  %count = arith.constant {count} : index
  %zero = arith.constant 0.0 : f32
  %y = scf.for %i = %first to %count step %step iter_args(%a = %x) -> !t {{
    %empty = tensor.empty() : !t
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
    %b = linalg.matmul ins(%a, %w : !t, !t) outs(%zeros : !t) -> !t
    scf.yield %b : !t
  }}
  return %y : !t
}}"""
# Multiplying by the identity changes nothing, so eleven products give the answer of ten for 10% more work.
INPUTS = [np.random.default_rng(0).random((SIZE, SIZE), np.float32), np.eye(SIZE, dtype=np.float32)]


def module(folder, count):
    path = folder / f"products{count}.vmfb"
    target = ["--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"]
    source = PRODUCTS.format(size=SIZE, count=count)
    subprocess.run([find_tool("iree-compile"), "-", *target, "-o", path], input=source, text=True, check=True)
    return path


def tally(results):
    return f"{sum(bool(result.regressions) for result in results)} of {len(results):,}"


def with_rows(run, change):
    return replace(run, results=[change(row) for row in run.results])


def undecided(results):
    verdicts = [row["verdict"] for result in results for row in result.results]
    return f"{verdicts.count('cannot tell')} of {len(verdicts)}"


def spanned(results):
    ratios = [result.summary["ratio"] for result in results]
    return (
        f"{tally(results)}; ratios from {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"
    )


def false_alarms(runs):
    results = [tilegauge.compare(*pair) for pair in itertools.permutations(runs, 2)]
    assert sum(bool(result.regressions) for result in results) <= MOST_FALSE * len(results), tally(results)
    return tally(results)


def saved_rows(runs, tiny_runs, identical):
    # Half the benchmark lies between the two runs of a pair, and each run is once A and once B.
    pairs = [(run, runs[(number + len(runs) // 2) % len(runs)]) for number, run in enumerate(runs)]
    compared = [tilegauge.compare(*pair) for pair in pairs]
    yield ["False regressions, saved runs", f"{tally(compared)}; over all ordered pairs, {false_alarms(runs)}"]
    yield [f"The same over all ordered pairs, for {len(TINY)} kernels of a few microseconds", false_alarms(tiny_runs)]
    alone = [[replace(run, results=[run.results[at]]) for run in runs] for at in range(len(PROBLEMS))]
    yield ["The same for each of the first four kernels alone", "; ".join(map(false_alarms, alone))]
    ratios = [[y["median_ns"] / x["median_ns"] for x, y in zip(a.results, b.results, strict=True)] for a, b in pairs]
    what = f"The same by the medians alone, which differed by up to {np.max(ratios):.1f} times"
    yield [what, f"{sum(max(row) > 1.05 for row in ratios)} of {len(pairs)}"]

    def bare(row):
        return {key: value for key, value in row.items() if key != "reference_ns"}

    def slowed(factor, row):
        times = {"median_ns": factor * row["median_ns"], "samples_ns": [factor * ns for ns in row["samples_ns"]]}
        return row | times if row["name"] == PROBLEMS[1].name else row

    without = [tilegauge.compare(with_rows(a, bare), with_rows(b, bare)) for a, b in pairs]
    yield ["The same with the reference workload left out", tally(without)]
    caught = {
        factor: sum(bool(tilegauge.compare(a, with_rows(b, partial(slowed, factor))).regressions) for a, b in pairs)
        for factor in (1.1, 1.5, 2, 3)
    }
    assert caught[2] >= FEWEST_DOUBLINGS * len(pairs), f"a doubling was caught in {caught[2]} of {len(pairs)}"
    yield [
        "Saved runs, one row's times multiplied by 1.1, 1.5, 2 and 3",
        f"caught in {', '.join(map(str, caught.values()))} of {len(pairs)}",
    ]
    yield [
        "`cannot tell` on identical work: saved rows; alternations",
        f"{undecided(compared)}; {undecided(identical)}",
    ]


def verdicts(folder):
    ten, eleven = module(folder, 10), module(folder, 11)
    options = {"threads": 2, "cache_dir": folder / "cache"}
    tilegauge.bench([*PROBLEMS, *TINY], compile_only=True, **options)
    runs, tiny_runs, identical, slowed = [], [], [], []
    for number in range(RUNS):
        runs.append(tilegauge.bench(PROBLEMS, **options))
        tiny_runs.append(tilegauge.bench(TINY, **options))
        identical.append(tilegauge.compare(ten, ten, inputs=INPUTS, budget=BUDGET, **options))
        if number % (RUNS // SLOWDOWNS) == 0:
            slowed.append(tilegauge.compare(ten, eleven, inputs=INPUTS, budget=BUDGET, **options))
    rows = [row for result in (*runs, *tiny_runs, *identical, *slowed) for row in result.results]
    assert all(row["status"] == "ok" for row in rows)
    yield from saved_rows(runs, tiny_runs, identical)
    yield ["False regressions in alternation", spanned(identical)]
    yield ["10% more work, in alternation", f"caught in {spanned(slowed)}"]


TABLES = {
    "comparisons": Table(["What", "Measured:"], {"verdicts": partial(in_scratch, verdicts)}),
}

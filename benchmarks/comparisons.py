"""How often `compare` cries wolf on this machine, how often it catches a real slowdown, and what large pages cost.

Run it on an idle machine. The pages need Chromium and 3 GB of memory.
"""

import itertools
import shutil
import statistics
import subprocess
import sys
import time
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


def saved_rows(runs, identical):
    # Half the benchmark lies between the two runs of a pair, and each run is once A and once B.
    pairs = [(run, runs[(number + len(runs) // 2) % len(runs)]) for number, run in enumerate(runs)]
    compared = [tilegauge.compare(*pair) for pair in pairs]
    every_pair = tally([tilegauge.compare(*pair) for pair in itertools.permutations(runs, 2)])
    yield ["False regressions, saved runs", f"{tally(compared)}; over all ordered pairs, {every_pair}"]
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
    caught = [
        str(sum(bool(tilegauge.compare(a, with_rows(b, partial(slowed, factor))).regressions) for a, b in pairs))
        for factor in (1.1, 1.5, 2, 3)
    ]
    yield [
        "Saved runs, one row's times multiplied by 1.1, 1.5, 2 and 3",
        f"caught in {', '.join(caught)} of {len(pairs)}",
    ]
    yield [
        "`cannot tell` on identical work: saved rows; alternations",
        f"{undecided(compared)}; {undecided(identical)}",
    ]


def verdicts(folder):
    ten, eleven = module(folder, 10), module(folder, 11)
    options = {"threads": 2, "cache_dir": folder / "cache"}
    tilegauge.bench(PROBLEMS, compile_only=True, **options)
    runs, identical, slowed = [], [], []
    for number in range(RUNS):
        runs.append(tilegauge.bench(PROBLEMS, **options))
        identical.append(tilegauge.compare(ten, ten, inputs=INPUTS, budget=BUDGET, **options))
        if number % (RUNS // SLOWDOWNS) == 0:
            slowed.append(tilegauge.compare(ten, eleven, inputs=INPUTS, budget=BUDGET, **options))
    rows = [row for result in (*runs, *identical, *slowed) for row in result.results]
    assert all(row["status"] == "ok" for row in rows)
    yield from saved_rows(runs, identical)
    yield ["False regressions in alternation", spanned(identical)]
    yield ["10% more work, in alternation", f"caught in {spanned(slowed)}"]


def pages(folder):
    from captures import record
    from playwright.sync_api import sync_playwright

    sweep = tilegauge.bench(PROBLEMS, cache_dir=folder / "cache")
    rows = [row | {"name": f"{row['name']}_{copy}"} for copy in range(1250) for row in sweep.results]
    (folder / "rows.json").write_text(replace(sweep, results=rows).to_json())
    commands = {
        "A sweep of 5,000 rows": ["report", folder / "rows.json"],
        "A comparison of 5,000 rows": ["compare", folder / "rows.json", folder / "rows.json"],
        "The 315 MB capture": ["report", record(folder)[-1]],
    }
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for title, command in commands.items():
            path, page, times = folder / "page.html", browser.new_page(), [time.monotonic()]
            subprocess.run([sys.executable, "-m", "tilegauge", *command, "-o", path], check=True, capture_output=True)
            times.append(time.monotonic())
            page.goto(path.as_uri())
            page.wait_for_selector("html[data-drawn]")
            times.append(time.monotonic())
            page.locator("th.n").first.click()
            page.wait_for_selector("th[aria-sort]")
            made, drawn, ordered = np.diff([*times, time.monotonic()])
            size = f"{path.stat().st_size / 1e6:.1f} MB"
            yield [title, size, f"{made:.1f} s", f"{drawn:.1f} s", f"{ordered:.2f} s"]
            page.close()


TABLES = {
    "comparisons": Table(["What", "Measured:"], {"verdicts": partial(in_scratch, verdicts)}),
    "pages": Table(["Page", "Size", "Written in", "Drawn in", "Sorted in"], {"pages": partial(in_scratch, pages)}),
}

"""What large pages cost to make, and to use in headless Chromium. It needs 3 GB of memory."""

import resource
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

from playwright.sync_api import sync_playwright
from tables import Table, in_scratch

import tilegauge

ROWS = 10_000
MOST_CPU_S = 2.4  # to make the page of a sweep of so many rows
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def sweep_file(folder):
    """Saves a real sweep, with each row under many names."""
    problems = [tilegauge.Matmul(m=size, n=256, k=256) for size in (1, 16, 64, 256)]
    sweep = tilegauge.bench(problems, cache_dir=folder / "cache")
    rows = [row | {"name": f"{row['name']}_{copy}"} for copy in range(ROWS // len(problems)) for row in sweep.results]
    (folder / "rows.json").write_text(replace(sweep, results=rows).to_json())
    return folder / "rows.json"


def cpu_seconds(*arguments):
    """Returns the CPU time of a whole process of tilegauge."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "tilegauge", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def page_row(title, command, folder, most_cpu_s=None):
    path = folder / "page.html"
    made_s = min(cpu_seconds(*command, "-o", path) for _ in range(3))
    if most_cpu_s and made_s > most_cpu_s:
        sys.exit(f"{title}: its page took {made_s:.1f} s of CPU time, where {most_cpu_s} s are allowed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        started = time.monotonic()
        page.goto(path.as_uri())
        page.wait_for_selector("html[data-drawn]")
        drawn = time.monotonic()
        page.locator("th.n").first.click()
        page.wait_for_selector("th[aria-sort]")
        sorted_s = time.monotonic() - drawn
    size = f"{path.stat().st_size / 1e6:.1f} MB"
    return [title, size, f"{made_s:.1f} s", f"{drawn - started:.1f} s", f"{sorted_s:.2f} s"]


def results(folder):
    rows = sweep_file(folder)
    yield page_row(f"A sweep of {ROWS:,} rows", ["report", rows], folder, MOST_CPU_S)
    yield page_row(f"A comparison of {ROWS:,} rows", ["compare", rows, rows], folder)


def capture(folder):
    from captures import record

    yield page_row("The 315 MB capture", ["report", record(folder)[-1]], folder)


TABLES = {
    "pages": Table(
        ["Page", "Size", "CPU time to make", "Drawn in", "Sorted in"],
        {"results": partial(in_scratch, results), "capture": partial(in_scratch, capture)},
    ),
}

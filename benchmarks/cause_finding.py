"""Whether `tilegauge profile` names the right cause first, names none near the roof, and how long that takes it.

Each program is profiled from its source, and again as a bare module, of which neither the work nor the roof is known.
"""

import statistics
import time
from functools import partial

import networks
from cause_programs import HELD_OUT, HELD_OUT_NEAR_ROOF, NEAR_ROOF, SLOW
from tables import Table, in_scratch

import tilegauge

THREADS = 2
TIMING = {"threads": THREADS, "repeat": 30}
LEAST_GAIN = 1.25  # of a change that removes a cause
LEAST_SLOW_PROGRAMS, LEAST_RIGHT = 20, 0.9
MOST_ADDED_S = 3


def first_cause(row):
    """Returns the kind that explains most of a call's time, among the row's own and the slowest kernel's first."""
    kernel = row["kernels"][0]
    assert "causes_reason" not in row, row["causes_reason"]
    shares = {cause["kind"]: cause["share"] for cause in row["causes"]}
    for cause in kernel.get("causes", ())[:1]:
        shares[cause["kind"]] = cause["share"] * kernel["total_ns"] / row["median_ns"]
    return max(shares, key=shares.get, default="none")


def profiles(program, folder):
    """Returns the row of the source, and that of the bare module."""
    module = program.compiled(folder / "program.mlir")
    options = {**TIMING, "arch": program.arch, "compile_flags": list(program.flags)}
    rows = tilegauge.profile(folder / "program.mlir", **options).results + tilegauge.profile(module, **TIMING).results
    assert all(row["median_ns"] for row in rows), rows
    return rows


def slow(name, case, folder):
    source, bare = profiles(case.program, folder)
    (changed,) = tilegauge.profile(case.changed.compiled(folder / "changed.mlir"), **TIMING).results
    is_between = "between_kernels" in case.kinds
    before_ns, after_ns = (row["median_ns"] if is_between else row["kernels"][0]["total_ns"] for row in (bare, changed))
    label, gain = f"{name}; then {case.change}", f"{before_ns / after_ns:.1f}"
    yield [label, gain, " or ".join(case.kinds), *map(first_cause, (source, bare))]


def near_roof(name, program, folder):
    source, bare = profiles(program, folder)
    percent = source["kernels"][0].get("roof_percent")
    roof = f"at {percent:.0f}% of its roof" if percent else "near its roof"
    yield [f"{name}, {roof}", "", "none", *map(first_cause, (source, bare))]


def added_time():
    """Times the step of a profile that looks for causes, from its report of progress to the end."""
    began = []

    def note(progress):
        if progress.activity == "looking for causes":
            began.append(time.monotonic())

    (row,) = tilegauge.profile(networks.resnet50(), threads=THREADS, repeat=3, on_progress=note).results
    added_s = time.monotonic() - began[0]
    examined = [kernel for kernel in row["kernels"] if kernel.get("causes_from") == "samples"]
    assert added_s <= MOST_ADDED_S and examined, added_s
    what = f"{len(examined)} kernels, with {sum(kernel['share'] for kernel in examined):.0%} of the time"
    yield [f"ResNet-50: causes of {what}", f"{added_s:.1f} s"]


def totals(rows):
    """A program counts only if its change made it faster on this CPU."""
    slow_rows = [row for row in rows if row[1] and float(row[1]) >= LEAST_GAIN]
    near_rows = [row for row in rows if not row[1]]
    right = [statistics.mean(row[at] in row[2].split(" or ") for row in slow_rows) for at in (3, 4)]
    unaccused = [statistics.mean(row[at] == "none" for row in near_rows) for at in (3, 4)]
    assert len(slow_rows) >= LEAST_SLOW_PROGRAMS and min(right) >= LEAST_RIGHT and min(unaccused) == 1, rows
    gains, kinds = [float(row[1]) for row in slow_rows], {row[2] for row in slow_rows}
    cells = f"{len(slow_rows)} slow ones", f"{min(gains)} to {max(gains)}", f"{len(kinds)} kinds"
    yield [*cells, *(f"{share:.0%} right" for share in right)]
    yield [f"{len(near_rows)} near their roof", "", "none", *(f"{share:.0%} right" for share in unaccused)]


COLUMNS = ["Programs", "The change's gain", "Right cause:", "From the source:", "From the bare module:"]
PARTS = {name: partial(in_scratch, slow, name, case) for name, case in (SLOW | HELD_OUT).items()}
PARTS |= {name: partial(in_scratch, near_roof, name, one) for name, one in (NEAR_ROOF | HELD_OUT_NEAR_ROOF).items()}
TABLES = {
    "causes": Table(COLUMNS, PARTS, totals, is_summarized=True),
    "causes_time": Table(["What", "Added to the profile"], {"resnet50": added_time}),
}

"""Whether `bisect` finds the change in AVX2 matmuls after IREE 3.11, and names its tiles."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from tables import Table, in_scratch

from tilegauge.core.releases import find_iree

RELEASES, FIRST_CHANGE = ("3.11", "3.12", "3.13", "3.14"), "3.12"
INSTALLS = Path(__file__).resolve().parents[1] / "build"  # the tests' own
LAYERS = """func.func @main(%x: tensor<128x256xf32>, %w: tensor<256x512xf32>, %v: tensor<512x128xf32>) -> tensor<128x128xf32> {
  %zero = arith.constant dense<0.0> : tensor<128x512xf32>
  %h = linalg.matmul ins(%x, %w : tensor<128x256xf32>, tensor<256x512xf32>)
    outs(%zero : tensor<128x512xf32>) -> tensor<128x512xf32>
  %t = math.tanh %h : tensor<128x512xf32>
  %start = arith.constant dense<0.0> : tensor<128x128xf32>
  %y = linalg.matmul ins(%t, %v : tensor<128x512xf32>, tensor<512x128xf32>)
    outs(%start : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %y : tensor<128x128xf32>
}
"""  # noqa: E501


def bisected(releases, scratch):
    """Returns the command's result, its text, and the seconds that it took with its reproducer."""
    for number in releases:
        find_iree(number, INSTALLS)
    (scratch / "cache" / "releases").mkdir(parents=True)
    for installed in (INSTALLS / "releases").glob("iree-*"):
        (scratch / "cache" / "releases" / installed.name).symlink_to(installed)
    (scratch / "layers.mlir").write_text(LAYERS)
    tilegauge = [sys.executable, "-m", "tilegauge"]
    command = [
        *tilegauge,
        "bisect",
        "layers.mlir",
        "--arch=x86-64-v3",
        "--cache-dir=cache",
        "--format=json",
        "-o",
        "bug",
    ]
    started = time.monotonic()
    done = subprocess.run([*command, *(f"--iree={one}" for one in releases)], cwd=scratch, stdout=subprocess.PIPE)
    seconds = time.monotonic() - started
    (scratch / "found.json").write_bytes(done.stdout)
    text = subprocess.check_output([*tilegauge, "report", "found.json"], cwd=scratch, text=True)
    return json.loads(done.stdout), text, seconds


def across_the_change(scratch):
    result, text, seconds = bisected(RELEASES, scratch)
    assert result["summary"]["first_change"] == FIRST_CHANGE, text
    row = next(row for row in result["results"] if row["name"] == FIRST_CHANGE)
    tiles = next(one for kernel in row["kernels"] for one in kernel.get("changes", ()) if one["what"] == "tiles")
    for report in (" ".join(text.split()), (scratch / "bug" / "issue.md").read_text()):
        assert tiles["a"] in report and tiles["b"] in report, report
    assert subprocess.run(["sh", "bug/run.sh"], cwd=scratch, capture_output=True).returncode == 1
    shown = " to ".join(tiles[side].rpartition(" = ")[2] for side in "ab")
    yield ", ".join(RELEASES), FIRST_CHANGE, f"{1 / row['ratio']:.0f}x", shown, f"{seconds:.0f} s"


def after_the_change(scratch):
    result, text, seconds = bisected(RELEASES[1:], scratch)
    assert result["summary"]["first_change"] is None, text
    yield ", ".join(RELEASES[1:]), "none", "", "", f"{seconds:.0f} s"


TABLES = {
    "bisection": Table(
        ("Releases", "First change:", "Faster by", "Vector tiles:", "Search and reproducer"),
        {"across": partial(in_scratch, across_the_change), "after": partial(in_scratch, after_the_change)},
    )
}

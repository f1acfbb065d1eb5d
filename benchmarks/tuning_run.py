"""Tunes a model through the command line from a cold cache, and watches its memory."""

import sys
import tempfile
import time
from contextlib import suppress

from alternation import BIN, THREADS

# isort: split
import numpy as np
import psutil


def tree_rss_bytes(process):
    """Returns the memory of a process and all below it. Pages that they share count once for each."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_info().rss
    return total


def tuned(model, cases, budget_s, folder, *flags):
    """Returns the wall time and the peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(cases):
            np.savez(f"{scratch}/case{number}.npz", **case)
        flags += (*(f"--case={scratch}/case{number}.npz" for number in range(len(cases))), f"--budget={budget_s}s")
        flags += (f"--threads={THREADS}", "--verbose", f"--cache-dir={scratch}/cache")
        started, peak = time.monotonic(), 0
        with psutil.Popen([BIN / "tilegauge", "tune", model, *flags, "-o", folder], stdout=sys.stderr) as process:
            while process.poll() is None:
                peak = max(peak, tree_rss_bytes(process))
                time.sleep(0.2)
        if process.returncode:
            sys.exit(f"tuning {model.name} failed")
        return time.monotonic() - started, peak

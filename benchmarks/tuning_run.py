"""Has the command line deliver a model's folder from a cold cache, and watches its memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from alternation import BIN, THREADS, Module, alternate

# isort: split
import numpy as np
import psutil
from tables import RUN


def tree_rss_bytes(process):
    """Returns the memory of a process and all below it. Pages that they share count once for each."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_info().rss
    return total


def delivered(workload, output, verb="tune", source=None, threads=THREADS):
    """Returns the model's folder, the wall time and the peak memory. `source` holds another commit's tilegauge."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*workload.flags, f"--threads={threads}", f"--cache-dir={scratch}/cache"]
        if verb == "tune":
            flags += ["--verbose", f"--budget={workload.budget_s}s"] if workload.budget_s else ["--verbose"]
        for number, case in enumerate(workload.cases):
            np.savez(f"{scratch}/case{number}.npz", **case)
            flags.append(f"--case={scratch}/case{number}.npz")
        command = [BIN / "tilegauge", verb, workload.model, *flags, "-o", output]
        environment = {**os.environ, "PYTHONPATH": str(source)} if source else None
        started, peak = time.monotonic(), 0
        with psutil.Popen(command, stdout=sys.stderr, env=environment) as process:
            while process.poll() is None:
                peak = max(peak, tree_rss_bytes(process))
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.2)
        if process.returncode:
            sys.exit(f"`{verb}` of {workload.model.name} failed")
        return Path(output, workload.model.stem), time.monotonic() - started, peak


def kept_delivery(name, workload, verb):
    """Does the same, but only once for all the tables that time this model."""
    output = RUN.deliveries / f"{name}.{verb}"
    if not (figures := output / "figures.json").exists():
        shutil.rmtree(output, ignore_errors=True)
        figures.write_text(json.dumps(delivered(workload, output, verb)[1:]))
    return output / workload.model.stem, *json.loads(figures.read_text())


def row_of(folder):
    (row,) = json.loads((folder.parent / "result.json").read_text())["results"]
    return row


def aligned(array):
    """Returns a copy that starts on a cache line, for us and the peers alike. The loader would copy any other."""
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def require_stock_rebuild(folder):
    """Fails unless stock iree-compile makes the folder's very module of its source and flags."""
    with tempfile.TemporaryDirectory() as scratch:
        (source,), again = folder.glob("source.mlir*"), Path(scratch, "again.vmfb")
        subprocess.run([BIN / "iree-compile", "@flags.txt", source.name, "-o", again], cwd=folder, check=True)
        assert again.read_bytes() == (folder / "tuned.vmfb").read_bytes(), f"{folder} is rebuilt to other bytes"


def keep_module(workload, verb, source, path):
    """Puts the module that this source's tilegauge delivers at the path, unless it is there already."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (delivered(workload, scratch, verb, source)[0] / "tuned.vmfb").replace(path)
    return path


def against(workload, ours, theirs):
    """Returns the two modules' times, and their ratio in alternation: geometric means over the unseen inputs."""
    modules, figures = {"tuned": Module(ours), "other": Module(theirs)}, []
    for feed in workload.unseen:
        calls = {name: module.bound(map(module.upload, feed.values())) for name, module in modules.items()}
        times, ratios = alternate(calls, 0.1, max(9, 31 // len(workload.unseen)))
        figures.append((times["tuned"], times["other"], ratios["other"]))
    return map(statistics.geometric_mean, zip(*figures, strict=True))

"""How fast tuned kernels are, against vendor libraries and against IREE's stock flags.

Tunes a list of problems through the command line from a cold cache, rebuilds each winner with stock iree-compile,
and times it afresh. The timing here shares no code with tilegauge's own.

The sizes in problems.csv are layers of real networks, as listed by DeepBench (db_*), iree-kernel-benchmark (unet_*,
llama13b_*) and oneDNN's benchdnn (the rest).
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from alternation import BIN, HOST, THREADS, alternate, delivered_call, onnx_session

# isort: split
import numpy as np
from tables import RUN, Table
from tuning_run import aligned, require_stock_rebuild

from tilegauge.frontends.lists.reader import read_list

STOCK = {
    "none": [],
    "data tiling": ["--iree-opt-data-tiling"],
    "O3 + data tiling + im2col": [
        "--iree-opt-level=O3",
        "--iree-opt-data-tiling",
        "--iree-global-opt-use-im2col-for-convs",
    ],
}
PROBLEMS = Path(__file__).with_name("problems.csv")
LISTED = {problem.name: problem for problem in read_list(PROBLEMS, {})}
BUDGETS = {"tune": "8s", "build": "0.001s"}  # `build` takes no list; a budget that nothing fits gives its module
BURST_S, ROUNDS = 0.02, 9


def checked_call(folder, case):
    call, output = delivered_call(folder, map(aligned, case.inputs))
    np.testing.assert_allclose(output, case.expected[0].values, rtol=1e-4, atol=1e-3)
    return call


def peer_call(peer):
    """Each library at its best: a preallocated result, and for ONNX Runtime constant weights in its own layout."""
    output = aligned(np.zeros_like(peer.case.expected[0].values))
    if peer.model is None:
        inputs = zip(map(aligned, peer.case.inputs), peer.transposed, strict=True)
        lhs, rhs = (array.mT if flip else array for array, flip in inputs)
        return lambda: np.matmul(lhs, rhs, out=output)
    session = onnx_session(peer.model)
    binding, image = session.io_binding(), aligned(peer.case.inputs[0])
    binding.bind_cpu_input("input", image)
    binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)
    return lambda keep=(image, output): session.run_with_iobinding(binding)


def rows(name):
    scenario = LISTED[name].scenario()
    case = scenario.cases()[-1]
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--budget={BUDGETS[RUN.verb]}", f"--threads={THREADS}", f"--filter={name}"]
        flags.append(f"--cache-dir={scratch}/cache")
        output = Path(scratch, "tuned")
        subprocess.run([BIN / "tilegauge", "tune", PROBLEMS, *flags, "-o", output], check=True, stdout=sys.stderr)
        (row,) = json.loads((output / "result.json").read_text())["results"]
        require_stock_rebuild(folder := output / row["folder"])
        calls = {"tuned": checked_call(folder, case), "peer": peer_call(scenario.peer())}
        for label, flags in STOCK.items():
            stock = shutil.copytree(folder, Path(scratch, label))  # so that the same loader calls it
            command = [BIN / "iree-compile", "-", *HOST, *flags, "-o", stock / "tuned.vmfb"]
            if subprocess.run(command, input=scenario.program.source.encode(), capture_output=True).returncode == 0:
                calls[label] = checked_call(stock, case)
        times, ratios = alternate(calls, BURST_S, ROUNDS)
    figures = 1e3 * times["tuned"], ratios["peer"], ratios["none"], min(ratios[one] for one in STOCK if one in ratios)
    yield [name, *(f"{figure:.2f}" for figure in figures), row["config"].split()[0]]


def means(rows):
    for label, ops in {"matmuls": ["matmul"], "convolutions": ["conv2d"], "all": ["matmul", "conv2d"]}.items():
        columns = zip(*(map(float, row[2:5]) for row in rows if LISTED[row[0]].op in ops), strict=True)
        yield [f"geometric mean of {label}", "", *(f"{statistics.geometric_mean(one):.2f}" for one in columns), ""]


COLUMNS = ["Problem", "Our ms", "Of the peer's speed", "Times the default", "Times the best stock flags", "Rewrite:"]
TABLES = {"kernels": Table(COLUMNS, {name: partial(rows, name) for name in LISTED}, means, has_untuned_form=True)}

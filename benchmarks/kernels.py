"""How fast tuned kernels are, against vendor libraries and against IREE's stock flags.

Tunes a list of problems through the command line from a cold cache, rebuilds each winner with stock iree-compile,
and times it afresh. The timing here shares no code with tilegauge's own.

The sizes in problems.csv are layers of real networks, as listed by DeepBench (db_*), iree-kernel-benchmark (unet_*,
llama13b_*) and oneDNN's benchdnn (the rest).
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from alternation import BIN, HOST, THREADS, alternate, iree_call, onnx_session

# isort: split
import numpy as np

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
TURN_S = 0.03


def checked_call(path, case):
    call, output = iree_call(path, case.inputs)
    np.testing.assert_allclose(output, case.expected[0].values, rtol=1e-4, atol=1e-3)
    return call


def peer_call(peer):
    """Each library at its best: a preallocated result, and for ONNX Runtime constant weights in its own layout."""
    output = np.empty_like(peer.case.expected[0].values, order="C")
    if peer.model is None:
        lhs, rhs = (array.mT if flip else array for array, flip in zip(peer.case.inputs, peer.transposed, strict=True))
        return lambda: np.matmul(lhs, rhs, out=output)
    session = onnx_session(peer.model)
    binding, image = session.io_binding(), np.ascontiguousarray(peer.case.inputs[0])
    binding.bind_cpu_input("input", image)
    binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)
    return lambda keep=(image, output): session.run_with_iobinding(binding)


def measure(problem, row, folder):
    scenario, here = problem.scenario(), folder / row["folder"]
    case = scenario.cases()[-1]
    (here / "tuned.vmfb").unlink()
    subprocess.run([BIN / "iree-compile", "@flags.txt", "source.mlir", "-o", "tuned.vmfb"], cwd=here, check=True)
    calls = {"tuned": checked_call(here / "tuned.vmfb", case), "peer": peer_call(scenario.peer())}
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in STOCK.items():
            module = Path(scratch, "stock.vmfb")
            command = [BIN / "iree-compile", "-", *HOST, *flags, "-o", module]
            if subprocess.run(command, input=scenario.program.source.encode(), capture_output=True).returncode == 0:
                calls[name] = checked_call(module, case)
    times, ratios = alternate(calls, TURN_S)
    return {
        "name": problem.name,
        "op": problem.op,
        "ms": 1e3 * times["tuned"],
        "peer": ratios["peer"],
        "default": ratios["none"],
        "stock": min(ratios[name] for name in STOCK if name in ratios),
        "rewrite": row["config"].split()[0],
        "elapsed_s": row["elapsed_s"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, nargs="?", default=PROBLEMS, help="a .csv list of f32 problems")
    parser.add_argument("--budget", type=int, default=10, help="seconds for each problem")
    parser.add_argument("--filter", default="*")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/tuned"))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        flags = [f"--budget={args.budget}s", f"--threads={THREADS}", f"--filter={args.filter}", f"--cache-dir={cache}"]
        subprocess.run(
            [BIN / "tilegauge", "tune", args.problems, *flags, "-o", args.output], check=True, stdout=sys.stderr
        )
        wall_s = time.monotonic() - started
    result = json.loads((args.output / "result.json").read_text())
    problems = {problem.name: problem for problem in read_list(args.problems, {})}

    print(f"{result['machine']}\n")
    print("| Problem | Tuned ms | Of the peer's speed | Times the default | Times the best stock flags | Rewrite |")
    print("|---|--:|--:|--:|--:|---|")
    rows = []
    for row in result["results"]:
        rows.append(measure(problems[row["name"]], row, args.output))
        print(
            "| {name} | {ms:.2f} | {peer:.2f} | {default:.2f} | {stock:.2f} | {rewrite} |".format(**rows[-1]),
            flush=True,
        )

    def mean(key, op=None):
        values = [row[key] for row in rows if op in (None, row["op"])]
        return statistics.geometric_mean(values) if values else float("nan")

    longest_s = max(row["elapsed_s"] for row in rows)
    print(f"\nMatmuls, of OpenBLAS's speed: {mean('peer', 'matmul'):.2f}")
    print(f"Convolutions, of ONNX Runtime's speed: {mean('peer', 'conv2d'):.2f}")
    print(f"Times the default: {mean('default'):.2f}")
    print(f"Times the best stock flags: {mean('stock'):.2f}; least {min(row['stock'] for row in rows):.2f}")
    print(f"Budget used: {wall_s / len(rows) / args.budget:.1%} in all, {longest_s / args.budget:.1%} at most")


if __name__ == "__main__":
    main()

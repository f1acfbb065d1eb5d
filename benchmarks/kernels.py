"""How fast tuned kernels are, against vendor libraries and against IREE's stock flags.

Tunes a list of problems through the command line from a cold cache, rebuilds each winner with stock iree-compile,
and times it afresh. The timing here shares no code with tilegauge's own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

THREADS = 2
os.environ["OPENBLAS_NUM_THREADS"] = str(THREADS)
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import iree.runtime as rt  # noqa: E402
import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

from tilegauge.ops.lists import read_list  # noqa: E402

BIN = Path(sys.executable).parent
HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
STOCK = {
    "none": [],
    "data tiling": ["--iree-opt-data-tiling"],
    "O3 + data tiling + im2col": [
        "--iree-opt-level=O3",
        "--iree-opt-data-tiling",
        "--iree-global-opt-use-im2col-for-convs",
    ],
}
ROUNDS = 21
TURN_S = 0.03


def iree_call(path, case):
    """Checks the module's answer, and returns a call with the operands already on the device."""
    config = rt.Config("local-task")
    module = rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
    context = rt.VmContext(config.vm_instance, modules=[*config.default_vm_modules, module])
    function, arguments = module.lookup_function("main"), rt.VmVariantList(3)
    for array in case.inputs:
        arguments.push_ref(rt.asdevicearray(config.device, array)._buffer_view)

    def call():
        results = rt.VmVariantList(1)
        context.invoke(function, arguments, results)
        return results

    output = rt.DeviceArray(config.device, call().get_as_object(0, rt.HalBufferView)).to_host()
    np.testing.assert_allclose(output, case.expected[0].values, rtol=1e-4, atol=1e-3)
    return call


def peer_call(peer):
    """Each library at its best: a preallocated result, and for ONNX Runtime constant weights in its own layout."""
    output = np.empty_like(peer.case.expected[0].values, order="C")
    if peer.onnx_model is None:
        lhs, rhs = (array.mT if flip else array for array, flip in zip(peer.case.inputs, peer.transposed, strict=True))
        return lambda: np.matmul(lhs, rhs, out=output)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(peer.onnx_model, options)
    binding, image = session.io_binding(), np.ascontiguousarray(peer.case.inputs[0])
    binding.bind_cpu_input("input", image)
    binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)
    return lambda keep=(image, output): session.run_with_iobinding(binding)


def turn(call):
    """The median of one turn, after a warm-up call. Waits until no library's threads spin any more."""
    call()
    samples, end = [], time.perf_counter() + TURN_S
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    while True:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return statistics.median(samples)


def measure(problem, row, folder):
    workload, here = problem.workload(), folder / row["folder"]
    case = workload.cases()[-1]
    (here / "tuned.vmfb").unlink()
    subprocess.run([BIN / "iree-compile", "@flags.txt", "source.mlir", "-o", "tuned.vmfb"], cwd=here, check=True)
    calls = {"tuned": iree_call(here / "tuned.vmfb", case), "peer": peer_call(workload.peer())}
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in STOCK.items():
            module = Path(scratch, "stock.vmfb")
            command = [BIN / "iree-compile", "-", *HOST, *flags, "-o", module]
            if subprocess.run(command, input=workload.program.source.encode(), capture_output=True).returncode == 0:
                calls[name] = iree_call(module, case)
    turns = {name: [] for name in calls}
    for number in range(ROUNDS):
        for name in random.Random(number).sample(list(calls), len(calls)):
            turns[name].append(turn(calls[name]))
    ratios = {
        name: statistics.median(theirs / ours for theirs, ours in zip(times, turns["tuned"], strict=True))
        for name, times in turns.items()
    }
    return {
        "name": problem.name,
        "op": problem.op,
        "ms": 1e3 * statistics.median(turns["tuned"]),
        "peer": ratios["peer"],
        "default": ratios["none"],
        "stock": min(ratios[name] for name in STOCK if name in ratios),
        "layout": row["config"].split()[0],
        "elapsed_s": row["elapsed_s"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="a .csv list of f32 problems")
    parser.add_argument("--budget", type=int, default=30, help="seconds for each problem")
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
    rt.flags.parse_flags(f"--task_topology_group_count={THREADS}")

    print(f"{result['machine']}\n")
    print("| Problem | Tuned ms | Of the peer's speed | Times the default | Times the best stock flags | Layout |")
    print("|---|--:|--:|--:|--:|---|")
    rows = []
    for row in result["results"]:
        rows.append(measure(problems[row["name"]], row, args.output))
        print(
            "| {name} | {ms:.2f} | {peer:.2f} | {default:.2f} | {stock:.2f} | {layout} |".format(**rows[-1]), flush=True
        )

    def mean(key, op=None):
        values = [row[key] for row in rows if op in (None, row["op"])]
        return statistics.geometric_mean(values) if values else float("nan")

    longest_s = max(row["elapsed_s"] for row in rows)
    print(f"\nMatmuls, of OpenBLAS's speed: {mean('peer', 'matmul'):.2f} (target 0.9)")
    print(f"Convolutions, of ONNX Runtime's speed: {mean('peer', 'conv2d'):.2f} (target 0.8)")
    print(f"Times the default: {mean('default'):.2f}")
    print(
        f"Times the best stock flags: {mean('stock'):.2f} (target 1.3); least {min(row['stock'] for row in rows):.2f}"
    )
    print(f"Budget used: {wall_s / len(rows) / args.budget:.1%} in all, {longest_s / args.budget:.1%} at most")


if __name__ == "__main__":
    main()

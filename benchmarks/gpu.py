"""Tunes matmuls, a convolution, attention and one model on a GPU, and prints their times beside the vendor's.

It needs no network and no installed tilegauge: only the packages that tilegauge depends on, Triton and PyTorch.
`--target vulkan --shrink 16` tries the script itself on a software driver.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilegauge
from tilegauge import Attention, Conv2d, Matmul
from tilegauge.runtime.worker.peers import gpu_libraries
from tilegauge.runtime.worker.torch_ops import Replayed

BLOCKS, TOKENS, WIDTH = 4, 512, 768  # of the model, whose blocks are a transformer's feed-forward layers
LARGE_BUDGET_S, SMALL_BUDGET_S, MODEL_BUDGET_S = 30, 20, 90


def problems(shrink):
    """Returns each with its budget."""

    def matmul(*sizes, **more):
        return Matmul(**{name: max(1, size // shrink) for name, size in zip("mnk", sizes, strict=True)}, **more)

    large = [matmul(3456, 1024, 2048, dtype="f16"), matmul(2560, 2560, 2560, dtype="f16"), matmul(3456, 1024, 2048)]
    small = [
        matmul(2048, 2048, 2048, dtype="i8", trans_b=1),
        matmul(128, 128, 12288, dtype="f16"),
        matmul(1, 4096, 4096, dtype="f16"),
        matmul(128, 1536, 384, dtype="f16"),
        Conv2d(
            batch=max(1, 8 // shrink),
            in_h=28,
            in_c=128 // shrink,
            out_c=128 // shrink,
            kernel_h=3,
            pad_h=1,
            dtype="f16",
        ),
        Attention(heads=16 // shrink, seq=1024 // shrink, head_dim=64, dtype="f16"),
    ]
    return [*((one, LARGE_BUDGET_S) for one in large), *((one, SMALL_BUDGET_S) for one in small)]


def model_source(tokens, weights):
    """x + relu(x @ up) @ down for each pair of weights, with the sums in f32."""
    lines, x = [], "%x0"
    same = "affine_map<(i, j) -> (i, j)>"
    loops = 'iterator_types = ["parallel", "parallel"]'
    for at, matrix in enumerate(weights):
        depth, width = matrix.shape
        left, right, wide, narrow = (
            f"tensor<{rows}x{columns}x{dtype}>"
            for rows, columns, dtype in (
                (tokens, depth, "f16"),
                (depth, width, "f16"),
                (tokens, width, "f32"),
                (tokens, width, "f16"),
            )
        )
        other, step = (f"%x{at - 1}", "addf %r, %o") if at % 2 else (None, "maximumf %r, %none")
        inputs = f"%s{at}, {other} : {wide}, {narrow}" if other else f"%s{at} : {wide}"
        lines += [
            f'%w{at} = arith.constant dense<"0x{matrix.tobytes().hex()}"> : {right}',
            f"%e{at} = tensor.empty() : {wide}",
            f"%z{at} = linalg.fill ins(%zero : f32) outs(%e{at} : {wide}) -> {wide}",
            f"%s{at} = linalg.matmul ins({x}, %w{at} : {left}, {right}) outs(%z{at} : {wide}) -> {wide}",
            f"%n{at} = tensor.empty() : {narrow}",
            f"%x{at + 1} = linalg.generic {{indexing_maps = [{', '.join([same] * (3 if other else 2))}], {loops}}}",
            f"    ins({inputs}) outs(%n{at} : {narrow}) {{",
            f"^bb0(%sum: f32, {'%o: f16, ' if other else ''}%unused: f16):",
            "  %r = arith.truncf %sum : f32 to f16",
            f"  %y = arith.{step} : f16",
            "  linalg.yield %y : f16",
            f"}} -> {narrow}",
        ]
        x = f"%x{at + 1}"
    head = [
        f"func.func @main(%x0: {narrow}) -> {narrow} {{",
        "%zero = arith.constant 0.0 : f32",
        "%none = arith.constant 0.0 : f16",
    ]
    return "\n".join([*head, *lines, f"return {x} : {narrow}", "}", ""])


def feed_forward(x, weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + (x @ up).clip(min=0) @ down
    return x


def pytorch_ns(x, weights):
    import torch

    x, *weights = (torch.from_numpy(array).cuda() for array in (x, *weights))
    return statistics.median(Replayed(lambda: feed_forward(x, weights)).measure(500_000_000)["samples_ns"])


def model_row(folder, shrink, budget_s, options):
    """Our time is that of a whole call, and PyTorch's that of a CUDA graph."""
    rng, tokens, width = np.random.default_rng(0), TOKENS // shrink, WIDTH // shrink
    shapes = [(width, 4 * width), (4 * width, width)] * BLOCKS
    weights = [(rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float16) for shape in shapes]
    x = rng.standard_normal((tokens, width)).astype(np.float16)
    answer = feed_forward(x.astype(np.float32), [one.astype(np.float32) for one in weights]).astype(np.float16)
    (path := Path(folder, f"feed_forward_{BLOCKS}x{tokens}x{width}_f16.mlir")).write_text(model_source(tokens, weights))
    (row,) = tilegauge.tune(path, inputs=[x], expected_outputs=[answer], budget=budget_s, **options).results
    if row["median_ns"] and "torch" in gpu_libraries(""):
        row |= {"peer": "pytorch (GPU)", "peer_median_ns": pytorch_ns(x, weights)}
    return row


def line(row):
    default, tuned, vendor = (row.get(key) for key in ("default_median_ns", "median_ns", "peer_median_ns"))
    times = [f"{ns / 1e3:,.1f}" if ns else "" for ns in (default, tuned, vendor)]
    ratio = f"{vendor / tuned:.2f}" if tuned and vendor else ""
    search = [
        stage["seconds"]
        for stage in row.get("time_spent", ())
        if stage["stage"] in ("compiling", "verifying", "timing")
    ]
    each = f"{sum(search) / row['candidates']:.2f}" if row["candidates"] else ""
    return f"| {' | '.join([row['name'], row['status'], *times, row.get('peer', ''), ratio, each, row['config']])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda", choices=("cuda", "vulkan", "rocm"))
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16), help="divides sizes and budgets")
    args, started, rows = parser.parse_args(), time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        options = {"target": args.target, "arch": "host", "cache_dir": f"{folder}/cache"}
        for problem, budget_s in problems(args.shrink):
            print(f"tuning {problem.name}", file=sys.stderr)
            result = tilegauge.tune(problem, budget=budget_s / args.shrink, peer=True, **options)
            rows += result.results
        rows.append(model_row(folder, args.shrink, MODEL_BUDGET_S / args.shrink**0.5, options))
    machine = result.machine
    print(f"{machine['device']}, {machine['cores']} cores, Triton {machine.get('triton', 'not used')}\n")
    print("| Problem | Answers | Default us | Tuned us | Vendor us | Vendor | Of its speed | Seconds a try | Winner |")
    print("|---|---|--:|--:|--:|---|--:|--:|---|", *map(line, rows), sep="\n")
    print(f"\nIt took {time.monotonic() - started:.0f} s.")
    return any(row["status"] != "ok" for row in rows)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tilegauge.TilegaugeError as error:
        sys.exit(f"error: {error}")

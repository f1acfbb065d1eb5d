"""How fast tuned models are, against ONNX Runtime and against IREE's stock flags.

Tunes each network through the command line from a cold cache, rebuilds the winner with stock iree-compile, checks it on
inputs that the tuning never saw, and times it afresh.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from alternation import BIN, HOST, THREADS, alternate, iree_call, onnx_session

# isort: split
import networks
import numpy as np

DT, IM2COL = "--iree-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs"
EARLY_DT = "--iree-opt-experimental-early-data-tiling"
O3 = "--iree-opt-level=O3 --iree-llvmcpu-stack-allocation-limit=131072"
NHWC = "--iree-preprocessing-pass-pipeline=builtin.module(iree-preprocessing-convert-conv-to-channels-last)"
TEXT_STOCK = {"data tiling": DT, "early data tiling": EARLY_DT, "O3 + data tiling": f"{O3} {DT}"}
IMAGE_STOCK = {
    "early data tiling + im2col": f"{EARLY_DT} {IM2COL}",
    "O3 + data tiling + im2col": f"{O3} {DT} {IM2COL}",
    "O3 + data tiling + im2col + channels last": f"{O3} {DT} {IM2COL} {NHWC}",
}
RNG = np.random.default_rng(7)
TOKENS = RNG.integers(1000, 30000, (1, networks.TOKENS))
IMAGE = RNG.standard_normal((1, 3, 224, 224), np.float32)
NETWORKS = {
    "minilm": ([TOKENS, np.ones_like(TOKENS), np.zeros_like(TOKENS)], TEXT_STOCK),
    "resnet18": ([IMAGE], IMAGE_STOCK),
    "mobilenet_v2": ([IMAGE], IMAGE_STOCK),
    "distilgpt2": ([TOKENS], TEXT_STOCK),
}
DIMS = {"minilm": ["--dim=batch_size=1", f"--dim=sequence_length={networks.TOKENS}"]}
TURN_S = 0.1


def tree_rss_bytes(pid):
    """Of a process and all below it. Pages that they share count once for each."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
        return own + sum(map(tree_rss_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def tune(name, budget_s, folder):
    """The wall time and the peak memory."""
    with tempfile.TemporaryDirectory() as cache:
        flags = [f"--budget={budget_s}s", f"--threads={THREADS}", f"--cache-dir={cache}", *DIMS.get(name, [])]
        command, started, peak = [BIN / "tilegauge", "tune", getattr(networks, name)(), *flags], time.monotonic(), 0
        with subprocess.Popen([*command, "-o", folder], stdout=sys.stderr) as process:
            while process.poll() is None:
                peak = max(peak, tree_rss_bytes(process.pid))
                time.sleep(0.1)
        if process.returncode:
            sys.exit(f"tuning {name} failed")
        return time.monotonic() - started, peak


def measure(name, folder):
    (inputs, stock), here = NETWORKS[name], folder / name
    (row,) = json.loads((folder / "result.json").read_text())["results"]
    session = onnx_session(getattr(networks, name)())
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    (answer,) = session.run(None, feed)

    def built(module, *flags):
        command = [BIN / "iree-compile", *flags, "source.mlirbc", "-o", module]
        subprocess.run(command, cwd=here, check=True, capture_output=True)
        call, output = iree_call(here / module, inputs)
        np.testing.assert_allclose(output, answer, rtol=1e-3, atol=1e-3 * answer.std())
        (here / module).unlink()
        return call

    calls = {"tuned": built("again.vmfb", "@flags.txt"), "peer": lambda: session.run(None, feed)}
    for label, flags in stock.items():
        with suppress(subprocess.CalledProcessError):  # some sets do not compile some models
            calls[label] = built("stock.vmfb", *HOST, *flags.split())
    times, ratios = alternate(calls, TURN_S)
    default = built("stock.vmfb", *HOST)
    _, against_default = alternate({"tuned": calls["tuned"], "default": default}, TURN_S, rounds=7)
    best = min(stock.keys() & ratios.keys(), key=ratios.get)
    return (
        f"{1e3 * times['tuned']:.1f} | {1e3 * times['peer']:.1f} | {ratios['peer']:.2f} | "
        f"{against_default['default']:.2f} | {ratios[best]:.2f} ({best}) | "
        f"{row['stock_speedup']:.2f} ({row['stock_config']})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--budget", type=int, default=600, help="seconds for each network")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/tuned-models"))
    args = parser.parse_args()

    print(
        "| Network | Tuned ms | ONNX Runtime ms | Of its speed | Times the default | Times the best stock flags "
        "| The same, by `tune` | Budget used | Peak GB |\n|---|--:|--:|--:|--:|---|---|--:|--:|"
    )
    for name in args.networks:
        wall_s, peak = tune(name, args.budget, args.output / name)
        figures = measure(name, args.output / name)
        print(f"| {name} | {figures} | {wall_s / args.budget:.0%} | {peak / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()

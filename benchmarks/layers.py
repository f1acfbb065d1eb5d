"""How fast single layers are beside ONNX Runtime: attention by its length, and the relatives of the convolution.

Tunes each through the command line from a cold cache, rebuilds the winner with stock iree-compile, and times it afresh.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from alternation import BIN, THREADS, alternate, iree_call, onnx_session

# isort: split
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from graphs import normal, save_onnx


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


# The graph, and its constants.
LAYERS = {
    "vocoder": (
        """g (float[1,128,100] x) => (float[1,64,800] y) { u = ConvTranspose<strides=[8], pads=[4,4]>(x, w)
        r = LeakyRelu(u)  y = Conv<pads=[3,3], dilations=[3]>(r, v) }""",
        {"w": weights(128, 64, 16), "v": weights(64, 64, 3)},
    ),
    "upsample": (
        "g (float[1,64,28,28] x) => (float[1,32,56,56] y) { y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w) }",
        {"w": weights(64, 32, 4, 4)},
    ),
    "grouped": (
        "g (float[1,128,56,56] x) => (float[1,128,56,56] y) { a = Conv<pads=[1,1,1,1], group=32>(x, w)  y = Relu(a) }",
        {"w": weights(128, 4, 3, 3)},
    ),
    "conv3d": (
        "g (float[1,16,8,24,24] x) => (float[1,32,8,24,24] y) { y = Conv<pads=[1,1,1,1,1,1]>(x, w) }",
        {"w": weights(32, 16, 3, 3, 3)},
    ),
    "lstm": (
        """g (float[32,1,128] x) => (float[32,2,1,128] y) {
        y = LSTM<hidden_size=128, direction="bidirectional">(x, w, r, b) }""",
        {"w": normal(2, 512, 128) / 11, "r": normal(2, 512, 128) / 11, "b": weights(2, 1024)},
    ),
}
TOKENS = (64, 256, 1024, 2048)


def attention(tokens):
    heads = f"float[1,8,{tokens},64]"
    return f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ y = Attention(q, k, v) }}", {}


def measure(name, text, constants, budget_s):
    """Prints a row, and returns the share of ONNX Runtime's speed."""
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = save_onnx(text, f"{scratch}/model.onnx", 23, **constants), Path(scratch, "tuned/model")
        flags = [f"--budget={budget_s}s", f"--threads={THREADS}", f"--cache-dir={scratch}/cache", "-o", folder.parent]
        subprocess.run([BIN / "tilegauge", "tune", model, *flags], check=True, capture_output=True)
        subprocess.run(
            [BIN / "iree-compile", "@flags.txt", "source.mlirbc", "-o", "again.vmfb"], cwd=folder, check=True
        )
        session, rng = onnx_session(model), np.random.default_rng(2)
        feed = {port.name: rng.standard_normal(port.shape, np.float32) for port in session.get_inputs()}
        call, output = iree_call(folder / "again.vmfb", feed.values())
    np.testing.assert_allclose(output, session.run(None, feed)[0], rtol=1e-3, atol=1e-4)
    times, ratios = alternate({"tuned": call, "peer": lambda: session.run(None, feed)}, 0.04)
    print(f"| {name} | {1e3 * times['tuned']:.2f} | {1e3 * times['peer']:.2f} | {ratios['peer']:.2f} |", flush=True)
    return ratios["peer"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=30, help="seconds for each layer")
    budget_s = parser.parse_args().budget
    print("| Layer | Tuned ms | ONNX Runtime ms | Of ONNX Runtime's speed |\n|---|--:|--:|--:|")
    shares = [measure(name, *layer, budget_s) for name, layer in LAYERS.items()]
    print(f"| geometric mean of those | | | {statistics.geometric_mean(shares):.2f} |")
    for tokens in TOKENS:
        measure(f"attention, {tokens:,} tokens", *attention(tokens), budget_s // 2)


if __name__ == "__main__":
    main()

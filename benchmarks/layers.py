"""How fast single layers are beside ONNX Runtime: attention by its length, and the relatives of the convolution.

Tunes each through the command line from a cold cache, rebuilds the winner with stock iree-compile, and times it afresh.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from alternation import alternate, iree_call, onnx_session

# isort: split
import networks
import numpy as np
from tables import Table, Workload
from tuning_run import delivered, rebuilt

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


def attention(tokens):
    heads = f"float[1,8,{tokens},64]"
    return f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ y = Attention(q, k, v) }}", {}


ATTENTIONS = {f"attention, {tokens:,} tokens": attention(tokens) for tokens in (64, 256, 1024, 2048)}
LABELS = {
    "vocoder": "vocoder (1-D, transposed and dilated)",
    "upsample": "upsample (2-D, transposed)",
    "grouped": "grouped (32 groups of 4)",
    "lstm": "lstm (32 steps, both ways)",
}


def workload(name):
    text, constants = (LAYERS | ATTENTIONS)[name]
    networks.FOLDER.mkdir(parents=True, exist_ok=True)
    model, rng = Path(save_onnx(text, networks.FOLDER / "layer.onnx", 23, **constants)), np.random.default_rng(2)
    feed = {port.name: rng.standard_normal(port.shape, np.float32) for port in onnx_session(model).get_inputs()}
    return Workload(model, [], [feed], 30 if name in LAYERS else 15)


def rows(name):
    work = workload(name)
    session, (feed,) = onnx_session(work.model), work.unseen
    with tempfile.TemporaryDirectory() as scratch:
        call, output = iree_call(rebuilt(delivered(work, scratch)[0]), feed.values())
    np.testing.assert_allclose(output, session.run(None, feed)[0], rtol=1e-3, atol=1e-4)
    times, ratios = alternate({"tuned": call, "peer": lambda: session.run(None, feed)}, 0.04)
    yield [LABELS.get(name, name), f"{1e3 * times['tuned']:.2f}", f"{1e3 * times['peer']:.2f}", f"{ratios['peer']:.2f}"]


def mean(rows):
    shares = [float(row[-1]) for row in rows[: len(LAYERS)]]
    yield ["geometric mean, without attention", "", "", f"{statistics.geometric_mean(shares):.2f}"]


PARTS, WORKLOADS = ({name: partial(function, name) for name in LAYERS | ATTENTIONS} for function in (rows, workload))
TABLES = {"layers": Table(["Layer", "Tuned ms", "ONNX Runtime ms", "Of ONNX Runtime's speed"], PARTS, mean, WORKLOADS)}

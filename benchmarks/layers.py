"""How fast small models are beside ONNX Runtime: attention by its length, the convolution's relatives, and others.

Tunes each through the command line from a cold cache, checks the folder, and times it afresh through its loader.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from alternation import alternate, delivered_call, onnx_session

# isort: split
import ml_dtypes
import networks
import numpy as np
from onnxruntime import quantization
from tables import RUN, Table, Workload
from tuning_run import aligned, delivered

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from graphs import normal, save_onnx

BURST_S, ROUNDS = 0.03, 9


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
    "two_products": (
        "g (float[96,256] x, float[256,256] v) => (float[96,256] y) { a = MatMul(x, w)  y = MatMul(a, v) }",
        {"w": weights(256, 256)},
    ),
    "stack": (
        "g (float[1,32,96,96] r0) => (float[1,32,96,96] r5) {"
        + " ".join(f"c{i} = Conv<pads=[1,1,1,1]>(r{i}, w{i}, b{i})  r{i + 1} = Relu(c{i})" for i in range(5))
        + "}",
        {f"w{i}": 1.4 * weights(32, 32, 3, 3) for i in range(5)} | {f"b{i}": normal(32) / 10 for i in range(5)},
    ),
    "loop": (
        """g (float[32,256] x) => (float[32,256] y) {
        y = Loop<body = b (int64 i, bool go, float[32,256] h) => (bool again, float[32,256] next) {
            again = Identity(go)  m = MatMul(h, w)  next = Tanh(m) }>(n, yes, x) }""",
        {"n": np.int64(10), "yes": np.bool_(True), "w": weights(256, 256)},
    ),
    "float64": (
        "g (double[64,256] x) => (double[64,256] y) { a = MatMul(x, w)  y = Relu(a) }",
        {"w": weights(256, 256).astype(np.float64)},
    ),
    "float16": (
        "g (float[32,256] x) => (float[32,256] y) { t0 = Cast<to=10>(x) "
        + " ".join(f"m{i} = MatMul(t{i}, w{i})  t{i + 1} = Tanh(m{i})" for i in range(4))
        + " y = Cast<to=1>(t4) }",
        {f"w{i}": weights(256, 256).astype(np.float16) for i in range(4)},
    ),
    "int4": (
        """g (float[1,1,1024] x) => (float[1,1,1024] y) {
        d = DequantizeLinear<axis=0, block_size=32>(q, s)  y = MatMul(x, d) }""",
        {"q": (3 * normal(1024, 1024)).clip(-8, 7).astype(ml_dtypes.int4), "s": (1 + abs(normal(32, 1024))) / 200},
    ),
}
# These are the stack, after ONNX Runtime's quantizer with these options.
QUANTIZED = {
    "stack_qdq": {},
    "stack_qoperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
}
LAYERS |= dict.fromkeys(QUANTIZED, LAYERS["stack"])
# Of the output's norm. ONNX Runtime rounds the row of an int4 product to bytes, and keeps f32 between layers of f16.
TOLERANCES = {"int4": 0.02, "float16": 5e-3, **dict.fromkeys(QUANTIZED, 0.02)}


def attention(tokens):
    heads = f"float[1,8,{tokens},64]"
    return f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ y = Attention(q, k, v) }}", {}


ATTENTIONS = {f"attention, {tokens:,} tokens": attention(tokens) for tokens in (64, 256, 1024, 2048)}
LABELS = {
    "vocoder": "vocoder (1-D, transposed and dilated)",
    "upsample": "upsample (2-D, transposed)",
    "grouped": "grouped (32 groups of 4)",
    "lstm": "lstm (32 steps, both ways)",
    "two_products": "two products, the second of two inputs",
    "stack": "stack (five 3x3 layers)",
    "stack_qdq": "the stack in int8, as QDQ",
    "stack_qoperator": "the stack in int8, as QOperator",
    "float16": "float16 (four dense layers)",
    "loop": "loop (ten dense steps)",
    "int4": "int4 (one row, blocks of 32)",
}


def workload(name):
    text, constants = (LAYERS | ATTENTIONS)[name]
    networks.FOLDER.mkdir(parents=True, exist_ok=True)
    model, rng = save_onnx(text, networks.FOLDER / "layer.onnx", 23, **constants), np.random.default_rng(2)
    dtype = np.float64 if "double" in text else np.float32
    feed = {port.name: aligned(rng.standard_normal(port.shape, dtype)) for port in onnx_session(model).get_inputs()}
    if name in QUANTIZED:
        samples = SimpleNamespace(get_next=partial(next, iter([feed]), None))
        quantization.quantize_static(model, model, samples, **QUANTIZED[name])
    return Workload(model, [], [feed])


def rows(name):
    work = workload(name)
    session, (feed,) = onnx_session(work.model), work.unseen
    with tempfile.TemporaryDirectory() as scratch:
        call, output = delivered_call(delivered(work, scratch, RUN.verb)[0], feed.values())
        (answer,) = session.run(None, feed)
        assert np.linalg.norm(output - answer) < TOLERANCES.get(name, 1e-4) * np.linalg.norm(answer)
        times, ratios = alternate({"tuned": call, "peer": partial(session.run, None, feed)}, BURST_S, ROUNDS)
    yield [LABELS.get(name, name), f"{1e3 * times['tuned']:.3f}", f"{1e3 * times['peer']:.3f}", f"{ratios['peer']:.2f}"]


def mean(rows):
    shares = [float(row[-1]) for row in rows[: len(LAYERS)]]
    yield ["geometric mean, without attention", "", "", f"{statistics.geometric_mean(shares):.2f}"]


COLUMNS = ["Model", "Our ms", "ONNX Runtime ms", "Of ONNX Runtime's speed"]
PARTS, WORKLOADS = ({name: partial(function, name) for name in LAYERS | ATTENTIONS} for function in (rows, workload))
TABLES = {"layers": Table(COLUMNS, PARTS, mean, WORKLOADS, has_untuned_form=True)}

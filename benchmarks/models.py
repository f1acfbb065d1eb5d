"""How fast tuned models are, against ONNX Runtime, OpenVINO and IREE's stock flags.

Tunes each network through the command line from a cold cache, rebuilds the winner with stock iree-compile, checks it on
inputs that the tuning never saw, and times it afresh.
"""

import json
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from alternation import HOST, alternate, iree_call, onnx_session, openvino_call

# isort: split
import networks
import numpy as np
from tables import Table, Workload
from tuning_run import delivered, rebuilt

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
TURN_S = 0.1


def image(rng):
    return {"image": rng.standard_normal((1, 3, 224, 224), np.float32)}


def photograph(rng):
    return {"image": networks.photograph(rng)}


def normal(name, *shape):
    return lambda rng: {name: rng.standard_normal(shape, np.float32)}


def phonemes(rng):
    """The noise scales are 0, so that the speech is the same in every run."""
    return {"input": rng.integers(3, 60, (1, 50)), "input_lengths": np.array([50]), "scales": np.float32([0, 1, 0])}


def prompt(rng):
    return {"input_ids": rng.integers(1000, 30000, (1, networks.TOKENS))}


def sentence(rng):
    ones = np.ones((1, networks.TOKENS), np.int64)
    return {**prompt(rng), "attention_mask": ones, "token_type_ids": 0 * ones}


@dataclass(frozen=True)
class Network:
    inputs: Callable  # from a random generator, by name and in the model's order
    budget_s: int = 180
    stock: dict[str, str] | None = None  # the sets of IREE's own flags that it is timed against
    exact: str = ""  # for a network in int8 or bf16, the one in f32 that it stands for
    precision: str = "f32"
    tolerance: float = 1e-3  # of the output's standard deviation


NETWORKS = {
    "minilm": Network(sentence, 120, TEXT_STOCK),
    "resnet18": Network(image, 120, IMAGE_STOCK),
    "mobilenet_v2": Network(image, 120, IMAGE_STOCK),
    "resnet50": Network(image, 120, IMAGE_STOCK),
    "distilgpt2": Network(prompt, 300, TEXT_STOCK),
    "whisper_tiny_encoder": Network(normal("features", 1, 80, 3000)),
    "dinov2_small": Network(image),
    "wav2vec2": Network(normal("sound", 1, 32000)),
    "piper": Network(phonemes, tolerance=5e-3),  # the default build is off by 2e-3
    "minilm_int8": Network(sentence, exact="minilm"),
    "resnet50_int8": Network(photograph, exact="resnet50"),
    "mobilenet_v2_int8": Network(photograph, exact="mobilenet_v2"),
    "minilm_bf16": Network(sentence, exact="minilm", precision="bf16"),
}
ERROR_INPUTS = 8


def model_of(name):
    return getattr(networks, name.removesuffix("_bf16"))()


def workload(name):
    network = NETWORKS[name]
    case, unseen = (network.inputs(np.random.default_rng(seed)) for seed in (1, 2))
    return Workload(model_of(name), [case], [unseen], network.budget_s, [f"--precision={network.precision}"])


def errors(network, module, session):
    """Returns how far our outputs and ONNX Runtime's lie from those of the network in f32, in the norm."""
    exact, outputs = onnx_session(model_of(network.exact)), []
    for seed in range(ERROR_INPUTS):
        feed = network.inputs(np.random.default_rng(2 + seed))
        outputs.append([exact.run(None, feed)[0], iree_call(module, feed.values())[1], session.run(None, feed)[0]])
    wanted, ours, theirs = np.moveaxis(outputs, 1, 0)
    return ", ".join(f"{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.2%}" for got in (ours, theirs))


def checked_call(network, module, feed, answer):
    call, output = iree_call(module, feed.values())
    if not network.exact:
        np.testing.assert_allclose(output, answer, rtol=1e-3, atol=network.tolerance * answer.std())
    return call


def against_stock(network, folder, tuned, feed, answer):
    """Says how many times as fast the tuned module is as the best set of stock flags, and which that is."""
    # A large model's weights are in a parameter file, which every build of its source needs.
    weights = [flag for flag in (folder / "flags.txt").read_text().splitlines() if flag.startswith("--iree-parameter-")]
    stock = {}
    for label, flags in network.stock.items():
        with suppress(subprocess.CalledProcessError):  # some sets do not compile some models
            stock[label] = checked_call(network, rebuilt(folder, *HOST, *weights, *flags.split()), feed, answer)
    _, ratios = alternate({"tuned": tuned, **stock}, TURN_S, rounds=9)
    best = min(stock, key=ratios.get, default=None)
    return f"{ratios[best]:.2f} ({best})" if best else ""


def rows(name):
    network, work = NETWORKS[name], workload(name)
    with tempfile.TemporaryDirectory() as scratch:
        folder, wall_s, peak = delivered(work, scratch)
        session, (feed,), module = onnx_session(work.model), work.unseen, rebuilt(folder)
        (answer,) = session.run(None, feed)
        calls = {"tuned": checked_call(network, module, feed, answer), "peer": lambda: session.run(None, feed)}
        calls["openvino"] = openvino_call(work.model, feed, network.precision)
        times, ratios = alternate(calls, TURN_S)
        cells = [name, *(f"{1e3 * time_s:.1f}" for time_s in times.values())]
        cells += [f"{ratios['peer']:.2f}", f"{ratios['openvino']:.2f}"]
        if not network.stock:
            return [[*cells, errors(network, module, session) if network.exact else ""]]
        (row,) = json.loads((folder.parent / "result.json").read_text())["results"]
        cells += [against_stock(network, folder, calls["tuned"], feed, answer), f"{row['first_build_speedup']:.2f}"]
        return [[*cells, f"{wall_s:.0f} of {work.budget_s}", f"{peak / 1e9:.1f}"]]


def table(names, *columns):
    speeds = "Tuned ms", "ONNX Runtime ms", "OpenVINO ms", "Of ONNX Runtime's speed", "Of OpenVINO's"
    parts, workloads = ({name: partial(function, name) for name in names} for function in (rows, workload))
    return Table(["Network", *speeds, *columns], parts, workloads=workloads)


TABLES = {
    "models": table(
        [name for name, network in NETWORKS.items() if network.stock],
        *("Times the best stock flags:", "First build, of the tuned speed", "Seconds of budget", "Peak GB"),
    ),
    "other_models": table(
        [name for name, network in NETWORKS.items() if not network.stock], "Our error, and ONNX Runtime's"
    ),
}

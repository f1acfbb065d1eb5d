"""How fast tuned models are, against ONNX Runtime, OpenVINO and IREE's stock flags.

Tunes each network through the command line from a cold cache, rebuilds the winner with stock iree-compile, checks it on
inputs that the tuning never saw, and times it afresh.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from alternation import BIN, HOST, alternate, iree_call, onnx_session, openvino_call

# isort: split
import networks
import numpy as np
from tuning_run import tuned

DT, IM2COL = "--iree-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs"
EARLY_DT = "--iree-opt-experimental-early-data-tiling"
UKERNELS = "--iree-llvmcpu-enable-ukernels=all"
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
    stock: dict[str, str]
    budget_s: int = 120
    exact: str = ""  # for a network in int8 or bf16, the one in f32 that it stands for
    precision: str = "f32"
    tolerance: float = 1e-3  # of the output's standard deviation


NETWORKS = {
    "minilm": Network(sentence, TEXT_STOCK),
    "resnet18": Network(image, IMAGE_STOCK),
    "mobilenet_v2": Network(image, IMAGE_STOCK),
    "resnet50": Network(image, IMAGE_STOCK),
    "distilgpt2": Network(prompt, TEXT_STOCK, budget_s=300),
    "whisper_tiny_encoder": Network(normal("features", 1, 80, 3000), TEXT_STOCK, 180),
    "dinov2_small": Network(image, TEXT_STOCK, 180),
    "wav2vec2": Network(normal("sound", 1, 32000), TEXT_STOCK, 180),
    "piper": Network(phonemes, {}, 180, tolerance=5e-3),  # the default build is off by 2e-3
    "minilm_int8": Network(sentence, TEXT_STOCK | {"ukernels": f"{DT} {UKERNELS}"}, 180, exact="minilm"),
    "resnet50_int8": Network(photograph, IMAGE_STOCK, 180, exact="resnet50"),
    "mobilenet_v2_int8": Network(photograph, IMAGE_STOCK, 180, exact="mobilenet_v2"),
    "minilm_bf16": Network(sentence, TEXT_STOCK, 180, exact="minilm", precision="bf16"),
}
ERROR_INPUTS = 8


def model_of(name):
    return getattr(networks, name.removesuffix("_bf16"))()


def tune(name, budget_s, folder):
    case = NETWORKS[name].inputs(np.random.default_rng(1))
    return tuned(model_of(name), [case], budget_s, folder, f"--precision={NETWORKS[name].precision}")


def errors(network, module, session):
    """Returns how far our outputs and ONNX Runtime's lie from those of the network in f32, in the norm."""
    exact, outputs = onnx_session(model_of(network.exact)), []
    for seed in range(ERROR_INPUTS):
        feed = network.inputs(np.random.default_rng(2 + seed))
        outputs.append([exact.run(None, feed)[0], iree_call(module, feed.values())[1], session.run(None, feed)[0]])
    wanted, ours, theirs = np.moveaxis(outputs, 1, 0)
    return ", ".join(f"{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.2%}" for got in (ours, theirs))


def measure(name, folder, with_stock):
    """Returns the cells of the network's row that come from timing."""
    network, model, here = NETWORKS[name], model_of(name), folder / model_of(name).stem
    (row,) = json.loads((folder / "result.json").read_text())["results"]
    session, feed = onnx_session(model), network.inputs(np.random.default_rng(2))
    (answer,) = session.run(None, feed)

    def built(module, *flags):
        command = [BIN / "iree-compile", *flags, "source.mlirbc", "-o", module]
        subprocess.run(command, cwd=here, check=True, capture_output=True)
        call, output = iree_call(here / module, feed.values())
        if not network.exact:
            np.testing.assert_allclose(output, answer, rtol=1e-3, atol=network.tolerance * answer.std())
        return call

    calls = {"tuned": built("again.vmfb", "@flags.txt"), "peer": lambda: session.run(None, feed)}
    calls["openvino"] = openvino_call(model, feed, network.precision)
    times, ratios = alternate(calls, TURN_S)
    cells = [f"{1e3 * time_s:.1f}" for time_s in times.values()]
    cells += [f"{ratios['peer']:.2f}", f"{ratios['openvino']:.2f}"]
    cells.append(errors(network, here / "again.vmfb", session) if network.exact else "")
    in_f32 = folder.parent / network.exact / network.exact / "tuned.vmfb"
    if network.precision == "bf16" and in_f32.exists():
        _, ratios = alternate({"tuned": calls["tuned"], "f32": iree_call(in_f32, feed.values())[0]}, TURN_S)
        cells[0] += f" ({ratios['f32']:.2f} times our f32)"

    # A large model's weights are in a parameter file, which every build of its source needs.
    weights = [flag for flag in (here / "flags.txt").read_text().splitlines() if flag.startswith("--iree-parameter-")]
    stock = {}
    for label, flags in network.stock.items() if with_stock else ():
        with suppress(subprocess.CalledProcessError):  # some sets do not compile some models
            stock[label] = built("stock.vmfb", *HOST, *weights, *flags.split())
    _, ratios = alternate({"tuned": calls["tuned"], **stock}, TURN_S, rounds=9)
    for module in ("again.vmfb", "stock.vmfb"):
        (here / module).unlink(missing_ok=True)
    best = min(stock, key=ratios.get, default=None)
    return [*cells, f"{ratios[best]:.2f} ({best})" if best else "", f"{row['first_build_speedup']:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--budget", type=int, help="seconds for each network, in place of its own")
    parser.add_argument("--no-stock", action="store_true", help="leave out the builds with stock flags")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/tuned-models"))
    args = parser.parse_args()

    print(
        "| Network | Tuned ms | ONNX Runtime ms | OpenVINO ms | Of ONNX Runtime's speed | Of OpenVINO's "
        "| Our error, and ONNX Runtime's | Times the best stock flags "
        "| First build, of the tuned speed | Seconds of budget | Peak GB |\n"
        "|---|--:|--:|--:|--:|--:|--:|---|--:|--:|--:|"
    )
    for name in args.networks:
        budget_s = args.budget or NETWORKS[name].budget_s
        wall_s, peak = tune(name, budget_s, args.output / name)
        cells = [name, *measure(name, args.output / name, not args.no_stock)]
        print(f"| {' | '.join(cells)} | {wall_s:.0f} of {budget_s} | {peak / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()

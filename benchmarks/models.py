"""How fast tuned models are, against ONNX Runtime and OpenVINO, and how long it takes to get them.

Tunes each network through the command line from a cold cache, checks the folder on inputs that the tuning never saw,
and times it afresh through its loader.
"""

import compileall
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from alternation import BIN, HOST, alternate, delivered_call, onnx_session, openvino_call

# isort: split
import networks
import numpy as np
from tables import RUN, Table, Workload
from tuning_run import aligned, delivered, kept_delivery, require_stock_rebuild, row_of

import tilegauge

BURST_S, ROUNDS = 0.05, 9
ERROR_INPUTS = 8
TIMED_BUILDS = ("mobilenet_v2", "resnet50", "minilm")
BUDGETS = (("minilm", 15), ("mobilenet_v2", 20), ("resnet50", 25), ("mobilenet_v2", 2))  # the last fits no build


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
    exact: str = ""  # for a network in int8 or bf16, the one in f32 that it stands for
    precision: str = "f32"
    tolerance: float = 1e-3  # of the output's standard deviation


NETWORKS = {
    "minilm": Network(sentence),
    "resnet18": Network(image),
    "mobilenet_v2": Network(image),
    "resnet50": Network(image),
    "distilgpt2": Network(prompt),
    "whisper_tiny_encoder": Network(normal("features", 1, 80, 3000)),
    "dinov2_small": Network(image),
    "wav2vec2": Network(normal("sound", 1, 32000)),
    "piper": Network(phonemes, tolerance=5e-3),  # the default build is off by 2e-3
    "minilm_int8": Network(sentence, exact="minilm"),
    "resnet50_int8": Network(photograph, exact="resnet50"),
    "mobilenet_v2_int8": Network(photograph, exact="mobilenet_v2"),
    "minilm_bf16": Network(sentence, exact="minilm", precision="bf16"),
    "resnet50_bf16": Network(photograph, exact="resnet50", precision="bf16"),
}
FLOATS = [name for name, network in NETWORKS.items() if not network.exact]
BYTES = [name for name in NETWORKS if name.endswith("_int8")]


def model_of(name):
    return getattr(networks, name.removesuffix("_bf16"))()


def feed_of(name, seed):
    return {port: aligned(array) for port, array in NETWORKS[name].inputs(np.random.default_rng(seed)).items()}


def workload(name, *flags):
    flags = [f"--precision={NETWORKS[name].precision}", *flags]
    return Workload(model_of(name), [feed_of(name, 1)], [feed_of(name, 2)], flags=flags)


def errors(name, folder, session):
    """Returns how far our outputs and ONNX Runtime's lie from those of the network in f32, in the norm."""
    exact, outputs = onnx_session(model_of(NETWORKS[name].exact)), []
    for feed in (feed_of(name, 2 + seed) for seed in range(ERROR_INPUTS)):
        outputs.append([exact.run(None, feed)[0], delivered_call(folder, feed.values())[1], session.run(None, feed)[0]])
    wanted, ours, theirs = np.moveaxis(outputs, 1, 0)
    return ", ".join(f"{np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.2%}" for got in (ours, theirs))


def speed_rows(name, *flags):
    network, work = NETWORKS[name], workload(name, *flags)
    with tempfile.TemporaryDirectory() as scratch:
        is_shared = name in TIMED_BUILDS
        folder, wall_s, peak = kept_delivery(name, work, RUN.verb) if is_shared else delivered(work, scratch, RUN.verb)
        session, (feed,) = onnx_session(work.model), work.unseen
        (call, output), (answer,) = delivered_call(folder, feed.values()), session.run(None, feed)
        if not network.exact:
            np.testing.assert_allclose(output, answer, rtol=1e-3, atol=network.tolerance * answer.std())
        calls = {"tuned": call, "peer": partial(session.run, None, feed)}
        calls["openvino"] = openvino_call(work.model, feed, network.precision)
        times, ratios = alternate(calls, BURST_S, ROUNDS)
        shares = ratios["peer"], ratios["openvino"], min(ratios["peer"], ratios["openvino"])
        cells = [name, *(f"{1e3 * time_s:.2f}" for time_s in times.values()), *(f"{share:.2f}" for share in shares)]
        if network.exact:
            return [[*cells, errors(name, folder, session)]]
        stock = row_of(folder).get("stock_speedup")
        return [[*cells, f"{stock:.2f}" if stock else "", f"{wall_s:.0f}", f"{peak / 1e9:.1f}"]]


def rows_without_vnni(name):
    """OpenVINO is held to AVX2 as we are. ONNX Runtime has no such setting, and uses all that the CPU has."""
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    return speed_rows(name, "--arch=x86-64-v3")


def means(label, names, rows):
    columns = list(zip(*(map(float, row[4:7]) for row in rows if row[0] in names), strict=True))
    for word, function in {"geometric mean": statistics.geometric_mean, "least": min}.items():
        yield [f"{word}{label}", "", "", "", *(f"{function(one):.2f}" for one in columns), *[""] * len(rows[0][7:])]


def stock_compile_s(model):
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        subprocess.run([BIN / "iree-import-onnx", model, "--opset-version=17", "-o", f"{scratch}/m.mlir"], check=True)
        subprocess.run([BIN / "iree-compile", f"{scratch}/m.mlir", *HOST, "-o", f"{scratch}/m.vmfb"], check=True)
        return time.monotonic() - started


def seconds_rows(name):
    compileall.compile_dir(tilegauge.__path__[0], quiet=1)  # as pip does, and has done for IREE's tools
    work = workload(name)
    stock_s, (feed,) = stock_compile_s(work.model), work.unseen
    (built, build_s, _), (tuned, tune_s, _) = (kept_delivery(name, work, verb) for verb in ("build", "tune"))
    require_stock_rebuild(tuned)
    calls = {label: delivered_call(one, feed.values())[0] for label, one in {"tuned": tuned, "first": built}.items()}
    share = 1 / alternate(calls, BURST_S, 2 * ROUNDS)[1]["first"]
    took = (f"{seconds / stock_s:.2f} ({seconds:.1f} s)" for seconds in (build_s, tune_s))
    yield [name, f"{stock_s:.1f}", *took, f"{share:.2f}"]


def budget_rows(name, budget_s):
    with tempfile.TemporaryDirectory() as scratch:
        work = replace(workload(name, "--peer", "-o", f"{scratch}/page.html"), budget_s=budget_s)
        folder, wall_s, _ = delivered(work, f"{scratch}/out")
        row = row_of(folder)
    keys = {"median_ns": "the winner", "speedup": "the default", "stock_speedup": "stock flags"}
    timed = [label for key, label in (keys | {"peer_median_ns": "the peer"}).items() if row.get(key)]
    yield [name, str(budget_s), f"{wall_s:.1f}", str(row["candidates"]), ", ".join(timed) or "nothing"]


def speed_table(names, rows, totals, *columns):
    speeds = "Our ms", "ONNX Runtime ms", "OpenVINO ms", "Of ONNX Runtime's speed", "Of OpenVINO's", "Of the faster's"
    parts, workloads = ({name: partial(function, name) for name in names} for function in (rows, workload))
    return Table(["Network", *speeds, *columns], parts, totals, workloads, has_untuned_form=True)


ERRORS = "Our error, and ONNX Runtime's"
TABLES = {
    "models": speed_table(
        FLOATS, speed_rows, partial(means, "", FLOATS), "Times the stock flags tried", "Seconds", "Peak GB"
    ),
    "other_models": speed_table(
        [name for name in NETWORKS if name not in FLOATS], speed_rows, partial(means, " of int8", BYTES), ERRORS
    ),
    "without_vnni": replace(speed_table(BYTES, rows_without_vnni, partial(means, "", BYTES), ERRORS), workloads={}),
    "seconds": Table(
        ["Network", "A stock compile, s", "`build`, in those", "`tune`, in those", "First build, of the tuned speed"],
        {name: partial(seconds_rows, name) for name in TIMED_BUILDS},
    ),
    "budgets": Table(
        ["Network", "Budget, s", "Took, s", "Builds tried", "Timed at the end:"],
        {f"{name} in {budget_s} s": partial(budget_rows, name, budget_s) for name, budget_s in BUDGETS},
    ),
}

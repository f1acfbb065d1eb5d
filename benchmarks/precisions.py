"""Speed and error of what `tune --max-error` delivers, beside ONNX Runtime's own int8 and OpenVINO's default.

Each model is given 16 cases. Errors are measured on other texts and other photographs, against ONNX Runtime in f32.
A model's runs share a cache, so only the first pays for the import and the float search.
"""

import json
import statistics
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from alternation import BIN, THREADS, alternate, delivered_model, onnx_session

# isort: split
import networks
import numpy as np
import samples
from lengths import GENERATED, PROMPT, TOKENIZERS, Peer, PeerSession, generate, step
from tables import RUN, Table, in_scratch

MODELS = ("minilm", "resnet50", "dinov2_small")
GIVEN, UNSEEN, TIMED_TEXTS, JUDGED_STEPS = 16, 24, 3, 8
BURST_S, ROUNDS = 0.06, 9
FAR_AHEAD, NEAR_BUDGET = 1.15, 1.25  # where the module of a smaller budget saves a run
AVX2 = "--arch=x86-64-v3"


def feeds(name):
    """Returns the cases that are given, those that are unseen, and those of the latter that are timed."""
    if name == "minilm":
        texts = samples.token_ids(TOKENIZERS[name], GIVEN + UNSEEN)
        cases = [{"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids} for ids in texts]
        return cases[:GIVEN], cases[GIVEN:], cases[GIVEN : GIVEN + TIMED_TEXTS]
    given, unseen = ([{"image": x} for x in own] for own in (samples.images(GIVEN), samples.images(UNSEEN, True)))
    return given, unseen, unseen[:1]


def delivered(model, cases, scratch, *flags, verb=None):
    verb = verb or RUN.verb
    (folder := scratch / "cases").mkdir(exist_ok=True)
    for number, case in enumerate(cases):
        np.savez(folder / f"{number}.npz", **case)
    output = Path(mkdtemp(dir=scratch))
    options = [f"--threads={THREADS}", f"--cache-dir={scratch / 'cache'}", "-o", output]
    options += ["--budget=4m"] if verb == "tune" else []
    subprocess.run([BIN / "tilegauge", verb, model, "--case", folder, *flags, *options], stdout=sys.stderr, check=True)
    return output / model.stem


class InIree:
    """Like the other contenders, it binds a call to some inputs, and gives the first output for them."""

    def __init__(self, folder):
        self._network = delivered_model(folder)

    def bound(self, feed):
        return partial(self._network, **feed)

    def output(self, feed):
        return next(iter(self._network(**feed).values())).copy()


class InOnnxRuntime:
    def __init__(self, model):
        self._session = onnx_session(model)

    def bound(self, feed):
        return partial(self._session.run, None, feed)

    def output(self, feed):
        return self.bound(feed)()[0]


class InOpenVino:
    """No precision is stated, so it multiplies in bf16 on a CPU that can."""

    def __init__(self, model):
        import openvino

        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
        self._request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()

    def bound(self, feed):
        return partial(self._request.infer, feed, share_inputs=True, share_outputs=True)

    def output(self, feed):
        return self.bound(feed)()[0].copy()


def quantized(name, model, cases, path):
    """As ONNX Runtime's manual advises: dynamic for transformers, and static for a convolutional network."""
    from onnxruntime import quantization

    class Cases(quantization.CalibrationDataReader):
        left = iter(cases)

        def get_next(self):
            return next(self.left, None)

    if name == "resnet50":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Cases(), activation_type=unsigned, per_channel=True)
    else:
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    return path


def error(output, answer):
    return float(np.linalg.norm(output - answer) / np.linalg.norm(answer))


def speeds(contenders, baseline, timed):
    """Returns each contender's speed over the baseline's: the geometric mean over the timed inputs."""
    everyone, ratios = {**contenders, "tuned": baseline}, []  # `alternate` gives times over that of `tuned`
    for feed in timed:
        ratios.append(alternate({label: one.bound(feed) for label, one in everyone.items()}, BURST_S, ROUNDS)[1])
    return {label: 1 / statistics.geometric_mean(own[label] for own in ratios) for label in contenders}


def cell(speed, errors):
    return f"{speed:.2f} at {statistics.fmean(errors):.2%} ({max(errors):.2%})"


class Judge:
    """Measures contenders on one model's unseen inputs."""

    def __init__(self, name):
        self.model = getattr(networks, name)()
        self.given, self._unseen, self.timed = feeds(name)
        self.floats = InOnnxRuntime(self.model)
        self._answers = [self.floats.output(feed) for feed in self._unseen]

    def errors(self, contender):
        return [error(contender.output(feed), own) for feed, own in zip(self._unseen, self._answers, strict=True)]

    def cells(self, contenders, baseline):
        speed = speeds(contenders, baseline, self.timed)
        return [cell(speed[label], self.errors(contender)) for label, contender in contenders.items()]


def precisions_in(folder):
    spent = json.loads((folder / "manifest.json").read_text())["error_budget"]
    counts = Counter(spent["precisions"].values()).most_common() if spent else ()
    return ", ".join(f"{count} {precision}" for precision, count in counts) or "f32"


def budget_rows(name, scratch):
    judge = Judge(name)
    int8 = InOnnxRuntime(quantized(name, judge.model, judge.given, scratch / "int8.onnx"))
    openvino = InOpenVino(judge.model)

    peers, modules = {"int8": int8, "OpenVINO": openvino}, {}
    budgets = {"1%": 0.01, "5%": 0.05} | {f"as {who}": statistics.fmean(judge.errors(peers[who])) for who in peers}
    ours = {}
    for label, budget in sorted(budgets.items(), key=lambda item: item[1]):
        # What is within a smaller budget is within this one, and a run of its own could only be faster.
        smaller, peer = max(modules, default=0), peers.get(label.removeprefix("as "))
        is_ahead = smaller and peer and speeds({"ours": modules[smaller]}, peer, judge.timed)["ours"] > FAR_AHEAD
        if not is_ahead and budget > NEAR_BUDGET * smaller:
            modules[budget] = InIree(delivered(judge.model, judge.given, scratch, f"--max-error={budget}"))
        ours[label] = modules[max(modules)]
    contenders = {"1%": ours["1%"], "5%": ours["5%"]}
    for who, peer in peers.items():
        contenders |= {who: peer, f"as {who}": ours[f"as {who}"]}
    yield [name, *judge.cells(contenders, judge.floats)]


def avx2_rows(name, scratch):
    """ONNX Runtime would use all of this CPU's instructions, so the baseline is our own f32 for AVX2."""
    judge = Judge(name)
    floats = InIree(delivered(judge.model, judge.given[:3], scratch, AVX2, verb="build"))
    folder = delivered(judge.model, judge.given, scratch, AVX2, "--max-error=5%")
    yield [name, *judge.cells({"5%": InIree(folder)}, floats), precisions_in(folder)]


def decoder_rows(name, scratch):
    """Half of the cases are prompts, and half are steps that follow one."""
    model = getattr(networks, name)()
    peer, texts = Peer(model), samples.token_ids(TOKENIZERS[name], GIVEN + UNSEEN // 2)

    def last_step(ids):
        return peer.feed(ids[:, -1:], ids.shape[1] - 1, peer(ids[:, :-1], 0, peer.empty)[1])

    cases = [
        last_step(ids) if number % 2 else peer.feed(ids, 0, peer.empty) for number, ids in enumerate(texts[:GIVEN])
    ]
    folders = delivered(model, cases[:2], scratch, verb="build"), delivered(model, cases, scratch, "--max-error=10%")
    floats, ours = (delivered_model(folder).session for folder in folders)

    def logits(session, ids):
        """Those of a prompt, and of the steps after it, on the cache that the decoder has made itself."""
        first = ids.shape[1] - JUDGED_STEPS
        calls = [step(ids[:, :first], 0), *(step(ids[:, at : at + 1], at) for at in range(first, ids.shape[1]))]
        return [session(**dict(zip(peer.names, inputs, strict=False)))["logits"].copy() for inputs in calls]

    errors, same = [], []
    for ids in texts[GIVEN:]:
        own, answers = logits(ours(), ids), logits(PeerSession(peer), ids)
        errors += map(error, own, answers)
        same.append(np.mean(own[0].argmax(-1) == answers[0].argmax(-1)))
    prompt = next(ids for ids in texts[GIVEN:] if ids.shape[1] >= PROMPT)[:, :PROMPT]
    decoders = {"tuned": ours, "f32": floats}
    prompt_s, whole_s = (
        alternate({who: partial(generate, one, peer.names, prompt, count) for who, one in decoders.items()}, 0, 5)[0]
        for count in (0, GENERATED)
    )
    speed = (whole_s["f32"] - prompt_s["f32"]) / (whole_s["tuned"] - prompt_s["tuned"])
    yield [name, cell(speed, errors), f"{np.mean(same):.1%}", precisions_in(folders[1])]


def geometric_means(rows):
    def mean(cells):
        is_speed = " at " in cells[0]
        return f"{statistics.geometric_mean(float(one.split()[0]) for one in cells):.2f}" if is_speed else ""

    yield ["geometric mean", *map(mean, list(zip(*rows, strict=True))[1:])]


def parts(rows, names):
    return {name: partial(in_scratch, rows, name) for name in names}


COLUMNS = ["Of ONNX Runtime's f32 speed, at a mean (and worst) error", "--max-error 1%", "--max-error 5%"]
COLUMNS += ["ONNX Runtime's int8", "Ours, given its error", "OpenVINO's default", "Ours, given its error"]
TABLES = {
    "precisions": Table(COLUMNS, parts(budget_rows, MODELS), geometric_means, has_untuned_form=True),
    "precisions_avx2": Table(
        ["Of our own f32 speed on AVX2, at a mean (and worst) error", "--max-error 5%", "Precisions:"],
        parts(avx2_rows, MODELS),
        geometric_means,
        has_untuned_form=True,
    ),
    "precisions_decoding": Table(
        ["Decoder", "Of our f32's speed, with --max-error 10%", "Same next token", "Precisions:"],
        parts(decoder_rows, ["smollm2"]),
        has_untuned_form=True,
    ),
}

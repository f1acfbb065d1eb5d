"""How fast a module with open sizes is at lengths that its tuning never saw, against ONNX Runtime and llama.cpp.

llama.cpp is timed where `llama-bench` is on the PATH.
"""

import json
import shutil
import statistics
import subprocess
import tempfile
from functools import partial

from alternation import THREADS, alternate, delivered_call, delivered_model, onnx_session

# isort: split
import networks
import numpy as np
from tables import RUN, Table, Workload
from tuning_run import delivered

ENCODERS, DECODERS = ("minilm", "minilm_int8"), ("smollm2", "smollm2_int4", "distilgpt2_cached")
TUNED_LENGTHS, TIMED_LENGTHS = (16, 128, 256), (5, 11, 23, 45, 77, 150, 210, 400)
TUNED_PROMPT, TUNED_CACHE, PROMPT, GENERATED = 32, 128, 45, 64
GGUF_TYPES = {"smollm2": "F32", "smollm2_int4": "Q4_0"}
BURST_S, ROUNDS = 0.03, 7
TEXT = "The harbour froze early that year, and the ferries stayed tied to the quay until the second week of March. "
TOKENIZERS = {"minilm": "Xenova/all-MiniLM-L6-v2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENIZERS["distilgpt2"] = "distilbert/distilgpt2"


def token_ids(name, count):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZERS[name.partition("_")[0]], "tokenizer.json"))
    tokenizer.no_truncation()
    return np.array([tokenizer.encode(TEXT * 30).ids[:count]])


def sentence(name, length):
    ones = np.ones((1, length), np.int64)
    return {"input_ids": token_ids(name, length), "attention_mask": ones, "token_type_ids": 0 * ones}


def step(ids, past):
    """Returns a decoder's inputs before its cache."""
    total = past + ids.shape[1]
    return [ids, np.ones((1, total), np.int64), np.arange(past, total)[None]]


class Peer:
    """A decoder in ONNX Runtime."""

    def __init__(self, model):
        self.session = onnx_session(model)
        self.names = [port.name for port in self.session.get_inputs()]
        shapes = ([size if isinstance(size, int) else 0 for size in port.shape] for port in self.session.get_inputs())
        self.empty = [np.zeros(shape, np.float32) for shape in list(shapes)[3:]]

    def feed(self, ids, past, cache):
        return dict(zip(self.names, [*step(ids, past), *cache], strict=True))

    def __call__(self, ids, past, cache):
        logits, *cache = self.session.run(None, self.feed(ids, past, cache))
        return logits, cache


class PeerSession:
    """Feeds ONNX Runtime's cache back, as a session of ours does."""

    def __init__(self, peer):
        self._peer, self._cache = peer, peer.empty

    def __call__(self, /, **inputs):
        cache = dict(zip(self._peer.names[3:], self._cache, strict=True))
        logits, *self._cache = self._peer.session.run(None, inputs | cache)
        return {"logits": logits}


def generate(new_session, names, prompt, count):
    """Reads the prompt, and then goes on greedily for so many steps. Returns their tokens."""
    session, ids, past, tokens = new_session(), prompt, 0, []
    for _ in range(1 + count):
        logits = session(**dict(zip(names[:3], step(ids, past), strict=True)))["logits"]
        tokens.append(int(logits[0, -1].argmax()))
        ids, past = np.array([tokens[-1:]]), past + ids.shape[1]
    return tokens[:count]


def llama_cpp(name):
    """Returns its tokens a second on the prompt, and on the tokens after it."""
    if name not in GGUF_TYPES or not shutil.which("llama-bench"):
        return None
    source, model = networks.exported("smollm2", ".gguf"), networks.FOLDER / f"{name}.{GGUF_TYPES[name]}.gguf"
    if not model.exists():
        subprocess.run(["llama-quantize", "--pure", source, model, GGUF_TYPES[name]], check=True, capture_output=True)

    def rate(*flags):
        command = ["llama-bench", "-m", model, "-t", str(THREADS), "-r", "3", "-o", "json", *map(str, flags)]
        (run,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return statistics.median(run["samples_ts"])

    return rate("-p", PROMPT, "-n", 0), rate("-p", 0, "-n", GENERATED, "-d", PROMPT)


def workload(name):
    model = getattr(networks, name)()
    if name in ENCODERS:
        cases, unseen = ([sentence(name, length) for length in own] for own in (TUNED_LENGTHS, TIMED_LENGTHS))
        return Workload(model, cases, unseen)
    peer, ids = Peer(model), token_ids(name, TUNED_CACHE + 1)

    def prompt_and_step(prompt, past):
        _, cache = peer(ids[:, :past], 0, peer.empty)
        return [peer.feed(ids[:, :prompt], 0, peer.empty), peer.feed(ids[:, past : past + 1], past, cache)]

    unseen = prompt_and_step(PROMPT, PROMPT + GENERATED // 2)
    return Workload(model, prompt_and_step(TUNED_PROMPT, TUNED_CACHE), unseen)


def encoder_rows(name):
    work, ratios = workload(name), []
    with tempfile.TemporaryDirectory() as scratch:
        folder, session = delivered(work, scratch, RUN.verb)[0], onnx_session(work.model)
        for length, feed in zip(TIMED_LENGTHS, work.unseen, strict=True):
            (ours, output), theirs = delivered_call(folder, feed.values()), partial(session.run, None, feed)
            error = np.linalg.norm(output - theirs()[0]) / np.linalg.norm(theirs()[0])
            assert error < (0.3 if name.endswith("int8") else 1e-4), (length, error)
            ratios.append(alternate({"tuned": ours, "peer": theirs}, BURST_S, ROUNDS)[1]["peer"])
    yield [name, *(f"{ratio:.2f}" for ratio in (*ratios, statistics.geometric_mean(ratios)))]


def decoder_rows(name):
    work = workload(name)
    with tempfile.TemporaryDirectory() as scratch:
        folder, _, peak = delivered(work, scratch, RUN.verb)
        network, peer, ids = delivered_model(folder), Peer(work.model), token_ids(name, PROMPT)
    decoders = {"tuned": network.session, "peer": partial(PeerSession, peer)}
    prompts, runs = (
        {who: partial(generate, decoder, peer.names, ids, count) for who, decoder in decoders.items()}
        for count in (0, GENERATED)
    )
    same = sum(ours == theirs for ours, theirs in zip(runs["tuned"](), runs["peer"](), strict=True))
    assert same == GENERATED or name.endswith("int4"), "greedy generation gives other tokens"
    rivals = [llama_cpp(name)]
    (prompt_s, on_prompt), (whole_s, _) = alternate(prompts, BURST_S, ROUNDS), alternate(runs, 0, 3)
    run_s = {who: whole_s[who] - prompt_s[who] for who in decoders}
    rivals.append(llama_cpp(name))
    rates = [f"{PROMPT / prompt_s[who]:,.0f}, {GENERATED / run_s[who]:,.0f}" for who in decoders]
    rates.append(", ".join(f"{rate:,.0f}" for rate in np.mean(rivals, axis=0)) if all(rivals) else "")
    shares = f"{on_prompt['peer']:.2f}, {run_s['peer'] / run_s['tuned']:.2f}"
    yield [name, shares, *rates, f"{same} of {GENERATED}", f"{peak / 1e9:.1f}"]


def table(columns, names, rows):
    parts, workloads = ({name: partial(function, name) for name in names} for function in (rows, workload))
    return Table(columns, parts, workloads=workloads, has_untuned_form=True)


ENCODER_COLUMNS = ["Of ONNX Runtime's speed, at tokens", *map(str, TIMED_LENGTHS), "Geometric mean"]
DECODER_COLUMNS = ["Decoder", "Of ONNX Runtime's speed: prompt, decoding", "Tokens a second: prompt, decoding"]
DECODER_COLUMNS += ["ONNX Runtime's", "llama.cpp's", "Same tokens", "Peak GB"]
TABLES = {
    "encoders": table(ENCODER_COLUMNS, ENCODERS, encoder_rows),
    "decoders": table(DECODER_COLUMNS, DECODERS, decoder_rows),
}

"""How fast a module with open sizes is at lengths that its tuning never saw, against ONNX Runtime and llama.cpp.

llama.cpp is timed where `llama-bench` is in build/llama.cpp/bin or on the PATH, and was built for this CPU.
"""

import ctypes
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from alternation import THREADS, alternate, burst, delivered_call, delivered_model, onnx_session

# isort: split
import networks
import numpy as np
from tables import RUN, Table, Workload
from tuning_run import delivered, kept_delivery

ENCODERS, DECODERS = ("minilm", "minilm_int8"), ("smollm2", "smollm2_int4", "distilgpt2_cached")
TUNED_LENGTHS, TIMED_LENGTHS = (16, 128, 256), (5, 11, 23, 45, 77, 150, 210, 400)
TUNED_PROMPT, TUNED_CACHE, PROMPT, GENERATED = 32, 128, 45, 64
LONG_PROMPT, LONG_GENERATED, DECODER_ROUNDS = 1000, 24, 5  # GPT-2 has 1,024 positions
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
    return np.array([tokenizer.encode(TEXT * (1 + count // 15)).ids[:count]])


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


def timed_generation(new_session, names, prompt):
    """Returns the seconds for the prompt and for a typical step after it, and the tokens."""
    seconds = []

    def timed_session():
        session = new_session()

        def call(**inputs):
            start = time.perf_counter()
            outputs = session(**inputs)
            seconds.append(time.perf_counter() - start)
            return outputs

        return call

    tokens = generate(timed_session, names, prompt, LONG_GENERATED)
    burst(lambda: None, 0)  # it waits for the threads that still spin
    return seconds[0], statistics.median(seconds[1:]), tokens


def llama_bench():
    return shutil.which("llama-bench", path=os.pathsep.join(["build/llama.cpp/bin", *os.get_exec_path()]))


def why_no_llama_cpp(name):
    if name not in GGUF_TYPES:
        return "not converted"
    if not (program := llama_bench()):
        return "not installed"
    # A build that links to no library for the CPU has it inside, or loads the best of several.
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    library = re.search(r"libggml-cpu\S* => (/\S+)", libraries)
    if library and platform.machine() == "x86_64" and not ctypes.CDLL(library[1]).ggml_cpu_has_avx2():
        return "built without AVX2"
    return None


def llama_cpp_step_s(name):
    """Returns the seconds for a step after the long prompt."""
    program, kind, model = Path(llama_bench()), GGUF_TYPES[name], networks.exported("smollm2", ".gguf")
    if kind != "F32":
        source, model = model, networks.FOLDER / f"{name}.{kind}.gguf"
        if not model.exists():
            command = [program.with_name("llama-quantize"), "--pure", source, model, kind]
            subprocess.run(command, check=True, capture_output=True)
    flags = ["-t", THREADS, "-r", 3, "-p", 0, "-n", LONG_GENERATED, "-d", LONG_PROMPT, "-fa", 1, "-o", "json"]
    report = subprocess.run([program, "-m", model, *map(str, flags)], check=True, capture_output=True).stdout
    return 1 / statistics.median(json.loads(report)[0]["samples_ts"])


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
    yield decoder_row(name, delivered_model(kept_delivery(name, work, RUN.verb)[0]), Peer(work.model))


def decoder_row(name, network, peer):
    prompt, reason = token_ids(name, LONG_PROMPT), why_no_llama_cpp(name)
    calls = {
        "ours": partial(timed_generation, network.session, peer.names, prompt),
        "peer": partial(timed_generation, partial(PeerSession, peer), peer.names, prompt),
        "llama.cpp": lambda: None if reason else llama_cpp_step_s(name),
    }
    runs = {who: [] for who in calls}
    for number in range(DECODER_ROUNDS):
        for who in list(calls)[:: -1 if number % 2 else 1]:
            runs[who].append(calls[who]())
    prompt_s, step_s, tokens = map(np.array, zip(*runs["ours"], strict=True))
    peer_prompt_s, peer_step_s, peer_tokens = map(np.array, zip(*runs["peer"], strict=True))
    same = np.sum(tokens[0] == peer_tokens[0])
    assert same == LONG_GENERATED or name.endswith("int4"), "greedy generation gives other tokens"

    def rate(seconds):
        return f"{1 / np.median(seconds):.0f}"

    def ratio(theirs_s, ours_s):
        return f"{np.median(np.divide(theirs_s, ours_s)):.2f}"

    of_peer = [ratio(peer_prompt_s, prompt_s), ratio(peer_step_s, step_s), rate(step_s), rate(peer_step_s)]
    of_llama_cpp = [reason, ""] if reason else [rate(runs["llama.cpp"]), ratio(runs["llama.cpp"], step_s)]
    return [name, *of_peer, *of_llama_cpp, f"{same} of {LONG_GENERATED}"]


def table(columns, names, rows):
    parts, workloads = ({name: partial(function, name) for name in names} for function in (rows, workload))
    return Table(columns, parts, workloads=workloads, has_untuned_form=True)


ENCODER_COLUMNS = ["Of ONNX Runtime's speed, at tokens", *map(str, TIMED_LENGTHS), "Geometric mean"]
DECODER_COLUMNS = ["Decoder", "Of ONNX Runtime's speed: prompt", "Decoding", "Tokens a second", "ONNX Runtime's"]
DECODER_COLUMNS += ["llama.cpp's", "Of llama.cpp's speed", "Same tokens"]
TABLES = {
    "encoders": table(ENCODER_COLUMNS, ENCODERS, encoder_rows),
    "decoders": table(DECODER_COLUMNS, DECODERS, decoder_rows),
}

"""MiniLM as the transformers library gives it, beside its published ONNX export and `torch.compile`.

Both modules are first builds for any batch and length, from the same two sentences, and are called through model.py.
"""

import os
import statistics
import sys

from alternation import THREADS, alternate, delivered_model

# isort: split
import networks
import numpy as np
import torch
from lengths import token_ids
from tables import RUN, Table
from tuning_run import row_of

import tilegauge

sys.modules["kernels"] = None  # or transformers would take our kernels.py for its own package
os.environ["USE_HUB_KERNELS"] = "NO"
from transformers import AutoModel, AutoTokenizer  # noqa: E402

NAME, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", ["A first sentence.", "And a second, longer one."]
SIZES = ((1, 16), (1, 128), (1, 400), (8, 64))  # the batch and the tokens
BURST_S, ROUNDS = 0.05, 9


def built(model):
    """Returns the folders of the module from transformers, and of that from ONNX."""
    batch, output = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="np"), RUN.deliveries
    folders = output / "transformers/BertModel", output / "transformers_onnx/minilm"
    if not all(folder.exists() for folder in folders):
        shapes, (count, tokens) = {0: "batch", 1: "tokens"}, batch["input_ids"].shape
        tilegauge.build(model, example_inputs=batch, dynamic_shapes=shapes, threads=THREADS, output=folders[0].parent)
        dims = {"batch_size": [count], "sequence_length": [tokens]}
        tilegauge.build(networks.minilm(), cases=[dict(batch)], dims=dims, threads=THREADS, output=folders[1].parent)
    ours, exported = ({rewrite["form"] for rewrite in row_of(folder)["rewrites"]} for folder in folders)
    assert ours >= exported, f"only the ONNX export gets {exported - ours}"
    return folders


def texts(count, tokens):
    """Every text but the first is padded."""
    mask = np.arange(tokens) < tokens - 3 * np.arange(count)[:, None]
    ids = token_ids("minilm", tokens) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def timed_row(ours, exported, model, compiled, feed):
    tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
    np.testing.assert_allclose(ours(**feed)["last_hidden_state"], model(**tensors).last_hidden_state, atol=1e-4)
    calls = {"tuned": lambda: ours(**feed), "onnx": lambda: exported(**feed)}
    calls |= {"compiled": lambda: compiled(**tensors), "eager": lambda: model(**tensors)}
    times, ratios = alternate(calls, BURST_S, ROUNDS)
    peers = (f"{ratios[name]:.2f}" for name in ("onnx", "compiled", "eager"))
    return [" x ".join(map(str, feed["input_ids"].shape)), f"{1e3 * times['tuned']:.2f}", *peers]


def rows():
    model = AutoModel.from_pretrained(NAME)
    ours, exported = map(delivered_model, built(model))
    torch.set_num_threads(THREADS)
    compiled = torch.compile(model, dynamic=True)
    with torch.inference_mode():
        return [timed_row(ours, exported, model, compiled, texts(*size)) for size in SIZES]


def totals(rows):
    _, _, *ratios = zip(*rows, strict=True)
    return [["geometric mean", "", *(f"{statistics.geometric_mean(map(float, column)):.2f}" for column in ratios)]]


COLUMNS = ["Texts x tokens", "ms", "Of its ONNX export's speed", "Of `torch.compile`'s", "Of eager PyTorch's"]
TABLES = {"transformers": Table(COLUMNS, {"minilm": rows}, totals)}

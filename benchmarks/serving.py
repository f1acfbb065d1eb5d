"""Whether the published MiniLM answers like ONNX Runtime behind the threads of forked workers, in steady memory."""

import json
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import networks
import numpy as np
import onnxruntime
from tables import Table, in_scratch

import tilegauge

CALLS = 10_000
LENGTHS = (*range(1, 41), 48, 64, 77, 128, 200)
WORDS, POSITIONS = 30_522, 512  # of the model
MOST_ERROR, MOST_GROWTH_BYTES = 1e-4, 8 << 20


def sentence(length, rng):
    mask = np.arange(length)[None] < rng.integers(1 + length // 2, length + 1)
    ids = rng.integers(WORDS, size=(1, length))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def requests(model):
    rng, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    names = [port.name for port in session.get_outputs()]
    good, usual = [sentence(length, rng) for length in LENGTHS], sentence(12, rng)
    bad = [
        sentence(POSITIONS + 1, rng),
        usual | {"input_ids": usual["input_ids"] + WORDS},
        usual | {"token_type_ids": usual["token_type_ids"] + 2},
        usual | {"attention_mask": usual["attention_mask"][:, 1:]},
        usual | {"input_ids": usual["input_ids"].astype(np.int32)},
    ]
    return [(one, dict(zip(names, session.run(None, one), strict=True))) for one in good] + [(one, None) for one in bad]


def serve(calls, scratch):
    model, file = networks.minilm(), scratch / "requests.pickle"
    (row,) = tilegauge.build(model, output=scratch, dims={"batch_size": 1, "sequence_length": [16, 128]}).results
    file.write_bytes(pickle.dumps(requests(model)))
    command = [sys.executable, "-P", Path(__file__).with_name("server.py"), scratch / row["folder"], file, str(calls)]
    reports = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=1800).stdout)
    for number, report in enumerate(reports, 1):
        first, *_, last = report["memory_bytes"]
        if report["error"] > MOST_ERROR or last - first > MOST_GROWTH_BYTES:
            raise SystemExit(f"worker {number} answered wrongly or grew: {report}")
        counts = (f"{report[key]:,}" for key in ("calls", "bad"))
        memory = (f"{size / 2**20:.1f}" for size in (first, last))
        yield [str(number), *counts, f"{report['error']:.1e}", *memory, f"{report['calls'] / report['seconds']:.0f}"]


COLUMNS = ["Worker", "Calls", "Refused", "Worst error", "MiB after a quarter", "MiB at the end", "Calls a second"]
TABLES = {"serving": Table(COLUMNS, {"minilm": partial(in_scratch, serve, CALLS)})}

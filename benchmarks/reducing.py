"""How small and how soon `reduce` makes a fault that is planted in a model of 200 nodes."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tables import Table, in_scratch

import tilegauge

NODES, MOST_LINES, MOST_S = 200, 14, 120
PLANTED = "planted"
# A pass of the compiler's that is wrong: it takes a cosine for a sine.
WRONG_PASS = """pdl.pattern : benefit(1) {
  %x = pdl.operand
  %type = pdl.type
  %cos = pdl.operation "math.cos"(%x : !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %cos {
    %sin = pdl.operation "math.sin"(%x : !pdl.value) -> (%type : !pdl.type)
    pdl.replace %cos with %sin
  }
}
"""


def network(path, planted, count=NODES):
    """Writes a residual network of layers of several widths, with the nodes that `planted` makes at two thirds."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(op, *inputs, name=None, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                weights.append(numpy_helper.from_array(value.astype(np.float32), f"w{len(weights)}"))
            names.append(value if isinstance(value, str) else weights[-1].name)
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], name or f"{op}_{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    x = "x"
    while len(nodes) < count:
        width = 16 * int(rng.integers(2, 12))
        hidden = add("MatMul", x, rng.standard_normal((64, width)) / 8)
        hidden = add(("Tanh", "Relu", "Sigmoid")[len(nodes) % 3], add("Add", hidden, rng.standard_normal(width)))
        if planted and len(nodes) > 2 * count / 3:
            hidden, planted = planted(add, hidden), None
        x = add("Add", x, add("MatMul", hidden, rng.standard_normal((width, 64)) / width))
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [32, 64])] for name in ("x", x)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", *ports, weights), opset_imports=opsets, ir_version=8), path
    )
    return path


def erf_of_doubles(add, x):
    erf = add("Erf", add("Cast", x, to=onnx.TensorProto.DOUBLE), name=PLANTED)
    return add("Cast", erf, to=onnx.TensorProto.FLOAT)


def cosine_of_doubles(add, x):
    cosine = add("Cos", add("Cast", x, to=onnx.TensorProto.DOUBLE), name=PLANTED)
    return add("Cast", cosine, to=onnx.TensorProto.FLOAT)


def cosine(add, x):
    return add("Cos", x, name=PLANTED)


DOUBLES = "--iree-input-demote-f64-to-f32=false"
FAULTS = {
    "an op that cannot be lowered": (erf_of_doubles, DOUBLES, "compile_failed"),
    "a symbol that the linker lacks": (cosine_of_doubles, DOUBLES, "compile_failed"),
    "a wrong op": (cosine, "--iree-preprocessing-pdl-spec-filename={}", "wrong"),
}


def rows(name, scratch, count=NODES):
    planted, flag, fault = FAULTS[name]
    (spec := scratch / "pass.mlir").write_text(WRONG_PASS)
    model, folder, started = network(scratch / "model.onnx", planted, count), scratch / "bug", time.monotonic()
    flags = ["--iree-opt-level=O1", flag.format(spec), "--iree-opt-strip-assertions"]
    (row,) = tilegauge.reduce(model, output=folder, compile_flags=flags, cache_dir=scratch / "cache").results
    seconds = time.monotonic() - started
    assert (row["fault"], row["nodes"], row["flags"], row["user_data"]) == (fault, [PLANTED], flags[1:2], []), row
    assert row["lines"] <= MOST_LINES and seconds <= MOST_S, f"{name}: {row['lines']} lines in {seconds:.0f} s"

    def fails():
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(
            ["sh", folder / "run.sh"], env={**os.environ, "PATH": path}, capture_output=True
        ).returncode

    assert fails()
    kept = (folder / "flags.txt").read_text().splitlines(keepends=True)
    (folder / "flags.txt").write_text("".join(line for line in kept if not line.startswith(flag.partition("=")[0])))
    assert not fails(), f"{name}: run.sh still fails without the flag"
    yield [name, str(row["base_ops"]), str(row["ops"]), str(row["lines"]), str(row["compiles"]), f"{seconds:.0f}"]


COLUMNS = ["Fault", "Ops before", "Ops after", "Lines", "Compiles", "Seconds"]
TABLES = {"reducing": Table(COLUMNS, {name: partial(in_scratch, rows, name) for name in FAULTS})}

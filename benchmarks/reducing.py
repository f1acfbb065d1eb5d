"""How small and how soon `reduce` makes a fault that is planted in a model of 200 nodes."""

import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tables import Table, in_scratch

import tilegauge
from tilegauge.frontends.onnx import importer, prepare
from tilegauge.frontends.onnx.expansion import Expansion

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import WRONG_PASS

NODES, MOST_LINES, MOST_S = 200, 14, 120
PLANTED = "planted"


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
    "an op that a flag makes wrong": (cosine, "--iree-preprocessing-pdl-spec-filename={}", "wrong"),
}


def measured(name, model, scratch, fault, **options):
    """Reduces the model, holds the outcome to its bounds, and returns the result's row and the table's."""
    started = time.monotonic()
    (row,) = tilegauge.reduce(model, output=scratch / "bug", cache_dir=scratch / "cache", **options).results
    seconds = time.monotonic() - started
    assert (row["fault"], row["nodes"], row["user_data"]) == (fault, [PLANTED], []), row
    assert row["lines"] <= MOST_LINES and seconds <= MOST_S, f"{name}: {row['lines']} lines in {seconds:.0f} s"
    return row, [name, *(str(row[key]) for key in ("ops", "lines", "compiles")), f"{seconds:.0f}"]


def check_script(folder, file, fault, mended):
    """The script must fail with stock IREE, and pass once the text that makes the fault is replaced in that file."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = partial(subprocess.run, ["sh", folder / "run.sh"], env=environment, capture_output=True)
    assert command().returncode, "run.sh passes with the fault"
    (folder / file).write_text(re.sub(fault, mended, (folder / file).read_text()))
    assert not command().returncode, "run.sh fails without the fault"


def rows(name, scratch, count=NODES):
    planted, flag, fault = FAULTS[name]
    (spec := scratch / "pass.mlir").write_text(WRONG_PASS)
    flags = ["--iree-opt-level=O1", flag.format(spec), "--iree-opt-strip-assertions"]
    row, cells = measured(name, network(scratch / "model.onnx", planted, count), scratch, fault, compile_flags=flags)
    assert row["flags"] == flags[1:2], row
    check_script(scratch / "bug", "flags.txt", f"{flag.partition('=')[0]}.*", "")
    yield cells


def rows_of_wrong_import(name, scratch, count=NODES):
    """No build is right then, and only ONNX Runtime can tell."""

    def import_here(path, shapes, output, *_):
        importer._main(path, output, shapes)

    def as_sine(editor, node):
        return [editor.add("Sin", *node.inputs)]

    model = network(scratch / "model.onnx", cosine, count)
    faulty = patch.object(prepare, "REPAIRS", {"Cos": Expansion(as_sine, "input")})
    with faulty, patch.object(importer, "write_mlir", import_here):
        _, cells = measured(name, model, scratch, "wrong")
    check_script(scratch / "bug", "source.mlir", "onnx.Sin", "onnx.Cos")
    yield cells


WRONG_IMPORT = "an op that every build gets wrong"
PARTS = {name: partial(in_scratch, rows, name) for name in FAULTS}
PARTS[WRONG_IMPORT] = partial(in_scratch, rows_of_wrong_import, WRONG_IMPORT)
TABLES = {"reducing": Table(["Fault", "Ops", "Lines", "Compiles", "Seconds"], PARTS)}

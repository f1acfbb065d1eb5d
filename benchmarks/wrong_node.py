"""How long it takes to find a wrong node, beside one import and compile of the model.

The fault is planted in ResNet-50 as it is imported: one node gets its input scaled by 1%.
"""

import tempfile
import time
from functools import partial
from unittest.mock import patch

import networks
import numpy as np
from tables import Table

import tilegauge
from tilegauge.frontends.onnx import importer, prepare
from tilegauge.frontends.onnx.expansion import Expansion

FAULTS = ("resnet.embedder.embedder", "resnet.encoder.stages.2.layers.1.add", "classifier")


def located(name):
    """Returns the node that is named, and the seconds for the first build and for the search."""

    def scaled(editor, node):
        if node.name == name:
            node.replace_input_with(0, editor.add("Mul", node.inputs[0], np.float32(1.01)))

    def import_here(path, shapes, output, _):
        importer._main(path, output, shapes)

    started = {}
    fault = Expansion(scaled, "inputs ...", "alpha beta dilations group kernel_shape pads strides transB")
    faulty = patch.object(prepare, "REPAIRS", dict.fromkeys(("Conv", "Add", "Gemm"), fault))
    with faulty, patch.object(importer, "write_mlir", import_here), tempfile.TemporaryDirectory() as cache:
        options = {
            "peer": True,
            "cases": [{"image": networks.photograph(np.random.default_rng(0))}],
            "cache_dir": cache,
        }
        result = tilegauge.profile(
            networks.resnet50(), on_progress=lambda now: started.setdefault(now.activity, time.monotonic()), **options
        )
        search_s = time.monotonic() - started["looking for the wrong node"]
    return result.results[0].get("first_wrong_node"), started["timing"] - started["reading the model"], search_s


def rows(name):
    found, build_s, search_s = located(name)
    assert found == name, f"the fault in {name} was traced to {found}"
    yield [name, f"{build_s:.0f}", f"{search_s:.0f}", f"{search_s / build_s:.1f}"]


COLUMNS = ["Fault in", "Import and compile, s", "Search, s", "Ratio"]
TABLES = {"wrong_node": Table(COLUMNS, {name: partial(rows, name) for name in FAULTS})}

"""Plants a fault of 1% in one node of a ResNet, and fails unless that node is named.

The search is timed beside one import and compile of the model.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import frameworks
import networks
from tables import Table

import tilegauge
from tilegauge.frontends import guarded
from tilegauge.frontends.formats import TFLITE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import faulty_lowering


def rows(label, path, image, node):
    started = {}

    def note_start(progress):
        started.setdefault(progress.activity, time.monotonic())

    with patch.object(guarded, "write_guarded", faulty_lowering(node)), tempfile.TemporaryDirectory() as cache:
        options = {"cases": [{"image": image}], "cache_dir": cache, "repeat": 1}
        (row,) = tilegauge.profile(path, on_progress=note_start, **options).results
    if row.get("first_wrong_node") != node:
        raise AssertionError(f"the fault in {node} of {label} was not located: {row['status']}, {row['reason']}")
    search_s = time.monotonic() - started["looking for the wrong node"]
    build_s = started["timing"] - started["reading the model"]
    yield [label, node, f"{build_s:.0f}", f"{search_s:.0f}", f"{search_s / build_s:.1f}"]


def in_onnx(node):
    return rows("ResNet-50, ONNX", networks.resnet50(), frameworks.photograph(0), node)


def in_pytorch(module):
    return rows("ResNet-18, PyTorch", frameworks.resnet18_pt2(), frameworks.photograph(0), module)


def in_tflite(op, number):
    """The converter names the ops, so one is chosen by its place among those of its kind."""
    path = frameworks.resnet18_tflite("float")
    node = [name for name, node in TFLITE.read_graph(path).nodes.items() if node.op == op][number]
    return rows("ResNet-18, TFLite", path, frameworks.photograph(0).transpose(0, 2, 3, 1).copy(), node)


IN_ONNX = ("resnet.embedder.embedder", "resnet.encoder.stages.2.layers.1.add", "classifier")
PARTS = {
    **{node: partial(in_onnx, node) for node in IN_ONNX},
    **{f"pytorch {module}": partial(in_pytorch, module) for module in ("layer2.0.conv2", "layer4.1.bn1")},
    **{f"tflite {op}": partial(in_tflite, op, number) for op, number in (("CONV_2D", 9), ("ADD", 5))},
}
TABLES = {"wrong_node": Table(["Model", "Fault in:", "Import and compile, s", "Search, s", "Ratio"], PARTS)}

"""An int8 TFLite model is checked layer by layer."""

from pathlib import Path

import pytest
from kernels.conftest import session  # noqa: F401
from models.test_layers import by_layers

from tilegauge.frontends.scripted import ScriptedImporter

MODEL = Path(__file__).with_name("int8.tflite")
pytestmark = pytest.mark.usefixtures("litert")


def test_right_layers_pass_with_every_rewrite_of_the_whole_model(session):  # noqa: F811
    check, (whole, cut) = by_layers(session, MODEL)
    assert check.status == "ok", check.reason
    assert whole.rewritten and cut.rewritten == whole.rewritten


def test_a_zero_point_that_is_a_few_steps_off_names_its_layer(own_cache, session, monkeypatch):  # noqa: F811
    from ai_edge_litert.tools import flatbuffer_utils

    write_mlir = ScriptedImporter.write_mlir

    def write_wrongly(self, path, *arguments):
        model = flatbuffer_utils.read_model(str(path))
        graph = model.subgraphs[0]
        (layer,) = [op for op in graph.operators if flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) == "CONV_2D"]
        quantization = graph.tensors[layer.outputs[0]].quantization
        quantization.zeroPoint = [quantization.zeroPoint[0] + 3]
        flatbuffer_utils.write_model(model, "planted.tflite")
        write_mlir(self, Path("planted.tflite").absolute(), *arguments)

    monkeypatch.setattr(ScriptedImporter, "write_mlir", write_wrongly)
    check, _ = by_layers(session, MODEL)
    assert check.status == "wrong" and f"the layer {check.layer} (CONV_2D" in check.reason

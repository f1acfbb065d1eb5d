"""Files from TensorFlow's own converter, which `make_tflite.py` writes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from models.test_torq import python  # noqa: F401

import tilegauge
from tilegauge.frontends.problems import with_file_options

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("litert", "quick")


@pytest.mark.parametrize(("name", "flags", "batch"), [("float", "--dim image_0=3", 3), ("int8", "", 1)])
def test_a_model_agrees_with_litert_and_is_traced_to_its_ops(cli, name, flags, batch):
    (row,) = cli(f"profile {flags} --peer --format json", HERE / f"{name}.tflite").rows
    assert (row["status"], row["checked_against"], row["peer"]) == ("ok", "litert", "litert")
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"} <= {node["op"] for node in row["nodes"]}
    assert max(kernel["flops"] for kernel in row["kernels"]) // (2 * 8 * 8 * 16 * 72) == batch


def test_an_int8_model_runs_on_torq(cli, python):  # noqa: F811
    (row,) = cli(f"profile -d torq --python {python} -r 1 --peer --format json", HERE / "int8.tflite").rows
    assert (row["status"], row["checked_against"], row["simulated"]) == ("ok", "litert", True), row["reason"]


def test_a_damaged_file_gets_one_line(cli):
    Path("cut.tflite").write_bytes((HERE / "int8.tflite").read_bytes()[:500])
    outcome = cli("profile cut.tflite")
    assert outcome.status == 2 and "cannot import" in outcome.err and outcome.err.count("\n") == 1


def two_signatures():
    """Writes the float model as `exact` and the int8 one as `quantized`, in one file."""
    from ai_edge_litert.tools import flatbuffer_utils

    model, other = (flatbuffer_utils.read_model(str(HERE / f"{name}.tflite")) for name in ("float", "int8"))
    for tensor in other.subgraphs[0].tensors:
        tensor.buffer += len(model.buffers)
    for op in other.subgraphs[0].operators:
        op.opcodeIndex += len(model.operatorCodes)
    for field in ("buffers", "operatorCodes", "subgraphs", "signatureDefs"):
        getattr(model, field).extend(getattr(other, field))
    for at, key in enumerate((b"exact", b"quantized")):
        model.signatureDefs[at].signatureKey, model.signatureDefs[at].subgraphIndex = key, at
    flatbuffer_utils.write_model(model, "net.tflite")


def test_each_signature_is_built_into_a_folder_of_its_own():
    from ai_edge_litert.interpreter import Interpreter

    two_signatures()
    rows = tilegauge.build("net.tflite", output="out").results
    assert [(row["folder"], row["status"]) for row in rows] == [("net_exact", "ok"), ("net_quantized", "ok")]
    for key, dtype, allowed in (("exact", np.float32, 1e-3), ("quantized", np.int8, 2)):
        image = np.random.default_rng(1).integers(-9, 9, (1, 8, 8, 8)).astype(dtype)
        ((name, answer),) = Interpreter("net.tflite").get_signature_runner(key)(image=image).items()
        output = runpy.run_path(f"out/net_{key}/model.py")["load"]()(image=image)[name]
        assert output.dtype == dtype and np.abs(output.astype(float) - answer).max() <= allowed


def test_one_signature_is_chosen_by_its_name(cli):
    two_signatures()
    for command in ("profile net.tflite", "build net.tflite --dim image_0=2 -o out", "tune net.tflite --function main"):
        outcome = cli(command)
        assert outcome.status == 2 and "give --function, one of: exact, quantized" in outcome.err
    (row,) = cli("profile net.tflite --function quantized --format json").rows
    assert row["status"] == "ok" and any(kernel["integer"] for kernel in row["kernels"])
    problems = with_file_options([tilegauge.Mlir("net.tflite")], {})
    assert [(one.name, one.function) for one in problems] == [("net_exact", "exact"), ("net_quantized", "quantized")]


def test_a_custom_op_is_refused_by_its_name(cli):
    from ai_edge_litert.schema_py_generated import BuiltinOperator
    from ai_edge_litert.tools import flatbuffer_utils

    code = (model := flatbuffer_utils.read_model(str(HERE / "float.tflite"))).operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = BuiltinOperator.CUSTOM
    code.customCode = b"FlexWriteFile"
    flatbuffer_utils.write_model(model, "net.tflite")
    outcome = cli("build net.tflite -o out")
    assert outcome.status == 2 and "the custom op FlexWriteFile" in outcome.err

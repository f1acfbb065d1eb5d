"""Files from TensorFlow's own converter, which `make_tflite.py` writes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from models.test_torq import python  # noqa: F401

import tilegauge
from tilegauge.core.errors import TilegaugeWarning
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


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def add_lstm(file, x, name, batch, depth, units, is_time_major=False, peepholes=(-1, -1, -1)):
    """Each gate has weights of its own, in f16, and the memory soon reaches its bound."""
    from ai_edge_litert.schema_py_generated import ActivationFunctionType, UnidirectionalSequenceLSTMOptionsT

    def gates(*shape):
        halves = (file.constant(one.astype(np.float16)) for one in normal(4, *shape))
        return [file.op("DEQUANTIZE", [half], file.tensor("weights", shape)) for half in halves]

    states = [file.tensor(f"{name}_{state}", (batch, units), isVariable=True) for state in ("output", "memory")]
    inputs = [x, *gates(units, depth), *gates(units, units), *peepholes, *gates(units), -1, -1, *states]
    options = UnidirectionalSequenceLSTMOptionsT(ActivationFunctionType.TANH, 1.0, timeMajor=is_time_major)
    given = file.graph.tensors[x]
    sizes = given.shapeSignature and [*given.shapeSignature[:2], units]
    y = file.tensor(name, (*given.shape[:2], units), shapeSignature=sizes)
    return file.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, options)


@pytest.mark.parametrize("is_time_major", [False, True])
def test_fused_lstms_start_each_call_from_zeros(is_time_major):
    from ai_edge_litert.interpreter import Interpreter
    from frameworks.tflite_files import File

    shape, dims = ((9, 2, 5), {"x_0": [9, 30]}) if is_time_major else ((2, 500, 5), {})
    x = (file := File()).tensor("x", shape, shapeSignature=[-1, 2, 5] if dims else None)
    first = add_lstm(file, x, "first", 2, 5, 16, is_time_major)
    file.save("net.tflite", [x], [add_lstm(file, first, "second", 2, 16, 3, is_time_major)])
    with pytest.warns(TilegaugeWarning, match="starts this model's LSTMs from zeros"):
        (row,) = tilegauge.build("net.tflite", dims=dims, output="out").results
    assert (row["status"], row["checked_against"]) == ("ok", "litert") and "recurren" in row["config"], row["reason"]
    (interpreter := Interpreter("net.tflite")).allocate_tensors()
    interpreter.set_tensor(x, normal(*shape))
    interpreter.invoke()
    network, answer = tilegauge.load_model("out"), interpreter.get_tensor(file.graph.outputs[0])
    for _ in range(2):
        np.testing.assert_allclose(network(x=normal(*shape))["second"], answer, atol=1e-4)


def test_sparse_weights_are_spread_out():
    from ai_edge_litert import schema_py_generated as schema
    from frameworks.tflite_files import File

    weights = np.where(normal(6, 8) > 0.5, normal(8, 6).T, 0)
    rows, columns = np.nonzero(weights)
    starts, numbers = np.searchsorted(rows, range(7)), schema.SparseIndexVector.Int32Vector
    kept = numbers, schema.Int32VectorT(starts.tolist()), numbers, schema.Int32VectorT(columns.tolist())
    axes = [
        schema.DimensionMetadataT(denseSize=6),
        schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, *kept),
    ]
    stored = (file := File()).constant(weights[rows, columns])
    file.graph.tensors[stored].shape = [6, 8]
    file.graph.tensors[stored].sparsity = schema.SparsityParametersT([0, 1], None, axes)
    inputs = [file.tensor("x", (3, 8)), file.op("DENSIFY", [stored], file.tensor("dense", (6, 8))), -1]
    y = file.op("FULLY_CONNECTED", inputs, file.tensor("y", (3, 6)), schema.FullyConnectedOptionsT())
    file.save("net.tflite", inputs[:1], [y])
    assert tilegauge.build("net.tflite", output="out").results[0]["status"] == "ok"
    np.testing.assert_allclose(tilegauge.load_model("out")(x=normal(3, 8))["y"], normal(3, 8) @ weights.T, atol=1e-5)


@pytest.mark.parametrize("has_custom_op", [False, True])
def test_one_run_lists_every_op_at_fault_by_its_result(cli, has_custom_op):
    from ai_edge_litert.schema_py_generated import CumsumOptionsT
    from frameworks.tflite_files import File

    x = y = (file := File()).tensor("x", (2, 5, 3))
    for name in ("sums", "more_sums"):
        y = file.op("CUMSUM", [y, file.constant(np.int32(1))], file.tensor(name, (2, 5, 3)), CumsumOptionsT())
    if has_custom_op:
        y = file.op("FlexWriteFile", [y], file.tensor("written", (2, 5, 3)))
        y = add_lstm(file, y, "peeping", 2, 3, 3, peepholes=[file.constant(normal(3))] * 3)
    file.save("net.tflite", [x], [y])
    outcome = cli("build net.tflite -o out")
    assert outcome.status == 2 and "the node sums (CUMSUM) has no form in TOSA (likewise more_sums)" in outcome.err
    for fault in ("written (FlexWriteFile) is a custom op", "peeping (UNIDIRECTIONAL_SEQUENCE_LSTM) has peepholes"):
        assert (fault in outcome.err) == has_custom_op


def test_round_takes_ties_to_the_even_side():
    from frameworks.tflite_files import File

    x = (file := File()).tensor("x", (2, 4), shapeSignature=[-1, 4])
    file.save("net.tflite", [x], [file.op("ROUND", [x], file.tensor("y", (2, 4), shapeSignature=[-1, 4]))])
    assert tilegauge.build("net.tflite", dims={"x_0": [1, 3]}, output="out").results[0]["status"] == "ok"
    ties = np.float32([[0.5, 1.5, 2.5, -0.5], [-1.5, -2.5, 0.49999997, 2**23 + 1]])
    np.testing.assert_equal(tilegauge.load_model("out")(x=ties)["y"], np.rint(ties))

"""A quantized model is checked layer by layer, in a copy that takes the same rewrites."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import normal, onnx_model, save_onnx
from kernels.conftest import session  # noqa: F401
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tuning.test_quantized import DENSE, QOPERATOR, S8, U8, network, quantized

import tilegauge
from tilegauge import Mlir
from tilegauge.frontends.onnx import importer
from tilegauge.measure.answers import Check
from tilegauge.measure.layers import LayerCheck

CANNOT_TELL = Check("unverified", "right runs differ widely", is_unstable=True)


def static(**options):
    return quantized(network(), normal(1, 3, 18, 18), **options)


def dense():
    text = DENSE.replace("2,9,24", "1,N,32")
    return save_onnx(text, "float.onnx", up=normal(32, 64) / 5, bias=normal(64), down=normal(64, 32) / 7)


def dynamic():
    quantization.quantize_dynamic(dense(), "model.onnx", per_channel=True, weight_type=U8)
    return Path("model.onnx")


def fused_dynamic():
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(dynamic(), options)
    return Path("fused.onnx")


def int4():
    quantizer = MatMulNBitsQuantizer(str(dense()), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file("model.onnx", use_external_data_format=True)
    return Path("model.onnx")


def chaotic():
    """Each layer doubles a small difference, so that one value which rounds the other way changes the whole output."""
    layers = "  ".join(f"c{i} = Conv<pads=[1,1,1,1]>(t{i}, w{i})  t{i + 1} = Tanh(c{i})" for i in range(8))
    weights = {f"w{i}": np.roll(normal(8, 8, 3, 3), i) / 2 for i in range(8)}
    text = f"g (float[1,8,12,12] x) => (float[1,8,12,12] t8) {{ t0 = Tanh(x)  {layers} }}"
    return quantized(save_onnx(text, "float.onnx", **weights), normal(1, 8, 12, 12), activation_type=U8)


def by_layers(session, path, **options):  # noqa: F811
    """Returns the verdict of the layers' check on the first build, and the binaries of the model and its copy."""
    scenario = session.scenario(Mlir(path, **options))
    space, binaries = session.space(scenario), []

    def compiled(build):
        binaries.append(session.executor.compile([build], 120)[build])
        return binaries[-1]

    compiled(build := space.build(space.seeds()[0]))
    layers = LayerCheck(scenario, session.executor.verifier(scenario).answers, session.settings)
    check = layers.refined(CANNOT_TELL, build, compiled, lambda *call: session.executor.runner.outputs(*call, 60))
    return check, binaries


@pytest.fixture
def plant(own_cache, monkeypatch):
    """Gives a function that makes the import change one constant input of one node."""

    def planted(node_name, position, change):
        write_mlir = importer.write_mlir

        def write_wrongly(path, *arguments):
            model = onnx.load(path)
            for number, node in enumerate(model.graph.node):
                node.name = node.name or f"{node.op_type}_{number}"
            (node,) = [node for node in model.graph.node if node.name == node_name]
            (right,) = [one for one in model.graph.initializer if one.name == node.input[position]]
            values = onnx.numpy_helper.to_array(right)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(change(values), values.dtype), "bad"))
            node.input[position] = "bad"
            onnx.save(model, "planted.onnx")
            write_mlir(Path("planted.onnx"), *arguments)

        monkeypatch.setattr(importer, "write_mlir", write_wrongly)

    return planted


def nodes_of(path, op):
    nodes = enumerate(onnx.load(path).graph.node)
    return [node.name or f"{op}_{number}" for number, node in nodes if node.op_type == op]


@pytest.mark.parametrize(
    ("make", "dims"),
    [
        pytest.param(lambda: static(activation_type=S8), {}, id="qdq"),
        pytest.param(lambda: static(quant_format=QOPERATOR, activation_type=U8, per_channel=True), {}, id="qoperator"),
        pytest.param(dynamic, {"N": [4, 16]}, id="dynamic"),
        pytest.param(fused_dynamic, {"N": 9}, id="fused dynamic"),
        pytest.param(int4, {"N": [1, 16]}, id="int4"),
    ],
)
def test_right_layers_pass_with_every_rewrite_of_the_whole_model(session, make, dims):  # noqa: F811
    check, (whole, cut) = by_layers(session, make(), dims=dims)
    assert check.status == "ok", check.reason
    assert check.deviation.error < check.deviation.bound < 0.1
    assert whole.rewritten and cut.rewritten == whole.rewritten


@pytest.mark.parametrize("steps", [1, 3])
def test_a_zero_point_that_is_a_few_steps_off_names_its_layer(session, plant, steps):  # noqa: F811
    """The layer's result is rounded once more, after a residual is added."""
    path = static(quant_format=QOPERATOR, activation_type=U8)
    plant(layer := nodes_of(path, "QLinearConv")[2], 7, lambda zero_point: zero_point + steps)
    check, _ = by_layers(session, path)
    assert (check.status, check.layer) == ("wrong", layer) and f"the layer {layer} (QLinearConv" in check.reason


@pytest.mark.fast
def test_one_wrong_channel_of_a_dynamic_layer_is_found(session, plant):  # noqa: F811
    path = dynamic()
    layer = nodes_of(path, "MatMulInteger")[0]
    plant(layer, 3, lambda zero_points: zero_points + 3 * (np.arange(len(zero_points)) == 5))
    check, _ = by_layers(session, path, dims={"N": 16})
    assert (check.status, check.layer) == ("wrong", layer) and "within [0:1, " in check.reason
    assert ", 5:6]" in check.reason


def test_a_model_whose_right_runs_differ_widely_is_built_with_our_rewrites():
    (row,) = tilegauge.build(chaotic(), output="out").results
    assert (row["status"], row.get("dropped_rules", [])) == ("ok", []) and "int8" in row["config"]
    assert row["error"] < row["error_bound"] < 0.1


def test_a_fault_that_such_a_model_hides_is_refused(plant):
    path = chaotic()
    plant("c3_DequantizeLinear", 2, lambda zero_point: zero_point + 3)
    (row,) = tilegauge.build(path, output="out").results
    assert (row["status"], row["first_wrong_node"]) == ("wrong", nodes_of(path, "Conv")[3]) and "folder" not in row


def phases():
    """The level is the same throughout, so that most bins are only noise, and their phases any at all."""
    text = """g (float[1,200,1] x) => (float[1,37,11,3] y) { silent = Mul(x, zero)  level = Add(silent, half)
        s = STFT(level, step, window)  real, imaginary = Split<axis=3>(s)  is_upper = Greater(imaginary, zero)
        side = Where(is_upper, half, real)  [last] y = MatMul(side, w) }"""
    constants = {"zero": np.float32(0), "half": np.float32(0.6), "step": np.int64(5), "w": normal(1, 3)}
    return save_onnx(text, opset=17, window=np.float32(np.hanning(21)[:-1]), **constants)


def test_a_model_in_floats_is_cut_before_its_jumps():
    (row,) = tilegauge.build(phases(), output="out").results
    assert row["status"] == "ok" and row["error"] < row["error_bound"] < 0.01, row["reason"]


def test_a_fault_behind_a_jump_is_not_vouched_for(plant):
    path = phases()
    plant("last", 1, lambda weights: 1.02 * weights)
    (row,) = tilegauge.build(path, output="out").results
    assert row["status"] == "unverified" and "last" in row["reason"].partition("the layer")[2]


@pytest.mark.parametrize(
    "body",
    [
        "a = QLinearMatMul(x, fine, middle, w, fine, none, coarse, middle)"
        "  y = QLinearMatMul(a, fine, middle, w, fine, none, coarse, middle)",
        "d = DequantizeLinear(w, fine, none)  a = DequantizeLinear(x, fine, middle)  b = MatMul(a, d)"
        "  q = QuantizeLinear(b, coarse, middle)  e = DequantizeLinear(q, fine, middle)  f = MatMul(e, d)"
        "  y = QuantizeLinear(f, coarse, middle)",
    ],
    ids=["qoperator", "qdq"],
)
def test_a_weight_that_two_nodes_share_gets_its_reference(body):
    """Its sums would saturate in 16 bits, so the reference also shows that they are exact."""
    constants = {"fine": np.float32(0.01), "coarse": np.float32(0.2), "middle": np.uint8(128), "none": np.int8(0)}
    weights = np.where(normal(64, 64) > 0, 127, -128).astype(np.int8)
    model = onnx_model(f"g (uint8[8,64] x) => (uint8[8,64] y) {{ {body} }}", w=weights, **constants)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    (row,) = tilegauge.build("model.onnx", output="out").results
    assert (row["status"], row["checked_against"]) == ("ok", "onnxruntime"), row["reason"]

"""No wrong model is called right, and no right one wrong."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_model, save_onnx
from kernels import sources
from kernels.conftest import wrap_compiler  # noqa: F401
from onnxruntime import quantization
from tuning.modules import two_layers

import tilegauge

pytestmark = pytest.mark.usefixtures("quick", "ours_wins")

# Stock IREE divides the last window of this pooling by the wrong count, and takes unsigned bytes for signed in Div.
POOL = "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>"
HIDDEN_FAULTS = {
    "only on large bytes": (
        "g (uint8[8,64] x) => (float[8,64] y) { q = Div(x, k)  f = Cast<to=1>(q)  y = MatMul(f, w) }",
        {"k": np.uint8(4), "w": normal(64, 64)},
    ),
    "behind zeros": (
        f"g (float[1,3,8,8] x) => (float[1,3,4,4] y) {{ s = Sub(x, k)  r = Relu(s)  y = {POOL}(r) }}",
        {"k": np.float32(128)},
    ),
    "behind NaN": (
        f"g (float[1,32,8,8] x) => (float[1,8,4,4] y) {{ l = Log(x)  c = Conv(l, w)  y = {POOL}(c) }}",
        {"w": normal(8, 32, 1, 1)},
    ),
}
SOFTPLUS = """!t = tensor<8x64xf32>
func.func @main(%x: !t) -> !t {
  %one = arith.constant dense<1.0> : !t
  %e = math.exp %x : !t
  %sum = arith.addf %e, %one : !t
  %plain = math.log %sum : !t
  %limit = arith.constant dense<20.0> : !t
  %large = arith.cmpf ogt, %x, %limit : !t
  %safe = arith.select %large, %x, %plain : tensor<8x64xi1>, !t
  return RESULT : !t
}"""


def profiled(path, **options):
    (row,) = tilegauge.profile(path, peer=Path(path).suffix == ".onnx", **options).results
    return row


def tuned(path, **options):
    (row,) = tilegauge.tune(path, budget="1h", output="out", fresh=True, **options).results
    return row


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_fault_that_plain_random_inputs_hide_is_found(unrepaired, name):
    text, weights = HIDDEN_FAULTS[name]
    path = save_onnx(text, opset=19, **weights)
    first, row = profiled(path), tuned(path)
    assert first["status"] == "wrong" and first["first_wrong_node"] == row["first_wrong_node"]
    assert row["first_wrong_node"] == ("Div_0" if "Div" in text else "AveragePool_2")
    assert (row["status"], row["candidates"]) == ("wrong", 2) and "folder" not in row
    assert row["error"] is None or row["error"] > row["error_bound"]


def test_an_op_that_overflows_only_on_large_floats_is_found():
    safe, plain = (sources.write(f"{name}.mlir", SOFTPLUS.replace("RESULT", f"%{name}")) for name in ("safe", "plain"))
    (row,) = tilegauge.compare(safe, plain, budget="0.1s").results
    assert row["status"] == "wrong" and row["reason"].startswith("on large random inputs")
    assert tilegauge.compare(safe, plain, inputs=["8x64xf32=1"], budget="0.1s").results[0]["status"] == "ok"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = Sub(x, far)  y = Relu(s)  z = Tanh(x)", "output 0 is 0 throughout"),
        ("s = Add(x, far)  y = Tanh(x)  z = Sign(s)", "output 1 is 1 throughout"),
        ("s = Sub(x, far)  y = Sqrt(s)  z = Sqrt(s)", "output 0 holds no finite number"),
    ],
)
def test_an_output_that_no_input_brings_to_life_is_unverified(body, reason):
    row = profiled(save_onnx(f"g (float[4,8] x) => (float[4,8] y, float[4,8] z) {{ {body} }}", far=np.float32(1e6)))
    assert row["status"] == "unverified" and row["reason"].startswith(reason) and "--case" in row["reason"]


def test_an_output_that_depends_on_no_input_needs_no_life():
    assert (
        profiled(save_onnx("g (float[4,4] x) => (float[4,4] y, int64[2] z) { y = Tanh(x)  z = Shape(x) }"))["status"]
        == "ok"
    )


def test_the_users_own_inputs_can_leave_a_check_blind_too():
    text, weights = HIDDEN_FAULTS["behind zeros"]
    row = profiled(save_onnx(text, opset=19, **weights), cases=[{"x": normal(1, 3, 8, 8)}])
    assert row["status"] == "unverified" and "is 0 throughout" in row["reason"]


def test_when_the_default_build_fails_our_rewrite_is_not_the_reference(wrap_compiler, monkeypatch):  # noqa: F811
    wrap_compiler(
        "is_whole = not any(arg.startswith('--compile-to') for arg in args) and '-o' in args\n"
        "flags = [*args, open('flags.txt').read()] if '@flags.txt' in args else args\n"
        "if is_whole and not any('opt-' in flag or 'module.mlir' in flag for flag in flags):\n"
        "    sys.exit('error: unlucky')"
    )
    monkeypatch.setattr(
        "tilegauge.ir.writing.executable.Executable.multiply_add", lambda self, left, right, total: total
    )
    monkeypatch.setattr("tilegauge.tuning.rewrite_check.RewriteCheck.faults", lambda *_: {})  # it would see this first
    row = tuned(two_layers().write("m.mlir"))
    statuses = {trial["config"].split()[0]: trial["status"] for trial in row["trials"]}
    assert (statuses["default"], statuses["rewritten"]) == ("compile_failed", "wrong")
    assert row["checked_against"].startswith("a stock build with --iree-opt-")
    assert row["rewrites"] == [] and row["status"] != "wrong"


def test_an_output_whose_declared_size_is_stale_gets_its_true_one():
    path = save_onnx("g (float[batch,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    assert profiled(path, dims={"batch": 4})["status"] == "ok"


def quantized_stack(**options):
    layers = "  ".join(f"c{i} = Conv<pads=[1,1,1,1]>(r{i}, w{i})  r{i + 1} = Relu(c{i})" for i in range(5))
    weights = {f"w{i}": np.roll(normal(16, 16, 3, 3), i) / 8 for i in range(5)}
    save_onnx(f"g (float[1,16,64,64] r0) => (float[1,16,64,64] r5) {{ {layers} }}", "float.onnx", 19, **weights)

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"r0": np.tanh(normal(1, 16, 64, 64))}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static("float.onnx", "int8.onnx", Samples(), **options)
    return "int8.onnx"


@pytest.mark.parametrize(
    "options",
    [{}, {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}],
    ids=["qdq", "qoperator"],
)
def test_a_right_int8_model_is_held_to_a_norm(options):
    path = quantized_stack(**options)
    for row in (profiled(path), tuned(path)):
        assert (row["status"], row["error_kind"]) == ("ok", "norm") and row["error"] < row["error_bound"] < 0.3


def test_a_reference_whose_sums_would_saturate_does_not_make_a_right_model_wrong():
    """On AVX2, ONNX Runtime by default adds two such products in 16 bits."""
    text = "g (uint8[8,64] x) => (int32[8,24] y) { y = MatMulInteger(x, w) }"
    row = profiled(save_onnx(text, w=np.where(normal(64, 24) > 0, 127, -128).astype(np.int8)))
    assert (row["status"], row["error"]) == ("ok", 0) and row["error_bound"] < 0.01


def test_the_norm_of_an_int8_model_still_catches_another_model():
    right = onnx.load(quantized_stack())
    (weights,) = [tensor for tensor in right.graph.initializer if tensor.name == "w4_quantized"]
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[..., ::-1], weights.name))
    onnx.save(right, "mirrored.onnx")
    (row,) = tilegauge.compare("int8.onnx", "mirrored.onnx", budget="0.1s").results
    assert row["status"] == "wrong" and "of the answer's norm" in row["reason"]


def test_unsigned_outputs_keep_their_sign():
    text = "g (float[8,64] x) => (uint8[8,64] y) { s = Sigmoid(x)  m = Mul(s, k)  f = Floor(m)  y = Cast<to=2>(f) }"
    path = save_onnx(text, k=np.float32(255))
    assert profiled(path)["status"] == tuned(path)["status"] == "ok"
    assert profiled(path, inputs=["8x64xf32=9"], expected_outputs=["8x64xi64=254"])["status"] == "ok"


def test_the_tolerance_follows_the_coarsest_type_inside():
    layers = "  ".join(f"m{i} = MatMul(t{i}, w)  t{i + 1} = Tanh(m{i})" for i in range(4))
    text = f"g (float[32,256] x) => (float[32,256] y) {{ t0 = Cast<to=10>(x)  {layers}  y = Cast<to=1>(t4) }}"
    path = save_onnx(text, w=(normal(256, 256) / 16).astype(np.float16))
    for row in (profiled(path), tuned(path)):
        assert row["status"] == "ok" and row["error"] > 1e-4 and row["error_bound"] < 0.5


def test_f64_runs_in_f64(cli):
    path = save_onnx("g (double[64,256] x) => (double[64,256] y) { y = MatMul(x, w) }", w=normal(256, 256, dtype=float))
    for row in (profiled(path), tuned(path)):
        assert row["status"] == "ok" and row["error"] < 1e-9
    assert "--iree-input-demote-f64-to-f32=false" in Path("out/model/flags.txt").read_text()

    text = "func.func @main(%a: tensor<4xf64>) -> tensor<4xf64> { %b = stablehlo.multiply %a, %a : tensor<4xf64> return %b : tensor<4xf64> }"  # noqa: E501
    line = f"{sources.write('square.mlir', text)} --input 4xf64=1e100 --expected-output 4xf64=1e200 --format json"
    assert [cli(f"{verb} {line}").rows[0]["status"] for verb in ("profile", "bench")] == ["ok", "ok"]


def test_an_argument_that_is_never_read_is_still_an_input(cli):
    sources.write(
        "unused.mlir",
        """!t = !torch.vtensor<[8,16],f32>
        func.func @main(%x: !t, %length: !torch.vtensor<[1],si64>, %y: !t) -> !t {
          %p = torch.aten.mul.Tensor %x, %y : !t, !t -> !t
          return %p : !t
        }""",
    )
    values = "--input 8x16xf32=2 --input 1xi64=8 --input 8x16xf32=3 --expected-output 8x16xf32=6"
    for verb in ("profile", "bench"):
        assert cli(f"{verb} unused.mlir {values} --format json").rows[0]["status"] == "ok"
        assert cli(f"{verb} unused.mlir --format json").rows[0]["median_ns"]


SPECTRUM = """func.func @main(%x: tensor<10x64xf32>) -> tensor<10x33xcomplex<f32>> {
  %f = stablehlo.fft %x, type = RFFT, length = [64] : (tensor<10x64xf32>) -> tensor<10x33xcomplex<f32>>
  return %f : tensor<10x33xcomplex<f32>>
}"""
NIBBLES = """func.func @main(%q: tensor<4x16xi4>) -> tensor<4x16xi32> {
  %wide = arith.extsi %q : tensor<4x16xi4> to tensor<4x16xi32>
  return %wide : tensor<4x16xi32>
}"""


def test_complex_outputs_are_checked():
    path, frames = sources.write("spectrum.mlir", SPECTRUM), normal(10, 64)
    bins = np.fft.rfft(frames).astype(np.complex64)
    assert profiled(path, inputs=[frames], expected_outputs=[bins])["status"] == "ok"
    assert profiled(path, inputs=[frames], expected_outputs=[bins.conj()])["status"] == "wrong"
    assert tuned(path)["median_ns"]


def test_four_bit_inputs_are_packed():
    path, values = sources.write("nibbles.mlir", NIBBLES), np.arange(64, dtype=np.int32).reshape(4, 16) % 15 - 8
    with pytest.warns(UserWarning, match="converted to int4"):
        row = profiled(path, inputs=[values], expected_outputs=[values])
    assert row["status"] == "ok" and row["kernels"]
    assert tuned(path)["median_ns"]


def test_weights_that_changed_in_their_own_file_are_imported_again():
    def save(scale):
        model = onnx_model("g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }")
        weights = onnx.numpy_helper.from_array(scale * normal(64, 64), "w")
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weights))
        Path("weights").unlink(missing_ok=True)
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", convert_attribute=True)
        return Path("model.onnx").read_bytes()

    first = save(1)
    assert profiled("model.onnx")["status"] == "ok"
    assert save(2) == first and profiled("model.onnx")["status"] == "ok"

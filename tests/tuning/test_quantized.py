"""Quantized models stay in bytes from one contraction to the next, however they are spelled."""

import platform
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import normal, onnx_answers, onnx_model, save_onnx
from kernels import sources
from needs import require
from onnxruntime import quantization

import tilegauge
from tilegauge import Mlir
from tilegauge.core.cpu_features import missing_features
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.rewrite_check import RewriteCheck
from tuning.modules import outputs

NETWORK = """g (float[1,3,18,18] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem, bias)  b = Relu(a)
    c = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(b)
    d = Conv<pads=[1,1,1,1], group=20>(c, depthwise, bias)  e = Clip(d, zero, six)
    f = Conv(e, pointwise, bias)  g = Add(f, c)
    h = Conv<pads=[1,1,1,1]>(g, square)  i = Add(g, h)
    j = GlobalAveragePool(i)  k = Flatten(j)  y = Gemm<transB=1>(k, head, last)
}"""
DENSE = """g (float[2,9,24] x) => (float[2,9,24] y) {
    a = MatMul(x, up)  b = Add(a, bias)  c = Relu(b)  d = MatMul(c, down)  y = Add(d, x)
}"""
U8, S8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
QDQ, QOPERATOR = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator


def network():
    shapes = {"stem": (20, 3, 3, 3), "depthwise": (20, 1, 3, 3), "pointwise": (20, 20, 1, 1), "square": (20, 20, 3, 3)}
    weights = {name: normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5) for name, shape in shapes.items()}
    weights |= {"bias": normal(20) / 4, "head": normal(10, 20), "last": normal(10)}
    return save_onnx(NETWORK, "float.onnx", **weights, zero=np.float32(0), six=np.float32(6))


def quantized(path, x, **options):
    """Weights have seven bits, so that ONNX Runtime's sums saturate on no CPU."""

    class Reader(quantization.CalibrationDataReader):
        left = iter([{"x": x}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(path, "model.onnx", Reader(), reduce_range=True, **options)
    return Path("model.onnx")


def first_build(session, path):
    """Checks each rewrite alone. Returns the binary, the rewrites in order, and the dispatches that IREE formed."""
    scenario = session.scenario(Mlir(path))
    space = session.space(scenario)
    plan = space.seeds()[0]
    binary = session.compiler.compile([space.build(plan)], 120)[space.build(plan)]
    assert space.not_in_force(plan, binary) == []
    verdicts = RewriteCheck(session, space, Budget(0, 1e6, lambda *_: None)).verdicts(plan)
    assert all(verdict and verdict.binary and verdict.is_evidence for verdict in verdicts.values()), verdicts
    layouts = [
        dict(plan.choices)[name].layout.removesuffix("_split")
        for name in space.rewrites
        for _ in range(space.rewrites[name].match.count)
    ]
    return binary, layouts, [name for name, dispatch in binary.dispatches.items() if not dispatch.is_ours]


def off_by(ours, theirs):
    return np.linalg.norm(ours.view(theirs.dtype).astype(float) - theirs) / np.linalg.norm(theirs.astype(float))


@pytest.mark.parametrize(
    "options",
    [
        {"quant_format": QDQ, "activation_type": U8, "weight_type": S8, "per_channel": True},
        {"quant_format": QDQ, "activation_type": S8, "weight_type": S8},
        {"quant_format": QOPERATOR, "activation_type": U8, "weight_type": U8, "per_channel": True},
    ],
    ids=["qdq u8 s8 by channel", "qdq s8 s8", "qoperator u8 u8 by channel"],
)
def test_a_static_network_is_bytes_from_its_input_to_its_output(session, options):
    x = normal(1, 3, 18, 18)
    path = quantized(network(), x, **options)
    binary, layouts, others = first_build(session, path)
    assert layouts.pop(4) in ("int8", "winograd"), "which depends on the CPU"
    assert layouts == ["int8", "stencil", "stencil", "int8", "stencil", "int8"]
    assert len(others) == 2, "only the input is quantized apart, and the output decoded"
    assert off_by(outputs(binary.path, [x])[0], onnx_answers(path, [x])[0]) < 0.02


@pytest.mark.parametrize(("weight_type", "is_fused"), [(S8, False), (U8, True)])
@pytest.mark.fast
def test_dynamic_quantization(session, weight_type, is_fused):
    """ONNX Runtime's optimizer fuses the ops into Microsoft's, and people save that."""
    save_onnx(DENSE, "float.onnx", up=normal(24, 50) / 5, bias=normal(50), down=normal(50, 24) / 7)
    quantization.quantize_dynamic(
        "float.onnx", path := "model.onnx", per_channel=True, reduce_range=True, weight_type=weight_type
    )
    if is_fused:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = path = "fused.onnx"
        onnxruntime.InferenceSession("model.onnx", options)
        assert "DynamicQuantizeMatMul" in {node.op_type for node in onnx.load(path).graph.node}
    binary, layouts, _ = first_build(session, path)
    assert [layout for layout in layouts if layout != "rows"] == ["int8"] * 2 and layouts.count("rows") >= 4
    for x in (normal(2, 9, 24), -abs(normal(2, 9, 24)), np.zeros((2, 9, 24), np.float32)):
        assert off_by(outputs(binary.path, [x])[0], onnx_answers(path, [x])[0]) < 0.005


def some_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(-64, 64, shape).astype(np.int8).view(dtype)


def test_integer_ops_are_exact_with_zero_points_that_come_at_run_time(session):
    text = """g (uint8[1,5,7,7] x, uint8 zero, uint8[7,9] b)
        => (int32[1,6,7,7] y, int32[1,5,7,11] z, int32[1,5,7,9] v) {
        y = ConvInteger<pads=[1,1,1,1]>(x, filters, zero, some)
        z = MatMulInteger(x, weights, zero, each)
        v = MatMulInteger(x, b, some, zero)
    }"""
    constants = {"filters": some_bytes(np.uint8, 6, 5, 3, 3), "weights": some_bytes(np.int8, 7, 11)}
    path = save_onnx(text, **constants, some=np.uint8(201), each=some_bytes(np.int8, 11))
    binary, layouts, _ = first_build(session, path)
    inputs = [some_bytes(np.uint8, 1, 5, 7, 7), np.array(250, np.uint8), some_bytes(np.uint8, 7, 9)]
    assert layouts == ["int8"] * 3
    np.testing.assert_equal(outputs(binary.path, inputs), onnx_answers(path, inputs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_without_vnni_winograd_sums_the_largest_bytes_exactly(dtype):
    require(platform.machine() == "x86_64" and not missing_features(["avx2"]), "a CPU with AVX2")
    name, limits = np.dtype(dtype).name, np.iinfo(dtype)
    text = f"""g ({name}[N,66,H,17] x, {name} zero) => (int32[N,48,H,17] y) {{
        y = ConvInteger<pads=[1,1,1,1]>(x, filters, zero)
    }}"""
    rng = np.random.default_rng(0)
    filters = rng.integers(-128, 128, (48, 66, 3, 3)).astype(np.int8)
    filters[0], filters[1] = -128, 127
    path = save_onnx(text, filters=filters)
    options = {"arch": "x86-64-v3", "threads": 1, "dims": {"N": [1, 2], "H": [15, 24]}}
    (row,) = tilegauge.build(path, output="out", **options).results
    assert (row["status"], row["dropped_rules"], row["knobs"]["forms"]) == ("ok", [], ["winograd"])
    network, shape = tilegauge.load_model("out"), (2, 66, 7, 17)
    for x, zero in [(rng.integers(limits.min, limits.max + 1, shape), 3), (np.full(shape, limits.max), limits.min)]:
        padded = np.pad(x - zero, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        expected = np.einsum("nchwyx,fcyx->nfhw", windows, filters.astype(int))
        np.testing.assert_equal(network(x=x.astype(dtype), zero=np.array(zero, dtype))["y"], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_an_epilogue_rounds_ties_to_even_and_clips_any_float_to_a_byte(session, dtype):
    text = f"""g (float[4,8] x, float[4,16] added) => ({np.dtype(dtype).name}[4,16] y) {{
        a = MatMul(x, weights)  b = Add(a, added)  y = QuantizeLinear(b, one, zero)
    }}"""
    path = save_onnx(text, weights=normal(8, 16), one=np.float32(1), zero=dtype(0))
    binary, _, others = first_build(session, path)
    sizes = [0.5, 1.5, 2.5, 126.5, 127.5, 128.5, 254.5, 255.5, 257, 2**15, 2**16, 2**22 + 1, 2**24, 2**31, 3e38, np.inf]
    added = np.float32([sizes, np.negative(sizes)] * 2)
    expected = np.clip(np.rint(added), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    assert others == []
    np.testing.assert_equal(outputs(binary.path, [np.zeros((4, 8), np.float32), added])[0].view(dtype), expected)


def test_the_import_of_the_other_quantized_ops(plans, build):
    """Scales are powers of two, so ties occur, and must go to the even side."""
    text = """g (float[1,4,6,6] x)
        => (int8[1,4,6,6] q, uint8[1,8,6,6] j, uint8[1,4,3,3] p, uint8[1,4,6,6] m, float[1,4,6,6] d) {
        q = QuantizeLinear<axis=2>(x, scales, signed)
        d = DequantizeLinear<axis=2>(q, scales, signed)
        u = QuantizeLinear(x, scale, zero)
        s = com.microsoft.QLinearSigmoid(u, scale, zero, fine, none)
        l = com.microsoft.QLinearLeakyRelu<alpha=0.25>(u, scale, zero, scale, zero)
        j = com.microsoft.QLinearConcat<axis=1>(scale, zero, s, fine, none, l, scale, zero)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(u)
        t = com.microsoft.QLinearSoftmax<axis=-1, opset=13>(u, scale, zero, fine, none)
        m = com.microsoft.QLinearMul(t, fine, none, u, scale, zero, scale, zero)
    }"""
    scalars = {"scale": np.float32(1 / 32), "fine": np.float32(1 / 256), "zero": np.uint8(120), "none": np.uint8(0)}
    model = onnx_model(
        text, 18, **scalars, scales=np.exp2(-np.arange(6, dtype=np.float32)), signed=some_bytes(np.int8, 6)
    )
    onnx.save(model, "model.onnx")
    space, x = plans(Path("model.onnx")), np.round(normal(1, 4, 6, 6) * 128) / 64
    for plan in (space.stock()[0], space.seeds()[0]):
        pairs = zip(outputs(build(space, plan).path, [x]), onnx_answers("model.onnx", [x]), strict=True)
        errors = [off_by(ours, theirs) for ours, theirs in pairs]
        assert errors[0] == errors[2] == errors[4] == 0 and max(errors) < 0.003


WINDOW = "acc_type = i32, dilation = array<i64: 1, 1>, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>"
RESCALE = """{input_unsigned = false, output_unsigned = false, per_channel = true, scale32 = true,
      rounding_mode = #tosa.rounding_mode<DOUBLE_ROUND>} : (!sums, !each, tensor<16xi8>, tensor<1xi32>, !z) -> !bytes"""
TOSA = f"""!bytes = tensor<1x9x9x16xi8>
!sums = tensor<1x9x9x16xi32>
!each = tensor<16xi32>
!z = tensor<1xi8>
func.func @main(%x: !bytes, %w: tensor<16x3x3x16xi8>, %taps: tensor<3x3x16x1xi8>, %b: !each) -> tensor<1x4x4x16xi8> {{
  %some = "tosa.const"() {{values = dense<-3> : !z}} : () -> !z
  %none = "tosa.const"() {{values = dense<0> : !z}} : () -> !z
  %zero = "tosa.const"() {{values = dense<0> : tensor<1xi32>}} : () -> tensor<1xi32>
  %times = "tosa.const"() {{values = dense<{[2**30 + n * 2**25 for n in range(16)]}> : !each}} : () -> !each
  %shift = "tosa.const"() {{values = dense<{[40, 41] * 8}> : tensor<16xi8>}} : () -> tensor<16xi8>
  %0 = "tosa.conv2d"(%x, %w, %b, %some, %none) {{{WINDOW}}} : (!bytes, tensor<16x3x3x16xi8>, !each, !z, !z) -> !sums
  %1 = "tosa.rescale"(%0, %times, %shift, %zero, %some) {RESCALE}
  %2 = "tosa.depthwise_conv2d"(%1, %taps, %b, %some, %none) {{{WINDOW}}}
      : (!bytes, tensor<3x3x16x1xi8>, !each, !z, !z) -> !sums
  %3 = "tosa.rescale"(%2, %times, %shift, %zero, %some) {RESCALE}
  %4 = "tosa.max_pool2d"(%3) {{kernel = array<i64: 3, 3>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}}
      : (!bytes) -> tensor<1x4x4x16xi8>
  return %4 : tensor<1x4x4x16xi8>
}}"""
STABLEHLO = """func.func @main(%x: tensor<8x32xui8>, %w: tensor<32x16xi8>) -> tensor<8x16xi32> {
  %0 = stablehlo.convert %x : (tensor<8x32xui8>) -> tensor<8x32xi32>
  %zero = stablehlo.constant dense<7> : tensor<8x32xi32>
  %1 = stablehlo.subtract %0, %zero : tensor<8x32xi32>
  %2 = stablehlo.convert %w : (tensor<32x16xi8>) -> tensor<32x16xi32>
  %3 = stablehlo.dot_general %1, %2, contracting_dims = [1] x [0]
      : (tensor<8x32xi32>, tensor<32x16xi32>) -> tensor<8x16xi32>
  return %3 : tensor<8x16xi32>
}"""
LINALG = """func.func @main(%x: tensor<8x32xi8>, %w: tensor<32x16xi8>, %start: tensor<8x16xi32>) -> tensor<8x16xi32> {
  %some = arith.constant -7 : i32
  %other = arith.constant 100 : i32
  %0 = linalg.quantized_matmul ins(%x, %w, %some, %other : tensor<8x32xi8>, tensor<32x16xi8>, i32, i32)
      outs(%start : tensor<8x16xi32>) -> tensor<8x16xi32>
  return %0 : tensor<8x16xi32>
}"""


@pytest.mark.parametrize(
    ("text", "wanted"),
    [(TOSA, ["int8", "stencil", "stencil"]), (STABLEHLO, ["int8"]), (LINALG, ["int8"])],
    ids=["tosa", "stablehlo", "linalg"],
)
def test_quantized_mlir_gets_the_same_rewrites(session, plans, build, text, wanted):
    path = sources.write("model.mlir", text)
    binary, layouts, others = first_build(session, path)
    assert layouts == wanted and not others
    space, inputs = plans(path), session.scenario(Mlir(path)).cases()[-1].inputs
    (expected,) = outputs(build(space, space.stock()[0]).path, inputs)
    assert len(np.unique(expected)) > 10
    np.testing.assert_array_equal(outputs(binary.path, inputs)[0], expected)


@pytest.mark.parametrize(("text", "old", "new"), [(LINALG, "-7", "-8"), (LINALG, "-7", "0"), (STABLEHLO, "<7>", "<9>")])
def test_a_rewrite_leaves_an_op_with_another_zero_point_alone(plans, build, text, old, new):
    for original, edited in ((text, text.replace(old, new)), (text.replace(old, new), text)):
        space = plans(sources.write("original.mlir", original))
        assert not build(
            space, space.seeds()[0], source=Path(sources.write("edited.mlir", edited)).absolute()
        ).rewritten


@pytest.mark.parametrize("zero_point", ["0.5", "300.0"])
def test_an_offset_that_no_byte_holds_is_no_zero_point(plans, zero_point):
    text = f"""g (uint8[4,8] x) => (float[4,5] y) {{
        offset = Constant<value = float {{{zero_point}}}>()
        a = Cast<to=1>(x)  b = Sub(a, offset)  c = Cast<to=1>(weights)  y = MatMul(b, c)
    }}"""
    (rule,) = plans(save_onnx(text, weights=some_bytes(np.int8, 8, 5))).rewrites.values()
    assert not rule.match.is_encoded


def test_a_profile_holds_integer_kernels_to_their_own_roof(cli, quick):
    (row,) = cli("profile --format json", sources.write("model.mlir", LINALG)).rows
    (kernel,) = [kernel for kernel in row["kernels"] if kernel["integer"]]
    assert row["roofs"]["integer_gops"] >= row["roofs"]["gflops"] and kernel["roof_percent"] <= 100

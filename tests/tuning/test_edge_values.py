"""Our kernels on infinities, NaN and huge values: an output is finite exactly where the plain computation is."""

import numpy as np
import onnxruntime
import pytest
from graphs import normal, save_onnx
from kernels import sources

from tilegauge.targets.plans import Plan
from tuning.modules import RELU, Module, outputs

pytestmark = pytest.mark.fast

LOWEST = np.finfo(np.float32).min


def plain_answers(path, inputs):
    """ONNX Runtime's fused ops have ways of their own with a NaN."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


@pytest.fixture
def rewritten(plans, build):
    """Compiles a file with each match under the first of these layouts that it has. All of them must be used."""

    def compiled(path, *layouts, **options):
        space, chosen = plans(path, **options), {}
        for name, rule in space.rewrites.items():
            chosen[name] = next(seed for layout in layouts for seed in rule.seeds() if seed.layout == layout)
        assert {config.layout for config in chosen.values()} == set(layouts)
        binary = build(space, plan := Plan.of(chosen))
        assert space.not_in_force(plan, binary) == []
        return binary.path

    return compiled


def test_a_convolution_spreads_an_infinity_no_further_than_its_taps(rewritten):
    text = """g (float[2,16,7,10] x) => (float[2,20,7,10] y, float[2,20,13,19] z, float[2,16,7,10] d) {
        c = Conv<pads=[1,1,1,1]>(x, w)  y = Sigmoid(c)
        z = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, v)
        d = Conv<pads=[1,1,1,1], group=16>(x, depthwise)
    }"""
    weights = {"w": normal(20, 16, 3, 3) / 16, "v": normal(16, 20, 3, 3) / 16, "depthwise": normal(16, 1, 3, 3) / 8}
    path = save_onnx(text, **weights)
    module = rewritten(path, "winograd", "polyphase", "stencil")
    for value in (np.inf, -np.inf, np.nan, 3e38):
        x = normal(2, 16, 7, 10)
        x[0, 3, 0, 0] = x[0, 15, 6, 9] = x[1, 5, 3, 4] = value
        if value == 3e38:  # the transforms overflow, and no sum does
            x[1, 5, 3, 5] = x[1, 5, 4, 4] = value
        for ours, theirs in zip(outputs(module, [x]), plain_answers(path, [x]), strict=True):
            assert np.isfinite(theirs).mean() > 0.7
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5, err_msg=str(value))


def test_a_shared_divisor_may_lie_at_either_end_of_the_range(rewritten):
    text = """g (float[8,1] x, float[1,20] w, float[8,1] d, float[2,20] rows) => (float[8,20] y, float[2,20] z) {
        m = MatMul(x, w)  y = Div(m, d)
        most = ReduceMax<axes=[1]>(rows)  z = Div(rows, most)
    }"""
    x = np.float32([3e38, -1e38, np.inf, 1e-37, 1, 0, 5, np.nan])[:, None]
    divisors = np.float32([3e38, -3.4e38, 3e38, 2e-38, 0, 0, np.inf, 2])[:, None]
    rows = np.linspace(1, 3, 20, dtype=np.float32) * np.float32([[1e38], [1]])
    y, z = outputs(rewritten(save_onnx(text), "plain", "rows"), [x, np.ones((1, 20), np.float32), divisors, rows])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.tile(x / divisors, 20), rtol=3e-7)
    np.testing.assert_allclose(z, rows / rows[:, -1:], rtol=3e-7)


def test_epilogues_and_pools_keep_a_nan_and_reach_their_limits(rewritten):
    values = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 100, -100, 0.5])
    bound = "%z = arith.constant 6.0 : f32\n%r = arith.minimumf %z, %x0 : f32"
    meanings = {
        RELU: lambda x: np.maximum(x, 0),
        bound: lambda x: np.minimum(x, 6),
        "%r = math.tanh %x0 : f32": np.tanh,
    }
    m = Module()
    x, one, image = m.argument([8, 1]), m.argument([1, 20]), m.argument([1, 2, 8, 3])
    m.results += [m.elementwise(body, m.named("matmul", x, one, m.filled([8, 20]))) for body in meanings]
    m.results.append(
        m.named("pooling_nhwc_max", image, m.empty([2, 2]), m.filled([1, 1, 4, 3], "0xFF800000"), stride=2)
    )
    pixels = normal(1, 2, 8, 3)
    for window, (row, column) in enumerate(np.ndindex(2, 2)):
        pixels[0, row, 2 * window + column, 1] = np.nan
    inputs = [values[:, None], np.ones((1, 20), np.float32), pixels]
    *mapped, pooled = outputs(rewritten(m.write("edges.mlir"), "stencil", "plain"), inputs)
    for ours, meaning in zip(mapped, meanings.values(), strict=True):
        np.testing.assert_allclose(ours, np.tile(meaning(values)[:, None], 20), rtol=1e-6)
    np.testing.assert_array_equal(pooled, pixels.reshape(1, 1, 2, 4, 2, 3).max(axis=(2, 4)))


MASKED_ATTENTION = """!t = tensor<1x8x16xELEMENT>
func.func @main(%q: !t, %k: !t, %v: !t, %mask: tensor<1x8x8xMASK>) -> !t {
  %scale = arith.constant 0.25 : ELEMENT
  %empty = tensor.empty() : !t
  %o = "iree_linalg_ext.attention"(%q, %k, %v, %scale, %mask, %empty) <{indexing_maps = [
      affine_map<(b, m, d, k, n) -> (b, m, d)>, affine_map<(b, m, d, k, n) -> (b, k, d)>,
      affine_map<(b, m, d, k, n) -> (b, k, n)>, affine_map<(b, m, d, k, n) -> ()>,
      affine_map<(b, m, d, k, n) -> (b, m, k)>, affine_map<(b, m, d, k, n) -> (b, m, n)>]}> ({
    ^bb0(%score: f32):
      iree_linalg_ext.yield %score : f32
  }) : (!t, !t, !t, ELEMENT, tensor<1x8x8xMASK>, !t) -> !t
  return %o : !t
}"""


def attention_source(element, mask):
    return sources.write("attention.mlir", MASKED_ATTENTION.replace("ELEMENT", element).replace("MASK", mask))


def attention_answer(q, k, v, added):
    """As PyTorch has it: a row whose scores are all minus infinity gives zeros."""
    with np.errstate(all="ignore"):
        scores = q.astype(np.float32) @ k.astype(np.float32).mT / 4 + added
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
    return np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights) @ v


def masked_rows():
    """One row is hidden by minus infinity, one by the lowest float, and one has a NaN."""
    q, k, v = (normal(1, 8, 16) * factor for factor in (1, -2, 3))
    added = np.zeros((1, 8, 8), np.float32)
    added[0, 0], added[0, 1], added[0, 2, 3:], added[0, 3, :5], q[0, 4, 2] = -np.inf, LOWEST, -np.inf, LOWEST, np.nan
    return q, k, v, added


def test_attention_tells_a_hidden_row_from_a_nan(rewritten):
    inputs = masked_rows()
    (ours,) = outputs(rewritten(attention_source("f32", "f32"), "attention"), inputs)
    assert not ours[0, 0].any() and ours[0, 1].all() and np.isnan(ours[0, 4]).all()
    np.testing.assert_allclose(ours, attention_answer(*inputs), atol=1e-5)


def test_attention_in_halves_has_room_for_large_scores_and_masks_no_nan(rewritten):
    q, k, v = (normal(1, 8, 16).astype(np.float16) * factor for factor in (300, 200, 1))
    keeps = np.tril(np.ones((1, 8, 8), bool))
    module = rewritten(attention_source("f16", "i1"), "attention")
    for is_finite in (True, False):
        k[0, 7, 0] = 1 if is_finite else np.nan
        (ours,) = outputs(module, [q, k, v, keeps])
        assert (np.isfinite(ours) == is_finite).all()
        np.testing.assert_allclose(ours, attention_answer(q, k, v, np.where(keeps, 0, -np.inf)), atol=1e-2)

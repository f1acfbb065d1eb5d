"""A rewrite is held to NumPy's value of the ops that it replaces, and to stock IREE's where that is in doubt."""

import numpy as np
import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.ops import parse
from tilegauge.ir.reading.evaluation import evaluate
from tilegauge.ir.reading.scalar_ops import FUNCTIONS
from tilegauge.measure.deviation import deviation
from tilegauge.targets.precisions import PRECISIONS
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.rewrite_check import RewriteCheck

LAYERS = """g (float[1,8,9,7] image, float[2,9,16] rows, uint8[1,8,5,5] bytes)
    => (float[1,4,4,2] a, float[1,8,2,2] b, float[2,9,16] c, uint8[1,8,5,5] d) {
    spread = ConvTranspose<strides=[2,1]>(image, up)
    pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(spread)
    sums = Conv<strides=[2,1], dilations=[1,2], group=2, pads=[0,0,0,0]>(pooled, grouped)
    a = Sigmoid(sums)
    b = AveragePool<kernel_shape=[3,3], strides=[4,4]>(image)
    norm = LayerNormalization(rows, gain, gain)
    keys = Transpose<perm=[0,2,1]>(rows)
    scores = MatMul(norm, keys)
    weights = Softmax(scores)
    mixed = MatMul(weights, rows)
    product = MatMul(mixed, dense)
    c = Erf(product)
    d = QLinearConv<pads=[1,1,1,1]>(bytes, scale, zero, filters, scale, even, coarse, zero)
}"""
DENSE = "g (float[5,16] x) => (float[5,16] y) { product = MatMul(x, dense)  y = Tanh(product) }"


@pytest.fixture
def asked(monkeypatch):
    """The rules whose stock build is asked for answers."""
    rules, by_stock = [], RewriteCheck._by_stock
    monkeypatch.setattr(RewriteCheck, "_by_stock", lambda *given: rules.append(given[1]) or by_stock(*given))
    return rules


def test_numpy_answers_for_every_kind_of_match(asked):
    constants = {"up": normal(8, 6, 2, 2), "grouped": normal(4, 3, 3, 2), "gain": normal(16), "dense": normal(16, 16)}
    constants |= {"scale": np.float32(0.01), "coarse": np.float32(0.1), "zero": np.uint8(120), "even": np.int8(0)}
    model = save_onnx(LAYERS, filters=(normal(8, 8, 3, 3) * 20).astype(np.int8), **constants)
    (row,) = tilegauge.build(model, output="out").results
    assert (row["dropped_rules"], asked) == ([], []) and len(row["rewrites"]) >= 8


@pytest.mark.parametrize("tanh", [None, np.sin], ids=["missing", "wrong"])
def test_stock_iree_has_the_last_word(monkeypatch, asked, tanh):
    monkeypatch.delitem(FUNCTIONS, "tanh")
    if tanh:
        monkeypatch.setitem(FUNCTIONS, "tanh", tanh)
    (row,) = tilegauge.build(save_onnx(DENSE, dense=normal(16, 16)), output="out").results
    assert (row["status"], len(row["rewrites"]), asked) == ("ok", 1, ["rewrite_0"])


def test_a_made_up_case_that_leads_to_nan_does_not_fail_a_quantized_model():
    text = """g (float[4,16] x, int64[4,16] mask) => (float[4,16] y) {
        kept = Cast<to=1>(mask)  hidden = Sub(one, kept)  bias = Mul(hidden, least)  masked = Add(x, bias)
        weights = Softmax(masked)
        codes, scale, zero = DynamicQuantizeLinear(weights)
        sums = MatMulInteger(codes, dense, zero)  real = Cast<to=1>(sums)  y = Mul(real, scale)
    }"""
    constants = {"one": np.float32(1), "least": np.finfo(np.float32).min, "dense": np.int8(normal(16, 16) * 20)}
    (row,) = tilegauge.build(save_onnx(text, **constants), output="out").results
    assert row["status"] == "ok", row["reason"]


@pytest.mark.fast
@pytest.mark.parametrize("depth", [3, 64, 8192])
def test_the_bound_of_three_bf16_products_shows_a_lost_one(depth):
    (match,) = find_matches(parse(tilegauge.Matmul(m=7, n=19, k=depth).scenario().program.source))
    scenario, rounded = (exact_scenario(match, "bf16x3", is_reference) for is_reference in (False, True))
    (function,) = parse(match.source).body
    answer = scenario.tolerance.around(evaluate(function, rounded.cases()[0].inputs))
    bf16, (x, w) = PRECISIONS["bf16"].floats, scenario.cases()[0].inputs
    first, second, third = bf16(x) @ bf16(w), bf16(x - bf16(x)) @ bf16(w), bf16(x) @ bf16(w - bf16(w))
    assert not deviation(first + second + third, answer).mismatch
    assert deviation(first + second, answer).mismatch and deviation(first + third, answer).mismatch

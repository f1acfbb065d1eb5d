"""Branches, loops, recurrent layers, spectra and resizing, at sizes that are open. ONNX Runtime gives the answers."""

from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
from graphs import normal, onnx_answers, onnx_model, save_onnx
from models.test_onnx_edges import imported  # noqa: F401
from tuning.conftest import build, plans, session  # noqa: F401
from tuning.modules import outputs

import tilegauge
from tilegauge.frontends.onnx.prepare import prepared


def delivered(text, cases, opset=19, **constants):
    """Builds the model on these cases, and returns a function that holds a call of it to ONNX Runtime's answer."""
    path = save_onnx(text, opset=opset, **constants)
    for number, case in enumerate(cases):
        np.savez(f"case{number}.npz", **case)
    (row,) = tilegauge.build(path, cases=[f"case{number}.npz" for number in range(len(cases))], output="out").results
    assert (row["status"], row["reason"]) == ("ok", "")
    network = tilegauge.load_model(Path("out", row["folder"]))

    def assert_agrees(**inputs):
        for ours, theirs in zip(network(**inputs).values(), onnx_answers(path, inputs.values()), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)

    return assert_agrees


def test_a_spectrum_a_resize_and_a_reflection_take_any_size():
    text = """g (float[B,L,1] x) => (float[?,?,?,?] s, float[?,?,1] r, float[?,?,1] p) {
        s = STFT<onesided=1>(x, step, "", size)  rows = Transpose<perm=[0,2,1]>(x)
        long = Resize<mode="linear">(rows, "", scales)  r = Transpose<perm=[0,2,1]>(long)
        p = Pad<mode="reflect">(x, pads) }"""
    constants = {"step": 5, "size": 20, "scales": np.float32([1, 1, 30]), "pads": [0, 2, 0, 0, 3, 0]}
    assert_agrees = delivered(text, [{"x": normal(2, 100, 1)}, {"x": normal(4, 200, 1)}], **constants)
    assert_agrees(x=normal(1, 57, 1))
    assert_agrees(x=normal(3, 20, 1))
    with pytest.raises(ValueError, match=r"x.shape\[1\] must be at least 20"):
        assert_agrees(x=normal(1, 19, 1))


def test_fourier_transforms_in_each_form(imported):  # noqa: F811
    graph = imported(
        "float[2,n,1] real, float[6,3,2] pairs, float[1,1200,1] long",
        """y1 = DFT<onesided=1>(real)  y2 = DFT<inverse=1>(pairs, , first)  y3 = DFT(pairs, five)
        y4 = DFT<onesided=1>(long)  y5 = STFT(long, step, window)  y6 = STFT<onesided=0>(pairs, single, taper)
        y7 = DFT<inverse=1, onesided=1>(pairs, , first)""",
        first=np.int64(0),
        five=np.int64(5),
        single=np.int64(1),
        step=np.int64(250),
        window=normal(600),
        taper=normal(2),
    )
    exact = onnx.reference.ReferenceEvaluator(graph.model)  # ONNX Runtime is off by 5e-3 on the long ones
    graph.assert_agrees(within=1e-2, n=8)
    inputs = graph.inputs({"n": 5})
    for at, (ours, theirs) in enumerate(
        zip(outputs(graph.path, inputs.values()), exact.run(None, inputs), strict=True)
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg=f"y{at + 1}")


def test_resize_crops_keeps_an_aspect_and_takes_its_sizes_from_the_data(imported):  # noqa: F811
    cropping = 'coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=10.0'
    graph = imported(
        "float[1,2,h,7] x, float[1,2,9,7] image, int64[2] wanted, float[2] factors, float[1,3,5,2] grid",
        f"""y1 = Resize<mode="linear", {cropping}>(x, region, , sizes)
        y2 = Resize<keep_aspect_ratio_policy="not_larger", axes=[2,3]>(image, , , square)
        y3 = Resize<mode="cubic", axes=[2,3]>(image, , , wanted)
        y4 = Resize<mode="linear", antialias=1, axes=[2,3]>(image, , factors)
        y5 = Resize(x, , whole)
        y6 = GridSample<mode="cubic">(x, grid)  y7 = GridSample<mode="cubic", padding_mode="reflection">(x, grid)""",
        region=np.float32([0, 0, 0.2, 0.3, 1, 1, 1.3, 0.8]),
        sizes=np.int64([1, 2, 4, 3]),
        square=np.int64([5, 5]),
        whole=np.float32([1, 1, 3, 2]),
    )
    graph.assert_agrees(h=6, wanted=[4, 11], factors=np.float32([0.4, 0.6]))
    graph.assert_refuses("wanted", h=6, wanted=[-4, 11], factors=np.float32([0.4, 0.6]))


def test_a_negative_level_has_the_phase_pi_as_in_pytorch(imported):  # noqa: F811
    nodes = "s = STFT(x, step, window)  imaginary = Gather<axis=3>(s, one)  level = Gather<axis=2>(imaginary, zero)"
    graph = imported("float[1,40,1] x", f"{nodes}  y = Sign(level)", step=np.int64(5), window=np.ones(20, np.float32))
    (signs,) = outputs(graph.path, [np.full((1, 40, 1), -0.03, np.float32)])
    assert (signs == 1).all()


def test_sizes_in_a_matrix_and_the_waves_of_large_angles(imported):  # noqa: F811
    nodes = "s = Shape(x)  y1 = Mul(s, table)  y2 = Sin(x)  y3 = Cos(x)"
    graph = imported("float[n] x", nodes, table=np.int64([[1, 2], [3, 4]]))
    graph.assert_agrees(1e-6, n=1001, x=np.float32([0, -1e-3, *np.linspace(-3e5, 4e5, 999)]))


def branch(number, stride):
    """Drops the last axis only if it has one element, and otherwise hands its LSTM the wrong rank."""
    return f"""b{number} () => (float[1,1,3] h{number}) {{
        c{number} = Conv<strides=[{stride}]>(audio, k{number})  s{number} = Shape<start=2>(c{number})
        single{number} = Equal(s{number}, one)
        f{number} = If<then_branch = t () => (a{number}) {{ a{number} = Squeeze(c{number}, two) }},
            else_branch = e () => (d{number}) {{ d{number} = Identity(c{number}) }}>(single{number})
        x{number} = Unsqueeze(f{number}, zero)
        [layer{number}] all{number}, h{number} = LSTM<hidden_size=3>(x{number}, w, r) }}"""


RATES = f"""g (float[1,1,n] audio, int64 rate) => (float[1,1,3] h) {{ is_high = Equal(rate, high)
    [choice] h = If<then_branch = {branch(0, 16)}, else_branch = {branch(1, 8)}>(is_high) }}"""
RATES_CONSTANTS = {"k0": normal(4, 1, 16), "k1": normal(4, 1, 8), "w": normal(1, 12, 4), "r": normal(1, 12, 3)}
RATES_CONSTANTS |= {"high": 16000, "zero": [0], "one": [1], "two": [2]}


def test_a_branch_that_cannot_run_at_these_sizes_is_refused_when_it_is_taken():
    case = {"audio": normal(1, 1, 16), "rate": np.array(16000)}
    assert_agrees = delivered(RATES, [case], 17, **RATES_CONSTANTS)
    assert_agrees(**case)
    with pytest.raises(ValueError, match=r"rate.*a branch in which the node layer1 \(LSTM\)"):
        assert_agrees(**case | {"rate": np.array(8000)})


@pytest.mark.fast
@pytest.mark.parametrize(("length", "message"), [(64, r"choice \(If\) can take neither"), ("n", "rank 2 or 3")])
def test_a_choice_that_cannot_be_made_is_named(length, message):
    onnx.save(onnx_model(RATES, 17, **RATES_CONSTANTS), "model.onnx")
    with pytest.raises(tilegauge.TilegaugeError, match=message):
        prepared(Path("model.onnx"), [[1, 1, length], []])


@pytest.mark.fast
def test_a_branch_may_turn_out_not_to_fit_after_its_sizes_were_followed():
    """A condition in floats is folded only after the first walk."""
    text = """g (float[1,4,1] x, float[1,1,3] first, bool go) => (float[1,1,3] h) {
        h = If<then_branch = t () => (a) { a = Neg(first) }, else_branch = e () => (b) {
            s = Shape<start=2>(x)  real = Cast<to=1>(s)  is_half = Equal(real, half)
            f = If<then_branch = u () => (c) { c = Squeeze(x, two) }, else_branch = v () => (d) { d = Neg(x) }>(is_half)
            steps = Unsqueeze(f, zero)  all, last = LSTM<hidden_size=3>(steps, w, r)
            shape = Shape(last)  b = Reshape(last, shape) }>(go) }"""
    model = prepared(save_onnx(text, opset=17, half=np.float32(0.5), **RATES_CONSTANTS), [[1, 4, 1], [1, 1, 3], []])
    assert not {"If", "LSTM"} & {node.op_type for node in model.graph}


def test_weights_in_branches_are_packed_ahead(plans, build):  # noqa: F811
    text = """g (float[8,64] x, bool go) => (float[8,64] y) {
        y = If<then_branch = t () => (float[8,64] a) { a = MatMul(x, w) },
            else_branch = e () => (float[8,64] b) { m = Gemm<transB=1>(x, w)  b = Tanh(m) }>(go) }"""
    space = plans(path := save_onnx(text, w=normal(64, 64) / 8))
    binary = build(space, space.seeds()[0])
    assert binary.dispatch_count == 2
    for inputs in ([normal(8, 64), np.array(go)] for go in (True, False)):
        np.testing.assert_allclose(outputs(binary.path, inputs), onnx_answers(path, inputs), atol=1e-4)


def test_loops_and_scans_put_out_a_value_for_each_iteration(imported):  # noqa: F811
    graph = imported(
        "float[n,4] x, float[n,t,4] series, int64 count",
        """y1, y2 = Loop<body = a (int64 i, bool on, h) => (bool still, next, seen) {
            still = Identity(on)  next = Tanh(h)  step = Cast<to=1>(i)  seen = Add(next, step) }>(count, yes, x)
        y3, y4 = Loop<body = b (int64 j, bool go, float[?,4] g) => (bool again, float[?,4] sum, int64 at) {
            again = Less(j, limit)  sum = Add(g, x)  at = Identity(j) }>(endless, yes, x)
        y5, y6 = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
            body = c (float[?,4] total, float[?,4] row) => (float[?,4] later, float[?,4] shown) {
                product = MatMul(total, w)  later = Add(product, row)  shown = Neg(later) }>(x, series)
        y7, y8 = Scan<num_scan_inputs=1, scan_output_directions=[1],
            body = d (float[?,4] s, float[4] v) => (float[?,4] s2, float[?,4] s3) {
                s2 = Mul(s, v)  s3 = Identity(s2) }>(x, w)""",
        yes=np.True_,
        limit=np.int64(3),
        endless=np.int64(2**63 - 1),
        w=normal(4, 4) / 3,
    )
    graph.assert_agrees(n=2, t=5, count=20)
    graph.assert_agrees(n=1, t=1, count=1)


def weights_of(gates, units, directions=1, depth=5):
    shape = directions, gates * units
    return normal(*shape, depth) / 3, normal(*shape, units) / units, normal(directions, 2 * gates * units)


def test_an_lstm_of_500_steps_is_one_dispatch(plans, build):  # noqa: F811
    text = "g (float[500,1,5] x) => (float[500,1,1,32] y) { y = LSTM<hidden_size=32>(x, w, r, b) }"
    space = plans(path := save_onnx(text, **dict(zip("wrb", weights_of(4, 32), strict=True))))
    binary, inputs = build(space, space.seeds()[0]), [normal(500, 1, 5)]
    assert "recurrent" in space.seeds()[0].layout and binary.dispatch_count <= 3
    np.testing.assert_allclose(outputs(binary.path, inputs), onnx_answers(path, inputs), atol=1e-5)


def test_recurrent_layers_are_rewritten_with_all_their_options():
    text = """g (float[t,n,5] x, int32[n] lengths, float[2,n,21] first) => (float[t,2,n,21] y1, float[2,n,21] y2,
            float[2,n,21] y3, float[t,1,n,21] y4, float[2,n,21] y5, float[t,1,n,21] y6) {
        y1, y2, y3 = LSTM<hidden_size=21, direction="bidirectional", clip=0.8>(x, w4, r4, b4, lengths, first, first, p)
        y4 = GRU<hidden_size=21, direction="reverse">(x, w3, r3, b3, lengths)
        all, y5 = GRU<hidden_size=21, direction="bidirectional", linear_before_reset=1>(x, v3, s3, c3, , first)
        y6 = RNN<hidden_size=21, activations=["Softsign"]>(x, w1, r1, b1) }"""
    names = ["w4", "r4", "b4", "w3", "r3", "b3", "v3", "s3", "c3", "w1", "r1", "b1", "p"]
    values = *weights_of(4, 21, 2), *weights_of(3, 21), *weights_of(3, 21, 2), *weights_of(1, 21), normal(2, 63)

    def case(steps, *lengths):
        return {"x": normal(steps, len(lengths), 5), "lengths": np.int32(lengths), "first": normal(2, len(lengths), 21)}

    assert_agrees = delivered(text, [case(6, 6, 3, 1, 5), case(9, 9, 2)], **dict(zip(names, values, strict=True)))
    assert next(Path("out").glob("*/rewrites.mlir")).read_text().count(", as recurrent") == 4
    assert_agrees(**case(7, 7, 0, 3, 1, 2, 7, 4))
    assert_agrees(**case(1, 1))

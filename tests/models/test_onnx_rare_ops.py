"""Ops that IREE lacks, at open sizes, and inputs that serve as attributes."""

import numpy as np
import pytest
from graphs import normal, save_onnx
from models.test_onnx_edges import imported  # noqa: F401
from tuning.conftest import build, plans, session  # noqa: F401

import tilegauge


def test_as_many_elements_as_the_data_decides(imported):  # noqa: F811
    graph = imported(
        "float[n,3] x, bool[m] flags",
        """whole = Floor(x)  y1 = NonZero(whole)  y2 = Compress<axis=0>(x, flags)  y3, y4, y5, y6 = Unique(whole)
        signs = Sign(x)  y7, y8, y9, y10 = Unique<axis=0, sorted=0>(signs)""",
    )
    for n, flags in ((1, [True]), (5, [False, False]), (12, [True, False, True, True])):
        graph.assert_agrees(n=n, m=len(flags), flags=flags)
    graph.assert_agrees(n=2, m=2, x=np.zeros((2, 3), np.float32), flags=[False, True])


def test_pixels_of_windows_in_an_image_of_open_size(imported):  # noqa: F811
    graph = imported(
        "float[n,4,h,w] x",
        """y1, y2 = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], dilations=[1,2]>(x)
        pooled, places = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  shape = Shape(x)
        y3 = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, places, shape)
        offsets = Conv<strides=[2,1], pads=[1,1,1,1]>(x, moves)
        y4 = DeformConv<strides=[2,1], pads=[1,1,1,1], group=2, offset_group=2>(x, filters, offsets, bias)
        y5 = ConvTranspose<group=4, strides=[2,2]>(x, depthwise)""",
        22,
        moves=normal(24, 4, 3, 2) / 2,
        filters=normal(6, 2, 3, 2),
        bias=normal(6),
        depthwise=normal(4, 1, 3, 3),
    )
    for n, h, w in ((1, 2, 3), (2, 7, 6)):
        graph.assert_agrees(n=n, h=h, w=w)


def test_products_determinants_and_updates_in_an_open_batch(imported):  # noqa: F811
    graph = imported(
        "float[n,4,4] x, float[n,2,4] rows, int64[n] starts",
        """y1 = CumProd<exclusive=1, reverse=1>(x, axis)  swapped = Mul(x, hollow)  y2 = Det(swapped)
        y3 = TensorScatter(x, rows, starts)  y4 = Col2Im<pads=[1,0,0,1], strides=[2,1]>(x, image, block)""",
        26,
        axis=np.int64(0),
        hollow=1 - np.eye(4, dtype=np.float32),
        image=np.int64([4, 2]),
        block=np.int64([2, 2]),
    )
    for starts in ([2], [0, 1, 2]):
        graph.assert_agrees(n=len(starts), starts=starts)
    graph.assert_refuses("starts", n=1, starts=[3])


SUM = "g (float[2,3,4] x, int64[1] axes) => (float[?,?] y) { [total] y = ReduceSum<keepdims=0>(x, axes) }"


def test_an_input_that_serves_as_an_attribute_is_pinned_under_a_guard():
    x, path = normal(2, 3, 4), save_onnx(SUM)
    for axis in (1, 2):
        (row,) = tilegauge.build(path, cases=[{"x": x, "axes": np.int64([axis])}], output=f"out{axis}").results
        network = tilegauge.load_model(f"out{axis}/{row['folder']}")
        assert row["status"] == "ok"
        np.testing.assert_allclose(network(x=-x, axes=np.int64([axis]))["y"], -x.sum(axis), atol=1e-5)
        with pytest.raises(ValueError, match=rf"axes serves as an attribute, .* built for \[{axis}\]"):
            network(x=x, axes=np.int64([0]))


@pytest.mark.parametrize("axes", [[], [0, 1]])
def test_an_attribute_without_one_value_is_refused(axes):
    cases = [{"x": normal(2, 3, 4), "axes": np.int64([axis])} for axis in axes]
    with pytest.raises(tilegauge.TilegaugeError, match=r"total \(ReduceSum\) needs axes to be a constant; give it one"):
        tilegauge.build(save_onnx(SUM), cases=cases, output="out")

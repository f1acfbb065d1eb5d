"""Images keep their channels last through the splits, concatenations and resizings between convolutions."""

import numpy as np
import pytest
from graphs import normal
from models.test_open_rewrites import assert_agree_at, saved
from tuning.conftest import build, plans, session  # noqa: F401

NODES = """first = Conv(x, wide)  left, right = Split<axis=1>(first, widths)
    inner = Conv(right, narrow)  summed = Add(inner, right)
    larger = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(left, , twice)
    joined = Concat<axis=1>(left, summed, summed)  second = Conv(joined, mixing)
    smooth = Resize<mode="linear">(second, , twice)
    both = Concat<axis=1>(larger, smooth)  y1 = Conv(both, last)"""
CONSTANTS = {"wide": normal(29, 3, 1, 1), "narrow": normal(9, 9, 1, 1), "mixing": normal(17, 38, 1, 1)}
CONSTANTS |= {"last": normal(1, 37, 1, 1), "widths": np.int64([20, 9]), "twice": np.float32([1, 1, 2, 2])}


@pytest.mark.parametrize("heights", [[5], [5, 8]], ids=["fixed", "open"])
def test_no_image_between_the_convolutions_is_transposed(plans, build, heights):  # noqa: F811
    peer = saved("float[2,3,h,7] x", NODES, CONSTANTS, opset=19)
    space = plans("model.onnx", dims={"h": heights if heights[1:] else heights[0]})
    plan = space.seeds()[0]
    binary = build(space, plan)
    assert space.not_in_force(plan, binary) == []
    assert [name for name in binary.dispatches if "transpose" in name or "memcpy" in name] == []
    for height in [*heights, *[1, 13] * (len(heights) > 1)]:
        assert_agree_at(binary, peer, {"h": height})

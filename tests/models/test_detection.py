"""A detector's ops give ONNX Runtime's answer, whatever the number of boxes."""

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

import tilegauge

RNG = np.random.default_rng(0)


def built(path, feeds):
    (row,) = tilegauge.build(path, cases=feeds, output="out").results
    assert (row["status"], row["dropped_rules"]) == ("ok", []), row["reason"]
    return tilegauge.load_model("out/model")


def detections(images, count, most=20, overlap=0.3, least=0.35):
    """Some boxes have their corners swapped, or no area, and many scores are equal."""
    boxes = RNG.integers(0, 12, (images, count, 4)).astype(np.float32)
    scores = RNG.integers(0, 10, (images, 3, count)).astype(np.float32) / 10
    limits = {"most": np.int64([most]), "overlap": np.float32([overlap]), "least": np.float32([least])}
    return {"boxes": boxes, "scores": scores} | limits


def test_suppression_keeps_the_same_boxes_in_the_same_order():
    path = save_onnx(
        """g (float[b,n,4] boxes, float[b,3,n] scores, int64[1] most, float[1] overlap, float[1] least)
            => (int64[?,3] y, int64[?,3] centred) {
            y = NonMaxSuppression(boxes, scores, most, overlap, least)
            centred = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap) }"""
    )
    network = built(path, [detections(2, 40), detections(1, 7)])
    others = [{"most": 2}, {"most": 0}, {"most": 2**62, "overlap": 1}, {"overlap": 0}, {"least": 0.9}]
    for feed in (detections(3, 1), detections(1, 0), *(detections(2, 90, **limits) for limits in others)):
        for output, answer in zip(network(**feed).values(), onnx_answers(path, feed.values()), strict=True):
            np.testing.assert_array_equal(output, answer, strict=True)


def test_suppression_takes_one_image_and_one_class():
    path = save_onnx(
        """g (float[1,40,4] boxes, float[1,1,40] scores, int64[1] most, float[1] overlap, float[1] least)
            => (int64[?,3] y) { y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    )
    limits = {"most": np.int64([20]), "overlap": np.float32([0.3]), "least": np.float32([0])}
    given, unseen = ({"boxes": normal(2, 1, 40, 4)[at], "scores": normal(2, 1, 1, 40)[at]} | limits for at in range(2))
    np.testing.assert_array_equal(built(path, [given])(**unseen)["y"], onnx_answers(path, unseen.values())[0])


def regions(count):
    """Some reach past the map, and some are turned inside out."""
    corners = RNG.uniform(-6, 20, (count, 2))
    boxes = np.concatenate([corners, corners + RNG.uniform(-2, 20, (count, 2))], 1).astype(np.float32)
    return {"x": normal(2, 5, 11, 13), "boxes": boxes, "images": RNG.integers(0, 2, count)}


def test_regions_are_aligned_in_every_mode_and_only_with_an_image_that_there_is():
    bins, old = (
        "output_height=2, output_width=3, spatial_scale=0.5",
        'coordinate_transformation_mode="output_half_pixel"',
    )
    path = save_onnx(
        f"""g (float[2,5,11,13] x, float[r,4] boxes, int64[r] images)
            => (float[r,5,2,3] y1, float[r,5,2,3] y2, float[r,5,2,3] y3) {{
            y1 = RoiAlign<{bins}, sampling_ratio=2, {old}>(x, boxes, images)
            y2 = RoiAlign<{bins}>(x, boxes, images)
            y3 = RoiAlign<{bins}, mode="max", sampling_ratio=3>(x, boxes, images) }}"""
    )
    network = built(path, [regions(30), regions(4)])
    assert [output.shape for output in network(**regions(0)).values()] == [(0, 5, 2, 3)] * 3
    for image in (2, -1):
        with pytest.raises(ValueError, match="images"):
            network(**regions(1) | {"images": np.int64([image])})

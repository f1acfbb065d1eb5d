"""A depthwise convolution is computed with the convolutions beside it, where that pays and nothing else reads them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from graphs import normal, save_onnx
from kernels.test_rewrites import AVX512

import tilegauge
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.ops import parse
from tilegauge.targets.cpu.rewrites import bands
from tilegauge.targets.plans import Plan
from tuning.modules import ADD, RELU, Module, outputs


@pytest.fixture
def always_joined(monkeypatch):
    monkeypatch.setattr(bands, "_WORTH_JOINING", math.inf)
    monkeypatch.setattr(bands, "_LEAST_PASSED_BYTES", 0)


def block(m, size, channels, batch=1):
    """Returns an inverted residual block's expanded image, and its result."""
    x, filters = m.argument([batch, channels, size, size]), 6 * channels
    shape = [batch, filters, size, size]
    expanded = m.named("conv_2d_nchw_fchw", x, m.weights([filters, channels, 1, 1]), m.biased(shape, 1), stride=1)
    expanded = m.elementwise(RELU, expanded)
    y = m.padded(expanded, [0, 0, 1, 1], [0, 0, 1, 1])
    y = m.named("depthwise_conv_2d_nchw_chw", y, m.weights([filters, 3, 3]), m.biased(shape, 1), stride=1)
    result = m.filled([batch, channels, size, size])
    y = m.named("conv_2d_nchw_fchw", m.elementwise(RELU, y), m.weights([channels, filters, 1, 1]), result, stride=1)
    return expanded, m.elementwise(ADD, y, x)


def blocks():
    m = Module()
    m.results.append(block(m, 11, 9, batch=2)[1])
    m.results += block(m, 5, 4)  # its expanded image has another reader
    # Channels last: a strided stem with padding, and a dilated window whose padding is uneven and not zero.
    y = m.padded(m.argument([1, 19, 24, 3]), [0, 1, 0, 0], [0, 1, 1, 0])
    y = m.named("conv_2d_nhwc_hwcf", y, m.weights([3, 3, 3, 20]), m.filled([1, 10, 12, 20]), stride=2)
    y = m.padded(y, [0, 3, 1, 0], [0, 1, 2, 0], "1.0")
    m.results.append(m.named("depthwise_conv_2d_nhwc_hwc", y, m.weights([3, 2, 20]), m.filled([1, 5, 7, 20]), 2, 2))
    # A stride that is longer than the window.
    y = m.named("conv_2d_nhwc_hwcf", m.argument([1, 11, 8, 5]), m.weights([1, 1, 5, 8]), m.filled([1, 11, 8, 8]), 1)
    m.results.append(m.named("depthwise_conv_2d_nhwc_hwc", y, m.weights([2, 2, 8]), m.filled([1, 4, 3, 8]), 3))
    return m


def test_bands_of_any_height_give_the_exact_answer(plans, build, always_joined):
    module = blocks()
    space = plans(module.write("blocks.mlir"))
    assert [len(rule.match.links) for rule in space.rewrites.values()] == [3, 0, 2, 2, 2]
    expected = outputs(build(space, space.stock()[0]).path, module.inputs())
    for rows in (1, 3):
        choices = dict(space.seeds()[0].choices)
        choices |= {rule: replace(one, workgroup_rows=rows) for rule, one in choices.items() if one.form == "bands"}
        binary = build(space, Plan.of(choices))
        assert space.not_in_force(Plan.of(choices), binary) == []
        assert not any("panels" in name for name in binary.dispatches), "weights are packed once"
        np.testing.assert_equal(outputs(binary.path, module.inputs()), expected)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("size", "channels", "threads", "links"), [(56, 8, 2, [3]), (7, 96, 8, [0, 0, 0]), (6, 4, 2, [0, 0, 0])]
)
def test_only_large_images_are_joined(size, channels, threads, links):
    m, cpu = Module(), replace(AVX512, threads=threads)
    m.results.append(block(m, size, channels)[1])
    module = parse(m.write("block.mlir").read_text())
    found = find_matches(module, chains=lambda matches: bands.Bands.pays(cpu, matches))
    assert [len(match.links) for match in found] == links


SEPARABLE = """g (float[N,8,9,12] x) => (float[N,10,5,6] y) {
    e = Conv(x, expand)  n = BatchNormalization(e, gain, shift, mean, variance)  s = Sigmoid(n)  a = Mul(n, s)
    d = Conv<group=24, pads=[2,2,2,2], strides=[2,2]>(a, filters)  h = HardSwish(d)  y = Conv(h, project)
}"""


def test_an_open_batch_is_checked_alone_and_a_fault_in_a_link_is_found(always_joined, monkeypatch):
    norm = {"gain": normal(24), "shift": normal(24)[::-1], "mean": np.roll(normal(24), 5), "variance": normal(24) ** 2}
    weights = {"expand": normal(24, 8, 1, 1), "filters": normal(24, 1, 5, 5) / 5, "project": normal(10, 24, 1, 1)}
    path = save_onnx(SEPARABLE, **weights, **norm)
    (row,) = tilegauge.build(path, dims={"N": [1, 3]}, output="right").results
    assert (row["status"], row["dropped_rules"], row["knobs"]["forms"]) == ("ok", [], ["bands"])

    window = bands.Bands._window.func
    monkeypatch.setattr(bands.Bands, "_window", property(lambda self: (*window(self)[:2], 4)))
    (row,) = tilegauge.build(path, dims={"N": [1, 3]}, output="wrong").results
    assert row["status"] == "ok" and "wrong: alone" in row["dropped_rules"][0]["reason"]

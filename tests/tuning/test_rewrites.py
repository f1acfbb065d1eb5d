"""Each form of each op gives IREE's own answer, exactly, and a rewrite touches only what it was made for."""

import numpy as np

from tilegauge.compiler.rewrites import rewrites_text
from tilegauge.ir.matching import find_matches
from tilegauge.targets.cpu.forms import forms
from tilegauge.targets.cpu.plans import rewritten_plans
from tuning.modules import ADD, RELU, Module, outputs

LOWEST = "0xFF800000"
BY_CHANNEL = "%i = linalg.index 1 : index\n%n = arith.index_cast %i : index to i32\n%f = arith.sitofp %n : i32 to f32\n"
TRANSPOSED = (
    "matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, "
    "affine_map<(m, n, k) -> (m, n)>]"
)


def zoo():
    m = Module()
    # Channels first, with a residual, an odd size, and an op between that counts along the channels.
    x = m.argument([2, 16, 5, 13])
    y = m.padded(x, [0, 0, 1, 1], [0, 0, 1, 1])
    y = m.named("conv_2d_nchw_fchw", y, m.weights([16, 16, 3, 3]), m.biased([2, 16, 5, 13], 1), stride=1)
    y = m.elementwise(BY_CHANNEL + "%r = arith.addf %x0, %f : f32", m.elementwise(RELU, m.elementwise(ADD, y, x)))
    y = m.named("conv_2d_nchw_fchw", y, m.weights([40, 16, 1, 1]), m.filled([2, 40, 5, 13]), stride=1)
    y = m.padded(y, [0, 0, 0, 0], [0, 0, 1, 1])
    y = m.named("depthwise_conv_2d_nchw_chw", y, m.weights([40, 3, 3]), m.biased([2, 40, 2, 6], 1), stride=2)
    y = m.padded(y, [0, 0, 1, 1], [0, 0, 2, 1], LOWEST)
    m.results.append(m.named("pooling_nchw_max", y, m.empty([3, 3]), m.filled([2, 40, 2, 3], LOWEST), stride=2))
    # Channels last: dilated and strided, starting from a tensor; a shortcut; a padding that is not zero.
    x, start = m.argument([1, 9, 29, 3]), m.argument([1, 3, 13, 32])
    m.results.append(m.named("conv_2d_nhwc_fhwc", x, m.weights([32, 3, 3, 3]), start, stride=2, dilation=2))
    m.results.append(m.named("conv_2d_nhwc_hwcf", x, m.weights([1, 1, 3, 5]), m.filled([1, 5, 15, 5]), stride=2))
    y = m.padded(x, [0, 1, 0, 0], [0, 0, 1, 0], "1.0")
    m.results.append(m.named("pooling_nhwc_sum", y, m.empty([2, 2]), m.filled([1, 5, 15, 3], "2.0"), stride=2))
    y = m.named("depthwise_conv_2d_nhwc_hwc", y, m.weights([2, 2, 3]), m.filled([1, 9, 29, 3]), stride=1)
    m.results.append(y)
    # Matmuls: ragged and transposed, one row, batched, in halves.
    m.results.append(m.named(TRANSPOSED, m.argument([7, 20]), m.weights([37, 20]), m.argument([7, 37])))
    m.results.append(m.named("matmul", m.argument([1, 20]), m.weights([20, 48]), m.filled([1, 48])))
    half = m.argument([3, 4, 8], "f16"), m.weights([3, 8, 32], "f16"), m.filled([3, 4, 32], dtype="f16")
    m.results.append(m.named("batch_matmul", *half))
    # Its weights are not constant, so packing them would cost time in every call.
    m.results.append(m.named("matmul", m.argument([4, 8]), m.argument([8, 64]), m.filled([4, 64])))
    return m


def test_every_form_gives_the_exact_answer(session, build):
    module = zoo()
    source = module.write("zoo.mlir")
    sites = find_matches(build("stock", source).phases["abi"].read_text())
    assert [forms(site) for site in sites] == [
        ["winograd", "strips", "im2col"],
        ["packed"],
        *[["stencil"]] * 2,
        ["strips", "im2col"],
        ["im2col"],
        *[["stencil"]] * 2,
        *[["packed"]] * 3,
    ]
    expected = outputs("stock/tuned.vmfb", module.inputs())
    assert all(np.count_nonzero(values) > values.size / 2 for values in expected)
    for plan in rewritten_plans(sites):
        rewrites = plan.rewrites(session.cpu, sites)
        phases = build("ours", source, plan.flags, rewrites=rewrites_text(rewrites))
        assert set(phases.rewritten) == {rewrite.name for rewrite in rewrites}
        assert not any("pack" in name.replace("unpack", "") for name in phases.dispatches), "weights are packed once"
        for ours, theirs in zip(outputs("ours/tuned.vmfb", module.inputs()), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=str(plan))


def test_a_rewrite_leaves_an_edited_op_alone(session, build):
    def model(low=1, outside="0.0", start="0.0", stride=2):
        m = Module()
        x = m.padded(m.argument([1, 3, 3, 4]), [0, low, 1, 0], [0, 2 - low, 1, 0], outside)
        m.results.append(
            m.named("conv_2d_nhwc_hwcf", x, m.weights([3, 3, 4, 8]), m.filled([1, 2, 2, 8], start), stride)
        )
        return m

    original = model().write("original.mlir")
    sites = find_matches(build("stock", original).phases["abi"].read_text())
    (plan,) = rewritten_plans(sites)
    parts = rewrites_text(plan.rewrites(session.cpu, sites))
    assert build("ours", original, plan.flags, rewrites=parts).rewritten
    for edit in ({"low": 0}, {"outside": "1.0"}, {"start": "1.0"}, {"stride": 1}):
        assert not (build("ours", model(**edit).write("edited.mlir"), plan.flags, rewrites=parts).rewritten), edit

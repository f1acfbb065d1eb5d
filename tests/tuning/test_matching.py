"""A model's matches: each rewrite gives IREE's own answer, exactly, and touches only what it was made for."""

import math

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from kernels import sources

import tilegauge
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
    # Its weights are not constant.
    m.results.append(m.named("matmul", m.argument([4, 8]), m.argument([8, 64]), m.filled([4, 64])))
    return m


def attention():
    """Heads are cut out of a projection and turned, and the scores' epilogue uses one value twice."""
    m = Module()
    x = m.named("matmul", m.argument([10, 8]), m.weights([8, 72]), m.filled([10, 72]))

    def heads(start, order):
        part = m.op(
            f"tensor.extract_slice {x[0]}[0, {start}] [10, 36] [1, 1] : {x[1]} to tensor<10x36xf32>",
            "tensor<10x36xf32>",
        )
        return m.transposed(m.expanded(part, "[[0], [1, 2]]", [10, 2, 18]), order)

    scores = m.named("batch_matmul", heads(0, [1, 0, 2]), heads(36, [1, 2, 0]), m.filled([2, 10, 10]))
    gated = m.elementwise("%r = arith.subf %x0, %x1 : f32", m.elementwise(RELU, scores), scores)
    mixed = m.named("batch_matmul", gated, heads(36, [1, 0, 2]), m.filled([2, 10, 18]))
    m.results.append(m.transposed(mixed, [1, 0, 2]))
    return m


def layouts(space):
    return [{config.layout for config in rule.seeds()} for rule in space.rewrites.values()]


def test_every_rewrite_gives_the_exact_answer(plans, build):
    module = zoo()
    space = plans(module.write("zoo.mlir"))
    wanted = ["winograd packed", "packed", "stencil", "stencil", "packed", "packed", "stencil", "stencil"]
    wanted += ["packed", "packed", "packed", "plain"]
    assert [set(names.split()) - found for names, found in zip(wanted, layouts(space), strict=True)] == [set()] * 12
    expected = outputs(build(space, space.stock()[0]).path, module.inputs())
    assert all(np.count_nonzero(values) > values.size / 2 for values in expected)
    for plan in space.seeds()[:3]:
        binary = build(space, plan)
        assert space.not_in_force(plan, binary) == []
        assert not any("panels" in name or "filters" in name for name in binary.dispatches), "weights are packed once"
        for ours, theirs in zip(outputs(binary.path, module.inputs()), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=str(plan))


@pytest.mark.fast
def test_views_and_epilogues_become_part_of_the_dispatch(plans, build):
    module = attention()
    space = plans(module.write("attention.mlir"))
    ours, stock = build(space, space.seeds()[0]), build(space, space.stock()[0])
    assert [dispatch.is_ours for dispatch in ours.dispatches.values()] == [True] * 3
    np.testing.assert_equal(outputs(ours.path, module.inputs()), outputs(stock.path, module.inputs()))


def test_a_value_that_others_use_ends_the_epilogue(plans, build):
    m = Module()
    for is_shared in (False, True):
        y = m.named("matmul", m.argument([5, 8]), m.weights([8, 20]), m.filled([5, 20]))
        m.results += [m.elementwise(RELU, y), y] if is_shared else [m.elementwise(RELU, y)]
    space = plans(m.write("shared.mlir"))
    binary = build(space, space.seeds()[0])
    assert [bool(rule.match.epilogue) for rule in space.rewrites.values()] == [True, False]
    assert [sum(calls.values()) for calls in binary.rewritten.values()] == [1, 1]
    np.testing.assert_equal(outputs(binary.path, m.inputs()), outputs(build(space, space.stock()[0]).path, m.inputs()))


@pytest.mark.parametrize("constant", [0, 1])
def test_of_two_alike_only_the_one_with_constant_weights_is_packed_ahead(plans, build, constant):
    m = Module()
    for at in range(2):
        weights = m.weights([8, 20]) if at == constant else m.argument([8, 20])
        m.results.append(m.named("matmul", m.argument([5, 8]), weights, m.filled([5, 20])))
    space = plans(m.write("alike.mlir"))
    assert [rule.match.constant_weights for rule in space.rewrites.values()] == [constant == 0, constant == 1]
    binary = build(space, space.seeds()[0])
    assert [sum(calls.values()) for calls in binary.rewritten.values()] == [1, 1]
    assert not any("panels" in name for name in binary.dispatches)
    np.testing.assert_equal(outputs(binary.path, m.inputs()), outputs(build(space, space.stock()[0]).path, m.inputs()))


def convolution(low=1, outside="0.0", start="0.0", stride=2, floor="0.0", last="%x0, %x1", swapped=False):
    m = Module()
    x = m.padded(m.argument([1, 3, 3, 4]), [0, low, 1, 0], [0, 2 - low, 1, 0], outside)
    y = m.named("conv_2d_nhwc_hwcf", x, m.weights([3, 3, 4, 8]), m.filled([1, 2, 2, 8], start), stride)
    pair = [m.elementwise(RELU.replace("0.0", floor), y), y]
    m.results.append(m.elementwise(f"%r = arith.subf {last} : f32", *(reversed(pair) if swapped else pair)))
    return m


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"low": 0},
        {"outside": "1.0"},
        {"start": "1.0"},
        {"stride": 1},
        {"floor": "1.0"},
        {"last": "%x1, %x0"},
        {"swapped": True},
    ],
    ids=str,
)
def test_a_rewrite_leaves_an_edited_op_alone(plans, build, edit):
    space = plans(convolution().write("original.mlir"))
    binary = build(space, space.seeds()[0], source=convolution(**edit).write("edited.mlir"))
    assert list(binary.rewritten) == ([] if edit else ["rewrite_0"])


def test_a_softmax_and_a_norm_are_one_dispatch_each(plans, build):
    """Rows of 37 and of 5 end in part of a vector. The last mean is spread down the columns, so it stands alone."""
    path = save_onnx(
        """g (float[6,37] x, float[2,3,5] y, float[8,8] z) => (float[6,37] a, float[2,3,5] b, float[8,8] c) {
            a = LayerNormalization(x, gain, shift)
            b = Softmax(y)
            sums = ReduceMean<axes=[1], keepdims=0>(z)
            c = Sub(z, sums)
        }""",
        gain=normal(37),
        shift=normal(37),
    )
    space, inputs = plans(path), [normal(6, 37), 30 * normal(2, 3, 5), normal(8, 8)]
    assert layouts(space) == [{"rows"}] * 3
    first = space.seeds()[0]
    for plan in (first, space.neighbours(first)[-1]):
        binary = build(space, plan)
        assert [sum(calls.values()) for calls in binary.rewritten.values()] == [1, 1, 1]
        for ours, theirs in zip(outputs(binary.path, inputs), onnx_answers(path, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("op", "reference", "bound"), [("exp", np.exp, 4e-7), ("erf", np.vectorize(math.erf), 5e-7)])
def test_our_own_functions_are_close_over_their_whole_range(plans, build, op, reference, bound):
    special = [0, 1e-20, -1e-20, 88.7, 88.8, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x = np.float32([*np.linspace(-86, 88, 4001), *np.linspace(-4.5, 4.5, 4001), *special])[:, None]
    m = Module()
    y = m.named("matmul", m.argument(list(x.shape)), m.argument([1, 1]), m.filled(list(x.shape)))
    m.results.append(m.elementwise(f"%r = math.{op} %x0 : f32", y))
    space = plans(m.write("function.mlir"))
    (ours,) = outputs(build(space, space.seeds()[0]).path, [x, np.ones((1, 1), np.float32)])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(ours, reference(x.astype(float)).astype(np.float32), rtol=bound)


EXPORTED_ATTENTION = """g (float[2,10,24] q, float[2,13,24] k, float[2,1,1,13] mask) => (float[2,10,3,8] y) {
    qs = Reshape(q, heads)  ks = Reshape(k, heads)
    qt = Transpose<perm=[0,2,1,3]>(qs)  kt = Transpose<perm=[0,2,3,1]>(ks)  vt = Transpose<perm=[0,2,1,3]>(ks)
    a = Mul(qt, scale)  b = Mul(kt, scale)  s = MatMul(a, b)  m = Add(s, mask)
    p = Softmax(m)  bad = IsNaN(p)  w = Where(bad, zero, p)  o = MatMul(w, vt)  y = Transpose<perm=[0,2,1,3]>(o)
}"""


@pytest.mark.fast
def test_attention_as_exporters_write_it_is_one_dispatch(plans, build):
    """The second batch's keys are all hidden."""
    path = save_onnx(EXPORTED_ATTENTION, heads=np.int64([2, -1, 3, 8]), scale=np.float32(0.6), zero=np.float32(0))
    mask = np.float32([[0] * 9 + [-np.inf] * 4, [-np.inf] * 13]).reshape(2, 1, 1, 13)
    space, inputs = plans(path), [normal(2, 10, 24), normal(2, 13, 24), mask]
    binary = build(space, space.seeds()[0])
    assert [name.split("_")[2] for name in binary.dispatches] == ["attention"]
    np.testing.assert_allclose(outputs(binary.path, inputs)[0], onnx_answers(path, inputs)[0], atol=1e-5)


def test_attention_whose_weights_are_an_output_stays_apart(plans):
    text = EXPORTED_ATTENTION.replace("] y) {", "] y, float[2,3,10,13] w) {")
    space = plans(save_onnx(text, heads=np.int64([2, -1, 3, 8]), scale=np.float32(0.6), zero=np.float32(0)))
    assert len(space.rewrites) == 3 and "attention" not in set.union(*layouts(space))


TORCH_ATTENTION = """!t = !torch.vtensor<[1,4,24,16],f32>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %none = torch.constant.none
  %p = torch.constant.float 0.0
  %no = torch.constant.bool false
  %causal = torch.constant.bool true
  %o = torch.aten.scaled_dot_product_attention %q, %k, %v, %none, %p, %causal, %none, %no
      : !t, !t, !t, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !t
  return %o : !t
}"""


def test_irees_own_attention_op_needs_no_stored_mask(plans, build, quick):
    space, inputs = (
        plans(path := sources.write("sdpa.mlir", TORCH_ATTENTION)),
        [normal(1, 4, 24, 16) * n for n in (1, -2, 3)],
    )
    (rule,), binary = space.rewrites.values(), build(space, space.seeds()[0])
    assert len(rule.match.arguments) == 3 and list(binary.rewritten) == ["rewrite_0"]
    stock = outputs(build(space, space.stock()[0]).path, inputs)[0]
    np.testing.assert_allclose(outputs(binary.path, inputs)[0], stock, atol=1e-4)
    assert 4 * 4 * 24 * 24 * 16 in [kernel.get("flops") for kernel in tilegauge.profile(path).results[0]["kernels"]]

"""Every rewrite on open sizes: one module gives ONNX Runtime's answers at sizes that it was not made for."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import exact_session, normal, onnx_model
from kernels.test_microkernels import FOR_BYTES
from tuning.conftest import build, plans, session  # noqa: F401
from tuning.modules import outputs

from tilegauge import Mlir
from tilegauge.targets.plans import Plan
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.session import open_session

RNG = np.random.default_rng(0)
WAVES = {"cosines": np.cos(normal(80, 4)), "sines": np.sin(normal(80, 4))}
BYTES = {"scale": np.float32(0.05), "zero": np.uint8(120), "signed": RNG.integers(-127, 128, (40, 24), np.int8)}
# The inputs, the nodes, the constants, and the layouts that must be among the seeds. Outputs start with y.
GRAPHS = {
    "products": (
        "float[a,b,40] x, float[a,40,c] other, float[a,c,b] square, float[3,c] few, float[b,512] long",
        """m = MatMul(x, w)  s = Add(m, bias)  y1 = Relu(s)
        y2 = MatMul(x, other)
        y3 = MatMul(other, square)
        y4 = Gemm<transB=1>(few, few)
        y5 = MatMul(long, narrow)
        t = Transpose<perm=[0,2,1]>(x)  y6 = MatMul(x, t)""",
        {"w": normal(40, 70), "bias": normal(70), "narrow": normal(512, 3)},
        {"packed", "plain", "dot", "split_k"},
    ),
    "rows": (
        "float[a,b,c] x, float[a,b,40] wide",
        """y1 = Softmax(x)
        y2 = LayerNormalization(wide, gain, gain)
        last = Slice(wide, back, end, one)  y3 = Mul(last, gain)
        rest = Slice(x, one, end, one)  y4 = Neg(rest)
        shape = Shape(x)  n = Cast<to=1>(shape)  y5 = Sqrt(n)
        flat = Reshape(x, back)  y6 = Tanh(flat)""",
        {"gain": normal(40), "back": np.int64([-1]), "end": np.int64([2**63 - 1]), "one": np.int64([1])},
        {"rows"},
    ),
    "attention": (
        "float[a,4,b,8] q, float[a,2,b,8] k, float[a,2,c,8] past, float[a,1,b,c] added, float[a,b,16] x",
        """y1, y2, y3 = Attention<is_causal=1>(q, k, k, , past, past)
        y4 = Attention(q, past, past, added)
        y5 = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x)
        y6 = com.microsoft.RotaryEmbedding(q, first, cosines, sines)""",
        {**WAVES, "first": np.int64([2])},
        {"attention"},
    ),
    "grouped queries": (
        "float[a,b,64] q, float[a,b,32] k, float[a,2,c,16] past",
        """cache = Shape(past)  held = Gather(cache, two)  shape = Shape(q)  tokens = Gather(shape, one)
        total = Add(held, tokens)  all = Cast<to=6>(total)  less = Sub(all, narrow)
        batch = Slice(shape, start, next)  last = Expand(less, batch)
        y1, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            q, k, k, past, past, last, all, cosines, sines)""",
        {"cosines": np.cos(normal(200, 8)), "sines": np.sin(normal(200, 8)), "narrow": np.int32(1)}
        | {"one": np.int64(1), "two": np.int64(2), "start": np.int64([0]), "next": np.int64([1])},
        {"attention"},
    ),
    "images": (
        "float[a,16,b,c] x",
        """u = Conv<pads=[1,1,1,1]>(x, w, bias)  v = Add(u, x)  y1 = Relu(v)
        y2 = Conv<pads=[1,1,1,1], strides=[2,2], group=16>(x, depthwise)
        y3 = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)
        y4 = Conv<pads=[1,0,1,2], strides=[2,2]>(x, w)
        y5 = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)""",
        {"w": normal(16, 16, 3, 3) / 8, "bias": normal(16), "depthwise": normal(16, 1, 3, 3)},
        {"packed", "winograd", "stencil", "polyphase"},
    ),
    "bytes": (
        "float[a,b,40] x, float[a,40,c] other, float[a,c,b] square",
        """p = QuantizeLinear(x, scale, zero)  q = QuantizeLinear(other, scale, zero)
        r = QuantizeLinear(square, scale, zero)
        y1 = MatMulInteger(p, signed, zero)
        y2 = MatMulInteger(p, q, zero, zero)
        y3 = MatMulInteger(q, r, zero, zero)""",
        BYTES,
        {"int8"},
    ),
}
TUNED = {"a": [2, 3], "b": [12, 40], "c": [20, 50]}
OTHERS = [(1, 1, 1), (3, 2, 3), (1, 7, 16), (2, 13, 65), (1, 67, 31), (2, 16, 64)]


def saved(ports, nodes, constants, opset=23):
    names = dict.fromkeys(word.strip(",") for word in nodes.split() if word[0] == "y" and word.strip(",")[1:].isdigit())
    model = onnx_model(f"g ({ports}) => ({', '.join(names)}) {{ {nodes} }}", opset, **constants)
    onnx.save(model, "untyped.onnx")
    session_ = exact_session("untyped.onnx")
    for value, port in zip(model.graph.output, session_.get_outputs(), strict=True):
        code = onnx.TensorProto.INT32 if "int32" in port.type else onnx.TensorProto.FLOAT
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, code, None))
    onnx.save(model, "model.onnx")
    return session_


def every_layout(space):
    """The fewest plans in which each rule takes each of its layouts, along each of its loops."""
    ways = {
        name: list({(seed.layout, seed.along): seed for seed in reversed(rule.seeds())}.values())
        for name, rule in space.rewrites.items()
    }
    count = max(map(len, ways.values()))
    return [Plan.of({name: seeds[at % len(seeds)] for name, seeds in ways.items()}) for at in range(count)]


def assert_agree_at(binary, peer, sizes, within=1e-4):
    inputs = {port.name: normal(*(sizes.get(size, size) for size in port.shape)) for port in peer.get_inputs()}
    for number, (ours, theirs) in enumerate(
        zip(outputs(binary.path, inputs.values()), peer.run(None, inputs), strict=True)
    ):
        assert ours.shape == theirs.shape, (number, sizes)
        np.testing.assert_allclose(
            ours, theirs, atol=within * np.abs(theirs).max(initial=1), err_msg=f"{number} {sizes}"
        )


@pytest.mark.parametrize("name", GRAPHS)
def test_a_rewrite_takes_any_size(plans, build, name):  # noqa: F811
    ports, nodes, constants, layouts = GRAPHS[name]
    peer, space = saved(ports, nodes, constants), plans("model.onnx", dims=TUNED)
    tried = every_layout(space)
    assert {config.layout for plan in tried for _, config in plan.choices} >= layouts
    for plan in tried:
        binary = build(space, plan)
        assert space.not_in_force(plan, binary) == []
        assert not any("matmul" in name or "conv" in name for name in binary.dispatches)
        # ONNX Runtime takes several tokens after a cache only in a batch of one.
        for sizes in [(1, *sizes[1:]) for sizes in OTHERS] if name == "grouped queries" else OTHERS:
            assert_agree_at(binary, peer, dict(zip(TUNED, sizes, strict=True)))


def test_a_rewrite_takes_sizes_of_zero(plans, build):  # noqa: F811
    """A sum of no terms is 0, and an empty image has a result that is made of its padding."""
    ports, nodes = (
        "float[a,b,40] x, float[a,40,c] other, float[a,c,b] square, float[a,16,b,c] image",
        """
        y1 = MatMul(x, w)  y2 = MatMul(other, square)
        s = MatMul(x, other)  p = Softmax(s)  y3 = MatMul(p, square)
        y4 = Softmax(square)
        y5 = Conv<pads=[2,2,2,2]>(image, filters, bias)
        y6 = Conv<pads=[2,2,2,2], strides=[4,4], group=16>(image, depthwise, bias)""",
    )
    constants = {"w": normal(40, 70), "filters": normal(16, 16, 3, 3), "depthwise": normal(16, 1, 3, 3)}
    saved(ports, nodes, constants | {"bias": normal(16)})
    space = plans("model.onnx", dims=TUNED)
    tried = every_layout(space)
    assert {config.layout for plan in tried for _, config in plan.choices} >= {
        "attention",
        "rows",
        "winograd",
        "stencil",
    }
    for plan in tried:
        binary = build(space, plan)
        for a, b, c in ((0, 3, 3), (2, 0, 3), (2, 3, 0), (1, 0, 0)):
            inputs = [normal(a, b, 40), normal(a, 40, c), normal(a, c, b), normal(a, 16, b, c)]
            *products, rows, dense, strided = outputs(binary.path, inputs)
            shapes = [(a, b, 70), (a, 40, b), (a, b, b), (a, c, b)]
            assert [one.shape for one in (*products, rows)] == shapes
            np.testing.assert_allclose(products[0], inputs[0] @ constants["w"], atol=1e-4)
            assert not products[1].any() and not products[2].any()
            assert dense.shape == (a, 16, b + 2, c + 2)
            assert all((one == normal(16)[:, None, None]).all() for one in (dense, strided))


def n_bits(number, bits, block, level, zero_points=False, depth=96, columns=40):
    blocks = -(-depth // block)
    constants = {
        f"codes{number}": RNG.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        f"scales{number}": RNG.uniform(0.5, 1, columns * blocks).astype(np.float32) / 2**bits,
    }
    if zero_points:
        constants[f"zeros{number}"] = RNG.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    return f"y{number} = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(constants)})", constants


def dequantized(number, dtype, block, is_transposed=False):
    shape, limits = (40, 96) if is_transposed else (96, 40), ml_dtypes.iinfo(dtype)
    table = (40, 96 // block) if is_transposed else (96 // block, 40)
    constants = {
        f"codes{number}": RNG.integers(limits.min, limits.max + 1, shape).astype(dtype),
        f"scales{number}": RNG.uniform(0.5, 1, table).astype(np.float32) / 2**limits.bits,
        f"zeros{number}": RNG.integers(limits.min, limits.max + 1, table).astype(dtype),
    }
    nodes = f"w{number} = DequantizeLinear<axis={int(is_transposed)}, block_size={block}>({', '.join(constants)})"
    nodes += f"  t{number} = {'Transpose' if is_transposed else 'Identity'}(w{number})"
    return f"{nodes}  y{number} = MatMul(x, {'t' if is_transposed else 'w'}{number})", constants


WEIGHTS = {
    "in f32": (
        1e-5,
        [
            n_bits(1, 4, 32, 0),
            n_bits(2, 4, 64, 1, zero_points=True),
            n_bits(3, 8, 16, 0, zero_points=True),
            n_bits(4, 2, 32, 0),
            dequantized(5, ml_dtypes.int4, 32),
            dequantized(6, np.uint8, 16, is_transposed=True),
        ],
    ),
    "in bytes": (
        2e-2,
        [
            n_bits(1, 4, 32, 4),
            n_bits(2, 4, 16, 4, zero_points=True),
            n_bits(3, 8, 32, 4),
            n_bits(4, 8, 128, 4, zero_points=True),
        ],
    ),
}


def saved_products(products):
    constants = {key: value for _, own in products for key, value in own.items()}
    saved("float[a,b,96] x", "\n".join(nodes for nodes, _ in products), constants, opset=21)


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_of_a_few_bits_stay_packed(plans, build, name):  # noqa: F811
    within, products = WEIGHTS[name]
    saved_products(products)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer, space = onnxruntime.InferenceSession("model.onnx", options), plans("model.onnx", dims={"a": 2, "b": [1, 20]})
    assert sum(rule.match.count for rule in space.rewrites.values() if rule.match.blocks) == len(products)
    for plan in (space.stock()[0], space.seeds()[0]):
        binary = build(space, plan)
        for rows in (1, 3, 29):
            assert_agree_at(binary, peer, {"a": 2, "b": rows}, within)
    assert not any("panels" in name for name in binary.dispatches), "they are packed once"


@pytest.mark.parametrize("processor", ["avx512_vnni", "avx2", "sse2", "i8mm", "portable"])
def test_each_instruction_set_is_exact_on_blocks_and_ragged_tails(processor, untimed_tools):
    _, products = WEIGHTS["in bytes"]
    saved_products([*products[1:3], ("t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  y9 = Softmax(s)", {})])
    with open_session(FOR_BYTES[processor].settings(runs=True, threads=2)) as opened:
        space = opened.space(opened.scenario(Mlir("model.onnx", dims={"a": 1, "b": [1, 20]})))
        assert len(space.rewrites) == 4
        for rule in space.rewrites.values():
            verifier, builds = opened.executor.verifier(exact_scenario(rule.match)), [None, rule.seeds()[0]]
            compiled = opened.executor.compile(builds := list(map(rule.alone, builds)), 120)
            stock, ours = (verifier.judge(one, compiled[one], 120, one is builds[0]) for one in builds)
            assert stock.binary, stock.reason
            assert (ours.status, ours.reason) == ("ok", "")


def test_a_row_of_one_element_does_not_fail_a_right_rewrite(session, plans):  # noqa: F811
    saved("float[2,a] x", "y1 = LogSoftmax(x)", {})
    (rule,) = plans("model.onnx", dims={"a": [16, 32]}).rewrites.values()
    verifier = session.executor.verifier(exact_scenario(rule.match))
    assert any(case.inputs[0].shape == (2, 1) for case in verifier.cases)
    compiled = session.executor.compile(builds := list(map(rule.alone, [None, rule.seeds()[0]])), 120)
    _, ours = (verifier.judge(one, compiled[one], 120, one is builds[0]) for one in builds)
    assert (ours.status, ours.reason) == ("ok", "")


def test_a_norm_over_an_open_length_is_rewritten(plans, build):  # noqa: F811
    peer = saved("float[a,5,b] x", "y1 = InstanceNormalization(x, gain, gain)", {"gain": normal(5)})
    space = plans("model.onnx", dims={"a": [1, 2], "b": [12, 40]})
    binary = build(space, space.seeds()[0])
    assert not any("reduction" in name for name in binary.dispatches)
    for a, b in ((1, 1), (3, 67)):
        assert_agree_at(binary, peer, {"a": a, "b": b}, within=1e-3)


def test_the_mean_of_a_very_long_row_keeps_its_late_terms(plans, build):  # noqa: F811
    """One chain of so many additions is off by a hundredth."""
    saved("float[1,288,b] x", "row = Flatten(x)  y1 = ReduceMean(row, last)", {"last": np.int64([-1])})
    space = plans("model.onnx", dims={"b": [12, 40]})
    for plan in (space.stock()[0], space.seeds()[0]):
        (mean,) = outputs(build(space, plan).path, [np.full((1, 288, 4000), 0.1, np.float32)])
        np.testing.assert_allclose(mean, [[0.1]], rtol=1e-4)

"""Each kernel in a cheaper precision gives what the precision's definition in NumPy does, on any numbers."""

import time
from dataclasses import replace

import numpy as np
import pytest
from graphs import normal, save_onnx
from iree import runtime
from kernels.test_microkernels import FOR_BF16, FOR_BYTES

from tilegauge import Mlir
from tilegauge.compiler.build import Failure
from tilegauge.ir.ops import parse
from tilegauge.ir.reading.evaluation import evaluate
from tilegauge.ir.sizes import fixed_shape
from tilegauge.targets.plans import Plan
from tilegauge.targets.precisions import rounded_arguments
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.rewrite_check import RewriteCheck
from tilegauge.tuning.session import open_session
from tuning.modules import outputs

LAYERS = """g (float[R,3,96] x, float[2,32,6,7] image, float[2,3,9,8] photo, float[37,5] turned, float[8,64] rows)
    => (float[R,3,21] a, float[2,19,6,7] b, float[2,20,3,4] c, float[2,17,5,4] d, float[5,3] e, float[2,40,4,5] f,
    float[8,32] last) {
    product = MatMul(x, w)  biased = Add(product, bias)  a = Tanh(biased)
    b = Conv<pads=[1,1,1,1]>(image, window)
    c = Conv<strides=[2,2]>(image, pointwise)
    d = Conv<pads=[1,1,1,1], strides=[2,2]>(photo, stem)
    e = Gemm<transA=1, transB=1>(turned, narrow)
    f = Conv<group=2>(image, grouped)
    last = MatMul(rows, plain)
}"""
SHAPES = {"w": (96, 21), "bias": (21,), "window": (19, 32, 3, 3), "pointwise": (20, 32, 1, 1), "stem": (17, 3, 3, 3)}
SHAPES |= {"narrow": (3, 37), "grouped": (40, 16, 3, 3), "plain": (64, 32)}
# How many of those layers each precision takes, on a CPU that has it.
TAKEN = {
    ("avx512_vnni", "int8"): 7,
    ("avx512_vnni", "int16"): 7,
    ("avx_vnni", "int8_rotated"): 4,
    ("avx_vnni", "int8_blocks"): 3,
    ("avx2", "int16"): 7,
    ("avx2", "int8_bounded"): 5,
    ("avx2", "int8_bounded_rotated"): 4,
    ("avx2", "int8_weights"): 3,
    ("avx2", "int4_blocks"): 3,
}


def kernels(processor, precision, path, **options):
    """Returns the match and the binary of each layer that the precision takes."""
    with open_session((FOR_BYTES | FOR_BF16)[processor].settings(runs=True)) as session:
        builds = []
        for choices in session.space(session.scenario(Mlir(path, **options))).rewrites.values():
            for rewrite in choices.rewrites(precision).values():
                builds.append((choices.match.in_case(0), choices.alone(rewrite.seeds()[0][1])))
        compiled = session.compiler.compile([build for _, build in builds], 300)
    assert not any(isinstance(binary, Failure) for binary in compiled.values()), compiled
    return [(match, compiled[build]) for match, build in builds]


def result(binary, arguments):
    module = runtime.load_vm_flatbuffer(binary.path.read_bytes(), driver="local-sync")
    return module[binary.function](*arguments).to_host().copy()


def defined(match, precision, arguments):
    (function,) = parse(match.source).body
    return np.asarray(evaluate(function, rounded_arguments(match, precision, arguments)))


def distance(ours, theirs):
    return np.linalg.norm(ours.astype(float) - theirs) / np.linalg.norm(theirs.astype(float))


@pytest.mark.parametrize(("processor", "precision"), TAKEN)
def test_a_kernel_computes_its_definition(processor, precision):
    path = save_onnx(LAYERS, **{name: normal(*shape) for name, shape in SHAPES.items()})
    layers, rng = kernels(processor, precision, path, dims={"R": [5, 13]}), np.random.default_rng(0)
    assert len(layers) == TAKEN[processor, precision]
    for match, binary in layers:
        shapes = [fixed_shape(type.shape) for type in match.arguments]
        arguments = [np.float32(rng.standard_t(4, shape) / 8 + 0.05) for shape in shapes]
        ours = result(binary, arguments)
        assert distance(ours, defined(match, precision, arguments)) < 1e-6, match
        assert 1e-5 < distance(ours, defined(match, "f32", arguments)) < (0.2 if "int4" in precision else 0.05), match
    check_extremes(precision, layers[-1][1])


def test_no_finite_input_overflows_in_bf16():
    path = save_onnx("g (float[8,64] rows) => (float[8,32] y) { y = MatMul(rows, plain) }", plain=normal(64, 32))
    check_extremes("bf16", kernels("avx512_bf16", "bf16", path)[0][1])


def check_extremes(precision, binary):
    """No input overflows, and none that is not finite becomes a number."""
    x, w = normal(8, 64), normal(64, 32) / 1024
    w[:, 0], w[:, 1], w[:, 2] = 0, 2**-10, -(2**-10)  # the last two give the largest sums that there can be
    x[0], x[1], x[2] = 0, x[1] * 1e-28, np.finfo(np.float32).max * np.sign(x[2])
    x[3], x[4] = 1, -1
    x[5, 7], x[6, 40], x[7, 63] = np.nan, np.inf, -np.inf
    ours = result(binary, [x, w])
    assert not ours[0].any() and not ours[:5, 0].any()
    assert not np.isfinite(ours[5:]).any()
    for row in range(1, 5):
        assert distance(ours[row], x[row].astype(float) @ w) < (0.2 if "int4" in precision else 0.03), row


def faults(processor, precision, text=LAYERS):
    """Returns the verdicts of the check that every build makes, on the layers that the precision takes."""
    path = save_onnx(text, **{name: normal(*shape) for name, shape in SHAPES.items()})
    with open_session(processor.settings(runs=True)) as session:
        space = session.space(session.scenario(Mlir(path, dims={"R": [5, 13]} if "R," in text else {})))
        offers = {rule: list(choices.rewrites(precision).values()) for rule, choices in space.rewrites.items()}
        plan = Plan.of({rule: own[0].seeds()[0][1] for rule, own in offers.items() if own})
        verdicts = RewriteCheck(session, space, Budget(time.monotonic(), None, lambda *_: None)).verdicts(plan)
    return [verdict.status for verdict in verdicts.values()]


@pytest.mark.parametrize(
    ("processor", "precision", "layers"),
    [("dotprod", "int8_rotated", 4), ("i8mm", "int8", 7), ("avx512_bf16", "bf16", 7)],
)
def test_the_check_of_a_build_passes_right_kernels(processor, precision, layers):
    assert faults((FOR_BYTES | FOR_BF16)[processor], precision) == ["ok"] * layers


@pytest.mark.parametrize("precision", ["int8_residual", "int16_residual"])
def test_a_rounded_residual_passes_the_check(precision, monkeypatch):
    monkeypatch.setattr("tilegauge.targets.cpu.rounded_layer._TENSORS_IN_CACHE", 10**6)
    text = """g (float[2,32,6,7] image, float[2,20,6,7] skip) => (float[2,20,6,7] y) {
        c = Conv(image, pointwise)  sum = Add(c, skip)  y = Relu(sum)
    }"""
    assert faults(FOR_BYTES["avx_vnni"], precision, text) == ["ok"]


def test_the_check_of_a_build_sees_a_fault_that_any_budget_would_hide(monkeypatch):
    text = "g (float[8,64] rows) => (float[8,32] last) { last = MatMul(rows, plain) }"
    assert faults(FOR_BYTES["avx2"], "int16", text) == ["ok"]
    monkeypatch.setattr("tilegauge.targets.cpu.rounded_layer.LARGEST_WORD", 2047)
    assert faults(FOR_BYTES["avx2"], "int16", text) == ["wrong"]


@pytest.mark.parametrize(
    ("processor", "rows", "offered"),
    [
        ("avx512_bf16", 128, "bf16 int16 int8_bounded int8_bounded_rotated"),
        ("avx512_vnni", 128, "int16 int8 int8_rotated"),
        ("avx512_vnni", 1, "int16 int4_blocks int8 int8_blocks int8_rotated int8_weights"),
        ("avx2", 128, "int16 int8_bounded int8_bounded_rotated"),
        ("dotprod", 128, "int8 int8_blocks int8_rotated"),
        ("portable", 128, ""),
    ],
)
def test_only_precisions_that_the_cpu_runs_faster_are_offered(processor, rows, offered):
    path = save_onnx(f"g (float[{rows},512] x) => (float[{rows},512] y) {{ y = MatMul(x, w) }}", w=normal(512, 512))
    with open_session((FOR_BYTES | FOR_BF16)[processor].settings(runs=False, threads=2), runs=False) as session:
        (choices,) = session.space(session.scenario(Mlir(path))).rewrites.values()
    assert sorted(choices.precisions().keys() - {"f32"}) == offered.split()


def test_attention_in_int16_passes_the_check_at_open_sizes():
    text = """g (float[2,R,3,20] qkv, float[R,R] mask) => (float[2,R,1,20] y) {
        moved = Transpose<perm=[0,2,1,3]>(qkv)  q, k, v = Split<axis=1>(moved)  t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, t)  masked = Add(s, mask)  p = Softmax<axis=-1>(masked)  z = MatMul(p, v)
        y = Transpose<perm=[0,2,1,3]>(z)
    }"""
    assert faults(FOR_BYTES["avx2"], "int16", text) == ["ok"]


CHAIN = """g (float[1,32,9,7] image, float[R,32] x) => (float[1,32,9,7] y, float[R,32] q, float[R,32] k) {
    first = Conv(image, square)  second = Conv(first, square)  third = Conv<pads=[1,1,1,1]>(second, cube)
    fourth = Conv(third, square)  sum = Add(fourth, first)  y = Conv(sum, square)
    normed = LayerNormalization(x, gain)  q = MatMul(normed, matrix)
    product = MatMul(normed, matrix)  k = Tanh(product)
}"""


@pytest.mark.parametrize("precisions", [("int8_residual", "int8_rotated"), ("int16",)])
def test_layers_that_hand_over_give_the_same_bits_in_fewer_dispatches(precisions, monkeypatch):
    shapes = {"square": (32, 32, 1, 1), "cube": (32, 32, 3, 3), "matrix": (32, 32), "gain": (32,)}
    path = save_onnx(CHAIN, **{name: normal(*shape) / 6 for name, shape in shapes.items()})
    monkeypatch.setattr("tilegauge.targets.cpu.rounded_layer._TENSORS_IN_CACHE", 10**6)

    def first_offer(choices):
        rewrites = (rewrite for name in (*precisions, "") for rewrite in choices.rewrites(name).values())
        return next(seed for rewrite in rewrites for _, seed in rewrite.seeds())

    def outputs_of(build):
        binary = session.compile(build)
        assert not any(binary.ir("flow").walk("util.global.store"))
        roundings = [name for name in binary.dispatches if "_round_" in name or "_range_" in name]
        return outputs(binary.path, [normal(1, 32, 9, 7), normal(21, 32)]), roundings

    with open_session(FOR_BYTES["avx_vnni"].settings(runs=True, threads=2)) as session:
        space = session.space(session.scenario(Mlir(path, dims={"R": [5, 13]})))
        plan = Plan.of({rule: first_offer(choices) for rule, choices in space.rewrites.items()})
        assert {config.precision for _, config in plan.choices} == {"", *precisions}
        handed, roundings = outputs_of(space.build(plan))
        apart, more_roundings = outputs_of(space.without_hand_overs(plan))
        # A source that also reads a result which is only handed over must not get what was never written.
        edited = CHAIN.replace("float[R,32] k)", "float[R,32] k, float[R,32] normed)")
        save_onnx(edited, "edited.onnx", **{name: normal(*shape) / 6 for name, shape in shapes.items()})
        source = session.scenario(Mlir("edited.onnx", dims={"R": [5, 13]})).program.source
        assert isinstance(session.compile(replace(space.build(plan), source=source)), Failure)
    assert len(roundings) == 2 < len(more_roundings)  # of the model's image, and of the window's with its padding
    for ours, theirs in zip(handed, apart, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_stem_in_int16_has_the_very_scales_of_its_definition():
    """Its window is filled up with zeros, which must not change the order in which the weights' sizes are added."""
    text = "g (float[1,3,12,12] photo) => (float[1,64,6,6] y) { y = Conv<pads=[3,3,3,3], strides=[2,2]>(photo, w) }"
    ((match, binary),) = kernels("avx2", "int16", save_onnx(text, w=normal(64, 3, 7, 7)))
    arguments = [normal(*fixed_shape(type.shape)) for type in match.arguments]
    assert distance(result(binary, arguments), defined(match, "int16", arguments)) < 5e-7

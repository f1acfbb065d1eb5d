"""A build for many threads has the workgroups to fill them. Nothing here is timed."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

from tilegauge import Matmul, Mlir
from tilegauge.core.machine import this_machine
from tilegauge.core.settings import Settings
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.ops import parse
from tilegauge.targets.cpu.chips import USUAL_CHIP, named_chip
from tilegauge.targets.cpu.microkernels.fma import Packed
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.target import Cpu, detect_cpu
from tilegauge.targets.target import Host
from tilegauge.tuning.session import open_session
from tuning.modules import outputs

# Layers of the usual networks' sizes that have few rows, heads, pixels or images, with what IREE computes between them.
LAYERS = """g (float[1,32,112,112] image, float[1,960,7,7] small, float[2,32,10000] sound, float[1,2,512,64] q,
        float[1,256,768] tokens, float[1,2048] token, float[1,8] few, int64[256] ids) => (
        float[1,32,56,56] pooled, float[1,160,7,7] projected, float[2,32,20000] louder, float[1,2,512,64] mixed,
        float[1,768,256] bent, float[256,256] words, float[1,32,112] spread, float[1,256] next, float[1,8] tiny) {
    pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(image)
    filtered = Conv<pads=[2,2,2,2], group=960>(small, depthwise)  projected = Conv(filtered, pointwise)
    echo = Conv<pads=[3,3]>(sound, long)  louder = ConvTranspose<strides=[2], pads=[1,1]>(echo, spreading)
    mixed = Attention(q, q, q)
    normed = LayerNormalization(tokens, gain)  turned = Transpose<perm=[0,2,1]>(normed)  bent = Sin(turned)
    words = Gather(deep, ids)  spread = ReduceL2<keepdims=0>(image, last)
    next = MatMul(token, deep)
    tiny = Softmax(few)
}"""
WEIGHTS = {"depthwise": normal(960, 1, 5, 5), "pointwise": normal(160, 960, 1, 1), "long": normal(32, 32, 7)}
WEIGHTS |= {"spreading": normal(32, 32, 4), "gain": normal(768), "deep": normal(2048, 256), "last": np.int64([-1])}
MUCH_FLOPS, MUCH_BYTES, FEW_BYTES = 2e6, 500e3, 10e3
OUR_DISPATCH = re.compile(r"(?s)%count = arith.constant (\d+) : index.*?func @(\w+).*?flops = (\d+).*?bytes = (\d+)")


def dispatches_for(threads):
    """Returns the workgroups, the operations and the bytes of each dispatch of a call, by its name."""
    with open_session(Settings(threads=threads, arch="znver4"), runs=False) as session:
        space = session.space(session.scenario(Mlir(save_onnx(LAYERS, opset=23, **WEIGHTS))))
        build = space.build(space.seeds()[0])
        formed = session.compile(replace(build, stop_at="executable-configurations")).dispatches
    ours = OUR_DISPATCH.findall(build.rewrites)
    found = {name: (int(count), int(flops), int(size)) for count, name, flops, size in ours if name in formed}
    for name, dispatch in formed.items():
        if not dispatch.is_ours:
            root = dispatch.ops[dispatch.root]
            tiles = zip(root.extents, root.levels["distribution"], strict=True)
            count = math.prod(math.ceil(extent / tile) for extent, tile in tiles if tile)
            found[name] = count, 0, 2 * math.prod(root.extents) * root.element_bytes
    return found


@pytest.mark.parametrize(("threads", "fewest"), [(16, 10), (64, 16)])
def test_dispatches_fill_the_threads_unless_they_are_too_small_for_a_barrier(threads, fewest):
    """A few cores can draw all that memory gives, and a barrier among many costs what a small dispatch does."""
    found = dispatches_for(threads)
    large = {name: count for name, (count, flops, size) in found.items() if flops > MUCH_FLOPS or size > MUCH_BYTES}
    huge = {name: count for name, (count, flops, size) in found.items() if flops > 1e8 or size > 5e6}
    small = [count for count, _, size in found.values() if size < FEW_BYTES]
    assert len(large) >= 15 and {name: count for name, count in large.items() if count < fewest} == {}
    assert len(huge) >= 7 and {name: count for name, count in huge.items() if count < 0.9 * threads} == {}
    assert len(small) >= 2 and set(small) == {1}


def first_seed(problem, threads, chip):
    cpu = Cpu((), "znver4", "x86_64", frozenset({"avx512f"}), 64, chip, threads)
    (match,) = find_matches(parse(problem.scenario().program.source))
    return Product(cpu, replace(match, constant_weights=True), Packed).seeds()[0]


@pytest.mark.fast
def test_threads_share_the_memory_and_pay_for_their_barrier():
    chip = named_chip("znver4")
    streaming, dense, small = Matmul(m=1, n=4096, k=4096), Matmul(m=2048, n=1024, k=512), Matmul(m=32, n=64, k=64)

    def gain(problem, threads, chip=chip):
        return first_seed(problem, 1, chip)[0] / first_seed(problem, threads, chip)[0]

    assert gain(streaming, 8) < 3 < 7 < gain(dense, 8)
    assert gain(streaming, 16) > 1.8 * gain(streaming, 8), "a second cluster has a way to memory of its own"
    assert gain(streaming, 8, replace(chip, memory_rate=100)) > 7
    assert gain(small, 16, replace(chip, barrier_cycles=10**5)) == 1 < gain(small, 16, replace(chip, barrier_cycles=0))


@pytest.mark.fast
def test_a_named_family_has_its_own_caches_and_the_host_has_the_systems(monkeypatch):
    monkeypatch.setattr("tilegauge.targets.cpu.target.named_chip", named_chip)  # undoes `same_caches`

    def chip_of(arch):
        return detect_cpu(Settings(arch=arch, threads=2), Host(machine, {}))[1].chip

    machine = replace(this_machine(), l1_bytes=40 << 10, l2_bytes=3 << 20, l3_bytes=5 << 20)
    assert {(one.l1_bytes, one.l2_bytes, one.l3_bytes) for one in map(chip_of, (None, "x86-64-v3"))} == {
        (40 << 10, 3 << 20, 5 << 20)
    }
    assert (chip_of("znver3").l2_bytes, chip_of("sapphirerapids").l2_bytes) == (512 << 10, 2 << 20)


WINDOWS = """g (float[1,40,{h},{w}] x, float[1,20,{n}] sound, float[2,20,{n}] sounds) => (
        float[1,40,?,?] a, float[1,80,?,?] b, float[1,20,?,?] c, float[1,40,?,?] d,
        float[1,40,1,1] e, float[1,24,?] f, float[2,24,?] t) {{
    fours = Conv<pads=[1,1,1,1], group=10>(x, of_fours, bias)  a = Add(fours, x)
    b = Conv<pads=[0,3,0,3], strides=[1,2], dilations=[1,2], group=40>(x, doubling)
    c = Conv<group=20>(x, halving)
    d = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)
    e = GlobalMaxPool(x)
    bent = LeakyRelu(sound)  f = Conv<pads=[9,2], dilations=[2]>(bent, long)
    t = ConvTranspose<strides=[4], pads=[2,2]>(sounds, spreading)
}}"""
FILTERS = {"of_fours": normal(40, 4, 3, 3), "bias": normal(40), "doubling": normal(80, 1, 1, 4)}
FILTERS |= {"halving": normal(20, 2, 2, 2), "long": normal(24, 20, 7), "spreading": normal(20, 24, 8)}


@pytest.mark.parametrize("is_open", [False, True])
def test_windows_are_right_where_workgroups_share_rows_and_channels(is_open, monkeypatch):
    """With workgroups and barriers free, even so little work is cut into as many pieces as can be."""
    monkeypatch.setattr("tilegauge.targets.cpu.sharing._WORKGROUP_CYCLES", 0)
    monkeypatch.setattr("tilegauge.targets.cpu.target.named_chip", lambda name: replace(USUAL_CHIP, barrier_cycles=0))
    sizes = {"h": 3, "w": 27, "n": 50}
    path = save_onnx(WINDOWS.format(**({name: name for name in sizes} if is_open else sizes)), **FILTERS)
    with open_session(Settings(threads=16, arch="haswell")) as session:
        dims = {name: [size, size + 2] for name, size in sizes.items() if is_open}
        space = session.space(session.scenario(Mlir(path, dims=dims)))
        plan = space.seeds()[0]
        binary = session.compile(space.build(plan))
    grouped = [config for name, config in plan.choices if len(space.rewrites[name].match.loops.parallel) == 5]
    assert [config.form for config in grouped] == ["stencil"] * 3 and not space.not_in_force(plan, binary)
    for h, w, n in [(3, 27, 50), (2, 2, 2), (9, 40, 333)] if is_open else [sizes.values()]:
        inputs = [normal(1, 40, h, w), normal(1, 20, n), normal(2, 20, n)]
        for ours, theirs in zip(outputs(binary.path, inputs), onnx_answers(path, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)

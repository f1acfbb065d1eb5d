"""Every rewrite that the CPU offers for a kernel compiles, and gives the right answer."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegauge
from tilegauge import Conv2d, Matmul
from tilegauge.causes.module_code import read_code
from tilegauge.compiler.build import Failure
from tilegauge.core.settings import Settings
from tilegauge.frontends.ops.product import RESULT_DTYPES
from tilegauge.targets.cpu.chips import USUAL_CHIP, named_chip
from tilegauge.targets.cpu.space import CpuSpace
from tilegauge.targets.cpu.target import Cpu
from tilegauge.tuning.session import open_session

AVX2 = Cpu((), "haswell", "x86_64", frozenset({"avx2"}), 32, USUAL_CHIP, 4)
AVX512 = replace(AVX2, features=frozenset({"avx2", "avx512f"}), vector_bytes=64, chip=named_chip("znver4"))
NEON = replace(AVX2, triple="aarch64", features=frozenset({"neon"}), vector_bytes=16)


def one_of_each(space):
    """The first seed of each rewrite, and the likeliest once more with each optional part of its schedule."""
    firsts = list({(config.layout, config.along): config for config in reversed(space.seeds())}.values())
    nearby = space.neighbours(space.seeds()[0])
    options = [next((near for near in nearby if getattr(near, knob)), None) for knob in ("cache_depth", "prefetch")]
    return [*firsts, *filter(None, options)]


def failures(session, problem, configs):
    scenario = session.scenario(problem)
    space, verifier = session.space(scenario), session.executor.verifier(scenario)
    builds = {config: space.build(config) for config in configs}
    compiled = session.compiler.compile(list(builds.values()), 120)
    verdicts = {str(config): verifier.judge(build, compiled[build], 60) for config, build in builds.items()}
    return {name: verdict.reason for name, verdict in verdicts.items() if verdict.status != "ok"}


@pytest.mark.parametrize(
    ("problem", "layouts"),
    [
        (Matmul(m=37, n=50, k=300, epilogue="bias+gelu"), "plain packed"),
        (Matmul(m=36, n=128, k=600, batch=2, trans_a=1, epilogue="relu+bias"), "plain packed"),
        (Matmul(m=29, n=70, k=4099, trans_b=1, epilogue="bias+gelu"), "packed"),
        (Matmul(m=70, n=1, k=333, epilogue="bias"), "dot"),
        (Matmul(m=50, n=2, k=40, trans_a=1), "plain packed"),
        (Matmul(m=3, n=100, k=512, trans_b=1, dtype="f16", epilogue="relu"), "dot packed"),
        (Conv2d(in_h=6, in_c=5, out_c=40, kernel_h=3, pad_h=1, dtype="f16"), "plain packed"),
        (Matmul(m=4, n=24, k=4096, dtype="bf16"), "plain split_k packed"),
        (Matmul(m=1, n=1, k=100, dtype="i32"), "dot"),
        (Matmul(m=20, n=33, k=1, dtype="i8"), "plain"),
        (Conv2d(in_h=13, in_c=21, out_c=20, kernel_h=3, pad_h=1, epilogue="bias+relu"), "plain packed winograd"),
        (Conv2d(batch=2, in_h=13, in_c=8, out_c=32, kernel_h=3, pad_h=1, stride_h=2, dtype="i8"), "plain packed"),
        (
            Conv2d(
                in_h=18, in_c=6, out_c=8, kernel_h=3, pad_h=2, dilation_h=2, groups=2, layout="nchw", epilogue="bias"
            ),
            "packed",
        ),
        (Conv2d(in_h=14, in_c=24, out_c=24, groups=24, kernel_h=3, pad_h=1, dtype="f16"), "stencil"),
        (Conv2d(in_h=14, in_c=24, out_c=24, groups=24, kernel_h=3, pad_h=1, stride_h=2, layout="nchw"), "stencil"),
        (Conv2d(in_h=4, in_c=4, out_c=8, groups=4, kernel_h=3, stride_h=2), "packed"),
        (Conv2d(in_h=7, in_c=16, out_c=16, kernel_h=1, stride_h=2, pad_h=3, dtype="bf16", result_dtype="f32"), "plain"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_rewrite_verifies(session, monkeypatch, problem, layouts):
    monkeypatch.setattr("tilegauge.targets.cpu.space._HOPELESS", 1e9)  # which are hopeless depends on the CPU
    configs = one_of_each(session.space(problem.scenario()))
    assert set(layouts.split()) <= {config.layout for config in configs}
    assert failures(session, problem, configs) == {}


@pytest.mark.fast
def test_every_type_and_epilogue_verifies_by_default():
    problems = []
    for dtype, results in RESULT_DTYPES.items():
        for result in results:
            shared = {"dtype": dtype, "result_dtype": result}
            problems.append(Matmul(m=9, n=20, k=700, epilogue="bias+relu", **shared))
            last = "bias" if dtype[0] in "iu" else "bias+gelu"
            problems.append(Conv2d(in_h=6, in_c=8, out_c=8, kernel_h=3, pad_h=1, epilogue=last, **shared))
    assert {row["name"]: row["reason"] for row in tilegauge.bench(problems).results if row["status"] != "ok"} == {}


@pytest.mark.parametrize(
    "options",
    [{"arch": "znver4"}, {"arch": "cortex-a76", "compile_flags": ["--iree-llvmcpu-target-triple=aarch64-linux-gnu"]}],
    ids=["avx512", "neon"],
)
def test_seeds_compile_for_other_cpus(options):
    triple = [] if "compile_flags" in options else ["--iree-llvmcpu-target-triple=x86_64-linux-gnu"]
    with open_session(Settings(**{"compile_flags": triple, **options}), runs=False) as session:
        problems = Matmul(m=96, n=100, k=256), Conv2d(in_h=14, in_c=16, out_c=64, kernel_h=3, pad_h=1)
        spaces = [session.space(problem.scenario()) for problem in problems]
        compiled = session.compiler.compile(
            [space.build(config) for space in spaces for config in space.seeds()[:3]], 120
        )
    assert [outcome for outcome in compiled.values() if isinstance(outcome, Failure)] == []


@pytest.mark.parametrize("arch", ["znver4", "x86-64-v3"])
def test_a_costly_epilogue_spills_no_sums(arch):
    flags = ["--iree-llvmcpu-target-triple=x86_64-linux-gnu"]
    with open_session(Settings(arch=arch, threads=2, compile_flags=flags), runs=False) as session:
        space = session.space(Matmul(m=99, n=384, k=768, epilogue="bias+gelu").scenario())
        builds = [replace(space.build(config), alone=True) for config in space.seeds() if config.form == "packed"]
        binaries = session.compiler.compile(builds, 120).values()
        loops = [loop for binary in binaries for code in read_code(binary.path).values() for loop in code.loops]
    inner = [loop.instructions for loop in loops if loop.is_innermost]
    products = [loop for loop in inner if any("fmadd" in one.text for one in loop)]
    products = [loop for loop in products if not any(one.work == "division" for one in loop)]
    spills = [
        one.text for loop in products for one in loop if one.access and one.access.on_stack and one.width_bytes > 8
    ]
    assert products and not spills


@pytest.mark.parametrize(("cpu", "lanes"), [(AVX2, 8), (AVX512, 16), (NEON, 4)])
def test_the_first_seed_fills_the_registers(cpu, lanes):
    first = CpuSpace(cpu, Matmul(m=840, n=1024, k=512).scenario().program).seeds()[0]
    accumulators = first.vector_rows * first.vector_columns // lanes
    assert first.vector_columns % lanes == 0 and 0.6 * cpu.registers <= accumulators < cpu.registers
    assert first.vector_columns * (first.cache_depth or 512) * 4 <= cpu.l2_bytes / 2, "a panel stays in the cache"


sizes = st.one_of(st.integers(1, 9), st.integers(1, 3000))
small = st.integers(1, 3)
matmuls = st.builds(Matmul, m=sizes, n=sizes, k=sizes, batch=small, trans_a=st.booleans(), trans_b=st.booleans())


@st.composite
def convolutions(draw):
    groups, kernel, dilation = draw(st.sampled_from([1, 1, 2, 32])), (draw(small), draw(small)), draw(small)
    return Conv2d(
        batch=draw(small),
        in_h=dilation * (kernel[0] - 1) + draw(st.integers(1, 40)),
        in_w=dilation * (kernel[1] - 1) + draw(st.integers(1, 40)),
        in_c=groups * draw(st.integers(1, 40)),
        out_c=groups * draw(st.integers(1, 40)),
        groups=groups,
        kernel_h=kernel[0],
        kernel_w=kernel[1],
        stride_h=draw(small),
        pad_h=draw(small) - 1,
        dilation_h=dilation,
        layout=draw(st.sampled_from(["nhwc", "nchw"])),
    )


@settings(max_examples=60)
@given(st.one_of(matmuls, convolutions()), st.sampled_from([AVX2, AVX512, NEON]))
@pytest.mark.fast
def test_any_problem_has_a_sound_space(problem, cpu):
    program = problem.scenario().program
    assert program.loops.simplified().flops == program.flops
    space = CpuSpace(cpu, program)
    for seed in space.seeds()[:4]:
        for config in (seed, *space.neighbours(seed)[:3]):
            assert space.restore(config.knobs()) == config
            assert config.workgroup_rows >= 1 and config.workgroup_columns >= 1 and config.unroll >= 1
        assert "flow.dispatch" in space.build(seed).source
    assert space.seeds()

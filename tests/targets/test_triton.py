"""Triton's kernels without a card: their logic in its interpreter, and their PTX through IREE and ptxas."""

import random
import re
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx
from targets.interpreter import interpreted, interpreter
from tuning.test_edge_values import attention_answer, attention_source, masked_rows

import tilegauge
from tilegauge import Attention, Conv1d, Conv2d, Matmul, Mlir
from tilegauge.compiler.build import Binary
from tilegauge.compiler.gpu_code import assembled
from tilegauge.compiler.recipe import write_recipe
from tilegauge.core.settings import Settings
from tilegauge.ir.types import F32, TensorType
from tilegauge.ir.writing.emit import Function
from tilegauge.ir.writing.external import HALF_SIZE, KERNEL_FUNCTION, TritonKernel
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.usefixtures("triton")
REQUANTIZED = {"dtype": "u8", "epilogue": "bias+relu+requantize", "zero_point": 7, "result_zero_point": 3}
PROBLEMS = [
    Matmul(m=128, n=128, k=128, dtype="f16"),
    Matmul(m=67, n=50, k=301, trans_b=1, epilogue="bias+gelu"),
    Matmul(batch=3, m=65, n=40, k=96, trans_a=1, dtype="bf16", epilogue="bias+relu"),
    Matmul(m=70, n=64, k=130, dtype="i8"),
    Matmul(m=1, n=33, k=600, dtype="f16", result_dtype="f32"),
    Matmul(m=66, n=24, k=40, weight_zero_point=-3, **REQUANTIZED),
    Conv2d(batch=2, in_h=9, in_c=16, out_c=24, kernel_h=3, pad_h=1, dtype="f16", epilogue="bias+relu"),
    Conv2d(in_h=17, in_c=10, out_c=16, kernel_h=3, stride_h=2, pad_h=2, dilation_h=2, layout="nchw"),
    Conv2d(in_h=9, in_c=12, out_c=32, groups=2, kernel_h=3, pad_h=1, weight_zero_point=2, **REQUANTIZED),
    Conv1d(in_w=70, in_c=8, out_c=16, kernel_w=5, dtype="bf16", result_dtype="f32"),
    Attention(heads=2, seq=70, head_dim=64, dtype="f16"),
    Attention(heads=4, kv_heads=2, seq=33, kv_seq=45, head_dim=24, causal=1),
]
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)


def cuda(arch="sm_90", **options):
    return open_session(Settings(target="cuda", arch=arch, **options), runs=False)


def sampled(triton, count):
    """The first seed, and then others that lie a few steps from any seed."""
    rng, configs = random.Random(0), {triton.seeds()[0]: None}
    while len(configs) < count:
        config = rng.choice(triton.seeds())
        for _ in range(3):
            config = rng.choice(triton.neighbours(config))
        configs[config] = None
    return list(configs)


def mismatch(problem, space, config, **options):
    match, found = space.triton.match, []
    for case in problem.scenario().cases():
        numbers = range(len(case.inputs)) if None in match.argument_numbers else match.argument_numbers
        result = interpreted(space.triton, config, [case.inputs[number] for number in numbers], **options)
        found.append(describe_mismatch([result.reshape(case.expected[0].values.shape)], case.expected))
    return next(filter(None, found), None)


def assert_right_when_interpreted(session, part, config):
    """Holds a rewrite to stock IREE on the CPU of the session."""
    scenario = exact_scenario(part.match)
    verifier, stock = session.executor.verifier(scenario), replace(part.alone(None), flags=session.target.flags)
    assert verifier.judge(stock, session.compiler.compile([stock], 120)[stock], 120, is_default=True).binary
    numbers = {tuple(one.shape for one in part.match.in_case(n).arguments): n for n in range(6)}
    outputs = [[interpreted(part, config, case.inputs, case=numbers[case.shapes])] for case in verifier.cases]
    check = verifier.answers.check(scenario, verifier.cases, outputs)
    assert (check.status, check.reason) == ("ok", ""), part.match


@each_problem
def test_the_logic_is_exact_in_the_interpreter(problem, torch):
    with cuda() as session:
        space = session.space(problem.scenario())
    for config in sampled(space.triton, 3):
        assert mismatch(problem, space, config) is None, config


def test_attention_tells_a_hidden_row_from_a_nan(torch):
    with cuda() as session:
        space = session.space(session.scenario(Mlir(attention_source("f32", "f32"))))
    (kernel,) = space.rewrites.values()
    q, k, v, added = masked_rows()
    ours = interpreted(kernel, kernel.seeds()[0], [q, k, added, v])
    np.testing.assert_allclose(ours, attention_answer(q, k, v, added), atol=1e-5)


def test_slices_and_groups_of_tiles_are_exact_too(torch):
    problem = Matmul(m=150, n=130, k=20, epilogue="bias")
    config = GpuConfig("triton", tile_m=16, tile_n=16, tile_k=16, slices=2, warps=2, stages=2)
    with cuda() as session:
        assert mismatch(problem, session.space(problem.scenario()), config) is None


@pytest.mark.parametrize(
    ("number", "old", "new"),
    [(1, "range(0, 301,", "range(0, 288,"), (6, ">= 0)", ">= 1)"), (8, "- 128", "- 127"), (11, "* decay", "* 1.0")],
)
def test_the_interpreter_shows_a_planted_fault(number, old, new, torch):
    with cuda() as session:
        space = session.space(PROBLEMS[number].scenario())
    config = replace(space.triton.seeds()[0], tile_n=16, slices=0)
    assert "wrong" in mismatch(PROBLEMS[number], space, config, edit=lambda source: source.replace(old, new))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_kernel_builds_with_iree_and_assembles(arch, ptxas):
    with cuda(arch) as session:
        spaces = [session.space(problem.scenario()) for problem in PROBLEMS]
        chosen = [(space, sampled(space.triton, 2)[number % 2]) for number, space in enumerate(spaces)]
        builds = [replace(space.build(config), launches=1, overhead_launches=0) for space, config in chosen]
        compiled = session.compiler.compile(builds, 300)
    for problem, (_, config), build in zip(PROBLEMS, chosen, builds, strict=True):
        binary = compiled[build]
        assert isinstance(binary, Binary), (problem.name, config, binary)
        kernels, reason = assembled(binary)
        (kernel,) = (one for one in kernels if re.search("triton_(matmul|conv|attention)", one.name))
        assert not reason and kernel.registers and kernel.workgroup_threads == 32 * config.warps
        assert bool(kernel.matrix_instructions) == (problem.dtype != "f32"), (problem.name, config)
    assert len({binary.fingerprint for binary in compiled.values()}) == len(builds)


@pytest.mark.parametrize(
    ("arch", "dtype", "words"),
    [
        ("sm_80", "f16", [".target sm_80", "mma.sync.aligned.m16n8k16", "cp.async"]),
        ("h100", "f16", [".target sm_90a", "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16", "cp.async"]),
        ("sm_90", "f32", ["fma.rn.f32", "cp.async"]),
    ],
)
@pytest.mark.fast
def test_stock_iree_builds_a_recipe_with_the_cards_own_instructions(arch, dtype, words, stock_tools):
    with cuda(arch) as session:
        space = session.space(Matmul(m=4096, n=4096, k=1024, dtype=dtype).scenario())
        build = replace(space.build(space.seeds()[0]), launches=1)
        arguments = write_recipe(session.compiler.triton.linked([build], 120)[build], Path("recipe"))
    subprocess.run(["iree-compile", *arguments], cwd="recipe", env=stock_tools, check=True)
    module = Path("recipe/tuned.vmfb").read_bytes().decode(errors="replace")
    assert all(word in module for word in words) and "tf32" not in module
    # IREE passes the two operands and the result, and nothing else.
    assert re.search(r"\.entry \w+\((.*?)\)", module, re.DOTALL)[1].count(".param") == 3


def test_a_kernel_that_triton_refuses_or_the_card_cannot_hold_fails_alone():
    with cuda("sm_86") as session:
        space = session.space(Matmul(m=256, n=256, k=256, dtype="f16").scenario())
        seed = space.seeds()[0]
        configs = [replace(seed, tile_k=24), replace(seed, tile_m=128, tile_n=128, tile_k=128, stages=5), seed]
        odd, large, good = map(session.compiler.compile(builds := list(map(space.build, configs)), 120).get, builds)
    assert odd.reason.startswith("Triton: ") and "power of 2" in odd.reason
    assert "shared memory, and sm_86 has 101376" in large.reason
    assert (good.launches, good.overhead_binary.launches) == (100, 1)


def test_irees_own_code_stays_in_the_race_and_can_have_it_alone(cli):
    Path("own.mlir").write_text(PROBLEMS[0].scenario().program.source)
    line = "bench own.mlir --target cuda --arch sm_90 --compile-only --configs 3 --format json"
    rows = cli(line).rows
    assert [(row["knobs"]["form"], row["status"]) for row in rows] == [
        (f, "compiled") for f in ("default", "triton", "mma")
    ]
    assert "triton" not in {row["knobs"]["form"] for row in cli(f"{line} --no-triton").rows}


def test_the_old_tools_stages_are_tritons(cli):
    chosen = "--dispatches=matmul_256x512x128_f32t*128x128_32x"
    outcome = cli(f"dispatch-profiler compile {chosen} --verbose")
    three, four = map(int, re.findall(r"shared_bytes=(\d+)", outcome.out))
    assert outcome.status == 0 and "stages" not in outcome.err and four - three == 2 * 128 * 32 * 4
    assert "no effect" in cli(f"dispatch-profiler generate {chosen} --no-triton").err


def test_a_problem_too_large_for_triton_gets_irees_own_tiles(cli):
    sizes = "--op-kind=matmul --problem-m=65536 --problem-n=65536 --problem-k=64"
    outcome = cli(f"dispatch-profiler generate {sizes} --dispatches=65536x*f16t*128x128_32x5")
    assert outcome.status == 0 and "128x128_32x5" in outcome.out and "no effect" in outcome.err


BLOCK = """
block (float[2,length,32] x, float[2,1,1,length] mask, float[1,8,6,6] image)
    => (float[2,length,32] y, float[1,16,6,6] z) {
    heads = Constant <value = int64[4] {0, 0, 2, 16}> ()
    flat = Constant <value = int64[3] {0, 0, 32}> ()
    projected = MatMul (x, w)
    split = Reshape (projected, heads)
    q = Transpose <perm = [0, 2, 1, 3]> (split)
    k = Transpose <perm = [0, 2, 3, 1]> (split)
    scores = MatMul (q, k)
    masked = Add (scores, mask)
    weights = Softmax <axis = -1> (masked)
    mixed = MatMul (weights, q)
    back = Transpose <perm = [0, 2, 1, 3]> (mixed)
    joined = Reshape (back, flat)
    dense = MatMul (joined, w)
    squashed = Tanh (dense)
    y = Add (squashed, x)
    features = Conv <pads = [1, 1, 1, 1]> (image, filters, bias)
    z = Sigmoid (features)
}
"""


HALF_ATTENTION = """g (float16[2,40,32] q, float16[2,32,40] k, float16[2,40,32] v) => (float16[2,40,32] y) {
    scores = MatMul(q, k)  scaled = Mul(scores, scale)  weights = Softmax<axis=-1>(scaled)  y = MatMul(weights, v)
}"""


def test_attention_that_is_written_out_in_halves_is_one_kernel(torch):
    path = save_onnx(HALF_ATTENTION, scale=np.float16(0.125))
    part = only_part(path)
    with open_session(Settings()) as session:
        assert_right_when_interpreted(session, part, part.seeds()[0])
    (row,) = tilegauge.build(path, output="out").results
    assert (row["status"], [one["op"].split()[0] for one in row["rewrites"]]) == ("ok", ["attention"])


def test_a_folder_for_hopper_says_so_and_stays_one_when_it_is_built_again():
    save_onnx("g (float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    tilegauge.build("model.onnx", target="cuda", arch="sm_90", output="first")
    (row,) = tilegauge.build("first/model", output="second").results
    assert row["config"] == "the folder's own" and '"arch": "sm_90"' in Path("second/model/manifest.json").read_text()


def only_part(path, **options):
    with cuda() as session:
        (part,) = session.space(session.scenario(Mlir(path, **options))).rewrites.values()
    return part


@pytest.mark.parametrize(("rows", "depth"), [(2**25 + 5, 64), (2**32 + 5, 16)])
def test_an_open_size_may_take_a_tensor_past_32_bits(rows, depth, torch):
    """Only the last program runs, on files that hold nothing but the last rows."""
    import torch

    weights = np.arange(depth * 16, dtype=np.float16).reshape(depth, 16) % 5
    text = f"g (float16[rows,{depth}] x) => (float16[rows,16] y) {{ y = MatMul(x, w) }}"
    part = only_part(save_onnx(text, w=weights), dims={"rows": [9, 40]})
    (kernel,) = part.alone(config := part.seeds()[0]).triton_kernels
    x, y = (np.memmap(name, np.float16, "w+", shape=(rows, width)) for name, width in (("x", depth), ("y", 16)))
    x[-5:] = np.arange(5 * depth).reshape(5, depth) % 3
    last = f"(tl.program_id(0) + {(rows - 1) // config.tile_m})"
    Path("kernel.py").write_text(kernel.source.replace("tl.program_id(0)", last))
    interpreter()
    runpy.run_path("kernel.py")[KERNEL_FUNCTION][(1,)](
        *map(torch.from_numpy, (x, weights, y)), *divmod(rows, HALF_SIZE)
    )
    np.testing.assert_array_equal(y[-5:], x[-5:] @ weights)


def delivered(path, *flags, **options):
    """Returns a model's first plan, as the kernels of its rewrites, and as IREE prints it under the flags."""
    with cuda() as session:
        space = session.space(session.scenario(Mlir(path, **options)))
        build = space.build(space.seeds()[0])
        arguments = write_recipe(session.compiler.triton.linked([build], 120)[build], Path("recipe"))
        command = [session.compiler.toolchain.compiler, *arguments[:-1], "-", *flags]
    return build.triton_kernels, subprocess.check_output(command, cwd="recipe", text=True)


# IREE would write the product 12 bytes into the result, and reads its left operand where that lies.
BETWEEN = """func.func @main(%head: tensor<3xf32>, %x: tensor<2x15x3xf32>, %w: tensor<3x32xf32>) -> tensor<483xf32> {
  %e = linalg.softmax dimension(0) ins(%x : tensor<2x15x3xf32>) outs(%x : tensor<2x15x3xf32>) -> tensor<2x15x3xf32>
  %rows = tensor.extract_slice %e[SLICE, 0, 0] [1, 15, 3] [1, 1, 1] : tensor<2x15x3xf32> to tensor<15x3xf32>
  %zero = arith.constant 0.0 : f32
  %room = tensor.empty() : tensor<15x32xf32>
  %sums = linalg.fill ins(%zero : f32) outs(%room : tensor<15x32xf32>) -> tensor<15x32xf32>
  %y = linalg.matmul ins(%rows, %w : tensor<15x3xf32>, tensor<3x32xf32>) outs(%sums : tensor<15x32xf32>)
      -> tensor<15x32xf32>
  %flat = tensor.collapse_shape %y [[0, 1]] : tensor<15x32xf32> into tensor<480xf32>
  %joined = tensor.concat dim(0) %head, %flat : (tensor<3xf32>, tensor<480xf32>) -> tensor<483xf32>
  return %joined : tensor<483xf32>
}"""


@pytest.mark.parametrize(("slice", "misaligned"), [("0", []), ("1", [0])])
def test_a_pointer_is_promised_to_be_aligned_only_where_it_is(slice, misaligned):
    (path := Path("between.mlir")).write_text(BETWEEN.replace("SLICE", slice))
    (kernel,), stream = delivered(path, "--compile-to=stream")
    (call,) = re.findall(r"stream.cmd.dispatch @\w+triton.*?{\n(.*?)\n *}", stream, re.DOTALL)
    offsets = list(map(int, re.findall(r"\[%c(\d+)\w* for", call)))
    assert len(offsets) == 3 and [at for at in range(3) if offsets[at] % 16] == misaligned
    assert kernel.options["alignments"] == [(at, 16) for at in range(3) if at not in misaligned]


@pytest.mark.parametrize(
    ("arch", "version"), [("sm_86", "8.0"), ("sm_100", "8.6"), ("sm_103", "8.8"), ("sm_120", "8.7"), ("sm_121", "8.8")]
)
def test_the_ptx_is_the_oldest_that_the_card_can_have(arch, version, ptxas):
    with cuda(arch) as session:
        space = session.space(Matmul(m=128, n=128, k=128, dtype="f16").scenario())
        binary = session.compile(replace(space.build(space.seeds()[0]), launches=1, overhead_launches=0))
    assert re.findall(rb"\.version (\S+)", binary.path.read_bytes()) == [version.encode()]
    assert assembled(binary)[1] == ""


@pytest.mark.parametrize(("addends", "bindings"), [(13, [16]), (14, [])])
def test_a_kernel_has_no_more_bindings_than_the_driver_loads(addends, bindings):
    inputs = "".join(f", float[16,32] a{at}" for at in range(addends))
    sums = "".join(f" s{at + 1} = Add(s{at}, a{at})" for at in range(addends))
    text = f"g (float[16,32] x{inputs}) => (float[16,32] s{addends}) {{ s0 = MatMul(x, w) {sums} }}"
    with cuda() as session:
        space = session.space(session.scenario(Mlir(save_onnx(text, w=normal(32, 32)))))
    kernels = [kernel for plan in space.seeds()[:1] for kernel in space.build(plan).triton_kernels]
    assert [len(kernel.pointers) for kernel in kernels] == bindings


@pytest.mark.fast
@pytest.mark.parametrize(("programs", "grid"), [(0, [0, 0, 0]), (3, [3, 1, 1])])
def test_no_programs_make_the_one_grid_that_the_driver_skips(programs, grid):
    fn, type = Function([TensorType((4,), F32)]), TensorType((4,), F32)
    kernel = TritonKernel("", ("*fp32",) * 2, (), 80, 4, 1, 0)
    source = fn.text(fn.launch("copy", kernel, programs, fn.arguments, type, 0))
    with cuda("sm_80") as session:
        command = [session.compiler.toolchain.compiler, "-", *session.target.flags, "--compile-to=hal"]
    hal = subprocess.check_output(command, input=fn.triton_kernels[0].filled_in(source, "", 0), text=True)
    assert list(map(int, re.findall(r"%c(\d+)", re.search(r"workgroups\(\[(.*?)\]", hal)[1]))) == grid


def test_the_sums_of_slices_stay_within_32_bits():
    config = GpuConfig("triton", tile_m=64, tile_n=64, tile_k=32, slices=2, warps=4, stages=2)
    with cuda() as session:
        triton = session.space(Matmul(m=2**15, n=2**15, k=256, dtype="f16").scenario()).triton
    assert "32-bit" in triton.kernels[""].misfit(config) and not triton.kernels[""].misfit(replace(config, slices=0))


def test_a_models_rewrites_take_effect_and_are_exact_at_any_length(torch, cli):
    path = save_onnx(BLOCK, w=normal(32, 32) / 8, filters=normal(16, 8, 3, 3), bias=normal(16))
    with cuda() as session:
        space = session.space(session.scenario(Mlir(path, dims={"length": [9, 40]})))
        (binary,) = session.compiler.compile(
            [replace(space.build(plan := space.seeds()[0]), delivery=True)], 300
        ).values()
        assert cli("check --format json", binary.folder).rows[0].items() >= {"status": "compiled", "rules": 4}.items()
    assert isinstance(binary, Binary) and not space.not_in_force(plan, binary), binary
    assert {part.match.op for part in space.rewrites.values()} > {"attention", "linalg.conv_2d_nchw_fchw"}
    assert len(space.rewrites) == 4 and space.restore(plan.knobs()) == plan
    origins = binary.origins(None, None)
    assert [one.flops for name, one in origins.items() if "triton_conv" in name] == [2 * 36 * 16 * 72]
    (alone,) = (one for one in binary.benchmarks if "triton_conv" in one.name)
    assert alone.calls == 1 and alone.binary

    with open_session(Settings()) as session:
        for name, config in plan.choices:
            assert_right_when_interpreted(session, space.rewrites[name], config)

"""What can be shown without a GPU: that each configuration is in the code that comes out."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import tilegauge
from tilegauge import Conv2d, Matmul
from tilegauge.compiler.build import Failure
from tilegauge.compiler.gpu_code import assembled
from tilegauge.compiler.spec import SPEC_FLAG
from tilegauge.core.settings import Settings
from tilegauge.targets.gpu.archs import for_device
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.tuning.session import open_session

pytestmark = [pytest.mark.fast, pytest.mark.usefixtures("without_triton")]
MIXED = {"dtype": "f16", "result_dtype": "f32"}
MATMUL = Matmul(m=128, n=128, k=512, **MIXED)
CONV = Conv2d(in_h=14, in_c=32, out_c=64, kernel_h=3, pad_h=1, epilogue="bias+relu", **MIXED)
INSTRUCTIONS = {"cuda": "NV_MMA_SYNC_F32_16x8x16_F16", "rocm": "MFMA_F32_16x16x16_F16"}


def config(form, tile, part, target="cuda", **more):
    sizes = dict(zip(("tile_m", "tile_n", "tile_k", "part_m", "part_n"), (*tile, *part), strict=True))
    return GpuConfig(form, instruction=INSTRUCTIONS[target] * (form == "mma"), **sizes, **more)


def gpu_session(target, **options):
    return open_session(
        Settings(target=target, **{"arch": {"cuda": "sm_80", "rocm": "gfx942"}[target], **options}), False
    )


@pytest.mark.parametrize("target", ["cuda", "rocm"])
def test_each_form_shows_in_the_generated_code(target):
    # A problem, a configuration, and then: subgroups or threads, shared bytes, kernels.
    cases = [
        (MATMUL, config("mma", (64, 64, 32), (32, 32), target), 4, 8960, 1),
        (MATMUL, config("mma", (32, 64, 16), (16, 64), target, slices=4), 2, 3456, 2),
        (MATMUL, config("shared", (32, 64, 16), (4, 4)), 128, 3456, 1),
        (MATMUL, config("simt", (16, 32, 4), (2, 4)), 64, 0, 1),
        (Matmul(batch=3, m=50, n=70, k=90, **MIXED), config("mma", (32, 32, 32), (16, 32), target), 2, 4608, 1),
        (CONV, config("mma", (32, 64, 32), (32, 16), target, windows="igemm"), 4, 6656, 2),
        (CONV, config("mma", (32, 64, 32), (32, 16), target, windows="im2col", slices=3), 4, 6656, 4),
    ]
    with gpu_session(target) as session:
        spaces = [GpuSpace(session.target, problem.scenario().program) for problem, *_ in cases]
        assert not any(space.tiling(case[1]).misfit() for space, case in zip(spaces, cases, strict=True))
        builds = [space.build(case[1]) for space, case in zip(spaces, cases, strict=True)]
        compiled = session.compiler.compile(builds, 120)
    for build, (_, chosen, parts, shared_bytes, kernels) in zip(builds, cases, strict=True):
        binary = compiled[build]
        (product,) = (kernel for kernel in binary.kernels if re.search("matmul|conv", kernel.name))
        threads = parts * ({"cuda": 32, "rocm": 64}[target] if chosen.instruction else 1)
        assert (product.workgroup_threads, product.shared_bytes, len(binary.kernels)) == (
            threads,
            shared_bytes,
            kernels,
        )
        step = chosen.part_m * chosen.part_n * chosen.tile_k // (16 * 16 * {"cuda": 8, "rocm": 16}[target])
        if not chosen.instruction:
            assert product.matrix_instructions == 0
        elif target == "cuda":
            assert product.matrix_instructions == step
        else:
            # LLVM unrolls some of the loop around the step.
            assert product.matrix_instructions >= step and product.matrix_instructions % step == 0
            assert product.registers > 0 and product.spill_bytes == 0
    assert len({binary.fingerprint for binary in compiled.values()}) == len(cases)


def test_a_configuration_that_iree_ignores_is_a_failure(own_cache, monkeypatch):
    """On CUDA, IREE takes the usual flag for a tuning spec, and does nothing with it."""
    monkeypatch.setattr("tilegauge.compiler.batch.spec_flag", lambda flags: SPEC_FLAG)
    with gpu_session("cuda") as session:
        build = session.space(MATMUL.scenario()).build(config("simt", (16, 32, 4), (2, 4)))
        (outcome,) = session.compiler.compile([build], 120).values()
    assert outcome == Failure("compile_failed", "IREE dropped the configuration, and used its own")


def test_the_space_is_pruned_by_the_cards_limits():
    with gpu_session("cuda") as session, gpu_session("cuda", arch="sm_75") as turing:
        program = Matmul(m=1024, n=1024, k=1024, dtype="f16").scenario().program
        space, older = GpuSpace(session.target, program), GpuSpace(turing.target, program)
    assert "2048 threads" in space.tiling(config("mma", (128, 128, 32), (16, 16))).misfit()
    assert "shared memory" in space.tiling(config("mma", (256, 256, 256), (64, 64))).misfit()
    assert "whole 16x8x16" in space.tiling(config("mma", (64, 64, 8), (32, 32))).misfit()
    assert "whole subgroups" in space.tiling(config("simt", (8, 8, 4), (4, 4))).misfit()
    near = [other for seed in space.seeds() for other in space.neighbours(seed)]
    assert {"mma", "mma+split_k", "shared", "simt"} <= {other.layout for other in near}
    assert not any(space.tiling(other).misfit() for other in near)
    assert all(space.restore(other.knobs()) == other for other in near) and len(set(map(str, near))) == len(set(near))
    assert {seed.form for seed in older.seeds()} == {"simt", "shared"}


def test_compile_only_reports_registers_and_shared_memory(cli, ptxas):
    Path("own.mlir").write_text(replace(MATMUL, k=64).scenario().program.source)
    line = "bench matmul own.mlir --m 128 --n 128 --k 64 --dtype f16 --result-dtype f32 --compile-only --configs 2"
    outcome = cli(f"{line} --target cuda --arch sm_80 -o out.json")
    rows = tilegauge.load("out.json").results
    assert outcome.status == 0 and re.search("registers +spills +shared", outcome.out)
    assert [row["config"].split()[0] for row in rows] == ["default", "mma"] * 2
    assert all(row["registers"] > 16 and row["spill_bytes"] == 0 and row["shared_bytes"] > 0 for row in rows)
    # A file may add to its output, so only a generated kernel is repeated.
    assert [row.get("launches") for row in rows] == [100, 100, None, None]


def test_spills_are_reported_or_said_to_be_unknown(ptxas, monkeypatch):
    with gpu_session("cuda") as session:
        # 1,024 threads leave 64 registers to each, and its sums alone need that many.
        space = GpuSpace(session.target, Matmul(m=256, n=256, k=64, **MIXED).scenario().program)
        (binary,) = session.compiler.compile([space.build(config("mma", (256, 256, 16), (64, 32)))], 120).values()
    (kernel,), reason = assembled(binary)
    assert not reason and kernel.registers <= 64 and kernel.spill_bytes > 0
    monkeypatch.setenv("PATH", "")
    (kernel,), reason = assembled(binary)
    assert (kernel.registers, reason) == (None, "ptxas is not on the PATH") and kernel.shared_bytes > 0


@pytest.mark.parametrize(
    ("target", "says", "arch"),
    [
        ("cuda", "- gpu-compute-capability: 7.5", "sm_60"),
        ("cuda", "- gpu-compute-capability: 8.9", "sm_89"),
        ("cuda", "- gpu-compute-capability: 10.0", "sm_80"),
        ("rocm", "- gpu-compute-capability: 9.0\n- gpu-arch-name: gfx90a:sramecc+:xnack-", "gfx90a"),
        ("rocm", "", "gfx942"),
        ("vulkan", "vendor_id: 0x1002\nfeatures: cooperativeMatrix=yes", "rdna3"),
    ],
)
def test_a_card_gets_an_architecture_that_it_runs(target, says, arch):
    assert for_device(target, says) == arch


@pytest.mark.parametrize(("capability", "arch"), [("9.0", "sm_80"), ("8.6", "sm_86")])
def test_the_card_is_asked(cli, own_build, capability, arch):
    listing = f"# --device=cuda://0\n#   A card\n# ===\n- gpu-compute-capability: {capability}"
    own_build.wrap("iree-run-module", f"echo '{listing}'; exit")
    outcome = cli("bench matmul --m 8 --n 8 --k 8 --target cuda --dry-run --iree-bin-dir", own_build.folder)
    assert f"--iree-cuda-target={arch} " in outcome.out and "--device=cuda" in outcome.out


def test_refusals(cli, own_build):
    line = "bench matmul --m 8 --n 8 --k 8 --target"
    unknown = cli(f"{line} cuda --compile-only --iree-hal-cuda-llvm-target-arch=sm_95")
    assert unknown.status == 2 and "sm_86, sm_87" in unknown.err.partition("it takes")[2]
    assert "--iree-cuda-target=sm_80 " in cli(f"{line} cuda --dry-run --arch h100").out
    assert "a compiler flag" in cli(f"{line} rocm --arch gfx942 --compile-only --iree-no-such-flag").err
    assert "target must be one of" in cli(f"{line} metal").err
    assert "only on the CPU" in cli(f"{line} cuda --cold").err
    own_build.wrap("iree-run-module", "exit")
    no_card = cli(f"{line} rocm --iree-bin-dir", own_build.folder)
    assert no_card.status == 2 and "--compile-only" in no_card.err

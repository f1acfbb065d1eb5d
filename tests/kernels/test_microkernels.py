"""Each instruction set's micro-kernel gives NumPy's answers, on seeded problems with tails, signs and extremes."""

import platform
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from needs import require

import tilegauge
from kernels.amx_stand_in import stand_in
from kernels.test_rewrites import failures
from tilegauge import Conv2d, Matmul
from tilegauge.core.settings import Settings
from tilegauge.targets.cpu.microkernels import MICROKERNELS
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.usefixtures("untimed_tools")
ARM_BUILD = Path(__file__).parents[2] / "build/arm"


@dataclass(frozen=True)
class Processor:
    arch: str
    instructions: str  # in the assembly of an unsigned and of a signed problem, or of one in bf16
    needs: str = ""  # of an x86 host, in Linux's words
    features: str = ""

    @property
    def is_arm(self):
        return not self.needs

    def settings(self, runs, **more):
        flags = [f"--iree-llvmcpu-target-triple={'aarch64' if self.is_arm else 'x86_64'}-unknown-linux-gnu"]
        flags += [f"--iree-llvmcpu-target-cpu-features={self.features}"] if self.features else []
        if runs and self.is_arm:
            require((ARM_BUILD / "release").exists(), "IREE's programs for aarch64; run `.ci/arm-env build/arm`")
            more["iree_bin_dir"] = ARM_BUILD
        elif runs and (platform.machine() != "x86_64" or self.needs not in Path("/proc/cpuinfo").read_text().split()):
            pytest.skip(f"this CPU has no {self.needs}, so only the assembly is checked")
        return Settings(arch=self.arch, compile_flags=[*flags, *more.pop("flags", ())], **more)


FOR_BYTES = {
    "avx512_vnni": Processor("x86-64-v4", "vpdpbusd", "avx512_vnni", "+avx512vnni"),
    "avx_vnni": Processor("x86-64-v3", "{vex}\tvpdpbusd", "avx_vnni", "+avxvnni"),
    "avx512": Processor("x86-64-v4", "vpmaddwd", "avx512bw"),
    "avx2": Processor("x86-64-v3", "vpmaddwd", "avx2"),
    "sse2": Processor("x86-64", "pmaddwd", "sse2"),
    "i8mm": Processor("cortex-a76", "\tusmmla \tsmmla", features="+i8mm"),
    "dotprod": Processor("cortex-a76", "sdot"),
    "portable": Processor("cortex-a72", "smlal"),
}
FOR_BF16 = {
    "avx512_bf16": Processor("x86-64-v4", "vdpbf16ps", "avx512_bf16", "+avx512bf16"),
    "arm_bf16": Processor("cortex-a76", "bfmmla", features="+bf16"),
}


# The tiles may be stood in for, so it needs only the vector instructions that come with them.
AMX = Processor("x86-64-v4", "", "avx512_bf16", "+avx512vnni,+avx512bf16,+amx-tile,+amx-int8,+amx-bf16")


def shaped(rng, number, **fields):
    """Matmuls and convolutions in turn. Most sizes end in part of a tile, a vector and a group."""
    fields["constant_weights"] = rng.random() < 0.5
    if number % 2 == 0:
        sizes = {"m": rng.choice([1, 7, 29]), "n": rng.choice([1, 19, 70]), "k": rng.choice([1, 3, 22, 64, 301])}
        return Matmul(
            **sizes, batch=rng.randint(1, 2), trans_a=rng.random() < 0.3, trans_b=rng.random() < 0.5, **fields
        )
    groups, window = rng.choice([1, 1, 2]), {name: rng.randint(1, 2) for name in ("stride_h", "dilation_h")}
    sizes = {"in_h": rng.randint(5, 9), "in_c": groups * rng.choice([3, 8, 13]), "out_c": groups * rng.randint(2, 40)}
    layout, pad = rng.choice(["nhwc", "nchw"]), rng.randint(0, 2)
    return Conv2d(**sizes, **window, kernel_h=rng.randint(1, 3), pad_h=pad, groups=groups, layout=layout, **fields)


def quantization(rng):
    dtype, epilogue = rng.choice(["u8", "i8"]), rng.choice(["none", "bias", "bias+relu+requantize", "requantize"])
    least = 0 if dtype == "u8" else -128
    fields = {"dtype": dtype, "epilogue": epilogue, "zero_point": rng.choice([0, least, least + 255, least + 131])}
    fields["weight_zero_point"] = rng.choice([0, 0, -128, 127, 5])
    return fields | ({"result_zero_point": least + rng.randrange(90, 160)} if "requantize" in epilogue else {})


def faults(settings, problems, form, rng):
    found = {}
    with open_session(settings) as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilegauge.targets.cpu.space._HOPELESS", 1e9)
        spaces = [session.space(problem.scenario()) for problem in problems]
        seeds = [rng.choice([seed for seed in space.seeds() if seed.layout == form]) for space in spaces]
        configs = [rng.choice([seed, *space.neighbours(seed)]) for space, seed in zip(spaces, seeds, strict=True)]
        session.compiler.compile([space.build(config) for space, config in zip(spaces, configs, strict=True)], 120)
        for problem, config in zip(problems, configs, strict=True):
            found |= {(problem, name): why for name, why in failures(session, problem, [config]).items()}
    return found


def floats(rng):
    return {
        "dtype": rng.choice(["f32", "f32", "bf16"]),
        "result_dtype": "f32",
        "epilogue": rng.choice(["none", "bias"]),
    }


def with_tails(rng, fields):
    return [shaped(rng, number, **fields(rng)) for number in range(6)]


def in_place(rng, fields):
    problems = [Matmul(m=m, n=n, k=k, trans_a=m == 7, **fields(rng)) for m, n, k in ((7, 1, 3), (29, 70, 301))]
    return [*problems, Conv2d(in_h=7, in_c=3, out_c=19, kernel_h=3, pad_h=1, **fields(rng))]


def in_whole_groups(rng, fields):
    problems = [Matmul(m=13, n=n, k=k, constant_weights=1, **fields(rng)) for n, k in ((1, 4), (3, 400), (70, 64))]
    return [*problems, Conv2d(in_h=7, in_c=12, out_c=21, kernel_h=3, pad_h=1, constant_weights=1, **fields(rng))]


def around_amx_tiles(rng, fields):
    sizes = [(5, 1, 1), (32, 32, 64), (35, 70, 301), (49, 49, 130), (112, 16, 63)]
    problems = [Matmul(m=m, n=n, k=k, trans_b=m % 5 == 0, constant_weights=m % 2, **fields(rng)) for m, n, k in sizes]
    return [
        *problems,
        Conv2d(batch=2, in_h=7, in_c=6, out_c=42, groups=2, kernel_h=3, pad_h=1, stride_h=2, **fields(rng)),
    ]


# By form: the processors, the problems' shapes, and their other fields. Weights in blocks come only from models, so
# test_open_rewrites.py sweeps those.
SWEEPS = {
    "packed": ({name: FOR_BYTES[name] for name in ("avx512", "avx2")}, with_tails, floats),
    "plain": ({"avx2": FOR_BYTES["avx2"]}, in_place, floats),
    "int8": (FOR_BYTES, with_tails, quantization),
    "int8_split": ({name: FOR_BYTES[name] for name in ("avx512", "avx2")}, in_whole_groups, quantization),
    "bf16": (FOR_BF16, with_tails, floats),
    "amx_int8": ({"stand_in": AMX, "own_tiles": AMX}, around_amx_tiles, quantization),
    "amx_bf16": ({"stand_in": AMX, "own_tiles": AMX}, around_amx_tiles, floats),
}


@pytest.mark.fast
def test_every_micro_kernel_is_swept():
    assert {kernel.form for kernel in MICROKERNELS} == {*SWEEPS, "blocked"}


@pytest.mark.parametrize(("form", "name"), [(form, name) for form, sweep in SWEEPS.items() for name in sweep[0]])
def test_a_micro_kernel_is_exact(monkeypatch, form, name):
    """`own_tiles` are AMX's where the CPU has it. Elsewhere Linux refuses them, and vector instructions take over."""
    rng, (processors, shapes, fields) = random.Random(form + name), SWEEPS[form]
    monkeypatch.setattr("tilegauge.targets.cpu.target.offers_amx", lambda: processors[name] is AMX)
    if name == "stand_in":
        stand_in(monkeypatch)
    settings = processors[name].settings(runs=True, precision="bf16" if "bf16" in form else "f32")
    assert faults(settings, shapes(rng, fields), form, rng) == {}


def test_amx_runs_no_tile_instruction_once_linux_has_refused(monkeypatch):
    monkeypatch.setattr("tilegauge.targets.cpu.target.offers_amx", lambda: True)
    stand_in(monkeypatch, is_granted=False)
    problem = Matmul(m=35, n=70, k=301, dtype="u8", weight_zero_point=5)
    assert faults(AMX.settings(runs=True), [problem], "amx_int8", random.Random(0)) == {}


def test_the_sweep_meets_weights_that_would_saturate_vpmaddubsw(monkeypatch):
    monkeypatch.setattr("tilegauge.targets.cpu.microkernels.split._SAFE_SUM", 131)
    problem = Matmul(m=13, n=70, k=400, dtype="u8", constant_weights=1)
    assert faults(FOR_BYTES["avx2"].settings(runs=True), [problem], "int8_split", random.Random(0))


def test_depthwise_convolutions_of_bytes_are_exact():
    """The last has more taps than a float can sum exactly."""
    rng = random.Random(0)
    problems = [
        Conv2d(in_h=size + 6, in_c=21, out_c=21, groups=21, kernel_h=size, pad_h=1, stride_h=step, **quantization(rng))
        for size, step in ((3, 1), (3, 2), (5, 1), (2, 2), (17, 3))
    ]
    assert faults(Settings(), problems, "stencil", rng) == {}


@pytest.mark.parametrize("name", [*FOR_BYTES, *FOR_BF16])
def test_the_assembly_has_the_instruction_and_for_unknown_weights_none_that_saturates(name):
    processor, dump = (FOR_BYTES | FOR_BF16)[name], f"--iree-hal-dump-executable-intermediates-to={Path.cwd()}"
    wanted, precision = processor.instructions.split(" "), "bf16" if name in FOR_BF16 else "f32"
    with open_session(processor.settings(runs=False, flags=[dump], precision=precision), runs=False) as session:
        for dtype, instruction in zip(["f32"] if name in FOR_BF16 else ["u8", "i8"], wanted, strict=False):
            space = session.space(Matmul(m=96, n=192, k=256, dtype=dtype).scenario())
            session.compiler.compile([space.build(space.seeds()[0])], 120)
            assembly = "".join(path.read_text() for path in Path().glob("*.s"))
            assert assembly.count(instruction) >= 8 and "pmaddubsw" not in assembly and "vpdpbusds" not in assembly


def test_the_peer_of_bytes_is_onnx_runtimes_integer_op():
    rng = random.Random(1)
    problems = [shaped(rng, number, **quantization(rng)) for number in range(10)]
    problems += [Matmul(m=5, n=9, k=40, dtype="i8", result_dtype="i8", epilogue="bias+relu")]
    with open_session(Settings(peer=True)) as session:
        for problem in problems:
            peer = session.executor.verifier(problem.scenario()).peer_timing()
            assert (peer.executable.label, peer.failure) == ("onnxruntime", None), problem


@pytest.mark.fast
def test_a_quantized_kernel_from_the_command_line(cli):
    flags = "--dtype uint8 --zero-point 130 --epilogue bias+requantize --result-zero-point 7 --constant-weights"
    rows = cli(f"bench matmul --m 9 --n 40 --k 70 {flags} --configs 4 --format json -o rows.csv").rows
    assert {row["status"] for row in rows} == {"ok"} and any(row["config"].startswith("int8") for row in rows)
    assert rows[0]["name"] == "matmul_9x40x70_u8_bias_requantize_z130x0x7_const" and rows[0]["result_dtype"] == "u8"
    assert cli("bench rows.csv --compile-only --format json").rows[0]["zero_point"] == 130
    assert "zero_point" not in Matmul(m=1, n=1, k=1, dtype="i8").fields()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"zero_point": 3}, "zero_point needs the dtype i8 or u8, not f32"),
        ({"dtype": "i8", "zero_point": 128}, "zero_point must be at most 127"),
        ({"dtype": "u8", "zero_point": -1}, "zero_point must be at least 0"),
        ({"dtype": "u8", "epilogue": "requantize+relu"}, "last step"),
        ({"dtype": "u8", "epilogue": "requantize", "result_dtype": "i32"}, "gives u8"),
        ({"dtype": "u8", "result_zero_point": 1}, "needs requantize"),
    ],
)
def test_quantization_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(tilegauge.TilegaugeError, match=message):
        Matmul(m=4, n=4, k=4, **fields)


def test_bf16_is_off_by_default_and_states_its_error(cli, fast_bf16):
    line = "bench matmul --m 64 --n 64 --k 256 --configs 5 --format json"
    assert not any(row["config"].startswith("bf16") for row in cli(line).rows)
    rounded = [row for row in cli(f"{line} --precision bf16").rows if row["config"].startswith("bf16")]
    assert rounded and all(row["status"] == "ok" and 1e-3 < row["error"] < row["error_bound"] for row in rounded)


def test_bf16_says_where_it_has_no_effect(cli):
    line = "bench matmul --m 8 --n 8 --k 8 --compile-only --arch haswell --iree-llvmcpu-target-triple=x86_64-linux-gnu"
    outcome = cli(f"{line} --precision bf16")
    assert outcome.status == 0 and "--precision bf16 has no effect: haswell has no instructions" in outcome.err
    assert "precision must be" in cli(f"{line} --precision f8").err

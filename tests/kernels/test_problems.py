"""From flags and files to problems, and the refusals on the way."""

import subprocess
import sys
from pathlib import Path

import pytest

from tilegauge import Conv2d, Matmul, TilegaugeError
from tilegauge.frontends.lists.reader import read_list
from tilegauge.frontends.ops.fields import parse_sweep

pytestmark = pytest.mark.fast

CLEAN = "name,op,m,n,k,dtype,trans_b\nfirst layer,matmul,64,32,16,f16,1\nété,matmul,8,4,2,i8,0\n"
EXPECTED = [
    Matmul(name="first layer", m=64, n=32, k=16, dtype="f16", trans_b=1),
    Matmul(name="été", m=8, n=4, k=2, dtype="i8"),
]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("3", [3]),
        ("3,5,3", [3, 5]),
        ("2:8:2", [2, 4, 6]),
        ("64:1025:*2", [64, 128, 256, 512, 1024]),
        ("1,4:6", [1, 4, 5]),
    ],
)
def test_sweeps(text, values):
    assert parse_sweep("m", text) == values


def test_defaults_follow_the_other_fields():
    conv = Conv2d(in_h=9, in_c=4, out_c=6, kernel_h=3, stride_h=2, pad_h=1, dtype="i8")
    assert (conv.in_w, conv.kernel_w, conv.stride_w, conv.pad_w, conv.result_dtype) == (9, 3, 2, 1, "i32")
    assert conv.name == "conv2d_1x9x9x4_f6_k3x3_s2_p1_i8_i32"


@pytest.mark.parametrize(
    ("problem", "signature"),
    [
        (Matmul(m=2, n=3, k=4), "2x4xf32 4x3xf32 2x3xf32"),
        (
            Matmul(m=2, n=3, k=4, batch=5, trans_a=1, trans_b=1, dtype="i8", epilogue="bias"),
            "5x4x2xi8 5x3x4xi8 3xi32 5x2x3xi32",
        ),
        (Conv2d(in_h=8, in_w=9, in_c=4, out_c=6, kernel_h=3, pad_h=1, groups=2), "1x8x9x4xf32 3x3x2x6xf32 1x8x9x6xf32"),
        (Conv2d(in_h=8, in_c=4, out_c=4, kernel_h=3, groups=4, layout="nchw"), "1x4x8x8xf32 4x1x3x3xf32 1x4x6x6xf32"),
    ],
)
def test_signatures(problem, signature):
    program = problem.scenario().program
    assert " ".join(type.spelling for type in (*program.arguments, *program.results)) == signature


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        (CLEAN.replace("64", "6.40E+01") + "Total,,72,36,18,,1\n").encode(),
        CLEAN.replace("\n", "\r\n").replace(",", ";").encode(),
        CLEAN.replace(",", "\t").encode(),
        f"```csv\n{CLEAN}```\n".encode(),
        CLEAN.replace("64", "\uff16\uff14").replace("first layer", "first\xa0layer").encode(),
        f"Our layers\n\n# sizes from the paper\n{CLEAN},,,,,,\n\n# end\n".encode(),
        "Name, M, N, K, DType, Trans B, by\nfirst layer,64.0,32,16,Float16,yes,x\nété,8,4,2,int8,NO,\n".encode(),
    ],
)
def test_lists_as_people_save_them(data):
    Path("list.csv").write_bytes(data)
    assert read_list(Path("list.csv"), {}) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n1,2,3\n4,five,6\n", "list.csv, line 3: column n: 'five' is not a whole number"),
        ("m;n;k\n1.024;2;3\n", "line 2: column m: '1.024' is not a whole number; leave out the separators"),
        ("m,n,k\n1.02E+03,2,3\n", "line 2: column m"),
        ("m,n,k\n1,024,2,3\n", "line 2: 4 cells under a header of 3"),
        ("op,m,n\nmatmul,1,2\n", "line 2: matmul needs k"),
        ("name,m,n,k\nflat,0,2,3\n", "line 2: flat: m must be at least 1"),
        ("m,n,k,m\n1,2,3,4\n", "the column m appears twice"),
        ("m,n,k\n", "lists no problems"),
        ("", "no header"),
    ],
)
def test_bad_lists_say_where(text, message):
    Path("list.csv").write_text(text)
    with pytest.raises(TilegaugeError, match=message):
        read_list(Path("list.csv"), {})


def test_flags_override_and_multiply_a_list():
    Path("list.csv").write_text(CLEAN)
    problems = read_list(Path("list.csv"), {"dtype": ["f32", "bf16"]})
    assert [(problem.m, problem.dtype) for problem in problems] == [(64, "f32"), (64, "bf16"), (8, "f32"), (8, "bf16")]
    assert len({problem.name for problem in problems}) == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench matmul --m 4 --n 4", "matmul needs --k"),
        ("bench matmull --m 4", "did you mean matmul?"),
        ("bench matmul --m 4 --n 4 --k 4 --thread 2", "did you mean --threads?"),
        ("bench matmul --m 4 --n 4 --k 4 --in-c 3", "--in-c is no field of matmul"),
        ("bench matmul --m 8:4 --n 4 --k 4", "is empty"),
        ("bench matmul --m 4:8:*1 --n 4 --k 4", "never reach its end"),
        ("bench matmul --m 1:9999 --n 1:9999 --k 4", "more than 100,000 problems"),
        ("bench matmul --m 4 --n 4 --k 4 --dtype f8", "dtype must be one of"),
        ("bench matmul --m 4 --n 4 --k 4 --dtype i8 --epilogue gelu", "gelu needs a floating-point type"),
        ("bench matmul --m 4 --n 4 --k 4 --result-dtype f16", "result_dtype of f32 must be f32"),
        ("bench matmul --m 4 --n 4 --k 4 --configs 0", "configs must be"),
        ("bench matmul --m 4 --n 4 --k 4 --filter conv", "no problem's name matches"),
        ("bench matmul --m 4 --n 4 --k 4 -o missing/out.json", "cannot write missing/out.json"),
        ("bench matmul --m 4 --n 4 --k 4 --arch nonesuch", "IREE does not take --arch"),
        ("bench matmul --m 4 --n 4 --k 4 --iree-nonesuch", "IREE does not take --arch or a compiler flag"),
        ("bench conv2d --name tiny --in-h 2 --in-c 1 --out-c 1 --kernel-h 3", "tiny: the filter"),
        ("bench conv2d --in-h 8 --in-c 6 --out-c 4 --kernel-h 3 --groups 4", "groups (4) must divide"),
        ("bench matmul --m 4,2000000 --n 2000000 --k 4", "matmul_2000000x2000000x4_f32: checking it needs about"),
        ("tune matmul --m 4 --n 4 --k 4 --budget soon", "budget must be a positive time"),
        ("tune matmul --m 4 --n 4 --k 4 -j 0", "threads must be between"),
    ],
)
def test_refusals_come_in_one_line_before_any_compile(cli, own_cache, line, message):
    outcome = cli(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err and outcome.err.count("\n") == 1
    assert not list(own_cache.glob("modules/*"))


@pytest.mark.parametrize("line", ["--help", "bench --help", "tune --help"])
def test_help_loads_neither_numpy_nor_iree(line):
    run = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "tilegauge", *line.split()], capture_output=True, text=True
    )
    loaded = {entry.rpartition("|")[2].strip() for entry in run.stderr.splitlines()}
    assert run.returncode == 0 and "usage: tilegauge" in run.stdout
    assert "argparse" in loaded and not loaded & {"numpy", "iree"}

"""A file of flags means what it does to iree-compile, and no flag is dropped without a word."""

import re
import subprocess
from pathlib import Path

import pytest

from tilegauge.core.flags import flags_text, read_flags
from tilegauge.core.settings import Settings

pytestmark = pytest.mark.fast

ODD = ["--za=a b", "--zb='\"", "--zc=\\", "--zd=#hal.x<é>", "--ze=\t"]


@pytest.mark.parametrize(
    "data",
    [
        rb"""--za='a\b' --zb="a\b\"" --zc=a\ b --zd=x'y z'"w" --ze="it's" --zf=#x --zg="a #b" """,
        b"\xef\xbb\xbf--za\r\n\r\n\t--zb=\xc3\xa9\r\n",
        "--za=é\n--zb".encode("utf-16"),
        b"--za '' @inner.txt --zb=\\",
        flags_text(ODD).encode(),
    ],
)
def test_iree_compile_reads_the_same_flags(stock_tools, data):
    Path("flags.txt").write_bytes(data)
    Path("inner.txt").write_text("--zinner\n")
    done = subprocess.run(["iree-compile", "@flags.txt"], env=stock_tools, capture_output=True, text=True)
    unknown = re.findall(r"Unknown command line argument '(.*)'\.  Try", done.stderr)
    assert read_flags(Path("flags.txt")) == unknown != []


def test_written_flags_read_back_and_comments_are_left_out():
    Path("flags.txt").write_text(f"# don't\n{flags_text(ODD)}--last  # it's \"fast\n")
    assert list(Settings.of({"compile_flags": ["--first", "@flags.txt"]}).compile_flags) == ["--first", *ODD, "--last"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('--iree-a\n--iree-b="x\n', "flags.txt, line 2: a quote is never closed"),
        (None, "cannot read flags.txt: No such file"),
        ("@flags.txt", "flags.txt names itself"),
    ],
)
def test_a_bad_file_of_flags_is_named(cli, text, message):
    if text:
        Path("flags.txt").write_text(text)
    outcome = cli("compare matmul --m 4 --n 4 --k 4 --flags-b=@flags.txt")
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare m.mlir --iree-b one --iree-b two", "--iree-b is given twice, as one and as two"),
        ("bench matmul --m 4 --m 8", "--m is given twice"),
        ("bench matmul -j 1 --threads 2", "--threads is given twice, as 1 and as 2"),
        ("inspect a.ireeprof -o a.txt --output=b.txt", "--output is given twice"),
        ("profile m.onnx --dim n=1 --dim n=2", "--dim gives n twice"),
        ("report a.json --tag by=me --tag by=you", "--tag gives by twice"),
    ],
)
def test_two_values_for_one_flag_are_an_error(cli, line, message):
    outcome = cli(line)
    assert outcome.status == 2 and message in outcome.err


def test_a_flag_may_be_repeated_with_the_same_value(cli):
    assert "needs --n, --k" in cli("bench matmul --m 4 --m 4").err

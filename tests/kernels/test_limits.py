"""Past a limit, the refusal comes before the memory or the time is spent."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernels import sources

HUGE = 1 << 36
MILLIONS = "--device=cpu --problem-m=1000000 --problem-n=1000000 --problem-k=1000000"


def sparse(name, head=b""):
    Path(name).write_bytes(head)
    os.truncate(name, HUGE + 128)


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench matmul --m 1:999999999999 --n 1:9999 --k 4", "more than 100,000 problems"),
        ("bench long.csv --n 1:999", "more than 100,000 problems"),
        ("bench matmul --m 999999 --n 999999 --k 4", "of memory"),
        (f"dispatch-profiler profile {MILLIONS}", "checking it needs about"),
        (f"dispatch-profiler profile {MILLIONS} --verification-enabled=false", "timing it needs about"),
        ("dispatch-profiler generate --problem-m=1:999999999999 --problem-n=1:9999", "more than 100,000 problems"),
        ("bench huge.csv", "larger than the 64.0 MiB"),
        ("bench /dev/zero", "larger than the 64.0 MiB"),
        ("report huge.json", "larger than the 512 MiB"),
        ("report nested.json", "is damaged"),
        ("bench own.mlir --input 999999x999999xf32=1 --input 40x32xf32=1", "too large for this machine"),
        ("bench own.mlir --input 24x40xf32=@huge.csv --input 40x32xf32=1", "is larger than"),
        ("bench own.mlir --input @huge.npy --input 40x32xf32=1", "huge.npy"),
    ],
)
def test_refused_under_a_cap_on_memory_and_time(line, message):
    sparse("huge.csv"), sparse("huge.json"), sources.write("own.mlir", sources.matmul())
    with Path("huge.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (HUGE // 4,)})
    sparse("huge.npy", Path("huge.npy").read_bytes())
    Path("nested.json").write_text("[" * 1_000_000)
    Path("long.csv").write_text("m,k\n" + "4,4\n" * 999)
    command = [sys.executable, "-m", "tilegauge", *line.split()]
    # readline may have set $COLUMNS behind Python's back.
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped, env=os.environ)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("bnech", "bench"),
        ("bench matmal --m 4", "matmul"),
        ("bench matmul --m 4 --n 4 --k 4 --treads 1", "--threads"),
        ("bench matmul --m 4 --n 4 --k 4 --dtype bf61", "bf16"),
        ("bench matmul --m 4 --n 4 --k 4 --target vulcan", "vulkan"),
        ("bench own.mlir --function mian", "main"),
        ("bench matmul --m 4 --n 4 --k 4 --epilogue bias+rleu", "relu"),
        ("bench own.mlir --format jsno", "json"),
        ("--verison", "--version"),
        ("inspect sumary run.ireeprof", "summary"),
        ("inspect --fliter conv run.ireeprof", "--filter"),
        ("report --fromat csv a.json", "--format"),
        ("doctor --pyhton python3", "--python"),
        ("cache claer", "clear"),
    ],
)
def test_a_slip_gets_the_nearest_right_word(cli, line, meant):
    sources.write("own.mlir", sources.matmul())
    outcome = cli(line)
    assert outcome.status == 2 and f"did you mean {meant}?" in outcome.err


def test_a_closed_pipe_and_no_colour():
    line = [sys.executable, "-m", "tilegauge", *["bench", "matmul", "--m", "4", "--n", "4", "--k", "4"]]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as closed:
        closed.stdout.close()
        assert (closed.wait(), b"Traceback" in closed.stderr.read()) in ((141, False), (1, False))
    coloured = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    green = [b"\x1b[32m" in subprocess.check_output(line, env=coloured | more) for more in ({}, {"NO_COLOR": "1"})]
    assert green == [True, False]

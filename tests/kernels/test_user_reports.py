"""What IREE's users have tripped on. The numbers are issues of iree-org/iree."""

import itertools
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilegauge
from kernels import sources
from tilegauge import Matmul, Mlir
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.targets.space import walk


def test_9516_f16_is_offered_the_fast_layouts_first():
    problem = Matmul(batch=2, m=64, n=384, k=128, dtype="f16")
    rows = tilegauge.bench(problem, configs=4).results
    assert {row["status"] for row in rows} == {"ok"}
    assert "data_tiling" in {row["config"] for row in rows}
    assert next(row["config"] for row in rows if "along" in row["knobs"]).startswith("packed")


def test_10353_i8_is_exact_and_data_tiling_is_in_the_race(short_search):
    problem = Matmul(m=384, n=128, k=512, dtype="i8")
    assert all(case.expected[0].tolerance == 0 for case in problem.scenario().cases())
    (row,) = tilegauge.tune(problem, budget="10m", fresh=True).results
    raced = {trial["config"]: trial["rated_ns"] for trial in row["trials"] if trial["rated_ns"]}
    assert row["status"] == "ok" and "data_tiling" in raced
    assert row["config"] == "default" or raced[row["config"]] <= raced["data_tiling"]


def test_17683_the_host_is_the_default_and_a_compile_failure_is_one_line(cli):
    line = "bench matmul --m 128 --n 128 --k 128 --dtype i32"
    assert "--iree-llvmcpu-target-cpu=host" in cli(f"{line} --dry-run").out
    assert cli(line).status == 0
    failed = cli(f"{line} --iree-llvmcpu-max-allowed-number-of-native-vectors=1 --format json")
    (row,) = failed.rows
    assert (failed.status, row["status"]) == (1, "compile_failed")
    assert "large vector sizes" in row["reason"] and "\n" not in row["reason"] and len(row["reason"]) <= 200


def test_24744_a_signal_is_a_row():
    crashing = Mlir(sources.write("gather.mlir", sources.GATHER), inputs=["10xf32=1", f"64xi64={2**44}"])
    crashed, after = tilegauge.bench([crashing, Matmul(m=24, n=32, k=40)]).results
    assert (crashed["status"], after["status"]) == ("crashed", "ok")
    assert "died on SIG" in crashed["reason"] and Path(crashed["reproducer"], "run.sh").exists()


def test_15800_a_hung_compiler_is_a_row_and_is_ended(wrap_compiler):
    compiles = wrap_compiler("if '13x' in source: time.sleep(600)")
    rows = tilegauge.bench([Matmul(m=m, n=8, k=8) for m in (12, 13, 14)], timeout="8s", compile_jobs=3).results
    assert [row["status"] for row in rows] == ["ok", "timed_out", "ok"]
    assert rows[1]["reason"] == "the compiler did not finish in 8 s"
    for pid in compiles():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_12825_a_repeat_count_is_never_judged(cli):
    flag = "--iree-hal-benchmark-dispatch-repeat-count=4"
    (row,) = cli(f"bench matmul --m 24 --n 32 --k 40 --format json {flag}").rows
    assert row["status"] == "unverified" and "repeat-count" in row["reason"]
    assert cli(f"tune matmul --m 24 --n 32 --k 40 {flag}").status == 2


def test_22423_bf16_passes_through_npy_and_raw_files(cli):
    lhs, rhs = (
        np.random.default_rng(0).integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((24, 40), (40, 32))
    )
    np.save("a", lhs)
    rhs.tofile("b.bin")
    np.save("c", (lhs.astype(float) @ rhs.astype(float)).astype(ml_dtypes.bfloat16))
    line = f"bench {sources.write('half.mlir', sources.matmul(dtype='bf16'))} --input @a.npy --input 40x32xbf16=@b.bin"
    assert cli(f"{line} --expected-output @c.npy --atol 0").status == 0
    assert cli(f"{line} --expected-output 24x32xbf16=1").status == 1


def test_14142_the_tolerance_follows_the_accumulator_and_the_length():
    def tolerance(**fields):
        return Matmul(m=8, n=8, dtype="f16", **fields).scenario().cases()[1].expected[0].tolerance.mean()

    assert tolerance(k=2048) > 10 * tolerance(k=32) and tolerance(k=2048) > 1000 * tolerance(k=2048, result_dtype="f32")
    assert tilegauge.bench(Matmul(m=16, n=16, k=2048, dtype="f16")).results[0]["status"] == "ok"


def test_15930_long_bf16_sums_are_still_checked_exactly():
    problem = Matmul(m=16, n=16, k=2048, dtype="bf16")
    case = problem.scenario().cases()[0]
    lhs, rhs = (array.astype(float) for array in case.inputs)
    assert (np.abs(lhs) @ np.abs(rhs)).max() <= 256
    assert describe_mismatch([lhs[:, :-1] @ rhs[:-1]], case.expected), "a lost last term must show"
    assert tilegauge.bench(problem).results[0]["status"] == "ok"


def test_12608_made_up_indices_stay_in_range(cli, session):
    problem = Mlir(sources.write("gather.mlir", sources.GATHER))
    indices = session.scenario(problem).cases()[0].inputs[1]
    assert set(indices) == set(range(10))
    outcome = cli("bench gather.mlir")
    assert outcome.status == 0 and "The inputs were made up" in outcome.out


def test_24761_cores_used_is_reported(session):
    (row,) = tilegauge.bench(Matmul(m=256, n=256, k=256), threads=1).results
    assert 0 < row["cores_used"] < 1.5
    space = session.space(Matmul(m=256, n=256, k=256).scenario())
    for config in itertools.islice(walk(space), 3, 8):
        assert min(config.workgroup_rows, config.workgroup_columns) < 256 or config.slices > 1, "two workgroups or more"

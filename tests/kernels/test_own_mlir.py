"""The user's own MLIR."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilegauge
from kernels import sources

RNG = np.random.default_rng(0)
LHS, RHS = RNG.normal(size=(24, 40)).astype(np.float32), RNG.normal(size=(40, 32)).astype(np.float32)

# Starts every sum at 1.
SPOILER = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.readonly}) {
    %zero = transform.structured.match ops{["arith.constant"]} in %module : (!transform.any_op) -> !transform.any_op
    %one = transform.param.constant 1.0 : f32 -> !transform.any_param
    transform.annotate %zero "value" = %one : !transform.any_op, !transform.any_param
    transform.yield
  }
}"""


def test_against_a_golden_file(cli):
    sources.write("my model.mlir", sources.matmul())
    spoiled = LHS @ RHS
    spoiled[3, 5] += 0.01
    for name, array in {"a": LHS, "b": RHS, "right": LHS.astype(float) @ RHS, "spoiled": spoiled}.items():
        np.save(name, array)
    line = "bench --input @a.npy --input @b.npy --format json --expected-output"

    (row,) = cli(f"{line} @right.npy", "my model.mlir").rows
    assert (row["name"], row["status"], row["checked_against"], row["inputs"]) == (
        "my model",
        "ok",
        "expected output",
        "given",
    )
    assert row["flops"] == 2 * 24 * 32 * 40
    wrong = cli(f"{line} @spoiled.npy", "my model.mlir")
    assert wrong.status == 1 and "1 of 768 values are wrong, within [3:4, 5:6]" in wrong.rows[0]["reason"]
    assert cli(f"{line} @spoiled.npy --atol 0.02", "my model.mlir").status == 0


@pytest.mark.parametrize("source", [sources.matmul(), sources.CONVOLUTION], ids=["matmul", "conv"])
def test_without_one_the_default_build_is_the_answer(cli, source):
    outcome = cli("bench --configs 5 -o out.json", sources.write("own.mlir", source))
    default, *others = tilegauge.load("out.json").results
    assert outcome.status == 0 and "Checked against the default build" in outcome.out and "made up" in outcome.out
    assert default["status"] == "unverified" and default["median_ns"]
    assert [(row["status"], row["checked_against"]) for row in others] == [("ok", "default build")] * 4
    assert others[-1]["config"].startswith("rewritten")


def test_the_flags_under_test_never_give_the_answer(cli, wrap_compiler):
    flag, own = "--iree-llvmcpu-loop-unrolling=true", sources.write("own.mlir", sources.matmul())
    line = f"bench {own} --format json"
    (wrong,) = cli(f"{line} --iree-preprocessing-transform-spec-filename={sources.write('s.mlir', SPOILER)}").rows
    (right,) = cli(f"{line} --iree-opt-data-tiling").rows
    assert (wrong["status"], right["status"]) == ("wrong", "ok")
    assert wrong["checked_against"] == right["checked_against"] == "default build without your flags"
    # A flag that changes no code, or without which nothing builds, leaves only the default build to ask.
    (same,) = cli(f"{line} --iree-opt-data-tiling=false").rows
    wrap_compiler(f"if '-o' in args and {flag!r} not in args:\n    sys.exit('error: unlucky')")
    sources.write(own, sources.matmul(m=8))  # whose plain build is in no cache
    (needed,) = cli(f"{line} {flag}").rows
    assert {(row["status"], row["checked_against"]) for row in (same, needed)} == {("unverified", "default build")}


def test_dynamic_sizes_scalars_and_several_results(cli):
    line = f"bench {sources.write('scaled.mlir', sources.SCALED)} --format json"
    assert "give its size with --input" in cli(line).err
    line += " --input 3x2xf32=1,2,3,4,5,6 --input 0.5 --expected-output 3x2xf32=.5,1,1.5,2,2.5,3 --expected-output"
    assert cli(f"{line} 0.5").rows[0]["status"] == "ok"
    assert "output 1: " in cli(f"{line} 0.75").rows[0]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--function other", "no function 'other'; give --function, one of: main"),
        ("--input 24x40xf32=1", "takes 2 inputs"),
        ("--input 24x41xf32=1 --input 40x32xf32=1", "input 0 must be tensor<24x40xf32>"),
        ("--input @nowhere.npy --input 40x32xf32=1", "cannot read nowhere.npy"),
        ("--input 24x40xf32=1,2 --input 40x32xf32=1", "needs one f32 value, or 960"),
    ],
)
def test_bad_inputs(cli, flags, message):
    outcome = cli(f"bench {sources.write('own.mlir', sources.matmul())} {flags}")
    assert outcome.status == 2 and message in outcome.err


def test_tuning_leaves_the_source_as_it_is(stock_tools, short_search):
    text = sources.matmul(120, 256, 256, function="layer")
    problem = tilegauge.Mlir(
        sources.write("own.mlir", text),
        inputs=[np.ones((120, 256), np.float32), "256x256xf32=2"],
        expected_outputs=["120x256xf32=512"],
    )
    (row,) = tilegauge.tune(problem, budget="10m", output="out").results
    assert row["status"] == "ok" and row["candidates"] >= 4
    assert Path("out/own/source.mlir").read_text() == text
    subprocess.run(
        ["iree-compile", "@flags.txt", "source.mlir", "-o", "again.vmfb"], cwd="out/own", env=stock_tools, check=True
    )
    assert Path("out/own/again.vmfb").read_bytes() == Path("out/own/tuned.vmfb").read_bytes()

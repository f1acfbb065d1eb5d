"""`profile` on MLIR and compiled modules."""

import csv
import subprocess
from pathlib import Path

import numpy as np
import pytest
from kernels import sources

import tilegauge
from tilegauge.api.advice import next_steps
from tilegauge.compiler.install import find_toolchain
from tilegauge.core.machine import host_has_avx

pytestmark = pytest.mark.fast

TWICE = """!t = tensor<64x64xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !t
  %z = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t
  %c = linalg.matmul ins(%a, %b : !t, !t) outs(%z : !t) -> !t
  %d = linalg.matmul ins(%c, %b : !t, !t) outs(%z : !t) -> !t
  return %d : !t
}"""

ODD_TYPES = """
func.func @scale(%x: tensor<4xbf16>, %by: tensor<bf16>, %n: i32) -> (tensor<4xbf16>, i32) {
  %empty = tensor.empty() : tensor<4xbf16>
  %all = linalg.broadcast ins(%by : tensor<bf16>) outs(%empty : tensor<4xbf16>) dimensions = [0]
  %y = arith.mulf %x, %all : tensor<4xbf16>
  return %y, %n : tensor<4xbf16>, i32
}
func.func @count(%x: tensor<4xi32>) -> (tensor<4xi32>, tensor<4xf32>) {
  %one = arith.constant dense<1> : tensor<4xi32>
  %y = arith.addi %x, %one : tensor<4xi32>
  %z = arith.sitofp %y : tensor<4xi32> to tensor<4xf32>
  return %y, %z : tensor<4xi32>, tensor<4xf32>
}"""

# Takes its next index from the table. Entry 3 points far outside, so the model dies on the call after it reads that.
CHASE = """
func.func @main(%at: tensor<i64>, %table: tensor<4xi64>) -> tensor<i64> {
  %empty = tensor.empty() : tensor<i64>
  %next = linalg.generic {indexing_maps = [affine_map<() -> ()>, affine_map<() -> ()>], iterator_types = []}
      ins(%at : tensor<i64>) outs(%empty : tensor<i64>) {
  ^bb0(%i: i64, %unused: i64):
    %index = arith.index_cast %i : i64 to index
    %value = tensor.extract %table[%index] : tensor<4xi64>
    linalg.yield %value : i64
  } -> tensor<i64>
  return %next : tensor<i64>
}"""

WITH_PARAMETERS = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = util.global.load @w : tensor<4xf32>
  %y = arith.addf %x, %w : tensor<4xf32>
  return %y : tensor<4xf32>
}"""

SPIKE = """
func.func @main(%x: tensor<2048xf32>) -> tensor<4096x2048xf32> {
  %empty = tensor.empty() : tensor<4096x2048xf32>
  %wide = linalg.broadcast ins(%x : tensor<2048xf32>) outs(%empty : tensor<4096x2048xf32>) dimensions = [0]
  return %wide : tensor<4096x2048xf32>
}"""


def compiled(text, *flags, cpu="host"):
    command = [
        find_toolchain().compiler,
        "-",
        "--iree-hal-target-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
    ]
    subprocess.run([*command, *flags, "-o", "m.vmfb"], input=text.encode(), check=True, capture_output=True)
    return "m.vmfb"


def test_a_source_gives_times_memory_and_kernels_traced_to_lines(cli):
    outcome = cli("profile -j 2 -o out.json -o out.csv --capture run.ireeprof", sources.write("my net.mlir", TWICE))
    result = tilegauge.load("out.json")
    (row,) = result.results
    assert (outcome.status, result.kind, row["status"], row["inputs"]) == (0, "profile", "unverified", "made up")
    assert row["median_ns"] <= row["p90_ns"] <= row["p99_ns"] and row["load_ns"] > 0 and row["first_call_ns"] > 0
    assert row["calls"] >= 10 and row["cpu_percent"] > 0 and row["device_peak_bytes"] >= 2 * 64 * 64 * 4
    assert row["interpreter_rss_bytes"] <= row["avg_rss_bytes"] <= row["peak_rss_bytes"]
    assert row["peak_anon_bytes"] < row["peak_rss_bytes"]
    (kernel,) = row["kernels"]
    assert (kernel["calls"], kernel["share"], kernel["flops"], kernel["bytes"]) == (2, 1, 2 * 64**3, 3 * 64 * 64 * 4)
    assert kernel["nodes"] == ["my net.mlir:6", "my net.mlir:7"] and kernel["roof_percent"] > 0
    assert all(text in outcome.out for text in ("made up", "p99", "of roof", "0_matmul_64x64x64", "my net.mlir:6"))
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["name"] == "my net"
    assert kernel["name"] in cli("inspect dispatch run.ireeprof").out


def test_every_flag_of_torqs_profiler_is_harmless_on_a_cpu(cli):
    line = f"profile {compiled(TWICE)} --format json --iree-device local-sync --function main -j 1 --tda cpu"
    flags = "--runtime-flags --torq_hw_type=sim --task_worker_spin_us=5"
    (row,) = cli(f"{line} -r 3 --no-warmup --no-device-io {flags}").rows
    assert (row["device"], row["calls"], row["device_io"]) == ("local-sync", 3, False)
    assert (
        row["samples_ns"][0] == row["first_call_ns"]
        and row["kernels"][0]["calls"] == 2
        and "flops" not in row["kernels"][0]
    )
    (row,) = cli(f"{line} --repeat 4").rows
    assert len(row["samples_ns"]) == 4 and row["samples_ns"][0] != row["first_call_ns"]


def test_scalars_rank_0_and_bf16_among_several_functions(cli):
    line = f"profile {compiled(ODD_TYPES)} -r 2 --format json"
    assert "one of: scale, count" in cli(line).err
    assert cli(f"{line} --function scale").rows[0]["kernels"]
    line += " --function scale --input 4xbf16=1,2,3,4 --input bf16=2 --input 7 --expected-output 4xbf16=2,4,6,8"
    assert cli(f"{line} --expected-output 7").rows[0]["status"] == "ok"
    wrong = cli(f"{line} --expected-output 8")
    assert (wrong.status, wrong.rows[0]["status"]) == (1, "wrong") and "output 1" in wrong.rows[0]["reason"]


def test_an_async_entry_point_is_waited_for():
    module = compiled(sources.matmul(512, 512, 512), "--iree-execution-model=async-external")
    ones = np.ones((512, 512), np.float32)
    (row,) = tilegauge.profile(module, inputs=[ones, ones], expected_outputs=[512 * ones], repeat=2).results
    assert row["status"] == "ok" and row["kernels"]


def test_parameters(cli):
    from iree.runtime import save_archive_file

    save_archive_file({"w": np.full(4, 2, np.float32)}, "w.irpa")
    line = f"profile {compiled(WITH_PARAMETERS)} -r 2 --input 4xf32=1 --expected-output 4xf32=3 --format json"
    (row,) = cli(f"{line} --parameters model=w.irpa").rows
    assert row["status"] == "ok" and row["kernels"]
    for flags in ("", "--parameters other=w.irpa"):
        assert "give --parameters SCOPE=FILE" in cli(f"{line} {flags}").err


@pytest.mark.parametrize("device_io", [True, False])
def test_outputs_are_fed_back(device_io):
    options = {"inputs": ["i64=0", f"4xi64=1,2,3,{2**44}"], "repeat": 8, "device_io": device_io}
    module = compiled(CHASE)
    assert tilegauge.profile(module, **options).results[0]["status"] == "unverified"
    (row,) = tilegauge.profile(module, feed_back=[(0, 0)], **options).results
    assert row["status"] == "crashed" and "died on SIG" in row["reason"] and "IREE checks no index" in row["reason"]


def test_dynamic_shapes_are_profiled_at_the_given_size(cli):
    """iree-org/iree 19518: IREE writes no benchmark for such a dispatch."""
    line = f"profile {sources.write('scaled.mlir', sources.SCALED)} -r 2 --format json"
    assert "give its size with --input" in cli(line).err
    (kernel,) = cli(f"{line} --input 1000x2xf32=1 --input 2.5").rows[0]["kernels"]
    assert kernel["calls"] == 1 and kernel["median_ns"] > 0


def test_a_buffer_that_lives_for_one_call_is_in_the_peak():
    (row,) = tilegauge.profile(compiled(SPIKE), repeat=1, warmup=False).results
    for kind in ("rss", "anon"):
        assert 32 << 20 <= row[f"peak_{kind}_bytes"] - row[f"interpreter_{kind}_bytes"] < 60 << 20
    assert row["device_peak_bytes"] >= 32 << 20


@pytest.mark.skipif(not host_has_avx(), reason="needs an x86 CPU with AVX")
@pytest.mark.parametrize("cpu", ["generic", "host"])
def test_a_build_for_a_generic_cpu_is_pointed_out(cli, cpu):
    assert ("built for a generic CPU" in cli(f"profile {compiled(TWICE, cpu=cpu)} -r 2").out) == (cpu == "generic")


def test_next_steps_need_their_evidence():
    kernels = [{"name": "near", "share": 0.5, "roof_percent": 85}, {"name": "far", "share": 0.5, "roof_percent": 20}]
    kernels = [kernel | {"total_ns": 4e6, "calls": 1} for kernel in kernels]
    row = {"device": "local-task", "median_ns": 8e6, "cpu_percent": 190, "kernels": kernels[:1], "crowded": False}
    assert list(next_steps(row, 2, False, None)) == []
    assert list(next_steps(row | {"cpu_percent": 100}, 1, False, None)) == []
    row |= {"cpu_percent": 100, "dropped_records": 5, "kernels": kernels}
    idle, dropped, slow = next_steps(row, 2, False, None)
    assert "Only one thread" in idle and "dropped 5 records" in dropped
    assert "Worth tuning: far." in slow and "3.00 ms" in slow


def test_a_model_that_hangs_or_does_not_compile_is_a_finding(cli):
    hung = cli(f"profile {compiled(sources.ENDLESS)} --input 4xf32=1 --timeout 1s")
    assert hung.status == 1 and "did not return in 1 s; raise --timeout" in hung.out
    broken = cli("profile", sources.write("typo.mlir", "func.fun"))
    assert broken.status == 1 and "compile_failed: line 1" in broken.out


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("counter"))
        return Path(compiled(ODD_TYPES)).absolute()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input 5xi32=1", "input 0 must be tensor<4xi32>"),
        ("--feed-back 1=0", "output 1 (tensor<4xf32>) does not fit input 0"),
        ("--feed-back 2=0", "there is no output 2"),
        ("-d torq", "give --python the interpreter of an environment that has torq-runtime"),
        ("-d nonesuch", "has no driver 'nonesuch'; choose another with -d"),
        ("--python /nowhere/python", "cannot run /nowhere/python"),
        ("--dim batch=1", "--dim is for a framework's model"),
        ("--peer", "it needs the .onnx, .pt2, .tflite or .jax file"),
        ("--iree-opt-level=O3", "is compiled already"),
        ("-r 0", "repeat must be 1 or more"),
        ("--runtime-flags --nonesuch=1", "does not take one of --runtime-flags"),
    ],
)
def test_mistakes_get_the_cause_and_the_cure(cli, counter, flags, message):
    outcome = cli(f"profile {counter} --function count {flags}")
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1


def test_other_files(cli, counter):
    Path("text.vmfb").write_text("hello")
    assert "is not a compiled IREE module" in cli("profile text.vmfb").err
    Path("cut.vmfb").write_bytes(counter.read_bytes()[:2000])
    assert "is damaged" in cli("profile cut.vmfb").err
    assert "no such file" in cli("profile missing.onnx").err

"""`tune` names the fewest flags that earn a stock winner's gain."""

import subprocess

import pytest
from kernels import sources

import tilegauge
from tilegauge.compiler.install import find_toolchain
from tilegauge.tuning.needed_flags import spelled_out

REASSOCIATE = "--iree-llvmcpu-reassociate-fp-reductions"
# IREE's default adds these one after another, which takes several times as long as adding vectors.
LONG_SUM = """func.func @main(%x: tensor<1000000xf32>) -> tensor<f32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<f32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<f32>) -> tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<1000000xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}"""


@pytest.mark.fast
def test_a_level_is_spelled_out_as_the_compiler_defines_it():
    help = subprocess.check_output([find_toolchain().compiler, "--help"], text=True)
    o0, o1, o2, o3 = (set(spelled_out([f"--iree-opt-level=O{level}", "--other"], help)) for level in range(4))
    assert {"--other"} == o0 < o1 < o2 < o3 and REASSOCIATE in o2 - o1


@pytest.mark.idle
def test_a_long_sum_owes_its_gain_to_reassociation_and_its_kernel_shows_it(brief):
    (row,) = tilegauge.tune(sources.write("sum.mlir", LONG_SUM), budget="10m", fresh=True).results
    assert "o3" in row["config"] and row["needed_flags"] == [REASSOCIATE] and row["needed_flags_speedup"] > 2
    (kernel,), (change,) = row["kernels"], row["kernel_changes"]
    assert kernel["default_median_ns"] > 2 * kernel["median_ns"] and change["base_total_ns"] > 2 * change["total_ns"]

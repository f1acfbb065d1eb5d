"""--iree-bin-dir"""

from pathlib import Path

import pytest

from tilegauge import Matmul

pytestmark = pytest.mark.fast

LINE = "bench matmul --m 8 --n 16 --k 8 --dtype bf16 --format json --iree-bin-dir"
ROOFS = ("gflops", "cache_gbps", "memory_gbps")


def test_its_programs_compile_verify_and_time(cli, own_build):
    (row,) = cli(LINE, own_build.folder).rows
    assert row["status"] == "ok" and row["median_ns"] > 0
    assert own_build.calls("iree-compile", "module.vmfb") and own_build.calls("iree-benchmark-module")

    # It is that build's answer which is judged, and its death that is reported.
    own_build.wrap("iree-run-module", 'case "$*" in *output0.bin*) head -c 256 /dev/zero >output0.bin; exit; esac')
    assert cli(LINE, own_build.folder).rows[0]["status"] == "wrong"
    own_build.wrap("iree-run-module", 'case "$*" in *--module*) kill -SEGV $$; esac')
    (row,) = cli(LINE, own_build.folder).rows
    assert (row["status"], row["reason"]) == ("crashed", "iree-run-module died on SIGSEGV")
    assert str(own_build.folder) in Path(row["reproducer"], "run.sh").read_text()


def test_a_model_is_profiled_by_them(cli, own_build, monkeypatch):
    monkeypatch.setattr("tilegauge.runtime.runner.Runner.roofs", lambda *_: dict.fromkeys(ROOFS, 1.0))
    Path("m.mlir").write_text(Matmul(m=8, n=16, k=8).scenario().program.source)
    line = "profile m.mlir -r 3 --input 8x8xf32=1 --input 8x16xf32=2 --format json --iree-bin-dir"
    (row,) = cli(line, own_build.folder, "--expected-output", "8x16xf32=16").rows
    assert (row["status"], row["calls"], len(row["kernels"])) == ("ok", 3, 1)
    assert own_build.calls("iree-compile", "m.mlir") and own_build.calls("iree-benchmark-module", "profiling")
    assert "need Python bindings" in cli(line, own_build.folder, "--no-device-io").err


def test_a_folder_without_them_is_refused(cli, own_build):
    assert "there is no folder" in cli(LINE, "nowhere").err
    (own_build.folder / "iree-run-module").unlink()
    outcome = cli(LINE, own_build.folder)
    assert outcome.status == 2 and "has no iree-run-module" in outcome.err


def test_a_side_that_is_a_build_runs_on_its_own_programs(cli, own_build):
    line = "compare matmul --m 8 --n 16 --k 8 -j 1 --budget 0.1s --threshold 10000% --format json --iree-b"
    (row,) = cli(line, own_build.folder.parent).rows
    assert (row["base_status"], row["status"]) == ("ok", "ok") and row["ratio"]
    assert own_build.calls("iree-run-module", "--module") and own_build.calls("iree-benchmark-module", "--module")


def test_a_comparison_on_its_programs_does_not_vouch_for_a_state(cli, own_build):
    Path("total.mlir").write_text("""util.global private mutable @total = dense<0.0> : tensor<4xf32>
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %total = util.global.load @total : tensor<4xf32>
      %y = arith.addf %x, %total : tensor<4xf32>
      util.global.store %y, @total : tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    line = "compare total.mlir -j 1 --budget 0.1s --threshold 10000% --format json --iree-b"
    (row,) = cli(line, own_build.folder.parent).rows
    assert row["status"] == "unverified" and "show no state" in row["reason"]

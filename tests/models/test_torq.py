"""`profile` through Torq's own runtime, on its simulator."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
from needs import require

import tilegauge
from tilegauge import Matmul
from tilegauge.compiler.install import find_toolchain
from tilegauge.runtime.worker import calls, meters

SOURCE = Matmul(m=32, n=64, k=48, dtype="i8").scenario().program.source


@pytest.fixture(scope="module")
def python():
    path = Path(__file__).resolve().parents[2] / "build" / "torq" / "bin" / "python"
    require(path.exists(), "Torq; run `.ci/torq-env build/torq`")
    assert subprocess.run([path, "-I", "-c", "import tilegauge"], capture_output=True).returncode != 0
    return str(path)


def test_a_module_finds_its_device_and_the_simulator_is_named(cli, python):
    subprocess.run([Path(python).with_name("torq-compile"), "-", "-o", "m.vmfb"], input=SOURCE.encode(), check=True)
    line = f"profile m.vmfb --python {python} -r 5 --input 32x48xi8=1 --input 48x64xi8=2 --expected-output 32x64xi32=96"
    outcome = cli(f"{line} -o out.json --capture trace.csv")
    (row,) = tilegauge.load("out.json").results
    assert (outcome.status, row["status"], row["device"], row["simulated"], row["calls"]) == (0, "ok", "torq", True, 5)
    assert "simulator" in outcome.out and row["npu_percent"] is None
    (kernel,) = row["kernels"]
    assert "matmul" in kernel["name"] and kernel["calls"] == 1 and 0 < kernel["npu_share"] <= 1
    assert "DISPATCH_BEGIN" in Path("trace.csv").read_text()

    # The user's flags come last, so they win.
    aborted = cli(f"{line} --tda cpu --runtime-flags --torq_hw_type=sim --torq_hw_type=astra_machina")
    assert aborted.status == 2 and "no such Torq hardware" in aborted.err
    assert "torq-runtime" in cli("profile m.vmfb").err


def test_a_source_is_compiled_by_that_environment(python):
    Path("m.mlir").write_text(SOURCE)
    lhs, rhs = (np.random.default_rng(0).integers(-3, 4, shape, np.int8) for shape in ((32, 48), (48, 64)))
    options = {"inputs": [lhs, rhs], "expected_outputs": [lhs.astype(np.int32) @ rhs], "tda": "cpu", "device_io": False}
    (row,) = tilegauge.profile("m.mlir", device="torq", python=python, repeat=2, **options).results
    assert row["status"] == "ok" and row["kernels"] and row["device_peak_bytes"] > 0


def test_modules_of_another_release_are_explained_both_ways(cli, python):
    """iree-org/iree 21544. Torq's wheels are IREE 3.10."""
    for module, tool in {
        "new.vmfb": find_toolchain().compiler,
        "old.vmfb": Path(python).with_name("iree-compile"),
    }.items():
        command = [tool, "-", "--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host", "-o", module]
        subprocess.run(command, input=SOURCE.encode(), check=True)
    for line in (f"profile new.vmfb --python {python}", "profile old.vmfb"):
        outcome = cli(line)
        assert outcome.status == 2 and "compiled by another release of IREE" in outcome.err
    (row,) = cli(f"profile old.vmfb --python {python} -r 2 --format json").rows
    assert row["median_ns"] > 0 and "too old to record kernels" in row["kernels_reason"]


def test_npu_time_is_the_growth_of_torqs_counter(monkeypatch):
    counter = Path("torq_inference_time")
    counter.write_text("1000\n")
    monkeypatch.setattr(meters, "TORQ_BUSY_US", str(counter))
    call = itertools.repeat(lambda: counter.write_text(f"{int(counter.read_text()) + 250}\n"))
    reply = calls.time_calls(call, duration_ns=10**10, most=4)
    assert reply["npu_ns"] == 4 * 250_000

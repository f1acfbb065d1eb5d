"""The executables and benchmarks that iree-compile dumps, as inputs."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilegauge
from tilegauge.compiler.install import find_toolchain
from tilegauge.core.errors import TilegaugeWarning

HOST = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
HOST.append("--iree-llvmcpu-target-cpu=host")


def dump(source, *flags):
    folders = [f"--iree-hal-dump-executable-{kind}-to={kind}" for kind in ("sources", "benchmarks")]
    subprocess.run([find_toolchain().compiler, *HOST, *folders, *flags, source, "-o", "model.vmfb"], check=True)


@pytest.mark.parametrize("kind", ["sources", "benchmarks"])
def test_a_dump_is_timed_with_its_causes(cli, shared, kind):
    dump(shared / "cases" / "long_sum.mlir")
    (path,) = Path(kind).iterdir()
    for line in ("profile -r 3", "bench --causes"):
        (row,) = cli(f"{line} {path} --format json").rows
        (kernel,) = row["kernels"]
        assert row["median_ns"] and "dependence" in [cause["kind"] for cause in kernel["causes"]]
    refused = cli(f"bench {path} --target vulkan --compile-only")
    assert refused.status == 2 and "give --target cpu" in refused.err


@pytest.mark.parametrize("kind", ["sources", "benchmarks"])
def test_an_extracted_dump_computes_what_its_kernel_did_at_its_offset(cli, shared, stock_tools, kind):
    dump(shared / "cases" / "three_kernels.mlir")
    (path,) = Path(kind).glob("*dispatch_2*")
    assert "2_matmul" in json.loads(cli(f"extract {path} -o hot --format json").out)["kernel"]
    buffer, weights, result = (np.load(f"hot/{name}.npy") for name in ("input0", "input1", "expected0"))
    assert buffer.size > 128 * 512  # the model keeps another tensor before the operand
    np.testing.assert_allclose(result, buffer[-128 * 512 :].reshape(128, 512) @ weights, atol=1e-3)
    assert subprocess.run(["sh", "hot/run.sh"], env=stock_tools, capture_output=True).returncode == 0


def test_an_open_size_is_made_up_and_named():
    type = "tensor<?xf32>"
    Path("m.mlir").write_text(f"func.func @f(%x: {type}) -> {type} {{ %y = math.exp %x : {type}\nreturn %y : {type} }}")
    dump("m.mlir")
    (path,) = Path("sources").iterdir()
    x = np.linspace(-1, 1, 128, dtype=np.float32)
    with pytest.warns(TilegaugeWarning, match="a size of 128"):
        (row,) = tilegauge.profile(path, inputs=[x], expected_outputs=[np.exp(x)], repeat=3).results
    assert row["status"] == "ok"


def test_data_tiled_dumps_run(cli, shared):
    dump(shared / "cases" / "three_kernels.mlir", "--iree-opt-data-tiling")
    paths = [*Path("sources").glob("*dispatch_0*"), *Path("benchmarks").glob("*encoding_1*")]
    assert [bool(row["median_ns"]) for row in cli("bench --format json", *paths).rows] == [True, True]

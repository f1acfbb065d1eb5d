"""One kernel of a model, as a folder that stock IREE runs."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx

import tilegauge

NETWORK = """g (float[n,16] x) => (float[n,8] y) {
    [first] a = MatMul(x, w)  t = Tanh(a)  [soft] s = Softmax(t)  [second] y = MatMul(s, v)
}"""
W, V = normal(16, 48), normal(48, 8)


@pytest.fixture
def model():
    np.savez("case.npz", x=normal(5, 16))
    return save_onnx(NETWORK, "net.onnx", w=W, v=V)


def run_script(folder, environment):
    return subprocess.run(["sh", f"{folder}/run.sh"], env=environment, capture_output=True, text=True)


def test_it_has_the_values_of_a_real_run_and_its_check_can_fail(cli, model, stock_tools):
    outcome = cli("extract net.onnx --case case.npz --kernel *matmul* -o", "hot spot")
    assert outcome.status == 0 and "0_matmul_5x48x16, from first" in outcome.out and "2_matmul" in outcome.out
    folder, x = Path("hot spot"), np.load("case.npz")["x"]
    np.testing.assert_array_equal(np.load(folder / "input0.npy"), x)
    np.testing.assert_allclose(np.load(folder / "expected0.npy"), np.tanh(x @ W), atol=1e-5)
    assert "lowering_config" in (folder / "configured.mlir").read_text() and "fma" in (folder / "kernel.ll").read_text()
    assert "matmul" in (folder / "kernel.s").read_text() and "softmax" not in (folder / "source.mlir").read_text()
    (folder / "tuned.vmfb").unlink()
    script = run_script(folder, stock_tools)
    assert script.returncode == 0 and "[SUCCESS]" in script.stdout and "BM_main" in script.stdout
    np.save(folder / "input0.npy", -x)
    assert run_script(folder, stock_tools).returncode != 0
    again = cli("extract net.onnx --case case.npz -o", folder)
    assert again.status == 2 and "input0.npy is not as `extract` wrote it" in again.err
    np.testing.assert_array_equal(np.load(folder / "input0.npy"), -x)
    (folder / "input0.npy").unlink()

    found = json.loads(cli("extract net.onnx --case case.npz --kernel soft --format json -o", folder).out)
    assert "softmax" in found["kernel"] and sorted(path.name for path in folder.iterdir()) == found["files"]
    assert "input1.npy" not in found["files"]


def test_a_rewrite_with_an_open_size_comes_out_of_a_folder(model, stock_tools):
    tilegauge.build(model, output="built", dims={"n": [3, 7]})
    found = tilegauge.extract("built/net", kernel="rewrite_*x48x16", output="hot", cases=["case.npz"])
    assert found.notes == [] and np.load("hot/input0.npy").shape == (5, 16)
    assert "[SUCCESS]" in run_script("hot", stock_tools).stdout


@pytest.mark.parametrize(
    ("flags", "file", "instruction"),
    [("--arch cortex-a76", "kernel.s", "fmla"), ("--target cuda --arch sm_80", "kernel.ptx", ".entry")],
)
def test_a_kernel_that_cannot_run_here_gets_random_inputs(cli, model, flags, file, instruction):
    outcome = cli(f"extract net.onnx --dim n=4 {flags} -o hot")
    if "expected0" in outcome.out:
        pytest.skip("this machine runs it")
    assert outcome.status == 0 and "The inputs are random" in outcome.out
    assert instruction in Path("hot", file).read_text() and "expected" not in Path("hot/run.sh").read_text()


def test_mistakes(cli, model):
    outcome = cli("extract net.onnx --dim n=4 --kernel *conv* -o hot")
    assert outcome.status == 2 and "0_matmul_4x48x16" in outcome.err and not Path("hot").exists()
    before = sorted(Path().iterdir())
    assert "holds other files" in cli("extract net.onnx --dim n=4 -o .").err and sorted(Path().iterdir()) == before


def test_the_dispatch_that_does_not_compile_is_the_one_written(shared, stock_tools):
    model, flags = shared / "cases" / "second_fails_in_f64.mlir", ["--iree-input-demote-f64-to-f32=false"]
    assert "dispatch_1" in tilegauge.extract(model, compile_flags=flags, output="hot").kernel
    assert "math.erf" in run_script("hot", stock_tools).stderr
    assert "dispatch_2" in tilegauge.extract(model, kernel="2_*", compile_flags=flags, output="other").kernel


def test_a_data_tiled_matmul_comes_with_its_packing(model, stock_tools):
    flags = ["--iree-opt-data-tiling"]
    found = tilegauge.extract(model, kernel="first", cases=["case.npz"], compile_flags=flags, output="hot")
    assert found.notes == [] and "flow.tensor.encode" in Path("hot/source.mlir").read_text()
    np.testing.assert_array_equal(np.load("hot/input1.npy"), W)
    np.testing.assert_allclose(np.load("hot/expected0.npy"), np.tanh(np.load("case.npz")["x"] @ W), atol=1e-5)
    assert "mmt4d" in Path("hot/configured.mlir").read_text() and "[SUCCESS]" in run_script("hot", stock_tools).stdout


def test_the_assembly_is_the_kernel_and_what_it_calls(shared):
    def functions():
        return [line for line in Path("hot/kernel.s").read_text().splitlines() if line[0] not in " ."]

    found = tilegauge.extract(shared / "cases" / "long_sum.mlir", output="hot")
    assert [name[: len(found.kernel)] for name in functions()] == [found.kernel]
    Path("hot").rename("sum")
    type = "tensor<8xf32>"
    body = f"%y = arith.remf %x, %z : {type}\nreturn %y : {type}"
    Path("m.mlir").write_text(f"func.func @f(%x: {type}, %z: {type}) -> {type} {{ {body} }}")
    tilegauge.extract("m.mlir", output="hot")
    assert 1 < len(functions()) < 5

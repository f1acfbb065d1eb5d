"""From a delivered folder to its answers, without tilegauge."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from needs import require

import tilegauge
from tilegauge import Matmul
from tilegauge.runtime.emulation import wheel_folder

ARM_BUILD = Path(__file__).parents[2] / "build/arm"
NETWORK = """
net (float[tokens,16] x, int64[tokens] "ids:0") => (float[tokens,24] y, bool[tokens,24] signs) {
    zero = Constant <value = float {0}> ()
    rows = Gather (table, "ids:0")
    both = Add (x, rows)
    product = MatMul (both, w)
    y = Tanh (product)
    picked = Gather (wide, "ids:0")
    signs = Greater (picked, zero)
}
"""
INPUTS = {"x": normal(5, 16), "ids:0": np.array([3, 0, 9, 1, 1])}
CALL = """
import sys
sys.modules["tilegauge"] = None
import model, numpy
numpy.savez(sys.argv[2], **model.load()(**numpy.load(sys.argv[1])))
"""


def network(path="net.onnx", scale=1):
    return save_onnx(NETWORK, path, table=normal(10, 16), w=normal(16, 24) / 4 * scale, wide=normal(10, 24))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    model = network(root / "net.onnx")
    (row,) = tilegauge.build(model, output=root / "out", dims={"tokens": [4, 12]}, threads=1, cache_dir=root).results
    assert (row["status"], row["median_ns"]) == ("ok", None) and row["config"].startswith("rewritten")
    return root / "out/net"


@pytest.fixture
def folder(built):
    shutil.copytree(built.parent, "out")
    return Path("out/net")


@pytest.fixture
def arm_runtime(own_cache):
    """The cache has IREE's runtime for Arm, so that nothing is fetched."""
    require((ARM_BUILD / "release").exists(), "IREE's programs for aarch64; run `.ci/arm-env build/arm`")
    wheel = wheel_folder("aarch64", own_cache)
    wheel.parent.mkdir(parents=True)
    wheel.symlink_to((ARM_BUILD / "wheel").resolve())


def loader(folder):
    return runpy.run_path(str(folder / "model.py"))


def called(folder):
    np.savez("inputs.npz", **INPUTS)
    files = [Path(name).absolute() for name in ("inputs.npz", "outputs.npz")]
    subprocess.run([sys.executable, "-c", CALL, *files], cwd=folder, check=True)
    return dict(np.load("outputs.npz"))


def assert_answers_of(model, outputs):
    y, signs = onnx_answers(model, INPUTS.values())
    np.testing.assert_allclose(outputs["y"], y, atol=1e-5)
    np.testing.assert_array_equal(outputs["signs"], signs, strict=True)


@pytest.mark.fast
def test_a_folder_is_called_by_name_without_tilegauge(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    ports = [(port["name"], port["dtype"], port["shape"]) for port in manifest["inputs"] + manifest["outputs"]]
    assert ports[:3] == [("x", "float32", ["tokens", 16]), ("ids:0", "int64", ["tokens"]), ("y", "float32", [None, 24])]
    assert (manifest["function"], manifest["threads"]) == ("main", 1) and manifest["iree"].startswith("3.")
    assert (manifest["format"], manifest["precision"], manifest["has_state"]) == (2, "f32", False)
    assert any(guard.startswith("ids:0: an index lies outside") for guard in manifest["guards"])
    assert_answers_of(network(), called(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(5, 15)}, r"x must be float32 of shape \[tokens=5, 16\], and is float32 of shape \[5, 15\]"),
        ({"x": normal(4, 16)}, r"ids:0 must be int64 of shape \[tokens=4\]"),
        ({"x": np.zeros((5, 16))}, "and is float64"),
        ({"z": 1}, "the inputs are x, ids:0; not x, ids:0, z"),
    ],
)
@pytest.mark.fast
def test_wrong_inputs_are_refused(built, change, message):
    with pytest.raises(ValueError, match=message):
        loader(built)["load"]()(**INPUTS | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "has format 3"),
        ({"cpu_features": ["avx512pf"]}, "needs a CPU with avx512pf"),
        ({"iree": "99.0.0"}, "from IREE 99.0.0"),
    ],
)
def test_a_machine_that_cannot_run_it_is_refused(folder, change, message):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(RuntimeError, match=message):
        loader(folder)["load"]()


def test_new_weights_keep_the_rules_and_run_is_what_tells_the_weights_apart(folder, cli):
    (row,) = cli(f"build {folder} {network('next.onnx', scale=2)} -o again --format json").rows
    assert row["config"] == "the folder's own"
    assert Path("again/next/rewrites.mlir").read_bytes() == (folder / "rewrites.mlir").read_bytes()
    assert_answers_of("next.onnx", called(Path("again/next")))
    (row,) = cli("check again next.onnx --run --format json").rows
    assert (row["status"], row["checked_against"]) == ("ok", "onnxruntime and default build")
    shutil.copy("again/next/tuned.vmfb", folder)
    for outcome in (cli(f"check {folder} --run"), cli(f"check {folder}")):
        assert outcome.status == 1 and "wrong" in outcome.out


def test_check_says_why_it_ran_nothing_and_fails_for_that_only_on_request(folder, cli):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"cpu_features": ["avx512pf"]}))
    outcome = cli(f"check {folder} --format json")
    assert (outcome.status, outcome.rows[0]["status"]) == (0, "compiled") and "avx512pf" in outcome.rows[0]["reason"]
    demanded = cli(f"check {folder} --run")
    assert demanded.status == 2 and "could not be run" in demanded.err


def test_the_manifest_alone_has_the_sizes_the_bounds_and_what_is_fed_back(cli):
    text = "g (float[batch,16] x) => (float[batch,16] y) { y = MatMul(x, w) }"
    line = "--dim batch=3 --atol 0.5 --feed-back y=x"
    assert cli(f"build {save_onnx(text, w=normal(16, 16) / 4)} {line} -o out").status == 0
    folder = Path(shutil.move("out/model", "alone"))
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["fixed_dims"], manifest["fed_back"]) == ({"batch": 3}, [[0, 0]])
    assert cli("check alone model.onnx").status == 0
    tilegauge.build(folder, save_onnx(text, w=normal(16, 16) / 4.001), output="near")
    shutil.copy("near/model/tuned.vmfb", folder)
    assert cli("check alone").status == 0
    (folder / "manifest.json").write_text(json.dumps(manifest | {"bounds": {"rtol": None, "atol": 1e-6}}))
    assert cli("check alone").status == 1


def test_a_folder_in_bf16_is_checked_as_one_and_gives_one_only_on_request(cli, fast_bf16):
    model = save_onnx("g (float[64,64] x) => (float[64,48] y) { y = MatMul(x, w) }", w=normal(64, 48))
    x, errors = normal(64, 64), {}
    lines = {"first": f"{model} --precision bf16", "kept": "first/model --precision bf16", "unasked": "first/model"}
    for output, line in lines.items():
        (row,) = cli(f"build {line} -o {output} --format json").rows
        errors[output] = np.abs(tilegauge.load_model(output)(x=x)["y"] - onnx_answers(model, [x])[0]).max()
        precision = json.loads(Path(output, "model/manifest.json").read_text())["precision"]
        assert precision == ("f32" if output == "unasked" else "bf16")
        assert (row["config"] == "the folder's own") == (output == "kept")
    assert errors["unasked"] < 1e-4 < 1e-2 < errors["kept"] and "--precision bf16" in row["note"]
    for line in ("check first --run", f"check first {model}"):
        assert cli(line, "--format=json").rows[0]["status"] == "ok"
    shutil.copy("first/model/tuned.vmfb", "unasked/model")
    assert cli("check unasked --format json").rows[0]["status"] == "wrong"


def test_the_loader_packs_four_bit_integers():
    Path("m.mlir").write_text("""func.func @main(%x: tensor<6xi4>) -> tensor<6xi32> {
      %y = arith.extsi %x : tensor<6xi4> to tensor<6xi32>
      return %y : tensor<6xi32>
    }""")
    tilegauge.build("m.mlir", output="out")
    values = [-8, 7, 0, -1, 3, 2]
    assert tilegauge.load_model("out")(input0=np.array(values, "int4"))["output0"].tolist() == values


def test_a_folder_for_arm_is_right_under_qemu_and_refused_here(folder, cli, arm_runtime):
    outcome = cli(f"build {folder} --arch cortex-a76 -o pi --format json")
    assert (outcome.status, outcome.rows[0]["status"], outcome.rows[0]["checked_against"]) == (0, "ok", "default build")
    manifest = json.loads(Path("pi/net/manifest.json").read_text())
    assert manifest["inputs"] == json.loads((folder / "manifest.json").read_text())["inputs"]
    assert "dotprod" in manifest["cpu_features"]
    assert Path("pi/net/rewrites.mlir").read_bytes() != (folder / "rewrites.mlir").read_bytes()
    assert cli("check pi --format json").rows[0]["status"] == "ok"
    with pytest.raises(RuntimeError, match="the module is for aarch64"):
        loader(Path("pi/net"))["load"]()
    for number, array in enumerate(INPUTS.values()):
        np.save(f"{number}.npy", array)
    files = ["--input=@0.npy", "--input=@1.npy", "--output=@y.npy", "--output=@signs.npy"]
    subprocess.run([ARM_BUILD / "iree-run-module", "--module=pi/net/tuned.vmfb", "--function=main", *files], check=True)
    assert_answers_of(network(), {name: np.load(f"{name}.npy") for name in ("y", "signs")})


def test_a_wrong_module_for_arm_is_found_under_qemu(cli, arm_runtime):
    model = save_onnx("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    outcome = cli(f"build {model} --arch cortex-a76 --input 3xf32=1 --expected-output 3xf32=1 --format json")
    assert (outcome.status, outcome.rows[0]["status"]) == (1, "wrong") and not Path("built/model").exists()


def test_a_folder_is_a_model_for_profile_and_compare(folder, cli, quick):
    result = tilegauge.profile("out")
    (row,) = result.results
    assert (row["name"], row["open_dims"], result.settings["threads"]) == ("net", {"tokens": [4, 12]}, 1)
    assert any(kernel["name"].startswith("rewrite_0") for kernel in row["kernels"])
    np.savez("inputs.npz", **INPUTS)
    (row,) = cli(f"compare {network()} {folder} --case inputs.npz --budget 0.1s --threshold 1000% --format json").rows
    assert row["status"] == "ok" and row["ratio"] > 0


def test_a_tuned_kernel_gets_a_loader_too(short_search):
    (row,) = tilegauge.tune(Matmul(m=4, n=8, k=2, dtype="bf16"), budget="1s", output="out").results
    lhs, rhs = np.ones((4, 2), "bfloat16"), np.full((2, 8), 3, "bfloat16")
    outputs = loader(Path("out", row["folder"]))["load"]()(input0=lhs, input1=rhs)
    np.testing.assert_array_equal(outputs["output0"], np.full((4, 8), 6, "bfloat16"), strict=True)


def test_a_module_with_scratch_memory_in_two_branches_is_rebuilt_to_the_same_bytes(stock_tools):
    text = """net (float[1,32,16,16] x) => (float[1,32,16,16] y, float[1,48,16,16] z) {
        y = Conv<pads=[1,1,1,1]>(x, v) z = Conv<pads=[1,1,1,1]>(x, w) }"""
    model = save_onnx(text, Path("net.onnx"), v=normal(32, 32, 3, 3), w=normal(48, 32, 3, 3))
    (row,) = tilegauge.build(model, output="out", arch="x86-64-v3", threads=2).results
    assert "2 winograd" in row["config"] and "partitioning-favor" in Path("out/net/flags.txt").read_text()
    command = ["iree-compile", "@flags.txt", "source.mlirbc", "-o", "again.vmfb"]
    subprocess.run(command, cwd="out/net", env=stock_tools, check=True)
    assert Path("out/net/again.vmfb").read_bytes() == Path("out/net/tuned.vmfb").read_bytes()

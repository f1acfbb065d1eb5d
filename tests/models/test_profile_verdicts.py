"""`profile` holds a model to whatever reference there is, unasked."""

import shutil

import pytest
from graphs import normal, save_onnx
from kernels import sources
from kernels.test_own_mlir import SPOILER

import tilegauge

pytestmark = pytest.mark.usefixtures("quick")

NETWORK = "net (float[8,16] x) => (float[8,24] y) { z = MatMul(x, w) y = Relu(z) }"


def profiled(model, **options):
    (row,) = tilegauge.profile(model, **options).results
    return row["status"], row.get("checked_against")


def spoiling():
    return [f"--iree-preprocessing-transform-spec-filename={sources.write('spoiler.mlir', SPOILER)}"]


def test_a_model_is_held_to_its_framework_which_is_timed_only_on_request():
    model = save_onnx(NETWORK, "net.onnx", w=normal(16, 24))
    (row,) = tilegauge.profile(model).results
    assert (row["status"], row["checked_against"]) == ("ok", "onnxruntime") and "peer_median_ns" not in row
    in_bf16 = [f"--iree-global-opt-demote-contraction-inputs-{flag}" for flag in ("operations=all", "type=bf16")]
    assert profiled(model, compile_flags=in_bf16) == ("wrong", "onnxruntime")


def test_mlir_is_held_to_the_build_without_the_flags():
    source = sources.write("own.mlir", sources.matmul())
    assert profiled(source) == ("unverified", None)
    assert profiled(source, compile_flags=["--iree-opt-data-tiling"]) == ("ok", "default build without your flags")
    assert profiled(source, compile_flags=spoiling()) == ("wrong", "default build without your flags")


def test_a_folder_is_held_to_the_default_build_of_its_source():
    for name, scale in (("net", 1), ("other", 1.01)):
        tilegauge.build(save_onnx(NETWORK, f"{name}.onnx", w=scale * normal(16, 24)), output="out")
    assert profiled("out/net") == ("ok", "default build")
    shutil.copyfile("out/other/tuned.vmfb", "out/net/tuned.vmfb")
    assert profiled("out/net") == ("wrong", "default build")

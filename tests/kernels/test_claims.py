"""Workgroups that claim their numbers by their cores still take each number, on any threads."""

import platform
import subprocess

import numpy as np
import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge.compiler.build import REPEAT_FLAG
from tilegauge.compiler.install import find_toolchain
from tilegauge.ir.sizes import Symbol, size_of
from tilegauge.ir.types import I32, TensorType
from tilegauge.ir.writing.claims import launched_count
from tilegauge.ir.writing.emit import Function
from tilegauge.ir.writing.executable import Executable
from tilegauge.runtime.worker.placement import LoadedModule
from tilegauge.runtime.worker.runtime import HalDevice, as_array, as_value, mapped

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 tells a workgroup its core")

ROW = 4096
HOST = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]


@pytest.mark.fast
@pytest.mark.parametrize(("shares", "repeats"), [(2, 1), (5, 1), (5, 3)])
def test_every_number_is_taken(shares, repeats):
    rows = size_of(Symbol("rows", (8,)))
    fn = Function([type := TensorType((rows, ROW), I32)])
    fn.claiming_threads, code = shares, Executable([type], [type], rows)
    code.store(code.load(code.inputs[0], code.workgroup * ROW, 1), code.outputs[0], code.workgroup * ROW)
    source = fn.text(fn.dispatch("first_column", code, fn.arguments)[0])
    assert "atomic_rmw" in source
    flags = [*HOST, "--iree-llvmcpu-target-cpu=generic", f"{REPEAT_FLAG}={repeats}", "-o", "claims.vmfb"]
    subprocess.run([find_toolchain(None).compiler, "-", *flags], input=source.encode(), check=True)
    rng = np.random.default_rng(0)
    for threads in (1, 2, 7):
        module = LoadedModule(device := HalDevice("local-task", threads), mapped("claims.vmfb"), {})
        for count in (1, 2, 3, 5, 11, 17, 41, 70):
            x = rng.integers(1 << 30, size=(count, ROW), dtype=np.int32)
            (item,) = device.items(module.call(module.route("main"), [device.upload(as_value(x))]))
            np.testing.assert_array_equal(as_array(device.download(item))[:, 0], x[:, 0])
            del item


@pytest.mark.fast
def test_threads_that_take_several_workgroups_at_once_take_equally_many():
    assert [launched_count(needed, 2) for needed in (0, 1, 15, 16, 17, 24, 33)] == [0, 1, 15, 16, 32, 32, 48]


def test_a_model_claims_in_its_layers_and_not_in_what_packs_its_weights(tmp_path):
    text = """net (float[1,16,32,32] x) => (float[1,16,64,64] y) {
        y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w) }"""
    model = save_onnx(text, "net.onnx", w=normal(16, 16, 4, 4))
    assert tilegauge.build(model, output="out", threads=4).results[0]["status"] == "ok"
    executables = (tmp_path / "out/net/rewrites.mlir").read_text().split("stream.executable private @")[1:]
    claims = {text.split()[0]: "%claims" in text.partition("util.func")[0] for text in executables}
    packers = [name for name in claims if "_phases_" in name or "panels" in name]
    assert packers and any(claims.values()) and not any(claims[name] for name in packers)

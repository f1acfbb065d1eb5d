"""Every kind of input, on releases of IREE that cannot read our bytecode."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from graphs import normal, save_onnx
from needs import require

import tilegauge
from tilegauge.compiler.exchange import require_read
from tilegauge.compiler.install import UnsupportedRelease, find_toolchain
from tilegauge.core.errors import TilegaugeWarning
from tilegauge.core.releases import find_iree
from tilegauge.ir.ops import parse

pytestmark = pytest.mark.usefixtures("releases")

QUICK = {"threads": 1, "budget": 0.1, "threshold": "10000%"}
NETWORK = "g (float[8,32] x) => (float[8,16] y) { [product] a = MatMul(x, w)  [soft] y = Softmax(a) }"


def onnx_file():
    return save_onnx(NETWORK, w=normal(32, 16))


def pytorch_file():
    require(find_spec("torch"), "PyTorch")
    import torch

    torch.export.save(torch.export.export(torch.nn.Linear(16, 8), (torch.zeros(4, 16),)), "model.pt2")
    return "model.pt2"


def jax_file():
    require(find_spec("jax"), "JAX")
    import jax

    exported = jax.export.export(jax.jit(lambda x: jax.numpy.tanh(x @ normal(16, 8))))(normal(4, 16))
    Path("model.jax").write_bytes(exported.serialize())
    return "model.jax"


def tflite_file():
    require(find_spec("ai_edge_litert") and find_spec("tosa_converter_for_tflite"), 'the "tflite" extra')
    return Path(__file__).parents[1] / "frameworks" / "float.tflite"


def bytecode_file():
    body = "%y = math.exp %x : tensor<64xf32>\nreturn %y : tensor<64xf32>"
    with open("model.mlirbc", "wb") as stream:
        parse(f"func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {{ {body} }}").raw.write_bytecode(stream)
    return "model.mlirbc"


def generated_op():
    return [tilegauge.Matmul(m=8, n=16, k=8)]


@pytest.mark.filterwarnings("ignore:.*has lowered it to linalg first")
@pytest.mark.parametrize("make", [onnx_file, pytorch_file, jax_file, tflite_file, bytecode_file, generated_op])
def test_both_sides_compile_and_run_on_their_own_release(make):
    result = tilegauge.compare(make(), iree_a="3.11", iree_b="3.12", **QUICK)
    (row,) = result.results
    assert (row["base_status"], row["status"]) == ("ok", "ok") and row["ratio"]
    assert "iree_runtime 3.11.0 in A, 3.12.0 in B" in " ".join(result.summary["warnings"])


@pytest.mark.parametrize("release", ["3.12", "3.13"])
def test_a_model_is_profiled_and_extracted(cli, release):
    model = onnx_file()
    result = json.loads(cli(f"profile {model} --iree {release} -r 3 --format json").out)
    (row,), machine = result["results"], result["machine"]
    assert row["status"] == "ok" and {node for one in row["kernels"] for node in one["nodes"]} == {"product", "soft"}
    assert machine["iree_compiler"].startswith(release) and machine["iree_runtime"].startswith(release)
    found = tilegauge.extract(model, iree=release, output="hot")
    assert (found.nodes, found.notes) == (["product"], []) and f"iree-{release}" in Path("hot/run.sh").read_text()
    assert "[SUCCESS]" in subprocess.run(["sh", "hot/run.sh"], capture_output=True, text=True).stdout


def test_a_folder_is_checked_by_an_older_release_but_not_by_one_without_specs(cli):
    tilegauge.build(onnx_file(), output="built")
    assert cli("check built/model --iree 3.12").status == 0
    refused = cli("check built/model --iree 3.11")
    assert refused.status == 2 and "cannot read the tuning specs" in refused.err


def test_an_op_of_our_import_that_a_release_lacks_is_neither_a_failure_nor_mended():
    model = save_onnx("g (float[4,32] x) => (float[4,32] y) { y = LayerNormalization(x, scale) }", scale=normal(32))
    with pytest.warns(TilegaugeWarning, match=r"IREE 3\.12.* does not take this model as tilegauge imports it"):
        (row,) = tilegauge.compare(model, iree_a="3.12", **QUICK).results
    assert (row["base_status"], row["status"]) == ("ok", "ok") and row["verdict"] != "mended"


def test_generated_mlir_that_a_release_cannot_parse_is_our_fault(common_cache):
    toolchain = find_toolchain(find_iree("3.11", common_cache).bin_dir)
    require_read(toolchain, "func.func @main() { return }")
    with pytest.raises(UnsupportedRelease, match="no fault of IREE's"):
        require_read(toolchain, "func.func @main() { linalg.of_a_later_release\nreturn }")


def test_a_comparison_gives_the_tiles_that_changed(shared):
    model = shared / "cases" / "three_kernels.mlir"
    (row,) = tilegauge.compare(model, iree_a="3.11", iree_b="3.12", arch="x86-64-v3", **QUICK).results
    changes = {one["what"]: one for kernel in row["kernels"] if "matmul" in kernel["name"] for one in kernel["changes"]}
    assert "[1, 1, 0]" in changes["tiles"]["a"] and "[8, 8, 0]" in changes["tiles"]["b"] and "hot loop" in changes

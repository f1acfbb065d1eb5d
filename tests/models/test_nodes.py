"""Which node of a model is slow, and which is wrong."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge.api.check import check
from tilegauge.compiler.batch import Batch
from tilegauge.frontends.importer import Node
from tilegauge.frontends.onnx import prepare
from tilegauge.frontends.onnx.expansion import Expansion
from tilegauge.measure.node_times import KernelRun, node_rows

pytestmark = pytest.mark.usefixtures("quick")
BLOCK = """g (float[1,32,28,28] x) => (float[1,10] y) {
    [big] c = Conv<pads=[2,2,2,2]>(x, w)  [act] r = Relu(c)
    [small] d = Conv(r, v)  [skip] s = Add(d, x)
    [pool] p = GlobalAveragePool(s)  f = Flatten(p)  [head] y = MatMul(f, u)
}"""


@pytest.mark.fast
def test_each_node_stands_beside_onnx_runtimes_with_what_either_fuses(cli):
    save_onnx(BLOCK, "net.onnx", w=normal(32, 32, 5, 5), v=normal(32, 32, 1, 1), u=normal(32, 10))
    outcome = cli("profile net.onnx --peer -o out.json -o out.html")
    (row,) = tilegauge.load("out.json").results
    nodes = {node["name"]: node for node in row["nodes"]}
    fused = {name: [other["name"] for other in node["fused"]] for name, node in nodes.items()}
    assert fused["big"] == ["act"] and fused["small"][0] == "skip" and nodes["big"]["op"] == "Conv"
    everyone = sorted(name for leader, others in fused.items() for name in (leader, *others))
    assert everyone == ["Flatten_5", "act", "big", "head", "pool", "skip", "small"]
    for key in ("median_ns", "peer_ns"):  # it has 25 times the work of any other
        assert max(nodes.values(), key=lambda node: node[key])["name"] == "big"
    losses = [node["median_ns"] - node["peer_ns"] for node in row["nodes"]]
    assert losses == sorted(losses, reverse=True)
    assert sum(node["peer_ns"] for node in row["nodes"]) == pytest.approx(row["peer_median_ns"], rel=0.01)
    in_kernels_ns = sum(kernel["total_ns"] for kernel in row["kernels"])
    assert sum(node["median_ns"] for node in row["nodes"]) == pytest.approx(in_kernels_ns, rel=0.01)
    assert " loss " in outcome.out and "big " in outcome.out and "act (Relu)" in Path("out.html").read_text()


def test_nodes_are_grouped_no_further_than_either_side_fuses_them():
    nodes = {"cast": Node("Cast"), "a": Node("MatMul", ("cast",)), "bias": Node("Add", ("a", "shape"))}
    nodes |= {"norm": Node("Norm", ("bias",)), "b": Node("MatMul", ("norm",)), "view": Node("Reshape", ("b",))}
    nodes = {"shape": Node("Shape", is_folded=True), **nodes}
    ours = [KernelRun(["a"], 50), KernelRun(["norm"], 5), KernelRun(["b"], 30), KernelRun(["b"], 30)]
    peers = [KernelRun(["cast"], 1), KernelRun(["a"], 20), KernelRun(["bias", "norm"], 9), KernelRun(["b"], 10)]
    rows = node_rows(nodes, ours, peers)
    assert [(row["name"], row["median_ns"], row["peer_ns"], [n["name"] for n in row["fused"]]) for row in rows] == [
        ("b", 60, 10, ["view"]),
        ("a", 50, 21, ["cast"]),
        ("norm", 5, 9, ["bias"]),
    ]


def fifty_layers():
    steps = [f"[mm{n}] a{n} = MatMul(x{n}, w{n})  [add{n}] b{n} = Add(a{n}, k)" for n in range(50)]
    steps = [
        f"{step}  [tanh{n}] t{n} = Tanh(b{n})  [skip{n}] x{n + 1} = Add(t{n}, x{n})" for n, step in enumerate(steps)
    ]
    weights = {f"w{n}": np.roll(normal(16, 16), n) / 16 for n in range(50)}
    return save_onnx(f"g (float[4,16] x0) => (float[4,16] x50) {{ {' '.join(steps)} }}", k=normal(16), **weights)


def plant(monkeypatch, faults):
    """The import gives IREE another op for each of these nodes, or its operands scaled by 1%."""

    def replaced(editor, node):
        if (op := faults.get(node.name)) == "scaled":
            return [editor.add(node.op_type, editor.add("Mul", node.inputs[0], np.float32(1.01)), *node.inputs[1:])]
        return op and [editor.add(op, *node.inputs)]

    monkeypatch.setattr(prepare, "REPAIRS", dict.fromkeys(("MatMul", "Add", "Tanh"), Expansion(replaced, "A B")))


@pytest.mark.parametrize("faults", [{"mm0": "scaled"}, {"tanh23": "Erf", "add40": "Sub"}, {"skip49": "Sub"}])
def test_a_planted_fault_is_located_and_written_as_a_model(cli, unrepaired, monkeypatch, faults):
    plant(monkeypatch, faults)
    whole_builds, outcomes = [], Batch.outcomes

    def counted(batch, seconds):
        whole_builds.extend(b for b in batch.builds if not b.stop_at and b.source.stat().st_size > 50 * 16 * 16 * 4)
        return outcomes(batch, seconds)

    monkeypatch.setattr(Batch, "outcomes", counted)
    outcome = cli("profile --peer -o out.json", fifty_layers())
    (row,), (first, *_) = tilegauge.load("out.json").results, faults
    assert (outcome.status, row["status"], row["first_wrong_node"]) == (1, "wrong", first)
    assert f"first at {first}" in outcome.out.splitlines()[0] and len(whole_builds) == 2

    model, inputs = Path(row["reproducer"], "node.onnx"), Path(row["reproducer"], "inputs.npz")
    assert [node.name for node in onnx.load(model).graph.node] == [first]
    assert tilegauge.profile(model, cases=[inputs], peer=True).results[0]["first_wrong_node"] == first


def test_no_node_is_blamed_for_a_wrong_expected_output(cli):
    path = save_onnx("g (float[4,16] x) => (float[4,16] y) { m = MatMul(x, w)  y = Tanh(m) }", w=normal(16, 16))
    (row,) = cli("profile --peer --input 4x16xf32=1 --expected-output 4x16xf32=7 --format json", path).rows
    assert row["status"] == "wrong" and "first_wrong_node" not in row and "No node differs" in row["reason"]


TWO_PRODUCTS = """g (float[n,32] x) => (float[n,24] y) {
    [first] a = MatMul(x, w)  [act] b = Relu(a)  [second] c = MatMul(b, v)  [bias] d = Add(c, k)  [squash] y = Tanh(d)
}"""
IN_MLIR = """func.func @main(%x: tensor<8x32xf32>, %w: tensor<32x64xf32>, %v: tensor<64x24xf32>) -> tensor<8x24xf32> {
  %zeros = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<8x64xf32>
  %a = linalg.fill ins(%zeros : f32) outs(%wide : tensor<8x64xf32>) -> tensor<8x64xf32>
  %b = linalg.matmul ins(%x, %w : tensor<8x32xf32>, tensor<32x64xf32>) outs(%a : tensor<8x64xf32>) -> tensor<8x64xf32>
  %narrow = tensor.empty() : tensor<8x24xf32>
  %c = linalg.fill ins(%zeros : f32) outs(%narrow : tensor<8x24xf32>) -> tensor<8x24xf32>
  %d = linalg.matmul ins(%b, %v : tensor<8x64xf32>, tensor<64x24xf32>) outs(%c : tensor<8x24xf32>) -> tensor<8x24xf32>
  return %d : tensor<8x24xf32>
}"""


def delivered(kind, sizes=8):
    """Returns a folder with two rewritten matmuls, and their nodes."""
    if kind == "mlir":
        Path("net.mlir").write_text(IN_MLIR)
        (row,), names = tilegauge.build("net.mlir", output="out").results, ["source.mlir:5", "source.mlir:8"]
    else:
        save_onnx(TWO_PRODUCTS, "net.onnx", w=normal(32, 64) / 6, v=normal(64, 24) / 8, k=normal(24))
        (row,), names = tilegauge.build("net.onnx", dims={"n": sizes}, output="out").results, ["first", "second"]
    assert len(row["rewrites"]) == 2
    return Path("out/net"), names


@pytest.mark.parametrize("kind", ["onnx", "mlir"])
def test_a_folders_rewritten_kernels_are_traced_to_their_products(kind):
    folder, names = delivered(kind)
    (row,) = tilegauge.profile(folder).results
    assert {name for kernel in row["kernels"] for name in kernel["nodes"]} == set(names)
    assert {node["name"] for node in row["nodes"]} == set(names)
    assert all("matmul" in node["op"].lower() for node in row["nodes"])


def test_a_folder_stands_beside_its_models_framework_while_that_file_is_unchanged(cli, monkeypatch):
    folder, _ = delivered("onnx")
    monkeypatch.chdir(folder)
    (row,) = tilegauge.profile(".", peer=True).results
    assert row["status"] == "ok" and "onnxruntime" in row["checked_against"]
    assert all(node["peer_ns"] for node in row["nodes"])
    save_onnx(TWO_PRODUCTS, "../../net.onnx", w=normal(32, 64), v=normal(64, 24), k=normal(24))
    outcome = cli("profile . --peer")
    assert outcome.status == 2 and "net.onnx" in outcome.err and "changed" in outcome.err


@pytest.mark.parametrize(("kind", "sizes"), [("onnx", 8), ("onnx", [3, 8]), ("mlir", 8)])
def test_a_wrong_rewrite_of_a_folder_is_located_with_and_without_the_model(stock_tools, kind, sizes):
    folder, (_, second) = delivered(kind, sizes)
    right, _, rest = (folder / "rewrites.mlir").read_text().partition("@rewrite_1")
    wrong = re.sub(r"vector\.fma (%\w+), (%\w+), (%\w+)", r"vector.fma \1, \1, \3", rest)
    assert wrong != rest
    (folder / "rewrites.mlir").write_text(f"{right}@rewrite_1{wrong}")
    (source,) = folder.glob("source.*")
    subprocess.run(
        ["iree-compile", "@flags.txt", source.name, "-o", "tuned.vmfb"], cwd=folder, env=stock_tools, check=True
    )
    rows = [check(folder).results[0]]
    if kind == "onnx":
        rows += [tilegauge.profile(folder, peer=True).results[0], check(folder, "net.onnx").results[0]]
    for row in rows:
        assert (row["status"], row.get("first_wrong_node")) == ("wrong", second), row["reason"]

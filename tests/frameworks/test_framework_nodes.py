"""Which module or op of a model from PyTorch, TFLite or JAX is slow, and which is wrong."""

from pathlib import Path

import numpy as np
import pytest
from graphs import normal
from planting import faulty_lowering

import tilegauge
from tilegauge.frontends import guarded
from tilegauge.frontends.formats import IMPORTERS

pytestmark = pytest.mark.usefixtures("quick", "own_cache")
FLOAT_TFLITE = Path(__file__).with_name("float.tflite")


@pytest.fixture
def residual(torch):
    """Like a block of torchvision's, it works in place and uses one activation twice."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.big, self.norm = torch.nn.Conv2d(32, 32, 5, padding=2), torch.nn.BatchNorm2d(32)
            self.small, self.relu = torch.nn.Conv2d(32, 32, 1), torch.nn.ReLU(inplace=True)

        def forward(self, x):
            y = self.small(self.relu(self.norm(self.big(x))))
            y += x
            return self.relu(y)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = Block(), torch.nn.Linear(32, 10)

        def forward(self, image):
            return self.head(torch.tanh(self.block(image).mean((2, 3))))

    shapes = [{0: torch.export.Dim("batch")}]
    torch.export.save(
        torch.export.export(Net().eval(), (torch.randn(2, 32, 28, 28),), dynamic_shapes=shapes), "net.pt2"
    )
    return "net.pt2"


@pytest.fixture
def scoped(jax):
    def network(x):
        with jax.named_scope("big"):
            x = jax.nn.relu(x @ (normal(64, 1024) / 8)) @ (normal(1024, 8) / 32)
        with jax.named_scope("squash"):
            x = jax.numpy.tanh(x)
        with jax.named_scope("head"):
            return x @ normal(8, 4)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 64"), np.float32)
    Path("net.jax").write_bytes(jax.export.export(jax.jit(network))(shape).serialize())
    return "net.jax"


def assert_beside_its_framework(row, slowest):
    assert row["status"] == "ok" and "nodes_reason" not in row
    for key in ("median_ns", "peer_ns"):
        assert slowest in max(row["nodes"], key=lambda node: node[key]).values()
    assert sum(node["peer_ns"] > 0 for node in row["nodes"]) > 1
    assert sum(node["peer_ns"] for node in row["nodes"]) == pytest.approx(row["peer_median_ns"], rel=0.01)


def test_pytorchs_modules_stand_beside_its_times(residual):
    assert_beside_its_framework(tilegauge.profile(residual, dims={"image_0": 2}, peer=True).results[0], "block.big")


def test_tflites_ops_stand_beside_litert(litert):
    assert_beside_its_framework(tilegauge.profile(FLOAT_TFLITE, dims={"image_0": 64}, peer=True).results[0], "CONV_2D")


def test_jaxs_scopes_stand_beside_xla(scoped):
    assert_beside_its_framework(tilegauge.profile(scoped, dims={"batch": 256}, peer=True).results[0], "big")


def assert_located(monkeypatch, model, node, **options):
    """The reproducer shows the fault too."""
    with monkeypatch.context() as faulty:
        faulty.setattr(guarded, "write_guarded", faulty_lowering(node))
        (row,) = tilegauge.build(model, output="out", **options).results
        assert (row["status"], row.get("first_wrong_node")) == ("wrong", node), row["reason"]
        assert "fused with" not in row["reason"]
        alone, cases = Path(row["reproducer"], f"node{Path(model).suffix}"), [Path(row["reproducer"], "inputs.npz")]
        assert tilegauge.profile(alone, cases=cases).results[0]["first_wrong_node"] == node


@pytest.mark.parametrize(("node", "batch"), [("block.norm", 2), ("block.small", [1, 3]), ("tanh", 1)])
def test_a_fault_is_located_to_its_pytorch_module(residual, monkeypatch, node, batch):
    assert_located(monkeypatch, residual, node, dims={"image_0": batch})


def test_a_fault_is_located_to_its_tflite_op(litert, monkeypatch):
    nodes = IMPORTERS[".tflite"].read_graph(FLOAT_TFLITE).nodes
    (node,) = [name for name, node in nodes.items() if node.op == "DEPTHWISE_CONV_2D"]
    assert_located(monkeypatch, FLOAT_TFLITE, node)


def test_a_fault_is_located_to_its_jax_scope(scoped, monkeypatch):
    """The reproducer's sizes are fixed, so both kinds are searched."""
    assert_located(monkeypatch, scoped, "squash", dims={"batch": [2, 5]})

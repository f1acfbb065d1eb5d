"""From a PyTorch module to a tuned folder, and back to the module's own answers."""

import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from needs import require

import tilegauge


@pytest.fixture
def torch():
    require(find_spec("torch"), "PyTorch")
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    class Small(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.features = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3, padding=1), torch.nn.BatchNorm2d(16))
            self.head = torch.nn.Linear(16 * 6 * 6, 10)

        def forward(self, image):
            return self.head(torch.relu(self.features(image)).flatten(1))

    return Small().eval()


def test_a_module_is_tuned_and_then_called_by_name(torch, network, ours_wins):
    (row,) = tilegauge.tune(network, example_inputs=(torch.randn(2, 8, 6, 6),), peer=True, output="out").results
    assert (row["status"], row["checked_against"], row["peer"]) == ("ok", "pytorch and default build", "pytorch")
    assert len(row["rewrites"]) == 2
    assert {"features.0", "head"} <= {node for kernel in row["kernels"] for node in kernel["nodes"]}
    image = torch.randn(2, 8, 6, 6)
    outputs = runpy.run_path("out/Small/model.py")["load"]()(image=image.numpy())
    np.testing.assert_allclose(outputs["output0"], network(image).detach(), atol=1e-5)


def test_an_open_size_is_named_and_can_be_fixed(torch, network, cli, quick):
    shapes = {"image": {0: torch.export.Dim("batch")}}
    torch.export.save(torch.export.export(network, (torch.randn(2, 8, 6, 6),), dynamic_shapes=shapes), "net.pt2")
    assert "--dim image_0=N" in cli("profile net.pt2").err
    (row,) = cli("profile net.pt2 --dim image_0=3 --peer --format json").rows
    assert (row["status"], row["checked_against"]) == ("ok", "pytorch")
    assert any(kernel["flops"] and "features.0" in kernel["nodes"] for kernel in row["kernels"])
    nodes = {node["name"]: (node["op"], [other["op"] for other in node["fused"]]) for node in row["nodes"]}
    assert nodes["features.0"][0] == "Conv2d" and "BatchNorm2d" in nodes["features.0"][1] and "head" in nodes


def test_an_extracted_kernel_keeps_the_weights_that_iree_put_inside_it(torch, network, stock_tools):
    torch.export.save(torch.export.export(network, (torch.randn(2, 8, 6, 6),)), "net.pt2")
    assert tilegauge.extract("net.pt2", kernel="*conv*", output="hot").notes == []
    assert "dialect_resources" in Path("hot/source.mlir").read_text()
    assert "[SUCCESS]" in subprocess.check_output(["sh", "hot/run.sh"], env=stock_tools, text=True)


def test_mistakes_get_the_next_step(torch, network, cli):
    Path("bad.pt2").write_text("not an archive")
    outcome = cli("profile bad.pt2")
    assert outcome.status == 2 and "torch.export.save" in outcome.err and outcome.err.count("\n") == 1
    with pytest.raises(tilegauge.TilegaugeError, match="eval"):
        tilegauge.tune(network.train(), example_inputs=(torch.randn(2, 8, 6, 6),))

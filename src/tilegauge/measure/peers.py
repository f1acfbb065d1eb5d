"""Chooses what a scenario is timed beside: a library on the same GPU where there is one, and else the CPU's."""

from dataclasses import replace

from tilegauge.core.cases import Peer
from tilegauge.frontends.scenario import Scenario
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.peers import CUDA_PROVIDER


def peer_of(scenario: Scenario, runner: Runner) -> Peer | None:
    """Returns the scenario's peer. Unless the modules run on the CPU too, its label says where it runs."""
    driver, libraries = runner.runtime.driver, runner.gpu_libraries()
    if "torch" in libraries and (op := scenario.gpu_peer()):
        return replace(op, label=f"{'pytorch' if driver.startswith('hip') else op.label} (GPU)")
    is_onnx = scenario.framework and scenario.framework.label == "onnxruntime"
    if CUDA_PROVIDER in libraries and scenario.framework and is_onnx and not driver.startswith("hip"):
        return replace(scenario.framework, label=f"{scenario.framework.label} (GPU)", provider=CUDA_PROVIDER)
    peer = scenario.peer() if scenario.peer else scenario.framework
    return replace(peer, label=f"{peer.label} (CPU)") if peer and not driver.startswith("local") else peer

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from capture.oracle import RUNTIME_TOOLS

FAMILIES = "queue-events,host-execution,memory-events,command-region-events,executable-metadata"

# `layers` has a dynamic batch, so it records a new command buffer on each call. `loop` overflows the event rings.
SOURCE = """
func.func @layers(%x: tensor<?x64xf32>, %w: tensor<64x128xf32>, %v: tensor<128x8xf32>) -> tensor<?x8xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : tensor<?x64xf32>
  %e0 = tensor.empty(%n) : tensor<?x128xf32>
  %f0 = linalg.fill ins(%zero : f32) outs(%e0 : tensor<?x128xf32>) -> tensor<?x128xf32>
  %h = linalg.matmul ins(%x, %w : tensor<?x64xf32>, tensor<64x128xf32>)
    outs(%f0 : tensor<?x128xf32>) -> tensor<?x128xf32>
  %e1 = tensor.empty(%n) : tensor<?x8xf32>
  %f1 = linalg.fill ins(%zero : f32) outs(%e1 : tensor<?x8xf32>) -> tensor<?x8xf32>
  %y = linalg.matmul ins(%h, %v : tensor<?x128xf32>, tensor<128x8xf32>) outs(%f1 : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
func.func @loop(%x: tensor<4xf32>, %n: index) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> tensor<4xf32> {
    %b = math.tanh %a : tensor<4xf32>
    scf.yield %b : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}
"""
LAYERS = ["--function=layers", "--input=32x64xf32=1", "--input=64x128xf32=1", "--input=128x8xf32=1"]


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    """Gives the command that records a capture, and the path that it writes."""
    folder = tmp_path_factory.mktemp("captures")
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    compiler = Path(sys.executable).with_name("iree-compile")
    command = [compiler, "-", *target, "--iree-llvmcpu-target-cpu=generic", "-o", folder / "module.vmfb"]
    subprocess.run(command, input=SOURCE, text=True, check=True)

    def command_for(name, driver, calls, call=LAYERS):
        path = folder / f"{name}.ireeprof"
        flags = [f"--module={folder / 'module.vmfb'}", f"--device=local-{driver}", "--task_topology_group_count=2"]
        flags += [f"--device_profiling_mode={FAMILIES}", f"--device_profiling_output={path}"]
        return [RUNTIME_TOOLS / "iree-benchmark-module", *flags, *call, f"--benchmark_min_time={calls}x"], path

    return command_for


@pytest.fixture(scope="session")
def recorded(recorder):
    """Captures by name: `task` and `sync` of 80 calls, and `dropped`, which lost records."""
    runs = [recorder("task", "task", 80), recorder("sync", "sync", 80)]
    runs.append(recorder("dropped", "sync", 1, ["--function=loop", "--input=4xf32=1", "--input=1200"]))
    for command, _ in runs:
        subprocess.run(command, check=True, capture_output=True, timeout=120)
    return {path.stem: path for _, path in runs}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Writes bytes to a new file, and gives its path."""
    folder, numbers = tmp_path_factory.mktemp("written"), itertools.count()

    def save(content):
        path = folder / f"{next(numbers)}.ireeprof"
        path.write_bytes(content)
        return path

    return save

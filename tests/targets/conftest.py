import shutil
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from needs import require

from tilegauge.compiler.install import find_toolchain
from tilegauge.runtime.client import WorkerProcess
from tilegauge.runtime.worker.runtime import bindings

RUNTIME = Path(bindings().__file__).parent


@pytest.fixture(scope="session")
def has_lavapipe():
    listing = subprocess.run([RUNTIME / "iree-run-module", "--dump_devices=vulkan"], capture_output=True, text=True)
    return any("driver: llvmpipe" in first for first in listing.stdout.split("# --device=")[1:2])


@pytest.fixture
def lavapipe(has_lavapipe, monkeypatch):
    require(has_lavapipe, "lavapipe as the first Vulkan device; install mesa-vulkan-drivers")
    monkeypatch.setenv("LP_NUM_THREADS", "1")  # more only fight with IREE's waiting thread
    request = WorkerProcess.request

    def awake_for_one_request(worker, *arguments, **options):
        """That thread spins for as long as the device is open, and would take a core from the compilers."""
        worker._process.send_signal(signal.SIGCONT)
        result = request(worker, *arguments, **options)
        worker._process.send_signal(signal.SIGSTOP)
        return result

    monkeypatch.setattr(WorkerProcess, "request", awake_for_one_request)
    monkeypatch.setattr(WorkerProcess, "finish", lambda worker, _: worker.close())


@pytest.fixture
def ptxas():
    require(shutil.which("ptxas"), "ptxas on the PATH")


@pytest.fixture(scope="session")
def torq_python():
    path = Path(__file__).resolve().parents[2] / "build" / "torq" / "bin" / "python"
    require(path.exists(), "Torq; run `.ci/torq-env build/torq`")
    return path


class OwnBuild:
    """A folder of IREE's real programs, each behind a script that notes its arguments."""

    def __init__(self, folder):
        self.folder, self._log = folder, folder / "calls"
        folder.mkdir(parents=True)
        self._log.touch()
        for tool in ("iree-compile", "iree-run-module", "iree-benchmark-module", "iree-dump-module"):
            self.wrap(tool)

    def wrap(self, tool, shell=""):
        real = find_toolchain().compiler if tool == "iree-compile" else RUNTIME / tool
        (self.folder / tool).write_text(f'#!/bin/sh\necho "{tool} $*" >>"{self._log}"\n{shell}\nexec "{real}" "$@"\n')
        (self.folder / tool).chmod(0o755)

    def calls(self, *words):
        return [line for line in self._log.read_text().splitlines() if all(word in line for word in words)]


@pytest.fixture
def own_build(tmp_path):
    return OwnBuild(tmp_path / "my iree" / "tools")


@pytest.fixture
def triton():
    require(find_spec("triton"), "Triton; install the `triton` extra")


@pytest.fixture
def torch():
    require(find_spec("torch"), "PyTorch")


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr("tilegauge.targets.gpu.target.triton_version", lambda: None)


@pytest.fixture(scope="session")
def cuda_card():
    listing = subprocess.run([RUNTIME / "iree-run-module", "--list_devices=cuda"], capture_output=True, text=True)
    if "cuda://" not in listing.stdout:
        pytest.skip("this machine has no NVIDIA card")

import json
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import settings
from needs import require

from tilegauge.cli.main import main
from tilegauge.core.cpu_features import missing_features
from tilegauge.core.releases import release_folder
from tilegauge.targets.cpu.chips import USUAL_CHIP, named_chip
from tilegauge.targets.cpu.instructions import bf16_instruction

pytest_plugins = ["shortcuts"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of sample data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    require(folder.is_dir(), "the sample data in ../shared")
    return folder


@pytest.fixture(scope="session", autouse=True)
def own_locks(tmp_path_factory):
    """Only `idle` tests depend on a time, so the processes of a parallel run need not take turns at the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEGAUGE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session")
def common_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def isolated(common_cache, tmp_path, monkeypatch):
    """Tests share binaries, which saves compiles, and never touch the user's cache."""
    monkeypatch.setenv("TILEGAUGE_CACHE_DIR", str(common_cache))
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def calm_host(request, monkeypatch):
    """Tests run side by side, so the host is always busy. Only the `idle` ones get to see its load."""
    if not request.node.get_closest_marker("idle"):
        monkeypatch.setattr("tilegauge.measure.host_load._others_busy_s", lambda: 0.0)


@pytest.fixture(scope="session", autouse=True)
def without_amx():
    """A host with AMX would choose other rewrites than the rest. The tests of AMX ask for it themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilegauge.targets.cpu.target.offers_amx", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def same_caches():
    """A name such as x86-64-v3 would take the host's caches. A test that gives one gets the same tiles on any host."""
    chip = replace(USUAL_CHIP, l1_bytes=48 << 10, l2_bytes=1 << 20, l3_bytes=32 << 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tilegauge.targets.cpu.target.named_chip",
            lambda name: chip if name.startswith("x86-64") else named_chip(name),
        )
        yield


@pytest.fixture
def fast_bf16(monkeypatch):
    """The host runs bf16, and is taken to gain by it. Intel's vector instruction does not, and so is never chosen."""
    if platform.machine() != "x86_64" or missing_features(["avx512bf16"]):
        pytest.skip("this CPU has no avx512_bf16")
    monkeypatch.setattr(
        "tilegauge.targets.cpu.microkernels.dots.bf16_instruction", lambda cpu: replace(bf16_instruction(cpu), cost=1.0)
    )


@pytest.fixture
def releases(common_cache):
    """Puts IREE 3.11 to 3.13 into the tests' cache, as links to the one install that all runs share."""
    for number in ("3.11", "3.12", "3.13"):
        installed = release_folder(number, Path(__file__).resolve().parents[1] / "build")
        require(installed.is_dir(), f"IREE {number}; run `.ci/iree-releases build`")
        link = release_folder(number, common_cache)
        if not link.exists():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(installed)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGAUGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out)["results"]


@pytest.fixture
def cli(capsys):
    """Takes a command line, split at spaces, and then any arguments that must stay whole."""

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def stock_tools():
    """An environment whose PATH has IREE's own programs."""
    return {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def unrepaired(own_cache, monkeypatch):
    """ONNX models are imported without the repairs, which leaves IREE's own faults for a check to find."""
    monkeypatch.setattr("tilegauge.frontends.onnx.prepare.REPAIRS", {})

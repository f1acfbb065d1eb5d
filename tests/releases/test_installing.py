"""`--iree NUMBER` installs a release into the cache. pip is real, and takes tiny wheels from a folder."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.releases import find_iree, release_folder

PROGRAMS = {"compiler": "iree/compiler/_mlir_libs/iree-compile", "runtime": "iree/_runtime_libs/iree-run-module"}
FIND = (
    "import pathlib; from tilegauge.core.releases import find_iree; find_iree('1.2', pathlib.Path('cache').resolve())"
)


def write_wheels(version):
    for part, program in PROGRAMS.items():
        name = f"iree_base_{part}-{version}"
        with zipfile.ZipFile(f"wheels/{name}-py3-none-any.whl", "w") as wheel:
            script = zipfile.ZipInfo(program)
            script.external_attr = 0o100755 << 16
            wheel.writestr(script, f"#!/bin/sh\necho {version}\n")
            metadata = f"Metadata-Version: 2.1\nName: iree-base-{part}\nVersion: {version}\n"
            wheel.writestr(f"{name}.dist-info/METADATA", metadata)
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")


@pytest.fixture(autouse=True)
def wheels(own_cache, monkeypatch):
    Path("wheels").mkdir()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": Path("wheels").resolve()}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))


def test_a_killed_install_leaves_no_release_and_two_runs_then_share_one(cli, own_cache):
    write_wheels("1.2.0")
    write_wheels("1.2.1")
    write_wheels("1.20.0")
    folder = release_folder("1.2", own_cache)
    killed = subprocess.Popen([sys.executable, "-c", FIND])
    while not any(folder.parent.glob("*")) and killed.poll() is None:
        time.sleep(0.005)
    killed.kill()
    killed.wait()
    assert not folder.exists()
    runs = [subprocess.Popen([sys.executable, "-c", FIND]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert [path for path in folder.parent.iterdir() if path.name.startswith("iree")] == [folder]
    Path("wheels").rename("gone")
    assert subprocess.check_output([find_iree("1.2", own_cache).bin_dir / "iree-compile"], text=True) == "1.2.1\n"
    assert "releases" in cli("cache").out
    assert cli("cache clear").status == 0 and not folder.exists()


def test_a_release_that_cannot_be_had_is_a_short_error(cli, own_cache):
    line = "bench matmul --m 4 --n 4 --k 4 --iree 1.3"
    outcome = cli(line)
    assert outcome.status == 2 and "the package index does not answer" in outcome.err
    write_wheels("1.2.0")
    outcome = cli(line)
    assert outcome.status == 2 and "there is no IREE 1.3 for this Python; the newest are 1.2.0" in outcome.err
    assert not any((own_cache / "releases").iterdir())


@pytest.mark.fast
def test_a_name_is_a_folder_before_it_is_a_number(own_cache):
    Path("1.2/tools").mkdir(parents=True)
    with pytest.raises(TilegaugeError, match=r"1\.2 has no iree-compile"):
        find_iree("1.2", own_cache)
    Path("1.2/tools/iree-compile").touch(mode=0o755)
    build = find_iree("1.2", own_cache)
    assert (build.bin_dir, build.python, build.has_runners) == (Path("1.2/tools").absolute(), (), False)
    assert find_iree(sys.prefix, own_cache).python == (f"{sys.prefix}/bin/python", "-E")
    with pytest.raises(TilegaugeError, match="as text"):
        find_iree(3.10, own_cache)

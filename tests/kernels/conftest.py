import stat
import sys

import pytest

from tilegauge.compiler.install import find_toolchain
from tilegauge.core.settings import Settings
from tilegauge.tuning.session import open_session


@pytest.fixture
def session():
    with open_session(Settings(threads=2)) as opened:
        yield opened


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch, own_cache):
    """Puts Python code in front of the real compiler. It sees `args`, and `source`, the text being compiled."""
    real = find_toolchain().compiler

    def install(code=""):
        folder = tmp_path / "tools"
        folder.mkdir(exist_ok=True)
        script = folder / "iree-compile"
        script.write_text(
            f"#!{sys.executable} -S\nimport os, signal, sys, time\nargs = sys.argv[1:]\n"
            "path = next((arg for arg in args if arg.endswith('.mlir') and not arg.startswith('-')), None)\n"
            "source = open(path).read() if path else ''\n"
            f"if 'func.func' in source:\n    print(os.getpid(), file=open({str(folder / 'compiles')!r}, 'a'))\n"
            f"{code}\nos.execv({real!r}, [{real!r}, *args])\n"
        )
        script.chmod(script.stat().st_mode | stat.S_IXUSR)
        (folder / "compiles").touch()
        monkeypatch.setenv("IREE_TOOL_PATH", str(folder))
        return lambda: [int(pid) for pid in (folder / "compiles").read_text().split()]

    return install

"""Finds the compiler and the runtime of an IREE that is not the one installed with us. Any release will do."""

import os
import re
import shutil
from pathlib import Path

from tilegauge.compiler.install import Toolchain, build_stamp, compile_failure
from tilegauge.compiler.process import run
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError


def _folders(root: Path) -> list[Path]:
    """Where a virtual environment, an installation and a build tree keep their programs."""
    return [root.parent] if root.is_file() else [root, root / "bin", root / "tools"]


def compiler_of(root: Path) -> Toolchain:
    path = shutil.which("iree-compile", path=os.pathsep.join(str(folder.absolute()) for folder in _folders(root)))
    if not path:
        raise TilegaugeError(f"{root} has no iree-compile; give a virtual environment or a build folder that has")
    answer = run([path, "--version"], 60)
    if failure := compile_failure(answer):
        raise TilegaugeError(f"{path} does not run: {failure.reason}")
    release = re.search(r"compiler version (\d\S*)", answer.output)
    return Toolchain(path, release[1] if release else "unknown", digest(path, answer.output, build_stamp(Path(path))))


def interpreter_of(root: Path) -> str | None:
    """The interpreter at `root`, if that is a virtual environment with IREE's runtime."""
    for folder in _folders(root):
        if (folder / "python").is_file() and any(folder.glob("../lib/python*/site-packages/iree/runtime")):
            return str(folder.absolute() / "python")
    return None

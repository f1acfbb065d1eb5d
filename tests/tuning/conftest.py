import math
from pathlib import Path

import pytest
from kernels.conftest import session, short_search  # noqa: F401

from tilegauge.core.build import Build, Failure
from tilegauge.toolchain.phases import compile_folders
from tilegauge.toolchain.recipe import write_recipe


@pytest.fixture
def build(session):  # noqa: F811
    """Compiles a file into the folder `name`, and gives the IR of its phases."""

    def compiled(name, source, flags=(), rules=(), rewrites=""):
        folder, flags = Path(name).absolute(), (*session.cpu.flags, *flags)
        arguments = write_recipe(Build(source, flags, tuple(rules), "main", rewrites), folder)
        phases = compile_folders(session.compiler.toolchain, {folder: arguments}, 1, 300, math.inf, lambda: None)
        assert not isinstance(phases[folder], Failure), phases[folder]
        return phases[folder]

    return compiled

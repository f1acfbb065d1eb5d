from dataclasses import replace

import pytest
from kernels.conftest import session  # noqa: F401

from tilegauge import Mlir
from tilegauge.compiler.build import Failure


@pytest.fixture
def plans(session):  # noqa: F811
    """Gives the builds of a file."""
    return lambda path, **options: session.space(session.scenario(Mlir(path, **options)))


@pytest.fixture
def build(session):  # noqa: F811
    """Compiles a plan, with any changes to its build."""

    def compiled(space, plan, **changes):
        (binary,) = session.compiler.compile([replace(space.build(plan), **changes)], 300).values()
        assert not isinstance(binary, Failure), binary
        return binary

    return compiled

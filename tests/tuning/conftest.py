from dataclasses import replace

import pytest
from kernels.conftest import session, short_search  # noqa: F401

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


@pytest.fixture
def brief(monkeypatch):
    """The search ends by itself after a few builds, so a test can give a budget that no slow machine runs out of."""
    monkeypatch.setattr("tilegauge.tuning.tuner._IDLE_WAVES", 2)
    monkeypatch.setattr("tilegauge.tuning.tuner._LEAST_GAIN", 100)
    monkeypatch.setattr("tilegauge.tuning.selection._PROFILE_ROUNDS", 1)
    monkeypatch.setattr("tilegauge.tuning.deliver._LONGEST_TIMING_S", 0.1)
    monkeypatch.setattr("tilegauge.measure.verifier._MODEL_TURN_NS", 1_000_000)

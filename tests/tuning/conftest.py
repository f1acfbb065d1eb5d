from pathlib import Path

import pytest
from kernels.conftest import session, short_search  # noqa: F401

from tilegauge.compiler.build import Build, Failure
from tilegauge.core.files import copy_files
from tilegauge.targets.cpu import plans
from tilegauge.tuning.model import in_place, race


@pytest.fixture
def build(session):  # noqa: F811
    """Compiles a file into the folder `name`, and gives its binary."""

    def compiled(name, source, flags=(), rules=(), rewrites=""):
        build = Build(source, (*session.cpu.flags, *flags), tuple(rules), rewrites=rewrites, delivery=True)
        binary = session.compiler.compile([build], 300)[build]
        assert not isinstance(binary, Failure), binary
        copy_files(binary.folder, Path(name))
        return binary

    return compiled


@pytest.fixture
def brief(monkeypatch, short_search):  # noqa: F811
    """The search ends by itself after a few builds, so a test can give a budget that no slow machine runs out of."""
    monkeypatch.setattr(race, "stock_plans", lambda convolves: plans.stock_plans(convolves)[:1])
    monkeypatch.setattr(race, "_MARGINS", (100,))
    monkeypatch.setattr(race, "_PROFILE_ROUNDS", 1)
    monkeypatch.setattr(in_place, "_MOST_ROUNDS", 1)
    monkeypatch.setattr("tilegauge.tuning.model.job._MOST_PLACES", 1)
    monkeypatch.setattr("tilegauge.tuning.model.kernels._LEAST_SHARE", 0.15)
    monkeypatch.setattr("tilegauge.tuning.model.finish._LONGEST_TIMING_S", 0.1)
    monkeypatch.setattr("tilegauge.measure.verifier._MODEL_TURN_NS", 1_000_000)

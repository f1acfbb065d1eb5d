import math
from pathlib import Path

import pytest
from kernels.conftest import session, short_search  # noqa: F401

from tilegauge.compiler.build import Build, Failure
from tilegauge.compiler.phases import compile_folders
from tilegauge.compiler.recipe import write_recipe
from tilegauge.targets.cpu import plans
from tilegauge.tuning.model import in_place, race


@pytest.fixture
def build(session):  # noqa: F811
    """Compiles a file into the folder `name`, and gives the IR of its phases."""

    def compiled(name, source, flags=(), rules=(), rewrites=""):
        folder, flags = Path(name).absolute(), (*session.cpu.flags, *flags)
        arguments = write_recipe(Build(source, flags, tuple(rules), "main", rewrites=rewrites), folder)
        phases = compile_folders(session.compiler.toolchain, {folder: arguments}, 1, 300, math.inf, lambda: None)
        assert not isinstance(phases[folder], Failure), phases[folder]
        return phases[folder]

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
    monkeypatch.setattr("tilegauge.tuning.model.rig._TURN_NS", 1_000_000)
    monkeypatch.setattr("tilegauge.tuning.model.workshop.Workshop.roofs", lambda _: {})

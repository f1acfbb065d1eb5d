from importlib.util import find_spec

import pytest
from needs import require
from tuning.conftest import brief  # noqa: F401


@pytest.fixture
def ours_wins(brief, monkeypatch):  # noqa: F811
    """The first build with our rewrites is delivered, however fast it is on so small a model."""
    monkeypatch.setattr("tilegauge.tuning.deliver._is_clearly_faster", lambda ours, theirs: True)
    monkeypatch.setattr("tilegauge.tuning.tuner._STOCK_SPREAD", 1e6)
    monkeypatch.setattr("tilegauge.tuning.tuner.Tuner._refine", lambda self: "It was cut short.")


@pytest.fixture
def jax():
    require(find_spec("jax"), "JAX")
    import jax

    return jax


@pytest.fixture
def litert():
    require(find_spec("ai_edge_litert") and find_spec("tosa_converter_for_tflite"), 'the "tflite" extra')

from importlib.util import find_spec

import pytest
from needs import require


@pytest.fixture
def jax():
    require(find_spec("jax"), "JAX")
    import jax

    return jax


@pytest.fixture
def litert():
    require(find_spec("ai_edge_litert") and find_spec("tosa_converter_for_tflite"), 'the "tflite" extra')

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from needs import require

from tilegauge.frontends import pieces


@pytest.fixture
def torch(monkeypatch):
    """Programs are imported and cut in this process, since a new one spends seconds on loading PyTorch."""
    require(find_spec("torch"), "PyTorch")
    import msgspec
    import torch

    from tilegauge.frontends.scripts import pytorch as script
    from tilegauge.frontends.scripts import pytorch_pieces as cutter

    def run_import(_, path, arguments, *__, **___):
        job, output, *shapes = arguments
        if job == "describe":
            Path(output).write_bytes(msgspec.json.encode(script.described(script.load(path))))
        else:
            script.write_module(script.load(path), json.loads(shapes[0]), Path(output))

    def cut(_, path, arguments, *__):
        with patch.object(sys, "argv", ["", str(path), *arguments]):
            pieces.serve(cutter.Program, cutter.dataflow, cutter.write, cutter.node_times)

    monkeypatch.setattr("tilegauge.frontends.scripted.run_import", run_import)
    monkeypatch.setattr("tilegauge.frontends.scripted.ScriptedImporter.slow_modules", lambda _: [])
    monkeypatch.setattr(pieces, "run_import", cut)
    torch.manual_seed(0)
    return torch


@pytest.fixture
def jax():
    require(find_spec("jax"), "JAX")
    import jax

    return jax


@pytest.fixture
def litert():
    require(find_spec("ai_edge_litert") and find_spec("tosa_converter_for_tflite"), 'the "tflite" extra')

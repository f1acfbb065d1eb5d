"""A model that cannot be read as it is gets the command that mends that."""

from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.fast

VERBS = ("profile", "tune", "build", "extract", "compare --flags-b=--iree-opt-data-tiling")


@pytest.mark.parametrize("verb", VERBS)
def test_another_format_gets_its_converter(cli, verb):
    Path("saved").mkdir()
    for file in ("model.pth", "model.keras", "saved/saved_model.pb"):
        Path(file).write_bytes(bytes(range(256)))
    for path, way in (("model.pth", "torch.export.save"), ("model.keras", '"litert"'), ("saved", "tf2onnx")):
        outcome = cli(verb, path)
        assert outcome.status == 2 and way in outcome.err and ".tflite" in outcome.err, outcome


@pytest.mark.parametrize("verb", VERBS)
def test_an_unknown_file_gets_the_list_of_those_that_are_read(cli, verb):
    Path("model.xyz").write_bytes(bytes(range(256)))
    outcome = cli(verb, "model.xyz")
    assert outcome.status == 2 and ".onnx, .pt2, .tflite" in outcome.err, outcome


@pytest.mark.parametrize(("suffix", "package"), [("pt2", "torch"), ("jax", "jax"), ("tflite", "ai-edge-litert")])
def test_a_missing_extra_gets_its_install(cli, monkeypatch, suffix, package):
    def version(name, installed=metadata.version):
        return installed("no such package" if name == package else name)

    monkeypatch.setattr(metadata, "version", version)
    Path(f"model.{suffix}").write_text("never read")
    outcome = cli(f"profile model.{suffix}")
    assert outcome.status == 2 and f"pip install {package}" in outcome.err

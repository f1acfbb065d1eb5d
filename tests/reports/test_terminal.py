"""What a terminal of 80 columns shows."""

import re
from pathlib import Path

import pytest
from graphs import normal, save_onnx

from tilegauge.cli.main import VERBS

pytestmark = pytest.mark.fast

FORMATS = Path(__file__).parents[1] / "formats"
LONG = "/encoder/layer.0/attention/output/dense-projection/MatMul"


def both(cli, monkeypatch, *command):
    """Returns the output for a pipe, and for the terminal, which must fit and break no word."""
    monkeypatch.delenv("COLUMNS", raising=False)
    piped = cli(*command)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = cli(*command)
    wide, text = piped.out + piped.err, narrow.out + narrow.err
    assert [line for line in text.splitlines() if len(line) > 80 and " " in line.strip()] == []
    assert not re.search(r"\w-\n", text)
    return wide, text


@pytest.mark.parametrize("verb", ["", *VERBS])
def test_help_fits(cli, monkeypatch, verb):
    _, text = both(cli, monkeypatch, f"{verb} --help")
    if verb in ("profile", "tune", "build", "check", "compare", "extract"):
        assert all(suffix in text for suffix in (".onnx", ".pt2", ".tflite", ".jax", ".mlirbc"))
    if verb in ("profile", "tune", "bench"):
        assert all(flag in "".join(text.splitlines()[:32]) for flag in ("--peer", "--output", "--threads"))


@pytest.mark.parametrize("path", sorted(FORMATS.rglob("*.json")), ids=lambda path: path.stem)
def test_a_saved_result_fits_and_keeps_its_words(cli, monkeypatch, path):
    wide, text = both(cli, monkeypatch, "report", path)
    names = {word for word in wide.split() if re.search("[a-z]_[a-z0-9]", word)}
    assert {name for name in names if name.strip(",.:;") not in text} == set() and "_dispatch_" not in text


def test_a_profile_leads_with_its_result_and_has_one_name_for_a_kernel(cli, monkeypatch, quick):
    graph = f'g (float[64,128] x) => (float[64,96] y) {{ ["{LONG}"] m = MatMul(x, w)  y = Softmax(m) }}'
    cli("profile --peer -o out.json --capture run.ireeprof", save_onnx(graph, "net.onnx", w=normal(128, 96)))
    wide, text = both(cli, monkeypatch, "report out.json")
    assert text.startswith("net takes ") and " 0_matmul_64x96x128\n" in text and f"from: {LONG}" in text
    assert max(map(len, wide.splitlines())) > 80 and "_dispatch_" not in wide
    assert "_dispatch_0_matmul_64x96x128_f32" in Path("out.json").read_text()
    assert both(cli, monkeypatch, "compare out.json out.json")[1].startswith("No regression")
    wide, text = both(cli, monkeypatch, "inspect run.ireeprof")
    assert " 0_matmul_64x96x128\n" in text and "_dispatch_0_matmul_64x96x128_f32" in wide


def test_an_error_is_wrapped(cli, monkeypatch):
    Path("model.pth").touch()
    wide, text = both(cli, monkeypatch, "profile model.pth")
    assert wide.count("\n") == 1 < text.count("\n") and wide.split() == text.split()

"""Each of the manual's recipes, from the framework to a call without tilegauge."""

import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx
from needs import require

import tilegauge

HERE = Path(__file__).parent
SECTIONS = dict(part.split("\n", 1) for part in (HERE.parents[1] / "docs/recipes.md").read_text().split("\n## ")[1:])
NETWORK = "g (float[1,8,12,12] x) => (float[1,16,10,10] y) { c = Conv(x, w)  y = Relu(c) }"


def block(section, language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", SECTIONS[section], re.DOTALL)
    return code


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with IREE's runtime and what that requires."""
    root = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/*/site-packages")
    for name in ("iree-base-runtime", "numpy", "ml_dtypes"):
        for file in (file for file in metadata.files(name) if ".." not in file.parts):
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            (packages / file).symlink_to(file.locate())
    python = [root / "bin/python", "-I", "-B", "-c"]
    for absent in ("tilegauge", "iree.compiler"):
        assert subprocess.run([*python, f"import {absent}"], capture_output=True).returncode
    return python


@pytest.mark.parametrize(
    ("section", "package", "reference"),
    [
        ("ONNX", "onnxruntime", "onnxruntime"),
        ("PyTorch", "torch", "pytorch"),
        ("JAX", "jax", "jax"),
        ("TFLite", "ai_edge_litert", "litert"),
    ],
)
@pytest.mark.own_process
def test_a_recipe_ends_with_the_frameworks_answer(cli, ours_wins, bare_python, section, package, reference):
    require(find_spec(package), section)
    save_onnx(NETWORK, "model.onnx", w=normal(16, 8, 3, 3))
    shutil.copy(HERE / "int8.tflite", "model.tflite")
    exec(block(section, "python"), recipe := {})

    _, *command = shlex.split(block(section, "sh"))
    assert cli(*command).status == 0
    (row,) = tilegauge.load("tuned/result.json").results
    assert (row["status"], row["checked_against"]) == ("ok", f"{reference} and default build") and row["rewrites"]

    subprocess.run([*bare_python, block("Calling it", "python")], check=True)
    (output,) = np.load("outputs.npz").values()
    answer = np.asarray(recipe["answer"])
    assert output.dtype == answer.dtype and answer.std() > 0.01
    np.testing.assert_allclose(output, answer, rtol=1e-4, atol=1 if answer.dtype == np.int8 else 1e-4)

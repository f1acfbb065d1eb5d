"""Files from TensorFlow's own converter, which `make_tflite.py` writes."""

from pathlib import Path

import pytest
from models.test_torq import python  # noqa: F401

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("litert", "quick")


@pytest.mark.parametrize(("name", "flags", "batch"), [("float", "--dim image_0=3", 3), ("int8", "", 1)])
def test_a_model_agrees_with_litert_and_is_traced_to_its_ops(cli, name, flags, batch):
    (row,) = cli(f"profile {flags} --peer --format json", HERE / f"{name}.tflite").rows
    assert (row["status"], row["checked_against"], row["peer"]) == ("ok", "litert", "litert")
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"} <= {node["op"] for node in row["nodes"]}
    assert max(kernel["flops"] for kernel in row["kernels"]) // (2 * 8 * 8 * 16 * 72) == batch


def test_an_int8_model_runs_on_torq(cli, python):  # noqa: F811
    (row,) = cli(f"profile -d torq --python {python} -r 1 --peer --format json", HERE / "int8.tflite").rows
    assert (row["status"], row["checked_against"], row["simulated"]) == ("ok", "litert", True), row["reason"]


def test_a_damaged_file_gets_one_line(cli):
    Path("cut.tflite").write_bytes((HERE / "int8.tflite").read_bytes()[:500])
    outcome = cli("profile cut.tflite")
    assert outcome.status == 2 and "cannot import" in outcome.err and outcome.err.count("\n") == 1

"""`--case`: real inputs by name, for every verb that takes a model."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from kernels import sources
from onnx import TensorProto, helper

import tilegauge
from tilegauge.core.settings import Settings
from tilegauge.tuning.session import open_session

RELEASED = Path(__file__).parents[1] / "formats" / "1"
ONES = np.ones((3, 4), np.float32)

PAIR = """!t = tensor<3x4xf32>
func.func @main(%a: !t {{iree.abi.name = "left"}}, %b: !t {{iree.abi.name = "right"}}) -> !t {{
  %c = arith.{} %a, %b : !t
  return %c : !t
}}"""

# Takes its next index from the table, so a table that leads far outside kills it after a few calls.
CHASE = """
func.func @main(%at: tensor<i64>, %table: tensor<4xi64>) -> tensor<i64> {
  %empty = tensor.empty() : tensor<i64>
  %next = linalg.map ins(%at : tensor<i64>) outs(%empty : tensor<i64>) (%i: i64, %unused: i64) {
    %index = arith.index_cast %i : i64 to index
    %value = tensor.extract %table[%index] : tensor<4xi64>
    linalg.yield %value : i64
  }
  return %next : tensor<i64>
}"""


@pytest.fixture
def model():
    def port(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 4])

    nodes = [helper.make_node("Sub", ["left", "right/é"], ["difference"])]
    graph = helper.make_graph(nodes, "pair", [port("left"), port("right/é")], [port("difference")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "pair.onnx")
    return "pair.onnx"


def saved(path, left=ONES, right=ONES):
    np.savez(path, **{"right/é": right, "left": left})
    return path


@pytest.mark.fast
def test_a_folder_stands_for_its_npz_files(model):
    Path("samples").mkdir()
    with pytest.raises(tilegauge.TilegaugeError, match=r"samples holds no \.npz file"):
        tilegauge.Mlir(model, cases=["samples"])
    files = [saved(Path("samples", name)) for name in ("b.npz", "a.npz", "._a.npz")]
    Path("samples/notes.txt").touch()
    assert tilegauge.Mlir(model, cases=["samples", "c.npz"]).cases == (files[1], files[0], "c.npz")


def test_inputs_go_by_name_and_fix_the_open_sizes(cli, model):
    line = f"profile {model} --case {saved('a.npz', left=5 * ONES)} -r 2 --format json --expected-output"
    (row,) = cli(f"{line} 3x4xf32=4").rows
    assert (row["status"], row["inputs"]) == ("ok", "given")
    assert cli(f"{line} 3x4xf32=-4").rows[0]["status"] == "wrong"
    (row,) = cli(f"profile {model} --case a.npz --case {saved('b.npz')} --peer --format json").rows
    assert (row["status"], row["checked_against"]) == ("ok", "onnxruntime") and row["calls"] % 2 == 0


def test_tune_gets_the_same_scenario(cli, model):
    problem = tilegauge.Mlir(model, cases=[saved("a.npz", left=5 * ONES), {"left": ONES, "right/é": 2 * ONES}])
    with open_session(Settings()) as session:
        scenario = session.scenario(problem)
    timed = scenario.timed(scenario.cases())
    assert [[array[0, 0] for array in case.inputs] for case in timed] == [[5, 1], [1, 2]]
    assert (scenario.facts["inputs"], scenario.facts["dims"]) == ("given", {"rows": 3})
    assert "must be tensor<2x4xf32>" in cli(f"tune {model} --case a.npz --dim rows=2").err
    assert "--case is for a model" in cli("tune matmul --m 4 --n 4 --k 4 --case a.npz").err


def test_every_case_is_checked():
    """The larger and the smaller of two are the same only in the first case."""
    larger, smaller = (sources.write(f"{op}.mlir", PAIR.format(op)) for op in ("maximumf", "minimumf"))
    np.savez("equal.npz", ONES, ONES)
    cases = ["equal.npz", {"left": ONES, "right": 2 * ONES}]
    (row,) = tilegauge.compare(larger, smaller, cases=cases, threads=1).results
    assert (row["status"], row["inputs"]) == ("wrong", "given") and row["reason"].startswith("on case 2, against A")


def test_every_case_is_timed():
    harmless, fatal = ({"arr_0": np.int64(0), "arr_1": table} for table in ([0, 0, 0, 0], [1, 2, 3, 2**44]))
    options = {"feed_back": [(0, 0)], "repeat": 16}
    source = sources.write("chase.mlir", CHASE)
    assert tilegauge.profile(source, cases=[harmless, harmless], **options).results[0]["calls"] == 16
    assert tilegauge.profile(source, cases=[harmless, fatal], **options).results[0]["status"] == "crashed"


def test_check_imports_at_the_sizes_of_the_case(cli):
    def status(batch):
        np.savez("image.npz", image=np.ones((batch, 16, 14, 14), np.float32))
        return cli("check --case image.npz", RELEASED / "folder" / "net", RELEASED / "net.onnx").status

    assert (status(4), status(2)) == (0, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("misspelt.npz", "there is no input 'lfet'; the inputs are: left, right/é; did you mean left?"),
        ("lacking.npz", "lacking.npz lacks the input 'right/é'"),
        ("wide.npz", "wide.npz: left must be tensor<?x4xf32>, and is float32 of shape [3, 5]"),
        ("integers.npz", "and is int64 of shape [3, 4]"),
        ("words.npz", "words.npz: left does not hold one array of numbers"),
        ("cut.npz", "cut.npz is not an .npz file, or is cut short"),
        ("plain.npy", "plain.npy is not an .npz file"),
        ("objects.npz", "objects.npz holds pickled objects"),
        ("nowhere.npz", "cannot read nowhere.npz"),
        ("good.npz --input 3x4xf32=1", "--case and --input both give the inputs"),
        ("good.npz --case good.npz --expected-output 3x4xf32=0", "give one --case with it"),
    ],
)
def test_mistakes_get_the_cause_and_the_next_step(cli, model, flags, message):
    np.savez("misspelt.npz", **{"lfet": ONES, "right/é": ONES})
    np.savez("lacking.npz", left=ONES)
    saved("wide.npz", left=np.ones((3, 5), np.float32))
    saved("integers.npz", left=ONES.astype(int))
    saved("words.npz", left=np.array(["one"]))
    saved("objects.npz", left=np.array([{}]))
    np.save("plain.npy", ONES)
    Path("cut.npz").write_bytes(Path(saved("good.npz")).read_bytes()[:-40])
    outcome = cli(f"profile {model} --case {flags}")
    assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1

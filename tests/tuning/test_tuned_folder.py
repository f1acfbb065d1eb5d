"""Deliveries are whole, add up, and take nothing of the user's."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge import Matmul, Result, TilegaugeError
from tilegauge.core.errors import TilegaugeWarning
from tilegauge.tuning.tuned_folder import TunedFolder
from tuning.modules import two_layers

RUN = Result("tune", {"cpu": "one"}, {"threads": 2})
FILES = ("flags.txt", "spec.mlir", "source.mlir", "tuned.vmfb")


def named(name):
    return Matmul(m=1, n=1, k=1, name=name)


def deliver(version, name="m", speedup=2.0, is_finished=True, run=RUN):
    built = Path(f"built_{name}_{version}")
    built.mkdir(exist_ok=True)
    for file in FILES:
        (built / file).write_text(f"{file} {version}")
    row = {"name": name, "status": "ok", "reason": "", "config": version}
    row |= {"speedup": speedup, "speedup_low": 0.95 * speedup, "speedup_high": 1.05 * speedup}
    return TunedFolder(Path("out"), [named(name)]).save(run, row, built, is_finished)


def delivered(name="m"):
    """The version that the folder holds. It fails on a mixture."""
    (version,) = {Path("out", name, file).read_text().split()[1] for file in FILES}
    return version


def contents():
    return {str(path): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["flags.txt", "rewrites.mlir", "source.mlir", "tuned.vmfb"])
@pytest.mark.fast
def test_a_file_of_the_users_is_never_written_over(cli, name):
    Path("out/m").mkdir(parents=True)
    Path("out/m", name).write_text("mine")
    outcome = cli(f"tune {two_layers().write('m.mlir')} -o out")
    assert outcome.status == 2 and name in outcome.err and contents() == {f"out/m/{name}": b"mine"}


@pytest.mark.parametrize("name", ["flags.txt", "rewrites.mlir"])
def test_neither_is_one_that_they_edited_or_added_later(name):
    deliver("first")
    Path("out/m", name).write_text("mine")
    before = contents()
    with pytest.raises(TilegaugeError, match=name):
        deliver("second")
    assert contents() == before


def test_their_other_files_stay():
    deliver("first")
    Path("out/m/notes").mkdir()
    Path("out/m/notes/today.txt").write_text("mine")
    Path("out/m/latest").symlink_to("notes/today.txt")
    deliver("second")
    assert (delivered(), Path("out/m/latest").read_text()) == ("second", "mine") and Path("out/m/latest").is_symlink()
    assert sorted(os.listdir("out")) == ["m", "result.json"]


@pytest.mark.fast
def test_a_folder_of_the_last_release_is_replaced():
    shutil.copytree(Path(__file__).parents[1] / "formats/1/folder", "out")
    deliver("new", "net")
    assert sorted(os.listdir("out/net")) == sorted(FILES) and delivered("net") == "new"
    kept, _ = sorted(tilegauge.load("out").results, key=lambda row: row["name"])
    assert kept["folder"] == "matmul_64x256x256_f32" and kept["run"]["machine"]["tilegauge"] == "0.1.0"


@pytest.mark.fast
def test_an_old_folder_is_known_by_its_models_path_and_by_its_row():
    shutil.copytree(Path(__file__).parents[1] / "formats/1/folder", "out")
    (path,) = [Path(row["path"]) for row in tilegauge.load("out").results if row["name"] == "net"]
    for model in (path, Path("other", path.name)):
        model.parent.mkdir(exist_ok=True)
        model.touch()
    TunedFolder(Path("out"), [tilegauge.Mlir(path)])
    with pytest.raises(TilegaugeError, match="another model"):
        TunedFolder(Path("out"), [tilegauge.Mlir(Path("other", path.name))])
    Path("out/result.json").unlink()
    with pytest.raises(TilegaugeError, match="not known to be a file that `tune` wrote"):
        TunedFolder(Path("out"), [tilegauge.Mlir(path)])


def test_only_a_finished_or_a_faster_run_replaces_a_delivery():
    deliver("first")
    before = contents()
    assert "folder" not in deliver("interrupted", speedup=2.05, is_finished=False)
    failed = {"name": "m", "status": "compile_failed", "reason": "no"}
    assert "earlier delivery stays" in TunedFolder(Path("out"), [named("m")]).save(RUN, failed, None, True)["stopped"]
    assert contents() == before
    deliver("faster", speedup=3, is_finished=False)
    assert delivered() == "faster"
    deliver("finished", speedup=1)
    assert delivered() == tilegauge.load("out").results[0]["config"] == "finished"


def test_a_small_budget_replaces_a_longer_searchs_delivery_only_for_other_weights():
    def tuned(weights):
        model = save_onnx("net (float[8,16] x) => (float[8,16] y) { y = MatMul(x, w) }", Path("net.onnx"), w=weights)
        with pytest.warns(TilegaugeWarning, match="delivered untimed"):
            return tilegauge.tune(model, budget="0.001s", output="out").results[0]

    weights = normal(16, 16)
    tuned(weights)
    result = json.loads(Path("out/result.json").read_text())
    result["results"][0] |= {"budget_s": 300, "elapsed_s": 60}
    result["settings"]["budget_s"] = 300
    Path("out/result.json").write_text(json.dumps(result))
    before = contents()
    assert "earlier delivery stays" in tuned(weights)["stopped"] and contents() == before
    assert "folder" in tuned(2 * weights) and contents() != before


def test_an_interrupted_second_tune_leaves_the_first_ones_winner(short_search):
    problem = Matmul(m=48, n=64, k=32, name="m")
    tilegauge.tune(problem, budget="1h", output="out")
    row = Path("out/result.json").read_text()
    Path("out/result.json").write_text(row.replace('"speedup_high": ', '"speedup_high": 9'))  # past any noise
    before, stops = contents(), [KeyboardInterrupt]

    def interrupt(progress):
        if "so far" in progress.activity and stops:
            raise stops.pop()

    with pytest.raises(tilegauge.Interrupted):
        tilegauge.tune(problem, budget="1h", output="out", fresh=True, on_progress=interrupt)
    assert contents() == before


def test_runs_at_the_same_time_add_up():
    names = [f"m{number}" for number in range(12)] + ["M0", "a/b", "a_b"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: deliver(str(names.index(name)), name.replace("/", "|")), names))
    rows = tilegauge.load("out").results
    assert len({row["folder"].casefold() for row in rows}) == len(names)
    assert all(delivered(row["folder"]) == row["config"] for row in rows)


def test_two_models_in_turn_and_then_another_source_for_one(cli, no_waves):
    save_onnx("g (float[n,16] x) => (float[n,8] y) { y = MatMul(x, w) }", "m.onnx", w=normal(16, 8))
    shutil.copy("m.onnx", "other.onnx")
    assert cli("tune other.onnx --dim n=3 --budget 1s -o out").status == 0
    assert cli(f"tune {two_layers().write('m.mlir')} --budget 1s -o out").status == 0
    outcome = cli("tune m.onnx --dim n=5 --budget 1s -o out")
    assert [row["name"] for row in tilegauge.load("out").results] == ["other", "m"]
    assert [path.name for path in Path("out/m").glob("source*")] == ["source.mlirbc"] and "source.mlirbc" in outcome.err
    assert cli("check out other.onnx").status == cli("check out").status == 0


def test_a_full_disk_costs_nothing(monkeypatch):
    deliver("first")
    before, copy = contents(), shutil.copyfile

    def until_full(source, target):
        copy(source, target)
        if Path(target).name == "spec.mlir":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copyfile", until_full)
    with pytest.raises(TilegaugeError, match="No space left"):
        deliver("second")
    assert contents() == before


def is_killed_at(step, action):
    """Runs the action in a child, which is killed just before its step of that number on the file system."""
    if not (pid := os.fork()):
        steps = itertools.count()
        kinds = ("open", "os.", "shutil.", "ctypes.")
        stop = signal.raise_signal
        sys.addaudithook(lambda event, _: event.startswith(kinds) and next(steps) == step and stop(signal.SIGKILL))
        try:
            action()
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


def test_a_kill_at_any_step_leaves_one_whole_delivery():
    seen = set()
    for step in itertools.count():
        deliver("old")  # which also shows that the last kill left the folder usable
        Path("out/m/notes.txt").write_text("mine")
        was_killed = is_killed_at(step, lambda: deliver("new"))
        seen.add(delivered())
        assert Path("out/m/notes.txt").read_text() == "mine" and len(tilegauge.load("out").results) == 1
        if not was_killed:
            break
    assert seen == {"old", "new"} and step > 20


def test_check_reads_a_folder_with_crlf_and_refuses_a_spec_that_it_cannot(cli):
    shutil.copytree(Path(__file__).parents[1] / "formats/1/folder/net", "net")
    other = save_onnx("g (float[4,16] x) => (float[4,8] y) { y = MatMul(x, w) }", w=normal(16, 8))
    (plain,) = cli(f"check net {other} --format json").rows
    for name in ("flags.txt", "spec.mlir", "rewrites.mlir"):
        Path("net", name).write_bytes(Path("net", name).read_bytes().replace(b"\n", b"\r\n"))
    outcome = cli(f"check net {other} --format json")
    assert outcome.status == 1 and outcome.rows[0]["stale_rules"] == plain["stale_rules"] != []
    Path("net/spec.mlir").write_text("not MLIR")
    assert cli("check net").status != 0
